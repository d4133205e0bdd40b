"""Annotate points with non-overlapping labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import textalloc
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from .._core.types import Floats
from ._canvas import Canvas
from ._plot_arguments import TEXT_COLOR
from ._text import get_font_size, get_literal_style

_DPI = 144
_OBSTACLE_PIXELS = 10
_LEADER_STYLE = {"arrowstyle": "-", "color": "#888888", "lw": 0.4, "shrinkA": 0, "shrinkB": 1}


def label_points(
    canvas: Canvas, ax: Axes, targets: Floats, names: Sequence[str], obstacles: Floats
) -> list[str]:
    """Annotate the points `targets` of a finished panel, avoiding `obstacles` where possible.

    Return the `names` that could not be positioned.
    """
    if not names:
        return []
    canvas.apply_layout()
    size = (canvas.width, canvas.height)
    font_size = 0.8 * get_font_size("font.size")
    pixel_size = _DPI * np.array(size)
    ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    to_axes = ax.transScale + ax.transLimits
    anchors = to_axes.transform(targets) * pixel_size
    # textalloc's run time grows with the number of points, and it redraws the whole figure. Pass it
    # one obstacle per occupied grid cell, and an empty figure of the panel's size.
    grid_cells = np.round(to_axes.transform(obstacles) * pixel_size / _OBSTACLE_PIXELS)
    occupied = np.unique(grid_cells[:, 0] + 1j * grid_cells[:, 1]) * _OBSTACLE_PIXELS
    proxy_figure = FigureCanvasAgg(Figure(size, dpi=_DPI)).figure
    proxy_figure.set_layout_engine("none")
    proxy_ax = proxy_figure.add_axes((0, 0, 1, 1))
    proxy_ax.set_axis_off()
    proxy_ax.set(xlim=(0, pixel_size[0]), ylim=(0, pixel_size[1]))
    style: dict[str, Any] = get_literal_style(*names) | {"ha": "center", "va": "center"}
    centers, leaders, *_ = textalloc.allocate(
        proxy_ax,
        anchors[:, 0],
        anchors[:, 1],
        list(names),
        x_scatter=occupied.real,
        y_scatter=occupied.imag,
        textsize=font_size,
        margin=0.03 / size[0],
        min_distance=0.06 / size[0],
        max_distance=max(0.3, 0.9 / size[0]),
        nbr_candidates=400,
        draw_lines=False,
        auto_ha=False,
        **style,
    )
    for name, point, anchor, center, leader in zip(
        names, targets, anchors, centers, leaders, strict=True
    ):
        if leader is not None:
            # An offset in points stays valid when the layout is recomputed.
            offset = (np.array(center[:2]) - anchor) * 72 / _DPI
            ax.annotate(
                name,
                tuple(point),
                tuple(offset),
                textcoords="offset points",
                fontsize=font_size,
                color=TEXT_COLOR,
                arrowprops=dict(_LEADER_STYLE),
                in_layout=False,
                **style,
            )
    return [name for name, leader in zip(names, leaders, strict=True) if leader is None]
