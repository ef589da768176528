"""Exhaustive search by scalar-quantized int8 dot products, with reranking in float32.

Where 8 bits cannot separate the centers, reranking exceeds its budget and the dense index assigns the remaining rows.

Memory layout: see `Int8Centers`.

Error bound: a score is within `row_norm_bound * center_error_bound` of the exact one, plus an absolute margin for
float32 rounding. Near ties are reranked in float64, so labels equal the float64 arg-min.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.accelerated_index import Float32Index
from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec, SearchResult
from lakm_scale.kernels.assignment.reranking import (
    Workspace,
    get_tile_address,
    get_workspace,
    rerank_float32,
    shift_row,
)
from lakm_scale.kernels.assignment.tiles.dense import (
    ERROR_BOUND,
    SQUARED_NORM,
    WORD_BYTES,
    filter_tile_candidates,
    make_filter_limits,
)
from lakm_scale.kernels.assignment.tiles.int8 import (
    compute_int8_bounds,
    quantize_int8_tile,
)
from lakm_scale.kernels.assignment.tiles.int8_centers import quantize_centers
from lakm_scale.kernels.assignment.tiles.layout import (
    TileLayout,
    get_features_per_word,
    make_tile_layout,
)
from lakm_scale.kernels.distances.pairwise import compute_pairwise_distances
from lakm_scale.kernels.jit.compiler import disable_refcounting, kernel
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES, ISA
from lakm_scale.kernels.jit.intrinsics import get_address, trailing_zeros

_TILE_ROWS = ISA.tile_rows
_BLOCK_CENTERS = ISA.centers_per_block
_MAX_PAIRWISE_CENTERS = 64  # up to this many, comparing every pair's quantization errors saves time overall
_INITIAL_BUDGET_ROWS = 256  # a search starts with the rerank budget of this many rows, to absorb early outliers


class Int8Centers(NamedTuple):
    """Quantized centers, padded to whole blocks, and the other inputs of the int8 kernel."""

    shifted_centers: np.ndarray  # (n_centers, padded width) float32: the centers minus the origin, for reranking
    words: np.ndarray  # int32, as [block, group, header and words, center in block]
    score_terms: np.ndarray  # (n_padded_centers, N_SCORE_TERMS) float32
    filter_limits: np.ndarray  # see `make_filter_limits`
    packed_origin: np.ndarray  # this and `tail_masks` are read by `Int8Emitter.quantize`
    tail_masks: np.ndarray
    max_reranks_per_row: float  # mean candidates per row, above which the dense index is faster


class Int8Index(Float32Index):
    """Filters the centers by int8 dot products, and reranks the remaining candidates in float32.

    Once a search has reranked more than `max_reranks` candidates per row, the dense index takes its other rows.
    """

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout, shifted: np.ndarray, max_reranks: float) -> None:
        super().__init__(centers, tile_layout, shifted)
        self._quantized = _quantize_centers(centers, shifted, tile_layout, max_reranks)

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        estimate = estimate_int8_search(spec)
        if estimate is None:
            return None
        if spec.batch_rows and spec.batch_rows * spec.centers.size < spec.cost_model.int8_min_batch_products:
            return None
        return partial(
            cls.build, tile_layout=make_tile_layout(spec.centers, spec.dtype), max_reranks=estimate.max_reranks
        )

    def _assign_rows(self, points: np.ndarray, out: SearchResult) -> None:
        tile_layout = self.tile_layout
        buffers = get_workspace(
            points,
            len(self._quantized.score_terms),
            tile_words=len(tile_layout.origin) // 4,
            shifted_width=len(tile_layout.origin),
        )
        n_assigned = _assign_tiles(
            points,
            self.centers,
            tile_layout.origin_bytes,
            tile_layout.tail_mask,
            self._quantized,
            buffers,
            out.labels,
            out.approximate_distances,
        )
        self.dense.assign_from(n_assigned, points, out)


class Int8Estimate(NamedTuple):
    row_ns: float  # to score one row against every center, without reranking
    max_reranks: float  # per row, at which the dense index is as fast


def estimate_int8_search(spec: IndexSpec) -> Int8Estimate | None:
    """Return None if this CPU has no int8 dot product, or if it would save too little over the dense index."""
    n_centers, n_features = spec.centers.shape
    model = spec.cost_model
    if not ISA.int8_dot_instruction or spec.n_rows * spec.centers.size < model.int8_min_products:
        return None
    dense_ns = model.estimate_scan_ns(n_centers, n_features, get_features_per_word(spec.dtype))
    row_ns = model.estimate_scan_ns(n_centers, n_features, 4) + n_centers * model.int8_center_ns + model.int8_row_ns
    max_reranks = (dense_ns - row_ns) / model.estimate_rerank_ns(n_features)
    is_faster = row_ns < model.max_time_ratio * dense_ns and max_reranks > model.int8_min_reranks
    return Int8Estimate(row_ns, max_reranks) if is_faster else None


def _quantize_centers(
    centers: np.ndarray, shifted: np.ndarray, tile_layout: TileLayout, max_reranks: float
) -> Int8Centers:
    n_centers = len(centers)
    quantized = quantize_centers(centers, tile_layout, _BLOCK_CENTERS, n_errors=_MAX_PAIRWISE_CENTERS)
    score_terms = quantized.score_terms
    errors = quantized.errors
    shared_error_bound = 0.0
    if tile_layout.dtype.itemsize == 1 and n_centers <= _MAX_PAIRWISE_CENTERS:
        # Only differences between scores matter, and two centers' quantization errors are rarely opposite.
        error_bounds = score_terms[:n_centers, ERROR_BOUND].astype(np.float64)
        error_ratios = compute_pairwise_distances(errors, errors, take_sqrt=True) / (
            error_bounds + error_bounds[:, None]
        )
        score_terms[:, ERROR_BOUND] *= min(error_ratios.max() + 0.01, 1)
        shared_error_bound = (error_bounds - score_terms[:n_centers, ERROR_BOUND]).max()
    return Int8Centers(
        shifted,
        quantized.words,
        score_terms,
        make_filter_limits(absolute_margin=quantized.bias_errors.max(), shared_error_bound=shared_error_bound),
        quantized.packed_origin,
        quantized.tail_masks,
        max_reranks,
    )


@disable_refcounting
@kernel
def _assign_tiles(
    points: np.ndarray,
    centers: np.ndarray,
    origin_bytes: np.ndarray,
    tail_mask: np.ndarray,
    quantized: Int8Centers,
    buffers: Workspace,
    labels: np.ndarray,
    approximate_distances: np.ndarray,
) -> int:
    """Fill the outputs of `allocate_results` until the rerank budget is spent. Returns the number of rows assigned."""
    n_rows, n_features = points.shape
    width = quantized.shifted_centers.shape[1]
    row_bytes = n_features * points.itemsize
    tile_bytes = _TILE_ROWS * row_bytes
    n_words = (n_features + 3) // 4
    n_blocks, n_groups = quantized.words.shape[:2]
    lines_per_group = -(-tile_bytes // (CACHE_LINE_BYTES * n_blocks * n_groups))  # so that a whole tile is prefetched
    statistics_address = get_address(buffers.row_statistics)
    tile_address = get_address(buffers.tile)
    bounds_address = get_address(buffers.lower_bounds)
    shifted_address = get_address(buffers.shifted_rows)
    layout_arguments = (row_bytes, n_features, get_address(quantized.packed_origin), get_address(quantized.tail_masks))
    center_arguments = (get_address(quantized.words), get_address(quantized.score_terms), n_blocks)
    bound_arguments = (tile_address, n_words, *center_arguments, statistics_address, bounds_address)
    filter_arguments = (
        bounds_address,
        len(centers),
        statistics_address,
        get_address(quantized.filter_limits),
        get_address(buffers.candidate_masks),
    )
    rerank_budget = quantized.max_reranks_per_row * _INITIAL_BUDGET_ROWS
    for start in range(0, n_rows, _TILE_ROWS):
        rows_address = get_tile_address(points, start, buffers.padded_rows)
        quantize_int8_tile(points, (rows_address, *layout_arguments, shifted_address, tile_address, statistics_address))
        next_tile = rows_address + tile_bytes
        compute_int8_bounds(points, (*bound_arguments, next_tile, next_tile + tile_bytes, lines_per_group))
        labels_address = get_address(labels) + WORD_BYTES * start
        distances_address = get_address(approximate_distances) + WORD_BYTES * start
        ambiguous_row_mask = filter_tile_candidates(points, (*filter_arguments, labels_address, distances_address))
        rerank_budget += quantized.max_reranks_per_row * _TILE_ROWS
        while ambiguous_row_mask != 0 and start + trailing_zeros(ambiguous_row_mask) < n_rows:
            lane = trailing_zeros(ambiguous_row_mask)
            ambiguous_row_mask &= ambiguous_row_mask - 1
            row = start + lane
            row_address = shifted_address + WORD_BYTES * width * lane
            if points.itemsize == 1:  # quantizing has already shifted floating-point rows
                stored_row = rows_address + lane * row_bytes
                shift_row(points, (stored_row, width, get_address(origin_bytes), get_address(tail_mask), row_address))
            squared_norm = buffers.row_statistics[SQUARED_NORM * _TILE_ROWS + lane]
            labels[row], approximate_distances[row], n_reranked = rerank_float32(
                points, row, row_address, centers, quantized.shifted_centers, buffers.candidate_masks, squared_norm
            )
            rerank_budget -= n_reranked
            if rerank_budget < 0:
                return row
    return n_rows
