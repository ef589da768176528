"""Open labels or weights as a `MetadataColumn`. Those in files are opened by `labels.files`."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lakm_scale.dask_compat import get_meta
from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.chunked.slabs import is_chunked_array
from lakm_scale.formats.discovery.listing import list_column_files, refers_to_files
from lakm_scale.formats.file_format import OpenRequest
from lakm_scale.formats.labels.column import WEIGHT_ROLE, MetadataColumn, check_single_column
from lakm_scale.formats.labels.encoding import MAX_EXACT_FLOAT_INTEGER, mask_nulls, to_arrow_labels
from lakm_scale.formats.labels.files import open_column_files
from lakm_scale.formats.labels.probabilities import ClassProbabilities, has_class_columns
from lakm_scale.formats.labels.row_ids import get_index_ids, is_frame_or_series, iter_partitions
from lakm_scale.formats.labels.spooling import iter_chunked_values, spool_blocks
from lakm_scale.formats.objects import get_column_names, has_vector_column, series_to_table
from lakm_scale.formats.opening import open_object
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.table import Table
from lakm_scale.io.memory_map import FileArray, memmap_to_file_array
from lakm_scale.io.scratch import ScratchSpace


def open_metadata_column(
    values: Any,
    role: str,
    options: ReadOptions | None = None,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> MetadataColumn:
    """Open `values`, which are paths or an in-memory object. See `open_column_files` and `open_column_values`."""
    if not refers_to_files(values):
        return open_column_values(values, role, scratch_dir)
    options = options or ReadOptions()
    return open_column_files(list_column_files(values, options, role == WEIGHT_ROLE), options, scratch_dir)


def open_column_values(values: Any, role: str, scratch_dir: str | os.PathLike[str] | None = None) -> MetadataColumn:
    """Open labels or weights that are an in-memory object.

    Parameters
    ----------
    values : an array-like, a series or a chunked array, of shape (n_samples,) or (n_samples, 1). Labels may also be
        class probabilities: an array or a frame of shape (n_samples, n_classes), or a series of vectors.
    role : identifies the values in messages, such as "y" or "sample_weight".
    scratch_dir : the parent directory for a copy of a chunked array or a Dask series, which is slow to slice.
        The default is the system's temporary directory.
    """
    index_ids = get_index_ids(values, role)
    id_candidates = () if index_ids is None else (index_ids,)
    if isinstance(values, list | tuple):
        values = _convert_sequence(values)
    probabilities = None if role == WEIGHT_ROLE else _try_open_probabilities(values, role)
    if probabilities is None:
        array = _to_sliceable_array(values, role, scratch_dir)
    else:
        array = spool_blocks(
            role, [probabilities.iter_label_blocks(is_complete=True)], ScratchSpace(scratch_dir)
        ).column
    return MetadataColumn(role, array, id_candidates=id_candidates, probabilities=probabilities)


def _try_open_probabilities(values: Any, role: str) -> ClassProbabilities | None:
    values = series_to_table(values)
    column_names = get_column_names(values)
    if column_names is None:
        if not has_class_columns(getattr(values, "shape", ())):
            return None
    elif len(column_names) < 2 and not has_vector_column(values):
        return None
    request = OpenRequest(ReadOptions(), is_points=False)
    rows = values if isinstance(values, FileArray) else open_object(values, role, request)
    if not isinstance(rows, Table):
        return ClassProbabilities.from_array(rows, role)
    try:
        return ClassProbabilities.from_table(rows, range(len(column_names or ())))
    except InputError:
        raise InputError(
            f"{role} has the columns {format_name_list(rows.column_names)}, which are not all class probabilities. "
            "Give one value for each row, by passing one of the columns."
        ) from None


def _to_sliceable_array(values: Any, role: str, scratch_dir: str | os.PathLike[str] | None) -> Any:
    blocks: Iterator[np.ndarray]
    if is_frame_or_series(values) and hasattr(values, "npartitions"):
        check_single_column(role, (None, *get_meta(values).shape[1:]))
        blocks = (_to_numpy(partition).reshape(-1) for partition in iter_partitions(values))
    elif is_chunked_array(values):
        check_single_column(role, values.shape)
        blocks = iter_chunked_values(values, role)
    else:
        array = values if isinstance(values, FileArray) else memmap_to_file_array(_to_numpy(values))
        check_single_column(role, array.shape)
        return array
    return spool_blocks(role, [blocks], ScratchSpace(scratch_dir)).column


def _to_numpy(values: Any) -> np.ndarray:
    """Convert `values` losslessly. Integers with nulls become a masked array; NumPy would round them to float64."""
    if is_frame_or_series(values) and values.shape[1:] == (1,):
        values = values.iloc[:, 0]
    is_arrow = hasattr(values, "null_count") and len(getattr(values, "shape", ())) < 2
    is_extension = is_frame_or_series(values) and values.ndim == 1 and not isinstance(values.dtype, np.dtype)
    if is_arrow or hasattr(values, "__arrow_array__") or (is_extension and not hasattr(values, "sparse")):
        import pyarrow as pa

        is_stream = hasattr(values, "__arrow_c_stream__")
        column = to_arrow_labels(pa.chunked_array(values) if is_stream else pa.array(values))
        if pa.types.is_integer(column.type) and column.null_count:
            return mask_nulls(column)
    return np.asanyarray(values)


def _convert_sequence(values: Sequence[Any]) -> np.ndarray:
    """Use the dtype object where NumPy would convert a NaN or a number to text, or round an integer to float64."""
    if any(isinstance(value, str) for value in values):
        return np.array(values, object)
    array = np.asanyarray(values)
    if array.dtype.kind == "f" and array.ndim == 1:
        large_rows = np.flatnonzero(np.abs(array) >= MAX_EXACT_FLOAT_INTEGER)
        if any(isinstance(values[int(row)], int) for row in large_rows):
            return np.array(values, object)
    return array
