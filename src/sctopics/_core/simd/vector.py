"""A vector of float32 lanes for kernels, on generic LLVM vectors, which every CPU can lower.

Vectors support + - * / with each other. An offset is a flat index into a C-contiguous array, and
is checked if numba's bounds checking is enabled. `emit_*` functions generate LLVM IR.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model

from ..types import Floats
from .jit import inlined_with_allocation

_CPU_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _CPU_FEATURES else 8

INT32 = ir.IntType(32)
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)


class VectorType(types.Type):
    """numba's type for `LANES` float32 values."""

    def __init__(self) -> None:
        super().__init__(f"Vector{LANES}")


vector_type = VectorType()


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOAT_VECTOR)


def emit_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any, pointee_type: Any
) -> Any:
    """Emit a pointer to a scalar or a vector at `offset` in `array`."""
    array_struct = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        last_offset = builder.add(offset, offset.type(getattr(pointee_type, "count", 1) - 1))
        for index in (offset, last_offset):
            cgutils.do_boundscheck(context, builder, index, array_struct.nitems)
    return builder.bitcast(builder.gep(array_struct.data, [offset]), pointee_type.as_pointer())


def emit_shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    """Emit a vector of the given `lanes` of the concatenation of `a` and `b`."""
    return builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(list(lanes)))


def emit_broadcast(builder: Any, value: Any) -> Any:
    """Emit a vector that repeats a scalar."""
    undefined = ir.VectorType(value.type, LANES)(ir.Undefined)
    first = builder.insert_element(undefined, value, INT32(0))
    return builder.shuffle_vector(first, undefined, INT_VECTOR(None))


def emit_llvm_call(builder: Any, name: str, return_type: Any, arguments: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def is_float32_array(array: Any) -> bool:
    """Return whether a numba type is a C-contiguous float32 array."""
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load the vector that starts at `offset`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = emit_pointer(context, builder, array, args[0], args[1], FLOAT_VECTOR)
        return builder.load(pointer, align=4)

    return (vector_type(array, types.intp), codegen) if is_float32_array(array) else None


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store a vector at `offset`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = emit_pointer(context, builder, array, args[0], args[1], FLOAT_VECTOR)
        builder.store(args[2], pointer, align=4)

    signature = types.void(array, types.intp, vector_type)
    return (signature, codegen) if is_float32_array(array) else None


@intrinsic
def splat(typing_context: Any, value: Any) -> Any:
    """Broadcast a scalar to every lane."""
    return vector_type(types.float32), lambda _, builder, __, args: emit_broadcast(builder, *args)


def _define_unary(emit: Callable[..., Any], return_type: Any = vector_type) -> Any:
    signature = return_type(vector_type)
    return intrinsic(lambda _, a: (signature, lambda _, builder, __, args: emit(builder, *args)))


def _define_binary(emit: Callable[..., Any]) -> Any:
    signature = vector_type(vector_type, vector_type)
    return intrinsic(lambda _, a, b: (signature, lambda _, builder, __, args: emit(builder, *args)))


def _emit_select(builder: Any, a: Any, b: Any, comparison: str) -> Any:
    """Emit ``a if a <comparison> b else b``, in each lane."""
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _emit_reduction(builder: Any, value: Any, combine: Callable[..., Any]) -> Any:
    """Emit a reduction of the lanes in float64, pairwise, in a fixed order."""
    value = builder.fpext(value, ir.VectorType(ir.DoubleType(), LANES))
    while (half := value.type.count // 2) >= 1:
        halves = range(half), range(half, 2 * half)
        value = combine(builder, *(emit_shuffle(builder, value, value, lanes) for lanes in halves))
    return builder.extract_element(value, INT32(0))


_emit_max = partial(_emit_select, comparison=">")
#: The maximum or minimum of a and b in each lane; b where a is NaN.
maximum, minimum = _define_binary(_emit_max), _define_binary(partial(_emit_select, comparison="<"))
#: 1 where a > b, else 0.
compare_greater = _define_binary(
    lambda builder, a, b: builder.uitofp(builder.fcmp_ordered(">", a, b), a.type)
)
absolute = _define_unary(
    lambda builder, a: emit_llvm_call(builder, f"llvm.fabs.v{LANES}f32", a.type, [a])
)
lane_sum = _define_unary(partial(_emit_reduction, combine=ir.IRBuilder.fadd), types.float64)
lane_max = _define_unary(partial(_emit_reduction, combine=_emit_max), types.float64)


def _overload_operators(operators: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    operation = _define_binary(emit)

    # No annotations, since numba requires the same signature as the implementation's.
    def select_implementation(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
        return (lambda a, b: operation(a, b)) if a == b == vector_type else None

    for function in operators:
        overload(function, jit_options={"forceinline": True})(select_implementation)


_overload_operators((operator.add, operator.iadd), ir.IRBuilder.fadd)
_overload_operators((operator.sub, operator.isub), ir.IRBuilder.fsub)
_overload_operators((operator.mul, operator.imul), ir.IRBuilder.fmul)
_overload_operators((operator.truediv, operator.itruediv), ir.IRBuilder.fdiv)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, in one instruction where the CPU has one."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_llvm_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, args)

    return vector_type(vector_type, vector_type, vector_type), codegen


def _emit_log(builder: Any, value: Any) -> Any:
    """Emit the logarithm of a vector or a float64, as its exponent plus a polynomial."""
    is_vector = value.type == FLOAT_VECTOR
    dtype, degree = (np.float32, 8) if is_vector else (np.float64, 17)
    integer_type = INT_VECTOR if is_vector else ir.IntType(64)

    def emit_constant(llvm_type: Any, number: Any) -> Any:
        return llvm_type([number.item()] * LANES) if is_vector else llvm_type(number.item())

    def emit_fma(*terms: Any) -> Any:
        name = f"llvm.fmuladd.v{LANES}f32" if is_vector else "llvm.fmuladd.f64"
        return emit_llvm_call(builder, name, value.type, terms)

    # The value is 2^exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    bits = builder.bitcast(value, integer_type)
    n_mantissa_bits = emit_constant(integer_type, np.int32(np.finfo(dtype).nmant))
    min_bits = dtype(np.sqrt(0.5)).view(np.int32 if is_vector else np.int64)
    shifted_bits = builder.sub(bits, emit_constant(integer_type, min_bits))
    exponent = builder.ashr(shifted_bits, n_mantissa_bits)
    mantissa = builder.sub(bits, builder.shl(exponent, n_mantissa_bits))
    f = builder.fsub(builder.bitcast(mantissa, value.type), emit_constant(value.type, dtype(1)))
    polynomial = np.polynomial.Chebyshev.interpolate(
        lambda f: np.log1p(f) / f, degree, domain=(np.sqrt(0.5) - 1, np.sqrt(2) - 1)
    ).convert(kind=np.polynomial.Polynomial)
    series, *coefficients = (emit_constant(value.type, dtype(c)) for c in polynomial.coef[::-1])
    for coefficient in coefficients:
        series = emit_fma(series, f, coefficient)
    # Before AVX-512, only 32-bit integers convert in vectors.
    exponent = builder.sitofp(exponent if is_vector else builder.trunc(exponent, INT32), value.type)
    return emit_fma(series, f, builder.fmul(exponent, emit_constant(value.type, dtype(np.log(2)))))


@intrinsic
def log_float64(typing_context: Any, value: Any) -> Any:
    """Return the logarithm of a float64 without calling libm, which prevents vectorisation."""
    return types.float64(types.float64), lambda _, builder, __, args: _emit_log(builder, *args)


#: The natural logarithm, to float32 precision. At 0 it gives about -88, so that 0 * log(0) is 0.
log = _define_unary(_emit_log)


@intrinsic
def dot_float64(
    typing_context: Any, a: Any, a_start: Any, b: Any, b_start: Any, length: Any
) -> Any:
    """Return the dot product of two float64 segments, whose `length` is a multiple of four."""
    double4 = ir.VectorType(ir.DoubleType(), 4)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total, index_type = cgutils.alloca_once_value(builder, double4([0.0] * 4)), args[4].type
        with cgutils.for_range_slice(builder, index_type(0), args[4], index_type(4)) as (offset, _):
            x, y = (
                emit_pointer(
                    context, builder, array_type, array, builder.add(start, offset), double4
                )
                for array_type, array, start in ((a, *args[:2]), (b, *args[2:4]))
            )
            terms = builder.load(x, align=8), builder.load(y, align=8), builder.load(total)
            builder.store(emit_llvm_call(builder, "llvm.fmuladd.v4f64", double4, terms), total)
        sums = [builder.extract_element(builder.load(total), INT32(lane)) for lane in range(4)]
        return builder.fadd(builder.fadd(sums[0], sums[2]), builder.fadd(sums[1], sums[3]))

    return types.float64(a, types.intp, b, types.intp, types.intp), codegen


@inlined_with_allocation
def allocate_scratch(size: int) -> Floats:
    """Allocate `size` float32 zeros inside a kernel, aligned to a cache line."""
    buffer = np.zeros(size + 16, np.float32)
    alignment_offset = (-np.int64(buffer.ctypes.data) & 63) >> 2
    return buffer[alignment_offset : alignment_offset + size]
