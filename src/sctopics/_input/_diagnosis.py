"""Inferring from a matrix's values how counts were transformed, and describing invalid values."""

from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .._core.matrix.csr import CsrArrays
from .._core.matrix.reading import to_csr_arrays
from .._core.matrix.validation import MAX_COUNT, InvalidCountsError, is_nearly_integer
from .._core.types import Floats

_MAX_SAMPLE_CELLS = 200
#: Larger values are not logarithms in any base, and would overflow the inverse functions.
_MAX_LOG_VALUE = 30
_INVERSE_LOGS = (np.expm1, lambda x: 2**x - 1, lambda x: 10**x - 1)


def read_first_rows(matrix: Any) -> sparse.csr_array | None:
    """Return the first `_MAX_SAMPLE_CELLS` rows, or None if the matrix is empty or not numeric."""
    if matrix is None or 0 in matrix.shape or matrix.dtype.kind not in "biuf":
        return None
    rows = to_csr_arrays(matrix[:_MAX_SAMPLE_CELLS]).to_scipy(matrix.shape[1]).astype(np.float64)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    return rows


def _split_by_row(values: Floats, indptr: np.ndarray) -> list[Floats]:
    return [values[start:stop] for start, stop in pairwise(indptr) if start < stop]


def _are_scaled_integers(cells: Sequence[Floats]) -> bool:
    """Test whether each cell's values are integer multiples of its smallest value."""
    multiples = np.concatenate([values / values.min() for values in cells])
    # Rounding errors grow with the multiple.
    multiples = multiples[(multiples > 1.001) & (multiples < 100)]
    is_integer = np.abs(multiples - multiples.round()) < 0.004 * np.minimum(multiples, 10)
    return len(multiples) >= 10 and is_integer.mean() > 0.8


def _have_equal_totals(cells: Sequence[Floats]) -> bool:
    totals = np.array([values.sum() for values in cells])
    return len(totals) >= 5 and bool(np.ptp(totals) < 1e-3 * totals.max())


def infer_transformation(rows: CsrArrays | sparse.csr_array) -> str | None:
    """Return the name of the transformation that these values clearly show, or None."""
    # After a concat, only some cells may have been transformed.
    fractional = (
        x for x in _split_by_row(rows.data, rows.indptr) if not is_nearly_integer(x).all()
    )
    cells = [values.astype(np.float64) for values in islice(fractional, _MAX_SAMPLE_CELLS)]
    if not cells:
        return None
    if max(values.max() for values in cells) < _MAX_LOG_VALUE:
        for inverse_log in _INVERSE_LOGS:
            inverted = [np.maximum(inverse_log(values), 1e-300) for values in cells]
            if _are_scaled_integers(inverted) or _have_equal_totals(inverted):
                return "log-normalised"
    is_normalized = _have_equal_totals(cells) and _are_scaled_integers(cells)
    return "normalised to equal totals" if is_normalized else None


def infer_transformation_from(
    rows: sparse.csr_array, origin: sparse.csr_array, *, allow_scaling: bool
) -> str | None:
    """Return how `rows` derive from `origin`: by scaling each cell, with or without a logarithm."""
    if rows.nnz != origin.nnz or not np.array_equal(rows.indices, origin.indices):
        return None

    def is_scaled_by_cell(values: Floats) -> bool:
        cells = _split_by_row(values / origin.data, rows.indptr)
        return rows.nnz > 2 * len(cells) and all(np.ptp(x) < 1e-3 * x.max() for x in cells)

    if is_scaled_by_cell(rows.data):
        scales = rows.data / origin.data
        return "normalised" if allow_scaling and np.ptp(scales) > 0.01 * scales.max() else None
    inverted = (inverse_log(rows.data) for inverse_log in _INVERSE_LOGS)
    is_log = rows.data.max() < _MAX_LOG_VALUE and any(map(is_scaled_by_cell, inverted))
    return "log-normalised" if is_log else None


def describe_invalid_values(
    error: InvalidCountsError, cell_names: pd.Index, gene_names: pd.Index
) -> tuple[str, bool]:
    """Return the rest of the sentence "adata.X ...", and whether fractions are the only problem."""
    rows, values = error.rows, error.rows.data
    is_fractional, requirement = ~is_nearly_integer(values), "a topic model needs raw counts."
    is_negative = (values < 0) & is_fractional
    checks = [
        (np.isnan(values), "NaN", f" Drop those cells or genes: {requirement}"),
        (np.isinf(values), "infinite", f" Drop those cells or genes: {requirement}"),
        (is_negative, "negative", f" It looks scaled or centred, and {requirement}"),
        (values > MAX_COUNT, f"above the limit of {MAX_COUNT:g}", " Rescale or drop them."),
        (is_fractional, "not integers", ""),
    ]
    is_invalid, kind, remedy = next(check for check in checks if check[0].any())
    first = int(is_invalid.argmax())
    cell = error.first_row + int(np.searchsorted(rows.indptr, first, side="right")) - 1
    is_partial = len(rows.indptr) - 1 < len(cell_names)
    message = (
        f"holds {'at least ' * is_partial}{is_invalid.sum():,} values that are {kind} "
        f"(the first is {values[first]:.7g}, cell {cell_names[cell]!r}, "
        f"gene {gene_names[rows.indices[first]]!r}).{remedy}"
    )
    return message, is_invalid is is_fractional
