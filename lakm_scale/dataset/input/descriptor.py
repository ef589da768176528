"""Open the headers of an input, and decide whether passes can read it in place."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from lakm_scale.dataset.input.dask_points import open_dask_points
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.arrays import ArrayReader
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.reader import LABEL_FILE_OPTIONS, Reader, ReadOptions, SeekableReader
from lakm_scale.pairing.dask_staging import needs_staging
from lakm_scale.pairing.opening import list_worker_locations, open_column, open_point_readers
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE
from lakm_scale.store.input_source import InputKind, InputSource, JobInputs
from lakm_scale.store.reader import Store, make_replacement_check

_WHOLE_ARRAY_OPTIONS = frozenset(("max_rows", "dtype", *LABEL_FILE_OPTIONS))  # which a worker can apply to one chunk


@dataclass(frozen=True)
class InputDescriptor:
    """An input as its headers describe it. No point has been read.

    Attributes
    ----------
    inputs : JobInputs
    readers : list of Reader
        One for each shard; empty for a store.
    label_column, weight_column : MetadataColumn or None
        None if there is none, if the weight is a scalar, or until the inputs are staged.
    needs_staging : bool
        Whether Dask points and their columns must be computed in one graph before they are read.
    is_streamed : bool
        Whether the rows can only be read in order or include labels, so that they are converted to a scratch store.
    in_memory : bool
        Whether the points are an array in this process.
    needs_copy : bool
        Whether the points are written to scratch space before the first pass.
    skip_nonfinite, n_centers
        See `describe_input`.
    """

    inputs: JobInputs
    readers: list[Reader]
    label_column: MetadataColumn | None
    weight_column: MetadataColumn | None
    needs_staging: bool
    is_streamed: bool
    in_memory: bool
    needs_copy: bool
    skip_nonfinite: bool
    n_centers: int

    @property
    def options(self) -> ReadOptions:
        return self.inputs.options

    @property
    def store(self) -> Store | None:
        return self.inputs.points.store

    @property
    def has_known_length(self) -> bool:
        return all(reader.n_rows is not None for reader in self.readers)


def describe_input(
    context: JobContext, inputs: JobInputs, *, skip_nonfinite: bool = False, n_centers: int = 0
) -> InputDescriptor:
    """Open each header of `inputs`, and make the job fail if the files or the store of the points change.

    Parameters
    ----------
    context : JobContext
    inputs : JobInputs
    skip_nonfinite : bool
        Leave rows with NaN or infinity out of every pass instead of raising an error.
    n_centers : int
        The number of centers that each row will be compared with, if known. Many centers give smaller partitions.
    """
    points = inputs.points
    if points.store is not None:
        if file_options := sorted(get_explicit_options(inputs.options).keys() - set(LABEL_FILE_OPTIONS)):
            raise InputError(
                f"{points.store.path} is a store, so options for reading files do not apply. "
                f"Omit {', '.join(file_options)}."
            )
        context.input_checks.add(make_replacement_check(points.store))
        context.require_worker_access(points.store.location / ZARR_METADATA_FILE)
    elif points.kind is InputKind.FILES:
        context.input_checks.add(points.snapshot.check_unchanged)
    return open_headers(context, inputs, needs_staging(inputs), skip_nonfinite, n_centers)


def open_headers(
    context: JobContext, inputs: JobInputs, is_staging_pending: bool, skip_nonfinite: bool, n_centers: int
) -> InputDescriptor:
    """Open the readers, and also the labels and weights unless `is_staging_pending`."""
    readers = _open_readers(context, inputs.points)
    if readers and all(reader.n_rows == 0 for reader in readers):
        raise InputError(f"{readers[0].name} holds no rows.")
    is_streamed = any(reader.has_labels or not isinstance(reader, SeekableReader) for reader in readers)
    if readers and not is_streamed and not context.executor.shares_memory:
        _require_reader_access(context, inputs.points, readers)
    in_memory = not is_streamed and any(
        isinstance(reader, ArrayReader) and isinstance(reader.array, np.ndarray) for reader in readers[:1]
    )
    return InputDescriptor(
        inputs,
        readers,
        label_column=None if is_staging_pending else open_optional_column(context, inputs.labels),
        weight_column=None if is_staging_pending else open_weight_column(context, inputs.weights),
        needs_staging=is_staging_pending,
        is_streamed=is_streamed,
        in_memory=in_memory,
        needs_copy=is_streamed or inputs.points.is_dask or (in_memory and not context.executor.shares_memory),
        skip_nonfinite=skip_nonfinite,
        n_centers=n_centers,
    )


def open_optional_column(context: JobContext, source: InputSource | None) -> MetadataColumn | None:
    return None if source is None else open_column(context, source)


def open_weight_column(context: JobContext, weights: InputSource | None) -> MetadataColumn | None:
    """Return None also for a scalar weight, whose column takes its length from the points."""
    return None if weights is None or isinstance(weights.value, Number) else open_column(context, weights)


def get_explicit_options(options: ReadOptions) -> dict[str, Any]:
    """Return the options that were set, without `storage_options`. A collection of columns becomes a list."""
    return {
        name: list(value) if isinstance(value, Collection) and not isinstance(value, str) else value
        for name, value in vars(options).items()
        if value is not None and name != "storage_options"
    }


def _open_readers(context: JobContext, points: InputSource) -> list[Reader]:
    if points.kind is InputKind.STORE:
        return []
    is_computed_by_workers = points.kind is InputKind.DASK_ARRAY and not context.executor.shares_memory
    if is_computed_by_workers and get_explicit_options(points.options).keys() <= _WHOLE_ARRAY_OPTIONS:
        return [open_dask_points(context, points)]
    return open_point_readers(points, context.scratch.parent_directory)


def _require_reader_access(context: JobContext, points: InputSource, readers: list[Reader]) -> None:
    """Raise an `InputError` unless every worker can read the seekable `readers`. One remote shard represents all."""
    context.require_worker_access(*list_worker_locations(points, readers[0]))
    remote = [reader for reader in readers if isinstance(reader, SeekableReader) and reader.has_high_latency]
    context.executor.check_workers({reader.name: partial(_can_read, reader) for reader in remote[:1]})


def _can_read(reader: SeekableReader) -> bool:
    """Read one row, which raises the error of the storage system if this worker has no access."""
    reader.read(0, min(reader.n_rows, 1))
    return True
