"""Move centers to oversized clusters: unused ones by bisecting k-means, and others by merging their own clusters."""

import operator
from functools import partial

import numpy as np

from lakm_scale.algorithms.large_k.cells import Cell, CellTable, StoredArray, store_array
from lakm_scale.algorithms.large_k.state import TrainingState, make_state
from lakm_scale.algorithms.large_k.statistics import (
    ClusterStatistics,
    Splits,
    make_statistics,
    merge_statistics,
    number_locally,
)
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.gathering import ClusterRows
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.rows.grouping import HASH_RANGE
from lakm_scale.kernels.training.bisection import bisect_clusters, summarize_clusters
from lakm_scale.kernels.training.vectors import convert_rows


def apportion_centers(sizes: np.ndarray, n_centers: int) -> np.ndarray:
    """Return how many of `n_centers` more centers each cluster gets, so that the largest part is smallest (D'Hondt)."""
    counts = np.zeros(len(sizes), np.int64)
    if n_centers:
        # No part ends smaller than the mean would be if only the largest clusters were split.
        largest = np.argsort(-sizes, kind="stable")[:n_centers]
        max_counts = sizes[largest] * (n_centers + len(largest)) // sizes[largest].sum() + 1
        clusters = np.repeat(largest, max_counts)
        divisors = np.arange(1, len(clusters) + 1) - np.repeat(max_counts.cumsum() - max_counts, max_counts)
        counts += np.bincount(
            clusters[np.argsort(-sizes[clusters] / divisors, kind="stable")[:n_centers]], None, len(sizes)
        )
    return counts


def start_training(
    problem: FitProblem,
    rows: ClusterRows,
    centers: np.ndarray,
    is_active: np.ndarray,
    empty_clusters: np.ndarray,
    split_counts: np.ndarray,
) -> TrainingState:
    """Return the means of `rows`, after each cluster is split `split_counts` times to fill `empty_clusters`."""
    training_set = rows.training_set
    is_split = split_counts > 0
    group_counts = np.bincount(rows.group_of_cluster[is_split], split_counts[is_split], rows.group_of_cluster.max() + 1)
    cell_counts = (group_counts / np.maximum(np.bincount(rows.cell_groups, None, len(group_counts)), 1))[
        rows.cell_groups
    ]
    new_by_cell = np.split(empty_clusters, np.rint(cell_counts.cumsum()).astype(int))[:-1]
    start_cell = partial(
        _start_cell,
        problem.n_clusters,
        int(problem.rng.integers(HASH_RANGE)),
        training_set.make_directory(problem.context, "choices"),
    )
    reduction = Reduction(start_cell, partial(merge_statistics, 0), work_bytes=rows.task_bytes)
    statistics = training_set.run(problem.context, reduction, new_by_cell)
    working_centers = centers.astype(training_set.table.dtype)
    working_centers[np.isnan(centers[:, 0])] = statistics.means[0]
    return make_state(statistics, working_centers, ~is_active, None, problem.config.is_spherical)


def _start_cell(
    n_clusters: int, seed: int, directory: str | None, table: CellTable, cell: Cell, new_clusters: np.ndarray
) -> ClusterStatistics:
    points, weights, labels = (table.read_column(cell, name) for name in ("points", "weights", "groups"))
    if len(new_clusters):
        clusters, labels = number_locally(labels, n_clusters)
        vectors = convert_rows(points, None, table.dtype)
        labels = bisect_clusters(vectors, weights, labels, len(clusters), len(new_clusters), seed, by_size=True)
        labels = np.concatenate([clusters, new_clusters]).astype(np.int32)[labels]
        del vectors
    clusters, local_labels = number_locally(labels, n_clusters)
    summary = summarize_clusters(points, None, weights, local_labels, len(clusters), table.dtype)
    choices = store_array(directory, str(cell.number), np.stack([labels, np.full_like(labels, -1)], axis=1))
    return make_statistics(clusters, summary, np.full(len(clusters), np.inf), choices)


def propose_splits(problem: FitProblem, rows: ClusterRows, state: TrainingState, is_selected: np.ndarray) -> Splits:
    """Return a split of the rows that each cell has of each cluster in the mask `is_selected`, if they are distinct."""
    propose = partial(_propose_in_cell, is_selected, int(problem.rng.integers(HASH_RANGE)))
    reduction = Reduction(propose, _keep_best_splits, work_bytes=rows.task_bytes)
    return rows.training_set.run(problem.context, reduction, state.choices)


def _propose_in_cell(is_selected: np.ndarray, seed: int, table: CellTable, cell: Cell, choices: StoredArray) -> Splits:
    labels = choices[:][:, 0]
    n_clusters = len(is_selected)
    clusters, labels = number_locally(np.where(is_selected[labels], labels, n_clusters), n_clusters + 1)
    clusters = clusters[clusters < n_clusters]
    points, weights = (table.read_column(cell, name) for name in ("points", "weights"))
    summary = summarize_clusters(points, None, weights, labels, len(clusters), table.dtype, seed)
    splits = Splits(clusters, summary.split_gains, summary.split_weights, summary.split_means)
    return splits.take(np.flatnonzero(splits.gains > 0))


def _keep_best_splits(left: Splits, right: Splits) -> Splits:
    """Keep the split of each cluster that separates the most weight."""
    splits = Splits._make(map(np.concatenate, zip(left, right, strict=True)))
    order = np.argsort(-splits.weights, kind="stable")
    return splits.take(order[np.unique(splits.clusters[order], return_index=True)[1]])


def count_training_rows(problem: FitProblem, rows: ClusterRows, state: TrainingState) -> np.ndarray:
    """Return the (n_clusters,) float64 input rows that the training rows of each cluster represent."""
    if not problem.dataset.is_weighted:
        return state.weights
    reduction = Reduction(
        partial(_count_in_cell, rows.rates), operator.add, state_bytes=rows.rates.nbytes, work_bytes=rows.task_bytes
    )
    return rows.training_set.run(problem.context, reduction, state.choices)


def _count_in_cell(rates: np.ndarray, table: CellTable, cell: Cell, choices: StoredArray) -> np.ndarray:
    return np.bincount(choices[:][:, 0], 1 / rates[table.read_column(cell, "groups")], len(rates))
