"""Make a k-means `Method` honor `target_cluster_size`, `max_cluster_size` and `max_changed_fraction`.

1. Start from the centers of the method, or in a refresh from `init` and the predictions.
2. Train for balance (`balancing`).
3. Label every row (`search`), undo the changes that gain least (`changes`), and evict excess rows (`capacity`).
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.augmented import get_cost_scale
from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.method import DEFAULT_METHOD_NAME, LabelingSummary, Method, Solution
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.passes import INIT_NAME
from lakm_scale.algorithms.sizes.balancing import (
    BalancedCenters,
    balance_centers,
    move_centers_to_means,
    select_active_clusters,
)
from lakm_scale.algorithms.sizes.capacity import limit_sizes
from lakm_scale.algorithms.sizes.changes import count_excess_rows, limit_changes
from lakm_scale.algorithms.sizes.pages import Labeling, write_labels
from lakm_scale.algorithms.sizes.resources import (
    BALANCING_PHASE,
    LIMITING_PHASE,
    estimate_size_stages,
    get_client_bytes,
)
from lakm_scale.algorithms.sizes.sample import PredictedSample, draw_trusted_sample, select_skipped_clusters
from lakm_scale.algorithms.sizes.search import SearchOutcome, SearchRequest, get_predicted_sizes, label_rows
from lakm_scale.algorithms.sizes.validation import check_row_counts, check_size_parameters
from lakm_scale.dataset.label_output import LabelOutput
from lakm_scale.execution.resources import ResourceEstimate


class _Training(NamedTuple):
    """The centers before the rows are labeled."""

    solution: Solution  # without labels, and with the centers before balancing
    balanced: BalancedCenters
    seeds: Labeling | None = None  # labels at those earlier centers, if they are better than the predictions
    sample: PredictedSample | None = None  # present if the predictions were trusted
    exact_labeling: Labeling | None = None  # present if it is already that of the balanced centers


def add_size_limits(method: Method, config: FitConfig) -> Method:
    """Return `method`, extended if `config` has a limit or asks for a refresh."""
    has_limit = config.max_cluster_size is not None or config.max_changed_fraction is not None
    if not has_limit and (config.target_cluster_size is None or config.init is None):
        return method
    return copy.replace(
        method,
        validate=partial(_validate, method),
        fit=partial(_fit, method),
        estimate_resources=partial(_estimate_resources, method),
    )


def _is_refresh(method: Method, config: FitConfig) -> bool:
    """Return whether balancing starts from `init`, in place of `method`."""
    has_size = config.target_cluster_size is not None or config.max_cluster_size is not None
    method_options = (config.alpha_grid, config.eps, config.n_candidates, config.sample_size)
    is_default = method.name == DEFAULT_METHOD_NAME and config.refine and all(value is None for value in method_options)
    return has_size and is_default and config.init is not None


def _validate(method: Method, problem: FitProblem) -> None:
    check_size_parameters(problem, _is_refresh(method, problem.config))
    scan_options = problem.dataset.scan_options
    if scan_options is None or not scan_options.skip_invalid:  # otherwise the counts may be upper bounds
        check_row_counts(problem)
    method.validate(problem)


def _estimate_resources(method: Method, problem: FitProblem, compute_labels: bool) -> Iterator[ResourceEstimate]:
    is_refresh = _is_refresh(method, problem.config)
    if not is_refresh:
        yield from (stage for stage in method.estimate_resources(problem, False) if stage.name != "verify")
    yield from estimate_size_stages(problem, is_refresh, compute_labels)


def _fit(method: Method, problem: FitProblem, output: LabelOutput | None) -> Solution:
    check_row_counts(problem)
    context = problem.context
    solution = None if _is_refresh(method, problem.config) else method.fit(problem, None)
    with context.memory.reserve(get_client_bytes(problem)):
        with context.profile_phase(BALANCING_PHASE):
            training = _refresh_centers(problem) if solution is None else _balance_solution(problem, solution)
        balanced = training.balanced
        if output is None:
            return copy.replace(training.solution, centers=balanced.centers)
        centers, (labeling, recall) = _label_within_change_limit(problem, training)
        with context.profile_phase(LIMITING_PHASE):
            labeling = limit_sizes(problem, centers, labeling)
            write_labels(problem, labeling, output)
    cost_scale = get_cost_scale(problem.config.is_spherical)
    problem.recorder.record(f"{training.solution.initialization_name}, limited", labeling.cost, is_estimate=False)
    changed_counts = np.append(
        get_predicted_sizes(problem) - labeling.unchanged_sizes, problem.dataset.group_counts[-1]
    )
    return copy.replace(
        training.solution,
        centers=centers,
        labeling=LabelingSummary(cost_scale * labeling.cost, labeling.sizes, changed_counts, recall),
        candidates=problem.recorder.get_candidates(cost_scale),
        size_details={
            "displaced_rows": labeling.displaced_count,
            "retrained_clusters": int(balanced.is_active.sum()),
            "splits": balanced.split_count,
            "merges": balanced.merge_count,
        },
    )


def _balance_solution(problem: FitProblem, solution: Solution) -> _Training:
    centers = solution.centers
    all_clusters = np.ones(problem.n_clusters, bool)
    unchanged = BalancedCenters(centers, ~all_clusters)
    if problem.config.max_cluster_size is None or not problem.config.refine:
        return _Training(solution, unchanged)
    target_recall = problem.budget.sizes.training_recall
    with problem.context.profile_phase("assign"):
        labeling, recall = label_rows(
            problem, SearchRequest(centers=centers, is_searched=all_clusters, target_recall=target_recall)
        )
    if not count_excess_rows(problem, labeling.sizes):
        return _Training(solution, unchanged, labeling, exact_labeling=labeling if recall is None else None)
    return _Training(solution, balance_centers(problem, centers, labeling, all_clusters), labeling)


def _refresh_centers(problem: FitProblem) -> _Training:
    assert problem.config.init is not None
    has_center = ~np.isnan(problem.config.init[:, 0])
    init = problem.config.init.copy()
    init[has_center] = problem.project_centers(init[has_center])
    sample = draw_trusted_sample(problem, init)
    request = SearchRequest(
        centers=init,
        is_searched=has_center & (sample is None),
        target_recall=problem.budget.sizes.training_recall,
        computes_distances=False,
    )
    labeling, _ = label_rows(problem, request)
    # If no row is new, nothing tells where the data changed.
    is_partial = sample is not None and problem.dataset.group_counts[-1] > 0
    is_active = select_active_clusters(problem, init, labeling) if is_partial else np.ones(len(init), bool)
    balanced = balance_centers(problem, init, labeling, is_active)
    init[~has_center] = balanced.centers[~has_center]
    solution = Solution(
        centers=init, alpha=None, initialization_name=INIT_NAME, labeling=None, candidates=(), sample=None, init=init
    )
    return _Training(solution, balanced, labeling if sample is None else None, sample)


def _label_within_change_limit(problem: FitProblem, training: _Training) -> tuple[np.ndarray, SearchOutcome]:
    """Return the final centers and their labels. If the limit binds, centers follow the rows that it holds back."""
    balanced = training.balanced
    centers = balanced.centers
    outcome = _label_all_rows(problem, training, centers)
    with problem.context.profile_phase(LIMITING_PHASE):
        labeling = limit_changes(problem, outcome.labeling)
    if labeling is not outcome.labeling and problem.config.refine:
        is_active = balanced.is_active if training.sample is not None else np.ones(len(centers), bool)
        with problem.context.profile_phase(LIMITING_PHASE):
            centers = move_centers_to_means(problem, centers, labeling, is_active)
        outcome = _label_all_rows(problem, training._replace(exact_labeling=None), centers)
        with problem.context.profile_phase(LIMITING_PHASE):
            labeling = limit_changes(problem, outcome.labeling)
    return centers, outcome._replace(labeling=labeling)


def _label_all_rows(problem: FitProblem, training: _Training, centers: np.ndarray) -> SearchOutcome:
    if training.exact_labeling is not None:
        return SearchOutcome(training.exact_labeling, None)
    balanced = training.balanced
    with problem.context.profile_phase("assign"):
        skipped = None
        if training.sample is not None and balanced.penalties is None:
            neighbors = np.empty((len(centers), 0), int) if balanced.neighbors is None else balanced.neighbors
            skipped = select_skipped_clusters(problem, training.sample, centers, neighbors, balanced.is_active)
        request = SearchRequest(
            centers=centers,
            is_searched=np.ones(len(centers), bool) if skipped is None else ~skipped.mask,
            target_recall=problem.config.target_recall,
            previous=training.seeds,
            penalties=balanced.penalties,
        )
        labeling, recall = label_rows(problem, request)
    if skipped is not None:
        skipped_fraction = get_predicted_sizes(problem)[skipped.mask].sum() / labeling.sizes.sum()
        recall = float(skipped_fraction * skipped.recall + (1 - skipped_fraction) * (1.0 if recall is None else recall))
    return SearchOutcome(labeling, recall)
