"""The cost of a pass under any metric, and the sums for a coordinate descent step toward the medians.

Memory layout: the sums are indexed `[center, direction, feature]`. Each is the weighted sum of the rows' offsets from
the center in that direction, clipped at the step size. Under Manhattan distance, a step in that direction changes the
cost by `total_weight * step_size - 2 * sum`.

Error bound: exact (int32) for unweighted 8-bit rows with 8-bit centers; otherwise that of float64 summation.
"""

import numpy as np

from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.accumulators.sums import ClusterSums
from lakm_scale.kernels.distances.metrics import Metric, narrow_centers
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights, kernel, reassociating_kernel
from lakm_scale.kernels.jit.intrinsics import to_float64

# Indices of the direction axis of the sums.
_UP = 0
_DOWN = 1


class MedianStepAccumulator(Accumulator[ClusterSums]):
    """Accumulates the cost and, optionally, the sums that give the cost change of a step in each coordinate.

    Parameters
    ----------
    metric : Metric
    step_sizes : (n_clusters, n_features) float64 array or None
        None accumulates only the cost and the cluster weights.
    centers : (n_clusters, n_features) float64 array
    """

    def __init__(self, metric: Metric, step_sizes: np.ndarray | None, centers: np.ndarray) -> None:
        self._metric = metric
        self._step_sizes = step_sizes
        self._centers = centers
        self._narrowed_centers: np.ndarray | None = None
        self._sums = np.zeros((len(centers), 2, 0 if step_sizes is None else centers.shape[1]))
        self._total_weights = np.zeros(len(centers))
        self._cost = 0.0

    def add(self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        if self._narrowed_centers is None:
            self._narrowed_centers = narrow_centers(self._centers, points.dtype)
            if self._narrowed_centers.itemsize == 1 and weights is None and self._step_sizes is not None:
                self._sums = self._sums.astype(np.int32)
                self._step_sizes = self._step_sizes.astype(np.int16)
        costs = self._metric.compute_costs(points, self._narrowed_centers, labels)
        self._total_weights += np.bincount(labels, weights, len(self._total_weights))
        self._cost += float((costs if weights is None else costs * weights).sum())
        if self._step_sizes is not None:
            arguments = as_kernel_input(points), as_kernel_input(labels), as_kernel_input(self._step_sizes), self._sums
            if self._sums.dtype == np.int32:
                _add_clipped_byte_offsets(*arguments, as_kernel_input(self._narrowed_centers))
            else:
                _add_clipped_offsets(*arguments, as_kernel_input(self._centers), as_kernel_weights(weights))
        return costs

    def get_totals(self) -> ClusterSums:
        return ClusterSums(self._sums.astype(np.float64), self._total_weights, self._cost)


@reassociating_kernel
def _add_clipped_offsets(
    points: np.ndarray,
    labels: np.ndarray,
    step_sizes: np.ndarray,
    sums: np.ndarray,
    centers: np.ndarray,
    weights: np.ndarray,
) -> None:
    for i in range(len(points)):
        cluster = np.uint32(labels[i])
        weight = weights[i] if len(weights) else 1.0
        for j in range(points.shape[1]):
            difference = to_float64(points[i, j]) - centers[cluster, j]
            step_size = step_sizes[cluster, j]
            clipped_offset = abs(difference)
            clipped_offset = weight * (clipped_offset if clipped_offset < step_size else step_size)
            sums[cluster, _UP, j] += clipped_offset if difference > 0 else 0.0
            sums[cluster, _DOWN, j] += 0.0 if difference > 0 else clipped_offset


@kernel
def _add_clipped_byte_offsets(
    points: np.ndarray, labels: np.ndarray, step_sizes: np.ndarray, sums: np.ndarray, centers: np.ndarray
) -> None:
    for i in range(len(points)):
        cluster = np.uint32(labels[i])
        for j in range(points.shape[1]):
            difference = np.int32(np.int32(points[i, j]) - np.int32(centers[cluster, j]))
            step_size = np.int32(step_sizes[cluster, j])
            sums[cluster, _UP, j] += min(max(difference, np.int32(0)), step_size)
            sums[cluster, _DOWN, j] += min(max(np.int32(-difference), np.int32(0)), step_size)
