"""Box plots of topic proportions by group."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cbook import boxplot_stats

from .._core.types import Floats
from .._docstrings import fill_docstring
from .._store import read_fit
from ._canvas import Canvas, PlotResult, get_panel_size
from ._plot_arguments import TEXT_COLOR, Palette, get_nonempty_mask, select_topics, split_cells


@fill_docstring
def proportions(
    adata: AnnData,
    groupby: str,
    *,
    key: str = "topics",
    topics: str | Sequence[str] | None = None,
    palette: Palette = None,
    ncols: int | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw box plots of the topic proportions in each group, one panel per topic.

    A box spans the quartiles. Whiskers reach the farthest cell within 1.5 box lengths, and
    cells beyond are dots. Cells without counts are left out.

    Parameters
    ----------
    $adata.any_form
    groupby
        A column of ``obs``. Cells without a label come last, as ``NA``.
    $key, $topics, $palette, $ncols, $ax.panels, $show

    $returns.panels

    $examples.fit
    >>> figure = st.pl.proportions(adata, "bulk_labels", show=False)
    """
    fit = read_fit(adata, key)
    positions, labels, colors = select_topics(fit, topics, palette)
    groups = split_cells(adata, groupby, np.flatnonzero(get_nonempty_mask(fit)))
    blocks = [fit.proportions[cells] for cells in groups.values()]

    maximum = np.nanmax(fit.proportions[:, positions])
    xmax = next((limit for limit in (0.1, 0.2, 0.4, 0.6) if maximum <= limit), 1)
    ticks = [0, xmax / 2, xmax]

    width, height = get_panel_size(len(positions))
    canvas = Canvas(ax, len(positions), size=(0.8 * width, 0.6 * height), ncols=ncols)
    for panel, position, label, color in zip(canvas.axes, positions, labels, colors, strict=True):
        _draw_boxes(panel, [block[:, position] for block in blocks], color, xmax)
        panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        panel.set_xlim(-0.03 * xmax, 1.03 * xmax)
        canvas.set_title(panel, label)
    canvas.set_row_labels(list(groups))
    canvas.set_axis_labels("Topic proportion", None)
    return canvas.show_or_return(show)


def _draw_boxes(ax: Axes, samples: list[Floats], color: Any, xmax: float) -> None:
    boxes = boxplot_stats(samples)
    for box in boxes:
        # Keep one outlier per 0.5% of the axis: closer ones overlap, and there can be millions.
        _, first_indices = np.unique(box["fliers"] // (xmax / 200), return_index=True)
        box["fliers"] = box["fliers"][first_indices]
    line_style = {"color": TEXT_COLOR, "linewidth": 0.7}
    ax.bxp(
        boxes,
        range(len(boxes)),
        widths=0.7,
        orientation="horizontal",
        patch_artist=True,
        showcaps=False,
        manage_ticks=False,
        # Transparency keeps the median line visible on dark colours.
        boxprops={"facecolor": (color, 0.7), "edgecolor": TEXT_COLOR, "linewidth": 0.7},
        whiskerprops=line_style,
        medianprops=line_style | {"linewidth": 1.4, "solid_capstyle": "butt"},
        flierprops={"markersize": 2, "markerfacecolor": color, "markeredgewidth": 0},
    )
