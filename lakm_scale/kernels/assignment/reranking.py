"""Reranking: the second step of filter-and-refine search, which picks the nearest of a row's candidate centers.

Memory layout: see `Workspace`. A row's *lane* is its index within its tile.

Error bound: a float32 squared distance has a relative error of at most `(n_features + 12) * 2**-24`, plus
`ORIGIN_SHIFT_ERROR` and `DISTANCE_UNDERFLOW_ERROR`. If the two nearest candidates are within the error of each other,
all candidates are compared in float64, in a summation order that is the same on every CPU.
"""

import threading
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.assignment.tiles.dense import MASK_BITS, N_ROW_STATISTICS, WIDTH_ALIGNMENT, WORD_BYTES
from lakm_scale.kernels.assignment.tiles.layout import get_padded_width
from lakm_scale.kernels.distances.row_distances import compute_reproducible_cost
from lakm_scale.kernels.jit.compiler import allocate_aligned, disable_refcounting, inlined_kernel, kernel
from lakm_scale.kernels.jit.instruction_set import ISA, InstructionSet
from lakm_scale.kernels.jit.intrinsics import F64, I32, I64, copy_bytes, fast_max, fast_min, get_address, trailing_zeros
from lakm_scale.kernels.jit.ir_building import make_variable
from lakm_scale.kernels.jit.vector_ir import VectorEmitter, make_intrinsic

_TILE_ROWS = ISA.tile_rows
_thread_state = threading.local()
_CENTER_INDEX_MASK = 2**29 - 1  # the low mantissa bits, which are zero in a float64 converted from float32
ORIGIN_SHIFT_ERROR = 2.0**-21  # per unit of squared norm: from rounding a row and a center when subtracting the origin
DISTANCE_UNDERFLOW_ERROR = 1e-32  # absolute: from float32 underflow in a squared distance


class Workspace(NamedTuple):
    """One thread's scratch buffers for a tile. All but `padded_rows` are flat float32 and start on a cache line."""

    padded_rows: np.ndarray  # uint8: a copy of the last rows, so that reading a whole tile stays in bounds
    row_statistics: np.ndarray  # [statistic, row]
    lower_bounds: np.ndarray  # [center, row]
    candidate_masks: np.ndarray  # [center // MASK_BITS, row]: the bits of uint32 masks
    tile: np.ndarray  # [word, row]
    projected_rows: np.ndarray  # [axis, row]; this and the next four serve only the pruned search
    projected_tile: np.ndarray  # [word, row]
    projected_squared_norms: np.ndarray  # [row]
    projection_errors: np.ndarray  # [row]
    discarded_distances: np.ndarray  # [row]: an output of the candidate filter that is not read
    shifted_rows: np.ndarray  # [row, feature]: the rows minus the origin


def get_workspace(
    points: np.ndarray, n_centers: int, *, tile_words: int = 0, projection_width: int = 0, shifted_width: int = 0
) -> Workspace:
    """This thread's buffers, with zeroed row statistics. They are reused while the requested sizes stay the same.

    Parameters
    ----------
    points : (n_samples, n_features) array
        The rows to search.
    n_centers : int
        Including the centers that pad the last block.
    tile_words, projection_width, shifted_width : int
        The 32-bit values per row of `tile`, of `projected_rows` and `projected_tile`, and of `shifted_rows`.
    """
    row_bytes = get_padded_width(points.shape[1]) * points.itemsize
    key = (row_bytes, n_centers, tile_words, projection_width, shifted_width)
    if getattr(_thread_state, "key", None) != key:
        _thread_state.buffers = _allocate_workspace(
            row_bytes,
            row_statistics=N_ROW_STATISTICS,
            lower_bounds=n_centers,
            candidate_masks=-(-n_centers // MASK_BITS),
            tile=tile_words,
            projected_rows=projection_width,
            projected_tile=projection_width,
            projected_squared_norms=1,
            projection_errors=1,
            discarded_distances=1,
            shifted_rows=shifted_width,
        )
        _thread_state.key = key
    buffers: Workspace = _thread_state.buffers
    buffers.row_statistics.fill(0)
    return buffers


def _allocate_workspace(row_bytes: int, **values_per_row: int) -> Workspace:
    memory = allocate_aligned((_TILE_ROWS * sum(values_per_row.values()),), np.float32, np.empty)
    arrays = {}
    start = 0
    for name, n_values in values_per_row.items():
        stop = start + _TILE_ROWS * n_values
        arrays[name] = memory[start:stop]
        start = stop
    return Workspace(padded_rows=np.zeros(_TILE_ROWS * row_bytes, np.uint8), **arrays)


@disable_refcounting
@inlined_kernel
def get_tile_address(points: np.ndarray, start: int, padded_rows: np.ndarray) -> int:
    """The address of `points[start:]`, or of a copy in `padded_rows` if a tile would read past the last row."""
    row_bytes = points.shape[1] * points.itemsize
    if (start + _TILE_ROWS - 1) * row_bytes + len(padded_rows) // _TILE_ROWS <= len(points) * row_bytes:
        return int(get_address(points) + start * row_bytes)
    copy_bytes(
        get_address(padded_rows),
        get_address(points) + start * row_bytes,
        min(_TILE_ROWS, len(points) - start) * row_bytes,
    )
    return int(get_address(padded_rows))


@disable_refcounting
@inlined_kernel
def _load_mask(candidate_masks: np.ndarray, word: int, lane: int) -> np.int64:
    return np.int64(np.float32(candidate_masks[np.uint64(word * _TILE_ROWS + lane)]).view(np.uint32))


@disable_refcounting
@inlined_kernel
def drop_candidate(candidate_masks: np.ndarray, lane: int, center: int) -> None:
    """Remove `center` from the candidates of the row in `lane`."""
    bits = _load_mask(candidate_masks, center // MASK_BITS, lane) & ~(1 << center % MASK_BITS)
    candidate_masks[center // MASK_BITS * _TILE_ROWS + lane] = np.uint32(bits).view(np.float32)


@disable_refcounting
@kernel
def rerank_float64(
    points: np.ndarray, row: int, centers: np.ndarray, candidate_masks: np.ndarray, is_manhattan: bool | None
) -> int:
    """The nearest candidate of `points[row]` in float64; the lowest index on ties. `is_manhattan` is True or None."""
    best_center = -1
    min_cost = np.inf
    for word in range(-(-len(centers) // MASK_BITS)):
        bits = _load_mask(candidate_masks, word, row % _TILE_ROWS)
        while bits != 0:
            center = word * MASK_BITS + trailing_zeros(bits)
            bits = bits & (bits - 1)
            cost = compute_reproducible_cost(points, row, centers, center, is_manhattan)
            if cost < min_cost or best_center < 0:
                best_center = center
                min_cost = cost
    return max(best_center, 0)


@disable_refcounting
@inlined_kernel
def rerank_ambiguous_rows(
    points: np.ndarray,
    start: int,
    ambiguous_row_mask: int,
    centers: np.ndarray,
    candidate_masks: np.ndarray,
    is_manhattan: bool | None,
    labels: np.ndarray,
) -> None:
    """Rerank in float64, and write to `labels`, each row of the tile at `start` that is set in `ambiguous_row_mask`."""
    while ambiguous_row_mask != 0 and start + trailing_zeros(ambiguous_row_mask) < len(points):
        row = start + trailing_zeros(ambiguous_row_mask)
        labels[row] = rerank_float64(points, row, centers, candidate_masks, is_manhattan)
        ambiguous_row_mask = ambiguous_row_mask & (ambiguous_row_mask - 1)


class RerankEmitter(VectorEmitter):
    """Emits code for one row, padded with zeros to `width` values, a multiple of `WIDTH_ALIGNMENT`."""

    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, isa._replace(lanes=WIDTH_ALIGNMENT), dtype)

    def subtract_origin(self, row: Any, width: Any, origin: Any, tail_mask: Any, shifted_row: Any) -> None:
        """Write `row` minus `origin` to `shifted_row` as float32, and clear its padding with `tail_mask`."""
        builder = self.builder
        stored_type = ir.VectorType(self.element_type, WIDTH_ALIGNMENT)
        count = self.builder.udiv(width, I64(WIDTH_ALIGNMENT))
        with self._loop_without_unrolling(count) as unit:
            unit_bits = self._subtract_origin(self._load(row, stored_type, unit), origin, unit)
            self._store(unit_bits, shifted_row, unit)
        self._store(
            builder.and_(unit_bits, self._load(tail_mask, self.int32_vector, I64(0))),
            shifted_row,
            builder.sub(count, I64(1)),
        )

    def compute_distance(self, shifted_row: Any, center: Any, width: Any) -> Any:
        """The float32 squared distance from `shifted_row` to a shifted `center`, as the bits of a float64."""
        builder = self.builder
        total = make_variable(self.builder, self.float32_vector(0.0))
        with self._loop_without_unrolling(builder.udiv(width, I64(WIDTH_ALIGNMENT))) as unit:
            difference = builder.fsub(
                self._load(shifted_row, self.float32_vector, unit), self._load(center, self.float32_vector, unit)
            )
            builder.store(self._fma(difference, difference, builder.load(total)), total)
        return builder.bitcast(
            builder.fpext(
                builder.extract_element(self._reduce_lanes(builder.load(total), builder.fadd, 1), I32(0)), F64
            ),
            I64,
        )


shift_row = make_intrinsic(RerankEmitter.subtract_origin, RerankEmitter)
_compute_distance_bits = make_intrinsic(RerankEmitter.compute_distance, RerankEmitter)


@disable_refcounting
@inlined_kernel
def compute_float32_distance(row_address: int, shifted_centers: np.ndarray, center: int) -> float:
    """The float32 squared distance from the shifted row at `row_address` to `shifted_centers[center]`.

    The result is a float64 with `center` in its low bits, so that a branch-free minimum also gives the arg-min.
    """
    width = shifted_centers.shape[1]
    bits = _compute_distance_bits(
        shifted_centers, (row_address, get_address(shifted_centers) + WORD_BYTES * width * center, width)
    )
    return np.int64(bits | center).view(np.float64)


@disable_refcounting
@inlined_kernel
def get_float32_error_bound(n_features: int) -> float:
    """Twice the relative error bound of `compute_float32_distance`."""
    return (n_features + 12) * 2.0**-23


@disable_refcounting
@inlined_kernel
def rerank_float32(
    points: np.ndarray,
    row: int,
    row_address: int,
    centers: np.ndarray,
    shifted_centers: np.ndarray,
    candidate_masks: np.ndarray,
    squared_norm: float,
) -> tuple[int, float, int]:
    """Rerank the candidates of `points[row]` in float32, and again in float64 if the nearest two are nearly tied.

    `row_address` points to the row minus the origin, whose squared norm is `squared_norm`. `shifted_centers` is
    (n_centers, padded width) float32. Returns the label, its approximate squared distance and the number of candidates.
    """
    min_distance = np.inf
    second_distance = np.inf
    n_reranked = 0
    for word in range(-(-len(centers) // MASK_BITS)):
        bits = _load_mask(candidate_masks, word, row % _TILE_ROWS)
        while bits != 0:
            distance = compute_float32_distance(row_address, shifted_centers, word * MASK_BITS + trailing_zeros(bits))
            second_distance = fast_min(fast_max(distance, min_distance), second_distance)
            min_distance = fast_min(distance, min_distance)
            bits = bits & (bits - 1)
            n_reranked = n_reranked + 1
    error_bound = (
        get_float32_error_bound(points.shape[1]) * (min_distance + second_distance)
        + ORIGIN_SHIFT_ERROR * squared_norm
        + DISTANCE_UNDERFLOW_ERROR
    )
    if second_distance - min_distance > error_bound:
        return int(np.float64(min_distance).view(np.int64) & _CENTER_INDEX_MASK), min_distance, n_reranked
    # also after an overflow
    return rerank_float64(points, row, centers, candidate_masks, None), min_distance, n_reranked
