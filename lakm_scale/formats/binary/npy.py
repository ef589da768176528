"""NumPy's `.npy` format. Object arrays are rejected, because loading one would unpickle it."""

import io
import tokenize
import warnings
from math import prod
from typing import NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ArrayStream, SliceableArray, stream_if_scratch_copy
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords
from lakm_scale.formats.binary.raw import RAW_REMEDY
from lakm_scale.formats.casting import is_bfloat16
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.row_views import BFLOAT16_BITS, widen_bfloat16
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.memory_map import FileArray
from lakm_scale.limits import MAX_FEATURES, MIB

_MAX_HEADER_BYTES = 2**14  # above NumPy's own limit; bounds the read, whatever length the header declares
_MAX_ROW_BYTES = 64 * MIB  # bounds the read buffer; rows of text labels can be wider than rows of points


class _Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    data_offset: int  # bytes


def _open_npy(file: InputFile, request: OpenRequest) -> Rows:
    header = _read_header(file)
    raw_dtype = request.options.raw_dtype
    is_opaque = header.dtype.kind == "V" and header.dtype.names is None
    if raw_dtype is None:
        if is_opaque and header.dtype.itemsize == BFLOAT16_BITS.itemsize:
            raise InputError(
                f"{file.name} holds two-byte values of a type that it does not record. If they are bfloat16, pass "
                "raw_dtype='bfloat16' (--raw-dtype bfloat16)."
            )
        return _open_rows(file, header, request)
    if not is_bfloat16(raw_dtype) or header.dtype.str not in ("|V2", "<u2", "<i2"):
        raise InputError(
            f"raw_dtype (--raw-dtype) applies to a .npy file only to read two-byte values as bfloat16, but {file.name} "
            f"holds {header.dtype}. Leave it out."
        )
    return widen_bfloat16(stream_if_scratch_copy(_open_rows(file, header._replace(dtype=BFLOAT16_BITS), request), file))


def _open_rows(file: InputFile, header: _Header, request: OpenRequest) -> SliceableArray | ArrayStream:
    shape, fortran_order, dtype, data_offset = header
    if dtype.hasobject:
        raise InputError(f"{file.name} holds Python objects, which are never unpickled. Save numbers or text.")
    if not shape or min(shape) < 0 or not 0 < prod(shape[1:]) * dtype.itemsize <= _MAX_ROW_BYTES:
        raise InputError(f"{file.name} has shape {shape}, but it must hold rows of 1 to {MAX_FEATURES:,} values.")
    if not fortran_order or len(shape) == 1:
        return FixedSizeRecords(file, data_offset, shape[1:], dtype, shape[0], request.options.max_rows).open_array()
    # A row of a column-major array spans the file, so the file must be mappable and complete.
    file = file.to_mappable()
    FixedSizeRecords(file, data_offset, shape[1:], dtype, shape[0]).open_array()  # validates the size
    return FileArray(file.path, data_offset, shape, dtype, fortran_order=True)


def _read_header(file: InputFile) -> _Header:
    npy = np.lib.format
    with file.open() as stream, warnings.catch_warnings(action="ignore"):
        prefix = io.BytesIO(stream.read(_MAX_HEADER_BYTES))
        try:
            parse_header = npy.read_array_header_1_0 if npy.read_magic(prefix) == (1, 0) else npy.read_array_header_2_0
            return _Header(*parse_header(prefix), data_offset=prefix.tell())
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise InputError(
                f"{file.name} has no valid .npy header ({error}). Copy it again, or save a plain array with np.save. "
                f"{RAW_REMEDY}"
            ) from None


NPY_FORMAT = FileFormat(name="npy", suffixes=("npy",), open=_open_npy, options=("raw_dtype",))
