"""Recursive bucket partitioning (a partial distribution sort) of columns, with the moments of each bucket.

Memory layout: the values of `RaggedColumns` are reordered in place, so that buckets ascend; the values within a bucket
are unordered. Each column has a field-major float64 table with one entry per bucket.

Error bound: the partition is exact. Moments are float64 sums about a nearby value, which avoids cancellation.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel, reassociating_kernel
from lakm_scale.kernels.jit.intrinsics import finite_max, finite_min
from lakm_scale.kernels.statistics.columns import RaggedColumns

# The fields of a column's table, each with one entry per bucket.
START = 0  # index of the bucket's first value
CUMULATIVE_WEIGHT = 1  # total weight of all earlier buckets
LOW = 2  # minimum value
HIGH = 3  # maximum value
SUM = 4  # weighted sum of `value - LOW`
SQUARES = 5  # weighted sum of `(value - LOW) ** 2`
# Prefix sums that start at the median's bucket, so that they include no outlier from outside a window.
RUNNING_SUM = 6
RUNNING_SQUARES = 7
_N_FIELDS = 8
_ENTRY_BYTES = 8 * (_N_FIELDS + 1)  # the float64 fields and the int64 end of one bucket
_CAPACITY_FACTOR = 8  # maximum number of buckets for each `1 / resolution` of a column
_BINS_PER_BUCKET = 4  # bins are finer than the size limit, so that few of them need another split
_MAX_BINS = 2**14  # keeps the bin counters in cache
# A range that exceeds the caches is split into few bins, which limits the number of concurrent write streams.
_LARGE_RANGE_SIZE = 2**21
_LARGE_RANGE_BINS = 2**7
_RANGE_SAMPLE_SIZE = 256  # values sampled to estimate the minimum and maximum
_BLOCK_SIZE = 1024  # values whose bin indices are computed in one vectorized loop


class Buckets(NamedTuple):
    """Partitioned columns and their bucket tables."""

    columns: RaggedColumns
    tables: np.ndarray  # float64; (_N_FIELDS, capacity) for each column, with a sentinel after its last bucket
    offsets: np.ndarray  # (n_columns + 1,) int64: the start of each table, in entries
    counts: np.ndarray  # (n_columns,) int64: the number of buckets


def partition_into_buckets(columns: RaggedColumns, resolution: int) -> Buckets:
    """Reorder each column in place into buckets, and compute their moments.

    Parameters
    ----------
    columns : RaggedColumns
    resolution : int
        A bucket holds at most `1 / resolution` of its column's values, unless they are all equal.
    """
    sizes = columns.sizes
    offsets = np.append(0, np.cumsum(_get_table_capacity(sizes, resolution)))
    ends, counts = split_into_buckets(columns, np.maximum(sizes // resolution, 1), offsets)
    tables = np.empty(_N_FIELDS * offsets[-1])
    _summarize_buckets(columns.values, columns.weights, columns.bounds, ends, offsets, counts, tables)
    return Buckets(columns, tables, offsets, counts)


def estimate_bucket_bytes(sizes: np.ndarray, resolution: int) -> np.ndarray:
    """Return the bytes that `partition_into_buckets` allocates for the table of a column of each size in `sizes`."""
    return _ENTRY_BYTES * _get_table_capacity(sizes.astype(np.int64), resolution)


def _get_table_capacity(sizes: np.ndarray, resolution: int) -> np.ndarray:
    return np.minimum(sizes, _CAPACITY_FACTOR * resolution) + 1


def split_into_buckets(
    columns: RaggedColumns, max_bucket_sizes: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Reorder each column in place into buckets of ascending values.

    Parameters
    ----------
    columns : RaggedColumns
    max_bucket_sizes : (n_columns,) int64 array
        A bucket exceeds this only if its values are equal, or if the column's capacity is exhausted.
    offsets : (n_columns + 1,) int64 array
        Column `c` has capacity for `offsets[c + 1] - offsets[c]` buckets.

    Returns
    -------
    The int64 end index of each bucket, listed from `offsets[column]` on, and the (n_columns,) int64 bucket counts.
    """
    max_size = int(columns.sizes.max())
    scratch_values = columns.allocate(max_size, columns.values.dtype)
    scratch_weights = columns.allocate(min(max_size, len(columns.weights)), np.float64)
    ends = np.empty(offsets[-1], np.int64)
    counts = np.zeros(len(max_bucket_sizes), np.int64)
    bin_offsets = np.empty(_MAX_BINS, np.int64)
    bin_indices = np.empty(_BLOCK_SIZE, np.int32)
    _split_columns(
        columns.values,
        columns.weights,
        columns.bounds,
        max_bucket_sizes,
        offsets,
        scratch_values,
        scratch_weights,
        bin_offsets,
        bin_indices,
        ends,
        counts,
    )
    return ends, counts


@kernel
def _split_columns(
    values: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    max_bucket_sizes: np.ndarray,
    offsets: np.ndarray,
    scratch_values: np.ndarray,
    scratch_weights: np.ndarray,
    bin_offsets: np.ndarray,
    bin_indices: np.ndarray,
    ends: np.ndarray,
    counts: np.ndarray,
) -> None:
    for column in range(len(max_bucket_sizes)):
        # The column's part of `ends` holds finished buckets at its front, and a stack of pending ones at its back.
        start = bounds[column]
        max_size = max_bucket_sizes[column]
        finished_end = offsets[column]
        stack_top = offsets[column + 1] - 1
        ends[stack_top] = bounds[column + 1]
        while start < bounds[column + 1]:
            stop = ends[stack_top]
            n_bins = 0
            if stop - start > max_size:
                target_bin_count = (
                    _LARGE_RANGE_BINS
                    if stop - start > _LARGE_RANGE_SIZE
                    else min((stop - start) * _BINS_PER_BUCKET // (max_size + 1) + 1, _MAX_BINS)
                )
                n_bins = min(target_bin_count, stack_top - finished_end)
            if n_bins < 2 or not _distribute_into_bins(
                values, weights, start, stop, n_bins, scratch_values, scratch_weights, bin_offsets, bin_indices
            ):
                ends[finished_end] = stop
                start = stop
                finished_end += 1
                stack_top += 1
                continue
            for bin_index in range(n_bins - 2, -1, -1):  # adjacent small bins are merged into one bucket
                bin_end = start + bin_offsets[bin_index]
                bin_start = start + (bin_offsets[bin_index - 1] if bin_index else 0)
                if bin_start < bin_end < ends[stack_top] and (
                    ends[stack_top] - bin_start > max_size // _BINS_PER_BUCKET or ends[stack_top] == stop
                ):
                    stack_top -= 1
                    ends[stack_top] = bin_end
        counts[column] = finished_end - offsets[column]


@kernel
def _distribute_into_bins(
    values: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    n_bins: int,
    scratch_values: np.ndarray,
    scratch_weights: np.ndarray,
    bin_offsets: np.ndarray,
    bin_indices: np.ndarray,
) -> bool:
    """Counting-sort `values[start:stop]` into bins of equal width, and leave the bins' ends in `bin_offsets`.

    Returns False, with nothing moved, if the range of the values is zero or too extreme to divide into bins.
    """
    min_value = values[start]
    max_value = min_value
    # The range of a sample excludes rare outliers. All values are scanned only if the sample is constant.
    for i in range(start, stop, (stop - start) // _RANGE_SAMPLE_SIZE + 1):
        min_value = finite_min(min_value, values[i])
        max_value = finite_max(max_value, values[i])
    for i in range(np.uint64(start), np.uint64(stop if min_value == max_value else start)):
        min_value = finite_min(min_value, values[i])
        max_value = finite_max(max_value, values[i])
    low = np.float64(min_value)
    scale = n_bins / (np.float64(max_value) - min_value)
    if not 0 < scale < np.inf:
        return False
    for bin_index in range(n_bins):
        bin_offsets[bin_index] = 0
    for first in range(start, stop, _BLOCK_SIZE):
        for i in range(_find_bins(values, first, stop, low, scale, n_bins, bin_indices)):
            bin_offsets[np.uint32(bin_indices[i])] += 1
    total = 0
    for bin_index in range(n_bins):
        bin_size = bin_offsets[bin_index]
        bin_offsets[bin_index] = total
        total += bin_size
    for first in range(start, stop, _BLOCK_SIZE):
        for i in range(_find_bins(values, first, stop, low, scale, n_bins, bin_indices)):
            destination = np.uint64(bin_offsets[np.uint32(bin_indices[i])])
            bin_offsets[np.uint32(bin_indices[i])] += 1
            scratch_values[destination] = values[np.uint64(first) + i]
            if len(weights):
                scratch_weights[destination] = weights[np.uint64(first) + i]
    for i in range(np.uint64(stop - start)):
        values[np.uint64(start) + i] = scratch_values[i]
    for i in range(np.uint64(stop - start if len(weights) else 0)):
        weights[np.uint64(start) + i] = scratch_weights[i]
    return True


@kernel
def _find_bins(
    values: np.ndarray, first: int, stop: int, low: float, scale: float, n_bins: int, bin_indices: np.ndarray
) -> np.uint64:
    """Write the clipped bin index of up to `_BLOCK_SIZE` values from `first` on, and return their count."""
    count = np.uint64(min(_BLOCK_SIZE, stop - first))
    last_bin = n_bins - 1.0
    for i in range(count):
        position = (values[np.uint64(first) + i] - low) * scale
        position = position if position > 0 else 0.0
        bin_indices[i] = np.int32(position if position < last_bin else last_bin)
    return count


@kernel
def get_bucket_table(tables: np.ndarray, offsets: np.ndarray, column: int) -> np.ndarray:
    """Return the (_N_FIELDS, capacity) view of the table of `column`."""
    first = offsets[column]
    stop = offsets[column + 1]
    return tables[_N_FIELDS * first : _N_FIELDS * stop].reshape(_N_FIELDS, stop - first)


@kernel
def find_bucket(table: np.ndarray, low: int, high: int, cumulative_weight: float) -> int:
    """Return the last bucket in [low, high] that starts at or before `cumulative_weight`, by branchless bisection."""
    count = high - low + 1
    while count > 1:
        half = count >> 1
        low += half * (table[CUMULATIVE_WEIGHT, np.uint64(low + half)] <= cumulative_weight)
        count -= half
    return low


@kernel
def compute_bucket_moments(table: np.ndarray, bucket: int, center: float) -> tuple[float, float]:
    """Return the weighted sums of `value - center` and of its square over `bucket`."""
    index = np.uint64(bucket)
    shift = table[LOW, index] - center
    bucket_weight = table[CUMULATIVE_WEIGHT, index + np.uint64(1)] - table[CUMULATIVE_WEIGHT, index]
    return table[SUM, index] + bucket_weight * shift, table[SQUARES, index] + shift * (
        2 * table[SUM, index] + bucket_weight * shift
    )


@reassociating_kernel
def _summarize_buckets(
    values: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    ends: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
    tables: np.ndarray,
) -> None:
    for column in range(len(counts)):
        table = get_bucket_table(tables, offsets, column)
        n_buckets = counts[column]
        start = bounds[column]
        cumulative_weight = 0.0
        for bucket in range(n_buckets):
            stop = ends[offsets[column] + bucket]
            low = values[start]
            high = low
            origin = np.float64(low)
            bucket_weight = 0.0
            total = 0.0
            squares = 0.0
            for i in range(np.uint64(start), np.uint64(stop)):
                weight = weights[i] if len(weights) else 1.0
                offset = values[i] - origin
                low = finite_min(low, values[i])
                high = finite_max(high, values[i])
                bucket_weight += weight
                total += weight * offset
                squares += weight * offset * offset
            shift = origin - low
            table[START, bucket] = start
            table[CUMULATIVE_WEIGHT, bucket] = cumulative_weight
            table[LOW, bucket] = low
            table[HIGH, bucket] = high
            table[SUM, bucket] = total + bucket_weight * shift
            table[SQUARES, bucket] = squares + shift * (2 * total + bucket_weight * shift)
            start = stop
            cumulative_weight += bucket_weight
        table[START, n_buckets] = start
        table[CUMULATIVE_WEIGHT, n_buckets] = cumulative_weight
        table[LOW, n_buckets] = np.inf
        table[HIGH, n_buckets] = np.inf
        median_bucket = find_bucket(table, 0, n_buckets, cumulative_weight / 2)
        for direction in (1, -1):
            total = 0.0
            squares = 0.0
            table[RUNNING_SUM, median_bucket] = 0.0
            table[RUNNING_SQUARES, median_bucket] = 0.0
            for bucket in range(median_bucket + direction, n_buckets + 1 if direction > 0 else -1, direction):
                bucket_sum, bucket_squares = compute_bucket_moments(
                    table, bucket - (direction > 0), table[LOW, median_bucket]
                )
                total += direction * bucket_sum
                squares += direction * bucket_squares
                table[RUNNING_SUM, bucket] = total
                table[RUNNING_SQUARES, bucket] = squares
