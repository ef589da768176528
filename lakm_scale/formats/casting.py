"""Cast points to one of the five supported dtypes. No value changes unless the user requests a dtype."""

from typing import Any

import numpy as np

from lakm_scale.errors import InputError

SUPPORTED_DTYPES = tuple(np.dtype(name) for name in ("uint8", "int8", "float16", "float32", "float64"))


def is_bfloat16(dtype: Any) -> bool:
    """Return whether `dtype`, a name or a dtype, is bfloat16, which NumPy knows only through `ml_dtypes`."""
    return str(getattr(dtype, "__name__", dtype)) == "bfloat16"


def is_extension_float(dtype: Any) -> bool:
    """Return whether `dtype` is bfloat16 or an 8-bit float of `ml_dtypes`. float32 represents all their values."""
    return isinstance(dtype, np.dtype) and dtype.name.startswith(("bfloat16", "float8_"))


def is_real_dtype(dtype: Any) -> bool:
    """Return whether `dtype`, a name or a dtype, is one of NumPy's booleans, integers or floats."""
    return np.dtype(dtype).kind in "biuf"


def select_storage_dtype(name: str, dtype: np.dtype, requested: Any = None) -> np.dtype:
    """Return the member of `SUPPORTED_DTYPES` for the input `name`: `requested`, or else the best for `dtype`."""
    if not (is_real_dtype(dtype) or is_extension_float(dtype)):
        raise InputError(f"{name} holds {dtype} values; points must be real numbers.")
    if requested is not None:
        return np.dtype(requested)
    if dtype.newbyteorder("=") in SUPPORTED_DTYPES:
        return dtype.newbyteorder("=")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)  # float32 represents all 16-bit integers


def cast_points(points: np.ndarray, dtype: np.dtype, may_round: bool, name: str, first_row: int) -> np.ndarray:
    """Cast `points` to `dtype`, or raise `InputError` if a value would overflow, wrap or change.

    Parameters
    ----------
    points : (n_rows, n_features), of any real dtype. Masked values become NaN, to which `on_nonfinite` applies.
    dtype : the result dtype.
    may_round : whether a float `dtype` may take the nearest representable value.
    name, first_row : the input and the index of `points[0]` in it, for the error message.
    """
    if isinstance(points, np.ma.MaskedArray):
        return _cast_masked_points(points, dtype, may_round, name, first_row)
    if points.dtype == dtype:
        return points
    if is_extension_float(points.dtype):
        return cast_points(points.astype(np.float32), dtype, may_round, name, first_row)
    is_integer = points.dtype.kind in "iu"
    with np.errstate(invalid="ignore", over="ignore", under="ignore"):
        result = points.astype(dtype, order="C")
        # NumPy considers the cast from a 64-bit integer to float64 safe, although it rounds.
        if np.can_cast(points.dtype, dtype) and not (is_integer and points.itemsize == 8):
            return result
        if dtype.kind != "f":
            is_changed = result != points
            remedy = "Choose a float dtype (--dtype float32), or scale and round the values."
        elif may_round:
            is_changed = np.isinf(result)
            if is_changed.any():
                is_changed &= np.isfinite(points)
            remedy = "Choose a wider dtype (--dtype), or scale the values."
        else:
            is_changed = (result.astype(points.dtype) != points) & (points == points)
            if is_integer:  # on ARM the inverse cast saturates, which hides rounding up to 2**63
                is_changed |= result >= float(np.iinfo(points.dtype).max + 1)
            remedy = f"If it is an id, name it with id_column. To round it, pass dtype='{dtype}' (--dtype {dtype})."
    if is_changed.any():
        row, feature = np.argwhere(is_changed)[0]
        raise InputError(
            f"{name}: row {first_row + row:,}, feature {feature} holds {points[row, feature]}, "
            f"which {dtype} cannot represent. {remedy}"
        )
    return result


def _cast_masked_points(points: Any, dtype: np.dtype, may_round: bool, name: str, first_row: int) -> np.ndarray:
    result = cast_points(points.filled(0), dtype, may_round, name, first_row)
    mask = np.ma.getmaskarray(points)
    if not mask.any():
        return result
    if dtype.kind != "f":
        raise InputError(
            f"{name}: row {first_row + mask.any(axis=1).argmax():,} has a null or masked value, which {dtype} cannot "
            "hold. Fill it in, or use --dtype float32 --on-nonfinite skip."
        )
    return np.where(mask, dtype.type(np.nan), result)
