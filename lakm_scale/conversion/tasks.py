"""Run one task of a conversion: read rows, and write them as segments. Tasks are independent and idempotent."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lakm_scale.conversion.job import ConversionJob, ConversionTask, StreamedGroup, StreamedShard
from lakm_scale.conversion.shard_groups import ShardGroup
from lakm_scale.execution.long_tasks import report_task_progress
from lakm_scale.formats.arrow_memory import release_arrow_memory
from lakm_scale.formats.labels.encoding import check_label_count
from lakm_scale.formats.reader import RowBatch
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.limits import MIB
from lakm_scale.store.segment_writer import BatchOrigin, ShardStart, WrittenSegment, write_segment

type SubmitFsync = Callable[[Callable[[], None]], None]  # runs a function that mostly waits for the disk

_NO_LABELS = np.empty(0, np.int64)
_MIN_RELEASED_ID_BYTES = MIB  # for less text, freeing pages and faulting them in again costs more than it saves


class ConversionResult(NamedTuple):
    """What some tasks found."""

    label_values: np.ndarray  # the distinct labels, so that too many are refused early
    streamed_groups: dict[int, StreamedGroup]  # by their first shard

    def merge(self, other: ConversionResult) -> ConversionResult:
        values = np.union1d(self.label_values, other.label_values) if len(self.label_values) else other.label_values
        check_label_count(len(values))
        return ConversionResult(values, self.streamed_groups | other.streamed_groups)


EMPTY_RESULT = ConversionResult(_NO_LABELS, {})


class _PositionedBatch(NamedTuple):
    origin: BatchOrigin
    batch: RowBatch


def run_task(
    job: ConversionJob, task: ConversionTask, submit_fsync: SubmitFsync, thread_count: int
) -> ConversionResult:
    """Convert the rows of `task`. A stream is decoded and written on `thread_count` threads."""
    if task.rows is not None:
        reader = job.groups[task.groups[0]].to_single_reader()
        assert reader is not None
        return convert_segment(job, task, partial(reader.read_batch, task.rows.start, task.rows.stop), submit_fsync)
    result = EMPTY_RESULT
    first_row = task.first_row
    for group in job.groups[task.groups.start : task.groups.stop]:
        if first_row == job.max_rows:
            break
        group_result = _restore_group(job, group) or _stream_group(job, group, first_row, submit_fsync, thread_count)
        result = result.merge(group_result)
        for shard, streamed in zip(group.shards, group_result.streamed_groups[group.first_shard].shards, strict=True):
            first_row += streamed.n_rows
            if job.label_column is not None and first_row != job.max_rows:
                job.label_column.check_shard_row_count(job.readers, shard, streamed.n_rows)
    return result


def convert_segment(
    job: ConversionJob, task: ConversionTask, read_batch: Callable[[], RowBatch], submit_fsync: SubmitFsync
) -> ConversionResult:
    """Convert the one segment of `task`. `read_batch` returns its rows, and is not called if it has a checkpoint."""
    assert task.rows is not None
    group = job.groups[task.groups[0]]
    origin = _locate_batch(job, group, group.known_starts, task.rows)
    written = _ensure_segment(job, origin, task.first_row, read_batch, submit_fsync)
    report_task_progress(len(task.rows))
    return ConversionResult(written.label_values, {})


def _locate_batch(job: ConversionJob, group: ShardGroup, shard_starts: list[int], rows: range) -> BatchOrigin:
    """Return the origin of `rows` of `group`, whose shards begin at `shard_starts` as far as they have been read."""
    first_shard = job.first_shard + group.first_shard
    indices = range(bisect_right(shard_starts, rows.start) - 1, bisect_left(shard_starts, rows.stop))
    starts = [
        ShardStart(
            group.readers[index].name,
            first_shard + index,
            shard_starts[index] - rows.start,
            group.readers[index].describe_feature,
        )
        for index in indices
        if index == indices[-1] or shard_starts[index] < shard_starts[index + 1]  # it is not empty
    ]
    return BatchOrigin(first_shard, rows.start, starts)


def _restore_group(job: ConversionJob, group: ShardGroup) -> ConversionResult | None:
    """Return the result of a streamed group if an interrupted run finished it."""
    streamed = job.load_group_checkpoint(group) if job.is_resumed else None
    if streamed is None:
        return None
    if not all(job.load_segment_checkpoint(group.first_shard, start) for start in streamed.segment_starts):
        return None
    report_task_progress(streamed.n_rows)
    return ConversionResult(_NO_LABELS, {group.first_shard: streamed})


def _stream_group(
    job: ConversionJob, group: ShardGroup, first_row: int, submit_fsync: SubmitFsync, thread_count: int
) -> ConversionResult:
    """Read on this thread while other threads sort and write the preceding segments."""
    shard_starts: list[int] = []
    row_count = 0

    def read_batches() -> Generator[_PositionedBatch]:
        nonlocal row_count
        for batch in group.iter_batches(job.batch_rows, job.max_text_bytes, thread_count, shard_starts):
            if job.max_rows is not None:
                batch = batch.slice_rows(0, job.max_rows - first_row - row_count)
            start = row_count
            row_count += len(batch.points)
            # Rows beyond the last label are only counted, for the error message.
            if job.label_column is None or first_row + row_count <= len(job.label_column):
                yield _PositionedBatch(_locate_batch(job, group, shard_starts, range(start, row_count)), batch)
            del batch  # free it before the next one is read
            if first_row + row_count == job.max_rows:
                break

    def write_batch(positioned: _PositionedBatch) -> WrittenSegment:
        origin = positioned.origin
        return _ensure_segment(job, origin, first_row + origin.row_in_shard, lambda: positioned.batch, submit_fsync)

    result = EMPTY_RESULT
    segment_starts = []
    with closing(read_batches()) as batches, closing(map_in_threads(write_batch, batches, thread_count)) as segments:
        for written in segments:
            result = result.merge(ConversionResult(written.label_values, {}))
            if written.segment.entry.id_bytes >= _MIN_RELEASED_ID_BYTES:
                release_arrow_memory()
            segment_starts.append(written.segment.entry.row_in_shard)
            report_task_progress(written.segment.entry.n_rows)
    streamed = StreamedGroup(_describe_shards(group, shard_starts, row_count), segment_starts)
    submit_fsync(partial(job.save_group_checkpoint, group, streamed))
    return ConversionResult(result.label_values, {group.first_shard: streamed})


def _describe_shards(group: ShardGroup, shard_starts: list[int], row_count: int) -> list[StreamedShard]:
    """Describe a group of which `row_count` rows were taken. Shards after `max_rows` have no rows."""
    bounds = [min(start, row_count) for start in shard_starts]
    bounds += [row_count] * (len(group.readers) + 1 - len(bounds))
    shards = []
    for shard, reader, (start, stop) in zip(group.shards, group.readers, pairwise(bounds), strict=True):
        # The manifest takes the metadata of the first shard, and from the others only their counts of empty rows.
        metadata = {
            key: value for key, value in reader.get_table_metadata().items() if not shard or key == "empty_rows"
        }
        shards.append(StreamedShard(stop - start, metadata))
    return shards


def _ensure_segment(
    job: ConversionJob,
    origin: BatchOrigin,
    first_row: int,
    read_batch: Callable[[], RowBatch],
    submit_fsync: SubmitFsync,
) -> WrittenSegment:
    """Write a segment, unless an interrupted run has."""
    shard = origin.shard - job.first_shard
    written = job.load_segment_checkpoint(shard, origin.row_in_shard) if job.is_resumed else None
    if written is not None:
        return written
    batch = read_batch()
    if job.label_column is not None:
        batch = batch._replace(labels=partial(job.label_column.read_encoded, first_row, first_row + len(batch.points)))
    path = job.get_segment_path(shard, origin.row_in_shard)
    written = write_segment(path, batch, origin, job.allow_nonfinite, job.durable, chunking=job.chunking)
    submit_fsync(partial(job.save_segment_checkpoint, shard, origin.row_in_shard, written))
    return written
