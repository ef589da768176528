"""The k-median algorithm of Nguyen, Chaturvedi and Nguyen (2023), "Improved Learning-augmented Algorithms for k-means
and k-medians Clustering".

In each predicted cluster, draw a pivot row and take the median of the 1 - alpha of the rows nearest it. Repeat
O(log k / (1 - 2 alpha)) times, and keep the median with the lowest cost over the cluster. Pivots and values of alpha
are compared on the sample; only the medians of the best pivots read the dataset.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.model_selection import select_best_alpha
from lakm_scale.algorithms.common.pivots import (
    GroupedWeightedSampler,
    estimate_pivot_threshold_stages,
    find_pivot_thresholds,
)
from lakm_scale.algorithms.common.retained_weights import trim_weights
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.kmedian.exact_medians import compute_exact_medians, estimate_exact_median_stages
from lakm_scale.algorithms.kmedian.median_refinement import KMEDIAN_REFINER
from lakm_scale.algorithms.kmedian.medians import (
    GroupedRows,
    compute_medians,
    estimate_initial_medians,
    take_rows_per_group,
)
from lakm_scale.algorithms.method import CenterEstimate
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.quantiles import GroupThresholds, ScoreFunction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.distances.metrics import narrow_centers
from lakm_scale.kernels.statistics.quickselect import compute_group_quantiles

NAME = "nguyen"
_DEFAULT_SAMPLE_SIZE = 1024  # rows of each predicted cluster on which pivots are compared
_SCORING_RTOL = 1e-3  # of the geometric medians that are only compared; see `has_converged`
_INVERSE_FAILURE_PROBABILITY = 10  # with probability 1 / this, some cluster draws no good pivot
_MAX_DRAWS = 32  # per cluster; the formula diverges as alpha approaches 0.5
_MIN_SUCCESS_PROBABILITY = 1e-9  # of one draw; avoids a division by zero from alpha = 0.5


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    """Select pivots for each alpha, and return the trimmed medians of the alpha of lowest cost."""
    alpha_grid = resolve_alpha_grid(problem, NAME)
    with problem.context.profile_phase(NAME):
        scoring = take_rows_per_group(problem.sample, problem.config.sample_size or _DEFAULT_SAMPLE_SIZE)
        initial_centers = compute_medians(
            problem, scoring.rows, scoring.groups, estimate_initial_medians(problem, problem.sample), _SCORING_RTOL
        )
        rngs = problem.rng.spawn(len(alpha_grid))
        pivot_rows = problem.context.map(
            lambda index: _select_pivot_rows(problem, scoring, initial_centers, alpha_grid[index], rngs[index]),
            range(len(alpha_grid)),
        )

        def compute_centers(index: int) -> np.ndarray:
            return _compute_trimmed_medians(problem, scoring, pivot_rows[index], alpha_grid[index], initial_centers)

        best_index = select_best_alpha(problem, NAME, alpha_grid, compute_centers)
        alpha = float(alpha_grid[best_index])
        pivots = scoring.rows.points[pivot_rows[best_index]]
        return CenterEstimate(_compute_dataset_medians(problem, pivots, alpha, compute_centers(best_index)), alpha)


def _get_draw_count(n_clusters: int, alpha: float) -> int:
    success_probability = max(1 - 2 * alpha, _MIN_SUCCESS_PROBABILITY)
    return int(min(np.ceil(np.log(_INVERSE_FAILURE_PROBABILITY * n_clusters) / success_probability), _MAX_DRAWS))


def _select_pivot_rows(
    problem: FitProblem, scoring: GroupedRows, initial_centers: np.ndarray, alpha: float, rng: np.random.Generator
) -> np.ndarray:
    """Return, for each group, the index of the drawn row whose trimmed median has the lowest cost over the group."""
    rows, groups = scoring
    n_groups = problem.dataset.n_groups
    sampler = GroupedWeightedSampler(groups, rows.apply_weights(np.ones(len(groups))), n_groups)
    best_rows = np.zeros(n_groups, np.int64)
    min_costs = np.full(n_groups, np.inf)
    for _ in range(problem.config.n_candidates or _get_draw_count(n_groups, alpha)):
        drawn_rows = sampler.draw_rows(rng)
        centers = _compute_trimmed_medians(problem, scoring, drawn_rows, alpha, initial_centers)
        row_costs = problem.metric.compute_costs(rows.points, narrow_centers(centers, rows.points.dtype), groups)
        group_costs = np.bincount(groups, rows.apply_weights(row_costs), n_groups)
        best_rows = np.where(group_costs < min_costs, drawn_rows, best_rows)
        min_costs = np.minimum(group_costs, min_costs)
    return best_rows


def _compute_trimmed_medians(
    problem: FitProblem, scoring: GroupedRows, pivot_rows: np.ndarray, alpha: float, initial_centers: np.ndarray
) -> np.ndarray:
    """Return the median of each group of `scoring`, excluding the fraction `alpha` farthest from its pivot."""
    rows, groups = scoring
    group_weights = np.bincount(groups, rows.weights, len(pivot_rows)).astype(np.float64)
    costs = problem.metric.compute_costs(rows.points, rows.points[pivot_rows], groups)
    retained_weights = trim_weights(group_weights, rows.weights is not None, alpha)
    quantiles = compute_group_quantiles(groups, costs, rows.weights, retained_weights)
    thresholds = GroupThresholds(quantiles.thresholds, quantiles.tie_fractions)
    weights = rows.apply_weights(_compute_retained_fractions(thresholds, groups, costs))
    return compute_medians(problem, WeightedRows(rows.points, weights), groups, initial_centers, _SCORING_RTOL)


def _compute_dataset_medians(
    problem: FitProblem, pivots: np.ndarray, alpha: float, initial_centers: np.ndarray
) -> np.ndarray:
    """Return the trimmed medians over all rows of the dataset."""
    sample = problem.sample
    score_block, thresholds = find_pivot_thresholds(problem, problem.dataset, problem.metric, pivots, alpha)
    compute_weights = partial(_compute_block_weights, score_block, thresholds)
    if not sample.is_complete:
        return compute_exact_medians(problem, initial_centers, compute_weights, is_weighted=True)
    weights = compute_weights(Block(sample.points, sample.groups, sample.row_numbers, sample.weights))
    return compute_medians(problem, WeightedRows(sample.points, weights), sample.groups, initial_centers)


def _compute_block_weights(score_block: ScoreFunction, thresholds: GroupThresholds, block: Block) -> np.ndarray:
    groups, costs = score_block(block)
    fractions = _compute_retained_fractions(thresholds, groups, costs)
    return WeightedRows(block.points, block.weights).apply_weights(fractions)


def _compute_retained_fractions(thresholds: GroupThresholds, groups: np.ndarray, costs: np.ndarray) -> np.ndarray:
    row_thresholds = np.append(thresholds.thresholds, -1).take(groups)  # -1 excludes the rows with no prediction
    fractions = (costs < row_thresholds).astype(np.float64)
    tied_rows = np.flatnonzero(costs == row_thresholds)
    fractions[tied_rows] = thresholds.tie_fractions[groups[tied_rows]]
    return fractions


def _estimate_stages(problem: FitProblem) -> Iterator[ResourceEstimate]:
    yield from estimate_pivot_threshold_stages(problem)
    if not problem.estimate_sample().is_complete:
        yield from estimate_exact_median_stages(problem, is_weighted=True)


METHOD = make_estimator_method(
    KMEDIAN_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=_estimate_stages,
    validate=lambda problem: resolve_alpha_grid(problem, NAME),
)
