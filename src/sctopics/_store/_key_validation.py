"""Validate `key_added`, so that user data and other kinds of result are not overwritten."""

import re

from anndata import AnnData

from ._columns import check_anndata
from ._kinds import Kind, get_embedding_key, get_kind, get_result_key, list_parts

#: A column name that identifies a kind's tables, which remain when concat drops their uns entry.
_COLUMN_PATTERNS: dict[Kind, str] = {"fit": r"k\d+(\+k\d+)*", "tl.check_model": "dispersion"}


def validate_result_key(
    adata: AnnData, kind: Kind, key: str, key_added: str | None, *, copy: bool = False
) -> str:
    """Return the validated key under which to store a result of the fit `key`."""
    name = get_result_key(kind, key, key_added)
    check_writable(adata, name, kind, copy=copy)
    return name


def check_writable(
    adata: AnnData, key: str, kind: Kind | None = None, *, copy: bool = False
) -> None:
    """Raise if a result of this `kind` cannot be stored as `key`. Call it before slow work."""
    check_anndata(adata)
    if not isinstance(key, str) or key in ("", ".", "..") or "/" in key or "\\" in key:
        raise ValueError(f"key_added={key!r} could not be saved. Use a name without slashes.")
    if adata.isbacked and (adata.is_view or copy):
        raise ValueError(
            "anndata cannot copy a backed AnnData, or write to a view of one. Pass the full "
            "object with copy=False, or adata.to_memory()."
        )
    if kind is not None and (conflict := _find_key_conflict(adata, key, kind)):
        raise ValueError(
            f"key_added={key!r} would overwrite {conflict}. Choose another key_added, or delete "
            "that entry first."
        )


def _find_key_conflict(adata: AnnData, key: str, kind: Kind) -> str | None:
    if (stored_kind := get_kind(adata.uns.get(key))) is not None:
        description = "a fit" if stored_kind == "fit" else f"the result of {stored_kind}"
        return None if stored_kind == kind else description
    for other_key, entry in adata.uns.items():
        is_fit = get_kind(entry) == "fit"
        part_keys = [other_key + suffix for _, suffix in list_parts(entry)]
        if key in part_keys or (is_fit and key == get_embedding_key(other_key)):
            return f"a part of the {'fit' if is_fit else 'result'} {other_key!r}"
    # As in scanpy, an embedding may replace another.
    if kind != "tl.embed" and key in adata.uns:
        return f"adata.uns[{key!r}], which is not from sctopics"
    for attribute in ("obsm", "varm") if kind in _COLUMN_PATTERNS else ():
        if key in (tables := getattr(adata, attribute)):
            columns = getattr(tables[key], "columns", ())
            if not any(re.fullmatch(_COLUMN_PATTERNS[kind], str(column)) for column in columns):
                return f"adata.{attribute}[{key!r}], which is not from this function"
    if kind == "fit" and get_embedding_key(key) in adata.obsm and key not in adata.obsm:
        return f"adata.obsm[{get_embedding_key(key)!r}], which is not from this function"
    return None
