"""Helpers that emit SIMD code as LLVM IR, and expose it to kernels as numba intrinsics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lakm_scale.kernels.jit.instruction_set import ISA, InstructionSet
from lakm_scale.kernels.jit.intrinsics import F32, F64, I8, I16, I32, I64, emit_float16_to_float32
from lakm_scale.kernels.jit.ir_building import emit_call


class VectorEmitter:
    """Emits vector code for the instruction set `isa` and rows of `dtype`.

    The public methods of a subclass are *stages*, whose arguments are 64-bit integers or addresses.
    """

    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        self.builder = builder
        self.isa = isa
        self.dtype = dtype
        self.int32_vector = ir.VectorType(I32, isa.lanes)
        self.float32_vector = ir.VectorType(F32, isa.lanes)
        self.int16_vector = ir.VectorType(I16, 2 * isa.lanes)
        self.element_type = {1: I8, 2: I16, 4: F32, 8: F64}[dtype.itemsize]

    def _subtract_origin(self, values: Any, origin: Any, unit: Any) -> Any:
        """Convert stored `values` to float32 minus vector `unit` of `origin`. Returns the bits as int32."""
        builder = self.builder
        if self.element_type == I8:
            values = (builder.sitofp if self.dtype.kind == "i" else builder.uitofp)(values, self.float32_vector)
        elif self.element_type == I16:
            values = emit_float16_to_float32(builder, values, self.isa.has_float16)
        values = builder.fsub(values, self._load(origin, values.type, unit))
        return builder.bitcast(
            builder.fptrunc(values, self.float32_vector) if self.element_type == F64 else values, self.int32_vector
        )

    def _concatenate(self, vectors: list[Any]) -> Any:
        """Concatenate `vectors`, whose number is a power of two."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self._shuffle(left, right, range(2 * left.type.count)) for left, right in pairs]
        return vectors[0]

    def _reduce_lanes(self, values: Any, combine: Callable[[Any, Any], Any], count: int) -> Any:
        """Combine the halves of a vector until it has `count` lanes."""
        while values.type.count // 2 >= count:
            half = values.type.count // 2
            values = combine(*(self._shuffle(values, values, range(start, start + half)) for start in (0, half)))
        return values

    def _transpose_4x4(self, vectors: list[Any]) -> list[Any]:
        """Transpose four vectors within each group of four lanes."""
        lanes = self.isa.lanes

        def interleave(left: Any, right: Any, *pattern: int) -> Any:
            return self._shuffle(
                left, right, [start + i % 4 + i // 4 * lanes for start in range(0, lanes, 4) for i in pattern]
            )

        low = [interleave(*vectors[i : i + 2], 0, 4, 1, 5) for i in (0, 2)]
        high = [interleave(*vectors[i : i + 2], 2, 6, 3, 7) for i in (0, 2)]
        return [
            interleave(half[0], half[1], *pattern) for half in (low, high) for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def _reduce_four_vectors(self, accumulators: list[Any], combine: Callable[[Any, Any], Any]) -> Any:
        """Reduce each of four vector variables with `combine`. Returns the results as one vector of four lanes."""
        first, second, third, fourth = self._transpose_4x4(
            [self.builder.load(accumulator) for accumulator in accumulators]
        )
        return self._reduce_lanes(combine(combine(first, second), combine(third, fourth)), combine, 4)

    def _multiply_int16_pairs(self, left: Any, right: Any) -> Any:
        """Multiply int16 lanes and add adjacent products as int32: `pmaddwd` for any width and CPU."""
        builder = self.builder
        count = left.type.count
        products = builder.mul(*(builder.sext(factor, ir.VectorType(I32, count)) for factor in (left, right)))
        return builder.add(*(self._shuffle(products, products, range(i, count, 2)) for i in (0, 1)))

    @contextmanager
    def _loop_without_unrolling(self, count: Any) -> Iterator[Any]:
        """Emit a loop of `count` >= 1 iterations, and yield its index. Unrolling would spill its accumulators."""
        builder = self.builder
        preheader = builder.block
        body = builder.append_basic_block()
        exit_block = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        index = builder.phi(I64)
        yield index
        index.add_incoming(I64(0), preheader)
        next_index = builder.add(index, I64(1))
        index.add_incoming(next_index, builder.block)
        # LLVM requires loop metadata to be a distinct node that refers to itself.
        loop_metadata = ir.values.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        loop_metadata.operands = (loop_metadata, builder.module.add_metadata(["llvm.loop.unroll.disable"]))
        builder.cbranch(builder.icmp_signed("!=", next_index, count), body, exit_block).set_metadata(
            "llvm.loop", loop_metadata
        )
        builder.position_at_end(exit_block)

    def _fma(self, left: Any, right: Any, total: Any) -> Any:
        return self._call_intrinsic(f"llvm.fmuladd.v{self.isa.lanes}f32", self.float32_vector, [left, right, total])

    def _select_float(self, comparison: str, left: Any, right: Any) -> Any:
        """Per lane, `left` if `left <comparison> right`, otherwise `right` (also if either is NaN)."""
        return self.builder.select(self.builder.fcmp_ordered(comparison, left, right), left, right)

    def _min_int(self, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", left, right), left, right)

    def _call_intrinsic(self, name: str, result_type: Any, arguments: list[Any]) -> Any:
        return emit_call(self.builder, name, result_type, arguments)

    def _load(self, address: Any, value_type: Any, index: Any) -> Any:
        """Load element `index` of an unaligned array of `value_type` at the integer `address`."""
        return self.builder.load(
            self.builder.gep(self.builder.inttoptr(address, value_type.as_pointer()), [index]), align=1
        )

    def _store(self, value: Any, address: Any, index: Any) -> None:
        self.builder.store(
            value, self.builder.gep(self.builder.inttoptr(address, value.type.as_pointer()), [index]), align=1
        )

    def _shuffle(self, left: Any, right: Any, lane_indices: Any) -> Any:
        return self.builder.shuffle_vector(left, right, ir.VectorType(I32, len(lane_indices))(list(lane_indices)))

    def _splat(self, scalar: Any, count: int | None = None) -> Any:
        """Broadcast `scalar` to `count` lanes, by default those of one register."""
        count = count or self.isa.lanes
        first = self.builder.insert_element(ir.VectorType(scalar.type, count)(None), scalar, I32(0))
        return self._shuffle(first, first, [0] * count)


def make_intrinsic(emit: Callable[..., Any], emitter: type[VectorEmitter]) -> Any:
    """Wrap the method `emit` of `emitter` as an intrinsic, which kernels call as `stage(points, (integers...))`.

    `points` supplies only the dtype. The intrinsic returns the stage's int64 result, or 0 if it has none.
    """

    @intrinsic
    def stage(typing_context: Any, points: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            integers = [builder.extract_value(values[1], index) for index in range(len(arguments))]
            result = emit(emitter(builder, ISA, np.dtype(str(points.dtype))), *integers)
            return I64(0) if result is None else result

        return types.int64(points, types.UniTuple(types.int64, len(arguments))), generate

    return stage
