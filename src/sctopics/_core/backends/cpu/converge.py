"""Solving rows to convergence while the other factor is fixed, as in projection."""

from collections.abc import Callable

import numpy as np

from ...matrix.packing import SortedRows
from ...simd.lanes import to_padded_array
from ...types import Floats, Integers, Mask
from ..protocol import MIN_FRACTION, RowLossTerms, RowUpdateOptions
from .state import PaddedState
from .update import update_rows

#: Rows take only a few steps, so each quadratic model is minimised accurately.
_N_SWEEPS = 32
#: The lower bound on a topic's initial fraction of a row, times the rank.
_MIN_INITIAL_FRACTION = 0.03
#: A value that falls at a step's maximum rate, to fewer counts than this, is set to the floor.
_VANISHING_COUNTS = 0.5
#: For totals in this range the tolerance is inversely proportional to the row's total.
_TOLERANCE_TOTALS = (1e3, 1e7)
#: A step at most doubles a value that is far too small, so its relative growth is bounded too. At
#: tol=1e-5, the relative gradient that remains is at most the square of 0.04.
_MAX_GROWTH_PER_TOL = 4000


def iterate_until_converged(
    order: Integers, take_step: Callable[[Integers], Mask], max_steps: int
) -> None:
    """Call `take_step` on the rows that it last reported as unconverged, until there are none."""
    for _ in range(max_steps):
        if not len(order):
            return
        order = order[take_step(order)]


def _estimate_initial_fractions(
    rows: SortedRows, fixed: PaddedState, terms: RowLossTerms, uniform: Floats
) -> Floats:
    """Take one Fisher scoring step from the `uniform` values, where all rows share one matrix."""
    rank, state, totals = fixed.rank, PaddedState.from_values(uniform), terms.totals
    update_rows(rows, fixed, state, terms._replace(penalties=()), RowUpdateOptions(rank), state)
    topic_counts = state.values / uniform.clip(1e-300) * (totals / rank)[:, None]
    weights = terms.column_weights if len(terms.column_weights) else np.ones(len(fixed.values))
    profiles = fixed.values * weights[:, None]
    profiles = profiles / np.maximum(np.ones(len(profiles)) @ profiles, 1e-300)
    information = profiles.T @ (profiles / np.maximum(profiles @ np.ones(rank), 1e-300)[:, None])
    scored = topic_counts[rows.order] @ np.linalg.inv(information + 1e-3 * np.eye(rank))
    return np.maximum(scored / totals[rows.order, None], _MIN_INITIAL_FRACTION / rank)


def solve_rows(
    rows: SortedRows,
    fixed: PaddedState,
    terms: RowLossTerms,
    initial: Floats | None,
    tol: float,
    max_steps: int,
) -> Floats:
    """Implement `Backend.solve_rows`."""
    rows = rows._replace(order=rows.order[terms.totals[rows.order] > 0])
    terms = terms._replace(linear_terms=to_padded_array(terms.linear_terms))
    # The value at which a single topic would explain all of a row's counts.
    scales = terms.totals[:, None] / terms.linear_terms[terms.term_indices, : fixed.rank]
    fractions = np.zeros(scales.shape)
    if initial is None:
        fractions[rows.order] = _estimate_initial_fractions(rows, fixed, terms, scales / fixed.rank)
    else:
        fractions[rows.order] = np.maximum(initial[rows.order] / scales[rows.order], MIN_FRACTION)
    state = PaddedState.from_values(fractions * scales)
    options = RowUpdateOptions(fixed.rank, _N_SWEEPS)

    def take_step(order: Integers) -> Mask:
        update_rows(rows._replace(order=order), fixed, state, terms, options, state)
        scale, totals, previous = scales[order], terms.totals[order, None], fractions[order]
        current = state.values[order] / scale
        change = current - previous
        current[(current < previous / 4) & (current * totals < _VANISHING_COUNTS)] = MIN_FRACTION
        fractions[order], state.values[order] = current, current * scale
        # Newton's method leaves an error of up to change^2 / value.
        limit = tol * _TOLERANCE_TOTALS[0] / np.clip(totals, *_TOLERANCE_TOTALS)
        is_growing = change > min(_MAX_GROWTH_PER_TOL * tol, 0.5) * previous
        return np.asarray(((change**2 > limit * previous) | is_growing).any(axis=1))

    iterate_until_converged(rows.order, take_step, max_steps)
    # The floor was needed only to keep the rates positive during the steps.
    return np.where(fractions > 1.2 * MIN_FRACTION, state.values, np.float64(0))
