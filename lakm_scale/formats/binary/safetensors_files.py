"""safetensors. The library validates the header. The rows are mapped in windows, where it would map the entire file."""

import re
from math import prod
from typing import NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import stream_if_scratch_copy
from lakm_scale.formats.chunked.array_selection import select_array
from lakm_scale.formats.chunked.slabs import translate_decoding_errors
from lakm_scale.formats.file_format import FileFormat, OpenRequest, Rows
from lakm_scale.formats.reader import import_optional_dependency
from lakm_scale.formats.row_views import BFLOAT16_BITS, widen_bfloat16
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.memory_map import FileArray

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16_BITS,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{kind}{bits}": np.dtype(f"<{kind.lower()}{bits // 8}") for kind in "IU" for bits in (8, 16, 32, 64)},
}


class _Tensor(NamedTuple):
    shape: tuple[int, ...]
    type_name: str
    offset: int  # bytes from the start of the file


def _open_safetensors(file: InputFile, request: OpenRequest) -> Rows:
    file = file.to_mappable()
    tensors = _list_tensors(file)
    key = select_array(file.name, tensors, request)
    tensor = tensors[key]
    if tensor.type_name not in _DTYPES or not tensor.shape:
        raise InputError(
            f"{file.name}: {key} holds {tensor.type_name} values of shape {tensor.shape}, but rows of one of "
            f"{', '.join(_DTYPES)} are required. Save it again from tensor.float()."
        )
    rows = stream_if_scratch_copy(FileArray(file.path, tensor.offset, tensor.shape, _DTYPES[tensor.type_name]), file)
    return widen_bfloat16(rows) if tensor.type_name == "BF16" else rows


def _list_tensors(file: InputFile) -> dict[str, _Tensor]:
    """The library has checked that the tensors fill the end of the file without gaps, which gives their offsets."""
    safetensors = import_optional_dependency("safetensors", "safetensors", "Reading safetensors")
    tensors = {}
    offset = file.get_size()
    with translate_decoding_errors(file.name), safetensors.safe_open(file.path, "numpy") as reader:
        for key in reversed(reader.offset_keys()):
            view = reader.get_slice(key)
            bits = re.search(r"\d+", view.get_dtype())  # BOOL has no number, and 8 bits
            offset -= prod(view.get_shape()) * (int(bits[0]) if bits else 8) // 8
            tensors[key] = _Tensor(tuple(view.get_shape()), view.get_dtype(), offset)
    return dict(sorted(tensors.items()))


SAFETENSORS_FORMAT = FileFormat(name="safetensors", suffixes=("safetensors",), open=_open_safetensors, has_members=True)
