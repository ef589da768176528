"""Improve centers between passes, from the ring coreset of the last pass and the sample."""

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows, sum_by_cluster
from lakm_scale.algorithms.outliers.strategy import OutlierStrategy
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.objectives import SumObjective
from lakm_scale.algorithms.refinement.ring_coreset import RingCoreset
from lakm_scale.algorithms.refinement.row_swaps import Coreset, build_coreset, run_row_swap_search
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.kernels.accumulators.sums import ClusterSums

_RING_WEIGHT_RTOL = 1e-9  # the rounding error of the total weight of the rings
_OVERFITTING_FACTOR = 2  # means of m rows cost up to this / m less on those rows than on the dataset


def improve_on_coreset(
    problem: FitProblem,
    strategy: OutlierStrategy,
    objective: SumObjective,
    search_sample: StratifiedSample,
    centers: np.ndarray,
    far_threshold: float,
    ring_coreset: RingCoreset,
    cost: float,
) -> np.ndarray | None:
    """Return centers whose estimated gain justifies another pass, or None if there are none.

    Parameters
    ----------
    problem : FitProblem
    strategy : OutlierStrategy
    objective : SumObjective
        With the outlier weight of the dataset.
    search_sample : StratifiedSample
        Represents the near rows in the swap search.
    centers : (n_clusters, n_features) float64 array
        The centers of the pass.
    far_threshold : float
        The squared distance above which the pass counted a row as far.
    ring_coreset : RingCoreset
    cost : float
        The sum of the inliers' squared distances in the pass.
    """
    far_weights, is_subsampled = ring_coreset.compute_sampling_weights()
    far = Coreset(WeightedRows(ring_coreset.far_rows.points, far_weights), is_subsampled)

    def build_sample_coreset(sample: StratifiedSample) -> Coreset:
        labels = assign_rows(problem, sample.points, centers).labels
        near_indices = np.flatnonzero(problem.metric.compute_costs(sample.points, centers, labels) <= far_threshold)
        near_rows = WeightedRows.from_sample(sample).take(near_indices)
        return build_coreset(near_rows, labels[near_indices], ring_coreset.near_sums.total_weights, centers, far)

    stepped_centers = centers
    step_gain = 0.0
    if strategy.uses_means:
        inlier_sums = _estimate_inlier_sums(ring_coreset, far.rows, centers, objective.outlier_weight)
        stepped_centers, step_gain = problem.apply_lloyd_step(centers, inlier_sums)

    coreset = build_sample_coreset(search_sample)
    swapped_centers, swap_gain = run_row_swap_search(
        problem, coreset, stepped_centers, objective, problem.rng, problem.budget.outliers.coreset_drawn_rows
    )
    min_relative_gain = max(problem.config.tol, strategy.min_relative_gain)
    overfitting_gain = _OVERFITTING_FACTOR * len(centers) / len(search_sample)
    if strategy.uses_means and overfitting_gain < min_relative_gain:
        # Merges can free a center whose removal by a swap would cost too much.
        rows = coreset.rows
        swapped_centers = strategy.refine_centers(problem, rows, objective, swapped_centers)
        old_cost = objective.compute_value(compute_min_costs(problem, rows.points, stepped_centers), rows.weights)
        new_cost = objective.compute_value(compute_min_costs(problem, rows.points, swapped_centers), rows.weights)
        swap_gain = 1 - new_cost / old_cost - overfitting_gain if old_cost > 0 else 0.0
    if swap_gain > min_relative_gain:
        final_coreset = build_sample_coreset(problem.sample) if strategy.uses_means else coreset
        return strategy.refine_centers(problem, final_coreset.rows, objective, swapped_centers)
    return stepped_centers if step_gain > problem.config.tol * cost else None


def _estimate_inlier_sums(
    ring_coreset: RingCoreset, far_rows: WeightedRows, centers: np.ndarray, outlier_weight: float
) -> ClusterSums:
    """Return the exact sums of the near rows plus the estimated sums of the far rows that are inliers."""
    if ring_coreset.ring_weights.sum() * (1 - _RING_WEIGHT_RTOL) <= outlier_weight:
        return ring_coreset.near_sums
    objective = SumObjective(outlier_weight)
    costs = ring_coreset.far_rows.costs
    inlier_fractions = objective.compute_inlier_fractions(costs, objective.evaluate_costs(costs, far_rows.weights))
    far_inliers = WeightedRows(far_rows.points, far_rows.apply_weights(inlier_fractions))
    return ring_coreset.near_sums.merge(sum_by_cluster(far_inliers, ring_coreset.far_rows.labels, centers))
