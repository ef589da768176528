"""Private clusters for tests, and functions that tests run on workers."""

import logging
import os
import resource
import signal
import time
from contextlib import closing, contextmanager

from distributed import Client, LocalCluster, WorkerPlugin

from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.reduction_tree import ReductionTree

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
TIMEOUT_SECONDS = 120
POLL_SECONDS = 0.01


@contextmanager
def start_cluster(directory, n_workers, **options):
    """Yield the client of a new cluster on loopback. `options` are passed to `LocalCluster`."""
    options = {"threads_per_worker": 1, "silence_logs": logging.CRITICAL} | LOOPBACK | options
    with (
        LocalCluster(n_workers=n_workers, local_directory=str(directory), **options) as cluster,
        closing(Client(cluster, set_as_default=False)) as client,
    ):
        yield client


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(POLL_SECONDS)


def map_on_executor(context, function, items, work_bytes=0):
    """Map `function` over `items` on the job's executor, as a pass with one row per item."""
    return context.run(Reduction.collect(function, work_bytes=work_bytes), items, [1] * len(items))


def count_concurrent_tasks(directory, item):
    """Return how many tasks are running, including this one."""
    marker = directory / str(item)
    marker.touch()
    time.sleep(0.03)
    task_count = len(os.listdir(directory))
    marker.unlink()
    return task_count


def run_until_cancelled(directory, item, timeout_seconds=TIMEOUT_SECONDS):
    """Keep a marker file in `directory` while running. A task that is never cancelled leaves the file "timeout"."""
    marker = directory / str(item)
    marker.touch()
    try:
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            raise_if_cancelled()
            time.sleep(POLL_SECONDS)
        (directory / "timeout").touch()
    finally:
        time.sleep(20 * POLL_SECONDS)  # so that a caller that does not wait for this task still finds the marker
        marker.unlink()


def fail_while_sibling_runs(directory, failing_item, item):
    """Raise a KeyError for `failing_item` once another task is running, and run the other items until cancelled."""
    if item == failing_item:
        wait_until(lambda: os.listdir(directory))
        raise KeyError("injected failure")
    run_until_cancelled(directory, item, timeout_seconds=10)


def limit_file_size(n_bytes):
    """Make writes beyond `n_bytes` in one file fail, as on a full disk."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, hard_limit))


def get_peak_rss_bytes():
    with open("/proc/self/status") as status:
        return 1024 * int(status.read().partition("VmHWM:")[2].split()[0])


class WorkerKillerPlugin(WorkerPlugin):
    """Kills one worker in the second half of each pass that has a trigger file of its name in `directory`."""

    def __init__(self, directory):
        self.directory = directory

    def setup(self, worker):
        compute_node = ReductionTree.compute_node

        def compute_node_or_kill_worker(tree, span, child_states):
            state = compute_node(tree, span, child_states)
            phase_name = worker.get_current_task()[0].rpartition("-")[0]
            trigger = self.directory / phase_name
            if 2 * span.stop > len(tree.partitions) and trigger.exists():
                try:
                    trigger.unlink()
                except FileNotFoundError:  # another worker consumed the trigger
                    return state
                os.kill(os.getpid(), signal.SIGKILL)
            return state

        ReductionTree.compute_node = compute_node_or_kill_worker
