"""Cells in an embedding, coloured by topic or by a column of obs."""

import re
from collections.abc import Sequence
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._core.types import Floats
from .._docstrings import fill_docstring
from .._store import read_fit
from ._basis import is_spatial, read_basis
from ._canvas import Canvas, PlotResult, get_map_size
from ._layers import Layer, create_column_layer, create_group_layer, create_topic_layers
from ._plot_arguments import GREY, resolve_titles
from ._section_grid import create_section_grid, draw_on_sections
from ._text import get_literal_style
from ._tissue import Section, read_sections


@fill_docstring
def embedding(
    adata: AnnData,
    basis: str = "umap",
    *,
    key: str = "topics",
    topics: str | Sequence[str] | None = None,
    color: str | Sequence[str] | None = None,
    dimensions: tuple[int, int] = (0, 1),
    library_key: str | None = None,
    title: str | Sequence[str] | None = None,
    ncols: int | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    **options: Any,
) -> PlotResult:
    """Draw the cells in an embedding, with one panel per topic or per column of ``obs``.

    All topics share one colour scale. Cells without a value are left out. Where there are very
    many cells, those that overlap are averaged. The basis ``"spatial"`` is drawn as in
    :func:`spatial`: to scale, and with separate panels for each section.

    Parameters
    ----------
    adata
        Holds a fit and an embedding.
    basis
        Any key of ``obsm``, with or without ``X_``. ``"umap"`` selects scanpy's UMAP if present,
        and otherwise that of :func:`sctopics.tl.embed`, whose full name is ``"topics_umap"``.
    $key
    topics
        The topics to show. By default all, or none if `color` is given.
    color
        Columns of ``obs`` to colour by. An empty list draws the cells in grey.
    $dimensions
    library_key
        For positions in a tissue, the column of ``obs`` that names the sections, as in
        :func:`spatial`.
    title
        One title per topic and column.
    $ncols, $ax.panels, $show
    **options
        Arguments of :func:`scanpy.pl.embedding`. With any except ``size``, ``alpha``, ``cmap``,
        ``vmin``, ``vmax`` and ``frameon``, such as ``palette`` or ``add_outline``, scanpy draws one
        marker per cell, which is slower.

    $returns.panels

    $examples.fit
    >>> st.tl.embed(adata, "pca")
    >>> figure = st.pl.embedding(adata, "topics_pca", show=False)
    >>> ax = st.pl.embedding(adata, "topics_pca", color="bulk_labels", show=False)
    """
    if "color_map" in options:
        options["cmap"] = options.pop("color_map")
    scale: dict[str, Any] = {name: _pop_number(options, name) for name in ("vmin", "vmax")}
    scale["cmap"] = options.pop("cmap", None)
    size, alpha = _pop_number(options, "size"), _pop_number(options, "alpha")
    has_frame = options.pop("frameon", None) in (None, True)
    layers = []
    if topics is not None or color is None:
        fit = read_fit(adata, key)
        layers = create_topic_layers(fit, fit.get_topic_indices(topics), **scale)
    n_topics = len(layers)
    columns = [color] if isinstance(color, str) else [] if color is None else color
    layers += [create_column_layer(adata, column, **scale) for column in columns]
    for limit in ("vmin", "vmax"):
        if isinstance(options.get(limit), str) and re.fullmatch(r"p\d+(\.\d*)?", options[limit]):
            percent = float(options.pop(limit)[1:])
            layers = [layer.replace_limit(limit, percent) for layer in layers]
    is_uncolored = not layers
    layers = layers or [create_group_layer("", np.zeros(adata.n_obs), [""], [GREY])]
    titles = resolve_titles(title, [layer.title for layer in layers])
    coordinates, x_label, y_label = read_basis(adata, basis, dimensions, key)

    is_tissue = is_spatial(basis) or library_key is not None
    if is_tissue:
        sections = read_sections(adata, coordinates, library_key=library_key)
        canvas = create_section_grid(sections, titles, ax, ncols)
    else:
        sections = [_create_single_section(coordinates)]
        canvas = Canvas(ax, len(layers), size=get_map_size(len(layers)), ncols=ncols)
        size = size or np.clip(10_000 * canvas.width * canvas.height / len(coordinates), 3, 80)
    if size is not None:
        # scanpy's convention: the marker diameter in points is sqrt(size) / 2.
        inches = np.sqrt(size) / 2 / 72
        sections = [part.replace_diameter(inches * part.width / canvas.width) for part in sections]
    legend_loc = options.pop("legend_loc", "right margin")
    colorbar_loc = options.pop("colorbar_loc", "right")
    if legend_loc == "on data":
        options["legend_loc"] = legend_loc
    if options:
        options |= {} if alpha is None else {"alpha": alpha}
        layers = [
            _draw_with_scanpy(canvas, panel, section, layer, options)
            for panel, (section, layer) in zip(canvas.axes, product(sections, layers), strict=True)
        ][-len(layers) :]
    else:
        draw_on_sections(canvas, sections, layers, alpha)

    if not is_tissue:
        for panel, name in zip(canvas.axes, titles, strict=True):
            panel.set(xlim=sections[0].window[:, 0], ylim=sections[0].window[:, 1])
            panel.set(xticks=[], yticks=[], frame_on=has_frame)
            canvas.set_title(panel, name)
        if has_frame:
            canvas.set_axis_labels(x_label, y_label)
    # Limits such as vmax="p99" give each topic a separate colour scale.
    limits = {layer.mappable.get_clim() for layer in layers}
    is_shared = n_topics == len(layers) and len(limits) == 1
    panels = [None] if is_shared or len(layers) == 1 else canvas.axes
    for anchor, layer in zip(panels, layers, strict=False):
        location = legend_loc if layer.groups else colorbar_loc
        is_hidden = location in (None, "none", "on data")
        if not (is_uncolored or is_hidden):
            layer.add_color_key(canvas, anchor, "Proportion" if is_shared else "")
    return canvas.show_or_return(show)


def _pop_number(options: dict[str, Any], name: str) -> float | None:
    return options.pop(name) if isinstance(options.get(name), Real) else None


def _create_single_section(coordinates: Floats) -> Section:
    """Return all cells with coordinates as one section, with a 4% margin on each axis."""
    cells = np.flatnonzero(~np.isnan(coordinates[:, 0]))
    low, high = coordinates[cells].min(axis=0), coordinates[cells].max(axis=0)
    margin = np.where(high > low, 0.04 * (high - low), 1)
    return Section("", cells, coordinates[cells], np.nan, np.array([low - margin, high + margin]))


def _draw_with_scanpy(
    canvas: Canvas, ax: Axes, section: Section, layer: Layer, options: dict[str, Any]
) -> Layer:
    """Draw one panel with scanpy, and return `layer` with the colours that `options` selected."""
    import scanpy as sc

    # scanpy modifies the colours and categories of its input, so pass a temporary AnnData.
    values = layer.values[section.cells]
    adata = AnnData(obs=pd.DataFrame({"value": values}, np.arange(len(values)).astype(str)))
    adata.obsm["X_basis"] = section.points
    diameter = 72 * section.diameter * canvas.width / section.width
    # Disable scanpy's legend, which omits labels that start with "_", and its colour bar.
    style: dict[str, Any] = {"size": (2 * diameter) ** 2, "legend_loc": None, "colorbar_loc": None}
    if layer.groups:
        adata.obs["value"] = pd.Categorical.from_codes(values.astype(int), pd.Index(layer.groups))
        style["palette"] = list(map(tuple, layer.mappable.to_rgba(np.arange(len(layer.groups)))))
    else:
        style |= {"cmap": layer.mappable.cmap, "na_color": "none"}
        if "norm" not in options:
            style["vmin"], style["vmax"] = layer.mappable.get_clim()
    for name in options.keys() & {"size", "s", "mask_obs"}:
        if np.shape(options[name]) == layer.values.shape:
            options = options | {name: np.asarray(options[name])[section.cells]}
    n_collections, title = len(ax.collections), ax.get_title()
    # Unlike sc.pl.embedding, this name exists under every scanpy preset.
    sc.pl.legacy.embedding(adata, "basis", color="value", ax=ax, show=False, **(style | options))
    for collection in ax.collections[n_collections:]:
        collection.set_rasterized(True)
    ax.set(xlabel="", ylabel="", xlim=section.window[:, 0], ylim=section.window[:, 1])
    canvas.set_title(ax, title)
    if not layer.groups:
        return layer._replace(mappable=ax.collections[-1])
    for text in ax.texts:
        text.set(**get_literal_style(*layer.groups))
    return create_group_layer(layer.title, layer.values, layer.groups, adata.uns["value_colors"])
