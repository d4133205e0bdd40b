"""Small dense samples of the counts, on which the checks before a fit run."""

import numpy as np

from ..types import Floats, Integers

_POWER_ITERATIONS = 3
#: Pearson residuals are clipped to this magnitude, so that no single count defines a component.
_MAX_RESIDUAL = 5.0


def sample_indices(indices: Integers, max_size: int) -> Integers:
    """Return at most `max_size` of the indices, sorted. The seed is fixed, for repeatability."""
    if len(indices) <= max_size:
        return indices
    return np.sort(np.random.default_rng(0).choice(indices, max_size, replace=False))


def select_top_genes(scores: Floats | Integers, max_size: int) -> Integers:
    """Return the sorted indices of at most `max_size` genes with the highest positive scores."""
    size = min(max_size, int(np.count_nonzero(scores)))
    return np.sort(np.argpartition(-scores, size - 1)[:size])


def compute_pearson_residuals(matrix: Floats) -> Floats:
    """Return the clipped Pearson residuals of a cells x genes matrix under independence."""
    expected = np.outer(matrix.sum(axis=1), matrix.sum(axis=0) / (matrix.sum() + 1e-30))
    residuals = (matrix - expected) / np.sqrt(expected + 1e-30)
    return residuals.clip(-_MAX_RESIDUAL, _MAX_RESIDUAL)


def compute_principal_axes(matrix: Floats, n_components: int) -> Floats:
    """Approximate the leading right singular vectors, as columns, by subspace iteration."""
    shape = matrix.shape[1], n_components
    axes: Floats = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_POWER_ITERATIONS):
        axes = np.linalg.qr(matrix.T @ (matrix @ axes))[0]
    scores = matrix @ axes
    return axes @ np.linalg.eigh(scores.T @ scores)[1][:, ::-1]
