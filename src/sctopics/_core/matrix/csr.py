"""The CSR layout that kernels read, and its slicing, concatenation and transposition."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..simd.jit import kernel
from ..simd.threads import run_parallel
from ..simd.work_counter import fetch_next_task
from ..types import Floats, Integers


class CsrArrays(NamedTuple):
    """A CSR matrix: int64 pointers from 0, sorted int32 indices, positive float32 values.

    The arrays are read-only views, which protects the user's data and lets one compiled
    kernel serve both writable and read-only input.
    """

    indptr: Integers
    indices: Integers
    data: Floats

    @classmethod
    def from_arrays(cls, indptr: Any, indices: Any, data: Any) -> CsrArrays:
        """Create read-only views of the arrays, and copy only those of another dtype."""
        with np.errstate(over="ignore"):  # Validation reports the resulting infinities.
            views: list[Any] = [
                np.ascontiguousarray(array, dtype).view()
                for array, dtype in ((indptr, np.int64), (indices, np.int32), (data, np.float32))
            ]
        for view in views:
            view.flags.writeable = False
        return cls(*views)

    @property
    def n_rows(self) -> int:
        """The number of rows."""
        return len(self.indptr) - 1

    @property
    def nbytes(self) -> int:
        """The total size of the arrays."""
        return sum(array.nbytes for array in self)

    def slice_rows(self, start: int, stop: int) -> CsrArrays:
        """Return a view of the rows ``start:stop``."""
        return slice_csr(self, start, stop)

    def to_scipy(self, n_columns: int) -> sparse.csr_array:
        """Return a SciPy array that shares `indices` and `data`."""
        # The constructor would copy a view of a larger array, and widen the indices to int64.
        matrix = sparse.csr_array((self.n_rows, n_columns), dtype=np.float32)
        matrix.indptr = self.indptr.astype(np.int32) if self.indptr[-1] < 2**31 else self.indptr
        matrix.indices, matrix.data = self.indices, self.data
        return matrix

    def sum_rows(self) -> Floats:
        """Return each row's sum, in float64."""
        return _sum_rows(self.indptr, self.data)

    def argsort_by_length(self) -> Integers:
        """Return the non-empty rows by decreasing length, so that lanes finish together."""
        return argsort_by_length(np.diff(self.indptr))


@kernel
def _sum_rows(indptr: Integers, data: Floats) -> Floats:
    totals = np.empty(len(indptr) - 1)
    for row in range(len(totals)):
        total = 0.0
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            total += data[index]
        totals[row] = total
    return totals


@kernel
def add_rows_by_group(
    indptr: Integers, indices: Integers, data: Floats, codes: Integers, out: Floats
) -> None:
    """Add each CSR row to ``out[codes[row]]``. If `data` is empty, each non-zero counts as 1."""
    for row, code in enumerate(codes):
        group_totals = out[code]
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            group_totals[np.uint32(indices[index])] += data[index] if len(data) else 1


@kernel
def copy_rows_to_dense(
    indptr: Integers,
    indices: Integers,
    data: Floats,
    rows: Integers,
    columns: Integers,
    out: Floats,
) -> None:
    """Set ``out[i, columns[j]]`` to the entry (rows[i], j), for each non-zero of those rows."""
    for out_index, row in enumerate(rows):
        out_row = out[out_index]
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            out_row[np.uint32(columns[np.uint32(indices[index])])] = data[index]


def make_read_only(value: Any) -> Any:
    """Make the CSR arrays in nested named tuples read-only, to avoid recompiling kernels."""
    if isinstance(value, CsrArrays):
        return CsrArrays.from_arrays(*value)
    return type(value)(*map(make_read_only, value)) if isinstance(value, tuple) else value


def argsort_by_length(lengths: Integers) -> Integers:
    """Return the indices of the non-zero `lengths`, in decreasing order of their top 16 bits."""
    # NumPy sorts 16-bit keys in linear time.
    keys = lengths >> max(0, int(lengths.max(initial=0)).bit_length() - 16)
    keys = np.maximum(keys, lengths > 0).astype(np.uint16)
    return np.argsort(~keys, kind="stable")[: np.count_nonzero(lengths)].astype(np.int32)


def compute_task_bounds(rows: CsrArrays, n_columns: int) -> Integers:
    """Split the rows into up to 4 tasks, if their non-zeros outweigh a column sum per task."""
    nnz_per_column = len(rows.data) / (n_columns + 1)
    n_tasks = 4 if nnz_per_column > 64 else 2 if nnz_per_column > 16 else 1
    return np.arange(n_tasks + 1) * rows.n_rows // n_tasks


def slice_csr(matrix: Any, start: int, stop: int) -> CsrArrays:
    """Return the rows ``start:stop`` of any object with CSR arrays. Pointers may exceed 2^31."""
    indptr = np.asarray(matrix.indptr[start : stop + 1], dtype=np.int64)
    entries = slice(int(indptr[0]), int(indptr[-1]))
    return CsrArrays.from_arrays(indptr - indptr[0], matrix.indices[entries], matrix.data[entries])


def vstack_csr(matrices: Sequence[CsrArrays]) -> CsrArrays:
    """Concatenate matrices with the same columns."""
    if len(matrices) == 1:
        return matrices[0]
    indptrs, indices, data = zip(*matrices, strict=True)
    indptr = np.concatenate([[0], *map(np.diff, indptrs)]).cumsum()
    return CsrArrays.from_arrays(indptr, np.concatenate(indices), np.concatenate(data))


@kernel
def _scatter_by_column(
    work_counter: Integers,
    csr: tuple[Integers, Integers, Floats],
    task_bounds: Integers,
    write_offsets: Integers,
    stride: int,
    index_bits: int,
    out_indices: Integers,
    out_data: Floats,
) -> None:
    """Write each entry at ``write_offsets[task, column]``, and advance that offset by `stride`.

    With empty outputs, this counts the entries.
    """
    indptr, indices, data = csr
    while True:
        task = fetch_next_task(work_counter)
        if task < 0:
            return
        offsets = write_offsets[task]
        for row in range(task_bounds[task], task_bounds[task + 1]):
            for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                column = np.uint32(indices[index])
                target = np.uint64(offsets[column])
                offsets[column] += stride
                if len(out_data):
                    out_indices[target], out_data[target] = row, data[index]
                elif len(out_indices):
                    out_indices[target] = row | np.int64(data[index]) << index_bits


class Transposer:
    """A parallel transposition. `indptr` holds the pointers of the transpose."""

    def __init__(self, rows: CsrArrays, n_columns: int) -> None:
        self._rows, self._task_bounds = rows, compute_task_bounds(rows, n_columns)
        self._task_nnz = np.zeros((len(self._task_bounds) - 1, n_columns), np.int64)
        no_output = np.empty(0, np.int32), np.empty(0, np.float32)
        self._run_kernel(len(rows.data), self._task_nnz, 1, 0, *no_output)
        self.indptr = np.append(0, self._task_nnz.sum(axis=0).cumsum())

    def write_columns(
        self, starts: Integers, stride: int, index_bits: int, indices: Integers, data: Floats
    ) -> None:
        """Write each column from its start. If `data` is empty, pack counts above `index_bits`."""
        write_offsets = starts + stride * (self._task_nnz.cumsum(axis=0) - self._task_nnz)
        self._run_kernel(4 * len(self._rows.data), write_offsets, stride, index_bits, indices, data)

    def _run_kernel(self, cost_ns: float, *args: Any) -> None:
        inputs = tuple(self._rows), self._task_bounds
        run_parallel(_scatter_by_column, len(self._task_nnz), cost_ns, *inputs, *args)


def transpose_csr(rows: CsrArrays, n_columns: int) -> CsrArrays:
    """Return the transpose, with sorted indices."""
    transposer = Transposer(rows, n_columns)
    indices, data = np.empty_like(rows.indices), np.empty_like(rows.data)
    transposer.write_columns(transposer.indptr[:-1], 1, 0, indices, data)
    return CsrArrays.from_arrays(transposer.indptr, indices, data)


@kernel
def _append_to_rows(
    csr: tuple[Integers, Integers, Floats],
    column_offset: int,
    write_offsets: Integers,
    out_indices: Integers,
    out_data: Floats,
) -> None:
    indptr, indices, data = csr
    for row in range(len(write_offsets)):
        start, target = np.uint64(indptr[row]), np.uint64(write_offsets[row])
        for index in range(np.uint64(indptr[row + 1]) - start):
            out_indices[target + index] = indices[start + index] + column_offset
            out_data[target + index] = data[start + index]
        write_offsets[row] += indptr[row + 1] - indptr[row]


def hstack_csr(matrices: Sequence[CsrArrays], column_offsets: Sequence[int]) -> CsrArrays:
    """Concatenate matrices with the same rows, whose columns start at `column_offsets`."""
    if len(matrices) == 1 and column_offsets[0] == 0:
        return matrices[0]
    indptr = np.sum([matrix.indptr for matrix in matrices], axis=0)
    indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    write_offsets = indptr[:-1].copy()
    for matrix, column_offset in zip(matrices, column_offsets, strict=True):
        _append_to_rows(tuple(matrix), int(column_offset), write_offsets, indices, data)
    return CsrArrays.from_arrays(indptr, indices, data)
