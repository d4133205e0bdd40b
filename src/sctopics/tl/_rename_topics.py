"""Set the labels of topics."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
from anndata import AnnData

from .._docstrings import fill_docstring
from .._store import check_label, check_labels, check_writable, read_fit, write_fit, write_topics


@fill_docstring
def rename_topics(
    adata: AnnData,
    mapping: Mapping[str, str],
    *,
    key: str = "topics",
    key_added: str | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Set the topic labels that plots and tables show.

    Ids, values and results derived from the fit are unchanged.

    Parameters
    ----------
    $adata
    mapping
        The new label of each topic, by its id or current label. Other labels are unchanged.
    $key, $key_added.replace, $copy

    $returns.copy
        Sets the column ``label`` of ``uns[key_added]["topics"]``.

    $examples.import
    >>> adata = st.datasets.simulate_toy(50, 20, 3)
    >>> st.tl.rename_topics(adata, {"k2": "T/NK"}, key="truth")
    >>> adata.uns["truth"]["topics"]["label"].tolist()
    ['k1', 'T/NK', 'k3']
    """
    key_added = key if key_added is None else key_added
    check_writable(adata, key_added, "fit", copy=copy)
    fit = read_fit(adata, key)
    if not isinstance(mapping, Mapping | pd.Series):
        raise ValueError(f"mapping must be a dict such as {{'k1': 'B cells'}}, got {mapping!r}.")
    mapping = dict(mapping)
    labels = fit.labels
    for index, label in zip(fit.get_topic_indices(mapping), mapping.values(), strict=True):
        labels[index] = check_label(label)
    topics = fit.topics.assign(label=labels)
    check_labels(topics)

    adata = adata.copy() if copy else adata
    if key_added == key:
        write_topics(adata, key, topics)
    else:
        write_fit(adata, key_added, replace(fit, topics=topics), source_key=key)
    return adata if copy else None
