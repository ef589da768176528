"""`Reduction`, the declaration of parallel work, and the types that describe its partitions."""

import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

from lakm_scale.dask_compat import GroupedGraph


@dataclass(frozen=True)
class Reduction[P, S]:
    """Map each partition (of type P) to a state (of type S), combine the states, and finalize the last one.

    States are combined along a fixed binary tree, so the result depends on neither the executor nor its worker count.
    The functions may run more than once. Unless the reduction `is_local`, they and the partitions must be picklable.

    Parameters
    ----------
    map_partition : callable
    combine : callable
        Takes the states of two adjacent ranges of partitions, left before right.
    finalize : callable, optional
        Converts the state of all partitions to the result, in the process that computed that state.
    state_bytes : int
        Size of one state.
    work_bytes : int
        Memory of one running task, excluding its states.
    combine_on_client : bool
        Set this if `combine` only concatenates, so that combining on workers would not reduce the bytes transferred.
    is_local : bool
        Run on threads of this process, regardless of the job's executor.
    is_checkpointed : bool
        Save expensive states in the job's checkpoint journal, if it has one, and restore those of an interrupted run.
    is_long_running : bool
        Each partition takes long enough to be a task of its own, and may use the functions of `long_tasks`.
    """

    map_partition: Callable[[P], S]
    combine: Callable[[S, S], S] = operator.add
    finalize: Callable[[S], Any] | None = None
    state_bytes: int = 0
    _: KW_ONLY
    work_bytes: int = 0
    combine_on_client: bool = False
    is_local: bool = False
    is_checkpointed: bool = False
    is_long_running: bool = False

    @staticmethod
    def collect[Q, R](function: Callable[[Q], R], **fields: Any) -> Reduction[Q, list[R]]:
        """Declare the reduction whose result is the list of `function(partition)`. `fields` are passed through."""
        return Reduction(partial(_call_as_list, function), combine_on_client=True, **fields)


def _call_as_list[P, R](function: Callable[[P], R], partition: P) -> list[R]:
    return [function(partition)]


class TaskProgress(NamedTuple):
    """How to measure the progress of a long-running reduction, whose partitions may have unknown lengths."""

    total_rows: int | None
    count_rows: Callable[[Any], int]  # of a completed partition; called only if its task ran in another process


class ArrayChunk(NamedTuple):
    """One partition of `DaskChunks`."""

    values: Any  # the computed chunk, of shape (n_rows, ...)
    first_row: int


class DaskChunks(Sequence[ArrayChunk]):
    """The chunks of a Dask array, as the partitions of a reduction.

    Indexing computes one chunk, so any executor can run it. `DaskExecutor` instead makes each task depend on its chunk,
    so that the values stay on the workers.

    Parameters
    ----------
    array : dask.array.Array of shape (n_samples, ...)
        Chunked along the first axis only, with known chunk sizes.
    """

    def __init__(self, array: Any) -> None:
        self._array = array
        self.row_counts: list[int] = list(array.chunks[0])
        self.first_rows = list(accumulate(self.row_counts[:-1], initial=0))
        self._graph: GroupedGraph | None = None
        self._graph_lock = threading.Lock()

    @cached_property
    def delayed_chunks(self) -> list[Any]:
        """One `dask.delayed.Delayed` for each chunk."""
        return list(self._array.to_delayed().flat)

    def __len__(self) -> int:
        return len(self.row_counts)

    def __getitem__(self, index: Any) -> Any:
        with self._graph_lock:
            self._graph = self._graph or GroupedGraph([[chunk] for chunk in self.delayed_chunks], "synchronous")
        (values,) = self._graph.compute_group(index)
        return ArrayChunk(values, self.first_rows[index])
