"""Writing an .h5ad file, including of an AnnData that anndata reads but cannot write."""

from collections.abc import Collection, MutableMapping
from io import BytesIO
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import numpy as np
import pandas as pd

from .._arguments import format_names, warn_user
from .._input import is_numbered

#: anndata's key for an unnamed index, which no column may use.
_INDEX_KEY = "_index"


def write_h5ad(adata: ad.AnnData, path: Path) -> None:
    """Build the file in memory, because HDF5 crashes the process when its disk is full."""
    adata.strings_to_categoricals()
    buffer = BytesIO()
    with h5py.File(buffer, "w") as file:
        # The flag changes the encoding only of accessors, which anndata 0.14 can store in uns.
        ad.io.write_elem(file, "/", adata, compat=ad.WriteFeatures.ACCESSOR)
        if adata.raw is None:
            file.pop("raw", None)  # As in AnnData.write_h5ad: older readers reject null entries.
    path.write_bytes(buffer.getvalue())


def sanitize_for_h5ad(adata: ad.AnnData) -> dict[str, dict[str, str]]:
    """Rename or convert in place what anndata cannot write. Return each slot's renamed keys."""
    slot_names = ("obs", "var", "obsm", "varm", "obsp", "varp", "layers", "uns")
    slots = {name: getattr(adata, name) for name in slot_names}
    if adata.raw is not None:
        slots |= {"raw.var": adata.raw.var, "raw.varm": adata.raw.varm}
    changes: list[str] = []
    new_keys = {name: _sanitize_container(slot, name, changes) for name, slot in slots.items()}
    if changes:
        warn_user(
            f"So that anndata can save the results: {format_names(changes)}. The input is "
            "unchanged."
        )
    return new_keys


def _sanitize_container(container: Any, location: str, changes: list[str]) -> dict[str, str]:
    """Sanitize a DataFrame or a mapping recursively, and describe each change in `changes`."""
    if isinstance(container, pd.DataFrame):
        _sanitize_index(container)
    new_keys = _replace_invalid_keys([key for key in container if key is not None])
    for key, new_key in new_keys.items():
        container[new_key] = container.pop(key)
        changes.append(f"{key} in {location} is now {new_key}")
    for key in [key for key in container if key is not None]:
        value = container[key]
        if isinstance(value, pd.DataFrame | MutableMapping):
            _sanitize_container(value, f"{location}.{key}", changes)
        elif _has_non_string_objects(value):
            if isinstance(value, pd.Series):
                strings = value.map(str, na_action="ignore").astype(object)
                container[key] = strings.astype("category")
            else:
                container[key] = np.vectorize(str, otypes=[object])(value)
            changes.append(f"{key} in {location} is now text")
    return new_keys


def _has_non_string_objects(value: object) -> bool:
    """Return whether `value` is an object array with more than the strings that HDF5 can store."""
    if not isinstance(value, pd.Series | np.ndarray) or value.dtype != object:
        return False
    kind = pd.api.types.infer_dtype(np.ravel(value), skipna=False)
    return kind not in ("string", "bytes", "empty")


def _sanitize_index(table: pd.DataFrame) -> None:
    # SeuratDisk stores raw's gene names in a column, under an index of row numbers.
    if _INDEX_KEY in table and is_numbered(table.index):
        table.index = pd.Index(table.pop(_INDEX_KEY).astype(str)).rename(None)
    if table.index.name in table.columns or "/" in str(table.index.name):
        table.index = table.index.rename(None)


def _replace_invalid_keys(keys: Collection[Any]) -> dict[str, str]:
    """Map each key that is reserved, or that HDF5 would parse as a path, to an unused key."""
    new_keys: dict[str, str] = {}
    for key in keys:
        if key in (_INDEX_KEY, "", ".") or "/" in str(key):
            new_key = key.replace("/", "_")
            while new_key in keys or new_key in new_keys.values():
                new_key += "_"
            new_keys[key] = new_key
    return new_keys
