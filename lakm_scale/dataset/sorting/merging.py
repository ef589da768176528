"""Divide sorted files into key ranges that fit in memory. Each range is an independent task."""

import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.sorting.sorted_files import RowKey, SortedFile, read_key_range, write_sorted_file
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.limits import MIB

_BUFFER_COPIES = 10  # of a task: a range, its contiguous copy, the growing encoded file, and what the pool retains
_STATE_MEMORY_DIVISOR = 16  # of the budget; left for the states of the reduction, so that every thread gets a task
_MIN_BUFFER_BYTES = 16 * MIB  # below this, fewer tasks run at once instead of smaller ones
_READER_BYTES = 32 * MIB  # a decoded batch, its preprocessed copies and the buffers of the reader
_MAX_FAN_IN = 256  # a merge of more sequences would read slices that are too small
_INTERVALS_PER_BUFFER = 2 * _MAX_FAN_IN  # a range exceeds its planned size by at most one interval of each sequence

type SortedSequence = list[SortedFile]  # files with ascending, disjoint ranges of keys


class SortBudget(NamedTuple):
    """The sizes of one sort."""

    buffer_bytes: int  # of the rows that a task sorts at once
    max_fan_in: int

    @classmethod
    def from_context(cls, context: JobContext) -> SortBudget:
        budget = context.task_budget
        memory_bytes = budget.memory_bytes - budget.memory_bytes // _STATE_MEMORY_DIVISOR
        thread_bytes = (memory_bytes // budget.n_jobs - _READER_BYTES) // _BUFFER_COPIES
        process_bytes = (memory_bytes - _READER_BYTES) // _BUFFER_COPIES
        buffer_bytes = max(thread_bytes, min(process_bytes, _MIN_BUFFER_BYTES), MIB)
        return cls(min(buffer_bytes, get_chunking().segment_bytes), _MAX_FAN_IN)

    @property
    def task_bytes(self) -> int:
        return _BUFFER_COPIES * self.buffer_bytes + _READER_BYTES

    @property
    def interval_bytes(self) -> int:
        return self.buffer_bytes // _INTERVALS_PER_BUFFER


class KeyRange(NamedTuple):
    """The rows of `paths` from `start_key` up to `stop_key`. None is no bound."""

    paths: list[str]
    start_key: RowKey | None
    stop_key: RowKey | None

    def read(self) -> pa.Table:
        """Return the rows, of which there is at least one, as an unsorted keyed table."""
        return read_key_range(self.paths, self.start_key, self.stop_key)


def plan_key_ranges(
    context: JobContext, directory: str, files: Sequence[SortedFile], budget: SortBudget
) -> list[KeyRange]:
    """Return ascending ranges that cover the rows of `files`, each of about `budget.buffer_bytes` at most.

    More than `budget.max_fan_in` files are first merged into longer sequences in `directory`, and deleted.
    """
    sequences = [[file] for file in files]
    while len(sequences) > budget.max_fan_in:
        with context.profile_phase("merge"):
            sequences = _merge_sequences(context, directory, sequences, budget)
    return _split_sequences(sequences, budget.buffer_bytes)


def _merge_sequences(
    context: JobContext, directory: str, sequences: list[SortedSequence], budget: SortBudget
) -> list[SortedSequence]:
    groups = batched(sequences, budget.max_fan_in, strict=False)
    ranges_by_group = [_split_sequences(group, budget.buffer_bytes) for group in groups]
    merge = Reduction.collect(partial(_merge_range, directory, budget.interval_bytes), work_bytes=budget.task_bytes)
    merged_files = iter(context.run(merge, [key_range for ranges in ranges_by_group for key_range in ranges]))
    for sequence in sequences:
        for file in sequence:
            os.remove(file.path)
    return [list(islice(merged_files, len(ranges))) for ranges in ranges_by_group]


def _merge_range(directory: str, interval_bytes: int, key_range: KeyRange) -> SortedFile:
    return write_sorted_file(directory, key_range.read(), interval_bytes)


def _split_sequences(sequences: Sequence[SortedSequence], range_bytes: int) -> list[KeyRange]:
    files = [file for sequence in sequences for file in sequence]
    bounds = _select_bounds(files, range_bytes)
    ranges = [KeyRange([], start, stop) for start, stop in zip([None, *bounds], [*bounds, None], strict=True)]
    for file in files:
        first_range = bisect_right(bounds, file.interval_keys[0].item())
        for key_range in ranges[first_range : bisect_right(bounds, file.last_key) + 1]:
            key_range.paths.append(file.path)
    return ranges


def _select_bounds(files: list[SortedFile], range_bytes: int) -> list[RowKey]:
    """A bound is the start of a cluster, unless that leaves the range less than half full."""
    keys = np.concatenate([file.interval_keys for file in files])
    order = np.lexsort([keys[name] for name in reversed(RowKey._fields)])
    keys = keys[order]
    clusters = np.ascontiguousarray(keys["cluster"])
    offsets = np.append(0, np.concatenate([file.interval_bytes for file in files])[order].cumsum())
    bounds = []
    start = 0
    while (stop := max(int(offsets.searchsorted(offsets[start] + range_bytes, "right")) - 1, start + 1)) < len(keys):
        cluster_start = int(clusters.searchsorted(clusters[stop]))
        if 2 * (offsets[cluster_start] - offsets[start]) > range_bytes:
            bounds.append(RowKey(int(clusters[stop]), -np.inf, 0))
            start = cluster_start
        else:
            bounds.append(RowKey(*keys[stop].item()))
            start = stop
    return bounds
