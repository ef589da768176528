"""The distance from every row to every center, as a NumPy array or a lazy Dask array."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.dask_compat import make_data_node, make_task
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES, Partition, ScanOptions
from lakm_scale.dataset.passes import advise_pass_memory, get_scan_options
from lakm_scale.execution.context import JobContext
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.kernels.distances.pairwise import PairwiseDistances
from lakm_scale.limits import MIB

type DistanceFactory = Callable[[np.ndarray], PairwiseDistances]  # takes the centers; must be picklable
_MAX_CHUNK_BYTES = 128 * MIB  # Dask's default chunk size


class _GraphState(NamedTuple):
    """What every task of the Dask graph depends on."""

    fill_distances: Callable[[Partition, slice, np.ndarray], None]
    check_inputs: Callable[[], None]
    scratch: ScratchSpace  # kept alive by the graph, because a streamed input was converted into it


def compute_distance_matrix(
    context: JobContext, dataset: Dataset, make_distances: DistanceFactory, centers: np.ndarray, lazy: bool
) -> Any:
    """Compute the distance from each row of `dataset` to each center.

    Parameters
    ----------
    make_distances : DistanceFactory
        Defines the distance.
    centers : (n_centers, n_features) float64 array
    lazy : bool
        Return a Dask array, which takes ownership of the job's scratch space, instead of a NumPy array.

    Returns
    -------
    An (n_rows, n_centers) float64 array in input order. Skipped rows are NaN.
    """
    fill_distances = partial(_fill_distances, make_distances, centers, get_scan_options(context, dataset))
    if lazy:
        state = _GraphState(fill_distances, context.input_checks.run, context.scratch.release())
        return _build_dask_array(dataset, len(centers), state)
    distances = np.empty((dataset.n_rows, len(centers)))

    def fill_partition(partition: Partition) -> None:
        fill_distances(partition, slice(None), distances[partition.first_row : partition.first_row + partition.n_rows])

    with advise_pass_memory(context, dataset):
        context.map(fill_partition, dataset.partitions, dataset.task_bytes)
    return distances


def _build_dask_array(dataset: Dataset, n_centers: int, state: _GraphState) -> Any:
    import dask.array

    row_counts = tuple(partition.n_rows for partition in dataset.partitions)
    chunk_columns = max(1, _MAX_CHUNK_BYTES // (FLOAT64_BYTES * max(row_counts)))
    column_slices = [
        slice(start, min(start + chunk_columns, n_centers)) for start in range(0, n_centers, chunk_columns)
    ]
    name = f"transform-{uuid.uuid4().hex}"
    state_key = f"function-{uuid.uuid4().hex}"
    graph: dict[Any, Any] = {state_key: make_data_node(state_key, state)}
    for row_index, partition in enumerate(dataset.partitions):
        for column_index, columns in enumerate(column_slices):
            key = (name, row_index, column_index)
            graph[key] = make_task(key, _compute_chunk, arguments=(partition, columns), dependencies=(state_key,))
    column_counts = tuple(columns.stop - columns.start for columns in column_slices)
    return dask.array.Array(graph, name, (row_counts, column_counts), meta=np.empty((0, 0)))


def _compute_chunk(partition: Partition, columns: slice, state: _GraphState) -> np.ndarray:
    chunk = np.empty((partition.n_rows, columns.stop - columns.start))
    state.fill_distances(partition, columns, chunk)
    state.check_inputs()
    return chunk


def _fill_distances(
    make_distances: DistanceFactory,
    centers: np.ndarray,
    scan_options: ScanOptions,
    partition: Partition,
    columns: slice,
    out: np.ndarray,
) -> None:
    if scan_options.skip_invalid:
        out[:] = np.nan
    distances = make_distances(centers[columns])
    for block in BlockIterator(partition, scan_options):
        distances.write(block.points, out, block.positions)
