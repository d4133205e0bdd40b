"""Comparison of observed counts with multinomial moments, without a cells x genes array.

With N a cell's total and p its gene probabilities, a count has the mean m = N p and the variance
m - m^2 / N. As m is bilinear, sums of m^2 over cells or genes are K x K quadratic forms.
"""

import numpy as np

from ..backends.cpu.detection import sum_detection_probabilities
from ..matrix.counts import Block, Counts
from ..model.factorization import Factorization
from ..types import Floats, Integers

#: The expected zeros are exact up to this many cells, and use a sample of this size beyond.
_MAX_SAMPLE_SIZE = 4096
#: The maximum weight of a cell in a gene's dispersion, in multiples of the median total count.
_MAX_RELATIVE_DEPTH = 3


def compute_diagnostics(
    counts: Counts, factorization: Factorization
) -> tuple[dict[str, Floats], Floats]:
    """Return per-gene statistics over the non-empty cells, and each cell's dispersion."""
    totals, offset = counts.cell_totals, factorization.get_offset_or_identity()
    n_cells, n_genes = np.count_nonzero(totals), counts.shape[1]
    codes, batch_factors, factors = offset.codes, offset.factors, factorization.factors
    scales = _divide(totals, factorization.compute_expected_totals(), 0)
    loadings = factorization.loadings * scales[:, None]
    inverse_totals = _divide(np.ones(len(totals)), totals, 0)
    # Gene weights are capped, or one count in a rare gene would dominate a cell's dispersion.
    weights = 1 / (counts.gene_totals / counts.total + 1 / n_genes)
    # A very deep cell would dominate a gene's dispersion, and the topics overfit such a cell.
    max_depth = _MAX_RELATIVE_DEPTH * np.median(totals[totals > 0])
    cell_weights = np.minimum(max_depth * inverse_totals, 1)

    # Sums of m, m^2, m^2 / N, and with cell weights of m^2 and of the variance m - m^2 / N.
    means, squares, corrections, weighted_squares, weighted_variances = np.zeros((5, n_genes))
    # Sums of m and m^2 with gene weights.
    cell_means, cell_squares = np.zeros((2, len(totals)))
    for batch, multipliers in enumerate(batch_factors.T):
        cells = np.flatnonzero(codes == batch)
        rows, profiles = loadings[cells], factors * multipliers[:, None]
        means += profiles @ rows.sum(axis=0)
        squares += _compute_quadratic(profiles, rows.T @ rows)
        corrections += _compute_quadratic(profiles, rows.T * inverse_totals[cells] @ rows)
        weighted_rows = rows.T * cell_weights[cells]
        weighted_squares += _compute_quadratic(profiles, weighted_rows @ rows)
        weighted_variances += profiles @ weighted_rows.sum(axis=1)
        weighted_variances -= _compute_quadratic(
            profiles, weighted_rows * inverse_totals[cells] @ rows
        )
        cell_means[cells] = rows @ (weights @ profiles)
        cell_squares[cells] = _compute_quadratic(rows, profiles.T * weights @ profiles)

    states = [(loadings[span], codes[span], cell_weights[span]) for span in counts.block_slices]
    results, (observed_squares, residuals) = counts.map_reduce_blocks(
        _sum_residuals, states, factors, batch_factors, weights
    )
    cell_residuals = np.concatenate(counts.gather_states(results)) + cell_squares
    variance_sums, mean = means - corrections, counts.gene_totals / n_cells
    rate_variance = np.maximum(squares / n_cells - (means / n_cells) ** 2, 0)
    gene_statistics = {
        "mean": mean,
        "expected_mean": means / n_cells,
        "variance": np.maximum(observed_squares / n_cells - mean**2, 0),
        "expected_variance": rate_variance + variance_sums * (n_cells - 1) / n_cells**2,
        "zeros": 1 - counts.margins.nnz_per_gene / n_cells,
        "expected_zeros": _estimate_zero_rates(loadings, factors, codes, batch_factors, totals),
        "dispersion": _divide(residuals + weighted_squares, weighted_variances, np.nan),
    }
    cell_variances = cell_means - cell_squares * inverse_totals
    return gene_statistics, _divide(cell_residuals, cell_variances, np.nan)


def _divide(numerator: Floats, denominator: Floats, default: float) -> Floats:
    out = np.full(len(numerator), default, float)
    return np.divide(numerator, denominator, out=out, where=denominator > 0)


def _compute_quadratic(rows: Floats, form: Floats) -> Floats:
    return np.einsum("ik,ik->i", rows @ form, rows)


def _sum_residuals(
    block: Block,
    state: tuple[Floats, Integers, Floats],
    accumulator: Floats | None,
    factors: Floats,
    batch_factors: Floats,
    weights: Floats,
) -> tuple[Floats, Floats]:
    """Return weighted sums of x^2 - 2 x m per cell; add those and x^2 per gene to `accumulator`."""
    loadings, codes, cell_weights = state
    matrix = block.by_cell.to_scipy(len(factors)).astype(np.float64)
    squared = matrix.power(2)
    if batch_factors.shape[1] > 1:
        matrix.data *= batch_factors[matrix.indices, np.repeat(codes, np.diff(matrix.indptr))]
    else:
        factors = factors * batch_factors
    products = np.einsum("ck,ck->c", loadings, matrix @ (factors * weights[:, None]))
    gene_products = np.einsum("gk,gk->g", factors, matrix.T @ (loadings * cell_weights[:, None]))
    sums = np.stack([squared.sum(axis=0), cell_weights @ squared - 2 * gene_products])
    return squared @ weights - 2 * products, sums if accumulator is None else accumulator + sums


def _estimate_zero_rates(
    loadings: Floats, factors: Floats, codes: Integers, batch_factors: Floats, totals: Floats
) -> Floats:
    """Return each gene's mean of (1 - p)^N, for rates that sum to each cell's total."""
    cells, weights = _sample_cells(loadings, totals, codes)
    proportions = loadings[cells] / totals[cells, None]
    nonzero = sum_detection_probabilities(
        proportions, totals[cells], weights, codes[cells], factors, batch_factors
    )
    return np.clip(1 - nonzero, 0, 1)


def _sample_cells(loadings: Floats, totals: Floats, codes: Integers) -> tuple[Integers, Floats]:
    """Return cell indices, and importance weights for a mean over all non-empty cells.

    Sampling is systematic over cells sorted by batch, largest topic and depth. Half of the
    probability is divided equally among the topics, so that a rare topic's markers are sampled.
    """
    cells = np.flatnonzero(totals)
    if len(cells) <= _MAX_SAMPLE_SIZE:
        return cells, np.full(len(cells), 1 / len(cells))
    cells = cells[np.lexsort((totals[cells], loadings.argmax(axis=1)[cells], codes[cells]))]
    topic_fractions = loadings @ _divide(np.ones(loadings.shape[1]), loadings.sum(axis=0), 0)
    probabilities = 1 / len(cells) + topic_fractions[cells] / loadings.shape[1]
    cdf = probabilities.cumsum()
    sample = np.searchsorted(cdf, (np.arange(_MAX_SAMPLE_SIZE) + 0.5) * cdf[-1] / _MAX_SAMPLE_SIZE)
    weights = 1 / probabilities[sample]
    return cells[sample], weights / weights.sum()
