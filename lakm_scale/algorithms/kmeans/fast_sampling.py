"""Fast-Sampling: Algorithm 1 of "New Algorithms for the Learning-Augmented k-means Problem".

For each feature of each predicted cluster, a grid is placed around a few drawn values. The window of a grid point is
the fraction 1 - alpha of the values nearest to it, and the coordinate is the mean of the window of least variance.
"""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.per_dimension import (
    GroupedSample,
    estimate_column_bucket_bytes,
    estimate_per_dimension_stages,
    fit_per_dimension,
)
from lakm_scale.algorithms.common.pivots import GroupedWeightedSampler
from lakm_scale.algorithms.common.retained_weights import compute_retained_weights
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate, WindowRule
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import ColumnBatch
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.statistics.buckets import partition_into_buckets
from lakm_scale.kernels.statistics.nearest_windows import find_min_variance_windows, find_nearest_windows

NAME = "fast-sampling"
DEFAULT_EPS = 1.0
BUCKET_RESOLUTION = 2**12  # hundreds of windows for each alpha need a fine partition
_EPS_DIVISOR = 48  # the paper's grid spacing is the square root of eps divided by this
_FAILURE_ODDS = 100  # one fit in this many may draw only wrong values for some coordinate
_MAX_DRAWS = 200  # for each coordinate; it bounds the work as alpha approaches 1
_BYTES_PER_GRID_POINT = 32  # its position, and the statistics of its window


class CandidateDraws(NamedTuple):
    rows: GroupedSample  # the distinct drawn rows
    offsets: np.ndarray  # (n_groups, n_draws) int32: each draw's index in `rows`, from its cluster's first row


def get_alpha_grid(problem: FitProblem) -> np.ndarray:
    return resolve_alpha_grid(problem, NAME)


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    alphas = get_alpha_grid(problem)
    draw_counts = _get_draw_counts(problem, alphas)
    grid_steps = _get_grid_steps(problem)
    draws = draw_candidates(problem, draw_counts.max())
    retained_weights = compute_retained_weights(problem.dataset, alphas[:, None])
    compute_coordinates = partial(_compute_coordinates, draws, draw_counts, grid_steps, retained_weights)
    return fit_per_dimension(problem, NAME, alphas, compute_coordinates, column_bytes=_estimate_column_bytes(problem))


def estimate_stages(problem: FitProblem) -> Iterable[ResourceEstimate]:
    n_alphas = len(get_alpha_grid(problem))
    return estimate_per_dimension_stages(problem, n_alphas, column_bytes=_estimate_column_bytes(problem))


def draw_candidates(problem: FitProblem, n_draws: int) -> CandidateDraws:
    """Draw `n_draws` sample rows of each predicted cluster with replacement, in proportion to their weights."""
    sample = problem.sample
    sampler = GroupedWeightedSampler(sample.groups, sample.sampling_weights, sample.n_groups)
    positions = sampler.draw_positions(problem.rng, n_draws)
    distinct_positions = np.unique(positions[np.diff(sampler.bounds) > 0])
    rows = GroupedSample.from_sample_rows(problem, sampler.order[distinct_positions])
    offsets = np.searchsorted(distinct_positions, positions) - rows.bounds[:-1, None]
    return CandidateDraws(rows, offsets.clip(min=0).astype(np.int32))


def _get_draw_counts(problem: FitProblem, alphas: np.ndarray) -> np.ndarray:
    """Return the number of values to draw for each alpha."""
    n_coordinates = problem.dataset.n_groups * problem.dataset.n_features
    sufficient_counts = np.minimum(np.ceil(2 * np.log(_FAILURE_ODDS * n_coordinates) / (1 - alphas)), _MAX_DRAWS)
    return np.full(len(alphas), problem.config.n_candidates or sufficient_counts).astype(int)


def _get_grid_steps(problem: FitProblem) -> np.ndarray:
    """Return the offsets of the grid points from a drawn value, from -1 to 1 times the grid's radius."""
    spacing = np.sqrt((problem.config.eps or DEFAULT_EPS) / _EPS_DIVISOR)
    return spacing * np.arange(-int(1 / spacing), int(1 / spacing) + 1)


def _estimate_column_bytes(problem: FitProblem) -> np.ndarray:
    n_grid_points = _get_draw_counts(problem, get_alpha_grid(problem)).max() * len(_get_grid_steps(problem))
    return estimate_column_bucket_bytes(problem, BUCKET_RESOLUTION) + _BYTES_PER_GRID_POINT * n_grid_points


def _compute_coordinates(
    draws: CandidateDraws,
    draw_counts: np.ndarray,
    grid_steps: np.ndarray,
    retained_weights: np.ndarray,
    batch: ColumnBatch,
) -> np.ndarray:
    points, _, bounds = draws.rows.slice_for_batch(batch)
    points = np.pad(points, ((0, 1), (0, 0)))  # the extra row is for clusters without sampled rows
    drawn_values = points[bounds[:-1] + draws.offsets[batch.groups].T].reshape(draws.offsets.shape[1], -1)
    drawn_values = draws.rows.fill_missing_pivots(batch, drawn_values).T  # (n_columns, n_draws)
    buckets = partition_into_buckets(batch.columns, BUCKET_RESOLUTION)
    coordinates = []
    for n_draws, window_weights in zip(draw_counts, batch.broadcast_to_columns(retained_weights), strict=True):
        radii = np.sqrt(2 * find_nearest_windows(buckets, drawn_values[:, :n_draws], window_weights).variances)
        grid = drawn_values[:, :n_draws, None] + radii[:, :, None] * grid_steps
        coordinates.append(find_min_variance_windows(buckets, grid.reshape(len(grid), -1), window_weights).means)
    return np.array(coordinates)


METHOD = make_estimator_method(
    KMEANS_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=estimate_stages,
    validate=get_alpha_grid,
    get_window_rule=lambda _eps, _cluster_size: WindowRule(1, "mean"),
)
