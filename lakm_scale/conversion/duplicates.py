"""Refuse input files whose rows a store would hold twice."""

import copy
import posixpath
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.reader import Reader, ReadOptions, RowBatch
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.store.ids import normalize_ids
from lakm_scale.store.manifest import Manifest
from lakm_scale.store.reader import Store
from lakm_scale.store.segment_writer import compute_row_checksum
from lakm_scale.store.shard_reader import open_store_readers

_HEAD_ROWS = 16
_REMEDY = "To add the rows again on purpose, pass allow_duplicates=True (--allow-duplicates)."


def check_distinct_files(files: Iterable[InputFile]) -> None:
    """Raise an `InputError` if a file is listed twice, under one path or through a link."""
    names: dict[Any, str] = {}
    for file in files:
        key = file.storage.get_file_key(file.path)
        if key in names:
            alias = "" if names[key] == file.name else f", also as {names[key]}"
            raise InputError(f"{file.name} is given twice{alias}. Give each file once. {_REMEDY}")
        names[key] = file.name


def index_first_rows(store: Store, thread_count: int) -> Manifest:
    """Return the manifest of `store` with its `first_row_checksums`, which are read from the chunks if it has none."""
    manifest = store.manifest
    if manifest.first_row_checksums is not None:
        return manifest
    shard_rows = manifest.get_shard_rows()
    first_rows = np.cumsum([0, *shard_rows[:-1]])[np.flatnonzero(shard_rows)]
    bounds = np.searchsorted(first_rows, store.segment_offsets)
    segments = store.segments

    def read_checksums(index: int) -> list[int]:
        rows = first_rows[bounds[index] : bounds[index + 1]] - store.segment_offsets[index]
        positions = segments[index].positions.read_chunk(0)
        stored_rows = np.flatnonzero(np.isin(positions, rows))
        stored_rows = stored_rows[np.argsort(positions[stored_rows])]
        return [compute_row_checksum(segments[index].points[row : row + 1]) for row in stored_rows.tolist()]

    found = chain.from_iterable(map_in_threads(read_checksums, np.flatnonzero(np.diff(bounds)).tolist(), thread_count))
    return copy.replace(manifest, first_row_checksums=[next(found) if rows else None for rows in shard_rows])


def check_not_in_store(store: Store, manifest: Manifest, readers: list[Reader], batch_rows: int) -> None:
    """Raise an `InputError` if any of `readers` repeats a shard of `store`.

    It does if its points and ids are those of the shard, whatever its name, format and labels; or if it has the shard's
    file name and starts with the shard's rows, as after a file has grown. `manifest` is the result of
    `index_first_rows`. Rows are compared `batch_rows` at a time, and only for shards with the same first rows.
    """
    shards = open_store_readers(store, ReadOptions())
    index = _ShardIndex(shards, manifest.first_row_checksums or [])
    row_counts = {None, *(shard.n_rows for shard in shards)}
    file_names = {posixpath.basename(shard.name) for shard in shards}
    for reader in readers:
        file_name = posixpath.basename(reader.name)
        if reader.n_rows not in row_counts and file_name not in file_names:
            continue
        for shard in index.find_candidates(_read_head(reader)):
            allow_prefix = posixpath.basename(shard.name) == file_name
            if not allow_prefix and reader.n_rows not in (None, shard.n_rows):
                continue
            if row_count := _count_repeated_rows(reader, shard, batch_rows, allow_prefix):
                raise InputError(
                    f"{store.path} already holds {row_count:,} rows of {reader.name}, as its shard "
                    f"{shard.name.removeprefix(f'{store.path}/')}. Nothing was appended. Give only new rows, or "
                    f"change labels with `lakm regroup`. {_REMEDY}"
                )


class _ShardIndex:
    """Finds the shards of a store that start with given rows. Many may share a first row, such as a start token's."""

    def __init__(self, shards: list[Reader], first_row_checksums: list[int | None]) -> None:
        self._by_first_row: dict[int | None, list[Reader]] = {}
        self._by_head: dict[int, list[Reader]] = {}  # the shards of `_by_first_row` whose heads have been read
        for checksum, shard in zip(first_row_checksums, shards, strict=True):
            self._by_first_row.setdefault(checksum, []).append(shard)

    def find_candidates(self, head: np.ndarray) -> list[Reader]:
        """Return the shards whose own head is `head`, the result of `_read_head`, or is a prefix of it."""
        if len(head):
            for shard in self._by_first_row.pop(compute_row_checksum(head[0]), []):
                self._by_head.setdefault(compute_row_checksum(_read_head(shard)), []).append(shard)
        if not self._by_head:
            return []
        checksums = (compute_row_checksum(head[:length]) for length in range(len(head), 0, -1))
        return [shard for checksum in checksums for shard in self._by_head.get(checksum, [])]


def _read_head(reader: Reader) -> np.ndarray:
    """Return the first `_HEAD_ROWS` points, or all if there are fewer."""
    with closing(_iterate_batches(reader, _HEAD_ROWS)) as batches:
        first = next(batches, None)
    return np.empty(0) if first is None else first.points


def _iterate_batches(reader: Reader, batch_rows: int) -> Generator[RowBatch]:
    yield from reader.iter_batches(batch_rows)


def _count_repeated_rows(reader: Reader, shard: Reader, batch_rows: int, allow_prefix: bool) -> int:
    """Return the row count of `shard` if `reader` equals it, or with `allow_prefix` starts with it; otherwise 0."""
    row_count = 0
    with closing(_iterate_batches(reader, batch_rows)) as new, closing(_iterate_batches(shard, batch_rows)) as old:
        for new_batch, old_batch in zip_longest(new, old):
            length = 0 if old_batch is None else len(old_batch.points)
            if new_batch is None or (length and not _are_equal(new_batch.slice_rows(0, length), old_batch)):
                return 0
            row_count += length
            if length < len(new_batch.points):
                return row_count if allow_prefix else 0
    return row_count


def _are_equal(new: RowBatch, old: RowBatch) -> bool:
    bits = f"u{new.points.itemsize}"  # so that NaN equals itself
    if not np.array_equal(new.points.view(bits), old.points.view(bits)):
        return False
    if new.ids is None:
        return True
    return bool(normalize_ids(new.ids).cast("large_string").equals(old.ids.cast("large_string")))
