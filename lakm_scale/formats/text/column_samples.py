"""Classify a column of text from its first cells."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa

from lakm_scale.formats.tabular.printed_lists import PRINTED_LIST, count_embedded_numbers, parse_printed_lists
from lakm_scale.formats.tabular.table import EXAMPLE_LENGTH, ColumnSample
from lakm_scale.formats.text.cells import NUMERIC_PREFIX_PATTERN, parse_cell

_BASE64_PATTERN = re.compile(r"[A-Za-z0-9+/]{16,}=*")
_ENCODED_SAMPLE_CELLS = 64  # such cells are long, and matching them is slow
_MAX_DIGEST_LENGTH = 128  # characters: SHA-512 in hexadecimal


def sample_text_column(cells: list[str], decimal: str) -> ColumnSample:
    """Classify the first `cells` of a column whose numbers have the decimal mark `decimal`."""
    if decimal == "." and cells:
        with suppress(pa.ArrowInvalid):  # a fast path for plain numbers
            numbers = pa.array(cells, pa.string()).cast(pa.float64()).to_numpy()
            if np.isfinite(numbers).all():
                return ColumnSample("number", numbers)
    if cells and not any(cells):
        return ColumnSample("empty")
    values = [parse_cell(cell, decimal) for cell in cells]
    numbers = np.array([value for value in values if value is not None and value == value])  # without NaN
    words = [cell for cell, value in zip(cells, values, strict=True) if value is None]
    if len(words) <= len(numbers):  # the parser will report the line of a stray word
        return ColumnSample("number", numbers)
    encoded_sample = _sample_encoded_text(words)
    if encoded_sample is not None:
        return encoded_sample
    numeric_prefix_count = sum(bool(NUMERIC_PREFIX_PATTERN.match(word)) for word in words)
    is_numeral = len(numbers) > 0 or 2 * numeric_prefix_count >= len(words)
    return ColumnSample("numeral" if is_numeral else "other", example=words[0][:EXAMPLE_LENGTH])


def _sample_encoded_text(cells: list[str]) -> ColumnSample | None:
    """Return a sample if `cells` are mostly printed lists, contain such lists, or are Base64."""
    cells = [cell.strip() for cell in cells[:_ENCODED_SAMPLE_CELLS]]
    lists = list(filter(PRINTED_LIST.fullmatch, cells))
    if 2 * len(lists) >= len(cells):
        return ColumnSample("vector", width=len(parse_printed_lists(pa.array(lists[:1])).lists[0]))
    widths = sorted(map(count_embedded_numbers, cells))
    median_width = widths[len(widths) // 2]
    first_cell = cells[0]
    if median_width and ("..." in first_cell or not NUMERIC_PREFIX_PATTERN.match(first_cell)):
        cause = "printed with '...' in place of most values" if "..." in first_cell else "inside other text"
        remedy = "To read them, write the column again from array.tolist()"
        return ColumnSample("encoded", example=f"lists of numbers {cause}", width=median_width, remedy=remedy)
    if all(map(_BASE64_PATTERN.fullmatch, cells)) and len(set(map(len, cells))) == 1 and not first_cell.isdigit():
        remedy = "To read it, decode it and write it again as one list of numbers in each row"
        width = len(first_cell) if len(first_cell) > _MAX_DIGEST_LENGTH else 0
        return ColumnSample("encoded", example="Base64 text", width=width, remedy=remedy)
    return None
