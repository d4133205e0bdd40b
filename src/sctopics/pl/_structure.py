"""The Structure plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from .._arguments import check_integer, check_number, format_names
from .._core.types import Floats, Integers, Seed
from .._docstrings import fill_docstring
from .._store import read_fit
from ..tl._fitting import argsort_topics_by_size
from ._canvas import Canvas, PlotResult, get_panel_size
from ._cell_order import order_by_similarity, subsample_groups
from ._plot_arguments import (
    Palette,
    get_nonempty_mask,
    read_numeric_column,
    select_topics,
    split_cells,
)
from ._structure_marks import label_topics, set_value_ticks
from ._text import LINE_HEIGHT, get_font_size, measure_widths, set_tick_labels

_MAX_BARS = 4000
_MAX_UNLABELED_TOPICS = 12
_MAX_VECTOR_STEPS = 30_000


@fill_docstring
def structure(
    adata: AnnData,
    groupby: str | None = None,
    *,
    key: str = "topics",
    topics: str | Sequence[str] | None = None,
    along: str | None = None,
    cell_order: ArrayLike | None = None,
    n_cells: int | None = 2000,
    gap: float | None = None,
    palette: Palette = None,
    title: str | None = None,
    rng: Seed = 0,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw each cell's topic proportions as one stacked bar.

    Cells without counts are left out. A group too narrow for its label is widened. Past 4,000
    cells, neighbours within a group are averaged into one bar. With more than a dozen topics, each
    is also labelled where it is largest, if the label fits.

    Parameters
    ----------
    $adata.any_form
    groupby
        A column of ``obs``. Its groups are drawn side by side in the order of their categories, and
        cells without a label come last, as ``NA``.
    $key
    topics
        The topics to show, from top to bottom. By default all, with the largest at the bottom.
    along
        A numeric column of ``obs``, such as pseudotime, to order each group's cells by. Ticks mark
        the ranks of its values, so the axis is stretched where cells are dense. Cells without a
        value are left out.
    cell_order
        Names or positions of the cells to show, in their order within each group.
        By default similar cells are adjacent.
    n_cells
        The number of cells to sample, or None for all. Every group is kept, however small. Ignored
        with `cell_order`.
    gap
        The space between groups, in cells. By default at most 1% of the cells shown.
    $palette
    title
        The title.
    rng
        Seeds the choice of cells.
    $ax, $show

    $returns.axes

    $examples.fit
    >>> ax = st.pl.structure(adata, "bulk_labels", show=False)
    """
    fit = read_fit(adata, key)
    is_valid = get_nonempty_mask(fit)
    if topics is None:
        topics = [fit.ids[k] for k in argsort_topics_by_size(fit.proportions[is_valid])[::-1]]
    positions, labels, colors = select_topics(fit, topics, palette)
    if along is not None:
        if cell_order is not None:
            raise ValueError("along and cell_order both set the order of the cells. Pass only one.")
        values = read_numeric_column(adata, along)
        is_valid &= ~np.isnan(values)
        if not is_valid.any():
            raise ValueError(f"adata.obs[{along!r}] has no number for any cell with counts.")
    cells = np.arange(adata.n_obs) if cell_order is None else _resolve_cell_order(adata, cell_order)
    if not is_valid[cells].any():
        raise ValueError("cell_order must contain at least one cell that has counts.")
    cells_by_group = split_cells(adata, groupby, cells[is_valid[cells]])
    names, groups = [] if groupby is None else list(cells_by_group), list(cells_by_group.values())
    if cell_order is None:
        if n_cells is not None:
            n_cells = check_integer("n_cells", n_cells)
            groups = subsample_groups(groups, n_cells, np.random.default_rng(rng))
        # On these small matrices, BLAS thread synchronisation takes 100 times the compute time.
        with threadpool_limits(1, "blas"):
            orders = [order_by_similarity(fit.proportions[cells][:, positions]) for cells in groups]
        groups = [cells[order] for cells, order in zip(groups, orders, strict=True)]
    if along is not None:
        # A stable sort keeps the similarity order among cells with equal values.
        groups = [cells[np.argsort(values[cells], kind="stable")] for cells in groups]
    group_sizes = np.array([len(cells) for cells in groups])
    if gap is None:
        gap = group_sizes.sum() * min(0.01, 0.15 / len(groups))
    gap = check_number("gap", gap, high=1e9, closed=True)

    width, height = get_panel_size()
    has_many_topics = len(positions) > _MAX_UNLABELED_TOPICS
    canvas = Canvas(ax, size=(1.6 * width, (0.85 if has_many_topics else 0.55) * height))
    ax = canvas.axes[0]
    canvas.add_legend([Patch(facecolor=color) for color in colors], labels)
    ax.set(ylim=(0, 1), xticks=[], yticks=[0, 0.5, 1])
    canvas.set_axis_labels(along, "Topic proportion")
    starts, spans = _layout_groups(canvas, names, group_sizes, gap, above=along is not None)
    if title:
        canvas.set_title(ax, title, above_ticks=True)
    blocks = [fit.proportions[cells][:, positions] for cells in groups]
    _draw_bars(ax, blocks, starts, spans, colors)
    ax.set_xlim(0, starts[-1] + spans[-1])
    ax.grid(visible=False)
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.spines["left"].set_position(("outward", 4))
    if along is not None:
        set_value_ticks(canvas, [values[cells] for cells in groups], starts, spans)
    if has_many_topics:
        label_topics(canvas, blocks, starts, spans, labels, colors)
    return canvas.show_or_return(show)


def _resolve_cell_order(adata: AnnData, cell_order: ArrayLike) -> Integers:
    """Convert `cell_order`, which holds cell names or integer positions, to row indices."""
    cells = np.asarray(cell_order)
    if cells.ndim != 1 or cells.dtype.kind not in "iuUOT":
        raise ValueError(
            "cell_order must list cell names or integer positions. To sort by a value, "
            "pass numpy.argsort(values)."
        )
    if cells.dtype.kind in "iu":
        indices = np.where(cells < adata.n_obs, cells.astype(np.intp), -1)
    elif adata.obs_names.is_unique:
        indices = adata.obs_names.get_indexer(pd.Index(cells))
    else:
        raise ValueError("adata.obs_names is not unique, so cell_order must be integer positions.")
    if len(unknown := cells[indices < 0]):
        raise ValueError(f"cell_order has cells not in adata: {format_names(unknown, 3)}.")
    return indices


def _layout_groups(
    canvas: Canvas, names: list[str], group_sizes: Integers, gap: float, *, above: bool
) -> tuple[Floats, Floats]:
    """Label the groups, and return the x offset and the width of each, in units of cells."""
    if not names:
        return np.zeros(1), group_sizes.astype(float)
    font_size = get_font_size("xtick.labelsize")
    # The maximum fraction of the axis that the rotated labels may occupy.
    max_fraction = 0.7
    if canvas.owns_figure:
        canvas.width = max(canvas.width, len(names) * LINE_HEIGHT * font_size / 72 / max_fraction)
    else:
        canvas.apply_layout()
    font_size = min(font_size, max_fraction * 72 * canvas.width / len(names) / LINE_HEIGHT)
    line_fraction = LINE_HEIGHT * font_size / 72 / canvas.width
    spans = group_sizes.astype(float)
    # Fixed-point iteration, with rate `max_fraction`: wider groups lengthen the axis, which
    # increases the width of a label in units of cells.
    for _ in range(20):
        total = spans.sum() + gap * (len(names) - 1)
        spans = np.maximum(group_sizes, max(line_fraction * total - gap, line_fraction * total / 3))
    starts = np.cumsum(spans + gap) - spans - gap
    centers = starts + spans / 2

    label_widths = np.array(measure_widths(names, font_size)) + font_size / 100
    half_widths = label_widths / 2 * total / canvas.width
    is_horizontal = (np.diff(centers) >= half_widths[:-1] + half_widths[1:]).all()
    is_horizontal &= centers[0] >= half_widths[0] and centers[-1] + half_widths[-1] <= total
    ax: Any = canvas.axes[0]
    if above:
        ax = ax.secondary_xaxis("top")
        ax.spines["top"].set_visible(False)
    set_tick_labels(ax.xaxis, centers, names, font_size, rotation=0 if is_horizontal else 90)
    ax.tick_params(axis="x", length=0)
    return starts, spans


def _draw_bars(
    ax: Axes, blocks: list[Floats], starts: Floats, spans: Floats, colors: list[Any]
) -> None:
    """Draw one polygon per topic and group, from its cumulative proportion down to zero.

    The polygons overlap, so that anti-aliasing leaves no gaps between topics.
    """
    cells_per_bar = -(-sum(map(len, blocks)) // _MAX_BARS)
    outlines = []
    for block, start, span in zip(blocks, starts, spans, strict=True):
        bounds = np.append(np.arange(0, len(block), cells_per_bar), len(block))
        bars = np.add.reduceat(block, bounds[:-1]) / np.diff(bounds)[:, None]
        tops = np.cumsum(bars[:, ::-1], axis=1)[:, ::-1]
        x = np.repeat(start + span * bounds / len(block), 2)
        heights = np.pad(np.repeat(tops, 2, axis=0), ((1, 1), (0, 0)))
        outlines.append([np.column_stack([x, y]) for y in heights.T])
    is_dense = sum(map(len, blocks)) // cells_per_bar * len(colors) > _MAX_VECTOR_STEPS
    for polygons, color in zip(zip(*outlines, strict=True), colors, strict=True):
        collection = PolyCollection(polygons, facecolors=[color], linewidths=0, rasterized=is_dense)
        ax.add_collection(collection, autolim=False)
