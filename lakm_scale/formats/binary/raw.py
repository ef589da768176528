"""Files without a header, as `ndarray.tofile` and `np.memmap` write them. The user states the width and the dtype."""

import re

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords
from lakm_scale.formats.casting import is_bfloat16
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.formats.row_views import BFLOAT16_BITS, widen_bfloat16
from lakm_scale.io.input_file import InputFile, split_compression_suffix

RAW_REMEDY = "For raw values without a header, pass width and dtype (--width 128 --dtype float32)."
# No suffix, or one that is given to raw files. np.memmap writes no header, whatever the file is named.
_RAW_NAME_PATTERN = re.compile(r"(?i)(.*/)?[^/.]*|.*\.(raw|bin|dat|data|npy|mm|mmap|memmap|vec|[fiu]\d+|bf16|\d+)")


def _open_raw(file: InputFile, request: OpenRequest) -> Rows:
    options = request.options
    stored_dtype = options.dtype if options.raw_dtype is None else options.raw_dtype
    width = options.width or (None if request.is_points else 1)
    if width is None or stored_dtype is None:
        remedy = RAW_REMEDY if request.is_points else "State their type with raw_dtype (--raw-dtype)."
        raise InputError(f"{file.name} is read as raw values, whose layout it does not record. {remedy}")
    if options.format is None:
        is_npy = file.read_prefix(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        if is_npy or not _RAW_NAME_PATTERN.fullmatch(split_compression_suffix(file.name)[0]):
            raise InputError(
                f"width (--width) applies to files without a header, but {file.name} may have one. Leave it out, or "
                "if the file holds only values, add format='raw' (--format raw)."
            )
    check_feature_count(file.name, width, "Correct width (--width).")
    dtype = BFLOAT16_BITS if is_bfloat16(stored_dtype) else np.dtype(stored_dtype)
    remedy = "Check width and dtype (--width, --dtype), and that the file has no header."
    rows = FixedSizeRecords(file, 0, (width,), dtype, max_rows=options.max_rows, remedy=remedy).open_array()
    return widen_bfloat16(rows) if is_bfloat16(stored_dtype) else rows


RAW_FORMAT = FileFormat(
    name="raw", suffixes=("raw",), open=_open_raw, options=("width", "raw_dtype"), may_be_sidecar=True
)
