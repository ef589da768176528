"""Group rows by their center, and list the centers that each group is compared with.

A list holds the centers that the group's rows chose, and then the neighbors of those centers with the most votes.
All arithmetic is exact.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, disable_refcounting, kernel

_CHOSEN = 2**40  # the votes of a center that a row chose; more than any neighbor can get
_RANK_VOTES = 2**10  # a row gives its center's neighbor of rank r this many votes, divided by r + _RANK_OFFSET
_RANK_OFFSET = 4


class CandidateLists(NamedTuple):
    """Group g is the sorted rows from `row_offsets[g]`, and its list the `centers` from `center_offsets[g]`."""

    row_offsets: np.ndarray  # (n_groups + 1,) int64
    centers: np.ndarray  # int32
    center_offsets: np.ndarray  # (n_groups + 1,) int64


def build_candidate_lists(
    choices: np.ndarray, neighbors: np.ndarray, siblings: np.ndarray, min_group_rows: int, n_candidates: int
) -> CandidateLists:
    """Cut sorted rows into groups, and build their lists.

    Parameters
    ----------
    choices : (n_rows, n_choices) int32 array
        The best centers of each row, sorted by the first column. Negative entries are ignored.
    neighbors : (n_clusters, n_neighbors) int32 array
        The neighbors of each center, nearest first.
    siblings : (n_clusters,) int32 array
        A center that joins every list of this one, or -1.
    min_group_rows : int
        Consecutive clusters share a group until it has this many rows.
    n_candidates : int
        The neighbors that each list gets in addition to the chosen centers, excluding siblings.
    """
    row_offsets = np.empty(len(choices) // min_group_rows + 2, np.int64)
    n_groups = _cut_groups(as_kernel_input(choices), min_group_rows, row_offsets)
    row_offsets = row_offsets[: n_groups + 1]
    centers = np.empty(2 * (choices.size + n_groups * n_candidates), np.int32)
    center_offsets = np.zeros(n_groups + 1, np.int64)
    rank_votes = np.maximum(_RANK_VOTES // (np.arange(neighbors.shape[1]) + _RANK_OFFSET), 1)
    _fill_lists(
        as_kernel_input(choices),
        row_offsets,
        as_kernel_input(neighbors),
        as_kernel_input(siblings),
        rank_votes,
        n_candidates,
        np.zeros(len(neighbors), np.int64),
        np.empty(len(neighbors) + 1, np.int32),
        np.empty(len(neighbors), np.int64),
        centers,
        center_offsets,
    )
    return CandidateLists(row_offsets, centers[: center_offsets[-1]], center_offsets)


@kernel
def _cut_groups(choices: np.ndarray, min_group_rows: int, row_offsets: np.ndarray) -> int:
    row_offsets[0] = 0
    n_groups = 0
    for row in range(1, len(choices) + 1):
        if row == len(choices) or (
            choices[row, 0] != choices[row - 1, 0] and row - row_offsets[n_groups] >= min_group_rows
        ):
            n_groups += 1
            row_offsets[n_groups] = row
    return n_groups


@disable_refcounting
@kernel
def _fill_lists(
    choices: np.ndarray,
    row_offsets: np.ndarray,
    neighbors: np.ndarray,
    siblings: np.ndarray,
    rank_votes: np.ndarray,
    n_candidates: int,
    votes: np.ndarray,
    voted: np.ndarray,
    voted_counts: np.ndarray,
    centers: np.ndarray,
    center_offsets: np.ndarray,
) -> None:
    """`voted` lists the centers with nonzero `votes`: the chosen ones first."""
    end = 0
    for group in range(len(row_offsets) - 1):
        n_voted = 0
        for row in range(row_offsets[group], row_offsets[group + 1]):
            for center in choices[row]:
                if center >= 0:
                    voted[n_voted] = center
                    n_voted += votes[center] == 0
                    votes[center] += 1
        n_chosen = n_voted
        for i in range(n_chosen):
            voted_counts[i] = votes[voted[i]]
            votes[voted[i]] = _CHOSEN
        for i in range(n_chosen):
            for rank in range(len(rank_votes)):
                neighbor = np.uint32(neighbors[voted[i], rank])
                voted[np.uint64(n_voted)] = neighbor
                n_voted += votes[neighbor] == 0
                votes[neighbor] += voted_counts[i] * rank_votes[rank]
        max_votes = 0
        for i in range(n_chosen, n_voted):
            voted_counts[i] = votes[voted[i]]
            max_votes = max(max_votes, voted_counts[i])
        threshold = _find_threshold(voted_counts[n_chosen:n_voted], max_votes, n_candidates)
        n_tied = n_candidates - _count_above(voted_counts[n_chosen:n_voted], threshold)
        for center in voted[:n_voted]:
            is_tied = votes[center] == threshold and n_tied > 0
            n_tied -= is_tied
            if votes[center] > threshold or is_tied:
                centers[end] = center
                end += 1
                if siblings[center] >= 0:
                    centers[end] = siblings[center]
                    end += 1
            votes[center] = 0
        center_offsets[group + 1] = end


@disable_refcounting
@kernel
def _find_threshold(values: np.ndarray, max_value: int, count: int) -> int:
    """Return the lowest integer from 0 that at most `count` of `values` exceed."""
    low = 0
    high = max_value
    while low < high:
        middle = (low + high) // 2
        if _count_above(values, middle) <= count:
            high = middle
        else:
            low = middle + 1
    return low


@disable_refcounting
@kernel
def _count_above(values: np.ndarray, threshold: int) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] > threshold
    return count
