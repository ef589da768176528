"""A single-pass tokenizer for delimited text (RFC 4180 quoting) that parses numbers directly into rows.

Memory layout: text is passed as the address of its first byte and its length in bytes. It ends in a line break, and
`PADDING_BYTES` more bytes are readable. Output offsets are in bytes from the start of the text. If `has_quotes` is
False, a double quote is an ordinary character.

Error bound: numbers are correctly rounded to float64 or are reported as unparsed; see `decimals`.
"""

from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from lakm_scale.kernels.jit.compiler import kernel
from lakm_scale.kernels.jit.intrinsics import I8, I64, trailing_zeros
from lakm_scale.kernels.text.decimals import load_byte, parse_number

WHITESPACE_DELIMITER, _TAB, _LF, _CR, _QUOTE = b' \t\n\r"'  # a space as delimiter matches any run of spaces and tabs
LABEL_TARGET = -1
ID_TARGET = -2
VECTOR_TARGET = -3
IGNORED_TARGET = -4  # targets of non-feature columns
BAD_QUOTE = -1
PADDING_BYTES = 32  # the width of one vector load
_EXACT_INTEGER_LIMIT = 2.0**53
_MINUS, _ZERO, _NINE = b"-09"
# Columns of the output arrays.
_SPAN_START, _SPAN_END = range(2)
_FIELD_RECORD, _FIELD_START, _FIELD_END = range(3)
_CELL_START, _CELL_END, _CELL_ROW, _CELL_FEATURE = range(4)


@kernel
def _ends_line(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@kernel
def _ends_field(byte: int, delimiter: int) -> bool:
    return (byte == delimiter) | _ends_line(byte) | ((byte == _TAB) & (delimiter == WHITESPACE_DELIMITER))


@kernel
def _is_padding(byte: int, delimiter: int) -> bool:
    return (byte == WHITESPACE_DELIMITER) | ((byte == _TAB) & (delimiter != _TAB))


@kernel
def _scan_field(cursor: int, end: int, delimiter: int, has_quotes: bool) -> tuple[int, int, int, bool]:
    """Scan the field at `cursor`.

    Returns
    -------
    The start and end addresses of its content, without padding and quotes; the address of its terminator; and whether
    its quotes are valid.
    """
    while _is_padding(load_byte(cursor), delimiter):
        cursor += 1
    field_start = cursor
    closing_quote = -1
    if has_quotes and load_byte(cursor) == _QUOTE:
        field_start = cursor + 1
        cursor = field_start
        while cursor < end and not (load_byte(cursor) == _QUOTE and load_byte(cursor + 1) != _QUOTE):
            cursor += 2 if load_byte(cursor) == _QUOTE else 1
        if cursor >= end:
            return field_start, end - 1, end - 1, False
        closing_quote = cursor
    while not _ends_field(load_byte(cursor), delimiter):
        cursor += 1
    field_end = cursor
    while field_end > field_start and _is_padding(load_byte(field_end - 1), delimiter):
        field_end -= 1
    return (
        (field_start, field_end, cursor, True)
        if closing_quote < 0
        else (field_start, closing_quote, cursor, field_end == closing_quote + 1)
    )


@kernel
def _skip_delimiter(cursor: int, delimiter: int) -> tuple[int, bool]:
    """Advance past a field's terminator. Return the next field's address, and whether it starts a new record."""
    if delimiter != WHITESPACE_DELIMITER:
        return cursor + 1, load_byte(cursor) != delimiter
    while _is_padding(load_byte(cursor), delimiter):
        cursor += 1
    is_record_end = _ends_line(load_byte(cursor))
    return cursor + is_record_end, is_record_end


@kernel
def count_lines(text: np.ndarray) -> int:
    """Count the LF, CR and CRLF line breaks in the uint8 array `text`."""
    count = np.int32(len(text) > 0 and _ends_line(text[-1]))
    for i in range(len(text) - 1):
        count = np.int32(count + ((text[i] == _LF) | ((text[i] == _CR) & (text[i + 1] != _LF))))
    return int(count)


@intrinsic
def _find_breaks_and_quotes(typing_context: Any, address: Any) -> Any:
    """Return a bit mask of the line breaks and double quotes among the `PADDING_BYTES` bytes at `address`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(I8, PADDING_BYTES)
        text = builder.load(builder.inttoptr(arguments[0], vector_type.as_pointer()), align=1)
        matches = reduce(
            builder.or_, [builder.icmp_unsigned("==", text, vector_type(byte)) for byte in (_LF, _CR, _QUOTE)]
        )
        return builder.zext(builder.bitcast(matches, ir.IntType(PADDING_BYTES)), I64)

    return types.int64(types.int64), emit


@kernel
def find_last_record_end(text: int, length: int, delimiter: int, has_quotes: bool) -> int:
    """Return the byte length of the complete records before the final line break. A quoted break ends no record."""
    cursor = text
    end = text + length
    last_record_end = text
    while True:
        while _find_breaks_and_quotes(cursor) == 0:
            cursor += PADDING_BYTES
        cursor += trailing_zeros(_find_breaks_and_quotes(cursor))
        if cursor + (load_byte(cursor) == _CR) >= end - 1:  # a final CR may be the start of a CRLF
            return last_record_end - text
        if load_byte(cursor) != _QUOTE:
            last_record_end = cursor + 1 + (load_byte(cursor) == _CR and load_byte(cursor + 1) == _LF)
            cursor = last_record_end
            continue
        field_start = cursor
        while (
            field_start > text
            and delimiter != WHITESPACE_DELIMITER
            and _is_padding(load_byte(field_start - 1), delimiter)
        ):
            field_start -= 1
        opens_field = field_start == text or _ends_field(load_byte(field_start - 1), delimiter)
        if opens_field:
            _, _, cursor, _ = _scan_field(cursor, end, delimiter, has_quotes)
        else:
            cursor += 1


@kernel
def split_fields(text: int, length: int, delimiter: int, has_quotes: bool, fields: np.ndarray) -> int:
    """Tokenize the text, and return the number of fields.

    Parameters
    ----------
    text : int
        The address of the first byte.
    length : int
        The size of the text in bytes.
    delimiter : int
        The byte that separates fields.
    has_quotes : bool
        Whether double quotes enclose fields.
    fields : (max_fields, 3) integer array
        Output: for each field, the offsets of its record, its start and its end.
    """
    cursor = text
    record_start = text
    count = 0
    while cursor < text + length:
        field_start, field_end, cursor, _ = _scan_field(cursor, text + length, delimiter, has_quotes)
        fields[count, _FIELD_RECORD] = record_start - text
        fields[count, _FIELD_START] = field_start - text
        fields[count, _FIELD_END] = field_end - text
        cursor, is_record_end = _skip_delimiter(cursor, delimiter)
        record_start = cursor if is_record_end else record_start
        count += 1
    return count


@kernel
def _count_columns(cursor: int, end: int, delimiter: int, n_columns: int) -> tuple[int, int]:
    """Split one line, ignoring quotes. Return its number of fields (0 if it is blank) and the next line's address.

    Empty fields beyond `n_columns` are not counted.
    """
    field_count = 0
    filled_count = 0
    is_record_end = False
    while not is_record_end:
        field_start, field_end, cursor, _ = _scan_field(cursor, end, delimiter, False)
        field_count += 1
        if field_end > field_start:
            filled_count = field_count
        cursor, is_record_end = _skip_delimiter(cursor, delimiter)
    return (min(field_count, max(filled_count, n_columns)) if filled_count else 0), cursor


@kernel
def find_merged_lines(text: int, length: int, delimiter: int, n_columns: int, bounds: np.ndarray) -> int:
    """Find records in which at least two lines, and at least half, have `n_columns` fields if quotes are ignored.

    Each gets a row of `bounds`, (line_count, 2) int32: its start and end offsets. Returns their number.
    """
    cursor = text
    end = text + length
    record_count = 0
    while cursor < end:
        record_start = cursor
        is_record_end = False
        has_line_break = False
        while not is_record_end:
            field_start, field_end, cursor, _ = _scan_field(cursor, end, delimiter, True)
            if load_byte(field_end) == _QUOTE:
                while field_start < field_end and not has_line_break:
                    has_line_break = _ends_line(load_byte(field_start))
                    field_start += 1
            cursor, is_record_end = _skip_delimiter(cursor, delimiter)
        line = record_start
        line_count = 0
        row_count = 0
        while has_line_break and line < cursor:
            field_count, line = _count_columns(line, end, delimiter, n_columns)
            line_count += field_count > 0
            row_count += field_count == n_columns
        if row_count >= 2 and 2 * row_count >= line_count:
            bounds[record_count, _SPAN_START] = record_start - text
            bounds[record_count, _SPAN_END] = cursor - text
            record_count += 1
    return record_count


@kernel
def _is_integer(field_start: int, field_end: int) -> bool:
    cursor = field_start + (load_byte(field_start) == _MINUS)
    while cursor < field_end and _ZERO <= load_byte(cursor) <= _NINE:
        cursor += 1
    return cursor == field_end


@kernel
def parse_records(
    text: int,
    length: int,
    delimiter: int,
    decimal: int,
    has_quotes: bool,
    targets: np.ndarray,
    mantissas: int,
    scales: int,
    points: np.ndarray,
    spans: np.ndarray,
    unparsed_cells: np.ndarray,
) -> tuple[int, int, int, int, int]:
    """Parse records up to the end of the text or the first invalid record. Records with only empty fields are skipped.

    Parameters
    ----------
    text : int
        The address of the first byte.
    length : int
        The size of the text in bytes.
    delimiter : int
        The byte that separates fields.
    decimal : int
        The byte that separates the fraction of a number.
    has_quotes : bool
        Whether double quotes enclose fields.
    targets : (n_columns,) int32 array
        Each column's feature index, or one of the negative target constants.
    mantissas, scales : int
        The addresses of the arrays of `get_powers_of_ten`.
    points : (max_rows, n_features) float array
        Output.
    spans : (3, max_rows, 2) integer array
        Output, indexed by negative target: the start and end offsets of each label, id and vector.
    unparsed_cells : (max_cells, 4) integer array
        Output: start offset, end offset, row and feature of each value that is not a plain number, or is an integer
        that float64 may have rounded.

    Returns
    -------
    The counts of rows, of unparsed cells and of empty records with delimiters; the offset of the invalid record, or
    `length`; and that record's field count, or `BAD_QUOTE`.
    """
    cursor = text
    end = text + length
    n_columns = len(targets)
    row = 0
    n_unparsed = 0
    n_empty = 0
    while cursor < end:
        record_start = cursor
        n_unparsed_before = n_unparsed
        column = 0
        filled_count = 0
        is_record_end = False
        while not is_record_end:
            target = targets[np.uint64(column)] if column < n_columns else IGNORED_TARGET
            column += 1
            if target >= 0 and decimal != delimiter:  # else a number could extend into the next field
                number_end, value = parse_number(cursor, decimal, mantissas, scales)
                if abs(value) < _EXACT_INTEGER_LIMIT and _ends_field(load_byte(number_end), delimiter):
                    points[np.uint64(row), np.uint64(target)] = value
                    filled_count = column
                    cursor, is_record_end = _skip_delimiter(number_end, delimiter)
                    continue
            field_start, field_end, cursor, has_valid_quotes = _scan_field(cursor, end, delimiter, has_quotes)
            if not has_valid_quotes:
                return row, n_unparsed_before, n_empty, record_start - text, BAD_QUOTE
            if field_end > field_start or (
                n_columns == 1 and cursor > field_end and load_byte(field_end) == _QUOTE
            ):  # a lone "" is a missing value
                filled_count = column
            if target >= 0:
                number_end, value = parse_number(field_start, decimal, mantissas, scales)
                points[row, target] = value
                may_be_rounded = abs(value) >= _EXACT_INTEGER_LIMIT and _is_integer(field_start, field_end)
                if value != value or number_end != field_end or may_be_rounded:
                    unparsed_cells[n_unparsed, _CELL_START] = field_start - text
                    unparsed_cells[n_unparsed, _CELL_END] = field_end - text
                    unparsed_cells[n_unparsed, _CELL_ROW] = row
                    unparsed_cells[n_unparsed, _CELL_FEATURE] = target
                    n_unparsed += 1
            elif target != IGNORED_TARGET:
                spans[target, row, _SPAN_START] = field_start - text
                spans[target, row, _SPAN_END] = field_end - text
            cursor, is_record_end = _skip_delimiter(cursor, delimiter)
        if filled_count == 0:
            n_unparsed = n_unparsed_before
            n_empty += column > 1
        elif column < n_columns or filled_count > n_columns:
            return row, n_unparsed_before, n_empty, record_start - text, min(column, max(filled_count, n_columns))
        else:
            row += 1
    return row, n_unparsed, n_empty, length, n_columns


@kernel
def copy_fields(text: int, spans: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Concatenate fields in the layout of an Arrow string array, unescaping doubled quotes in quoted fields.

    Parameters
    ----------
    text : int
        The address of the first byte.
    spans : (n_fields, 2) integer array
        Start and end offsets.
    offsets : (n_fields + 1,) integer array
        Output: the offsets of the fields in `out`.
    out : uint8 array
        Output.
    """
    size = 0
    offsets[0] = 0
    for i in range(len(spans)):
        cursor = text + spans[i, _SPAN_START]
        field_end = text + spans[i, _SPAN_END]
        is_quoted = load_byte(field_end) == _QUOTE
        while cursor < field_end:
            out[size] = load_byte(cursor)
            cursor = cursor + 1 + (is_quoted and load_byte(cursor) == _QUOTE)
            size += 1
        offsets[i + 1] = size
