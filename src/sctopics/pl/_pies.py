"""Spots as pie charts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from .._core.matrix.counts import build_indicator_matrix
from .._core.types import Floats

#: Smaller slices are omitted: they are under 0.5 points wide at any supported pie size.
MIN_SLICE_FRACTION = 0.01
_ARC_POINTS = 24


def bin_pies(points: Floats, proportions: Floats, bin_size: float) -> tuple[Floats, Floats]:
    """Bin `points` on a grid. Return each occupied bin's centre and mean `proportions`."""
    origin = points.min(axis=0)
    bins = (points - origin) // bin_size
    occupied, bin_index = np.unique(bins[:, 0] + 1j * bins[:, 1], return_inverse=True)
    indicator = build_indicator_matrix(bin_index, len(occupied))
    centers = origin + bin_size * (np.column_stack([occupied.real, occupied.imag]) + 0.5)
    return centers, indicator @ proportions / np.bincount(bin_index)[:, None]


def draw_pies(
    ax: Axes, points: Floats, proportions: Floats, diameter: float, colors: Sequence[Any]
) -> None:
    """Draw one collection of slices per column of `proportions`, clockwise from the top."""
    ends = np.cumsum(proportions, axis=1)
    for fraction, end, color in zip(proportions.T, ends.T, colors, strict=True):
        slices: list[Floats] = []
        step_counts = np.ceil(fraction * _ARC_POINTS).astype(int) * (fraction >= MIN_SLICE_FRACTION)
        for n_steps in np.unique(step_counts[step_counts > 0]):
            mask = step_counts == n_steps
            angles = 2 * np.pi * np.linspace(end[mask] - fraction[mask], end[mask], n_steps + 1).T
            # The y axis of a tissue points down.
            arc = np.stack([np.sin(angles), -np.cos(angles)], axis=2) * diameter / 2
            slices += list(points[mask, None] + np.pad(arc, ((0, 0), (1, 0), (0, 0))))
        collection = PolyCollection(slices, closed=False, facecolors=[color], linewidths=0)
        ax.add_collection(collection, autolim=False)
