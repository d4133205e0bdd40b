"""Nearest-neighbour distances between spots, and the spot diameters that they imply."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from .._core.types import Floats

_MAX_QUERY_POINTS = 2000
# The median nearest-neighbour distance of a Poisson process, times sqrt(density).
_POISSON_MEDIAN_DISTANCE = 0.47


def compute_neighbor_distances(points: Floats) -> Floats:
    """Return the nearest-neighbour distances of a subsample of `points`; none for one point."""
    step = -(-len(points) // _MAX_QUERY_POINTS)
    distances = KDTree(points, balanced_tree=False).query(points[::step], [2])[0][:, 0]
    return distances[np.isfinite(distances)]


def is_regular_grid(distances: Floats) -> bool:
    """Return whether at most 2% of nearest-neighbour `distances` are well below their median."""
    return bool(len(distances) and np.quantile(distances, 0.02) > 0.8 * np.median(distances) > 0)


def estimate_spacing(distances_by_section: Sequence[Floats]) -> float:
    """Return the pitch of a grid or 1 / sqrt(density) of scattered cells; NaN if undefined."""
    distances = np.concatenate(distances_by_section)
    if not distances.any():
        return np.nan
    median = float(np.median(distances[distances > 0]))
    return median if is_regular_grid(distances) else median / _POISSON_MEDIAN_DISTANCE


def is_plausible_diameter(diameter: float, points: Floats, distances: Floats) -> bool:
    """Return whether a stored spot `diameter` is consistent with the coordinates of its section.

    Readers store placeholders (1 for CosMx), and users rescale coordinates. A diameter is rejected
    if spots would hide their neighbours, or be small relative to both spacing and section extent.
    """
    spacing = estimate_spacing([distances])
    if np.isnan(spacing):
        return 0 < diameter < np.inf
    extent = float(np.ptp(points, axis=0).max())
    return bool(min(spacing / 5, extent / 200) <= diameter <= 2 * spacing)
