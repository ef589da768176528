"""Detect chunks that were never written or were lost, which Zarr and HDF5 read as the fill value."""

from dataclasses import replace
from itertools import product
from math import prod
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.file_format import OpenRequest


def count_checked_rows(array: Any, request: OpenRequest) -> int:
    """Return the number of leading rows of `array` in which an absent chunk is an error.

    Labels and weights are exempt, because a chunk in which all of them equal the fill value is common.
    """
    if not array.shape or not request.is_points or request.options.missing_chunks == "fill":
        return 0
    return int(min(array.shape[0], request.options.max_rows or array.shape[0]))


def check_hdf5_chunks(dataset: Any, name: str, row_count: int) -> None:
    """Raise `InputError` if any of the first `row_count` rows of an h5py dataset has no storage allocated."""
    if not dataset.size or dataset.is_virtual or dataset.external:
        return
    if dataset.chunks is None:
        if not dataset.id.get_storage_size():
            raise _make_error(name, (0,) * dataset.ndim, dataset.fillvalue)
        return
    starts = [range(0, size, step) for size, step in zip(dataset.shape, dataset.chunks, strict=True)]
    if dataset.id.get_num_chunks() == prod(map(len, starts)):
        return
    allocated = set()
    dataset.id.chunk_iter(lambda chunk: allocated.add(chunk.chunk_offset))
    for row in range(0, row_count, dataset.chunks[0]):
        for offset in product([row], *starts[1:]):
            if offset not in allocated:
                raise _make_error(name, offset, dataset.fillvalue)


def check_zarr_chunks(array: Any, name: str, slab: np.ndarray, first_row: int) -> None:
    """Raise `InputError` if `slab`, which was read from `array` at `first_row`, covers an absent chunk.

    A chunk whose region of the slab contains only the fill value is read again under another fill value. That also
    finds absent chunks inside a shard, needs no listing of the store, and costs no request for any other chunk.
    """
    if not slab.size or slab.dtype.kind not in "biuf":
        return
    fill_value = array.fill_value or 0
    chunk_rows = array.chunks[0]
    row_starts = np.arange(-(first_row % chunk_rows), len(slab), chunk_rows)
    strides = [slice(None, None, step) for step in array.chunks[1:]]
    corners = slab[:, *strides][np.maximum(row_starts, 0)]
    for row_index, *other_indices in np.argwhere(_equals_fill_value(corners, fill_value)).tolist():
        other_starts = [index * step for index, step in zip(other_indices, array.chunks[1:], strict=True)]
        starts = [int(row_starts[row_index]), *other_starts]
        region = tuple(slice(max(start, 0), start + step) for start, step in zip(starts, array.chunks, strict=True))
        offset = (first_row + starts[0], *other_starts)
        if _equals_fill_value(slab[region], fill_value).all() and _is_chunk_absent(array, offset, fill_value):
            raise _make_error(name, offset, fill_value)


def _equals_fill_value(values: Any, fill_value: Any) -> Any:
    return np.isnan(values) if np.isnan(fill_value) else values == fill_value


def _is_chunk_absent(array: Any, offset: tuple[int, ...], fill_value: Any) -> bool:
    import zarr

    metadata = replace(array.metadata, fill_value=array.dtype.type(fill_value == 0))
    probe = zarr.Array(zarr.AsyncArray(metadata, array.store_path))
    return not _equals_fill_value(probe[offset], fill_value)


def _make_error(name: str, offset: tuple[int, ...], fill_value: Any) -> InputError:
    position = f"row {offset[0]:,}" + "".join(f", column {column:,}" for column in offset[1:2])
    return InputError(
        f"{name} has no chunk stored at {position}, so those values would be read as the fill value {fill_value}. "
        "Copy or write the array again; or, if the chunk was omitted because it holds only that value, pass "
        "missing_chunks='fill' (--missing-chunks fill)."
    )
