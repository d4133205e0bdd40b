"""Tests of whether a query's gene totals agree with the topics of a reference."""

from collections.abc import Sequence

import numpy as np

from ..matrix.counts import Counts, build_counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..screening.outer_join import extend_join_zeros, find_join_zeros, find_unmeasured_genes
from ..solvers.loadings import solve_loadings
from ..types import Floats, Integers, Mask

#: The least fraction of the expected counts that conclusive zeros hold after an outer join.
_MIN_ZERO_FILLED_FRACTION = 0.01
#: The study dispersion is estimated from this many most abundant genes.
_N_ABUNDANT_GENES = 300
#: A table is standardized if its concentration is below the first value, and the query's exceeds
#: the expected one by the second. In blood and pancreas, standardized tables had at most 2.2 and
#: at least 1.41; tables of expression at least 2.9 and at most 1.15.
_MAX_STANDARDIZED_CONCENTRATION, _MIN_CONCENTRATION_RATIO = 2.6, 1.3


def find_zero_filled_genes(
    counts: Counts, fit: Factorization, groupings: Sequence[Integers]
) -> Mask:
    """Return the genes that an outer join filled with zeros, in a group of cells or in all."""
    in_groups = find_unmeasured_genes(counts, groupings)
    observed, totals = counts.margins.nnz_per_gene, compute_expected_gene_totals(fit)[:, 0]
    # This assumes geometric counts, which have more zeros than real ones.
    expected = totals / (1 + totals / np.count_nonzero(counts.cell_totals))
    is_zero = find_join_zeros(observed, expected)
    if totals @ is_zero <= _MIN_ZERO_FILLED_FRACTION * totals.sum():
        return in_groups
    return in_groups | extend_join_zeros(is_zero, observed, expected)


def compute_expected_gene_totals(fit: Factorization, cells: Mask | slice = slice(None)) -> Floats:
    """Return genes x batches: the rates summed over `cells`. Without batches it has one column."""
    if fit.offset is None:
        return fit.factors @ fit.loadings[cells].sum(axis=0)[:, None]
    exposures = fit.offset.take(cells).sum_by_level(fit.loadings[cells])
    return fit.factors @ exposures.T * fit.offset.factors


def estimate_study_dispersion(counts: Counts, fit: Factorization) -> float:
    """Return the variance of log(observed / expected totals) beyond noise; 0 within a study.

    Another protocol shifts each gene's rate in all cells. Free factors for those shifts would also
    absorb real differences in composition. As additional dispersion, they only lower the weights
    of abundant genes.
    """
    observed, expected = counts.gene_totals, fit.factors @ fit.loadings.sum(axis=0)
    genes = np.argsort(-np.maximum(observed, expected))[:_N_ABUNDANT_GENES]
    observed, expected = observed[genes] + 5, expected[genes] + 5
    # Two standard errors, for Poisson noise and a coefficient of variation of 1 between cells.
    noise = 4 / expected + 4 / np.count_nonzero(counts.cell_totals)
    excess = np.maximum(np.log(observed / expected) ** 2 - noise, 0)
    # A protocol shifts most genes, and a biological difference only some.
    return float(excess.mean()) if np.median(excess) > 0 else 0.0


def _compute_relative_error(observed: Floats, expected: Floats) -> Floats:
    """Return each column's chi-squared statistic over its limit: 10% error plus twice Poisson."""
    variances = 2 * expected + (expected / 10) ** 2 + 1
    limits = np.maximum((1 - 1 / variances).sum(axis=0), 1e-300)
    return ((observed - expected) ** 2 / variances).sum(axis=0) / limits


def validate_batch_factors(observed: Floats, fit: Factorization) -> Mask:
    """Test each batch's factors against `observed`, the genes x batches totals.

    They pass if they fit the totals or, as for a single cell type, halve the error of factors of 1.
    """
    offset = fit.get_offset_or_identity()
    uncorrected = fit.factors @ offset.sum_by_level(fit.loadings).T
    errors = _compute_relative_error(observed, uncorrected * offset.factors)
    return errors <= np.maximum(_compute_relative_error(observed, uncorrected) / 2, 1)


def fits_every_topic(counts: Counts, fit: Factorization, cells: Mask) -> bool:
    """Test whether `fit` explains the gene totals of `cells`, grouped by their largest topic."""
    n_topics = fit.loadings.shape[1]
    codes = np.where(cells, fit.loadings.argmax(axis=1), n_topics)
    observed = counts.compute_group_totals(codes, n_topics + 1)[:, :-1]
    expected = [compute_expected_gene_totals(fit, codes == k).sum(axis=1) for k in range(n_topics)]
    return bool((_compute_relative_error(observed, np.transpose(expected)) <= 1).all())


def has_standardized_units(gene_totals: Floats, factors: Floats) -> bool:
    """Test whether `factors` were divided by each gene's standard deviation, as starCAT's are.

    That bounds every gene's value. So the top 2% of the genes hold far less of the topics than of
    the counts, whatever the query's cell types.
    """

    def compute_concentration(values: Floats) -> Floats:
        top_values = np.sort(values, axis=0)[-max(len(values) // 50, 1) :]
        return np.log(top_values.mean(axis=0) / values.mean(axis=0))

    factors = factors[:, factors.any(axis=0)]
    if compute_concentration(factors).mean() > _MAX_STANDARDIZED_CONCENTRATION:
        return False
    pooled = build_counts(gene_totals[None, :] * 1e6 / gene_totals.sum(), allow_fractional=True)
    expected = factors @ solve_loadings(pooled, Model(), factors)[0]
    # Sampling noise raises the concentration of a small query, so the expectation gets it too.
    expected = np.random.default_rng(0).poisson(expected * gene_totals.sum() / 1e6) + 1e-9
    limit = _MIN_CONCENTRATION_RATIO * max(float(compute_concentration(expected)), 1)
    return bool(compute_concentration(gene_totals) > limit)


def is_shuffled(gene_totals: Floats, factors: Floats) -> bool:
    """Test whether the abundant genes are clearly not those of the topics.

    With correct gene names, the ranks of the totals correlate with those of some topic or of the
    mean topic. Even between blood and tumours, the correlation was above 0.5.
    """
    from scipy.stats import rankdata

    # The test needs 30 genes, and totals with a coefficient of variation of 0.5 beyond noise.
    mean = gene_totals.mean()
    if np.count_nonzero(gene_totals > 1) < 30 or gene_totals.var() < 2 * mean + (mean / 2) ** 2:
        return False
    profiles = np.column_stack([gene_totals, factors, factors.mean(axis=1)])
    ranks = rankdata(profiles, axis=0) - (len(profiles) + 1) / 2
    norms = np.maximum(np.linalg.norm(ranks, axis=0), 1e-300)
    correlation = (ranks[:, 0] @ ranks[:, 1:] / norms[1:] / norms[0]).max()
    return bool(correlation < min(0.3, 4 / np.sqrt(len(profiles)) + 0.1))
