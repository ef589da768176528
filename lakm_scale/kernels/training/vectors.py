"""Convert stored rows to the working precision, and operate on one such vector.

Memory layout: the working dtype is that of the output or of the centers, float32 or float64. `scales` holds a factor
for each row, such as its inverse norm, or is empty.

Error bound: sums over features have the rounding error of the working dtype. Distances are sums of squared
differences, so they stay accurate far from the origin.
"""

from collections.abc import Iterable

import numpy as np

from lakm_scale.kernels.jit.compiler import (
    as_kernel_input,
    as_kernel_weights,
    disable_refcounting,
    kernel,
    reassociating_kernel,
)
from lakm_scale.kernels.jit.instruction_set import CACHE_LINE_BYTES
from lakm_scale.kernels.jit.intrinsics import get_address, prefetch, to_float64

_PREFETCH_ROWS = 4  # prefetch distance that hides the latency of a cache miss
BATCH_ROWS = 16  # converted at once, so that they stay in the L1 or L2 cache
_MAX_FLOAT32_MAGNITUDE = 1e10  # and its inverse; leaves room for the sum over features, and for small differences


def select_working_dtype(dtype: np.dtype, magnitudes: Iterable[float]) -> np.dtype:
    """Return float32 if it holds rows of `dtype` and the squares of values near `magnitudes`, and else float64."""
    is_in_range = all(not value or 1 / _MAX_FLOAT32_MAGNITUDE < value < _MAX_FLOAT32_MAGNITUDE for value in magnitudes)
    return np.dtype(np.float32 if dtype != np.float64 and is_in_range else np.float64)


def compute_row_distances(
    points: np.ndarray, scales: np.ndarray | None, centers: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Return the (n_rows,) float64 squared distance of each scaled row of `points` to `centers[labels[row]]`."""
    distances = np.empty(len(points))
    _compute_row_distances(
        as_kernel_input(points),
        as_kernel_weights(scales),
        as_kernel_input(centers),
        as_kernel_input(labels),
        np.arange(len(points)),
        np.empty((BATCH_ROWS, points.shape[1]), centers.dtype),
        distances,
    )
    return distances


def convert_rows(points: np.ndarray, scales: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """Return the (n_rows, n_features) `points` times their (n_rows,) float64 `scales`, as `dtype`."""
    converted = np.empty(points.shape, dtype)
    load_rows(as_kernel_input(points), as_kernel_weights(scales), np.arange(len(points)), converted)
    return converted


@disable_refcounting
@kernel
def load_rows(points: np.ndarray, scales: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
    """Write the scaled `rows` of `points` to the first rows of `out`."""
    for i in range(len(rows)):
        if i + _PREFETCH_ROWS < len(rows):
            start = get_address(points) + rows[i + _PREFETCH_ROWS] * points.strides[0]
            for offset in range(0, points.strides[0], CACHE_LINE_BYTES):
                prefetch(start + offset)
        row = np.uint64(rows[i])
        for j in range(points.shape[1]):
            out[i, j] = to_float64(points[row, j])
        if len(scales):
            scale = out.dtype.type(scales[row])
            for j in range(points.shape[1]):
                out[i, j] *= scale


@disable_refcounting
@kernel
def _compute_row_distances(
    points: np.ndarray,
    scales: np.ndarray,
    centers: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
    vectors: np.ndarray,
    distances: np.ndarray,
) -> None:
    for row in rows:
        if row % BATCH_ROWS == 0:
            load_rows(points, scales, rows[row : row + BATCH_ROWS], vectors)
        distances[row] = compute_squared_distance(vectors[row % BATCH_ROWS], centers[labels[row]])


@disable_refcounting
@reassociating_kernel
def compute_squared_distance(left: np.ndarray, right: np.ndarray) -> float:
    total = left.dtype.type(0)
    for j in range(len(left)):
        difference = left[j] - right[j]
        total += difference * difference
    return np.float64(total)


@disable_refcounting
@reassociating_kernel
def project_offset(vector: np.ndarray, origin: np.ndarray, direction: np.ndarray) -> float:
    """Return the dot product of `vector - origin` and `direction`."""
    total = vector.dtype.type(0)
    for j in range(len(vector)):
        total += (vector[j] - origin[j]) * direction[j]
    return np.float64(total)


@disable_refcounting
@kernel
def add_offset(total: np.ndarray, factor: float, vector: np.ndarray, origin: np.ndarray) -> None:
    """Add `factor * (vector - origin)` to `total`."""
    narrow_factor = total.dtype.type(factor)
    for j in range(len(total)):
        total[j] += narrow_factor * (vector[j] - origin[j])


@disable_refcounting
@kernel
def move_toward(vector: np.ndarray, fraction: float, target: np.ndarray) -> None:
    """Move `vector` by `fraction` of the way to `target`, or away from it if `fraction` is negative."""
    narrow_fraction = vector.dtype.type(fraction)
    for j in range(len(vector)):
        vector[j] += narrow_fraction * (target[j] - vector[j])


@disable_refcounting
@kernel
def copy_vector(target: np.ndarray, source: np.ndarray) -> None:
    for j in range(len(target)):
        target[j] = source[j]
