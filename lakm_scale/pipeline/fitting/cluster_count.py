"""Derive the number of clusters from `target_cluster_size`."""

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.limits import MAX_CLUSTERS
from lakm_scale.pipeline.fitting.predicted_labels import LabelMapping, add_unused_labels


def count_target_clusters(n_rows: int, target_cluster_size: int) -> int:
    """Return the fewest clusters whose mean size is at most `target_cluster_size`."""
    n_clusters = max(-(-n_rows // target_cluster_size), 1)
    if n_clusters > MAX_CLUSTERS:
        raise InputError(
            f"target_cluster_size={target_cluster_size} gives {n_clusters:,} clusters; the limit is {MAX_CLUSTERS:,}. "
            f"Raise it to at least {-(-n_rows // MAX_CLUSTERS)}."
        )
    return n_clusters


def add_clusters(label_mapping: LabelMapping, init: np.ndarray, n_clusters: int) -> tuple[LabelMapping, np.ndarray]:
    """Extend the clusters of `init` to at least `n_clusters`. A new one gets an unused label and a row of NaN."""
    if n_clusters <= len(init):
        return label_mapping, init
    classes = add_unused_labels(label_mapping.classes, n_clusters)
    new_indices = np.searchsorted(classes, label_mapping.classes)
    centers = np.full((n_clusters, init.shape[1]), np.nan)
    centers[new_indices] = init
    return LabelMapping(classes, classes, np.append(new_indices, n_clusters)[label_mapping.group_of_code]), centers
