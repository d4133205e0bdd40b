"""Searching on a subsample of the cells, and extending the result to all cells."""

from typing import NamedTuple

import numpy as np

from ..arrays import normalize_rows
from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..solvers.alternating import AlternatingSolver
from ..solvers.likelihood import compute_likelihoods
from ..solvers.loadings import solve_loadings
from ..solvers.problem import Problem
from ..solvers.state import SolverState
from ..types import Floats, Integers, Mask
from .overcomplete import fit_overcomplete
from .pruning import Criterion, compute_elimination_costs, eliminate_topics
from .refinement import SMOOTHING_WEIGHT, run_em_iterations
from .stability import standardize_proportions

#: A subsample has `max(_MIN_CELLS, _CELLS_PER_TOPIC * rank)` cells, within these non-zeros.
MIN_SUBSAMPLE_NONZEROS, MAX_SUBSAMPLE_NONZEROS = 2**23, 2**25
_MIN_CELLS, _CELLS_PER_TOPIC = 4000, 200
#: Subsampling saves time only if the data have this many times the subsample's cells.
_MIN_REDUCTION = 4
#: Iterations on the subsample at the requested rank. More would mostly fit its noise.
_N_SUBSAMPLE_ITERATIONS = 8
#: A topic whose proportions from two halves of the genes correlate less than this is noise.
_MIN_SPLIT_HALF_CORRELATION = 0.5
#: A topic whose elimination costs more per parameter is not noise, which costs about 0.5.
_MAX_NOISE_COST = 1.25


class Subsample(NamedTuple):
    """The cells on which a fit searches, or None for all, and their problem."""

    cells: Integers | None
    problem: Problem


def sample_without_replacement(weights: Floats, size: int, rng: np.random.Generator) -> Integers:
    """Draw at most `size` indices in proportion to `weights`, and return them sorted."""
    keys = weights / rng.standard_exponential(len(weights))
    size = min(size, int(np.count_nonzero(weights)))
    return np.sort(np.argpartition(-keys, size - 1)[:size])


def assign_gene_folds(gene_totals: Floats, n_folds: int) -> Integers:
    """Assign genes to folds cyclically by abundance, so that the folds have similar totals."""
    return np.argsort(np.argsort(-gene_totals, kind="stable")) % n_folds


def compute_balancing_weights(loadings: Floats) -> Floats:
    """Return cell weights under which all topics are about equally represented."""
    proportions = normalize_rows(loadings)
    return proportions @ (1 / np.maximum(proportions.sum(axis=0), 1e-300))


def compute_subsample_size(counts: Counts, rank: int) -> int | None:
    """Return the number of cells to search on, or None for all."""
    n_cells = np.count_nonzero(counts.cell_totals)
    nonzeros_per_cell = counts.nnz / n_cells
    nonzeros = max(_MIN_CELLS, _CELLS_PER_TOPIC * rank) * nonzeros_per_cell
    nonzeros = np.clip(nonzeros, MIN_SUBSAMPLE_NONZEROS, MAX_SUBSAMPLE_NONZEROS)
    size = max(int(nonzeros / nonzeros_per_cell), 10 * rank)
    return size if n_cells > _MIN_REDUCTION * size else None


def select_subsample(problem: Problem, rank: int, rng: np.random.Generator) -> Subsample:
    """Select typical cells, cells of rare topics, and the cells that a pilot fit explains worst.

    The last include any program that was too rare to get a topic in the pilot's uniform sample.
    """
    counts, has_counts = problem.counts, problem.counts.cell_totals > 0
    if (size := compute_subsample_size(counts, rank)) is None:
        return Subsample(None, problem.take_cells(None))
    uniform = problem.take_cells(sample_without_replacement(has_counts.astype(float), size, rng))
    pilot = _project_all_cells(problem, fit_overcomplete(uniform, rank, rng, reduced_budget=True))
    log_deviance = np.log1p(np.maximum(compute_likelihoods(counts, pilot).deviance[has_counts], 0))
    log_depth = np.log(counts.cell_totals[has_counts])
    design = np.vander(log_depth - log_depth.mean(), 3)
    residuals = log_deviance - design @ np.linalg.lstsq(design, log_deviance)[0]
    worst_cells = np.flatnonzero(has_counts)[np.argsort(-residuals)[: size // 8]]
    balancing_weights = compute_balancing_weights(pilot.loadings)
    weights = has_counts / has_counts.sum() + balancing_weights / balancing_weights.sum() / 2
    other_cells = sample_without_replacement(weights, size - len(worst_cells), rng)
    cells = np.union1d(worst_cells, other_cells)
    return Subsample(cells, problem.take_cells(cells))


def extend_to_all_cells(
    solver: AlternatingSolver, subsample: Subsample, problem: Problem
) -> AlternatingSolver:
    """Move a solver from `subsample` to the counts of `problem`, with its hyperparameters."""
    if solver.problem.counts is problem.counts:
        return solver
    problem = problem.with_hyperparameters(solver.problem.model.hyperparameters)
    if subsample.cells is None:
        factorization = solver.best_state.to_factorization()
    else:
        best_state = solver.run(_N_SUBSAMPLE_ITERATIONS).best_state
        factorization = _project_all_cells(problem, best_state.to_factorization())
    return AlternatingSolver(SolverState.from_factorization(problem, factorization), solver.options)


def prune_on_all_cells(
    problem: Problem, sampled: Factorization, rank: int, criterion: Criterion
) -> SolverState:
    """Extend a subsample's topics to all cells, and keep those on which two gene halves agree.

    By likelihood on the subsample alone, a topic of noise can outweigh a rare program.
    """
    model = problem.model.with_hyperparameters({"sparsity": 0.0})
    is_first_half = assign_gene_folds(problem.counts.gene_totals, 2) == 0
    first = _project_all_cells(problem, sampled, is_first_half)
    second_loadings = _project_all_cells(problem, sampled, ~is_first_half).loadings
    # A topic of a single gene appears in one half only, but its elimination cost is high.
    n_parameters = len(sampled.loadings) + np.count_nonzero(sampled.factors.any(axis=1))
    is_strong = compute_elimination_costs(sampled, model) > _MAX_NOISE_COST * n_parameters
    mean_loadings = (first.loadings + second_loadings)[:, is_strong] / 2
    first.loadings[:, is_strong] = second_loadings[:, is_strong] = mean_loadings
    correlations = np.einsum(
        "ck,ck->k", *map(standardize_proportions, (first.loadings, second_loadings))
    )
    correlations[: model.n_protected_topics] = np.inf
    # Noise is discarded, since redistributing it would dilute the other topics.
    n_kept = max(rank, int((correlations > _MIN_SPLIT_HALF_CORRELATION).sum()))
    kept = np.sort(np.argsort(-correlations)[:n_kept])
    pruned = eliminate_topics(
        first.take_topics(kept), model, rank, criterion, second_loadings[:, kept]
    )
    return run_em_iterations(problem, pruned, 2, smoothing_weight=SMOOTHING_WEIGHT)


def _project_all_cells(
    problem: Problem, sampled: Factorization, gene_mask: Mask | None = None
) -> Factorization:
    """Estimate approximate loadings of all cells for `sampled`, from the genes in `gene_mask`."""
    counts, model = problem.counts, problem.model.with_hyperparameters({"sparsity": 0.0})
    # Genes that have no counts in the subsample need positive factors too.
    factors = 0.99 * sampled.factors + 0.01 / counts.total * counts.gene_totals[:, None]
    masked_factors = factors if gene_mask is None else factors * gene_mask[:, None]
    loadings = solve_loadings(counts, model, masked_factors, max_steps=2)
    return Factorization(loadings, factors, model.offset)
