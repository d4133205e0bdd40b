"""The log-likelihood of stored fits against their number of topics."""

from collections.abc import Sequence

from anndata import AnnData
from matplotlib.axes import Axes

from .._arguments import format_names
from .._docstrings import fill_docstring
from ..get._compare_fits import compare_fits
from ._canvas import Canvas, PlotResult
from ._plot_arguments import TEXT_COLOR


@fill_docstring
def loglik_vs_n_topics(
    adata: AnnData,
    keys: Sequence[str] | None = None,
    *,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw the gain in log-likelihood against the number of topics.

    Of several fits with the same number of topics, the best is shown. More topics always fit the
    same counts better: to choose their number, use :func:`sctopics.tl.select_n_topics`.

    Parameters
    ----------
    $adata.fits
    keys
        Two or more fits of the same counts. By default all.
    $ax, $show

    $returns.axes

    $examples.counts
    >>> for n_topics in (2, 3, 4):
    ...     st.tl.fit_topics(adata, n_topics, key_added=f"topics{n_topics}")
    >>> ax = st.pl.loglik_vs_n_topics(adata, show=False)
    """
    fits = compare_fits(adata, keys).dropna(subset="loglik")
    if len(fits) < 2:
        raise ValueError(
            f"keys must name two or more fits with a likelihood, got {format_names(fits.index)}. "
            "Run tl.fit_topics for several values of n_topics, each with a different key_added."
        )
    best = fits.groupby("n_topics")["loglik"].max()

    canvas = Canvas(ax)
    ax = canvas.axes[0]
    ax.plot(best.index.to_numpy(), (best - best.min()).to_numpy(), marker="o", color=TEXT_COLOR)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    canvas.set_axis_labels("Number of topics", "Gain in log-likelihood")
    return canvas.show_or_return(show)
