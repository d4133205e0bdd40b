"""The log-likelihood of a fit that was not produced by a solver."""

from dataclasses import replace

import numpy as np
from anndata import AnnData

from .._core.simd.threads import use_threads
from .._core.solvers.likelihood import compute_likelihoods
from .._input import read_counts_and_factorization
from .._store import Fit


def add_loglik(adata: AnnData, fit: Fit, n_jobs: int | None) -> Fit:
    """Return `fit` with its `loglik`, which is NaN without counts or gene probabilities."""
    with use_threads(n_jobs):
        try:
            model = read_counts_and_factorization(adata, fit)
        except ValueError:
            return replace(fit, loglik=np.nan)
        return replace(fit, loglik=float(compute_likelihoods(*model).multinomial.sum()))
