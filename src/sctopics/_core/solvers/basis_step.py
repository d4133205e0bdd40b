"""The change-of-basis step, along the directions in which alternating updates are slowest.

For any invertible T, the loadings L T and the factors F T^-T have the same rates as L and F, so
only the penalties and the bounds at 0 determine T. An update of one factor changes the rates, and
moves only a few percent of the way along these directions.

Let T = I + E. Entry (j, k) of E adds a row's w[j] to its w[k], which lifts a w[k] off its bound.
With s and h the slope and the curvature of the loss in the values at their bounds, one factor
contributes the gradient sum(w[j] s[k]) and the curvature sum(w[j]^2 h[k]) to that entry. The terms
of both factors give a diagonal Newton step. docs/internals.md has the derivation.
"""

import numpy as np

from ..types import Floats

# Both constants minimise the number of iterations on the data of benchmarks.fit.
#: The largest fraction of one topic that a step moves into another.
_MAX_MOVED_FRACTION = 0.1
#: Added curvature, for the values that would reach their bound during the step.
_DAMPING = 0.015


class BasisStepSolver:
    """Computes T for each iteration, with a step scale per entry of E."""

    def __init__(self) -> None:
        self._step_scale: Floats | float = 0.7
        self._previous_step: Floats | float = 0.0
        self._predicted_decrease = 0.0

    def compute_matrix(
        self, cell_terms: Floats, gene_terms: Floats, loading_sums: Floats, factor_sums: Floats
    ) -> Floats:
        """Return T, from each factor's `UpdateSummary.basis_terms` and column sums."""
        loading_sums, identity = np.maximum(loading_sums, 1e-30), np.eye(len(loading_sums))
        size_ratios = loading_sums / loading_sums[:, None]
        damping = _DAMPING * (loading_sums * factor_sums)[:, None] / size_ratios**2 + 1e-300
        slopes = cell_terms[:, 0] - gene_terms[:, 0].T
        step = slopes / (cell_terms[:, 1] + gene_terms[:, 1].T + damping) * (1 - identity)
        # An entry whose sign flips has overshot.
        scale_factors = np.where(step * self._previous_step < 0, 0.5, 1.2)
        self._step_scale, self._previous_step = (
            np.minimum(self._step_scale * scale_factors, 1),
            step,
        )
        bound = _MAX_MOVED_FRACTION * size_ratios
        change = np.clip(self._step_scale * step, -bound, bound)
        self._predicted_decrease = float(np.vdot(slopes, change))
        return identity + change

    def update_step_scale(self, actual_decrease: float) -> None:
        """Halve the step scale if `actual_decrease` is below the prediction for the last step.

        Otherwise the solver can stall, with each iteration undoing the last change of basis.
        """
        if actual_decrease < self._predicted_decrease:
            self._step_scale = self._step_scale / 2
        self._predicted_decrease = 0.0
