"""The stored goodness-of-fit diagnostics."""

from typing import NamedTuple

import pandas as pd
from anndata import AnnData

from .._docstrings import fill_docstring
from .._store import get_gene_labels, resolve_result


class ModelCheck(NamedTuple):
    """The result of :func:`check_model`."""

    genes: pd.DataFrame
    cells: pd.DataFrame


@fill_docstring
def check_model(
    adata: AnnData,
    *,
    key: str = "topics",
    check_key: str | None = None,
    gene_symbols: str | None = None,
) -> ModelCheck:
    """Return the tables of :func:`sctopics.tl.check_model`, unless they are outdated.

    Parameters
    ----------
    $adata.result, $key, $check_key, $gene_symbols

    Returns
    -------
    ModelCheck
        A named tuple of two DataFrames: ``genes``, with a row for each gene of the model, and
        ``cells``. :func:`sctopics.tl.check_model` describes their columns.

    $examples.fit
    >>> st.tl.check_model(adata)
    >>> worst = st.get.check_model(adata).genes.nlargest(10, "dispersion")
    """
    result = resolve_result(adata, "tl.check_model", key=key, name=check_key)
    genes = result.gene_fields[""].set_axis(get_gene_labels(adata, gene_symbols))
    cells = result.cell_fields[""].set_axis(adata.obs_names)
    return ModelCheck(genes[result.fit.gene_mask].copy(), cells.copy())
