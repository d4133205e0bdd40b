"""Detect the columns of obs that identify tissue sections when `library_key` is None.

Sections often share one coordinate range, so their spots must not share a panel. Anatomical
regions and cell types also partition the spots, but within one section. Three properties of
nearest neighbours distinguish these cases:

- Overlaid grids are irregular, and each section alone is a regular grid.
- Cells of one section have a minimum distance, and cells of different sections have none. The
  closest pairs of overlaid sections therefore have different labels.
- Neighbours in overlaid sections differ in label about as often as random pairs, whereas
  anatomical regions differ only at their borders. Intermixed cell types do so too, so this
  criterion is applied only to columns with a name in `_POSSIBLE_SECTION_PATTERNS`.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.spatial import KDTree

from .._arguments import warn_user
from .._core.types import Floats, Integers, Mask
from ._default_columns import SECTION_PATTERNS, get_label_columns, match_names
from ._spacing import compute_neighbor_distances, is_regular_grid

MAX_SECTIONS = 2000
_POSSIBLE_SECTION_PATTERNS = (
    *SECTION_PATTERNS,
    "orig.?ident|specimen|biopsy|puck|replicate|animal|mouse|embryo|subject|individual|bregma",
    "(^|[^a-z])(fov|roi|core|rep|run|well|scan|image|dataset|experiment|capture)s?($|[^a-z])",
    "region|tissue",
)
_CELL_ANNOTATION_PATTERNS = ("cell.?type|cluster|leiden|louvain|niche|domain|size|count",)
_MAX_QUERY_POINTS = 50_000
# The rate of differently labelled neighbours, relative to random pairs, above which groups
# overlap. It is 0.02 to 0.04 for MERFISH domains, and about 1 for fully overlaid sections.
_MIN_MIXING_RATIO = 0.35


class _NeighborPairs(NamedTuple):
    """A subsample of spots, each paired with its nearest neighbour in the same section."""

    spots: Integers
    neighbors: Integers
    distances: Floats
    second_distances: Floats


def find_section_columns(
    adata: AnnData, coordinates: Floats, library_names: Collection[str]
) -> list[str]:
    """Return the columns of obs whose combinations of values are the sections.

    Start from the column that uns declares, and add columns while sections remain overlaid.
    `coordinates` is cells x 2, with NaN for cells without a position.
    """
    has_position = ~np.isnan(coordinates[:, 0])
    points = coordinates[has_position]
    columns = get_label_columns(adata, MAX_SECTIONS)
    declared = _find_declared_column(adata, columns, library_names)
    excluded = match_names(_CELL_ANNOTATION_PATTERNS, columns)
    by_group_count = sorted(columns, key=lambda name: (len(columns[name].categories), name))
    candidates = {
        name: columns[name].codes[has_position].astype(np.int64) + 1
        for name in [*match_names(_POSSIBLE_SECTION_PATTERNS, columns), *by_group_count]
        if name == declared or (name not in excluded and len(columns[name].categories) > 1)
    }
    selected = [] if declared is None else [declared]
    sections = np.zeros(len(points), np.int64) if declared is None else candidates[declared]
    pairs = _find_neighbor_pairs(points, sections)
    while (name := _find_overlaid_column(points, sections, pairs, candidates)) is not None:
        labels = candidates.pop(name)
        if _is_nested(labels, sections):
            # The column identifies the sections alone. The declared one still selects the images.
            selected = [column for column in selected if column == declared]
        selected.append(name)
        sections = _combine_labels(sections, labels)
        pairs = _find_neighbor_pairs(points, sections)
    selected = selected or match_names(SECTION_PATTERNS, candidates)[:1]
    has_duplicates = (pairs.distances == 0).sum() > 0.1 * len(pairs.distances)
    if not selected and (len(library_names) > 1 or has_duplicates):
        warn_user(
            "The coordinates or adata.uns['spatial'] indicate several sections, but no column of "
            "adata.obs separates them, so they are overlaid. Add one and pass it as library_key."
        )
    return selected


def _find_declared_column(
    adata: AnnData, columns: Mapping[str, pd.Categorical], library_names: Collection[str]
) -> str | None:
    """Return the column with the keys of uns["spatial"], or else SpatialData's `region_key`."""
    libraries, section_like = set(library_names), match_names(SECTION_PATTERNS, columns)

    def compute_jaccard_index(name: str) -> float:
        groups = set(columns[name].categories)
        is_nested = groups <= libraries or groups >= libraries
        return is_nested * len(groups & libraries) / len(groups | libraries)

    best = max([*section_like, *columns], key=compute_jaccard_index, default=None)
    # Clusters numbered from 0 can share a name with a single library by chance.
    if best is not None and compute_jaccard_index(best) > (0 if best in section_like else 0.5):
        return best
    attributes = adata.uns.get("spatialdata_attrs")
    region_key = str(attributes.get("region_key")) if isinstance(attributes, Mapping) else ""
    if region_key in columns and len(columns[region_key].categories) > 1:
        return region_key
    return None


def _find_overlaid_column(
    points: Floats, sections: Integers, pairs: _NeighborPairs, candidates: Mapping[str, Integers]
) -> str | None:
    """Return the first candidate whose groups are overlaid within `sections`, if there is one."""
    if not len(pairs.spots):
        return None
    lower_bound, quartile, median = np.quantile(pairs.distances, [0.02, 0.25, 0.5])
    # Two shifted copies of a grid also have constant distances, but only one nearest neighbour.
    if is_regular_grid(pairs.distances) and np.median(pairs.second_distances) < 1.1 * median:
        return None
    # In a subset of one grid, the smallest distance is the pitch, and it occurs often.
    is_grid_subset = len(pairs.spots) >= 20 and lower_bound > max(median / 3, quartile / 1.05)
    is_close = _select_closest_pairs(pairs.distances)
    separating, overlapping = [], []
    for name, labels in candidates.items():
        groups = _combine_labels(sections, labels)
        is_same = labels[pairs.spots] == labels[pairs.neighbors]
        # The probability that a random spot of the same section has the same label.
        chance = (np.bincount(groups)[groups] / np.bincount(sections)[sections])[pairs.spots]
        is_depleted = is_same[is_close].sum() < 0.25 * chance[is_close].sum()
        if is_depleted and _are_regular_grids(points, groups):
            return name
        # A minimum distance between differently labelled cells shows that they share a section.
        cross_distances = pairs.distances[~is_same]
        has_gap = len(cross_distances) >= 300 and np.quantile(cross_distances, 0.02) > median / 3
        if has_gap or is_grid_subset:
            continue
        # With fewer than 30 expected pairs, the depletion is not significant.
        if is_depleted and chance[is_close].sum() >= 30:
            separating.append(name)
        is_mixed = len(cross_distances) > _MIN_MIXING_RATIO * (1 - chance).sum()
        if is_mixed and _is_nested(labels, sections):
            overlapping.append(name)
    return next(iter(separating + match_names(_POSSIBLE_SECTION_PATTERNS, overlapping)), None)


def _find_neighbor_pairs(points: Floats, sections: Integers) -> _NeighborPairs:
    """Pair at most `_MAX_QUERY_POINTS` spots with their nearest neighbour in their section."""
    # A third coordinate puts the sections further apart than any two spots of one section.
    separation = 2 * np.ptp(points, axis=0).sum() + 1
    stacked = np.column_stack([points, separation * sections])
    spots = np.arange(0, len(points), -(-len(points) // _MAX_QUERY_POINTS))
    tree = KDTree(stacked, balanced_tree=False)
    distances, indices = tree.query(stacked[spots], 3, distance_upper_bound=separation / 2)
    # Among duplicated coordinates, a spot need not be its own first match.
    neighbors = np.where(indices[:, 0] == spots, indices[:, 1], indices[:, 0])
    is_paired = np.isfinite(distances[:, 1])
    return _NeighborPairs(spots[is_paired], neighbors[is_paired], *distances[is_paired, 1:].T)


def _select_closest_pairs(distances: Floats) -> Mask:
    """Select the closest 2% of pairs (up to 20% in small data); all if distances are constant."""
    fraction = np.clip(400 / len(distances), 0.02, 0.2)
    is_close = distances <= min(np.quantile(distances, fraction), 0.8 * np.median(distances))
    return is_close if is_close.any() else ~is_close


def _are_regular_grids(points: Floats, groups: Integers) -> bool:
    indices_by_group = pd.Series(groups).groupby(groups).indices.values()
    distances = [compute_neighbor_distances(points[indices]) for indices in indices_by_group]
    return is_regular_grid(np.concatenate(distances))


def _combine_labels(first: Integers, second: Integers) -> Integers:
    """Return one integer code per distinct pair of non-negative labels."""
    return pd.factorize(first * (second.max() + 1) + second)[0]


def _is_nested(labels: Integers, sections: Integers) -> bool:
    """Return whether each label occurs in only one section."""
    return bool(_combine_labels(sections, labels).max() + 1 == len(pd.unique(labels)))
