"""The registered formats, and the lookups that select one for a file or an in-memory object."""

import os
import re
from functools import cache
from typing import Any

from lakm_scale.errors import InputError
from lakm_scale.formats import objects, refusals
from lakm_scale.formats.archives import tar_archive, zip_archive
from lakm_scale.formats.batches.declarations import IPC_FORMAT, QUERY
from lakm_scale.formats.binary import big_ann, cifar10, idx, npy, raw, safetensors_files, vecs
from lakm_scale.formats.chunked import anndata_files, dask_arrays, hdf5, xarray_arrays, zarr_arrays
from lakm_scale.formats.file_format import ArchiveFormat, FileFormat, ObjectFormat
from lakm_scale.formats.lines.declarations import JSON_LINES_FORMAT, WORD_VECTORS_FORMAT
from lakm_scale.formats.tabular import parquet_format
from lakm_scale.formats.text import csv_format
from lakm_scale.io.input_file import split_compression_suffix

FILE_FORMATS: tuple[FileFormat | ArchiveFormat, ...] = (
    *vecs.VECS_FORMATS,
    *big_ann.BIG_ANN_FORMATS,
    csv_format.CSV_FORMAT,
    JSON_LINES_FORMAT,
    WORD_VECTORS_FORMAT,
    parquet_format.PARQUET_FORMAT,
    IPC_FORMAT,
    hdf5.HDF5_FORMAT,
    anndata_files.H5AD_FORMAT,
    npy.NPY_FORMAT,
    safetensors_files.SAFETENSORS_FORMAT,
    idx.IDX_FORMAT,
    raw.RAW_FORMAT,
    zarr_arrays.ZARR_FORMAT,
    cifar10.CIFAR10_FORMAT,
    zip_archive.ZIP_FORMAT,
    zip_archive.NPZ_FORMAT,
    tar_archive.TAR_FORMAT,
    *refusals.REFUSED_FORMATS,
)

# The first match applies, so specific types precede general ones. The last entry matches every object.
OBJECT_FORMATS: tuple[ObjectFormat, ...] = (
    QUERY,
    refusals.CONTAINER,
    objects.DATA_FRAME,
    objects.ARROW_TABLE,
    xarray_arrays.XARRAY_ARRAY,
    dask_arrays.DASK_ARRAY,
    zarr_arrays.ZARR_ARRAY,
    hdf5.HDF5_DATASET,
    objects.CHUNKED_ARRAY,
    refusals.SPARSE_MATRIX,
    objects.ARRAY_LIKE,
)

_CROP_SUFFIX = re.compile(r"\.crop_nb_\d+$")  # follows the real suffix, as in base.1B.u8bin.crop_nb_100000000


def get_format(name: str) -> FileFormat | ArchiveFormat:
    """Return the format that has `name` as its name or as a suffix, or raise `InputError`."""
    for file_format in FILE_FORMATS:
        if name == file_format.name or name in file_format.suffixes:
            return file_format
    raise InputError(f"format must be one of {', '.join(list_suffixes())}; got {name!r}.")


def list_suffixes() -> list[str]:
    """Return the suffixes of all formats that can be read."""
    formats = (item for item in FILE_FORMATS if isinstance(item, ArchiveFormat) or item.is_readable)
    return [suffix for file_format in formats for suffix in file_format.suffixes]


def list_row_formats() -> list[FileFormat]:
    """Return the formats that are not archives."""
    return [file_format for file_format in FILE_FORMATS if isinstance(file_format, FileFormat)]


@cache  # it runs for every shard
def list_format_specific_options() -> list[str]:
    """Return the fields of `ReadOptions` that apply only to the formats that declare them."""
    return list(dict.fromkeys(option for file_format in list_row_formats() for option in file_format.options))


def detect_format(path: str, requested: str | None = None) -> FileFormat | ArchiveFormat | None:
    """Return the format that the file name of `path` indicates, or None if it indicates none.

    `requested` is the option `format`. It overrides the file name, except that of an archive: there it applies to the
    members.
    """
    requested_format = None if requested is None else get_format(requested)
    file_name = os.path.basename(split_compression_suffix(path)[0]).lower()
    detected = _match_file_name(_CROP_SUFFIX.sub("", file_name))
    return detected if requested_format is None or isinstance(detected, ArchiveFormat) else requested_format


def _match_file_name(file_name: str) -> FileFormat | ArchiveFormat | None:
    suffix = os.path.splitext(file_name)[1][1:]
    suffix_match = None
    for file_format in FILE_FORMATS:
        pattern = file_format.name_pattern if isinstance(file_format, FileFormat) else None
        if pattern is not None and re.fullmatch(pattern, file_name):
            return file_format
        if suffix in file_format.suffixes:
            suffix_match = file_format
    return suffix_match


def detect_format_by_magic(prefix: bytes) -> FileFormat | None:
    """Return the format whose magic number starts `prefix`, the leading bytes of a file."""
    for file_format in list_row_formats():
        if file_format.magic is not None and prefix.startswith(file_format.magic):
            return file_format
    return None


def get_directory_markers() -> dict[str, str]:
    """Return the file names that identify a directory as one shard, each with the name of its format."""
    return {marker: file_format.name for file_format in list_row_formats() for marker in file_format.directory_markers}


def detect_object_format(source: Any) -> ObjectFormat:
    """Return the format of an in-memory object."""
    return next(object_format for object_format in OBJECT_FORMATS if object_format.matches(source))
