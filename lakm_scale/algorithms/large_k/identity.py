"""Keep cluster identity: number the trained clusters by their overlap with the predicted ones."""

from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.label_matching import compute_overlaps
from lakm_scale.algorithms.large_k.cells import Cell, CellTable, StoredArray, TrainingSet
from lakm_scale.algorithms.large_k.state import TrainingState
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.execution.reduction import Reduction

type _Overlaps = tuple[np.ndarray, ...]  # the result of `compute_overlaps`: expected clusters, actual ones, weights

_OVERLAPS_PER_CLUSTER = 3  # that are kept for each trained cluster; a smaller one is hardly ever matched


class ClusterMatching(NamedTuple):
    order: np.ndarray  # a permutation: for each predicted cluster, the trained cluster that gets its label
    matched_weight: float  # of the rows whose cluster is then the predicted one


def match_clusters(
    problem: FitProblem, training_set: TrainingSet, state: TrainingState, task_bytes: int
) -> ClusterMatching:
    """Match the clusters of `state` with the predicted clusters.

    Pairs are matched in order of their overlap. A frozen cluster keeps its index, as does any other if that is free.
    """
    n_clusters = problem.n_clusters
    reduction = Reduction(
        partial(_count_overlaps, n_clusters), partial(_merge_overlaps, n_clusters), work_bytes=task_bytes
    )
    all_expected, all_actual, overlaps = training_set.run(problem.context, reduction, state.choices)
    ranking = np.lexsort((all_expected != all_actual, -overlaps))
    expected = all_expected[ranking]
    actual = all_actual[ranking]
    order = np.where(state.is_frozen, np.arange(n_clusters), -1)
    is_taken = state.is_frozen.copy()
    while (is_open := (order[expected] < 0) & ~is_taken[actual]).any():
        expected = expected[is_open]
        actual = actual[is_open]
        matched = np.intersect1d(np.unique(expected, return_index=True)[1], np.unique(actual, return_index=True)[1])
        order[expected[matched]] = actual[matched]
        is_taken[actual[matched]] = True
    unchanged = np.flatnonzero((order < 0) & ~is_taken)
    order[unchanged] = unchanged
    is_taken[unchanged] = True
    order[order < 0] = np.flatnonzero(~is_taken)
    return ClusterMatching(order, float(overlaps[order[all_expected] == all_actual].sum()))


def _count_overlaps(n_clusters: int, table: CellTable, cell: Cell, choices: StoredArray) -> _Overlaps:
    groups = table.read_column(cell, "groups")
    is_predicted = groups < n_clusters
    weights = table.read_column(cell, "weights")[is_predicted]
    return _keep_largest(compute_overlaps(groups[is_predicted], choices[:][is_predicted, 0], weights, n_clusters))


def _merge_overlaps(n_clusters: int, left: _Overlaps, right: _Overlaps) -> _Overlaps:
    expected, actual, weights = map(np.concatenate, zip(left, right, strict=True))
    return _keep_largest(compute_overlaps(expected, actual, weights, n_clusters))


def _keep_largest(overlaps: _Overlaps) -> _Overlaps:
    _, actual, weights = overlaps
    order = np.lexsort((-weights, actual))
    ranks = np.arange(len(order)) - np.searchsorted(actual[order], actual[order])
    return tuple(column[order[ranks < _OVERLAPS_PER_CLUSTER]] for column in overlaps)
