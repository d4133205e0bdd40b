"""The robust estimator's gene weights and penalty strengths, as functions of a factorization.

docs/models.md derives them. The constants were chosen on simulated cell types, on Dirichlet
mixtures, and on labelled blood and worm cells.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..model.model import Model
from ..solvers.problem import Problem
from ..types import Floats
from .gene_sets import upweight_gene_sets
from .options import Estimator

#: The dispersion of every gene until there is a factorization to estimate it from.
INITIAL_DISPERSION = 0.5
#: Residuals omit the noise that abundant genes share, so the moment estimate is multiplied by this.
_DISPERSION_MULTIPLIER = 2.0
#: The bounds on the common dispersion. The lower one limits the influence of a very abundant gene.
_MIN_DISPERSION, _MAX_DISPERSION = 1e-4, 0.3
#: The bound on a single gene's dispersion. Above it, the gene probably marks a missing program.
_MAX_GENE_DISPERSION = 3.0
#: Residuals are computed for this many cells, most abundant genes, and genes of all abundances.
_N_CELLS, _N_ABUNDANT_GENES, _N_QUANTILE_GENES = 1000, 300, 100
_MAX_INFLATION = 3.0
#: The sparsity is 0 above this Dirichlet concentration. Below, it is linear in its logarithm.
_MAX_SPARSE_CONCENTRATION, _SPARSITY_SLOPE = 0.4, 0.25
#: The pseudocounts sum to at most this fraction of the weighted counts.
_MAX_PSEUDOCOUNT_FRACTION = 0.05


class DispersionEstimate(NamedTuple):
    """Moment estimates from the residuals of a factorization."""

    gene_weights: Floats
    #: An abundant gene's variance over its Poisson variance, minus 1.
    excess_variance: float
    #: The variance ratio of the weighted counts of all genes. It is 1 if the weights are correct.
    inflation: float


def initialize_hyperparameters(
    counts: Counts, model: Model, estimator: Estimator, estimate_offset: bool = True
) -> Model:
    """Return `model` with initial values of the hyperparameters that are to be estimated."""
    if estimate_offset and model.offset is not None:
        model = replace(model, offset=model.offset.initialize(counts))
    if estimator == "robust":
        model = replace(model, gene_weights=compute_gene_weights(counts))
    return model


def estimate_pruning_hyperparameters(
    counts: Counts, factorization: Factorization
) -> dict[str, Any]:
    """Return the gene weights, and the largest sparsity, under which topics of noise are cheap."""
    dispersion = estimate_overdispersion(counts, factorization)
    return {"gene_weights": dispersion.gene_weights, "sparsity": dispersion.inflation}


def estimate_final_hyperparameters(problem: Problem, factorization: Factorization) -> Problem:
    """Return `problem` with the gene weights, the sparsity and the shrinkage of the final fit."""
    dispersion = estimate_overdispersion(problem.counts, factorization)
    # The loss overstates the evidence by the inflation, so the penalty is scaled with it.
    sparsity = estimate_sparsity(factorization.loadings) * dispersion.inflation
    gene_weights = upweight_gene_sets(dispersion.gene_weights, problem)
    problem = problem.with_hyperparameters({"gene_weights": gene_weights, "sparsity": sparsity})
    # With pure or overdispersed cells, the factors of rare genes are noisier.
    n_factors = factorization.rank * np.count_nonzero(problem.counts.gene_totals)
    max_shrinkage = _MAX_PSEUDOCOUNT_FRACTION * (problem.cell_totals.sum() / n_factors)
    shrinkage = float(min(sparsity / 2 + 2.5 * dispersion.excess_variance, 1, max_shrinkage))
    return problem.with_hyperparameters({"shrinkage": shrinkage})


def compute_gene_weights(
    counts: Counts, dispersions: Floats | float = INITIAL_DISPERSION
) -> Floats:
    """Return the Poisson over the negative binomial variance, at each gene's mean count."""
    return 1 / (1 + dispersions * counts.gene_totals / np.count_nonzero(counts.cell_totals))


def estimate_overdispersion(counts: Counts, factorization: Factorization) -> DispersionEstimate:
    """Estimate the dispersions by moments on a submatrix, and the gene weights from those."""
    cells, totals = np.flatnonzero(counts.cell_totals), counts.gene_totals
    cells = cells[:: -(-len(cells) // _N_CELLS)]
    by_abundance = np.argsort(-totals)[: np.count_nonzero(totals)]
    cumulative = (totals * compute_gene_weights(counts))[by_abundance].cumsum()
    quantiles = cumulative[-1] * (np.arange(_N_QUANTILE_GENES) + 0.5) / _N_QUANTILE_GENES
    quantile_ranks = np.searchsorted(cumulative, quantiles)
    ranks = np.union1d(np.arange(min(_N_ABUNDANT_GENES, len(by_abundance))), quantile_ranks)
    genes, is_abundant = by_abundance[ranks], ranks < _N_ABUNDANT_GENES

    loadings, factors, offset = factorization
    observed, expected = counts.take_dense(cells, genes), loadings[cells] @ factors[genes].T
    if offset is not None:
        expected *= offset.factors[genes].T[offset.codes[cells]]
    excess = ((observed - expected) ** 2 - observed).sum(axis=0)
    sums, square_sums = (np.maximum(rates.sum(axis=0), 1e-300) for rates in (expected, expected**2))

    common = _DISPERSION_MULTIPLIER * np.median((excess / square_sums)[is_abundant])
    dispersions = np.full(len(totals), np.clip(common, _MIN_DISPERSION, _MAX_DISPERSION))
    # Each abundant gene's estimate, minus three standard errors under Poisson noise.
    lower_bounds = (excess / square_sums - 3 * np.sqrt(2 / square_sums))[is_abundant]
    dispersions[genes[is_abundant]] = np.clip(lower_bounds, dispersions[0], _MAX_GENE_DISPERSION)
    weights, variance_ratios = compute_gene_weights(counts, dispersions), 1 + excess / sums
    inflation = np.median(
        (weights[genes] * variance_ratios)[np.searchsorted(ranks, quantile_ranks)]
    )
    return DispersionEstimate(
        weights,
        max(float(np.median(variance_ratios[is_abundant])) - 1, 0),
        float(np.clip(inflation, 1, _MAX_INFLATION)),
    )


def estimate_sparsity(loadings: Floats) -> float:
    """Return a sparsity from 0 to 1, from the Dirichlet with the proportions' mean square."""
    totals, rank = loadings.sum(axis=1), loadings.shape[1]
    purity = np.mean((loadings**2).sum(axis=1)[totals > 0] / totals[totals > 0] ** 2)
    concentration = max(1 - purity, 1e-12) / max(rank * purity - 1, 1e-12)
    return float(np.clip(_SPARSITY_SLOPE * np.log(_MAX_SPARSE_CONCENTRATION / concentration), 0, 1))
