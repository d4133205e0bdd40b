"""The data of a volcano plot, shared by the static and the interactive version."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from .._arguments import check_choice, check_number, format_names
from .._store import get_gene_labels
from ..get._differential_expression import StoredDEResult, mask_significant
from ._plot_arguments import GREY, SLATE, TEXT_COLOR

_LFSR_BOUNDS = (0.001, 0.01, 0.05)
#: The colour of each lfsr class. Lightness is monotone, for readers with colour-blindness.
CLASS_COLORS = {
    "lfsr < 0.001": "#3b0f70",
    "lfsr < 0.01": "#c43c75",
    "lfsr < 0.05": "#fca35e",
    "lfsr ≥ 0.05": GREY,
    "no lfsr": SLATE,
}
#: The marker for each direction in which a point is clipped to an axis limit.
MARKERS = {"none": "o", "up": "^", "down": "v", "left": "<", "right": ">"}
Y_LABELS = {"z": "|z-score|", "null_rate": "Mean expression"}
_MIN_RATE = 1e-6


class Volcano(NamedTuple):
    """The points and annotations of one topic's panel."""

    title: str
    x_label: str
    #: The tested genes, with the additional columns label, x, y, class and cap (a key of MARKERS).
    points: pd.DataFrame
    #: The legend label of each clipping direction that occurs.
    caps: dict[str, str]
    #: Why genes were not tested or none is significant; otherwise empty.
    note: str

    def iterate_layers(self) -> Iterator[tuple[str, str, pd.DataFrame]]:
        """Yield (class, cap, genes) in drawing order, with the most significant genes last."""
        grouped = self.points.groupby(["class", "cap"], observed=True)
        for (name, cap), genes in reversed(list(grouped)):
            yield str(name), str(cap), genes

    def compute_sqrt_ticks(self) -> list[float]:
        """Return round ticks for the heights, with similar spacing on a square-root axis."""
        ymax = 1.15 * (self.points["y"].max() or 1)
        decades = 10.0 ** np.arange(-3, 2) * 10 ** np.floor(np.log10(ymax))
        candidates = np.outer(decades, [1, 2, 5]).ravel()
        ticks = [0.0]
        for value in candidates[candidates <= ymax]:
            if np.sqrt(value) - np.sqrt(ticks[-1]) >= 0.11 * np.sqrt(ymax):
                ticks.append(float(f"{value:.1g}"))
        return ticks


def build_volcanoes(
    adata: AnnData,
    stored: StoredDEResult,
    gene_symbols: str | None,
    *,
    y: str,
    ymin: float | None,
    ymax: float | None,
    xmax: float | None,
) -> list[Volcano]:
    """Return one Volcano per tested topic of `stored`, the result of `read_de_table`."""
    check_choice("y", y, Y_LABELS)
    if ymin is None:
        ymin = 0 if y == "z" else _MIN_RATE
    ymin = check_number("ymin", ymin, closed=y == "z")
    ymax = check_number("ymax", np.inf if ymax is None else ymax, low=ymin, closed=True)
    xmax = np.inf if xmax is None else check_number("xmax", xmax)
    table, labels = stored.table, get_gene_labels(adata, gene_symbols, raw=stored.use_raw)
    table["label"] = labels.to_numpy(dtype=object)[table.index]
    table = table[table["lfc"].notna() & table["z"].notna()]

    descriptions = {"least_extreme": "least extreme", "null": "against the mean"}
    description = descriptions.get(stored.contrast, f"against {stored.reference}")
    x_label = f"log2 fold change ({description})"
    volcanoes = []
    for name, genes in table.groupby("topic", observed=True):
        note = _format_note(genes, stored.contrast, stored.untested_reasons.get(str(name)))
        points, caps = _clip_points(genes, y, ymin, ymax, xmax)
        volcanoes.append(Volcano(str(name), x_label, points, caps, note))
    if not volcanoes:
        raise ValueError(
            "No gene has a result for the selected topic, as for the reference of a contrast. "
            f"Select another of {format_names(stored.fit.labels)}, or rerun "
            "tl.differential_expression."
        )
    return volcanoes


def _format_note(genes: pd.DataFrame, contrast: str, untested: str | None) -> str:
    """Return the note for a panel with untested genes or no significant gene, or else ""."""
    if untested is not None:
        return f"Not tested: {untested}."
    notes = genes.get("note", pd.Series("", genes.index))[genes["null_rate"].to_numpy() > 0]
    if len(notes) and (notes != "").all():
        return f"Not tested: {notes.mode()[0]}."
    if not mask_significant(genes).any():
        if contrast == "least_extreme":
            return "No gene sets it apart from every other topic. Try contrast='null'."
        return "No gene is called."
    if (fraction := (notes != "").mean()) > 0:
        return f"{fraction:.0%} of the genes could not be tested."
    return ""


def _clip_points(
    genes: pd.DataFrame, y: str, ymin: float, ymax: float, xmax: float
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Add plot coordinates, clipped to the limits, to `genes`; return them and the cap labels."""
    lfc, height = genes["lfc"].to_numpy(np.float64), abs(genes[y].to_numpy(np.float64))
    # An infinite value is capped at the largest finite one.
    ymax = min(ymax, height.max(where=np.isfinite(height), initial=ymin) or 1)
    xmax = min(xmax, abs(lfc).max(where=np.isfinite(lfc), initial=0) or 1)
    quantity = "|z|" if y == "z" else "mean"
    clipped = {
        "up": (height > ymax, f"{quantity} > {ymax:.3g}"),
        "down": (height < ymin, f"{quantity} < {ymin:.3g}"),
        "left": (lfc < -xmax, f"lfc < -{xmax:.3g}"),
        "right": (lfc > xmax, f"lfc > {xmax:.3g}"),
    }
    caps = np.select([mask for mask, _ in clipped.values()], list(range(1, len(MARKERS))))
    lfsr = genes["lfsr"].to_numpy() if "lfsr" in genes else np.full(len(genes), np.nan)
    classes = np.where(np.isnan(lfsr), len(CLASS_COLORS) - 1, np.digitize(lfsr, _LFSR_BOUNDS))
    points = genes.assign(x=np.clip(lfc, -xmax, xmax), y=np.clip(height, ymin, ymax))
    points["class"] = pd.Categorical.from_codes(classes, list(CLASS_COLORS))
    points["cap"] = pd.Categorical.from_codes(caps, list(MARKERS))
    return points, {cap: f"capped: {text}" for cap, (mask, text) in clipped.items() if mask.any()}


def build_legend(volcanoes: Sequence[Volcano]) -> dict[str, tuple[str, str]]:
    """Return the cap and the colour of each legend label."""
    present = {name for volcano in volcanoes for name in volcano.points["class"].unique()}
    entries = {name: ("none", color) for name, color in CLASS_COLORS.items() if name in present}
    if present == {"no lfsr"}:
        entries.clear()
    for volcano in volcanoes:
        entries |= {name: (cap, TEXT_COLOR) for cap, name in volcano.caps.items()}
    return entries
