"""Atomic writes to an AnnData, and conversion to types that it can serialise."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

#: Values by attribute and key, such as ("obsm", "topics"). None removes the key.
type Fields = Mapping[tuple[str, str], Any]


def to_serializable(value: Any) -> Any:
    """Convert an entry of uns to types that anndata writes to both h5ad and zarr."""
    if isinstance(value, Mapping):
        return {name: to_serializable(item) for name, item in value.items()}
    if isinstance(value, pd.DataFrame):
        columns = {name: _convert_column(column) for name, column in value.items()}
        table = pd.DataFrame(columns, value.index, copy=False) if columns else value
        return table.set_axis(_convert_index(table.index))
    if isinstance(value, list | tuple | pd.Index):
        is_text = all(isinstance(item, str) for item in value)
        return np.array(value, dtype=object if is_text else None)
    return value


def _convert_index(index: pd.Index) -> pd.Index:
    return index.astype(object) if isinstance(index.dtype, pd.StringDtype) else index


def _convert_column(column: pd.Series) -> pd.Series:
    if isinstance(column.dtype, pd.CategoricalDtype):
        dtype = pd.CategoricalDtype(_convert_index(column.cat.categories), column.cat.ordered)
        return pd.Series(pd.Categorical.from_codes(column.cat.codes, dtype=dtype), column.index)
    if column.dtype != object and not isinstance(column.dtype, pd.StringDtype):
        return column
    if pd.api.types.infer_dtype(column) == "boolean":
        return column.astype("boolean")
    # Not all readers of .h5ad know pandas' string dtype, and anndata rejects objects with NaN.
    column = column.astype(object)
    if not column.hasnans:
        return column
    return column.astype(pd.CategoricalDtype(pd.Index(column.dropna().unique(), dtype=object)))


def to_builtin(value: Any) -> Any:
    """Convert NumPy scalars to built-in types, and arrays of strings to lists."""
    if isinstance(value, Mapping):
        return {name: to_builtin(item) for name, item in value.items()}
    is_text_array = isinstance(value, np.ndarray) and value.dtype.kind in "OTU"
    return value.tolist() if is_text_array or isinstance(value, np.generic) else value


def write_fields(adata: AnnData, fields: Fields) -> None:
    """Set or delete the fields. On any error or interrupt, restore their previous values."""
    if adata.is_view:
        # The first assignment copies a view, so that its parent is not modified.
        adata.uns = dict(adata.uns)
    previous = dict.fromkeys(fields)
    for attribute, key in fields:
        if has_field(adata, attribute, key):
            previous[attribute, key] = getattr(adata, attribute)[key]
    try:
        _assign_fields(adata, fields)
    except BaseException:
        _assign_fields(adata, previous)
        raise


def has_field(adata: AnnData, attribute: str, key: str) -> bool:
    """Return whether ``adata.<attribute>`` has the column or entry `key`."""
    container = getattr(adata, attribute)
    return key in getattr(container, "columns", container)


def _assign_fields(adata: AnnData, fields: Fields) -> None:
    for (attribute, key), value in fields.items():
        if value is not None:
            getattr(adata, attribute)[key] = value
        elif has_field(adata, attribute, key):
            container = getattr(adata, attribute)
            # The obs and var of `read_lazy` cannot delete, but the xarray inside them can.
            del (container.ds if hasattr(container, "to_memory") else container)[key]
