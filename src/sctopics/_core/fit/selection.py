"""Selecting the number of topics by bi-cross-validation.

The cells are split in half. Topics from one half predict each fold of genes in the other half, with
proportions estimated from the remaining folds. Thinning the counts would not work: the two parts of
an overdispersed count share their noise, which additional topics would then appear to predict.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.likelihood import compute_likelihoods
from ..solvers.loadings import solve_loadings
from ..solvers.problem import Problem
from ..types import Floats, Integers, Mask
from .hyperparameters import (
    compute_gene_weights,
    estimate_pruning_hyperparameters,
    initialize_hyperparameters,
)
from .options import Estimator
from .overcomplete import fit_overcomplete
from .pruning import CRITERIA, eliminate_topics
from .refinement import SMOOTHING_WEIGHT, run_em_iterations, run_newton_iterations
from .stability import compute_stability
from .subsampling import assign_gene_folds

#: The default candidates. The first search tries five, and each further one doubles the rank.
DEFAULT_RANK_GRID = (*range(1, 17), 18, 20, 23, 26, 30, 35, 40, 46, 54, 64)
_N_INITIAL_CANDIDATES = 5
#: A search's highest ranks are its least converged, so it is extended if the recommendation is
#: above this fraction of its highest rank.
_EXTENSION_FRACTION = 0.75
#: A higher rank is recommended only if it predicts better by this many standard errors.
_N_STANDARD_ERRORS = 2
_N_FOLDS = 4
#: The mean pseudocount of a gene's marginal rate, so that no held-out count has a rate of 0.
_MARGINAL_PSEUDOCOUNT = 0.3


class RankSelection(NamedTuple):
    """The scores of the candidates, in increasing order, and the recommended one."""

    n_topics: Integers
    heldout_loglik: Floats
    #: The standard error of the difference from the best candidate.
    heldout_se: Floats
    #: The mean correlation of a topic with its match in the other half.
    stability: Floats
    recommended: int


class _Half(NamedTuple):
    problem: Problem
    #: The model under which all candidates are scored, whatever the estimator.
    scoring_model: Model
    #: Each fold's genes, with their weighted counts.
    folds: list[tuple[Mask, Counts]]


def select_rank(
    counts: Counts,
    model: Model,
    estimator: Estimator,
    cells: Integers,
    candidates: Sequence[int] | None,
    rng: np.random.Generator,
) -> RankSelection:
    """Score the `candidates` on `cells`, and higher ranks for as long as the highest score best.

    `cells` must exclude empty cells, and duplicates, which would leak between the halves.
    """
    problem = Problem(counts, initialize_hyperparameters(counts, model, estimator))
    halves = _split_cells(problem, rng.permutation(cells))
    max_rank = min(len(cells) // 2, int(np.count_nonzero(counts.gene_totals)))
    grid = [rank for rank in DEFAULT_RANK_GRID if rank <= max_rank] or [1]
    ranks = list(candidates or grid[:_N_INITIAL_CANDIDATES])
    scores: dict[int, tuple[Floats, float]] = {}
    while ranks:
        paths = [
            _iterate_pruning_path(half.problem, estimator, ranks[::-1], rng) for half in halves
        ]
        for rank, *fits in zip(ranks[::-1], *paths, strict=True):
            scores[rank] = _score_fits(halves, fits, counts.gene_totals)
        selection, highest = _summarize_scores(scores), ranks[-1]
        threshold = highest if ranks == candidates else _EXTENSION_FRACTION * highest + 0.1
        if selection.recommended < threshold:
            break
        ranks = [rank for rank in grid if highest < rank <= 2 * highest]
    return selection


def _split_cells(problem: Problem, shuffled_cells: Integers) -> list[_Half]:
    folds = assign_gene_folds(problem.counts.gene_totals, _N_FOLDS)
    weights, halves = compute_gene_weights(problem.counts), []
    for cells in (shuffled_cells[::2], shuffled_cells[1::2]):
        half = problem.take_cells(np.sort(cells))
        fold_counts = [
            (mask, half.counts.take(genes=np.flatnonzero(mask), weights=weights[mask]))
            for mask in folds == np.unique(folds)[:, None]
        ]
        halves.append(_Half(half, replace(half.model, gene_weights=weights), fold_counts))
    return halves


def _iterate_pruning_path(
    problem: Problem, estimator: Estimator, ranks: Sequence[int], rng: np.random.Generator
) -> Iterator[Factorization]:
    """Yield a fit for each of the decreasing `ranks`, each pruned from the one before."""
    factorization = fit_overcomplete(problem, ranks[0], rng, reduced_budget=True)
    if estimator == "robust":
        hyperparameters = estimate_pruning_hyperparameters(problem.counts, factorization)
        problem = problem.with_hyperparameters(hyperparameters)
    # The sparsity penalty helps to prune, but in the refits it would sustain surplus topics.
    unpenalized = problem.with_hyperparameters({"sparsity": 0.0})
    for rank in ranks:
        while (n_extra := factorization.rank - rank) > 0:
            next_rank = rank + n_extra // 2 * (n_extra > 2)
            pruned = eliminate_topics(factorization, problem.model, next_rank, CRITERIA[estimator])
            state = run_em_iterations(unpenalized, pruned, 1, smoothing_weight=SMOOTHING_WEIGHT)
            factorization = run_newton_iterations(state, 3)
        yield factorization


def _score_fits(
    halves: list[_Half], fits: list[Factorization], gene_totals: Floats
) -> tuple[Floats, float]:
    """Return each cell's held-out log-likelihood, and the mean stability between the halves."""
    logliks, stabilities = [], []
    for (problem, model, folds), own_fit, training_fit in zip(
        halves, fits, fits[::-1], strict=True
    ):
        topic_totals = training_fit.loadings.sum(axis=0) + 1e-9
        factors = _smooth_factors(training_fit.factors, topic_totals, gene_totals)
        weighted_factors = factors * model.float32_weights[:, None]
        loglik, loading_sums = np.zeros(len(own_fit.loadings)), np.zeros(own_fit.loadings.shape)
        for in_fold, fold_counts in folds:
            other_factors = factors * ~in_fold[:, None]
            loadings = solve_loadings(problem.counts, model, other_factors, max_steps=2)
            # A cell whose counts are all in the fold gets the mean proportions.
            loadings[~loadings.any(axis=1)] = topic_totals / topic_totals.sum()
            offset = model.offset and model.offset.take(genes=in_fold)
            prediction = Factorization(loadings, weighted_factors[in_fold], offset)
            loglik += compute_likelihoods(fold_counts, prediction).multinomial
            loading_sums += loadings
        logliks.append(loglik)
        stabilities.append(compute_stability(own_fit.loadings, [loading_sums]))
    return np.concatenate(logliks), float(np.mean(stabilities))


def _smooth_factors(factors: Floats, topic_totals: Floats, gene_totals: Floats) -> Floats:
    """Add pseudocounts to each gene's marginal rate, and one to its ratio to that in each topic."""
    topic_counts = factors * topic_totals
    marginal = topic_counts.sum(axis=1, keepdims=True)
    ratios = (topic_counts + 1) / (marginal * topic_totals / topic_totals.sum() + 1)
    ratios /= ratios @ topic_totals[:, None] / topic_totals.sum()
    pseudocounts = (
        _MARGINAL_PSEUDOCOUNT * gene_totals[:, None] / gene_totals[gene_totals > 0].mean()
    )
    smoothed = (marginal + pseudocounts) * ratios
    return smoothed / smoothed.sum(axis=0)


def _summarize_scores(scores: dict[int, tuple[Floats, float]]) -> RankSelection:
    ranks = np.array(sorted(scores))
    logliks, stabilities = map(np.array, zip(*(scores[rank] for rank in ranks), strict=True))
    gaps = logliks[logliks.sum(axis=1).argmax()] - logliks
    errors = gaps.std(axis=1, ddof=1) * np.sqrt(gaps.shape[1])
    recommended = int(ranks[np.argmax(gaps.sum(axis=1) <= _N_STANDARD_ERRORS * errors)])
    return RankSelection(ranks, logliks.sum(axis=1), errors, stabilities, recommended)
