"""Resolve the arguments that plots share to cells, groups, colours and titles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import format_names
from .._core.types import Floats, Integers, Mask
from .._store import Fit, read_obs_column, read_obs_groups

MAX_GROUPS = 200
GREY = "#c8c8c8"
SLATE = "#7f8f9f"
TEXT_COLOR = "#333333"
ACCENT_COLOR = "#c43c75"

type Palette = Mapping[str, Any] | Sequence[Any] | None


def get_nonempty_mask(fit: Fit) -> Mask:
    """Return the mask of cells whose topic proportions are not NaN."""
    has_counts = ~np.isnan(fit.proportions[:, 0])
    if not has_counts.any():
        raise ValueError("No cell in adata has counts, so there are no topic proportions to plot.")
    return has_counts


def read_groups(adata: AnnData, column: str, max_groups: int = MAX_GROUPS) -> pd.Categorical:
    """Return a column of obs as a Categorical, with missing values as a last category, "NA"."""
    groups = read_obs_groups(adata, column, allow_missing=True)
    if len(groups.categories) > max_groups:
        raise ValueError(
            f"adata.obs[{column!r}] has {len(groups.categories):,} different values, and the limit "
            f"is {max_groups} groups. Use coarser labels (pandas.cut) or a subset of cells."
        )
    if groups.isna().any():
        name = "NA"
        while name in groups.categories:
            name = f"({name})"
        groups = groups.add_categories([name]).fillna(name)
    return groups


def split_cells(adata: AnnData, groupby: str | None, cells: Integers) -> dict[str, Integers]:
    """Split the indices `cells` by a column of obs; for None, return one group named ""."""
    if groupby is None:
        return {"": cells}
    groups = read_groups(adata, groupby)[cells].remove_unused_categories()
    return {name: cells[groups.codes == code] for code, name in enumerate(groups.categories)}


def read_numeric_column(adata: AnnData, name: str) -> Floats:
    """Return a column of obs as float64, with NaN for missing and infinite values."""
    column = read_obs_column(adata, name)
    # Times and doses are often stored as categories or as text.
    numbers = pd.to_numeric(
        column if column.dtype.kind in "iuf" else column.astype(object), errors="coerce"
    )
    if len(invalid := column[numbers.isna() & column.notna()].unique()):
        raise ValueError(
            f"adata.obs[{name!r}] must hold numbers, but holds {format_names(invalid, 3)}. "
            "Map its values to numbers, or pass it as groupby."
        )
    values = numbers.to_numpy(dtype=np.float64, na_value=np.nan)
    return np.where(np.isfinite(values), values, np.nan)


def select_topics(fit: Fit, topics: Any, palette: Palette) -> tuple[list[int], list[str], list]:
    """Return the indices, labels and colours (from `palette`, or else stored) of `topics`."""
    from matplotlib.colors import is_color_like

    positions = fit.get_topic_indices(topics)
    colors = dict(enumerate(fit.topics["colour"]))
    if isinstance(palette, Mapping):
        colors |= {fit.get_topic_index(topic): color for topic, color in palette.items()}
    elif palette is not None:
        if isinstance(palette, str) or len(palette) < len(positions):
            raise ValueError(
                f"palette must list a colour for each of the {len(positions)} topics shown, or be "
                f"a dict from topics to colours, got {palette!r}."
            )
        colors |= dict(zip(positions, palette, strict=False))
    if invalid := [color for color in colors.values() if not is_color_like(color)]:
        names = format_names(invalid)
        raise ValueError(f"palette has invalid colours {names}. Use names or hex codes.")
    return positions, [fit.labels[k] for k in positions], [colors[k] for k in positions]


def compute_luma(color: Any) -> float:
    """Return a colour's luma (ITU-R BT.601), from 0 for black to 1 for white."""
    from matplotlib.colors import to_rgb

    return float(np.dot(to_rgb(color), (0.299, 0.587, 0.114)))


def resolve_titles(title: str | Sequence[str] | None, defaults: list[str]) -> list[str]:
    """Return one title per panel."""
    titles = defaults if title is None else [title] if isinstance(title, str) else list(title)
    if len(titles) != len(defaults):
        raise ValueError(f"title must have {len(defaults)} entries, one per panel, got {title!r}.")
    return titles
