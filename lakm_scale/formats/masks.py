"""NumPy masks. A masked value is read as NaN, so `on_nonfinite` applies to points and a masked label is missing."""

from typing import Any

import numpy as np

from lakm_scale.dask_compat import get_meta
from lakm_scale.formats.casting import cast_points


def has_mask(array: Any) -> bool:
    """Return whether `array` has a masked value, or is a Dask array that declares masked chunks."""
    if isinstance(array, np.ndarray):
        return bool(np.ma.is_masked(array))
    return isinstance(get_meta(array), np.ma.MaskedArray)


def get_nullable_dtype(dtype: np.dtype) -> np.dtype:
    """Return a dtype that holds the values of `dtype` and a missing value: NaN for numbers, and otherwise None."""
    if dtype.kind == "f":
        return dtype.newbyteorder("=")
    return np.promote_types(dtype, np.float32) if dtype.kind in "biu" else np.dtype(object)


def fill_masked(block: np.ndarray, name: str, first_row: int = 0) -> np.ndarray:
    """Return `block` as a plain array, copied to `get_nullable_dtype` if it has masked values.

    `name` and `first_row` locate the block in the error for an integer that float64 cannot represent.
    """
    if not np.ma.is_masked(block):
        return np.asarray(block)
    dtype = get_nullable_dtype(block.dtype)
    mask = np.ma.getmaskarray(block)
    if dtype.kind != "f":
        return np.where(mask, np.array(None), np.asarray(block, object))
    rows = np.ma.filled(block, 0).reshape(len(block), -1)
    values = cast_points(rows, dtype, False, name, first_row).reshape(block.shape)
    values[mask] = np.nan
    return values
