"""The log-likelihood and the deviance of each cell."""

from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice
from .._core.simd.threads import use_threads
from .._core.solvers.likelihood import compute_likelihoods
from .._docstrings import fill_docstring
from .._input import read_counts_and_factorization
from .._store import read_fit


def _score_cells(adata: AnnData, key: str, layer: str | None, measure: str, name: str) -> pd.Series:
    """Return the field `measure` of `Likelihoods` for each cell, as a Series called `name`."""
    fit = read_fit(adata, key)
    with use_threads():
        counts, factorization = read_counts_and_factorization(adata, fit, layer=layer)
        values = getattr(compute_likelihoods(counts, factorization), measure)
    # A cell that was empty in the fit has no proportions with which to score other counts.
    is_unknown = np.isnan(fit.proportions[:, 0]) & (counts.cell_totals > 0)
    return pd.Series(np.where(is_unknown, np.nan, values), index=adata.obs_names, name=name)


@fill_docstring
def loglik(
    adata: AnnData,
    *,
    key: str = "topics",
    family: Literal["multinomial", "poisson"] | None = None,
    layer: str | None = None,
) -> pd.Series:
    """Return each cell's log-likelihood, with its normalising constant.

    Parameters
    ----------
    adata
        Holds the fit, and the counts where the fit read them.
    $key
    family
        ``"multinomial"`` conditions on each cell's total over the model's genes in `adata`;
        ``"poisson"`` does not. By default the family of the stored model.
    layer
        Score the counts in this layer instead, such as those held out by
        :func:`~sctopics.pp.split_counts`. Each cell's rates are scaled to its total in that
        layer. Probabilities have a lower bound of 1e-30.

    Returns
    -------
    One value per cell; 0 for a cell with no counts.

    $examples.fit
    >>> worst_fitting = st.get.loglik(adata).nsmallest(5)
    """
    check_choice("family", family, ("multinomial", "poisson", None))
    if family is None:
        family = "poisson" if read_fit(adata, key).model == "poisson_nmf" else "multinomial"
    return _score_cells(adata, key, layer, family, "loglik")


@fill_docstring
def deviance(adata: AnnData, *, key: str = "topics", layer: str | None = None) -> pd.Series:
    """Return each cell's Poisson deviance: twice its loglik gap to the saturated model.

    Parameters
    ----------
    adata, key, layer
        As in :func:`~sctopics.get.loglik`.

    Returns
    -------
    One value per cell; 0 for a cell with no counts.

    $examples.fit
    >>> adata.obs["deviance"] = st.get.deviance(adata)
    """
    return _score_cells(adata, key, layer, "deviance", "deviance")
