"""Comparison of fits to the same counts."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.backends.protocol import NONZERO_FRACTION
from .._core.types import Floats
from .._docstrings import fill_docstring
from .._input import read_counts_and_factorization
from .._store import Fit, list_fit_keys, read_fit
from ._fit_statistics import compute_fit_statistics


@fill_docstring
def compare_fits(adata: AnnData, keys: str | Iterable[str] | None = None) -> pd.DataFrame:
    """Compare fits of the same counts.

    More topics always fit the same counts better. To choose their number, use
    :func:`sctopics.tl.select_n_topics`.

    Parameters
    ----------
    $adata.fits
    keys
        The fits. By default all.

    $returns.table
        A row per key, with NaN for what a fit does not have:

        ``model``, ``n_topics``
            The model's name and rank.
        ``loglik``, ``loglik_poisson``, ``deviance``
            The multinomial and Poisson log-likelihoods, and the Poisson deviance.
        ``loglik_diff``, ``deviance_diff``
            The improvement on the worst of these fits.
        ``kkt_residual``, ``n_iterations``, ``seconds``
            The solver's final optimality residual, iterations and run time.
        ``nonzero_loadings``, ``nonzero_factors``
            The fraction of values that explain over 1e-6 of their cell's or gene's counts.

    $examples.counts
    >>> st.tl.fit_topics(adata, 3, key_added="three")
    >>> st.tl.fit_topics(adata, 5, key_added="five")
    >>> st.get.compare_fits(adata)["loglik"].idxmax()
    'five'
    """
    keys = list_fit_keys(adata) if keys is None else [keys] if isinstance(keys, str) else keys
    fits = {key: read_fit(adata, key) for key in keys}
    if not fits:
        raise ValueError(
            f"keys must name at least one fit. Stored fits: {format_names(list_fit_keys(adata))}."
        )
    _check_comparable(adata, fits)
    rows = [_summarize_fit(adata, fit) for fit in fits.values()]
    table = pd.DataFrame(rows, pd.Index(fits, name="key"))
    table = table.rename(columns={"loglik_multinomial": "loglik"})
    table["loglik_diff"] = table["loglik"] - table["loglik"].min()
    return table.assign(deviance_diff=table["deviance"].max() - table["deviance"])


def _check_comparable(adata: AnnData, fits: dict[str, Fit]) -> None:
    full_fits = [(key, fit) for key, fit in fits.items() if fit.gene_probabilities is not None]
    for key, fit in full_fits[1:]:
        first_key, first = full_fits[0]
        is_equal = np.array_equal(fit.gene_mask, first.gene_mask)
        if is_equal and fit.source != first.source:
            totals, first_totals = (
                read_counts_and_factorization(adata, each)[0].cell_totals for each in (fit, first)
            )
            is_equal = np.array_equal(totals, first_totals)
        if not is_equal:
            raise ValueError(
                f"The fits {first_key!r} and {key!r} cover different genes or counts, so their "
                "likelihoods cannot be compared. Select fits with the same mask_var and layer."
            )


def _summarize_fit(adata: AnnData, fit: Fit) -> dict[str, object]:
    loadings, genes = fit.loadings, fit.gene_probabilities
    factors = None if genes is None else genes[fit.gene_mask] * loadings.sum(axis=0)
    return {
        "model": fit.model,
        "n_topics": len(fit.ids),
        **compute_fit_statistics(adata, fit)._asdict(),
        "nonzero_loadings": _compute_density(loadings),
        "nonzero_factors": np.nan if factors is None else _compute_density(factors),
    }


def _compute_density(values: Floats) -> float:
    is_nonzero = values > NONZERO_FRACTION * values.sum(axis=1, keepdims=True)
    return np.count_nonzero(is_nonzero) / max(values.size, 1)
