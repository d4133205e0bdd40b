"""Fitting more topics than requested, and pruning them back.

The constants were chosen for how often and how soon the best known optimum is reached on the data
of benchmarks.fit.
"""

from itertools import islice

import numpy as np

from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from .pruning import Criterion, iterate_backward_elimination
from .refinement import initialize_state, run_em_iterations, run_newton_iterations

#: The extra topics as a fraction of the rank, and their least number.
_EXTRA_FRACTION, _MIN_EXTRA = 0.2, 2
#: From this rank on, and for underdetermined counts, there are many close optima, and this many
#: more extra topics are worth their cost.
_HIGH_RANK, _N_HIGH_RANK_EXTRA = 8, 4
#: The most Newton iterations with the extra topics: normally, and with `reduced_budget`.
_MAX_ITERATIONS, _MAX_REDUCED_ITERATIONS = 6, 3
#: Prune without an intermediate refit only if the next elimination cost is at least this multiple
#: of the largest accepted cost. The estimates have about 50% relative error.
_MIN_COST_RATIO = 2
#: At most this many extra topics enter an intermediate refit.
_MAX_REFITTED_EXTRA = 6
#: With fewer non-zeros per parameter, the first optimum that is reached depends mostly on noise.
_MIN_NONZEROS_PER_PARAMETER = 3
#: The smoothing after an elimination. At 0.02, sorted blood cells were separated slightly worse.
_SMOOTHING_WEIGHT = 0.05


def is_underdetermined(counts: Counts, rank: int) -> bool:
    """Return whether `counts` has few non-zeros for the parameters of this rank."""
    n_rows = np.count_nonzero(counts.cell_totals) + np.count_nonzero(counts.gene_totals)
    return bool(counts.nnz < _MIN_NONZEROS_PER_PARAMETER * rank * n_rows)


def fit_overcomplete(
    problem: Problem, rank: int, rng: np.random.Generator, *, reduced_budget: bool = False
) -> Factorization:
    """Fit between `rank` and twice as many topics, to a coarse tolerance."""
    n_extra = max(_MIN_EXTRA, int(_EXTRA_FRACTION * rank))
    if is_underdetermined(problem.counts, rank) or (rank >= _HIGH_RANK and not reduced_budget):
        n_extra += _N_HIGH_RANK_EXTRA
    state = initialize_state(problem, "spectral", rank + min(n_extra, rank - (rank == 1)), rng)
    return run_newton_iterations(
        state, _MAX_REDUCED_ITERATIONS if reduced_budget else _MAX_ITERATIONS
    )


def prune_to_rank(
    problem: Problem,
    factorization: Factorization,
    rank: int,
    criterion: Criterion,
    *,
    reduced_budget: bool = False,
) -> SolverState:
    """Eliminate topics until `rank` remain, with intermediate refits while the choice is close."""
    if criterion == "likelihood" and is_underdetermined(problem.counts, rank):
        criterion = "merging"
    while True:
        n_extra = factorization.rank - rank
        n_refitted = min(round(n_extra / 2), _MAX_REFITTED_EXTRA)
        eliminations = iterate_backward_elimination(factorization, problem.model, criterion)
        costs = []
        for pruned, cost in islice(eliminations, n_extra + 1):
            costs.append(cost)
            if pruned.rank == rank + n_refitted:
                factorization = pruned
        is_final = (
            reduced_budget or n_extra < 2 or costs[-1] >= _MIN_COST_RATIO * max(0, *costs[:-1])
        )
        state = run_em_iterations(
            problem, pruned if is_final else factorization, 1, smoothing_weight=_SMOOTHING_WEIGHT
        )
        if is_final:
            return state
        factorization = run_newton_iterations(state, 2)
