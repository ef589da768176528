"""Decode the fields that the tokenizer only locates: text, labels and unusual numbers."""

from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.tabular.table import EXAMPLE_LENGTH
from lakm_scale.formats.text.cells import parse_cell
from lakm_scale.formats.text.missing_labels import MissingLabels
from lakm_scale.formats.text.text_file import ENCODING_REMEDY
from lakm_scale.kernels.text import delimited


class RowError(NamedTuple):
    """An invalid row of a block."""

    row: int
    offset: int  # bytes from the start of the block
    message: str  # follows "line N"


class LabelMarker(NamedTuple):
    """A missing-value marker that occurs among the labels."""

    text: str
    is_missing: bool  # False if quotes made it a class


@dataclass(frozen=True)
class LabelFormat:
    """How to decode a column of labels, as inferred from its first values."""

    is_numeric: bool = False
    ambiguous_markers: frozenset[str] = frozenset()  # missing-value markers that could also be classes


class DecodedLabels(NamedTuple):
    labels: Any  # an Arrow array, with nulls for missing labels
    markers: tuple[LabelMarker, ...]


class ParsedNumbers(NamedTuple):
    values: Any  # an Arrow array, with nulls for NaN and for invalid cells
    invalid_index: int | None  # of the first cell that is not a number


@dataclass(frozen=True)
class FieldSpans:
    """Fields of the uint8 block `text`. `bounds` is (n_fields, 2) int32: the start and end offset of each."""

    text: np.ndarray
    bounds: np.ndarray

    @property
    def starts(self) -> np.ndarray:
        return self.bounds[:, 0]

    @property
    def ends(self) -> np.ndarray:
        return self.bounds[:, 1]

    def copy_cells(self) -> Any:
        """Return the fields as an Arrow array of bytes."""
        bounds = np.ascontiguousarray(self.bounds)
        offsets = np.empty(len(bounds) + 1, np.int64)
        data = np.empty((self.ends - self.starts).sum(), np.uint8)
        delimited.copy_fields(self.text.ctypes.data, bounds, offsets, data)
        return pa.Array.from_buffers(pa.large_binary(), len(bounds), [None, pa.py_buffer(offsets), pa.py_buffer(data)])

    def make_error(self, row: int, message: str) -> RowError:
        """Return an error at the field `row`, for spans that have one field in each row."""
        return RowError(row, int(self.starts[row]), message)


def decode_text(cells: Any, spans: FieldSpans, errors: list[RowError]) -> Any:
    """Return the binary `cells` as strings, up to the first that is not UTF-8, which is appended to `errors`."""
    try:
        return cells.cast(pa.large_string())
    except pa.ArrowInvalid:
        values = cells.to_pylist()
        row = next(row for row, cell in enumerate(values) if cell and cell.decode(errors="ignore").encode() != cell)
        example = values[row].decode(errors="replace")[:EXAMPLE_LENGTH]
        errors.append(spans.make_error(row, f"is not UTF-8 text: {example!r}. {ENCODING_REMEDY}"))
        return cells[:row].cast(pa.large_string())


def parse_numbers(cells: Any, parse: Callable[[str], int | float | None]) -> ParsedNumbers:
    """Apply `parse`, which returns None for an invalid cell, once to each distinct value of the binary `cells`."""
    encoded = cells.dictionary_encode()
    values = [parse(cell.decode(errors="replace")) for cell in encoded.dictionary.to_pylist()]
    invalid_index = encoded.indices.index(values.index(None)).as_py() if None in values else None
    numbers = [value for value in values if value is not None and value == value]  # without NaN
    if all(isinstance(number, int) for number in numbers):
        arrow_type = pa.uint64() if max(numbers, default=0) >= 2**63 else pa.int64()
    else:
        arrow_type = pa.float64()
    try:
        return ParsedNumbers(pa.array(values, arrow_type, from_pandas=True).take(encoded.indices), invalid_index)
    except pa.ArrowInvalid, OverflowError:
        raise InputError(f"No one number type holds the labels from {min(numbers)} to {max(numbers)}.") from None


def decode_labels(
    spans: FieldSpans, label_format: LabelFormat, missing_labels: MissingLabels, decimal: str, errors: list[RowError]
) -> DecodedLabels:
    """Decode one label in each row, and append any invalid rows to `errors`."""
    cells, markers = _replace_markers(spans, label_format, missing_labels, errors)
    if not label_format.is_numeric:
        return DecodedLabels(decode_text(cells, spans, errors), markers)
    labels, invalid_row = parse_numbers(cells, partial(_parse_numeric_label, decimal=decimal))
    if invalid_row is not None:
        label = cells[invalid_row].as_py().decode(errors="replace")
        message = f"has the label {label!r}, but the first labels are numbers. Make all numbers or all text."
        errors.append(spans.make_error(invalid_row, message))
    return DecodedLabels(labels, markers)


def _replace_markers(
    spans: FieldSpans, label_format: LabelFormat, missing_labels: MissingLabels, errors: list[RowError]
) -> DecodedLabels:
    """Return the binary cells with nulls for missing-value markers, and the markers that occur."""
    import pyarrow.compute as pc

    cells = spans.copy_cells()
    marker_bytes = [marker.encode() for marker in missing_labels.markers]
    is_first_byte = np.zeros(256, bool)
    is_first_byte[[marker[0] for marker in marker_bytes]] = True
    is_marker = is_first_byte[spans.text[spans.starts]]  # a cheap filter before hashing
    if is_marker.any():
        is_marker[is_marker] = pc.is_in(cells.filter(is_marker), pa.array(marker_bytes, pa.large_binary()))
    if not is_marker.any():
        return DecodedLabels(cells, ())
    is_quoted = spans.text[spans.ends] == ord('"')
    is_missing = is_marker & (missing_labels.matches_quoted | ~is_quoted)
    missing_texts = [cell.decode() for cell in cells.filter(is_missing).unique().to_pylist()]
    class_texts = [cell.decode() for cell in cells.filter(is_marker & ~is_missing).unique().to_pylist()]
    for marker in label_format.ambiguous_markers.intersection(missing_texts):
        row = int(np.argmax(is_missing & np.asarray(pc.equal(cells, marker.encode()))))
        message = (
            f"has the label {marker!r}, which could be a class like the other labels, or a missing value. Pass "
            f"missing_labels='' (--missing-labels '') for a class, or missing_labels={marker!r} "
            f"(--missing-labels {marker}) for a missing value."
        )
        errors.append(spans.make_error(row, message))
    markers = (
        *(LabelMarker(text, is_missing=True) for text in missing_texts),
        *(LabelMarker(text, is_missing=False) for text in class_texts),
    )
    return DecodedLabels(pc.if_else(is_missing, None, cells), markers)


def _parse_numeric_label(text: str, decimal: str) -> int | float | None:
    """Parse `text` as `parse_cell` does, but keep 64-bit integers exact, which float64 does only below 2**53."""
    value = parse_cell(text, decimal)
    if value is None or not value.is_integer():
        return value
    integer = int(value) if abs(value) < 2**53 else int(Decimal(text.replace(",", ".")))
    return integer if -(2**63) <= integer < 2**64 else None
