"""The kinds of result, their default keys, and their entries in uns."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Literal

from anndata import AnnData

from ._columns import check_anndata, load_into_memory
from ._fit import Fit
from ._format_1 import upgrade_entry, upgrade_row_hashes

FORMAT = 2
DEFAULT_KEY = "topics"
EMBEDDINGS = ("pca", "tsne", "umap")

#: A fit, a file of programs, or the function that computed the result.
type Kind = Literal[
    "fit",
    "programs",
    "tl.annotate_topics",
    "tl.check_model",
    "tl.differential_abundance",
    "tl.differential_expression",
    "tl.embed",
    "tl.select_n_topics",
]


#: For each kind that is derived from a fit: the suffix that follows the fit's key in its default
#: key, and the axes whose subsetting invalidates it.
DERIVED_KINDS: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "tl.annotate_topics": ("_annotation", ()),
    "tl.check_model": ("_check", ("cells", "genes")),
    "tl.differential_abundance": ("_da", ("cells",)),
    "tl.differential_expression": ("_de", ("cells",)),
}


def get_result_key(kind: Kind, key: str, name: str | None = None) -> str:
    """Return `name`, or by default the key for this kind of result of the fit `key`."""
    suffix, _ = DERIVED_KINDS[kind]
    return key + suffix if name is None else name


def get_embedding_key(key: str, method: str | None = None) -> str:
    """Return the obsm key of the fit's embedding, or for None of its array of proportions."""
    return f"X_{key}" if method is None else f"X_{key}_{method}"


def _parse_entry(entry: object) -> Mapping[str, Any]:
    """Return a value of uns with the keys of the current format, or {} if it has no format."""
    if not isinstance(entry, Mapping) or not isinstance(entry.get("format"), Integral):
        return {}
    return upgrade_entry(entry) if entry["format"] == 1 else entry


def get_kind(entry: object) -> Kind | None:
    """Return the kind of a value of uns, or None if sctopics did not write it."""
    return _parse_entry(entry).get("kind")


def list_parts(entry: object) -> list[tuple[str, str]]:
    """Return the attribute and key suffix of each per-cell and per-gene part of a result."""
    parts = load_into_memory(_parse_entry(entry).get("parts", ()))
    return [(attribute, suffix) for attribute, suffix in (part.split(":") for part in parts)]


def find_changed_axes(entry: Mapping[str, Any], fit: Fit) -> list[str]:
    """Return which of "cells" and "genes" differ between `fit` and the time of storing `entry`."""
    stored = upgrade_row_hashes(entry, fit) if entry["format"] == 1 else entry.get("fit", entry)
    return [axis for axis, current in fit.hash_rows().items() if stored.get(axis) != current]


def list_fit_keys(adata: AnnData, model: str | None = None) -> list[str]:
    """Return the keys of all stored fits, or of those of one `model`."""
    check_anndata(adata)
    fits = {key: entry for key, entry in adata.uns.items() if get_kind(entry) == "fit"}
    return [key for key, entry in fits.items() if model in (None, entry["model"])]


def read_entry(adata: AnnData, name: str, kind: Kind) -> Mapping[str, Any] | None:
    """Return ``uns[name]`` if it is of this `kind`. Raise if its format is too new."""
    check_anndata(adata)
    entry = _parse_entry(adata.uns.get(name))
    if entry.get("format", FORMAT) > FORMAT:
        raise ValueError(
            f"adata.uns[{name!r}] has format {entry['format']}, and this sctopics reads formats "
            f"up to {FORMAT}. Upgrade sctopics."
        )
    if entry.get("kind") != kind:
        return None
    entry = load_into_memory(dict(entry))
    # These tables are read by position, and their index has the order in which they were stored.
    for table_name in ("topics", "table"):
        if table_name in entry:
            entry[table_name] = entry[table_name].sort_index()
    return entry


def require_entry(adata: AnnData, name: str, kind: Kind) -> Mapping[str, Any]:
    """Return ``uns[name]``, or raise if it is not of this `kind`."""
    if (entry := read_entry(adata, name, kind)) is None:
        raise ValueError(f"adata.uns[{name!r}] holds no result of {kind}. Run {kind} first.")
    return entry
