"""A heat map of each topic's top genes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes

from .._core.types import Integers
from .._docstrings import fill_docstring
from .._store import get_gene_labels
from ..get._top_genes import Ranking, find_top_genes
from ._canvas import Canvas, PlotResult
from ._plot_arguments import Palette, select_topics
from ._text import LINE_HEIGHT, get_font_size, measure_widths, set_tick_labels

_DEFAULT_N_ROWS = 48
_MAX_ROWS = 400


@fill_docstring
def top_genes(
    adata: AnnData,
    n_genes: int | None = None,
    *,
    key: str = "topics",
    topics: str | Sequence[str] | None = None,
    gene_symbols: str | None = None,
    rank_by: Ranking = "distinctive",
    de_key: str | None = None,
    cmap: str = "Greys",
    palette: Palette = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw a heat map of the genes that distinguish each topic.

    A row is a gene, coloured by its level in each topic divided by its maximum over topics. Rows
    are grouped by topic and sorted by rank. A top gene of several topics is shown once, under the
    first of them.

    Parameters
    ----------
    $adata.any_form
    n_genes
        How many per topic, up to 400 rows in all. By default 10, or fewer with many topics.
    $key, $topics, $gene_symbols
    rank_by, de_key
        As in :func:`sctopics.get.top_genes`. The levels are the gene probabilities, or with
        ``rank_by="de"`` the rates in that result.
    cmap
        The colour map of the levels.
    $palette, $ax, $show

    $returns.axes

    $examples.fit
    >>> ax = st.pl.top_genes(adata, 5, show=False)
    """
    colormap = colormaps.get_cmap(cmap)
    n_ranked = 10 if n_genes is None else n_genes
    ranking, fit, raw, levels = find_top_genes(
        adata, n_ranked, key=key, topics=topics, rank_by=rank_by, de_key=de_key
    )
    positions, labels, colors = select_topics(fit, topics, palette)
    if n_genes is None:
        n_rows = max(2, _DEFAULT_N_ROWS // len(ranking))
        ranking = {label: rows[:n_rows] for label, rows in ranking.items()}
    row_topics = np.repeat(np.arange(len(ranking)), [len(genes) for genes in ranking.values()])
    genes = np.concatenate(list(ranking.values()))
    is_first = ~pd.Index(genes).duplicated()
    genes, row_topics = genes[is_first], row_topics[is_first]
    if not len(genes):
        raise ValueError(
            "rank_by='de' found no upregulated gene in these topics. Use the default rank_by to "
            "show the top genes of the fit."
        )
    if len(genes) > _MAX_ROWS:
        raise ValueError(
            f"{len(genes):,} genes exceed the limit of {_MAX_ROWS}. Lower n_genes or select topics."
        )
    names = get_gene_labels(adata, gene_symbols, raw=raw)[genes]
    levels = levels[genes]
    maxima = np.nanmax(levels, axis=1, keepdims=True, initial=np.finfo(float).tiny)

    column_width = 1.2 * LINE_HEIGHT * get_font_size("xtick.labelsize") / 72
    canvas = Canvas(ax, size=(max(1.5, column_width * (len(positions) + 1)), 1.5))
    ax = canvas.axes[0]
    edges = np.arange(len(positions) + 1) - 0.5, np.arange(len(genes) + 1) - 0.5
    relative_levels = (levels / maxima)[:, positions]
    mesh = ax.pcolormesh(*edges, relative_levels, cmap=colormap, vmin=0, vmax=1, rasterized=True)
    canvas.set_row_labels(list(names))
    canvas.add_colorbar(ax, mesh, "Relative level")
    _draw_topic_strips(canvas, labels, colors, row_topics)
    return canvas.show_or_return(show)


def _draw_topic_strips(
    canvas: Canvas, labels: list[str], colors: list[Any], row_topics: Integers
) -> None:
    """Label the columns, and draw each topic's colour below its column and beside its genes."""
    ax = canvas.axes[0]
    columns, rows = np.arange(len(labels)), np.arange(len(row_topics))
    # The strips are 0.1 inches thick, converted to data units.
    strip_width = 0.1 * len(columns) / canvas.width
    strip_height = 0.1 * len(rows) / canvas.height
    left, bottom = -0.5 - 1.3 * strip_width, len(rows) - 0.5 + 1.3 * strip_height
    ax.bar(columns, -strip_height, 1, bottom, color=colors, linewidth=0)
    topics, starts, gene_counts = np.unique(row_topics, return_index=True, return_counts=True)
    strip_colors = [colors[topic] for topic in topics]
    ax.bar(left, gene_counts, strip_width, starts - 0.5, align="edge", color=strip_colors, lw=0)
    ax.set(xlim=(left, len(columns) - 0.5), ylim=(bottom, -0.5))

    column_width = canvas.width / (len(columns) + 1.3 * strip_width)
    font_size = min(get_font_size("xtick.labelsize"), 72 * column_width / LINE_HEIGHT)
    rotation = 0 if max(measure_widths(labels, font_size)) < 0.85 * column_width else 90
    set_tick_labels(ax.xaxis, columns, labels, font_size, rotation=rotation)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(visible=False)
