"""The deterministic algorithm of Nguyen, Chaturvedi and Nguyen (2023), "Improved Learning-augmented Algorithms for
k-means and k-medians Clustering".

Each coordinate is the mean of the window of sorted values that has the fraction 1 - alpha of the predicted cluster
and the least squared deviation.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.per_dimension import estimate_per_dimension_stages, fit_per_dimension
from lakm_scale.algorithms.common.retained_weights import compute_retained_weights
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate, WindowRule
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import ColumnBatch
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.statistics.sorting import sort_columns
from lakm_scale.kernels.statistics.window_scans import find_min_cost_means

NAME = "det"


def get_alpha_grid(problem: FitProblem) -> np.ndarray:
    return resolve_alpha_grid(problem, NAME)


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    alphas = get_alpha_grid(problem)
    retained_weights = compute_retained_weights(problem.dataset, alphas[:, None])
    return fit_per_dimension(problem, NAME, alphas, partial(_compute_coordinates, retained_weights))


def estimate_stages(problem: FitProblem) -> Iterable[ResourceEstimate]:
    return estimate_per_dimension_stages(problem, len(get_alpha_grid(problem)))


def _compute_coordinates(retained_weights: np.ndarray, batch: ColumnBatch) -> np.ndarray:
    return find_min_cost_means(sort_columns(batch.columns), batch.broadcast_to_columns(retained_weights))


METHOD = make_estimator_method(
    KMEANS_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=estimate_stages,
    validate=get_alpha_grid,
    get_window_rule=lambda _eps, _cluster_size: WindowRule(1, "mean"),
)
