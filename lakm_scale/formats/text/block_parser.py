"""Parse a block of complete records into a batch of rows. Blocks are independent, so threads can parse several."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lakm_scale.formats.reader import RowBatch
from lakm_scale.formats.tabular.printed_lists import describe_invalid_list, parse_printed_lists
from lakm_scale.formats.tabular.table import EXAMPLE_LENGTH, ColumnRoles
from lakm_scale.formats.text.cells import parse_cell
from lakm_scale.formats.text.dialect import NO_QUOTES_REMEDY, Dialect, count_data_lines, describe_merged_lines
from lakm_scale.formats.text.field_decoding import (
    FieldSpans,
    LabelFormat,
    LabelMarker,
    RowError,
    decode_labels,
    decode_text,
    parse_numbers,
)
from lakm_scale.formats.text.missing_labels import MissingLabels
from lakm_scale.formats.text.records import split_records
from lakm_scale.formats.text.text_file import BLANK_BYTES, OVERLONG_BLOCK, describe_overlong_line
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.text import delimited
from lakm_scale.kernels.text.decimals import get_powers_of_ten

_TOTAL_ROW_PATTERN = re.compile(rb'(?i)[ ,;|\t"]*((grand )?totals?|sum):?[ ,;|\t"]')  # as spreadsheets append
_TAIL_BYTES = 2**16  # searched for the start of the last line


class LineError(NamedTuple):
    line_index: int  # within the block
    message: str  # follows "line N"


class ParsedBlock(NamedTuple):
    """The rows of a block, up to its first invalid row."""

    batch: RowBatch
    line_count: int
    empty_row_count: int
    error: LineError | None
    ends_with_total: bool
    label_markers: tuple[LabelMarker, ...]


class _Buffers(NamedTuple):
    """The output arrays of `delimited.parse_records`."""

    points: np.ndarray
    spans: np.ndarray
    unparsed_cells: np.ndarray


class _TokenizerResult(NamedTuple):
    """The return value of `delimited.parse_records`."""

    row_count: int
    unparsed_count: int
    empty_row_count: int
    end_offset: int  # of the first invalid record, or the length of the text
    invalid_field_count: int  # of that record, or BAD_QUOTE


@dataclass(frozen=True)
class BlockParser:
    """Parses the blocks of one text table.

    Attributes
    ----------
    roles : the columns to parse. Others are skipped.
    vector_width : the length of the lists, if the only feature column contains printed lists.
    quotes : the option `quotes`. None honors quotes, but rejects those that enclose several rows.
    may_round : whether a 64-bit integer feature may be rounded to float64.
    """

    dialect: Dialect
    roles: ColumnRoles
    label_format: LabelFormat
    missing_labels: MissingLabels
    vector_width: int | None
    quotes: bool | None
    may_round: bool

    @property
    def _column_count(self) -> int:
        """The width of the header if there is one, so that rows with more fields than names are rejected."""
        return len(self.dialect.column_names) if self.dialect.column_names else self.dialect.n_columns

    @cached_property
    def _targets(self) -> np.ndarray:
        """The destination of each column, in the encoding of `delimited.parse_records`."""
        features = [*self.roles.features, *self.roles.empty_columns]
        targets = np.full(self._column_count, delimited.IGNORED_TARGET, np.int32)
        targets[features] = delimited.VECTOR_TARGET if self.vector_width else range(len(features))
        for column, target in ((self.roles.label, delimited.LABEL_TARGET), (self.roles.id, delimited.ID_TARGET)):
            if column is not None:
                targets[column] = target
        return as_kernel_input(targets)

    def parse_block(self, text: np.ndarray) -> ParsedBlock:
        """Parse `text`, a block from `TextFile.iter_record_blocks`."""
        line_count = delimited.count_lines(as_kernel_input(text))
        buffers = self._allocate_buffers(len(text), line_count)
        result = self._tokenize(text, len(text), buffers)
        empty_row_count = result.empty_row_count
        if self._column_count == 1 and len(text) > 1 and not self.vector_width:
            empty_row_count = line_count - result.row_count  # in a single column, a blank line may be a missing value
        errors = self._find_syntax_errors(text, line_count, result, buffers)

        def get_spans(target: int) -> FieldSpans:
            return FieldSpans(text, buffers.spans[target, : result.row_count])

        points = buffers.points
        unparsed_cells = buffers.unparsed_cells[: result.unparsed_count]
        if self.roles.empty_columns:
            points, unparsed_cells = self._remove_empty_columns(
                text, points[: result.row_count], unparsed_cells, errors
            )
        if len(unparsed_cells):
            self._fill_unparsed_cells(text, unparsed_cells, points, errors)
        if self.vector_width:
            points = self._parse_vectors(get_spans(delimited.VECTOR_TARGET), self.vector_width, errors)
        batch = RowBatch(points[: result.row_count])
        markers: tuple[LabelMarker, ...] = ()
        if self.roles.label is not None:
            spans = get_spans(delimited.LABEL_TARGET)
            labels, markers = decode_labels(spans, self.label_format, self.missing_labels, self.dialect.decimal, errors)
            batch = batch._replace(labels=labels)
        if self.roles.id is not None:
            spans = get_spans(delimited.ID_TARGET)
            batch = batch._replace(ids=decode_text(spans.copy_cells(), spans, errors))
        if not errors:
            return ParsedBlock(batch, line_count, empty_row_count, None, _ends_with_total(text), markers)
        first_error = min(errors, key=lambda error: (error.row, error.offset))
        line_error = LineError(delimited.count_lines(as_kernel_input(text[: first_error.offset])), first_error.message)
        return ParsedBlock(
            batch.slice_rows(0, first_error.row), line_count, empty_row_count, line_error, False, markers
        )

    def _allocate_buffers(self, byte_count: int, line_count: int) -> _Buffers:
        max_rows = min(line_count, byte_count // self._column_count) + 1
        parsed_column_count = len(self.roles.features) + len(self.roles.empty_columns)
        points = np.empty((max_rows, 0 if self.vector_width else parsed_column_count))
        return _Buffers(points, np.empty((3, max_rows, 2), np.int32), np.empty((points.size, 4), np.int32))

    def _tokenize(self, text: np.ndarray, length: int, buffers: _Buffers) -> _TokenizerResult:
        table_addresses = [table.ctypes.data for table in get_powers_of_ten()]
        return _TokenizerResult(
            *delimited.parse_records(
                text.ctypes.data,
                length,
                ord(self.dialect.delimiter),
                ord(self.dialect.decimal),
                self.quotes is not False,
                self._targets,
                *table_addresses,
                *buffers,
            )
        )

    def _find_syntax_errors(
        self, text: np.ndarray, line_count: int, result: _TokenizerResult, buffers: _Buffers
    ) -> list[RowError]:
        errors = []
        if text is OVERLONG_BLOCK:
            errors.append(RowError(result.row_count, 0, describe_overlong_line()))
        has_extra_lines = line_count > result.row_count
        record = self._find_merged_lines(text, line_count) if self.quotes is None and has_extra_lines else None
        if record is not None:
            # The rows before the record are valid, and may be all that `max_rows` requests.
            row = self._tokenize(text, record.start, buffers).row_count
            errors.append(RowError(row, record.start, describe_merged_lines(text[record].tobytes())))
        if result.end_offset < len(text):
            message = self._describe_invalid_record(result.invalid_field_count)
            errors.append(RowError(result.row_count, result.end_offset, message))
        return errors

    def _find_merged_lines(self, text: np.ndarray, line_count: int) -> slice | None:
        """Return the first record in which a pair of quotes encloses lines that are rows of the table themselves."""
        if not (text == ord('"')).any():
            return None
        bounds = np.empty((line_count, 2), np.int32)
        record_count = delimited.find_merged_lines(
            text.ctypes.data, len(text), ord(self.dialect.delimiter), self._column_count, bounds
        )
        records = (slice(start, stop) for start, stop in bounds[:record_count].tolist())
        return next((record for record in records if count_data_lines(text[record].tobytes(), self.dialect) > 1), None)

    def _remove_empty_columns(
        self, text: np.ndarray, points: np.ndarray, unparsed_cells: np.ndarray, errors: list[RowError]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the arguments without `roles.empty_columns`, in which text is ignored and a number is an error."""
        feature_count = len(self.roles.features)
        _, _, rows, features = unparsed_cells.T
        is_dropped = (features >= feature_count) & (rows < len(points))
        points[rows[is_dropped], features[is_dropped]] = np.nan
        has_number = np.isfinite(points[:, feature_count:])
        if has_number.any():
            row, index = np.argwhere(has_number)[0].tolist()
            column = self.roles.empty_columns[index]
            selector = column if self.dialect.column_names is None else self.dialect.column_names[column] or column
            message = (
                f"has a number in column {self._format_column(column)}, whose first rows are empty. Leave it out "
                f"with drop_columns (--drop-columns {selector}), or list it in columns (--columns) as a feature."
            )
            errors.append(RowError(row, self._find_row_offset(text, row), message))
        return points[:, :feature_count], unparsed_cells[(features < feature_count) & (rows < len(points))]

    def _find_row_offset(self, text: np.ndarray, row: int) -> int:
        records = split_records(text.tobytes(), self.dialect.delimiter, self.quotes is not False)
        return records[min(row, len(records) - 1)].offset

    def _fill_unparsed_cells(
        self, text: np.ndarray, unparsed_cells: np.ndarray, points: np.ndarray, errors: list[RowError]
    ) -> None:
        """Write the features that the kernel left to Python into `points`."""

        def parse_feature(cell: str) -> float | None:
            return None if not self.may_round and _is_inexact_integer(cell) else parse_cell(cell, self.dialect.decimal)

        starts, _, rows, features = unparsed_cells.T
        cells = FieldSpans(text, unparsed_cells[:, :2]).copy_cells()
        values, index = parse_numbers(cells, parse_feature)
        points[rows, features] = values.to_numpy(zero_copy_only=False)
        if index is not None:
            message = self._describe_invalid_number(cells[index].as_py(), self.roles.features[features[index]])
            errors.append(RowError(int(rows[index]), int(starts[index]), message))

    def _parse_vectors(self, spans: FieldSpans, width: int, errors: list[RowError]) -> np.ndarray:
        """Return printed lists as (n_rows, width) float64, up to the first invalid row. A missing list is all NaN."""
        import pyarrow.compute as pc

        column_name = self._format_column(self.roles.features[0])
        cells = decode_text(spans.copy_cells(), spans, errors)
        lists, row = parse_printed_lists(cells)
        if row is not None:
            message = f"has, in column {column_name}, {describe_invalid_list(cells[row].as_py())}"
            errors.append(spans.make_error(row, message))
        lengths = pc.list_value_length(lists).fill_null(width).to_numpy()
        if (lengths != width).any():
            row = int(np.argmax(lengths != width))
            message = (
                f"has {lengths[row]:,} values in column {column_name}, but the first row has {width:,}. Every list "
                "must have the same length; if the column is not a feature, pass it to drop_columns (--drop-columns)."
            )
            errors.append(spans.make_error(row, message))
            lists = lists[:row]
        points = np.full((len(lists), width), np.nan)
        points[lists.is_valid().to_numpy(zero_copy_only=False)] = lists.flatten().to_numpy().reshape(-1, width)
        return points

    def _format_column(self, column: int) -> str:
        names = self.dialect.column_names
        return str(column) if names is None else repr(names[column])

    def _describe_invalid_record(self, field_count: int) -> str:
        if field_count == delimited.BAD_QUOTE:
            return (
                f"has a quote that is not closed at the end of its field. {NO_QUOTES_REMEDY}; otherwise write a quote "
                'inside quotes as "".'
            )
        return (
            f"has {field_count:,} fields, but the table has {self._column_count:,} columns, split at "
            f"{self.dialect.delimiter!r}. Correct or remove the line; if it is the last, the file may be truncated."
        )

    def _describe_invalid_number(self, cell: bytes, column: int) -> str:
        column_name = self._format_column(column)
        if _is_inexact_integer(cell.decode(errors="replace")):
            return (
                f"has {cell.decode()} in column {column_name}, which float64 cannot represent. If it is an id, name it "
                "with id_column. To round it, pass dtype='float64' (--dtype float64)."
            )
        example = cell[:EXAMPLE_LENGTH].decode(errors="replace")
        return (
            f"has {example!r} in column {column_name}, which is not a plain number with the decimal mark "
            f"{self.dialect.decimal!r}. Correct it, or see --decimal, --drop-columns and --label-column."
        )


def _ends_with_total(text: np.ndarray) -> bool:
    tail = text[-_TAIL_BYTES:].tobytes().rstrip(BLANK_BYTES)
    last_line_start = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
    return bool(_TOTAL_ROW_PATTERN.match(tail, last_line_start))


def _is_inexact_integer(cell: str) -> bool:
    """Return whether `cell` is a 64-bit integer that float64 would round."""
    return bool(re.fullmatch(r"-?[0-9]{16,20}", cell)) and abs(int(cell)) < 2**64 and float(cell) != int(cell)
