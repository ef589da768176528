"""Decode the CF attributes with which xarray and netCDF pack values into Zarr and HDF5 arrays."""

import base64
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.masks import fill_masked, get_nullable_dtype


@dataclass(frozen=True)
class Packing:
    """A stored value represents `value * scale_factor + add_offset`, or NaN if it is in `missing_values`."""

    dtype: np.dtype  # of the decoded values
    missing_values: np.ndarray
    scale_factor: float
    add_offset: float
    integer_dtype: np.dtype | None  # set if the attribute _Unsigned overrides the signedness of the stored dtype

    def decode(self, block: np.ndarray, name: str, first_row: int) -> np.ndarray:
        """Return the values of a stored `block`. `name` and `first_row` locate it in error messages."""
        mask = np.isin(block, self.missing_values)
        if self.integer_dtype is not None:
            block = block.astype(self.integer_dtype)
        values = fill_masked(np.ma.array(block, mask=mask), name, first_row)
        if self.scale_factor == 1 and self.add_offset == 0:
            return values
        values = values.astype(self.dtype, copy=False)
        values *= self.scale_factor
        values += self.add_offset
        return values


def read_packing(array: Any, name: str) -> Packing | None:
    """Return the packing of a Zarr or h5py array, or None if its stored values are its values."""
    if array.dtype.kind not in "iuf":
        return None
    scale_factor = _read_numbers(array, "scale_factor", name)
    add_offset = _read_numbers(array, "add_offset", name)
    missing_values = _read_missing_values(array, name)
    integer_dtype = _read_integer_dtype(array)
    dtype = integer_dtype or array.dtype
    is_scaled = (scale_factor != 1).any() or add_offset.any()
    if is_scaled:
        coefficient_dtypes = [values.dtype for values in (scale_factor, add_offset) if values.size]
        dtype = np.result_type(np.float32, get_nullable_dtype(dtype), *coefficient_dtypes)
    elif missing_values.size:
        dtype = get_nullable_dtype(dtype)
    elif integer_dtype is None:
        return None
    return Packing(
        dtype=dtype,
        missing_values=missing_values,
        scale_factor=scale_factor.item() if scale_factor.size else 1,
        add_offset=add_offset.item() if add_offset.size else 0,
        integer_dtype=integer_dtype,
    )


def _read_numbers(array: Any, attribute: str, name: str) -> np.ndarray:
    """Return the attribute as a 1-D array, which is empty if the attribute is absent."""
    value = array.attrs.get(attribute)
    if value is None:
        return np.empty(0, array.dtype)
    is_marker = attribute in ("_FillValue", "missing_value")
    try:
        numbers = np.ravel(_parse_float(value) if isinstance(value, str | bytes) else value)
        if numbers.dtype.kind in "iuf" and (is_marker or (numbers.size == 1 and np.isfinite(numbers[0]))):
            return numbers
    except ValueError, struct.error:
        pass
    expected = "numeric" if is_marker else "a finite number"
    raise InputError(
        f"{name} has the attribute {attribute}={value!r}, which is not {expected}. "
        "Correct it, or pass mask_and_scale=False (--no-mask-and-scale) to read the stored values."
    )


def _parse_float(text: str | bytes) -> float:
    """xarray writes a float `_FillValue` to Zarr v3 as the base64 of a little-endian float64."""
    try:
        return float(text)
    except ValueError:
        return float(struct.unpack("<d", base64.b64decode(text))[0])


def _read_missing_values(array: Any, name: str) -> np.ndarray:
    """Return the markers of missing values in the stored dtype, without NaN and those that the dtype cannot hold."""
    markers = [*_read_numbers(array, "_FillValue", name), *_read_numbers(array, "missing_value", name)]
    # In Zarr v2, xarray keeps _FillValue as the fill_value of the array, which it marks with _ARRAY_DIMENSIONS.
    is_xarray_v2 = "_ARRAY_DIMENSIONS" in array.attrs and hasattr(array, "metadata") and array.metadata.zarr_format == 2
    if is_xarray_v2 and array.fill_value is not None:
        markers.append(array.fill_value)
    markers = [marker for marker in markers if np.isfinite(marker)]
    if array.dtype.kind != "f":
        limits = np.iinfo(array.dtype)
        markers = [int(marker) for marker in markers if marker == int(marker) and limits.min <= marker <= limits.max]
    with np.errstate(over="ignore"):
        return np.array(markers, array.dtype)


def _read_integer_dtype(array: Any) -> np.dtype | None:
    flag = array.attrs.get("_Unsigned")
    flag = flag.decode() if isinstance(flag, bytes) else str(flag)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((array.dtype.kind, flag.lower()))
    return None if kind is None else np.dtype(f"{kind}{array.dtype.itemsize}")
