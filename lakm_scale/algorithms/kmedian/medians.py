"""Medians of rows in memory: geometric for the Euclidean metric, coordinate-wise for the Manhattan metric."""

from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import StratifiedSample, split_into_tasks
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldAccumulator, WeiszfeldSums
from lakm_scale.kernels.distances.metrics import MANHATTAN, narrow_centers
from lakm_scale.kernels.statistics.medians import compute_column_medians
from lakm_scale.kernels.statistics.quickselect import argsort_by_group, rank_within_groups

GEOMETRIC_MEDIAN_RTOL = 1e-6  # the last step, as a fraction of the harmonic mean distance of the cluster's rows
_STEP_ROUNDING_RTOL = 4 * np.finfo(float).eps  # a step below this fraction of the center's norm is rounding error
# The work per row, in units of one distance computation. It determines the number of tasks.
_WEISZFELD_STEP_WORK = 24
_COORDINATE_MEDIAN_WORK = 8 * _WEISZFELD_STEP_WORK


class GroupedRows(NamedTuple):
    """Sampled rows and their predicted clusters. Weights are comparable only within a group."""

    rows: WeightedRows
    groups: np.ndarray  # (n_rows,) int32


class RefinedCenters(NamedTuple):
    centers: np.ndarray
    cost: float  # an upper bound on the cost of `centers` on the rows that they were fitted to


def uses_coordinate_medians(problem: FitProblem) -> bool:
    """Return whether centers are coordinate-wise medians. In one dimension they are exact for both metrics."""
    return problem.metric.name == MANHATTAN.name or problem.dataset.n_features == 1


def compute_medians(
    problem: FitProblem,
    rows: WeightedRows,
    labels: np.ndarray,
    initial_centers: np.ndarray,
    rtol: float = GEOMETRIC_MEDIAN_RTOL,
) -> np.ndarray:
    """Return the median of each cluster under the metric of `problem`, as an (n_clusters, n_features) float64 array.

    Parameters
    ----------
    problem : FitProblem
    rows : WeightedRows
    labels : (n_rows,) int32 array
        Rows whose label is n_clusters or more are ignored.
    initial_centers : (n_clusters, n_features) float64 array
        The starting point of Weiszfeld's algorithm, and the result for a cluster without rows.
    rtol : float
        See `has_converged`.
    """
    if uses_coordinate_medians(problem):
        return compute_coordinate_medians(problem, rows, labels, initial_centers)
    centers = initial_centers
    for _ in range(problem.budget.medians.max_weiszfeld_steps):
        weiszfeld_sums = _compute_weiszfeld_sums(problem, rows, labels, centers)
        centers, _ = weiszfeld_sums.compute_step()
        if has_converged(weiszfeld_sums, centers, rtol):
            break
    return centers


def has_converged(weiszfeld_sums: WeiszfeldSums, new_centers: np.ndarray, rtol: float) -> bool:
    """Return whether each step is at most `rtol` times the harmonic mean distance, which outliers do not inflate."""
    step_lengths = np.linalg.norm(new_centers - weiszfeld_sums.centers, axis=1)
    rounding_errors = _STEP_ROUNDING_RTOL * np.linalg.norm(new_centers, axis=1)
    scaled_steps = weiszfeld_sums.inverse_distance_sum * (step_lengths - rounding_errors)
    return bool((scaled_steps <= rtol * weiszfeld_sums.total_weights).all())


def compute_coordinate_medians(
    problem: FitProblem, rows: WeightedRows, labels: np.ndarray, fallback_centers: np.ndarray
) -> np.ndarray:
    """Return the coordinate-wise median of each cluster, or its row of `fallback_centers` if it has no weight."""
    n_clusters = len(fallback_centers)
    if rows.weights is not None:
        labels = np.where(rows.weights > 0, labels, np.int32(n_clusters))
    order, bounds = argsort_by_group(labels, n_clusters)
    medians = fallback_centers.copy()
    task_count = len(split_into_tasks(rows.points, _COORDINATE_MEDIAN_WORK))
    task_bounds = np.unique([*np.searchsorted(bounds, np.arange(task_count) * len(order) / task_count), n_clusters])

    def fill_medians(cluster_range: tuple[int, int]) -> None:
        start, stop = cluster_range
        compute_column_medians(rows.points, rows.weights, order, bounds[start : stop + 1], medians[start:stop])

    problem.context.map(fill_medians, list(pairwise(task_bounds)))
    return medians


def _compute_weiszfeld_sums(
    problem: FitProblem, rows: WeightedRows, labels: np.ndarray, centers: np.ndarray
) -> WeiszfeldSums:
    def sum_slice(row_slice: slice) -> WeiszfeldSums:
        task_rows = rows.take(row_slice)
        accumulator = WeiszfeldAccumulator(centers)
        accumulator.add(task_rows.points, labels[row_slice], task_rows.weights)
        return accumulator.get_totals()

    row_slices = split_into_tasks(rows.points, _WEISZFELD_STEP_WORK)
    if len(row_slices) * len(centers) >= len(labels):  # the tasks' sums would be larger than the rows
        row_slices = [slice(None)]
    return reduce(WeiszfeldSums.merge, problem.context.map(sum_slice, row_slices))


def run_median_lloyd_steps(
    problem: FitProblem, rows: WeightedRows, centers: np.ndarray, n_steps: int, min_relative_gain: float = np.inf
) -> RefinedCenters:
    """Run Lloyd steps with medians in place of means.

    Parameters
    ----------
    problem : FitProblem
    rows : WeightedRows
    centers : (n_clusters, n_features) float64 array
    n_steps : int
        The number of steps, unless they converge earlier.
    min_relative_gain : float
        Steps continue beyond `n_steps` while each reduces the cost by more than this fraction.
    """
    converged_gain = problem.config.tol / problem.budget.lloyd.tolerance_divisor
    for step in range(1, problem.budget.lloyd.max_steps + 1):
        labels = assign_rows(problem, rows.points, centers).labels
        if uses_coordinate_medians(problem):
            cost = _compute_assigned_cost(problem, rows, labels, centers)
            centers = compute_coordinate_medians(problem, rows, labels, centers)
            if rows.points.itemsize == 1:  # the floor is also a median, and integer centers allow the 8-bit kernels
                has_rows = np.bincount(labels, minlength=len(centers)) > 0
                centers[has_rows] = np.floor(centers[has_rows])
            gain = cost - _compute_assigned_cost(problem, rows, labels, centers)
        else:
            weiszfeld_sums = _compute_weiszfeld_sums(problem, rows, labels, centers)
            cost = weiszfeld_sums.cost
            centers, gain = weiszfeld_sums.compute_step()
        if gain <= 0 or gain / cost <= (converged_gain if step < n_steps else min_relative_gain):
            break
    return RefinedCenters(centers, cost - gain)


def _compute_assigned_cost(problem: FitProblem, rows: WeightedRows, labels: np.ndarray, centers: np.ndarray) -> float:
    costs = problem.metric.compute_costs(rows.points, narrow_centers(centers, rows.points.dtype), labels)
    return float(rows.apply_weights(costs).sum())


def take_rows_per_group(sample: StratifiedSample, max_rows: float) -> GroupedRows:
    """Return at most `max_rows` random rows of each predicted cluster in `sample`. `max_rows` may be infinite."""
    order, ranks = rank_within_groups(sample.groups, sample.n_groups)
    first_excluded_rows = order[ranks == max_rows]
    levels = np.full(sample.n_groups, sample.level)
    levels[sample.groups[first_excluded_rows]] = sample.priorities[first_excluded_rows]
    subsample = sample.take(order[ranks < max_rows])
    weights = subsample.user_weights
    if weights is not None:
        weights = weights / np.minimum(1, levels[subsample.groups] * subsample.rates)
    return GroupedRows(WeightedRows(subsample.points, weights), subsample.groups)


def estimate_initial_medians(problem: FitProblem, sample: StratifiedSample) -> np.ndarray:
    """Return an outlier-resistant starting point for the median of each predicted cluster."""
    rows, groups = take_rows_per_group(sample, problem.budget.medians.initial_rows_per_group)
    return compute_coordinate_medians(problem, rows, groups, np.zeros((sample.n_groups, sample.points.shape[1])))
