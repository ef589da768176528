"""Exhaustive (brute-force) nearest-center search by filter and refine.

A low-precision matrix product bounds the score of every center, and rows with several candidates are reranked.

Memory layout: rows are transposed one tile at a time, and centers are packed once. See `TileEmitter`.

Error bound: that of `PackedCenters`. Reranking is in float64, so labels equal the float64 arg-min.
"""

from functools import partial

import numpy as np

from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec, PackedIndex, SearchResult
from lakm_scale.kernels.assignment.reranking import (
    Workspace,
    drop_candidate,
    get_tile_address,
    get_workspace,
    rerank_ambiguous_rows,
)
from lakm_scale.kernels.assignment.tiles.dense import (
    ERROR_BOUND,
    MIN_UPPER_BOUND,
    WORD_BYTES,
    compute_tile_bounds,
    filter_tile_candidates,
    pack_tile,
)
from lakm_scale.kernels.assignment.tiles.layout import TILE_SLACK_WORDS, TileLayout, make_tile_layout
from lakm_scale.kernels.assignment.tiles.manhattan import compute_manhattan_bounds, pack_manhattan_tile
from lakm_scale.kernels.assignment.tiles.packed_centers import PackedCenters, pack_centers
from lakm_scale.kernels.jit.compiler import as_kernel_input, disable_refcounting, kernel
from lakm_scale.kernels.jit.instruction_set import ISA
from lakm_scale.kernels.jit.intrinsics import fast_min, get_address

_TILE_ROWS = ISA.tile_rows
_BLOCK_CENTERS = ISA.centers_per_block


def allocate_results(n_rows: int, n_centers: int) -> SearchResult:
    """Uninitialized results with one extra tile, because kernels write whole tiles."""
    capacity = n_rows + _TILE_ROWS
    return SearchResult(
        labels=np.empty(capacity, np.int32),
        approximate_distances=np.empty(capacity, np.float32),
        runner_up_labels=np.empty((capacity, n_centers - 1), np.int32),
    )


class ExhaustiveIndex(PackedIndex):
    """Scores every row against every center."""

    # True for Manhattan distance, None for Euclidean, so that numba compiles each separately
    _is_manhattan: bool | None

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout, packed_centers: PackedCenters) -> None:
        self.centers = centers
        self._tile_layout = tile_layout
        self._packed_centers = packed_centers

    def search(self, points: np.ndarray, n_centers: int = 1) -> SearchResult:
        n_rows = len(points)
        out = allocate_results(n_rows, n_centers)
        self.assign_from(0, as_kernel_input(points), out)
        return SearchResult(out.labels[:n_rows], out.approximate_distances[:n_rows], out.runner_up_labels[:n_rows])

    def assign_from(self, first_row: int, points: np.ndarray, out: SearchResult) -> None:
        """Write the results of `points[first_row:]`, a kernel input, to the same rows of `out`."""
        if first_row >= len(points):
            return
        tile_layout = self._tile_layout
        buffers = get_workspace(
            points, len(self._packed_centers.score_terms), tile_words=tile_layout.words_per_row + TILE_SLACK_WORDS
        )
        origin, tail_masks = tile_layout.pack_layout
        _assign_tiles(
            points[first_row:],
            self.centers,
            self._packed_centers,
            origin,
            tail_masks,
            tile_layout.words_per_row,
            self._is_manhattan,
            buffers,
            out.labels[first_row:],
            out.approximate_distances[first_row:],
            out.runner_up_labels[first_row:].ravel(),
        )


class DenseIndex(ExhaustiveIndex):
    """Euclidean distance by float32 dot products, or int16 ones for 8-bit rows on x86. Suits any shape."""

    _is_manhattan = None

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout) -> None:
        super().__init__(
            centers,
            tile_layout,
            pack_centers(centers, tile_layout.origin, tile_layout.features_per_word, tile_layout.words_per_row),
        )

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder:
        return partial(cls, tile_layout=make_tile_layout(spec.centers, spec.dtype))

    @property
    def detects_nonfinite(self) -> bool:
        dtype = self._tile_layout.dtype  # converting float16 in software turns NaN and infinity into finite values
        return dtype.kind == "f" and (dtype.itemsize > 2 or ISA.has_float16)


@disable_refcounting
@kernel
def _assign_tiles(
    points: np.ndarray,
    centers: np.ndarray,
    packed_centers: PackedCenters,
    origin: np.ndarray,
    tail_masks: np.ndarray,
    words_per_row: int,
    is_manhattan: bool | None,
    buffers: Workspace,
    labels: np.ndarray,
    approximate_distances: np.ndarray,
    second_labels: np.ndarray,
) -> None:
    """Fill the three outputs, which come from `allocate_results`. An empty `second_labels` is not computed."""
    n_rows = len(points)
    row_bytes = points.shape[1] * points.itemsize
    score_terms = packed_centers.score_terms
    n_blocks = len(score_terms) // _BLOCK_CENTERS
    candidate_masks = buffers.candidate_masks
    tile_address = get_address(buffers.tile)
    statistics_address = get_address(buffers.row_statistics)
    bounds_address = get_address(buffers.lower_bounds)
    center_arguments = (get_address(packed_centers.words), get_address(score_terms), n_blocks)
    bound_arguments = (tile_address, words_per_row, *center_arguments, statistics_address, bounds_address)
    filter_arguments = (
        bounds_address,
        len(centers),
        statistics_address,
        get_address(packed_centers.filter_limits),
        get_address(candidate_masks),
    )
    for start in range(0, n_rows, _TILE_ROWS):
        rows_address = get_tile_address(points, start, buffers.padded_rows)
        pack_arguments = (
            rows_address,
            row_bytes,
            len(tail_masks),
            get_address(origin),
            get_address(tail_masks),
            tile_address,
            statistics_address,
        )
        if is_manhattan is None:
            pack_tile(points, pack_arguments)
            compute_tile_bounds(points, bound_arguments)
        else:
            pack_manhattan_tile(points, pack_arguments)
            compute_manhattan_bounds(points, bound_arguments)
        labels_address = get_address(labels) + WORD_BYTES * start
        distances_address = get_address(approximate_distances) + WORD_BYTES * start
        ambiguous_row_mask = filter_tile_candidates(points, (*filter_arguments, labels_address, distances_address))
        rerank_ambiguous_rows(points, start, ambiguous_row_mask, centers, candidate_masks, is_manhattan, labels)
        if len(second_labels):  # filter again, without each row's nearest center
            tile_labels = labels[start : min(start + _TILE_ROWS, n_rows)]
            min_upper_bounds = buffers.row_statistics[MIN_UPPER_BOUND * _TILE_ROWS :]
            _exclude_nearest(tile_labels, buffers.lower_bounds, score_terms[: len(centers)], min_upper_bounds)
            labels_address = get_address(second_labels) + WORD_BYTES * start
            # The tile is no longer needed, so it receives the distances, which are discarded.
            ambiguous_row_mask = filter_tile_candidates(points, (*filter_arguments, labels_address, tile_address))
            for lane, label in enumerate(tile_labels):  # after an overflow, even an excluded center is a candidate
                drop_candidate(candidate_masks, lane, label)
            rerank_ambiguous_rows(
                points, start, ambiguous_row_mask, centers, candidate_masks, is_manhattan, second_labels
            )


@disable_refcounting
@kernel
def _exclude_nearest(
    labels: np.ndarray, lower_bounds: np.ndarray, score_terms: np.ndarray, min_upper_bounds: np.ndarray
) -> None:
    """Set each row's lower bound for its label to infinity, and recompute `min_upper_bounds` over the other centers."""
    for lane, label in enumerate(labels):
        lower_bounds[label * _TILE_ROWS + lane] = np.inf
        min_upper_bounds[lane] = np.inf
    for center in range(len(score_terms)):
        center_bounds = lower_bounds[center * _TILE_ROWS :]
        error_bound = score_terms[center, ERROR_BOUND]
        for lane in range(_TILE_ROWS):
            min_upper_bounds[lane] = fast_min(min_upper_bounds[lane], center_bounds[lane] + error_bound)
