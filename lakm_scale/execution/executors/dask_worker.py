"""The code that runs on Dask workers. The scheduler imports this module too, so its imports must stay small."""

import asyncio
import pickle
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import lakm_scale
from lakm_scale.dask_compat import get_worker_memory_limit, get_worker_thread_count, make_scheduler_cancellation_check
from lakm_scale.errors import InputError
from lakm_scale.execution.cancellation import TaskCancelledError, cancellation_scope, raise_if_cancelled
from lakm_scale.execution.executors.shared_arrays import unpickle_content
from lakm_scale.execution.executors.tls_errors import isolate_tls_errors
from lakm_scale.execution.long_tasks import task_slot_scope
from lakm_scale.execution.reduction import ArrayChunk
from lakm_scale.execution.reduction_tree import Span
from lakm_scale.limits import ResourceBudget

_CANCEL_POLL_SECONDS = 0.005
_MAX_CANCELLED_TOKENS = 256  # a token matters only while tasks of its run are in transit

_active_payloads: weakref.WeakSet[TaskPayload] = weakref.WeakSet()
_cancelled_tokens: deque[str] = deque(maxlen=_MAX_CANCELLED_TOKENS)  # for tasks that arrive after their cancellation
_cancellation_lock = threading.Lock()  # guards both collections


class WorkerRequirements(NamedTuple):
    """What a job requires of each worker, including those that join later."""

    version: str
    access_probes: dict[str, bytes]  # by path or URL, a pickled function that tests whether it is accessible
    memory_limit: int | None  # bytes
    n_jobs: int | None

    def check_version(self, address: str, version: str | None) -> None:
        """Raise an InputError if the `version` of the worker at `address` (None if not installed) differs."""
        if version != self.version:
            installed = "no lakm_scale" if version is None else f"lakm_scale {version}"
            raise InputError(
                f"Worker {address} has {installed}, but the client has {self.version}. "
                "Install the same version on both."
            )

    def get_worker_budget(self, dask_worker: Any) -> ResourceBudget:
        """Check the requirements on a worker and return its budget. `Client.run` fills `dask_worker` by name."""
        isolate_tls_errors()
        address = dask_worker.address
        self.check_version(address, lakm_scale.__version__)
        for path, probe in self.access_probes.items():
            try:
                is_accessible = pickle.loads(probe)()
            except (InputError, ImportError, OSError) as error:
                raise InputError(f"Worker {address} cannot reach {path}: {error}") from None
            if not is_accessible:
                raise InputError(
                    f"Worker {address} cannot see {path}. The input, the output and scratch_dir "
                    "(--scratch-dir) must be on storage that the client and all workers mount at the same path."
                )
        worker_bytes = get_worker_memory_limit(dask_worker)
        worker_threads = get_worker_thread_count(dask_worker)
        return ResourceBudget.for_worker(address, worker_bytes, worker_threads, self.memory_limit, self.n_jobs)


class _LoadedPayload(NamedTuple):
    content: Any
    task_slots: threading.Semaphore
    buffer_pool: Any  # this reference keeps the read buffers allocated until the worker drops the payload


class TaskPayload:
    """A pickled reduction tree or function. Each worker receives it once, and the scheduler never unpickles it.

    Parameters
    ----------
    token : str
        Unique identifier of the run.
    requirements : WorkerRequirements
    task_bytes : int
        Peak memory of one task, which limits how many run concurrently on a worker.
    pickled_content : bytes
    array_digests : sequence of str
        The shared arrays that `pickled_content` refers to, in the order in which each task receives them.
    """

    def __init__(
        self,
        token: str,
        requirements: WorkerRequirements,
        task_bytes: int,
        pickled_content: bytes,
        array_digests: Sequence[str] = (),
    ) -> None:
        self.token = token
        self.array_digests = array_digests
        self.cancel_event = threading.Event()
        self.running_thread_ids: set[int] = set()
        self._requirements = requirements
        self._task_bytes = task_bytes
        self._pickled_content = pickled_content
        self._loaded: _LoadedPayload | None = None
        self._load_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return TaskPayload, (
            self.token,
            self._requirements,
            self._task_bytes,
            self._pickled_content,
            self.array_digests,
        )

    def __sizeof__(self) -> int:
        return len(self._pickled_content)

    @contextmanager
    def acquire_worker_slot(self, shared_arrays: Sequence[Any]) -> Iterator[Any]:
        """Wait until one more task fits in the worker's budget, and yield the unpickled content."""
        from distributed import Reschedule, get_worker

        worker = get_worker()
        # A killed client cannot call `cancel_tasks`, but the scheduler cancels its tasks.
        is_cancelled_by_scheduler = make_scheduler_cancellation_check(worker)
        self.running_thread_ids.add(threading.get_ident())
        try:
            with _cancellation_lock:
                _active_payloads.add(self)
                if self.token in _cancelled_tokens:
                    self.cancel_event.set()
            loaded = self._load(worker, shared_arrays)
            with (
                ExitStack() as slot,
                task_slot_scope(partial(_release_slot, slot)),
                cancellation_scope(lambda: self.cancel_event.is_set() or is_cancelled_by_scheduler()),
            ):
                slot.enter_context(loaded.task_slots)
                yield loaded.content
        except TaskCancelledError:
            if self.cancel_event.is_set():
                raise
            raise Reschedule from None  # the scheduler may have requested the task again in the meantime
        finally:
            self.running_thread_ids.discard(threading.get_ident())

    def _load(self, worker: Any, shared_arrays: Sequence[Any]) -> _LoadedPayload:
        from lakm_scale.io.direct_io import get_buffer_pool

        with self._load_lock:
            if self._loaded is None:
                slot_count = self._requirements.get_worker_budget(worker).get_thread_count(self._task_bytes)
                arrays_by_digest = dict(zip(self.array_digests, shared_arrays, strict=True))
                content = unpickle_content(self._pickled_content, arrays_by_digest)
                self._loaded = _LoadedPayload(content, threading.Semaphore(slot_count), get_buffer_pool())
            return self._loaded


def _release_slot(slot: ExitStack) -> None:
    from distributed import secede

    slot.close()
    secede()


@dataclass
class NodeResult:
    """The state of a node, in transit between workers. Dask would traverse a bare list or tuple to serialize it."""

    span: Span
    state: Any


def run_node(start: int, stop: int, payload: TaskPayload, *inputs: Any) -> NodeResult:
    """Compute the node `Span(start, stop)` of the tree in `payload`.

    `inputs` are the shared arrays of `payload`, followed by the `NodeResult` of each descendant that is reused.
    """
    span = Span(start, stop)
    array_count = len(payload.array_digests)
    descendants = inputs[array_count:]
    with payload.acquire_worker_slot(inputs[:array_count]) as tree:
        return NodeResult(span, tree.compute_subtree(span, {node.span: node.state for node in descendants}))


def run_array_chunk(payload: TaskPayload, values: Any, first_row: int, shared_arrays: Sequence[Any]) -> Any:
    """Apply the function in `payload` to one chunk of a Dask array."""
    with payload.acquire_worker_slot(shared_arrays) as map_partition:
        raise_if_cancelled()
        return map_partition(ArrayChunk(values, first_row))


def hold_array(array: Any) -> Any:
    """Return `array`. Unlike scattered data, the result of this task is recomputed if its workers die."""
    return array


async def cancel_tasks(token: str) -> None:
    """Cancel this worker's tasks of the run `token` and wait until they stop. Dask cannot stop a running task."""
    with _cancellation_lock:
        _cancelled_tokens.append(token)
        payloads = [payload for payload in _active_payloads if payload.token == token]
    for payload in payloads:
        payload.cancel_event.set()
    while any(payload.running_thread_ids for payload in payloads):
        await asyncio.sleep(_CANCEL_POLL_SECONDS)
