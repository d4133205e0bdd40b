"""Goodness-of-fit diagnostics of the multinomial model."""

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.special import gammaln, xlogy

from .._arguments import format_names, warn_user
from .._core.evaluate.diagnostics import compute_diagnostics
from .._core.simd.threads import use_threads
from .._core.solvers.likelihood import compute_likelihoods
from .._docstrings import fill_docstring
from .._input import read_counts_and_factorization
from .._store import Fit, read_fit, store_result, validate_result_key

_SUM_TOLERANCE = 1e-4


@fill_docstring
def check_model(
    adata: AnnData,
    *,
    key: str = "topics",
    layer: str | None = None,
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Compare the counts with what the multinomial model expects, given each cell's total.

    A dispersion is a sum of squared residuals divided by its expectation. It is near 1 where the
    model holds, at any depth, and larger for a gene or cell with unmodelled structure.
    In a gene's dispersion, a cell's weight is capped at three times the median depth. Cells with
    no counts are excluded. Probabilities that do not sum to 1 cause a warning.

    Above 4,096 cells, the expected fractions of zeros are estimated from a stratified sample of
    that size. All other values are exact.

    Parameters
    ----------
    $adata, $key
    layer
        The layer with the counts. By default the one that was fitted.
    $n_jobs
    key_added
        Where to store the result. By default ``f"{key}_check"``.
    $copy

    $returns.copy
        Sets these, which :func:`sctopics.get.check_model` reads:

        ``varm[key_added]``
            Each gene's ``mean``, ``variance`` and fraction of ``zeros`` across the cells, each with
            its ``expected_`` value, and its ``dispersion``. NaN for genes outside the model.
        ``obsm[key_added]``
            Each cell's ``n_counts``, multinomial ``deviance``, ``dispersion`` (in which common
            genes are weighted by the inverse of their frequency) and ``proportion_sum``.
        ``uns[key_added]``
            ``topics``, with each topic's ``probability_sum``. That is under 1 after a projection
            or after subsetting the genes.

    $examples.import
    >>> adata = st.datasets.simulate_toy(500, 100, 3)
    >>> st.tl.check_model(adata, key="truth")
    >>> genes, cells = st.get.check_model(adata, key="truth")
    >>> print(f"{cells['dispersion'].mean():.1f}")
    1.0
    """
    result_key = validate_result_key(adata, "tl.check_model", key, key_added, copy=copy)
    fit = read_fit(adata, key)
    topic_sums = fit.require_gene_probabilities().sum(axis=0)
    with use_threads(n_jobs):
        counts, factorization = read_counts_and_factorization(adata, fit, layer=layer)
        if counts.total == 0:
            raise ValueError("adata has no counts in the model's genes: nothing to check.")
        gene_statistics, dispersion = compute_diagnostics(counts, factorization)
        loglik = compute_likelihoods(counts, factorization).multinomial
    _check_probabilities(adata, fit)

    totals, margins = counts.cell_totals, counts.margins
    constant = gammaln(totals + 1) - margins.log_factorial_sums
    saturated_loglik = constant + margins.xlogx_sums - xlogy(totals, totals)
    cell_statistics = {
        "n_counts": totals,
        "deviance": np.where(totals > 0, 2 * (saturated_loglik - loglik), np.nan),
        "dispersion": dispersion,
        "proportion_sum": fit.proportions.sum(axis=1),
    }
    gene_table = pd.DataFrame(gene_statistics, np.flatnonzero(fit.gene_mask))
    topics = pd.DataFrame({"topic": fit.ids}, dtype=object).assign(probability_sum=topic_sums)
    entry = {"params": {"layer": layer}, "topics": topics}
    adata = adata.copy() if copy else adata
    store_result(
        adata,
        "tl.check_model",
        entry,
        key=key,
        name=result_key,
        cell_fields={"": pd.DataFrame(cell_statistics, adata.obs_names)},
        gene_fields={"": gene_table.reindex(range(adata.n_vars)).set_axis(adata.var_names)},
    )
    return adata if copy else None


def _check_probabilities(adata: AnnData, fit: Fit) -> None:
    cells, genes = fit.proportions, fit.require_gene_probabilities()
    is_invalid_cell = (np.abs(cells.sum(axis=1) - 1) > _SUM_TOLERANCE) | (cells < 0).any(axis=1)
    # Sums below 1 are valid after a projection, or after subsetting genes (loglik is then NaN).
    has_all_genes = fit.origin in ("fitted", "groups") and not np.isnan(fit.loglik)
    excess = genes.sum(axis=0) - 1
    errors = np.abs(excess) if has_all_genes and fit.unmerged is None else excess
    is_invalid_topic = (errors > _SUM_TOLERANCE) | (genes < 0).any(axis=0)
    for quantity, names in (
        ("topic proportions of the cells", adata.obs_names[is_invalid_cell]),
        ("gene probabilities of the topics", np.array(fit.labels)[is_invalid_topic]),
    ):
        if len(names):
            warn_user(
                f"The {quantity} {format_names(names)} are negative or do not sum to 1, so they "
                "were changed after the fit. Fit again, or store your own values with tl.add_fit."
            )
