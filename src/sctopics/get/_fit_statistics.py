"""Likelihood and convergence statistics of a fit, for the current cells and genes."""

from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .._core.simd.threads import use_threads
from .._core.solvers.likelihood import compute_likelihoods
from .._input import read_counts_and_factorization
from .._store import Fit


class FitStatistics(NamedTuple):
    """Sums over the cells, and the solver's statistics. NaN if unknown."""

    loglik_multinomial: float
    loglik_poisson: float
    deviance: float
    kkt_residual: float
    n_iterations: int
    seconds: float


def compute_fit_statistics(adata: AnnData, fit: Fit) -> FitStatistics:
    """Read the statistics from `fit.progress` if it is current, or else compute them."""
    last = fit.progress.iloc[-1].to_dict() if len(fit.progress) else {}
    cost = int(last.get("iteration", 0)), float(last.get("seconds", np.nan))
    if fit.gene_probabilities is None:
        return FitStatistics(np.nan, np.nan, np.nan, np.nan, *cost)
    if "deviance" in last and not np.isnan(fit.loglik):
        # `fit.loglik` has full precision. The rounding error is common to all three statistics.
        correction = fit.loglik - last["loglik_multinomial"]
        poisson, deviance = last["loglik_poisson"] + correction, last["deviance"] - 2 * correction
        return FitStatistics(fit.loglik, poisson, deviance, last["kkt_residual"], *cost)
    with use_threads():
        cells = compute_likelihoods(*read_counts_and_factorization(adata, fit))
    sums = (float(values.sum()) for values in (cells.multinomial, cells.poisson, cells.deviance))
    return FitStatistics._make([*sums, np.nan, *cost])
