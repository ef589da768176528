"""Sorted Arrow files in scratch space, from which a range of keys is read without reading the rest.

A keyed table has the columns of `RowKey` first. They are found by position, so the others may have any name.
"""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class RowKey(NamedTuple):
    """The sort key of a row. No two rows have the same."""

    cluster: int
    distance: float
    row: int


KEY_DTYPE = np.dtype([("cluster", np.int32), ("distance", np.float64), ("row", np.int64)])
KEY_COLUMN_COUNT = len(RowKey._fields)


class SortedFile(NamedTuple):
    """A file, divided into intervals of about equal size from which the ranges of a merge are planned."""

    path: str
    interval_keys: np.ndarray  # (n_intervals,) of KEY_DTYPE: the first key of each
    interval_bytes: np.ndarray  # (n_intervals,) int64
    last_key: RowKey


def make_keyed_table(clusters: np.ndarray, distances: np.ndarray, rows: np.ndarray, columns: pa.Table) -> pa.Table:
    """Put (n_rows,) keys, in the dtypes of `KEY_DTYPE`, before `columns`."""
    arrays = [clusters, distances, rows, *columns.columns]
    return pa.table(arrays, names=list(map(str, range(len(arrays)))))


def get_key_columns(table: pa.Table | pa.RecordBatch) -> list[np.ndarray]:
    """Return the clusters, distances and rows of a keyed table."""
    return [table.column(index).to_numpy() for index in range(KEY_COLUMN_COUNT)]


def compute_sort_order(table: pa.Table) -> np.ndarray:
    """Return the indices that sort a keyed table."""
    return np.lexsort(get_key_columns(table)[::-1])


def make_row_taker(table: pa.Table) -> Callable[[np.ndarray], pa.Table]:
    """Return a function like `table.take`, which is several times faster on a contiguous column of embeddings."""
    takers = list(map(_make_column_taker, table.columns))
    return lambda indices: pa.table([take(indices) for take in takers], schema=table.schema)


def _make_column_taker(column: pa.ChunkedArray) -> Callable[[np.ndarray], pa.Array]:
    """Arrow takes the values of a list one at a time, unless its type says that all lists have one length."""
    is_list = pa.types.is_list(column.type) or pa.types.is_large_list(column.type)
    if is_list and column.num_chunks == 1 and not column.null_count:
        lists = column.chunk(0)
        lengths = np.diff(lists.offsets.to_numpy())
        if lengths.min() == lengths.max() > 0:
            vectors = pa.FixedSizeListArray.from_arrays(lists.flatten(), int(lengths[0]))
            return partial(_take_vectors, lists, vectors)
    return column.take


def _take_vectors(lists: pa.Array, vectors: pa.Array, indices: np.ndarray) -> pa.Array:
    offsets = vectors.type.list_size * np.arange(len(indices) + 1)
    return type(lists).from_arrays(offsets, vectors.take(indices).values, type=lists.type)


def consolidate_tables(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables` into contiguous columns, and clear the list so that their memory is freed."""
    table = pa.concat_tables(tables).combine_chunks()
    tables.clear()
    return table


def write_sorted_file(directory: str, table: pa.Table, interval_bytes: int) -> SortedFile:
    """Sort a contiguous keyed `table` and write it under a new name, so that a task that runs twice does no harm."""
    table = make_row_taker(table)(compute_sort_order(table))
    path = f"{directory}/{uuid.uuid4().hex}.arrow"
    with open(path, "wb") as stream, pa.ipc.new_file(stream, table.schema) as writer:
        writer.write_table(table)
    starts = np.arange(0, len(table), max(len(table) * interval_bytes // table.nbytes, 1))
    sizes = [table[start:stop].nbytes for start, stop in pairwise([*starts.tolist(), len(table)])]
    key_columns = get_key_columns(table)
    interval_keys = np.empty(len(starts), KEY_DTYPE)
    for name, column in zip(RowKey._fields, key_columns, strict=True):
        interval_keys[name] = column[starts]
    return SortedFile(path, interval_keys, np.array(sizes), RowKey(*(column[-1].item() for column in key_columns)))


def read_key_range(paths: Sequence[str], start_key: RowKey | None, stop_key: RowKey | None) -> pa.Table:
    """Return the rows of sorted files from `start_key` up to `stop_key`, unsorted. None is no bound."""
    tables = []
    for path in paths:
        with pa.memory_map(path) as mapped:
            reader = pa.ipc.open_file(mapped)
            for batch in map(reader.get_batch, range(reader.num_record_batches)):
                start = 0 if start_key is None else _count_smaller_keys(batch, start_key)
                stop = len(batch) if stop_key is None else _count_smaller_keys(batch, stop_key)
                # A copy lets the file be unmapped. Mapped pages count toward the memory of the process.
                tables.append(pa.Table.from_batches([pa.concat_batches([batch[start:stop]])]))
    return consolidate_tables(tables)


def _count_smaller_keys(batch: pa.RecordBatch, key: RowKey) -> int:
    start = 0
    stop = len(batch)
    for column, value in zip(get_key_columns(batch), key, strict=True):
        tied = column[start:stop]
        typed_value = column.dtype.type(value)  # any other type would convert the entire column
        stop = start + int(tied.searchsorted(typed_value, "right"))
        start += int(tied.searchsorted(typed_value, "left"))
    return start
