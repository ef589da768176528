"""Open classified points as readers, and classified labels or weights as columns. No file is listed again."""

import copy
import os
import uuid
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.formats.arrays import ArrayReader
from lakm_scale.formats.discovery.listing import FileListing
from lakm_scale.formats.labels.column import MetadataColumn, check_single_column
from lakm_scale.formats.labels.files import open_column_files
from lakm_scale.formats.labels.opening import open_column_values
from lakm_scale.formats.labels.probabilities import has_class_columns
from lakm_scale.formats.labels.spooling import SpooledColumn
from lakm_scale.formats.opening import open_file_readers, open_object_reader
from lakm_scale.formats.reader import Reader, ReadOptions
from lakm_scale.io.locations import Location
from lakm_scale.io.memory_map import FileArray
from lakm_scale.store.input_source import InputKind, InputSource
from lakm_scale.store.shard_reader import open_store_readers

type ScratchParent = str | os.PathLike[str] | None


@dataclass(frozen=True)
class DaskColumn(MetadataColumn):
    """A column whose `array` is a one-dimensional Dask array with known chunk sizes, for workers to compute."""


def open_point_readers(points: InputSource, scratch_dir: ScratchParent) -> list[Reader]:
    """Return one reader for each shard of `points`. Members of archives are unpacked under `scratch_dir`."""
    if points.store is not None:
        return open_store_readers(points.store, points.options)
    if points.listing is not None:
        return open_file_readers(points.listing, points.options, scratch_dir)
    reader = open_object_reader(points.value, points.options, scratch_dir)
    reader.column_names = points.column_names
    return [reader]


def list_worker_locations(points: InputSource, first_reader: Reader) -> list[Location]:
    """Return the files that a worker must reach to read `points`. A memory map is read through its file."""
    if points.listing is None and isinstance(first_reader, ArrayReader) and isinstance(first_reader.array, FileArray):
        return [Path(first_reader.array.path)]
    return points.snapshot.get_locations()


def open_local_column(source: InputSource, scratch_dir: ScratchParent) -> MetadataColumn:
    """Open labels or weights in this process. Values that are slow to slice are copied under `scratch_dir`."""
    if source.listing is not None:
        return open_column_files(source.listing, source.options, scratch_dir)
    return open_column_values(source.value, source.name, scratch_dir)


def open_column(context: JobContext, source: InputSource) -> MetadataColumn:
    """Open labels or weights for the tasks of `context`. On a cluster, a worker parses files and Dask stays lazy."""
    if not context.executor.shares_memory:
        if source.listing is not None:
            context.require_worker_access(*source.snapshot.get_locations())
            open_files = partial(_open_files_on_worker, source.options, context.make_scratch_directory(source.name))
            return context.run(Reduction(open_files), [source.listing])
        # A Dask Series of an extension type is left out, since `to_dask_array` would round nullable integers.
        has_numpy_dtype = isinstance(getattr(source.value, "dtype", None), np.dtype)
        if source.is_dask and has_numpy_dtype and not has_class_columns(source.value.shape):
            return open_dask_column(context, source)
    return open_local_column(source, context.scratch.parent_directory)


def open_dask_column(context: JobContext, source: InputSource) -> DaskColumn:
    """Open a Dask array, or a Dask Series with a NumPy dtype, without computing its values."""
    array = source.value.to_dask_array() if source.kind is InputKind.DASK_FRAME else source.value
    check_single_column(source.name, array.shape)
    id_candidates = () if source.index is None else (source.index,)
    return DaskColumn(source.name, resolve_chunk_sizes(context, array).reshape(-1), id_candidates=id_candidates)


def resolve_chunk_sizes(context: JobContext, array: Any) -> Any:
    """Return a Dask `array` with known chunk sizes, computing them if necessary."""
    import dask

    if not np.isnan(array.shape).any():
        return array
    with dask.config.set(scheduler=context.executor.dask_scheduler):
        return array.copy().compute_chunk_sizes()


def _open_files_on_worker(options: ReadOptions, directory: str, listing: FileListing) -> MetadataColumn:
    """The spool file of a parsed column would be deleted with this task, so it is moved to the job's `directory`."""
    column = open_column_files(listing, options, directory)
    spool = column.array
    if not isinstance(spool, SpooledColumn) or not spool.runs:
        return column
    path = f"{directory}/{uuid.uuid4().hex}"
    os.rename(spool.runs[0].path, path)

    def redirect_arrays(arrays: list[Any]) -> list[Any]:
        return [copy.replace(array, path=path) if isinstance(array, FileArray) else array for array in arrays]

    null_mask = spool.null_mask
    if null_mask is not None:
        null_mask = copy.replace(null_mask, arrays=redirect_arrays(null_mask.arrays))
    return copy.replace(column, array=copy.replace(spool, runs=redirect_arrays(spool.runs), null_mask=null_mask))
