"""Validation of user-supplied tables, and their alignment to an AnnData."""

from typing import Any

import numpy as np
import pandas as pd

from .._arguments import format_names
from .._core.types import Floats, Integers
from .._input._gene_names import match_gene_names


def has_custom_labels(index: pd.Index) -> bool:
    """Test whether `index` differs from the default RangeIndex."""
    return not index.equals(pd.RangeIndex(len(index)))


def to_float_table(values: Any, name: str, unit: str) -> pd.DataFrame:
    """Return the argument `name` as a table of floats, with a column per topic."""
    shape = np.shape(values)
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"{name} must be a table of {unit} x topics, but has the shape {shape}.")
    try:
        table = pd.DataFrame(values.toarray() if hasattr(values, "toarray") else values)
        return table.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must contain numbers only: {error}.") from error


def find_row_indices(
    table: pd.DataFrame, target: pd.Index | pd.DataFrame, name: str, unit: str
) -> Integers:
    """Return the row of `table` for each cell or gene in `target` (names or `var`), or -1."""
    n_rows = target.shape[0]
    if not has_custom_labels(table.index):
        if len(table) != n_rows:
            raise ValueError(
                f"{name} has {len(table):,} rows, but adata has {n_rows:,} {unit}. "
                f"Give one row for each of the {unit}, or a DataFrame indexed by their names."
            )
        return np.arange(n_rows)
    if unit == "genes":
        matches = match_gene_names(target, table.index)
        rows = matches.get_unique_indices()
        ambiguous = matches.query_names[matches.is_ambiguous | (rows != matches.query_codes)]
        if ambiguous.empty:
            return rows
    elif (index := table.index.astype(str)).equals(target):
        return np.arange(n_rows)
    else:
        ambiguous = index[index.duplicated()].append(target[target.duplicated()])
        if ambiguous.empty:
            return index.get_indexer(target)
    raise ValueError(
        f"{name} cannot be matched by name, as some {unit} share one: "
        f"{format_names(ambiguous.unique())}. Give an array in adata's order."
    )


def align_rows(
    table: pd.DataFrame | pd.Series, target: pd.Index | pd.DataFrame, name: str, unit: str
) -> Floats:
    """Return the values of `table` in the order of `target`. Raise if any row is missing."""
    rows = find_row_indices(table, target, name, unit)
    if (is_missing := rows < 0).any():
        names = (target if isinstance(target, pd.Index) else target.index)[is_missing]
        raise ValueError(
            f"{name} lacks {len(names):,} of adata's {unit} ({format_names(names, 3)}); "
            f"its rows are {format_names(table.index, 3)}. Index it by their names, or subset "
            "adata."
        )
    return table.to_numpy()[rows]


def align_topic_columns(
    table: pd.DataFrame, name: str, topics: pd.Index, other_name: str
) -> pd.DataFrame:
    """Order the columns of `table` as `topics`, the columns of the argument `other_name`."""
    by_name = has_custom_labels(topics) and has_custom_labels(table.columns)
    if table.shape[1] != len(topics) or (by_name and set(table.columns) != set(topics)):
        raise ValueError(
            f"{name} (genes x topics) has the columns {format_names(table.columns)}, but "
            f"{other_name} has {format_names(topics)}. Both need the same topics."
        )
    return table[topics] if by_name else table
