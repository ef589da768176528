"""Read a store as an input: the shards that it was converted from, each restored to input order."""

import threading
from bisect import bisect_right
from collections.abc import Generator
from copy import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.labels.encoding import NULL_CODE, to_label_array
from lakm_scale.formats.reader import LABEL_FILE_OPTIONS, Reader, ReadOptions, RowBatch, StreamReader
from lakm_scale.kernels.rows.grouping import scatter_rows
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.manifest import Segment
from lakm_scale.store.reader import Store

_STORE_OPTIONS = ("max_rows", "dtype", "storage_options", *LABEL_FILE_OPTIONS)


def open_store_readers(store: Store, options: ReadOptions) -> list[Reader]:
    """Return a reader for each shard of `store`, up to the one that reaches `options.max_rows`."""
    if any(value is not None for name, value in vars(options).items() if name not in _STORE_OPTIONS):
        raise InputError(f"{store.path} is a store, so of the options for reading only max_rows and dtype apply.")
    decoder = _SegmentDecoder(store)
    text_labels = [label for label in store.manifest.label_values if isinstance(label, str)]
    max_label_bytes = max((len(label.encode()) for label in text_labels), default=0)
    readers: list[Reader] = []
    bounds = accumulate(store.manifest.get_shard_rows(), initial=0)
    for shard, (start, stop) in enumerate(pairwise(bounds)):
        reader = _StoreShardReader(store, shard, range(start, stop), decoder, options)
        reader.text_bytes += max_label_bytes
        readers.append(reader)
        if options.max_rows is not None:
            if reader.n_rows == options.max_rows:
                break
            options = replace(options, max_rows=options.max_rows - (reader.n_rows or 0))
    return readers


class _StoreShardReader(StreamReader):
    """The reader of one shard, which is the input `rows` of the store."""

    has_default_labels = True

    def __init__(self, store: Store, shard: int, rows: range, decoder: _SegmentDecoder, options: ReadOptions) -> None:
        name = f"{store.path}/{store.manifest.shards[shard]}"
        super().__init__(name, len(rows), store.n_features, store.dtype, options)
        self.rows = rows
        self.decoder = decoder
        self.table_metadata = {} if shard else store.manifest.table_metadata
        self.has_labels = decoder.has_labels
        self.has_ids = decoder.has_ids
        indices = decoder.find_segments(rows)
        entries = [decoder.segments[index].entry for index in indices]
        self.text_bytes = max((entry.id_bytes // entry.n_rows for entry in entries), default=0)
        self.shares_segments = sum(entry.n_rows for entry in entries) > len(rows)
        self.seek_unit_rows = entries[0].n_rows if entries and not self.shares_segments else None

    def get_table_metadata(self) -> dict[str, Any]:
        return dict(self.table_metadata)

    def iter_blocks(self, threads: int) -> Generator[RowBatch]:
        return self.iter_blocks_in_range(0, len(self.rows))

    def iter_blocks_in_range(self, start: int, stop: int) -> Generator[RowBatch]:
        rows = self.rows[start:stop]
        read_segment = self.decoder.read_shared_segment if self.shares_segments else self.decoder.read_segment
        for index in self.decoder.find_segments(rows):
            offset = self.decoder.offsets[index]
            yield read_segment(index).slice_rows(max(rows.start - offset, 0), rows.stop - offset)


class _SegmentCache(threading.local):
    """The shared segment that a thread decoded last. A pickled copy is empty."""

    index: int | None = None
    batch: RowBatch | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _SegmentCache, ()


class _SegmentDecoder:
    """Restores the segments of a store to input order."""

    def __init__(self, store: Store) -> None:
        self.segments = store.segments
        self.offsets = store.segment_offsets
        self.label_values = to_label_array(store.manifest.label_values)
        self.has_labels = bool(store.manifest.label_values)
        self.has_ids = store.has_ids
        self.has_text_ids = StoredIds(self.segments).dtype == "text"
        self._cache = _SegmentCache()

    def find_segments(self, rows: range) -> range:
        """Return the indices of the segments that hold the input `rows`."""
        if not rows:
            return range(0)
        return range(bisect_right(self.offsets, rows[0]) - 1, bisect_right(self.offsets, rows[-1]))

    def read_shared_segment(self, index: int) -> RowBatch:
        """Like `read_segment`, but a thread that reads the shards of a segment in order decodes it only once."""
        cache = self._cache
        if cache.batch is None or cache.index != index:
            cache.batch = None  # free it before the next one is read
            cache.batch = self.read_segment(index)
            cache.index = index
        return cache.batch

    def read_segment(self, index: int) -> RowBatch:
        segment = self.segments[index]
        positions = segment.positions.read_chunk(0)
        stored = segment.points
        points = np.empty(stored.shape, stored.dtype)
        for chunk_index, chunk in enumerate(stored.iter_chunks()):
            scatter_rows(chunk, positions[chunk_index * stored.chunk_rows :], points)
        ids = StoredIds([segment]).take(np.arange(len(points))) if self.has_ids else None
        if ids is not None and self.has_text_ids:
            ids = ids.cast("large_string")
        return RowBatch(points, self._read_labels(segment, positions) if self.has_labels else None, ids)

    def _read_labels(self, segment: Segment, positions: np.ndarray) -> Any:
        import pyarrow as pa

        bounds, codes = segment.read_runs()
        run_of_row = np.empty(len(positions), np.int32)
        run_of_row[positions] = np.repeat(np.arange(len(codes), dtype=np.int32), np.diff(bounds))
        return pa.array(self.label_values[codes], mask=codes == NULL_CODE).take(run_of_row)
