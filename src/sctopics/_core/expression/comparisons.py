"""Each contrast of calibrated inference, from tests of two rates."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from ..simd.jit import inlined, kernel
from ..simd.threads import run_parallel
from ..simd.work_counter import fetch_next_task
from ..types import Floats, Integers
from .contrasts import LEAST_EXTREME, NULL, LogFoldChanges
from .dispersion import ShrunkDispersions
from .rate_ratio_test import compute_inflation, compute_ratio_error
from .rate_statistics import RateStatistics

#: Topic j is uninformative about topic k if its variance exceeds the first multiple of k's, and k's
#: change is below the second multiple of j's standard error. Set by judgement: topics of similar
#: size are always informative, and significance needs z of about 3.
_MAX_VARIANCE_RATIO, _MIN_RESOLVED_Z = 3.0, 3.0
#: A z-score that cannot become significant.
_NEGLIGIBLE_Z = 1.0
#: The maximum log2 standard error of an interval, which keeps it finite.
_MAX_INTERVAL_ERROR = 30.0


class _GeneRates(NamedTuple):
    """One gene's values for each topic, and the degrees of freedom of its dispersion."""

    topics: np.ndarray
    rests: np.ndarray
    #: The log2 of the rate over the null rate, and its z-score.
    log_rates: Floats
    z_scores: Floats
    dispersions: Floats
    extra_errors: Floats
    df: float
    #: The two largest testable topics. The largest other topic is always informative.
    largest: Integers


class _Scan(NamedTuple):
    """The first informative topic in one direction, with its log2 distance and standard error."""

    topic: int
    gap: float
    error: float
    min_z: float
    has_skipped: bool


@inlined
def _compute_null_error(gene: _GeneRates, k: int, dispersion: float) -> float:
    """Test topic k against the pooled others: it exceeds the null rate iff it exceeds theirs."""
    topic, rest, change = gene.topics[k], gene.rests[k], gene.log_rates[k]
    rest_change = change - np.log2(np.float64(rest.rate))
    is_equal = min(abs(rest_change), abs(change)) <= 1e-5
    scale = rest.counts / (rest.counts + topic.counts) if is_equal else abs(change / rest_change)
    dispersions = gene.dispersions[k], dispersion
    error = compute_ratio_error(topic, rest, dispersions, gene.df, rest.correlation)
    return np.hypot(scale * error, gene.extra_errors[k])


@inlined
def _compute_pair_error(gene: _GeneRates, k: int, j: int) -> float:
    # The pair's correlation is not stored, and is at least either topic's minimum.
    correlation = max(gene.topics[k].correlation, gene.topics[j].correlation)
    dispersions = gene.dispersions[k], gene.dispersions[j]
    error = compute_ratio_error(gene.topics[k], gene.topics[j], dispersions, gene.df, correlation)
    return np.sqrt(error**2 + gene.extra_errors[k] ** 2 + gene.extra_errors[j] ** 2)


@inlined
def _compute_variance(record: Any, dispersion: float, rate: float) -> float:
    return record.variance * record.rate * rate * compute_inflation(record, dispersion, rate)


@inlined
def _is_informative(gene: _GeneRates, k: int, j: int) -> bool:
    """Return whether topic j's rate is precise enough to be compared with topic k's."""
    if np.isinf(gene.extra_errors[j]):
        return False
    if j == gene.largest[1 if k == gene.largest[0] else 0]:
        return True
    rate, rest_rate = gene.topics[k].rate, gene.rests[k].rate
    max_rate = max(rate, rest_rate)
    variance = _compute_variance(gene.topics[j], gene.dispersions[j], max_rate)
    topic_variance = _compute_variance(gene.topics[k], gene.dispersions[k], max_rate)
    # Beyond the logarithmic mean, a Poisson count favours the topic's rate over the rest's.
    log_mean = (rate - rest_rate) / np.log(rate / rest_rate)
    return (
        (gene.topics[j].rate - log_mean) * (rate - rest_rate) > 0
        or variance <= _MAX_VARIANCE_RATIO * topic_variance
        or (rate - rest_rate) ** 2 >= _MIN_RESOLVED_Z**2 * variance
    )


@inlined
def _scan_topics(gene: _GeneRates, order: Integers, index: int, step: int, min_z: float) -> _Scan:
    """Test the topic `order[index]` against the higher (`step=1`) or lower (-1) rates."""
    k, first, first_gap, first_error = order[index], NULL, np.inf, np.inf
    has_skipped = False
    for other_index in range(index + step, len(order) if step > 0 else -1, step):
        j = order[other_index]
        if not _is_informative(gene, k, j):
            has_skipped = True
            continue
        gap, error = abs(gene.log_rates[k] - gene.log_rates[j]), _compute_pair_error(gene, k, j)
        min_z = min(min_z, gap / error)
        if first == NULL:
            first, first_gap, first_error = j, gap, error
        if min_z <= _NEGLIGIBLE_Z:
            break
    return _Scan(first, first_gap, first_error, min_z, has_skipped)


@inlined
def _find_least_extreme(gene: _GeneRates, order: Integers, index: int) -> tuple[int, float]:
    """Return the topic with the nearest rate, and an error that gives the minimum z-score."""
    near = _scan_topics(gene, order, index, -1, np.inf)
    far = _scan_topics(gene, order, index, 1, near.min_z)
    min_z, sign = far.min_z, 1
    if far.gap < near.gap:
        near, far, sign = far, near, -1
    if near.has_skipped or far.has_skipped:
        # Skipped topics are assumed to equal the pooled others, which must give the same sign.
        min_z = min(min_z, sign * gene.z_scores[order[index]])
    if far.topic != NULL:
        # The nearer side sets the sign, so the difference of the gaps must be significant too.
        min_z = min(min_z, max((far.gap - near.gap) / (far.error + near.error), _NEGLIGIBLE_Z))
    return near.topic, max(near.error, near.gap / max(min_z, 0.1))


@kernel
def _compare_kernel(
    work_counter: Integers,
    statistics: RateStatistics,
    orders: Integers,
    shrunk: ShrunkDispersions,
    min_dispersions: Floats,
    extra_errors: Floats,
    largest: Integers,
    reference: int,
    errors: Floats,
    nearest: Integers,
) -> None:
    """Set the errors of the null contrast, the least extreme and (if any) that with `reference`."""
    (topics, rests, _), (dispersions, dfs, _) = statistics, shrunk
    rank = topics.shape[1]
    lfc, z_scores, bounded = np.empty(rank), np.empty(rank), np.empty(rank)
    while True:
        row = fetch_next_task(work_counter)
        if row < 0:
            break
        extra, df = extra_errors[row], dfs[row]
        gene = _GeneRates(topics[row], rests[row], lfc, z_scores, bounded, extra, df, largest[row])
        for k in range(rank):
            lfc[k] = np.log2(np.float64(gene.topics[k].rate))
            bounded[k] = max(dispersions[row], min_dispersions[k])
            errors[0, row, k] = _compute_null_error(gene, k, dispersions[row])
            z_scores[k] = lfc[k] / errors[0, row, k]
        for index, k in enumerate(orders[row]):
            nearest[row, k], error = _find_least_extreme(gene, orders[row], index)
            errors[1, row, k] = errors[0, row, k] if nearest[row, k] == NULL else error
            if reference >= 0:
                errors[2, row, k] = _compute_pair_error(gene, k, reference)


def compare_topics(
    statistics: RateStatistics,
    dispersions: ShrunkDispersions,
    topic_df: Floats,
    extra_errors: Floats,
    reference: int | None,
    level: float,
) -> dict[int, LogFoldChanges]:
    """Return each contrast's changes. `extra_errors` (log2) are infinite for untestable topics."""
    topics, contrasts = statistics.topics, [NULL, LEAST_EXTREME]
    contrasts += [] if reference is None else [reference]
    errors = np.empty((len(contrasts), *topics.shape))
    nearest = np.empty(topics.shape, np.int32)
    # A topic of one or two cells cannot estimate its genes' dispersions.
    min_dispersions = dispersions.common / (1 + topic_df)
    exposures = np.where(np.isinf(extra_errors), 0, topics["counts"] / topics["rate"])
    largest = np.argpartition(-exposures, 1, axis=1)[:, :2].copy()
    orders = np.argsort(topics["rate"], axis=1, kind="stable")
    run_parallel(
        _compare_kernel, len(topics), 300.0 * topics.size, statistics, orders, dispersions,
        min_dispersions, extra_errors, largest, contrasts[-1], errors, nearest,
    )  # fmt: skip
    log_rates, changes = np.log2(topics["rate"], dtype=np.float64), {}
    for contrast, error in zip(contrasts, errors, strict=True):
        versus = nearest if contrast == LEAST_EXTREME else np.full_like(nearest, contrast)
        lfc = log_rates - np.where(versus == NULL, 0, np.take_along_axis(log_rates, versus, axis=1))
        margins = ndtri(0.5 + level / 2) * np.minimum(error, _MAX_INTERVAL_ERROR)
        margins[:, np.arange(log_rates.shape[1]) == contrast] = 0
        changes[contrast] = LogFoldChanges(lfc, error, lfc - margins, lfc + margins, versus)
    return changes
