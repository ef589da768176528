"""Find the title lines and the header that precede the rows of a text table."""

import re
from itertools import pairwise
from typing import NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import ID_NAME_PATTERN, LABEL_NAME_PATTERN, SERIES_HEADER
from lakm_scale.formats.text.cells import NUMBER_PATTERN, NUMERIC_PREFIX_PATTERN, is_missing_cell, is_numeric_cell
from lakm_scale.formats.text.records import TableBody, TextRecord, find_value_columns

_MAX_TITLE_RECORDS = 20  # searched for the header of a table without numbers
_EXAMPLE_FIELDS = 6  # quoted in an error message


class Preamble(NamedTuple):
    """The records before the first row."""

    title_count: int
    has_header: bool  # the header follows the titles

    @property
    def record_count(self) -> int:
        return self.title_count + self.has_header


def detect_preamble(records: list[TextRecord], body: TableBody, name: str, options: ReadOptions) -> Preamble:
    """Return the preamble of the file `name`, or raise `InputError` if it is ambiguous. Data is never a title."""
    value_columns = find_value_columns(records, body, body.width)
    if options.header is None and _has_series_header(records):
        return Preamble(0, True)
    if not value_columns and options.header is None:
        return _detect_preamble_without_numbers(records, body.width)
    text_count = _count_leading_text_records(records, body.width, value_columns)
    header_index = _find_text_header(records[:text_count], body.width)
    if options.header is False:
        title_count = text_count if header_index is None else header_index
        return Preamble(title_count if options.skip_rows is None else 0, False)
    if header_index is not None:
        _check_single_header(records[:text_count], header_index, body.width, name)
        return Preamble(header_index, True)
    if text_count == len(records):
        raise InputError(f"{name} has no rows of numbers in its first {len(records):,} lines. Check its format.")
    if options.header:
        return Preamble(text_count, True)
    first_fields = records[text_count].fields
    if len(first_fields) != body.width:
        return Preamble(text_count, False)
    later_rows = [record.fields for record in records[text_count + 1 :] if len(record.fields) == body.width]
    is_header = _is_numeric_header(first_fields, later_rows, value_columns)
    if is_header is None:
        raise InputError(
            f"{name}: its first line, {first_fields[:_EXAMPLE_FIELDS]}, could be a header or a row. "
            "Say which with header=True or False (--header, --no-header)."
        )
    return Preamble(text_count, is_header)


def _has_series_header(records: list[TextRecord]) -> bool:
    """Return whether the first line is the header of an unnamed pandas Series, above text or floats such as 1.0."""
    header, *rows = (record.fields for record in records)
    column = int(header[0] == "")  # after the index, if there is one
    if header[column : column + 1] != [SERIES_HEADER] or any(any(row[column + 1 :]) for row in (header, *rows)):
        return False
    cells = [cell.strip() for row in rows for cell in row[column : column + 1] if not is_missing_cell(cell)]
    has_pandas_floats = all(re.fullmatch(r"-?[0-9]+\.0", cell) for cell in cells)
    return bool(cells) and (has_pandas_floats or not any(map(NUMBER_PATTERN.fullmatch, cells)))


def _count_leading_text_records(records: list[TextRecord], width: int, value_columns: tuple[int, ...]) -> int:
    """Return the index of the first record after those that consist of words."""
    text_count = 0
    for index, record in enumerate(records):
        has_full_width = len(record.fields) == width
        cells = [record.fields[column] for column in value_columns] if has_full_width else record.fields
        cells = [cell for cell in cells if not is_missing_cell(cell)]
        word_count = sum(
            not is_numeric_cell(cell) and not (has_full_width and NUMERIC_PREFIX_PATTERN.match(cell)) for cell in cells
        )
        has_fraction = any(is_numeric_cell(cell) and "." in cell for cell in cells)
        is_truncated_row = has_fraction and word_count <= width - len(value_columns)
        is_title = not has_full_width and 2 * word_count >= len(cells) > 0 and not is_truncated_row
        if is_title or (word_count and not any(map(is_numeric_cell, cells))):
            text_count = index + 1
        elif cells or not value_columns:
            break
    return text_count


def _find_text_header(text_records: list[TextRecord], width: int) -> int | None:
    """Return the index of the last full-width record with the most non-empty fields. The others are titles or units."""
    candidates = [index for index, record in enumerate(text_records) if len(record.fields) == width]
    if not candidates:
        return None
    header_index = max(candidates, key=lambda index: (sum(map(bool, text_records[index].fields)), index))
    is_padded_title = width > 2 and not any(text_records[header_index].fields[1:])
    return None if is_padded_title else header_index


def _check_single_header(text_records: list[TextRecord], header_index: int, width: int, name: str) -> None:
    has_previous_line = header_index > 0 and not text_records[header_index].follows_blank_line
    previous_fields = text_records[header_index - 1].fields if has_previous_line else []
    is_previous_complete = len(previous_fields) == width > 1 and all(previous_fields)
    if header_index != len(text_records) - 1 or is_previous_complete:
        raise InputError(
            f"{name} has a second line of words above its rows: {text_records[-1].fields[:_EXAMPLE_FIELDS]}. "
            "Keep one header, or pass over the lines before the header or the rows with skip_rows (--skip-rows)."
        )


def _detect_preamble_without_numbers(records: list[TextRecord], width: int) -> Preamble:
    """In a table of text, such as a file of labels, only a conventional name that occurs once indicates a header."""
    for index, record in enumerate(records[:_MAX_TITLE_RECORDS]):
        starts_table = record.follows_blank_line or all(
            len(previous.fields) != width or previous.fields[0].startswith(("#", "sep="))
            for previous in records[:index]
        )
        has_known_name = any(
            LABEL_NAME_PATTERN.fullmatch(field) or ID_NAME_PATTERN.fullmatch(field) for field in record.fields
        )
        if starts_table and has_known_name:
            is_unique = sum(other.fields == record.fields for other in records) == 1
            return Preamble(index, True) if is_unique else Preamble(0, False)
    return Preamble(0, False)


def _is_numeric_header(fields: list[str], later_rows: list[list[str]], value_columns: tuple[int, ...]) -> bool | None:
    """Return whether a first line with numbers, such as the `0,1,2` of pandas, is a header, or None if ambiguous."""
    integer_columns = [column for column in value_columns if re.fullmatch(r"[0-9]{1,9}", fields[column])]
    integers = [int(fields[column]) for column in integer_columns]
    has_other_numbers = any(is_numeric_cell(fields[column]) for column in set(value_columns) - set(integer_columns))
    has_words = any(
        not (is_missing_cell(cell) or is_numeric_cell(cell) or NUMERIC_PREFIX_PATTERN.match(cell))
        for cell in (fields[column] for column in value_columns)
    )
    has_unnamed_index = fields[0] == "" and all(row[0] for row in later_rows)
    if has_unnamed_index and not (integers or has_other_numbers or has_words):
        return len({row[0] for row in later_rows if row[0].isdigit()}) == len(later_rows) > 1
    if not integers or has_other_numbers or any(right != left + 1 for left, right in pairwise(integers)):
        return None if has_words else False
    starts_at_zero = integers[0] == 0
    if has_words or has_unnamed_index:
        return True if starts_at_zero or len(integers) > 1 else None
    # pandas writes a decimal point in every float, so a bare integer above a column of floats is a name.
    is_above_floats = bool(later_rows) and any(
        all(re.search("[.,e]", row[column]) for row in later_rows) for column in integer_columns
    )
    if is_above_floats and len(integers) > 1:
        return True if starts_at_zero and len(later_rows) > 2 else None
    return None if starts_at_zero and (is_above_floats or len(integers) > 2) else False
