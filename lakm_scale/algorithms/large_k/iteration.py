"""One iteration: each task searches short candidate lists for the rows of a cell, moves rows, and reports its means."""

import copy
from dataclasses import dataclass
from functools import partial

import numpy as np

from lakm_scale.algorithms.large_k.budget import LargeKBudget
from lakm_scale.algorithms.large_k.cells import Cell, CellTable, StoredArray, TrainingSet, store_array
from lakm_scale.algorithms.large_k.state import TrainingState, make_state, scale_to_length
from lakm_scale.algorithms.large_k.statistics import (
    ClusterStatistics,
    make_statistics,
    merge_statistics,
    number_locally,
)
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.candidates.neighbors import find_center_neighbors
from lakm_scale.kernels.assignment.candidates.searcher import CandidateGroups, CandidateSearcher
from lakm_scale.kernels.rows.grouping import HASH_RANGE
from lakm_scale.kernels.statistics.quickselect import argsort_by_group
from lakm_scale.kernels.training.bisection import summarize_clusters
from lakm_scale.kernels.training.candidate_lists import build_candidate_lists
from lakm_scale.kernels.training.row_moves import move_rows

_CLUSTERS_PER_SPLIT = 3  # a swap involves three clusters, so more proposals cannot be used
_FROZEN_WEIGHT_FACTOR = 1e6  # times the total weight, so that no row moves a frozen center


@dataclass(frozen=True)
class _Iteration:
    """What every task of an iteration needs. The arrays are those of `TrainingState`."""

    centers: np.ndarray  # the means, or under the cosine metric their directions at the length `CellTable.row_norm`
    searcher: CandidateSearcher
    weights: np.ndarray
    penalties: np.ndarray
    neighbors: np.ndarray
    redirects: np.ndarray  # with a last entry of -1, so that -1 maps to itself
    siblings: np.ndarray
    is_provisional: bool
    budget: LargeKBudget
    split_seed: int | None
    max_splits: int
    directory: str | None


def update_neighbors(problem: FitProblem, state: TrainingState) -> TrainingState:
    """Return `state` with the nearest centers of each center, as they are now."""
    centers = scale_to_length(state.means, 1) if problem.config.is_spherical else state.means
    neighbors = find_center_neighbors(centers, problem.budget.large_k.n_neighbors, problem.map_tasks).labels
    own_indices = np.arange(len(centers), dtype=np.int32)[:, None]
    return copy.replace(state, neighbors=np.where(neighbors < 0, own_indices, neighbors))


def run_iteration(
    problem: FitProblem,
    training_set: TrainingSet,
    state: TrainingState,
    task_bytes: int,
    proposes_splits: bool = True,
    penalties: np.ndarray | None = None,
) -> TrainingState:
    """Reassign every training row among the centers near its own, and return the new clusters.

    Parameters
    ----------
    state : TrainingState
        With `neighbors`.
    task_bytes : int
        The result of `get_cell_task_bytes`.
    proposes_splits : bool
        Whether to fill `splits` of the result, for `plan_swaps`.
    penalties : (n_clusters,) float64 array, optional
        Added to a row's squared distance to each center when it chooses among its own and its two nearest.
    """
    assert state.neighbors is not None
    table = training_set.table
    is_spherical = problem.config.is_spherical
    budget = problem.budget.large_k
    rows_per_cluster = training_set.cell_sizes.sum() / problem.n_clusters
    momentum = float(np.interp(rows_per_cluster, budget.momentum_rows_per_cluster, [0, budget.momentum]))
    centers = state.means
    if state.shifts is not None and momentum:
        centers = state.shifts
        centers *= momentum
        centers += state.means
    if is_spherical:
        centers = scale_to_length(centers, table.row_norm)
    iteration = _Iteration(
        centers=centers,
        searcher=CandidateSearcher(centers, table.point_dtype),
        weights=np.where(state.is_frozen, _FROZEN_WEIGHT_FACTOR * state.weights.sum(), state.weights),
        penalties=np.zeros(len(centers)) if penalties is None else penalties,
        neighbors=state.neighbors,
        redirects=np.append(state.redirects, np.int32(-1)),
        siblings=state.siblings,
        is_provisional=state.is_provisional,
        budget=budget,
        split_seed=int(problem.rng.integers(HASH_RANGE)) if proposes_splits else None,
        max_splits=-(-len(centers) // _CLUSTERS_PER_SPLIT) if proposes_splits else 0,
        directory=training_set.make_directory(problem.context, "choices"),
    )
    reduction = Reduction(
        partial(_iterate_on_cell, iteration), partial(merge_statistics, iteration.max_splits), work_bytes=task_bytes
    )
    statistics = training_set.run(problem.context, reduction, state.choices)
    return make_state(
        statistics, state.means, state.is_frozen, state.neighbors, is_spherical, keeps_shifts=momentum > 0
    )


def _iterate_on_cell(
    iteration: _Iteration, table: CellTable, cell: Cell, stored_choices: StoredArray
) -> ClusterStatistics:
    budget = iteration.budget
    n_clusters = len(iteration.centers)
    points, scales, weights = (table.read_column(cell, name) for name in ("points", "scales", "weights"))
    choices = iteration.redirects[stored_choices[:]]
    previous = choices[:, 0].copy()
    order, _ = argsort_by_group(previous, n_clusters)
    n_candidates = int(np.interp(n_clusters, budget.candidate_cluster_counts, budget.n_candidates))
    lists = build_candidate_lists(
        choices.take(order, axis=0), iteration.neighbors, iteration.siblings, budget.min_group_rows, n_candidates
    )
    offsets = lists.center_offsets
    groups = CandidateGroups(order, lists.row_offsets, lists.centers, offsets[:-1], offsets[1:])
    nearest = iteration.searcher.find_nearest(points, groups, n_centers=2).labels

    # The half of a split cluster that a row belongs to is not stored, so it starts at its nearest center.
    labels = np.where((iteration.siblings[previous] >= 0) | iteration.is_provisional, nearest[:, 0], previous)[:, None]
    clusters, shortlists = number_locally(np.hstack([labels, np.where(nearest == labels, -1, nearest)]), n_clusters)
    centers = iteration.centers[clusters]
    centers /= table.row_norm
    center_weights = np.maximum(iteration.weights[clusters], np.bincount(shortlists[:, 0], weights, len(clusters)))
    penalties = iteration.penalties[clusters]
    margins = np.empty(len(order))
    move = partial(move_rows, points, scales, weights, shortlists, centers, center_weights, penalties, margins)
    move(order)
    relative_margins = (margins / weights)[order]
    rank = int(budget.boundary_fraction * len(order))
    boundary_rows = order[relative_margins <= np.partition(relative_margins, rank)[rank]]
    for _ in range(budget.move_rounds - 1):
        move(boundary_rows)

    local_labels = shortlists[:, 0].copy()
    summary = summarize_clusters(
        points, scales, weights, local_labels, len(clusters), table.dtype, iteration.split_seed
    )
    new_choices = np.append(clusters, np.int32(-1))[shortlists[:, :2]]
    return make_statistics(
        clusters,
        summary,
        np.bincount(local_labels, margins, len(clusters)),
        store_array(iteration.directory, str(cell.number), new_choices),
        iteration.max_splits,
    )
