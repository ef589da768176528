"""Trimmed objectives of rows in memory: the sum or the maximum of their costs, excluding the outliers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.kernels.statistics.quickselect import compute_group_quantiles

_WEIGHT_SUM_RTOL = 1e-12  # the rounding error of a sum of weights, as a fraction of the sum
_MAX_COST_RATIO = 1e9  # cost / threshold; keeps the fourth power in `MaxObjective.compute_penalties` finite


class TrimmedCost(NamedTuple):
    """The costs of the inliers: the rows that remain after the highest-cost rows are trimmed."""

    total: float  # weighted sum
    threshold: float  # maximum
    tie_fraction: float  # the inlier fraction of each row whose cost equals `threshold`


def compute_inlier_weight(total_weight: float, outlier_weight: float) -> float:
    """Return `total_weight - outlier_weight`, rounded down so that no fraction of a distant outlier is included."""
    inlier_weight = total_weight - outlier_weight
    if not outlier_weight:
        return inlier_weight
    return inlier_weight - min(_WEIGHT_SUM_RTOL * total_weight, inlier_weight / 2)


@dataclass(frozen=True)
class SumObjective:
    """The weighted sum of the inliers' costs.

    In all methods, `costs` is an (n_rows,) float64 array.

    Parameters
    ----------
    outlier_weight : float
        The total weight of the highest-cost rows to exclude. For unweighted rows it is rounded to a row count.
    """

    outlier_weight: float = 0.0

    def evaluate_costs(self, costs: np.ndarray, weights: np.ndarray | None) -> TrimmedCost:
        """Trim the outliers from `costs`. `weights` is an (n_rows,) float64 array, or None for unit weights."""
        if not self.outlier_weight:
            return TrimmedCost(float((costs if weights is None else costs * weights).sum()), float(costs.max()), 1.0)
        if weights is None:
            inlier_count = len(costs) - round(self.outlier_weight)
            inlier_costs = np.partition(costs, inlier_count - 1)[:inlier_count]
            threshold = inlier_costs[-1]
            tie_fraction = (inlier_costs == threshold).sum() / (costs == threshold).sum()
            return TrimmedCost(float(inlier_costs.sum()), float(threshold), tie_fraction)
        inlier_weights = np.array([compute_inlier_weight(weights.sum(), self.outlier_weight)])
        quantiles = compute_group_quantiles(np.zeros(len(costs), np.int32), costs, weights, inlier_weights)
        return TrimmedCost(float(quantiles.sums[0]), float(quantiles.thresholds[0]), float(quantiles.tie_fractions[0]))

    def get_value(self, trimmed_cost: TrimmedCost) -> float:
        """Return the value to minimize."""
        return trimmed_cost.total

    def compute_value(self, costs: np.ndarray, weights: np.ndarray | None) -> float:
        """Trim the outliers from `costs` and return the value to minimize."""
        return self.get_value(self.evaluate_costs(costs, weights))

    def compute_penalties(self, costs: np.ndarray, trimmed_cost: TrimmedCost) -> np.ndarray:
        """Return a per-row surrogate whose sum tracks the value near the centers that gave `trimmed_cost`."""
        return np.minimum(costs, trimmed_cost.threshold) if self.outlier_weight else costs

    def compute_inlier_fractions(self, costs: np.ndarray, trimmed_cost: TrimmedCost) -> np.ndarray:
        """Return the fraction of each row's weight that is not trimmed."""
        return np.where(costs == trimmed_cost.threshold, trimmed_cost.tie_fraction, costs < trimmed_cost.threshold)

    def select_inliers(self, rows: WeightedRows, costs: np.ndarray, trimmed_cost: TrimmedCost) -> WeightedRows:
        """Return the inliers of `rows`. Unweighted rows stay unweighted, since they sum faster and exactly."""
        fractions = self.compute_inlier_fractions(costs, trimmed_cost)
        if rows.weights is not None:
            rows = WeightedRows(rows.points, rows.weights * fractions)
        else:
            tied_rows = np.flatnonzero(costs == trimmed_cost.threshold)
            tied_inlier_count = round(trimmed_cost.tie_fraction * len(tied_rows))
            fractions[tied_rows[tied_inlier_count:]] = 0
        return rows.take(np.flatnonzero(fractions)) if self.outlier_weight else rows


class MaxObjective(SumObjective):
    """The maximum of the inliers' costs: the k-center objective."""

    def get_value(self, trimmed_cost: TrimmedCost) -> float:
        return trimmed_cost.threshold

    def compute_penalties(self, costs: np.ndarray, trimmed_cost: TrimmedCost) -> np.ndarray:
        # Without outliers, trimming does not cap a row's penalty. The fourth power makes the farthest rows dominate.
        max_cost = trimmed_cost.threshold * (1 if self.outlier_weight else _MAX_COST_RATIO)
        ratios = np.minimum(costs, max_cost) / trimmed_cost.threshold
        return np.square(np.square(ratios))
