"""Linear maps and class means. BLAS is avoided, because its rounding depends on its thread count and the block size."""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, kernel, reassociating_kernel

_TILE_ROWS = 4
_TILE_AXES = 2


def multiply_rows(rows: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the (n_rows, n_axes) float32 product of float32 `rows` and the transposed (n_axes, n_features) `basis`.

    The result for a row does not depend on the other rows.
    """
    products = np.empty((len(rows), len(basis)), np.float32)
    _multiply_rows(as_kernel_input(rows), as_kernel_input(basis), products)
    return products


@reassociating_kernel
def _multiply_rows(rows: np.ndarray, basis: np.ndarray, products: np.ndarray) -> None:
    # An incomplete tile repeats its last row or axis, so that every product is summed by the same instructions.
    for row_0 in range(0, len(rows), _TILE_ROWS):
        row_1 = min(row_0 + 1, len(rows) - 1)
        row_2 = min(row_0 + 2, len(rows) - 1)
        row_3 = min(row_0 + 3, len(rows) - 1)
        for axis_0 in range(0, len(basis), _TILE_AXES):
            axis_1 = min(axis_0 + 1, len(basis) - 1)
            sum_00 = sum_01 = sum_10 = sum_11 = sum_20 = sum_21 = sum_30 = sum_31 = np.float32(0)
            for feature in range(rows.shape[1]):
                weight_0 = basis[axis_0, feature]
                weight_1 = basis[axis_1, feature]
                sum_00 += rows[row_0, feature] * weight_0
                sum_01 += rows[row_0, feature] * weight_1
                sum_10 += rows[row_1, feature] * weight_0
                sum_11 += rows[row_1, feature] * weight_1
                sum_20 += rows[row_2, feature] * weight_0
                sum_21 += rows[row_2, feature] * weight_1
                sum_30 += rows[row_3, feature] * weight_0
                sum_31 += rows[row_3, feature] * weight_1
            products[row_0, axis_0] = sum_00
            products[row_0, axis_1] = sum_01
            products[row_1, axis_0] = sum_10
            products[row_1, axis_1] = sum_11
            products[row_2, axis_0] = sum_20
            products[row_2, axis_1] = sum_21
            products[row_3, axis_0] = sum_30
            products[row_3, axis_1] = sum_31


def add_class_sums(rows: np.ndarray, classes: np.ndarray, sums: np.ndarray) -> None:
    """Add each of the float32 `rows` to the row of the float64 `sums` that its int32 class selects."""
    _add_class_sums(as_kernel_input(rows), as_kernel_input(classes), sums)


@kernel
def _add_class_sums(rows: np.ndarray, classes: np.ndarray, sums: np.ndarray) -> None:
    for row in range(len(rows)):
        class_sum = sums[classes[row]]
        for feature in range(rows.shape[1]):
            class_sum[feature] += rows[row, feature]


def score_class_means(
    rows: np.ndarray, given: np.ndarray, candidates: np.ndarray, means: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """Return minus half the squared distance from each row to the mean of each candidate class, minus its maximum.

    Parameters
    ----------
    rows : (n_rows, n_features) float32 array
    given : (n_rows,) int32 array
        The class whose mean includes the row, and from which it is left out.
    candidates : (n_rows, n_candidates) int32 array
    means : (n_classes, n_features) float32 array
    counts : (n_classes,) float64 array
        The divisor of each mean; above 1 for a class that has rows.
    """
    scores = np.empty(candidates.shape, np.float32)
    _score_class_means(*map(as_kernel_input, (rows, given, candidates, means, counts)), scores)
    return scores


@reassociating_kernel
def _score_class_means(
    rows: np.ndarray,
    given: np.ndarray,
    candidates: np.ndarray,
    means: np.ndarray,
    counts: np.ndarray,
    scores: np.ndarray,
) -> None:
    for row in range(len(rows)):
        for slot in range(candidates.shape[1]):
            candidate = candidates[row, slot]
            squared_distance = np.float32(0)
            for feature in range(rows.shape[1]):
                difference = rows[row, feature] - means[candidate, feature]
                squared_distance += difference * difference
            stretch = counts[candidate] / (counts[candidate] - 1) if candidate == given[row] else 1.0
            scores[row, slot] = -0.5 * stretch * stretch * squared_distance
        scores[row] -= scores[row].max()
