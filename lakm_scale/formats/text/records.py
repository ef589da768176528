"""Split the first lines of a text table into records, and summarize their shape."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from lakm_scale.formats.text.cells import QuotedCell, is_missing_cell, is_numeric_cell
from lakm_scale.kernels.text.delimited import PADDING_BYTES, split_fields

_MAX_BODY_ROWS = 50  # enough for a majority vote on the type of each column


class TextRecord(NamedTuple):
    """One line, or several that a quoted field joins."""

    offset: int  # bytes from the start of the text
    fields: list[str]
    follows_blank_line: bool


class TableBody(NamedTuple):
    """A sample of the records that follow any titles and header."""

    width: int  # the most common field count
    rows: list[list[str]]  # the fields of records that have `width` fields


def pad_text(text: bytes) -> np.ndarray:
    """Return `text` in the layout of the kernels: uint8, with a final line break and readable padding after it."""
    return np.frombuffer(text + b"\n" + bytes(PADDING_BYTES), np.uint8)[:-PADDING_BYTES]


def join_first_lines(lines: list[bytes], line_count: int) -> bytes:
    """Join `line_count` lines, and as many more as it takes to close a quoted field, if `lines` closes it."""
    quote_counts = np.cumsum([0, *(line.count(b'"') for line in lines)])
    line_count = min(line_count, len(lines))
    return b"".join(lines[: line_count + int(np.argmax(quote_counts[line_count:] % 2 == 0))])


def split_records(text: bytes, delimiter: str, has_quotes: bool) -> list[TextRecord]:
    """Return the non-empty records of `text`, without the `#` that `np.savetxt` writes before a header."""
    padded = pad_text(text)
    field_bounds = np.empty((len(text) + 1, 3), np.int32)
    field_count = split_fields(padded.ctypes.data, len(padded), ord(delimiter), has_quotes, field_bounds)
    fields_by_offset: dict[int, list[str]] = {}
    for offset, start, end in zip(*field_bounds[:field_count].T.tolist(), strict=True):
        field = text[start:end].decode(errors="replace")
        is_quoted = text[end : end + 1] == b'"'
        fields_by_offset.setdefault(offset, []).append(QuotedCell(field.replace('""', '"')) if is_quoted else field)
    records = []
    follows_blank_line = False
    for offset, fields in fields_by_offset.items():
        if text.startswith(b"# ", offset):
            fields = fields[1:] if delimiter == " " else [fields[0][1:].strip(), *fields[1:]]
        if any(fields) or (len(fields) == 1 and text.startswith(b'""', offset)):
            records.append(TextRecord(offset, fields, follows_blank_line))
            follows_blank_line = False
        elif not text.startswith(b"\r\n", offset - 1):  # the LF of a CRLF is not a blank line
            follows_blank_line = True
    return records


def sample_body(records: list[TextRecord]) -> TableBody:
    """Sample the second half of `records`, which excludes the titles."""
    rows = [record.fields for record in records[len(records) // 2 :]]
    [(width, _)] = Counter(map(len, rows)).most_common(1)
    return TableBody(width, [fields for fields in rows if len(fields) == width][:_MAX_BODY_ROWS])


def find_value_columns(records: list[TextRecord], body: TableBody, column_count: int) -> tuple[int, ...]:
    """Return the columns of numbers or printed lists among the first `column_count`.

    A column of text labels is not one, however many of its cells are missing.
    """

    def has_values(column: int) -> bool:
        cells = [row[column] for row in body.rows]
        number_count = sum(map(is_numeric_cell, cells))
        if 2 * number_count > len(cells):
            return True
        if not any(cells) or 2 * (number_count + sum(map(is_missing_cell, cells))) <= len(cells):
            return False
        # Most cells of the body are missing, so all records decide. One word may be the header.
        cells = [record.fields[column] for record in records if len(record.fields) == body.width]
        number_count = sum(map(is_numeric_cell, cells))
        word_count = len(cells) - number_count - sum(map(is_missing_cell, cells))
        return word_count <= max(number_count, 1)

    return tuple(filter(has_values, range(column_count)))
