"""Lists of numbers printed into a text cell, as Python, NumPy, PyTorch, JSON and PostgreSQL print them."""

import re
from typing import Any, NamedTuple

import pyarrow as pa

from lakm_scale.formats.tabular.table import EXAMPLE_LENGTH

_NUMBER = r"(?:[+-]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|inf|Infinity)|nan|NaN|None|null|NULL)"
_ITEM = rf"(?:{_NUMBER}|np\.[a-z0-9]+\({_NUMBER}\))"
_ITEMS = rf"\s*{_ITEM}(?:(?:\s*,\s*{_ITEM})+|(?:\s+{_ITEM})*)\s*"
_KEYWORDS = r",\s*[a-z_]+=[^\[\]]*"  # dtype=float32, device='cuda:0'
# The syntax is common to `re` and to Arrow's RE2.
_LIST = rf"\[+{_ITEMS}\]+|\({_ITEMS}\)|\{{{_ITEMS}\}}|(?:array|tensor|DenseVector)\(\[+{_ITEMS}\]+(?:{_KEYWORDS})?\)"
PRINTED_LIST = re.compile(_LIST, re.ASCII)
_EMBEDDED_LIST = re.compile(rf"\[\s*{_ITEM}(?:[\s,]+(?:{_ITEM}|\.\.\.))+", re.ASCII)


class ParsedLists(NamedTuple):
    lists: Any  # large_list<float64>, of the cells before `invalid_index`; null for an empty cell
    invalid_index: int | None  # of the first cell that is not a list of numbers


def parse_printed_lists(cells: Any) -> ParsedLists:
    """Parse an Arrow array of strings, up to the first cell that is neither empty nor matches `PRINTED_LIST`."""
    import pyarrow.compute as pc

    cells = pc.ascii_trim_whitespace(cells.cast(pa.large_string()))
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    invalid_index = pc.match_substring_regex(cells, f"^(?:{_LIST})$").index(False).as_py()
    if invalid_index >= 0:
        cells = cells[:invalid_index]
    if pc.any(pc.match_substring_regex(cells, "[a-df-zA-DF-Z]")).as_py():
        cells = pc.replace_substring_regex(cells, rf"{_KEYWORDS}|[A-Za-z][A-Za-z0-9.]*\(|\)", "")
        cells = pc.replace_substring_regex(cells, "None|null|NULL", "nan")
    items = pc.ascii_split_whitespace(pc.ascii_trim(pc.replace_substring(cells, ",", " "), "[](){} \t\r\n\f"))
    return ParsedLists(items.cast(pa.large_list(pa.float64())), invalid_index if invalid_index >= 0 else None)


def count_embedded_numbers(cell: str) -> int:
    """Count the numbers in bracketed lists anywhere in `cell`, such as a JSON object or a printed sparse vector."""
    return sum(len(items.replace(",", " ").lstrip("[").split()) for items in _EMBEDDED_LIST.findall(cell))


def describe_invalid_list(cell: str) -> str:
    """Return the cause and the remedy for a cell that `parse_printed_lists` rejects."""
    if "..." in cell:
        return "a list that was printed with '...' in place of most values. Write the table again from array.tolist()."
    return f"{cell[:EXAMPLE_LENGTH]!r}, which is not a list of numbers such as [0.5, 1.5]. Correct or remove the row."
