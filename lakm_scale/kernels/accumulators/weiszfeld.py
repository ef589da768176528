"""One iteration of Weiszfeld's algorithm for the geometric median of each cluster.

Weiszfeld's step majorizes each distance by a quadratic, which converges slowly near a data point. Therefore the row
nearest each center, its anchor, keeps its exact distance term. The step then ends on the anchor if that row is the
median, and moves off it otherwise.

Memory layout: the float64 arrays of `WeiszfeldSums`, one row or value per cluster.

Error bound: the rounding error of float64 summation. In exact arithmetic a step never increases the cost.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.distances.row_distances import compute_row_cost
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights, reassociating_kernel
from lakm_scale.kernels.jit.intrinsics import to_float64


class WeiszfeldSums(NamedTuple):
    """The float64 statistics of one Weiszfeld step. `cost` is the weighted sum of Euclidean distances."""

    centers: np.ndarray  # (n_clusters, n_features)
    sums: np.ndarray  # (n_clusters, n_features): sum of weight * (row - center) / distance, excluding the anchor
    inverse_distance_sum: np.ndarray  # (n_clusters,): sum of weight / distance, excluding the anchor
    anchors: np.ndarray  # (n_clusters, n_features): the row nearest each center
    anchor_distances: np.ndarray  # (n_clusters,): distance from the center to the anchor; infinite for an empty cluster
    anchor_weights: np.ndarray  # (n_clusters,): total weight of the rows that equal the anchor
    total_weights: np.ndarray  # (n_clusters,): total weight of all rows
    cost: float

    def merge(self, other: WeiszfeldSums) -> WeiszfeldSums:
        """Combine with the sums of a disjoint set of rows. The nearer anchor is kept; the other joins the sums."""
        is_same_anchor = (self.anchors == other.anchors).all(axis=1) | (
            np.maximum(self.anchor_distances, other.anchor_distances) == 0
        )
        is_other_nearer = other.anchor_distances < self.anchor_distances
        anchors = np.where(is_other_nearer[:, None], other.anchors, self.anchors)
        replaced_anchors = np.where(is_other_nearer[:, None], self.anchors, other.anchors)
        anchor_weights = np.where(
            is_same_anchor,
            self.anchor_weights + other.anchor_weights,
            np.where(is_other_nearer, other.anchor_weights, self.anchor_weights),
        )
        replaced_coefficient = np.where(
            is_same_anchor, 0, np.where(is_other_nearer, self.anchor_weights, other.anchor_weights)
        )
        replaced_coefficient /= np.where(is_same_anchor, 1, np.maximum(self.anchor_distances, other.anchor_distances))
        return WeiszfeldSums(
            self.centers,
            self.sums + other.sums + replaced_coefficient[:, None] * (replaced_anchors - self.centers),
            self.inverse_distance_sum + other.inverse_distance_sum + replaced_coefficient,
            anchors,
            np.minimum(self.anchor_distances, other.anchor_distances),
            anchor_weights,
            self.total_weights + other.total_weights,
            self.cost + other.cost,
        )

    def compute_step(self) -> tuple[np.ndarray, float]:
        """Return the new centers and a lower bound on the cost reduction. An empty cluster keeps its center."""
        weiszfeld_step = self.sums / np.where(self.inverse_distance_sum > 0, self.inverse_distance_sum, 1)[:, None]
        anchor_offset = weiszfeld_step - (self.anchors - self.centers)
        gradient_norm = self.inverse_distance_sum * np.linalg.norm(anchor_offset, axis=1)
        anchor_offset *= (
            1
            - np.divide(
                self.anchor_weights,
                gradient_norm,
                out=np.ones(len(gradient_norm)),
                where=gradient_norm > self.anchor_weights,
            )
        )[:, None]
        displacement = self.anchors - self.centers + anchor_offset
        cost_reductions = self.inverse_distance_sum * np.einsum(
            "ij,ij->i", displacement, weiszfeld_step - displacement / 2
        )
        cost_reductions += self.anchor_weights * (
            np.where(self.anchor_weights > 0, self.anchor_distances, 0) - np.linalg.norm(anchor_offset, axis=1)
        )
        return self.anchors + anchor_offset, max(float(cost_reductions.sum()), 0.0)


class WeiszfeldAccumulator(Accumulator[WeiszfeldSums]):
    """Accumulates `WeiszfeldSums`. Rows whose label is `n_clusters` or more are ignored.

    Parameters
    ----------
    centers : (n_clusters, n_features) float64 array
    """

    def __init__(self, centers: np.ndarray) -> None:
        self._centers = as_kernel_input(centers)
        self._sums = np.zeros(centers.shape)
        self._inverse_distance_sum = np.zeros(len(centers))
        self._anchors = centers.copy()
        self._anchor_distances = np.full(len(centers), np.inf)
        self._anchor_weights = np.zeros(len(centers))
        self._total_weights = np.zeros(len(centers))
        self._cost = 0.0

    def add(self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
        costs = np.zeros(len(points))
        kernel_weights = as_kernel_weights(weights)
        self._cost += _add_rows(
            as_kernel_input(points),
            as_kernel_input(labels),
            kernel_weights,
            self._centers,
            self._sums,
            self._inverse_distance_sum,
            self._anchors,
            self._anchor_distances,
            self._anchor_weights,
            self._total_weights,
            costs,
        )
        return costs

    def get_totals(self) -> WeiszfeldSums:
        return WeiszfeldSums(
            self._centers,
            self._sums,
            self._inverse_distance_sum,
            self._anchors,
            self._anchor_distances,
            self._anchor_weights,
            self._total_weights,
            self._cost,
        )


@reassociating_kernel
def _add_rows(
    points: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    centers: np.ndarray,
    sums: np.ndarray,
    inverse_distance_sum: np.ndarray,
    anchors: np.ndarray,
    anchor_distances: np.ndarray,
    anchor_weights: np.ndarray,
    total_weights: np.ndarray,
    costs: np.ndarray,
) -> float:
    """Update the arrays of `WeiszfeldSums`, write each row's distance to `costs`, and return the weighted cost."""
    cost = 0.0
    n_features = points.shape[1]
    # A separate loop, so that the CPU pipelines the square roots and divisions of consecutive rows.
    for i in range(len(points)):
        if labels[i] < len(centers) and (not len(weights) or weights[i] > 0):
            costs[i] = np.sqrt(compute_row_cost(points, i, centers, labels[i], None))
    for i in range(len(points)):
        cluster = np.uint32(labels[i])
        weight = weights[i] if len(weights) else 1.0
        distance = costs[i]
        if cluster >= len(centers) or weight == 0:
            continue
        total_weights[cluster] = total_weights[cluster] + weight
        cost += weight * distance
        if distance < anchor_distances[cluster]:  # this row becomes the anchor, and the previous anchor joins the sums
            replaced_coefficient = anchor_weights[cluster] / anchor_distances[cluster]
            for j in range(n_features):
                sums[cluster, j] += replaced_coefficient * (anchors[cluster, j] - centers[cluster, j])
                anchors[cluster, j] = to_float64(points[i, j])
            inverse_distance_sum[cluster] = inverse_distance_sum[cluster] + replaced_coefficient
            anchor_distances[cluster] = distance
            anchor_weights[cluster] = weight
        elif distance == anchor_distances[cluster] and (
            distance == 0 or compute_row_cost(points, i, anchors, cluster, None) == 0
        ):
            anchor_weights[cluster] += weight
        else:
            coefficient = weight / distance
            inverse_distance_sum[cluster] += coefficient
            for j in range(n_features):
                sums[cluster, j] += coefficient * (to_float64(points[i, j]) - centers[cluster, j])
    return cost
