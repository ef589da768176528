"""The class probabilities of an input, in the row order of its points and readable by every task."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lakm_scale.dataset.input.alignment import align_labels
from lakm_scale.dataset.input.descriptor import InputDescriptor
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import SCRATCH_OPTION, check_disk_space
from lakm_scale.formats.arrays import count_rows_in_bytes
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.io.memory_map import FileArray
from lakm_scale.limits import MIB

_DTYPE = np.dtype(np.float32)
_WINDOW_BYTES = 32 * MIB  # of the file that is mapped at once


@dataclass(frozen=True, eq=False)
class ProbabilityMatrix:
    """Class probabilities in scratch space. A row without a prediction is all zeros.

    Attributes
    ----------
    classes : ndarray of shape (n_classes,)
        The label value of each column, including classes that are the most probable in no row.
    array : FileArray of shape (n_samples, n_classes), float32
    """

    classes: np.ndarray
    array: FileArray

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the rows `start` to `stop`, read-only."""
        return self.array[start:stop]

    def take(self, rows: np.ndarray) -> np.ndarray:
        """Return the rows with the indices `rows`, in that order. Only one window of the file is mapped at a time."""
        result = np.empty((len(rows), len(self.classes)), _DTYPE)
        order = np.argsort(rows)
        sorted_rows = rows[order].astype(np.int64)
        window_rows = count_rows_in_bytes(_WINDOW_BYTES, self.array)
        start = 0
        while start < len(rows):
            first_row = int(sorted_rows[start])
            stop = int(np.searchsorted(sorted_rows, first_row + window_rows))
            window = self.read(first_row, int(sorted_rows[stop - 1]) + 1)
            result[order[start:stop]] = window[sorted_rows[start:stop] - first_row]
            start = stop
        return result


@dataclass(frozen=True)
class _RowNumbers:
    """The sliceable array 0, 1, 2, ..."""

    shape: tuple[int]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.arange(*rows.indices(self.shape[0]))


def load_probabilities(
    context: JobContext, descriptor: InputDescriptor, opened_input: OpenedInput
) -> ProbabilityMatrix | None:
    """Copy the probabilities of the labels to scratch space, paired as the labels are. None if they have none."""
    column = descriptor.label_column
    if column is None or column.probabilities is None:
        return None
    classes = column.probabilities.classes
    row_numbers = _RowNumbers((len(column),))
    source_rows = align_labels(context, descriptor, opened_input, copy.replace(column, array=row_numbers))
    is_joined = source_rows.array is not row_numbers
    row_count = len(column) + is_joined * opened_input.n_rows
    check_disk_space([(context.scratch_dir, row_count * len(classes) * _DTYPE.itemsize, SCRATCH_OPTION)])
    directory = Path(context.make_scratch_directory("probabilities"))
    matrix = _write_matrix(directory / "source", classes, column.probabilities.iter_blocks())
    if is_joined:
        matrix = _write_matrix(directory / "joined", classes, _iter_joined_blocks(matrix, source_rows))
        (directory / "source").unlink()
    context.require_worker_access(matrix.array.path)
    return matrix


def _write_matrix(path: Path, classes: np.ndarray, blocks: Iterable[np.ndarray]) -> ProbabilityMatrix:
    row_count = 0
    with open(path, "wb") as file:
        for block in filter(len, blocks):
            file.write(np.ascontiguousarray(block, _DTYPE).data)
            row_count += len(block)
    return ProbabilityMatrix(classes, FileArray(str(path), 0, (row_count, len(classes)), _DTYPE))


def _iter_joined_blocks(matrix: ProbabilityMatrix, source_rows: MetadataColumn) -> Iterator[np.ndarray]:
    block_rows = count_rows_in_bytes(_WINDOW_BYTES, matrix.array)
    for start in range(0, len(source_rows), block_rows):
        rows = source_rows.read(start, min(start + block_rows, len(source_rows)))
        block = matrix.take(np.ma.filled(rows, 0))
        block[np.ma.getmaskarray(rows)] = 0
        yield block
