"""Topics along time, dose or pseudotime."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from .._arguments import check_choice, check_number
from .._docstrings import fill_docstring
from .._store import read_fit, read_obs_groups
from ._canvas import Canvas, PlotResult, get_panel_size
from ._layers import get_group_colors
from ._plot_arguments import (
    SLATE,
    Palette,
    compute_luma,
    get_nonempty_mask,
    read_numeric_column,
    select_topics,
    split_cells,
)
from ._smoothing import MAX_DISCRETE_VALUES, Curve, compute_running_mean

# More curves in one panel are not distinguishable.
_MAX_PANEL_CURVES = 12
_MAX_CURVES = 2000
# Lines with a higher luma, such as yellow, get an outline for contrast with white.
_MAX_PLAIN_LUMA = 0.75


@fill_docstring
def trend(
    adata: AnnData,
    along: str,
    *,
    groupby: str | None = None,
    sample_key: str | None = None,
    key: str = "topics",
    topics: str | Sequence[str] | None = None,
    panels: Literal["topics", "groups"] | None = None,
    bandwidth: float | None = None,
    palette: Palette = None,
    ncols: int | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw each topic's mean proportion along a numeric column, with a 95% confidence band.

    The curve is a running mean. For a column with at most eight values, such as doses, it joins
    the means at those values. Cells without counts or without a value are left out.

    Parameters
    ----------
    $adata.any_form
    along
        A numeric column of ``obs``: time, dose, pseudotime or any other.
    groupby
        A column of ``obs`` with a separate curve for each group, over that group's range.
    sample_key
        A column of ``obs`` that names the biological replicates. The band then reflects the
        variation between samples, and is omitted where there is only one. Without it, cells are
        treated as independent, and the band is too narrow to compare conditions.
    $key
    topics
        The topics to show. By default all, and if they are over 12, in the order of their peaks.
    panels
        ``"topics"`` for a panel per topic with a curve per group, or ``"groups"`` for a panel per
        group with a curve per topic. By default ``"topics"``, except that up to 12 topics share
        one panel if there is no `groupby`.
    bandwidth
        The standard deviation of the running mean's Gaussian window, in the units of `along`.
        By default about a twentieth of the range, and less for many cells.
    $palette
        Groups have the same colours as in scanpy's plots.
    $ncols, $ax.panels, $show

    $returns.panels

    $examples.fit
    >>> ax = st.pl.trend(adata, "topics_size_factor", show=False)
    """
    check_choice("panels", panels, ("topics", "groups", None))
    fit = read_fit(adata, key)
    positions, labels, colors = select_topics(fit, topics, palette)
    values = read_numeric_column(adata, along)
    cells = np.flatnonzero(get_nonempty_mask(fit) & ~np.isnan(values))
    if (n_values := len(np.unique(values[cells]))) < 2:
        raise ValueError(f"adata.obs[{along!r}] is constant. Pass a column that varies as along.")
    if bandwidth is not None:
        bandwidth = check_number("bandwidth", bandwidth)
    elif n_values <= MAX_DISCRETE_VALUES:
        bandwidth = 0
    samples = None if sample_key is None else read_obs_groups(adata, sample_key).codes
    groups = split_cells(adata, groupby, cells)
    if len(groups) * len(labels) > _MAX_CURVES:
        raise ValueError(
            f"{len(labels)} topics in {len(groups)} groups exceed the limit of {_MAX_CURVES:,} "
            "curves. Select fewer topics, or use a coarser groupby."
        )
    # Use the central 98% of the values, so that outliers do not inflate the bandwidth.
    extent = np.ptp(np.quantile(values[cells], [0.01, 0.99])) or np.ptp(values[cells])
    curves = [
        compute_running_mean(
            values[rows],
            fit.proportions[rows][:, positions],
            # The exponent -1/5 minimises a kernel smoother's asymptotic error. The factor was
            # chosen visually, on a time course of 1,800 cells.
            0.15 * extent * len(rows) ** -0.2 if bandwidth is None else bandwidth,
            None if samples is None else samples[rows],
        )
        for rows in groups.values()
    ]

    order, all_x = np.arange(len(labels)), np.concatenate([curve.x for curve in curves])
    if topics is None and len(labels) > _MAX_PANEL_CURVES:
        peaks = all_x[np.concatenate([curve.mean for curve in curves]).argmax(axis=0)]
        order = np.argsort(peaks, kind="stable")
        labels, colors = [labels[index] for index in order], [colors[index] for index in order]
    if panels is None:
        panels = "groups" if groupby is None and len(labels) <= _MAX_PANEL_CURVES else "topics"
    by_topic = panels == "topics"
    titles, names = (labels, list(groups)) if by_topic else (list(groups), labels)
    if by_topic and groupby is not None:
        colors = get_group_colors(adata, groupby, groups)
    width, height = get_panel_size(len(titles))
    size = (width, 0.8 * height) if len(titles) == 1 else (0.8 * width, 0.55 * height)
    canvas = Canvas(ax, len(titles), size=size, ncols=ncols)
    for group, curve in enumerate(curves):
        for topic, column in enumerate(order.tolist()):
            color = colors[group if by_topic and groupby is not None else topic]
            panel = canvas.axes[topic if by_topic else group]
            _draw_curve(panel, curve, column, color, bandwidth == 0)
    margin = 0.03 * (np.ptp(all_x) or 1)
    max_mean = max(curve.mean.max() for curve in curves)
    ymax = max(float(np.nanmax(curve.upper, initial=max_mean)) for curve in curves)
    ymax = 1.03 * min(float(ymax), 1.3 * float(max_mean)) or 1
    for panel, title in zip(canvas.axes, titles, strict=True):
        panel.set(xlim=(all_x.min() - margin, all_x.max() + margin), ylim=(-0.02 * ymax, ymax))
        panel.locator_params(nbins=6 if len(titles) == 1 else 3, steps=[1, 2, 5, 10])
        canvas.set_title(panel, title)
    canvas.set_axis_labels(along, "Mean proportion")
    if not by_topic or groupby is not None:
        canvas.add_legend([Line2D([], [], color=color, linewidth=2) for color in colors], names)
    return canvas.show_or_return(show)


def _draw_curve(ax: Axes, curve: Curve, topic: int, color: Any, is_discrete: bool) -> None:
    x, mean, lower, upper = curve.x, *(values[:, topic] for values in curve[1:])
    ax.fill_between(x, lower, upper, color=color, alpha=0.2, linewidth=0)
    marker = "o" if is_discrete or len(x) == 1 else ""
    (line,) = ax.plot(x, mean, color=color, linewidth=1.5, marker=marker, markersize=3.5)
    if compute_luma(color) > _MAX_PLAIN_LUMA:
        line.set_path_effects([withStroke(linewidth=2.3, foreground=SLATE)])
