"""Each gene's rate in each topic, and its sampling variance, for calibrated inference.

The rates are estimated with a weak prior that is centred on the gene's overall rate, and their
Poisson covariance is the inverse of the Hessian there. `comparisons` allows for overdispersion
later, when the residuals of all genes are known.
"""

from typing import NamedTuple

import numpy as np

from ..simd.jit import kernel
from ..simd.threads import run_parallel
from ..simd.work_counter import fetch_next_task
from ..types import Floats, Integers
from .batch_factors import compute_error_inflation
from .design import LoadingsDesign, multiply_by_rates, sum_per_gene
from .dispersion import ResidualMoments
from .rates import RateRegression, compute_log_rate_hessians, solve_rates

#: The prior's effective counts in a topic of average size. They are proportional to a topic's size,
#: so that all rates shrink equally. 0.5 is Jeffreys' prior for a Poisson count.
_PRIOR_COUNTS = 0.5

#: The estimate for a topic, or for all other topics pooled:
#: - `variance` is that of the log rate under Poisson noise, and `counts` are the expected counts.
#: - `mean` is the typical expected count in the topic's cells, and `topic_mean` the topic's part.
#: - `detected` is the fraction of the counts that remains if each cell's count is capped at 1.
#: - `correlation` of the rate's error: the minimum over other topics; if pooled, with the topic.
_FIELDS = "rate", "variance", "counts", "mean", "topic_mean", "detected", "correlation"
RATE_DTYPE = np.dtype([(name, np.float32) for name in _FIELDS])


class RateStatistics(NamedTuple):
    """One row per gene. Rates of the `RATE_DTYPE` arrays are relative to the gene's null rate."""

    topics: np.ndarray
    rests: np.ndarray
    #: The fields of `ResidualMoments`, as columns.
    residuals: Floats


@kernel
def _sum_residuals_kernel(
    work_counter: Integers,
    regression: RateRegression,
    rates: Floats,
    first_cells: Integers,
    batches: Integers,
    factors: Floats,
    weights: Floats,
    squares: Floats,
    detections: Floats,
) -> None:
    """Add w ((x - m)^2 - m^2) to `squares`, and min(x, 1) l / (l.f) to `detections`."""
    ((indptr, indices, data), (loadings, _, _), _), rank = regression, rates.shape[1]
    while True:
        gene = fetch_next_task(work_counter)
        if gene < 0:
            break
        rate, detected, total = rates[gene], detections[gene], 0.0
        for offset in range(np.uint64(indptr[gene]), np.uint64(indptr[gene + 1] - rank)):
            row, count, mean = np.uint32(indices[offset]), np.float64(data[offset]), 0.0
            for k in range(rank):
                mean += loadings[row, k] * rate[k]
            ratio = min(count, 1.0) / mean
            for k in range(rank):
                detected[k] += ratio * loadings[row, k]
            cell = np.uint32(row - first_cells[gene])
            total += weights[cell] * count * (count - 2 * mean * factors[gene, batches[cell]])
        squares[gene] += total


def scale_prior(residuals: ResidualMoments, totals: Floats, means: Floats, rank: int) -> Floats:
    """Return the ratio of the prior's exposure to the data's, given a constant gene's `means`."""
    return (_PRIOR_COUNTS * rank * (1 + residuals.dispersions * means) / totals)[:, None]


def compute_rate_statistics(
    regression: RateRegression,
    rates: Floats,
    null_rates: Floats,
    design: LoadingsDesign,
    folds: Integers,
    factors: Floats,
) -> RateStatistics:
    """Compute the posterior modes and variances, from the maximum-likelihood `rates`."""
    rows, _, exposures = regression
    factors_squared = factors**2
    squares = (multiply_by_rates(design.gram, folds, factors_squared, rates) * rates).sum(axis=1)
    detections = np.zeros(rates.shape)
    run_parallel(
        _sum_residuals_kernel, len(rates), 1.0 * len(rows.data) * design.rank, regression, rates,
        folds * design.n_cells, design.batches, factors, design.weights, squares, detections,
    )  # fmt: skip
    residuals = ResidualMoments.from_sums(
        squares,
        (sum_per_gene(design.residual_exposure, folds, factors) * rates).sum(axis=1),
        multiply_by_rates(design.residual_gram, folds, factors_squared, rates) * rates,
        design.topic_df[folds],
        design.df[folds],
    )

    null_rates = null_rates[:, None]
    totals = (exposures * null_rates).sum(axis=1)
    depth = sum_per_gene(design.depth.sum(axis=(2, 3)), folds, factors_squared)
    diagonals = design.information.diagonal(axis1=2, axis2=3)
    depth /= sum_per_gene(diagonals.sum(axis=2), folds, factors)
    fraction = scale_prior(residuals, totals, depth * null_rates[:, 0], design.rank)
    regression = regression.add_prior(fraction * exposures * null_rates, fraction * exposures)
    modes = solve_rates(regression, (rates + fraction * null_rates) / (1 + fraction), 0.03)

    counts = regression.exposures * modes
    covariance = np.linalg.inv(compute_log_rate_hessians(regression, modes))
    if len(design.batch_totals) > 1:
        inflation = compute_error_inflation(design, folds, factors, null_rates[:, 0])
        covariance *= inflation[:, :, None] * inflation[:, None, :]
    # Rounding can cancel a variance when two topics are nearly collinear.
    variances = np.maximum(np.abs(covariance.diagonal(axis1=1, axis2=2)), 1 / counts)
    total_covariance = (covariance @ counts[:, :, None])[..., 0]
    scales = variances**-0.5
    covariance *= scales[:, None, :]

    information = sum_per_gene(diagonals, folds, factors) + 1e-300
    topic_depth = sum_per_gene(design.depth.diagonal(axis1=2, axis2=3), folds, factors_squared)
    topics = pack_records(
        rate=modes / null_rates,
        variance=variances,
        counts=counts,
        mean=multiply_by_rates(design.depth, folds, factors_squared, modes) / information,
        topic_mean=topic_depth * modes / information,
        detected=np.minimum(detections / exposures, 1),
        correlation=np.clip(covariance.min(axis=2) * scales, -1, 0),
    )
    return pool_other_topics(topics, total_covariance, residuals)


def pack_records(**fields: Floats) -> np.ndarray:
    """Combine genes x topics arrays into one of `RATE_DTYPE`."""
    out = np.empty(fields["rate"].shape, RATE_DTYPE)
    for name, values in fields.items():
        out[name] = values
    return out


def pool_other_topics(
    topics: np.ndarray, total_covariance: Floats, residuals: ResidualMoments
) -> RateStatistics:
    """Complete the statistics of `topics` with, for each topic, those of all others pooled.

    `total_covariance` is the covariance of each topic's log rate with the gene's total count.
    """

    def sum_others(values: Floats) -> Floats:
        return np.maximum(values.sum(axis=1, keepdims=True) - values, 1e-30)

    counts, variances = topics["counts"].astype(float), topics["variance"].astype(float)
    rest_counts, covariance = sum_others(counts), total_covariance - counts * variances
    total_variance = (counts * total_covariance).sum(axis=1, keepdims=True)
    variance = np.maximum(total_variance - counts * (total_covariance + covariance), rest_counts)
    mean = sum_others(counts * topics["mean"]) / rest_counts
    rests = pack_records(
        rate=rest_counts / sum_others(counts / topics["rate"]),
        variance=variance / rest_counts**2,
        counts=rest_counts,
        mean=mean,
        topic_mean=mean,
        detected=sum_others(counts * topics["detected"]) / rest_counts,
        correlation=np.clip(covariance / np.sqrt(variance * variances), -1, 0),
    )
    return RateStatistics(topics, rests, np.column_stack(residuals))
