"""Grouped argmax and counter-based random numbers, for sampling rows. Both are exact and use flat arrays."""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, kernel
from lakm_scale.kernels.rows.grouping import hash_row_key


def argmax_by_group(groups: np.ndarray, scores: np.ndarray, n_groups: int) -> np.ndarray:
    """Find the row with the highest score in each group.

    Parameters
    ----------
    groups : (n_samples,) int32 array
        The group index of each row.
    scores : (n_samples,) float64 array
    n_groups : int
        Rows whose group is `n_groups` or more are ignored.

    Returns
    -------
    The (n_groups,) int64 row indices; 0 for an empty group.
    """
    rows = np.zeros(n_groups, np.int64)
    max_scores = np.full(n_groups, -np.inf)
    _argmax_by_group(as_kernel_input(groups), as_kernel_input(scores), rows, max_scores)
    return rows


@kernel
def _argmax_by_group(groups: np.ndarray, scores: np.ndarray, rows: np.ndarray, max_scores: np.ndarray) -> None:
    for row in range(len(groups)):
        if groups[row] < len(rows) and scores[row] > max_scores[groups[row]]:
            rows[groups[row]] = row
            max_scores[groups[row]] = scores[row]


def hash_row_numbers(rows: np.ndarray, seed: int) -> np.ndarray:
    """Hash each int64 row number in `rows` with `seed` to a uniform integer below `HASH_RANGE`, returned as float64."""
    out = np.empty(len(rows))
    _hash_row_numbers(as_kernel_input(rows), seed, out)
    return out


@kernel
def _hash_row_numbers(rows: np.ndarray, seed: int, out: np.ndarray) -> None:
    for i in range(len(rows)):
        out[i] = hash_row_key(seed + rows[i])
