"""IDX, the format of MNIST: two zero bytes, a type code, the number of axes, their lengths, then big-endian values."""

import struct
from math import prod

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords, read_header
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.io.input_file import InputFile

_DTYPES_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_MAGIC_LAYOUT = ">HBB"
_MAX_AXES = 32


def _open_idx(file: InputFile, request: OpenRequest) -> Rows:
    zeros, type_code, axis_count = read_header(file, _MAGIC_LAYOUT)
    if zeros or type_code not in _DTYPES_BY_CODE or not 1 <= axis_count <= _MAX_AXES:
        raise InputError(
            f"{file.name} does not start with an IDX header. If it is compressed, add the suffix .gz to its name; "
            "if it has another format, name that with format (--format)."
        )
    layout = f"{_MAGIC_LAYOUT}{axis_count}I"
    n_rows, *row_shape = read_header(file, layout)[-axis_count:]
    check_feature_count(file.name, prod(row_shape), "Its header says so; download it again.")
    dtype = np.dtype(_DTYPES_BY_CODE[type_code])
    records = FixedSizeRecords(file, struct.calcsize(layout), tuple(row_shape), dtype, n_rows, request.options.max_rows)
    return records.open_array()


IDX_FORMAT = FileFormat(
    name="idx", suffixes=("idx",), name_pattern=r".*[.-]idx\d-[a-z]+", open=_open_idx, may_be_sidecar=True
)
