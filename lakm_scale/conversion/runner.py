"""Run the tasks of a conversion on the executor of a job."""

import copy
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, Self

import numpy as np

from lakm_scale.conversion.job import ConversionJob, ConversionTask
from lakm_scale.conversion.shard_groups import ShardGroup
from lakm_scale.conversion.tasks import EMPTY_RESULT, ConversionResult, SubmitFsync, convert_segment, run_task
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.long_tasks import release_task_slot
from lakm_scale.execution.reduction import ArrayChunk, DaskChunks, Reduction, TaskProgress
from lakm_scale.formats.casting import cast_points
from lakm_scale.formats.chunked.dask_arrays import require_dense_chunk
from lakm_scale.formats.reader import RowBatch
from lakm_scale.limits import ResourceBudget
from lakm_scale.pairing.keys import count_total_rows

_FSYNC_THREAD_COUNT = 16  # they only wait, and the disk serves concurrent requests with one flush
_MIN_THREADS_PER_STREAM = 2  # so that decoding and writing overlap


class DaskPoints(NamedTuple):
    """Points that workers compute. Each segment is a task that depends on the chunks of its rows."""

    array: Any  # a Dask array with known chunk sizes
    may_round: bool  # the user asked for the dtype of the store


def run_conversion(
    context: JobContext, job: ConversionJob, on_workers: bool, dask_points: DaskPoints | None = None
) -> ConversionResult:
    """Write the segments and checkpoints of `job`. They are synced on return if `job.durable`.

    Parameters
    ----------
    context : JobContext
    job : ConversionJob
    on_workers : bool
        Whether the tasks run on the workers of a cluster, rather than on the threads of this process.
    dask_points : DaskPoints, optional
        Supplies the rows in place of the one reader of `job`.
    """
    total_rows = count_total_rows(job.readers)
    if total_rows == 0:
        return EMPTY_RESULT
    with context.profile_phase("convert"), _FsyncPool() as fsync_pool:
        partitions: Any
        convert_partition: Callable[[Any], ConversionResult]
        if dask_points is None:
            partitions = job.plan_tasks()
            progress = TaskProgress(total_rows, job.count_completed_rows)
            stream_count = sum(task.rows is None for task in partitions)
            thread_count = 1 if on_workers else _select_stream_threads(job.batch_bytes, stream_count, context.budget)
            # A stream holds one batch for each thread that writes, and one that it is reading.
            task_bytes = job.batch_bytes * (thread_count + 1 if stream_count else 1)
            # Threads share one pool, so that none of them waits for the disk.
            convert_partition = partial(_convert_task, job, thread_count, None if on_workers else fsync_pool.submit)
        else:
            partitions = DaskChunks(dask_points.array[:total_rows].rechunk((job.batch_rows, -1)))
            progress = None
            task_bytes = job.batch_bytes
            job_without_graph = copy.replace(job, groups=[ShardGroup(0, [job.readers[0].make_empty_reader()])])
            convert_partition = partial(_convert_chunk, job_without_graph, dask_points.may_round)
        reduction = Reduction(
            convert_partition,
            ConversionResult.merge,
            work_bytes=task_bytes,
            combine_on_client=True,
            is_local=not on_workers,
            is_long_running=True,
        )
        return context.run(reduction, partitions, progress)


def _select_stream_threads(batch_bytes: int, stream_count: int, budget: ResourceBudget) -> int:
    """Return the number of threads that decode and write for each stream, so that several streams run concurrently."""
    if not stream_count:
        return 1
    thread_count = budget.get_thread_count(batch_bytes, batch_bytes)
    batch_capacity = budget.memory_bytes // batch_bytes
    concurrent_streams = min(stream_count, thread_count, batch_capacity // (_MIN_THREADS_PER_STREAM + 1))
    if concurrent_streams <= 1:
        return thread_count
    threads_by_cores = max(_MIN_THREADS_PER_STREAM, thread_count // concurrent_streams)
    return min(threads_by_cores, batch_capacity // concurrent_streams - 1)


def _convert_task(
    job: ConversionJob, thread_count: int, submit_fsync: SubmitFsync | None, task: ConversionTask
) -> ConversionResult:
    """Without `submit_fsync` the task ends once its segments are synced, but its worker starts the next meanwhile."""
    if submit_fsync is not None:
        return run_task(job, task, submit_fsync, thread_count)
    with _FsyncPool() as fsync_pool:
        result = run_task(job, task, fsync_pool.submit, thread_count)
        if job.durable:
            release_task_slot()
    return result


def _convert_chunk(job: ConversionJob, may_round: bool, chunk: ArrayChunk) -> ConversionResult:
    """The task keeps its slot while it syncs. Otherwise computed chunks would accumulate on the worker."""
    (reader,) = job.readers
    points = cast_points(require_dense_chunk(chunk.values), reader.dtype, may_round, reader.name, chunk.first_row)
    task = ConversionTask(range(1), chunk.first_row, range(chunk.first_row, chunk.first_row + len(points)))
    return convert_segment(job, task, partial(RowBatch, np.ascontiguousarray(points)), lambda function: function())


class _FsyncPool:
    """Threads that sync finished segments in the background. Leaving the context waits for all of them."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_FSYNC_THREAD_COUNT)
        self._futures: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[[], None]) -> None:
        """Start `function`, and raise the error of any earlier one: the system reports a failed write only once."""
        with self._lock:
            self._futures.append(self._executor.submit(function))
            while self._futures and self._futures[0].done():
                self._futures.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._executor.shutdown()
        if error is None:
            for future in self._futures:
                future.result()
