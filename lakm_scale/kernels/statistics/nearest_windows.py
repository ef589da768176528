"""Weighted one-dimensional nearest neighbors: the mean and variance of the window around a pivot.

A pivot's window is the given total weight of a column's values that are nearest the pivot; the lower value wins a tie.
The buckets that lie completely inside it, its core, contribute their precomputed moments. Quickselect runs only on the
values of the boundary buckets.

Memory layout: `Buckets`, and a float64 scratch buffer with one row per field of the boundary values.

Error bound: the selection is exact up to `WEIGHT_RTOL`, and variances within `COST_RTOL` tie. Moments are float64 sums
about a value in or near the window.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, disable_refcounting, kernel, reassociating_kernel
from lakm_scale.kernels.jit.intrinsics import finite_max, finite_min
from lakm_scale.kernels.statistics.buckets import (
    CUMULATIVE_WEIGHT,
    HIGH,
    LOW,
    RUNNING_SQUARES,
    RUNNING_SUM,
    START,
    Buckets,
    compute_bucket_moments,
    find_bucket,
    get_bucket_table,
)
from lakm_scale.kernels.statistics.columns import COST_RTOL, WEIGHT_RTOL
from lakm_scale.kernels.statistics.quickselect import N_QUANTILE_FIELDS, THRESHOLD, quickselect_groups

_N_BINS = 64  # histogram bins in each round of selection
_QUICKSELECT_SIZE = 16  # stop at this many values: another histogram would have mostly empty bins
# The scratch buffer starts with a constant plus a fraction of the longest column, and grows on overflow.
_BASE_CAPACITY = 2**12
_CAPACITY_DIVISOR = 32
_GROWTH_FACTOR = 4
# Rows of the scratch buffer. Selection reorders the first two, so the weights are stored twice.
_N_SCRATCH_ROWS = 4
_DISTANCE, _DISTANCE_WEIGHT, _VALUE, _VALUE_WEIGHT = range(_N_SCRATCH_ROWS)
# Positions of a value relative to the window's radius, in the order in which they fill the window.
_N_SIDES = 3
_INSIDE, _LEFT_EDGE, _RIGHT_EDGE = range(_N_SIDES)


class WindowMoments(NamedTuple):
    """The float64 weighted mean and variance of each window."""

    means: np.ndarray
    variances: np.ndarray


def find_nearest_windows(buckets: Buckets, pivots: np.ndarray, window_weights: np.ndarray) -> WindowMoments:
    """Compute the moments of the window around each pivot.

    Parameters
    ----------
    buckets : Buckets
    pivots : (n_columns, n_pivots) array
    window_weights : (n_columns,) float64 array
        The total weight of each column's windows.

    Returns
    -------
    Arrays of shape (n_columns, n_pivots).
    """
    return _find_windows(buckets, pivots[:, :, None], window_weights)


def find_min_variance_windows(buckets: Buckets, grid: np.ndarray, window_weights: np.ndarray) -> WindowMoments:
    """Find each column's window of minimum variance among a grid of pivots; the leftmost wins a tie.

    Parameters
    ----------
    buckets : Buckets
    grid : (n_columns, n_pivots) array
        Pivots in any order.
    window_weights : (n_columns,) float64 array
        The total weight of each column's windows.

    Returns
    -------
    Arrays of shape (n_columns,).
    """
    windows = _find_windows(buckets, np.sort(grid)[:, None], window_weights)
    return WindowMoments(windows.means[:, 0], windows.variances[:, 0])


def _find_windows(buckets: Buckets, grids: np.ndarray, window_weights: np.ndarray) -> WindowMoments:
    grids = np.array(grids, np.float64, order="C")
    window_weights = as_kernel_input(np.ascontiguousarray(window_weights))
    means = np.zeros(grids.shape[:2])
    variances = np.zeros(grids.shape[:2])
    columns = buckets.columns
    bins = np.empty(_N_BINS)
    # The arguments of `quickselect_groups` for one group and one target.
    selection_bounds = np.zeros(2, np.int64)
    selection_target = np.empty((1, 1))
    quantile = np.empty((N_QUANTILE_FIELDS, 1, 1))
    capacity = _BASE_CAPACITY + int(columns.sizes.max()) // _CAPACITY_DIVISOR
    while True:
        scratch_buffer = columns.allocate(_N_SCRATCH_ROWS * capacity, np.float64).reshape(_N_SCRATCH_ROWS, capacity)
        is_complete = _sweep_grids(
            columns.values,
            columns.weights,
            buckets.tables,
            buckets.offsets,
            buckets.counts,
            grids,
            window_weights,
            scratch_buffer,
            bins,
            selection_bounds,
            selection_target,
            quantile,
            means,
            variances,
        )
        if is_complete:
            return WindowMoments(means, variances)
        capacity *= _GROWTH_FACTOR


@disable_refcounting
@kernel
def _sweep_grids(
    values: np.ndarray,
    weights: np.ndarray,
    tables: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    grids: np.ndarray,
    window_weights: np.ndarray,
    scratch_buffer: np.ndarray,
    bins: np.ndarray,
    selection_bounds: np.ndarray,
    selection_target: np.ndarray,
    quantile: np.ndarray,
    means: np.ndarray,
    variances: np.ndarray,
) -> bool:
    """Write the best window of each ascending grid in the (n_columns, n_grids, n_pivots) `grids`.

    Moving a pivot toward the mean of its window never increases the variance. Of the pivots in that interval, only the
    last can be optimal, so a sweep from both ends visits a small fraction of the grid.

    Returns False if `scratch_buffer` is too small.
    """
    distances = scratch_buffer[_DISTANCE]
    distance_weights = scratch_buffer[_DISTANCE_WEIGHT]
    for column in range(len(counts)):
        table = get_bucket_table(tables, offsets, column)
        n_buckets = counts[column]
        window_weight = min(window_weights[column], table[CUMULATIVE_WEIGHT, n_buckets])
        median_bucket = find_bucket(table, 0, n_buckets, table[CUMULATIVE_WEIGHT, n_buckets] / 2)
        weight_tolerance = WEIGHT_RTOL * window_weight if len(weights) else 0.0
        first_end = find_bucket(table, 0, n_buckets, window_weight)
        last_start = find_bucket(table, 0, n_buckets, table[CUMULATIVE_WEIGHT, n_buckets] - window_weight)
        for grid in range(grids.shape[1] if n_buckets else 0):
            pivots = grids[column, grid]
            best_mean = 0.0
            min_variance = np.inf
            # The sweep alternates between both ends of the grid; `direction` points from `current` to `opposite`.
            current = 0
            opposite = len(pivots) - 1
            direction = 1
            while (opposite - current) * direction >= 0:
                pivot = min(max(pivots[current], table[LOW, 0]), table[HIGH, n_buckets - 1])
                first, core_start, core_end, end = _locate_window(
                    table, n_buckets, pivot, window_weight, first_end, last_start
                )
                count = _gather_boundary_values(values, weights, table, first, core_start, pivot, scratch_buffer, 0)
                count = _gather_boundary_values(values, weights, table, core_end, end, pivot, scratch_buffer, count)
                if count > scratch_buffer.shape[1]:
                    return False
                remaining_weight = window_weight - (
                    table[CUMULATIVE_WEIGHT, core_end] - table[CUMULATIVE_WEIGHT, core_start]
                )
                radius = -1.0
                if remaining_weight > weight_tolerance and count:
                    selection_bounds[1], selection_target[0, 0] = _select_distance_bin(
                        distances, distance_weights, count, remaining_weight - weight_tolerance, bins
                    )
                    quickselect_groups(distances, distance_weights, selection_bounds, selection_target, quantile)
                    radius = quantile[THRESHOLD, 0, 0]
                center, total, squares = _compute_core_moments(table, core_start, core_end, median_bucket, pivot)
                if core_start == core_end:  # the pivot may lie far from its window
                    boundary_offset, _ = _compute_boundary_moments(
                        scratch_buffer, count, pivot, radius, remaining_weight, weight_tolerance, center
                    )
                    center += boundary_offset / window_weight
                boundary_sum, boundary_squares = _compute_boundary_moments(
                    scratch_buffer, count, pivot, radius, remaining_weight, weight_tolerance, center
                )
                shift = (total + boundary_sum) / window_weight
                mean = center + shift
                variance = max((squares + boundary_squares) / window_weight - shift * shift, 0.0)
                if variance < min_variance * (1 - COST_RTOL) or (
                    variance <= min_variance * (1 + COST_RTOL) and mean < best_mean
                ):
                    best_mean = mean
                    min_variance = variance
                next_pivot = _find_next_pivot(pivots, current, opposite, direction, mean)
                if (mean - pivots[current]) * direction > 0:
                    current = next_pivot
                else:
                    current = opposite
                    opposite = next_pivot
                    direction = -direction
            means[column, grid] = best_mean
            variances[column, grid] = min_variance
    return True


@disable_refcounting
@kernel
def _locate_window(
    table: np.ndarray, n_buckets: int, pivot: float, window_weight: float, first_end: int, last_start: int
) -> tuple[int, int, int, int]:
    """Return buckets `first <= core_start <= core_end <= end`, where the window is between the two nested ranges.

    The window contains [core_start, core_end) and is contained in [first, end). It slides right while the value after
    its end is nearer the pivot than its first value. The leftmost window ends in bucket `first_end`, and the rightmost
    starts in `last_start`.
    """
    # `right` and `last` are the buckets in which the windows that start at `first` and `core_start` end.
    first = -1
    core_start = min(last_start + 1, n_buckets)
    right = first_end
    last = n_buckets
    while core_start - first > 1:
        start = (first + core_start) >> 1
        end_bucket = find_bucket(table, right, last, table[CUMULATIVE_WEIGHT, start] + window_weight)
        if pivot - table[LOW, start] > table[HIGH, end_bucket] - pivot:
            first = start
            right = end_bucket
        else:
            core_start = start
            last = end_bucket
    if first < 0:
        first = 0
        right = last
    while core_start < n_buckets and pivot - table[LOW, core_start] > table[LOW, last] - pivot:
        core_start += 1
        while (
            last < n_buckets
            and table[CUMULATIVE_WEIGHT, last + 1] <= table[CUMULATIVE_WEIGHT, core_start] + window_weight
        ):
            last += 1
    # A heavy value at the left end makes many buckets on the right ambiguous; their distances resolve most of them.
    end = _find_first_beyond(table, LOW, right + 1, last + 1, pivot, pivot - table[LOW, first])
    if core_start:
        right = _find_first_beyond(table, HIGH, right, last, pivot, pivot - table[HIGH, core_start - 1])
    return first, min(core_start, right), right, min(end, n_buckets)


@disable_refcounting
@kernel
def _find_first_beyond(table: np.ndarray, field: int, low: int, high: int, pivot: float, distance: float) -> int:
    """Return the first bucket in [low, high) whose `field` is at least `distance` above `pivot`, or else `high`."""
    while low < high:
        middle = (low + high) >> 1
        if table[field, middle] - pivot >= distance:
            high = middle
        else:
            low = middle + 1
    return low


@disable_refcounting
@kernel
def _gather_boundary_values(
    values: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    first: int,
    end: int,
    pivot: float,
    scratch_buffer: np.ndarray,
    count: int,
) -> int:
    """Append the values of buckets [first, end) to `scratch_buffer`, and return the new `count`.

    A constant bucket becomes one entry. If the result exceeds the capacity, the buffer is incomplete.
    """
    for bucket in range(first, end):
        start = np.uint64(table[START, bucket])
        is_constant = table[LOW, bucket] == table[HIGH, bucket]
        size = 1 if is_constant else int(table[START, bucket + 1] - table[START, bucket])
        destination = np.uint64(count)
        count += size
        for i in range(np.uint64(size if count <= scratch_buffer.shape[1] else 0)):
            value = np.float64(values[start + i])
            weight = weights[start + i] if len(weights) else 1.0
            weight = table[CUMULATIVE_WEIGHT, bucket + 1] - table[CUMULATIVE_WEIGHT, bucket] if is_constant else weight
            scratch_buffer[_DISTANCE, destination + i] = abs(value - pivot)
            scratch_buffer[_DISTANCE_WEIGHT, destination + i] = weight
            scratch_buffer[_VALUE, destination + i] = value
            scratch_buffer[_VALUE_WEIGHT, destination + i] = weight
    return count


@disable_refcounting
@kernel
def _select_distance_bin(
    distances: np.ndarray, distance_weights: np.ndarray, count: int, remaining_weight: float, bins: np.ndarray
) -> tuple[int, float]:
    """Keep only the distances in the histogram bin where the cumulative weight reaches `remaining_weight`.

    Returns the number of distances kept, and the weight that remains to be selected from them.
    """
    while count > _QUICKSELECT_SIZE:
        low = distances[0]
        high = low
        for i in range(np.uint64(count)):
            low = finite_min(low, distances[i])
            high = finite_max(high, distances[i])
        scale = (_N_BINS - 1) / (high - low)
        if not 0 < scale < np.inf:
            break
        for bin_index in range(_N_BINS):
            bins[bin_index] = 0
        for i in range(np.uint64(count)):
            bins[np.uint32(np.int64((distances[i] - low) * scale))] += distance_weights[i]
        selected_bin = 0
        size = np.uint64(0)
        last_bin = np.int64((high - low) * scale)
        while selected_bin < last_bin and bins[selected_bin] < remaining_weight:
            remaining_weight -= bins[selected_bin]
            selected_bin += 1
        for i in range(np.uint64(count)):
            distance = distances[i]
            distances[size] = distance
            distance_weights[size] = distance_weights[i]
            size += np.uint64(np.int64((distance - low) * scale) == selected_bin)
        count = int(np.int64(size))
    return count, remaining_weight


@disable_refcounting
@kernel
def _compute_core_moments(
    table: np.ndarray, first: int, end: int, median_bucket: int, pivot: float
) -> tuple[float, float, float]:
    """Return a reference value, and the weighted sum and sum of squares about it of buckets [first, end)."""
    if first <= median_bucket < end:
        total = table[RUNNING_SUM, end] - table[RUNNING_SUM, first]
        return table[LOW, median_bucket], total, table[RUNNING_SQUARES, end] - table[RUNNING_SQUARES, first]
    center = table[LOW, first] if first < end else pivot
    total = 0.0
    squares = 0.0
    for bucket in range(first, end):
        added_sum, added_squares = compute_bucket_moments(table, bucket, center)
        total += added_sum
        squares += added_squares
    return center, total, squares


@disable_refcounting
@reassociating_kernel
def _compute_boundary_moments(
    scratch_buffer: np.ndarray,
    count: int,
    pivot: float,
    radius: float,
    remaining_weight: float,
    weight_tolerance: float,
    center: float,
) -> tuple[float, float]:
    """Return the sum and sum of squares about `center` of the nearest `remaining_weight` of boundary values."""
    total = 0.0
    squares = 0.0
    for side in range(_N_SIDES):
        side_weight = 0.0
        added_sum = 0.0
        added_squares = 0.0
        for i in range(np.uint64(count if remaining_weight > weight_tolerance else 0)):
            difference = scratch_buffer[_VALUE, i] - pivot
            offset = scratch_buffer[_VALUE, i] - center
            is_included = (
                abs(difference) < radius
                if side == _INSIDE
                else difference == (-radius if side == _LEFT_EDGE else radius)
            )
            weight = scratch_buffer[_VALUE_WEIGHT, i] if is_included else 0.0
            side_weight += weight
            added_sum += weight * offset
            added_squares += weight * offset * offset
        fraction = remaining_weight / side_weight if side_weight > remaining_weight else 1.0
        total += fraction * added_sum
        squares += fraction * added_squares
        remaining_weight = max(remaining_weight - side_weight, 0.0)
    return total, squares


@disable_refcounting
@kernel
def _find_next_pivot(pivots: np.ndarray, current: int, opposite: int, direction: int, mean: float) -> int:
    """Return the index of the last pivot between `current` and `mean`, or else of the next distinct pivot."""
    candidate = current + direction
    while (opposite - candidate) * direction > 0 and (
        pivots[candidate] == pivots[current] or (mean - pivots[candidate + direction]) * direction >= 0
    ):
        candidate += direction
    return candidate
