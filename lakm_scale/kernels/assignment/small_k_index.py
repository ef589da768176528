"""Exhaustive search for a few centers, by direct float32 sums of squared differences.

Memory layout: rows stay row-major, because transposing them would cost more than it saves.

Error bound: a relative `(n_features + 16) * 2**-23`, plus `ORIGIN_SHIFT_ERROR` times the largest squared norm of
a center. Centers within the error of the minimum are reranked in float64.
"""

from functools import partial
from typing import Any

import numpy as np

from lakm_scale.kernels.assignment.accelerated_index import Float32Index
from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec, SearchResult
from lakm_scale.kernels.assignment.reranking import (
    DISTANCE_UNDERFLOW_ERROR,
    ORIGIN_SHIFT_ERROR,
    Workspace,
    get_tile_address,
    get_workspace,
    rerank_ambiguous_rows,
)
from lakm_scale.kernels.assignment.tiles.dense import (
    MIN_UPPER_BOUND,
    WORD_BYTES,
    TileEmitter,
    filter_tile_candidates,
    make_filter_limits,
)
from lakm_scale.kernels.assignment.tiles.layout import TileLayout, get_features_per_word, make_tile_layout
from lakm_scale.kernels.jit.compiler import disable_refcounting, kernel
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES, ISA
from lakm_scale.kernels.jit.intrinsics import I64, emit_prefetch, get_address
from lakm_scale.kernels.jit.ir_building import make_variable
from lakm_scale.kernels.jit.vector_ir import make_intrinsic

_TILE_ROWS = ISA.tile_rows
_PREFETCH_LEAD_BYTES = 2048  # beyond the next four rows, to cover memory latency


class SmallKIndex(Float32Index):
    """Computes every squared distance in float32, directly from row-major rows."""

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout, shifted: np.ndarray) -> None:
        super().__init__(centers, tile_layout, shifted)
        # Shifting rounds a row and a center, so the error has one term relative to their squared distance and
        # one relative to the center's squared norm.
        max_squared_norm = np.einsum("ij,ij->i", shifted, shifted).max()
        error_factor = 1 + 2 * (centers.shape[1] + 16) * 2.0**-23
        self._filter_limits = make_filter_limits(
            bound_factor=error_factor, absolute_margin=ORIGIN_SHIFT_ERROR * max_squared_norm + DISTANCE_UNDERFLOW_ERROR
        )

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        n_centers, n_features = spec.centers.shape
        model = spec.cost_model
        if not spec.n_rows or n_centers > model.small_k_max_centers or get_features_per_word(spec.dtype) > 1:
            return None
        if n_features < model.small_k_features_per_center * max(n_centers, 2):  # centers are scored in pairs
            return None
        return partial(cls.build, tile_layout=make_tile_layout(spec.centers, spec.dtype))

    def _assign_rows(self, points: np.ndarray, out: SearchResult) -> None:
        tile_layout = self.tile_layout
        buffers = get_workspace(points, len(self.centers))
        _assign_tiles(
            points,
            self.centers,
            tile_layout.origin_bytes,
            tile_layout.tail_mask,
            self.shifted_centers,
            self._filter_limits,
            buffers,
            out.labels,
            out.approximate_distances,
        )


class SmallKEmitter(TileEmitter):
    def compute_distances(
        self,
        rows: Any,
        row_bytes: Any,
        width: Any,
        origin: Any,
        tail_masks: Any,
        centers: Any,
        n_centers: Any,
        row_statistics: Any,
        lower_bounds: Any,
    ) -> None:
        """Write half of each squared distance to `lower_bounds`, and each row's minimum as its minimum upper bound.

        `centers` is (n_centers, width) float32, minus `origin`. Each iteration compares four rows with two centers.
        """
        builder = self.builder
        lanes = self.isa.lanes
        n_row_groups = self.isa.tile_rows // 4
        n_units = builder.udiv(width, I64(lanes))
        last_center = builder.sub(n_centers, I64(1))
        group_unit_bytes = 4 * lanes * self.dtype.itemsize
        with (
            self._loop_without_unrolling(I64(n_row_groups)) as row_group,
            self._loop_without_unrolling(builder.udiv(builder.add(n_centers, I64(1)), I64(2))) as pair_index,
        ):
            first_center = builder.mul(pair_index, I64(2))
            center_pair = first_center, self._min_int(builder.add(first_center, I64(1)), last_center)
            sums = [[make_variable(builder, self.float32_vector(0.0)) for _ in range(4)] for _ in center_pair]
            start = builder.add(rows, builder.mul(builder.mul(row_group, I64(4)), row_bytes))
            prefetch_address = builder.add(
                builder.add(start, builder.mul(row_bytes, I64(4))), I64(_PREFETCH_LEAD_BYTES)
            )
            for unit, values in self._iter_four_rows(start, row_bytes, n_units, origin, tail_masks):
                for line in range(0, group_unit_bytes, CACHE_LINE_BYTES):
                    emit_prefetch(
                        builder,
                        builder.add(prefetch_address, builder.add(builder.mul(unit, I64(group_unit_bytes)), I64(line))),
                    )
                for center, accumulators in zip(center_pair, sums, strict=True):
                    center_values = self._load(
                        centers, self.float32_vector, builder.add(builder.mul(center, n_units), unit)
                    )
                    for value, accumulator in zip(values, accumulators, strict=True):
                        difference = builder.fsub(value, center_values)
                        builder.store(self._fma(difference, difference, builder.load(accumulator)), accumulator)
            totals = (self._reduce_four_vectors(accumulators, builder.fadd) for accumulators in sums)
            half_distances = [builder.fmul(total, total.type(0.5)) for total in totals]
            for center, half_distance in zip(center_pair, half_distances, strict=True):
                self._store(half_distance, lower_bounds, builder.add(builder.mul(center, I64(n_row_groups)), row_group))
            pair_min = self._select_float("<", *half_distances)
            statistic_index = builder.add(row_group, I64(MIN_UPPER_BOUND * n_row_groups))
            previous_min = builder.select(
                builder.icmp_signed("==", pair_index, I64(0)),
                pair_min,
                self._load(row_statistics, pair_min.type, statistic_index),
            )
            self._store(self._select_float("<", previous_min, pair_min), row_statistics, statistic_index)


_compute_distances = make_intrinsic(SmallKEmitter.compute_distances, SmallKEmitter)


@disable_refcounting
@kernel
def _assign_tiles(
    points: np.ndarray,
    centers: np.ndarray,
    origin_bytes: np.ndarray,
    tail_mask: np.ndarray,
    shifted_centers: np.ndarray,
    filter_limits: np.ndarray,
    buffers: Workspace,
    labels: np.ndarray,
    approximate_distances: np.ndarray,
) -> None:
    """Fill `labels` and `approximate_distances`, which come from `allocate_results`."""
    n_centers, width = shifted_centers.shape
    row_bytes = points.shape[1] * points.itemsize
    statistics_address = get_address(buffers.row_statistics)
    bounds_address = get_address(buffers.lower_bounds)
    filter_arguments = (
        bounds_address,
        n_centers,
        statistics_address,
        get_address(filter_limits),
        get_address(buffers.candidate_masks),
    )
    for start in range(0, len(points), _TILE_ROWS):
        rows_address = get_tile_address(points, start, buffers.padded_rows)
        row_arguments = (rows_address, row_bytes, width, get_address(origin_bytes), get_address(tail_mask))
        _compute_distances(
            points, (*row_arguments, get_address(shifted_centers), n_centers, statistics_address, bounds_address)
        )
        labels_address = get_address(labels) + WORD_BYTES * start
        distances_address = get_address(approximate_distances) + WORD_BYTES * start
        ambiguous_row_mask = filter_tile_candidates(points, (*filter_arguments, labels_address, distances_address))
        rerank_ambiguous_rows(points, start, ambiguous_row_mask, centers, buffers.candidate_masks, None, labels)
