"""Axis ticks and topic labels of a Structure plot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from .._core.types import Floats
from ._canvas import Canvas
from ._plot_arguments import compute_luma
from ._smoothing import MAX_DISCRETE_VALUES
from ._text import get_font_size, get_literal_style, measure_widths


def set_value_ticks(canvas: Canvas, groups: list[Floats], starts: Floats, spans: Floats) -> None:
    """Set non-overlapping x ticks at the ranks of round numbers in each group's sorted values."""
    canvas.apply_layout()
    ax, font_size = canvas.axes[0], get_font_size("xtick.labelsize")
    cells_per_inch = ax.get_xlim()[1] / canvas.width
    positions: list[float] = []
    labels: list[str] = []
    previous_end = -np.inf
    for values, start, span in zip(groups, starts, spans, strict=True):
        ticks = np.unique(values)
        if len(ticks) > MAX_DISCRETE_VALUES:
            n_ticks = np.clip(int(2 * span / cells_per_inch), 2, 12)
            locator = MaxNLocator(n_ticks, steps=[1, 2, 5, 10])
            ticks = np.array([float(f"{x:.10g}") for x in locator.tick_values(ticks[0], ticks[-1])])
            ticks = ticks[(values[0] <= ticks) & (ticks <= values[-1])]
        ranks = (values.searchsorted(ticks, "left") + values.searchsorted(ticks, "right")) / 2
        for tick, position in zip(ticks, start + span * ranks / len(values), strict=True):
            label = f"{tick:g}"
            inches = measure_widths([label], font_size)[0] + font_size / 150
            half_width = inches / 2 * cells_per_inch
            if position - half_width >= previous_end:
                positions.append(position)
                labels.append(label)
                previous_end = position + half_width
    ax.set_xticks(positions, labels)


def label_topics(
    canvas: Canvas,
    blocks: list[Floats],
    starts: Floats,
    spans: Floats,
    labels: list[str],
    colors: Sequence[Any],
) -> None:
    """Draw each topic's label, horizontal or vertical, where its band is thick enough."""
    canvas.apply_layout()
    ax, font_size = canvas.axes[0], 0.7 * get_font_size("font.size")
    units_per_inch = np.array([ax.get_xlim()[1] / canvas.width, 1 / canvas.height])
    tops = [np.cumsum(block[:, ::-1], axis=1)[:, ::-1] for block in blocks]
    occupied: list[Bbox] = []
    for topic, label in enumerate(labels):
        extent = np.array([measure_widths([label], font_size)[0] + 0.03, 1.1 * font_size / 72])
        candidates = []
        for rotation, size in ((0, extent * units_per_inch), (90, extent[::-1] * units_per_inch)):
            thickness, x, y = max(
                _find_thickest(top[:, topic] - block[:, topic], top[:, topic], start, span, size[0])
                for top, block, start, span in zip(tops, blocks, starts, spans, strict=True)
            )
            box = Bbox([(x, y) - size / 2, (x, y) + size / 2])
            if thickness >= size[1] and not box.count_overlaps(occupied):
                # Prefer horizontal text unless its band is much thinner.
                candidates.append((thickness * (0.6 if rotation else 1), rotation, x, y, box))
        if candidates:
            _, rotation, x, y, box = max(candidates)
            occupied.append(box)
            ax.text(
                x,
                y,
                label,
                color="white" if compute_luma(colors[topic]) < 0.5 else "black",
                fontsize=font_size,
                rotation=rotation,
                ha="center",
                va="center",
                # An opaque background keeps the label readable over outlying cells.
                bbox={"facecolor": colors[topic], "linewidth": 0, "pad": 0.4},
                in_layout=False,
                **get_literal_style(label),
            )


def _find_thickest(
    bottoms: Floats, tops: Floats, start: float, span: float, width: float
) -> tuple[float, float, float]:
    """Return the mean thickness and the centre (x, y) of a band's thickest window of `width`."""
    n_bars = int(np.ceil(width / span * len(tops)))
    if n_bars > len(tops):
        return 0, 0, 0
    totals = np.cumsum(np.pad([bottoms, tops], ((0, 0), (1, 0))), axis=1)
    low, high = (totals[:, n_bars:] - totals[:, :-n_bars]) / n_bars
    best = int(np.argmax(high - low))
    center_x = start + span * (best + n_bars / 2) / len(tops)
    return high[best] - low[best], center_x, (low + high)[best] / 2
