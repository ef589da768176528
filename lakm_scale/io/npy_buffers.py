"""Encode an array in the .npy format without copying its values."""

import io

import numpy as np


def encode_npy(array: np.ndarray) -> list[memoryview]:
    """Return the buffers of the .npy file of `array`, which holds no objects. A contiguous array is not copied."""
    fields = np.lib.format.header_data_from_array_1_0(array)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, fields)
    values = np.ascontiguousarray(array.T if fields["fortran_order"] else array)
    return [header.getbuffer(), values.reshape(-1).view(np.uint8).data]
