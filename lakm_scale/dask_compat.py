"""The only module that uses private or undocumented APIs of Dask and distributed.

Each function falls back to documented behavior if its API is missing. Dask is imported on first use, so a release that
removes one of these APIs cannot break the import of this package.
"""

import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

_MIN_SHARING_GROUPS = 3  # a task that fewer groups use is recomputed, which multiplies its cost by a constant
_MAX_RETAINED_BYTES = 2**26  # of all results that a `GroupedGraph` keeps
_SMALL_RESULT_BYTES = 2**14  # always kept, since a shuffle's barrier is valid only together with its file store


class _TaskSpec(NamedTuple):
    """The graph node classes of `dask.task_spec`."""

    task: Any
    reference: Any
    data_node: Any
    has_producer_flag: bool  # whether `Task` accepts `_data_producer`


@cache
def _load_task_spec() -> _TaskSpec | None:
    try:
        from dask.task_spec import DataNode, Task, TaskRef
    except ImportError:
        return None
    return _TaskSpec(Task, TaskRef, DataNode, "_data_producer" in inspect.signature(Task.__init__).parameters)


def make_task(
    key: Hashable,
    function: Callable[..., Any],
    arguments: Sequence[Any] = (),
    dependencies: Sequence[Hashable] = (),
    *,
    is_data_producer: bool = False,
) -> Any:
    """Build the graph entry that calls `function(*arguments, *dependency_values)`. The fallback is a tuple task.

    Parameters
    ----------
    key : hashable
        The key under which the caller stores the entry.
    function : callable
    arguments : sequence
        Literal values, which Dask does not search for keys.
    dependencies : sequence of hashable
        Keys of other entries.
    is_data_producer : bool
        Keep the task in the scheduler's queue until any worker is free, instead of assigning it to the workers that
        hold its dependencies. This is only a scheduling hint.
    """
    spec = _load_task_spec()
    if spec is None:
        return (partial(function, *arguments), *dependencies)
    hints = {"_data_producer": True} if is_data_producer and spec.has_producer_flag else {}
    return spec.task(key, function, *arguments, *map(spec.reference, dependencies), **hints)


def make_data_node(key: Hashable, value: Any) -> Any:
    """Build the graph entry that holds the literal `value` under `key`."""
    spec = _load_task_spec()
    return (partial(_get_literal, value),) if spec is None else spec.data_node(key, value)


def _get_literal(value: Any) -> Any:
    return value


def get_meta(collection: Any) -> Any:
    """Return an empty in-memory array, frame or series of the type and dtypes of a Dask collection's blocks.

    Returns None for any other object. The fallback computes an empty slice of the collection.
    """
    if not hasattr(type(collection), "to_delayed"):
        return None
    meta = getattr(collection, "_meta", None)
    if meta is not None:
        return meta
    if hasattr(collection, "numblocks"):
        first_block = collection.blocks[(0,) * collection.ndim].compute()
        return first_block[(slice(0),) * collection.ndim]
    return collection.head(0)


class GroupedGraph:
    """Computes groups of the delayed blocks of one Dask collection separately. Several threads may use it.

    Each group is submitted with only its own tasks. A step that many groups share, such as the mean in `x - x.mean(0)`,
    is computed once and kept if it is small. The fallback, `dask.compute`, repeats it and traverses the entire graph.

    Parameters
    ----------
    groups : sequence of list of dask.delayed.Delayed
    scheduler : str, optional
        As in `dask.compute`.
    """

    def __init__(self, groups: Sequence[list[Any]], scheduler: str | None = None) -> None:
        self._groups = groups
        self._scheduler = scheduler
        self._get: Any = None
        self._retained: dict[Hashable, _RetainedResult] = {}
        self._lock = threading.Lock()
        try:
            from dask.base import get_scheduler
            from dask.optimization import cull
        except ImportError:
            return
        self._get = get_scheduler(scheduler=scheduler, collections=groups[0])
        keys = [[block.key for block in group] for group in groups]
        self._graph, self._dependencies = cull(dict(groups[0][0].dask), [key for group in keys for key in group])
        # The shuffles of a distributed scheduler keep state that lasts for one submission only.
        is_local = getattr(self._get, "__module__", "").startswith("dask.")
        self._shared_steps = _find_shared_steps(self._dependencies, keys) if is_local else {}

    def compute_group(self, index: int) -> Sequence[Any]:
        """Return the values of the blocks of group `index`. Groups are cheapest in ascending order."""
        if self._get is None:
            import dask

            return dask.compute(*self._groups[index], scheduler=self._scheduler)
        keys = [block.key for block in self._groups[index]]
        with self._lock:
            self._retained = {key: result for key, result in self._retained.items() if result.last_group >= index}
            missing = [key for key in self._cull(keys) if key in self._shared_steps and key not in self._retained]
            # One level at a time, or the inputs of a first reduction would stay in memory until the next one.
            for level in sorted({self._shared_steps[key].level for key in missing}):
                self._retain([key for key in missing if self._shared_steps[key].level == level], index)
            graph = self._cull(keys)
        return self._get(graph, keys)

    def _cull(self, keys: Iterable[Hashable]) -> dict[Hashable, Any]:
        """Return the graph of `keys`, in which each retained result replaces its task and that task's inputs."""
        graph = {}
        pending_keys = list(keys)
        while pending_keys:
            key = pending_keys.pop()
            if key in graph:
                continue
            if key in self._retained and (values := self._retained[key].values):
                graph[key] = make_data_node(key, values[0])
            else:
                graph[key] = self._graph[key]
                pending_keys += self._dependencies[key]
        return graph

    def _retain(self, keys: list[Hashable], group_index: int) -> None:
        """Compute `keys`, and keep the results that fit. A task drops each larger one as soon as it exists."""
        free_bytes = _MAX_RETAINED_BYTES - sum(result.n_bytes for result in self._retained.values())
        max_bytes = max(free_bytes // len(keys), _SMALL_RESULT_BYTES)
        graph = self._cull(keys)
        filter_keys = [("retain-if-small", index) for index in range(len(keys))]
        for key, filter_key in zip(keys, filter_keys, strict=True):
            last_group = max(self._shared_steps[key].last_group, group_index)
            graph[filter_key] = make_task(filter_key, partial(_retain_if_small, max_bytes, last_group), (), [key])
        self._retained.update(zip(keys, self._get(graph, filter_keys), strict=True))


class _SharedStep(NamedTuple):
    level: int  # above that of every shared step that it depends on
    last_group: int  # the last one that depends on it


class _RetainedResult(NamedTuple):
    values: list[Any]  # the result, or nothing if it is too large
    n_bytes: int
    last_group: int


def _retain_if_small(max_bytes: int, last_group: int, value: Any) -> _RetainedResult:
    from dask.sizeof import sizeof

    n_bytes = sizeof(value)
    return _RetainedResult([value], n_bytes, last_group) if n_bytes <= max_bytes else _RetainedResult([], 0, last_group)


def _find_shared_steps(
    dependencies: dict[Hashable, list[Hashable]], keys_by_group: list[list[Hashable]]
) -> dict[Hashable, _SharedStep]:
    """Return the tasks that `_MIN_SHARING_GROUPS` groups use by paths that pass through no other such task."""
    order = list(TopologicalSorter(dependencies).static_order())
    users: dict[Hashable, set[int]] = {key: set() for key in order}
    last_groups = dict.fromkeys(order, 0)
    for index, keys in enumerate(keys_by_group):
        for key in keys:
            users[key].add(index)
            last_groups[key] = index
    for key in reversed(order):
        for dependency in dependencies[key]:
            last_groups[dependency] = max(last_groups[dependency], last_groups[key])
            if len(users[key]) < _MIN_SHARING_GROUPS:
                users[dependency] |= users[key]
    shared_keys = {key for key in order if len(users[key]) >= _MIN_SHARING_GROUPS}
    levels: dict[Hashable, int] = {}
    for key in order:
        levels[key] = max((levels[dependency] for dependency in dependencies[key]), default=0) + (key in shared_keys)
    return {key: _SharedStep(levels[key], last_groups[key]) for key in shared_keys}


def compute_delayed_groups(groups: Iterable[list[Any]]) -> Iterator[Any]:
    """Yield the values of the delayed blocks of one Dask collection, computing one group of blocks at a time."""
    groups = list(groups)
    if groups:
        graph = GroupedGraph(groups)
        for index in range(len(groups)):
            yield from graph.compute_group(index)


def get_cpu_count() -> int:
    """Return the number of usable cores. The fallback respects the CPU affinity, but not a container's CPU quota."""
    try:
        from dask.system import CPU_COUNT
    except ImportError:
        return os.process_cpu_count() or 1
    return int(CPU_COUNT)


def get_worker_memory_limit(worker: Any) -> int | None:
    """Return the memory limit of a `distributed.Worker` in bytes, or None if it has none or it is unknown."""
    return getattr(getattr(worker, "memory_manager", None), "memory_limit", None) or None


def get_worker_thread_count(worker: Any) -> int:
    """Return the thread count of a `distributed.Worker`. The fallback is the core count, which is Dask's default."""
    return getattr(getattr(worker, "state", None), "nthreads", None) or get_cpu_count()


def make_scheduler_cancellation_check(worker: Any) -> Callable[[], bool]:
    """Return a function that tests whether the scheduler has cancelled the task that runs on the calling thread.

    The fallback always returns False, so the running tasks of a killed client run to completion.
    """
    try:
        task = worker.state.tasks[worker.get_current_task()]
    except AttributeError, KeyError:
        return lambda: False
    return lambda: getattr(task, "state", None) == "cancelled"
