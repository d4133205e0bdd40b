"""Each sample's share of each topic, by condition."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from .._arguments import format_names, repeat_warnings
from .._docstrings import fill_docstring
from .._store import resolve_result
from ._canvas import Canvas, PlotResult, get_panel_size
from ._plot_arguments import MAX_GROUPS, TEXT_COLOR, Palette, select_topics
from ._text import LINE_HEIGHT, get_font_size

_MAX_PANELS = 100
#: Above this many points, a panel's markers are smaller, and rasterised in vector files.
_MAX_VECTOR_POINTS = 200
_RATIO_TEMPLATE = "log2 ratio {effect:+.2f} ({lower:.2f} to {upper:.2f})\npadj {padj:.2g}"
_SLOPE_TEMPLATE = "log2 per unit {effect:+.2g}\n({lower:.2g} to {upper:.2g}), padj {padj:.2g}"

#: Each topic's id, title and colour.
type _Topics = list[tuple[str, str, Any]]


@fill_docstring
def differential_abundance(
    adata: AnnData,
    topics: str | Sequence[str] | None = None,
    *,
    key: str = "topics",
    da_key: str | None = None,
    groups: str | Sequence[str] | None = None,
    palette: Palette = None,
    ncols: int | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw each sample's share of a topic by condition, one panel per topic.

    A dot is a sample, hollow in the reference condition. Each other condition is annotated with its
    log2 ratio against the reference, the confidence interval and the adjusted p-value. Lines join
    the samples of one donor in a paired design. A trend is drawn along its numeric condition, with
    a panel per topic and group.

    Parameters
    ----------
    adata
        The annotated data matrix, with the result of :func:`sctopics.tl.differential_abundance`.
    $topics, $key, $da_key
    groups
        The groups to show, if the test had a ``groupby``. By default all.
    $palette, $ncols, $ax.panels, $show

    $returns.panels

    $examples.abundance
    >>> figure = st.pl.differential_abundance(adata, key="truth", show=False)
    """
    entry, fit, *_ = resolve_result(adata, "tl.differential_abundance", key=key, name=da_key)
    positions, labels, colours = select_topics(fit, topics, palette)
    repeat_warnings(entry["params"])
    if len(entry["params"].get("warnings", ())):
        labels = [f"{label} (confounded with batch_key)" for label in labels]
    panels = list(zip([fit.ids[k] for k in positions], labels, colours, strict=True))
    draw = _draw_trends if entry["params"].get("trend") else _draw_conditions
    canvas = draw(entry, panels, _select_groups(entry["table"], groups), ax=ax, ncols=ncols)
    return canvas.show_or_return(show)


def _select_groups(table: pd.DataFrame, groups: str | Sequence[str] | None) -> list[str]:
    tested = list(table["group"].unique())
    if groups is None:
        return tested
    selected = list(dict.fromkeys(map(str, np.atleast_1d(groups))))
    if not selected or not set(selected) <= set(tested):
        raise ValueError(f"groups={groups!r} must name tested groups: {format_names(tested, 40)}.")
    return selected


def _draw_conditions(
    entry: Mapping[str, Any], topics: _Topics, groups: list[str], **layout: Any
) -> Canvas:
    table, samples, params = entry["table"], entry["samples"], entry["params"]
    conditions = [params["reference"], *table["condition"].unique()]
    rows = pd.MultiIndex.from_product([groups, conditions])
    if len(rows) > MAX_GROUPS:
        raise ValueError(f"{len(rows)} rows exceed the limit of {MAX_GROUPS}. Pass fewer groups.")
    table, samples = (
        frame.assign(row=rows.get_indexer(pd.MultiIndex.from_frame(frame[["group", "condition"]])))
        for frame in (table, samples)
    )

    font_size = 0.8 * get_font_size("font.size")
    # An annotation takes two lines and a gap, and may extend into the reference's row.
    n_lines = len(rows) * (1.4 if len(conditions) == 2 else 2.8)
    height = max(1, LINE_HEIGHT * font_size / 72 * max(n_lines, 2 * len(rows)))
    size = (0.7 * get_panel_size(len(topics))[0], height)
    if layout["ncols"] is None and len(topics) > 4:
        layout["ncols"] = 3  # The annotations double each panel's width.
    canvas = Canvas(n_panels=len(topics), size=size, **layout)
    font_size = min(font_size, 72 * canvas.height / n_lines / LINE_HEIGHT)
    for panel, (topic, label, colour) in zip(canvas.axes, topics, strict=True):
        tests, markers = (
            frame[(frame["topic"] == topic) & (frame["row"] >= 0)] for frame in (table, samples)
        )
        # Samples are spread evenly over their row, so that equal shares do not hide each other.
        markers = markers.sort_values("pair") if "pair" in markers else markers
        by_row = markers.groupby("row")["row"]
        offsets = (by_row.cumcount() + 0.5) / by_row.transform("size") - 0.5
        y = markers["row"] + 0.7 * offsets
        markers = markers.assign(x=markers["proportion"], y=y).sort_values("y")
        face_colours = [colour if row % len(conditions) else "white" for row in markers["row"]]
        _draw_samples(panel, markers, face_colours)
        panel.set_xlim(*_compute_axis_limits(markers))
        panel.locator_params(axis="x", nbins=3)
        text_style: dict[str, Any] = {"va": "center", "size": font_size, "c": TEXT_COLOR}
        text_style["transform"] = panel.get_yaxis_transform()
        for test in tests.to_dict("records"):
            panel.text(1.03, test["row"], _format_test(test, _RATIO_TEMPLATE), **text_style)
        for boundary in range(len(conditions), len(rows), len(conditions)):
            panel.axhline(boundary - 0.5, color="#dddddd", linewidth=0.6, zorder=0)
        canvas.set_title(panel, label)
    grouped = params.get("groupby") is not None
    canvas.set_row_labels([f"{group}: {name}" if grouped else name for group, name in rows])
    canvas.set_axis_labels("Mean proportion", None)
    return canvas


def _draw_trends(
    entry: Mapping[str, Any], topics: _Topics, groups: list[str], **layout: Any
) -> Canvas:
    panels, params = list(product(topics, groups)), entry["params"]
    if len(panels) > _MAX_PANELS:
        raise ValueError(f"{len(panels)} panels exceed {_MAX_PANELS}. Pass fewer topics or groups.")
    canvas = Canvas(n_panels=len(panels), **layout)
    tests = entry["table"].set_index(["topic", "group"])
    samples = entry["samples"].groupby(["topic", "group"], observed=True)
    for panel, ((topic, label, colour), group) in zip(canvas.axes, panels, strict=True):
        markers, test = samples.get_group((topic, group)), tests.loc[(topic, group)].to_dict()
        markers = markers.assign(x=markers["condition"], y=markers["proportion"]).sort_values("x")
        _draw_samples(panel, markers, [colour])
        if test["tested"]:
            _draw_slope(panel, markers, test["effect"], colour)
        bottom, top = _compute_axis_limits(markers)
        # Leave space for the annotation above the markers.
        panel.set_ylim(bottom, 1.3 * top)
        text, font_size = _format_test(test, _SLOPE_TEMPLATE), 0.8 * get_font_size("font.size")
        panel.text(0.03, 1, text, transform=panel.transAxes, va="top", size=font_size, c=TEXT_COLOR)
        canvas.set_title(panel, label if params.get("groupby") is None else f"{label} in {group}")
    canvas.set_axis_labels(params["condition"], "Mean proportion")
    return canvas


def _draw_samples(ax: Axes, markers: pd.DataFrame, face_colours: Sequence[Any]) -> None:
    """Draw a dot at each `x` and `y`, and join those of a pair in the order given."""
    is_dense = len(markers) > _MAX_VECTOR_POINTS
    ax.scatter(
        markers["x"].to_numpy(),
        markers["y"].to_numpy(),
        s=8 if is_dense else 26,
        facecolors=face_colours,
        edgecolors=TEXT_COLOR,
        linewidths=0.2 if is_dense else 0.6,
        rasterized=is_dense,
        zorder=2,
    )
    if "pair" in markers:
        previous = markers.groupby(["group", "pair"], observed=True)[["x", "y"]].shift().dropna()
        segments = np.stack([previous, markers.loc[previous.index, ["x", "y"]]], axis=1)
        style = {"linewidths": 0.6, "alpha": 0.1 if is_dense else 0.4, "rasterized": is_dense}
        ax.add_collection(LineCollection(list(segments), colors=TEXT_COLOR, zorder=1, **style))


def _draw_slope(ax: Axes, markers: pd.DataFrame, slope: float, colour: Any) -> None:
    """Draw the tested curve, scaled to the samples' mean proportion."""
    grid = np.linspace(markers["x"].min(), markers["x"].max(), 50)
    max_exponent = (slope * grid).max()
    scale = markers["y"].mean() / np.exp2(slope * markers["x"] - max_exponent).mean()
    curve = scale * np.exp2(slope * grid - max_exponent)
    is_visible = curve <= _compute_axis_limits(markers)[1]
    ax.plot(grid[is_visible], curve[is_visible], color=colour, linewidth=1.5, zorder=3)


def _compute_axis_limits(markers: pd.DataFrame) -> tuple[float, float]:
    top = markers["proportion"].max() or 1
    return -0.05 * top, 1.08 * top


def _format_test(test: Mapping[str, Any], template: str) -> str:
    return template.format(**test) if test.get("tested", True) else "not tested: in too few samples"
