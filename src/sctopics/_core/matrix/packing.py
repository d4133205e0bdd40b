"""Sparse rows in the order and layout in which the lanes of a vector read them.

A row group is `LANES` consecutive rows of the order. The packed layout (sliced ELLPACK) interleaves
a group's non-zeros: the first of each row, then the second of each, with zeros after a row's end.
So a kernel reads one stream, where CSR would give it two per lane. A packed word holds a column
index in its low bits, and the count in its high bits if all counts fit there.
"""

from typing import NamedTuple

import numpy as np

from ..simd.jit import inlined, kernel
from ..simd.lanes import allocate_padded_array, prefetch, transpose_tile, unpack_words
from ..simd.threads import run_parallel
from ..simd.vector import LANES, load, store
from ..simd.work_counter import fetch_next_task
from ..types import Floats, Integers, Mask
from .csr import CsrArrays, Transposer, argsort_by_length, make_read_only

#: The non-zeros per row in a tile, which is processed at once: a multiple of every vector width.
TILE_LENGTH = 32


class SortedRows(NamedTuple):
    """A subset of the rows of a CSR or packed matrix, sorted by decreasing length."""

    #: If packed, `indices` holds the words, and `data` the counts unless they are in the words.
    rows: CsrArrays
    #: The int32 indices of the non-empty rows in the subset.
    order: Integers
    #: If packed: the offset of each row group's words, and the width of a word's column index.
    group_offsets: Integers = np.empty(0, np.int64)
    index_bits: int = 0
    #: If packed: the rows per group, which is the vector width of the machine that packed them.
    group_size: int = LANES

    @property
    def kernel_arguments(self) -> tuple[Integers, Integers, Floats, Integers, Integers, int]:
        """The fields, as arguments for this machine's kernels."""
        # Dask may move a block to a worker with another vector width. Any machine can read CSR.
        if self.index_bits and self.group_size != LANES:
            return self._unpack_rows(np.ones(self.rows.n_rows, bool)).kernel_arguments
        return (*self.rows, self.order, self.group_offsets, self.index_bits)

    @property
    def n_row_groups(self) -> int:
        """The number of row groups."""
        return -(-len(self.order) // LANES)

    @property
    def estimated_nnz(self) -> float:
        """The approximate number of non-zeros in the subset."""
        fraction = 1 if self.index_bits else len(self.order) / max(1, self.rows.n_rows)
        return fraction * len(self.rows.indices)

    def select_rows(self, mask: Mask) -> SortedRows:
        """Select packed rows by a mask over all rows. The result is CSR, unless all are kept."""
        return self if mask[self.order].all() else self._unpack_rows(mask)

    def _unpack_rows(self, mask: Mask) -> SortedRows:
        indptr = np.append(0, (np.diff(self.rows.indptr) * mask).cumsum())
        indices, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
        packed, n_groups = (*self.rows[1:], *self[1:]), len(self.group_offsets) - 1
        run_parallel(_unpack_kernel, n_groups, 2 * len(data), packed, indptr, indices, data)
        return SortedRows(
            CsrArrays.from_arrays(indptr, indices, data), self.order[mask[self.order]]
        )

    def slice_rows(self, row_slice: slice) -> SortedRows:
        """Select a range of packed rows, and renumber them from 0."""
        mask = np.zeros(self.rows.n_rows, bool)
        mask[row_slice] = True
        if mask.all():
            return self
        subset, start = self.select_rows(mask), row_slice.start
        rows = subset.rows._replace(indptr=subset.rows.indptr[start : row_slice.stop + 1])
        return subset._replace(rows=rows, order=subset.order - np.int32(start))


@inlined
def load_row_bounds(indptr: Integers, order: Integers, group: int, lane_rows: Integers) -> int:
    """Fill `lane_rows` (3 x LANES) with each lane's start pointer, stop pointer and row index.

    Padding lanes repeat the last row. Returns the maximum row length in the group.
    """
    max_length = 0
    for lane in range(LANES):
        row = lane_rows[2, lane] = order[min(group * LANES + lane, len(order) - 1)]
        lane_rows[0, lane], lane_rows[1, lane] = indptr[row], indptr[row + 1]
        max_length = max(max_length, indptr[row + 1] - indptr[row])
    return max_length


@inlined
def load_tile(
    source: tuple[Integers, Floats, int, int, Integers],
    tile_start: int,
    tile_length: int,
    width: int,
    row_offsets: Integers,
    counts: Floats,
) -> None:
    """Fill `counts` and `row_offsets` (tile_length x LANES) with a row group's next non-zeros.

    A row offset is the column index times `width`, the row length of the dense operand.
    """
    indices, data, group_offset, index_bits, lane_rows = source
    if index_bits:
        start = group_offset + tile_start * LANES
        for offset in range(0, tile_length * LANES, LANES):
            high_bits = unpack_words(
                indices, start + offset, index_bits, width, row_offsets, offset
            )
            store(counts, offset, load(data, start + offset) if len(data) else high_bits)
            prefetch(indices, start + offset + TILE_LENGTH * LANES)
        return
    for step in range(0, tile_length, LANES):
        transpose_tile(indices, lane_rows, tile_start + step, width, row_offsets, step * LANES)
        # The hardware prefetcher cannot track this many streams.
        for lane in range(LANES):
            prefetch(indices, lane_rows[0, lane] + tile_start + step + 3 * LANES)
        transpose_tile(data, lane_rows, tile_start + step, 1, counts, step * LANES)
        for lane in range(LANES):
            prefetch(data, lane_rows[0, lane] + tile_start + step + 3 * LANES)


@kernel
def _pack_kernel(
    work_counter: Integers,
    csr: tuple[Integers, Integers, Floats],
    packed: tuple[Integers, Integers, Floats, Integers, Integers, int],
) -> None:
    indptr, indices, data = csr
    _, words, counts, order, group_offsets, index_bits = packed
    lane_rows, count_scale = np.empty((3, LANES), np.int64), np.int32(1 << index_bits)
    columns, values = (
        np.empty(TILE_LENGTH * LANES, np.int32),
        np.empty(TILE_LENGTH * LANES, np.float32),
    )
    while True:
        group = fetch_next_task(work_counter)
        if group < 0:
            return
        max_length = load_row_bounds(indptr, order, group, lane_rows)
        for tile_start in range(0, max_length, TILE_LENGTH):
            tile_length = min(TILE_LENGTH, max_length - tile_start)
            start = np.uint64(group_offsets[group] + tile_start * LANES)
            load_tile((indices, data, 0, 0, lane_rows), tile_start, tile_length, 1, columns, values)
            for i in range(np.uint64(tile_length * LANES)):
                if len(counts):
                    words[start + i], counts[start + i] = columns[i], values[i]
                else:
                    words[start + i] = columns[i] | np.int32(np.int32(values[i]) * count_scale)


@kernel
def _compute_bit_length(data: Floats) -> int:
    """Return the bits that the counts need as integers: 32 if any is fractional or above 2^30."""
    used_bits, is_inexact = np.int32(0), False
    for index in range(len(data)):
        integer = np.int32(min(data[index], np.float32(2**30)))
        used_bits = np.int32(used_bits | integer)
        is_inexact |= np.float32(integer) != data[index]
    return 32 if is_inexact else int(np.log2(used_bits | 1)) + 1


@kernel
def _unpack_kernel(
    work_counter: Integers,
    packed: tuple[Integers, Floats, Integers, Integers, int, int],
    indptr: Integers,
    indices: Integers,
    data: Floats,
) -> None:
    words, counts, order, group_offsets, index_bits, group_size = packed
    while True:
        group = fetch_next_task(work_counter)
        if group < 0:
            return
        for lane, row in enumerate(order[group * group_size : (group + 1) * group_size]):
            for step in range(indptr[row + 1] - indptr[row]):
                source, target = group_offsets[group] + step * group_size + lane, indptr[row] + step
                word = np.uint32(words[source])
                indices[target] = word & (1 << index_bits) - 1
                data[target] = counts[source] if len(counts) else word >> index_bits


def _allocate_packed(indptr: Integers, n_columns: int, count_bits: int) -> SortedRows:
    """Allocate the packed layout for rows with these pointers, as writable arrays of zeros."""
    lengths, index_bits = np.diff(indptr), int(n_columns).bit_length()
    order = argsort_by_length(lengths)
    max_lengths = np.maximum.reduceat(lengths[order], np.arange(0, len(order), LANES))
    words = allocate_padded_array(max_lengths.sum(), LANES).view(np.int32).ravel()
    counts = allocate_padded_array(
        max_lengths.sum() * (index_bits + count_bits > 32), LANES
    ).ravel()
    group_offsets = np.append(0, LANES * max_lengths.cumsum())
    return SortedRows(CsrArrays(indptr, words, counts), order, group_offsets, index_bits)


def pack_rows_and_columns(rows: CsrArrays, n_columns: int) -> tuple[SortedRows, SortedRows]:
    """Return the non-empty rows and the non-empty columns, each in the packed layout."""
    count_bits, transposer = _compute_bit_length(rows.data), Transposer(rows, n_columns)
    by_row = _allocate_packed(rows.indptr, n_columns, count_bits)
    run_parallel(
        _pack_kernel,
        by_row.n_row_groups,
        by_row.estimated_nnz,
        tuple(rows),
        by_row.kernel_arguments,
    )

    by_column = _allocate_packed(transposer.indptr, rows.n_rows, count_bits)
    groups, lanes = np.divmod(np.arange(len(by_column.order)), LANES)
    starts = np.zeros(n_columns, np.int64)
    starts[by_column.order] = by_column.group_offsets[groups] + lanes
    transposer.write_columns(starts, LANES, by_column.index_bits, *by_column.rows[1:])
    if len(lanes):
        for array in by_column.rows[1:]:
            # Padding lanes repeat the last row.
            last_group = array[by_column.group_offsets[-2] :].reshape(-1, LANES)
            last_group[:, lanes[-1] :] = last_group[:, [lanes[-1]]]
    return make_read_only(by_row), make_read_only(by_column)
