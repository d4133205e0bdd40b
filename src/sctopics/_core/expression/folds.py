"""Cross-fitted topic proportions, which are independent of the genes that they are used to test."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..arrays import normalize_rows
from ..fit.options import FitOptions
from ..fit.pipeline import fit_model
from ..fit.subsampling import (
    assign_gene_folds,
    compute_balancing_weights,
    sample_without_replacement,
)
from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.loadings import solve_loadings
from ..solvers.solver import SolverOptions
from ..types import Floats, Integers, Mask

_N_FOLDS = 5
#: The topics are refitted to a sample of cells with at most about this many non-zeros.
_MAX_SAMPLE_NONZEROS = 2**24
#: With more cells per gene, a refit needs more iterations to lose the held-out genes' noise. So the
#: sample has at most the larger of these numbers of cells per gene and per topic.
_CELLS_PER_GENE, _CELLS_PER_TOPIC = 10, 500
#: A refit's budget, in non-zeros times iterations, and the bounds on its iterations. On noise, 0.4%
#: of the genes were significant after one iteration, and under 0.05% after eight.
_REFIT_BUDGET, _ITERATION_BOUNDS = 6e7, (8, 400)
#: On noise, this many iterations times the cells per gene were sufficient.
_ITERATIONS_PER_RATIO = 30
#: Above this rank the Hessians dominate, so an iteration uses more of the budget.
_QUADRATIC_COST_RANK = 20
_REFIT_TOLERANCE = 1e-7
#: LDA's inference starts close to its optimum.
_VARIATIONAL_OPTIONS = SolverOptions(max_iter=15, tol=0)
#: The kept genes count as at least this fraction of a topic. Otherwise a topic that is mostly one
#: held-out gene would be scaled up without bound.
_MIN_KEPT_FRACTION = 0.2


class CrossFittingInput(NamedTuple):
    """A fit before any merge of its topics, and the counts that it was fitted to."""

    counts: Counts
    model: Model
    factors: Floats
    proportions: Floats
    #: These topics x the merged topics.
    merge_matrix: Floats
    #: Each tested gene's column in `counts`, or -1.
    columns: Integers


def assign_folds(gene_totals: Floats, is_modelled: Mask) -> Integers:
    """Assign the model's genes to folds, and all other genes to one more fold."""
    n_folds = min(_N_FOLDS, int(is_modelled.sum()))
    folds = np.full(len(is_modelled), n_folds)
    folds[is_modelled] = assign_gene_folds(gene_totals[is_modelled], n_folds)
    return folds


def iterate_held_out_proportions(
    fit: CrossFittingInput, folds: Integers, rng: np.random.Generator
) -> Iterator[Floats]:
    """Yield, for each fold of the model's genes, the proportions estimated from the other folds.

    The other genes' factors were fitted jointly with the fold's, and depend on its noise. So unless
    they are fixed, they are refitted without the fold.
    """
    counts, proportions = fit.counts, np.nan_to_num(fit.proportions)
    # Any sparsity keeps each cell at the zeros that the fold's genes helped to select. With it, a
    # sixth of the genes were significant on noise.
    model = fit.model.with_hyperparameters({"sparsity": 0.0})
    is_modelled, free_cells = np.asarray(fit.factors.any(axis=1)), model.free_cells
    if needs_refit := model.free_genes is None or model.free_genes[is_modelled].any():
        cells = _sample_cells(counts, proportions, is_modelled, rng)
        sampled_counts = counts.take(cells)
    for fold in np.unique(folds[is_modelled]):
        is_kept = is_modelled & (folds != fold)
        fold_model, factors = model, fit.factors * is_kept[:, None]
        if needs_refit and (sample := sampled_counts.take(genes=np.flatnonzero(is_kept))).nnz:
            fold_model, factors = _refit_topics(
                sample, model, cells, proportions[cells], fit.factors, is_kept
            )
        # Starting from the fit's proportions would reintroduce the fold's genes.
        held_out = normalize_rows(
            solve_loadings(counts, fold_model, factors, tol=1e-3, max_steps=12)
        )
        # A cell whose counts are all in the fold gets the mean proportions.
        topic_totals = held_out.sum(axis=0) + 1e-9
        held_out[~held_out.any(axis=1)] = topic_totals / topic_totals.sum()
        yield (
            held_out if free_cells is None else np.where(free_cells[:, None], held_out, proportions)
        )


def _sample_cells(
    counts: Counts, proportions: Floats, is_modelled: Mask, rng: np.random.Generator
) -> Integers:
    """Select cells so that all topics are about equally represented."""
    n_cells, rank = proportions.shape
    n_genes = np.count_nonzero(counts.gene_totals[is_modelled])
    size = max(_CELLS_PER_GENE * n_genes, _CELLS_PER_TOPIC * rank)
    size = min(size, max(1, n_cells * _MAX_SAMPLE_NONZEROS // counts.nnz))
    if size >= n_cells:
        return np.arange(n_cells)
    return sample_without_replacement(compute_balancing_weights(proportions), int(size), rng)


def _refit_topics(
    sample: Counts,
    model: Model,
    cells: Integers,
    proportions: Floats,
    factors: Floats,
    is_kept: Mask,
) -> tuple[Model, Floats]:
    """Resume the fit on `sample`, the counts of `cells` in the kept genes. Other factors are 0."""
    # The refit normalises its factors, so they are rescaled to the kept genes' original sums.
    kept_sums = np.maximum(factors[is_kept].sum(axis=0), _MIN_KEPT_FRACTION * factors.sum(axis=0))
    scales = sample.cell_totals / np.maximum(proportions @ kept_sums, 1e-300)
    cost = sample.nnz * max(1, (len(kept_sums) / _QUADRATIC_COST_RANK) ** 2)
    n_required = _ITERATIONS_PER_RATIO * sample.shape[0] / np.count_nonzero(sample.gene_totals)
    max_iter = int(np.clip(min(n_required, _REFIT_BUDGET / cost), *_ITERATION_BOUNDS))
    options = FitOptions(
        rank=len(kept_sums),
        estimate_offset=False,
        init=Factorization(proportions * scales[:, None], factors[is_kept]),
        solver=SolverOptions(max_iter=max_iter, tol=_REFIT_TOLERANCE),
        variational_solver=_VARIATIONAL_OPTIONS,
    )
    result = fit_model(sample, model.take(cells, is_kept), options)
    refitted = np.zeros(factors.shape)
    refitted[is_kept] = result.factorization.factors * kept_sums
    if priors := result.model.dirichlet_priors:
        priors = priors._replace(topic_totals=priors.topic_totals / kept_sums)
        model = replace(model, dirichlet_priors=priors)
    return model, refitted
