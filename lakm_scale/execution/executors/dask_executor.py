"""Run reductions on a `distributed` cluster."""

import logging
import os
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker, as_completed
from distributed.comm import CommClosedError

from lakm_scale import __version__
from lakm_scale.errors import LakmError
from lakm_scale.execution.executors.base import Executor, RunOptions
from lakm_scale.execution.executors.dask_graph import build_dask_graph
from lakm_scale.execution.executors.dask_worker import (
    TaskPayload,
    WorkerRequirements,
    cancel_tasks,
    hold_array,
    run_array_chunk,
)
from lakm_scale.execution.executors.shared_arrays import pickle_content
from lakm_scale.execution.executors.tls_errors import isolate_tls_errors
from lakm_scale.execution.reduction import DaskChunks
from lakm_scale.execution.reduction_tree import ReductionTree, Span, TreeMerger
from lakm_scale.limits import ResourceBudget

NO_WORKER_WARNING_SECONDS = 5
_CANCEL_TIMEOUT_SECONDS = 30  # a task stops within one block, so only a hung worker reaches this
# The payload and the shared arrays may be large, but each is sent only once.
_NO_LARGE_GRAPH_WARNING = {"distributed.admin.large-graph-warning-threshold": 2**62}
_logger = logging.getLogger("lakm_scale")


class _Submission(NamedTuple):
    """The payload of one run, and the futures to cancel if the run fails."""

    payload: TaskPayload
    futures: dict[Hashable, Future]
    array_futures: list[Future]  # the shared arrays of the payload, which outlive the run


class DaskExecutor(Executor):
    """Runs tasks on the workers of a `distributed` cluster.

    Parameters
    ----------
    client : distributed.Client, cluster or str
        For a cluster object or a scheduler address, the executor opens its own client, which `close` closes.
    memory_limit : int, optional
        Bytes per worker. By default it follows from the worker's own limit.
    n_jobs : int, optional
        Threads per worker. By default all of the worker's threads.
    """

    shares_memory = False

    def __init__(self, client: Any, memory_limit: int | None = None, n_jobs: int | None = None) -> None:
        isolate_tls_errors()
        self._owns_client = not isinstance(client, Client)
        self._client = Client(client, set_as_default=False) if self._owns_client else client
        self._requirements = WorkerRequirements(__version__, {}, memory_limit, n_jobs)
        self._worker_budgets: list[ResourceBudget] = []  # empty until the workers have been checked
        self._array_futures: dict[str, Future] = {}  # by digest, for the latest run that had shared arrays

    @property
    def dask_scheduler(self) -> Any:
        return self._client

    def get_worker_budget(self) -> ResourceBudget:
        """Return the budget of the worker with the least memory per thread."""
        if not self._worker_budgets:
            self._refresh_worker_budgets()
        return min(self._worker_budgets, key=lambda budget: budget.memory_bytes // budget.n_jobs)

    def check_workers(self, access_probes: Mapping[str, Callable[[], bool]]) -> None:
        """Check the current workers. Workers that join later check themselves before their first task."""
        known_probes = self._requirements.access_probes
        new_probes = {
            name: cloudpickle.dumps(probe) for name, probe in access_probes.items() if name not in known_probes
        }
        if new_probes or not self._worker_budgets:
            self._requirements = self._requirements._replace(access_probes=known_probes | new_probes)
            self._refresh_worker_budgets()

    def run(self, tree: ReductionTree, options: RunOptions) -> Any:
        if isinstance(tree.partitions, DaskChunks):
            return self._run_on_array_chunks(tree, tree.partitions, options)
        thread_count = sum(self._client.nthreads().values())
        merger = TreeMerger(tree)
        with self._open_submission(tree, options.task_bytes) as (payload, futures, array_futures):
            graph = build_dask_graph(payload, tree, options, thread_count, array_futures)
            keys = list(graph.leaf_spans)
            if graph.root_key is not None and graph.root_key not in graph.leaf_spans:
                keys.append(graph.root_key)
            with dask.config.set(_NO_LARGE_GRAPH_WARNING):
                futures.update(zip(keys, self._client.get(graph.tasks, keys, sync=False), strict=True))
            for batch in self._iter_completed_batches([futures[key] for key in graph.leaf_spans]):
                if graph.root_key is None:
                    for node in self._client.gather(batch):
                        merger.add(node.span, node.state)
                for future in batch:
                    options.on_done(graph.leaf_spans[future.key])
                    if future.key != graph.root_key:  # so that the worker frees the state once it is combined
                        futures.pop(future.key).release()
            return merger.get_result() if graph.root_key is None else futures[graph.root_key].result().state

    def close(self) -> None:
        self._array_futures = {}
        if self._owns_client:
            self._client.close()

    def _run_on_array_chunks(self, tree: ReductionTree, chunks: DaskChunks, options: RunOptions) -> Any:
        """Map each chunk on the worker that computes it, and combine the states on the client."""
        with self._open_submission(tree.map_partition, options.task_bytes) as (payload, futures, array_futures):
            delayed_payload = dask.delayed(payload, name=f"function-{payload.token}")
            run_delayed = partial(dask.delayed(run_array_chunk, pure=False), shared_arrays=array_futures)
            calls = map(partial(run_delayed, delayed_payload), chunks.delayed_chunks, chunks.first_rows, strict=True)
            futures.update((future.key, future) for future in self._client.compute(list(calls)))
            spans = {key: Span(index, index + 1) for index, key in enumerate(futures)}
            for batch in self._iter_completed_batches(list(futures.values())):
                for future in batch:
                    options.on_done(spans[future.key])
            states = self._client.gather(list(futures.values()))
        merger = TreeMerger(tree)
        for span, state in zip(spans.values(), states, strict=True):
            merger.add(span, tree.finalize_if_root(span, state))
        return merger.get_result()

    def _refresh_worker_budgets(self) -> None:
        """Check each worker against the requirements and record its budget, waiting for a worker if there is none."""

        def get_installed_version() -> str | None:  # nested, so that it is pickled by value and needs no package
            import importlib

            try:
                return str(importlib.import_module("lakm_scale").__version__)
            except ImportError:
                return None

        while True:
            if not self._worker_budgets:
                for address, version in self._run_on_each_worker(get_installed_version).items():
                    self._requirements.check_version(address, version)
            self._worker_budgets = list(self._run_on_each_worker(self._requirements.get_worker_budget).values())
            if self._worker_budgets:
                return
            self._wait_for_worker()

    def _run_on_each_worker(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the results by worker address, omitting workers that disconnect during the call."""
        replies = self._client.run(function, on_error="return")
        for reply in replies.values():
            if isinstance(reply, Exception) and not isinstance(reply, OSError):
                raise reply
        return {address: reply for address, reply in replies.items() if not isinstance(reply, OSError)}

    def _wait_for_worker(self) -> None:
        """Submit a trivial task, since an adaptive cluster starts a worker only when a task is pending."""
        future = self._client.submit(os.getpid, pure=False)
        try:
            future.result(NO_WORKER_WARNING_SECONDS)
        except TimeoutError:
            _logger.warning("The cluster has no workers yet. Waiting for the first; press Ctrl-C to cancel.")
            future.result()
        finally:
            future.release()

    def _iter_completed_batches(self, futures: list[Future]) -> Iterator[list[Future]]:
        """Yield batches of futures as they complete. Raises the error of the first future that fails."""
        for batch in as_completed(futures, loop=self._client.loop).batches():
            for future in batch:
                if future.status != "finished":
                    future.result()
            yield batch

    def _share_arrays(self, arrays: dict[str, Any], token: str) -> list[Future]:
        """Return a future for each of `arrays`, uploading only those whose digest the cluster does not hold."""
        if not arrays:
            return []
        # Dropping the previous futures first frees their arrays before the new ones arrive.
        self._array_futures = {digest: future for digest, future in self._array_futures.items() if digest in arrays}
        with dask.config.set(_NO_LARGE_GRAPH_WARNING):
            for index, (digest, array) in enumerate(arrays.items()):
                if digest not in self._array_futures:
                    self._array_futures[digest] = self._client.submit(hold_array, array, key=f"array-{token}{index}")
        return [self._array_futures[digest] for digest in arrays]

    @contextmanager
    def _open_submission(self, content: Any, task_bytes: int) -> Iterator[_Submission]:
        """Pickle `content` for the workers. On failure, cancel the submitted tasks and wait until they have stopped."""
        # A random token in every key keeps the cluster from reusing a result that predates a change of an input file.
        token = uuid.uuid4().hex
        data, arrays = pickle_content(content)
        payload = TaskPayload(token, self._requirements, task_bytes, data, list(arrays))
        futures: dict[Hashable, Future] = {}
        run_ended = threading.Event()
        threading.Thread(target=self._warn_if_workers_are_lost, args=[run_ended], daemon=True).start()
        try:
            yield _Submission(payload, futures, self._share_arrays(arrays, token))
        except BaseException as error:
            with suppress(Exception):  # the connection itself may have failed
                self._client.cancel(list(futures.values()))
                self._client.run(
                    cancel_tasks, payload.token, on_error="ignore", callback_timeout=_CANCEL_TIMEOUT_SECONDS
                )
            if isinstance(error, KilledWorker):
                raise LakmError(
                    f"Workers died repeatedly. They may have run out of memory, or lack lakm_scale {__version__}: "
                    f"see their logs. {error}"
                ) from None
            if isinstance(error, CancelledError | CommClosedError):
                raise LakmError(f"The scheduler cancelled this job or disconnected. Run it again. {error}") from None
            raise
        finally:
            run_ended.set()
            for future in futures.values():
                future.release()

    def _warn_if_workers_are_lost(self, run_ended: threading.Event) -> None:
        """Dask keeps tasks pending without any message after the last worker has left."""
        with suppress(Exception):  # the run itself reports a lost connection
            while not run_ended.wait(NO_WORKER_WARNING_SECONDS):
                if not self._client.nthreads():
                    _logger.warning("The cluster has lost all its workers. Waiting for one; press Ctrl-C to cancel.")
                    return
