"""Per-feature moments of the finite values of a block, and the imputation and scaling that they define."""

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel
from lakm_scale.kernels.jit.intrinsics import to_float64


@kernel
def add_shifted_moments(
    points: np.ndarray,
    weights: np.ndarray,
    shifts: np.ndarray,
    total_weights: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Add the weighted moments 0, 1 and 2 of the finite values of `points - shifts` to the last three arguments.

    `weights` has shape (n_rows,), or is empty for weights of 1. The other vectors are float64, of shape (n_features,).
    """
    for i in range(points.shape[0]):
        weight = weights[i] if len(weights) else 1.0
        if weight == 0:
            continue
        for j in range(points.shape[1]):
            value = to_float64(points[i, j])
            is_finite = abs(value) < np.inf
            difference = value - shifts[j] if is_finite else 0.0
            total_weights[j] += weight if is_finite else 0.0
            sums[j] += weight * difference
            squares[j] += weight * difference * difference


@kernel
def impute_and_scale(
    points: np.ndarray, means: np.ndarray, offsets: np.ndarray, factors: np.ndarray, limit: float, out: np.ndarray
) -> None:
    """Write `(points - offsets) * factors` to `out`, reading NaN and infinity as `means`, and clipping to `limit`."""
    for i in range(points.shape[0]):
        for j in range(points.shape[1]):
            value = to_float64(points[i, j])
            mean = means[j]
            scaled = ((value if abs(value) < np.inf else mean) - offsets[j]) * factors[j]
            scaled = limit if scaled > limit else scaled
            out[i, j] = -limit if scaled < -limit else scaled
