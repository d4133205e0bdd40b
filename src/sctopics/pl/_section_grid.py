"""A grid of panels that show tissue sections to scale, over their images."""

from collections.abc import Sequence
from itertools import batched
from math import sqrt

import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from .._arguments import format_names
from ._canvas import Canvas, get_map_size
from ._layers import Layer
from ._markers import MarkerRenderer
from ._text import get_font_size, get_literal_style, wrap_text
from ._tissue import Section

_MAX_PANELS = 600
# The limit per figure. A pixel of a stained section takes about half a byte in a PDF.
_MAX_IMAGE_PIXELS = 8e5
_N_IMAGE_COLORS = 32


def create_section_grid(
    sections: list[Section],
    titles: list[str],
    ax: Axes | Sequence[Axes] | None,
    ncols: int | None,
    panel_scale: float = 1,
) -> Canvas:
    """Return a canvas that has, for each section in turn, one empty panel per title."""
    n_panels = len(sections) * len(titles)
    if n_panels > _MAX_PANELS:
        raise ValueError(
            f"{len(sections)} sections of {len(titles)} panels each exceed the limit of "
            f"{_MAX_PANELS} panels. Select fewer topics or sections, or use pl.spatial with "
            "kind='main'."
        )
    if ax is not None and len(sections) > 1 and np.size(np.asarray(ax, dtype=object)) != n_panels:
        raise ValueError(
            f"Each of the sections {format_names(section.name for section in sections)} has "
            f"{len(titles)} panel(s), so ax must be {n_panels} Axes. Pass that many, or select one "
            "section."
        )
    is_table = len(sections) > 1 and len(titles) > 1 and ncols is None
    extent = abs(np.diff(sections[0].window, axis=0)[0])
    width, height = panel_scale * extent * sqrt(np.prod(get_map_size(n_panels)) / extent.prod())
    canvas = Canvas(ax, n_panels, size=(width, height), ncols=len(titles) if is_table else ncols)
    is_table &= canvas.owns_figure
    # The caller's Axes may have another aspect ratio than the tissue.
    scale = min(canvas.width / width, canvas.height / height)
    canvas.width, canvas.height = scale * width, scale * height
    rows = list(batched(canvas.axes, len(titles), strict=True))
    for section, row in zip(sections, rows, strict=True):
        image = _crop_image(section, _MAX_IMAGE_PIXELS / n_panels)
        for panel, title in zip(row, titles, strict=True):
            if image is not None:
                panel.imshow(image[0], extent=image[1], origin="upper", interpolation="none")
            panel.set(xlim=section.window[:, 0], ylim=section.window[:, 1], aspect="equal")
            panel.set_axis_off()
            if not is_table:
                name = section.name if len(sections) > 1 else ""
                canvas.set_title(panel, ": ".join(filter(None, (name, title))))
            elif row is rows[0]:
                canvas.set_title(panel, title)
        if is_table:
            font_size = get_font_size("axes.titlesize")
            style = get_literal_style(section.name)
            style |= {"ha": "right", "va": "center", "fontsize": font_size}
            text = wrap_text(section.name, font_size, 1.5)
            row[0].text(-0.02, 0.5, text, transform=row[0].transAxes, **style)
    return canvas


def draw_on_sections(
    canvas: Canvas, sections: list[Section], layers: list[Layer], alpha: float | None
) -> None:
    """Draw each section's spots, once for each layer."""
    n_dots = len(layers) * sum(len(section.cells) for section in sections)
    size = (canvas.width, canvas.height)
    for section, row in zip(sections, batched(canvas.axes, len(layers), strict=True), strict=True):
        renderer = MarkerRenderer(section, size, n_dots=n_dots, n_panels=len(canvas.axes))
        for ax, layer in zip(row, layers, strict=True):
            renderer.draw(ax, layer, alpha)


def _crop_image(section: Section, n_pixels: float) -> tuple[np.ndarray, tuple] | None:
    """Return the image within the window, downsampled to `n_pixels`, and its extent; or None."""
    if section.image is None:
        return None
    image = np.asarray(section.image)
    corners = np.sort(section.window * section.pixels_per_unit, axis=0).round().astype(int)
    (left, top), (right, bottom) = np.clip(corners, 0, image.shape[1::-1])
    image = image[top:bottom, left:right]
    if not image.size:
        return None
    if image.dtype != np.uint8:
        # matplotlib reads PNG files as floats in [0, 1], and microscopes write 16-bit integers.
        image = (np.clip(image / max(1, image.max()), 0, 1) * 255).astype(np.uint8)
    pil_image = Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image).convert("RGB")
    scale = sqrt(n_pixels / (pil_image.width * pil_image.height))
    pil_image.thumbnail((max(1, scale * pil_image.width), max(1, scale * pil_image.height)))
    # A PDF stores an image of few colours in a third of the bytes.
    pil_image = pil_image.quantize(_N_IMAGE_COLORS, Image.Quantize.FASTOCTREE).convert("RGB")
    x0, x1, y0, y1 = np.array([left, right, bottom, top]) / section.pixels_per_unit
    return np.asarray(pil_image), (x0, x1, y0, y1)
