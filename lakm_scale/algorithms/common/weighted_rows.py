"""Weighted rows in memory: assign them to centers, and sum them by cluster."""

from typing import NamedTuple, Self

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import StratifiedSample, split_into_tasks
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.kernels.accumulators.sums import ClusterSums, SumAccumulator
from lakm_scale.kernels.assignment.center_index import SearchResult
from lakm_scale.limits import MAX_PARTITION_ROWS


class WeightedRows(NamedTuple):
    points: np.ndarray  # (n_rows, n_features)
    weights: np.ndarray | None = None  # (n_rows,) float64; None if all are 1

    @classmethod
    def from_sample(cls, sample: StratifiedSample) -> Self:
        return cls(sample.points, sample.weights)

    @property
    def total_weight(self) -> float:
        return float(len(self.points) if self.weights is None else self.weights.sum())

    def take(self, indices: np.ndarray | slice) -> WeightedRows:
        return WeightedRows(self.points[indices], None if self.weights is None else self.weights[indices])

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        """Multiply `values` of shape (..., n_rows) by the weights."""
        return values if self.weights is None else values * self.weights


def assign_rows(
    problem: FitProblem, points: np.ndarray, centers: np.ndarray, find_second: bool = False
) -> SearchResult:
    """Find the nearest of `centers` for each row of `points`, and with `find_second` the second nearest too."""
    raise_if_cancelled()
    index = problem.metric.make_index(centers, points.dtype, 0 if find_second else len(points), lambda: points)
    slices = split_into_tasks(points, len(centers))
    results = problem.map_tasks(lambda rows: index.search(points[rows], 2 if find_second else 1), slices)
    return results[0] if len(results) == 1 else SearchResult(*map(np.concatenate, zip(*results, strict=True)))


def sum_by_cluster(rows: WeightedRows, labels: np.ndarray, centers: np.ndarray) -> ClusterSums:
    """Return the sums, the weights and the squared Euclidean cost of `rows` under (n_rows,) int32 `labels`."""
    if len(labels) > MAX_PARTITION_ROWS:  # the limit of one accumulator
        head = slice(MAX_PARTITION_ROWS)
        tail = slice(MAX_PARTITION_ROWS, None)
        head_sums = sum_by_cluster(rows.take(head), labels[head], centers)
        return head_sums.merge(sum_by_cluster(rows.take(tail), labels[tail], centers))
    accumulator = SumAccumulator(centers)
    accumulator.add(rows.points, labels, rows.weights)
    return accumulator.get_totals()
