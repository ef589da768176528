"""Divide stores, seekable readers and streams that are yet to be converted into partitions."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

import numpy as np

from lakm_scale.chunking import get_chunking
from lakm_scale.conversion.shard_groups import group_shards
from lakm_scale.conversion.sizing import select_segment_rows
from lakm_scale.dataset.input.descriptor import InputDescriptor
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.partitions import ReaderPartition, SegmentPartition
from lakm_scale.formats.labels.encoding import to_label_array
from lakm_scale.formats.reader import Reader, SeekableReader
from lakm_scale.kernels.rows.grouping import make_row_key
from lakm_scale.limits import ResourceBudget
from lakm_scale.pairing.keys import count_total_rows
from lakm_scale.store.manifest import Segment, SegmentEntry
from lakm_scale.store.reader import Store

# With many centers, a partition is limited by its work, so that a small input still occupies every core.
_TARGET_PARTITION_MULTIPLICATIONS = 2**26
_MIN_PARTITION_ROWS = 256  # fewer would not repay the overhead of a task
# The fixed cost of a row and of a center, expressed as extra centers and extra features.
_CENTER_OVERHEAD = 8
_FEATURE_OVERHEAD = 16


def partition_in_place(descriptor: InputDescriptor, budget: ResourceBudget) -> OpenedInput:
    """Partition the store or the seekable readers of `descriptor`."""
    if descriptor.store is not None:
        return partition_store(descriptor.store, descriptor.store.path)
    return partition_readers(descriptor, descriptor.readers, budget)


def partition_store(store: Store, name: str) -> OpenedInput:
    """Make one partition of each segment. `name` stands for the store in messages."""
    manifest = store.manifest
    partitions = [
        _make_segment_partition(name, first_row, segment)
        for first_row, segment in zip(store.segment_offsets, store.segments, strict=False)
    ]
    return OpenedInput(
        name,
        partitions,
        store.n_features,
        store.dtype,
        labels=to_label_array(manifest.label_values),
        label_counts=np.array(manifest.label_counts, np.int64),
        store=store,
        unmatched_count=manifest.table_metadata.get("unmatched_rows", 0),
    )


def partition_readers(descriptor: InputDescriptor, readers: Sequence[Reader], budget: ResourceBudget) -> OpenedInput:
    """Divide seekable `readers`, those of `descriptor` or of a copy of its points, into row ranges."""
    first = readers[0]
    partition_rows = _select_partition_rows(readers, descriptor.n_centers, budget)
    partitions = []
    shard_offset = 0
    for group in group_shards(readers):
        reader = group.to_single_reader()
        assert isinstance(reader, SeekableReader)
        partitions += [
            ReaderPartition(
                name=reader.name,
                first_row=shard_offset + start,
                row_in_shard=start,
                first_row_key=make_row_key(group.first_shard, start),
                n_rows=min(partition_rows, reader.n_rows - start),
                reader=reader,
            )
            for start in range(0, reader.n_rows, partition_rows)
        ]
        shard_offset += reader.n_rows
    return OpenedInput(first.name, partitions, first.n_features, first.dtype, in_memory=descriptor.in_memory)


def predict_segments(descriptor: InputDescriptor, budget: ResourceBudget) -> OpenedInput:
    """Return partitions with the sizes of the segments that converting a stream will write. They cannot be read."""
    first = descriptor.readers[0]
    row_count = count_total_rows(descriptor.readers) or descriptor.options.max_rows or 0
    row_bytes = first.n_features * first.dtype.itemsize
    segment_rows = select_segment_rows(row_count, row_bytes, budget)
    chunking = get_chunking()
    partitions = []
    for start in range(0, row_count, segment_rows):
        n_rows = min(segment_rows, row_count - start)
        entry = SegmentEntry(0, start, n_rows, chunking.get_chunk_rows(n_rows, row_bytes), 1, "int8")
        segment = Segment(Path(), entry, first.n_features, first.dtype)
        partitions.append(_make_segment_partition(first.name, start, segment))
    return OpenedInput(first.name, partitions, first.n_features, first.dtype)


def _select_partition_rows(readers: Sequence[Reader], n_centers: int, budget: ResourceBudget) -> int:
    first = readers[0]
    row_count = count_total_rows(readers) or 0
    partition_rows = select_segment_rows(row_count, first.n_features * first.dtype.itemsize, budget)
    if not n_centers:
        return partition_rows
    row_multiplications = (n_centers + _CENTER_OVERHEAD) * (first.n_features + _FEATURE_OVERHEAD)
    rows_by_work = max(
        _TARGET_PARTITION_MULTIPLICATIONS // row_multiplications,
        ceil(row_count / get_chunking().min_segment_count),
        _MIN_PARTITION_ROWS,
    )
    return min(partition_rows, rows_by_work)


def _make_segment_partition(name: str, first_row: int, segment: Segment) -> SegmentPartition:
    return SegmentPartition(
        name=name,
        first_row=first_row,
        row_in_shard=first_row,  # messages count the rows of a store as one sequence
        first_row_key=segment.first_row_key,
        n_rows=segment.entry.n_rows,
        segment=segment,
    )
