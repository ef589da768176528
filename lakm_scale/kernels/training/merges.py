"""Merge means of the same clusters, find each cluster's cheapest merge, and pair merges with splits.

Error bound: means and distances have the rounding error of the centers' dtype.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, disable_refcounting, kernel
from lakm_scale.kernels.training.vectors import compute_squared_distance, move_toward


def add_means(
    means: np.ndarray, weights: np.ndarray, indices: np.ndarray, new_means: np.ndarray, new_weights: np.ndarray
) -> np.ndarray:
    """Merge each of `new_means` into the row `indices[i]` of `means`, and add `new_weights` to `weights`, in place.

    Means are (n, n_features) arrays of one dtype, and weights (n,) float64 arrays. A negative new weight removes rows.
    Returns the float64 cost that each merge adds.
    """
    rows = indices.astype(np.int64)
    costs = np.zeros(len(rows))
    _add_means(means, weights, rows, as_kernel_input(new_means), as_kernel_input(new_weights), costs)
    return costs


@disable_refcounting
@kernel
def _add_means(
    means: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    new_means: np.ndarray,
    new_weights: np.ndarray,
    costs: np.ndarray,
) -> None:
    for i in range(len(indices)):
        index = indices[i]
        if not weights[index]:
            for j in range(means.shape[1]):
                means[index, j] = new_means[i, j]
        elif weights[index] + new_weights[i] > 0:
            fraction = new_weights[i] / (weights[index] + new_weights[i])
            costs[i] = fraction * weights[index] * compute_squared_distance(means[index], new_means[i])
            move_toward(means[index], fraction, new_means[i])
        weights[index] += new_weights[i]


def find_cheapest_merges(
    centers: np.ndarray, weights: np.ndarray, neighbors: np.ndarray, is_excluded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's lowest cost of a merge with a neighbor (Ward's criterion), and that neighbor.

    An empty cluster has the cost 0 and is its own partner. A cluster without a partner has an infinite cost.

    Parameters
    ----------
    centers : (n_clusters, n_features) float32 or float64 array
    weights : (n_clusters,) float64 array
    neighbors : (n_clusters, n_neighbors) int32 array
    is_excluded : (n_clusters,) bool array
        The clusters that take part in no merge.
    """
    costs = np.where((weights > 0) | is_excluded, np.inf, 0)
    partners = np.arange(len(centers))
    _find_cheapest_merges(centers, weights, np.ascontiguousarray(neighbors), is_excluded, costs, partners)
    return costs, partners


@disable_refcounting
@kernel
def _find_cheapest_merges(
    centers: np.ndarray,
    weights: np.ndarray,
    neighbors: np.ndarray,
    is_excluded: np.ndarray,
    costs: np.ndarray,
    partners: np.ndarray,
) -> None:
    for cluster in range(len(centers)):
        if is_excluded[cluster] or not weights[cluster]:
            continue
        for other in neighbors[cluster]:
            if other != cluster and weights[other] and not is_excluded[other]:
                factor = weights[cluster] * (weights[other] / (weights[cluster] + weights[other]))
                cost = factor * compute_squared_distance(centers[cluster], centers[other])
                if cost < costs[cluster]:
                    costs[cluster] = cost
                    partners[cluster] = other


def pair_splits_with_merges(
    split_clusters: np.ndarray, split_gains: np.ndarray, merge_costs: np.ndarray, partners: np.ndarray, min_gain: float
) -> tuple[np.ndarray, np.ndarray]:
    """Greedily pair the best splits with the cheapest merges, so that no cluster takes part twice.

    Parameters
    ----------
    split_clusters, split_gains : (n_splits,) arrays
        The cluster of each split, and the float64 cost that it saves.
    merge_costs, partners : (n_clusters,) arrays
        The result of `find_cheapest_merges`.
    min_gain : float
        The cost that each pair must save.

    Returns
    -------
    For each pair, the int64 index of its split, and the cluster that is merged with its partner.
    """
    splits = np.argsort(-split_gains, kind="stable")
    merges = np.argsort(merge_costs, kind="stable")
    is_used = np.zeros(len(merge_costs), np.bool_)
    n_pairs = _pair_greedily(
        split_clusters.astype(np.int64), np.array(split_gains), merge_costs, partners, min_gain, is_used, splits, merges
    )
    return splits[:n_pairs], merges[:n_pairs]


@kernel
def _pair_greedily(
    split_clusters: np.ndarray,
    split_gains: np.ndarray,
    merge_costs: np.ndarray,
    partners: np.ndarray,
    min_gain: float,
    is_used: np.ndarray,
    splits: np.ndarray,
    merges: np.ndarray,
) -> int:
    """Move the paired entries of the sorted `splits` and `merges` to their starts, and return their count."""
    n_pairs = 0
    next_merge = 0
    for split in splits:
        cluster = split_clusters[split]
        if is_used[cluster]:
            continue
        is_used[cluster] = True
        while next_merge < len(merges) and (is_used[merges[next_merge]] or is_used[partners[merges[next_merge]]]):
            next_merge += 1
        if next_merge == len(merges) or split_gains[split] - merge_costs[merges[next_merge]] <= min_gain:
            break
        merge = merges[next_merge]
        next_merge += 1
        is_used[merge] = True
        is_used[partners[merge]] = True
        splits[n_pairs] = split
        merges[n_pairs] = merge
        n_pairs += 1
    return n_pairs
