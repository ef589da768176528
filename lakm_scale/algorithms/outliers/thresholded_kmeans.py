"""Thresholded k-means++: Bhaskara, Vadgama and Xu (2019), "Greedy Sampling for Approximate Clustering in the Presence
of Outliers". Lloyd steps that exclude the z farthest rows follow it.

Centers are drawn in proportion to min(d^2, OPT / z), so the total sampling weight of the z outliers is at most OPT.
"""

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.method import THRESHOLDED_KMEANS
from lakm_scale.algorithms.outliers.registration import make_outlier_method, make_outlier_objective
from lakm_scale.algorithms.outliers.robust_seeding import SeedingResult, search_seeding_threshold
from lakm_scale.algorithms.outliers.strategy import OutlierStrategy, SeedingReport
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.lloyd import run_lloyd_steps
from lakm_scale.algorithms.refinement.merge_split import run_merge_split_search
from lakm_scale.algorithms.refinement.objectives import SumObjective

_MIN_RELATIVE_GAIN = 0.01  # of the cost; a smaller gain on a coreset may be sampling noise
_CONVERGED_TOL_DIVISOR = 10  # rounds in memory are cheap, so they continue to a relative gain of tol / this


def compute_sampling_weights(threshold: float, costs: np.ndarray) -> np.ndarray:
    """Return the squared distances in `costs`, capped at `threshold`, which is OPT / z."""
    return np.minimum(costs, threshold)


def seed_centers(problem: FitProblem, rows: WeightedRows, objective: SumObjective) -> SeedingResult:
    """Seed with a search for OPT. Without outliers there is no threshold, and this is k-means++."""
    return search_seeding_threshold(
        problem,
        rows,
        objective,
        compute_sampling_weights,
        compute_threshold=lambda cost: cost / objective.outlier_weight,
        fixed_threshold=None if objective.outlier_weight else np.inf,
    )


def refine_centers(problem: FitProblem, rows: WeightedRows, objective: SumObjective, centers: np.ndarray) -> np.ndarray:
    """Alternate between trimming the outliers and improving the centers on the inliers. Neither increases the cost."""
    budget = problem.budget.outliers
    row_count = len(rows.points)
    visit_budget = problem.get_row_visit_budget(budget.refinement_pass_fraction)
    budgeted_rounds = visit_budget // (budget.steps_per_trimming_round * row_count)
    can_merge_split = row_count <= max(budget.merge_split_rows, budget.merge_split_rows_per_center * len(centers))
    for round_index in range(int(np.clip(budgeted_rounds, 1, budget.max_trimming_rounds))):
        costs = compute_min_costs(problem, rows.points, centers)
        trimmed_cost = objective.evaluate_costs(costs, rows.weights)
        inliers = objective.select_inliers(rows, costs, trimmed_cost)
        if round_index == 0 and can_merge_split:
            centers, cost = run_merge_split_search(problem, inliers, centers, problem.rng)
        else:
            centers, cost = run_lloyd_steps(problem, inliers, centers, budget.steps_per_trimming_round)
        if trimmed_cost.total - cost <= problem.config.tol / _CONVERGED_TOL_DIVISOR * cost:
            break
    return centers


def _describe_seeding(config: FitConfig, seeding_threshold: float, fitted_radius: float) -> SeedingReport:
    return SeedingReport({"threshold": seeding_threshold if seeding_threshold < np.inf else None})


STRATEGY = OutlierStrategy(
    name="thresholded k-means++",
    objective_type=SumObjective,
    seed_centers=seed_centers,
    refine_centers=refine_centers,
    uses_means=True,
    min_relative_gain=_MIN_RELATIVE_GAIN,
    to_reported_cost=float,
    describe_seeding=_describe_seeding,
)
METHOD = make_outlier_method(THRESHOLDED_KMEANS, STRATEGY)
OBJECTIVE = make_outlier_objective(THRESHOLDED_KMEANS, STRATEGY)
