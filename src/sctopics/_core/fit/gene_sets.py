"""Topics that are seeded by the user's gene sets, and given pseudocounts on their genes.

A topic that is seeded by any genes at all ends up enriched in them. So support for a set is tested
first, on topics that were fitted without it: either one of those is enriched in its genes, or its
genes' residuals are correlated. A set that passes neither test gets no topic.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.problem import Problem
from ..types import Floats, Integers
from .refinement import SMOOTHING_WEIGHT, run_em_iterations, run_newton_iterations

#: The enrichment test uses this many top genes of a topic, ranked by a ratio with this pseudocount.
_N_TOP_GENES, _RANKING_PSEUDOCOUNT = 100, 20
#: Its significance level, over all topics.
_ENRICHMENT_ALPHA = 1e-4
#: The residual correlation must exceed that of this many random sets by this z-score, which a null
#: set does about once in 10,000 times.
_N_RANDOM_SETS, _MIN_RESIDUAL_Z = 30, 4.5
#: Both tests compare a gene with others in the same one of this many strata of abundance.
_N_STRATA = 25
#: The pseudocount of a set's gene in its topic. At 15, a set's wrong genes entered the top genes.
_GENE_SET_PSEUDOCOUNT = 3.0
#: A set's weights are raised until it has this fraction of the weighted counts, by at most this
#: factor. On a rare simulated program, 3 did better than 1 or 8.
_TARGET_COUNT_FRACTION, _MAX_UPWEIGHTING = 0.12, 3.0
#: A new topic starts in this fraction of the cells, at this proportion and fold change of its set.
_SEED_CELL_FRACTION, _SEED_PROPORTION, _SEED_FOLD_CHANGE = 0.02, 0.3, 5.0


def seed_topics(
    problem: Problem,
    factorization: Factorization,
    gene_sets: Sequence[Integers],
    rng: np.random.Generator,
) -> tuple[Problem, Factorization]:
    """Match or add a topic for each supported set, put those first, and add their pseudocounts."""
    if not gene_sets:
        return problem, factorization
    gene_totals, strata = problem.counts.gene_totals, _stratify_genes(problem.counts.gene_totals)
    gene_sets = [genes[gene_totals[genes] > 0] for genes in gene_sets]
    topic_by_set: dict[int, int] = {}
    log_pvalues = _test_enrichment(factorization, gene_sets, strata)
    while log_pvalues.min() < np.log(_ENRICHMENT_ALPHA / factorization.rank):
        set_index, topic = map(int, np.unravel_index(log_pvalues.argmin(), log_pvalues.shape))
        topic_by_set[set_index], log_pvalues[set_index], log_pvalues[:, topic] = topic, 0, 0
    extended = factorization
    for set_index, genes in enumerate(gene_sets):
        if set_index not in topic_by_set:
            scores = _score_correlated_residuals(problem, factorization, genes, strata, rng)
            if scores is not None:
                topic_by_set[set_index], extended = (
                    extended.rank,
                    _add_topic(extended, genes, scores),
                )
    if not topic_by_set:
        return problem, factorization

    set_indices = sorted(topic_by_set)
    guides = np.zeros((len(gene_totals), len(set_indices)), np.float32)
    for column, set_index in enumerate(set_indices):
        guides[gene_sets[set_index], column] = _GENE_SET_PSEUDOCOUNT
    problem = problem.with_hyperparameters({"guides": guides, "guide_ids": np.array(set_indices)})
    seeded = [topic_by_set[set_index] for set_index in set_indices]
    extended = extended.take_topics(np.append(seeded, np.delete(np.arange(extended.rank), seeded)))
    if extended.rank > factorization.rank:
        state = run_em_iterations(problem, extended, 4, smoothing_weight=SMOOTHING_WEIGHT)
        extended = run_newton_iterations(state, 6)
    assert problem.model.gene_weights is not None
    gene_weights = upweight_gene_sets(problem.model.gene_weights, problem)
    return problem.with_hyperparameters({"gene_weights": gene_weights}), extended


def validate_seeded_topics(problem: Problem, factorization: Factorization) -> Model:
    """Return the model, with -1 in `guide_ids` for topics no longer enriched in their sets."""
    guides, guide_ids = map(problem.model.hyperparameters.get, ("guides", "guide_ids"))
    if guides is None or guide_ids is None:
        return problem.model
    gene_sets = [np.flatnonzero(column) for column in guides.T]
    strata = _stratify_genes(problem.counts.gene_totals)
    log_pvalues = _test_enrichment(factorization, gene_sets, strata).diagonal()
    guide_ids = np.where(log_pvalues < np.log(_ENRICHMENT_ALPHA), guide_ids, -1)
    return problem.model.with_hyperparameters({"guide_ids": guide_ids})


def upweight_gene_sets(gene_weights: Floats, problem: Problem) -> Floats:
    """Raise the weights of each seeded set, so that noise does not dilute its topic."""
    if (guides := problem.model.hyperparameters["guides"]) is None:
        return gene_weights
    is_member, weighted_totals = guides > 0, gene_weights * problem.counts.gene_totals
    multipliers = _TARGET_COUNT_FRACTION * weighted_totals.sum() / (weighted_totals @ is_member)
    multipliers = np.clip(multipliers, 1, _MAX_UPWEIGHTING)
    return gene_weights * np.maximum((is_member * multipliers).max(axis=1), 1)


def _add_topic(factorization: Factorization, genes: Integers, scores: Floats) -> Factorization:
    """Append a topic enriched in `genes`, in the cells with the highest `scores`."""
    loadings, factors, offset = factorization
    is_seed = scores >= np.quantile(scores, 1 - _SEED_CELL_FRACTION)
    moved = loadings * (_SEED_PROPORTION * is_seed + 1e-3)[:, None]
    profile = factors @ moved.sum(axis=0)
    profile[genes] *= _SEED_FOLD_CHANGE
    loadings = np.c_[loadings - moved, moved.sum(axis=1)]
    return Factorization(loadings, np.c_[factors, profile / profile.sum()], offset)


def _stratify_genes(gene_totals: Floats) -> Integers:
    """Return each gene's stratum of abundance, or -1 if it is empty. Top strata are smallest."""
    quantiles = np.argsort(np.argsort(-gene_totals, kind="stable")) / np.count_nonzero(gene_totals)
    return np.where(gene_totals > 0, _N_STRATA * np.sqrt(quantiles), -1).astype(int)


def _test_enrichment(
    factorization: Factorization, gene_sets: Sequence[Integers], strata: Integers
) -> Floats:
    """Return sets x topics: the log p-value of each set's overlap with each topic's top genes."""
    from scipy.stats import poisson

    topic_totals = factorization.loadings.sum(axis=0) + 1e-9
    topic_counts = factorization.factors * topic_totals
    expected = np.outer(topic_counts.sum(axis=1), topic_totals / topic_totals.sum())
    ratios = (topic_counts + _RANKING_PSEUDOCOUNT) / (expected + _RANKING_PSEUDOCOUNT)
    n_top = min(_N_TOP_GENES, max(1, len(ratios) // 10))
    is_top = ratios >= np.partition(ratios, -n_top, axis=0)[-n_top]
    in_stratum = strata == np.arange(_N_STRATA)[:, None]
    top_rates = in_stratum @ is_top.astype(float) / in_stratum.sum(axis=1, keepdims=True).clip(1)
    overlaps = np.array([is_top[genes].sum(axis=0) for genes in gene_sets])
    expected_overlaps = np.array([top_rates[strata[genes]].sum(axis=0) for genes in gene_sets])
    return poisson.logsf(overlaps - 1, expected_overlaps + 1e-9)


def _score_correlated_residuals(
    problem: Problem,
    factorization: Factorization,
    genes: Integers,
    strata: Integers,
    rng: np.random.Generator,
) -> Floats | None:
    """Return the cells' residuals summed over `genes`, or None if its halves do not correlate."""
    if len(genes) < 4:
        return None
    counts, model, (loadings, factors, _) = problem.counts, problem.model, factorization
    pools = [np.flatnonzero(strata == stratum) for stratum in strata[genes]]
    random_sets = np.array([rng.choice(pool, _N_RANDOM_SETS) for pool in pools]).T
    # Set i alternates its genes, by abundance, between the columns 2i and 2i + 1.
    members = np.vstack([genes, random_sets])[:, np.argsort(-counts.gene_totals[genes])]
    columns = 2 * np.arange(len(members))[:, None] + np.arange(len(genes)) % 2
    weights = 1 if model.gene_weights is None else model.gene_weights
    gene_scales = np.sqrt(weights / (counts.gene_totals + 0.05 * counts.shape[0]))
    entries = gene_scales[members.ravel()], (members.ravel(), columns.ravel())
    projection = sparse.coo_array(entries, (len(gene_scales), 2 * len(members))).toarray()
    # A gene that was drawn into both halves would correlate them.
    projection[:, 1::2] *= projection[:, ::2] == 0
    residuals = problem.backend.matmat(counts, projection).astype(float)
    codes, used = model.get_level_codes(counts.shape[0]), np.unique(members)
    for level in range(model.n_levels):
        multipliers = 1 if model.offset is None else model.offset.factors[used, level]
        projected_factors = factors[used].T * multipliers @ projection[used]
        residuals[codes == level] -= loadings[codes == level] @ projected_factors
    residuals /= np.sqrt(counts.cell_totals + 1)[:, None]
    residuals /= np.sqrt((residuals**2).sum(axis=0)) + 1e-300
    correlation, *null = (residuals[:, ::2] * residuals[:, 1::2]).sum(axis=0)
    threshold = max(np.mean(null), 0) + _MIN_RESIDUAL_Z * np.std(null, ddof=1)
    return residuals[:, 0] + residuals[:, 1] if correlation > threshold else None
