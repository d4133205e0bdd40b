"""Topic proportions at spatial coordinates."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import Colormap

from .._arguments import check_choice, check_number
from .._core.progress import logger
from .._core.types import Floats
from .._docstrings import fill_docstring
from .._store import read_fit
from ._basis import read_basis
from ._canvas import Canvas, PlotResult
from ._layers import create_group_layer, create_topic_layers
from ._pies import MIN_SLICE_FRACTION, bin_pies, draw_pies
from ._plot_arguments import GREY, Palette, get_nonempty_mask, select_topics
from ._section_grid import create_section_grid, draw_on_sections
from ._tissue import Section, read_sections

# In inches. The slices of a smaller pie are not visible even in a magnified PDF.
_MIN_PIE_DIAMETER = 2 / 72
# Limits per figure, for a drawing time of about 2 s and a PDF under 2 MB (benchmarks/plots.py).
_MAX_SLICES = 60_000
_N_BINNED_SLICES = 25_000


@fill_docstring
def spatial(
    adata: AnnData,
    *,
    library_key: str | None = None,
    topics: str | Sequence[str] | None = None,
    kind: Literal["proportion", "pie", "main"] = "proportion",
    key: str = "topics",
    sections: str | Sequence[str] | None = None,
    basis: str = "spatial",
    image: bool | str = True,
    size: float = 1,
    alpha: float = 1,
    cmap: str | Colormap | None = None,
    vmax: float | None = None,
    palette: Palette = None,
    ncols: int | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
) -> PlotResult:
    """Draw the topics on each section of a tissue.

    All panels share their length and colour scales. As in an image, y increases downwards. Spots
    without counts are left out.

    Parameters
    ----------
    adata
        Holds a fit and each spot's position. Images and the spots' diameter are read from
        ``uns["spatial"]``, where scanpy and squidpy store them.
    library_key
        The column of ``obs`` that names each spot's section. By default the column with the keys
        of ``uns["spatial"]``, SpatialData's ``region_key``, columns whose groups are overlaid in
        space, or a column with a name such as ``section``, ``library_id`` or ``sample``.
    $topics
    kind
        ``"proportion"`` draws a row of panels per section, with a panel per topic. The other two
        draw one panel per section: ``"pie"`` with a pie for each spot, and ``"main"`` with each
        spot in the colour of its largest topic. There, topics that are not shown are grey.
        Where pies would be too small or too many, each is the mean of neighbouring spots.
    $key
    sections
        The sections to show. By default all.
    basis
        The key of ``obsm`` that holds x and y.
    image
        Whether to draw the sections' images, or which: ``"hires"``, ``"lowres"`` or another key.
    size, alpha
        A multiplier of the spot diameter, and the opacity. Lower values show more of the image.
    cmap, vmax
        The colour map, and its upper limit (by default the largest proportion shown).
    palette
        For pies and main topics, a colour for each topic shown, or a dict from topics to colours.
    $ncols
    ax
        Where to draw: one Axes per panel, section by section.
    $show

    $returns.panels

    $examples.import
    >>> import numpy as np
    >>> adata = st.datasets.simulate_toy(400, 20, 3)
    >>> adata.obsm["spatial"] = np.column_stack(np.divmod(np.arange(400), 20))
    >>> figure = st.pl.spatial(adata, key="truth", show=False)
    >>> ax = st.pl.spatial(adata, kind="pie", key="truth", show=False)
    """
    check_choice("kind", kind, ("proportion", "pie", "main"))
    size = check_number("size", size, high=100)
    alpha = check_number("alpha", alpha, high=1, closed=True)
    vmax = None if vmax is None else check_number("vmax", vmax)
    fit = read_fit(adata, key)
    positions, names, colors = select_topics(fit, topics, palette)
    has_counts = get_nonempty_mask(fit)
    coordinates = read_basis(adata, basis, (0, 1), key).coordinates
    tissue = read_sections(adata, coordinates, library_key=library_key, names=sections, image=image)
    if kind == "pie":
        # Enlarge pies until they touch.
        tissue = [part._replace(diameter=part.spacing or part.diameter) for part in tissue]
    tissue = [section.replace_diameter(size * section.diameter) for section in tissue]

    if kind == "proportion":
        if cmap is None and any(section.image is not None for section in tissue):
            # The default colour map has too little contrast with an H&E stain.
            cmap = "viridis"
        layers = create_topic_layers(fit, positions, cmap=cmap, vmax=vmax)
        canvas = create_section_grid(tissue, names, ax, ncols)
        draw_on_sections(canvas, tissue, layers, alpha)
        layers[0].add_color_key(canvas, None, "Proportion")
        return canvas.show_or_return(show)

    if len(positions) < len(fit.ids):
        names, colors = [*names, "Other topics"], [*colors, GREY]
    group_codes = np.full(len(fit.ids), len(positions))
    group_codes[positions] = range(len(positions))
    main_codes = np.where(has_counts, group_codes[fit.proportions.argmax(axis=1)], np.nan)
    layer = create_group_layer("", main_codes, names, colors)
    panel_scale = 1.35 if kind == "pie" else 1
    canvas = create_section_grid(tissue, [""], ax, ncols, panel_scale)
    if kind == "main":
        draw_on_sections(canvas, tissue, [layer], alpha)
    else:
        colors = [(color, alpha) for color in colors]
        proportions = fit.proportions @ np.eye(len(names))[group_codes]
        _draw_pies(canvas, tissue, proportions, colors)
    layer.add_color_key(canvas, None)
    return canvas.show_or_return(show)


def _draw_pies(canvas: Canvas, tissue: list[Section], values: Floats, colors: list[Any]) -> None:
    """Draw `values` (cells x colors) as one pie per spot, or per bin if there are too many."""
    n_slices = sum((values[section.cells] >= MIN_SLICE_FRACTION).sum() for section in tissue)
    min_fraction = _MIN_PIE_DIAMETER / canvas.width
    is_too_small = any(section.diameter < min_fraction * section.width for section in tissue)
    is_binned = n_slices > _MAX_SLICES or is_too_small
    if is_binned:
        logger.info(
            "There are too many spots for one pie each, so each pie is the mean of adjacent spots. "
            "To see every spot, select fewer sections or spots, or use kind='main'."
        )
    for ax, section in zip(canvas.axes, tissue, strict=True):
        has_counts, diameter = ~np.isnan(values[section.cells, 0]), section.diameter
        points, proportions = section.points[has_counts], values[section.cells[has_counts]]
        if is_binned and len(points):
            n_pies = _N_BINNED_SLICES / len(tissue) / len(colors)
            min_bin_size = np.sqrt(np.ptp(section.window, axis=0).prod() / n_pies)
            diameter = max(diameter, min_bin_size, 3 * min_fraction * section.width)
            points, proportions = bin_pies(points, proportions, diameter)
        draw_pies(ax, points, proportions, diameter, colors)
