"""The topic model in which each cell belongs to one known group."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import format_names
from .._docstrings import fill_docstring
from .._input import read_screened_counts
from .._store import (
    CountsDigest,
    CountsSource,
    Fit,
    check_writable,
    create_labelled_topics,
    read_obs_column,
    read_obs_groups,
)
from ._fitting import store_fit
from ._scoring import add_loglik

#: Bounds the memory of the dense cells x groups table, in case `groupby` names the barcodes.
_MAX_GROUPS = 1000


@fill_docstring
def fit_groups(
    adata: AnnData,
    groupby: str,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: str | ArrayLike | None = None,
    allow_fractional: bool = False,
    n_jobs: int | None = None,
    key_added: str = "topics",
    copy: bool = False,
) -> AnnData | None:
    """Fit one topic to each group of cells, such as a cluster.

    Proportions are 0 or 1, and a topic's gene probabilities are its group's pooled counts over
    their total. The topics follow the order of the groups, and are labelled with their names.

    Parameters
    ----------
    adata
        Holds raw counts.
    groupby
        The column of ``obs`` with each cell's group. There may be up to 1,000 groups.
    layer, use_raw, mask_var, allow_fractional, n_jobs
        As in :func:`~sctopics.tl.fit_topics`.
    $key_added, $copy

    $returns.copy
        Sets:

        ``obsm[key_added]``, ``varm[key_added]``
            The topic proportions (NaN for a cell with no counts) and gene probabilities.
        ``obs[f"{key_added}_size_factor"]``, ``obs[f"{key_added}_fit"]``
            Each cell's total, and the id of the fit.
        ``var[f"{key_added}_genes"]``
            The genes that the model covers.
        ``uns[key_added]``
            The parameters, the table of topics and the log-likelihood.

    $examples.counts
    >>> st.tl.fit_groups(adata, "bulk_labels")
    >>> adata.obsm["topics"].shape
    (700, 10)
    """
    check_writable(adata, key_added, "fit", copy=copy)
    groups = _read_groups(adata, groupby)
    source = CountsSource(layer, use_raw, allow_fractional)
    # Empty droplets may be one of the groups.
    counts, gene_mask, warnings = read_screened_counts(adata, source, mask_var, allow_droplets=True)
    n_groups = len(groups.categories)
    pooled_counts = np.zeros((adata.n_vars, n_groups))
    pooled_counts[gene_mask] = counts.compute_group_totals(groups.codes, n_groups)
    group_totals = pooled_counts.sum(axis=0)
    if len(empty_groups := groups.categories[group_totals == 0]):
        raise ValueError(
            f"The groups {format_names(empty_groups)} of adata.obs[{groupby!r}] have no counts. "
            "Remove their cells with pp.filter_empty."
        )
    proportions = np.eye(n_groups)[groups.codes]
    proportions[counts.cell_totals == 0] = np.nan
    fit = Fit(
        proportions=proportions,
        gene_probabilities=pooled_counts / group_totals,
        size_factors=counts.cell_totals,
        gene_mask=gene_mask,
        topics=create_labelled_topics(groups.categories),
        origin="groups",
        source=source,
        params={"groupby": groupby} | ({"warnings": warnings} if warnings else {}),
        counts_digest=CountsDigest.from_counts(counts, gene_mask),
    )
    return store_fit(adata, add_loglik(adata, fit, n_jobs), key_added, copy)


def _read_groups(adata: AnnData, groupby: str) -> pd.Categorical:
    groups, column = read_obs_groups(adata, groupby), f"adata.obs[{groupby!r}]"
    group_sizes = read_obs_column(adata, groupby).value_counts(sort=False)
    if not group_sizes.all():
        raise ValueError(
            f"The groups {format_names(group_sizes.index[group_sizes == 0])} have no cells. Drop "
            f"them with {column} = {column}.cat.remove_unused_categories()."
        )
    if len(group_sizes) > _MAX_GROUPS:
        raise ValueError(
            f"{column} has {len(group_sizes):,} values, and at most {_MAX_GROUPS:,} groups can be "
            "fitted. Set groupby to a column of clusters or cell types."
        )
    return groups
