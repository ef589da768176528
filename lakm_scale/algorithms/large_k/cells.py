"""The training rows, grouped into cells of nearby rows. A task reads one cell, from memory or from scratch space."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.execution.checkpoint.journal import discard_task_files, register_task_file
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.io.locations import write_atomically
from lakm_scale.io.memory_map import FileArray

type StoredArray = np.ndarray | FileArray


class Rows(NamedTuple):
    """Training rows. In a piece of a `CellTable`, each column may be a `FileArray`."""

    points: Any  # (n_rows, n_features), in the dtype of the input
    scales: Any  # (n_rows,) float64 inverse norms of the rows of a spherical problem, and otherwise None
    weights: Any  # (n_rows,) positive float64
    groups: Any  # (n_rows,) int32 predicted clusters
    row_numbers: Any  # (n_rows,) int64 input row indices

    def take(self, rows: np.ndarray) -> Rows:
        return Rows._make(None if column is None else column.take(rows, axis=0) for column in self)


register_record_types({"training_rows": Rows})


class Cell(NamedTuple):
    """The rows `starts[i]:stops[i]` of each piece `pieces[i]` of a `CellTable`."""

    number: int  # its index among the cells
    pieces: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    n_pilot_rows: int  # its first rows are a random sample of this size, and at least one

    @property
    def n_rows(self) -> int:
        return int((self.stops - self.starts).sum())

    def take_range(self, start: int, stop: int) -> Cell:
        """Return the cell of only the rows `start:stop` of this one."""
        sizes = self.stops - self.starts
        offsets = np.cumsum(sizes) - sizes
        starts, stops = (self.starts + np.clip(edge - offsets, 0, sizes) for edge in (start, stop))
        used = np.flatnonzero(starts < stops)
        return self._replace(pieces=self.pieces[used], starts=starts[used], stops=stops[used])


class CellTask(NamedTuple):
    """The partition of a reduction over cells."""

    cell: Cell
    argument: Any

    @property
    def n_rows(self) -> int:
        return self.cell.n_rows


@dataclass(frozen=True)
class CellTable:
    """The storage of the cells. Every task receives it.

    Attributes
    ----------
    pieces : list of Rows
        Each holds consecutive ranges of rows for several cells.
    dtype : float32 or float64
        The working dtype, in which centers are held.
    row_norm : float
        The typical length of a stored row if rows have scales, and otherwise 1.
    key : str
        Identifies the rows in checkpoints.
    """

    pieces: list[Rows]
    dtype: np.dtype
    row_norm: float
    key: str

    def get_checkpoint_key(self) -> str:
        return self.key

    @property
    def point_dtype(self) -> np.dtype:
        return self.pieces[0].points.dtype

    def read_column(self, cell: Cell, name: str) -> Any:
        """Return a copy of the field `name` of the `Rows` of `cell`. It maps one range of a file at a time."""
        first = getattr(self.pieces[0], name)
        if first is None:
            return None
        values = np.empty((cell.n_rows, *first.shape[1:]), first.dtype)
        offset = 0
        for piece, start, stop in zip(cell.pieces.tolist(), cell.starts.tolist(), cell.stops.tolist(), strict=True):
            values[offset : offset + stop - start] = getattr(self.pieces[piece], name)[start:stop]
            offset += stop - start
        return values

    def read_rows(self, cell: Cell) -> Rows:
        return Rows._make(self.read_column(cell, name) for name in Rows._fields)


@dataclass(frozen=True)
class TrainingSet:
    """The rows that training iterates over.

    Attributes
    ----------
    table : CellTable
    cells : list of Cell
        None is empty. Consecutive cells are mostly near each other.
    cell_centers : float64 array of shape (n_cells, n_features)
    cell_weights, cell_costs : float64 arrays of shape (n_cells,)
        The weight of each cell's rows, and their cost at its center.
    is_local : bool
        Whether the rows exist only in this process, whatever the executor.
    probe : array of shape (n_probe_rows, n_features)
        A few random rows of the dataset, as its blocks hold them.
    """

    table: CellTable
    cells: list[Cell]
    cell_centers: np.ndarray
    cell_weights: np.ndarray
    cell_costs: np.ndarray
    is_local: bool
    probe: np.ndarray

    @property
    def cell_sizes(self) -> np.ndarray:
        return np.array([cell.n_rows for cell in self.cells])

    def take_pilot(self) -> TrainingSet:
        """Return the pilot rows of every cell. The weights and costs of the cells remain those of all rows."""
        return copy.replace(self, cells=[cell.take_range(0, cell.n_pilot_rows) for cell in self.cells])

    def make_directory(self, context: JobContext, name: str) -> str | None:
        """Return a new directory for values of each row, or None if these stay in memory as the rows do."""
        return context.make_scratch_directory(name) if isinstance(self.table.pieces[0].points, FileArray) else None

    def run(self, context: JobContext, reduction: Reduction[Any, Any], arguments: Sequence[Any]) -> Any:
        """Run a checkpointed `reduction` whose `map_partition` takes (table, cell, argument).

        `arguments` has one entry for each cell. A cell whose entry is None is omitted.
        """
        tasks = [CellTask(*task) for task in zip(self.cells, arguments, strict=True) if task[1] is not None]
        reduction = copy.replace(
            reduction,
            map_partition=partial(_run_cell_task, reduction.map_partition, self.table),
            is_local=self.is_local,
            is_checkpointed=not self.is_local,
        )
        return context.run(reduction, tasks, [task.n_rows for task in tasks])


def store_array(directory: str | None, name: str, values: np.ndarray) -> StoredArray:
    """Return `values` if `directory` is None. Otherwise write them to a file on which the task's checkpoint depends."""
    if directory is None:
        return values
    path = f"{directory}/{name}"
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
    write_atomically(Path(path), data)
    register_task_file(path, crc32c(data))
    return FileArray(path, 0, values.shape, values.dtype)


def store_rows(directory: str | None, name: str, rows: Rows) -> Rows:
    """Apply `store_array` to each column of `rows`."""
    return Rows._make(
        None if column is None else store_array(directory, f"{name}-{field}", column)
        for field, column in rows._asdict().items()
    )


def consolidate_cells(
    context: JobContext, training_set: TrainingSet, old_directory: str, task_bytes: int
) -> TrainingSet:
    """Rewrite spilled cells as one piece each, and delete the pieces in `old_directory`."""
    write = partial(_write_cell, context.make_scratch_directory("cells"))
    pieces = training_set.run(context, Reduction(write, work_bytes=task_bytes), range(len(training_set.cells)))
    discard_task_files(Path(old_directory))
    cells = [
        Cell(cell.number, np.array([cell.number]), np.array([0]), np.array([cell.n_rows]), cell.n_pilot_rows)
        for cell in training_set.cells
    ]
    return copy.replace(training_set, table=copy.replace(training_set.table, pieces=pieces), cells=cells)


def _write_cell(directory: str, table: CellTable, cell: Cell, number: int) -> list[Rows]:
    return [store_rows(directory, str(number), table.read_rows(cell))]


def _run_cell_task(function: Callable[..., Any], table: CellTable, task: CellTask) -> Any:
    return function(table, task.cell, task.argument)
