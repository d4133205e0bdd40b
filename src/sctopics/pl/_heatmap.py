"""Draw a DataFrame as a heat map with labelled rows and columns."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from .._core.types import Integers
from ._canvas import Canvas
from ._plot_arguments import TEXT_COLOR
from ._text import LINE_HEIGHT, get_font_size, set_tick_labels

_MAX_LABELS = 300
#: The side length of a heat map cell, in lines of text.
_CELL_SIZE = 1.3


def draw_heatmap(
    values: pd.DataFrame, label: str, ax: Axes | None, *, vmax: float, cell_width: float = 0
) -> Canvas:
    """Draw `values` on a scale from 0 to `vmax`. Cells are at least `cell_width` inches wide."""
    if max(values.shape) > _MAX_LABELS:
        raise ValueError(
            f"The heat map has {max(values.shape):,} rows or columns, and the limit is "
            f"{_MAX_LABELS}. Select fewer, or read the table with the function of the same name in "
            "sctopics.get."
        )
    font_size = get_font_size("xtick.labelsize")
    cell_size = _CELL_SIZE * LINE_HEIGHT * font_size / 72
    width, height = max(cell_size, cell_width) * values.shape[1], cell_size * len(values)
    # The minimum size that fits the colour bar and its label.
    min_size = 16 * font_size / 72
    canvas = Canvas(ax, size=(max(width, min_size), max(height, min_size)))
    panel, names = canvas.axes[0], values.columns.astype(str).tolist()
    image = panel.imshow(values.to_numpy(float), "Blues", vmin=0, vmax=vmax, aspect="auto")
    canvas.set_row_labels(values.index.astype(str).tolist())
    font_size = min(font_size, 72 * canvas.width / len(names) / LINE_HEIGHT)
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    set_tick_labels(panel.xaxis, range(len(names)), names, font_size, **rotation)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    canvas.add_colorbar(panel, image, label)
    return canvas


def mark_cells(canvas: Canvas, rows: Integers, columns: Integers) -> None:
    """Add a marker, visible on light and dark colours, to the cells at `rows` and `columns`."""
    canvas.axes[0].scatter(columns, rows, s=22, c="white", edgecolors=TEXT_COLOR, linewidths=0.7)
