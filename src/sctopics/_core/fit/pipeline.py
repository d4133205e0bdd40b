"""A whole fit: initialise, estimate hyperparameters, prune, estimate them again, and optimise.

A fit from the requested number of topics tends to split a large program and miss a small one. So
the default search fits extra topics, and prunes those whose removal raises the loss least. On large
data the search runs on a subsample of the cells.
"""

from time import perf_counter

import numpy as np

from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.alternating import AlternatingSolver
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from .gene_sets import seed_topics, validate_seeded_topics
from .hyperparameters import (
    estimate_final_hyperparameters,
    estimate_pruning_hyperparameters,
    initialize_hyperparameters,
)
from .lda import infer_posterior
from .offset_estimation import fit_offset
from .options import FitOptions, FitResult
from .overcomplete import fit_overcomplete, prune_to_rank
from .pruning import CRITERIA
from .refinement import SMOOTHING_WEIGHT, initialize_state, run_em_iterations, run_newton_iterations
from .restarts import escape_local_minimum, run_restarts
from .subsampling import Subsample, extend_to_all_cells, prune_on_all_cells, select_subsample

#: The most Newton iterations before the robust estimator's final hyperparameters are estimated.
_MAX_ESTIMATION_ITERATIONS = 20


def fit_model(counts: Counts, model: Model, options: FitOptions) -> FitResult:
    """Estimate both factors, and those hyperparameters of `model` that `options` selects."""
    start_time, checkpoint = perf_counter(), options.checkpoint
    seeds = options.rng.integers(2**63, size=options.n_init + 1)
    subsample_rng, search_rng, *restart_rngs = map(np.random.default_rng, seeds)

    model = initialize_hyperparameters(counts, model, options.estimator, options.estimate_offset)
    problem = Problem(counts, model)
    solver = checkpoint.load_solver(problem, options.solver) if checkpoint else None
    subsample = Subsample(None, problem)
    if isinstance(options.init, str) and (solver is None or restart_rngs):
        subsample = select_subsample(problem, options.rank, subsample_rng)
    if solver is None:
        solver = _create_solver(problem, subsample, options, search_rng)
        solver.seconds = perf_counter() - start_time

    if checkpoint:
        checkpoint.run_solver(solver)
    else:
        solver.run()
    solver, stability = run_restarts(solver, subsample, options, restart_rngs)

    factorization = solver.best_state.to_factorization()
    if solver.problem.model.gene_weights is not None:
        # The solver matches each cell's weighted total, but the model conditions on its raw total.
        factorization = factorization.scale_to_totals(counts.cell_totals)
    result = FitResult(
        model=validate_seeded_topics(solver.problem, factorization),
        factorization=factorization,
        progress=solver.get_progress_table(),
        converged=solver.has_converged(),
        factor_scale_ratios=solver.best_state.compute_factor_scale_ratios(),
        stability=stability,
    )
    return result if model.dirichlet_priors is None else infer_posterior(counts, result, options)


def _create_solver(
    problem: Problem, subsample: Subsample, options: FitOptions, rng: np.random.Generator
) -> AlternatingSolver:
    """Return a solver on all cells, at the requested rank and with the final hyperparameters."""
    rank, is_robust = options.rank, options.estimator == "robust"

    if options.init == "spectral":
        # Initialise with extra topics, and estimate the hyperparameters under which to prune.
        search = subsample.problem
        factorization = fit_overcomplete(search, rank, rng)
        if is_robust:
            hyperparameters = estimate_pruning_hyperparameters(search.counts, factorization)
            search = search.with_hyperparameters(hyperparameters)
        search, factorization = seed_topics(search, factorization, options.gene_sets, rng)

        # Prune, but keep a topic for each supported gene set.
        rank, criterion = max(rank, search.model.n_protected_topics), CRITERIA[options.estimator]
        if subsample.cells is None:
            state = prune_to_rank(search, factorization, rank, criterion)
            solver = escape_local_minimum(state, options, rng)
            solver = extend_to_all_cells(solver, subsample, problem)
        else:
            problem = problem.with_hyperparameters(search.model.hyperparameters)
            state = prune_on_all_cells(problem, factorization, rank, criterion)
            solver = AlternatingSolver(state, options.solver)
    else:
        # Initialise at the requested rank, with no search.
        if isinstance(options.init, Factorization):
            state = SolverState.from_factorization(problem, options.init)
        else:
            state = initialize_state(subsample.problem, options.init, rank, rng)
        solver = extend_to_all_cells(AlternatingSolver(state, options.solver), subsample, problem)
        if is_robust:
            problem = problem.with_hyperparameters({"sparsity": 1.0})
            state = run_em_iterations(problem, solver.best_state.to_factorization(), 2)
            solver = AlternatingSolver(state, options.solver)

    # Estimate the hyperparameters again, at the requested rank and on all cells.
    if options.estimate_offset and problem.model.offset is not None:
        solver = AlternatingSolver(fit_offset(solver.next_state), options.solver)
    if is_robust:
        factorization = run_newton_iterations(solver.next_state, _MAX_ESTIMATION_ITERATIONS)
        problem = estimate_final_hyperparameters(solver.problem, factorization)
        state = run_em_iterations(problem, factorization, 1, smoothing_weight=SMOOTHING_WEIGHT)
        solver = AlternatingSolver(state, options.solver)
    return solver
