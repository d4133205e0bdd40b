"""Validating rows of counts and summing their margins, in one scan."""

from math import lgamma, log
from typing import NamedTuple

import numpy as np

from ..simd.jit import inlined, kernel
from ..simd.special import digamma_and_lgamma
from ..simd.threads import run_parallel
from ..simd.work_counter import fetch_next_task
from ..types import Floats, Integers, Mask
from .csr import CsrArrays, compute_task_bounds, transpose_csr

#: Above this, float32 statistics could overflow.
MAX_COUNT = 1e12

_TABULATED_COUNTS = np.arange(256.0)
_LOG_FACTORIAL_TABLE = np.array([lgamma(count + 1) for count in _TABULATED_COUNTS])
_XLOGX_TABLE = _TABULATED_COUNTS * np.log(np.maximum(_TABULATED_COUNTS, 1))
#: Error flags: unsorted, duplicate or zero entries; fractions; other non-counts; bad indices.
_NON_CANONICAL, _FRACTIONAL, _INVALID, _CORRUPT = 1, 2, 4, 8


class Margins(NamedTuple):
    """Row and column sums over the counts x of consecutive cells."""

    #: Per cell: the sums of x, of log(x!) and of x log(x).
    cell_totals: Floats
    log_factorial_sums: Floats
    xlogx_sums: Floats
    #: Per gene: the sum of x, and the number of non-zeros.
    gene_totals: Floats
    nnz_per_gene: Integers


class InvalidCountsError(ValueError):
    """Carries the first chunk of rows with an invalid count, and the index of its first row."""

    def __init__(self, rows: CsrArrays, start: int) -> None:
        super().__init__(rows, start)
        self.rows, self.first_row = rows, start


@inlined
def _scan_rows(
    csr: tuple[Integers, Integers, Floats],
    start: int,
    stop: int,
    cell_sums: Floats,
    gene_totals: Floats,
    gene_nnz: Integers,
) -> int:
    """Add the rows ``start:stop`` to the margins, and return their error flags."""
    (indptr, indices, data), error_flags = csr, 0
    for row in range(start, stop):
        if not 0 <= indptr[row] <= indptr[row + 1] <= min(len(data), len(indices)):
            return _CORRUPT
        previous_column, total, log_factorial, xlogx = -1, 0.0, 0.0, 0.0
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column, count = np.uint32(indices[index]), np.float64(data[index])
            if column >= len(gene_totals):
                return _CORRUPT
            if column <= previous_column:
                error_flags |= _NON_CANONICAL
            previous_column = int(column)
            if not 0 < count <= MAX_COUNT:
                error_flags |= _NON_CANONICAL if count == 0 else _INVALID
                continue
            integer = np.int64(count)
            if integer == count and integer < len(_XLOGX_TABLE):
                log_factorial += _LOG_FACTORIAL_TABLE[integer]
                xlogx += _XLOGX_TABLE[integer]
            else:
                error_flags |= _FRACTIONAL * (integer != count)
                xlogx += count * log(count)
                log_factorial += digamma_and_lgamma(count + 1)[1]
            total += count
            gene_totals[column] += count
            gene_nnz[column] += 1
        cell_sums[0, row], cell_sums[1, row], cell_sums[2, row] = total, log_factorial, xlogx
    return error_flags


@kernel
def _scan_kernel(
    work_counter: Integers,
    csr: tuple[Integers, Integers, Floats],
    task_bounds: Integers,
    outputs: tuple[Floats, Floats, Integers, Integers],
) -> None:
    cell_sums, gene_totals, gene_nnz, task_flags = outputs
    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            return
        start, stop = task_bounds[task], task_bounds[task + 1]
        task_flags[task] = _scan_rows(
            csr, start, stop, cell_sums, gene_totals[task], gene_nnz[task]
        )


def compute_margins(rows: CsrArrays, n_columns: int) -> tuple[Margins, int]:
    """Return the margins and the error flags. Raise ValueError on indices out of bounds."""
    task_bounds = compute_task_bounds(rows, n_columns)
    n_tasks = len(task_bounds) - 1
    cell_sums, gene_totals = np.zeros((3, rows.n_rows)), np.zeros((n_tasks, n_columns))
    gene_nnz, task_flags = np.zeros(gene_totals.shape, np.int64), np.zeros(n_tasks, np.int64)
    outputs = cell_sums, gene_totals, gene_nnz, task_flags
    run_parallel(_scan_kernel, n_tasks, 2 * len(rows.data), tuple(rows), task_bounds, outputs)
    error_flags = int(np.bitwise_or.reduce(task_flags))
    if error_flags & _CORRUPT:
        raise ValueError(
            "The sparse matrix is damaged: its indices or indptr are out of bounds for its shape. "
            "Read or build it again."
        )
    return Margins._make([*cell_sums, gene_totals.sum(axis=0), gene_nnz.sum(axis=0)]), error_flags


def is_nearly_integer(values: Floats) -> Mask:
    """Return which values are non-negative integers up to rounding, as after `expm1`.

    Single precision leaves relative errors near 1e-6, and text with five digits leaves 1e-4.
    """
    with np.errstate(invalid="ignore"):
        nearest = np.rint(values)
        return (nearest >= 0) & (np.abs(values - nearest) <= 1e-6 + 2e-4 * np.minimum(nearest, 50))


def canonicalize_counts(
    rows: CsrArrays,
    n_columns: int,
    columns: Integers | None,
    first_row: int,
    allow_fractional: bool,
) -> tuple[CsrArrays, Margins]:
    """Select `columns`, sort indices, sum duplicates and drop zeros. Raise on invalid counts."""
    margins, error_flags = compute_margins(rows, n_columns)
    if columns is not None:
        matrix = rows.to_scipy(n_columns)[:, columns]
        rows, n_columns = (
            CsrArrays.from_arrays(matrix.indptr, matrix.indices, matrix.data),
            len(columns),
        )
        margins, error_flags = compute_margins(rows, n_columns)
    if error_flags & _NON_CANONICAL:
        # Transposing twice sorts the indices in linear time.
        matrix = (
            transpose_csr(transpose_csr(rows, n_columns), rows.n_rows).to_scipy(n_columns).copy()
        )
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        rows = CsrArrays.from_arrays(matrix.indptr, matrix.indices, matrix.data)
        margins, error_flags = compute_margins(rows, n_columns)
    if error_flags & _INVALID or (error_flags & _FRACTIONAL and not allow_fractional):
        if not is_nearly_integer(rows.data).all() or rows.data.max() > MAX_COUNT:
            raise InvalidCountsError(rows, first_row)
        rounded = CsrArrays.from_arrays(rows.indptr, rows.indices, np.rint(rows.data))
        return canonicalize_counts(rounded, n_columns, None, first_row, allow_fractional)
    return rows, margins


def concatenate_margins(*margins: Margins) -> Margins:
    """Combine the margins of consecutive ranges of cells."""
    fields = list(zip(*margins, strict=True))
    return Margins._make([*map(np.concatenate, fields[:3]), *map(sum, fields[3:])])
