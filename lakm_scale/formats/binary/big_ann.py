"""The formats of big-ann-benchmarks: a uint32 row count, a uint32 feature count, then the rows, all little-endian."""

import re
import struct
from functools import partial

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords, read_header
from lakm_scale.formats.binary.raw import RAW_REMEDY
from lakm_scale.formats.file_format import PREFIX_BYTES, FileFormat, OpenRequest, Rows
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.io.input_file import InputFile

BIN_DTYPES: dict[str, np.dtype] = {
    "u8bin": np.dtype("u1"),
    "i8bin": np.dtype("i1"),
    "f16bin": np.dtype("<f2"),
    "fbin": np.dtype("<f4"),
    "ibin": np.dtype("<i4"),
}
_HEADER_LAYOUT = "<II"
_HEADER_BYTES = struct.calcsize(_HEADER_LAYOUT)
_PROBE_VALUES = 4096  # leading values of a .bin file that decide whether it contains float32
_MIN_FLOAT_MAGNITUDE = 1e-30  # the bits of a small int32 read as a smaller float32, or as NaN


def _open_big_ann(suffix: str, file: InputFile, request: OpenRequest) -> Rows:
    n_rows, n_features = read_header(file, _HEADER_LAYOUT)
    if suffix not in BIN_DTYPES and re.match(rb"[0-9]+ [0-9]+\n", file.read_prefix(PREFIX_BYTES)):
        raise InputError(
            f"{file.name} is binary word2vec. Write it as text: gensim.models.KeyedVectors.load_word2vec_format(path, "
            "binary=True).save_word2vec_format('words.vec')."
        )
    remedy = f"Its header at byte 4 says so; check that it is a .{suffix} file."
    check_feature_count(file.name, n_features, remedy if suffix in BIN_DTYPES else f"{remedy} {RAW_REMEDY}")
    dtype = BIN_DTYPES[suffix] if suffix in BIN_DTYPES else _infer_dtype(file, n_rows * n_features)
    return FixedSizeRecords(file, _HEADER_BYTES, (n_features,), dtype, n_rows, request.options.max_rows).open_array()


def _infer_dtype(file: InputFile, value_count: int) -> np.dtype:
    """Return float32 if the size and the leading values of a `.bin` file indicate it, or raise `InputError`."""
    dtype = BIN_DTYPES["fbin"]
    if file.is_mappable and file.get_size() == _HEADER_BYTES + value_count * dtype.itemsize:
        magnitudes = np.abs(np.fromfile(file.path, dtype, min(value_count, _PROBE_VALUES), offset=_HEADER_BYTES))
        if ((magnitudes == 0) | (magnitudes > _MIN_FLOAT_MAGNITUDE)).all():
            return dtype
    raise InputError(
        f"{file.name}: the suffix .bin does not tell the type of its values. "
        f"Name it with format (--format): {', '.join(BIN_DTYPES)} or cifar10. {RAW_REMEDY}"
    )


BIG_ANN_FORMATS = tuple(
    FileFormat(name=suffix, suffixes=(suffix,), open=partial(_open_big_ann, suffix)) for suffix in (*BIN_DTYPES, "bin")
)
