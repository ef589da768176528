"""What a task reports about its cells. It is sparse: only the clusters that have rows there appear."""

from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.large_k.cells import StoredArray
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.kernels.training.bisection import ClusterSummary
from lakm_scale.kernels.training.merges import add_means

_CLUSTERS_PER_BOUNDARY_SPLIT = 16  # most clusters have too few rows beyond a cell boundary to be split there


class Splits(NamedTuple):
    """Proposals to give some rows of a cluster a center of their own. A cluster may have one from each cell."""

    clusters: np.ndarray  # (n_splits,) int
    gains: np.ndarray  # (n_splits,) float64 cost that the split saves
    weights: np.ndarray  # (n_splits,) float64 weight of those rows
    means: np.ndarray  # (n_splits, n_features) their mean

    def take(self, indices: np.ndarray) -> Splits:
        return Splits._make(column[indices] for column in self)


class ClusterStatistics(NamedTuple):
    """The clusters of the rows of consecutive cells."""

    clusters: np.ndarray  # (n_used,) ascending int indices
    weights: np.ndarray  # (n_used,) positive float64
    means: np.ndarray  # (n_used, n_features) in the working dtype
    removal_costs: np.ndarray  # (n_used,) float64 cost of moving every row to its second center
    cost: float  # of all rows at `means`
    splits: Splits
    choices: list[StoredArray]  # for each cell, the (n_rows, 2) int32 cluster and second center of each row, or -1


register_record_types({"cluster_splits": Splits, "cluster_statistics": ClusterStatistics})


def make_statistics(
    clusters: np.ndarray, summary: ClusterSummary, removal_costs: np.ndarray, choices: StoredArray, max_splits: int = 0
) -> ClusterStatistics:
    """Return the statistics of one cell, with its best `max_splits` splits.

    `clusters` holds the ascending index of each entry of `summary` and of `removal_costs`.
    """
    used = np.flatnonzero(summary.weights)
    best = _find_largest(summary.split_gains, max_splits)
    splits = Splits(clusters[best], summary.split_gains[best], summary.split_weights[best], summary.split_means[best])
    return ClusterStatistics(
        clusters=clusters[used],
        weights=summary.weights[used],
        means=summary.means[used],
        removal_costs=removal_costs[used],
        cost=float(summary.costs.sum()),
        splits=splits,
        choices=[choices],
    )


def merge_statistics(max_splits: int, left: ClusterStatistics, right: ClusterStatistics) -> ClusterStatistics:
    """Combine the statistics of adjacent ranges of cells, and keep the best `max_splits` splits."""
    clusters = np.union1d(left.clusters, right.clusters)
    means = np.empty((len(clusters), left.means.shape[1]), left.means.dtype)
    weights = np.zeros(len(clusters))
    removal_costs = np.zeros(len(clusters))
    for part in (left, right):
        indices = np.searchsorted(clusters, part.clusters)
        merge_costs = add_means(means, weights, indices, part.means, part.weights)
        removal_costs[indices] += part.removal_costs
    cost = left.cost + right.cost + float(merge_costs.sum())
    all_splits = [left.splits, right.splits, _split_between(left, right, merge_costs, max_splits)]
    gains = np.concatenate([splits.gains for splits in all_splits])
    if len(gains) > max_splits:
        is_kept = np.zeros(len(gains), bool)
        is_kept[np.argsort(-gains, kind="stable")[:max_splits]] = True
        masks = np.split(is_kept, np.cumsum([len(splits.gains) for splits in all_splits[:-1]]))
        all_splits = list(map(Splits.take, all_splits, masks, strict=False))
    splits = Splits._make(map(np.concatenate, zip(*all_splits, strict=True)))
    return ClusterStatistics(clusters, weights, means, removal_costs, cost, splits, left.choices + right.choices)


def _split_between(left: ClusterStatistics, right: ClusterStatistics, gains: np.ndarray, max_splits: int) -> Splits:
    """Propose to split clusters into their rows in `left` and in `right`, which no single cell can evaluate.

    `gains` has one entry for each cluster of `right`.
    """
    best = _find_largest(gains, min(max_splits, -(-len(gains) // _CLUSTERS_PER_BOUNDARY_SPLIT)))
    left_best = np.searchsorted(left.clusters, right.clusters[best])
    is_left_lighter = left.weights[left_best] < right.weights[best]
    return Splits(
        clusters=right.clusters[best],
        gains=gains[best],
        weights=np.minimum(left.weights[left_best], right.weights[best]),
        means=np.where(is_left_lighter[:, None], left.means[left_best], right.means[best]),
    )


def _find_largest(gains: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest `gains`, without those that are not positive."""
    candidates = np.flatnonzero(gains > 0)
    return candidates[np.argsort(-gains[candidates], kind="stable")[:count]]


def number_locally(labels: np.ndarray, n_clusters: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending distinct clusters in `labels`, and `labels` as int32 indices of those. -1 stays -1."""
    is_used = np.zeros(n_clusters + 1, bool)
    is_used[labels] = True
    clusters = np.flatnonzero(is_used[:-1]).astype(np.int32)
    local_indices = np.empty(n_clusters + 1, np.int32)
    local_indices[clusters] = np.arange(len(clusters))
    local_indices[-1] = -1
    return clusters, local_indices[labels]
