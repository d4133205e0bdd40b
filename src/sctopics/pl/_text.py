"""Render user-supplied labels literally, and measure and wrap them."""

from collections.abc import Iterable, Sequence
from textwrap import fill
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.axis import Axis
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

#: The height of a line of text, as a multiple of the font size.
LINE_HEIGHT = 1.35
# The usual CJK fonts of Linux, macOS and Windows, and the first code point that needs them.
_CJK_FAMILIES = ("Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")
_FIRST_CJK_CHARACTER = "\u2e80"


def get_literal_style(*labels: str) -> dict[str, Any]:
    """Return Text properties that disable mathtext and TeX, with fallback fonts for `labels`."""
    text, families = "".join(labels), list(rcParams["font.family"])
    if not text.isascii():
        # matplotlib takes each glyph from the first family that has it, and bundles DejaVu Sans.
        families.append("DejaVu Sans")
        if max(text) >= _FIRST_CJK_CHARACTER:
            families += sorted(set(_CJK_FAMILIES).intersection(font_manager.get_font_names()))
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def set_tick_labels(
    axis: Axis, positions: Any, labels: Sequence[str], font_size: float, **style: Any
) -> None:
    """Set ticks at `positions`, with `labels` rendered literally."""
    axis.set_ticks(positions, labels, fontsize=font_size, **style, **get_literal_style(*labels))


def get_font_size(rc_key: Any) -> float:
    """Return a font size of rcParams, such as "xtick.labelsize", in points."""
    return FontProperties(size=rcParams[rc_key]).get_size_in_points()


def measure_widths(labels: Iterable[str], font_size: float) -> list[float]:
    """Return the width of each label in inches, at `font_size` points."""

    def measure_line(line: str) -> float:
        font = FontProperties(family=get_literal_style(line)["fontfamily"], size=font_size)
        return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] / 72

    return [max(map(measure_line, label.split("\n"))) for label in labels]


def wrap_text(label: str, font_size: float, max_width: float) -> str:
    """Insert line breaks so that no line of `label` is wider than `max_width` inches."""
    wrapped_label, n_columns = label, len(label)
    while n_columns > 1 and (width := measure_widths([wrapped_label], font_size)[0]) > max_width:
        n_columns = max(1, min(n_columns - 1, int(n_columns * max_width / width)))
        wrapped_label = fill(label, n_columns)
    return wrapped_label
