"""Short runs of iterations, from which the stages of a fit are composed."""

import numpy as np

from ..backends.protocol import RowUpdateOptions
from ..model.factorization import Factorization
from ..progress import update_progress
from ..solvers.alternating import AlternatingSolver
from ..solvers.iteration import update_factors
from ..solvers.problem import Problem
from ..solvers.solver import SolverOptions
from ..solvers.state import SolverState
from .initialization import METHODS, insert_fixed_factors

_N_INITIAL_EM_ITERATIONS = 8
#: The smoothing after the topics or the loss have changed, which lets values near 0 grow again.
SMOOTHING_WEIGHT = 0.02
#: `run_newton_iterations` stops at a decrease below this fraction of the log-likelihood.
_COARSE_TOLERANCE = 2e-4


def initialize_state(
    problem: Problem, method: str, rank: int, rng: np.random.Generator
) -> SolverState:
    """Initialise the factors by `METHODS[method]` and the loadings uniformly, and run EM."""
    loadings = np.outer(problem.counts.cell_totals, np.full(rank, 1 / rank))
    factors = METHODS[method](problem.offset_corrected, rank, rng)
    if problem.model.n_fixed_topics:
        factors = insert_fixed_factors(problem, factors)
    return run_em_iterations(problem, Factorization(loadings, factors), _N_INITIAL_EM_ITERATIONS)


def run_em_iterations(
    problem: Problem,
    factorization: Factorization,
    n_iterations: int,
    *,
    smoothing_weight: float = 0,
    momentum: float = 0.5,
) -> SolverState:
    """Mix each row with its marginal profile at `smoothing_weight`, and run EM iterations.

    Far from an optimum, Newton steps would set many values to 0, from which they do not recover.
    """
    counts, (loadings, factors, _) = problem.counts, factorization
    if weight := smoothing_weight:
        topic_totals = np.ones(len(loadings)) @ loadings
        marginal = (weight * counts.cell_totals)[:, None] @ (topic_totals / topic_totals.sum())[
            None
        ]
        loadings = (1 - weight) * loadings + marginal
        factors = (1 - weight) * factors + weight / counts.total * counts.gene_totals[:, None]
    state = SolverState.from_factorization(problem, Factorization(loadings, factors))
    for _ in range(n_iterations):
        state, _ = update_factors(state, RowUpdateOptions(state.rank, momentum=momentum))
        update_progress()
    return state


def run_newton_iterations(state: SolverState, max_iterations: int) -> Factorization:
    """Run from 2 to `max_iterations` Newton iterations, to `_COARSE_TOLERANCE`."""
    solver = AlternatingSolver(state, SolverOptions()).run(max_iterations=2)
    for _ in range(max_iterations - 2):
        if 0 < solver.losses[-2] - solver.loss < _COARSE_TOLERANCE * solver.loglik_magnitude:
            break
        solver.run(max_iterations=1)
    return solver.next_state.to_factorization()
