"""A heat map of each topic's highest-scoring gene sets."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .. import get
from .._arguments import check_integer
from .._docstrings import fill_docstring
from ._canvas import PlotResult
from ._heatmap import draw_heatmap, mark_cells


@fill_docstring
def annotate_topics(
    adata: AnnData,
    topics: str | Sequence[str] | None = None,
    *,
    n_sets: int = 2,
    key: str = "topics",
    annotation_key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw the scores of the best gene sets in each topic, with a dot where the evidence is clear.

    Parameters
    ----------
    adata
        Holds a fit and the result of :func:`sctopics.tl.annotate_topics`.
    $topics
    n_sets
        The maximum number of sets per topic. A topic without clear evidence shows its best set.
    $key, $annotation_key, $ax, $show

    $returns.axes

    $examples.groups
    >>> st.tl.annotate_topics(adata, {"B": ["MS4A1", "CD79A", "CD79B", "BANK1", "BLK"]})
    >>> ax = st.pl.annotate_topics(adata, show=False)
    """
    n_sets = check_integer("n_sets", n_sets)
    table = get.annotate_topics(adata, topics, key=key, annotation_key=annotation_key)
    rank = table.groupby("topic").cumcount()
    sets = table.loc[(rank == 0) | (table["clear"] & (rank < n_sets)), "gene_set"].unique()
    index = pd.MultiIndex.from_product([table["topic"].unique(), sets])
    selected = table.set_index(["topic", "gene_set"]).loc[index]
    scores = selected["score"].to_numpy().reshape(-1, len(sets))
    values = pd.DataFrame(scores, table["topic"].unique(), sets)
    canvas = draw_heatmap(values, "Score (dot: clear evidence)", ax, vmax=max(scores.max(), 10))
    mark_cells(canvas, *np.nonzero(selected["clear"].to_numpy().reshape(scores.shape)))
    return canvas.show_or_return(show)
