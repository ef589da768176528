"""Hash-based Bernoulli sampling: select the rows whose hash lies in a cyclic window of the hash range.

Memory layout: each run of a store is ordered by hash bucket, so a window is at most two slices, which binary search
finds. Other inputs are tested row by row.

Error bound: the row test is exact. Slices cover complete buckets, so they are a superset of the window.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel
from lakm_scale.kernels.rows.grouping import HASH_BUCKET_SHIFT, HASH_RANGE, N_HASH_BUCKETS, hash_row_key

# Columns of the output of `find_hash_window_slices`.
_WRAPPED_START, _WRAPPED_STOP, _START, _STOP = range(4)


@kernel
def select_rows_by_hash(
    positions: np.ndarray,
    first_key: int,
    offset: int,
    groups: np.ndarray,
    weights: np.ndarray,
    rates: np.ndarray,
    selected_rows: np.ndarray,
    draws: np.ndarray,
) -> int:
    """Select the rows whose draw, uniform in [0, 1), is below `rates[group] * weight`, and return their count.

    Parameters
    ----------
    positions : (n_samples,) integer array
        The position of each row in input order.
    first_key : int
        The row key of position 0.
    offset : int
        The start of the hash window, in [0, HASH_RANGE).
    groups : (n_samples,) int32 array
        The group index of each row.
    weights : (n_samples,) float64 array
        Empty if every weight is 1.
    rates : (n_groups,) float64 array
        Sampling probability per unit of weight.
    selected_rows, draws : (n_samples,) integer and float64 arrays
        Outputs: the index and the draw of each selected row.
    """
    count = 0
    for i in range(len(positions)):
        draw = ((hash_row_key(first_key + positions[i]) - offset) & (HASH_RANGE - 1)) / HASH_RANGE
        if draw < rates[np.uint32(groups[i])] * (weights[i] if len(weights) else 1.0):
            selected_rows[count] = i
            draws[count] = draw
            count += 1
    return count


@kernel
def find_hash_window_slices(
    positions: np.ndarray, first_key: int, offset: int, bounds: np.ndarray, rates: np.ndarray, out: np.ndarray
) -> None:
    """Find, for each run, two slices that contain all rows whose draw is below the run's rate.

    Parameters
    ----------
    positions : (n_samples,) integer array
        The position of each row in input order.
    first_key : int
        The row key of position 0.
    offset : int
        The start of the hash window, in [0, HASH_RANGE).
    bounds : (n_runs + 1,) integer array
        The row offsets of the runs.
    rates : (n_runs,) float64 array
        Sampling probabilities.
    out : (n_runs, 4) int64 array
        Output: start and stop of the part that wraps around the hash range, then those of the main part.
    """
    for run in range(len(rates)):
        low = bounds[run]
        high = bounds[run + 1]
        first_bucket = offset >> HASH_BUCKET_SHIFT
        stop_bucket = ((offset + np.int64(min(rates[run], 1.0) * HASH_RANGE)) >> HASH_BUCKET_SHIFT) + 1
        start = _find_bucket_start(positions, first_key, low, high, first_bucket)
        out[run, _WRAPPED_START] = low
        out[run, _WRAPPED_STOP] = _find_bucket_start(positions, first_key, low, start, stop_bucket - N_HASH_BUCKETS)
        out[run, _START] = start
        out[run, _STOP] = _find_bucket_start(positions, first_key, start, high, stop_bucket)


@kernel
def _find_bucket_start(positions: np.ndarray, first_key: int, low: int, high: int, bucket: int) -> int:
    """Return the first row in [low, high) whose hash bucket is at least `bucket`, or `high` if there is none."""
    while low < high and bucket > 0:
        middle = (low + high) // 2
        if hash_row_key(first_key + positions[middle]) >> HASH_BUCKET_SHIFT < bucket:
            low = middle + 1
        else:
            high = middle
    return low
