"""The Axes of a plot: a new figure that is resized to fit its labels, or the caller's Axes."""

import sys
from collections.abc import Sequence
from math import ceil, sqrt
from pathlib import Path
from typing import Any, cast

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import font_manager, rc_context, rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from .._arguments import check_integer
from ._text import LINE_HEIGHT, get_font_size, get_literal_style, set_tick_labels, wrap_text

PlotResult = Axes | Figure | None

_PADDING = 0.06
_MAX_RASTER_PIXELS = 1.2e6
_MAX_LEGEND_ROWS = 17


class EditableTextFigure(Figure):
    """A figure that saves editable text to PDF and SVG, without changing rcParams."""

    def savefig(self, fname: Any, **options: Any) -> None:
        """Save with embedded fonts, and by default at most `_MAX_RASTER_PIXELS` in vector files."""
        # PdfPages embeds its fonts on closing, and the pages must agree with it on their type.
        if isinstance(fname, PdfPages):
            return super().savefig(fname, **options)  # type: ignore[arg-type]
        suffix = Path(fname).suffix[1:] if isinstance(fname, str | Path) else None
        if (options.get("format") or suffix or "").lower() in ("pdf", "svg"):
            max_dpi = sqrt(_MAX_RASTER_PIXELS / self.get_size_inches().prod())
            options.setdefault("dpi", np.clip(round(max_dpi), 72, 300))
        families = {family for text in self.findobj(Text) for family in text.get_fontfamily()}
        # matplotlib would embed other fonts as if they were TrueType, which readers may reject.
        font_type = 42 if all(map(_is_truetype, families)) else 3
        with rc_context({"pdf.fonttype": font_type, "svg.fonttype": "none"}):
            return super().savefig(fname, **options)


def _is_truetype(family: str) -> bool:
    """Return whether a font has TrueType outlines, for which its maxp table has version 1."""
    font = font_manager.get_font(font_manager.findfont(FontProperties(family=[family])))
    return (font.get_sfnt_table("maxp") or {"version": (0,)})["version"][0] == 1


def get_panel_size(n_panels: int = 1) -> tuple[float, float]:
    """Return a panel's data area in inches, proportional to ``rcParams["figure.figsize"]``."""
    fraction = 0.8 if n_panels == 1 else 0.55
    width, height = rcParams["figure.figsize"]
    min_size = 14 * rcParams["font.size"] / 72
    if n_panels > 1:
        width = height = min(width, height)
    return max(fraction * width, min_size), max(fraction * height, min_size)


def get_map_size(n_panels: int) -> tuple[float, float]:
    """Return the size in inches of a panel without ticks, scaled down above 12 panels."""
    width, height = get_panel_size(n_panels)
    scale = np.clip(sqrt(12 / n_panels), 0.45, 1)
    return scale * width, scale * height


class Canvas:
    """A grid of panels whose data areas are each `width` by `height` inches."""

    def __init__(
        self,
        ax: Axes | Sequence[Axes] | None,
        n_panels: int = 1,
        *,
        size: tuple[float, float] | None = None,
        ncols: int | None = None,
    ) -> None:
        self.owns_figure = ax is None
        self._is_laid_out = False
        if ncols is None:
            ncols = n_panels if n_panels <= 3 else ceil(sqrt(n_panels))
        self.ncols = min(check_integer("ncols", ncols), n_panels)
        if ax is None:
            self.width, self.height = size or get_panel_size(n_panels)
            layout = ConstrainedLayoutEngine(w_pad=_PADDING, h_pad=_PADDING, wspace=0, hspace=0)
            self.figure = plt.figure(FigureClass=EditableTextFigure, layout=layout)
            # Otherwise a PDF gets the images of a panel merged, at the resolution of the page.
            self.figure.suppressComposite = True
            grid = self.figure.add_gridspec(ceil(n_panels / self.ncols), self.ncols)
            self.axes = [self.figure.add_subplot(grid[index]) for index in range(n_panels)]
            for panel in self.axes:
                panel.spines[["top", "right"]].set_visible(False)
                panel.grid(visible=False)
        else:
            self.axes = list(np.ravel(np.asarray(ax, dtype=object)))
            if len(self.axes) != n_panels or not all(isinstance(item, Axes) for item in self.axes):
                raise ValueError(
                    f"This plot has {n_panels} panel(s), so ax must be that many matplotlib Axes, "
                    f"got {ax!r}. Pass {n_panels} Axes, select fewer panels, or set ax=None."
                )
            self.figure = cast(Figure, self.axes[0].get_figure(root=True))
            self._measure_panels()

    def _measure_panels(self) -> None:
        self.width, self.height = np.min([ax.bbox.size for ax in self.axes], 0) / self.figure.dpi

    def set_title(self, ax: Axes, text: str, *, above_ticks: bool = False) -> None:
        """Set the title of a panel, wrapped to the panel's width."""
        lines = wrap_text(text, get_font_size("axes.titlesize"), 0.95 * self.width)
        # An explicit y stops matplotlib from measuring the panel's decorations at each draw.
        ax.set_title(lines, y=None if above_ticks else 1, **get_literal_style(text))

    def set_axis_labels(self, x: str | None, y: str | None, *, ax: Axes | None = None) -> None:
        """Set the axis labels of `ax`, or by default of the bottom and left panels of the grid."""
        font_size = get_font_size("axes.labelsize")
        edges_only = self.owns_figure and ax is None
        for index, panel in enumerate([ax] if ax else self.axes):
            if x and (not edges_only or index + self.ncols >= len(self.axes)):
                panel.set_xlabel(wrap_text(x, font_size, self.width), **get_literal_style(x))
            if y and (not edges_only or index % self.ncols == 0):
                panel.set_ylabel(wrap_text(y, font_size, self.height), **get_literal_style(y))

    def set_row_labels(self, names: Sequence[str]) -> None:
        """Set one y tick label per name, top to bottom, resizing panels or the font to fit."""
        font_size = get_font_size("ytick.labelsize")
        if self.owns_figure:
            self.height = max(self.height, len(names) * LINE_HEIGHT * font_size / 72)
        font_size = min(font_size, 72 * self.height / len(names) / LINE_HEIGHT)
        for index, ax in enumerate(self.axes):
            ax.set_yticks([])
            if not self.owns_figure or index % self.ncols == 0:
                set_tick_labels(ax.yaxis, range(len(names)), names, font_size)
            ax.set_ylim(len(names) - 0.5, -0.5)

    def add_legend(
        self,
        handles: Sequence[Artist],
        names: Sequence[str],
        title: str | None = None,
        *,
        ax: Axes | None = None,
    ) -> None:
        """Add a legend to the right of `ax` or of all panels, in several columns if it is long."""
        n_rows = max(1, int(72 * self.height / (1.5 * get_font_size("legend.fontsize"))))
        options: dict[str, Any] = {
            "ncols": ceil(len(names) / max(n_rows, _MAX_LEGEND_ROWS if self.owns_figure else 6)),
            "title": title,
            "alignment": "left",
            "frameon": False,
            "handlelength": 1.2,
            "handletextpad": 0.5,
            "labelspacing": 0.3,
            "columnspacing": 1,
        }
        is_shared = self.owns_figure and len(self.axes) > 1 and ax is None
        if is_shared:
            legend = self.figure.legend(handles, names, loc="outside right upper", **options)
        else:
            legend = (ax or self.axes[-1]).legend(
                handles, names, loc="upper left", bbox_to_anchor=(1, 1), borderpad=0, **options
            )
        texts = [*legend.get_texts(), legend.get_title()]
        plt.setp(texts, **get_literal_style(*names, title or ""))
        if self.owns_figure and not is_shared:
            legend_height = legend.get_window_extent().height / self.figure.dpi
            self.height = max(self.height, legend_height + 0.1)

    def add_colorbar(self, ax: Axes | None, mappable: ScalarMappable, label: str = "") -> None:
        """Add a colour bar to the right of `ax`, by default of the top right panel."""
        ax = ax or self.axes[self.ncols - 1 if self.owns_figure else -1]
        if self.owns_figure:
            height = min(1, 2.5 / self.height)
            inset = ax.inset_axes((1 + 0.08 / self.width, 1 - height, 0.1 / self.width, height))
            bar = self.figure.colorbar(mappable, cax=inset)
        else:
            bar = self.figure.colorbar(mappable, ax=ax)
        bar.outline.set_visible(False)
        lines = wrap_text(label, get_font_size("axes.labelsize"), min(self.height, 2.5))
        bar.set_label(lines, **get_literal_style(label))

    def apply_layout(self) -> None:
        """Finalise the panel size. Call it after adding all artists outside the panels."""
        if self._is_laid_out:
            return
        self._is_laid_out = True
        figure = self.figure
        if not self.owns_figure:
            if (layout := figure.get_layout_engine()) is not None:
                layout.execute(figure)
            self._measure_panels()
            return
        size = np.array([self.width, self.height])
        figure.set_size_inches(size / self.axes[0].get_position().size)
        # The left, bottom, right and top margin of each grid cell, in inches.
        margins = np.zeros((ceil(len(self.axes) / self.ncols), self.ncols, 4))
        for index, ax in enumerate(self.axes):
            tight_bbox = ax.get_tightbbox(for_layout_only=True) or ax.bbox
            overhang = abs(tight_bbox.get_points() - ax.bbox.get_points()).ravel()
            margins[divmod(index, self.ncols)] = overhang / figure.dpi
        widths = margins.max(axis=0)[:, 0::2].sum(axis=1) + self.width + 2 * _PADDING
        heights = margins.max(axis=1)[:, 1::2].sum(axis=1) + self.height + 2 * _PADDING
        legend_width = sum(item.get_window_extent().width / figure.dpi for item in figure.legends)
        legend_width += 2 * _PADDING * bool(figure.legends)
        figure.set_size_inches(widths.sum() + legend_width, heights.sum())

    def show_or_return(self, show: bool | None) -> PlotResult:
        """Show the figure and return None, or return the single Axes or else the Figure."""
        if self.owns_figure:
            self.apply_layout()
        if show is None:
            # Importing scanpy is slow, and autoshow has its default until it is imported.
            show = "scanpy" not in sys.modules or sys.modules["scanpy"].settings.autoshow
        if show:
            plt.show()
            return None
        return self.axes[0] if len(self.axes) == 1 else self.figure
