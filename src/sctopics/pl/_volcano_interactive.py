"""The volcano plot as a web page."""

from __future__ import annotations

import html
import sys
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_integer, import_extra
from .._docstrings import fill_docstring
from ..get._differential_expression import Contrast, read_de_table
from ._volcano_points import CLASS_COLORS, Y_LABELS, Volcano, build_legend, build_volcanoes

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

# plotly parses tags and entities, and passes text between dollar signs to MathJax.
_ESCAPES = {ord(character): f"&#{ord(character)};" for character in "&<>$"}
_HOVER_LABELS = {
    "lfc": "log2 fold change",
    "lower": "lower bound, unshrunk",
    "upper": "upper bound, unshrunk",
    "z": "z-score",
    "lfsr": "lfsr",
    "rate": "rate in the topic",
    "null_rate": "mean expression",
}
# Hide the button that uploads the data to plotly's cloud.
_CONFIG = {"displaylogo": False, "showSendToCloud": False}


@fill_docstring
def volcano_interactive(
    adata: AnnData,
    topic: str,
    *,
    path: str | PathLike[str] | None = None,
    key: str = "topics",
    de_key: str | None = None,
    contrast: Contrast | None = None,
    gene_symbols: str | None = None,
    y: Literal["z", "null_rate"] = "z",
    ymin: float | None = None,
    ymax: float | None = None,
    xmax: float | None = None,
    title: str | None = None,
    width: int = 750,
    height: int = 550,
    show: bool | None = None,
) -> Figure | None:
    """Make a volcano plot with zoom, each gene's statistics on hover, and a gene search.

    It needs the ``plotly`` extra. The page embeds all scripts, so it works offline.

    Parameters
    ----------
    $adata.de
    topic
        The topic's id or label.
    path
        The HTML file to write.
    key, de_key, contrast, gene_symbols, y, ymin, ymax, xmax, title
        As in :func:`volcano`.
    width, height
        The size in pixels.
    show
        Whether to show the page: in the notebook, or outside one in the web browser.
        By default it is shown unless `path` is given.

    Returns
    -------
    The plotly figure, unless it is shown. The search box belongs to the page, not the figure.

    $examples.fit
    >>> st.tl.differential_expression(adata)
    >>> figure = st.pl.volcano_interactive(adata, "k1", show=False)
    >>> st.pl.volcano_interactive(adata, "k1", path="k1.html")  # doctest: +SKIP
    """
    plotly = import_extra("plotly.graph_objects", "plotly")
    if not isinstance(topic, str):
        raise ValueError(f"topic must be a single id or label, such as 'k1', got {topic!r}.")
    width = check_integer("width", width, minimum=100)
    height = check_integer("height", height, minimum=100)
    stored = read_de_table(adata, topic, key=key, de_key=de_key, contrast=contrast)
    (volcano,) = build_volcanoes(adata, stored, gene_symbols, y=y, ymin=ymin, ymax=ymax, xmax=xmax)
    title = volcano.title if title is None else title
    layout = _build_layout(volcano, y, title) | {"width": width, "height": height}
    figure = plotly.Figure(_build_traces(volcano, y), layout)

    script = files(__package__).joinpath("_gene_search.js").read_text(encoding="utf-8")
    if path is not None:
        Path(path).write_text(_render_page(figure, title, script), encoding="utf-8")
    if not (path is None if show is None else show):
        return figure
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        from IPython.display import display_html

        # plotly's own notebook output would drop the search box.
        source = html.escape(_render_page(figure, title, script))
        size = f'width="{width + 20}" height="{height + 50}" style="border: 0"'
        display_html(f'<iframe srcdoc="{source}" {size}></iframe>', raw=True)
    else:
        figure.show(config=_CONFIG, post_script=script)
    return None


def _render_page(figure: Figure, title: str, script: str) -> str:
    plot = figure.to_html(config=_CONFIG, post_script=script, full_html=False, div_id="volcano")
    head = f'<meta charset="utf-8"><title>{html.escape(title)}</title>'
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{plot}</body></html>\n'


def _escape_names(names: pd.Series) -> list[str]:
    return [name.translate(_ESCAPES) for name in names]


def _build_traces(volcano: Volcano, y: str) -> list[dict[str, Any]]:
    """Return one trace per lfsr class and cap, followed by one empty trace per legend entry."""
    columns = [column for column in _HOVER_LABELS if column in volcano.points]
    has_symbols = (volcano.points["label"] != volcano.points["gene"]).any()
    lines = ["<b>%{text}</b>", *(["%{hovertext}"] if has_symbols else [])]
    for index, column in enumerate(columns):
        lines.append(f"{_HOVER_LABELS[column]}: %{{customdata[{index}]:.3~g}}")
    traces: list[dict[str, Any]] = []
    for name, cap, genes in volcano.iterate_layers():
        cap_lines = [] if cap == "none" else [volcano.caps[cap].translate(_ESCAPES)]
        shape = {"symbol": f"triangle-{cap}", "size": 9} if cap_lines else {"size": 6}
        heights = genes["y"].to_numpy()
        traces.append(
            {
                "type": "scattergl",
                "mode": "markers",
                "x": genes["x"].to_numpy(),
                # plotly has no square-root axis, and places annotations on a log axis by their log.
                "y": np.sqrt(heights) if y == "z" else np.log10(heights),
                "text": _escape_names(genes["label"]),
                "hovertext": _escape_names(genes["gene"]),
                "customdata": genes[columns].to_numpy(dtype=np.float64),
                "hovertemplate": "<br>".join(lines + cap_lines) + "<extra></extra>",
                "marker": {"color": CLASS_COLORS[name], **shape},
                "legendgroup": name,
                "showlegend": False,
            }
        )
    for name, (cap, color) in build_legend([volcano]).items():
        marker = {"color": color, "size": 9}
        marker |= {} if cap == "none" else {"symbol": f"triangle-{cap}"}
        trace = {"type": "scatter", "mode": "markers", "x": [None], "y": [None], "marker": marker}
        traces.append(trace | {"name": name.translate(_ESCAPES), "legendgroup": name})
    return traces


def _build_layout(volcano: Volcano, y: str, title: str) -> dict[str, Any]:
    heights = volcano.points["y"]
    if y == "z":
        ticks = np.array(volcano.compute_sqrt_ticks())
        positions = np.sqrt(ticks)
    else:
        positions = np.arange(np.floor(np.log10(heights.min())), np.log10(heights.max()) + 1)
        ticks = 10**positions
    note = f"<br><sub>{volcano.note}</sub>" if volcano.note else ""
    return {
        "template": "simple_white",
        "title": {"text": title.translate(_ESCAPES) + note},
        "xaxis": {"title": {"text": volcano.x_label.translate(_ESCAPES)}},
        "yaxis": {
            "title": {"text": Y_LABELS[y]},
            "tickvals": positions.tolist(),
            "ticktext": [f"{tick:g}" for tick in ticks],
        },
        "legend": {"tracegroupgap": 0},
        "hoverlabel": {"bgcolor": "white"},
        "margin": {"t": 60},
    }
