"""Read two-dimensional coordinates from obsm."""

from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Floats
from .._store import get_embedding_key, read_aligned

_AXIS_PREFIXES = {"pca": "PC", "tsne": "t-SNE", "umap": "UMAP"}


class Basis(NamedTuple):
    """Cells x 2 coordinates (NaN if missing), and the labels of the two axes."""

    coordinates: Floats
    x_label: str
    y_label: str


def is_spatial(basis: str) -> bool:
    """Return whether the obsm key `basis` denotes spatial coordinates."""
    is_embedding = basis.endswith(tuple(_AXIS_PREFIXES))
    return basis.lower().removeprefix("x_").startswith("spatial") and not is_embedding


def find_default_basis(adata: AnnData, key: str) -> str | None:
    """Return the obsm key of a UMAP, else of a t-SNE, else of the fit's PCA, or None."""
    umap, tsne, pca = (get_embedding_key(key, method) for method in ("umap", "tsne", "pca"))
    names = ("X_umap", "umap", umap, "X_tsne", "tsne", tsne, pca)
    return next((name for name in names if name in adata.obsm), None)


def read_basis(adata: AnnData, basis: str, dimensions: tuple[int, int], key: str) -> Basis:
    """Read `basis` from obsm, with or without the prefix "X_", or else the fit's embedding."""
    names = (basis, f"X_{basis}", basis.removeprefix("X_"), get_embedding_key(key, basis))
    name = next((name for name in names if name in adata.obsm), None)
    method = str(name or basis).removeprefix("X_").removeprefix(f"{key}_")
    if name is None:
        suggestion = method if method in _AXIS_PREFIXES else "umap"
        kind, remedy = "embedding", f"run tl.embed(adata, {suggestion!r})"
        if is_spatial(basis):
            kind, remedy = "positions", "store each spot's x and y in adata.obsm['spatial']"
        raise ValueError(
            f"adata.obsm has no {kind} {basis!r}. Its keys are {format_names(adata.obsm, 20)}. "
            f"Pass one as basis, or {remedy}."
        )
    stored = read_aligned(adata, "obsm", name)
    values = np.asarray(stored.toarray() if hasattr(stored, "toarray") else stored)
    n_columns = values.shape[1] if values.ndim == 2 else 1
    if np.shape(dimensions) != (2,) or not set(dimensions) <= set(range(n_columns)):
        raise ValueError(
            f"dimensions={dimensions!r} must be two of the {n_columns} columns of "
            f"adata.obsm[{name!r}], indexed from 0. For more, increase n_components in tl.embed."
        )
    coordinates = values[:, list(dimensions)].astype(np.float64)
    coordinates[~np.isfinite(coordinates).all(axis=1)] = np.nan
    if np.isnan(coordinates).all():
        raise ValueError(f"adata.obsm[{name!r}] has no coordinates for any of these cells.")
    prefix = _AXIS_PREFIXES.get(method, name.removeprefix("X_"))
    if method in _AXIS_PREFIXES and name == get_embedding_key(key, method):
        prefix = f"Topic {prefix}"
    columns = getattr(stored, "columns", [f"{prefix} {axis + 1}" for axis in range(n_columns)])
    return Basis(coordinates, str(columns[dimensions[0]]), str(columns[dimensions[1]]))
