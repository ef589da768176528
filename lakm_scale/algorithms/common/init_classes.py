"""Reconcile the classes of `init` with those of the dataset.

A class that `init` lacks gets a center. The center of a class that the dataset lacks is excluded from the search:
minimizing the cost would reuse it to split another class, and give those rows the absent class's label.
"""

import copy

import numpy as np

from lakm_scale.algorithms.common.label_means import compute_label_means
from lakm_scale.algorithms.common.weighted_rows import assign_rows
from lakm_scale.algorithms.problem import FitProblem


def complete_init(problem: FitProblem) -> FitProblem:
    """Return `problem` with `init` projected, and each NaN row replaced by the sample mean of its class."""
    init = problem.config.init
    if init is None:
        return problem
    is_new = np.isnan(init[:, 0])
    if is_new.any():
        sample_dataset = problem.sample.to_dataset()
        has_rows = sample_dataset.group_weights[:-1] > 0
        replacements = np.where(has_rows[:, None], compute_label_means(problem, sample_dataset), init[~is_new][0])
        init = np.where(is_new[:, None], replacements, init)
    return problem.with_config(init=problem.project_centers(init))


def find_present_classes(problem: FitProblem) -> np.ndarray:
    """Return an (n_clusters,) mask of the classes that are predicted for a row or nearest to an unlabeled one."""
    init = problem.config.init
    assert init is not None
    is_present = problem.dataset.group_weights[:-1] > 0
    unlabeled_weight = problem.dataset.group_weights[-1]
    if unlabeled_weight and not is_present.all():
        budget = problem.budget.sampling
        n_rows = max(budget.matching_rows_per_cluster * problem.n_clusters, budget.min_presence_rows)
        sample = problem.sample.take_prefix(n_rows)
        unlabeled_points = sample.points[sample.groups == sample.n_groups]
        if len(unlabeled_points):
            is_present[assign_rows(problem, unlabeled_points, init).labels] = True
    return is_present


def restrict_problem(problem: FitProblem, is_present: np.ndarray) -> FitProblem:
    """Return a problem with the same rows and sample, but only the clusters of the (n_clusters,) mask `is_present`."""
    dataset = problem.dataset
    init = problem.config.init
    assert init is not None and dataset.scan_options is not None
    n_present = int(is_present.sum())
    is_retained = np.append(is_present, True)  # the last group holds the unlabeled rows
    new_group = np.where(is_retained, np.cumsum(is_retained) - 1, n_present).astype(np.int32)
    restricted_dataset = copy.replace(
        dataset,
        scan_options=copy.replace(dataset.scan_options, group_of_code=new_group[dataset.scan_options.group_of_code]),
        group_counts=np.bincount(new_group, dataset.group_counts),
        group_weights=dataset.group_weights[is_retained],
    )
    return copy.replace(
        problem,
        dataset=restricted_dataset,
        config=copy.replace(problem.config, n_clusters=n_present, init=init[is_present]),
        drawn_sample=copy.replace(problem.sample, groups=new_group[problem.sample.groups], n_groups=n_present),
    )
