"""The density of cells in an embedding."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.patches import Patch

from .._arguments import check_integer
from .._docstrings import fill_docstring
from ._basis import read_basis
from ._canvas import Canvas, PlotResult

_MAX_BINS = 1000


@fill_docstring
def hexbin(
    adata: AnnData,
    basis: str | None = None,
    *,
    key: str = "topics",
    dimensions: tuple[int, int] = (0, 1),
    bins: int = 40,
    breaks: Sequence[float] = (0, 1, 10, 100, 1000, np.inf),
    cmap: str = "viridis_r",
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw how many cells lie in each hexagon of an embedding.

    Where a scatter plot of thousands of cells saturates, this still shows the clusters.

    Parameters
    ----------
    adata
        Holds an embedding.
    basis
        As in :func:`embedding`. By default the principal components of the topic proportions,
        from ``tl.embed(adata, "pca")``.
    $key, $dimensions
    bins
        Hexagons across the plot, at most 1,000.
    breaks
        Increasing cell counts. Each right-closed interval has one colour. Hexagons outside all
        intervals stay empty.
    cmap
        The colour map from which the intervals' colours are sampled.
    $ax, $show

    $returns.axes

    $examples.fit
    >>> st.tl.embed(adata, "pca")
    >>> ax = st.pl.hexbin(adata, show=False)
    """
    coordinates, x_label, y_label = read_basis(adata, basis or f"{key}_pca", dimensions, key)
    if check_integer("bins", bins, minimum=2) > _MAX_BINS:
        raise ValueError(f"bins must be at most {_MAX_BINS}, got {bins}.")
    edges = np.floor(np.asarray(breaks, dtype=float))
    if edges.ndim != 1 or len(edges) < 2 or edges[0] < 0 or not (edges[1:] > edges[:-1]).all():
        raise ValueError(f"breaks must be two or more increasing cell counts, got {breaks!r}.")
    colors = colormaps.get_cmap(cmap)(np.linspace(0.05, 1, len(edges) - 1))

    canvas = Canvas(ax)
    x, y = coordinates[~np.isnan(coordinates[:, 0])].T
    canvas.axes[0].hexbin(
        x,
        y,
        gridsize=(bins, max(1, round(bins * canvas.height / canvas.width / np.sqrt(3)))),
        mincnt=1,
        cmap=ListedColormap(colors).with_extremes(under="none", over="none"),
        norm=BoundaryNorm(np.minimum(edges, 1e15) + 0.5, len(colors)),
        linewidths=0.2,
        rasterized=bins > 100,
    )
    names = [_format_interval(low, high) for low, high in pairwise(edges)]
    canvas.add_legend([Patch(facecolor=color) for color in colors], names, "Cells")
    canvas.set_axis_labels(x_label, y_label)
    return canvas.show_or_return(show)


def _format_interval(low: float, high: float) -> str:
    if np.isinf(high):
        return f"over {low:,.0f}"
    return f"{high:,.0f}" if high == low + 1 else f"{low + 1:,.0f} to {high:,.0f}"
