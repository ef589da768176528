"""Jobs on a real cluster: their results, the data that reaches the client, and the checks and limits of workers."""

import operator
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed.comm import tcp
from support import clusters, fits

from lakm_scale import InputError, LearningAugmentedKMeans, convert, suspects
from lakm_scale.execution.executors import dask_executor
from lakm_scale.execution.job import open_job
from lakm_scale.io.locations import copy_files, list_file_sizes, resolve_location
from lakm_scale.io.storage.local import _compute_sample_checksum

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("name", fits.MODELS)
def test_cluster_results_equal_thread_results(name, client, tmp_path):
    points, predicted = fits.make_rows()
    store = convert(points, tmp_path / "store", labels=predicted, memory_limit="3MB")
    assert len(store.segments) > 4
    weights = 0.1 + np.arange(len(points)) % 3
    thread_model = fits.make_model(name).fit(store, None, weights)
    cluster_model = fits.make_model(name, client=client).fit(store, None, weights)
    fits.assert_identical(cluster_model, thread_model)
    if name in ("auto", "euclidean auto", "manhattan auto", "thresholded", "k-center"):
        assert cluster_model.score(store) == thread_model.score(store)
        np.testing.assert_array_equal(cluster_model.predict(store), thread_model.predict(store))
        distances = cluster_model.transform(store).compute(scheduler=client)
        np.testing.assert_array_equal(distances, thread_model.transform(points))


@slow
@pytest.mark.parametrize("input_type", ["dask", "unknown chunks", "files"])
def test_workers_read_points_labels_and_weights(input_type, client, tmp_path, small_partitions):
    points, predicted = fits.make_rows(6000)
    labels = np.array(["a", "b", None], object)[predicted]
    weights = np.arange(6000) % 4
    inputs = [da.from_array(points, (1100, 4)), da.from_array(labels, 700), da.from_array(weights, 2500)]
    if input_type == "unknown chunks":
        inputs = [array[da.ones(6000, dtype=bool, chunks=900)] for array in inputs]
    if input_type == "files":
        pd.DataFrame({"label": labels, "w": weights}).to_csv(tmp_path / "y.csv", index=False)
        np.save(tmp_path / "x.npy", points)
        inputs = [tmp_path / "x.npy", f"{tmp_path}/y.csv#label", f"{tmp_path}/y.csv#w"]
    expected = fits.make_model("mean").fit(points, labels, weights)
    fits.assert_identical(fits.make_model("mean", client=client).fit(*inputs), expected)


class TrafficMeter:
    """Records the network bytes received and the files opened by this process, which runs client and scheduler."""

    def __init__(self):
        self.opened_paths = set()
        self._is_recording = False
        sys.addaudithook(self._record_open)  # an audit hook cannot be removed

    def _record_open(self, event, arguments):
        # The version of an input file includes a sample of at most 64 KiB, whatever its size.
        if self._is_recording and event == "open" and sys._getframe(1).f_code is not _compute_sample_checksum.__code__:
            self.opened_paths.add(str(arguments[0]))

    def measure_received_bytes(self, function):
        from_frames = tcp.from_frames
        message_sizes = []

        def count_and_deserialize(frames, *arguments, **options):
            message_sizes.append(sum(memoryview(frame).nbytes for frame in frames))
            return from_frames(frames, *arguments, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tcp, "from_frames", count_and_deserialize)
            patch.setattr(self, "_is_recording", True)
            function()
        return sum(message_sizes)


@pytest.fixture(scope="module")
def traffic_meter():
    return TrafficMeter()


@pytest.fixture(scope="module")
def input_directories(tmp_path_factory):
    """Two directories with a store, a label file and a weight file. The second has 2**20 more rows."""
    directories = []
    for n_rows in (2**19, 3 * 2**19):
        directory = tmp_path_factory.mktemp("rows")
        points, predicted = fits.make_rows(n_rows, n_features=4)
        frame = pd.DataFrame(points).add_prefix("x").assign(id=np.arange(n_rows) * 7, label=predicted)
        convert(frame, directory / "store", id_column="id", label_column="label")
        frame[["label"]].to_parquet(directory / "y.parquet")
        np.save(directory / "w.npy", np.ones(n_rows))
        directories.append(directory)
    return directories


def run_job(job_name, directory, client):
    store = directory / "store"
    match job_name:
        case "files":
            model = fits.make_model("auto", client=client)
            model.fit(store, directory / "y.parquet", directory / "w.npy", labels_out=directory / "labels")
        case "dask":
            n_rows = (directory / "w.npy").stat().st_size // 8
            rng = da.random.default_rng(0)
            points = rng.random((n_rows, 4), chunks=(n_rows // 4, 4))
            fits.make_model("auto", client=client).fit(points, rng.integers(3, size=n_rows, chunks=n_rows // 4))
        case "suspects":
            suspects(store, client=client)
        case _:
            fits.make_model(job_name, client=client).fit(store)


@slow
@pytest.mark.parametrize(
    "job_name", ["auto", "fast-filtering", "det", "euclidean auto", "thresholded", "files", "dask", "suspects"]
)
def test_client_receives_only_a_sample_of_rows(job_name, input_directories, traffic_meter, client):
    traffic_meter.opened_paths.clear()
    small_input_bytes, large_input_bytes = (
        traffic_meter.measure_received_bytes(partial(run_job, job_name, directory, client))
        for directory in input_directories
    )
    assert small_input_bytes > 10**5  # the sample
    assert large_input_bytes - small_input_bytes < 2**20  # one byte for each additional row
    # The client opens staged labels only to sync them, and bare directory names only to delete them.
    read_paths = [path for path in traffic_meter.opened_paths if "/" in path and ".partial/" not in path]
    assert not [path for path in read_paths if path.rpartition("/")[2].startswith(("c.", "y.", "codes-", "weights-"))]


@pytest.fixture(scope="module")
def multithreaded_client(tmp_path_factory):
    """The client of one worker with four threads and 1 GB."""
    directory = tmp_path_factory.mktemp("worker")
    with clusters.start_cluster(directory, 1, threads_per_worker=4, memory_limit="1GB") as client:
        yield client


@slow
@pytest.mark.parametrize(
    ("memory_limit", "n_jobs", "task_bytes", "max_tasks"),
    [(None, None, 1, 4), (None, 2, 1, 2), ("250MB", None, 10**8, 2), (None, None, 10**8, 3), ("9GB", 9, 3 * 10**8, 1)],
)
def test_worker_concurrency_follows_budget(memory_limit, n_jobs, task_bytes, max_tasks, multithreaded_client, tmp_path):
    count_tasks = partial(clusters.count_concurrent_tasks, tmp_path)
    with open_job(memory_limit, n_jobs, multithreaded_client) as context:
        task_counts = clusters.map_on_executor(context, count_tasks, range(24), task_bytes)
    assert max_tasks // 2 < max(task_counts) <= max_tasks


@slow
def test_task_larger_than_worker_memory_is_rejected(multithreaded_client):
    with open_job(client=multithreaded_client) as context, pytest.raises(InputError, match="Give each worker at least"):
        clusters.map_on_executor(context, operator.neg, [1], work_bytes=10**9)
    plan = fits.make_model("auto", client=multithreaded_client).plan(*fits.make_rows())
    assert 0 < plan["worker_memory_bytes"] < 10**8


@slow
def test_workers_never_import_scikit_learn(multithreaded_client, tmp_path):
    client = multithreaded_client
    points, predicted = fits.make_rows()
    store = convert(points, tmp_path / "store", labels=predicted)
    for name in ("auto", "det", "manhattan auto", "thresholded"):
        fits.make_model(name, client=client).fit(store).transform(store).compute(scheduler=client)
    fits.make_model("mean", metric="cosine").fit(store).transform(store).compute(scheduler=client)
    suspects(store, client=client)
    assert not any(client.run(lambda: "sklearn" in sys.modules).values())


def test_worker_version_mismatch_is_rejected_before_any_pass(client, monkeypatch):
    events = []
    monkeypatch.setattr(dask_executor, "__version__", "99.0")
    with pytest.raises(InputError, match=r"the client has 99\.0"):
        LearningAugmentedKMeans(client=client, progress=events.append).fit(np.eye(20))
    assert not events


def test_path_invisible_to_workers_is_named(client, tmp_path):
    with open_job(client=client) as context, pytest.raises(InputError, match=r"cannot see .*missing"):
        context.require_worker_access(tmp_path, tmp_path / "missing")


@slow
def test_job_waits_for_adaptive_cluster_to_start_first_worker(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dask_executor, "NO_WORKER_WARNING_SECONDS", 0.05)
    points, predicted = fits.make_rows()
    with clusters.start_cluster(tmp_path, 0) as client, ThreadPoolExecutor(1) as pool:
        future = pool.submit(fits.make_model("mean", client=client.cluster).fit, points, predicted)
        clusters.wait_until(lambda: "no workers yet" in caplog.text)
        client.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=10**4)
        model = future.result(clusters.TIMEOUT_SECONDS)
        fits.assert_identical(model, fits.make_model("mean").fit(points, predicted))


@slow
def test_job_warns_after_losing_all_workers_and_finishes_on_new_one(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(dask_executor, "NO_WORKER_WARNING_SECONDS", 0.05)
    with (
        clusters.start_cluster(tmp_path, 1) as client,
        open_job(client=client) as context,
        ThreadPoolExecutor(1) as pool,
    ):
        context.require_worker_access(tmp_path)
        client.cluster.scale(0)
        clusters.wait_until(lambda: not client.nthreads())
        future = pool.submit(clusters.map_on_executor, context, abs, [-1, -2])
        try:
            clusters.wait_until(lambda: "lost all its workers" in caplog.text)
        finally:
            client.cluster.scale(1)
        assert future.result(clusters.TIMEOUT_SECONDS) == [1, 2]


@slow
def test_worker_that_joins_later_checks_its_version(tmp_path):
    with clusters.start_cluster(tmp_path, 1) as client, open_job(client=client) as context:
        context.require_worker_access(tmp_path)
        [first_address] = client.nthreads()
        client.cluster.scale(2)
        client.wait_for_workers(2)
        [new_address] = set(client.nthreads()) - {first_address}
        client.run(exec, "import lakm_scale; lakm_scale.__version__ = '0.0.1'", {}, workers=[new_address])
        with pytest.raises(InputError, match=r"has lakm_scale 0\.0\.1"):
            clusters.map_on_executor(context, time.sleep, [0.05] * 40)


@slow
def test_s3_store_requires_valid_credentials_on_workers(client, bucket, s3_options, tmp_path):
    points, predicted = fits.make_rows(3000)
    store = convert(points, tmp_path / "store", labels=predicted)
    copy_files(store.location, bucket / "store", list_file_sizes(store.location))
    model = fits.make_model("auto", client=client)
    model.fit(f"{bucket}/store", labels_out=f"{bucket}/labels", storage_options=s3_options)
    fits.assert_identical(model, fits.make_model("auto").fit(store))
    location = resolve_location(f"{bucket}/store/zarr.json", s3_options | {"secret": "not-the-secret"})
    with open_job(client=client) as context, pytest.raises(InputError, match=r"cannot reach s3://"):
        context.require_worker_access(location)


@slow
def test_workers_with_one_gigabyte_process_four_without_pausing(tmp_path):
    block_rows = 2**15
    block_count = 2**8
    points, predicted = fits.make_rows(block_rows, n_features=128)
    path = tmp_path / "x.fbin"
    with open(path, "wb") as file:
        file.write(np.array([block_count * block_rows, 128], "<u4"))
        for _ in range(block_count):
            file.write(points)
    np.save(tmp_path / "y.npy", np.tile(predicted.astype(np.int8), block_count))
    try:
        with clusters.start_cluster(tmp_path, 2, threads_per_worker=2, memory_limit="1GB") as client:
            addresses = set(client.nthreads())
            model = fits.make_model("auto", client=client, scratch_dir=tmp_path).fit(path, tmp_path / "y.npy")
            assert model.report_["bytes_read"] > 4 * 10**9
            np.testing.assert_array_equal(model.labels_[-block_rows:], model.set_params(client=None).predict(points))
            peak_bytes = client.run(clusters.get_peak_rss_bytes)
            assert set(peak_bytes) == addresses  # no worker was restarted
            assert max(peak_bytes.values()) < 0.8 * 10**9  # the threshold at which Dask pauses a worker
    finally:
        path.unlink()
