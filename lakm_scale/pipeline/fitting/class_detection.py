"""Tell class labels from noisy cluster labels, on a few thousand rows of the fit's sample.

Predictions are taken for classes if they pass both tests:

1. The means of the labels partition the rows otherwise than the fitted centers do. The means of noisy cluster labels
   stay close to the centers.
2. Many rows are misfits, whose label is that of neither their nearest mean nor their nearest center, and their nearest
   row is a misfit with the same label, significantly more often than by chance. Such groups of rows are parts of a
   class that one center cannot cover. Label noise does not form them.
"""

import numpy as np

from lakm_scale.dataset.sampling import StratifiedSample

_MAX_CLASSES = 32  # of more labels, this many neighboring ones are tested
_MAX_ROWS = 4096
_MAX_VALUES = 2**21  # bounds the work on wide rows
_MIN_ROWS_PER_CLASS = 16  # on average; means of fewer rows are mostly sampling error
_MAX_QUERY_ROWS = 1024
_QUERY_BATCH_ROWS = 128
# The fraction of rows with the same nearest mean and nearest center. It is 0.5 to 0.8 for the classes of digits,
# Fashion-MNIST and WordNet, and above 0.9 for k-means labels with noise at their boundaries, which passes test 2.
_MAX_PARTITION_AGREEMENT = 0.85
_MIN_GROUPED_FRACTION = 0.007  # of the rows, in excess of chance
_MIN_STANDARD_ERRORS = 3
_MIN_CLASSES_TO_CONDITION = 6  # with fewer, a row has too few misfit labels to compare


def detect_class_labels(sample: StratifiedSample, centers: np.ndarray) -> bool:
    """Return whether the groups of `sample` are plainly classes. Row i of `centers` is the fitted center of group i."""
    points, labels, centers = _select_rows(sample, centers)
    if len(points) < _MIN_ROWS_PER_CLASS * len(centers) or len(centers) < 2:
        return False
    memberships = np.eye(len(centers), dtype=np.float32)[labels]
    counts = memberships.sum(axis=0)
    mean_costs = _compute_costs(points, memberships.T @ points / counts[:, None])
    # Leave each row out of its own mean, which it would otherwise attract in many dimensions.
    mean_costs[np.arange(len(points)), labels] *= ((counts / np.maximum(counts - 1, 1)) ** 2)[labels]
    nearest_means = mean_costs.argmin(axis=1)
    center_costs = _compute_costs(points, centers)
    nearest_centers = center_costs.argmin(axis=1)
    if np.mean(nearest_means == nearest_centers) > _MAX_PARTITION_AGREEMENT:
        return False
    # The (n_rows, n_classes) labels that would make a row a misfit. Only noise gives it that of a distant center.
    is_misfit_label = center_costs <= np.sort(center_costs, axis=1)[:, len(centers) // 2, None]
    is_misfit_label[np.arange(len(points)), nearest_means] = False
    is_misfit_label[np.arange(len(points)), nearest_centers] = False
    return _are_misfits_grouped(points, labels, nearest_means, is_misfit_label)


def _select_rows(sample: StratifiedSample, centers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return float32 rows, their labels renumbered from 0, and the center of each such label.

    Rows and centers are translated and scaled, so that float32 distances neither cancel nor overflow.
    """
    max_rows = min(_MAX_ROWS, _MAX_VALUES // centers.shape[1])
    groups = sample.groups[: max_rows * (2 + len(centers) // _MAX_CLASSES)]
    counts = np.bincount(groups, minlength=len(centers) + 1)[:-1]  # the last group holds the unlabeled rows
    origin = centers[counts.argmax()]
    tested_groups = np.flatnonzero(counts)
    if len(tested_groups) > _MAX_CLASSES:
        distances = [np.abs(centers[group] - origin).sum() for group in tested_groups]
        tested_groups = tested_groups[np.argsort(distances)[:_MAX_CLASSES]]
    rows = np.flatnonzero(np.isin(groups, tested_groups))[:max_rows]
    tested_groups, labels = np.unique(groups[rows], return_inverse=True)
    points = sample.points[rows] - origin
    centers = centers[tested_groups] - origin
    scale = max(points.max(initial=0), -points.min(initial=0), np.abs(centers).max(initial=0)) or 1
    points /= scale
    return points.astype(np.float32), labels, (centers / scale).astype(np.float32)


def _compute_costs(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the (n_rows, n_centers) squared distances."""
    costs: np.ndarray = (-2 * points) @ centers.T
    costs += np.einsum("ij,ij->i", centers, centers)
    costs += np.einsum("ij,ij->i", points, points)[:, None]
    return costs


def _find_neighbors(points: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return the index of the nearest other row for each row index in `queries`."""
    neighbors = np.empty_like(queries)
    for start in range(0, len(queries), _QUERY_BATCH_ROWS):
        batch = queries[start : start + _QUERY_BATCH_ROWS]
        costs = _compute_costs(points[batch], points)
        costs[np.arange(len(batch)), batch] = np.inf
        neighbors[start : start + len(batch)] = costs.argmin(axis=1)
    return neighbors


def _are_misfits_grouped(
    points: np.ndarray, labels: np.ndarray, nearest_means: np.ndarray, is_misfit_label: np.ndarray
) -> bool:
    n_classes = is_misfit_label.shape[1]
    is_misfit = is_misfit_label[np.arange(len(points)), labels]
    queries = np.flatnonzero(is_misfit)[:_MAX_QUERY_ROWS]
    if not len(queries):
        return False
    neighbors = _find_neighbors(points, queries)

    # By chance, a neighbor has each misfit label at the rate of all rows with its nearest mean. So noise that prefers
    # one wrong label for each cluster does not count.
    one_hot = np.eye(n_classes, dtype=np.float32)
    cell_memberships = one_hot[nearest_means].T
    rates = cell_memberships @ (one_hot[labels] * is_misfit_label) / np.maximum(cell_memberships @ is_misfit_label, 1)
    chances = rates[nearest_means[neighbors]] * is_misfit_label[neighbors]
    if n_classes >= _MIN_CLASSES_TO_CONDITION:
        # Condition on the neighbor being a misfit, so that noise that is concentrated in a region does not count.
        totals = chances.sum(axis=1, keepdims=True)
        chances = np.divide(chances, totals, out=np.zeros_like(chances), where=is_misfit[neighbors, None])
    is_match = is_misfit[neighbors] & (labels[neighbors] == labels[queries])
    excess = is_match - chances[np.arange(len(queries)), labels[queries]]
    is_significant = excess.sum() > _MIN_STANDARD_ERRORS * np.linalg.norm(excess)
    return bool(is_significant and excess.mean() * is_misfit.mean() >= _MIN_GROUPED_FRACTION)
