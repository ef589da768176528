"""Weighted order statistics for each group of values: randomized quickselect, counting sort and histogram selection.

Memory layout: the values of all groups are concatenated in one array, delimited by `bounds`.

Error bound: every threshold is one of the input values. Only the float64 sums of weights are rounded.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, disable_refcounting, kernel

# Indices of the fields of `WeightedQuantiles` in the output of `quickselect_groups`.
N_QUANTILE_FIELDS = 3
THRESHOLD, _TIE_FRACTION, _WEIGHTED_SUM = range(N_QUANTILE_FIELDS)
# Indices of the last axis of `bins` and of `brackets` in `add_scores_to_bins`.
_BIN_WEIGHT, _BIN_MIN, _BIN_MAX = range(3)
_BRACKET_LOW, _BRACKET_HIGH = range(2)
# Knuth's MMIX linear congruential generator chooses pivots. Its low bits have short periods and are discarded.
_LCG_MULTIPLIER = 6364136223846793005
_LCG_INCREMENT = 1442695040888963407
_LCG_DISCARDED_BITS = 33


class WeightedQuantiles(NamedTuple):
    """Weighted quantiles, as float64 arrays with the shape of the targets.

    A target weight consists of all values below the threshold, and the tie fraction of each value equal to it.
    """

    thresholds: np.ndarray
    tie_fractions: np.ndarray
    sums: np.ndarray  # the weighted sum of the values within the target weight


def argsort_by_group(groups: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort row indices by group, stably.

    Parameters
    ----------
    groups : (n_samples,) int32 array
        The group index of each row.
    n_groups : int
        Rows whose group is `n_groups` or more are omitted.

    Returns
    -------
    The int64 row indices, and the (n_groups + 1,) int64 offsets of the groups in them.
    """
    order = np.empty(len(groups), np.int64)
    bounds = np.zeros(n_groups + 2, np.int64)
    _counting_sort(as_kernel_input(groups), bounds, order)
    return order[: bounds[-1]], bounds[:-1]


def rank_within_groups(groups: np.ndarray, n_groups: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of `argsort_by_group`, and the int64 rank of each of those rows within its group."""
    order, bounds = argsort_by_group(groups, n_groups)
    return order, np.arange(len(order)) - np.repeat(bounds[:-1], np.diff(bounds))


@kernel
def _counting_sort(groups: np.ndarray, bounds: np.ndarray, order: np.ndarray) -> None:
    n_groups = len(bounds) - 2
    for group in groups:
        if group < n_groups:
            bounds[group + 2] += 1
    for i in range(1, len(bounds)):
        bounds[i] += bounds[i - 1]
    for row in range(len(groups)):
        if groups[row] < n_groups:
            order[bounds[groups[row] + 1]] = row
            bounds[groups[row] + 1] += 1


def compute_group_quantiles(
    groups: np.ndarray, values: np.ndarray, weights: np.ndarray | None, targets: np.ndarray
) -> WeightedQuantiles:
    """Find, in each group, the smallest value whose cumulative weight reaches each target.

    Parameters
    ----------
    groups : (n_samples,) int32 array
        The group index of each row.
    values : (n_samples,) float64 array
    weights : (n_samples,) float64 array or None
        Row weights; None means that every weight is 1.
    targets : (n_groups,) or (n_targets, n_groups) array
        Cumulative weights. Ascending targets reuse earlier partitioning.

    Returns
    -------
    The quantiles. The threshold of an empty group is infinity.
    """
    target_matrix = np.ascontiguousarray(np.atleast_2d(targets), np.float64)
    order, bounds = argsort_by_group(groups, target_matrix.shape[1])
    out = np.zeros((N_QUANTILE_FIELDS, *target_matrix.shape))
    quickselect_groups(
        values[order],
        np.ones(len(order)) if weights is None else weights[order],
        bounds,
        as_kernel_input(target_matrix),
        out,
    )
    return WeightedQuantiles(*out.reshape(N_QUANTILE_FIELDS, *np.shape(targets)))


@disable_refcounting
@kernel
def quickselect_groups(
    values: np.ndarray, weights: np.ndarray, bounds: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> None:
    """Run weighted quickselect on each group, reordering `values` and `weights` in place.

    Parameters
    ----------
    values, weights : (n_values,) float64 arrays
    bounds : (n_groups + 1,) int64 array
        The offsets of the groups in `values`.
    targets : (n_targets, n_groups) float64 array
        Cumulative weights.
    out : (N_QUANTILE_FIELDS, n_targets, n_groups) float64 array
        Output. Until a target is processed, its threshold entry holds the end index of its search range.
    """
    random_state = np.uint64(1)
    for group in range(targets.shape[1]):
        low = bounds[group]
        below_weight = 0.0
        below_sum = 0.0
        for target_index in range(len(targets)):
            out[THRESHOLD, target_index, group] = bounds[group + 1]
        for target_index in range(len(targets)):
            target = targets[target_index, group]
            high = np.int64(out[THRESHOLD, target_index, group])
            if target <= below_weight:
                low = bounds[group]
                below_weight = 0.0
                below_sum = 0.0
            out[THRESHOLD, target_index, group] = np.inf
            while low < high:
                random_state = random_state * np.uint64(_LCG_MULTIPLIER) + np.uint64(_LCG_INCREMENT)
                pivot = values[low + np.int64(random_state >> np.uint64(_LCG_DISCARDED_BITS)) % (high - low)]
                less_end, less_weight, less_sum = _partition_below(values, weights, low, high, pivot)
                if less_weight > 0 and below_weight + less_weight >= target:
                    high = less_end
                    later_index = target_index + 1
                    cumulative_weight = below_weight + less_weight
                    while (
                        later_index < len(targets)
                        and targets[later_index - 1, group] <= targets[later_index, group] <= cumulative_weight
                    ):
                        out[THRESHOLD, later_index, group] = less_end
                        later_index += 1
                    continue
                tied_end, tied_weight, _ = _partition_below(
                    values, weights, less_end, high, np.nextafter(pivot, np.inf)
                )
                low = less_end
                below_weight += less_weight
                below_sum += less_sum
                if (
                    tied_end == high
                    or (tied_weight > 0 and below_weight + tied_weight >= target)
                    or not np.isfinite(pivot)
                ):
                    included_weight = min(max(target - below_weight, 0.0), tied_weight)
                    out[THRESHOLD, target_index, group] = pivot
                    out[_TIE_FRACTION, target_index, group] = included_weight / tied_weight if tied_weight > 0 else 0.0
                    out[_WEIGHTED_SUM, target_index, group] = below_sum + included_weight * pivot
                    break
                low = tied_end
                below_weight += tied_weight
                below_sum += tied_weight * pivot


@disable_refcounting
@kernel
def _partition_below(
    values: np.ndarray, weights: np.ndarray, low: int, high: int, limit: float
) -> tuple[int, float, float]:
    """Branchless Lomuto partition. Return the end index, total weight and weighted sum of the values below `limit`."""
    end = np.uint64(low)
    for i in range(np.uint64(low), np.uint64(high)):
        value = values[i]
        weight = weights[i]
        values[i] = values[end]
        weights[i] = weights[end]
        values[end] = value
        weights[end] = weight
        end += np.uint64(value < limit)
    total_weight = 0.0
    weighted_sum = 0.0
    for i in range(np.uint64(low), end):
        total_weight += weights[i]
        weighted_sum += weights[i] * values[i]
    return int(np.int64(end)), total_weight, weighted_sum


@kernel
def add_scores_to_bins(
    groups: np.ndarray,
    bits: np.ndarray,
    weights: np.ndarray,
    brackets: np.ndarray,
    bins: np.ndarray,
    bracketed_rows: np.ndarray,
) -> int:
    """Add scores to a histogram per group, and list the rows inside their group's bracket.

    Scores and brackets are the int64 bits of non-negative float64 values, which sort in the same order. Bins of equal
    width in bits narrow a bracket quickly whatever its range.

    Parameters
    ----------
    groups : (n_samples,) int32 array
        The group index of each row.
    bits : (n_samples,) int64 array
        The scores.
    weights : (n_samples,) float64 array
        Empty if every weight is 1.
    brackets : (n_groups, 2) int64 array
        Inclusive lower and upper bounds.
    bins : (n_groups, n_inner_bins + 2, 3) float64 array
        Updated: total weight, minimum and maximum. The first bin is for scores below the bracket, the last for those
        above.
    bracketed_rows : (n_samples,) integer array
        Output: the indices of the rows inside a bracket of more than one value.

    Returns
    -------
    The number of rows listed.
    """
    n_inner_bins = bins.shape[1] - 2
    count = 0
    for i in range(len(groups)):
        group = np.uint32(groups[i])
        weight = weights[i] if len(weights) else 1.0
        if group >= len(brackets) or weight == 0:
            continue
        low = brackets[group, _BRACKET_LOW]
        high = brackets[group, _BRACKET_HIGH]
        bin_index = np.uint64((bits[i] > high) * (n_inner_bins + 1))
        if np.uint64(bits[i] - low) <= np.uint64(high - low):
            bin_index = np.uint64(1 + (bits[i] - low) // ((high - low) // n_inner_bins + 1))
            bracketed_rows[count] = i
            count += low < high
        score = np.int64(bits[i]).view(np.float64)
        bins[group, bin_index, _BIN_WEIGHT] += weight
        bins[group, bin_index, _BIN_MIN] = min(bins[group, bin_index, _BIN_MIN], score)
        bins[group, bin_index, _BIN_MAX] = max(bins[group, bin_index, _BIN_MAX], score)
    return count
