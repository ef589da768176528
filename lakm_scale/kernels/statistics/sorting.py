"""Sort a batch of columns in place: a bucket sort, with NumPy's sort inside each bucket. Exact.

The memory layout is that of `RaggedColumns`.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import kernel
from lakm_scale.kernels.statistics.buckets import split_into_buckets
from lakm_scale.kernels.statistics.columns import RaggedColumns

SORT_BLOCK_BYTES = 2**22  # bounds the temporary memory of one NumPy sort call
_VALUE_BYTES = 4  # a float32, sorted in place
_WEIGHTED_VALUE_BYTES = 32  # a value, its weight, its sort index and the reordered copy of its weight
# Bucket table capacity: a constant, plus a multiple of the minimum bucket count, since buckets are uneven.
_BASE_BUCKET_CAPACITY = 2**12
_BUCKET_CAPACITY_FACTOR = 16


class SortedColumns(NamedTuple):
    """Columns whose values are in ascending order."""

    columns: RaggedColumns


def sort_columns(columns: RaggedColumns) -> SortedColumns:
    """Sort each column with its weights, in linear time: long columns are first split into blocks of bounded size."""
    values = columns.values
    weights = columns.weights
    bounds = columns.bounds
    if _is_sorted(values, bounds):
        return SortedColumns(columns)
    max_block_size = SORT_BLOCK_BYTES // (_WEIGHTED_VALUE_BYTES if len(weights) else _VALUE_BYTES)
    if columns.sizes.max() > max_block_size:
        offsets = np.append(
            0, np.cumsum(_BASE_BUCKET_CAPACITY + _BUCKET_CAPACITY_FACTOR * columns.sizes // max_block_size)
        )
        ends, counts = split_into_buckets(columns, np.full(len(bounds) - 1, max_block_size), offsets)
        bounds = np.concatenate(
            [[0], *(ends[offset : offset + count] for offset, count in zip(offsets, counts, strict=False))]
        )
    sizes = np.diff(bounds)
    run_starts = np.flatnonzero(np.diff(sizes, prepend=-1, append=-1))
    for first, stop in pairwise(run_starts.tolist()):  # blocks of equal size are sorted as the rows of a matrix
        blocks_per_call = max(1, max_block_size // max(int(sizes[first]), 1))
        for block in range(first, stop if sizes[first] > 1 else first, blocks_per_call):
            span = slice(bounds[block], bounds[min(block + blocks_per_call, stop)])
            shape = (-1, sizes[first])
            if sizes[first] > max_block_size and _is_sorted(values, bounds[block : block + 2]):
                continue
            if len(weights):
                order = values[span].reshape(shape).argsort(axis=1)
                weights[span] = np.take_along_axis(weights[span].reshape(shape), order, axis=1).ravel()
            values[span].reshape(shape).sort(axis=1)
    return SortedColumns(columns)


@kernel
def _is_sorted(values: np.ndarray, bounds: np.ndarray) -> bool:
    for column in range(len(bounds) - 1):
        for i in range(bounds[column] + 1, bounds[column + 1]):
            if values[i] < values[i - 1]:
                return False
    return True
