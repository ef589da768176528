"""The TEXMEX formats `.bvecs`, `.fvecs` and `.ivecs`: each row is a little-endian int32 length, then its values."""

from functools import partial

import numpy as np

from lakm_scale.formats.binary.fixed_records import CHECK_SUFFIX_REMEDY, FixedSizeRecords, read_header
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.io.input_file import InputFile

VECS_DTYPES: dict[str, np.dtype] = {"bvecs": np.dtype("u1"), "fvecs": np.dtype("<f4"), "ivecs": np.dtype("<i4")}


def _open_vecs(dtype: np.dtype, file: InputFile, request: OpenRequest) -> Rows:
    (n_features,) = read_header(file, "<i")
    remedy = f"Its first four bytes say so. {CHECK_SUFFIX_REMEDY}a .u8bin starts with a row count."
    check_feature_count(file.name, n_features, remedy)
    records = FixedSizeRecords(file, 0, (n_features,), dtype, max_rows=request.options.max_rows, has_length_prefix=True)
    return records.open_array()


VECS_FORMATS = tuple(
    FileFormat(name=suffix, suffixes=(suffix,), open=partial(_open_vecs, dtype))
    for suffix, dtype in VECS_DTYPES.items()
)
