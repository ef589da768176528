"""Split clusters in two with a few iterations of 2-means, and build bisecting k-means from that.

Memory layout: rows are in the working dtype of `vectors`, and a cluster is a range of an array of row indices.

Error bound: splits are heuristic. Means and gains have the rounding error of the working dtype.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights, disable_refcounting, kernel
from lakm_scale.kernels.rows.grouping import HASH_RANGE, hash_row_key
from lakm_scale.kernels.statistics.quickselect import argsort_by_group
from lakm_scale.kernels.training.vectors import (
    add_offset,
    compute_squared_distance,
    convert_rows,
    copy_vector,
    load_rows,
    project_offset,
    select_working_dtype,
)

_SPLIT_ITERATIONS = 3  # later steps refine the halves, so 2-means need not converge
_DISTANT_COST_RATIO = 4.0  # a seed row with this multiple of the mean cost may belong to a small distant cluster
# Rows of the scratch array of `_split_rows`.
_MEAN = 0
_NORMAL = 1
_FAR_OFFSET = 2
_ZERO = 3
_SCRATCH_VECTORS = 4


class ClusterSummary(NamedTuple):
    """The result of `summarize_clusters`. Each array has one entry for each cluster."""

    weights: np.ndarray  # float64
    means: np.ndarray  # (n_clusters, n_features), zeros for an empty cluster
    costs: np.ndarray  # float64 weighted sums of squared distances to `means`
    split_gains: np.ndarray  # float64 cost that the split saves; 0 without one
    split_weights: np.ndarray  # float64 weight of the lighter half
    split_means: np.ndarray  # (n_clusters, n_features) mean of the lighter half, defined if the gain is positive


def summarize_clusters(
    points: np.ndarray,
    scales: np.ndarray | None,
    weights: np.ndarray,
    labels: np.ndarray,
    n_clusters: int,
    dtype: np.dtype,
    split_seed: int | None = None,
) -> ClusterSummary:
    """Compute the mean and the cost of each cluster, and optionally a split.

    Parameters
    ----------
    points : (n_rows, n_features) array
    scales : (n_rows,) float64 array or None
        Factors of the rows.
    weights : (n_rows,) positive float64 array
    labels : (n_rows,) int32 array
        Rows whose label is `n_clusters` or more are ignored.
    dtype : float32 or float64
        The working dtype.
    split_seed : int, optional
        The non-negative random seed of the splits. Without it none is computed.
    """
    order, bounds = argsort_by_group(labels, n_clusters)
    n_features = points.shape[1]
    max_size = int(np.diff(bounds).max(initial=0))
    summary = ClusterSummary(
        weights=np.zeros(n_clusters),
        means=np.zeros((n_clusters, n_features), dtype),
        costs=np.zeros(n_clusters),
        split_gains=np.zeros(n_clusters),
        split_weights=np.zeros(n_clusters),
        split_means=np.empty((n_clusters, n_features), dtype),
    )
    _summarize_clusters(
        as_kernel_input(points),
        as_kernel_weights(scales),
        weights[order],
        order,
        bounds,
        -1 if split_seed is None else split_seed,
        np.empty((max_size, n_features), dtype),
        np.arange(max_size),
        np.empty(max_size, np.bool_),
        np.zeros((_SCRATCH_VECTORS, n_features), dtype),
        *summary,
    )
    return summary


def bisect_clusters(
    vectors: np.ndarray,
    weights: np.ndarray,
    labels: np.ndarray,
    n_clusters: int,
    n_splits: int,
    seed: int,
    by_size: bool = False,
) -> np.ndarray:
    """Split `n_splits` times the cluster whose split saves the most cost, and return the (n_rows,) int32 labels.

    New clusters are numbered from `n_clusters`, so that those with a common ancestor are consecutive. The heavier half
    of a split keeps the label. If no cluster has distinct rows, the last labels stay unused.

    Parameters
    ----------
    vectors : (n_rows, n_features) float32 or float64 array
    weights : (n_rows,) positive float64 array
    labels : (n_rows,) int32 array
        The initial clusters, each below `n_clusters`.
    by_size : bool
        Split the cluster of the most rows instead.
    """
    if not n_splits:
        return labels
    order, bounds = argsort_by_group(labels, n_clusters)
    n_leaves = n_clusters + n_splits
    starts = np.full(n_leaves, len(order))
    stops = starts.copy()
    starts[:n_clusters] = bounds[:-1]
    stops[:n_clusters] = bounds[1:]
    priorities = np.zeros(2 << (n_leaves - 1).bit_length())
    scratch = np.zeros((_SCRATCH_VECTORS, vectors.shape[1]), vectors.dtype)
    is_far = np.empty(len(order), np.bool_)
    _bisect_leaves(
        vectors, np.array(weights), order, starts, stops, n_clusters, seed, by_size, priorities, is_far, scratch
    )
    leaves = np.lexsort((stops, starts))
    leaf_labels = np.where(leaves < n_clusters, leaves, n_clusters - 1 + np.cumsum(leaves >= n_clusters))
    new_labels = np.empty(len(order), np.int32)
    new_labels[order] = np.repeat(leaf_labels, (stops - starts)[leaves])
    return new_labels


def bisect_rows(points: np.ndarray, n_clusters: int, seed: int, by_size: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Cluster (n_rows, n_features) `points` with `bisect_clusters`. Return the float64 means and the int32 labels.

    There are fewer than `n_clusters` means if there are fewer distinct rows.
    """
    dtype = select_working_dtype(points.dtype, [max(float(points.max()), -float(points.min()))])
    vectors = convert_rows(points, None, dtype)
    weights = np.ones(len(points))
    labels = bisect_clusters(vectors, weights, np.zeros(len(points), np.int32), 1, n_clusters - 1, seed, by_size)
    means = summarize_clusters(points, None, weights, labels, int(labels.max()) + 1, dtype).means
    return means.astype(np.float64), labels


@disable_refcounting
@kernel
def _summarize_clusters(
    points: np.ndarray,
    scales: np.ndarray,
    sorted_weights: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    split_seed: int,
    vectors: np.ndarray,
    row_indices: np.ndarray,
    is_far: np.ndarray,
    scratch: np.ndarray,
    total_weights: np.ndarray,
    means: np.ndarray,
    costs: np.ndarray,
    split_gains: np.ndarray,
    split_weights: np.ndarray,
    split_means: np.ndarray,
) -> None:
    for cluster in range(len(means)):
        start = bounds[cluster]
        stop = bounds[cluster + 1]
        if start == stop:
            continue
        load_rows(points, scales, order[start:stop], vectors)
        weights = sorted_weights[start:stop]
        rows = row_indices[: stop - start]
        weight, cost, seed_row = _measure_rows(vectors, weights, rows, split_seed + start, scratch)
        total_weights[cluster] = weight
        costs[cluster] = cost
        copy_vector(means[cluster], scratch[_MEAN])
        if split_seed >= 0 and cost > 0:
            gain, far_fraction = _split_rows(vectors, weights, rows, weight, cost, seed_row, is_far, scratch)
            if gain > 0:
                light_fraction = min(far_fraction, 1 - far_fraction)
                split_gains[cluster] = gain
                split_weights[cluster] = light_fraction * weight
                copy_vector(split_means[cluster], scratch[_MEAN])
                direction = 1.0 if far_fraction <= 0.5 else -1.0
                add_offset(split_means[cluster], direction / light_fraction, scratch[_FAR_OFFSET], scratch[_ZERO])


@disable_refcounting
@kernel
def _bisect_leaves(
    vectors: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    n_initial: int,
    seed: int,
    by_size: bool,
    priorities: np.ndarray,
    is_far: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """`priorities` is a binary tree of maxima, whose second half holds the leaves. `is_far` is parallel to `order`."""
    first_leaf_node = len(priorities) // 2
    for leaf in range(len(starts)):
        parent = leaf
        if leaf >= n_initial:
            if not priorities[1] > 0:
                return
            node = 1
            while node < first_leaf_node:
                node = 2 * node + (priorities[2 * node + 1] > priorities[2 * node])
            parent = node - first_leaf_node
            middle = starts[parent]
            for i in range(starts[parent], stops[parent]):
                if not is_far[i]:
                    order[middle], order[i] = order[i], order[middle]
                    middle += 1
            starts[leaf] = middle
            stops[leaf] = stops[parent]
            stops[parent] = middle
        for step in range(1 + (parent != leaf)):
            changed = parent if step else leaf
            rows = order[starts[changed] : stops[changed]]
            flags = is_far[starts[changed] : stops[changed]]
            gain = 0.0
            if len(rows) > 1:
                weight, cost, seed_row = _measure_rows(vectors, weights, rows, seed + leaf * len(order), scratch)
                if cost > 0:
                    gain, far_fraction = _split_rows(vectors, weights, rows, weight, cost, seed_row, flags, scratch)
                    for i in range(len(flags)):
                        flags[i] ^= far_fraction > 0.5
            node = first_leaf_node + changed
            priorities[node] = float(len(rows)) if by_size and gain > 0 else gain
            while node > 1:
                node //= 2
                priorities[node] = max(priorities[2 * node], priorities[2 * node + 1])


@disable_refcounting
@kernel
def _measure_rows(
    vectors: np.ndarray, weights: np.ndarray, rows: np.ndarray, seed: int, scratch: np.ndarray
) -> tuple[float, float, int]:
    """Write the mean to `scratch`. Return the weight, the cost, and a row that is drawn in proportion to its cost."""
    mean = scratch[_MEAN]
    first = vectors[rows[0]]
    total_weight = 0.0
    for row in rows:
        total_weight += weights[row]
    copy_vector(mean, scratch[_ZERO])
    for row in rows:  # offsets from one row keep the sum accurate far from the origin
        add_offset(mean, weights[row] / total_weight, vectors[row], first)
    add_offset(mean, 1.0, first, scratch[_ZERO])
    cost = 0.0
    seed_row = rows[0]
    for row in rows:
        row_cost = weights[row] * compute_squared_distance(vectors[row], mean)
        cost += row_cost
        if hash_row_key(seed + row) * cost < HASH_RANGE * row_cost:  # weighted reservoir sampling
            seed_row = row
    return total_weight, cost, seed_row


@disable_refcounting
@kernel
def _split_rows(
    vectors: np.ndarray,
    weights: np.ndarray,
    rows: np.ndarray,
    total_weight: float,
    cost: float,
    seed_row: int,
    is_far: np.ndarray,
    scratch: np.ndarray,
) -> tuple[float, float]:
    """Split the rows that `_measure_rows` has measured. Return the gain, and the far half's fraction of the weight.

    The first hyperplane is perpendicular to the line from the mean to `seed_row`. It passes through the mean, or
    halfway to a distant row. `scratch[_FAR_OFFSET]` receives that fraction times the far half's offset from the mean.
    """
    mean = scratch[_MEAN]
    normal = scratch[_NORMAL]
    far_offset = scratch[_FAR_OFFSET]
    zero = scratch[_ZERO]
    copy_vector(far_offset, zero)
    copy_vector(normal, zero)
    add_offset(normal, 1.0, vectors[seed_row], mean)
    squared_norm = compute_squared_distance(normal, zero)
    threshold = squared_norm / 2 if squared_norm * total_weight > _DISTANT_COST_RATIO * cost else 0.0
    for i in range(len(rows)):
        is_far[i] = False
    gain = 0.0
    far_fraction = 0.0
    for _ in range(_SPLIT_ITERATIONS):
        near_weight = 0.0
        far_weight = 0.0
        has_changed = False
        for i in range(len(rows)):
            row = rows[i]
            row_is_far = project_offset(vectors[row], mean, normal) > threshold
            far_weight += weights[row] * row_is_far
            near_weight += weights[row] * (not row_is_far)
            if row_is_far != is_far[i]:
                is_far[i] = row_is_far
                has_changed = True
                add_offset(far_offset, (2 * row_is_far - 1) * weights[row] / total_weight, vectors[row], mean)
        far_fraction = far_weight / (far_weight + near_weight)
        if not 0 < far_fraction < 1:
            return 0.0, 0.0
        if not has_changed:
            break
        copy_vector(normal, zero)
        add_offset(normal, 1 / far_fraction, far_offset, zero)
        squared_norm = compute_squared_distance(normal, zero)
        threshold = squared_norm * (1 - far_weight / near_weight) / 2
        gain = squared_norm * far_weight * (1 + far_weight / near_weight)
    return gain, far_fraction
