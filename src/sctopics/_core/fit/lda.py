"""The stage that turns a maximum-likelihood fit into the posterior of LDA."""

from dataclasses import replace

import numpy as np

from ..matrix.counts import Counts
from ..model.factorization import Factorization
from ..solvers.variational import VariationalSolver
from ..types import Floats
from .options import FitOptions, FitResult


def bound_empty_gene_prior(eta: Floats, gene_totals: Floats, rank: int) -> Floats:
    """Scale down `eta` in the genes without counts, so that their number does not matter.

    Together they get at most the Good-Turing estimate of the counts in unobserved genes: the number
    of genes that were observed once.
    """
    limit = max(float(((gene_totals > 0) & (gene_totals <= 1)).sum()), 1e-3) / rank
    scale = limit / max(eta[gene_totals == 0].sum(), limit)
    return np.where(gene_totals == 0, scale * eta, eta)


def infer_posterior(counts: Counts, result: FitResult, options: FitOptions) -> FitResult:
    """Run variational inference under the model's Dirichlet priors, starting from `result`."""
    priors, topic_totals = result.model.dirichlet_priors, result.factorization.loadings.sum(axis=0)
    assert priors is not None
    if isinstance(options.init, str):
        # The largest topic gets the largest alpha.
        order = np.argsort(-topic_totals)[np.argsort(np.argsort(-priors.alpha, kind="stable"))]
        result, topic_totals = result.take_topics(order), topic_totals[order]
    loadings, factors, _ = result.factorization
    solver = VariationalSolver(
        counts, priors, loadings, factors * topic_totals, options.variational_solver
    ).run()
    cell_parameters, gene_parameters = solver.get_posterior_parameters()
    priors = priors._replace(topic_totals=gene_parameters.sum(axis=0))
    return replace(
        result,
        model=replace(result.model, dirichlet_priors=priors),
        factorization=Factorization(cell_parameters, gene_parameters / priors.topic_totals),
        progress=solver.get_progress_table(),
        converged=solver.has_converged(),
    )
