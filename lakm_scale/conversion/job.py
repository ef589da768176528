"""`ConversionJob`: the parameters of one conversion, its division into tasks, and its checkpoints.

Each finished segment and each streamed group of shards leaves a JSON checkpoint. The manifest is built from those, and
an interrupted conversion resumes from them.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.chunking import ChunkingConfig, get_chunking
from lakm_scale.conversion.shard_groups import ShardGroup
from lakm_scale.conversion.sizing import SEGMENT_INDEX_BYTES_PER_ROW
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.encoding import to_label_array
from lakm_scale.formats.reader import Reader
from lakm_scale.io.locations import Location, fsync_tree
from lakm_scale.store.chunked_array import write_json
from lakm_scale.store.manifest import Segment, SegmentEntry
from lakm_scale.store.segment_writer import WrittenSegment, count_chunk_buffers, is_segment_complete

_MIN_TEXT_LIMIT_BYTES = 2**18  # less text than this never ends a segment


class ConversionTask(NamedTuple):
    """One segment of a seekable `ShardGroup`, or consecutive groups that are streamed from their start."""

    groups: range
    first_row: int  # among all shards, where that is known and needed
    rows: range | None = None  # of the segment, within its group; None for a stream


class StreamedShard(NamedTuple):
    """What is known of a shard only after it has been read to its end."""

    n_rows: int
    table_metadata: dict[str, Any]


class StreamedGroup(NamedTuple):
    """A `ShardGroup` that has been read to its end, or to `max_rows`."""

    shards: list[StreamedShard]
    segment_starts: list[int]  # the first row of each segment, within the group

    @property
    def n_rows(self) -> int:
        return sum(shard.n_rows for shard in self.shards)


@dataclass(frozen=True)
class ConversionJob:
    """The parameters that all tasks of a conversion share.

    Attributes
    ----------
    groups : list of ShardGroup
    label_column : MetadataColumn or None
        Labels in the row order of `readers`. They replace any that the readers supply.
    max_rows : int or None
    allow_nonfinite : bool
    row_bytes : int
        The memory of one row, from `estimate_row_bytes`.
    batch_rows : int
        The row count of each segment but the last of a group, and those that `max_text_bytes` ends early.
    checkpoint_directory, segment_directory : Location
    segment_prefix : str
        Precedes the name of each segment.
    first_shard : int
        The index in the store of the first of `readers`.
    durable : bool
        Whether each segment is synced to disk before its checkpoint is written.
    is_resumed : bool
        Whether to look for checkpoints.
    chunking : ChunkingConfig
    """

    groups: list[ShardGroup]
    label_column: MetadataColumn | None
    max_rows: int | None
    allow_nonfinite: bool
    row_bytes: int
    batch_rows: int
    checkpoint_directory: Location
    segment_directory: Location
    segment_prefix: str = ""
    first_shard: int = 0
    durable: bool = False
    is_resumed: bool = False
    chunking: ChunkingConfig = field(default_factory=get_chunking)

    @cached_property
    def readers(self) -> list[Reader]:
        """The reader of each shard."""
        return [reader for group in self.groups for reader in group.readers]

    @property
    def batch_bytes(self) -> int:
        """The memory that one segment takes while it is written."""
        point_bytes = self.batch_rows * self.row_bytes
        buffer_count = count_chunk_buffers(self.segment_directory)
        buffer_bytes = min(
            buffer_count * self.chunking.get_chunk_bytes(point_bytes), min(buffer_count, 2) * point_bytes
        )
        return point_bytes + self.batch_rows * SEGMENT_INDEX_BYTES_PER_ROW + buffer_bytes

    @property
    def max_text_bytes(self) -> int:
        """The size of the ids and labels at which a streamed segment ends, since `row_bytes` is only an estimate."""
        return max(self.batch_rows * self.row_bytes // 2, _MIN_TEXT_LIMIT_BYTES)  # concatenation holds two copies

    def plan_tasks(self) -> list[ConversionTask]:
        """Divide the job into independent tasks.

        Shards of unknown length form one task if labels or `max_rows` count rows across them.
        """
        column = self.label_column
        lengths = [reader.n_rows for reader in self.readers]
        if None in lengths:
            if self.max_rows is not None or (column is not None and not column.has_one_file_per_shard(self.readers)):
                return [ConversionTask(range(len(self.groups)), 0)]
            if column is not None:
                lengths = [row_count for _, row_count in column.shards]
        first_rows = list(accumulate((length or 0 for length in lengths), initial=0))
        tasks = []
        for index, group in enumerate(self.groups):
            reader = group.to_single_reader()
            groups = range(index, index + 1)
            first_row = first_rows[group.first_shard]
            if reader is not None and reader.n_rows is not None and reader.can_seek(self.batch_rows):
                bounds = pairwise([*range(0, reader.n_rows, self.batch_rows), reader.n_rows])
                tasks += [ConversionTask(groups, first_row + start, range(start, stop)) for start, stop in bounds]
            else:
                tasks.append(ConversionTask(groups, first_row))
        return tasks

    def count_completed_rows(self, task: ConversionTask) -> int:
        """Return the row count of a finished `task`."""
        if task.rows is not None:
            return len(task.rows)
        checkpoints = (self.load_group_checkpoint(self.groups[index]) for index in task.groups)
        return sum(streamed.n_rows for streamed in checkpoints if streamed is not None)

    def get_segment_path(self, shard: int, row_in_shard: int) -> Location:
        return self.segment_directory / (self.segment_prefix + self._get_segment_name(shard, row_in_shard))

    def save_segment_checkpoint(self, shard: int, row_in_shard: int, written: WrittenSegment) -> None:
        if self.durable:  # first, so that no checkpoint outlives its segment in a power failure
            fsync_tree(written.segment.path)
        record = {
            "segment": written.segment.entry.to_json(),
            "labels": written.label_values.tolist(),
            "counts": written.label_counts.tolist(),
            "nonfinite_count": written.nonfinite_count,
            "first_row_checksums": list(written.first_row_checksums.items()),
        }
        write_json(self._get_checkpoint_path(self._get_segment_name(shard, row_in_shard)), record)

    def load_segment_checkpoint(self, shard: int, row_in_shard: int) -> WrittenSegment | None:
        """Return a segment if its checkpoint and all its files exist."""
        record = self._read_checkpoint(self._get_segment_name(shard, row_in_shard))
        if record is None:
            return None
        first = self.readers[0]
        entry = SegmentEntry.from_json(record["segment"])
        segment = Segment(self.get_segment_path(shard, row_in_shard), entry, first.n_features, first.dtype)
        if not is_segment_complete(segment):
            return None
        return WrittenSegment(
            segment,
            to_label_array(record["labels"]),
            np.array(record["counts"], np.int64),
            record["nonfinite_count"],
            dict(record["first_row_checksums"]),
        )

    def save_group_checkpoint(self, group: ShardGroup, streamed: StreamedGroup) -> None:
        record = {"shards": streamed.shards, "starts": streamed.segment_starts}
        write_json(self._get_checkpoint_path(f"shard-{group.first_shard}"), record)

    def load_group_checkpoint(self, group: ShardGroup) -> StreamedGroup | None:
        record = self._read_checkpoint(f"shard-{group.first_shard}")
        if record is None:
            return None
        return StreamedGroup([StreamedShard(*shard) for shard in record["shards"]], record["starts"])

    def _get_segment_name(self, shard: int, row_in_shard: int) -> str:
        index, row_offset = divmod(row_in_shard, self.batch_rows)
        return f"{shard}-{index}-{row_offset}" if row_offset else f"{shard}-{index}"

    def _get_checkpoint_path(self, name: str) -> Location:
        return self.checkpoint_directory / f"{name}.json"

    def _read_checkpoint(self, name: str) -> dict[str, Any] | None:
        try:
            record = json.loads(self._get_checkpoint_path(name).read_bytes())
        except FileNotFoundError, json.JSONDecodeError, UnicodeError:  # checkpoints are not synced
            return None
        return record if isinstance(record, dict) else None
