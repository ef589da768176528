"""The pass that computes the mean of each predicted cluster."""

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.group_sums import sum_groups


def compute_label_means(problem: FitProblem, dataset: Dataset) -> np.ndarray:
    """Return the (n_groups, n_features) float64 means of `dataset` by predicted cluster; 0 for an empty one."""
    totals = sum_groups(problem.context, dataset)
    weights = totals.total_weights[:-1, None]  # the last group holds the unlabeled rows
    means = totals.sums[:-1]
    return np.divide(means, weights, out=means, where=weights > 0)
