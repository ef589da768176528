"""Sums of absolute differences (SAD) between a tile of rows and every center, in LLVM IR.

Memory layout: that of `TileEmitter`. Floating-point rows are scored as float32. 8-bit rows stay bytes, in words of
eight (x86) or four (elsewhere), and use the SAD instructions of video codecs.

Error bound: sums of bytes are exact. `ManhattanIndex` supplies the bounds for rounded centers and float32 sums.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.assignment.tiles.dense import TileEmitter
from lakm_scale.kernels.jit.instruction_set import ISA, InstructionSet
from lakm_scale.kernels.jit.intrinsics import I8, I32, I64
from lakm_scale.kernels.jit.ir_building import emit_loop, make_variable
from lakm_scale.kernels.jit.vector_ir import make_intrinsic

_PSADBW = {4: "llvm.x86.sse2.psad.bw", 8: "llvm.x86.avx2.psad.bw", 16: "llvm.x86.avx512.psad.bw.512"}


def get_word_bytes(isa: InstructionSet = ISA) -> int:
    """How many 8-bit features one lane compares at once."""
    return 8 if isa.is_x86 else 4


class ManhattanEmitter(TileEmitter):
    """`TileEmitter` with sums of absolute differences in place of dot products. Bytes must be unsigned."""

    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, isa, dtype)
        if dtype.itemsize == 1:
            self.word_kind = "bytes"
            self.word_vector = self.int32_vector
            self.sum_vector = self.int32_vector
        self.int8_vector = ir.VectorType(I8, 4 * isa.lanes)

    def pack(
        self, rows: Any, row_bytes: Any, n_units: Any, origin: Any, tail_masks: Any, tile: Any, squared_norms: Any
    ) -> None:
        """See `TileEmitter.pack`. For 8-bit rows, a unit is one word, and `squared_norms` is not written."""
        if self.word_kind == "floats":
            super().pack(rows, row_bytes, n_units, origin, tail_masks, tile, squared_norms)
            return
        builder = self.builder
        n_rows = self.isa.tile_rows
        n_word_bytes = get_word_bytes(self.isa)
        word_type = ir.IntType(8 * n_word_bytes)
        with self._loop_without_unrolling(n_units) as unit:
            self._prefetch_next_tile(
                rows, row_bytes, builder.mul(unit, I64(n_word_bytes * n_rows)), n_word_bytes * n_rows
            )
            mask = self._load(tail_masks, word_type, unit)
            with emit_loop(builder, I64(n_rows)) as row:
                value = self._load(builder.add(rows, builder.mul(row, row_bytes)), word_type, unit)
                if self.dtype.kind == "i":
                    value = builder.xor(value, word_type(int.from_bytes(b"\x80" * n_word_bytes, signed=True)))
                self._store(builder.and_(value, mask), tile, builder.add(builder.mul(unit, I64(n_rows)), row))

    def _accumulate_products(self, sums: list[list[Any]], tile: Any, words_per_row: Any, centers: Any) -> None:
        if self.word_kind == "floats" or get_word_bytes(self.isa) == 4:
            super()._accumulate_products(sums, tile, words_per_row, centers)
            return
        # Words are 64 bits wide here, so each half of the tile fills the registers.
        builder = self.builder
        isa = self.isa
        int64_vector = ir.VectorType(I64, isa.lanes // 2)
        for half in range(2):
            totals = [[make_variable(builder, int64_vector(None)) for _ in range(isa.vectors_per_tile)] for _ in sums]
            with emit_loop(builder, builder.lshr(words_per_row, I64(1))) as step:
                first_vector = builder.add(
                    builder.mul(step, I64(2 * isa.vectors_per_tile)), I64(half * isa.vectors_per_tile)
                )
                rows = [
                    self._load(tile, self.int8_vector, builder.add(first_vector, I64(vector)))
                    for vector in range(isa.vectors_per_tile)
                ]
                for center_in_block, accumulators in enumerate(totals):
                    word = self._load(
                        centers, I64, builder.add(builder.mul(step, I64(isa.centers_per_block)), I64(center_in_block))
                    )
                    word = builder.insert_element(int64_vector(None), word, I32(0))
                    center = builder.bitcast(self._shuffle(word, word, [0] * int64_vector.count), self.int8_vector)
                    for row, accumulator in zip(rows, accumulators, strict=True):
                        builder.store(
                            builder.add(
                                builder.load(accumulator),
                                self._call_intrinsic(_PSADBW[isa.lanes], int64_vector, [row, center]),
                            ),
                            accumulator,
                        )
            for accumulators, int64_sums in zip(sums, totals, strict=True):
                for vector in range(0, isa.vectors_per_tile, 2):
                    pair = (
                        builder.bitcast(builder.load(accumulator), self.int32_vector)
                        for accumulator in int64_sums[vector : vector + 2]
                    )
                    int32_sums = self._shuffle(next(pair), next(pair), range(0, 2 * isa.lanes, 2))
                    builder.store(int32_sums, accumulators[(half * isa.vectors_per_tile + vector) // 2])

    def _multiply_add(self, total: Any, left: Any, right: Any) -> Any:
        builder = self.builder
        if self.word_kind == "floats":
            return builder.fadd(
                total,
                self._call_intrinsic(
                    f"llvm.fabs.v{self.isa.lanes}f32", self.float32_vector, [builder.fsub(left, right)]
                ),
            )
        operands = [builder.bitcast(value, self.int8_vector) for value in (left, right)]
        high, low = (
            self._call_intrinsic(f"llvm.{operation}.v{self.int8_vector.count}i8", self.int8_vector, operands)
            for operation in ("umax", "umin")
        )
        differences = builder.sub(high, low)
        if self.isa.int8_dot_instruction == "sdot":
            return self._call_intrinsic(
                "llvm.aarch64.neon.udot.v4i32.v16i8", self.int32_vector, [total, differences, self.int8_vector(1)]
            )
        return builder.add(total, self._add_adjacent_lanes(self._add_adjacent_lanes(differences)))

    def _add_adjacent_lanes(self, values: Any) -> Any:
        """Add adjacent unsigned lanes, which gives half as many lanes of twice the width."""
        count = values.type.count
        bits = values.type.element.width
        wide_type = ir.VectorType(ir.IntType(2 * bits), count // 2)
        if self.isa.name == "neon":
            return self._call_intrinsic(
                f"llvm.aarch64.neon.uaddlp.v{count // 2}i{2 * bits}.v{count}i{bits}", wide_type, [values]
            )
        return self.builder.add(
            *(self.builder.zext(self._shuffle(values, values, range(i, count, 2)), wide_type) for i in (0, 1))
        )


pack_manhattan_tile = make_intrinsic(ManhattanEmitter.pack, ManhattanEmitter)
compute_manhattan_bounds = make_intrinsic(TileEmitter.compute_bounds, ManhattanEmitter)
