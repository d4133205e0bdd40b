"""Locating adata's genes in `.raw`, which may have more genes or other identifiers."""

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique

from .._arguments import format_names
from .._core.types import Integers
from ._diagnosis import read_first_rows
from ._gene_names import find_identifier_columns, match_gene_names
from ._names import is_numbered


def find_raw_columns(adata: AnnData) -> Integers | None:
    """Return the column of `.raw` for each of adata's genes, or None if the columns coincide."""
    names, raw_names = adata.var_names, adata.raw.var_names
    if raw_names.equals(names) and not (is_numbered(names) and _has_nonzeros_absent_in_raw(adata)):
        return None
    # adata's names may have been made unique after .raw was set.
    raw_ids = [raw_names, *find_identifier_columns(adata.raw.var).values()]
    unique_ids = [make_index_unique(pd.Index(ids, dtype=object).astype(str)) for ids in raw_ids]
    raw_var = pd.DataFrame(dict(enumerate(unique_ids))).add_prefix("id").set_index("id0")
    matches = match_gene_names(adata.var, raw_var)
    columns = matches.get_unique_indices()
    if (columns >= 0).all() and not is_numbered(matches.query_names):
        return columns
    # Row numbers may have been reassigned after subsetting, so the zeros must confirm them.
    if len(names) == len(raw_names) and _has_nonzeros_absent_in_raw(adata) is False:
        return None
    if (columns >= 0).all() and _has_nonzeros_absent_in_raw(adata, columns) is False:
        return columns
    unmatched = names[columns < 0] if (columns < 0).any() else names
    raise ValueError(
        f"{len(unmatched):,} genes of adata cannot be found in adata.raw, by name or by any column "
        f"of var: {format_names(unmatched, 3)}. Its genes are named like "
        f"{format_names(raw_names[:3])}. Use adata.raw.to_adata() instead, without use_raw."
    )


def _has_nonzeros_absent_in_raw(
    adata: AnnData, columns: Integers | slice = slice(None)
) -> bool | None:
    """Test whether X is non-zero where these columns of raw are zero. None if X cannot show it.

    Normalisation and logarithms preserve zeros, and ambient RNA correction only adds zeros.
    """
    rows, raw_rows = read_first_rows(adata.X), read_first_rows(adata.raw.X)
    if rows is None or raw_rows is None or rows.nnz in (0, np.prod(rows.shape)) or rows.min() < 0:
        return None
    return bool(((rows != 0) > (raw_rows[:, columns] != 0)).nnz)
