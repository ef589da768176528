"""Draw one row of each predicted cluster, its pivot, and select the rows nearest to it."""

from functools import partial

import numpy as np

from lakm_scale.algorithms.common.retained_weights import compute_retained_weights
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.quantiles import (
    GroupThresholds,
    ScoreFunction,
    estimate_quantile_resources,
    find_group_thresholds,
)
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.distances.metrics import Metric
from lakm_scale.kernels.statistics.quickselect import argsort_by_group, rank_within_groups


class GroupedWeightedSampler:
    """Draws rows of each group with replacement, in proportion to their weights.

    Parameters
    ----------
    groups : int32 array of shape (n_rows,)
    weights : float64 array of shape (n_rows,)
        All positive.
    n_groups : int

    Attributes
    ----------
    order, bounds : int arrays
        The rows of group `g` are `order[bounds[g] : bounds[g + 1]]`.
    """

    def __init__(self, groups: np.ndarray, weights: np.ndarray, n_groups: int) -> None:
        self.order, self.bounds = argsort_by_group(groups, n_groups)
        probabilities = weights[self.order] / np.bincount(groups, weights)[groups[self.order]]
        self._cumulative_probabilities = np.append(0, np.cumsum(probabilities))

    def draw_positions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return (n_groups, count) indices into `order`. A group without rows gets those of another group."""
        n_groups = len(self.bounds) - 1
        draws = self._cumulative_probabilities[self.bounds[:-1], None] + rng.random((n_groups, count))
        return np.minimum(np.searchsorted(self._cumulative_probabilities, draws, "right"), self.bounds[1:, None]) - 1

    def draw_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Return the (n_groups,) index of one row of each group."""
        return self.order[self.draw_positions(rng, 1)[:, 0]]


def select_scoring_rows(problem: FitProblem, sample: StratifiedSample) -> np.ndarray:
    """Return the indices of the first rows of each predicted cluster in `sample`, sorted by cluster."""
    order, ranks = rank_within_groups(sample.groups, sample.n_groups)
    return order[ranks < (problem.config.sample_size or problem.budget.sampling.scoring_rows_per_group)]


def find_pivot_thresholds(
    problem: FitProblem, dataset: Dataset, metric: Metric, pivots: np.ndarray, trimmed_fraction: float
) -> tuple[ScoreFunction, GroupThresholds]:
    """Find the cost threshold of each predicted cluster that excludes the `trimmed_fraction` farthest from its pivot.

    `pivots` has shape (n_groups, n_features). Returns the function that computes those costs, and the thresholds.
    """
    padded_pivots = np.concatenate([pivots, pivots[:1]])  # the extra row is for rows without a prediction
    if padded_pivots.itemsize > 1:
        padded_pivots = padded_pivots.astype(np.float64)
    score_block = partial(_compute_pivot_costs, metric, padded_pivots)
    retained_weights = compute_retained_weights(dataset, trimmed_fraction)
    thresholds = find_group_thresholds(
        problem.context, dataset, score_block, retained_weights, dataset.group_weights[:-1], problem.sample
    )
    return score_block, thresholds


def estimate_pivot_threshold_stages(problem: FitProblem) -> list[ResourceEstimate]:
    """Estimate `find_pivot_thresholds` on `problem.dataset`. It needs no pass if the sample has every row."""
    sample = problem.estimate_sample()
    if sample.is_complete:
        return []
    dataset = problem.dataset
    return [estimate_quantile_resources(problem.context, dataset, dataset.n_groups, sample.expected_rows)]


def _compute_pivot_costs(metric: Metric, pivots: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
    return block.groups, metric.compute_costs(block.points, pivots, block.groups)
