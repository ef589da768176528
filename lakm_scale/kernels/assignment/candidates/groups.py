"""The input and the output of a search among candidate centers."""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, kernel


class CandidateGroups(NamedTuple):
    """Groups of rows, each with one list of candidate centers. All fields are integer arrays."""

    rows: np.ndarray  # (n_pairs,) row indices, group after group; a row may be in several groups
    row_offsets: np.ndarray  # (n_groups + 1,) into `rows`
    candidates: np.ndarray  # center indices; negative ones and repeats are ignored
    candidate_starts: np.ndarray  # (n_groups,) into `candidates`; lists may overlap
    candidate_stops: np.ndarray  # (n_groups,)


class NearestCenters(NamedTuple):
    """The nearest centers of each row, nearest first, and the lowest center index first on ties."""

    labels: np.ndarray  # (n_rows, n_centers) int32; -1 where there were too few candidates
    distances: np.ndarray  # (n_rows, n_centers) float64 costs: squared distances, unless a metric says otherwise


def allocate_nearest(n_rows: int, n_centers: int) -> NearestCenters:
    """A result without any center. Lowering a row's distances restricts its search to that radius."""
    return NearestCenters(np.full((n_rows, n_centers), -1, np.int32), np.full((n_rows, n_centers), np.inf))


def as_index_input(indices: np.ndarray, dtype: type = np.int64) -> np.ndarray:
    """`indices` as a flat kernel input of `dtype`, so that a kernel compiles once for all integer dtypes."""
    return as_kernel_input(np.ascontiguousarray(indices, dtype).ravel())


def group_by_list(
    list_indices: np.ndarray, candidates: np.ndarray, list_offsets: np.ndarray, rows: np.ndarray | None = None
) -> CandidateGroups:
    """Group rows by their candidate list, with a stable counting sort.

    Parameters
    ----------
    list_indices : (n_rows,) or (n_rows, n_lists_per_row) integer array
        The lists of each row, below `n_lists`. A negative index is ignored.
    candidates : integer array
        The center indices of all lists.
    list_offsets : (n_lists + 1,) integer array
        List `i` is `candidates[list_offsets[i] : list_offsets[i + 1]]`.
    rows : (n_rows,) integer array, optional
        The index of each row. By default, its position.
    """
    order, row_offsets = sort_by_key(list_indices, len(list_offsets) - 1)
    if list_indices.ndim > 1:
        order //= max(list_indices.shape[1], 1)
    sorted_rows = order if rows is None else rows[order]
    return CandidateGroups(sorted_rows, row_offsets, candidates, list_offsets[:-1], list_offsets[1:])


def sort_by_key(keys: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the non-negative `keys`, stably sorted by key, and the (n_keys + 1,) offset of each key."""
    if keys.size and keys.max() >= n_keys:
        raise IndexError(f"Keys must be below n_keys={n_keys}, got {keys.max()}.")
    order = np.empty(keys.size, np.int64)
    offsets = np.zeros(n_keys + 2, np.int64)
    _sort_by_key(as_index_input(keys, np.int32), offsets, order)
    return order[: offsets[-1]], offsets[:-1]


@kernel
def _sort_by_key(keys: np.ndarray, offsets: np.ndarray, order: np.ndarray) -> None:
    for key in keys:
        if key >= 0:
            offsets[key + 2] += 1
    for i in range(2, len(offsets)):
        offsets[i] += offsets[i - 1]
    for position, key in enumerate(keys):
        if key >= 0:
            order[offsets[key + 1]] = position
            offsets[key + 1] += 1
