"""Preserve cluster identity: give each predicted cluster the center that most of its rows are assigned to."""

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import assign_rows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import StratifiedSample

_SCORE_RESOLUTION = 2**24  # overlaps are rounded to integers up to this, which the solver compares exactly
MAX_OPTIMALLY_MATCHED_LABELS = 2**14  # the solver's time is quadratic in the labels, and about a second at this count


def get_matching_sample(problem: FitProblem) -> StratifiedSample:
    """Return the prefix of the sample on which centers are matched with predicted clusters."""
    budget = problem.budget.sampling
    n_rows = max(budget.matching_rows_per_cluster * problem.n_clusters, budget.min_matching_rows)
    return problem.sample.take_prefix(n_rows)


def align_centers_to_labels(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    """Reorder the (n_clusters, n_features) `centers` for the greatest overlap with the predictions.

    A row without a prediction counts toward its nearest center of `init`, if there is one.
    """
    dataset = problem.dataset
    init = problem.config.init
    if dataset.n_groups > problem.n_clusters or (init is None and not dataset.group_weights[:-1].any()):
        return centers
    sample = get_matching_sample(problem)
    expected = np.where(sample.groups < dataset.n_groups, sample.groups, -1)
    is_unlabeled = expected < 0
    if init is not None and is_unlabeled.any():
        expected[is_unlabeled] = assign_rows(problem, sample.points[is_unlabeled], init).labels
    actual = assign_rows(problem, sample.points, centers).labels
    is_known = expected >= 0
    order = match_labels(expected[is_known], actual[is_known], sample.sampling_weights[is_known], problem.n_clusters)
    return centers[order]


def compute_overlaps(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray, n_labels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first label, the second label and the weight of each nonzero cell of a contingency table.

    `first`, `second` and `weights` have shape (n_rows,), and the labels are in [0, n_labels).
    """
    pairs, pair_of_row = np.unique(first.astype(np.int64) * n_labels + second, return_inverse=True)
    return pairs // n_labels, pairs % n_labels, np.bincount(pair_of_row, weights)


def match_labels(expected: np.ndarray, actual: np.ndarray, weights: np.ndarray, n_labels: int) -> np.ndarray:
    """Find the one-to-one matching of greatest total overlap between two labelings. Ties favor equal labels.

    Above `MAX_OPTIMALLY_MATCHED_LABELS` the matching is greedy, and has at least half of the greatest overlap.

    Parameters
    ----------
    expected, actual : int arrays of shape (n_rows,)
        Labels in [0, n_labels).
    weights : array of shape (n_rows,)

    Returns
    -------
    A permutation of shape (n_labels,): the actual label that is matched with each expected one.
    """
    expected_labels, actual_labels, overlaps = compute_overlaps(expected, actual, weights, n_labels)
    is_diagonal = expected_labels == actual_labels
    diagonal = np.bincount(expected_labels[is_diagonal], overlaps[is_diagonal], n_labels)
    labels = np.arange(n_labels)
    if (overlaps <= diagonal[expected_labels]).all():
        return labels

    pair_scores = 2 + np.rint(overlaps / overlaps.max() * _SCORE_RESOLUTION) + is_diagonal
    match = _match_optimally if n_labels <= MAX_OPTIMALLY_MATCHED_LABELS else _match_greedily
    order = match(expected_labels, actual_labels, pair_scores, n_labels)

    # An unmatched label keeps its own number if that is free, and otherwise takes any free one.
    is_free = np.ones(n_labels, bool)
    is_free[order[order < n_labels]] = False
    unchanged = np.flatnonzero((order >= n_labels) & is_free)
    order[unchanged] = unchanged
    is_free[unchanged] = False
    order[order >= n_labels] = np.flatnonzero(is_free)
    return order


def _match_optimally(expected: np.ndarray, actual: np.ndarray, scores: np.ndarray, n_labels: int) -> np.ndarray:
    """Return the actual label of each expected one, or at least `n_labels` for none, from (n_pairs,) scored pairs."""
    from scipy.sparse import csgraph, csr_array

    # Column n_labels + i means that label i stays unmatched. It scores 1, and every real pair at least 2.
    labels = np.arange(n_labels)
    rows = np.concatenate([expected, labels]).astype(np.int32)
    columns = np.concatenate([actual, labels + n_labels]).astype(np.int32)
    graph = csr_array((np.concatenate([scores, np.ones(n_labels)]), (rows, columns)), (n_labels, 2 * n_labels))
    _, order = csgraph.min_weight_full_bipartite_matching(graph, maximize=True)
    return order


def _match_greedily(expected: np.ndarray, actual: np.ndarray, scores: np.ndarray, n_labels: int) -> np.ndarray:
    """Like `_match_optimally`, but take each pair whose labels are both free, in descending order of score."""
    pairs = np.argsort(-scores, kind="stable")
    order = [n_labels] * n_labels
    is_taken = bytearray(n_labels)
    for expected_label, actual_label in zip(expected[pairs].data, actual[pairs].data, strict=True):
        if order[expected_label] == n_labels and not is_taken[actual_label]:
            order[expected_label] = actual_label
            is_taken[actual_label] = True
    return np.array(order)
