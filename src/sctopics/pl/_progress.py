"""Convergence curves of fits."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.lines import Line2D

from .._arguments import check_choice, check_integer, check_number, format_names
from .._docstrings import fill_docstring
from .._store import Fit, read_fit
from .._store._palette import get_default_colors
from ._canvas import Canvas, PlotResult

_X_LABELS = {"seconds": "Time (s)", "iteration": "Iteration"}
_Y_LABELS = {
    "loglik_multinomial": "Distance from best log-likelihood",
    "loglik_poisson": "Distance from best Poisson log-likelihood",
    "bound": "Distance from best bound",
    "objective": "Distance from best objective",
    "deviance": "Distance from best deviance",
    "kkt_residual": "Largest KKT residual",
}


@fill_docstring
def progress(
    adata: AnnData,
    key: str | Sequence[str] = "topics",
    *,
    x: Literal["seconds", "iteration"] = "seconds",
    y: Literal["loglik", "deviance", "kkt_residual"] = "loglik",
    marker_every: int | None = 20,
    offset: float = 0.01,
    ax: Axes | None = None,
    show: bool | None = None,
    **style: Any,
) -> PlotResult:
    """Draw how one or more fits converged, on a log scale.

    Log-likelihoods and deviances are shown as the distance from the best value of any fit.

    Parameters
    ----------
    $adata.fits
    key
        One fit, or several of the same counts to compare.
    x
        ``"seconds"`` or ``"iteration"``.
    y
        ``"loglik"``, ``"deviance"`` or ``"kkt_residual"``. The log-likelihood is Poisson if all
        fits are in Poisson form, the variational bound if all are LDA, and otherwise multinomial.
        For robust fits, both ``"loglik"`` and ``"deviance"`` draw the maximised objective.
    marker_every
        Iterations between markers, or None for no markers.
    offset
        Added to the distance, as a lower bound for the log scale.
    $ax, $show
    **style
        Properties of the lines, such as ``color``, ``linestyle``, ``linewidth``, ``marker`` and
        ``markerfacecolor``. A list gives one value per fit, and is cycled if it is shorter.

    $returns.axes

    $examples.fit
    >>> ax = st.pl.progress(adata, x="iteration", show=False)
    """
    check_choice("x", x, _X_LABELS)
    check_choice("y", y, ("loglik", "deviance", "kkt_residual"))
    offset = check_number("offset", offset)
    fits = {name: read_fit(adata, name) for name in ([key] if isinstance(key, str) else key)}
    column = _select_column(fits, y)
    curves = [fit.progress[column].to_numpy(dtype=np.float64) for fit in fits.values()]
    if column != "kkt_residual":
        values = np.concatenate(curves)
        best = np.nanmin(values) if column == "deviance" else np.nanmax(values)
        curves = [abs(curve - best) + offset for curve in curves]
    defaults: dict[str, Any] = {"color": get_default_colors(len(fits))}
    if marker_every is not None:
        marker_every = check_integer("marker_every", marker_every)
        defaults |= {"marker": "o", "markersize": 4, "markevery": marker_every}
    style = defaults | normalize_kwargs(style, Line2D)

    canvas = Canvas(ax)
    ax = canvas.axes[0]
    lines = []
    for index, (fit, curve) in enumerate(zip(fits.values(), curves, strict=True)):
        line_style = {
            name: value[index % len(value)] if isinstance(value, list) else value
            for name, value in style.items()
        }
        lines += ax.plot(fit.progress[x].to_numpy(), curve, **line_style)
    if any((curve > 0).any() for curve in curves):
        ax.set_yscale("log")
    ax.locator_params(axis="x", nbins=5, integer=x == "iteration")
    canvas.set_axis_labels(_X_LABELS[x], _Y_LABELS[column])
    if len(fits) > 1:
        canvas.add_legend(lines, list(fits))
    return canvas.show_or_return(show)


def _select_column(fits: dict[str, Fit], y: str) -> str:
    """Return the column of the progress tables that `y` selects. Raise if a fit lacks it."""
    if not fits:
        raise ValueError("key must name at least one fit, got an empty list.")
    if empty := [name for name, fit in fits.items() if fit.progress.empty]:
        raise ValueError(
            f"The fit {format_names(empty)} has no record of iterations: it was added, projected "
            "or merged. Run tl.fit_topics, tl.fit_poisson_nmf or tl.fit_lda."
        )
    robust = [name for name, fit in fits.items() if "objective" in fit.progress]
    if robust and y != "kkt_residual":
        if len(robust) < len(fits):
            raise ValueError(
                f"The robust fit {format_names(robust)} maximises a different objective than the "
                "likelihood. Plot robust fits separately, or fit with estimator='mle'."
            )
        return "objective"
    column = y
    if y == "loglik":
        if all("bound" in fit.progress for fit in fits.values()):
            return "bound"
        is_poisson = all(fit.model == "poisson_nmf" for fit in fits.values())
        column = "loglik_poisson" if is_poisson else "loglik_multinomial"
    if missing := [name for name, fit in fits.items() if column not in fit.progress]:
        raise ValueError(
            f"The fit {format_names(missing)} did not record {column}. LDA records only its bound: "
            "plot LDA fits separately, with y='loglik'."
        )
    return column
