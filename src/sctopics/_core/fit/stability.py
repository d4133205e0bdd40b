"""Correlations between the topics of different fits of the same cells."""

from collections.abc import Sequence

import numpy as np

from ..arrays import normalize_rows
from ..types import Floats


def standardize_proportions(loadings: Floats) -> Floats:
    """Return the proportions as centred unit columns, whose inner products are correlations."""
    proportions, has_counts = normalize_rows(loadings), loadings.any(axis=1, keepdims=True)
    proportions -= proportions.sum(axis=0) / max(1, int(np.count_nonzero(has_counts)))
    proportions *= has_counts
    proportions /= np.maximum(np.sqrt(np.einsum("ck,ck->k", proportions, proportions)), 1e-300)
    return proportions


def compute_stability(loadings: Floats, other_loadings: Sequence[Floats]) -> Floats:
    """Return each topic's mean correlation, over the cells, with its match in the other fits.

    The matching is one to one, so that one topic cannot support both halves of a split program.
    """
    from scipy.optimize import linear_sum_assignment

    if loadings.shape[1] == 1:
        return np.ones(1)
    standardized, scores = standardize_proportions(loadings), []
    for other in other_loadings:
        correlations = np.clip(standardized.T @ standardize_proportions(other), 0, 1)
        scores.append(correlations[linear_sum_assignment(correlations**2, maximize=True)])
    return np.mean(scores, axis=0)
