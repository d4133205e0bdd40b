"""Products of the counts with a dense matrix."""

from functools import reduce

import numpy as np

from ...matrix.counts import Counts
from ...matrix.packing import TILE_LENGTH, SortedRows, load_row_bounds, load_tile
from ...simd.jit import inlined, kernel
from ...simd.lanes import allocate_padded_array, to_padded_array
from ...simd.threads import run_parallel
from ...simd.vector import LANES, fma, load, splat, store
from ...simd.work_counter import fetch_next_task
from ...types import Floats, Integers


@inlined
def _add_scaled_row(
    total: Floats, dense: Floats, row_offsets: Integers, counts: Floats, entry: int, column: int
) -> Floats:
    index = np.uint64(entry)
    return fma(splat(counts[index]), load(dense, row_offsets[index] + column), total)


@kernel
def _multiply_kernel(
    work_counter: Integers,
    sorted_rows: tuple[Integers, Integers, Floats, Integers, Integers, int],
    dense: Floats,
    out: Floats,
) -> None:
    indptr, indices, data, order, group_offsets, index_bits = sorted_rows
    width, lane_rows = dense.shape[1], np.empty((3, LANES), np.int64)
    row_offsets = np.empty(TILE_LENGTH * LANES, np.int32)
    counts = np.empty(TILE_LENGTH * LANES, np.float32)
    while True:
        group = fetch_next_task(work_counter)
        if group < 0:
            return
        max_length = load_row_bounds(indptr, order, group, lane_rows)
        source = indices, data, group_offsets[group] if index_bits else 0, index_bits, lane_rows
        for tile_start in range(0, max_length, TILE_LENGTH):
            tile_length = min(TILE_LENGTH, max_length - tile_start)
            load_tile(source, tile_start, tile_length, width, row_offsets, counts)
            # Four independent accumulators hide the latency of the multiply-add.
            for first_lane in range(0, LANES, 4):
                for column in range(0, width, LANES):
                    a = b = c = d = splat(0)
                    for entry in range(first_lane, tile_length * LANES, LANES):
                        a = _add_scaled_row(a, dense, row_offsets, counts, entry, column)
                        b = _add_scaled_row(b, dense, row_offsets, counts, entry + 1, column)
                        c = _add_scaled_row(c, dense, row_offsets, counts, entry + 2, column)
                        d = _add_scaled_row(d, dense, row_offsets, counts, entry + 3, column)
                    for lane, total in enumerate((a, b, c, d), first_lane):
                        if group * LANES + lane < len(order):
                            offset = lane_rows[2, lane] * width + column
                            store(out, offset, load(out, offset) + total)


def multiply_by_dense(matrix: SortedRows, dense: Floats) -> Floats:
    """Return ``matrix @ dense``, in float32."""
    padded, n_columns = to_padded_array(dense, LANES), dense.shape[1]
    out = allocate_padded_array(matrix.rows.n_rows, n_columns, LANES)
    cost_ns = matrix.estimated_nnz * padded.shape[1] / 16
    run_parallel(
        _multiply_kernel, matrix.n_row_groups, cost_ns, matrix.kernel_arguments, padded, out
    )
    return out[:, :n_columns]


def matmat(counts: Counts, dense: Floats) -> Floats:
    """Implement `Backend.matmat`."""
    blocks = counts.iterate_packed_blocks()
    return np.concatenate([multiply_by_dense(block.by_cell, dense) for block in blocks])


def rmatmat(counts: Counts, dense: Floats) -> Floats:
    """Implement `Backend.rmatmat`."""
    blocks = counts.iterate_packed_blocks()
    return reduce(
        np.add, (multiply_by_dense(block.by_gene, dense[block.cells]) for block in blocks)
    )
