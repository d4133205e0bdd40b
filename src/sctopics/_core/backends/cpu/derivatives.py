"""The derivatives of the losses of `LANES` rows, each in its own lane.

A row with counts x has the rates r = B w, where B holds the fixed factor's rows and w >= 0 is
unknown. Its loss is c.w - sum x log r, with c the column sums of B. So all that the non-zeros
contribute is

    the data term   g = sum (x / r) b        (the gradient is c - g)
    the Hessian     H = sum (x / r^2) b b'   (and g = H w)
    the divergence  D = sum x log(x / r)

and each of these is additive over blocks of columns. Arrays of vectors are flat: entry k starts at
``k * LANES``, and H is get_hessian_offset by rows of its lower triangle.
"""

from typing import Any

import numpy as np

from ...matrix.packing import TILE_LENGTH, load_tile
from ...simd.jit import inlined
from ...simd.lanes import (
    GATHER_WIDTH,
    gather_eight_columns,
    gather_four_columns,
    store_four_vectors,
)
from ...simd.vector import LANES, fma, lane_sum, load, log, maximum, minimum, splat, store
from ...types import Floats, Integers

#: Tuples of vectors, and three of those. The compiler keeps them in registers.
type Vectors = Any
type Tile = tuple[Vectors, Vectors, Vectors]

#: H is computed in square tiles of this size, which fit the 16 registers of AVX2.
TILE = 3
#: AVX-512 has 32, which hold the 21 sums of six topics.
_HAS_32_REGISTERS = LANES == 16
#: With these bounds, a count whose rate is 0, as in an excluded gene, has no effect.
_MIN_RATE = np.float32(1e-20)
_MAX_WEIGHT = np.float32(1e30)
TINY = np.float32(1e-30)


@inlined
def get_hessian_offset(row: int, column: int) -> int:
    """Return the offset of H[row, column] in the lower triangle, for column <= row."""
    return ((row * (row + 1) >> 1) + column) * LANES


@inlined
def _load_triple(array: Floats, offset: int) -> Vectors:
    return load(array, offset), load(array, offset + LANES), load(array, offset + 2 * LANES)


@inlined
def _create_zeros() -> Vectors:
    return splat(0), splat(0), splat(0)


@inlined
def _fma_triple(sums: Vectors, a: Floats, b: Vectors) -> Vectors:
    return fma(a, b[0], sums[0]), fma(a, b[1], sums[1]), fma(a, b[2], sums[2])


@inlined
def _scale_triple(a: Floats, b: Vectors) -> Vectors:
    return a * b[0], a * b[1], a * b[2]


@inlined
def _add_outer_product(tile: Tile, a: Vectors, b: Vectors) -> Tile:
    """Add a b'. On the diagonal of H, the compiler drops the sums that `_add_tile` leaves out."""
    first, second = _fma_triple(tile[0], a[0], b), _fma_triple(tile[1], a[1], b)
    return first, second, _fma_triple(tile[2], a[2], b)


@inlined
def add_vector(array: Floats, offset: int, vector: Floats) -> None:
    """Add `vector` to the `LANES` values at `offset`."""
    store(array, offset, load(array, offset) + vector)


@inlined
def _add_triple(statistics: Floats, offset: int, values: Vectors, count: int) -> None:
    add_vector(statistics, offset, values[0])
    if count > 1:
        add_vector(statistics, offset + LANES, values[1])
    if count > 2:
        add_vector(statistics, offset + 2 * LANES, values[2])


@inlined
def _add_tile(hessian: Floats, row: int, column: int, tile: Tile, on_diagonal: bool) -> None:
    _add_triple(hessian, get_hessian_offset(row, column), tile[0], 1 if on_diagonal else TILE)
    _add_triple(hessian, get_hessian_offset(row + 1, column), tile[1], 2 if on_diagonal else TILE)
    _add_triple(hessian, get_hessian_offset(row + 2, column), tile[2], np.int64(TILE))


@inlined
def _add_hessian(
    hessian: Floats,
    first_row: int,
    rank: int,
    weights: Floats,
    weighted: Floats,
    basis: Floats,
    stride: int,
    n_steps: int,
) -> None:
    for row in range(first_row, rank, TILE):
        tile = _create_zeros(), _create_zeros(), _create_zeros()
        for step in range(n_steps):
            b = _load_triple(basis, step * stride + row * LANES)
            a = _scale_triple(load(weights, step * LANES), b)
            tile = _add_outer_product(tile, a, b)
            store(weighted, step * TILE * LANES, a[0])
            store(weighted, (step * TILE + 1) * LANES, a[1])
            store(weighted, (step * TILE + 2) * LANES, a[2])
        _add_tile(hessian, row, row, tile, np.bool_(True))
        for column in range(0, row, TILE):
            tile = _create_zeros(), _create_zeros(), _create_zeros()
            for step in range(n_steps):
                b = _load_triple(basis, step * stride + column * LANES)
                tile = _add_outer_product(tile, _load_triple(weighted, step * TILE * LANES), b)
            _add_tile(hessian, row, column, tile, np.bool_(False))


@inlined
def _add_data_term(
    statistics: Floats,
    first_row: int,
    rank: int,
    weights: Floats,
    basis: Floats,
    stride: int,
    n_steps: int,
) -> None:
    for row in range(first_row, rank, TILE):
        sums = _create_zeros()
        for step in range(n_steps):
            b = _load_triple(basis, step * stride + row * LANES)
            sums = _fma_triple(sums, load(weights, step * LANES), b)
        _add_triple(statistics, row * LANES, sums, np.int64(TILE))


@inlined
def _add_to_rate(rate: Floats, b: Vectors, values: Floats, column: int) -> Floats:
    offset = column * LANES
    even = fma(b[2], load(values, offset + 2 * LANES), b[0] * load(values, offset))
    partial = fma(b[1], load(values, offset + LANES), even)
    # Only the last addition depends on the previous columns.
    return rate + fma(b[3], load(values, offset + 3 * LANES), partial)


@inlined
def _gather_step(
    fixed: Floats,
    gather_offsets: Integers,
    step: int,
    values: Floats,
    basis: Floats,
    offset: int,
    store_basis: bool,
) -> tuple[Floats, Vectors, Vectors]:
    """Return r, and the first two triples of b. With `store_basis`, store all of b in `basis`."""
    width, rate = fixed.shape[1], splat(0)
    low = high = rate, rate, rate, rate
    if width & GATHER_WIDTH:
        low = gather_four_columns(fixed, gather_offsets, step * LANES, width - GATHER_WIDTH)
        rate = _add_to_rate(rate, low, values, width - GATHER_WIDTH)
        if store_basis:
            store_four_vectors(basis, offset + (width - GATHER_WIDTH) * LANES, low)
    for column in range((width & -2 * GATHER_WIDTH) - 2 * GATHER_WIDTH, -1, -2 * GATHER_WIDTH):
        eight = gather_eight_columns(fixed, gather_offsets, step * LANES, column)
        low, high = eight[:4], eight[4:]
        rate = _add_to_rate(
            _add_to_rate(rate, low, values, column), high, values, column + GATHER_WIDTH
        )
        if store_basis:
            store_four_vectors(basis, offset + column * LANES, low)
            store_four_vectors(basis, offset + (column + GATHER_WIDTH) * LANES, high)
    return rate, low[:3], (low[3], high[0], high[1])


@inlined
def _compute_weight(
    count: Floats, rate: Floats, second_order: bool, with_divergence: bool, divergence: Floats
) -> tuple[Floats, Floats]:
    """Return x / r or x / r^2, and the updated `divergence`."""
    inverse = splat(1) / maximum(rate, splat(_MIN_RATE))
    weight = count * inverse
    if with_divergence:
        divergence = fma(count, log(weight), divergence)
    return minimum(weight * inverse, splat(_MAX_WEIGHT)) if second_order else weight, divergence


@inlined
def _add_steps(
    fixed: Floats,
    gather_offsets: Integers,
    n_steps: int,
    values: Floats,
    rank: int,
    n_leading: int,
    second_order: bool,
    with_divergence: bool,
    workspace: Floats,
    statistics: Floats,
) -> Floats:
    """Add `n_steps` non-zeros of each lane to `statistics`, and return their D.

    The sums for the first `n_leading` topics, 3 or 6, are updated while b is still in registers.
    """
    size, stride = TILE_LENGTH * LANES, (fixed.shape[1] + TILE) * LANES
    weights, weighted, basis = workspace, workspace[size:], workspace[(1 + TILE) * size :]
    divergence = splat(0)
    tile_00 = tile_10 = tile_11 = _create_zeros(), _create_zeros(), _create_zeros()
    for step in range(n_steps):
        rate, first, second = _gather_step(
            fixed, gather_offsets, step, values, basis, step * stride, rank > n_leading
        )
        count = load(weights, step * LANES)
        weight, divergence = _compute_weight(count, rate, second_order, with_divergence, divergence)
        if second_order:
            tile_00 = _add_outer_product(tile_00, _scale_triple(weight, first), first)
            a = _scale_triple(weight, second)
            tile_10 = _add_outer_product(tile_10, a, first)
            tile_11 = _add_outer_product(tile_11, a, second)
        else:
            # The first two rows of the tile hold g.
            first_sums = _fma_triple(tile_00[0], weight, first)
            tile_00 = first_sums, _fma_triple(tile_00[1], weight, second), tile_00[2]
        store(weights, step * LANES, weight)

    zero, three = np.int64(0), np.int64(TILE)
    if second_order:
        _add_tile(statistics, zero, zero, tile_00, np.bool_(True))
        if n_leading > TILE:
            _add_tile(statistics, three, zero, tile_10, np.bool_(False))
            _add_tile(statistics, three, three, tile_11, np.bool_(True))
        _add_hessian(statistics, n_leading, rank, weights, weighted, basis, stride, n_steps)
    else:
        _add_triple(statistics, zero, tile_00[0], three)
        if n_leading > TILE:
            _add_triple(statistics, three * LANES, tile_00[1], three)
        _add_data_term(statistics, n_leading, rank, weights, basis, stride, n_steps)
    return divergence


@inlined
def _add_in_stages(
    fixed: Floats,
    gather_offsets: Integers,
    n_steps: int,
    values: Floats,
    rank: int,
    with_divergence: bool,
    workspace: Floats,
    statistics: Floats,
) -> Floats:
    """Compute H as `_add_steps` does, in short loops that pipeline with few registers."""
    size, stride = TILE_LENGTH * LANES, (fixed.shape[1] + TILE) * LANES
    weights, rates, basis = workspace, workspace[size:], workspace[(1 + TILE) * size :]
    divergence, true = splat(0), np.bool_(True)
    for step in range(n_steps):
        rate = _gather_step(fixed, gather_offsets, step, values, basis, step * stride, true)[0]
        store(rates, step * LANES, rate)
    for offset in range(0, n_steps * LANES, LANES):
        count, rate = load(weights, offset), load(rates, offset)
        weight, divergence = _compute_weight(count, rate, true, with_divergence, divergence)
        store(weights, offset, weight)
    _add_hessian(statistics, np.int64(0), rank, weights, rates, basis, stride, n_steps)
    return divergence


@inlined
def _apply_column_weights(
    counts: Floats, gather_offsets: Integers, n_steps: int, width: int, column_weights: Floats
) -> None:
    """Weight each count by its column. The multiplication and shift divide by `width`."""
    inverse = np.uint64(2**32 // width + 1)
    for offset in range(np.uint64(n_steps * LANES)):
        column = np.uint32(gather_offsets[offset]) * inverse >> np.uint64(32)
        counts[offset] *= column_weights[column]


@inlined
def get_workspace_size(width: int) -> int:
    """Return the length of the `workspace` that `add_derivatives` requires."""
    return TILE_LENGTH * LANES * (1 + TILE + width + TILE)


@inlined
def add_derivatives(
    source: tuple[Integers, Floats, int, int, Integers],
    max_length: int,
    column_weights: Floats,
    fixed: Floats,
    values: Floats,
    lane_weights: Floats,
    rank: int,
    second_order: bool,
    with_divergence: bool,
    gather_offsets: Integers,
    workspace: Floats,
    statistics: Floats,
) -> float:
    """Add H (or g, if not `second_order`) to `statistics`, and return the weighted sum of D.

    `source` is that of `load_tile`, `values` holds w, and `gather_offsets` has STEPS x LANES.
    """
    divergence, width, outputs = 0.0, fixed.shape[1], (with_divergence, workspace, statistics)
    # Typed constants, since each literal would compile another version of the callee.
    three, six, true, false = np.int64(TILE), np.int64(2 * TILE), np.bool_(True), np.bool_(False)
    for first_step in range(0, max_length, TILE_LENGTH):
        n_steps = min(TILE_LENGTH, max_length - first_step)
        load_tile(source, first_step, n_steps, width, gather_offsets, workspace)
        if len(column_weights):
            _apply_column_weights(workspace, gather_offsets, n_steps, width, column_weights)
        # With constant arguments, each call compiles to its own loop, without the unused sums.
        if second_order and not _HAS_32_REGISTERS:
            sums = _add_in_stages(fixed, gather_offsets, n_steps, values, rank, *outputs)
        elif second_order and rank > TILE:
            sums = _add_steps(fixed, gather_offsets, n_steps, values, rank, six, true, *outputs)
        elif second_order:
            sums = _add_steps(fixed, gather_offsets, n_steps, values, rank, three, true, *outputs)
        elif rank > TILE:
            sums = _add_steps(fixed, gather_offsets, n_steps, values, rank, six, false, *outputs)
        else:
            sums = _add_steps(fixed, gather_offsets, n_steps, values, rank, three, false, *outputs)
        if with_divergence:
            divergence += lane_sum(sums * lane_weights)
    return divergence
