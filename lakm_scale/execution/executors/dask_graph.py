"""Translate a reduction tree into a Dask graph."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lakm_scale.dask_compat import make_data_node, make_task
from lakm_scale.execution.executors.base import RunOptions
from lakm_scale.execution.executors.dask_worker import TaskPayload, run_node
from lakm_scale.execution.reduction_tree import ReductionTree, Span, split_span
from lakm_scale.limits import MIB

_MAX_TASK_PARTITIONS = 8  # unless the scheduler needs longer tasks to keep up
_THREADS_PER_TASK_PARTITION = 24  # the scheduler keeps about this many threads busy with single-partition tasks
_SMALL_STATE_BYTES = MIB
_SMALL_STATE_FAN_IN = 8  # states that one task combines, if they are at most _SMALL_STATE_BYTES each


class DaskGraph(NamedTuple):
    """The tasks of one reduction."""

    tasks: dict[Hashable, Any]
    leaf_spans: dict[Hashable, Span]  # by key, for the tasks that map partitions
    root_key: Hashable | None  # None if the client combines the states of the leaf tasks


def build_dask_graph(
    payload: TaskPayload, tree: ReductionTree, options: RunOptions, thread_count: int, array_futures: Sequence[Any] = ()
) -> DaskGraph:
    """Build the graph that computes `tree`. Each task is a node of the tree, so task sizes cannot change the result.

    Parameters
    ----------
    payload : TaskPayload
        The pickled `tree`, on which every task depends.
    tree : ReductionTree
    options : RunOptions
    thread_count : int
        Total threads of the cluster.
    array_futures : sequence of distributed.Future
        The shared arrays of `payload`, on which every task depends too.
    """
    payload_key = f"graph-{payload.token}"
    tasks: dict[Hashable, Any] = {payload_key: make_data_node(payload_key, payload)}
    tasks.update((future.key, future) for future in array_futures)
    shared_keys = list(tasks)
    leaf_keys: dict[Span, Hashable] = {}
    for span in _select_leaf_spans(tree, options, thread_count):
        key = (f"{options.name}-{payload.token}", span.start)
        tasks[key] = make_task(key, run_node, (span.start, span.stop), shared_keys, is_data_producer=True)
        leaf_keys[span] = key
    fan_in = _SMALL_STATE_FAN_IN if options.state_bytes <= _SMALL_STATE_BYTES else 2

    def add_combine_tasks(span: Span) -> list[Hashable]:
        """Return the keys whose states together cover `span`."""
        if span in leaf_keys:
            return [leaf_keys[span]]
        input_keys = [key for child in split_span(span) for key in add_combine_tasks(child)]
        if len(input_keys) < fan_in and span != tree.root_span:
            return input_keys
        key = (f"merge-{payload.token}", len(tasks))
        tasks[key] = make_task(key, run_node, (span.start, span.stop), [*shared_keys, *input_keys])
        return [key]

    root_key = None if options.combine_on_client else add_combine_tasks(tree.root_span)[0]
    return DaskGraph(tasks, {key: span for span, key in leaf_keys.items()}, root_key)


def _select_leaf_spans(tree: ReductionTree, options: RunOptions, thread_count: int) -> list[Span]:
    """Batch partitions into tasks that get shorter toward the end, so that the workers finish together."""
    if options.is_long_running:  # batching would save nothing, and leave workers idle at the end
        return list(tree.iter_task_spans(lambda start: 1))
    partition_count = len(tree.partitions)
    target_task_count = 2 * max(thread_count, 1)  # for the remaining partitions: one running and one queued per thread
    min_length = min(thread_count // _THREADS_PER_TASK_PARTITION, partition_count // target_task_count)

    def get_max_length(start: int) -> int:
        return max(min_length, min(_MAX_TASK_PARTITIONS, (partition_count - start) // target_task_count))

    return list(tree.iter_task_spans(get_max_length))
