"""Draw cells as markers, or as one image if there are many, so that the cost is bounded."""

from math import sqrt
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import EllipseCollection
from scipy import ndimage, sparse

from .._core.types import Floats
from ._layers import Layer
from ._tissue import Section

# Limits per figure, for a drawing time of about 2 s and a PDF under 2 MB (benchmarks/plots.py). The
# pixel budget is interpolated from (marker counts, pixel counts).
_MAX_VECTOR_MARKERS = 60_000
_PIXEL_BUDGET = ((100_000, 500_000), (5e6, 1e6))
_MAX_DPI = 400
# With a smaller diameter in pixels, a marker looks angular.
_MARKER_PIXELS = 9
# The total number of pixels covered by markers, which limits memory to about 100 MB.
_MAX_COVERED_PIXELS = 5e6


class MarkerRenderer:
    """Draws the cells of one section in one or more panels, each with a different layer.

    Above `_MAX_VECTOR_MARKERS` per figure, cells are rasterised: a pixel has the mean value of the
    markers that cover it, or the group of a random one.
    """

    def __init__(
        self, section: Section, size: tuple[float, float], *, n_dots: int, n_panels: int
    ) -> None:
        """Prepare panels of `size` inches. `n_dots` and `n_panels` are totals for the figure."""
        self._section = section
        self._inches_per_unit = size[0] / section.width
        diameter = section.diameter * self._inches_per_unit
        self._coverage = None
        if n_dots > _MAX_VECTOR_MARKERS:
            # With more markers, adjacent pixels are less correlated and compress less.
            n_pixels = np.interp(n_dots, *_PIXEL_BUDGET)
            max_dpi = sqrt(n_pixels / n_panels / (size[0] * size[1]))
            max_diameter = sqrt(_MAX_COVERED_PIXELS / len(section.cells))
            pixel_diameter = np.clip(max_diameter, 3, _MARKER_PIXELS)
            dpi = min(_MAX_DPI, max_dpi, pixel_diameter / diameter)
            self._shape = (max(1, int(dpi * size[1])), max(1, int(dpi * size[0])))
            grid = (section.points, section.window, self._shape)
            if section.spacing is None:
                self._coverage = _rasterize_discs(*grid, dpi * diameter / 2)
            else:
                # Discs of a few pixels on a grid cause moire, so the gaps between spots are
                # filled. The widest gap is half the diagonal of a grid cell.
                radius = 0.71 * (dpi * section.spacing * self._inches_per_unit + 1)
                self._coverage = _rasterize_voronoi(*grid, radius)

    def draw(self, ax: Axes, layer: Layer, alpha: float | None = None) -> None:
        """Draw the cells whose value in `layer` is not NaN."""
        style: dict[str, Any] = {"cmap": layer.mappable.cmap, "norm": layer.mappable.norm}
        style["alpha"] = alpha
        values = layer.values[self._section.cells]
        is_valid = ~np.isnan(values)
        (left, bottom), (right, top) = self._section.window
        if self._coverage is not None:
            if layer.groups:
                # Draw in random order, so that the order of cells does not favour a group.
                pixels = np.full(self._coverage.shape[0], np.nan)
                cells = np.random.default_rng(0).permutation(np.flatnonzero(is_valid))
                shuffled = self._coverage[:, cells]
                pixels[shuffled.indices] = np.repeat(values[cells], np.diff(shuffled.indptr))
            else:
                sums = self._coverage @ np.where(is_valid, values, 0)
                with np.errstate(invalid="ignore"):
                    pixels = sums / (self._coverage @ is_valid)
            ax.imshow(
                pixels.reshape(self._shape).astype(np.float32),
                extent=(left, right, bottom, top),
                origin="lower",
                aspect=ax.get_aspect(),
                interpolation="none",
                interpolation_stage="data",
                **style,
            )
            return
        cells = np.flatnonzero(is_valid)
        if not layer.groups:
            cells = cells[np.argsort(values[cells], kind="stable")]
        points = self._section.points[cells]
        if self._section.spacing is not None:
            # The diameter of a spot is in data units.
            diameter = self._section.diameter
            spots = EllipseCollection(
                diameter, diameter, 0, units="xy", offsets=points, offset_transform=ax.transData
            )
            spots.set(array=values[cells], linewidth=0, **style)
            ax.add_collection(spots, autolim=False)
        else:
            area = (72 * self._section.diameter * self._inches_per_unit) ** 2
            ax.scatter(points[:, 0], points[:, 1], s=area, c=values[cells], linewidths=0, **style)


def _rasterize_discs(points: Floats, window: Floats, shape: tuple[int, int], radius: float) -> Any:
    """Return the sparse pixels x cells indicator of discs with `radius` pixels."""
    offsets = np.arange(-int(radius), int(radius) + 1)
    row_indices, column_indices = np.nonzero(np.hypot(*np.meshgrid(offsets, offsets)) <= radius)
    centers = ((points - window[0]) / (window[1] - window[0]) * shape[::-1]).astype(np.int32)
    columns = np.clip(centers[:, :1] + offsets[column_indices], 0, shape[1] - 1)
    rows = np.clip(centers[:, 1:] + offsets[row_indices], 0, shape[0] - 1)
    pixels = (rows * shape[1] + columns).ravel()
    indptr = np.arange(len(points) + 1) * len(row_indices)
    data = np.ones(len(pixels), np.float32)
    return sparse.csc_array((data, pixels, indptr), shape=(np.prod(shape), len(points)))


def _rasterize_voronoi(
    points: Floats, window: Floats, shape: tuple[int, int], radius: float
) -> Any:
    """Return the pixels x cells indicator of each pixel's nearest cells within `radius`."""
    centers = _rasterize_discs(points, window, shape, 0).tocsr()
    is_empty = (np.diff(centers.indptr) == 0).reshape(shape)
    distances, nearest = ndimage.distance_transform_edt(is_empty, return_indices=True)
    sources = np.where(distances <= radius, nearest, np.indices(shape))
    return centers[np.ravel_multi_index(tuple(sources), shape).ravel()].tocsc()
