"""LLVM intrinsics for scalar operations that numba lacks. Addresses are int64 values, and all conversions are exact."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lakm_scale.kernels.jit.instruction_set import ISA
from lakm_scale.kernels.jit.ir_building import emit_call

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16 = ir.HalfType()
F32 = ir.FloatType()
F64 = ir.DoubleType()
_FALSE = ir.IntType(1)(0)
_MANTISSA_SHIFT = 23 - 10  # mantissa bits of float32, minus those of float16
_FLOAT16_FIELD_MASK = 0x8FFFFFFF - 2**32  # as int32; clears the three exponent bits that sign extension filled
_EXPONENT_BIAS_FACTOR = 2.0 ** (127 - 15)  # exponent bias of float32, minus that of float16
# Arguments of llvm.prefetch.
_PREFETCH_FOR_READ = I32(0)
_PREFETCH_TO_ALL_LEVELS = I32(3)
_PREFETCH_DATA_CACHE = I32(1)


def emit_float16_to_float32(builder: Any, bits: Any, has_half: bool) -> Any:
    """Emit the float32 value of finite float16 `bits`, a scalar or a vector."""

    def match_shape(element: Any) -> Any:
        return ir.VectorType(element, bits.type.count) if isinstance(bits.type, ir.VectorType) else element

    if has_half:
        return builder.fpext(builder.bitcast(bits, match_shape(F16)), match_shape(F32))
    # Shift the exponent and mantissa to their float32 positions, then correct the exponent bias.
    shifted = builder.shl(builder.sext(bits, match_shape(I32)), match_shape(I32)(_MANTISSA_SHIFT))
    fields = builder.and_(shifted, match_shape(I32)(_FLOAT16_FIELD_MASK))
    return builder.fmul(builder.bitcast(fields, match_shape(F32)), match_shape(F32)(_EXPONENT_BIAS_FACTOR))


@intrinsic
def to_float64(typing_context: Any, value: Any) -> Any:
    """Convert one element of an `as_kernel_input` array to float64. A uint16 element holds the bits of a float16."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if value == types.uint16:
            return builder.fpext(emit_float16_to_float32(builder, arguments[0], ISA.has_float16), F64)
        return context.cast(builder, arguments[0], value, types.float64)

    return types.float64(value), emit


@intrinsic
def compute_difference_cost(typing_context: Any, difference: Any, is_manhattan: Any) -> Any:
    """Return the square of a float64 `difference` if `is_manhattan` is None, and otherwise its absolute value."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if is_manhattan == types.none:
            return builder.fmul(arguments[0], arguments[0])
        return builder.call(builder.module.declare_intrinsic("llvm.fabs", [F64]), arguments[:1])

    return types.float64(types.float64, is_manhattan), emit


@intrinsic
def trailing_zeros(typing_context: Any, value: Any) -> Any:
    """The number of zero bits below the lowest one bit of an integer; its width in bits if it is 0."""
    return value(value), lambda context, builder, signature, arguments: builder.cttz(arguments[0], _FALSE)


@intrinsic
def leading_zeros(typing_context: Any, value: Any) -> Any:
    """The number of zero bits above the highest one bit of an integer; its width in bits if it is 0."""
    return value(value), lambda context, builder, signature, arguments: builder.ctlz(arguments[0], _FALSE)


def _make_select_intrinsic(comparison: str, flags: tuple[str, ...] = ()) -> Any:
    """Make an intrinsic for `left if left <comparison> right else right`, with LLVM fast-math `flags`."""

    @intrinsic
    def select(typing_context: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.select(builder.fcmp_ordered(comparison, *arguments, flags=flags), *arguments, flags=flags)

        return left(left, left), emit

    return select


# One instruction each, unlike `min` and `max`. If either argument is NaN, they return the second.
fast_min = _make_select_intrinsic("<")
fast_max = _make_select_intrinsic(">")
# These assume no NaN, so a loop that reduces by them vectorizes.
finite_min = _make_select_intrinsic("<", ("nnan", "nsz"))
finite_max = _make_select_intrinsic(">", ("nnan", "nsz"))


@intrinsic
def prefetch(typing_context: Any, address: Any) -> Any:
    """Prefetch the cache line at an integer address. An invalid address does not fault."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(types.int64), emit


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emit a prefetch of the cache line at the int64 value `address`."""
    pointer = builder.inttoptr(address, I8.as_pointer())
    options = [_PREFETCH_FOR_READ, _PREFETCH_TO_ALL_LEVELS, _PREFETCH_DATA_CACHE]
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, *options])


@intrinsic
def never_inline(typing_context: Any) -> Any:
    """Mark the calling kernel `noinline`, so that all of its callers share one copy of its machine code."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.function.attributes.discard("alwaysinline")  # numba propagates it from an inlined caller
        builder.function.attributes.add("noinline")

    return types.void(), emit


@intrinsic
def get_address(typing_context: Any, array: Any) -> Any:
    """Return the address of the first element of `array`, as an int64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, arguments[0]).data, I64)

    return types.int64(array), emit


def _make_copy_intrinsic(name: str) -> Any:
    """Make an intrinsic that calls the LLVM function `name` with integer addresses and a byte count."""

    @intrinsic
    def copy(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            target_address, source_address, byte_count = arguments
            target_pointer = builder.inttoptr(target_address, I8.as_pointer())
            source_pointer = builder.inttoptr(source_address, I8.as_pointer())
            function = builder.module.declare_intrinsic(name, [target_pointer.type, source_pointer.type, I64])
            builder.call(function, [target_pointer, source_pointer, byte_count, _FALSE])  # not volatile

        return types.void(types.int64, types.int64, types.int64), emit

    return copy


copy_bytes = _make_copy_intrinsic("llvm.memcpy")
move_bytes = _make_copy_intrinsic("llvm.memmove")  # the ranges may overlap
