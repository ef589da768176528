"""Map the values of the predicted labels to clusters, and choose the label of each final cluster."""

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.labels.encoding import to_label_array
from lakm_scale.limits import MAX_CLUSTERS
from lakm_scale.pipeline.parameters import DEFAULT_N_CLUSTERS


class LabelMapping(NamedTuple):
    """The correspondence between label values, predicted clusters (groups) and final clusters."""

    classes: np.ndarray  # (n_clusters,): the label of each final cluster
    group_labels: np.ndarray  # (n_groups,): equal to `classes`, unless there are more labels than clusters
    group_of_code: np.ndarray  # (n_codes,): the group of each label code, or n_groups for no prediction


def build_label_mapping(
    labels: np.ndarray, n_clusters: int | None, init: np.ndarray | None, unlabeled: Any
) -> LabelMapping:
    """Map labels to clusters, pairing any initial centers with the sorted labels by position.

    Parameters
    ----------
    labels : ndarray of shape (n_codes,)
        The value of each label code.
    n_clusters : int or None
    init : float64 ndarray of shape (n_clusters, n_features) or None
    unlabeled : "auto", None or a label
        The label that means no prediction.
    """
    is_prediction = _find_predictions(labels, unlabeled)
    distinct_labels = np.unique(labels[is_prediction]) if is_prediction.any() else np.empty(0, np.int64)
    label_count = len(distinct_labels)
    if init is not None:
        if n_clusters not in (None, len(init)):
            raise InputError(f"init has {len(init):,} centers, but n_clusters is {n_clusters:,}. Omit one of them.")
        n_clusters = len(init)
    if n_clusters is not None and n_clusters > MAX_CLUSTERS:
        raise InputError(f"n_clusters is {n_clusters:,}; the limit is {MAX_CLUSTERS:,}.")
    n_clusters = n_clusters or label_count or DEFAULT_N_CLUSTERS
    if not label_count or _are_indices(distinct_labels, n_clusters):
        group_labels = np.arange(n_clusters)
    elif label_count != n_clusters and init is not None:
        raise InputError(
            f"The {label_count:,} labels, {distinct_labels[0]} to {distinct_labels[-1]}, cannot be paired with the "
            f"{n_clusters:,} centers of init. Number them from 0 to {n_clusters - 1:,}, with -1 for rows that have no "
            "prediction."
        )
    elif label_count < n_clusters:
        group_labels = add_unused_labels(distinct_labels, n_clusters)
    else:
        group_labels = distinct_labels
    classes = np.arange(n_clusters) if len(group_labels) > n_clusters else group_labels
    group_indices = np.searchsorted(group_labels, labels) if label_count else 0
    return LabelMapping(classes, group_labels, np.where(is_prediction, group_indices, len(group_labels)))


def match_by_class(
    labels: np.ndarray, n_clusters: int | None, init: np.ndarray, init_classes: np.ndarray, unlabeled: Any
) -> tuple[LabelMapping, np.ndarray]:
    """Map labels to clusters by value: every class of `init` keeps a cluster, and each new label adds one.

    `init_classes` has shape (n_centers,). The other parameters are those of `build_label_mapping`.

    Returns
    -------
    label_mapping : LabelMapping
    centers : float64 ndarray of shape (n_clusters, n_features)
        `init` in the order of the clusters, with a row of NaN for each new label.
    """
    is_prediction = _find_predictions(labels, unlabeled)
    classes = np.unique(init_classes)
    group_of_code = np.zeros(len(labels), np.int64)
    if is_prediction.any():
        original_labels = labels[is_prediction]
        converted_labels = _convert_labels(original_labels, init_classes)
        if not np.isin(converted_labels, init_classes).any():
            if _are_indices(original_labels, len(init)):
                return build_label_mapping(labels, n_clusters, init, unlabeled), init
            raise InputError(
                f"None of the labels, such as {original_labels[0].item()!r}, is a class of init, such as "
                f"{init_classes[0].item()!r}. Use the same values, or pass init as a plain array of centers "
                "(centers.npy of a saved model), which is paired with the sorted labels by position."
            )
        classes = to_label_array(sorted({*init_classes.tolist(), *converted_labels.tolist()}))
        group_of_code[is_prediction] = np.searchsorted(classes, converted_labels.astype(classes.dtype))
    group_of_code[~is_prediction] = len(classes)
    if n_clusters not in (None, len(classes)) or len(classes) > MAX_CLUSTERS:
        conflict = f"the limit is {MAX_CLUSTERS:,}" if n_clusters is None else f"n_clusters is {n_clusters:,}. Omit it"
        raise InputError(
            f"init has {len(init):,} centers and the labels add {len(classes) - len(init):,} classes, but {conflict}."
        )
    centers = np.full((len(classes), init.shape[1]), np.nan)
    centers[np.searchsorted(classes, init_classes.astype(classes.dtype))] = init
    return LabelMapping(classes, classes, group_of_code), centers


def _are_indices(labels: np.ndarray, length: int) -> bool:
    return bool(labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < length)


def _convert_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Convert `labels` to text or to numbers, like `classes`, since a text file does not distinguish 7 from "7"."""
    if classes.dtype.kind == "U":
        return labels.astype(str)
    if labels.dtype.kind == "U":
        with suppress(ValueError, OverflowError):
            numbers = labels.astype(classes.dtype)
            if (numbers.astype(str) == labels).all():
                return numbers
    return labels


def _find_predictions(labels: np.ndarray, unlabeled: Any) -> np.ndarray:
    """Return a boolean mask of the label values that are predictions."""
    values = labels.tolist()
    if isinstance(unlabeled, str) and unlabeled == "auto":
        if set(values) == {-1, 1}:
            raise InputError(
                "The labels are exactly -1 and 1, and -1 usually means 'no prediction'. If they are two classes, "
                "pass unlabeled=None (--unlabeled none); otherwise pass unlabeled=-1 (--unlabeled -1)."
            )
        unlabeled = -1
    # Compare as text too, since a flag or a text column gives "-1" for -1.
    markers = () if unlabeled is None else (unlabeled, str(unlabeled))
    return np.array([value not in markers and str(value) not in markers for value in values], bool)


def add_unused_labels(labels: np.ndarray, total_count: int) -> np.ndarray:
    """Extend `labels` to `total_count` sorted values with the lowest unused integers, or with "cluster_0" and so on."""
    used_labels = set(labels.tolist())
    candidates = (f"cluster_{index}" if labels.dtype.kind == "U" else index for index in itertools.count())
    unused_labels = (label for label in candidates if label not in used_labels)
    new_labels = list(itertools.islice(unused_labels, total_count - len(labels)))
    dtype = np.uint64 if labels.dtype == np.uint64 else None  # NumPy would promote uint64 with int64 to float64
    return np.sort(np.concatenate([labels, np.array(new_labels, dtype)]))
