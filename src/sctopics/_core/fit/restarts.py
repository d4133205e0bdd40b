"""Further initialisations of one fit, and the stability of its topics across them."""

from collections.abc import Sequence

import numpy as np

from ..solvers.alternating import AlternatingSolver
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from ..types import Floats
from .options import FitOptions
from .overcomplete import fit_overcomplete, is_underdetermined, prune_to_rank
from .refinement import initialize_state, run_em_iterations
from .stability import compute_stability
from .subsampling import Subsample, extend_to_all_cells

_ITERATIONS_PER_ROUND = 3
#: With so few genes the likelihood has many distant optima, so a fit gets this many restarts.
_MAX_PANEL_GENES, _N_PANEL_RESTARTS = 1000, 7
#: The perturbations of an underdetermined fit, and the EM and Newton iterations after each.
_N_PERTURBATIONS, _N_EM_ITERATIONS, _N_NEWTON_ITERATIONS = 2, 15, 8
#: A restart must lower the loss by this fraction of the log-likelihood, its error in float32.
_MIN_IMPROVEMENT = 1e-7


def run_restarts(
    solver: AlternatingSolver,
    subsample: Subsample,
    options: FitOptions,
    rngs: Sequence[np.random.Generator],
) -> tuple[AlternatingSolver, Floats]:
    """Return the best of the finished `solver` and one restart per generator, and its stability.

    `solver` does not depend on `n_init`, so more restarts never give a higher loss.
    """
    if not rngs:
        return solver, np.full(solver.best_state.rank, np.nan)
    target = subsample.problem.with_hyperparameters(solver.problem.model.hyperparameters)
    restarts = [_create_restart(subsample.problem, target, options, rng) for rng in rngs]
    best_restart = _run_successive_halving(restarts)
    restarts.remove(best_restart)
    runner_up = extend_to_all_cells(_perturb_and_refit(best_restart), subsample, solver.problem)
    if runner_up.run().loss < solver.loss - _MIN_IMPROVEMENT * solver.loglik_magnitude:
        solver, runner_up = runner_up, solver
    cells = slice(None) if subsample.cells is None else subsample.cells
    best, *others = (
        other.best_state.to_factorization().loadings[slice(None) if other in restarts else cells]
        for other in (solver, runner_up, *restarts)
    )
    return solver, compute_stability(best, others)


def escape_local_minimum(
    state: SolverState, options: FitOptions, rng: np.random.Generator
) -> AlternatingSolver:
    """Return a solver from `state`, or from a better start where the likelihood has many optima."""
    solver, problem = AlternatingSolver(state, options.solver), state.problem
    is_panel = np.count_nonzero(problem.counts.gene_totals) <= _MAX_PANEL_GENES
    if is_panel and options.rank > 2 and options.estimator == "mle":
        restarts = [
            _create_restart(problem, problem, options, rng) for _ in range(_N_PANEL_RESTARTS)
        ]
        best_state = _run_successive_halving([solver, *restarts]).best_state
        solver = AlternatingSolver(best_state, options.solver)
    return _perturb_and_refit(solver)


def _create_restart(
    initial: Problem, target: Problem, options: FitOptions, rng: np.random.Generator
) -> AlternatingSolver:
    """Return a solver of `target`. Its search fits the extra topics to `initial`."""
    assert isinstance(options.init, str)
    if options.init == "spectral":
        factorization = fit_overcomplete(initial, options.rank, rng, reduced_budget=True)
        state = prune_to_rank(
            target, factorization, options.rank, "likelihood", reduced_budget=True
        )
    else:
        state = initialize_state(target, options.init, options.rank, rng)
    return AlternatingSolver(state, options.solver)


def _run_successive_halving(solvers: Sequence[AlternatingSolver]) -> AlternatingSolver:
    """Discard the worse half of `solvers` after each round of iterations. Return the last one."""
    while len(solvers) > 1:
        solvers = sorted(solvers, key=lambda solver: solver.run(_ITERATIONS_PER_ROUND).loss)
        solvers = solvers[: len(solvers) // 2]
    return solvers[0]


def _perturb_and_refit(solver: AlternatingSolver) -> AlternatingSolver:
    """If the problem is underdetermined, smooth both factors and refit. Keep the lowest loss."""
    problem, rank = solver.problem, solver.best_state.rank
    # With the sparsity penalty, this gave neither better nor more reproducible topics.
    has_sparsity = problem.model.hyperparameters["sparsity"]
    if rank == 1 or has_sparsity or not is_underdetermined(problem.counts, rank):
        return solver
    solver.run(_N_NEWTON_ITERATIONS)
    for _ in range(_N_PERTURBATIONS):
        factorization = solver.best_state.to_factorization()
        state = run_em_iterations(
            problem, factorization, _N_EM_ITERATIONS, smoothing_weight=0.99, momentum=0.8
        )
        perturbed = AlternatingSolver(state, solver.options).run(_N_NEWTON_ITERATIONS)
        solver = perturbed if perturbed.loss < solver.loss else solver
    return solver
