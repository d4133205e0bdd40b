"""Per-cell values and their colour mapping, for a topic, the main topic or a column of obs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, LinearSegmentedColormap, ListedColormap, Normalize
from matplotlib.lines import Line2D
from matplotlib.pyplot import get_cmap

from .._core.types import Floats
from .._store import Fit, read_obs_column
from .._store._palette import get_default_colors
from ._canvas import Canvas
from ._plot_arguments import GREY, read_groups, read_numeric_column

# More colour levels are not distinguishable, and enlarge the images in a PDF.
_N_COLOR_LEVELS = 40


class Layer(NamedTuple):
    """Each cell's value, or its index into `groups`, and the mapping of those to colours."""

    title: str
    values: Floats
    mappable: ScalarMappable
    groups: list[str] | None = None

    def replace_limit(self, limit: str, percent: float) -> Layer:
        """Return the layer with `limit` ("vmin" or "vmax") set to a percentile of its values."""
        if self.groups is not None:
            return self
        norm = Normalize(*self.mappable.get_clim())
        setattr(norm, limit, np.nanpercentile(self.values, percent))
        return self._replace(mappable=ScalarMappable(norm, self.mappable.cmap))

    def add_color_key(self, canvas: Canvas, ax: Axes | None, label: str = "") -> None:
        """Add the colour bar or the legend to the right of `ax`, or of all panels for None."""
        if self.groups is None:
            canvas.add_colorbar(ax, self.mappable, label)
        else:
            colors = self.mappable.to_rgba(np.arange(len(self.groups)))
            handles = [Line2D([], [], marker="o", ls="", color=color) for color in colors]
            canvas.add_legend(handles, self.groups, ax=ax)


def create_topic_layers(
    fit: Fit,
    positions: list[int],
    *,
    cmap: str | Colormap | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> list[Layer]:
    """Return one layer per topic at `positions`, with a shared colour scale."""
    if cmap is None:
        anchor_colors = ["#e8e8e8", *colormaps["magma"](np.linspace(0.88, 0.15, 7))]
        cmap = LinearSegmentedColormap.from_list("proportion", anchor_colors)  # type: ignore[arg-type]
    colors = get_cmap(cmap)(np.linspace(0, 1, _N_COLOR_LEVELS))
    if vmax is None:
        maxima = np.fmax.reduce(fit.proportions, axis=0)[positions]
        vmax = 1 if (maximum := np.nanmax(maxima, initial=0.01)) > 0.9 else maximum
    mappable = ScalarMappable(Normalize(vmin or 0, vmax), ListedColormap(colors))
    return [Layer(fit.labels[index], fit.proportions[:, index], mappable) for index in positions]


def create_group_layer(title: str, codes: Floats, names: list[str], colors: Sequence[Any]) -> Layer:
    """Return a categorical layer in which code i has the name `names[i]` and `colors[i]`."""
    mappable = ScalarMappable(Normalize(-0.5, len(names) - 0.5), ListedColormap(colors))
    return Layer(title, codes, mappable, names)


def create_column_layer(
    adata: AnnData,
    name: str,
    *,
    cmap: str | Colormap | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> Layer:
    """Return a continuous layer for a numeric column of obs, and otherwise a categorical one."""
    column = read_obs_column(adata, name)
    if column.dtype.kind not in "iuf":
        groups = read_groups(adata, name)
        names = list(groups.categories)
        colors = get_group_colors(adata, name, names)
        return create_group_layer(name, groups.codes * 1.0, names, colors)
    values = read_numeric_column(adata, name)
    norm = Normalize(vmin, vmax)
    norm.autoscale_None(values[~np.isnan(values)])
    return Layer(name, values, ScalarMappable(norm, get_cmap(cmap).resampled(_N_COLOR_LEVELS)))


def get_group_colors(adata: AnnData, column: str, groups: Iterable[str]) -> list[Any]:
    """Return the colours that scanpy assigns to `groups` of an obs column; grey if missing."""
    categories = list(map(str, read_obs_column(adata, column).astype("category").cat.categories))
    color_cycle = rcParams["axes.prop_cycle"].by_key().get("color", ())
    candidates = [adata.uns.get(f"{column}_colors", ()), color_cycle]
    if max(map(len, candidates)) < len(categories):
        from scanpy.plotting.legacy import palettes

        candidates += [palettes.default_20, palettes.default_28, palettes.default_102]
    palette = next((colors for colors in candidates if len(colors) >= len(categories)), None)
    palette = get_default_colors(len(categories)) if palette is None else palette
    color_by_group = dict(zip(categories, palette, strict=False))
    return [color_by_group.get(group, GREY) for group in groups]
