"""Fast-Filtering: Algorithm 3 of "New Algorithms for the Learning-Augmented k-means Problem".

The pivot of a predicted cluster is the best of a few drawn rows, and its center is the mean of the fraction 1 - alpha
of its rows nearest to the pivot. Every alpha is tried on the sample. Only the selected one reads the dataset: one
pass finds each cluster's distance threshold, and one sums the rows within it.
"""

from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.model_selection import CenterGetter, select_best_alpha
from lakm_scale.algorithms.common.pivots import (
    GroupedWeightedSampler,
    estimate_pivot_threshold_stages,
    find_pivot_thresholds,
    select_scoring_rows,
)
from lakm_scale.algorithms.common.retained_weights import compute_retained_weights
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.passes import run_pass
from lakm_scale.dataset.quantiles import GroupThresholds, ScoreFunction
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.sums import ClusterSums, SumAccumulator
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN
from lakm_scale.kernels.distances.row_distances import compute_assigned_costs
from lakm_scale.kernels.statistics.quickselect import compute_group_quantiles

NAME = "fast-filtering"
DEFAULT_EPS = 0.3
FAILURE_ODDS = 100  # one fit in this many may draw only wrong rows for some cluster
MAX_CANDIDATES = 200  # for each cluster; it bounds the work at a large alpha
_MIN_CANDIDATES = 10  # the paper's R1
_MIN_ALPHA = 0.01  # for the candidate count, which takes the logarithm of alpha
_MAX_SCORE_TRIMMED_FRACTION = 0.5  # the paper's formula would trim every scoring row from alpha 0.44
_QUANTILE_VALUES_PER_ROW = 128  # selecting a row by quantile costs as much as this many of its values


class _ScoredPivots(NamedTuple):
    """Both arrays have shape (n_alphas, n_groups)."""

    row_indices: np.ndarray
    scores: np.ndarray


def get_alpha_grid(problem: FitProblem) -> np.ndarray:
    return resolve_alpha_grid(problem, NAME)


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    with problem.context.profile_phase(NAME):
        pivots, alpha = search_alpha_grid(problem, problem.sample, get_alpha_grid(problem))
        return CenterEstimate(compute_trimmed_means(problem, problem.dataset, pivots, alpha), alpha)


def estimate_stages(name: str, problem: FitProblem) -> list[ResourceEstimate]:
    """Estimate `compute_trimmed_means` on `problem.dataset`, as a stage of the method `name`."""
    dataset = problem.dataset
    return [*estimate_pivot_threshold_stages(problem), dataset.estimate_pass(name, 2 * _get_center_bytes(dataset))]


def search_alpha_grid(problem: FitProblem, sample: StratifiedSample, alphas: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (n_groups, n_features) pivots and the value of `alphas` whose centers cost least on `sample`."""
    sufficient_count = np.log(FAILURE_ODDS * sample.n_groups) / -np.log(max(alphas[-1], _MIN_ALPHA))
    default_count = max(_MIN_CANDIDATES, int(np.ceil(min(sufficient_count, MAX_CANDIDATES))))
    eps = problem.config.eps or DEFAULT_EPS
    score_trimmed_fractions = np.minimum((2 + eps) * alphas, _MAX_SCORE_TRIMMED_FRACTION)
    pivot_rows = select_pivots(problem, sample, problem.config.n_candidates or default_count, score_trimmed_fractions)
    get_centers = make_sample_estimator(problem, sample, pivot_rows, alphas)
    best_index = select_best_alpha(problem, NAME, alphas, get_centers, sample)
    return sample.points[pivot_rows[best_index]], float(alphas[best_index])


def select_pivots(
    problem: FitProblem, sample: StratifiedSample, n_candidates: int, trimmed_fractions: np.ndarray
) -> np.ndarray:
    """Draw `n_candidates` rows of each cluster, and return the (n_alphas, n_groups) indices in `sample` of the best.

    A candidate's score is the sum of its squared distances to the scoring rows, without the farthest fraction. There
    is one score for each of the ascending (n_alphas,) `trimmed_fractions`.
    """
    sampler = GroupedWeightedSampler(sample.groups, sample.sampling_weights, sample.n_groups)
    scoring = sample.take(select_scoring_rows(problem, sample))
    # In ascending order, each quantile search continues from the previous one.
    retained_weights = compute_retained_weights(scoring.to_dataset(), trimmed_fractions[::-1, None])

    def score_candidate(rng: np.random.Generator) -> _ScoredPivots:
        row_indices = sampler.draw_rows(rng)
        costs = compute_assigned_costs(scoring.points, sample.points[row_indices], scoring.groups)
        scores = compute_group_quantiles(scoring.groups, costs, scoring.weights, retained_weights).sums[::-1]
        return _ScoredPivots(np.broadcast_to(row_indices, scores.shape), scores)

    rngs = problem.rng.spawn(n_candidates)
    if scoring.points.size + _QUANTILE_VALUES_PER_ROW * len(scoring) < problem.budget.work.min_pivot_task_values:
        return reduce(_select_lower_scores, map(score_candidate, rngs)).row_indices
    return problem.context.run(Reduction(score_candidate, _select_lower_scores, is_local=True), rngs).row_indices


def make_sample_estimator(
    problem: FitProblem, sample: StratifiedSample, pivot_rows: np.ndarray, trimmed_fractions: np.ndarray
) -> CenterGetter:
    """Return a cached function from an alpha's index to its trimmed means on `sample`.

    `pivot_rows` is the result of `select_pivots`, and `trimmed_fractions` has shape (n_alphas,).
    """
    dataset = sample.to_dataset()

    @lru_cache(problem.budget.work.center_cache_bytes // _get_center_bytes(dataset))
    def get_centers(index: int) -> np.ndarray:
        return compute_trimmed_means(problem, dataset, sample.points[pivot_rows[index]], trimmed_fractions[index])

    return get_centers


def compute_trimmed_means(
    problem: FitProblem, dataset: Dataset, pivots: np.ndarray, trimmed_fraction: float
) -> np.ndarray:
    """Return the exact mean of each predicted cluster without the `trimmed_fraction` farthest from its pivot.

    `pivots` and the float64 result have shape (n_groups, n_features). Rows at the threshold are retained equally.
    """
    score_block, selection = find_pivot_thresholds(problem, dataset, SQUARED_EUCLIDEAN, pivots, trimmed_fraction)
    sum_partition = partial(_sum_by_threshold, score_block, selection, dataset.n_features)
    reduction = Reduction(sum_partition, ClusterSums.merge, state_bytes=2 * _get_center_bytes(dataset))
    totals = run_pass(problem.context, dataset, reduction)
    inner_sums, tied_sums = np.split(totals.sums[:-1], 2)
    inner_weights, tied_weights = np.split(totals.total_weights[:-1], 2)
    retained_sums = inner_sums + selection.tie_fractions[:, None] * tied_sums
    retained_weights = inner_weights + selection.tie_fractions * tied_weights
    return ClusterSums(retained_sums, retained_weights, 0.0).compute_means(pivots.astype(np.float64))


def _get_center_bytes(dataset: Dataset) -> int:
    """Return the size of one float64 row for each predicted cluster."""
    return 8 * dataset.n_groups * dataset.n_features


def _select_lower_scores(left: _ScoredPivots, right: _ScoredPivots) -> _ScoredPivots:
    row_indices = np.where(right.scores < left.scores, right.row_indices, left.row_indices)
    return _ScoredPivots(row_indices, np.minimum(left.scores, right.scores))


def _sum_by_threshold(
    score_block: ScoreFunction, selection: GroupThresholds, n_features: int, blocks: BlockIterator
) -> ClusterSums:
    """Sum into `n_groups` bins of rows below their threshold, `n_groups` bins of rows at it, and one of all others."""
    n_groups = len(selection.thresholds)
    thresholds = np.append(selection.thresholds, -1)  # rows without a prediction exceed theirs
    accumulator = SumAccumulator(np.zeros((2 * n_groups + 1, n_features)))
    for block in blocks:
        groups, costs = score_block(block)
        row_thresholds = thresholds.take(groups)
        bins = np.where(costs > row_thresholds, np.int32(2 * n_groups), groups)
        bins[costs == row_thresholds] += n_groups
        accumulator.add(block.points, bins, block.weights)
    return accumulator.get_totals()


METHOD = make_estimator_method(
    KMEANS_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=partial(estimate_stages, NAME),
    validate=get_alpha_grid,
)
