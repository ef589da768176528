"""Collect what can identify the rows of points, labels or weights: id columns, indexes and row numbers."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.formats.discovery.shard_order import Shard
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.row_ids import ID_BLOCK_ROWS, IdBlocks, RowIds, read_table_ids
from lakm_scale.formats.reader import Reader
from lakm_scale.formats.tabular.table import ID_NAME_PATTERN, LABEL_NAME_PATTERN
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.pairing.id_scans import IdSummary, summarize_ids
from lakm_scale.store.ids import StoredIds, open_ids
from lakm_scale.store.input_source import InputKind, InputSource
from lakm_scale.store.labels import IDS_DIRECTORY
from lakm_scale.store.manifest import Segment
from lakm_scale.store.reader import Store

ROW_NUMBER_COLUMN = "row"  # in exports of an input without ids: the index of each row among the points
# Columns that pandas, R or a spreadsheet add. Their integers may be ids, or row numbers of an earlier table.
_IMPLICIT_ID_NAME = re.compile(r"(?i)|Unnamed: 0(\.\d+)?|__\w+__|idx|index|row([ _.-]?(no|number))?")
_STORED_ID_BLOCK_BYTES = 256 * ID_BLOCK_ROWS
_ID_OFFSET_BYTES = 8


@dataclass(frozen=True)
class PointKeys:
    """What can identify the rows of the points.

    Attributes
    ----------
    name : str
        For messages.
    ids : RowIds or None
        The id column.
    index : RowIds or None
        The index of a data frame.
    readers : sequence of Reader
        Their tables may have the id column of the labels among `dropped_columns`.
    dropped_columns : sequence of str
    shards : sequence of Shard
        The files, whose order matters to a pairing by position.
    row_count : int or None
        None for a stream of unknown length.
    has_segment_ids : bool
        Whether the ids are read from a store, so that their shards are its segments and not those of `readers`.
    source : InputSource or None
        None if the "points" are themselves a column; see `get_column_keys`.
    """

    name: str
    ids: RowIds | None = None
    index: RowIds | None = None
    readers: Sequence[Reader] = ()
    dropped_columns: Sequence[str] = ()
    shards: Sequence[Shard] = ()
    row_count: int | None = None
    has_segment_ids: bool = False
    source: InputSource | None = None

    @property
    def key_names(self) -> set[str | None]:
        return {ids.column_name for ids in (self.ids, self.index) if ids is not None}


def get_point_keys(points: InputSource, readers: Sequence[Reader], converted: Store | None = None) -> PointKeys:
    """Describe `points`, whose shards `readers` read. A store of them, `converted`, is cheaper to read ids from."""
    store = points.store if converted is None else converted
    name = readers[0].name if points.store is None else points.store.path
    table_metadata = readers[0].get_table_metadata() if store is None else store.manifest.table_metadata
    id_column = table_metadata.get("id_column")
    ids = None
    if store is not None and store.has_ids:
        ids = get_stored_ids(StoredIds(store.segments), name, id_column)
    elif store is None and id_column is not None:
        ids = _get_table_ids(points, readers, id_column, is_id_column=True)
    file_readers = readers if points.store is None else ()
    return PointKeys(
        name,
        ids,
        points.index,
        file_readers,
        dropped_columns=table_metadata.get("dropped_columns", ()) if table_metadata.get("header") else (),
        shards=file_readers,
        row_count=count_total_rows(readers)
        if store is None
        else min(len(store), points.options.max_rows or len(store)),
        has_segment_ids=store is not None,
        source=points,
    )


def get_column_keys(column: MetadataColumn) -> PointKeys:
    """Treat `column` as the points, to pair another column with it."""
    candidates = [ids for ids in get_id_candidates(column) if is_id_like(ids)]
    index = next((ids for ids in candidates if ids.pandas_index is not None), None)
    candidates.sort(key=lambda ids: (ids.column_name != "id", is_implicit(ids)))
    ids = next(filter(identifies_rows, candidates), None)
    return PointKeys(column.name, ids, index, shards=column.shard_names, row_count=len(column))


def count_total_rows(readers: Sequence[Reader]) -> int | None:
    """Return the row count of all shards, or None if that of any is unknown."""
    return None if any(reader.n_rows is None for reader in readers) else sum(reader.n_rows or 0 for reader in readers)


def get_stored_ids(ids: StoredIds, source_name: str, column_name: str | None = "id") -> RowIds:
    """Return the ids of a store or of the labels of a fit, with one shard for each segment."""
    return RowIds(source_name, column_name, [partial(_read_stored_ids, segment) for segment in ids.segments])


def _read_stored_ids(segment: Segment) -> Generator[Any]:
    row_count = segment.entry.n_rows
    block_rows = max(_STORED_ID_BLOCK_BYTES // (_ID_OFFSET_BYTES + segment.entry.id_bytes // row_count), 1)
    for start in range(0, row_count, block_rows):
        yield StoredIds([segment]).take(np.arange(start, min(start + block_rows, row_count)))


def get_row_number_ids(source_name: str, row_count: int) -> RowIds:
    """Return the ids 0 to `row_count` - 1."""
    return RowIds(source_name, ROW_NUMBER_COLUMN, [partial(_generate_row_numbers, row_count)])


def _generate_row_numbers(row_count: int) -> Generator[np.ndarray]:
    for start in range(0, row_count, ID_BLOCK_ROWS):
        yield np.arange(start, min(start + ID_BLOCK_ROWS, row_count))


def get_dropped_column_ids(points: PointKeys, column_name: str) -> RowIds:
    """Return one of the `dropped_columns` of `points`, which must have `readers`."""
    assert points.source is not None
    return _get_table_ids(points.source, points.readers, column_name, is_id_column=False)


def _get_table_ids(points: InputSource, readers: Sequence[Reader], column_name: str, is_id_column: bool) -> RowIds:
    """Return a column of the tables of `readers`: their id column if `is_id_column`, and otherwise `column_name`."""
    shards: list[IdBlocks] = []
    for reader in readers:
        if isinstance(reader, TableReader):
            column_index = reader.roles.id if is_id_column else reader.table.column_names.index(column_name)
            assert column_index is not None
            shards.append(partial(read_table_ids, reader.table, column_index, reader.options))
        else:  # a table without rows
            shards.append(partial(_generate_row_numbers, 0))
    return RowIds(readers[0].name, column_name, shards, is_in_files=points.kind is InputKind.FILES)


def get_id_candidates(column: MetadataColumn) -> Sequence[RowIds]:
    """Return the columns that may identify the values of `column`, or the ids that a fit saved with its labels."""
    directories = [file.location / IDS_DIRECTORY for file in column.zarr_files if file.location is not None]
    if 0 < len(directories) == len(column.zarr_files) and all(directory.is_dir() for directory in directories):
        segments = [segment for directory in directories for segment in open_ids(directory).segments]
        return [get_stored_ids(StoredIds(segments), column.name)]
    return column.id_candidates


def is_implicit(ids: RowIds) -> bool:
    """Return whether `ids` have no name, or one that tools give to a column that counts rows."""
    return bool(_IMPLICIT_ID_NAME.fullmatch(ids.column_name or ""))


def is_id_like(ids: RowIds) -> bool:
    """Return whether the name or the origin of `ids` suggests that they identify rows."""
    name = ids.column_name or ""
    is_named_id = bool(ID_NAME_PATTERN.fullmatch(name)) and not LABEL_NAME_PATTERN.fullmatch(name)
    return ids.pandas_index is not None or is_implicit(ids) or is_named_id


def identifies_rows(ids: RowIds, summary: IdSummary | None = None) -> bool:
    """Return False for an implicit column that only counts the rows. It is scanned unless its `summary` is given."""
    if not is_implicit(ids):
        return True
    summary = summary or summarize_ids(ids)
    return summary is None or not summary.is_counter
