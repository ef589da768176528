"""Run a function on every (group, feature) column, with adjacent features and small groups batched into one task.

The rows are read once, and the tiles that this pass wrote to scratch space are read once more.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.columnar.batching import ColumnTask, get_max_task_bytes, get_paged_task_bytes, plan_column_tasks
from lakm_scale.dataset.columnar.layout import ColumnLayout, SplitFunction
from lakm_scale.dataset.columnar.paged_arrays import open_paged_allocator
from lakm_scale.dataset.columnar.tiles import ColumnTiles
from lakm_scale.dataset.columnar.transpose import ColumnHistograms, TransposePlan, transpose_dataset
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.execution.checkpoint.journal import discard_task_files
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.io.memory_map import FileArray
from lakm_scale.kernels.statistics.columns import RaggedColumns

_RESULT_COPIES = 3  # the results of the tasks, their concatenation, and the output
_RESULT_MEMORY_DIVISOR = 16  # the results of one round of tasks may use this fraction of the memory
_PAGING_THRESHOLD_DIVISOR = 4  # a paged task releases pages after growing by this fraction of its memory


class ColumnBatch(NamedTuple):
    """The columns of one task. With `n_dims` features, column `i` is feature `i % n_dims` of group `i // n_dims`."""

    groups: slice
    dims: slice
    columns: RaggedColumns
    second_half: RaggedColumns | None  # if the groups are split, `columns` holds only their first halves

    def broadcast_to_columns(self, by_group: np.ndarray) -> np.ndarray:
        """Turn an array of shape (..., n_groups) for the dataset into one of shape (..., n_columns) for this batch."""
        return np.repeat(by_group[..., self.groups], self.dims.stop - self.dims.start, axis=-1)


def map_columns(
    context: JobContext,
    dataset: Dataset,
    function: Callable[[ColumnBatch], np.ndarray],
    n_results: int,
    split_function: SplitFunction | None = None,
    column_bytes: int | np.ndarray = 0,
) -> np.ndarray | FileArray:
    """Transpose `dataset`, and apply `function` to its columns.

    Parameters
    ----------
    function : callable
        Returns an (n_results, n_columns) float64 array for a `ColumnBatch`. It must be picklable.
    n_results : int
        The number of values for each column.
    split_function : SplitFunction, optional
        Divides the rows of each group into two halves.
    column_bytes : int or (n_groups,) integer array
        The memory that `function` allocates for each column, besides what sorting needs.

    Returns
    -------
    An (n_results, n_groups, n_features) float64 array, which is in scratch space if it is too large for memory.
    """
    results = _ResultWriter(context, (n_results, dataset.n_groups, dataset.n_features))
    with context.memory.reserve(results.reserved_bytes):
        table = transpose_dataset(context, dataset, split_function)
        is_tiled = isinstance(table, ColumnTiles)
        tiles = table.tiles if isinstance(table, ColumnTiles) else []
        spilled_tiles = [tile for tile in tiles if isinstance(tile.data, str)]
        with context.memory.reserve(table.reserved_bytes), context.profile_phase("columns") as phase:
            # Histograms are in this process, and too little work remains to justify sending them to workers.
            budget = context.task_budget if is_tiled else context.local_budget
            column_bytes = _add_result_bytes(column_bytes, n_results)
            tasks = plan_column_tasks(budget, table.layout, dataset, column_bytes, len(spilled_tiles))
            needs_paging = any(task.n_bytes > budget.memory_bytes for task in tasks)
            directory = context.make_scratch_directory("pages") if needs_paging else ""
            paging_bytes = get_paged_task_bytes(budget) // _PAGING_THRESHOLD_DIVISOR
            reduction = Reduction.collect(
                partial(_run_task, function, table, budget.memory_bytes, directory, paging_bytes),
                work_bytes=get_max_task_bytes(budget, tasks),
                is_local=not is_tiled,
                is_checkpointed=is_tiled,
            )
            for round_tasks in results.split_into_rounds(tasks):
                row_counts = [task.count_rows(dataset) for task in round_tasks] if is_tiled else None
                results.write(round_tasks[0], np.concatenate(context.run(reduction, round_tasks, row_counts), axis=1))
            phase.bytes_read += sum(tile.n_rows for tile in spilled_tiles) * table.layout.value_bytes
        if spilled_tiles:
            discard_task_files(Path(str(spilled_tiles[0].data)).parent)
    if isinstance(results.array, np.ndarray):
        context.memory.retain(results.array.nbytes)
    return results.array


def estimate_column_resources(
    context: JobContext, dataset: Dataset, n_results: int, split: bool = False, column_bytes: int | np.ndarray = 0
) -> list[ResourceEstimate]:
    """Estimate the resources of the two stages of `map_columns`, with a `split_function` if `split`."""
    layout = ColumnLayout.from_dataset(dataset, np.equal if split else None)  # the function is never called
    result_bytes = FLOAT64_BYTES * n_results * dataset.n_groups * dataset.n_features
    round_bytes = _get_round_bytes(context, result_bytes)
    buffer_bytes = _RESULT_COPIES * round_bytes
    with context.memory.reserve(buffer_bytes):
        plan = TransposePlan.from_dataset(context, dataset, layout)
        transpose = plan.estimate_resources(dataset, layout)
        table_bytes = plan.histogram_bytes + transpose.reserved_bytes
        with context.memory.reserve(table_bytes):
            budget = context.local_budget if plan.histogram_bytes else context.task_budget
    n_spilled_tiles = transpose.scratch_bytes // max(plan.tile_bytes, 1)
    tasks = plan_column_tasks(budget, layout, dataset, _add_result_bytes(column_bytes, n_results), n_spilled_tiles)
    paged_bytes = sorted(int(task.n_bytes) for task in tasks if task.n_bytes > budget.memory_bytes)
    if context.executor.shares_memory:  # on workers, all of them may run at once
        paged_bytes = paged_bytes[-budget.n_jobs :]
    results_fit = round_bytes == result_bytes
    columns = ResourceEstimate(
        "columns",
        partial_read_bytes=transpose.scratch_bytes // max(plan.row_bytes, 1) * layout.value_bytes,
        scratch_bytes=0 if results_fit else result_bytes,
        extra_scratch_bytes=sum(paged_bytes),
        n_tasks=len(tasks),
        task_bytes=get_max_task_bytes(budget, tasks),
        reserved_bytes=buffer_bytes + table_bytes,
        retained_bytes=result_bytes if results_fit else 0,
        is_local=bool(plan.histogram_bytes),
    )
    return [transpose._replace(reserved_bytes=transpose.reserved_bytes + buffer_bytes), columns]


def _add_result_bytes(column_bytes: int | np.ndarray, n_results: int) -> int | np.ndarray:
    return column_bytes + _RESULT_COPIES * FLOAT64_BYTES * n_results


def _get_round_bytes(context: JobContext, result_bytes: int) -> int:
    return min(result_bytes, context.local_budget.memory_bytes // _RESULT_MEMORY_DIVISOR)


def _run_task(
    function: Callable[[ColumnBatch], np.ndarray],
    table: ColumnHistograms | ColumnTiles,
    memory_bytes: int,
    paging_directory: str,
    paging_bytes: int,
    task: ColumnTask,
) -> np.ndarray:
    raise_if_cancelled()
    layout = table.layout
    is_paged = task.n_bytes > memory_bytes
    with open_paged_allocator(paging_directory, paging_bytes) if is_paged else nullcontext(np.empty) as allocate:
        second_half = None
        if layout.split_function is not None:
            second_slots = slice(layout.n_groups + task.groups.start, layout.n_groups + task.groups.stop)
            second_half = table.read_columns(second_slots, task.dims, allocate)
        columns = table.read_columns(task.groups, task.dims, allocate)
        return function(ColumnBatch(task.groups, task.dims, columns, second_half))


class _ResultWriter:
    """Stores the results of consecutive columns. Tasks run in rounds whose results fit in memory."""

    def __init__(self, context: JobContext, shape: tuple[int, int, int]) -> None:
        self._n_results, n_groups, self._n_features = shape
        self._n_columns = n_groups * self._n_features
        result_bytes = FLOAT64_BYTES * math.prod(shape)
        self._round_bytes = _get_round_bytes(context, result_bytes)
        self.reserved_bytes = _RESULT_COPIES * self._round_bytes
        self.array: np.ndarray | FileArray
        if result_bytes == self._round_bytes:
            self.array = np.empty(shape)
        else:
            self.array = FileArray(context.scratch.make_path("results"), 0, shape, np.dtype(np.float64))
            open(self.array.path, "wb").close()

    def split_into_rounds(self, tasks: list[ColumnTask]) -> Iterator[list[ColumnTask]]:
        def get_round_index(task: ColumnTask) -> int:
            return FLOAT64_BYTES * self._n_results * self._get_first_column(task) // self._round_bytes

        for _, round_tasks in groupby(tasks, get_round_index):
            yield list(round_tasks)

    def write(self, first_task: ColumnTask, values: np.ndarray) -> None:
        """Store the (n_results, n_columns) `values` of the round that starts with `first_task`."""
        start = self._get_first_column(first_task)
        if isinstance(self.array, np.ndarray):
            self.array.reshape(-1, self._n_columns)[:, start : start + values.shape[1]] = values
            return
        with open(self.array.path, "r+b") as file:
            for result_index, row in enumerate(values):
                file.seek(FLOAT64_BYTES * (result_index * self._n_columns + start))
                file.write(row.tobytes())

    def _get_first_column(self, task: ColumnTask) -> int:
        return int(task.groups.start * self._n_features + task.dims.start)
