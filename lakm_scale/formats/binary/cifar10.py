"""The binary batches of CIFAR-10: each row is one class byte, then the bytes of a 32 x 32 RGB image."""

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import stream_if_scratch_copy
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords, read_header
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.tabular.table import MatrixTable
from lakm_scale.io.input_file import InputFile

_RECORD_BYTES = 1 + 32 * 32 * 3
_CLASS_COUNT = 10


def _open_cifar10(file: InputFile, request: OpenRequest) -> Rows:
    (first_class,) = read_header(file, "B")
    if first_class >= _CLASS_COUNT:
        raise InputError(f"{file.name} starts with the class {first_class}, so it is not a CIFAR-10 binary batch.")
    records = FixedSizeRecords(file, 0, (_RECORD_BYTES,), np.dtype("u1"), max_rows=request.options.max_rows)
    return MatrixTable(stream_if_scratch_copy(records.open_array(), file), file.name, default_label=0)


CIFAR10_FORMAT = FileFormat(
    name="cifar10",
    suffixes=("cifar10",),
    name_pattern=r"(data_batch_\d+|test_batch)\.bin",
    open=_open_cifar10,
)
