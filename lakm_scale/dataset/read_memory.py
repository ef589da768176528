"""The memory that a task needs to read one partition."""

import sys
from copy import replace

from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.limits import ResourceBudget

_BLOCKS_PER_TASK = 5  # that a task may hold at once: those read ahead, the current one and its converted copies
_BLOCK_BYTES_PER_ROW = 64  # for the labels, costs and other per-row results of one block
_PARTITION_BYTES_PER_ROW = 12  # for the positions and groups of one partition


def estimate_read_bytes(partition_rows: int, row_bytes: int, is_weighted: bool) -> int:
    """Estimate the peak memory of reading a partition whose blocks have rows of `row_bytes`."""
    chunking = get_chunking()
    block_rows = min(partition_rows, chunking.get_block_rows(partition_rows, row_bytes))
    return (
        min(_BLOCKS_PER_TASK * block_rows, 2 * partition_rows) * row_bytes
        + _BLOCK_BYTES_PER_ROW * min(partition_rows, chunking.max_block_rows)
        + (_PARTITION_BYTES_PER_ROW + FLOAT64_BYTES * is_weighted) * partition_rows
    )


def assume_largest_partitions(dataset: Dataset) -> Dataset:
    """Return a dataset for estimates only, whose first partition is as large as under any `memory_limit`.

    Partitions grow with the limit, so a limit that fits the current ones could be refused when it is applied.
    """
    from lakm_scale.conversion.sizing import select_segment_rows

    if dataset.scan_options is None or not dataset.n_bytes:
        return dataset
    first, *others = dataset.partitions
    stored_row_bytes = max(dataset.n_bytes // dataset.n_rows, 1)
    row_count = max(select_segment_rows(dataset.n_rows, stored_row_bytes, ResourceBudget(sys.maxsize, 1)), first.n_rows)
    read_bytes = estimate_read_bytes(row_count, dataset.n_features * dataset.dtype.itemsize, dataset.is_weighted)
    partitions = [replace(first, n_rows=row_count), *others]
    return replace(dataset, partitions=partitions, task_bytes=max(dataset.task_bytes, read_bytes))
