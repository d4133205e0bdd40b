"""The sources of counts in an AnnData (X, a layer or .raw), and hints that name them."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from anndata import AnnData
from scipy import sparse

from .._arguments import format_names
from .._core.matrix.validation import is_nearly_integer
from .._core.types import Integers
from .._store import CountsSource
from ._diagnosis import infer_transformation, infer_transformation_from, read_first_rows
from ._raw import find_raw_columns

#: The parameters that select a source. `options` below are those that the user's call accepts.
SOURCE_OPTIONS = ("layer", "use_raw", "allow_fractional")
NO_COUNTS_HINT = (
    "No layer or .raw holds counts either: keep a copy before normalising, with "
    "adata.layers['counts'] = adata.X.copy()."
)
#: The natural logarithm of a million, which bounds any log count per million.
_MAX_LOG_CPM = 13.9


def _list_layers(adata: AnnData) -> list[str]:
    return [name for name in adata.layers if name is not None]


def format_source(source: CountsSource) -> str:
    """Return the expression for the source's matrix, such as ``adata.raw.X``."""
    if source.use_raw:
        return "adata.raw.X"
    return "adata.X" if source.layer is None else f"adata.layers[{source.layer!r}]"


def locate_matrix(
    adata: AnnData, source: CountsSource, options: Collection[str] = SOURCE_OPTIONS
) -> tuple[Any, Integers | None]:
    """Return the source's unread matrix, and its columns for adata's genes (None: all)."""
    if source.use_raw and source.layer is not None:
        raise ValueError(f"Pass either layer={source.layer!r} or use_raw=True, not both.")
    layers = _list_layers(adata)
    try:
        if source.use_raw:
            if adata.raw is not None:
                return adata.raw.X, find_raw_columns(adata)
            problem = "use_raw=True, but adata.raw is None."
        elif source.layer is None:
            if (matrix := adata.X) is not None:
                return matrix, None
            problem = "adata.X is None."
        elif source.layer in layers:
            return adata.layers[source.layer], None
        else:
            problem = f"adata has no layer {source.layer!r}. Its layers: {format_names(layers)}."
    except KeyError as error:
        # A backed AnnData reopens its matrix on each access.
        raise OSError(
            f"The counts could not be opened ({error}). Their file may be truncated or damaged: "
            "copy or write it again."
        ) from error
    raise ValueError(f"{problem} {suggest_count_sources(adata, source, options) or NO_COUNTS_HINT}")


def list_other_sources(adata: AnnData, excluded: CountsSource) -> list[CountsSource]:
    """Return the other sources with a matrix for adata's genes, the likeliest counts first."""
    layers = sorted(_list_layers(adata), key=lambda name: "count" not in name.lower())
    sources = [*map(CountsSource, layers), *([] if adata.X is None else [CountsSource()])]
    if adata.raw is not None:
        with suppress(ValueError):
            find_raw_columns(adata)
            sources.append(CountsSource(use_raw=True))
    return [source for source in sources if source[:2] != excluded[:2]]


def _read_sample(adata: AnnData, source: CountsSource) -> sparse.csr_array | None:
    matrix, columns = locate_matrix(adata, source)
    rows = read_first_rows(matrix)
    return rows if rows is None or columns is None else rows[:, columns]


def detect_transformation(adata: AnnData, source: CountsSource) -> str | None:
    """Return how a source was transformed, from its first rows and those of the other sources."""
    rows = _read_sample(adata, source)
    if rows is None or is_nearly_integer(rows.data).all() or not (rows.data > 0).all():
        return None
    if transformation := infer_transformation(rows):
        return transformation
    is_named_counts = "count" in str(source.layer).lower()
    for other in list_other_sources(adata, source):
        if (origin := _read_sample(adata, other)) is not None:
            # Scaling is symmetric, so the origin must have the name or the values of counts.
            has_name = "count" in str(other.layer).lower() and not is_named_counts
            is_counts = has_name or bool(is_nearly_integer(origin.data).all())
            if transformation := infer_transformation_from(rows, origin, allow_scaling=is_counts):
                return transformation
    if source[:2] == (None, False) and "log1p" in adata.uns and rows.data.max() < _MAX_LOG_CPM:
        return "log-normalised (if it no longer is, delete adata.uns['log1p'])"
    return None


def suggest_count_sources(adata: AnnData, rejected: CountsSource, options: Collection[str]) -> str:
    """Return hints that name other sources with counts and how to select them, or ""."""
    integer_hints, fractional_hints = [], []
    may_be_fractional = rejected.allow_fractional or "allow_fractional" in options
    for source in list_other_sources(adata, rejected):
        rows = _read_sample(adata, source)
        if rows is None or not rows.nnz or not (rows.data > -1e-6).all():
            continue
        name, hint = format_source(source), format_source_hint(rejected, source, options)
        if is_nearly_integer(rows.data).all():
            integer_hints.append(f"{name} holds integers: {hint}.")
        elif may_be_fractional and not detect_transformation(adata, source):
            hint += "" if rejected.allow_fractional else ", with allow_fractional=True"
            fractional_hints.append(f"{name} may hold fractional counts: {hint}.")
    hints = integer_hints or fractional_hints
    if not hints and adata.raw is not None and not rejected.use_raw:
        rows = read_first_rows(adata.raw.X)
        if rows is not None and rows.nnz and is_nearly_integer(rows.data).all():
            return "adata.raw.X holds integers, of other genes: use adata.raw.to_adata()."
    return " ".join(hints[:3])


def format_source_hint(
    rejected: CountsSource, suggested: CountsSource, options: Collection[str]
) -> str:
    """Return how to read `suggested` instead of `rejected` in a call that accepts `options`."""
    suffix = ""
    if rejected.use_raw and "use_raw" in options:
        suffix = " instead of use_raw"
    elif rejected.layer is not None and suggested.use_raw:
        suffix = " instead of layer"
    if suggested.layer is not None and "layer" in options:
        return f"pass layer={suggested.layer!r}{suffix}"
    if suggested.use_raw and "use_raw" in options:
        return f"pass use_raw=True{suffix}"
    # A reader of a fit has no `allow_fractional`, and its default source is the fit's, not X.
    if suggested[:2] == (None, False) and "allow_fractional" in options:
        return "omit layer and use_raw"
    matrix = "adata.raw[:, adata.var_names].X" if suggested.use_raw else format_source(suggested)
    if rejected.use_raw:
        return f"set adata.raw = anndata.AnnData({matrix}.copy(), var=adata.var)"
    return f"set {format_source(rejected)} = {matrix}.copy()"
