"""The contract of `Executor`, checked on each implementation."""

import os
import signal
import threading
import time
from functools import partial

import dask.array as da
import numpy as np
import pytest
from support import clusters, fits

from lakm_scale import InputError, convert
from lakm_scale.execution.executors import registry
from lakm_scale.execution.executors.base import Executor, RunOptions
from lakm_scale.execution.executors.thread_executor import ThreadExecutor
from lakm_scale.execution.job import open_job
from lakm_scale.execution.long_tasks import release_task_slot, report_task_progress
from lakm_scale.execution.reduction import DaskChunks, Reduction, TaskProgress
from lakm_scale.execution.reduction_tree import ReductionTree


class SerialExecutor(Executor):
    """A complete executor, to show what adding one takes."""

    def __init__(self):
        self.partition_count = 0

    def run(self, tree, options):
        self.partition_count += len(tree.partitions)
        result = tree.compute_subtree(tree.root_span, {})
        options.on_done(tree.root_span)
        return result


@pytest.fixture
def serial_executor(monkeypatch):
    """The executor that `client="serial"` selects during the test."""
    executor = SerialExecutor()
    monkeypatch.setattr(registry, "_FACTORIES", list(registry._FACTORIES))
    registry.register_executor(registry.ExecutorFactory(lambda client: client == "serial", lambda *_: executor))
    return executor


@pytest.fixture
def events():
    return []


@pytest.fixture(params=["threads", "cluster", "serial"])
def context(request, events, serial_executor):
    client = request.getfixturevalue("client") if request.param == "cluster" else request.param
    with open_job(n_jobs=2, client=None if client == "threads" else client, progress=events.append) as context:
        yield context


parallel_executors = pytest.mark.parametrize("context", ["threads", "cluster"], indirect=True)


def test_registered_executor_runs_a_conversion_and_a_fit(serial_executor, tmp_path, small_partitions):
    points, predicted = fits.make_rows()
    store = convert(points, tmp_path / "store", labels=predicted, client="serial")
    serial_executor.partition_count = 0
    model = fits.make_model("auto", client="serial").fit(store, labels_out=tmp_path / "labels")
    fits.assert_identical(model, fits.make_model("auto").fit(store))
    assert serial_executor.partition_count >= fits.count_tasks(model) >= 2 * len(store.segments) > 20


def test_open_job_rejects_unknown_client():
    with pytest.raises(InputError, match=r"client must be a distributed\.Client.*got 3"), open_job(client=3):
        pass


@pytest.mark.parametrize("combine_on_client", [False, True])
@pytest.mark.parametrize(("partition_count", "expected"), [(1, "0"), (7, "(((0 1) (2 3)) ((4 5) 6))")])
def test_run_combines_along_fixed_tree_and_finalizes_once(
    partition_count, expected, combine_on_client, context, events
):
    reduction = Reduction(str, "({} {})".format, "<{}>".format, combine_on_client=combine_on_client)
    assert context.run(reduction, range(partition_count), [10] * partition_count) == f"<{expected}>"
    assert [event.rows for event in events] == list(range(0, 10 * partition_count + 1, 10))


def test_run_uses_this_process_if_local_or_memory_is_shared(context):
    def get_process_ids(**fields):
        return set(context.run(Reduction.collect(lambda _: os.getpid(), **fields), range(4)))

    assert get_process_ids(is_local=True) == {os.getpid()}
    assert (os.getpid() in get_process_ids()) == context.executor.shares_memory


@pytest.mark.parametrize("chunks", [(4, 1, 5), (10,)])
def test_run_over_dask_chunks_passes_values_and_first_rows(chunks, context, events):
    array = da.from_array(10 * np.arange(10), (chunks,))
    reduction = Reduction(lambda chunk: list(enumerate(chunk.values.tolist(), chunk.first_row)), finalize=dict)
    assert context.run(reduction, DaskChunks(array)) == {row: 10 * row for row in range(10)}
    assert (events[-1].rows, events[-1].total_rows) == (10, 10)


def test_long_tasks_report_each_row_once(context, events):
    def process_rows(row_count):
        for _ in range(row_count):
            report_task_progress(1)
        release_task_slot()
        return row_count

    reduction = Reduction(process_rows, finalize=str, is_long_running=True)
    assert context.run(reduction, [3, 5, 4], TaskProgress(None, int)) == "12"
    assert (events[-1].rows, events[-1].total_rows) == (12, None)
    assert len(events) == 1 + (12 if context.executor.shares_memory else 3)


def test_long_tasks_on_threads_raise_error_of_first_invalid_partition():
    started = []
    second_has_failed = threading.Event()

    def process_partition(index):
        started.append(index)
        if index == 0:
            assert second_has_failed.wait(clusters.TIMEOUT_SECONDS)
            time.sleep(0.05)
            report_task_progress(1)  # must not be cancelled by the later error
        second_has_failed.set()
        raise InputError(f"partition {index}")

    with open_job(n_jobs=2) as context, pytest.raises(InputError, match="partition 0"):
        context.run(Reduction(process_partition, is_long_running=True), range(6), TaskProgress(6, int))
    assert sorted(started) == [0, 1]


@parallel_executors
@pytest.mark.parametrize("failing_item", [0, 1])  # on threads, one fails on the caller's thread and one in the pool
def test_failed_task_stops_running_siblings_before_error_is_raised(failing_item, context, tmp_path):
    with pytest.raises(KeyError, match="injected failure"):
        clusters.map_on_executor(context, partial(clusters.fail_while_sibling_runs, tmp_path, failing_item), range(2))
    assert os.listdir(tmp_path) == []  # a running sibling leaves its marker, and an uncancelled one leaves "timeout"


@parallel_executors
def test_keyboard_interrupt_stops_running_tasks_before_it_is_raised(context, tmp_path):
    def send_interrupt():
        clusters.wait_until(lambda: len(os.listdir(tmp_path)) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore SIGINT
    threading.Thread(target=send_interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            clusters.map_on_executor(context, partial(clusters.run_until_cancelled, tmp_path), range(8))
        assert not os.listdir(tmp_path)
        assert clusters.map_on_executor(context, abs, [-1, -2]) == [1, 2]
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_thread_executor_respects_max_concurrency():
    thread_ids = set()

    def record_thread(item):
        thread_ids.add(threading.get_ident())
        time.sleep(0.005)
        return [item]

    executor = ThreadExecutor(4)
    result = executor.run(ReductionTree(record_thread, range(40), list.__add__), RunOptions(max_concurrency=3))
    executor.close()
    assert result == list(range(40))
    assert 1 < len(thread_ids) <= 3
