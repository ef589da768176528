"""Weighted coordinate-wise medians of clusters in memory: by histogram for 8-bit rows, else by quickselect.

Memory layout: a batch of features of one cluster is transposed, so that each column is contiguous.

Error bound: exact, except that cumulative weights within `_HALF_WEIGHT_RTOL` of one half count as one half.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights, kernel
from lakm_scale.kernels.jit.intrinsics import to_float64
from lakm_scale.kernels.statistics.columns import N_BYTE_VALUES
from lakm_scale.kernels.statistics.quickselect import N_QUANTILE_FIELDS, THRESHOLD, quickselect_groups

_MAX_BATCH_VALUES = 2**18  # bounds the transposed copy of a cluster's rows
_HALF_WEIGHT_RTOL = 1e-11  # fraction of the total weight: halves that differ only by rounding count as equal
_HISTOGRAM_COLUMNS = 16  # this many float64 histograms fit in the L1 cache
_GATHER_ROWS = 16  # float32 values in one cache line


def compute_column_medians(
    points: np.ndarray, weights: np.ndarray | None, order: np.ndarray, bounds: np.ndarray, out: np.ndarray
) -> None:
    """Compute the median of each feature in each cluster. Between two middle values, the median is their mean.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.
    weights : (n_samples,) float64 array or None
        Positive row weights.
    order : int64 array
        Row indices, ordered by group.
    bounds : (n_groups + 1,) int64 array
        Group `g` consists of the rows `order[bounds[g] : bounds[g + 1]]`.
    out : (n_groups, n_features) float64 array
        Output. The row of an empty cluster is not modified.
    """
    if points.itemsize == 1:
        kernel_weights = as_kernel_weights(weights)
        histograms = np.zeros((_HISTOGRAM_COLUMNS, N_BYTE_VALUES))
        _compute_byte_medians(
            as_kernel_input(points), kernel_weights, order, bounds, np.iinfo(points.dtype).min, histograms, out
        )
        return
    for cluster in np.flatnonzero(np.diff(bounds)):
        rows = order[bounds[cluster] : bounds[cluster + 1]]
        row_weights = None if weights is None else weights[rows]
        batch_columns = max(1, _MAX_BATCH_VALUES // len(rows))
        for start in range(0, points.shape[1], batch_columns):
            columns = np.empty(
                (min(batch_columns, points.shape[1] - start), len(rows)), np.promote_types(points.dtype, "f4")
            )
            _gather_columns(as_kernel_input(points), rows, start, columns)
            out[cluster, start : start + batch_columns] = _select_medians(columns, row_weights)


def _select_medians(columns: np.ndarray, row_weights: np.ndarray | None) -> np.ndarray:
    """Return the median of each row of the (n_columns, n_rows) `columns`, which may be reordered."""
    n_columns, n_rows = columns.shape
    if row_weights is None or row_weights.min() == row_weights.max():
        columns.partition(n_rows // 2, axis=1)
        upper = columns[:, n_rows // 2].astype(np.float64)
        return upper if n_rows % 2 else (upper + columns[:, : n_rows // 2].max(axis=1)) / 2
    half_weights = np.outer(
        row_weights.sum() / 2 * np.array([1 - _HALF_WEIGHT_RTOL, 1 + _HALF_WEIGHT_RTOL]), np.ones(n_columns)
    )
    values = columns.astype(np.float64, copy=False).ravel()
    out = np.zeros((N_QUANTILE_FIELDS, len(half_weights), n_columns))
    quickselect_groups(
        values, np.tile(row_weights, n_columns), np.arange(n_columns + 1) * n_rows, as_kernel_input(half_weights), out
    )
    return out[THRESHOLD].mean(axis=0)


@kernel
def _gather_columns(points: np.ndarray, rows: np.ndarray, start: int, out: np.ndarray) -> None:
    """Set `out[j, i] = points[rows[i], start + j]`, one cache line of each column at a time."""
    for first in range(0, len(rows), _GATHER_ROWS):
        for j in range(np.uint64(len(out))):
            for i in range(np.uint64(first), np.uint64(min(first + _GATHER_ROWS, len(rows)))):
                out[j, i] = to_float64(points[np.uint64(rows[i]), np.uint64(start) + j])


@kernel
def _compute_byte_medians(
    points: np.ndarray,
    weights: np.ndarray,
    order: np.ndarray,
    bounds: np.ndarray,
    min_value: int,
    histograms: np.ndarray,
    out: np.ndarray,
) -> None:
    """Compute medians of 8-bit rows. `histograms` is a scratch buffer that is zero on entry and on return."""
    for cluster in range(len(out)):
        for start in range(0, points.shape[1] if bounds[cluster] < bounds[cluster + 1] else 0, len(histograms)):
            width = min(len(histograms), points.shape[1] - start)
            total_weight = 0.0
            for row in order[bounds[cluster] : bounds[cluster + 1]]:
                weight = weights[row] if len(weights) else 1.0
                total_weight += weight
                for j in range(np.uint64(width)):
                    histograms[j, np.uint8(points[np.uint64(row), np.uint64(start) + j] - min_value)] += weight
            for j in range(width):
                bin_index = 0
                cumulative_weight = histograms[j, 0]
                bin_sum = 0
                for tolerance_factor in (1 - _HALF_WEIGHT_RTOL, 1 + _HALF_WEIGHT_RTOL):
                    while 2 * cumulative_weight < total_weight * tolerance_factor and bin_index < N_BYTE_VALUES - 1:
                        bin_index += 1
                        cumulative_weight += histograms[j, bin_index]
                    bin_sum += bin_index
                out[cluster, start + j] = bin_sum / 2 + min_value
                for bin_index in range(N_BYTE_VALUES):
                    histograms[j, bin_index] = 0
