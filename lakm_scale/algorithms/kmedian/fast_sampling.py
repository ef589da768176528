"""Fast-Sampling for k-median: Algorithm 5 of "New Algorithms for the Learning-Augmented k-means Problem".

Each coordinate of a center minimizes the sum of absolute distances to its nearest 1 - alpha of the predicted
cluster's values. The paper searches a grid; this module computes the exact minimizer, the median of the lowest-cost
window of sorted values. The proof is per coordinate, so the guarantee (Lemma 17) holds for the Manhattan cost.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.per_dimension import estimate_per_dimension_stages, fit_per_dimension
from lakm_scale.algorithms.common.retained_weights import compute_retained_weights
from lakm_scale.algorithms.kmedian.median_refinement import KMEDIAN_REFINER
from lakm_scale.algorithms.method import CenterEstimate, WindowRule
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import ColumnBatch
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.statistics.sorting import sort_columns
from lakm_scale.kernels.statistics.window_scans import find_min_cost_medians

NAME = "fast-sampling"


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    """Compute the window medians for each alpha, and return those of lowest cost."""
    alpha_grid = _get_alpha_grid(problem)
    retained_weights = compute_retained_weights(problem.dataset, alpha_grid[:, None])
    return fit_per_dimension(problem, NAME, alpha_grid, partial(compute_window_medians, retained_weights))


def compute_window_medians(retained_weights: np.ndarray, batch: ColumnBatch) -> np.ndarray:
    """Return the median of each column's lowest-cost window, as an (n_alphas, n_columns) float64 array.

    Parameters
    ----------
    retained_weights : (n_alphas, n_groups) float64 array
        The total weight of a window.
    batch : ColumnBatch
    """
    return find_min_cost_medians(sort_columns(batch.columns), batch.broadcast_to_columns(retained_weights))


def _get_alpha_grid(problem: FitProblem) -> np.ndarray:
    return resolve_alpha_grid(problem, NAME)


def _estimate_stages(problem: FitProblem) -> Iterable[ResourceEstimate]:
    return estimate_per_dimension_stages(problem, len(_get_alpha_grid(problem)))


def _get_window_rule(eps: float | None, cluster_size: int) -> WindowRule:
    return WindowRule(alpha_factor=1, selection="median")


METHOD = make_estimator_method(
    KMEDIAN_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=_estimate_stages,
    validate=_get_alpha_grid,
    get_window_rule=_get_window_rule,
)
