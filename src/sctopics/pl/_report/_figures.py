"""Draw the report's figures, and encode them as embedded images."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from .._embedding import embedding
from .._layers import create_topic_layers
from .._markers import MarkerRenderer
from .._select_n_topics import select_n_topics
from .._spatial import spatial
from .._structure import structure
from .._trend import trend
from ._report_data import ReportData

# An inch is 96 CSS pixels, and high-density screens have up to twice as many device pixels.
_CSS_DPI = 96
_IMAGE_DPI = 160
# Limits the file size, summed over all topics.
_MAX_TILES = 240
_MAX_TILES_PER_TOPIC = 12
_MAX_OVERVIEW_SECTIONS = 48
_MAX_STRUCTURE_CELLS = 2000


class EmbeddedImage(NamedTuple):
    """An image as a data URL, its size in CSS pixels, and its caption."""

    url: str
    width: int
    height: int
    caption: str


@contextmanager
def use_report_style() -> Iterator[None]:
    """Use fixed rcParams and non-interactive mode, and close the new figures on exit."""
    existing_figures = set(plt.get_fignums())
    style: dict[str, Any] = {"font.size": 9, "axes.titlesize": 10, "figure.figsize": (7.2, 4.4)}
    # The user's fonts remain as fallbacks for other scripts.
    style["font.family"] = ["DejaVu Sans", *plt.rcParams["font.family"]]
    try:
        with plt.ioff(), plt.style.context(["default", style]):
            yield
    finally:
        for number in set(plt.get_fignums()) - existing_figures:
            plt.close(number)


def encode_plot(plot: Any, caption: str) -> EmbeddedImage:
    """Encode the figure of `plot` (an Axes or a Figure) as WebP, and close it."""
    figure, buffer = plot.figure, BytesIO()
    size = figure.get_size_inches()
    # WebP allows at most 16,383 pixels per side.
    dpi = min(_IMAGE_DPI, 8000 / size.max())
    # With a layout engine, savefig would draw the figure twice.
    if (layout := figure.get_layout_engine()) is not None:
        layout.execute(figure)
        figure.set_layout_engine(None)
    figure.savefig(buffer, format="webp", dpi=dpi, pil_kwargs={"quality": 88, "method": 2})
    plt.close(figure)
    url = f"data:image/webp;base64,{b64encode(buffer.getvalue()).decode()}"
    width, height = (_CSS_DPI * size).round().astype(int).tolist()
    return EmbeddedImage(url, width, height, caption)


def draw_overview(data: ReportData) -> dict[str, Any]:
    """Draw the figures that show all topics together."""
    adata, n_sections = data.adata, len(data.sections)
    options: dict[str, Any] = {"key": data.key, "show": False}
    structures, maps, selection = [], [], None
    columns: Sequence[str | None] = [*data.groupings][:2] or [None]
    subset = f"{_MAX_STRUCTURE_CELLS:,} random" if data.n_cells > _MAX_STRUCTURE_CELLS else "the"
    for column in columns:
        caption = f"Each bar is one of {subset} {data.unit}, divided by its topics"
        caption += "." if column is None else f", and grouped by {column}."
        plot = structure(adata, column, n_cells=_MAX_STRUCTURE_CELLS, **options)
        structures.append(encode_plot(plot, caption))
    if data.selection is not None:
        caption = "How well each number of topics predicts held-out counts, and how stable it is."
        selection = encode_plot(select_n_topics(adata, **options), caption)
    if data.along is not None:
        caption = f"The mean proportions along {data.along}, each with {data.band_description}."
        plot = trend(adata, data.along, sample_key=data.sample_key, **options)
        maps.append(encode_plot(plot, caption))
    options["basis"] = data.basis
    with plt.rc_context({"figure.figsize": (3.6, 3.6)} if n_sections > 1 else {}):
        if data.sections:
            options |= {"library_key": data.library_key, "ncols": 4}
            names = [section.name for section in data.sections[:_MAX_OVERVIEW_SECTIONS]]
            caption = "Each spot in the colour of its largest topic"
            caption += f", in the first {len(names)} sections." if len(names) < n_sections else "."
            plot = spatial(adata, kind="main", sections=names, **options)
            maps.append(encode_plot(plot, caption))
        if data.basis is not None and data.groupings and n_sections <= _MAX_OVERVIEW_SECTIONS:
            plot = embedding(adata, color=columns[0], title="", **options)
            maps.append(encode_plot(plot, f"The {data.unit} by {columns[0]}."))
    return {"structures": structures, "maps": maps, "selection": selection}


class SectionTiles(NamedTuple):
    """One topic's image of each section, and the colour scale from 0 to `vmax`."""

    images: list[EmbeddedImage]
    colours: list[str]
    vmax: float


def draw_section_tiles(data: ReportData) -> list[SectionTiles]:
    """Draw each topic in the sections with its highest mean proportions, one image per section."""
    fit, sections = data.fit, data.sections
    layers = create_topic_layers(fit, fit.get_topic_indices(None))
    n_tiles = min(len(sections), _MAX_TILES_PER_TOPIC, max(2, _MAX_TILES // len(layers)))
    means = [np.nan_to_num(fit.proportions[section.cells]).mean(axis=0) for section in sections]
    section_ranks = np.argsort(np.argsort(-np.array(means), axis=0, kind="stable"), axis=0)
    extent = np.ptp(sections[0].window, axis=0)
    width, height = extent / extent.max() * max(1.3, 3.6 / n_tiles**0.5)
    images: list[list[EmbeddedImage]] = [[] for _ in layers]
    for section, ranks in zip(sections, section_ranks, strict=True):
        ax = Figure((width, height)).add_axes((0, 0, 1, 1), aspect="equal")
        ax.set_axis_off()
        markers = MarkerRenderer(section, (width, height), n_dots=len(section.cells), n_panels=1)
        for topic in np.flatnonzero(ranks < n_tiles):
            markers.draw(ax, layers[topic])
            ax.set(xlim=section.window[:, 0], ylim=section.window[:, 1])
            images[topic].append(encode_plot(ax, section.name))
            for artist in (*ax.collections, *ax.images):
                artist.remove()
    mappable = layers[0].mappable
    colours = list(map(to_hex, mappable.cmap(np.linspace(0, 1, 8))))
    return [SectionTiles(topic_images, colours, mappable.get_clim()[1]) for topic_images in images]
