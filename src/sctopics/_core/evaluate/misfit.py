"""A score of how much of each cell the topics leave unexplained.

One cell's residuals are mostly noise, so their norm hardly separates a cell type that the topics
lack. But cells of that type share their residuals. The score is therefore the part of a cell's
squared Pearson residuals along the leading singular vectors of all cells' residuals, plus a small
multiple of its total excess over noise, which detects a single unusual cell.

The constants were chosen by leaving each cell type out of references of two blood data sets.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import svds

from ..matrix.counts import Block, Counts
from ..model.factorization import Factorization
from ..model.offsets import Offset
from ..types import Floats, Integers

#: The singular vectors are estimated from a sample of cells, in the genes that fit it worst.
_N_CELLS, _N_GENES, _N_COMPONENTS = 3000, 1500, 10
#: Residuals assume the variance mean + mean^2 / _NB_SIZE + _MIN_VARIANCE, and are clipped.
_NB_SIZE, _MIN_VARIANCE, _MAX_RESIDUAL = 2.0, 0.05, 5.0
_EXCESS_WEIGHT = 0.03
_CELLS_PER_CHUNK = 256


class _ScoredGenes(NamedTuple):
    """Indices among `n_total` genes, and their topics x genes and batches x genes factors."""

    indices: Integers
    n_total: int
    factors: Floats
    batch_factors: Floats


def sample_cells_by_depth(cell_totals: Floats, max_cells: int) -> Integers:
    """Return sorted indices of non-empty cells, evenly spaced over their ranks by total count."""
    cells = np.argsort(cell_totals, kind="stable")[np.count_nonzero(cell_totals == 0) :]
    n_sampled = min(max_cells, len(cells))
    return np.sort(cells[np.arange(n_sampled) * len(cells) // max(n_sampled, 1)])


def compute_misfit(counts: Counts, factorization: Factorization) -> Floats:
    """Return each cell's unexplained sum of squared residuals per count; NaN for an empty cell."""
    totals, n_genes, factors = counts.cell_totals, counts.shape[1], factorization.factors
    offset, cells = factorization.get_offset_or_identity(), sample_cells_by_depth(totals, _N_CELLS)
    loadings, codes = factorization.loadings.astype(np.float32), offset.codes
    blocks = (counts if len(cells) == len(totals) else counts.take(cells)).iterate_blocks()
    sample = sparse.vstack([block.by_cell.to_scipy(n_genes) for block in blocks], "csr")
    indices = _select_worst_genes(sample, loadings[cells], factors, offset.take(cells))
    transposed = (np.array(x[indices].T, np.float32, order="C") for x in (factors, offset.factors))
    genes = _ScoredGenes(indices, n_genes, *transposed)

    residuals, _ = _compute_residuals(sample[:, indices], loadings[cells], codes[cells], genes)
    eigenvalues, components = _compute_components(residuals)
    states = [(loadings[span], codes[span]) for span in counts.block_slices]
    results, _ = counts.map_reduce_blocks(_score_block, states, genes, components)
    coordinates, squared_norms, excess = np.split(
        np.vstack(counts.gather_states(results)), [-2, -1], 1
    )
    # Remove each sampled cell's own influence on the components.
    coordinates[cells] *= np.maximum(1 - squared_norms[cells] / eigenvalues, 0)
    # The last eigenvalue estimates the noise level.
    weights = 1 - (eigenvalues[-1] if len(eigenvalues) > _N_COMPONENTS else 0) / eigenvalues
    scores = coordinates**2 @ weights + _EXCESS_WEIGHT * np.maximum(excess[:, 0], 0)
    return np.divide(scores, totals, out=np.full(len(totals), np.nan), where=totals > 0)


def _select_worst_genes(
    sample: sparse.csr_array, loadings: Floats, factors: Floats, offset: Offset
) -> Integers:
    """Return the genes with the highest squared residuals over variance, without forming either."""
    codes, batch_factors = offset.codes, offset.factors
    if (n_genes := len(factors)) <= _N_GENES:
        return np.arange(n_genes)
    rate_sums, squared_rates, products = np.zeros((3, n_genes))
    for batch in np.unique(codes):
        batch_loadings, profiles = loadings[codes == batch], factors * batch_factors[:, [batch]]
        gram = batch_loadings.T @ batch_loadings
        rate_sums += profiles @ batch_loadings.sum(axis=0)
        squared_rates += np.einsum("gk,gk->g", profiles @ gram, profiles)
        products += np.einsum("gk,gk->g", sample[codes == batch].T @ batch_loadings, profiles)
    squared_counts = np.bincount(sample.indices, np.square(sample.data, dtype=np.float64), n_genes)
    # The pseudocount of 5 keeps a gene with a single unexpected count from ranking first.
    variances = rate_sums + squared_rates / _NB_SIZE + 5
    dispersions = (squared_counts - 2 * products + squared_rates) / variances
    return np.sort(np.argsort(-dispersions, kind="stable")[:_N_GENES])


def _compute_residuals(
    observed: sparse.csr_array, loadings: Floats, batch_codes: Integers, genes: _ScoredGenes
) -> tuple[Floats, Floats]:
    """Return the Pearson residuals, and each cell's expected sum of squares under Poisson noise."""
    means = loadings @ genes.factors
    means *= genes.batch_factors[batch_codes if len(genes.batch_factors) > 1 else 0]
    precisions = 1 / (means * (1 + means / _NB_SIZE) + _MIN_VARIANCE)
    residuals = (observed.toarray() - means) * np.sqrt(precisions)
    noise = np.einsum("cg,cg->c", means, precisions)
    return np.clip(residuals, -_MAX_RESIDUAL, _MAX_RESIDUAL, out=residuals), noise


def _compute_components(residuals: Floats) -> tuple[Floats, Floats]:
    """Return the largest squared singular values in descending order, and genes x components."""
    rank = _N_COMPONENTS + 1
    if min(residuals.shape) <= 10 * rank or not residuals.any():
        _, values, components = linalg.svd(residuals, full_matrices=False)
    else:
        _, values, components = svds(residuals, rank, tol=1e-2, rng=0)
    order = np.argsort(-values)[:rank]
    return np.maximum(values[order].astype(np.float64) ** 2, 1e-12), components[order].T


def _score_block(
    block: Block, state: tuple[Floats, Integers], _: None, genes: _ScoredGenes, components: Floats
) -> tuple[Floats, None]:
    """Return per cell: the coordinates, the sum of squared residuals, and its excess over noise."""
    observed = block.by_cell.to_scipy(genes.n_total)[:, genes.indices]
    (loadings, codes), scores = state, []
    for start in range(0, observed.shape[0], _CELLS_PER_CHUNK):
        chunk = slice(start, start + _CELLS_PER_CHUNK)
        residuals, noise = _compute_residuals(observed[chunk], loadings[chunk], codes[chunk], genes)
        squares = np.einsum("cg,cg->c", residuals, residuals)
        scores.append(np.column_stack([residuals @ components, squares, squares - noise]))
    return np.vstack(scores, dtype=np.float64), None
