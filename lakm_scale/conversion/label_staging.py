"""Copy the labels of a conversion on a cluster to a directory from which each worker can read its rows."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import ArrayChunk, DaskChunks, Reduction
from lakm_scale.formats.discovery.listing import FileListing
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.files import open_column_files
from lakm_scale.formats.labels.probabilities import has_class_columns
from lakm_scale.formats.labels.spooling import SpooledColumn, spool_column
from lakm_scale.formats.masks import has_mask
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.io.locations import Location
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.pairing.opening import open_dask_column
from lakm_scale.store.chunked_array import ChunkedArray
from lakm_scale.store.input_source import InputKind, InputSource

_CHUNK_ROWS = 2**19  # 4 MiB of int64 labels


def try_stage_on_workers(context: JobContext, labels: InputSource, directory: Location) -> MetadataColumn | None:
    """Have workers parse label files or compute a Dask array into `directory`. Returns None for any other labels."""
    if labels.listing is not None:
        return context.run(Reduction(partial(_open_and_stage, labels.options, directory)), [labels.listing])
    array = labels.value
    if labels.kind is not InputKind.DASK_ARRAY or array.dtype.kind not in "biufSU" or not array.size or has_mask(array):
        return None
    if has_class_columns(array.shape):
        return None
    array = open_dask_column(context, labels).array
    staged = _create_array(directory, len(array), array.dtype)
    with context.profile_phase("labels"):
        context.run(Reduction.collect(partial(_write_chunk, staged)), DaskChunks(array.rechunk(staged.chunk_rows)))
    return MetadataColumn(labels.name, staged)


def stage_labels_for_workers(column: MetadataColumn, directory: Location) -> MetadataColumn:
    """Copy a column that is in memory or in scratch space to `directory`. One in the user's files stays there."""
    array = column.array
    if not isinstance(array, SpooledColumn | np.ndarray) or not len(column):
        return column
    values = None
    null_mask = None
    if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and not np.ma.isMaskedArray(array):
        staged = _copy_rows(directory, column.read, len(column), array.dtype)
    else:
        spool = spool_column(column, ScratchSpace())
        values = spool.values
        staged = _copy_rows(directory, spool.read_stored, len(column), spool.stored_dtype)
        if spool.null_mask is not None:
            null_mask = _copy_rows(directory / "nulls", spool.read_null_mask, len(column), np.dtype(bool))
    bounds = np.array([0, len(staged)])
    return copy.replace(column, array=SpooledColumn([staged], bounds, values, ScratchSpace(), null_mask))


def _open_and_stage(options: ReadOptions, directory: Location, listing: FileListing) -> MetadataColumn:
    return stage_labels_for_workers(open_column_files(listing, options), directory)


def _copy_rows(directory: Location, read: Callable[[int, int], Any], row_count: int, dtype: np.dtype) -> ChunkedArray:
    staged = _create_array(directory, row_count, dtype)
    for index in range(staged.n_chunks):
        staged.write_chunk(index, read(index * staged.chunk_rows, (index + 1) * staged.chunk_rows))
    return staged


def _write_chunk(staged: ChunkedArray, chunk: ArrayChunk) -> None:
    staged.write_chunk(chunk.first_row // staged.chunk_rows, chunk.values)


def _create_array(directory: Location, row_count: int, dtype: np.dtype) -> ChunkedArray:
    directory.mkdir(exist_ok=True)
    return ChunkedArray(directory, (row_count,), dtype, min(row_count, _CHUNK_ROWS))
