"""The scores of each candidate number of topics."""

from collections.abc import Sequence
from typing import Any

from anndata import AnnData
from matplotlib.axes import Axes

from .._docstrings import fill_docstring
from .._store import read_selection
from ._canvas import Canvas, PlotResult
from ._plot_arguments import ACCENT_COLOR, TEXT_COLOR

_Y_LABELS = ("Held-out log-likelihood, relative to the best", "Mean stability of the topics")


@fill_docstring
def select_n_topics(
    adata: AnnData,
    *,
    key: str = "select_n_topics",
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw each candidate's held-out log-likelihood beside its stability.

    Log-likelihoods are shown as the difference from the best, with error bars of one standard
    error. A dashed line marks the recommended number.

    Parameters
    ----------
    adata
        Holds the result of :func:`sctopics.tl.select_n_topics`.
    key
        Its `key_added`, or the key of a fit to draw the selection that applies to that fit.
    ax
        Where to draw: two Axes.
    $show

    $returns.figure

    $examples.counts
    >>> st.tl.select_n_topics(adata, [2, 3, 4])
    >>> figure = st.pl.select_n_topics(adata, show=False)
    """
    selection = read_selection(adata, key)
    table = selection["table"].sort_values("n_topics")
    candidates, recommended = table["n_topics"].to_numpy(), int(selection["recommended"])

    canvas = Canvas(ax, 2)
    loglik_ax, stability_ax = canvas.axes
    style: dict[str, Any] = {"marker": "o", "markersize": 4, "color": TEXT_COLOR}
    scores, errors = table["heldout_loglik"].to_numpy(), table["heldout_se"].to_numpy()
    loglik_ax.errorbar(candidates, scores - scores.max(), errors, **style)
    loglik_ax.ticklabel_format(axis="y", style="plain")
    stability_ax.plot(candidates, table["stability"].to_numpy(), **style)
    stability_ax.set_ylim(-0.03, 1.03)
    for panel, y_label in zip(canvas.axes, _Y_LABELS, strict=True):
        line = panel.axvline(recommended, color=ACCENT_COLOR, linestyle="--", linewidth=1, zorder=1)
        panel.locator_params(axis="x", nbins=6, integer=True, min_n_ticks=1)
        canvas.set_axis_labels("Number of topics", y_label, ax=panel)
    canvas.add_legend([line], [f"Recommended: {recommended}"])
    return canvas.show_or_return(show)
