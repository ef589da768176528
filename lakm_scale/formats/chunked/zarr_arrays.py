"""Zarr directories (versions 2 and 3) and open Zarr arrays."""

import posixpath
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.archives.zip_archive import ZipArchive
from lakm_scale.formats.arrays import ArrayStream
from lakm_scale.formats.chunked.array_selection import select_array
from lakm_scale.formats.chunked.missing_chunks import check_zarr_chunks, count_checked_rows
from lakm_scale.formats.chunked.slabs import (
    SlabDecoder,
    is_chunked_array,
    iter_slabs,
    make_cf_decoder,
    stream_slabs,
    translate_decoding_errors,
)
from lakm_scale.formats.file_format import FileFormat, ObjectFormat, OpenRequest, Rows
from lakm_scale.io.input_file import InputFile

LABELS_ATTRIBUTE = "lakm_labels"  # marks an array as the labels that a fit wrote
_METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_CLASS_BLOCK_ROWS = 2**20  # bounds the object array of decoded labels to 8 MiB


def find_zipped_root(member_names: list[str]) -> str | None:
    """Return the directory of the Zarr hierarchy that is the entire content of a zip file, or None if it has none."""
    names = [name for name in member_names if not name.startswith("__MACOSX/") and not name.endswith(".DS_Store")]
    roots = [posixpath.dirname(name) for name in names if posixpath.basename(name) in _METADATA_FILES]
    root = min(roots, key=len, default=None)
    return root if not root or all(name.startswith(f"{root}/") for name in names) else None


def _open_directory(file: InputFile, request: OpenRequest) -> Rows:
    with translate_decoding_errors(file.name):
        store = file.storage.get_zarr_store(file.path)
    return _open_store(file, store, "", request)


def _open_zip(file: InputFile, request: OpenRequest) -> Rows:
    from zarr.storage import ZipStore

    file = file.to_mappable()
    root = find_zipped_root(ZipArchive(file).names) or ""
    rows = _open_store(file, ZipStore(file.path, mode="r"), root, request)
    return rows._replace(iter_blocks=partial(_iter_zipped_blocks, rows, file))


def _iter_zipped_blocks(rows: ArrayStream, file: InputFile, *row_range: int) -> Generator[np.ndarray]:
    """The reference to `file` keeps a downloaded copy from being deleted."""
    return rows.iter_blocks(*row_range)


def _open_store(file: InputFile, store: Any, root: str, request: OpenRequest) -> ArrayStream:
    import zarr

    with translate_decoding_errors(file.name):
        node = zarr.open(store, mode="r", path=root)
        if isinstance(node, zarr.Group):
            if "lakm_store" in node.attrs:
                raise InputError(f"{file.name} is a store. Give it alone, as the input, by a local path or on S3.")
            arrays = {key: child for key, child in node.members(max_depth=None) if isinstance(child, zarr.Array)}
            node = arrays[select_array(file.name, arrays, request)]
        is_fit_output = LABELS_ATTRIBUTE in node.attrs
        if is_fit_output and node.nchunks_initialized < node.nchunks:  # zarr would read the chunk as zeros
            raise InputError(f"{file.name} lacks a chunk. Restore it from a copy, or write the labels again.")
    decoder = _make_decoder(node, file.name, request)
    if is_fit_output and "classes" in node.attrs:
        return ArrayStream(node.shape, np.dtype(object), partial(_iter_class_blocks, node, decoder))
    return stream_slabs(node, decoder)


def _open_array(array: Any, name: str, request: OpenRequest) -> Rows:
    return stream_slabs(array, _make_decoder(array, name, request))


def _make_decoder(array: Any, name: str, request: OpenRequest) -> SlabDecoder:
    """Return a decoder of `array` that detects absent chunks. The last chunk is checked at once."""
    # zarr decodes the chunks of a slab on threads, which a second slab keeps busy.
    decoder = replace(make_cf_decoder(array, name, request), is_concurrent=True)
    checked_row_count = count_checked_rows(array, request)
    if not checked_row_count:
        return decoder
    # An interrupted write, or a shape far larger than the data, leaves the last chunk absent.
    last_row = checked_row_count - 1
    with translate_decoding_errors(name):
        first_value = array[last_row:checked_row_count, *[slice(1)] * (array.ndim - 1)]
        check_zarr_chunks(array, name, first_value, last_row)
    return replace(decoder, check_slab=partial(_check_slab, name, checked_row_count))


def _check_slab(name: str, checked_row_count: int, array: Any, slab: np.ndarray, first_row: int) -> None:
    if first_row < checked_row_count:
        check_zarr_chunks(array, name, slab[: checked_row_count - first_row], first_row)


def _iter_class_blocks(array: Any, decoder: SlabDecoder) -> Generator[np.ndarray]:
    """Decode the labels of a fit, which are indices into the attribute `classes`, or -1 for a skipped row."""
    classes = np.array([*array.attrs["classes"], None], object)
    for codes in iter_slabs(array, decoder):
        for start in range(0, len(codes), _CLASS_BLOCK_ROWS):
            yield classes[codes[start : start + _CLASS_BLOCK_ROWS]]


def _list_id_members(file: InputFile) -> list[str]:
    """Labels with ids are exported as a group of the arrays `id` and `label`."""
    return ["id"] if all(file.storage.exists(f"{file.path}/{key}") for key in ("id", "label")) else []


ZARR_FORMAT = FileFormat(
    name="zarr",
    suffixes=("zarr",),
    open=_open_directory,
    directory_markers=_METADATA_FILES,
    has_members=True,
    list_id_members=_list_id_members,
)
# Selected by the contents of a zip file, so it is not registered.
ZIPPED_ZARR_FORMAT = FileFormat(name="zarr", suffixes=(), open=_open_zip, has_members=True)
ZARR_ARRAY = ObjectFormat(
    matches=lambda source: is_chunked_array(source) and hasattr(source, "store_path"), open=_open_array
)
