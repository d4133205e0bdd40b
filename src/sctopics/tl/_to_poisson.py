"""Convert a topic model to Poisson NMF."""

from dataclasses import replace

import numpy as np
from anndata import AnnData

from .._docstrings import fill_docstring
from .._store import check_writable, read_fit, write_fit


@fill_docstring
def to_poisson(
    adata: AnnData, *, key: str = "topics", key_added: str | None = None, copy: bool = False
) -> AnnData | None:
    """Store a topic model as the Poisson NMF that has the same rates.

    The factors are the gene probabilities, so a loading is the number of a cell's counts that
    a topic accounts for. A fit that has the Poisson form already keeps its values.

    Parameters
    ----------
    $adata, $key, $key_added.replace, $copy

    $returns.copy
        Stores the complete fit under `key_added`, with:

        ``obsm[key_added]``
            Loadings, cells x topics.
        ``varm[key_added]``
            Factors, genes x topics. The rates are ``loadings @ factors.T``.

    $examples.import
    >>> adata = st.datasets.simulate_toy(50, 20, 3, size=100)
    >>> st.tl.to_poisson(adata, key="truth", key_added="nmf")
    >>> round(adata.obsm["nmf"].iloc[0].sum())
    100
    """
    key_added = key if key_added is None else key_added
    check_writable(adata, key_added, "fit", copy=copy)
    fit = read_fit(adata, key)
    if fit.topic_scales is None:
        fit = replace(fit, topic_scales=np.ones(fit.require_gene_probabilities().shape[1]))
    adata = adata.copy() if copy else adata
    write_fit(adata, key_added, fit, source_key=key)
    return adata if copy else None
