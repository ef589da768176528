"""The fixed merge tree, and its translation into a Dask graph."""

import pickle

from hypothesis import given
from hypothesis import strategies as st

from lakm_scale.execution.executors.base import RunOptions
from lakm_scale.execution.executors.dask_graph import build_dask_graph
from lakm_scale.execution.executors.dask_worker import TaskPayload, WorkerRequirements
from lakm_scale.execution.reduction_tree import ReductionTree, TreeMerger

PAYLOAD_BYTES = 10**6


def make_pair(left, right):
    return left, right


def combine_pairwise(states):
    """The oracle: combine adjacent pairs level by level, carrying an odd last state up."""
    while len(states) > 1:
        unpaired = states[-1:] if len(states) % 2 else []
        states = [*zip(states[::2], states[1::2], strict=False), *unpaired]
    return states[0]


def build_graph(partition_count, options, thread_count):
    payload = TaskPayload("token", WorkerRequirements("", {}, None, None), 0, bytes(PAYLOAD_BYTES))
    return build_dask_graph(payload, ReductionTree(int, range(partition_count), make_pair), options, thread_count)


@given(st.integers(1, 70), st.integers(1, 20), st.randoms())
def test_merger_result_is_independent_of_task_size_and_order(partition_count, max_task_length, random):
    tree = ReductionTree(int, range(partition_count), make_pair, finalize=repr)
    spans = list(tree.iter_task_spans(lambda start: max_task_length))
    random.shuffle(spans)
    merger = TreeMerger(tree)
    for span in spans:
        merger.add(span, tree.compute_subtree(span, {}))
    assert merger.get_result() == repr(combine_pairwise(list(range(partition_count))))


def test_dask_graph_of_many_partitions_has_few_small_tasks():
    graph = build_graph(10_000, RunOptions(state_bytes=20_000), thread_count=200)
    assert [index for span in graph.leaf_spans.values() for index in range(*span)] == list(range(10_000))
    assert len(graph.tasks) < 3000
    assert len(pickle.dumps(graph.tasks)) < PAYLOAD_BYTES + 200 * len(graph.tasks)


def test_dask_graph_batches_partitions_unless_long_running():
    assert len(build_graph(100, RunOptions(), thread_count=2).leaf_spans) < 30
    assert len(build_graph(100, RunOptions(is_long_running=True), thread_count=2).leaf_spans) == 100
