"""Detect the dialect of a text table from its first lines. Where they are ambiguous, raise `InputError`."""

import re
from typing import NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.text.cells import NUMBER_PATTERN, is_missing_cell, is_numeric_cell
from lakm_scale.formats.text.header_detection import Preamble, detect_preamble
from lakm_scale.formats.text.records import find_value_columns, join_first_lines, sample_body, split_records

NO_QUOTES_REMEDY = "If quotes are ordinary characters in this file, pass quotes=False (--no-quotes)"
_THOUSANDS_PATTERN = re.compile(r"[+-]?[1-9][0-9]{0,2}([., ][0-9]{3})+")
_SPACED_THOUSANDS_PATTERN = re.compile(r"-?\d{1,3}( \d{3})+([.,]\d+)?")
_DELIMITER_CANDIDATES = "\t;|, "  # in order of precedence; commas and spaces also occur inside fields
_DELIMITER_SAMPLE_LINES = 100
_MIN_SAMPLE_LINES = 3  # an unclosed quote within these lines leaves too few records to detect the dialect


class Dialect(NamedTuple):
    """The syntax and layout of a text table.

    Attributes
    ----------
    delimiter : one character. A space matches any run of spaces and tabs.
    decimal : the decimal mark, "." or ",".
    column_names : the fields of the header; None without a header.
    n_columns : the column count, excluding empty columns at the end of each line.
    data_offset : the position of the first row, in bytes.
    title_lines : the number of records before the header or the first row.
    sample_rows : the fields of the first rows.
    value_columns : the indices of the columns of numbers or printed lists.
    """

    delimiter: str
    decimal: str
    column_names: list[str] | None
    n_columns: int
    data_offset: int
    title_lines: int
    sample_rows: list[list[str]]
    value_columns: tuple[int, ...] = ()


def detect_dialect(head: bytes, name: str, options: ReadOptions, first: Dialect | None = None) -> Dialect:
    """Return the dialect of a file.

    Parameters
    ----------
    head : the first complete lines of the file, in UTF-8.
    name : identifies the file in messages.
    options : the read options, which take precedence over detection.
    first : the dialect of the first shard, which a later shard follows.
    """
    if options.quotes is None and head.count(b'"') == 1:
        _check_unclosed_quote(head, name, options)
    has_quotes = options.quotes is not False
    delimiter = first.delimiter if first else options.delimiter or _detect_delimiter(head, options.decimal, has_quotes)
    records = split_records(head, delimiter, has_quotes)
    if not records:
        return Dialect(delimiter, ".", None, n_columns=0, data_offset=len(head), title_lines=0, sample_rows=[])
    body = sample_body(records)
    first_names = first.column_names if first else None
    repeats_header = bool(first_names) and {*map(str.strip, records[0].fields)} >= {*(first_names or [])}
    if first and (repeats_header or len(records) == 1):
        preamble = Preamble(0, repeats_header)
    else:
        preamble = detect_preamble(records, body, name, options)
    names = [field.strip() for field in records[preamble.title_count].fields] if preamble.has_header else None
    data_records = records[preamble.record_count :]
    rows = [record.fields for record in data_records if len(record.fields) == body.width]
    column_count = _count_columns([*rows, names or []], body.width, first.n_columns if first else 1)
    has_same_columns = first is not None and first_names == names
    dialect = Dialect(
        delimiter=delimiter,
        decimal=options.decimal or _detect_decimal_mark(rows, delimiter, name, first),
        column_names=names and names[:column_count],
        n_columns=column_count,
        data_offset=data_records[0].offset if data_records else len(head),
        title_lines=preamble.title_count,
        sample_rows=rows,
        value_columns=(
            first.value_columns if first and has_same_columns else find_value_columns(records, body, column_count)
        ),
    )
    if options.quotes is None:
        _check_preamble_quotes(head[: dialect.data_offset], preamble, dialect, name)
    return dialect


def _count_columns(lines: list[list[str]], width: int, min_count: int) -> int:
    """Return `width` without the empty columns that a delimiter at the end of each line creates."""
    while width > min_count and not any(any(line[width - 1 : width]) for line in lines):
        width -= 1
    return width


def _check_unclosed_quote(head: bytes, name: str, options: ReadOptions) -> None:
    """Raise `InputError` if the only quote in `head` opens a field in its first lines."""
    before_quote = head[: head.index(b'"')]
    line_number = len((before_quote + b'"').splitlines())
    delimiter = options.delimiter or _detect_delimiter(head, options.decimal, has_quotes=False)
    if line_number <= _MIN_SAMPLE_LINES and before_quote[-1:] in (b"", b"\n", b"\r", delimiter.encode()):
        line_number += options.skip_rows or 0
        raise InputError(f"{name}: line {line_number:,} has a quote that is not closed. {NO_QUOTES_REMEDY}.")


def _check_preamble_quotes(text: bytes, preamble: Preamble, dialect: Dialect, name: str) -> None:
    """Raise `InputError` if quotes in the titles or header, `text`, enclose lines that are rows of the table."""
    if not dialect.value_columns or b'"' not in text:
        return
    has_multiline_field = len(split_records(text, dialect.delimiter, has_quotes=False)) > preamble.record_count
    if has_multiline_field and count_data_lines(text, dialect):
        raise InputError(f"{name}: its title or header {describe_merged_lines(text)}")


def count_data_lines(text: bytes, dialect: Dialect) -> int:
    """Count the lines of `text` that are rows if quotes are ordinary characters. Return 0 if they may be prose."""
    records = split_records(text, dialect.delimiter, has_quotes=False)

    def is_row(fields: list[str]) -> bool:
        if len(fields) < dialect.n_columns or any(fields[dialect.n_columns :]):
            return False
        cells = [fields[column].strip('"') for column in dialect.value_columns]
        return not cells or (any(cells) and all(is_numeric_cell(cell) or is_missing_cell(cell) for cell in cells))

    row_count = sum(is_row(record.fields) for record in records)
    return row_count if dialect.value_columns or row_count == len(records) else 0


def describe_merged_lines(record: bytes) -> str:
    """Return the cause and the remedy for a `record` whose quotes enclose several rows."""
    return (
        f"has a quote that joins {len(record.splitlines()):,} lines into one record, though they look like separate "
        f"rows. {NO_QUOTES_REMEDY}; if the field does span lines, pass quotes=True (--quotes)."
    )


def _detect_delimiter(head: bytes, decimal: str | None, has_quotes: bool) -> str:
    """Return the first candidate that splits most lines into the same number of fields, some of them numeric."""
    default = ";" if decimal == "," else ","
    text_delimiter = None  # the first candidate that splits the lines, but into no numeric field
    head = join_first_lines(head.splitlines(keepends=True), _DELIMITER_SAMPLE_LINES)
    for candidate in _DELIMITER_CANDIDATES:
        if candidate == decimal or candidate.encode() not in head:
            continue
        records = split_records(head, candidate, has_quotes)
        if not records:
            continue
        width, rows = sample_body(records)
        if width == 1:
            continue
        if candidate == "\t" and all(any(map(_has_several_numbers, fields)) for fields in rows):
            return " "
        if candidate == " ":
            if text_delimiter is None and _is_space_delimited(rows, min(len(records), _DELIMITER_SAMPLE_LINES)):
                return candidate
        elif any(is_numeric_cell(field) for fields in rows for field in fields):
            return candidate
        else:
            text_delimiter = text_delimiter or candidate
    return text_delimiter or default


def _is_space_delimited(rows: list[list[str]], record_count: int) -> bool:
    """Distinguish a table from one column of labels that contain spaces, such as 'cluster 7'.

    `rows` come from the second half of `record_count` records, so more than a third means that most have one width.
    """
    number_counts = [sum(is_numeric_cell(field) or is_missing_cell(field) for field in row) for row in rows]
    if 3 * len(rows) <= record_count or not all(number_counts):
        return False
    return min(number_counts) > 1 or all(is_numeric_cell(row[0]) for row in rows)


def _has_several_numbers(field: str) -> bool:
    tokens = field.split()
    is_numeric = len(tokens) > 1 and all(map(NUMBER_PATTERN.fullmatch, tokens))
    return is_numeric and not _SPACED_THOUSANDS_PATTERN.fullmatch(field)


def _detect_decimal_mark(rows: list[list[str]], delimiter: str, name: str, first: Dialect | None) -> str:
    if first is None and delimiter != ";" and not any("," in "".join(row) for row in rows):
        return "."
    numbers = [
        field
        for row in rows
        for field in row
        if ("," in field or "." in field) and NUMBER_PATTERN.fullmatch(field.strip())
    ]
    mark = "," if 2 * sum("," in number for number in numbers) > len(numbers) else "."
    if not numbers or (first and first.decimal == mark):
        return first.decimal if first else "."
    marked_numbers = [number for number in numbers if mark in number]
    if (mark == "," or delimiter == ";") and all(map(_THOUSANDS_PATTERN.fullmatch, marked_numbers)):
        raise InputError(
            f"{name}: {marked_numbers[0]!r} could have a decimal mark or a thousands separator. If it is a decimal "
            f"mark, pass decimal='{mark}' (--decimal {mark}); otherwise save the file without thousands separators."
        )
    return mark
