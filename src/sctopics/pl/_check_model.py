"""Observed against expected statistics of genes and cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from .._arguments import check_integer
from .._core.types import Floats
from .._docstrings import fill_docstring
from ..get._check_model import check_model as get_model_check
from ._canvas import Canvas, PlotResult
from ._labels import label_points
from ._plot_arguments import ACCENT_COLOR, SLATE


@fill_docstring
def check_model(
    adata: AnnData,
    *,
    key: str = "topics",
    check_key: str | None = None,
    gene_symbols: str | None = None,
    n_labels: int = 5,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw what was observed against what the model expects, in three panels.

    They show each gene's variance, each gene's fraction of zeros, and each cell's dispersion
    against its depth. Points on the dashed line match the model; those above it are overdispersed.

    Parameters
    ----------
    adata
        Holds a fit and the result of :func:`sctopics.tl.check_model`.
    $key, $check_key, $gene_symbols
    n_labels
        How many genes to label: those whose variance is the largest multiple of the expected.
    ax
        Where to draw: three Axes.
    $show

    $returns.figure

    $examples.fit
    >>> st.tl.check_model(adata)
    >>> figure = st.pl.check_model(adata, show=False)
    """
    n_labels = check_integer("n_labels", n_labels, minimum=0)
    genes, cells = get_model_check(adata, key=key, check_key=check_key, gene_symbols=gene_symbols)
    # Exclude constant genes and empty cells, which a log scale cannot show.
    varying = genes[(genes["variance"] > 0) & (genes["expected_variance"] > 0)]
    variances = varying[["expected_variance", "variance"]].to_numpy()
    cells = cells[cells["dispersion"] > 0]

    canvas = Canvas(ax, 3)
    variance_ax, zeros_ax, cells_ax = canvas.axes
    line_style: dict[str, Any] = {"color": ACCENT_COLOR, "linestyle": "--", "linewidth": 1}
    _draw_points(variance_ax, variances, log=True)
    _draw_points(zeros_ax, genes[["expected_zeros", "zeros"]].to_numpy(), log=False)
    _draw_points(cells_ax, cells[["n_counts", "dispersion"]].to_numpy(), log=True)
    for panel in (variance_ax, zeros_ax):
        axis_limits = np.array([panel.get_xlim(), panel.get_ylim()])
        limits = (axis_limits.min(), axis_limits.max())
        panel.plot(limits, limits, **line_style)
        panel.set(xlim=limits, ylim=limits)
    cells_ax.axhline(1, **line_style)
    for panel, title, x_label, y_label in (
        (variance_ax, "Variance of genes", "Expected", "Observed"),
        (zeros_ax, "Zeros of genes", "Expected share", "Observed share"),
        (cells_ax, "Fit of cells", "Total counts", "Dispersion"),
    ):
        canvas.set_title(panel, title)
        canvas.set_axis_labels(x_label, y_label, ax=panel)
    top = np.argsort(variances[:, 0] / variances[:, 1], kind="stable")[:n_labels]
    label_points(canvas, variance_ax, variances[top], list(varying.index[top]), variances)
    return canvas.show_or_return(show)


def _draw_points(ax: Axes, points: Floats, *, log: bool) -> None:
    size = np.clip(5000 / max(1, len(points)), 3, 12)
    x, y = points.T
    ax.scatter(x, y, s=size, color=SLATE, alpha=0.6, linewidths=0, rasterized=True)
    if log and len(points):
        for axis, set_scale, values in ((ax.xaxis, ax.set_xscale, x), (ax.yaxis, ax.set_yscale, y)):
            span = values.max() / values.min()
            # Below one decade, keep the linear scale: log tick labels would overlap.
            if span > 10:
                set_scale("log")
                axis.set_minor_locator(NullLocator())
            if 10 < span < 100:
                axis.set_major_locator(LogLocator(subs=(1, 3)))
                axis.set_major_formatter("{x:g}")
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", nbins=3)
