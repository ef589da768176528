"""The kernel of `CandidateSearcher`: filter and refine, for groups of rows that share a list of candidate centers.

Each tile of a group's rows gets a lower bound for every candidate. The candidates with the lowest bounds are reranked
first. That gives each row an exact threshold, and only candidates whose bound is within it are reranked too.

Memory layout: see `tiles/gathered.py`.

Error bound: that of `Int8Index`. Where 8 bits cannot separate the candidates, the bounds are float64 sums instead.
Reranking is in float64, in a fixed summation order, so the result does not depend on the bounds, nor on the CPU.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.groups import CandidateGroups, NearestCenters
from lakm_scale.kernels.assignment.tiles.dense import N_ROW_STATISTICS, SQUARED_NORM
from lakm_scale.kernels.assignment.tiles.gathered import (
    HIT_MASK_BITS,
    MIN_LOWER_BOUND,
    TILE_ISA,
    compute_candidate_bounds,
    compute_candidate_distances,
    compute_manhattan_costs,
    mark_hits,
    quantize_gathered_tile,
    select_ranks,
)
from lakm_scale.kernels.assignment.tiles.int8_centers import QuantizedCenters
from lakm_scale.kernels.assignment.tiles.layout import get_padded_width
from lakm_scale.kernels.distances.row_distances import compute_fixed_order_distance, compute_reproducible_cost
from lakm_scale.kernels.jit.compiler import allocate_aligned, disable_refcounting, inlined_kernel, kernel
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES
from lakm_scale.kernels.jit.intrinsics import (
    copy_bytes,
    fast_min,
    get_address,
    move_bytes,
    prefetch,
    to_float64,
    trailing_zeros,
)

_TILE_ROWS = TILE_ISA.tile_rows
_BLOCK_CENTERS = TILE_ISA.centers_per_block
_LIST_PADDING = 32  # positions past a list: up to the end of a word of hits, or of the prefetched block
_THRESHOLD_ROUNDING_ERROR = 2.0**-21  # of a float32 bound or threshold, relative to the distance
_UNDERFLOW_ERROR = 1e-32  # absolute: from float32 underflow in a bound or a squared norm
_TILES_PER_INT8_RETRY = 16  # after int8 bounds were too loose, this many tiles use float64 sums without trying them
_MIN_HITS_PER_CONVERTED_ROW = 2  # converting a row to float64 takes most of the time of one distance
_MAX_HALVINGS = 7  # of the interval that holds the n-th lowest bound; more save hardly any reranking


class ScanBuffers(NamedTuple):
    """The scratch buffers of one call."""

    candidates: np.ndarray  # int32: a chunk of a list, plus `_LIST_PADDING`
    stored_rows: np.ndarray  # uint8 [row, feature]: the tile's rows as stored
    shifted_rows: np.ndarray  # float32 [row, feature]: floating-point rows minus the origin
    int8_tile: np.ndarray  # int32 [word, row]
    float64_tile: np.ndarray  # [feature, row]
    float64_rows: np.ndarray  # (tile rows, n_features)
    row_statistics: np.ndarray  # float32 [statistic, row]
    lower_bounds: np.ndarray  # float32 [position, row]
    hit_masks: np.ndarray  # int64
    limits: np.ndarray  # float32 [row]: the largest lower bound that a round reranks
    # float64 [row]. A candidate at distance D has a lower bound of at most `D * factor + offset`.
    threshold_factors: np.ndarray
    threshold_offsets: np.ndarray


def allocate_scan_buffers(points: np.ndarray, chunk_size: int) -> ScanBuffers:
    """Buffers for the rows `points` and for lists that are scanned `chunk_size` candidates at a time."""
    width = get_padded_width(points.shape[1])
    n_positions = chunk_size + _LIST_PADDING
    return ScanBuffers(
        candidates=np.zeros(n_positions, np.int32),
        stored_rows=allocate_aligned((_TILE_ROWS * width * points.itemsize,), np.uint8),
        shifted_rows=allocate_aligned((_TILE_ROWS * width,), np.float32),
        int8_tile=allocate_aligned((_TILE_ROWS * width // 4,), np.int32),
        float64_tile=allocate_aligned((_TILE_ROWS * width,), np.float64),
        float64_rows=allocate_aligned((_TILE_ROWS, points.shape[1]), np.float64),
        row_statistics=allocate_aligned((_TILE_ROWS * N_ROW_STATISTICS,), np.float32),
        lower_bounds=allocate_aligned((_TILE_ROWS * n_positions,), np.float32),
        hit_masks=np.zeros(_TILE_ROWS * n_positions // HIT_MASK_BITS + 1, np.int64),
        limits=np.zeros(_TILE_ROWS, np.float32),
        threshold_factors=np.zeros(_TILE_ROWS),
        threshold_offsets=np.zeros(_TILE_ROWS),
    )


@disable_refcounting
@kernel
def scan_groups(
    points: np.ndarray,
    centers: np.ndarray,
    quantized: QuantizedCenters | None,
    is_manhattan: bool | None,
    max_rerank_fraction: float,
    groups: CandidateGroups,
    buffers: ScanBuffers,
    nearest: NearestCenters,
) -> int:
    """Merge each group's candidates into `nearest`. Returns the number of tiles that were bounded by float64 sums.

    Those are all tiles if `quantized` is None, and otherwise the tiles whose int8 bounds leave more than
    `max_rerank_fraction` of their (row, candidate) pairs to rerank.
    """
    chunk_size = len(buffers.candidates) - _LIST_PADDING
    n_float64_tiles = 0
    tiles_until_retry = 0
    for group in range(len(groups.candidate_starts)):
        first_pair = groups.row_offsets[group]
        stop_pair = groups.row_offsets[group + 1]
        if first_pair == stop_pair:
            continue
        list_stop = groups.candidate_stops[group]
        for start in range(groups.candidate_starts[group], list_stop, chunk_size):
            n_candidates = _copy_list(groups.candidates[start : min(start + chunk_size, list_stop)], buffers.candidates)
            if n_candidates == 0:
                continue
            for pair in range(first_pair, stop_pair, _TILE_ROWS):
                next_pair = min(pair + _TILE_ROWS, stop_pair)
                rows = groups.rows[pair:next_pair]
                _prefetch_rows(points, groups.rows[next_pair : next_pair + _TILE_ROWS], nearest)
                if quantized is not None and tiles_until_retry == 0:
                    _bound_in_int8(points, rows, quantized, n_candidates, pair == first_pair, buffers)
                    max_hits = max_rerank_fraction * n_candidates * _TILE_ROWS
                    if _rerank_tile(points, rows, centers, is_manhattan, n_candidates, max_hits, buffers, nearest):
                        continue
                    tiles_until_retry = _TILES_PER_INT8_RETRY
                _bound_in_float64(points, rows, centers, is_manhattan, n_candidates, buffers)
                _rerank_tile(points, rows, centers, is_manhattan, n_candidates, np.inf, buffers, nearest)
                tiles_until_retry = max(tiles_until_retry - 1, 0)
                n_float64_tiles += 1
    return n_float64_tiles


@disable_refcounting
@inlined_kernel
def _copy_list(candidates: np.ndarray, out: np.ndarray) -> int:
    """Copy the non-negative `candidates`, pad them with the first, and return their number."""
    count = 0
    for center in candidates:
        out[np.uint64(count)] = center
        count += center >= 0
    for i in range(2 * _BLOCK_CENTERS):
        out[np.uint64(count + i)] = out[0]
    return count


@disable_refcounting
@inlined_kernel
def _prefetch_rows(points: np.ndarray, rows: np.ndarray, nearest: NearestCenters) -> None:
    row_bytes = points.shape[1] * points.itemsize
    for row in rows:
        for offset in range(0, row_bytes + CACHE_LINE_BYTES - 1, CACHE_LINE_BYTES):
            prefetch(get_address(points) + row * row_bytes + offset)
        prefetch(get_address(nearest.labels) + row * nearest.labels.strides[0])
        prefetch(get_address(nearest.distances) + (row + 1) * nearest.distances.strides[0] - 1)


@disable_refcounting
@kernel
def _bound_in_int8(
    points: np.ndarray,
    rows: np.ndarray,
    quantized: QuantizedCenters,
    n_candidates: int,
    is_cold: bool,
    buffers: ScanBuffers,
) -> None:
    """Bound the scores `(distance - squared norm of the row) / 2`."""
    n_features = points.shape[1]
    row_bytes = n_features * points.itemsize
    stored_rows = get_address(buffers.stored_rows)
    tile = get_address(buffers.int8_tile)
    statistics = get_address(buffers.row_statistics)
    for lane in range(_TILE_ROWS):  # unused lanes repeat the last row
        row = rows[min(lane, len(rows) - 1)]
        copy_bytes(stored_rows + lane * row_bytes, get_address(points) + row * row_bytes, row_bytes)
    layout = (row_bytes, n_features, get_address(quantized.packed_origin), get_address(quantized.tail_masks))
    quantize_gathered_tile(points, (stored_rows, *layout, get_address(buffers.shifted_rows), tile, statistics))
    centers = (get_address(quantized.words), get_address(quantized.score_terms), get_address(buffers.candidates))
    outputs = (statistics, get_address(buffers.lower_bounds))
    n_blocks = -(-n_candidates // _BLOCK_CENTERS)
    compute_candidate_bounds(points, (tile, (n_features + 3) // 4, *centers, n_blocks, *outputs, np.int64(is_cold)))
    norm_error = (n_features + 16) * 2.0**-23
    for lane in range(_TILE_ROWS):
        squared_norm = np.float64(buffers.row_statistics[SQUARED_NORM * _TILE_ROWS + lane])
        buffers.threshold_factors[lane] = 0.5 + _THRESHOLD_ROUNDING_ERROR
        # NaN if the squared norm has overflowed, and then every candidate is a hit.
        buffers.threshold_offsets[lane] = norm_error * squared_norm - squared_norm / 2 + _UNDERFLOW_ERROR


@disable_refcounting
@kernel
def _bound_in_float64(
    points: np.ndarray,
    rows: np.ndarray,
    centers: np.ndarray,
    is_manhattan: bool | None,
    n_candidates: int,
    buffers: ScanBuffers,
) -> None:
    """Bound the distances themselves."""
    n_features = points.shape[1]
    for lane in range(_TILE_ROWS):
        row = rows[min(lane, len(rows) - 1)]
        for feature in range(n_features):
            buffers.float64_tile[feature * _TILE_ROWS + lane] = to_float64(points[row, feature])
        buffers.threshold_factors[lane] = 1 + _THRESHOLD_ROUNDING_ERROR
        buffers.threshold_offsets[lane] = _UNDERFLOW_ERROR
    inputs = (get_address(buffers.float64_tile), n_features, get_address(centers), get_address(buffers.candidates))
    outputs = (get_address(buffers.row_statistics), get_address(buffers.lower_bounds))
    arguments = (*inputs, -(-n_candidates // _BLOCK_CENTERS), *outputs)
    if is_manhattan is None:
        compute_candidate_distances(centers, arguments)
    else:
        compute_manhattan_costs(centers, arguments)


@disable_refcounting
@inlined_kernel
def _get_threshold(nearest: NearestCenters, row: int, lane: int, buffers: ScanBuffers) -> np.float32:
    """The lower bound above which a candidate cannot enter the result of `row`."""
    max_distance = nearest.distances[np.uint64(row), nearest.distances.shape[1] - 1]
    return np.float32(max_distance * buffers.threshold_factors[lane] + buffers.threshold_offsets[lane])


@disable_refcounting
@kernel
def _rerank_tile(
    points: np.ndarray,
    rows: np.ndarray,
    centers: np.ndarray,
    is_manhattan: bool | None,
    n_candidates: int,
    max_hits: float,
    buffers: ScanBuffers,
    nearest: NearestCenters,
) -> bool:
    """Rerank in two rounds. Returns False, unfinished, if one has over `max_hits` avoidable pairs."""
    n_best = nearest.labels.shape[1]
    limits = buffers.limits
    lower_bounds = buffers.lower_bounds
    has_hits = False
    is_unbounded = False
    for lane in range(len(rows)):
        limits[lane] = buffers.row_statistics[MIN_LOWER_BOUND * _TILE_ROWS + lane]
        threshold = _get_threshold(nearest, rows[lane], lane, buffers)
        has_hits |= not limits[lane] > threshold
        is_unbounded |= threshold == np.inf
    if not has_hits:
        return True
    if is_unbounded and n_best > 1:
        rank = min(n_best, n_candidates)
        n_halvings = min(rank - 2, _MAX_HALVINGS)
        select_ranks(points, (get_address(lower_bounds), n_candidates, rank, n_halvings, get_address(limits)))
    n_words = -(-n_candidates * _TILE_ROWS // HIT_MASK_BITS)
    for padding in range(n_candidates * _TILE_ROWS, n_words * HIT_MASK_BITS):
        lower_bounds[padding] = np.inf
    for lane in range(len(rows), _TILE_ROWS):
        limits[lane] = -np.inf
    hit_arguments = (get_address(lower_bounds), n_words, get_address(limits), get_address(buffers.hit_masks))
    converts_rows = False
    for is_last_round in (False, True):
        for lane in range(len(rows)):
            threshold = _get_threshold(nearest, rows[lane], lane, buffers)
            limits[lane] = threshold if is_last_round else fast_min(limits[lane], threshold)
        n_hits = mark_hits(points, hit_arguments)
        if n_hits > max_hits + 2 * n_best * _TILE_ROWS:  # any bounds leave about `n_best` hits for each row
            return False
        if not converts_rows and n_hits > _MIN_HITS_PER_CONVERTED_ROW * len(rows):
            converts_rows = True
            _convert_rows(points, rows, buffers.float64_rows)
        for word in range(n_words if n_hits else 0):
            bits = buffers.hit_masks[word]
            while bits != 0:
                index = np.uint64(word * HIT_MASK_BITS + trailing_zeros(bits))
                bits &= bits - 1
                lane = int(np.int64(index % np.uint64(_TILE_ROWS)))
                position = np.int64(index // np.uint64(_TILE_ROWS))
                if lane >= len(rows) or position >= n_candidates:
                    continue
                row = rows[lane]
                center = np.int64(buffers.candidates[position])
                is_excluded = lower_bounds[index] > _get_threshold(nearest, row, lane, buffers)
                lower_bounds[index] = np.inf  # so that the next round skips it
                if is_excluded or center == nearest.labels[row, 0]:
                    continue
                if is_manhattan is None and converts_rows:
                    distance = compute_fixed_order_distance(buffers.float64_rows, lane, centers, center)
                else:
                    distance = _compute_distance(points, row, centers, center, is_manhattan)
                _insert_center(nearest, row, center, distance)
    return True


@disable_refcounting
@inlined_kernel
def _convert_rows(points: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    for lane, row in enumerate(rows):
        for feature in range(points.shape[1]):
            out[lane, feature] = to_float64(points[row, feature])


@disable_refcounting
@inlined_kernel
def _compute_distance(
    points: np.ndarray, row: int, centers: np.ndarray, center: int, is_manhattan: bool | None
) -> float:
    if is_manhattan is None:
        return compute_fixed_order_distance(points, row, centers, center)
    return compute_reproducible_cost(points, row, centers, center, is_manhattan)


@disable_refcounting
@inlined_kernel
def _insert_center(nearest: NearestCenters, row: int, center: int, distance: float) -> None:
    """Insert `center` into the sorted result of `row`, unless it is there already or is too far."""
    labels = nearest.labels[row]
    distances = nearest.distances[row]
    if not distance <= distances[-1]:
        return
    rank = 0
    length = len(distances)
    while length > 1:  # a branch-free binary search for the first distance that is not lower
        half = length // 2
        rank += half * (distances[np.uint64(rank + half - 1)] < distance)
        length -= half
    while rank < len(labels) and distances[rank] == distance and 0 <= labels[rank] < center:
        rank += 1
    if rank == len(labels) or labels[rank] == center:
        return
    n_moved = len(labels) - 1 - rank
    if n_moved:
        label_address = get_address(labels) + labels.itemsize * rank
        distance_address = get_address(distances) + distances.itemsize * rank
        move_bytes(label_address + labels.itemsize, label_address, labels.itemsize * n_moved)
        move_bytes(distance_address + distances.itemsize, distance_address, distances.itemsize * n_moved)
    labels[rank] = center
    distances[rank] = distance


@disable_refcounting
@kernel
def merge_centers(
    points: np.ndarray, centers: np.ndarray, is_manhattan: bool | None, labels: np.ndarray, nearest: NearestCenters
) -> None:
    """Merge the center `labels[row]` into the result of each row. A label that is not a center index is ignored."""
    center_bytes = centers.shape[1] * centers.itemsize
    for row in range(len(points)):
        next_center = get_address(centers) + labels[min(row + 1, len(labels) - 1)] * center_bytes
        for offset in range(0, center_bytes, CACHE_LINE_BYTES):
            prefetch(next_center + offset)
        if 0 <= labels[row] < len(centers):
            center = np.int64(labels[row])
            _insert_center(nearest, row, center, _compute_distance(points, row, centers, center, is_manhattan))
