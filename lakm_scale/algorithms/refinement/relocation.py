"""Correct the k-means centers after a pass, where the sample missed or overweighted a small cluster."""

import numpy as np

from lakm_scale.algorithms.common.top_cost_rows import TopCostRows
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows, sum_by_cluster
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.merge_split import MIN_DIVISOR, run_merge_split_search, swap_centers
from lakm_scale.algorithms.refinement.preference import measure_agreement
from lakm_scale.kernels.accumulators.sums import ClusterSums

_WEIGHT_RTOL = 1e-9  # a smaller remainder of a cluster's weight is a rounding error


def relocate_centers(
    problem: FitProblem, centers: np.ndarray, totals: ClusterSums, top_cost_rows: TopCostRows | None
) -> tuple[np.ndarray, float]:
    """Take a Lloyd step, and make any swap that the highest-cost rows of a pass justify.

    `totals` and `top_cost_rows` come from a pass with the (n_clusters, n_features) `centers`. Returns the new centers
    and a lower bound of the cost saved, or infinity after a swap, which always deserves another pass.
    """
    stepped, step_gain = problem.apply_lloyd_step(centers, totals)
    if top_cost_rows is None:
        return stepped, step_gain
    summary, summary_labels = _summarize_pass(centers, stepped, totals, top_cost_rows)
    swapped, swapped_cost = run_merge_split_search(problem, summary, stepped, problem.rng, exhaustive=True)
    swap_gain = sum_by_cluster(summary, summary_labels, stepped).cost - swapped_cost
    # A missing cluster justifies a pass even if it is a small fraction of the cost, unless that is under `tol` and
    # the swap loses predictions.
    min_gain = problem.sample_tolerance / problem.budget.merge_split.tolerance_divisor * totals.cost
    if swap_gain > min_gain and (
        swap_gain > problem.config.tol * totals.cost
        or measure_agreement(problem, swapped).fraction >= measure_agreement(problem, stepped).fraction
    ):
        return swapped, np.inf
    reclaimed = _reclaim_centers(problem, stepped, totals)
    return (stepped, step_gain) if reclaimed is None else (reclaimed, np.inf)


def _summarize_pass(
    centers: np.ndarray, stepped: np.ndarray, totals: ClusterSums, top_cost_rows: TopCostRows
) -> tuple[WeightedRows, np.ndarray]:
    """Return the highest-cost rows and the mean of the rest of each cluster, with their labels.

    The rows that a mean represents move together, so any cost that is saved on the summary is saved on the dataset.
    """
    top_cost_rows = top_cost_rows.take(np.argsort(top_cost_rows.row_numbers))
    top_sums = sum_by_cluster(WeightedRows(top_cost_rows.points, top_cost_rows.weights), top_cost_rows.labels, centers)
    rest_weights = totals.total_weights - top_sums.total_weights
    rest_weights = np.where(rest_weights > _WEIGHT_RTOL * totals.total_weights, rest_weights, 0)
    rest_means = ClusterSums(totals.sums - top_sums.sums, rest_weights, 0.0).compute_means(stepped)
    points = np.concatenate([rest_means, top_cost_rows.points])
    weights = np.concatenate([rest_weights, top_cost_rows.weights])
    labels = np.concatenate([np.arange(len(centers), dtype=np.int32), top_cost_rows.labels])
    return WeightedRows(points, weights), labels


def _reclaim_centers(problem: FitProblem, centers: np.ndarray, totals: ClusterSums) -> np.ndarray | None:
    """Swap away the center of a small cluster that the sample overweighted. Returns None if there is none."""
    budget = problem.budget.merge_split
    sample = problem.sample
    expected_rows = totals.total_weights / totals.total_weights.sum() * len(sample)
    min_reliable_rows = min(budget.reliable_cluster_rows, expected_rows.mean() / budget.reliable_cluster_rows)
    if sample.is_complete or expected_rows.min() >= min_reliable_rows:
        return None
    labels = assign_rows(problem, sample.points, centers).labels
    sampled_weights = np.bincount(labels, sample.sampling_weights, len(centers))
    corrections = totals.total_weights / np.maximum(sampled_weights, MIN_DIVISOR)
    # A cluster without sampled rows would look free to remove, so its center is added as a row of its weight.
    is_unsampled = (np.bincount(labels, minlength=len(centers)) == 0) & (totals.total_weights > 0)
    points = sample.points
    if is_unsampled.any():
        extra_points = np.rint(centers[is_unsampled]) if points.itemsize == 1 else centers[is_unsampled]
        points = np.concatenate([points, extra_points.astype(points.dtype)])
    weights = np.concatenate([sample.sampling_weights * corrections[labels], totals.total_weights[is_unsampled]])
    min_gain = max(problem.config.tol, budget.min_reclaim_gain) * totals.cost
    swapped = swap_centers(problem, WeightedRows(points, weights), centers, problem.rng, min_gain)
    return None if swapped is None else problem.project_centers(swapped)
