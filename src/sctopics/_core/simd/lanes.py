"""Moving data between padded row-major arrays and vectors that hold one row in each lane."""

from functools import reduce
from itertools import batched
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..types import Floats, Integers
from .jit import inlined
from .vector import (
    FLOAT_VECTOR,
    INT32,
    INT_VECTOR,
    LANES,
    emit_broadcast,
    emit_llvm_call,
    emit_pointer,
    emit_shuffle,
    is_float32_array,
    load,
    store,
    vector_type,
)

#: The number of columns in the narrowest gather. Rows are padded to a multiple of it.
GATHER_WIDTH = 4


def allocate_padded_array(
    n_rows: int, n_columns: int, multiple: int = GATHER_WIDTH, *, zeros: bool = True
) -> Floats:
    """Allocate a float32 array with padded rows, aligned to a cache line."""
    width = -(-n_columns // multiple) * multiple
    buffer = (np.zeros if zeros else np.empty)(n_rows * width + 16, np.float32)
    alignment_offset = -buffer.__array_interface__["data"][0] % 64 // 4
    return buffer[alignment_offset : alignment_offset + n_rows * width].reshape(n_rows, width)


def to_padded_array(values: Floats, multiple: int = GATHER_WIDTH) -> Floats:
    """Copy a matrix into a padded array, whose width is a multiple of `multiple`."""
    array = allocate_padded_array(len(values), values.shape[1], multiple)
    array[:, : values.shape[1]] = values
    return array


def _emit_tile_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Emit the transpose of each 4 x 4 tile in four vectors."""

    def interleave(a: Any, b: Any, pattern: tuple[int, ...]) -> Any:
        # In a pattern, 0 to 3 select from a's tile and 4 to 7 from b's.
        tile_lanes = [lane % 4 + lane // 4 * LANES for lane in pattern]
        lanes = [start + lane for start in range(0, LANES, GATHER_WIDTH) for lane in tile_lanes]
        return emit_shuffle(builder, a, b, lanes)

    singles, pairs = ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7))
    rows = [interleave(rows[i], rows[i + 1], pattern) for i in (0, 2) for pattern in singles]
    return [interleave(rows[i], rows[i + 2], pattern) for i in (0, 1) for pattern in pairs]


def _emit_concatenation(builder: Any, parts: list[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    first = _emit_concatenation(builder, parts[: len(parts) // 2])
    second = _emit_concatenation(builder, parts[len(parts) // 2 :])
    return emit_shuffle(builder, first, second, range(2 * first.type.count))


def _emit_transpose(builder: Any, rows: list[Any]) -> list[Any]:
    """Emit one vector for each column, from one row of 4, 8 or `LANES` values for each lane."""
    group_size, groups = GATHER_WIDTH * LANES // rows[0].type.count, []
    # Transposing within the 4 x 4 tiles is cheap. After that, only entire tiles are permuted.
    for start in range(0, LANES, group_size):
        group_rows = rows[start : start + group_size]
        vectors = [
            _emit_concatenation(builder, group_rows[j::GATHER_WIDTH]) for j in range(GATHER_WIDTH)
        ]
        groups.append(_emit_tile_transpose(builder, vectors))
    even_tiles = [
        start + j for start in range(0, 2 * LANES, 2 * GATHER_WIDTH) for j in range(GATHER_WIDTH)
    ]
    for _ in range(len(groups).bit_length() - 1):
        groups = [
            [emit_shuffle(builder, a, b, lanes) for a, b in zip(first, second, strict=True)]
            for lanes in (even_tiles, [lane + GATHER_WIDTH for lane in even_tiles])
            for first, second in batched(groups, 2, strict=True)
        ]
    return [column for group in groups for column in group]


def _emit_row_pointers(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    """Emit a pointer to `width` columns of each lane's row."""
    (array_type, offsets_type), (array, row_offsets, offset, column) = signature.args[:2], args[:4]
    segment_type, pointers = ir.VectorType(ir.FloatType(), width), []
    for lane in range(LANES):
        index = builder.add(offset, offset.type(lane))
        pointer = emit_pointer(context, builder, offsets_type, row_offsets, index, INT32)
        start = builder.add(builder.zext(builder.load(pointer), column.type), column)
        pointers.append(emit_pointer(context, builder, array_type, array, start, segment_type))
    return pointers


def _define_gather(width: int) -> Any:
    def gather(typing_context: Any, array: Any, row_offsets: Any, offset: Any, column: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointers = _emit_row_pointers(context, builder, signature, args, width)
            rows = [builder.load(pointer, align=4) for pointer in pointers]
            return context.make_tuple(builder, return_type, _emit_transpose(builder, rows))

        if not is_float32_array(array) or row_offsets.dtype != types.int32:
            return None
        return_type = types.UniTuple(vector_type, width)
        return return_type(array, row_offsets, types.intp, types.intp), codegen

    return intrinsic(gather)


#: Return 4 or 8 vectors. The jth has array[row_offsets[offset + lane] + column + j] per lane.
gather_four_columns, gather_eight_columns = (
    _define_gather(GATHER_WIDTH),
    _define_gather(2 * GATHER_WIDTH),
)


@intrinsic
def _scatter_four_columns(
    typing_context: Any, array: Any, row_offsets: Any, offset: Any, column: Any, vectors: Any
) -> Any:
    """Store four vectors into four columns: the inverse of the four-column gather."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows = _emit_tile_transpose(builder, cgutils.unpack_tuple(builder, args[4]))
        pointers = _emit_row_pointers(context, builder, signature, args, GATHER_WIDTH)
        for lane, pointer in enumerate(pointers):
            row, tile_start = rows[lane % GATHER_WIDTH], lane - lane % GATHER_WIDTH
            segment = emit_shuffle(builder, row, row, range(tile_start, tile_start + GATHER_WIDTH))
            builder.store(segment, pointer, align=4)

    return types.void(array, row_offsets, types.intp, types.intp, vectors), codegen


@inlined
def store_four_vectors(array: Floats, offset: int, vectors: Any) -> None:
    """Store four vectors contiguously, from `offset` on."""
    store(array, offset, vectors[0])
    store(array, offset + LANES, vectors[1])
    store(array, offset + 2 * LANES, vectors[2])
    store(array, offset + 3 * LANES, vectors[3])


@inlined
def _set_row_offsets(row_offsets: Integers, rows: Integers, width: int) -> None:
    for lane in range(LANES):
        row_offsets[lane] = rows[lane] * width


@inlined
def gather_rows(array: Floats, rows: Integers, row_offsets: Integers, vectors: Floats) -> None:
    """Copy ``array[rows[lane]]`` into each lane of `vectors`. `row_offsets` is scratch space."""
    _set_row_offsets(row_offsets, rows, array.shape[1])
    for column in range(0, array.shape[1], GATHER_WIDTH):
        store_four_vectors(
            vectors, column * LANES, gather_four_columns(array, row_offsets, 0, column)
        )


@inlined
def scatter_rows(array: Floats, rows: Integers, row_offsets: Integers, vectors: Floats) -> None:
    """Copy each lane of `vectors` into ``array[rows[lane]]``. `row_offsets` is scratch space."""
    _set_row_offsets(row_offsets, rows, array.shape[1])
    for column in range(0, array.shape[1], GATHER_WIDTH):
        offset = column * LANES
        first, second = load(vectors, offset), load(vectors, offset + LANES)
        third, fourth = load(vectors, offset + 2 * LANES), load(vectors, offset + 3 * LANES)
        _scatter_four_columns(array, row_offsets, 0, column, (first, second, third, fourth))


def _emit_segment_loads(
    context: Any, builder: Any, array: Any, starts: Any, lengths: Any, result_type: Any
) -> Any:
    """Emit a vector load from each of `starts`, with zeros from the lane in `lengths` on."""
    masked_load = f"llvm.masked.load.v{LANES}{'i32' if result_type.element == INT32 else 'f32'}.p0"
    limits = (emit_broadcast(builder, builder.trunc(length, INT32)) for length in lengths)
    masks = [builder.icmp_signed("<", INT_VECTOR(list(range(LANES))), limit) for limit in limits]

    def emit_address(start: Any) -> Any:
        return builder.bitcast(builder.gep(array.data, [start]), result_type.as_pointer())

    def emit_masked_load(start: Any, mask: Any) -> Any:
        arguments = [emit_address(start), INT32(4), mask, result_type(None)]
        return emit_llvm_call(builder, masked_load, result_type, arguments)

    if "+avx" in context.codegen().magic_tuple()[2].split(","):
        return list(map(emit_masked_load, starts, masks, strict=True))

    # Without AVX, as on Arm, a masked load branches on each element. So load full vectors and
    # zero their tails, unless a load would pass the end of the array.
    starts = [
        builder.select(builder.icmp_signed(">", length, length.type(0)), start, start.type(0))
        for start, length in zip(starts, lengths, strict=True)
    ]
    max_start = builder.sub(array.nitems, array.nitems.type(LANES))
    in_bounds = [builder.icmp_signed("<=", start, max_start) for start in starts]
    results = [cgutils.alloca_once(builder, result_type) for _ in starts]
    with builder.if_else(reduce(builder.and_, in_bounds), likely=True) as (fast_path, slow_path):
        with fast_path:
            for start, mask, result in zip(starts, masks, results, strict=True):
                loaded = builder.load(emit_address(start), align=4)
                builder.store(builder.select(mask, loaded, result_type(None)), result)
        with slow_path:
            for start, mask, result in zip(starts, masks, results, strict=True):
                builder.store(emit_masked_load(start, mask), result)
    return [builder.load(result) for result in results]


@intrinsic
def transpose_tile(
    typing_context: Any, source: Any, bounds: Any, skip: Any, scale: Any, out: Any, offset: Any
) -> Any:
    """Set out[offset + j * LANES + lane] = scale * source[bounds[0, lane] + skip + j], j < LANES.

    `source` is int32 or float32, and counts as 0 from index ``bounds[1, lane]`` on.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source_value, bounds_value, skip, scale, out_value, offset = args
        result_type, intp, starts, lengths = ir.VectorType(scale.type, LANES), offset.type, [], []
        multiply = builder.mul if scale.type == INT32 else builder.fmul
        for lane in range(LANES):
            start, stop = (
                builder.load(emit_pointer(context, builder, bounds, bounds_value, intp(i), intp))
                for i in (lane, LANES + lane)
            )
            starts.append(builder.add(start, skip))
            lengths.append(builder.sub(stop, starts[-1]))
            if context.enable_boundscheck:
                with builder.if_then(builder.icmp_signed(">", lengths[-1], intp(0))):
                    for index in (starts[-1], builder.sub(stop, intp(1))):
                        emit_pointer(context, builder, source, source_value, index, scale.type)
        array = context.make_array(source)(context, builder, source_value)
        rows = _emit_segment_loads(context, builder, array, starts, lengths, result_type)
        for j, column in enumerate(_emit_transpose(builder, rows)):
            index = builder.add(offset, intp(j * LANES))
            scaled = multiply(column, emit_broadcast(builder, scale))
            pointer = emit_pointer(context, builder, out, out_value, index, result_type)
            builder.store(scaled, pointer, align=4)

    if source.dtype != out.dtype or source.layout != "C":
        return None
    return types.void(source, bounds, types.intp, source.dtype, out, types.intp), codegen


@intrinsic
def unpack_words(
    typing_context: Any, words: Any, offset: Any, n_bits: Any, scale: Any, out: Any, out_offset: Any
) -> Any:
    """Store the low `n_bits` of `LANES` words, times `scale`, in `out`. Return the high bits."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        source = emit_pointer(context, builder, words, args[0], args[1], INT_VECTOR)
        packed, shift = builder.load(source, align=4), emit_broadcast(builder, args[2])
        ones = INT_VECTOR([1] * LANES)
        low_bits = builder.and_(packed, builder.sub(builder.shl(ones, shift), ones))
        target = emit_pointer(context, builder, out, args[4], args[5], INT_VECTOR)
        builder.store(builder.mul(low_bits, emit_broadcast(builder, args[3])), target, align=4)
        return builder.sitofp(builder.lshr(packed, shift), FLOAT_VECTOR)

    return vector_type(words, types.intp, types.int32, types.int32, out, types.intp), codegen


@intrinsic
def prefetch(typing_context: Any, source: Any, index: Any) -> Any:
    """Prefetch ``source[index]`` into the cache. An index out of bounds is harmless."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(source)(context, builder, args[0]).data
        pointer = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        arguments = [pointer, INT32(0), INT32(3), INT32(1)]
        emit_llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)

    return types.void(source, types.intp), codegen
