"""Decide on a small sample whether a refresh can trust the predictions, and which of them it need not search."""

from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import draw_sample

_SEARCH_TASK_ROWS = 512
_MARGIN_STANDARD_ERRORS = 1.0  # by which the recall of the skipped sample rows exceeds `target_recall`


class PredictedSample(NamedTuple):
    """Random rows that have a prediction."""

    points: np.ndarray  # (n_rows, n_features)
    predictions: np.ndarray  # (n_rows,) int32

    def find_agreement(self, problem: FitProblem, centers: np.ndarray) -> np.ndarray:
        """Return the (n_rows,) mask of the rows that are predicted their nearest center. NaN centers are omitted."""
        indices = np.flatnonzero(~np.isnan(centers[:, 0]))
        index = problem.metric.make_index(centers[indices], self.points.dtype, len(self.points))
        tasks = np.array_split(self.points, -(-len(self.points) // _SEARCH_TASK_ROWS))
        labels = np.concatenate(problem.map_tasks(lambda points: index.search(points).labels, tasks))
        return indices[labels] == self.predictions


class SkippedClusters(NamedTuple):
    """The predicted clusters whose rows keep their labels without a search."""

    mask: np.ndarray  # (n_clusters,) bool
    recall: float  # of their sampled rows


def count_sample_rows(problem: FitProblem) -> int:
    budget = problem.budget.sizes
    row_bytes = problem.dataset.n_features * problem.dataset.dtype.itemsize
    return max(min(budget.sample_rows, budget.sample_bytes // row_bytes), 1)


def draw_trusted_sample(problem: FitProblem, centers: np.ndarray) -> PredictedSample | None:
    """Return a sample of the predicted rows, or None unless they are mostly predicted their nearest of `centers`."""
    dataset = problem.dataset
    if dataset.n_groups != problem.n_clusters or not dataset.group_counts[:-1].any():
        return None
    rows = draw_sample(problem.context, dataset, count_sample_rows(problem), 0, problem.rng)
    is_predicted = np.append(~np.isnan(centers[:, 0]), False)[rows.groups]
    if not is_predicted.any():
        return None
    sample = PredictedSample(rows.points[is_predicted], rows.groups[is_predicted])
    return sample if sample.find_agreement(problem, centers).mean() >= problem.budget.sizes.min_agreement else None


def select_skipped_clusters(
    problem: FitProblem, sample: PredictedSample, centers: np.ndarray, neighbors: np.ndarray, has_moved: np.ndarray
) -> SkippedClusters | None:
    """Return the most clusters, farthest from a moved center first, whose predictions reach `target_recall`.

    `neighbors` lists the nearest centers of each, nearest first, and `has_moved` is an (n_clusters,) mask.
    """
    target_recall = problem.config.target_recall
    if target_recall is None or target_recall == 1:
        return None
    is_near_moved = np.column_stack([has_moved, has_moved[neighbors], np.ones(len(centers), bool)])
    levels = is_near_moved.argmax(axis=1)
    is_unmoved = ~has_moved[sample.predictions]
    if not is_unmoved.any():
        return None
    sample = PredictedSample(sample.points[is_unmoved], sample.predictions[is_unmoved])
    is_exact = sample.find_agreement(problem, centers)
    row_levels = levels[sample.predictions]
    for level in np.unique(row_levels):
        outcomes = is_exact[row_levels >= level]
        margin = _MARGIN_STANDARD_ERRORS * np.sqrt(target_recall * (1 - target_recall) / len(outcomes))
        if outcomes.mean() >= target_recall + margin:
            return SkippedClusters(levels >= level, float(outcomes.mean()))
    return None
