"""Ragged arrays of (cluster, feature) columns, and the transposes and histograms that build them from rows.

Memory layout: the values of all columns are concatenated, cluster by cluster and then feature by feature, and delimited
by an array of offsets.

Error bound: transposes and unweighted histograms are exact. Sums have the rounding error of float64 summation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, kernel, reassociating_kernel
from lakm_scale.kernels.jit.intrinsics import prefetch, to_float64

N_BYTE_VALUES = 256
COST_RTOL = 2.0**-45  # costs within this relative tolerance differ only by rounding
# Weights below this fraction of a column's weight are rounding residue. On a distant outlier they would shift a mean.
WEIGHT_RTOL = 2.0**-44
_HISTOGRAM_FEATURES = 16  # features counted together, so that their histograms stay in the L1 cache
_HISTOGRAM_ROWS = 2048  # rows counted together, so that they stay in the L2 cache
_SUM_BLOCK_SIZE = 4096  # values that stay in cache while every interval is summed
_PREFETCH_ROWS = 12  # prefetch distance that hides the latency of a cache miss


class RaggedColumns(NamedTuple):
    """Concatenated columns, each unordered. Kernels reorder them in place."""

    values: np.ndarray  # float32 or float64
    weights: np.ndarray  # float64 and positive, or empty if every weight is 1
    bounds: np.ndarray  # (n_columns + 1,) int64: the offsets of the columns
    allocate: Callable[[int, Any], np.ndarray] = np.empty  # allocates scratch buffers that scale with a column's size

    @property
    def sizes(self) -> np.ndarray:
        """The (n_columns,) int64 number of values in each column."""
        return np.diff(self.bounds)

    @property
    def total_weights(self) -> np.ndarray:
        """The (n_columns,) float64 total weight of each column."""
        if not len(self.weights):
            return self.sizes.astype(np.float64)
        _, total_weights = self.compute_interval_means(-np.inf, np.inf)
        return total_weights[0]

    def compute_interval_means(self, low: Any, high: Any) -> tuple[np.ndarray, np.ndarray]:
        """Compute the weighted mean and the total weight of the values in closed intervals.

        Parameters
        ----------
        low, high : float or array
            The bounds, broadcast to (n_intervals, n_columns).

        Returns
        -------
        The means and the total weights, each (n_intervals, n_columns) float64. An empty interval has mean 0.
        """
        shape = np.broadcast_shapes(np.shape(low), np.shape(high), (1, len(self.sizes)))
        lower_bounds = np.array(np.broadcast_to(low, shape), self.values.dtype, order="C")
        upper_bounds = np.array(np.broadcast_to(high, shape), self.values.dtype, order="C")
        sums = np.zeros(shape)
        total_weights = np.zeros(shape)
        _sum_intervals(self.values, self.weights, self.bounds, lower_bounds, upper_bounds, sums, total_weights)
        return np.divide(sums, total_weights, out=sums, where=total_weights > 0), total_weights


@reassociating_kernel
def _sum_intervals(
    values: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    lower_bounds: np.ndarray,
    upper_bounds: np.ndarray,
    sums: np.ndarray,
    total_weights: np.ndarray,
) -> None:
    for column in range(len(bounds) - 1):
        for start in range(bounds[column], bounds[column + 1], _SUM_BLOCK_SIZE):
            stop = min(start + _SUM_BLOCK_SIZE, bounds[column + 1])
            for interval in range(len(lower_bounds)):
                low = lower_bounds[interval, column]
                high = upper_bounds[interval, column]
                total = 0.0
                total_weight = 0.0
                for i in range(np.uint64(start), np.uint64(stop)):
                    weight = weights[i] if len(weights) else 1.0
                    weight = weight if (low <= values[i]) & (values[i] <= high) else 0.0
                    total += weight * values[i]
                    total_weight += weight
                sums[interval, column] += total
                total_weights[interval, column] += total_weight


def make_columns_from_rows(points: np.ndarray, weights: np.ndarray | None, bounds: np.ndarray) -> RaggedColumns:
    """Transpose rows that are ordered by group into columns.

    Parameters
    ----------
    points : (n_samples, n_features) float32 or float64 array
    weights : (n_samples,) float64 array or None
        Row weights; None means that every weight is 1.
    bounds : (n_groups + 1,) int64 array
        The row offsets of the groups.
    """
    n_features = points.shape[1]
    sizes = np.diff(bounds)
    order = np.arange(len(points))

    def transpose_groups(rows: np.ndarray) -> np.ndarray:
        bits = np.empty(rows.size, f"u{rows.itemsize}")
        transpose_rows(as_kernel_input(rows.view(bits.dtype)), order, bounds, bounds[:-1] * n_features, sizes, bits)
        return bits.view(rows.dtype)

    column_weights = (
        np.empty(0) if weights is None else transpose_groups(np.repeat(weights[:, None], n_features, axis=1))
    )
    return RaggedColumns(
        transpose_groups(points), column_weights, np.append(0, np.cumsum(np.repeat(sizes, n_features)))
    )


def make_columns_from_histograms(histograms: np.ndarray, dtype: np.dtype) -> RaggedColumns:
    """Make columns of the distinct values, weighted by their counts.

    Parameters
    ----------
    histograms : (n_columns, N_BYTE_VALUES) array
        Counts, indexed by the value's bits as a uint8.
    dtype : int8 or uint8
    """
    min_value = int(np.iinfo(dtype).min)
    counts = np.roll(histograms, -min_value, axis=1)
    nonzero_indices = np.flatnonzero(counts)
    bounds = np.searchsorted(nonzero_indices, N_BYTE_VALUES * np.arange(len(counts) + 1))
    return RaggedColumns(
        (nonzero_indices % N_BYTE_VALUES + min_value).astype(np.float32),
        counts.take(nonzero_indices).astype(np.float64),
        bounds,
    )


def add_rows_to_histograms(
    points: np.ndarray, order: np.ndarray, bounds: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    """Add 8-bit rows to the histograms of their groups.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.
    order : int64 array
        Row indices, ordered by group.
    bounds : (n_groups + 1,) int64 array
        Group `g` consists of the rows `order[bounds[g] : bounds[g + 1]]`.
    weights : (n_samples,) float64 array
        Empty if every weight is 1.
    out : (n_groups, n_features, N_BYTE_VALUES) array
        The histograms, updated in place.
    """
    _count_rows(as_kernel_input(points.view(np.uint8)), order, bounds, as_kernel_input(weights), out)


@kernel
def _count_rows(
    points: np.ndarray, order: np.ndarray, bounds: np.ndarray, weights: np.ndarray, out: np.ndarray
) -> None:
    n_features = points.shape[1]
    flat_points = points.reshape(points.size)
    counts = out.reshape(out.size)
    address = np.int64(points.ctypes.data)
    for group in range(len(bounds) - 1):
        for start in range(bounds[group], bounds[group + 1], _HISTOGRAM_ROWS):
            for feature in range(0, n_features, _HISTOGRAM_FEATURES):
                histogram_start = np.uint64((group * n_features + feature) * N_BYTE_VALUES)
                rows = range(np.uint64(start), np.uint64(min(start + _HISTOGRAM_ROWS, bounds[group + 1])))
                if feature + _HISTOGRAM_FEATURES <= n_features and not len(weights):
                    for i in rows:
                        prefetch(
                            address
                            + order[min(i + np.uint64(_PREFETCH_ROWS), np.uint64(len(order) - 1))] * n_features
                            + feature
                        )
                        index = np.uint64(order[i] * n_features + feature)
                        for lane in range(np.uint64(_HISTOGRAM_FEATURES)):
                            counts[histogram_start + lane * np.uint64(N_BYTE_VALUES) + flat_points[index + lane]] += (
                                np.uint32(1)
                            )
                else:
                    for i in rows:
                        index = np.uint64(order[i] * n_features + feature)
                        weight = weights[order[i]] if len(weights) else 1.0
                        for lane in range(np.uint64(min(_HISTOGRAM_FEATURES, n_features - feature))):
                            counts[histogram_start + lane * np.uint64(N_BYTE_VALUES) + flat_points[index + lane]] += (
                                weight
                            )


@kernel
def add_columns_to_histograms(values: np.ndarray, weights: np.ndarray, sizes: np.ndarray, out: np.ndarray) -> None:
    """Add transposed 8-bit values to the histograms of their groups.

    Parameters
    ----------
    values : flat uint8 array
        Ordered by group, feature and row.
    weights : flat float64 array
        Ordered by group and row; empty if every weight is 1.
    sizes : (n_groups,) integer array
        Row counts.
    out : (n_groups, n_features, N_BYTE_VALUES) array
        The histograms, updated in place.
    """
    index = 0
    first_row = 0
    for group in range(len(sizes)):
        for feature in range(out.shape[1]):
            for row in range(sizes[group]):
                out[group, feature, values[np.uint64(index + row)]] += weights[first_row + row] if len(weights) else 1.0
            index += sizes[group]
        first_row += sizes[group]


@kernel
def transpose_rows(
    points: np.ndarray, order: np.ndarray, bounds: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray
) -> None:
    """Transpose the rows of each group into its columns.

    Four rows are read together. More would evict each other from the cache when the row size is a multiple of the page
    size.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.
    order : int64 array
        Row indices, ordered by group.
    bounds : (n_groups + 1,) int64 array
        Group `g` consists of the rows `order[bounds[g] : bounds[g + 1]]`.
    starts : (n_groups,) int64 array
        The index in `out` at which to write the first feature of each group's first row.
    sizes : (n_groups,) int64 array
        The full length of each of the group's columns.
    out : flat array
        With the dtype of `points`.
    """
    n_features = np.uint64(points.shape[1])
    flat_points = points.reshape(points.size)
    for group in range(len(sizes)):
        size = np.uint64(sizes[group])
        stop = bounds[group + 1]
        for i in range(bounds[group], stop - 3, 4):
            index = np.uint64(starts[group] + i - bounds[group])
            row0_start = np.uint64(order[i]) * n_features
            row1_start = np.uint64(order[i + 1]) * n_features
            row2_start = np.uint64(order[i + 2]) * n_features
            row3_start = np.uint64(order[i + 3]) * n_features
            for feature in range(n_features):
                values = (
                    flat_points[row0_start + feature],
                    flat_points[row1_start + feature],
                    flat_points[row2_start + feature],
                    flat_points[row3_start + feature],
                )
                out[index], out[index + np.uint64(1)], out[index + np.uint64(2)], out[index + np.uint64(3)] = values
                index += size
        for i in range(stop - (stop - bounds[group]) % 4, stop):
            index = np.uint64(starts[group] + i - bounds[group])
            row0_start = np.uint64(order[i]) * n_features
            for feature in range(n_features):
                out[index + feature * size] = flat_points[row0_start + feature]


@kernel
def append_runs(
    runs: np.ndarray,
    scales: np.ndarray,
    sizes: np.ndarray,
    n_features: int,
    stride: int,
    ends: np.ndarray,
    out: np.ndarray,
) -> None:
    """Append transposed values to their columns.

    Parameters
    ----------
    runs : flat array
        Ordered by group, feature and row.
    scales : flat float64 array
        A multiplier for each row, ordered by group and row; empty for no scaling.
    sizes : (n_groups,) integer array
        Row counts.
    n_features : int
    stride : int
        1, or 0 if `runs` has one run per group, which is copied to every feature.
    ends : (n_groups * n_features,) integer array
        The index in `out` at which to write each column.
    out : flat float array
    """
    index = 0
    first_row = 0
    for group in range(len(sizes)):
        size = sizes[group]
        for feature in range(n_features):
            source = np.uint64(index + feature * size * stride)
            target = np.uint64(ends[group * n_features + feature])
            if len(scales):
                for row in range(np.uint64(size)):
                    out[target + row] = to_float64(runs[source + row]) * scales[np.uint64(first_row) + row]
            else:
                for row in range(np.uint64(size)):
                    out[target + row] = to_float64(runs[source + row])
        index += size * (n_features if stride else 1)
        first_row += size
