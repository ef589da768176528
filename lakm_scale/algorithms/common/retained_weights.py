"""The weight that remains of a cluster after a fraction of it is trimmed."""

import numpy as np

from lakm_scale.dataset.dataset import Dataset

_ROUNDING_GUARD = 1 + 2.0**-50  # keeps 0.29 * 100 from rounding down to 28


def compute_retained_weights(dataset: Dataset, trimmed_fraction: float | np.ndarray) -> np.ndarray:
    """Apply `trim_weights` to each predicted cluster. `trimmed_fraction` broadcasts against shape (n_groups,)."""
    return trim_weights(dataset.group_weights[:-1], dataset.is_weighted, trimmed_fraction)


def trim_weights(total_weights: np.ndarray, is_weighted: bool, trimmed_fraction: float | np.ndarray) -> np.ndarray:
    """Return what remains of `total_weights` without `trimmed_fraction` of each.

    Unless `is_weighted`, they are row counts: the trimmed count is rounded down, and at least one row remains.
    """
    if is_weighted:
        return (1 - trimmed_fraction) * total_weights
    trimmed_counts = np.floor(trimmed_fraction * total_weights * _ROUNDING_GUARD)
    return np.maximum(np.minimum(total_weights, 1), total_weights - trimmed_counts)
