"""A register-blocked matrix product (a GEMM microkernel) in LLVM IR, which bounds the scores of a tile of rows.

With row x and center c measured from a common origin, the *score* is `|c|^2 / 2 - x.c`, and the nearest center has the
minimum score. A *tile* is `ISA.tile_rows` rows, and a *block* is the centers that are scored together.

Memory layout: each vector lane holds one row, so any number of centers and features fills the registers without
shuffles. A *word* is the 32 bits that a lane multiplies at once: one float32, or two int16 values ("pairs").

    tile             [word, row]                      words
    centers          [block, word, center in block]   words
    score_terms      [center, term]                   float32
    row_statistics   [statistic, row]                 float32
    lower_bounds     [center, row]                    float32
    candidate_masks  [center // MASK_BITS, row]       one bit per center

Error bound: the caller supplies it in `score_terms` and `filter_limits`. A center is discarded only if its lower bound
exceeds another center's upper bound, so the nearest center is always a candidate.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES, ISA, InstructionSet
from lakm_scale.kernels.jit.intrinsics import F32, I32, I64, emit_prefetch
from lakm_scale.kernels.jit.ir_building import emit_loop, make_variable
from lakm_scale.kernels.jit.vector_ir import VectorEmitter, make_intrinsic

# Indices into `row_statistics[statistic, row]`.
SQUARED_NORM = 0  # the squared norm of the row minus the origin
MIN_UPPER_BOUND = 1  # the minimum over the centers of the upper bound of the score
QUANTIZATION_STEP = 2  # int8 search only: the quantization step of a floating-point row
ROW_NORM_BOUND = 3  # int8 search only: an upper bound of the row's norm, including its quantization error
N_ROW_STATISTICS = 4

# Indices into `score_terms[center, term]`. A lower bound is `dot_product * DOT_FACTOR + BIAS`.
BIAS = 0
DOT_FACTOR = 1
ERROR_BOUND = 2  # upper minus lower bound; in the int8 search, the error per unit of the row's norm bound
N_SCORE_TERMS = 3

# Indices into `filter_limits`. See `make_filter_limits`.
BOUND_FACTOR = 0
ABSOLUTE_MARGIN = 1
NORM_MARGIN = 2
SHARED_ERROR_BOUND = 3
N_FILTER_LIMITS = 4

FLOAT32_ROUNDOFF = 2.0**-24  # the maximum relative error of one rounding
WORD_BYTES = 4  # of a tile word, a label or a float32
INT8_SIGN_BITS = 0x80808080 - 2**32  # as an int32; XOR with it converts four bytes between q and q + 128
_PREFETCH_LEAD_BYTES = 1024  # beyond the same position in the next tile, to cover memory latency
_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_EXPONENT_BIAS = 127
MASK_BITS = 32  # centers per word of a candidate mask
WIDTH_ALIGNMENT = 16  # rows are read as if padded to a multiple of this many features
_PMADDWD = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def make_filter_limits(
    bound_factor: float = 1, absolute_margin: float = 0, norm_margin: float = 0, shared_error_bound: float = 0
) -> np.ndarray:
    """The (N_FILTER_LIMITS,) float32 parameters of the candidate filter.

    A center is a candidate if its lower bound is at most
    `min_upper_bound * bound_factor + absolute_margin + norm_margin * squared_norm`. If that is NaN, every center is.
    `shared_error_bound` is an error common to all centers, per unit of the row's norm bound. It cancels in
    comparisons, so it is added only to the approximate distance.
    """
    return np.array([bound_factor, absolute_margin, norm_margin, shared_error_bound], np.float32)


def get_word_kind(dtype: np.dtype, isa: InstructionSet = ISA) -> str:
    """The word that rows of `dtype` are multiplied in: "pairs" (two int16) or "floats" (one float32)."""
    return "pairs" if dtype.itemsize == 1 and isa.is_x86 else "floats"


class TileEmitter(VectorEmitter):
    """Emits the three stages of the dense search. Other strategies override some of them.

    Array arguments are addresses of the layouts in the module docstring.
    """

    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, isa, dtype)
        self.word_kind = get_word_kind(dtype, isa)
        self.word_vector = self.float32_vector if self.word_kind == "floats" else self.int32_vector
        self.sum_vector = self.word_vector

    def pack(
        self, rows: Any, row_bytes: Any, n_units: Any, origin: Any, tail_masks: Any, tile: Any, squared_norms: Any
    ) -> None:
        """Transpose a tile of `rows`, minus `origin`, into `tile`, and write their float32 `squared_norms`.

        Rows lie `row_bytes` apart and are read in `n_units` units of four words. `tail_masks[unit]` clears the values
        that the last unit reads past the end of a row.
        """
        builder = self.builder
        isa = self.isa
        unit_bytes = 4 * self.dtype.itemsize if self.word_kind == "floats" else 16
        with emit_loop(builder, I64(isa.vectors_per_tile)) as vector:
            first_row = builder.add(rows, builder.mul(row_bytes, builder.mul(vector, I64(isa.lanes))))
            totals = [make_variable(builder, self.word_vector(None)) for _ in range(4)]
            with emit_loop(builder, n_units) as unit:
                start = builder.add(first_row, builder.mul(unit, I64(unit_bytes)))
                bytes_read = builder.add(builder.sub(first_row, rows), builder.mul(unit, I64(unit_bytes * isa.lanes)))
                self._prefetch_next_tile(rows, row_bytes, bytes_read, unit_bytes * isa.lanes)
                mask = self._load(tail_masks, self.int32_vector, unit)
                loaded = [self._load_unit(start, row_bytes, row, origin, unit) for row in range(4)]
                columns = self._transpose_4x4([builder.and_(unit_words, mask) for unit_words in loaded])
                split_words = self._split_into_words(columns, origin, unit)
                words = self._select_tile_words(columns, split_words)
                for i, word in enumerate(words):
                    word_index = builder.add(builder.mul(unit, I64(len(words))), I64(i))
                    self._store(word, tile, builder.add(builder.mul(word_index, I64(isa.vectors_per_tile)), vector))
                for i, word in enumerate(split_words):
                    builder.store(self._multiply_add(builder.load(totals[i % 4]), word, word), totals[i % 4])
            add = builder.fadd if self.word_kind == "floats" else builder.add
            total = add(*(add(builder.load(totals[i]), builder.load(totals[i + 1])) for i in (0, 2)))
            self._store(
                total if self.word_kind == "floats" else builder.uitofp(total, self.float32_vector),
                squared_norms,
                vector,
            )

    def compute_bounds(
        self,
        tile: Any,
        words_per_row: Any,
        centers: Any,
        score_terms: Any,
        n_blocks: Any,
        row_statistics: Any,
        lower_bounds: Any,
    ) -> None:
        """Write `lower_bounds` for `n_blocks` blocks of `centers`, and each row's minimum upper bound statistic."""
        builder = self.builder
        isa = self.isa
        vectors = range(self.isa.vectors_per_tile)
        for vector in vectors:
            self._store(self.float32_vector(np.inf), row_statistics, self._get_statistic_index(MIN_UPPER_BOUND, vector))
        with self._loop_without_unrolling(n_blocks) as block:
            sums = [
                [make_variable(builder, self.sum_vector(None)) for _ in vectors] for _ in range(isa.centers_per_block)
            ]
            self._accumulate_products(sums, tile, words_per_row, self._locate_block(centers, block, words_per_row))
            center_indices = [
                builder.add(builder.mul(block, I64(isa.centers_per_block)), I64(center_in_block))
                for center_in_block in range(isa.centers_per_block)
            ]
            term_indices = [
                [builder.add(builder.mul(center, I64(N_SCORE_TERMS)), I64(i)) for i in range(N_SCORE_TERMS)]
                for center in map(self._get_terms_index, center_indices)
            ]
            block_terms = [
                [self._splat(self._load(score_terms, F32, term_index)) for term_index in indices]
                for indices in term_indices
            ]
            for vector in vectors:
                min_upper_bound = self._load_statistic(row_statistics, MIN_UPPER_BOUND, vector)
                for center, accumulators, center_terms in zip(center_indices, sums, block_terms, strict=True):
                    dot_product = (
                        builder.load(accumulators[vector])
                        if self.sum_vector == self.float32_vector
                        else builder.sitofp(builder.load(accumulators[vector]), self.float32_vector)
                    )
                    lower_bound, upper_bound = self._compute_score_bounds(
                        dot_product, center_terms, row_statistics, vector
                    )
                    self._store(
                        lower_bound,
                        lower_bounds,
                        builder.add(builder.mul(center, I64(isa.vectors_per_tile)), I64(vector)),
                    )
                    min_upper_bound = self._select_float("<", min_upper_bound, upper_bound)
                self._store(min_upper_bound, row_statistics, self._get_statistic_index(MIN_UPPER_BOUND, vector))

    def filter_candidates(
        self,
        lower_bounds: Any,
        n_centers: Any,
        row_statistics: Any,
        filter_limits: Any,
        candidate_masks: Any,
        labels: Any,
        approximate_distances: Any,
    ) -> Any:
        """Set a bit in `candidate_masks` for each center that can be a row's nearest. See `make_filter_limits`.

        Returns a 64-bit mask of the rows with several candidates. The other rows get their int32 `labels`, and
        a float32 upper bound of their squared distance in `approximate_distances`.
        """
        builder = self.builder
        vectors = range(self.isa.vectors_per_tile)
        bound_factor = self._splat(self._load(filter_limits, F32, I64(BOUND_FACTOR)))
        absolute_margin = self._splat(self._load(filter_limits, F32, I64(ABSOLUTE_MARGIN)))
        norm_margin = self._splat(self._load(filter_limits, F32, I64(NORM_MARGIN)))
        shared_error_bound = self._splat(self._load(filter_limits, F32, I64(SHARED_ERROR_BOUND)))
        squared_norms = [self._load_statistic(row_statistics, SQUARED_NORM, vector) for vector in vectors]
        thresholds = [
            self._fma(
                self._load_statistic(row_statistics, MIN_UPPER_BOUND, vector),
                bound_factor,
                self._fma(squared_norms[vector], norm_margin, absolute_margin),
            )
            for vector in vectors
        ]
        # -1 until a row has a candidate
        best_centers = [make_variable(builder, self.int32_vector(-1)) for _ in vectors]
        extra_candidates = [make_variable(builder, self.int32_vector(0)) for _ in vectors]  # nonzero once it has two
        with emit_loop(builder, builder.udiv(builder.add(n_centers, I64(MASK_BITS - 1)), I64(MASK_BITS))) as word:
            first_center = builder.mul(word, I64(MASK_BITS))
            stop = self._min_int(n_centers, builder.add(first_center, I64(MASK_BITS)))
            bits = [make_variable(builder, self.int32_vector(0)) for _ in vectors]
            with self._loop_without_unrolling(
                builder.sub(stop, first_center)
            ) as reverse_index:  # descending, so the first center ends in bit 0
                first_vector = builder.mul(builder.sub(builder.sub(stop, reverse_index), I64(1)), I64(len(vectors)))
                for vector in vectors:
                    is_candidate = builder.fcmp_unordered(
                        "<=",
                        self._load(lower_bounds, self.float32_vector, builder.add(first_vector, I64(vector))),
                        thresholds[vector],
                    )
                    builder.store(
                        builder.sub(
                            builder.shl(builder.load(bits[vector]), self.int32_vector(1)),
                            builder.sext(is_candidate, self.int32_vector),
                        ),
                        bits[vector],
                    )
            for vector in vectors:
                mask = builder.load(bits[vector])
                best_center = builder.load(best_centers[vector])
                self._store(mask, candidate_masks, builder.add(builder.mul(word, I64(len(vectors))), I64(vector)))
                # All set bits but the lowest, or all of them if an earlier word had a candidate.
                extra_bits = builder.and_(
                    mask,
                    builder.or_(
                        builder.add(mask, self.int32_vector(-1)),
                        builder.not_(builder.ashr(best_center, self.int32_vector(31))),
                    ),
                )
                builder.store(builder.or_(builder.load(extra_candidates[vector]), extra_bits), extra_candidates[vector])
                # The index of a single set bit is the exponent of the mask converted to float32.
                float_bits = builder.bitcast(builder.sitofp(mask, self.float32_vector), self.int32_vector)
                exponent = builder.and_(
                    builder.lshr(float_bits, self.int32_vector(_FLOAT32_MANTISSA_BITS)), self.int32_vector(0xFF)
                )
                index = builder.add(
                    exponent, self._splat(builder.trunc(builder.sub(first_center, I64(_FLOAT32_EXPONENT_BIAS)), I32))
                )
                builder.store(
                    builder.select(builder.icmp_signed("!=", mask, self.int32_vector(0)), index, best_center),
                    best_centers[vector],
                )
        ambiguous_row_mask = I64(0)
        for vector in vectors:
            self._store(builder.load(best_centers[vector]), labels, I64(vector))
            max_score = self._fma(
                self._load_statistic(row_statistics, ROW_NORM_BOUND, vector), shared_error_bound, thresholds[vector]
            )
            self._store(
                self._fma(max_score, self.float32_vector(2.0), squared_norms[vector]),
                approximate_distances,
                I64(vector),
            )
            is_ambiguous = builder.bitcast(
                builder.icmp_signed("!=", builder.load(extra_candidates[vector]), self.int32_vector(0)),
                ir.IntType(self.isa.lanes),
            )
            ambiguous_row_mask = builder.or_(
                ambiguous_row_mask, builder.shl(builder.zext(is_ambiguous, I64), I64(vector * self.isa.lanes))
            )
        return ambiguous_row_mask

    def _compute_score_bounds(
        self, dot_product: Any, score_terms: list[Any], row_statistics: Any, vector: int
    ) -> tuple[Any, Any]:
        """The lower and upper bounds of one center's score, for one vector of rows."""
        lower_bound = self._fma(dot_product, score_terms[DOT_FACTOR], score_terms[BIAS])
        return lower_bound, self.builder.fadd(lower_bound, score_terms[ERROR_BOUND])

    def _locate_block(self, centers: Any, block: Any, words_per_row: Any) -> Any:
        """The `centers` argument of `_accumulate_products` for the block with index `block`."""
        return self.builder.add(centers, self.builder.mul(block, self._get_block_bytes(words_per_row)))

    def _get_terms_index(self, position: Any) -> Any:
        """The row of `score_terms` for the center whose bounds go to row `position` of `lower_bounds`."""
        return position

    def _get_block_bytes(self, words_per_row: Any) -> Any:
        return self.builder.mul(words_per_row, I64(WORD_BYTES * self.isa.centers_per_block))

    def _get_statistic_index(self, statistic: int, vector: int) -> Any:
        return I64(statistic * self.isa.vectors_per_tile + vector)

    def _load_statistic(self, row_statistics: Any, statistic: int, vector: int) -> Any:
        return self._load(row_statistics, self.float32_vector, self._get_statistic_index(statistic, vector))

    def _prefetch_next_tile(self, rows: Any, row_bytes: Any, bytes_read: Any, n_bytes: int) -> None:
        """Prefetch `n_bytes` of the next tile, sequentially, at the offset `bytes_read` reached in this one."""
        builder = self.builder
        prefetch_address = builder.add(
            builder.add(rows, bytes_read),
            builder.add(builder.mul(row_bytes, I64(self.isa.tile_rows)), I64(_PREFETCH_LEAD_BYTES)),
        )
        for line in range(0, n_bytes, CACHE_LINE_BYTES):
            emit_prefetch(builder, builder.add(prefetch_address, I64(line)))

    def _accumulate_products(self, sums: list[list[Any]], tile: Any, words_per_row: Any, centers: Any) -> None:
        """Add the dot products of `tile` with one block of `centers` to the variables `sums[center][vector]`."""
        builder = self.builder
        n_vectors = self.isa.vectors_per_tile
        with self._loop_without_unrolling(words_per_row) as step:
            rows = [
                self._load(tile, self.word_vector, builder.add(builder.mul(step, I64(n_vectors)), I64(vector)))
                for vector in range(n_vectors)
            ]
            for center_in_block, accumulators in enumerate(sums):
                center = self._splat(
                    self._load(
                        centers,
                        self.word_vector.element,
                        builder.add(builder.mul(step, I64(self.isa.centers_per_block)), I64(center_in_block)),
                    )
                )
                for row, accumulator in zip(rows, accumulators, strict=True):
                    builder.store(self._multiply_add(builder.load(accumulator), row, center), accumulator)

    def _load_unit(self, start: Any, row_bytes: Any, row: int, origin: Any, unit: Any) -> Any:
        """Concatenate four words from each of the rows `row`, `row + 4`, ... Signed bytes are made unsigned."""
        builder = self.builder
        lanes = self.isa.lanes
        unit_type = ir.VectorType(self.element_type if self.word_kind == "floats" else I32, 4)
        starts = (builder.add(start, builder.mul(row_bytes, I64(row_index))) for row_index in range(row, lanes, 4))
        values = self._concatenate([self._load(address, unit_type, I64(0)) for address in starts])
        if self.word_kind == "floats":
            return self._subtract_origin(values, origin, unit)
        return builder.xor(values, self.int32_vector(INT8_SIGN_BITS)) if self.dtype.kind == "i" else values

    def _iter_four_rows(
        self, start: Any, row_bytes: Any, n_units: Any, origin: Any, tail_masks: Any
    ) -> Iterator[tuple[Any, list[Any]]]:
        """Emit a loop over four rows. Yields each vector's index, and the rows' float32 values minus `origin`."""
        builder = self.builder
        stored_type = ir.VectorType(self.element_type, self.isa.lanes)
        n_masks = WIDTH_ALIGNMENT // self.isa.lanes
        rows = [builder.add(start, builder.mul(row_bytes, I64(i))) for i in range(4)]

        def load_rows(unit: Any, mask: Any) -> tuple[Any, list[Any]]:
            bits = [self._subtract_origin(self._load(row, stored_type, unit), origin, unit) for row in rows]
            return unit, [builder.bitcast(builder.and_(row_bits, mask), self.float32_vector) for row_bits in bits]

        first_tail_unit = builder.sub(n_units, I64(n_masks))
        with emit_loop(builder, first_tail_unit) as unit:
            yield load_rows(unit, self.int32_vector(-1))
        for i in map(I64, range(n_masks)):
            yield load_rows(builder.add(first_tail_unit, i), self._load(tail_masks, self.int32_vector, i))

    def _select_tile_words(self, vectors: list[Any], split_words: list[Any]) -> list[Any]:
        """The words to store in the tile, given the transposed `vectors` and the same as `split_words`."""
        return split_words

    def _split_into_words(self, vectors: list[Any], origin: Any, unit: Any) -> list[Any]:
        """Convert `vectors` to words. For pairs, four bytes minus `origin` become two words: even bytes, then odd."""
        builder = self.builder
        if self.word_kind != "pairs":
            return [builder.bitcast(vector, self.word_vector) for vector in vectors]
        words: list[Any] = []
        for vector in vectors:
            byte_pairs = builder.bitcast(vector, self.int16_vector)
            for half in (
                builder.and_(byte_pairs, self.int16_vector(255)),
                builder.lshr(byte_pairs, self.int16_vector(8)),
            ):
                origin_pair = self._splat(
                    self._load(origin, I32, builder.add(builder.mul(unit, I64(8)), I64(len(words))))
                )
                words.append(
                    builder.bitcast(
                        builder.sub(half, builder.bitcast(origin_pair, self.int16_vector)), self.int32_vector
                    )
                )
        return words

    def _multiply_add(self, total: Any, left: Any, right: Any) -> Any:
        return (
            self._fma(left, right, total)
            if self.word_kind == "floats"
            else self._multiply_add_pairs(total, left, right)
        )

    def _multiply_add_pairs(self, total: Any, left: Any, right: Any) -> Any:
        builder = self.builder
        lanes = self.isa.lanes
        if self.isa.int8_dot_instruction == "vpdpbusd":
            return self._call_intrinsic(
                f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", self.int32_vector, [total, left, right]
            )
        factors = [builder.bitcast(side, self.int16_vector) for side in (left, right)]
        products = (
            self._call_intrinsic(_PMADDWD[lanes], self.int32_vector, factors)
            if self.isa.is_x86
            else self._multiply_int16_pairs(*factors)
        )
        return builder.add(total, products)


pack_tile = make_intrinsic(TileEmitter.pack, TileEmitter)
compute_tile_bounds = make_intrinsic(TileEmitter.compute_bounds, TileEmitter)
filter_tile_candidates = make_intrinsic(TileEmitter.filter_candidates, TileEmitter)
