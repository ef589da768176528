"""The clustering between two steps of training."""

from dataclasses import dataclass

import numpy as np

from lakm_scale.algorithms.large_k.cells import StoredArray
from lakm_scale.algorithms.large_k.statistics import ClusterStatistics, Splits
from lakm_scale.kernels.distances.row_distances import compute_row_norms
from lakm_scale.kernels.training.vectors import compute_row_distances


@dataclass(frozen=True)
class TrainingState:
    """The clusters, and each row's membership. Every step takes one state and returns the next.

    Attributes
    ----------
    means : (n_clusters, n_features) array in the working dtype
        Not normalized. An empty cluster keeps its last center. A step may overwrite the array of its input.
    weights : (n_clusters,) float64 array
    cost : float
        Of the training rows after the last iteration, at the centers that `means` project to.
    shifts : (n_clusters, n_features) array or None
        How the last iteration moved the means, unless they only just got their rows.
    shift_gain : float
        The cost that the last iteration saved by moving the centers to the means of its rows.
    choices : list
        That of `ClusterStatistics`.
    removal_costs : (n_clusters,) float64 array
        The cost of moving each cluster's rows to their second centers.
    splits : Splits
        The proposals of the last iteration.
    is_frozen : (n_clusters,) bool array
        The centers that never move.
    neighbors : (n_clusters, n_neighbors) int32 array, or None until they are searched
    redirects : (n_clusters,) int32 array
        The cluster that each entry of `choices` now belongs to. It differs for one that was merged since.
    siblings : (n_clusters,) int32 array
        The cluster that was split off each one since, or -1.
    is_provisional : bool
        Whether `choices` only locate the rows, so that `means` are not their means and `cost` is unknown.
    """

    means: np.ndarray
    weights: np.ndarray
    cost: float
    shifts: np.ndarray | None
    shift_gain: float
    choices: list[StoredArray]
    removal_costs: np.ndarray
    splits: Splits
    is_frozen: np.ndarray
    neighbors: np.ndarray | None
    redirects: np.ndarray
    siblings: np.ndarray
    is_provisional: bool = False


def make_state(
    statistics: ClusterStatistics,
    centers: np.ndarray,
    is_frozen: np.ndarray,
    neighbors: np.ndarray | None,
    is_spherical: bool,
    keeps_shifts: bool = False,
) -> TrainingState:
    """Return the state that `statistics` of all cells describe. With `keeps_shifts` it overwrites `centers`."""
    n_clusters = len(centers)
    squared_shifts = compute_row_distances(statistics.means, None, centers, statistics.clusters)
    means = centers.copy()
    means[statistics.clusters] = statistics.means
    means[is_frozen] = centers[is_frozen]
    weights = np.zeros(n_clusters)
    weights[statistics.clusters] = statistics.weights
    removal_costs = np.zeros(n_clusters)
    removal_costs[statistics.clusters] = statistics.removal_costs
    cost = statistics.cost
    if is_spherical:
        cost += float(statistics.weights @ (1 - compute_row_norms(statistics.means)) ** 2)
    return TrainingState(
        means=means,
        weights=weights,
        cost=cost,
        shifts=np.subtract(means, centers, out=centers) if keeps_shifts else None,
        shift_gain=float((statistics.weights * ~is_frozen[statistics.clusters]) @ squared_shifts),
        choices=statistics.choices,
        removal_costs=removal_costs,
        splits=statistics.splits,
        is_frozen=is_frozen,
        neighbors=neighbors,
        redirects=np.arange(n_clusters, dtype=np.int32),
        siblings=np.full(n_clusters, -1, np.int32),
    )


def scale_to_length(means: np.ndarray, length: float) -> np.ndarray:
    """Return a copy of the (n_clusters, n_features) `means` with rows of `length`. A zero row gets the first axis."""
    norms = compute_row_norms(means)
    centers = means * (length / np.where(norms > 0, norms, 1)).astype(means.dtype)[:, None]
    centers[norms == 0, 0] = length
    return centers
