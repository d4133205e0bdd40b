"""Merge topics."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice
from .._core.types import Floats
from .._docstrings import fill_docstring
from .._store import (
    Fit,
    UnmergedTopics,
    check_label,
    check_labels,
    check_writable,
    read_fit,
    write_fit,
)
from ._scoring import add_loglik


@fill_docstring
def merge_topics(
    adata: AnnData,
    topics: Iterable[str],
    *,
    weights: Literal["counts", "equal"] = "counts",
    label: str | None = None,
    key: str = "topics",
    n_jobs: int | None = None,
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Combine two or more topics into one, whose proportion is their sum.

    The new topic comes last, with an id such as ``"k1+k3"``. The others keep their ids. Results
    derived from the fit before the merge, such as differential expression, must be run again.

    Parameters
    ----------
    $adata
    topics
        The topics to combine, by id or label.
    weights
        How their gene probabilities are averaged. ``"counts"`` weights each topic by the counts
        it accounts for, which keeps every gene's expected total (before any batch factors).
        ``"equal"`` takes the unweighted mean, as fastTopics does.
    label
        The new topic's label. By default, the old labels joined by ``+``.
    $key, $n_jobs, $key_added.replace, $copy

    $returns.copy
        Stores the complete fit under `key_added`, with:

        ``obsm[key_added]``, ``varm[key_added]``
            Topic proportions and gene probabilities after the merge.
        ``obsm[f"{key_added}_unmerged"]``, ``varm[f"{key_added}_unmerged"]``
            The same as they were fitted, before any merge.
        ``uns[key_added]``
            The new table of topics and log-likelihood. The progress table is emptied.

    $examples.import
    >>> adata = st.datasets.simulate_toy(50, 20, 3)
    >>> st.tl.merge_topics(adata, ["k1", "k3"], key="truth")
    >>> adata.obsm["truth"].columns.tolist()
    ['k2', 'k1+k3']
    """
    key_added = key if key_added is None else key_added
    check_writable(adata, key_added, "fit", copy=copy)
    check_choice("weights", weights, ("counts", "equal"))
    fit = read_fit(adata, key)
    indices = sorted(fit.get_topic_indices(topics))
    if len(indices) < 2:
        raise ValueError(f"topics must name at least two topics, got only {fit.ids[indices[0]]!r}.")

    def merge_columns(values: Any, coefficients: Floats) -> Any:
        if values is None:
            return None
        merged = values[..., indices] @ coefficients
        return np.concatenate([np.delete(values, indices, axis=-1), merged[..., None]], axis=-1)

    ones = np.ones(len(indices))
    totals = fit.loadings[:, indices].sum(axis=0)
    totals = totals if weights == "counts" and totals.any() else ones
    fractions = totals / totals.sum()
    genes, unmerged = fit.gene_probabilities, fit.unmerged
    if unmerged is None and genes is not None:
        unmerged = UnmergedTopics(fit.ids, fit.proportions, genes)
    merged = replace(
        fit,
        proportions=merge_columns(fit.proportions, ones),
        gene_probabilities=merge_columns(genes, fractions),
        topic_scales=merge_columns(fit.topic_scales, fractions),
        topics=_merge_topic_rows(fit, indices, label),
        unmerged=unmerged,
        params=fit.params | {"merge_weights": weights},
        progress=pd.DataFrame(),
    )
    merged = add_loglik(adata, merged, n_jobs)
    adata = adata.copy() if copy else adata
    write_fit(adata, key_added, merged)
    return adata if copy else None


def _merge_topic_rows(fit: Fit, indices: list[int], label: str | None) -> pd.DataFrame:
    old_rows = fit.topics.iloc[indices]
    members = "+".join(old_rows["id"]).split("+")
    new_id = "+".join(sorted(members, key=lambda member: int(member[1:])))
    if label is None:
        has_labels = (old_rows["label"] != old_rows["id"]).any()
        label = "+".join(old_rows["label"]) if has_labels else new_id
    new_row = old_rows.iloc[:1].assign(id=new_id, label=check_label(label), stability=np.nan)
    topics = pd.concat([fit.topics.drop(index=indices), new_row], ignore_index=True)
    check_labels(topics)
    return topics
