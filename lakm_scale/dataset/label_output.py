"""The output of a labeling pass: an array in memory, or a Zarr array that the tasks write themselves."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.errors import StoreError
from lakm_scale.execution.checkpoint.journal import CRC32C_RESIDUE, discard_task_files, register_task_file
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.worker_access import require_directory_access
from lakm_scale.io.locations import Location, LocationLike, delete_recursively, list_names
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, ChunkedArray
from lakm_scale.store.ids import StoredIds
from lakm_scale.store.label_destination import (
    LabelDestination,
    ScratchDestination,
    TransactionDestination,
    open_label_destination,
)
from lakm_scale.store.labels import (
    IDS_DIRECTORY,
    SKIPPED_LABEL,
    LabelArray,
    LabelSlice,
    create_label_array,
    decode_labels,
    encode_classes,
    open_label_array,
    write_label_slices,
)
from lakm_scale.store.reader import to_dask_array

_CHUNK_CHECKSUM_BYTES = 4
_METADATA_BYTES = 2**10  # of the Zarr metadata, without the classes
_CLASS_JSON_FACTOR = 2  # the classes are about this much larger as JSON than as an array


@dataclass(frozen=True)
class LabelWriter:
    """Writes the labels of one pass.

    A task fills the array from `get_buffer` and passes it to `write`. Each merge passes the slices that its two inputs
    left unwritten to `write` again.
    """

    stored_values: np.ndarray  # (n_centers,) the value that is stored for each center
    target: np.ndarray | ChunkedArray
    durable: bool = False  # the array will be fsynced, so writeback of each chunk should start immediately

    def get_buffer(self, blocks: BlockIterator) -> np.ndarray:
        """Return the (n_rows,) array for the labels of the partition that `blocks` reads."""
        if isinstance(self.target, np.ndarray):
            return self.target[blocks.first_row : blocks.first_row + blocks.n_rows]
        return np.full(blocks.n_rows, SKIPPED_LABEL, self.stored_values.dtype)

    def write(self, label_slices: list[LabelSlice]) -> list[LabelSlice]:
        """Write the chunks that `label_slices` cover completely, and return the remaining slices."""
        if isinstance(self.target, np.ndarray):
            return []
        unwritten = write_label_slices(self.target, label_slices, self.durable)
        if not self.target.storage.has_durable_writes:
            chunk_rows = self.target.chunk_rows
            for index in _get_chunk_indices(label_slices, chunk_rows) - _get_chunk_indices(unwritten, chunk_rows):
                register_task_file(str(self.target.get_chunk_path(index)), CRC32C_RESIDUE)
        return unwritten


def _get_chunk_indices(label_slices: list[LabelSlice], chunk_rows: int) -> set[int]:
    return {
        index
        for start, values in label_slices
        for index in range(start // chunk_rows, -(-(start + len(values)) // chunk_rows))
    }


class LabelOutput:
    """Creates a new `LabelWriter` for each pass, so that a late task of an earlier pass cannot corrupt the result.

    Attributes
    ----------
    selected_writer : LabelWriter or None
        The argument of the last `select_writer` call.
    labels : LabelArray
        The result. It is set when `open_label_output` exits.
    """

    def __init__(
        self, opened_input: OpenedInput, classes: np.ndarray, directory: Location | None, durable: bool
    ) -> None:
        self._input = opened_input
        self._classes = classes
        self._directory = directory
        self._durable = durable
        self._writer_indices = itertools.count()
        self.selected_writer: LabelWriter | None = None
        self.labels: LabelArray

    def create_writer(self) -> LabelWriter:
        """Return a writer with a new, empty target."""
        n_rows = self._input.n_rows
        values = encode_classes(self._classes)
        if self._directory is not None:
            path = self._directory / f"labels-{next(self._writer_indices)}"  # a resumed fit gets the same path
            array = create_label_array(path, n_rows, _get_label_chunk_rows(self._input), self._classes)
            return LabelWriter(values, array, self._durable)
        if self._classes.dtype.kind == "i":  # store the dtype that users receive, so that decoding needs no copy
            values = decode_labels(values, self._classes)
        if self._input.skip_nonfinite:
            return LabelWriter(values, np.full(n_rows, SKIPPED_LABEL, values.dtype))
        return LabelWriter(values, np.empty(n_rows, values.dtype))

    def select_writer(self, label_writer: LabelWriter) -> None:
        """Make the labels of `label_writer`, whose pass has ended, the result, and discard the previous result."""
        previous = self.selected_writer
        if previous is not None and previous is not label_writer and isinstance(previous.target, ChunkedArray):
            discard_task_files(previous.target.path)
        self.selected_writer = label_writer


def _get_label_chunk_rows(opened_input: OpenedInput) -> int:
    """Return the partition size where the limits allow, so that a single task usually writes each chunk."""
    chunking = get_chunking()
    partition_rows = max(partition.n_rows for partition in opened_input.partitions)
    return min(max(partition_rows, chunking.min_label_chunk_rows), chunking.max_label_chunk_rows, opened_input.n_rows)


def estimate_label_bytes(opened_input: OpenedInput, classes: np.ndarray) -> int:
    """Estimate the disk space of the labels of one pass, including their metadata."""
    chunk_rows = _get_label_chunk_rows(opened_input)
    n_chunks = -(-opened_input.n_rows // chunk_rows)
    chunk_bytes = chunk_rows * encode_classes(classes).itemsize + _CHUNK_CHECKSUM_BYTES
    return n_chunks * chunk_bytes + _METADATA_BYTES + _CLASS_JSON_FACTOR * classes.nbytes


@contextmanager
def open_label_output(
    context: JobContext,
    opened_input: OpenedInput,
    classes: np.ndarray,
    path: LocationLike | LabelDestination | None,
    overwrite: bool,
) -> Iterator[LabelOutput]:
    """Yield a `LabelOutput`, and commit its selected labels if the `with` block succeeds.

    Parameters
    ----------
    opened_input : OpenedInput
        The rows to label. If it is a store with ids, they are copied next to the labels.
    classes : (n_centers,) array
        The label value of each center.
    path : path, URL, LabelDestination or None
        The output. With None, the labels are in memory if the input is, and otherwise in scratch space.
    overwrite : bool
        Whether to replace an existing label array at `path`.
    """
    with (
        open_label_destination(path, overwrite, opened_input.storage_options) as destination,
        ExitStack() as on_failure,
    ):
        if destination is None and not (opened_input.in_memory and context.executor.shares_memory):
            destination = ScratchDestination(context.scratch.parent_directory)
            on_failure.callback(destination.owner.close)
        directory = None if destination is None else destination.work_directory or destination.begin(None)
        if directory is not None:
            require_directory_access(context, directory)
        output = LabelOutput(opened_input, classes, directory, isinstance(destination, TransactionDestination))
        yield output
        assert output.selected_writer is not None
        target = output.selected_writer.target
        if destination is None or isinstance(target, np.ndarray):
            output.labels = LabelArray(target, classes)
            return
        if context.journal is not None:
            _reconcile_chunk_files(target, context.is_resumed)
        if opened_input.store is not None and opened_input.store.has_ids:
            run_copies = partial(_run_id_copies, context, opened_input)
            StoredIds(opened_input.store.segments).save(target.path / IDS_DIRECTORY, run_copies)
        committed = open_label_array(destination.commit(target.path), destination.owner)
        output.labels = LabelArray(committed.array[:], classes) if opened_input.in_memory else committed
        on_failure.pop_all()


def _reconcile_chunk_files(labels: ChunkedArray, is_resumed: bool) -> None:
    """Delete the ids and surplus chunks of an interrupted run, and raise `StoreError` if it lost a chunk."""
    expected_names = {ZARR_METADATA_FILE, *(labels.get_chunk_path(index).name for index in range(labels.n_chunks))}
    actual_names = list_names(labels.path)
    for name in actual_names - expected_names:
        delete_recursively(labels.path / name)
    missing_names = expected_names - actual_names
    if is_resumed and missing_names:
        raise StoreError(
            f"The interrupted fit's file {labels.path / min(missing_names)} is missing. Rerun the fit to restart it."
        )


def _run_id_copies(
    context: JobContext, opened_input: OpenedInput, copy_ids: Callable[[Any], None], tasks: list[Any]
) -> list[None]:
    """Call `copy_ids` on each of `tasks`, of which there is one for each segment."""
    row_counts = [partition.n_rows for partition in opened_input.partitions]
    with context.profile_phase("ids"):
        return context.run(Reduction.collect(copy_ids), tasks, row_counts)


def to_user_labels(labels: LabelArray) -> Any:
    """Return the (n_rows,) decoded labels: a NumPy array if they are in memory, and otherwise a Dask array."""
    return labels[:] if isinstance(labels.array, np.ndarray) else to_dask_array(cast(ChunkedArray, labels))
