"""Expected counts under a fit."""

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._arguments import check_number, format_names
from .._core.simd.threads import use_threads
from .._core.types import Integers
from .._docstrings import fill_docstring
from .._input._gene_names import match_gene_names
from .._store import get_gene_labels, read_fit

type Selection = str | slice | ArrayLike | None


@fill_docstring
def expected_counts(
    adata: AnnData,
    *,
    cells: Selection = None,
    genes: Selection = None,
    gene_symbols: str | None = None,
    max_gib: float = 2.0,
    key: str = "topics",
) -> pd.DataFrame:
    """Return the mean count of selected genes in selected cells, according to the fit.

    This is the cell's size factor times its mixture of the topics' gene probabilities, times its
    batch's factor if the fit has batches. It is 0 for a cell with no counts, and for a gene that
    the model does not cover.

    Parameters
    ----------
    $adata
    cells, genes
        Names, indices, a mask or a slice. By default all.
    gene_symbols
        A column of ``var`` by which genes are selected and named.
    max_gib
        The maximum size of the dense result, in GiB. A larger one raises an error.
    $key

    $returns.table
        Cells x genes, in float32.

    $examples.fit
    >>> st.get.expected_counts(adata, genes=["CD79A", "GNLY"]).shape
    (700, 2)
    """
    max_gib = check_number("max_gib", max_gib, closed=True)
    fit = read_fit(adata, key)
    probabilities, labels = fit.require_gene_probabilities(), get_gene_labels(adata, gene_symbols)
    rows = _resolve_indices(cells, adata.obs_names)
    columns = _resolve_indices(genes, labels, adata.var if gene_symbols is None else labels)
    size_gib = 4 * len(rows) * len(columns) / 2**30
    if size_gib > max_gib:
        raise ValueError(
            f"{len(rows):,} cells x {len(columns):,} genes would take {size_gib:,.3g} GiB, "
            f"more than max_gib={max_gib:g}. Select fewer cells or genes, or raise max_gib."
        )
    with use_threads():
        means = fit.loadings[rows].astype(np.float32) @ probabilities[columns].astype(np.float32).T
    if fit.batches is not None:
        factors = np.array(fit.batches.factors[columns].T, np.float32, order="C")
        codes, step = fit.batches.codes[rows], 1 + 2**18 // max(len(columns), 1)
        for start in range(0, len(rows), step):
            means[start : start + step] *= factors[codes[start : start + step]]
    return pd.DataFrame(means, adata.obs_names[rows], labels[columns], copy=False)


def _resolve_indices(
    selection: Selection, names: pd.Index, var: pd.DataFrame | pd.Index | None = None
) -> Integers:
    """Return the indices of the selected cells, or of the genes if `var` has their identifiers."""
    indices, unit = np.arange(len(names)), "cells" if var is None else "genes"
    if selection is None:
        return indices
    indexer = selection if isinstance(selection, slice) else np.atleast_1d(selection)
    if not isinstance(indexer, slice) and (indexer.dtype.kind not in "biu" or not indexer.size):
        available, requested = names, pd.Index(indexer, dtype=object)
        if var is not None:
            matches = match_gene_names(requested, var, many_to_one=True)
            available = pd.Index(np.where(matches.target_codes < 0, -2, matches.target_codes))
            requested = pd.Index(matches.query_codes)
        indices, missing = available.get_indexer_non_unique(requested)
        if len(missing):
            raise ValueError(
                f"adata has no {unit} named {format_names(indexer[missing])}, or the spelling is "
                f"ambiguous. Its {unit} are named like {format_names(names[:3])}."
            )
        return indices
    try:
        return indices[indexer]
    except (IndexError, TypeError) as error:
        raise ValueError(f"{unit} cannot index adata's {len(names):,} {unit}: {error}.") from error
