"""Classify and parse single cells of a text table."""

import re

import numpy as np

from lakm_scale.formats.tabular.printed_lists import PRINTED_LIST

MISSING_VALUE_TOKENS = frozenset(["", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "\\n"])
NUMBER_PATTERN = re.compile(r"[+-]?(([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)", re.IGNORECASE)
NUMERIC_PREFIX_PATTERN = re.compile(r"[\W_]*[0-9]")  # starts like a number, as 1,000, $5 and 12 kg do
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


class QuotedCell(str):
    """The text of a field that was enclosed in quotes."""

    __slots__ = ()


def parse_cell(text: str, decimal: str) -> float | None:
    """Return the value of `text` under the decimal mark `decimal`: NaN if it is missing, None if it is not a number."""
    text = text.strip().lower()
    if text in MISSING_VALUE_TOKENS:
        return np.nan
    other_mark = "." if decimal == "," else ","
    if NUMBER_PATTERN.fullmatch(text) and other_mark not in text:
        return float(text.replace(",", "."))
    return _BOOLEAN_VALUES.get(text)


def is_numeric_cell(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark, a boolean or a printed list of numbers."""
    return bool(
        NUMBER_PATTERN.fullmatch(cell.strip()) or cell.lower() in _BOOLEAN_VALUES or PRINTED_LIST.fullmatch(cell)
    )


def is_missing_cell(cell: str) -> bool:
    """Return whether `cell` is empty or a token for a missing number."""
    return cell.strip().lower() in MISSING_VALUE_TOKENS
