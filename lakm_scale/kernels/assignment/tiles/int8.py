"""A scalar-quantized int8 matrix product in LLVM IR, which bounds the scores of a tile of rows.

A row becomes signed bytes q: 8-bit data minus the midpoint of its range, or floats in steps of 1/127 of the row's
largest magnitude. A center is signed bytes w. Every instruction set computes the exact integer q.w.

Memory layout: that of `TileEmitter` with four features per word, except that centers are
[block, group, header and words, center in block]. A *group* is the words that are summed before widening.

Error bound: the error of a quantized dot product is at most `row_norm_bound * center_error_bound`.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.assignment.tiles.dense import (
    BIAS,
    DOT_FACTOR,
    ERROR_BOUND,
    INT8_SIGN_BITS,
    QUANTIZATION_STEP,
    ROW_NORM_BOUND,
    SQUARED_NORM,
    WIDTH_ALIGNMENT,
    WORD_BYTES,
    TileEmitter,
)
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES, InstructionSet
from lakm_scale.kernels.jit.intrinsics import F32, I8, I32, I64, emit_prefetch
from lakm_scale.kernels.jit.ir_building import emit_loop, make_variable
from lakm_scale.kernels.jit.vector_ir import make_intrinsic

# typical ratio of a vector's norm to that of its quantization error; bounds hold for any value
NORM_TO_ERROR_RATIO = 75.0
MAX_INT8 = 127
MIN_STEP = 1e-30  # keeps the reciprocal of a quantization step finite
_MAX_ERROR_IN_STEPS = 0.501  # per feature: half a step, plus float32 rounding
_NORM_UNDERFLOW_ERROR = 1e-18  # per feature: the square of a smaller value can underflow float32

# The header that precedes each group of a center's words.
INITIAL_SUM_WORD = 0  # the initial value of the group's sum, which cancels the offset of 128 in x86 rows
MULTIPLIERS_WORD = 1  # `pmaddubsw` only: the int16 step multipliers of the two halves of the words
HEADER_WORDS = 2


class _X86Intrinsics(NamedTuple):
    multiply_add_bytes: str
    narrow_to_int16: str
    narrow_to_uint8: str


_X86_INTRINSICS = {
    4: _X86Intrinsics("ssse3.pmadd.ub.sw.128", "sse2.packssdw.128", "sse2.packuswb.128"),
    8: _X86Intrinsics("avx2.pmadd.ub.sw", "avx2.packssdw", "avx2.packuswb"),
    16: _X86Intrinsics("avx512.pmaddubs.w.512", "avx512.packssdw.512", "avx512.packuswb.512"),
}


def get_words_per_group(isa: InstructionSet) -> int:
    """The number of words that are summed before the sum is widened. With `pmaddubsw` it has only 16 bits."""
    return 8 if isa.int8_dot_instruction == "pmaddubsw" else 32


class Int8Emitter(TileEmitter):
    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, isa, dtype)
        self.word_kind = "pairs" if dtype.itemsize == 1 else "floats"
        self.word_vector = self.int32_vector if dtype.itemsize == 1 else self.float32_vector
        self.sum_vector = self.int32_vector
        self.int8_vector = ir.VectorType(I8, 4 * isa.lanes)

    def quantize(
        self,
        rows: Any,
        row_bytes: Any,
        n_features: Any,
        origin: Any,
        tail_masks: Any,
        values: Any,
        tile: Any,
        row_statistics: Any,
    ) -> None:
        """Quantize `rows` into `tile`, and write each row's squared norm, norm bound and quantization step.

        Floating-point rows minus `origin` are also written to `values`, as (tile rows, padded width) float32.
        """
        builder = self.builder
        lanes = self.isa.lanes
        n_units = builder.udiv(builder.add(n_features, I64(WIDTH_ALIGNMENT - 1)), I64(WIDTH_ALIGNMENT))
        if self.word_kind == "pairs":
            self.pack(rows, row_bytes, n_units, origin, tail_masks, tile, row_statistics)
        else:
            n_units = builder.mul(n_units, I64(WIDTH_ALIGNMENT // lanes))
            self._shift_and_measure_rows(rows, row_bytes, n_units, origin, tail_masks, values, row_statistics)
            self._quantize_rows(values, n_units, tile, row_statistics)
        sqrt_n_features = self._splat(self._call_intrinsic("llvm.sqrt.f32", F32, [builder.sitofp(n_features, F32)]))
        for vector in range(self.isa.vectors_per_tile):
            row_norm_bound = self._sqrt(self._load_statistic(row_statistics, SQUARED_NORM, vector))
            if self.word_kind == "floats":
                step = self._load_statistic(row_statistics, QUANTIZATION_STEP, vector)
                error = builder.fmul(
                    sqrt_n_features,
                    self._fma(
                        step, self.float32_vector(_MAX_ERROR_IN_STEPS), self.float32_vector(_NORM_UNDERFLOW_ERROR)
                    ),
                )
                row_norm_bound = builder.fadd(row_norm_bound, error)
                error = builder.fmul(error, self.float32_vector(NORM_TO_ERROR_RATIO))
                row_norm_bound = self._sqrt(self._fma(row_norm_bound, row_norm_bound, builder.fmul(error, error)))
            self._store(row_norm_bound, row_statistics, self._get_statistic_index(ROW_NORM_BOUND, vector))

    def compute_bounds_with_prefetch(
        self,
        tile: Any,
        words_per_row: Any,
        centers: Any,
        score_terms: Any,
        n_blocks: Any,
        row_statistics: Any,
        lower_bounds: Any,
        prefetch_start: Any,
        prefetch_stop: Any,
        lines_per_group: Any,
    ) -> None:
        """`compute_bounds`, while each group prefetches `lines_per_group` cache lines of the given address range."""
        self._prefetch_address = make_variable(self.builder, prefetch_start)
        self._prefetch_stop = prefetch_stop
        self._lines_per_group = lines_per_group
        self.compute_bounds(tile, words_per_row, centers, score_terms, n_blocks, row_statistics, lower_bounds)

    def _compute_score_bounds(
        self, dot_product: Any, score_terms: list[Any], row_statistics: Any, vector: int
    ) -> tuple[Any, Any]:
        builder = self.builder
        bias = score_terms[BIAS]
        factor = score_terms[DOT_FACTOR]
        center_error_bound = score_terms[ERROR_BOUND]
        row_norm_bound = self._load_statistic(row_statistics, ROW_NORM_BOUND, vector)
        score = self._fma(
            builder.fmul(dot_product, self._load_statistic(row_statistics, QUANTIZATION_STEP, vector))
            if self.word_kind == "floats"
            else dot_product,
            factor,
            bias,
        )
        return self._fma(builder.fneg(row_norm_bound), center_error_bound, score), self._fma(
            row_norm_bound, center_error_bound, score
        )

    def _get_block_bytes(self, words_per_row: Any) -> Any:
        return self.builder.mul(
            self._count_groups(words_per_row),
            I64(WORD_BYTES * self.isa.centers_per_block * (HEADER_WORDS + get_words_per_group(self.isa))),
        )

    def _count_groups(self, words_per_row: Any) -> Any:
        return self.builder.udiv(
            self.builder.add(words_per_row, I64(get_words_per_group(self.isa) - 1)), I64(get_words_per_group(self.isa))
        )

    def _prefetch_next_tile(self, rows: Any, row_bytes: Any, bytes_read: Any, n_bytes: int) -> None:
        """Emit nothing: prefetches are spread over the dot products, which take longer than packing."""

    def _accumulate_products(self, sums: list[list[Any]], tile: Any, words_per_row: Any, centers: Any) -> None:
        builder = self.builder
        isa = self.isa
        words_per_group = get_words_per_group(self.isa)
        with self._loop_without_unrolling(self._count_groups(words_per_row)) as group:
            self._prefetch_in_group(group)
            n_words = self._min_int(
                builder.sub(words_per_row, builder.mul(group, I64(words_per_group))), I64(words_per_group)
            )
            tile_offset = builder.mul(group, I64(WORD_BYTES * words_per_group * isa.tile_rows))
            header = builder.mul(group, I64(HEADER_WORDS + words_per_group))
            self._accumulate_group(sums, builder.add(tile, tile_offset), centers, header, n_words)

    def _prefetch_in_group(self, group: Any) -> None:
        """Prefetch the next `lines_per_group` cache lines of the address range."""
        builder = self.builder
        with (
            builder.if_then(builder.icmp_unsigned("<", builder.load(self._prefetch_address), self._prefetch_stop)),
            self._loop_without_unrolling(self._lines_per_group),
        ):
            line = builder.load(self._prefetch_address)
            emit_prefetch(builder, line)
            builder.store(builder.add(line, I64(CACHE_LINE_BYTES)), self._prefetch_address)

    def _broadcast_center_word(self, centers: Any, center_in_block: int, word: Any) -> Any:
        """Broadcast one word of a center of the block `centers`. `word` counts headers too."""
        index = self.builder.add(self.builder.mul(word, I64(self.isa.centers_per_block)), I64(center_in_block))
        return self._splat(self._load(centers, I32, index))

    def _accumulate_group(self, sums: list[list[Any]], tile: Any, centers: Any, header: Any, n_words: Any) -> None:
        """Add to `sums` the products of the `n_words` words that follow the header at the word index `header`."""
        builder = self.builder
        isa = self.isa
        initial_sums = [
            self._broadcast_center_word(centers, center_in_block, builder.add(header, I64(INITIAL_SUM_WORD)))
            for center_in_block in range(isa.centers_per_block)
        ]
        group_sums = [
            [make_variable(builder, initial_sum) for _ in range(isa.vectors_per_tile)] for initial_sum in initial_sums
        ]
        with self._loop_without_unrolling(n_words) as word:
            first_vector = builder.mul(word, I64(isa.vectors_per_tile))
            rows = [
                self._load(tile, self.int32_vector, builder.add(first_vector, I64(vector)))
                for vector in range(isa.vectors_per_tile)
            ]
            center_word = builder.add(builder.add(header, word), I64(HEADER_WORDS))
            for center_in_block, accumulators in enumerate(group_sums):
                center = self._broadcast_center_word(centers, center_in_block, center_word)
                for row, accumulator in zip(rows, accumulators, strict=True):
                    builder.store(self._multiply_add_int8(builder.load(accumulator), row, center), accumulator)
        for center_in_block, (totals, accumulators) in enumerate(zip(sums, group_sums, strict=True)):
            multipliers = self._broadcast_center_word(
                centers, center_in_block, builder.add(header, I64(MULTIPLIERS_WORD))
            )
            for total, accumulator in zip(totals, accumulators, strict=True):
                if isa.int8_dot_instruction == "pmaddubsw":
                    builder.store(
                        self._multiply_add_pairs(builder.load(total), builder.load(accumulator), multipliers), total
                    )
                else:
                    builder.store(builder.add(builder.load(total), builder.load(accumulator)), total)

    def _multiply_add_int8(self, total: Any, row: Any, center: Any) -> Any:
        builder = self.builder
        lanes = self.isa.lanes
        if self.isa.int8_dot_instruction == "vpdpbusd":
            return self._call_intrinsic(
                f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", self.int32_vector, [total, row, center]
            )
        factors = [builder.bitcast(side, self.int8_vector) for side in (row, center)]
        if self.isa.int8_dot_instruction == "sdot":
            return self._call_intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", self.int32_vector, [total, *factors])
        products = self._call_intrinsic(
            f"llvm.x86.{_X86_INTRINSICS[lanes].multiply_add_bytes}", self.int16_vector, factors
        )
        return builder.bitcast(builder.add(builder.bitcast(total, self.int16_vector), products), self.int32_vector)

    def _select_tile_words(self, vectors: list[Any], split_words: list[Any]) -> list[Any]:
        """x86 multiplies q + 128, which the initial sums compensate for. Arm multiplies q."""
        if self.isa.int8_dot_instruction == "sdot":
            return [self.builder.xor(vector, self.int32_vector(INT8_SIGN_BITS)) for vector in vectors]
        return vectors

    def _shift_and_measure_rows(
        self, rows: Any, row_bytes: Any, n_units: Any, origin: Any, tail_masks: Any, values: Any, row_statistics: Any
    ) -> None:
        """Write `rows` minus `origin` to `values`, four at a time, with their squared norms and quantization steps."""
        builder = self.builder
        lanes = self.isa.lanes
        with emit_loop(builder, I64(self.isa.tile_rows // 4)) as row_group:
            first_row = builder.mul(row_group, I64(4))
            squared_norms = [make_variable(builder, self.float32_vector(0.0)) for _ in range(4)]
            max_magnitudes = [make_variable(builder, self.float32_vector(0.0)) for _ in range(4)]
            for unit, row_values in self._iter_four_rows(
                builder.add(rows, builder.mul(first_row, row_bytes)), row_bytes, n_units, origin, tail_masks
            ):
                for i, (value, squared_norm, max_magnitude) in enumerate(
                    zip(row_values, squared_norms, max_magnitudes, strict=True)
                ):
                    self._store(value, values, builder.add(builder.mul(builder.add(first_row, I64(i)), n_units), unit))
                    builder.store(self._fma(value, value, builder.load(squared_norm)), squared_norm)
                    magnitude = self._call_intrinsic(f"llvm.fabs.v{lanes}f32", self.float32_vector, [value])
                    builder.store(self._select_float(">", builder.load(max_magnitude), magnitude), max_magnitude)
            max_magnitude = self._reduce_four_vectors(
                max_magnitudes, lambda left, right: self._select_float(">", left, right)
            )
            step = builder.fadd(
                builder.fmul(max_magnitude, max_magnitude.type(1 / MAX_INT8)), max_magnitude.type(MIN_STEP)
            )
            for statistic, value in (
                (SQUARED_NORM, self._reduce_four_vectors(squared_norms, builder.fadd)),
                (QUANTIZATION_STEP, step),
            ):
                self._store(value, row_statistics, builder.add(row_group, I64(statistic * self.isa.tile_rows // 4)))

    def _quantize_rows(self, values: Any, n_units: Any, tile: Any, row_statistics: Any) -> None:
        """Round `values` to bytes. Narrowing four rows together also transposes them, four features at a time."""
        builder = self.builder
        isa = self.isa
        with emit_loop(builder, I64(isa.vectors_per_tile)) as vector:
            steps = self._load(
                row_statistics,
                self.float32_vector,
                builder.add(vector, self._get_statistic_index(QUANTIZATION_STEP, 0)),
            )
            scales = builder.fdiv(self.float32_vector(1.0), steps)
            scales = [self._shuffle(scales, scales, [lane] * isa.lanes) for lane in range(isa.lanes)]
            with emit_loop(builder, n_units) as unit:
                quantized = []
                for lane, scale in enumerate(scales):
                    row = builder.add(builder.mul(vector, I64(isa.lanes)), I64(lane))
                    value = self._load(values, self.float32_vector, builder.add(builder.mul(row, n_units), unit))
                    # Adding 128 makes the value unsigned, and adding 0.5 makes truncation round to nearest.
                    quantized.append(
                        builder.fptosi(self._fma(value, scale, self.float32_vector(128.5)), self.int32_vector)
                    )
                concatenated = self._concatenate(
                    [
                        self._narrow_to_bytes(quantized[first_lane : first_lane + 4])
                        for first_lane in range(0, isa.lanes, 4)
                    ]
                )
                for i, first_lane in enumerate(range(0, isa.lanes, 4)):
                    lane_indices = [lane // 4 * isa.lanes + first_lane + lane % 4 for lane in range(isa.lanes)]
                    (word,) = self._select_tile_words([self._shuffle(concatenated, concatenated, lane_indices)], [])
                    word_index = builder.add(builder.mul(unit, I64(isa.lanes // 4)), I64(i))
                    self._store(word, tile, builder.add(builder.mul(word_index, I64(isa.vectors_per_tile)), vector))

    def _narrow_to_bytes(self, vectors: list[Any]) -> Any:
        """The low bytes of four vectors. Word i of each four comes from vector i."""
        builder = self.builder
        lanes = self.isa.lanes
        if self.isa.int8_dot_instruction == "sdot":
            return builder.bitcast(builder.trunc(self._concatenate(vectors), self.int8_vector), self.int32_vector)
        halves = [
            self._call_intrinsic(
                f"llvm.x86.{_X86_INTRINSICS[lanes].narrow_to_int16}",
                self.int16_vector,
                vectors[first_lane : first_lane + 2],
            )
            for first_lane in (0, 2)
        ]
        return builder.bitcast(
            self._call_intrinsic(f"llvm.x86.{_X86_INTRINSICS[lanes].narrow_to_uint8}", self.int8_vector, halves),
            self.int32_vector,
        )

    def _sqrt(self, values: Any) -> Any:
        return self._call_intrinsic(f"llvm.sqrt.v{self.isa.lanes}f32", self.float32_vector, [values])


quantize_int8_tile = make_intrinsic(Int8Emitter.quantize, Int8Emitter)
compute_int8_bounds = make_intrinsic(Int8Emitter.compute_bounds_with_prefetch, Int8Emitter)
