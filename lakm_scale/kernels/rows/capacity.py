"""Greedy assignment of rows to clusters of limited capacity."""

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel


@kernel
def assign_first_available(
    candidates: np.ndarray, capacities: np.ndarray, stops_on_failure: bool, ranks: np.ndarray
) -> int:
    """Give each row, in order, its first candidate with a free slot. Return the number of rows visited.

    Parameters
    ----------
    candidates : (n_rows, n_candidates) int32 array
        The clusters of each row in order of preference. Negative entries are ignored.
    capacities : (n_clusters,) int64 array
        The free slots of each cluster, which are decremented in place.
    stops_on_failure : bool
        Whether to return the index of the first row whose candidates are all full.
    ranks : (n_rows,) int64 array
        Receives the column of each row's cluster, or -1.
    """
    for row in range(len(candidates)):
        ranks[row] = -1
        for rank in range(candidates.shape[1]):
            cluster = candidates[row, rank]
            if cluster >= 0 and capacities[cluster] > 0:
                capacities[cluster] -= 1
                ranks[row] = rank
                break
        if stops_on_failure and ranks[row] < 0:
            return row
    return len(candidates)
