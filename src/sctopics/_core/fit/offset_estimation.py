"""Estimating an offset's multipliers in alternation with the factors, or with the loadings only."""

from dataclasses import replace

import numpy as np

from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.loadings import solve_loadings
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from ..types import Floats, Mask
from .refinement import run_newton_iterations

#: The tolerance on `_measure_change`. At 0.01, simulated batches with a cell type of their own
#: stopped early.
_TOLERANCE, _MAX_ROUNDS = 0.005, 12
#: The same with fixed topics, where a round is far cheaper.
_FIXED_TOPICS_TOLERANCE, _MAX_FIXED_TOPICS_ROUNDS = _TOLERANCE / 20, 8 * _MAX_ROUNDS


def fit_offset(state: SolverState) -> SolverState:
    """Alternate the multipliers with two iterations of both factors. Return the final state."""
    problem, counts = state.problem, state.problem.counts
    offset = problem.model.offset
    assert offset is not None
    level_fractions = (offset.sum_by_level(counts.cell_totals) / counts.total).astype(np.float32)
    for _ in range(_MAX_ROUNDS):
        loadings, factors, _ = run_newton_iterations(state, 2)
        multipliers = offset.estimate(counts, problem.level_totals, loadings, factors).factors
        if not problem.model.n_fixed_topics:
            # Rescale so that the factors describe the average level.
            means = (multipliers @ level_fractions)[:, None]
            multipliers, factors = multipliers / means, factors * means
            loadings, factors = loadings * factors.sum(axis=0), factors / factors.sum(axis=0)
        has_converged = _measure_change(problem, multipliers) < _TOLERANCE
        problem = problem.with_hyperparameters({"batch_factors": multipliers})
        state = SolverState.from_factorization(problem, Factorization(loadings, factors))
        if has_converged:
            break
    return state


def fit_new_levels(counts: Counts, model: Model, factors: Floats, is_new: Mask) -> Model:
    """Return `model` with the multipliers of the levels `is_new` estimated, given `factors`."""
    problem, loadings = Problem(counts, model.with_hyperparameters({"sparsity": 0.0})), None
    for _ in range(_MAX_FIXED_TOPICS_ROUNDS * is_new.any()):
        loadings = solve_loadings(counts, problem.model, factors, initial=loadings, max_steps=2)
        offset = problem.model.offset
        assert offset is not None
        estimate = offset.estimate(counts, problem.level_totals, loadings, factors)
        multipliers = np.where(is_new, estimate.factors, offset.factors)
        change = _measure_change(problem, multipliers)
        problem = problem.with_hyperparameters({"batch_factors": multipliers})
        if change < _FIXED_TOPICS_TOLERANCE:
            break
    return replace(model, offset=problem.model.offset)


def _measure_change(problem: Problem, multipliers: Floats) -> float:
    """Return the count-weighted mean relative change of the multipliers, in the worst level."""
    offset = problem.model.offset
    assert offset is not None
    changes = np.einsum("gb,gb->b", np.abs(multipliers / offset.factors - 1), problem.level_totals)
    return float((changes / (offset.sum_by_level(problem.counts.cell_totals) + 1)).max())
