"""The volcano plot."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .._arguments import check_integer, format_names, warn_user
from .._docstrings import fill_docstring
from .._input._gene_names import match_gene_names
from ..get._differential_expression import Contrast, mask_significant, read_de_table
from ._canvas import Canvas, PlotResult
from ._labels import label_points
from ._plot_arguments import TEXT_COLOR, resolve_titles
from ._volcano_points import CLASS_COLORS, MARKERS, Y_LABELS, Volcano, build_legend, build_volcanoes

_MAX_LABELS = 200


@fill_docstring
def volcano(
    adata: AnnData,
    topic: str | Sequence[str] | None = None,
    *,
    key: str = "topics",
    de_key: str | None = None,
    contrast: Contrast | None = None,
    gene_symbols: str | None = None,
    y: Literal["z", "null_rate"] = "z",
    genes: str | Sequence[str] | None = None,
    n_labels: int | None = None,
    ymin: float | None = None,
    ymax: float | None = None,
    xmax: float | None = None,
    title: str | Sequence[str] | None = None,
    ncols: int | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw each gene's evidence against its log-fold change, coloured by ``lfsr``.

    A gene beyond a limit is clipped to it, and drawn as a triangle that points outwards. A panel
    has a note if its topic could not be tested, or has no significant gene.

    Parameters
    ----------
    $adata.de
    topic
        One topic, or several for a grid. By default all.
    $key, $de_key
    contrast
        ``"least_extreme"``, ``"null"`` or ``"topic"``, as in
        :func:`sctopics.get.differential_expression`.
    $gene_symbols
    y
        ``"z"`` for the size of the z-score, on a square-root scale, or ``"null_rate"`` for the
        gene's mean expression per unit of size factor, on a log scale.
    genes
        The genes to label, by name, symbol or id. Labels that do not fit raise a warning.
    n_labels
        Without `genes`, how many to label, at most 200. Of the genes with ``lfsr`` < 0.05 (without
        shrinkage, a z-score beyond 2), those with the largest z-score and the largest fold change
        are selected alternately, with twice as many upregulated as downregulated genes. By default
        16, or 8 in a grid.
    ymin, ymax
        Limits for the height. With ``y="null_rate"``, `ymin` is 1e-6 by default.
    xmax
        A limit for the size of the log-fold change.
    title
        One title per panel. By default the topics' labels.
    $ncols, $ax.panels, $show

    $returns.panels

    $examples.fit
    >>> st.tl.differential_expression(adata)
    >>> ax = st.pl.volcano(adata, "k1", ymax=20, show=False)
    """
    stored = read_de_table(adata, topic, key=key, de_key=de_key, contrast=contrast)
    volcanoes = build_volcanoes(adata, stored, gene_symbols, y=y, ymin=ymin, ymax=ymax, xmax=xmax)
    titles = resolve_titles(title, [data.title for data in volcanoes])
    if genes is None:
        n_labels = (16 if len(volcanoes) == 1 else 8) if n_labels is None else n_labels
        n_labels = check_integer("n_labels", n_labels, minimum=0)
        selections = [_select_top_genes(data.points, n_labels) for data in volcanoes]
    else:
        genes = [genes] if isinstance(genes, str) else list(genes)
        var = (adata.raw if stored.use_raw else adata).var
        selections = _select_named_genes(volcanoes, genes, var)
    if (max_count := max(map(len, selections))) > _MAX_LABELS:
        raise ValueError(
            f"{max_count:,} labels exceed the limit of {_MAX_LABELS} per panel. Lower n_labels, "
            "pass fewer genes, or use the search of pl.volcano_interactive."
        )

    canvas = Canvas(ax, len(volcanoes), ncols=ncols)
    for panel, data, name in zip(canvas.axes, volcanoes, titles, strict=True):
        _draw_panel(panel, data, y, marker_size=min(12, 3 * canvas.width))
        canvas.set_title(panel, name)
    canvas.set_axis_labels(volcanoes[0].x_label, Y_LABELS[y])
    _add_legend(canvas, volcanoes)
    omitted = []
    for panel, data, selected in zip(canvas.axes, volcanoes, selections, strict=True):
        targets, obstacles = (frame[["x", "y"]].to_numpy() for frame in (selected, data.points))
        omitted += label_points(canvas, panel, targets, selected["label"].tolist(), obstacles)
    if omitted and genes is not None:
        names = format_names(dict.fromkeys(omitted))
        warn_user(f"The labels {names} do not fit. Pass a larger ax.")
    return canvas.show_or_return(show)


def _select_top_genes(points: pd.DataFrame, n_labels: int) -> pd.DataFrame:
    """Return up to `n_labels` significant genes, alternating between top |z| and top |lfc|."""
    points = points[mask_significant(points)]
    # Upregulated genes characterise a topic, so the ranks of downregulated genes are doubled.
    ranks = points[["z", "lfc"]].abs().groupby(points["lfc"].to_numpy() > 0).rank("first", False)
    priority = np.minimum(ranks["z"], ranks["lfc"] + 0.5) * np.where(points["lfc"] > 0, 1, 2)
    return points.iloc[np.argsort(priority.to_numpy(), kind="stable")[:n_labels]]


def _select_named_genes(volcanoes: list[Volcano], genes: list[str], var: Any) -> list[pd.DataFrame]:
    """Return each panel's rows for `genes`, given as names, labels or identifiers in `var`."""
    tested = pd.concat([data.points[["gene", "label"]] for data in volcanoes])
    # The matcher compares a single column, so names and labels, which may be mixed, come first.
    others = pd.Index(genes, dtype=object).difference(pd.Index(tested.to_numpy().ravel()), False)
    matches = match_gene_names(others, var, many_to_one=True)
    tested_codes = matches.target_codes[tested.index]
    if len(unknown := others[~np.isin(matches.query_codes, tested_codes[tested_codes >= 0])]):
        raise ValueError(
            f"genes has entries without a result: {format_names(unknown)}. Use tested genes of "
            "adata.var_names, or pass gene_symbols to match a column of adata.var."
        )
    rows = tested.index[tested.isin(genes).any(axis=1) | (tested_codes >= 0)]
    return [data.points[data.points.index.isin(rows)] for data in volcanoes]


def _draw_panel(ax: Axes, volcano: Volcano, y: str, marker_size: float) -> None:
    for name, cap, genes in volcano.iterate_layers():
        ax.scatter(
            genes["x"].to_numpy(),
            genes["y"].to_numpy(),
            s=marker_size if cap == "none" else 2 * marker_size,
            marker=MARKERS[cap],
            color=CLASS_COLORS[name],
            linewidths=0,
            rasterized=True,
        )
    ax.margins(x=0.1, y=0.06)
    if volcano.note:
        _add_note(ax, volcano)
    if y == "z":
        ymax, ticks = volcano.points["y"].max() or 1, volcano.compute_sqrt_ticks()
        signed_sqrt = (lambda z: np.sign(z) * np.sqrt(abs(z)), lambda root: root * abs(root))
        ax.set_yscale("function", functions=signed_sqrt)
        ax.set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        ax.set_ylim(-4e-4 * ymax, 1.15 * ymax)
    else:
        ax.set_yscale("log")
        ax.minorticks_off()


def _add_note(ax: Axes, volcano: Volcano) -> None:
    """Draw the note at the top if no gene is significant, else in the emptier lower corner."""
    left, right = ax.get_xlim()
    anchor: dict[str, Any] = {"x": 0.5, "y": 0.97, "ha": "center", "va": "top"}
    if mask_significant(volcano.points).any():
        anchor = {"x": 0.02, "ha": "left"} if -left > right else {"x": 0.98, "ha": "right"}
        anchor |= {"y": 0.02, "va": "bottom"}
    elif right - left < 1:
        ax.set_xlim(-1, 1)
    text = fill(volcano.note, 24)
    ax.text(
        s=text, transform=ax.transAxes, color=TEXT_COLOR, size="small", in_layout=False, **anchor
    )


def _add_legend(canvas: Canvas, volcanoes: list[Volcano]) -> None:
    if entries := build_legend(volcanoes):
        styles = entries.values()
        handles = [Line2D([], [], ls="", marker=MARKERS[cap], color=color) for cap, color in styles]
        canvas.add_legend(handles, list(entries))
