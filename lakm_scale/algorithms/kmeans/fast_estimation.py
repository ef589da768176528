"""Fast-Estimation: Algorithm 2 of "New Algorithms for the Learning-Augmented k-means Problem".

For each feature of each predicted cluster, a sample determines a pivot, and the coordinate is the mean of the values
nearest to it. The paper searches a grid for the pivot. This uses the exact minimizer, which is the mean of the
lowest-cost window of the sorted sample.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.per_dimension import (
    GroupedSample,
    estimate_column_bucket_bytes,
    estimate_per_dimension_stages,
    fit_per_dimension,
)
from lakm_scale.algorithms.common.pivots import select_scoring_rows
from lakm_scale.algorithms.common.retained_weights import compute_retained_weights, trim_weights
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate, WindowRule
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import ColumnBatch
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.statistics.buckets import partition_into_buckets
from lakm_scale.kernels.statistics.columns import make_columns_from_rows
from lakm_scale.kernels.statistics.nearest_windows import find_nearest_windows
from lakm_scale.kernels.statistics.sorting import sort_columns
from lakm_scale.kernels.statistics.window_scans import find_min_cost_means

NAME = "fast-estimation"
DEFAULT_EPS = 0.3
BUCKET_RESOLUTION = 128  # one window for each alpha needs only a coarse partition
_EPS_DIVISOR = 126  # the paper's estimator on the sample uses eps divided by this
_BYTES_PER_SAMPLED_VALUE = 32  # the value, its weight, and their sorted copies


def get_trim_factor(eps: float | None) -> float:
    """Return the trimmed fraction of a cluster, divided by alpha."""
    return 2 + (eps or DEFAULT_EPS)


def get_alpha_grid(problem: FitProblem) -> np.ndarray:
    """Return the values of alpha to try. Raises `InputError` if the largest would trim all of a cluster."""
    return resolve_alpha_grid(problem, NAME, get_trim_factor(problem.config.eps))


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    dataset = problem.dataset
    eps = problem.config.eps or DEFAULT_EPS
    alphas = get_alpha_grid(problem)
    scoring_sample = GroupedSample.from_sample_rows(problem, select_scoring_rows(problem, problem.sample))
    sample_trimmed_fractions = (1 + 3 * eps / _EPS_DIVISOR) * alphas[:, None]
    retained_weights = compute_retained_weights(dataset, get_trim_factor(eps) * alphas[:, None])
    compute_coordinates = partial(
        _compute_coordinates, scoring_sample, dataset.is_weighted, sample_trimmed_fractions, retained_weights
    )
    sample_bytes = _BYTES_PER_SAMPLED_VALUE * np.diff(scoring_sample.bounds)
    column_bytes = estimate_column_bucket_bytes(problem, BUCKET_RESOLUTION) + sample_bytes
    return fit_per_dimension(problem, NAME, alphas, compute_coordinates, column_bytes=column_bytes)


def estimate_stages(problem: FitProblem) -> Iterable[ResourceEstimate]:
    column_bytes = estimate_column_bucket_bytes(problem, BUCKET_RESOLUTION)
    return estimate_per_dimension_stages(problem, len(get_alpha_grid(problem)), column_bytes=column_bytes)


def _compute_coordinates(
    scoring_sample: GroupedSample,
    is_weighted: bool,
    sample_trimmed_fractions: np.ndarray,
    retained_weights: np.ndarray,
    batch: ColumnBatch,
) -> np.ndarray:
    points, weights, bounds = scoring_sample.slice_for_batch(batch)
    sample_columns = make_columns_from_rows(points, weights if is_weighted else None, bounds)
    sample_retained_weights = trim_weights(sample_columns.total_weights, is_weighted, sample_trimmed_fractions)
    pivots = find_min_cost_means(sort_columns(sample_columns), sample_retained_weights)
    pivots = scoring_sample.fill_missing_pivots(batch, pivots)
    buckets = partition_into_buckets(batch.columns, BUCKET_RESOLUTION)
    coordinates = [
        find_nearest_windows(buckets, alpha_pivots[:, None], window_weights).means[:, 0]
        for alpha_pivots, window_weights in zip(pivots, batch.broadcast_to_columns(retained_weights), strict=True)
    ]
    return np.array(coordinates)


METHOD = make_estimator_method(
    KMEANS_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=estimate_stages,
    validate=get_alpha_grid,
    get_window_rule=lambda eps, _cluster_size: WindowRule(get_trim_factor(eps), "mean"),
)
