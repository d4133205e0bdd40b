"""Copy an AnnData without its matrices."""

from copy import deepcopy
from typing import Any

import pandas as pd
from anndata import AnnData

from .._docstrings import fill_docstring
from .._store import check_anndata, load_into_memory, to_serializable


@fill_docstring
def without_counts(adata: AnnData) -> AnnData:
    """Return all results and annotations, in memory and ready to save, without any matrix.

    Use it to save what was computed on a backed or lazy file. The result includes the cell names.

    Parameters
    ----------
    adata
        In memory, backed or lazy.

    $returns.adata
        Copies of ``obs``, ``var``, ``obsm``, ``varm`` and ``uns``. It has no ``X``, layers,
        ``raw``, ``obsp`` or ``varp``.

    $examples.fit
    >>> results = st.get.without_counts(adata)
    >>> results.X is None, results.obsm["topics"].shape
    (True, (700, 4))
    """
    check_anndata(adata)
    fields = {name: dict(getattr(adata, name)) for name in ("obsm", "varm", "uns")}
    fields = deepcopy(load_into_memory({"obs": adata.obs, "var": adata.var, **fields}))
    return AnnData(**_convert_tables(fields))


def _convert_tables(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _convert_tables(item) for name, item in value.items()}
    return to_serializable(value) if isinstance(value, pd.DataFrame) else value
