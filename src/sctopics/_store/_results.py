"""Results derived from a fit, which are valid only for that fit and its cells."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd
from anndata import AnnData

from ._fit import Fit
from ._key_validation import check_writable
from ._kinds import (
    DEFAULT_KEY,
    DERIVED_KINDS,
    Kind,
    find_changed_axes,
    get_kind,
    get_result_key,
    list_parts,
    require_entry,
)
from ._layout import build_topics_field, read_fit, read_fit_id
from ._parts import fields_to_parts, parts_to_fields, read_parts, write_parts
from ._writing import has_field


class StoredResult(NamedTuple):
    """A stored result that is valid for the current fit, cells and genes."""

    entry: Mapping[str, Any]
    #: The fit that it was derived from, that fit's key, and the result's key in uns.
    fit: Fit
    key: str
    name: str
    #: For the current cells and genes, with NaN for genes added by an outer join. `gene_fields` is
    #: empty if var has lost them and the result does not require all genes.
    cell_fields: dict[str, Any]
    gene_fields: dict[str, Any]


def store_result(
    adata: AnnData,
    kind: Kind,
    entry: Mapping[str, Any],
    *,
    key: str,
    name: str,
    cell_fields: Mapping[str, Any] | None = None,
    gene_fields: Mapping[str, Any] | None = None,
    topics: pd.DataFrame | None = None,
) -> None:
    """Store `entry` in ``uns[name]`` as a result of the fit `key`.

    A field has a row for each cell or gene, and is stored as ``f"{name}_{field}"``. The field ""
    is stored as `name`, and may be a numeric DataFrame. `topics` replaces the fit's table of
    topics in the same atomic write.
    """
    check_writable(adata, name, kind)
    fit_record = {"key": key, "id": read_fit_id(adata, key), **read_fit(adata, key).hash_rows()}
    parts = fields_to_parts("obs", cell_fields or {}) | fields_to_parts("var", gene_fields or {})
    extra_fields = {} if topics is None else build_topics_field(adata, key, topics)
    write_parts(adata, name, kind, {"fit": fit_record, **entry}, parts, extra_fields)


def resolve_result(
    adata: AnnData, kind: Kind, *, key: str = DEFAULT_KEY, name: str | None = None
) -> StoredResult:
    """Return a result with its fit, or raise if it is missing or outdated.

    `key` and `name` are a reader's ``key`` and its ``de_key``, ``da_key`` or ``check_key``. A
    result records its fit's key, which replaces the default `key` if `name` is given.
    """
    is_named, name = name is not None, get_result_key(kind, key, name)
    entry, remedy = require_entry(adata, name, kind), f"Run {kind} again."
    if is_named and key == DEFAULT_KEY:
        key = str(entry["fit"]["key"])
    fit, (_, required_axes) = read_fit(adata, key), DERIVED_KINDS[kind]
    if entry["fit"]["id"] != read_fit_id(adata, key):
        raise ValueError(
            f"adata.uns[{name!r}] comes from another fit than the current {key!r}, as after a "
            f"refit or a merge. {remedy}"
        )
    if changed_axes := [axis for axis in find_changed_axes(entry, fit) if axis in required_axes]:
        raise ValueError(
            f"adata.uns[{name!r}] was computed from other {changed_axes[0]} than adata now holds, "
            f"as after subsetting. {remedy}"
        )
    parts, _ = read_parts(adata, name, entry, "obs", remedy)
    if "genes" in required_axes or any(
        "var" in attribute and has_field(adata, attribute, name + suffix)
        for attribute, suffix in list_parts(entry)
    ):
        gene_parts, has_values = read_parts(adata, name, entry, "var", remedy)
        if "genes" in required_axes and not has_values[fit.gene_mask].all():
            raise ValueError(f"Some genes have no values in {name!r}, as after concat. {remedy}")
        parts |= gene_parts
    cell_fields, gene_fields = parts_to_fields("obs", parts), parts_to_fields("var", parts)
    return StoredResult(entry, fit, key, name, cell_fields, gene_fields)


def read_result_warnings(adata: AnnData, key: str) -> list[str]:
    """Return ``params["warnings"]`` of the valid results of the fit `key`, after their keys."""
    messages = []
    for name, entry in adata.uns.items():
        kind = get_kind(entry)
        if kind in DERIVED_KINDS and entry["fit"]["key"] == key and "warnings" in entry["params"]:
            with suppress(ValueError):
                params = resolve_result(adata, kind, key=key, name=name).entry["params"]
                messages += [f"{name}: {message}" for message in params["warnings"]]
    return messages
