"""Hartigan's method on shortlists: move one row at a time if that lowers the cost once both means have followed.

A Lloyd step compares distances to fixed centers, and a row pulls its own center toward itself. With tens of rows in a
cluster, that pull holds many rows in the wrong one.

Error bound: centers are updated incrementally in their own dtype, so callers recompute them from the labels.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights, disable_refcounting, kernel
from lakm_scale.kernels.training.vectors import BATCH_ROWS, compute_squared_distance, load_rows, move_toward

_MIN_REMAINING_FRACTION = 1e-3  # of a cluster's weight; a smaller remainder may be a rounding error


def move_rows(
    points: np.ndarray,
    scales: np.ndarray | None,
    weights: np.ndarray,
    shortlists: np.ndarray,
    centers: np.ndarray,
    center_weights: np.ndarray,
    penalties: np.ndarray,
    margins: np.ndarray,
    order: np.ndarray,
) -> None:
    """Visit each row of `order` once. Update `shortlists`, `centers` and `center_weights` in place.

    Parameters
    ----------
    points : (n_rows, n_features) array
    scales : (n_rows,) float64 array or None
        Factors of the rows.
    weights : (n_rows,) positive float64 array
    shortlists : (n_rows, n_choices) int32 array
        Each row's cluster, then other distinct clusters or -1. Afterward the second entry is the best other one.
    centers : (n_clusters, n_features) float32 or float64 array
        The means of the clusters, which may have other rows too.
    center_weights : (n_clusters,) float64 array
        The total weight of each cluster.
    penalties : (n_clusters,) float64 array
        Added to the squared distance to each center.
    margins : (n_rows,) float64 array
        Receives what each row's weighted cost would rise at its second center, or infinity.
    order : int64 array
        The rows to visit.
    """
    vectors = np.empty((BATCH_ROWS, points.shape[1]), centers.dtype)
    _move_rows(
        as_kernel_input(points),
        as_kernel_weights(scales),
        as_kernel_input(weights),
        order,
        shortlists,
        centers,
        center_weights,
        penalties,
        vectors,
        margins,
    )


@disable_refcounting
@kernel
def _move_rows(
    points: np.ndarray,
    scales: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    shortlists: np.ndarray,
    centers: np.ndarray,
    center_weights: np.ndarray,
    penalties: np.ndarray,
    vectors: np.ndarray,
    margins: np.ndarray,
) -> None:
    for start in range(0, len(order), BATCH_ROWS):
        rows = order[start : start + BATCH_ROWS]
        load_rows(points, scales, rows, vectors)
        for i in range(len(rows)):
            row = rows[i]
            margins[row] = _move_row(vectors[i], weights[row], shortlists[row], centers, center_weights, penalties)


@disable_refcounting
@kernel
def _move_row(
    vector: np.ndarray,
    weight: float,
    shortlist: np.ndarray,
    centers: np.ndarray,
    center_weights: np.ndarray,
    penalties: np.ndarray,
) -> float:
    best_index = 0
    best_cost = np.inf
    best_distance = np.inf
    for index in range(1, len(shortlist)):
        other = shortlist[index]
        if other >= 0:
            distance = compute_squared_distance(vector, centers[other])
            cost = distance * center_weights[other] / (center_weights[other] + weight) + penalties[other]
            if cost < best_cost:
                best_index = index
                best_cost = cost
                best_distance = distance
    if not best_index:
        return np.inf
    own = shortlist[0]
    other = shortlist[best_index]
    shortlist[best_index] = shortlist[1]
    shortlist[1] = other
    own_distance = compute_squared_distance(vector, centers[own])
    remaining_weight = center_weights[own] - weight
    can_leave = remaining_weight > _MIN_REMAINING_FRACTION * center_weights[own]
    if not can_leave or own_distance * center_weights[own] / remaining_weight + penalties[own] <= best_cost:
        return weight * (best_distance - own_distance)
    center_weights[own] = remaining_weight
    center_weights[other] += weight
    move_toward(centers[own], -weight / remaining_weight, vector)
    move_toward(centers[other], weight / center_weights[other], vector)
    shortlist[0] = other
    shortlist[1] = own
    own_distance *= (1 + weight / remaining_weight) ** 2
    best_distance *= (1 - weight / center_weights[other]) ** 2
    return weight * (own_distance - best_distance)
