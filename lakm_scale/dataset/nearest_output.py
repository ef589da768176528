"""The output of a search for several centers per row: two arrays in memory, or in scratch space."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.label_output import to_user_labels
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.execution.context import JobContext
from lakm_scale.io.locations import resolve_location
from lakm_scale.store.chunked_array import ChunkedArray
from lakm_scale.store.labels import LabelArray, LabelSlice, encode_classes, write_label_slices
from lakm_scale.store.reader import to_dask_array


class PendingRows(NamedTuple):
    """Rows of chunks that are not yet complete."""

    labels: list[LabelSlice]
    distances: list[LabelSlice]


class LabelMatrix(LabelArray):
    """Labels with one column for each of a row's nearest centers."""

    ndim = 2


@dataclass(frozen=True)
class _ScratchArray(ChunkedArray):
    owner: Any = None  # the scratch space, which is deleted with its last reference


@dataclass(frozen=True)
class NearestOutput:
    """Two arrays of shape (n_rows, n_centers) in input order, which the tasks of one pass write."""

    labels: np.ndarray | ChunkedArray  # values of `encode_classes`
    distances: np.ndarray | ChunkedArray  # float64

    def write(self, rows: PendingRows) -> PendingRows:
        """Write the chunks that `rows` cover completely, and return the remaining rows."""
        return PendingRows(_write_slices(self.labels, rows.labels), _write_slices(self.distances, rows.distances))

    def merge(self, left: PendingRows, right: PendingRows) -> PendingRows:
        """`write` the remaining rows of two adjacent ranges."""
        return self.write(PendingRows(left.labels + right.labels, left.distances + right.distances))

    def to_user_arrays(self, context: JobContext, classes: np.ndarray, is_lazy: bool) -> tuple[Any, Any]:
        """Return the decoded labels and the distances. Lazy ones are Dask arrays, which own the job's scratch space."""
        if not is_lazy:
            return LabelMatrix(self.labels, classes)[:], self.distances[:]
        assert isinstance(self.distances, ChunkedArray)
        scratch = context.scratch.release()
        labels = to_user_labels(LabelMatrix(self.labels, classes, scratch))
        return labels, to_dask_array(_ScratchArray(**vars(self.distances), owner=scratch))


def create_nearest_output(
    context: JobContext, opened_input: OpenedInput, classes: np.ndarray, n_centers: int
) -> NearestOutput:
    """Allocate the output: in memory if the input and the tasks are in this process, and otherwise in scratch space."""
    shape = (opened_input.n_rows, n_centers)
    label_dtype = encode_classes(classes).dtype
    if opened_input.in_memory and context.executor.shares_memory:
        return NearestOutput(np.empty(shape, label_dtype), np.empty(shape))
    directory = resolve_location(context.make_scratch_directory("nearest"))
    chunk_rows = min(max(get_chunking().chunk_bytes // (FLOAT64_BYTES * n_centers), 1), opened_input.n_rows)
    labels = ChunkedArray(directory / "labels", shape, label_dtype, chunk_rows)
    distances = ChunkedArray(directory / "distances", shape, np.dtype(np.float64), chunk_rows)
    for array in labels, distances:
        array.create(["row", "rank"])
    return NearestOutput(labels, distances)


def _write_slices(target: np.ndarray | ChunkedArray, slices: list[LabelSlice]) -> list[LabelSlice]:
    if isinstance(target, ChunkedArray):
        return write_label_slices(target, slices)
    for start, values in slices:
        target[start : start + len(values)] = values
    return []
