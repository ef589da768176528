"""Bisect each cluster with a few iterations of 2-means.

Memory layout: rows stay in input order and are read through an index sorted by cluster.

Error bound: the split is a heuristic. Its gain and its means have the rounding error of float64 summation.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import (
    as_kernel_input,
    as_kernel_weights,
    disable_refcounting,
    kernel,
    reassociating_kernel,
)
from lakm_scale.kernels.jit.intrinsics import to_float64
from lakm_scale.kernels.statistics.quickselect import argsort_by_group

_N_ITERATIONS = 3  # the gain only ranks candidate splits, so 2-means need not converge


def split_clusters(
    points: np.ndarray, weights: np.ndarray | None, labels: np.ndarray, means: np.ndarray, seed_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find a split of each cluster, and the cost that it saves.

    Two initial hyperplanes are tried, both perpendicular to the line from the cluster's mean to its seed row. The one
    through the mean separates subclusters of similar size; the one halfway to the row separates a small distant one.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.
    weights : (n_samples,) float64 array or None
        Row weights; None means that every weight is 1.
    labels : (n_samples,) int32 array
        The center index of each row.
    means : (n_clusters, n_features) float64 array
    seed_rows : (n_clusters,) int64 array
        The index of one row of each cluster.

    Returns
    -------
    The (n_clusters,) float64 reductions of the squared cost, and the (n_clusters, 2, n_features) float64 means of the
    halves, the heavier half first.
    """
    order, bounds = argsort_by_group(labels, len(means))
    gains = np.zeros(len(means))
    half_means = np.stack([means, means], axis=1)
    kernel_weights = as_kernel_weights(weights)
    normal = np.empty(means.shape[1])
    far_offset_sum = np.empty(means.shape[1])
    is_far = np.empty(len(order), np.bool_)
    _split_clusters(
        as_kernel_input(points),
        kernel_weights,
        order,
        bounds,
        as_kernel_input(means),
        seed_rows,
        normal,
        far_offset_sum,
        is_far,
        gains,
        half_means,
    )
    return gains, half_means


@disable_refcounting
@kernel
def _split_clusters(
    points: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    means: np.ndarray,
    seed_rows: np.ndarray,
    normal: np.ndarray,
    far_offset_sum: np.ndarray,
    is_far: np.ndarray,
    gains: np.ndarray,
    half_means: np.ndarray,
) -> None:
    for cluster in range(len(means)):
        rows = order[bounds[cluster] : bounds[cluster + 1]]
        mean = means[cluster]
        for initialization in range(2):
            for j in range(len(mean)):
                normal[j] = to_float64(points[seed_rows[cluster], j]) - mean[j]
                far_offset_sum[j] = 0.0
            is_far[: len(rows)] = False
            plane_position = initialization / 2
            gain = 0.0
            for _ in range(_N_ITERATIONS):
                near_weight, far_weight, changed = _assign_sides(
                    points, weights, rows, mean, normal, plane_position, far_offset_sum, is_far
                )
                if not (changed and near_weight > 0 and far_weight > 0):
                    break
                # The far half's mean is `mean + normal`; the near half's follows from the cluster's mean.
                squared_norm = 0.0
                for j in range(len(mean)):
                    normal[j] = far_offset_sum[j] / far_weight
                    squared_norm += normal[j] * normal[j]
                plane_position = (1 - far_weight / near_weight) / 2
                gain = squared_norm * far_weight * (1 + far_weight / near_weight)
                if gain > gains[cluster]:
                    gains[cluster] = gain
                    far_index = np.int64(far_weight <= near_weight)
                    for j in range(len(mean)):
                        half_means[cluster, far_index, j] = mean[j] + normal[j]
                        half_means[cluster, 1 - far_index, j] = mean[j] - normal[j] * (far_weight / near_weight)


@disable_refcounting
@reassociating_kernel
def _assign_sides(
    points: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    mean: np.ndarray,
    normal: np.ndarray,
    plane_position: float,
    far_offset_sum: np.ndarray,
    is_far: np.ndarray,
) -> tuple[float, float, bool]:
    """Set `is_far` for the rows beyond the hyperplane through `mean + plane_position * normal`.

    `far_offset_sum` is updated incrementally: it is the weighted sum of those rows' offsets from `mean`. Returns the
    weight on the near side, the weight on the far side, and whether any row changed sides.
    """
    threshold = 0.0
    near_weight = 0.0
    far_weight = 0.0
    changed = False
    for j in range(len(mean)):
        threshold += normal[j] * (mean[j] + plane_position * normal[j])
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        projection = 0.0
        for j in range(len(mean)):
            projection += to_float64(points[row, j]) * normal[j]
        weight = weights[row] if len(weights) else 1.0
        row_is_far = projection > threshold
        near_weight += weight * (not row_is_far)
        far_weight += weight * row_is_far
        if row_is_far != is_far[i]:
            is_far[i] = row_is_far
            changed = True
            signed_weight = weight if row_is_far else -weight
            for j in range(len(mean)):
                far_offset_sum[j] += signed_weight * (to_float64(points[row, j]) - mean[j])
    return near_weight, far_weight, changed
