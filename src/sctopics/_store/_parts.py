"""Write and read the per-cell and per-gene parts of a result, and verify that they are one run's.

anndata moves obs, var and uns separately: `.raw` keeps an older var and varm, and `concat` joins
rows of different runs. So each axis with parts also gets the array ``f"{name}_digest"``. Column 0
is the run id, which the uns entry has too, and column 1 is the checksum of the row in the main
table (the part with an empty suffix). Further columns belong to the result.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._core.types import Mask
from ._alignment import compute_row_checksums, describe_checksum_mismatch, read_aligned
from ._columns import read_column
from ._hashes import hash_ordered
from ._kinds import FORMAT, Kind, list_parts
from ._writing import Fields, has_field, to_serializable, write_fields

DIGEST_SUFFIX = "_digest"

#: Values by AnnData attribute and by the suffix that follows the result's key.
type Parts = dict[tuple[str, str], Any]


def fields_to_parts(axis: str, fields: Mapping[str, Any]) -> Parts:
    """Assign vectors to `axis` ("obs" or "var"), and tables to obsm or varm."""
    return {
        (axis + "m" * (np.ndim(values) > 1), name and f"_{name}"): values.copy()
        for name, values in fields.items()
    }


def parts_to_fields(axis: str, parts: Parts) -> dict[str, Any]:
    """Invert `fields_to_parts`."""
    return {
        suffix[1:]: values
        for (attribute, suffix), values in parts.items()
        if attribute.startswith(axis) and suffix != DIGEST_SUFFIX
    }


def write_parts(
    adata: AnnData, name: str, kind: Kind, entry: Mapping[str, Any], parts: Parts, extra: Fields
) -> None:
    """Atomically replace the result `name` and its parts, and write the `extra` fields."""
    parts, run_id = dict(parts), _compute_run_id(entry, parts)
    for axis in sorted({attribute[:3] for attribute, _ in parts}):
        names, table = getattr(adata, f"{axis}_names"), parts.get((f"{axis}m", ""))
        checksums = np.zeros(len(names)) if table is None else compute_row_checksums(table)
        result_columns = parts.get((f"{axis}m", DIGEST_SUFFIX), np.empty((len(names), 0)))
        run_ids = np.full(len(names), run_id)
        parts[f"{axis}m", DIGEST_SUFFIX] = np.column_stack([run_ids, checksums, result_columns])
        if isinstance(table, pd.DataFrame):
            parts[f"{axis}m", ""] = table.set_axis(names)
    part_names = [f"{attribute}:{suffix}" for attribute, suffix in parts]
    entry = {"format": FORMAT, "kind": kind, "run": run_id, "parts": part_names, **entry}
    # Delete only the parts that the previous result listed: similar keys may be the user's.
    parts = dict.fromkeys(list_parts(adata.uns.get(name))) | parts
    fields = {(attribute, name + suffix): part for (attribute, suffix), part in parts.items()}
    write_fields(adata, {**fields, **extra, ("uns", name): to_serializable(entry)})


def _compute_run_id(entry: Mapping[str, Any], parts: Parts) -> float:
    """Derive the id from the values, so that a repeated run stores identical bits."""
    values = [*parts.values(), entry.get("table", pd.DataFrame()).select_dtypes("number")]
    tables = [np.asarray(value) for value in values if not isinstance(value, pd.Categorical)]
    description = repr([entry.get(name) for name in ("id", "fit", "params")])
    run_hash = hash_ordered(description, *(table for table in tables if table.dtype.kind in "biuf"))
    # 24 bits are exact in float32, and 0 is the fill value of an outer join.
    return float(1 + int(run_hash[:6], 16))


def read_parts(
    adata: AnnData, name: str, entry: Mapping[str, Any], axis: str, remedy: str
) -> tuple[Parts, Mask]:
    """Return the parts on `axis` and a mask of the rows that have values. Raise on mixed runs."""
    mapping, parts, checksums = f"{axis}m", {}, None
    has_values = np.ones(adata.shape[axis == "var"], dtype=bool)
    part_keys = [part_key for part_key in list_parts(entry) if part_key[0].startswith(axis)]
    for attribute, suffix in part_keys:
        if not has_field(adata, attribute, name + suffix):
            raise ValueError(
                f"adata.{attribute}[{name + suffix!r}] is missing, as after concat or "
                f"raw.to_adata(). {remedy}"
            )
        if suffix:
            parts[attribute, suffix] = _read_part(adata, attribute, name + suffix)
    # A format 1 entry has no digest. If one is present, it comes from another run.
    if part_keys and has_field(adata, mapping, name + DIGEST_SUFFIX):
        digest = np.nan_to_num(_read_part(adata, mapping, name + DIGEST_SUFFIX).astype(np.float64))
        has_values, checksums = digest[:, 0] == entry.get("run", -1), digest[:, 1]
        # An outer join may add genes without values, but every cell needs them.
        if not (has_values | ((digest[:, 0] == 0) & (axis == "var"))).all():
            raise ValueError(
                f"The {'cells' if axis == 'obs' else 'genes'} do not all come from the one "
                f"{'fit' if 'model' in entry else 'run'} in adata.uns[{name!r}], as after concat, "
                f"or raw.to_adata() with an older .raw. {remedy}"
            )
        parts[mapping, DIGEST_SUFFIX] = digest[:, 2:]
    if (mapping, "") in part_keys:
        table = parts[mapping, ""] = read_aligned(adata, mapping, name, checksums)
        if checksums is not None and (mismatch := describe_checksum_mismatch(table, checksums)):
            raise ValueError(f"adata.{mapping}[{name!r}] {mismatch}. {remedy}")
    return parts, has_values


def _read_part(adata: AnnData, attribute: str, key: str) -> Any:
    if attribute in ("obsm", "varm"):
        return np.asarray(read_aligned(adata, attribute, key))
    column = read_column(getattr(adata, attribute), key, attribute)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    # An outer join introduces missing values, and with them nullable or object dtypes.
    if pd.api.types.infer_dtype(column) == "boolean":
        return column.to_numpy(dtype=bool, na_value=False)
    if pd.api.types.is_numeric_dtype(column) and column.hasnans:
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    return column.to_numpy()
