"""Topic proportions as a cells x topics AnnData."""

from copy import deepcopy
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import issparse

from .._docstrings import fill_docstring
from .._store import EMBEDDINGS, load_into_memory, read_aligned, read_fit


@fill_docstring
def topics_adata(adata: AnnData, *, key: str = "topics") -> AnnData:
    """Return the topic proportions as a separate AnnData, for any of scanpy's plots.

    Parameters
    ----------
    $adata, $key

    $returns.adata
        Cells x topics, with the proportions in ``X`` and the topics' labels as ``var_names``.
        ``var`` holds each topic's ``id``, ``colour`` and ``stability``. ``obs``, its colours and
        scanpy's embeddings (such as ``obsm["X_umap"]`` and ``obsm["spatial"]``) are copied, and
        the images in ``uns["spatial"]`` are shared.

    $examples.fit
    >>> import scanpy as sc
    >>> topics = st.get.topics_adata(adata)
    >>> axes = sc.pl.umap(topics, color=["k1", "bulk_labels"], show=False)
    """
    fit = read_fit(adata, key)
    copied_keys = ["spatialdata_attrs", *(f"{column}_colors" for column in adata.obs.columns)]
    uns = {name: deepcopy(adata.uns[name]) for name in copied_keys if name in adata.uns}
    if "spatial" in adata.uns:
        uns["spatial"] = adata.uns["spatial"]
    embeddings: dict[str, Any] = {
        name: np.array(read_aligned(adata, "obsm", name))
        for name in adata.obsm
        if (name.startswith(("X_", "graph_")) or name in ("spatial", "diffmap", *EMBEDDINGS))
        and not issparse(adata.obsm[name])
    }
    return AnnData(
        fit.proportions,
        obs=load_into_memory(adata.obs).copy(),
        var=fit.topics.drop(columns="label").set_axis(pd.Index(fit.labels, dtype=object)),
        obsm=embeddings,
        uns=uns,
    )
