"""Testing whether batches hold different populations, whose differences batch factors would absorb.

Distance alone does not tell, since a change of protocol can separate batches completely. But
batches with common cell types vary along common axes, and sorted populations do not. So the
variance between the batches is compared with the within-batch covariance that they share.
"""

import numpy as np

from ..matrix.counts import Counts
from ..types import Floats, Integers
from .sketch import (
    compute_pearson_residuals,
    compute_principal_axes,
    sample_indices,
    select_top_genes,
)

_MAX_SAMPLE_CELLS, _N_GENES, _N_COMPONENTS, _MIN_BATCH_CELLS = 2000, 1000, 20, 15
#: The least variance between batches, relative to that within them.
_MIN_VARIANCE_RATIO = 0.2
#: Batches whose covariances have a mean cosine above this share their cell types.
_MAX_ALIGNMENT = 0.7
#: The least ratio of the variance between batches to the shared covariance times that cosine.
_MIN_SEPARATION = 8.0
#: Strong batch factors distort the axes. So batches also share their cell types if the other
#: batches' axes explain this fraction of the variance of a batch's leading scores.
_MAX_EXPLAINED_FRACTION, _MAX_COMPARED_BATCHES = 0.9, 8


def are_batches_disjoint(counts: Counts, batch_codes: Integers) -> bool:
    """Return whether the batches have almost no cell types in common."""
    cells = sample_indices(np.flatnonzero(counts.cell_totals), _MAX_SAMPLE_CELLS)
    codes = batch_codes[cells]
    sizes = np.bincount(codes)
    batches = np.flatnonzero(sizes >= _MIN_BATCH_CELLS)
    if len(batches) < 2:
        return False
    genes = select_top_genes(counts.gene_totals, _N_GENES)
    sample = counts.take_dense(cells, genes).astype(np.float32)
    weights, pooled = sizes[batches] / sizes[batches].sum(), _normalize_residuals(sample)
    means = np.array([pooled[codes == batch].mean(axis=0) for batch in batches])
    between = weights @ np.square(means - weights @ means).sum(axis=1)

    # Residuals about each batch's own profile are nearly free of its factors.
    residuals = [_normalize_residuals(sample[codes == batch]) for batch in batches]
    axes = compute_principal_axes(np.vstack(residuals), _N_COMPONENTS)
    covariances = np.array([np.atleast_2d(np.cov((part @ axes).T)) for part in residuals])
    eigenvalues = np.linalg.eigvalsh(covariances)
    within = weights @ eigenvalues.sum(axis=1)
    # Sampling noise is isotropic, and would make any two batches seem aligned.
    covariances -= eigenvalues.mean(axis=1)[:, None, None] * np.eye(axes.shape[1])
    products = np.einsum("aij,bij->ab", covariances, covariances)
    cosines = products / (np.sqrt(np.outer(products.diagonal(), products.diagonal())) + 1e-30)
    pair_weights = np.outer(weights, weights) - np.diag(weights**2)
    alignment = np.average(cosines, weights=pair_weights)
    shared = np.sqrt(max(np.average(products, weights=pair_weights), 0))
    return bool(
        between > _MIN_VARIANCE_RATIO * within
        and alignment < _MAX_ALIGNMENT
        and between > _MIN_SEPARATION * shared * alignment
        and _compute_explained_fraction(residuals) < _MAX_EXPLAINED_FRACTION
    )


def _compute_explained_fraction(residuals: list[Floats]) -> float:
    """Return the mean R^2 of a batch's 3 leading scores on its scores along the others' 5 axes."""
    residuals, fractions = sorted(residuals, key=len)[-_MAX_COMPARED_BATCHES:], []
    for index, batch in enumerate(residuals):
        others = np.vstack(residuals[:index] + residuals[index + 1 :])
        centered = batch - batch.mean(axis=0)
        scores = centered @ compute_principal_axes(batch, 6)[:, :3]
        basis = np.linalg.qr(centered @ compute_principal_axes(others, 8)[:, :5])[0]
        fractions.append(np.square(basis.T @ scores).sum() / (np.square(scores).sum() + 1e-30))
    return float(np.average(fractions, weights=[len(batch) for batch in residuals]))


def _normalize_residuals(matrix: Floats) -> Floats:
    """Return Pearson residuals with rows of unit length, so that deep cells do not dominate."""
    residuals = compute_pearson_residuals(matrix)
    return residuals / (np.linalg.norm(residuals, axis=1, keepdims=True) + 1e-30)
