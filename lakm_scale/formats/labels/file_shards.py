"""Open each file of labels or weights, and select the column or array that contains the values."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ArrayStream, iter_row_blocks
from lakm_scale.formats.discovery.listing import FileListing
from lakm_scale.formats.discovery.shard_files import ShardFile, iter_shard_files
from lakm_scale.formats.file_format import ArchiveFormat, FileFormat, OpenRequest
from lakm_scale.formats.labels.column import check_single_column
from lakm_scale.formats.labels.encoding import to_arrow_labels
from lakm_scale.formats.labels.probabilities import ClassProbabilities, has_class_columns, open_table_probabilities
from lakm_scale.formats.labels.row_ids import read_table_ids
from lakm_scale.formats.opening import open_file
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.registry import detect_format, list_format_specific_options
from lakm_scale.formats.tabular.column_selection import resolve_single_column
from lakm_scale.formats.tabular.table import ID_NAME_PATTERN, LABEL_NAME_PATTERN, ColumnRoles, MatrixTable, Table
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.scratch import ScratchSpace

_LABEL_FIELD = "label"  # of the structured array in which labels with ids are exported


@dataclass(frozen=True)
class OpenedShard:
    """One open file of labels or weights.

    Attributes
    ----------
    rows : a `Table`, an `ArrayStream` or a sliceable array.
    columns : the column of the values, or those of the classes, if `rows` is a table.
    field : the field of the values, if `rows` is a structured array.
    has_selector : whether the path ends in `#NAME`.
    probabilities : set if the file holds class probabilities.
    """

    file: InputFile
    file_format: FileFormat
    rows: Any
    columns: tuple[int, ...] = ()
    field: str | None = None
    has_selector: bool = False
    probabilities: ClassProbabilities | None = None

    @property
    def is_sliceable(self) -> bool:
        """Whether `rows` are the values themselves, and can be sliced in place."""
        return self.field is None and self.probabilities is None and not isinstance(self.rows, Table | ArrayStream)

    @property
    def is_empty(self) -> bool:
        return not isinstance(self.rows, Table) and self.rows.shape == (0,)

    def iter_value_blocks(self, options: ReadOptions) -> Iterator[Any]:
        """Return the values as 1-D NumPy or Arrow arrays."""
        if self.probabilities is not None:
            return self.probabilities.iter_label_blocks()
        if isinstance(self.rows, Table):
            return (batch.labels for batch in self.rows.iter_blocks(ColumnRoles((), self.columns[0]), options, 1))
        blocks = iter_row_blocks(self.rows) if self.field is None else _iter_field_blocks(self.rows, self.field)
        return (block.reshape(-1) for block in blocks)

    def list_id_names(self) -> list[str]:
        """Return the names of the other columns, fields or members, any of which could contain row ids."""
        if isinstance(self.rows, Table):
            names = self.rows.column_names if self.rows.has_header else []
            return [name for index, name in enumerate(names) if index not in self.columns]
        if self.file_format.list_id_members is not None:
            return self.file_format.list_id_members(self.file)
        return [] if self.field is None else [name for name in self.rows.dtype.names if name != self.field]

    def iter_id_blocks(self, id_name: str, options: ReadOptions) -> Iterator[Any]:
        """Yield the column, field or member `id_name`, which is one of `list_id_names()`."""
        if isinstance(self.rows, Table):
            yield from read_table_ids(self.rows, self.rows.column_names.index(id_name), options)
        elif self.file_format.list_id_members is not None:
            ids = open_file(self.file, self.file_format, OpenRequest(options, is_points=False, member=id_name))
            yield from map(to_arrow_labels, iter_row_blocks(ids))
        elif self.field is not None:
            yield from map(to_arrow_labels, _iter_field_blocks(self.rows, id_name))


def _iter_field_blocks(array: Any, field: str) -> Generator[np.ndarray]:
    return (block[field].copy() for block in iter_row_blocks(array))


def open_shards(listing: FileListing, options: ReadOptions, scratch: ScratchSpace) -> list[OpenedShard]:
    """Open the files of `listing` in order, extracting or decompressing them to `scratch` where necessary."""
    shards = []
    first_table = None
    for listed_path in listing.paths:
        member = listed_path.selector if _has_members(listed_path.path, options) else None
        column_selector = listed_path.selector if member is None else None
        for shard_file in iter_shard_files(listed_path.matches, replace(options, member=member), scratch):
            shard = _open_shard(shard_file, options, column_selector, first_table, listing.is_weights)
            shards.append(replace(shard, has_selector=listed_path.selector is not None))
            if first_table is None and isinstance(shard.rows, Table):
                first_table = shard.rows
    return shards


def _has_members(path: str, options: ReadOptions) -> bool:
    file_format = detect_format(path, options.format)
    return isinstance(file_format, ArchiveFormat) or (file_format is not None and file_format.has_members)


def _open_shard(
    shard_file: ShardFile,
    options: ReadOptions,
    column_selector: str | None,
    first_table: Table | None,
    is_weights: bool,
) -> OpenedShard:
    file, file_format, member = shard_file
    options = _drop_inapplicable_options(options, file_format)
    selects_by_name = column_selector is not None and not column_selector.lstrip("-").isdigit()
    if selects_by_name and "header" in file_format.options:
        options = replace(options, header=True)
    if first_table is not None and not first_table.has_header:
        first_table = None
    rows = open_file(file, file_format, OpenRequest(options, is_points=False, member=member, first_table=first_table))
    if isinstance(rows, Table):
        if rows.is_empty:
            return OpenedShard(file, file_format, np.empty(0, np.int64))
        return _open_table_shard(shard_file, rows, column_selector, is_weights)
    if column_selector is not None:
        return _open_table_shard(shard_file, MatrixTable(rows, file.name), column_selector, is_weights)
    if _LABEL_FIELD in (rows.dtype.names or ()):
        return OpenedShard(file, file_format, rows, field=_LABEL_FIELD)
    remedy = f" Pick a column by position, as in {file.name}#0."
    if has_class_columns(rows.shape) and not is_weights:
        probabilities = ClassProbabilities.from_array(rows, file.name, remedy)
        return OpenedShard(file, file_format, rows, probabilities=probabilities)
    check_single_column(file.name, rows.shape, remedy)
    return OpenedShard(file, file_format, rows)


def _drop_inapplicable_options(options: ReadOptions, file_format: FileFormat) -> ReadOptions:
    """Labels and weights have the same options, but may differ in format."""
    names = set(list_format_specific_options()) - set(file_format.options)
    return replace(options, **dict.fromkeys(names))


def _open_table_shard(shard_file: ShardFile, table: Table, selector: str | None, is_weights: bool) -> OpenedShard:
    columns = _list_value_columns(table, selector)
    probabilities = None
    cause = ""
    try:
        probabilities = None if is_weights or not columns else open_table_probabilities(table, columns)
    except InputError as error:
        samples = table.sample_columns() if len(columns) > 1 else []
        if samples and all(samples[column].kind in ("number", "empty") for column in columns):
            cause = f" Several columns are read only as class probabilities: {error}"
    if probabilities is None and len(columns) != 1:
        names = table.column_names
        raise InputError(
            f"{table.name} has the columns {format_name_list(names)}. Pick one, as in {table.name}#{names[-1]}.{cause}"
        )
    return OpenedShard(shard_file.file, shard_file.file_format, table, tuple(columns), probabilities=probabilities)


def _list_value_columns(table: Table, selector: str | None) -> list[int]:
    """Return the index of the column that `selector` names, or else of all columns that can be the values."""
    column = resolve_single_column(table, selector, "the part after #")
    if column is None:
        column = table.default_label_column
    if column is not None:
        return [column]
    names = table.column_names
    if len(names) == 1:
        if table.has_header and names[0].casefold() == "id":
            raise InputError(
                f"{table.name} has only the column {names[0]!r}. If it holds labels, give {table.name}#{names[0]}."
            )
        return [0]
    candidates = [
        index
        for index, name in enumerate(names)
        if not (table.is_index_column(index) or ID_NAME_PATTERN.fullmatch(name))
    ]
    return [index for index in candidates if LABEL_NAME_PATTERN.fullmatch(names[index])] or candidates
