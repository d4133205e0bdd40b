"""Align the rows of a DataFrame in obsm or varm with the cells or genes, or reject it.

anndata checks only such a table's length. Its index can differ from `obs_names` because the table
was sorted (the labels are correct) or because `obs.index` was assigned (the positions are correct),
and assigning `obs_names` or concatenating relabels it by position. A checksum per row, stored in
a plain array that follows the cells or genes, distinguishes these cases.
"""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Floats, Mask
from ._columns import load_into_memory

#: Checksums of the same row differ by floating-point error only.
_EQUAL_TOLERANCE = 1e-9
#: A larger difference is not explained by rounding the values or casting them to float32.
_ROUNDING_TOLERANCE = 1e-3


def compute_row_checksums(table: Any) -> Floats:
    """Return a checksum per row that is invariant to its scale and to a DataFrame's column order.

    It is 0 for a row that is all zero or has a NaN.
    """
    values = np.asarray(table, dtype=np.float64)
    weights = np.sqrt(np.arange(2, values.shape[1] + 2))
    if isinstance(table, pd.DataFrame):
        weights = weights[table.columns.astype(str).argsort().argsort()]
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.nan_to_num(values @ weights / values.sum(axis=1))


def read_aligned(adata: AnnData, attribute: str, key: str, checksums: Floats | None = None) -> Any:
    """Load ``adata.<attribute>[key]`` with its rows in the order of the cells or genes.

    Without stored `checksums`, raise if any row is labelled with the name of another row.
    """
    table = load_into_memory(getattr(adata, attribute)[key])
    names_attribute = f"{attribute[:3]}_names"
    names = getattr(adata, names_attribute)
    if not isinstance(table, pd.DataFrame) or table.index.equals(names):
        return table
    labels = table.index
    is_relabelled = labels.to_numpy() != names.to_numpy()
    is_conflict = is_relabelled & labels.isin(names)
    if checksums is not None and _checksums_distinguish(checksums, names, labels, is_conflict):
        is_permutation = labels.is_unique and names.is_unique and labels.isin(names).all()
        candidates = [table, table.loc[names]] if is_permutation else [table]
        errors = [np.abs(compute_row_checksums(candidate) - checksums) for candidate in candidates]
        if errors[-1].sum() < errors[0].sum():
            return candidates[-1]
        is_ambiguous = is_relabelled & (errors[0] > _ROUNDING_TOLERANCE)
    else:
        # The order of identical rows is irrelevant.
        is_ambiguous = is_conflict & (len(table[is_conflict].drop_duplicates()) > 1)
    if is_ambiguous.any():
        field, index = f"adata.{attribute}[{key!r}]", f"adata.{names_attribute}"
        raise ValueError(
            f"The rows of {field} cannot be aligned with {index}: the rows at "
            f"{format_names(names[is_ambiguous], 3)} are labelled "
            f"{format_names(labels[is_ambiguous], 3)}. If the table was reordered, restore its "
            f"order, as with {field}.loc[{index}], or compute it again. If only the names changed, "
            f"set {field}.index = {index}."
        )
    return table


def _checksums_distinguish(
    checksums: Floats, names: pd.Index, labels: pd.Index, is_conflict: Mask
) -> bool:
    """Return whether alignment by label and by position expect different checksums.

    They do not for a table with one column, or if only proportional rows conflict.
    """
    by_name = pd.Series(checksums, names)[~names.duplicated()]
    differences = by_name.loc[labels[is_conflict]].to_numpy() - checksums[is_conflict]
    return not is_conflict.any() or bool((np.abs(differences) > _EQUAL_TOLERANCE).any())


def describe_checksum_mismatch(table: Any, checksums: Floats) -> str | None:
    """Return why `table` is not the stored one, or None. Editing a minority of rows is allowed."""
    current = compute_row_checksums(table)
    errors = np.abs(current - checksums)
    is_changed = errors > _EQUAL_TOLERANCE
    is_moved = np.isin(current[is_changed].round(11), checksums[is_changed].round(11))
    if 2 * is_moved.sum() > is_changed.sum():
        return f"has {is_moved.sum():,} rows in the wrong positions, as after sorting it"
    if n_lost := (np.isnan(np.asarray(table, np.float64)[is_changed]).any(axis=1)).sum():
        return f"has NaN in {n_lost:,} rows that had values, as after concat with an outdated index"
    if 2 * np.count_nonzero(errors > _ROUNDING_TOLERANCE) > np.count_nonzero(current + checksums):
        return "holds other values than were stored, such as those of another fit"
    return None
