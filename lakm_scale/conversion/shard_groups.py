"""Join consecutive small shards into groups, which are divided into segments or partitions as one shard would be.

The rows of a group are numbered from the start of its first shard, and those numbers are what a sample hashes. So the
groups depend on the input alone, never on the memory limit or the number of workers.
"""

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, groupby
from typing import Any

import numpy as np

from lakm_scale.chunking import get_chunking
from lakm_scale.formats.labels.encoding import to_arrow_labels
from lakm_scale.formats.reader import Reader, RowBatch, SeekableReader, rebatch
from lakm_scale.io.locations import MAX_CONCURRENT_REQUESTS
from lakm_scale.io.prefetch import READ_BLOCK_BYTES, map_in_threads
from lakm_scale.store.ids import normalize_ids

_MAX_GROUP_SHARDS = 1024  # bounds the files that one task opens, and that a resumed stream reads again


class ConcatenatedReader(SeekableReader):
    """The rows of several seekable `readers` that have the same schema."""

    def __init__(self, readers: Sequence[SeekableReader]) -> None:
        first = readers[0]
        self.readers = readers
        self.bounds = list(accumulate((reader.n_rows for reader in readers), initial=0))
        self.name = first.name
        self.n_features = first.n_features
        self.dtype = first.dtype
        self.n_rows = self.bounds[-1]
        self.has_high_latency = any(reader.has_high_latency for reader in readers)

    def locate_row(self, row: int) -> tuple[str, int]:
        index = bisect_right(self.bounds, row) - 1
        return self.readers[index].name, row - self.bounds[index]

    def read(self, start: int, stop: int) -> np.ndarray:
        points = np.empty((stop - start, self.n_features), self.dtype)

        def copy_rows(index: int) -> None:
            offset = self.bounds[index]
            first_row = max(start, offset)
            stop_row = min(stop, self.bounds[index + 1])
            if first_row < stop_row:
                rows = self.readers[index].read(first_row - offset, stop_row - offset)
                points[first_row - start : stop_row - start] = rows

        indices = range(bisect_right(self.bounds, start) - 1, bisect_right(self.bounds, stop - 1))
        list(_map_reads(copy_rows, indices, self.has_high_latency))
        return points


@dataclass(frozen=True)
class ShardGroup:
    """One shard, or consecutive small ones. `first_shard` is the index of the first of `readers` in the input."""

    first_shard: int
    readers: Sequence[Reader]

    @property
    def shards(self) -> range:
        return range(self.first_shard, self.first_shard + len(self.readers))

    @cached_property
    def known_starts(self) -> list[int]:
        """The first row of each shard within the group. It requires shards of known length."""
        return list(accumulate((reader.n_rows or 0 for reader in self.readers[:-1]), initial=0))

    def to_single_reader(self) -> Reader | None:
        """Return one reader of all the rows, or None for several shards that must be streamed."""
        if len(self.readers) == 1:
            return self.readers[0]
        seekable = [reader for reader in self.readers if isinstance(reader, SeekableReader)]
        return ConcatenatedReader(seekable) if len(seekable) == len(self.readers) else None

    def iter_batches(
        self, batch_rows: int, max_text_bytes: int, thread_count: int, shard_starts: list[int]
    ) -> Generator[RowBatch]:
        """Yield the rows as `Reader.iter_bounded_batches` does. A batch also ends where labels or ids change type.

        The first row of each shard is appended to `shard_starts` before a batch with that row is yielded.
        """
        if len(self.readers) == 1:
            shard_starts.append(0)
            yield from self.readers[0].iter_bounded_batches(batch_rows, max_text_bytes, thread_count)
            return
        with closing(self._iter_blocks(batch_rows, max_text_bytes, shard_starts)) as blocks:
            for _, uniform_blocks in groupby(blocks, _get_column_types):
                yield from rebatch(uniform_blocks, batch_rows, max_text_bytes)

    def _iter_blocks(self, batch_rows: int, max_text_bytes: int, shard_starts: list[int]) -> Generator[RowBatch]:
        first = self.readers[0]
        block_rows = min(batch_rows, max(READ_BLOCK_BYTES // (first.n_features * first.dtype.itemsize), 1))
        # A shard that is read ahead is held whole, so its row count must be known to be small.
        reads_ahead = all(reader.n_rows is not None and _has_high_latency(reader) for reader in self.readers)

        def read_shard(reader: Reader) -> Iterable[RowBatch]:
            rows = min(block_rows, reader.n_rows or block_rows)
            blocks = map(_normalize_columns, reader.iter_bounded_batches(rows, max_text_bytes, 1))
            return list(blocks) if reads_ahead else blocks

        row_count = 0
        for blocks in _map_reads(read_shard, self.readers, reads_ahead):
            shard_starts.append(row_count)
            for block in blocks:
                row_count += len(block.points)
                yield block


def group_shards(readers: Sequence[Reader]) -> list[ShardGroup]:
    """Divide `readers` into groups. A shard is a group of its own unless it is one of many small ones."""
    chunking = get_chunking()
    small_bytes = chunking.small_shard_bytes
    sizes: list[int | None] = []
    if len(readers) >= chunking.min_small_shard_count:
        reads_file_sizes = any(reader.n_rows is None and _has_high_latency(reader) for reader in readers)
        sizes = list(_map_reads(partial(_get_small_size, small_bytes), readers, reads_file_sizes))
    small_sizes = [size for size in sizes if size is not None]
    if len(small_sizes) < chunking.min_small_shard_count:
        return [ShardGroup(shard, [reader]) for shard, reader in enumerate(readers)]

    max_group_bytes = min(max(sum(small_sizes) // chunking.min_segment_count, small_bytes), chunking.segment_bytes)
    starts = [0]
    group_bytes = 0
    for shard, size in enumerate(sizes):
        size = max_group_bytes + 1 if size is None else size
        if shard and (group_bytes + size > max_group_bytes or shard - starts[-1] == _MAX_GROUP_SHARDS):
            starts.append(shard)
            group_bytes = 0
        group_bytes += size
    return [ShardGroup(start, readers[start:stop]) for start, stop in zip(starts, [*starts[1:], None], strict=True)]


def _get_small_size(small_bytes: int, reader: Reader) -> int | None:
    """Return the bytes of the points of a shard, or of its file if its length is unknown; None unless it is small."""
    size = None
    if reader.n_rows is not None:
        size = reader.n_rows * reader.n_features * reader.dtype.itemsize
    elif reader.source_file is not None:
        size = reader.source_file.get_size_if_known()
    return size if size is not None and size < small_bytes else None


def _has_high_latency(reader: Reader) -> bool:
    return reader.source_file is not None and reader.source_file.storage.has_high_latency


def _map_reads(read: Callable[[Any], Any], items: Sequence[Any], is_concurrent: bool) -> Iterator[Any]:
    return map_in_threads(read, items, MAX_CONCURRENT_REQUESTS) if is_concurrent else map(read, items)


def _normalize_columns(block: RowBatch) -> RowBatch:
    """Interpret the ids of each shard separately, and decode labels whose dictionary is that of one file."""
    labels = block.labels
    if labels is not None and not isinstance(labels, np.ndarray):
        labels = to_arrow_labels(labels)
    return RowBatch(block.points, labels, None if block.ids is None else normalize_ids(block.ids))


def _get_column_types(block: RowBatch) -> list[Any]:
    """The class comes first, because a NumPy dtype cannot be compared with an Arrow type."""
    return [
        (type(column), column.dtype if isinstance(column, np.ndarray) else column.type)
        for column in (block.labels, block.ids)
        if column is not None
    ]
