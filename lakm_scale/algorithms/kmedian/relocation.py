"""Move k-median centers to small distant clusters that the highest-cost rows of a pass reveal."""

from operator import attrgetter

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.top_cost_rows import TopCostRows
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows
from lakm_scale.algorithms.kmedian.medians import run_median_lloyd_steps
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.merge_split import run_merge_split_search
from lakm_scale.algorithms.refinement.objectives import SumObjective
from lakm_scale.algorithms.refinement.row_swaps import Coreset, build_coreset, run_row_swap_search
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN

_EMPTY_WEIGHT_RTOL = 1e-9  # a smaller remaining fraction of a cluster's weight is rounding error


def relocate_centers(
    problem: FitProblem,
    centers: np.ndarray,
    cluster_weights: np.ndarray,
    top_cost_rows: TopCostRows,
    sample_row_numbers: np.ndarray,
    is_subsampled: np.ndarray,
) -> tuple[np.ndarray, float]:
    """Search for swaps on a coreset of the sample and `top_cost_rows`. Return the centers and the estimated gain.

    Parameters
    ----------
    problem : FitProblem
    centers : (n_clusters, n_features) float64 array
        The centers of the pass. They are returned, with a gain of 0, if no swap helps.
    cluster_weights : (n_clusters,) float64 array
        The total weight of each cluster in the pass.
    top_cost_rows : TopCostRows
    sample_row_numbers : (n_sample_rows,) int64 array
        The number that the pass gave each row of the sample.
    is_subsampled : (n_top_cost_rows,) bool array
        Whether each of `top_cost_rows` represents other rows too.
    """
    budget = problem.budget.medians
    sample = problem.sample
    n_clusters = len(centers)
    order = np.argsort(top_cost_rows.row_numbers)
    far_rows = top_cost_rows.take(order)
    far_coreset = Coreset(WeightedRows(far_rows.points, far_rows.weights), is_subsampled[order])
    near_weights = cluster_weights - np.bincount(far_rows.labels, far_rows.weights, n_clusters)
    near_weights[near_weights < _EMPTY_WEIGHT_RTOL * cluster_weights] = 0

    def build_sample_coreset(prefix: StratifiedSample) -> Coreset:
        is_far = np.isin(sample_row_numbers[: len(prefix)], far_rows.row_numbers)
        near_rows = WeightedRows.from_sample(prefix).take(np.flatnonzero(~is_far))
        labels = np.empty(0, np.int32) if is_far.all() else assign_rows(problem, near_rows.points, centers).labels
        return build_coreset(near_rows, labels, near_weights, centers, far_coreset)

    search_sample = sample.take_prefix(max(budget.relocation_rows, budget.min_rows_per_center * n_clusters))
    proposed_centers = _propose_centers(problem, build_sample_coreset(search_sample), centers)
    if proposed_centers is None:
        return centers, 0.0

    rows = build_sample_coreset(sample).rows
    budgeted_steps = problem.get_row_visit_budget(problem.budget.work.sample_stage_fraction) // len(sample)
    n_steps = int(np.clip(budgeted_steps, budget.min_relocation_steps, budget.max_relocation_steps))
    refined = run_median_lloyd_steps(problem, rows, proposed_centers, n_steps)
    old_cost = float(rows.apply_weights(compute_min_costs(problem, rows.points, centers)).sum())
    # Medians fitted to these rows cost less on them than on the dataset, by about 1 / (rows per center).
    overfitting_gain = 0 if sample.is_complete else n_clusters / len(sample) * refined.cost
    return refined.centers, old_cost - refined.cost - overfitting_gain


def _propose_centers(problem: FitProblem, coreset: Coreset, centers: np.ndarray) -> np.ndarray | None:
    """Return the better of swaps alone and swaps followed by merges, or None if it gains at most `tol`."""
    swapped_centers = run_row_swap_search(problem, coreset, centers, SumObjective(), problem.rng).centers
    # A swap overestimates the cost of removing a center, since the neighboring center does not move. A merge moves it.
    kmeans_problem = problem.with_config(metric=SQUARED_EUCLIDEAN)
    merged_centers, _ = run_merge_split_search(kmeans_problem, coreset.rows, swapped_centers, problem.rng)
    baseline, *proposals = (
        run_median_lloyd_steps(problem, coreset.rows, initial_centers, problem.budget.medians.repair_steps)
        for initial_centers in (centers, swapped_centers, merged_centers)
    )
    best = min(proposals, key=attrgetter("cost"))
    return None if best.cost >= baseline.cost * (1 - problem.config.tol) else best.centers
