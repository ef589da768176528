"""Measure the text ids and labels of a block of rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def compute_text_offsets(columns: Iterable[Any]) -> np.ndarray | None:
    """Return the (n_rows + 1,) int64 cumulative bytes of the Arrow text among `columns`, or None if there is none."""
    offsets = [_get_offsets(column) for column in columns if _is_arrow_text(column) and len(column)]
    return sum(offsets[1:], offsets[0]) if offsets else None


def _is_arrow_text(column: Any) -> bool:
    return str(getattr(column, "type", None)) in ("string", "large_string", "binary", "large_binary")


def _get_offsets(column: Any) -> np.ndarray:
    import pyarrow.compute as pc

    offsets = np.zeros(len(column) + 1, np.int64)
    np.cumsum(pc.binary_length(column).fill_null(0).to_numpy(), out=offsets[1:])
    return offsets
