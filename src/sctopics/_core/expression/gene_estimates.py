"""Estimates for all genes, computed in blocks of bounded size, and their contrasts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..matrix.counts import Counts
from ..matrix.csr import CsrArrays
from ..matrix.reading import to_csr_arrays
from ..model.offsets import PRIOR_COUNTS
from ..progress import show_progress, update_progress
from ..types import Floats, Integers, Mask
from .batch_factors import WEAK_PRIOR_COUNTS, estimate_batch_factors
from .comparisons import compare_topics
from .contrasts import LEAST_EXTREME, NULL, LogFoldChanges
from .design import BaseDesign, LoadingsDesign
from .dispersion import ResidualMoments, shrink_dispersions
from .groups import GroupDesign
from .posterior import RandomPool, sample_posterior
from .rate_statistics import RateStatistics, compute_rate_statistics
from .rates import RateRegression, solve_rates
from .stability import estimate_drift_errors, estimate_rate_shifts
from .summaries import extract_changes

#: The maximum values per block, at topics x topics per gene, or 16 per gene and group.
_MAX_BLOCK_VALUES = 2**21

type _BlockEstimator = Callable[[Integers, CsrArrays], tuple[np.ndarray, ...]]


class DEOptions(NamedTuple):
    """The options of differential expression."""

    #: The index of a reference topic, which adds a third contrast.
    reference: int | None
    calibrated: bool
    shrink: bool
    pseudocount: float
    level: float
    n_draws: int


class GeneEstimates(NamedTuple):
    """The results for the `genes` that have counts, one row each."""

    genes: Integers
    rates: Floats
    null_rates: Floats
    changes: dict[int, LogFoldChanges]
    diagnostics: dict[str, Floats]
    #: From `estimate_rate_shifts`.
    shifts: Floats
    #: Genes x topics: whether the refit without the gene's fold failed to recover the topic.
    is_lost: Mask


def _map_gene_blocks(counts: Counts, design: BaseDesign, estimate: _BlockEstimator) -> list[Any]:
    """Return the indices of the non-empty genes, and each array from `estimate`, concatenated."""
    values_per_topic = 16 if isinstance(design, GroupDesign) else design.rank
    block_size, results = max(64, _MAX_BLOCK_VALUES // design.rank // values_per_topic), []
    with show_progress("Testing genes", total=counts.shape[1], unit="gene"):
        for gene_range, chunk in counts.iterate_gene_chunks():
            for start in range(0, n_genes := gene_range.stop - gene_range.start, block_size):
                stop = min(start + block_size, n_genes)
                indptr, *entries = design.drop_unused_cells(chunk.slice_rows(start, stop))
                if len(nonempty := np.flatnonzero(np.diff(indptr))):
                    rows = CsrArrays.from_arrays(np.append(0, indptr[nonempty + 1]), *entries)
                    genes = gene_range.start + start + nonempty
                    results.append((genes, *estimate(genes, rows)))
                update_progress(stop - start)
    return [np.concatenate(arrays) for arrays in zip(*results, strict=True)]


def _fit_rates(
    rows: CsrArrays, design: LoadingsDesign, folds: Integers, factors: Floats, options: DEOptions
) -> tuple[RateRegression, Floats, Floats]:
    """Return the regression, its rates and the null rates. Fills in the unknown `factors`."""
    is_unknown = np.isnan(factors[:, 0])
    if is_unknown.any():
        subset = (
            rows if is_unknown.all() else to_csr_arrays(rows.to_scipy(design.n_cells)[is_unknown])
        )
        prior = WEAK_PRIOR_COUNTS if options.calibrated else PRIOR_COUNTS
        factors[is_unknown] = estimate_batch_factors(
            design, subset, folds[is_unknown], options.pseudocount, prior
        )
    totals = rows.sum_rows()
    null_rates = totals / (factors @ design.batch_totals)
    regression = design.build_regression(rows, folds, factors, options.pseudocount)
    start = np.minimum(null_rates[:, None], totals[:, None] / regression.exposures)
    return regression, solve_rates(regression, start, 1e-3), null_rates


def estimate_conditional(
    counts: Counts,
    design: LoadingsDesign,
    factors: Floats,
    options: DEOptions,
    rng: np.random.Generator,
) -> GeneEstimates:
    """Sample each gene's posterior. `factors` is genes x batches, with NaN where unknown."""
    pool = RandomPool.from_rng(design.rank, options.n_draws, rng)
    seeds = rng.integers(2**63, size=counts.shape[1])
    contrasts = [NULL, LEAST_EXTREME] + ([] if options.reference is None else [options.reference])

    def estimate_block(genes: Integers, rows: CsrArrays) -> tuple[np.ndarray, ...]:
        folds = np.zeros(len(genes), np.intp)
        regression, rates, null_rates = _fit_rates(rows, design, folds, factors[genes], options)
        posterior = sample_posterior(
            regression, rates, null_rates, seeds[genes], pool, np.array(contrasts), options.level
        )
        return rates, null_rates, *posterior

    genes, rates, null_rates, summaries, sampler_stats = _map_gene_blocks(
        counts, design, estimate_block
    )
    changes = {c: extract_changes(summaries[:, i], rates, c) for i, c in enumerate(contrasts)}
    diagnostics = {"effective_draws": sampler_stats[:, 0], "moves": sampler_stats[:, 1]}
    shifts, is_lost = np.zeros(design.rank), np.zeros(rates.shape, bool)
    return GeneEstimates(genes, rates, null_rates, changes, diagnostics, shifts, is_lost)


def estimate_calibrated(
    counts: Counts,
    design: LoadingsDesign | GroupDesign,
    folds: Integers,
    factors: Floats,
    options: DEOptions,
    uses_cell_totals: bool,
) -> GeneEstimates:
    """Test each gene with the loadings of its fold.

    If the size factors are the cells' totals, each topic's rates should sum as the null rates do.
    """

    def estimate_block(genes: Integers, rows: CsrArrays) -> tuple[np.ndarray, ...]:
        if isinstance(design, GroupDesign):
            null_rates = rows.sum_rows() / design.batch_totals[0]
            rates, statistics = design.estimate_rates(rows, null_rates, options.pseudocount)
        else:
            block_design = design, folds[genes], factors[genes]
            regression, rates, null_rates = _fit_rates(rows, *block_design, options)
            statistics = compute_rate_statistics(regression, rates, null_rates, *block_design)
        return rates, null_rates, *statistics

    genes, rates, null_rates, *arrays = _map_gene_blocks(counts, design, estimate_block)
    statistics, extra_errors = RateStatistics(*arrays), np.zeros(rates.shape)
    shifts: Floats = np.zeros(design.rank)
    if (design.agreement < 1).any():
        agreement = design.agreement[folds[genes]]
        if uses_cell_totals:
            shifts = estimate_rate_shifts(rates, null_rates, agreement)
        drifts = estimate_drift_errors(
            rates, null_rates, agreement, design.exposure.sum(axis=(0, 1))
        )
        extra_errors = np.hypot(shifts, drifts)
    dispersions = shrink_dispersions(ResidualMoments(*statistics.residuals.T))
    changes = compare_topics(
        statistics, dispersions, design.topic_df.mean(axis=0), extra_errors, options.reference,
        options.level,
    )  # fmt: skip
    diagnostics = {"dispersion": dispersions.values, "degrees_of_freedom": dispersions.df}
    return GeneEstimates(
        genes, rates, null_rates, changes, diagnostics, shifts, np.isinf(extra_errors)
    )
