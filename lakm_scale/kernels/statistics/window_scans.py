"""Sliding-window scans of sorted columns: univariate least trimmed squares, least trimmed deviations and the shorth.

Memory layout: sorted `RaggedColumns`, and float64 prefix sums of one column at a time. The prefix weights are an empty
array if the values are unweighted.

Error bound: the search is exhaustive. Costs within `COST_RTOL` tie, and weights below `WEIGHT_RTOL` are ignored. Prefix
sums start inside the window, so values outside it cause no cancellation.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, disable_refcounting, inlined_kernel, kernel
from lakm_scale.kernels.jit.intrinsics import finite_min
from lakm_scale.kernels.statistics.columns import COST_RTOL, WEIGHT_RTOL, RaggedColumns
from lakm_scale.kernels.statistics.sorting import SortedColumns

_BLOCK_SIZE = 64  # windows evaluated in one vectorized loop


def find_min_cost_means(ordered: SortedColumns, window_weights: np.ndarray) -> np.ndarray:
    """Find the mean of the window with the minimum sum of squared deviations; the leftmost wins a tie.

    Parameters
    ----------
    ordered : SortedColumns
    window_weights : (n_alphas, n_columns) float64 array
        The total weight of each window.

    Returns
    -------
    The (n_alphas, n_columns) float64 means.
    """
    return _find_min_cost_centers(ordered.columns, window_weights, is_manhattan=False)


def find_min_cost_medians(ordered: SortedColumns, window_weights: np.ndarray) -> np.ndarray:
    """Find the median of the window with the minimum sum of absolute deviations; the leftmost wins a tie.

    Parameters
    ----------
    ordered : SortedColumns
    window_weights : (n_alphas, n_columns) float64 array
        The total weight of each window.

    Returns
    -------
    The (n_alphas, n_columns) float64 medians.
    """
    return _find_min_cost_centers(ordered.columns, window_weights, is_manhattan=True)


def _find_min_cost_centers(columns: RaggedColumns, window_weights: np.ndarray, is_manhattan: bool) -> np.ndarray:
    capacity = int(columns.sizes.max()) + 1
    out = np.zeros(window_weights.shape)
    prefix_weights = columns.allocate(capacity if len(columns.weights) else 0, np.float64)
    sums = columns.allocate(capacity, np.float64)
    squares = columns.allocate(capacity, np.float64)
    _scan_columns(
        columns.values,
        columns.weights,
        columns.bounds,
        as_kernel_input(np.ascontiguousarray(window_weights)),
        is_manhattan,
        prefix_weights,
        sums,
        squares,
        out,
    )
    return out


@disable_refcounting
@kernel
def _scan_columns(
    all_values: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    window_weights: np.ndarray,
    is_manhattan: bool,
    prefix_weights: np.ndarray,
    sums: np.ndarray,
    squares: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the center of each minimum-cost window to `out`.

    An optimal window starts or ends at a value boundary, so only those positions are evaluated. Prefix sums start at an
    anchor inside the window. The median is the anchor of every window with more than half of the weight, and of the
    lower half too, unless a wide gap separates the two.
    """
    for column in range(len(bounds) - 1):
        values = all_values[bounds[column] : bounds[column + 1]]
        n_values = len(values)
        anchor = -1
        _compute_prefix_weights(weights, bounds[column], n_values, prefix_weights)
        total_weight = _get_weight_before(prefix_weights, n_values)
        median = _advance_to_weight(prefix_weights, n_values, 0, total_weight / 2)
        for alpha_index in range(len(window_weights) if n_values else 0):
            window_weight = min(window_weights[alpha_index, column], total_weight)
            weight_tolerance = WEIGHT_RTOL * window_weight if len(weights) else 0.0
            start = 0.0
            end = window_weight
            first = 0
            middle = 0
            stop = 0
            min_cost = np.inf
            anchor = anchor if anchor == median else -1
            while True:
                # The window spans the cumulative weights [start, end]. Its first and last values may count partially.
                first = min(_advance_to_weight(prefix_weights, n_values, first, start + weight_tolerance), n_values - 1)
                stop = _advance_to_weight(prefix_weights, n_values, stop, end + weight_tolerance)
                tail_weight = end - _get_weight_before(prefix_weights, stop)
                tail_weight = tail_weight if tail_weight > weight_tolerance and stop < n_values else 0.0
                last = max(stop - (tail_weight == 0), first)
                borders_median = (
                    last + 1 == median < n_values and values[median] - values[last] <= values[last] - values[first]
                )
                if not first <= anchor <= last + borders_median:
                    anchor = median if first <= median <= last + borders_median else last
                    low = first
                    max_end = _get_weight_before(prefix_weights, anchor + 1) + window_weight
                    high = min(_advance_to_weight(prefix_weights, n_values, stop, max_end) + 1, n_values)
                    if anchor == median:
                        low = 0
                        high = n_values
                    _compute_prefix_moments(values, weights, bounds[column], low, anchor, high, sums, squares)
                last_start = min(anchor, n_values - int(window_weight))
                if not len(weights):  # jump to the best window that contains this anchor
                    first = _find_min_cost_start(sums, squares, first, last_start, int(window_weight), is_manhattan)
                    start = float(first)
                    stop = first + int(window_weight)
                    last = stop - 1
                center = np.float64(values[anchor])
                head_weight = _get_weight_before(prefix_weights, first + 1) - start
                left_offset = values[first] - center
                right_offset = values[min(stop, n_values - 1)] - center
                start_sum = sums[first + 1] - head_weight * left_offset
                end_sum = sums[stop] + tail_weight * right_offset
                if is_manhattan:
                    midpoint = start + window_weight / 2
                    middle = min(
                        _advance_to_weight(prefix_weights, n_values, middle, midpoint + weight_tolerance), last
                    )
                    weight_into_middle = midpoint - _get_weight_before(prefix_weights, middle)
                    middle_sum = sums[middle] + weight_into_middle * (values[middle] - center)
                    middle_sum = start_sum + window_weight / 2 * left_offset if middle == first else middle_sum
                    cost = start_sum + end_sum - 2 * middle_sum
                    lower_middle = middle - (weight_into_middle <= weight_tolerance and middle > first)
                    window_center = (np.float64(values[lower_middle]) + values[middle]) / 2
                else:
                    cost = (
                        squares[stop]
                        + tail_weight * right_offset * right_offset
                        - squares[first + 1]
                        + head_weight * left_offset * left_offset
                    )
                    cost -= (end_sum - start_sum) ** 2 / window_weight
                    window_center = center + (end_sum - start_sum) / window_weight
                if cost < min_cost * (1 - COST_RTOL):
                    min_cost = max(cost, 0.0)
                    out[alpha_index, column] = window_center
                if stop == n_values or min_cost == 0 or (not len(weights) and last_start + window_weight == n_values):
                    break
                if not len(weights):
                    start = last_start + 1.0
                    end = last_start + 1 + window_weight
                elif head_weight < _get_weight_before(prefix_weights, stop + 1) - end:
                    start = _get_weight_before(prefix_weights, first + 1)
                    end = start + window_weight
                else:
                    end = _get_weight_before(prefix_weights, stop + 1)
                    start = end - window_weight


@kernel
def _compute_prefix_weights(weights: np.ndarray, first: int, n_values: int, prefix_weights: np.ndarray) -> None:
    """Set `prefix_weights[i]` to the total weight of the first `i` values of the column that starts at `first`."""
    total = 0.0
    for i in range(n_values + 1 if len(weights) else 0):
        prefix_weights[i] = total
        total += weights[first + i] if i < n_values else 0.0


@inlined_kernel
def _get_weight_before(prefix_weights: np.ndarray, index: int) -> float:
    """Return the total weight of the values before `index`."""
    return prefix_weights[np.uint64(index)] if len(prefix_weights) else float(index)


@inlined_kernel
def _advance_to_weight(prefix_weights: np.ndarray, n_values: int, index: int, max_weight: float) -> int:
    """Return the last index in [index, n_values] that has at most `max_weight` before it."""
    if not len(prefix_weights):
        return min(int(max_weight), n_values)
    while index < n_values and prefix_weights[np.uint64(index + 1)] <= max_weight:
        index += 1
    return index


@disable_refcounting
@kernel
def _compute_prefix_moments(
    values: np.ndarray,
    weights: np.ndarray,
    first: int,
    low: int,
    anchor: int,
    high: int,
    sums: np.ndarray,
    squares: np.ndarray,
) -> None:
    """Compute prefix sums of `value - values[anchor]` and of its square over [low, high], zero at `anchor`.

    Both directions run in one loop, so that their dependency chains overlap.
    """
    center = np.float64(values[anchor])
    upper_sum = 0.0
    upper_squares = 0.0
    lower_sum = 0.0
    lower_squares = 0.0
    sums[anchor] = 0.0
    squares[anchor] = 0.0
    for step in range(max(high - anchor, anchor - low)):
        if anchor + step < high:
            i = np.uint64(anchor + step)
            offset = values[i] - center
            weight = weights[np.uint64(first) + i] if len(weights) else 1.0
            upper_sum += weight * offset
            upper_squares += weight * offset * offset
            sums[i + np.uint64(1)] = upper_sum
            squares[i + np.uint64(1)] = upper_squares
        if anchor - step > low:
            i = np.uint64(anchor - step - 1)
            offset = values[i] - center
            weight = weights[np.uint64(first) + i] if len(weights) else 1.0
            lower_sum -= weight * offset
            lower_squares -= weight * offset * offset
            sums[i] = lower_sum
            squares[i] = lower_squares


@inlined_kernel
def _compute_unweighted_cost(
    sums: np.ndarray, squares: np.ndarray, first: np.uint64, size: int, is_manhattan: bool
) -> float:
    """Return the cost of the window of `size` unweighted values that starts at `first`."""
    end = first + np.uint64(size)
    if is_manhattan:
        return sums[end] + sums[first] - sums[first + np.uint64(size // 2)] - sums[end - np.uint64(size // 2)]
    return squares[end] - squares[first] - (sums[end] - sums[first]) ** 2 * (1 / size)


@disable_refcounting
@kernel
def _find_min_cost_start(
    sums: np.ndarray, squares: np.ndarray, first: int, last_start: int, size: int, is_manhattan: bool
) -> int:
    """Return the start, in [first, last_start], of the minimum-cost window; the leftmost wins a tie."""
    min_cost = np.inf
    best_start = first
    for start in range(first, last_start + 1, _BLOCK_SIZE):
        cost = _compute_unweighted_cost(sums, squares, np.uint64(start), size, is_manhattan)
        for i in range(np.uint64(start), np.uint64(min(start + _BLOCK_SIZE, last_start + 1))):
            cost = finite_min(cost, _compute_unweighted_cost(sums, squares, i, size, is_manhattan))
        if max(cost, 0.0) < min_cost * (1 - COST_RTOL):
            min_cost = max(cost, 0.0)
            best_start = start
    while (
        best_start < last_start
        and _compute_unweighted_cost(sums, squares, np.uint64(best_start), size, is_manhattan) * (1 - COST_RTOL)
        > min_cost
    ):
        best_start += 1
    return best_start


def find_shortest_intervals(ordered: SortedColumns, window_weights: np.ndarray) -> np.ndarray:
    """Find the shortest interval that contains each total weight; the leftmost wins a tie.

    Parameters
    ----------
    ordered : SortedColumns
    window_weights : (n_alphas, n_columns) float64 array
        The total weight of each window.

    Returns
    -------
    A (2, n_alphas, n_columns) float64 array: the lower bounds, then the upper bounds.
    """
    columns = ordered.columns
    out = np.zeros((2, *window_weights.shape))
    lower_bounds, upper_bounds = out
    prefix_weights = columns.allocate(int(columns.sizes.max()) + 1 if len(columns.weights) else 0, np.float64)
    _scan_intervals(
        columns.values,
        columns.weights,
        columns.bounds,
        as_kernel_input(np.ascontiguousarray(window_weights)),
        prefix_weights,
        lower_bounds,
        upper_bounds,
    )
    return out


@kernel
def _scan_intervals(
    all_values: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    window_weights: np.ndarray,
    prefix_weights: np.ndarray,
    lower_bounds: np.ndarray,
    upper_bounds: np.ndarray,
) -> None:
    for column in range(len(bounds) - 1):
        values = all_values[bounds[column] : bounds[column + 1]]
        n_values = len(values)
        _compute_prefix_weights(weights, bounds[column], n_values, prefix_weights)
        for alpha_index in range(len(window_weights) if n_values else 0):
            total_weight = _get_weight_before(prefix_weights, n_values)
            min_length = np.inf
            best_start = n_values
            window_weight = max(
                min(window_weights[alpha_index, column], total_weight) - WEIGHT_RTOL * total_weight, 0.0
            )
            # A strided scan finds an upper bound on the length, with which the full scan skips most blocks.
            for step in (_BLOCK_SIZE, 1):
                first = 0
                last = 0
                while first < n_values:
                    last = _advance_to_weight(
                        prefix_weights,
                        n_values,
                        max(last, first),
                        _get_weight_before(prefix_weights, first) + window_weight,
                    )
                    if last == n_values:
                        break
                    length = np.float64(values[last]) - values[first]
                    if length < min_length or (length == min_length and first < best_start):
                        min_length = length
                        best_start = first
                        lower_bounds[alpha_index, column] = values[first]
                        upper_bounds[alpha_index, column] = values[last]
                    is_full_block = (
                        step == 1 and first % _BLOCK_SIZE == 0 and last + _BLOCK_SIZE < n_values and not len(weights)
                    )
                    first += (
                        _BLOCK_SIZE
                        if is_full_block
                        and not _has_shorter_interval(values, first, last, min_length, first < best_start)
                        else step
                    )


@inlined_kernel
def _has_shorter_interval(values: np.ndarray, first: int, last: int, min_length: float, or_equal: bool) -> bool:
    """Return whether any of `_BLOCK_SIZE` intervals, from [first, last] on, is shorter than `min_length`."""
    if np.float64(values[last]) - values[first + _BLOCK_SIZE] > min_length:
        return False
    count = 0
    for i in range(np.uint64(_BLOCK_SIZE)):
        length = np.float64(values[np.uint64(last) + i]) - values[np.uint64(first) + i]
        count += (length < min_length) | ((length == min_length) & or_equal)
    return count > 0
