"""LLVM IR that bounds the scores of a small tile of rows for a list of candidate centers, which are read in place.

A center's words are broadcast, so only its address matters, and a list needs no packing. The tile has at most 16
rows, so that a small group of rows wastes few lanes.

Memory layout: that of `Int8Emitter` for the instruction set `TILE_ISA`, except:

    centers        [center, group, header and words]   words
    candidates     [position]                          int32 center indices, padded to whole blocks, plus one block
    lower_bounds   [position, row]                     float32
    hit_masks      [word]                              one bit for each value of `lower_bounds`, in the same order
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.assignment.tiles.dense import MIN_UPPER_BOUND, N_SCORE_TERMS, WORD_BYTES
from lakm_scale.kernels.assignment.tiles.int8 import HEADER_WORDS, Int8Emitter, get_words_per_group
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES, ISA, InstructionSet
from lakm_scale.kernels.jit.intrinsics import F32, F64, I32, I64, emit_prefetch
from lakm_scale.kernels.jit.ir_building import emit_loop, make_variable
from lakm_scale.kernels.jit.vector_ir import VectorEmitter, make_intrinsic

_TILE_VECTORS = 2 if ISA.lanes <= 8 else 1  # two halve the broadcasts, but over 16 rows leave too many lanes unused
TILE_ISA = ISA._replace(vectors_per_tile=_TILE_VECTORS, centers_per_block=8 // _TILE_VECTORS)
HIT_MASK_BITS = 64
MIN_LOWER_BOUND = MIN_UPPER_BOUND  # the row statistic that holds the minimum of `lower_bounds`
_FLOAT64_BLOCK_CENTERS = TILE_ISA.centers_per_block // 2  # float64 sums take twice as many registers


class GatheredInt8Emitter(Int8Emitter):
    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, TILE_ISA, dtype)
        self._group_bytes = WORD_BYTES * (HEADER_WORDS + get_words_per_group(self.isa))

    def compute_candidate_bounds(
        self,
        tile: Any,
        words_per_row: Any,
        centers: Any,
        score_terms: Any,
        candidates: Any,
        n_blocks: Any,
        row_statistics: Any,
        lower_bounds: Any,
        is_cold: Any,
    ) -> None:
        """Write `lower_bounds` and `MIN_LOWER_BOUND`. If `is_cold` is nonzero, each block prefetches the next."""
        self._candidates = candidates
        self._centers = centers
        self._score_terms = score_terms
        self._center_bytes = self.builder.mul(self._count_groups(words_per_row), I64(self._group_bytes))
        self._is_cold = self.builder.icmp_signed("!=", is_cold, I64(0))
        self.compute_bounds(tile, words_per_row, centers, score_terms, n_blocks, row_statistics, lower_bounds)

    def _locate_block(self, centers: Any, block: Any, words_per_row: Any) -> list[Any]:
        """The address of each center of the block."""
        builder = self.builder
        block_size = self.isa.centers_per_block
        first_position = builder.mul(block, I64(block_size))
        positions = [builder.add(first_position, I64(i)) for i in range(2 * block_size)]
        self._next_positions = positions[block_size:]
        with builder.if_then(self._is_cold):
            for position in self._next_positions:
                terms_offset = builder.mul(self._get_terms_index(position), I64(WORD_BYTES * N_SCORE_TERMS))
                emit_prefetch(builder, builder.add(self._score_terms, terms_offset))
                emit_prefetch(builder, self._locate_center(position))
        return [self._locate_center(position) for position in positions[:block_size]]

    def _locate_center(self, position: Any) -> Any:
        return self.builder.add(self._centers, self.builder.mul(self._get_terms_index(position), self._center_bytes))

    def _get_terms_index(self, position: Any) -> Any:
        return self.builder.zext(self._load(self._candidates, I32, position), I64)

    def _prefetch_in_group(self, group: Any) -> None:
        """Prefetch the same group of the next block's centers."""
        builder = self.builder
        with builder.if_then(self._is_cold):
            for position in self._next_positions:
                start = builder.add(self._locate_center(position), builder.mul(group, I64(self._group_bytes)))
                for offset in range(self._group_bytes - 1, 0, -CACHE_LINE_BYTES):
                    emit_prefetch(builder, builder.add(start, I64(offset)))

    def _broadcast_center_word(self, centers: Any, center_in_block: int, word: Any) -> Any:
        return self._splat(self._load(centers[center_in_block], I32, word))

    def _compute_score_bounds(
        self, dot_product: Any, score_terms: list[Any], row_statistics: Any, vector: int
    ) -> tuple[Any, Any]:
        """The lower bound twice: thresholds come from exact distances, so upper bounds are not needed."""
        lower_bound, _ = super()._compute_score_bounds(dot_product, score_terms, row_statistics, vector)
        return lower_bound, lower_bound


class CandidateEmitter(VectorEmitter):
    """Emits the stages that need no byte products. One vector holds a value for each row of the tile."""

    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, isa._replace(lanes=TILE_ISA.tile_rows), dtype)

    def compute_costs(
        self,
        tile: Any,
        n_features: Any,
        centers: Any,
        candidates: Any,
        n_blocks: Any,
        row_statistics: Any,
        lower_bounds: Any,
        is_manhattan: bool = False,
    ) -> None:
        """Write float64 sums of differences, rounded to float32, to `lower_bounds` and `MIN_LOWER_BOUND`.

        `tile` is [feature, row] float64, and `centers` is [center, feature] of this emitter's dtype.
        """
        builder = self.builder
        lanes = self.isa.lanes
        vector_type = ir.VectorType(F64, lanes)
        center_bytes = builder.mul(n_features, I64(self.dtype.itemsize))
        min_cost = make_variable(builder, self.float32_vector(np.inf))
        n_steps = builder.mul(n_blocks, I64(TILE_ISA.centers_per_block // _FLOAT64_BLOCK_CENTERS))
        with self._loop_without_unrolling(n_steps) as step:
            first_position = builder.mul(step, I64(_FLOAT64_BLOCK_CENTERS))
            positions = [builder.add(first_position, I64(i)) for i in range(_FLOAT64_BLOCK_CENTERS)]
            indices = [builder.zext(self._load(candidates, I32, position), I64) for position in positions]
            addresses = [builder.add(centers, builder.mul(index, center_bytes)) for index in indices]
            sums = [make_variable(builder, vector_type(0.0)) for _ in positions]
            with self._loop_without_unrolling(n_features) as feature:
                rows = self._load(tile, vector_type, feature)
                for address, total in zip(addresses, sums, strict=True):
                    center = builder.fpext(self._splat(self._load(address, self.element_type, feature)), vector_type)
                    difference = builder.fsub(rows, center)
                    if is_manhattan:
                        magnitude = self._call_intrinsic(f"llvm.fabs.v{lanes}f64", vector_type, [difference])
                        builder.store(builder.fadd(builder.load(total), magnitude), total)
                    else:
                        terms = [difference, difference, builder.load(total)]
                        builder.store(self._call_intrinsic(f"llvm.fmuladd.v{lanes}f64", vector_type, terms), total)
            for position, total in zip(positions, sums, strict=True):
                cost = builder.fptrunc(builder.load(total), self.float32_vector)
                self._store(cost, lower_bounds, position)
                builder.store(self._select_float("<", builder.load(min_cost), cost), min_cost)
        self._store(builder.load(min_cost), row_statistics, I64(MIN_LOWER_BOUND))

    def select_ranks(self, lower_bounds: Any, n_candidates: Any, rank: Any, n_halvings: Any, limits: Any) -> None:
        """Raise each row's limit from its minimum lower bound to a value that at least `rank` of them do not exceed.

        The largest minimum of `rank` <= `n_candidates` buckets is such a value, and bisection tightens it.
        """
        builder = self.builder
        low = make_variable(builder, self._load(limits, self.float32_vector, I64(0)))
        high = make_variable(builder, builder.load(low))
        bucket_size = builder.udiv(n_candidates, rank)
        with emit_loop(builder, rank) as bucket:
            minimum = make_variable(builder, self.float32_vector(np.inf))
            with emit_loop(builder, bucket_size) as i:
                bound = self._load(lower_bounds, self.float32_vector, builder.add(builder.mul(i, rank), bucket))
                builder.store(self._select_float("<", builder.load(minimum), bound), minimum)
            builder.store(self._select_float(">", builder.load(high), builder.load(minimum)), high)
        with emit_loop(builder, n_halvings):
            middle = builder.fmul(builder.fadd(builder.load(low), builder.load(high)), self.float32_vector(0.5))
            count = make_variable(builder, self.int32_vector(0))
            with emit_loop(builder, n_candidates) as position:
                is_below = builder.fcmp_ordered("<=", self._load(lower_bounds, self.float32_vector, position), middle)
                builder.store(builder.sub(builder.load(count), builder.sext(is_below, self.int32_vector)), count)
            is_enough = builder.icmp_signed(">=", builder.load(count), self._splat(builder.trunc(rank, I32)))
            builder.store(builder.select(is_enough, middle, builder.load(high)), high)
            builder.store(builder.select(is_enough, builder.load(low), middle), low)
        self._store(builder.load(high), limits, I64(0))

    def mark_hits(self, lower_bounds: Any, n_words: Any, limits: Any, hit_masks: Any) -> Any:
        """Set the bit of each lower bound that is not above its row's limit, or is NaN. Returns the number of bits."""
        builder = self.builder
        row_limits = self._load(limits, self.float32_vector, I64(0))
        repeated_limits = self._shuffle(row_limits, row_limits, [i % self.isa.lanes for i in range(HIT_MASK_BITS)])
        n_hits = make_variable(builder, I64(0))
        with self._loop_without_unrolling(n_words) as word:
            bounds = self._load(lower_bounds, ir.VectorType(F32, HIT_MASK_BITS), word)
            mask = builder.bitcast(builder.fcmp_unordered("<=", bounds, repeated_limits), I64)
            self._store(mask, hit_masks, word)
            builder.store(builder.add(builder.load(n_hits), builder.ctpop(mask)), n_hits)
        return builder.load(n_hits)


quantize_gathered_tile = make_intrinsic(GatheredInt8Emitter.quantize, GatheredInt8Emitter)
compute_candidate_bounds = make_intrinsic(GatheredInt8Emitter.compute_candidate_bounds, GatheredInt8Emitter)
compute_candidate_distances = make_intrinsic(CandidateEmitter.compute_costs, CandidateEmitter)
compute_manhattan_costs = make_intrinsic(partial(CandidateEmitter.compute_costs, is_manhattan=True), CandidateEmitter)
select_ranks = make_intrinsic(CandidateEmitter.select_ranks, CandidateEmitter)
mark_hits = make_intrinsic(CandidateEmitter.mark_hits, CandidateEmitter)
