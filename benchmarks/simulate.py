"""The load that a fit of 10^10 x 128 rows puts on the client and the scheduler, and its projected time on a cluster.

The manifest, the estimator, its task graphs, the scheduler, the workers and the merges are real. The rows are
simulated: the store's segments are symbolic links to 16 real ones, and a task that reads one of those again replays
its first result. `write_linked_store` and `serve_workers` are the only benchmark code that uses lakm_scale's internals.
"""

import argparse
import asyncio
import gc
import itertools
import logging
import multiprocessing
import pickle
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import NamedTuple

import dask
import data
import psutil
from distributed import Client, Scheduler, SchedulerPlugin, Worker
from distributed.utils import nbytes
from file_io import fill_page_cache
from harness import LOOPBACK_OPTIONS, parse_count, print_table
from scale import convert_generated_rows
from timing import get_peak_bytes

import lakm_scale

FEATURE_COUNT = 128
REAL_ROW_COUNT = 2**24  # 16 segments of full size
STAGES = ["open", "plan", "sample", "search", "assign"]
# The sample reads each row's input index. The assignment also reads the point, and writes the label.
STORAGE_BYTES_PER_ROW = {"sample": 4, "assign": FEATURE_COUNT + 4 + 1}
SERVER_OPTIONS = LOOPBACK_OPTIONS | {"dashboard": False}
# A hundred profilers and monitors in one process would leave no CPU time for the tasks.
MONITORING_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "10s",
    "distributed.admin.tick.limit": "1h",
}
logging.getLogger("distributed").setLevel(logging.WARNING)


class Counters(NamedTuple):
    task_count: int
    graph_bytes: int
    client_cpu_seconds: float
    scheduler_cpu_seconds: float
    worker_cpu_seconds: float  # of all workers
    elapsed_seconds: float

    def subtract(self, other: Counters) -> Counters:
        return Counters(*(value - other_value for value, other_value in zip(self, other, strict=True)))


class Snapshot(NamedTuple):
    next_stage: str
    counters: Counters


class SimulatedCluster(NamedTuple):
    client: Client
    scheduler_process: psutil.Process
    worker_process: psutil.Process


class Simulation(NamedTuple):
    stages: dict[str, Counters]
    segment_cpu_seconds: dict[str, float]  # of one real segment, by stage
    client_peak_bytes: int
    scheduler_peak_bytes: int


def write_linked_store(real_store: Path, linked_store: Path, repeat_count: int) -> None:
    from lakm_scale.store.manifest import SEGMENTS_DIRECTORY, get_segment_path, read_manifest, write_manifest

    manifest = read_manifest(real_store)
    targets = [get_segment_path(real_store.resolve(), index, entry) for index, entry in enumerate(manifest.segments)]
    entries = [entry._replace(directory_name=None) for entry in manifest.segments] * repeat_count
    (linked_store / SEGMENTS_DIRECTORY).mkdir(parents=True)
    for index, (entry, target) in enumerate(zip(entries, targets * repeat_count, strict=True)):
        get_segment_path(linked_store, index, entry).symlink_to(target)
    counts = [count * repeat_count for count in manifest.label_counts]
    write_manifest(linked_store, replace(manifest, segments=entries, label_counts=counts))


class GraphCounter(SchedulerPlugin):
    """Counts the tasks and the serialized graph bytes that the scheduler receives."""

    name = "graph-counter"

    def __init__(self, scheduler: Scheduler) -> None:
        self.task_count = 0
        self.graph_bytes = 0
        handle_graph = scheduler.stream_handlers["update-graph"]

        async def count_and_handle_graph(expr_ser, **message):
            self.graph_bytes += sum(map(nbytes, expr_ser.frames))
            await handle_graph(expr_ser=expr_ser, **message)

        scheduler.stream_handlers["update-graph"] = count_and_handle_graph

    def update_graph(self, scheduler, *, tasks, **_) -> None:
        self.task_count += len(tasks)


def serve_scheduler(address_sender) -> None:
    async def run_scheduler() -> None:
        async with Scheduler(port=0, **SERVER_OPTIONS) as scheduler:
            scheduler.add_plugin(GraphCounter(scheduler))
            address_sender.send(scheduler.address)
            await scheduler.finished()

    asyncio.run(run_scheduler())


def serve_workers(address: str, worker_count: int, thread_count: int) -> None:
    """Run all workers in this process, each with its own threads and connections."""
    from lakm_scale.dataset import passes

    run_partition = passes._scan_partition
    cached_results = {}
    segment_cpu_seconds = defaultdict(list)
    lock = threading.Lock()

    @wraps(run_partition)  # so that it is pickled by name, like the function that it replaces
    def replay_partition(function, scan_options, partition):
        stage = "assign" if scan_options.window is None else "sample"
        key = (stage, partition.first_row % REAL_ROW_COUNT)
        with lock:
            if key not in cached_results:
                start_time = time.thread_time()
                cached_results[key] = pickle.dumps(run_partition(function, scan_options, partition))
                segment_cpu_seconds[stage].append(time.thread_time() - start_time)
        return pickle.loads(cached_results[key])

    async def run_workers() -> None:
        workers = await asyncio.gather(
            *(Worker(address, nthreads=thread_count, memory_limit=0, **SERVER_OPTIONS) for _ in range(worker_count))
        )
        for worker in workers:
            worker.segment_cpu_seconds = segment_cpu_seconds
        await asyncio.gather(*(worker.finished() for worker in workers))

    passes._scan_partition = replay_partition
    dask.config.set(MONITORING_CONFIG)
    gc.disable()  # each worker's collections would traverse the objects of all workers
    asyncio.run(run_workers())


@contextmanager
def start_simulated_cluster(worker_count: int, thread_count: int) -> Iterator[SimulatedCluster]:
    context = multiprocessing.get_context("spawn")
    address_receiver, address_sender = context.Pipe(duplex=False)
    scheduler_process = context.Process(target=serve_scheduler, args=(address_sender,), daemon=True)
    scheduler_process.start()
    address_sender.close()
    address = address_receiver.recv()
    worker_process = context.Process(target=serve_workers, args=(address, worker_count, thread_count), daemon=True)
    worker_process.start()
    try:
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(worker_count, timeout=120)
            yield SimulatedCluster(client, psutil.Process(scheduler_process.pid), psutil.Process(worker_process.pid))
    finally:
        for process in (worker_process, scheduler_process):
            process.kill()
            process.join()


def get_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def read_counters(cluster: SimulatedCluster) -> Counters:
    def read_graph_counter(dask_scheduler) -> dict:
        counter = dask_scheduler.plugins["graph-counter"]
        return {"task_count": counter.task_count, "graph_bytes": counter.graph_bytes}

    return Counters(
        client_cpu_seconds=get_cpu_seconds(psutil.Process()),
        scheduler_cpu_seconds=get_cpu_seconds(cluster.scheduler_process),
        worker_cpu_seconds=get_cpu_seconds(cluster.worker_process),
        **cluster.client.run_on_scheduler(read_graph_counter),
        elapsed_seconds=time.perf_counter(),
    )


def simulate_fit(linked_store: Path, real_store: Path, worker_count: int, thread_count: int) -> Simulation:
    # The sample repeats a few hundred rows. At the default `tol`, that causes a second pass that real rows do not need.
    options = {"tol": 0.5, "random_state": 0, "scratch_dir": linked_store.parent}
    lakm_scale.LearningAugmentedKMeans(**options, progress=False).fit(real_store)  # loads the kernels
    snapshots = []
    with start_simulated_cluster(worker_count, thread_count) as cluster:

        def start_stage(stage: str) -> None:
            snapshots.append(Snapshot(stage, read_counters(cluster)))

        def handle_progress(event) -> None:
            if not event.rows:
                start_stage(event.phase)
            elif event.phase == "sample" and event.rows == event.total_rows:
                start_stage("search")  # the client concatenates the sample, and finds centers on it

        start_stage("open")
        store = lakm_scale.open_store(linked_store)
        start_stage("plan")
        model = lakm_scale.LearningAugmentedKMeans(**options, client=cluster.client, progress=handle_progress)
        model.fit(store, labels_out=linked_store.with_suffix(".labels"))  # with checkpoints, as in `lakm fit`
        start_stage("end")
        worker_address = next(iter(cluster.client.nthreads()))
        replies = cluster.client.run(
            lambda dask_worker: dict(dask_worker.segment_cpu_seconds), workers=[worker_address]
        )
        scheduler_peak_bytes = get_peak_bytes(cluster.scheduler_process.pid)
    stage_names = [snapshot.next_stage for snapshot in snapshots[:-1]]
    if stage_names != STAGES:
        raise RuntimeError(
            f"The projection assumes the stages {STAGES}, but the fit ran {stage_names}:\n{model.report_}"
        )
    return Simulation(
        stages={
            start.next_stage: end.counters.subtract(start.counters) for start, end in itertools.pairwise(snapshots)
        },
        segment_cpu_seconds={stage: statistics.median(times) for stage, times in replies[worker_address].items()},
        client_peak_bytes=get_peak_bytes(),
        scheduler_peak_bytes=scheduler_peak_bytes,
    )


def print_measured_table(simulation: Simulation) -> None:
    client_gb = simulation.client_peak_bytes / 1e9
    scheduler_gb = simulation.scheduler_peak_bytes / 1e9
    print(f"Peak GB: client {client_gb:.2f}, scheduler {scheduler_gb:.2f}\n")
    rows = [
        [
            stage,
            f"{counters.task_count:,}",
            f"{counters.graph_bytes / 1e6:.2f}",
            f"{counters.client_cpu_seconds:.2f}",
            f"{counters.scheduler_cpu_seconds:.2f}",
            f"{counters.worker_cpu_seconds:.2f}",
            f"{counters.elapsed_seconds:.2f}",
        ]
        for stage, counters in simulation.stages.items()
    ]
    header = ["Measured", "Tasks", "Graph MB", "Client CPU, s", "Scheduler CPU, s", "All workers' CPU, s", "Elapsed, s"]
    print_table(header, rows)


def print_projected_table(
    simulation: Simulation, row_count: int, segment_count: int, arguments: argparse.Namespace
) -> None:
    rows = []
    total_seconds = 0.0
    for stage, counters in simulation.stages.items():
        segment_seconds = simulation.segment_cpu_seconds.get(stage, 0)
        overhead_seconds = (
            counters.client_cpu_seconds
            + counters.scheduler_cpu_seconds
            + counters.worker_cpu_seconds / arguments.workers
        )
        compute_seconds = segment_seconds * segment_count / (arguments.workers * arguments.threads)
        storage_bytes = STORAGE_BYTES_PER_ROW.get(stage, 0) * row_count
        storage_seconds = storage_bytes / (arguments.workers * arguments.gb_per_second * 1e9)
        projected_seconds = overhead_seconds + max(compute_seconds, storage_seconds)
        total_seconds += projected_seconds
        figures = [1000 * segment_seconds, overhead_seconds, compute_seconds, storage_seconds, projected_seconds]
        rows.append([stage, *(f"{figure:.1f}" for figure in figures)])
    title = (
        f"Projected: {arguments.workers} workers of {arguments.threads} threads and {arguments.gb_per_second:g} GB/s"
    )
    header = [title, "One real segment, ms", "Overhead, s", "Computing, s", "Storage, s", "Seconds"]
    print_table(header, [*rows, ["fit", "", "", "", "", f"{total_seconds:.1f}"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=parse_count, default=10**10)
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--threads", type=int, default=4, help="per worker")
    parser.add_argument(
        "--gb-per-second", type=float, default=1.0, help="read throughput per worker, for the projection"
    )
    arguments = parser.parse_args()
    if arguments.rows < 10**8:
        parser.error("--rows must be at least 1e8: a smaller fit draws a second sample, which is not simulated")
    write_store = partial(convert_generated_rows, REAL_ROW_COUNT, FEATURE_COUNT)
    real_store = data.build_once(f"generated-{REAL_ROW_COUNT}.zarr", write_store)
    fill_page_cache(real_store)
    repeat_count = round(arguments.rows / REAL_ROW_COUNT)
    with tempfile.TemporaryDirectory(prefix="simulate-", dir=data.DATA_DIRECTORY) as directory:
        linked_store = Path(directory, "linked.zarr")
        write_linked_store(real_store, linked_store, repeat_count)
        manifest_bytes = (linked_store / "zarr.json").stat().st_size
        segment_count = len(list((linked_store / "segments").iterdir()))
        simulation = simulate_fit(linked_store, real_store, arguments.workers, arguments.threads)
    row_count = repeat_count * REAL_ROW_COUNT
    print(f"{row_count:,} rows in {segment_count:,} segments, with a manifest of {manifest_bytes / 1e6:.1f} MB.")
    print_measured_table(simulation)
    print_projected_table(simulation, row_count, segment_count, arguments)


if __name__ == "__main__":
    main()
