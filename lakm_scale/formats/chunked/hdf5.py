"""HDF5 files and open h5py datasets. h5py serializes all calls, so slabs are read one at a time."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ArrayStream
from lakm_scale.formats.chunked.array_selection import select_array
from lakm_scale.formats.chunked.hdf5_links import list_datasets
from lakm_scale.formats.chunked.missing_chunks import check_hdf5_chunks, count_checked_rows
from lakm_scale.formats.chunked.slabs import (
    SlabDecoder,
    get_chunk_rows,
    is_chunked_array,
    iter_slabs,
    make_cf_decoder,
    stream_slabs,
    translate_decoding_errors,
)
from lakm_scale.formats.file_format import FileFormat, ObjectFormat, OpenRequest, Rows
from lakm_scale.formats.reader import import_optional_dependency
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.memory_map import FileArray


def open_hdf5(file: InputFile, request: OpenRequest) -> Rows:
    """Open the dataset of `file` that `select_array` selects."""
    file = file.to_uncompressed()
    with open_root_group(file) as root:
        datasets = list_datasets(root, request.member)
        key = select_array(file.name, datasets, request)
        dataset = datasets[key]
        if dataset.external or dataset.is_virtual:
            raise InputError(f"{file.name}: {key} is stored in external files. Pass those files instead.")
        decoder = _make_decoder(dataset, file.name, request)
        if file.is_mappable and decoder.packing is None and _has_numpy_layout(dataset):
            return FileArray(file.path, dataset.id.get_offset(), dataset.shape, np.dtype(dataset.dtype.str))
        iter_blocks = partial(_iter_file_slabs, file, key, decoder)
        return ArrayStream(dataset.shape, decoder.dtype, iter_blocks, get_chunk_rows(dataset))


def _open_dataset(dataset: Any, name: str, request: OpenRequest) -> Rows:
    return stream_slabs(dataset, _make_decoder(dataset, name, request))


def _make_decoder(dataset: Any, name: str, request: OpenRequest) -> SlabDecoder:
    """Return the decoder of `dataset`, or raise `InputError` if one of its chunks is absent."""
    decoder = make_cf_decoder(dataset, name, request)
    checked_row_count = count_checked_rows(dataset, request)
    if checked_row_count:
        with translate_decoding_errors(name):
            check_hdf5_chunks(dataset, name, checked_row_count)
    return decoder


def _has_numpy_layout(dataset: Any) -> bool:
    """Return whether `dataset` is one contiguous range of bytes that NumPy can map as numbers."""
    is_native_type = dataset.dtype.kind in "iuf" and dataset.id.get_type() == _import_h5py().h5t.py_create(
        dataset.dtype
    )
    return bool(is_native_type and dataset.id.get_storage_size() and dataset.id.get_offset() is not None)


def _import_h5py() -> Any:
    return import_optional_dependency("h5py", "hdf5", "Reading HDF5")


@contextmanager
def open_root_group(file: InputFile) -> Iterator[Any]:
    """Yield the open `h5py.File`. Any error inside the block is reported as damage to `file`."""
    h5py = _import_h5py()
    with (
        file.open() as stream,
        translate_decoding_errors(file.name),
        h5py.File(file.path if file.is_mappable else stream, "r") as root,
    ):
        yield root


def _iter_file_slabs(
    file: InputFile, key: str, decoder: SlabDecoder, start: int = 0, stop: int | None = None
) -> Generator[np.ndarray]:
    """Reopen `file` for each iteration, because an h5py handle cannot be sent to a worker."""
    with open_root_group(file) as root:
        yield from iter_slabs(root[key], decoder, start, stop)


HDF5_FORMAT = FileFormat(name="hdf5", suffixes=("hdf5", "h5", "hdf"), open=open_hdf5, has_members=True)
HDF5_DATASET = ObjectFormat(
    matches=lambda source: is_chunked_array(source) and hasattr(source, "is_virtual"), open=_open_dataset
)
