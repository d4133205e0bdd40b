"""Heat maps of the matches between the topics of several fits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from .._core.evaluate.matching import TopicMatches
from .._docstrings import fill_docstring
from ..get._match_topics import Fits, find_matches
from ._canvas import Canvas, PlotResult
from ._heatmap import draw_heatmap, mark_cells
from ._text import get_font_size, get_literal_style, measure_widths

#: With more fits, topic labels would make the figure too wide and are omitted.
_MAX_LABELLED_FITS = 12


@fill_docstring
def match_topics(
    fits: Fits,
    *,
    key: str | Mapping[str, str] = "topics",
    min_similarity: float = 0.4,
    ax: Axes | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw the matches of :func:`sctopics.get.match_topics`.

    For two fits, it shows the similarity of all their topics, with a dot on each match. For more,
    it shows a row per recurring program, with the topic that each fit has for it.

    Parameters
    ----------
    fits
        By name, each fitted AnnData, file of programs, or genes x programs DataFrame.
    key
        The fit in each AnnData, or a dict from the names in `fits` to their keys.
    $min_similarity, $ax, $show

    $returns.axes

    $examples.import
    >>> adata = st.datasets.simulate_lda(400, 300, 3)
    >>> st.tl.fit_topics(adata, 3)
    >>> ax = st.pl.match_topics({"ours": adata, "true": adata.varm["truth"]}, show=False)
    """
    topics, matches = find_matches(fits, key, min_similarity)
    draw = _draw_two_fits if len(fits) == 2 else _draw_programs
    return draw(topics["topic"].to_numpy(), list(map(str, fits)), matches, ax).show_or_return(show)


def _draw_two_fits(
    labels: np.ndarray, names: list[str], matches: TopicMatches, ax: Axes | None
) -> Canvas:
    """Draw the similarity of all pairs of topics, with the matches first, on the diagonal."""
    rows, columns = (
        np.r_[matched, np.setdiff1d(np.flatnonzero(matches.fit_indices == fit), matched)]
        for fit, matched in enumerate(matches.pairs.T)
    )
    values = pd.DataFrame(matches.similarity[np.ix_(rows, columns)], labels[rows], labels[columns])
    canvas = draw_heatmap(values, "Similarity (dot: a match)", ax, vmax=1)
    diagonal = np.arange(len(matches.pairs))
    mark_cells(canvas, diagonal, diagonal)
    canvas.set_axis_labels(names[1], names[0])
    return canvas


def _draw_programs(
    labels: np.ndarray, names: list[str], matches: TopicMatches, ax: Axes | None
) -> Canvas:
    """Draw programs x fits, coloured by each topic's mean similarity to its matches."""
    matched = np.flatnonzero(matches.program_indices >= 0)
    if not len(matched):
        raise ValueError("No topic recurs in these fits. Lower min_similarity, or plot two fits.")
    programs, fits = matches.program_indices[matched], matches.fit_indices[matched]
    fit_counts = np.bincount(programs)
    is_match = (programs[:, None] == programs) & (matched[:, None] != matched)
    similarities = np.mean(matches.similarity[np.ix_(matched, matched)], axis=1, where=is_match)
    values = np.full((len(fit_counts), len(names)), np.nan)
    values[programs, fits] = similarities
    rows = [f"Program {number} ({n_fits} fits)" for number, n_fits in enumerate(fit_counts, 1)]

    font_size, has_labels = 0.8 * get_font_size("font.size"), len(names) <= _MAX_LABELLED_FITS
    width = max(measure_widths(set(labels[matched]), font_size)) + 0.15 if has_labels else 0
    legend = "Mean similarity to its matches"
    canvas = draw_heatmap(pd.DataFrame(values, rows, names), legend, ax, vmax=1, cell_width=width)
    if has_labels:
        font_size *= min(1, canvas.width / len(names) / width)
        for x, y, label, value in zip(fits, programs, labels[matched], similarities, strict=True):
            color = "white" if value > 0.6 else "black"
            style: Any = get_literal_style(label) | {"ha": "center", "va": "center"}
            canvas.axes[0].text(x, y, label, size=font_size, c=color, **style)
    return canvas
