"""Naive implementations of the paper's per-dimension methods, in NumPy and numba.

One guess of alpha has three stages: `split_columns`, `estimate_coordinates` and `compute_baseline_cost`. They use the
paper's cheap settings (4 draws), float32, NumPy's vectorized sort and selection, and scikit-learn's threaded cost.
Fast-Estimation uses lakm_scale's exact minimizer instead of the paper's grid of about 70,000 candidates.
"""

from typing import NamedTuple

import numba
import numpy as np

EPS = 0.3


class Moments(NamedTuple):
    variance: float
    mean: float


def get_alpha_grid(method: str) -> np.ndarray:
    alphas = np.linspace(0.01, 0.2 if method == "ergun" else 0.5, 15)
    return alphas[(2 + EPS) * alphas < 1] if method == "fast-estimation" else alphas


def split_columns(points: np.ndarray, labels: np.ndarray, cluster_count: int) -> list[np.ndarray]:
    """Return one contiguous float32 array for each cluster and feature."""
    return [column.astype(np.float32) for label in range(cluster_count) for column in points[labels == label].T]


def estimate_coordinates(method: str, columns: list[np.ndarray], alpha: float, rng: np.random.Generator) -> list[float]:
    return [COORDINATE_ESTIMATORS[method](column, alpha, rng) for column in columns]


def _get_window_size(value_count: int, trimmed_fraction: float) -> int:
    return max(1, value_count - int(trimmed_fraction * value_count))


@numba.njit
def _find_min_variance_mean(sorted_values, window_size):
    """Return the mean of the `window_size` consecutive values of lowest variance."""
    total = 0.0
    square_total = 0.0
    best_mean = 0.0
    min_cost = np.inf
    for index in range(len(sorted_values)):
        total += sorted_values[index]
        square_total += np.float64(sorted_values[index]) ** 2
        if index >= window_size - 1:
            cost = square_total - total * total / window_size
            if cost < min_cost:
                min_cost = cost
                best_mean = total / window_size
            first_value = sorted_values[index - window_size + 1]
            total -= first_value
            square_total -= np.float64(first_value) ** 2
    return best_mean


def _compute_window_moments(column, pivot, window_size) -> Moments:
    """Return the moments of the `window_size` values nearest `pivot`."""
    distances = np.abs(column - np.float32(pivot))
    radius = np.partition(distances, window_size - 1)[window_size - 1]
    return Moments(*_compute_moments_within_radius(column, distances, radius))


@numba.njit(fastmath=True)
def _compute_moments_within_radius(column, distances, radius):
    count = 0.0
    total = 0.0
    square_total = 0.0
    for index in range(len(column)):
        is_inside = np.float64(distances[index] <= radius)
        count += is_inside
        total += is_inside * column[index]
        square_total += is_inside * column[index] * column[index]
    return max(square_total / count - (total / count) ** 2, 0.0), total / count


def _run_det(column, alpha, rng):
    return _find_min_variance_mean(np.sort(column), _get_window_size(len(column), alpha))


def _run_fast_sampling(column, alpha, rng):
    window_size = _get_window_size(len(column), alpha)
    offsets = np.arange(-6, 7) / np.sqrt(48)
    grids = [
        pivot + offsets * np.sqrt(2 * _compute_window_moments(column, pivot, window_size).variance)
        for pivot in rng.choice(column, 4)
    ]
    return min(_compute_window_moments(column, pivot, window_size) for pivot in np.concatenate(grids)).mean


def _run_fast_estimation(column, alpha, rng):
    pivot = _run_det(rng.choice(column, len(column) // 20 + 1), (1 + 3 * EPS / 126) * alpha, rng)
    return _compute_window_moments(column, pivot, _get_window_size(len(column), (2 + EPS) * alpha)).mean


def _run_ergun(column, alpha, rng):
    first_half, second_half = np.array_split(rng.permutation(column), 2)
    first_half = np.sort(first_half)
    window_size = max(2, _get_window_size(len(first_half), 5 * alpha))
    start = (first_half[window_size - 1 :] - first_half[: len(first_half) - window_size + 1]).argmin()
    window = first_half[start : start + window_size]
    inliers = second_half[(window[0] <= second_half) & (second_half <= window[-1])]
    return (inliers if len(inliers) else window).mean(dtype=np.float64)


COORDINATE_ESTIMATORS = {
    "fast-sampling": _run_fast_sampling,
    "fast-estimation": _run_fast_estimation,
    "det": _run_det,
    "ergun": _run_ergun,
}
