"""The cost and the weights of the clusters, for a pass that needs no sums.

Memory layout: one float64 weight for each cluster, and no (n_clusters, n_features) table.

Error bound: that of float64 summation.
"""

from collections.abc import Callable

import numpy as np

from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.accumulators.sums import ClusterSums, SumAccumulator, count_clusters_per_table
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights, reassociating_kernel
from lakm_scale.kernels.jit.intrinsics import to_float64


class CostAccumulator(Accumulator[ClusterSums]):
    """Accumulates `ClusterSums` whose `sums` has no columns.

    Parameters
    ----------
    centers : (n_clusters, n_features) float64 array
        Not copied.
    """

    def __init__(self, centers: np.ndarray) -> None:
        self._centers = as_kernel_input(centers)
        self._total_weights = np.zeros(len(centers))
        self._cost = 0.0

    def add(self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        return self.add_scaled(points, labels, weights, None)

    def add_scaled(
        self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, scales: np.ndarray | None
    ) -> np.ndarray:
        """Scales inside the kernel, without a copy of the rows. `scales=None` leaves them unscaled."""
        distances = np.empty(len(points))
        _compute_distances(as_kernel_input(points), as_kernel_input(labels), scales, self._centers, distances)
        self._cost += _add_costs(as_kernel_input(labels), as_kernel_weights(weights), distances, self._total_weights)
        return distances

    def get_totals(self) -> ClusterSums:
        return ClusterSums(np.empty((len(self._centers), 0)), self._total_weights, self._cost)


def select_cost_accumulator(n_clusters: int, n_features: int) -> Callable[[np.ndarray], Accumulator[ClusterSums]]:
    """Return the accumulator class for a pass that uses only the cost and the weights.

    While its table is small, `SumAccumulator` is as fast on floats and faster on 8-bit rows.
    """
    return SumAccumulator if n_clusters <= count_clusters_per_table(n_features) else CostAccumulator


@reassociating_kernel
def _compute_distances(
    points: np.ndarray, labels: np.ndarray, scales: np.ndarray | None, centers: np.ndarray, distances: np.ndarray
) -> None:
    """Write the squared distance from each scaled row to its center."""
    for i in range(len(points)):
        center = centers[np.uint32(labels[i])]
        scale = 1.0 if scales is None else scales[i]
        distance = 0.0
        for j in range(len(center)):
            difference = to_float64(points[i, j]) * scale - center[j]
            distance += difference * difference
        distances[i] = distance


@reassociating_kernel
def _add_costs(labels: np.ndarray, weights: np.ndarray, distances: np.ndarray, total_weights: np.ndarray) -> float:
    """Add the weights to `total_weights`, and return the weighted sum of `distances`."""
    cost = 0.0
    for i in range(len(labels)):
        weight = weights[i] if len(weights) else 1.0
        total_weights[np.uint32(labels[i])] += weight
        if weight > 0:  # the distance of a row without weight may have overflowed
            cost += weight * distances[i]
    return cost
