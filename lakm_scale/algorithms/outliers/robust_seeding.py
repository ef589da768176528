"""The seeding of Bhaskara, Vadgama and Xu (2019): draw each center by a bounded function of the rows' current costs."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs, sample_indices, select_farthest_rows
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.objectives import SumObjective

# Maps a threshold and squared distances to unnormalized probabilities that are non-decreasing in the distance.
type SamplingWeightFunction = Callable[[float, np.ndarray], np.ndarray]
type _BoundWeightFunction = Callable[[np.ndarray], np.ndarray]  # the same, at a fixed threshold


class DrawnCenters(NamedTuple):
    centers: np.ndarray  # (n_clusters, n_features) float64
    costs: np.ndarray  # (n_rows,) float64: each row's cost at its nearest center


class SeedingResult(NamedTuple):
    objective_value: float
    threshold: float  # of the sampling weight function
    centers: np.ndarray
    median_cost: float  # the median of the positive costs


def draw_centers(
    problem: FitProblem, rows: WeightedRows, compute_weights: _BoundWeightFunction, rng: np.random.Generator
) -> DrawnCenters:
    """Draw `problem.n_clusters` rows as centers, each in proportion to `compute_weights(costs)` times its weight.

    The first is drawn by weight alone. Once all sampling weights are zero, the remaining ones are the farthest rows.
    """
    budget = problem.budget.seeding
    points = rows.points
    centers = points[sample_indices(rows.apply_weights(np.ones(len(points))), 1, rng)].astype(np.float64)
    costs = compute_min_costs(problem, points, centers)
    while len(centers) < problem.n_clusters:
        remaining_count = problem.n_clusters - len(centers)
        sampling_weights = rows.apply_weights(compute_weights(costs))
        if sampling_weights.any():
            is_sequential = len(centers) < budget.sequential_centers
            batch_size = 1 if is_sequential else min(len(centers) // budget.batch_divisor, remaining_count)
            drawn_rows = sample_indices(sampling_weights, batch_size, rng)
            new_centers = _filter_batch(problem, points[drawn_rows], costs[drawn_rows], compute_weights, rng)
        else:
            new_centers = select_farthest_rows(problem, points, centers, remaining_count)
        centers = np.concatenate([centers, new_centers])
        costs = np.minimum(costs, compute_min_costs(problem, points, new_centers))
    return DrawnCenters(centers, costs)


def _filter_batch(
    problem: FitProblem,
    points: np.ndarray,
    costs: np.ndarray,
    compute_weights: _BoundWeightFunction,
    rng: np.random.Generator,
) -> np.ndarray:
    """Apply rejection sampling to a batch of drawn rows, so that they are distributed as if drawn sequentially."""
    centers = points.astype(np.float64)
    if len(points) == 1:
        return centers
    pairwise_costs = problem.metric.compute_pairwise_costs(points, centers)
    acceptance_levels = rng.random(len(points)) * compute_weights(costs)
    accepted = [0]
    for index in range(1, len(points)):
        updated_cost = np.minimum(costs[index : index + 1], pairwise_costs[index, accepted].min())
        if compute_weights(updated_cost).item() > acceptance_levels[index]:
            accepted.append(index)
    return centers[accepted]


def search_seeding_threshold(
    problem: FitProblem,
    rows: WeightedRows,
    objective: SumObjective,
    compute_weights: SamplingWeightFunction,
    compute_threshold: Callable[[float], float],
    fixed_threshold: float | None = None,
) -> SeedingResult:
    """Return the best of repeated seedings, at `fixed_threshold` or at geometrically decreasing thresholds.

    Any solution bounds the optimum, so the search starts from a single center and skips the thresholds that a better
    solution excludes.

    Parameters
    ----------
    problem : FitProblem
    rows : WeightedRows
    objective : SumObjective
    compute_weights : SamplingWeightFunction
    compute_threshold : callable
        Maps an objective value to the threshold that the analysis prescribes if that value is optimal.
    fixed_threshold : float, optional
        A squared distance.
    """
    budget = problem.budget.outliers
    get_objective_value = attrgetter("objective_value")

    def seed_once(threshold: float, rng: np.random.Generator) -> SeedingResult:
        centers, costs = draw_centers(problem, rows, partial(compute_weights, threshold), rng)
        median_cost = float(np.median(costs[costs > 0])) if costs.any() else 0.0
        return SeedingResult(objective.compute_value(costs, rows.weights), threshold, centers, median_cost)

    def seed_repeatedly(threshold: float, repeat_count: int) -> SeedingResult:
        results = problem.context.map(partial(seed_once, threshold), problem.rng.spawn(repeat_count))
        return min(results, key=get_objective_value)

    visit_budget = problem.get_row_visit_budget(budget.seeding_pass_fraction)
    budgeted_repeats = visit_budget // (budget.expected_thresholds * len(rows.points))
    repeat_count = int(np.clip(budgeted_repeats, budget.min_repeats, budget.max_repeats))
    if fixed_threshold is not None:
        return seed_repeatedly(fixed_threshold, budget.fixed_threshold_repeat_factor * repeat_count)

    single_center_costs = compute_min_costs(problem, rows.points, rows.points[:1].astype(np.float64))
    threshold = compute_threshold(objective.compute_value(single_center_costs, rows.weights))
    best = seed_repeatedly(threshold, repeat_count)
    for _ in range(budget.max_thresholds):
        max_threshold = compute_threshold(best.objective_value)
        threshold = min(threshold / 2, max_threshold)
        if threshold <= min(max_threshold / budget.max_threshold_ratio, best.median_cost):
            break  # at lower thresholds, the draws are nearly uniform
        best = min(best, seed_repeatedly(threshold, repeat_count), key=get_objective_value)
    return best
