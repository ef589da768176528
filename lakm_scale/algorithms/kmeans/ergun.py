"""The k-means algorithm of Ergun, Feng, Silwal, Woodruff and Zhou (2022), "Learning-Augmented k-means Clustering".

Each predicted cluster is split at random into two halves. For each feature, the first half determines the shortest
interval that holds the fraction 1 - 5 * alpha of it, and the coordinate is the mean of the second half inside it.
"""

from collections.abc import Iterable
from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.per_dimension import estimate_per_dimension_stages, fit_per_dimension
from lakm_scale.algorithms.common.retained_weights import trim_weights
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate, WindowRule
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import ColumnBatch
from lakm_scale.errors import InputError
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.rows.grouping import HASH_RANGE
from lakm_scale.kernels.rows.random_draws import hash_row_numbers
from lakm_scale.kernels.statistics.quickselect import compute_group_quantiles
from lakm_scale.kernels.statistics.sorting import sort_columns
from lakm_scale.kernels.statistics.window_scans import find_shortest_intervals

NAME = "ergun"
TRIM_FACTOR = 5  # the trimmed fraction is alpha times this
MAX_ALPHA = 1 / TRIM_FACTOR
ALPHA_GRID = np.linspace(0.01, MAX_ALPHA, 15)
MAX_UNTRIMMED_CLUSTER_SIZE = 10  # rows; a cluster this small gets its plain mean
_MIN_INTERVAL_ROWS = 2  # every interval of one value has length 0
_SEED_RANGE = 2**62


def get_alpha_grid(problem: FitProblem) -> np.ndarray:
    """Return the values of alpha to try. Raises `InputError` if the largest exceeds `MAX_ALPHA`."""
    alphas = ALPHA_GRID if problem.config.alpha_grid is None else problem.config.alpha_grid
    if alphas[-1] > MAX_ALPHA:
        raise InputError(
            f"method={NAME!r} trims {TRIM_FACTOR} * alpha of each cluster, so alpha must be in [0, {MAX_ALPHA}], "
            f"got {alphas[-1]:g}. Lower alpha, or use method='auto'."
        )
    return alphas


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    dataset = problem.dataset
    alphas = get_alpha_grid(problem)
    row_counts = dataset.group_counts[:-1]
    trimmed_fractions = TRIM_FACTOR * alphas[:, None] * (row_counts > MAX_UNTRIMMED_CLUSTER_SIZE)
    min_weights = _MIN_INTERVAL_ROWS * dataset.group_weights[:-1] / np.maximum(row_counts, 1)
    compute_coordinates = partial(_compute_coordinates, dataset.is_weighted, trimmed_fractions, min_weights)
    return fit_per_dimension(problem, NAME, alphas, compute_coordinates, split_function=make_half_splitter(problem))


def estimate_stages(problem: FitProblem) -> Iterable[ResourceEstimate]:
    return estimate_per_dimension_stages(problem, len(get_alpha_grid(problem)), is_split=True)


def get_window_rule(_eps: float | None, cluster_size: int) -> WindowRule:
    return WindowRule(TRIM_FACTOR if cluster_size > MAX_UNTRIMMED_CLUSTER_SIZE else 0, "shortest")


def make_half_splitter(problem: FitProblem) -> partial[np.ndarray]:
    """Return a function from (groups, row_numbers) to the mask of the second half.

    Rows are split by a hash of their row number: at the median hash of a cluster whose rows are all in the sample,
    and otherwise at the middle of the hash range. An untrimmed cluster has all its rows in the first half.
    """
    sample = problem.sample
    row_counts = problem.dataset.group_counts
    seed = int(problem.rng.integers(_SEED_RANGE))
    sampled_counts = np.bincount(sample.groups, minlength=len(row_counts))
    hashes = hash_row_numbers(sample.row_numbers, seed)
    medians = compute_group_quantiles(sample.groups, hashes, None, np.ceil(sampled_counts / 2)).thresholds
    thresholds = np.where((sampled_counts == row_counts) | sample.is_complete, medians, HASH_RANGE / 2)
    return partial(_is_in_second_half, seed, np.where(row_counts > MAX_UNTRIMMED_CLUSTER_SIZE, thresholds, np.inf))


def _is_in_second_half(seed: int, thresholds: np.ndarray, groups: np.ndarray, row_numbers: np.ndarray) -> np.ndarray:
    return hash_row_numbers(row_numbers, seed) > thresholds.take(groups)


def _compute_coordinates(
    is_weighted: bool, trimmed_fractions: np.ndarray, min_weights: np.ndarray, batch: ColumnBatch
) -> np.ndarray:
    first_half = batch.columns
    second_half = batch.second_half
    assert second_half is not None
    retained_weights = np.maximum(
        trim_weights(first_half.total_weights, is_weighted, batch.broadcast_to_columns(trimmed_fractions)),
        batch.broadcast_to_columns(min_weights),
    )
    low, high = find_shortest_intervals(sort_columns(first_half), retained_weights)
    low[:, first_half.sizes == 0] = -np.inf
    high[:, first_half.sizes == 0] = np.inf
    means, weights = second_half.compute_interval_means(low, high)
    if weights.all():
        return means
    first_half_means, _ = first_half.compute_interval_means(low, high)
    return np.where(weights > 0, means, first_half_means)


METHOD = make_estimator_method(
    KMEANS_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=estimate_stages,
    validate=get_alpha_grid,
    get_window_rule=get_window_rule,
)
