"""The `Table` of a delimited text file. One thread reads and splits blocks of records, while others parse them."""

import codecs
import logging
import re
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.reader import ReadOptions, RowBatch
from lakm_scale.formats.tabular.table import ColumnRoles, ColumnSample, FeatureLayout, Table
from lakm_scale.formats.text.block_parser import BlockParser
from lakm_scale.formats.text.cells import NUMERIC_PREFIX_PATTERN, QuotedCell, parse_cell
from lakm_scale.formats.text.column_samples import sample_text_column
from lakm_scale.formats.text.dialect import Dialect, detect_dialect
from lakm_scale.formats.text.field_decoding import LabelFormat, LabelMarker
from lakm_scale.formats.text.missing_labels import MissingLabels
from lakm_scale.formats.text.text_file import TextFile
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.prefetch import map_in_threads

_FIRST_SHARD_SAMPLE_LINES = 1000  # determine the dialect and the roles of the columns
_LATER_SHARD_SAMPLE_LINES = 100  # only locate the first row
_MAX_SAMPLE_LABELS = 100
_ID_PROBE_ROWS = 64  # tested with a regular expression first, because a cast is slow to fail
# Leading zeros, more digits than 64 bits have, and booleans: labels that must stay text although they parse as numbers.
_TEXT_LABEL_PATTERN = re.compile(r"(?i)0[0-9]|[0-9]{21}|true|false")
_INTEGRAL_FLOAT_PATTERN = r"^-?\d\.\d{15,}e\+(0\d|1[0-4])$|^-?\d{1,15}\.0$"  # as np.savetxt and pandas write them
_log = logging.getLogger("lakm_scale")


class TextTable(Table):
    """A file of CSV, TSV or whitespace-separated values.

    Parameters
    ----------
    file : the file, of which only the first lines are read here.
    options : the read options.
    first_table : the table of the first shard, whose dialect and label format apply; None for the first shard.
    is_points : False for labels or weights, where a single line of text is a value rather than a header.
    """

    def __init__(self, file: InputFile, options: ReadOptions, first_table: TextTable | None, is_points: bool) -> None:
        self.name = file.name
        self._text_file = TextFile(file, options.encoding)
        self._first_table = first_table
        self._quotes = options.quotes
        self._may_round = options.dtype is not None
        self._empty_row_count = 0  # of the last read
        self._label_formats: dict[int, LabelFormat] = {}
        self._reported_markers: set[LabelMarker] = set()

        sample_lines = _FIRST_SHARD_SAMPLE_LINES if first_table is None else _LATER_SHARD_SAMPLE_LINES
        head = self._text_file.read_head(options.skip_rows or 0, sample_lines)
        lines = head.text.removeprefix(codecs.BOM_UTF8).splitlines(keepends=True)
        text = b"".join(lines[options.skip_rows :])
        self.dialect: Dialect = detect_dialect(text, self.name, options, first_table.dialect if first_table else None)
        self.has_header = self.dialect.column_names is not None
        self.column_names = self.dialect.column_names or [str(column) for column in range(self.dialect.n_columns)]
        self._data_offset = len(head.text) - len(text) + self.dialect.data_offset
        self._preamble_line_count = len(head.text[: self._data_offset].splitlines())
        self._missing_labels: MissingLabels = (
            first_table._missing_labels
            if first_table
            else MissingLabels.from_option(options.missing_labels, self.dialect)
        )

        has_only_header = is_points and first_table is None and _is_single_line_of_words(text, self.dialect)
        self._is_empty = self.dialect.data_offset == len(text) or has_only_header
        if self._is_empty and not head.is_entire_file:
            raise InputError(f"{self.name} has no rows in its first {len(lines):,} lines. Skip them with --skip-rows.")
        if first_table is not None:  # only the first shard's sample is used, and thousands of samples would be large
            self.dialect = self.dialect._replace(sample_rows=[])

    @property
    def is_empty(self) -> bool:
        return self._is_empty

    @property
    def _first_shard(self) -> TextTable:
        return self._first_table or self

    def sample_columns(self) -> list[ColumnSample]:
        return [
            sample_text_column(self._get_sample_cells(column), self.dialect.decimal)
            for column in range(len(self.column_names))
        ]

    def get_feature_layout(self, roles: ColumnRoles, options: ReadOptions) -> FeatureLayout:
        return FeatureLayout(self._get_vector_width(roles) or len(roles.features), np.dtype(np.float64))

    def convert_ids(self, ids: Any) -> Any:
        """Return integers if all `ids` are written as integers or integral floats. An id such as 007 stays text."""
        import pyarrow.compute as pc

        if not pc.all(pc.match_substring_regex(ids[:_ID_PROBE_ROWS], r"^[-+.e0-9]+$")).as_py():
            return ids
        for integer_type in (pa.int64(), pa.uint64()):
            with suppress(pa.ArrowInvalid):
                integers = ids.cast(integer_type)
                if integers.cast(ids.type).equals(ids):
                    return integers
        if pc.all(pc.match_substring_regex(ids, _INTEGRAL_FLOAT_PATTERN)).as_py():
            with suppress(pa.ArrowInvalid):
                return ids.cast(pa.float64()).cast(pa.int64())
        return ids

    def get_format_metadata(self) -> dict[str, Any]:
        return {
            "delimiter": self.dialect.delimiter,
            "decimal": self.dialect.decimal,
            "title_lines": self.dialect.title_lines,
            "empty_rows": self._empty_row_count,
        }

    def iter_blocks(self, roles: ColumnRoles, options: ReadOptions, threads: int) -> Generator[RowBatch]:
        if roles.label is not None and roles.label == roles.id:
            raise InputError(f"{self.name}: one column cannot be both label_column and id_column.")
        label_format = LabelFormat()
        if roles.label is not None:
            label_format = self._first_shard._get_label_format(self._get_first_shard_column(roles.label))
        reports_markers = not (label_format.is_numeric or self._missing_labels.is_explicit)
        parser = self._make_parser(roles, label_format)
        line_number = self._preamble_line_count + 1
        row_count = 0
        ends_with_total = False
        self._empty_row_count = 0
        with closing(self._iter_record_blocks()) as blocks:
            for parsed in map_in_threads(parser.parse_block, blocks, threads):
                self._empty_row_count += parsed.empty_row_count
                if reports_markers and parsed.error is None:
                    self._first_shard._report_markers(self.name, parsed.label_markers)
                yield parsed.batch  # before raising, because an error after `max_rows` rows does not matter
                if parsed.error is not None:
                    error_line = line_number + parsed.error.line_index
                    raise InputError(f"{self.name}: line {error_line:,} {parsed.error.message}")
                line_number += parsed.line_count
                row_count += len(parsed.batch.points)
                if len(parsed.batch.points):
                    ends_with_total = parsed.ends_with_total
        if ends_with_total and roles.features:
            raise InputError(
                f"{self.name}: its last row looks like a total, not a point. Leave it out with "
                f"max_rows={row_count - 1} (--max-rows {row_count - 1}), or keep it with max_rows={row_count}."
            )

    def _iter_record_blocks(self) -> Generator[np.ndarray]:
        return self._text_file.iter_record_blocks(self._data_offset, self.dialect.delimiter, self._quotes is not False)

    def _make_parser(self, roles: ColumnRoles, label_format: LabelFormat) -> BlockParser:
        return BlockParser(
            dialect=self.dialect,
            roles=roles,
            label_format=label_format,
            missing_labels=self._missing_labels,
            vector_width=self._get_vector_width(roles),
            quotes=self._quotes,
            may_round=self._may_round,
        )

    def _get_sample_cells(self, column: int) -> list[str]:
        return [row[column] for row in self.dialect.sample_rows]

    def _get_vector_width(self, roles: ColumnRoles) -> int | None:
        """Return the length of the lists, if the only feature column contains printed lists."""
        if len(roles.features) != 1:
            return None
        cells = self._first_shard._get_sample_cells(self._get_first_shard_column(roles.features[0]))
        sample = sample_text_column(cells, self.dialect.decimal)
        return sample.width if sample.kind == "vector" else None

    def _get_first_shard_column(self, column: int) -> int:
        """Return the index that `column` has in the first shard, whose header may be in another order."""
        first_shard = self._first_shard
        is_reordered = self.has_header and first_shard.has_header and self.column_names != first_shard.column_names
        return first_shard.column_names.index(self.column_names[column]) if is_reordered else column

    def _report_markers(self, shard_name: str, markers: tuple[LabelMarker, ...]) -> None:
        """Log a warning for each marker, once for all shards."""
        for marker in markers:
            if marker in self._reported_markers:
                continue
            self._reported_markers.add(marker)
            if marker.is_missing:
                meaning = "having no prediction. If it is a class, pass missing_labels='' (--missing-labels '')"
            else:
                meaning = "a class, since it is quoted. If it is not, list it in missing_labels (--missing-labels)"
            _log.warning(f"{shard_name}: rows labeled {marker.text!r} are read as {meaning}.")

    def _get_label_format(self, column: int) -> LabelFormat:
        if column not in self._label_formats:
            self._label_formats[column] = self._infer_label_format(self._sample_labels(column))
        return self._label_formats[column]

    def _infer_label_format(self, labels: list[str]) -> LabelFormat:
        decimal = self.dialect.decimal
        values = [None if _TEXT_LABEL_PATTERN.match(label) else parse_cell(label, decimal) for label in labels]
        nan_count = sum(value != value for value in values)
        # Among numbers, any spelling of a missing value is one, unless the user listed the markers.
        has_nan_text = nan_count > 0 and (nan_count == len(values) or self._missing_labels.is_explicit)
        is_numeric = None not in values and not has_nan_text
        return LabelFormat(is_numeric, self._missing_labels.find_ambiguous_markers(labels))

    def _sample_labels(self, column: int) -> list[str]:
        """Return the first distinct labels that are not missing, reading beyond the sample rows if necessary."""
        labels = {cell for cell in self._get_sample_cells(column) if cell and not self._missing_labels.is_marker(cell)}
        if labels:
            return list(labels)
        parser = self._make_parser(ColumnRoles((), column), LabelFormat())
        with closing(self._iter_record_blocks()) as blocks:
            for block in blocks:
                parsed = parser.parse_block(block)
                texts = list(filter(None, parsed.batch.labels.unique().to_pylist()))[:_MAX_SAMPLE_LABELS]
                if texts or parsed.error:
                    block_bytes = block.tobytes()
                    return [QuotedCell(text) if f'"{text}"'.encode() in block_bytes else text for text in texts]
        return []


def _is_single_line_of_words(text: bytes, dialect: Dialect) -> bool:
    cells = (cell for row in dialect.sample_rows for cell in row if cell)
    return len(text.strip().splitlines()) == 1 and all(
        parse_cell(cell, ".") is None and not NUMERIC_PREFIX_PATTERN.match(cell) for cell in cells
    )
