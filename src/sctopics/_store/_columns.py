"""Read the user's columns of obs and var, whether in memory or lazy."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from .._arguments import format_names


def check_anndata(adata: object) -> None:
    """Raise TypeError for a matrix, a table or a MuData."""
    if isinstance(modalities := getattr(adata, "mod", None), Mapping):
        name = "rna" if "rna" in modalities else next(iter(modalities), "rna")
        raise TypeError(
            f"Expected an AnnData, not a MuData of {format_names(modalities)}. Pass one modality, "
            f'such as mdata["{name}"].'
        )
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData, not {type(adata).__name__}: wrap it in AnnData().")


def load_into_memory(frame: Any) -> Any:
    """Load a table or array that `read_lazy` left on disk, or all of those in a dict."""
    if isinstance(frame, dict):
        return {name: load_into_memory(value) for name, value in frame.items()}
    if hasattr(frame, "to_memory"):
        return frame.to_memory()
    return frame.compute() if hasattr(frame, "compute") else frame


def read_column(frame: Any, name: str, attribute: str) -> pd.Series:
    """Load a column of `frame`, which is ``adata.<attribute>``, or raise if there is none."""
    if not isinstance(name, str) or name not in frame.columns:
        raise ValueError(
            f"adata.{attribute} has no column {name!r}. Its columns: "
            f"{format_names(frame.columns, 20)}."
        )
    return frame[name] if isinstance(frame, pd.DataFrame) else load_into_memory(frame[[name]])[name]


def read_obs_column(adata: AnnData, name: str) -> pd.Series:
    """Load a column of obs."""
    return read_column(adata.obs, name, "obs")


def read_var_column(adata: AnnData, name: str, *, raw: bool = False) -> pd.Series:
    """Load a column of var, or with `raw` of raw.var."""
    return read_column((adata.raw if raw else adata).var, name, "raw.var" if raw else "var")


def read_obs_groups(adata: AnnData, name: str, *, allow_missing: bool = False) -> pd.Categorical:
    """Return a column of obs as a Categorical of strings, without unused categories."""
    groups = pd.Categorical(read_obs_column(adata, name)).remove_unused_categories()
    is_missing = groups.codes < 0
    if is_missing.any() and not allow_missing:
        raise ValueError(
            f"adata.obs[{name!r}] is missing for {is_missing.sum():,} cells "
            f"({format_names(adata.obs_names[is_missing], 3)}). Label those cells or drop them."
        )
    # Labels such as 1 and "1" have the same string, so they are one group.
    new_codes, names = pd.factorize(pd.Index(map(str, groups.categories), dtype=object))
    codes = pd.api.extensions.take(new_codes, groups.codes, allow_fill=True, fill_value=-1)
    return pd.Categorical.from_codes(codes, names)


def get_gene_labels(adata: AnnData, gene_symbols: str | None, *, raw: bool = False) -> pd.Index:
    """Return each gene's value in the column `gene_symbols` if it has one, else its name."""
    names = (adata.raw if raw else adata).var_names
    if gene_symbols is None:
        return names
    symbols = read_var_column(adata, gene_symbols, raw=raw).to_numpy(dtype=object)
    return pd.Index(symbols, dtype=object).where(~pd.isna(symbols), names).astype(str)
