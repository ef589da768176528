"""k-center with outliers: Bhaskara, Vadgama and Xu (2019), "Greedy Sampling for Approximate Clustering in the
Presence of Outliers".

Each center is drawn uniformly from the rows farther than 2r from all earlier centers. The entire optimal cluster of
a drawn inlier is within 2r of it, and an outlier is no more likely than any other row. Centers are always data rows.
"""

import math

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows, sum_by_cluster
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.method import KCENTER
from lakm_scale.algorithms.outliers.registration import make_outlier_method, make_outlier_objective
from lakm_scale.algorithms.outliers.robust_seeding import SeedingResult, search_seeding_threshold
from lakm_scale.algorithms.outliers.strategy import OutlierStrategy, SeedingReport
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.objectives import MaxObjective, SumObjective
from lakm_scale.kernels.rows.random_draws import argmax_by_group

_COVER_FACTOR = 2  # a center covers the rows within this multiple of r: the approximation ratio
_MIN_RELATIVE_GAIN = 0.2  # of the squared radius; swaps that overfit a coreset appear to gain up to half of this


def compute_sampling_weights(threshold: float, costs: np.ndarray) -> np.ndarray:
    """Return 1 for each row whose squared distance in `costs` exceeds `threshold`, which is (2r)^2, otherwise 0."""
    return (costs > threshold).astype(np.float64)


def seed_centers(problem: FitProblem, rows: WeightedRows, objective: SumObjective) -> SeedingResult:
    """Seed at r = `config.radius`, or search for r if that is None."""
    radius = problem.config.radius
    fixed_threshold = None if radius is None else _compute_threshold(radius * radius)
    return search_seeding_threshold(
        problem, rows, objective, compute_sampling_weights, _compute_threshold, fixed_threshold
    )


def _compute_threshold(squared_radius: float) -> float:
    return _COVER_FACTOR**2 * squared_radius


def refine_centers(problem: FitProblem, rows: WeightedRows, objective: SumObjective, centers: np.ndarray) -> np.ndarray:
    """Move each center, which may be at its cluster's edge, to the row nearest the mean, while the radius decreases."""
    costs = compute_min_costs(problem, rows.points, centers)
    trimmed_cost = objective.evaluate_costs(costs, rows.weights)
    for _ in range(problem.budget.outliers.max_recentering_steps):
        inliers = objective.select_inliers(rows, costs, trimmed_cost)
        labels = assign_rows(problem, inliers.points, centers).labels
        totals = sum_by_cluster(inliers, labels, centers)
        costs_at_means = problem.metric.compute_costs(inliers.points, totals.compute_means(centers), labels)
        central_points = inliers.points[argmax_by_group(labels, -costs_at_means, len(centers))]
        new_centers = np.where(totals.total_weights[:, None] > 0, central_points, centers)
        costs = compute_min_costs(problem, rows.points, new_centers)
        new_trimmed_cost = objective.evaluate_costs(costs, rows.weights)
        if new_trimmed_cost.threshold >= trimmed_cost.threshold:
            break
        centers = new_centers
        trimmed_cost = new_trimmed_cost
    return centers


def _describe_seeding(config: FitConfig, seeding_threshold: float, fitted_radius: float) -> SeedingReport:
    details = {"drawn_at_radius": math.sqrt(seeding_threshold) / _COVER_FACTOR}
    if config.radius is None or fitted_radius <= _COVER_FACTOR * config.radius:
        return SeedingReport(details)
    note = (
        f"More than n_outliers rows are farther than twice radius={config.radius:g} from every center. "
        "Increase or omit radius, or increase n_outliers or extra_centers."
    )
    return SeedingReport(details, (note,))


STRATEGY = OutlierStrategy(
    name="k-center",
    objective_type=MaxObjective,
    seed_centers=seed_centers,
    refine_centers=refine_centers,
    uses_means=False,
    min_relative_gain=_MIN_RELATIVE_GAIN,
    to_reported_cost=math.sqrt,
    describe_seeding=_describe_seeding,
)
METHOD = make_outlier_method(KCENTER, STRATEGY)
OBJECTIVE = make_outlier_objective(KCENTER, STRATEGY)
