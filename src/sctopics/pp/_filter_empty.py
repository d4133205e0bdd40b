"""Removing cells and genes that have no counts."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._docstrings import fill_docstring
from .._input import read_counts, resolve_mask
from .._store import CountsSource


@fill_docstring
def filter_empty(
    adata: AnnData,
    *,
    layer: str | None = None,
    use_raw: bool = False,
    mask_var: Any = None,
    allow_fractional: bool = False,
    copy: bool = False,
) -> AnnData | None:
    """Remove the cells and genes that have no counts.

    Fits do not need this, but an empty cell's proportions are NaN, which scanpy's tools reject.

    Parameters
    ----------
    adata
        Cells x genes, in memory.
    $layer, $use_raw, $allow_fractional
    mask_var
        Consider only these genes: a cell is empty if it has no counts in them, and the other
        genes are kept.
    copy
        Return a filtered copy instead of modifying `adata`.

    Returns
    -------
    The copy if `copy`; otherwise None, and `adata` is subset in place.

    $examples.counts
    >>> st.pp.filter_empty(adata)
    """
    gene_mask = resolve_mask(adata, mask_var)
    if adata.isbacked or hasattr(adata.obs, "to_memory"):
        raise ValueError(
            "adata is backed or lazy, so cells cannot be removed. Use adata.to_memory()."
        )
    source = CountsSource(layer, bool(use_raw), bool(allow_fractional))
    counts = read_counts(adata, source, gene_mask=gene_mask, require_nonzero=True)
    keep_cells, keep_genes = counts.cell_totals > 0, np.ones(adata.n_vars, dtype=bool)
    keep_genes[gene_mask] = counts.gene_totals > 0
    if copy:
        return adata[keep_cells, keep_genes].copy()
    if not (keep_cells.all() and keep_genes.all()):
        # anndata has no public method to subset in place, but its constructor takes an AnnData.
        AnnData.__init__(adata, adata[keep_cells, keep_genes].copy())
    return None
