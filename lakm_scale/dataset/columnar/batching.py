"""Divide the (group, feature) columns into tasks, and estimate the memory of each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.columnar.layout import ColumnLayout
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.kernels.statistics.columns import N_BYTE_VALUES
from lakm_scale.kernels.statistics.sorting import SORT_BLOCK_BYTES
from lakm_scale.limits import MIB, ResourceBudget

_BATCH_BYTES = 16 * MIB  # amortizes the overhead of a task
_MIN_READ_BYTES = MIB // 8  # from each tile; shorter reads are dominated by their latency
_HISTOGRAM_BIN_BYTES = 128  # a bin's count, value and weight, and the working arrays of the selection kernels
_COLUMN_OVERHEAD_BYTES = 2**10  # the per-column arrays, whatever the column's length
_PREFIX_SUM_BYTES = 16  # of working arrays for each value of the longest column
_MIN_VALUE_BYTES = 4  # narrower values are widened to float32


class ColumnTask(NamedTuple):
    """Consecutive columns: all features of several groups, or some features of one group."""

    groups: slice
    dims: slice
    n_bytes: int  # estimated peak memory

    def count_rows(self, dataset: Dataset) -> int:
        """Return the task's progress in rows. The counts of the tasks of one group add up to its row count."""
        n_rows = int(dataset.group_counts[self.groups].sum())
        return n_rows * self.dims.stop // dataset.n_features - n_rows * self.dims.start // dataset.n_features


def plan_column_tasks(
    budget: ResourceBudget, layout: ColumnLayout, dataset: Dataset, column_bytes: int | np.ndarray, n_tiles: int
) -> list[ColumnTask]:
    """Return tasks that cover all columns in order.

    Parameters
    ----------
    column_bytes : int or (n_groups,) integer array
        The memory that each column needs besides its values and their sorting.
    n_tiles : int
        The number of tiles in scratch files.
    """
    # Every task reads from every tile, so with more tiles the tasks must grow, or the reads would shrink.
    batch_bytes = min(max(_BATCH_BYTES, _MIN_READ_BYTES * n_tiles), budget.memory_bytes // budget.n_jobs)
    return list(_iter_tasks(layout, dataset.group_counts[:-1].astype(np.int64), column_bytes, batch_bytes))


def get_paged_task_bytes(budget: ResourceBudget) -> int:
    """Return the memory of a task that exceeds the budget and is paged. Each needs a second core for its pager."""
    return budget.memory_bytes // max(budget.n_jobs // 2, 1)


def get_max_task_bytes(budget: ResourceBudget, tasks: list[ColumnTask]) -> int:
    """Return the memory that the largest of `tasks` will use."""
    paged_bytes = get_paged_task_bytes(budget)
    return int(max(task.n_bytes if task.n_bytes <= budget.memory_bytes else paged_bytes for task in tasks))


def _iter_tasks(
    layout: ColumnLayout, group_sizes: np.ndarray, extra_column_bytes: int | np.ndarray, batch_bytes: int
) -> Iterator[ColumnTask]:
    n_features = layout.n_features
    column_bytes, working_bytes = _estimate_group_memory(layout, group_sizes)
    column_bytes += extra_column_bytes
    cumulative_bytes = np.append(0, np.cumsum(column_bytes * n_features))
    group = 0
    while group < len(group_sizes):
        stop = int(np.searchsorted(cumulative_bytes, cumulative_bytes[group] + batch_bytes, "right")) - 1
        if stop > group:
            n_bytes = cumulative_bytes[stop] - cumulative_bytes[group] + working_bytes[group:stop].max()
            yield ColumnTask(slice(group, stop), slice(0, n_features), n_bytes)
        else:
            stop = group + 1
            n_dims = max(1, batch_bytes // int(column_bytes[group]))
            n_bytes = n_dims * column_bytes[group] + working_bytes[group]
            for dim in range(0, n_features, n_dims):
                yield ColumnTask(slice(group, stop), slice(dim, min(dim + n_dims, n_features)), n_bytes)
        group = stop


def _estimate_group_memory(layout: ColumnLayout, group_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each group, the bytes of one column and those of the working arrays that a task's columns reuse."""
    n_groups = len(group_sizes)
    if layout.dtype.itemsize == 1:
        return np.full(n_groups, _HISTOGRAM_BIN_BYTES * N_BYTE_VALUES), np.full(n_groups, SORT_BLOCK_BYTES)
    value_bytes = max(layout.dtype.itemsize, _MIN_VALUE_BYTES) + FLOAT64_BYTES * layout.is_weighted
    column_bytes = _COLUMN_OVERHEAD_BYTES + value_bytes * group_sizes
    return column_bytes, SORT_BLOCK_BYTES + (_PREFIX_SUM_BYTES + value_bytes) * group_sizes
