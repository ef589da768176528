"""Conversion on a real cluster writes the same store as conversion on threads."""

import errno
import gzip
import os
import pickle
import signal

import dask.array
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from support.stores import assert_store_contains, encode_bin, encode_vecs, read_file_tree

from lakm_scale import InputError, append, convert, regroup

pytestmark = pytest.mark.slow
RNG = np.random.default_rng(0)
POINTS = RNG.integers(256, size=(6000, 16), dtype=np.uint8)
LABELS = RNG.integers(5, size=6000)
TEXT_LABELS = np.array(["a", "bb", "", "é", "d"])[LABELS]
SMALL_BUDGET = {"memory_limit": 480_000}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "base.u8bin").write_bytes(encode_bin(POINTS))
    np.save(directory / "labels.npy", LABELS)
    pd.DataFrame({"label": TEXT_LABELS, "id": range(6000)}).to_csv(directory / "words.csv", index=False)
    zarr.create_array(directory / "base.zarr", data=POINTS, chunks=(350, 5))
    with h5py.File(directory / "base.h5", "w") as file:
        file.create_dataset("train", data=POINTS, chunks=(100, 16), compression="gzip")
    for shard, rows in enumerate([slice(0, 2500), slice(2500, 2501), slice(2501, 6000)]):
        (directory / f"part{shard}.bvecs.gz").write_bytes(gzip.compress(encode_vecs(POINTS[rows]), 1))
        np.save(directory / f"part{shard}.npy", LABELS[rows])
        table = pd.DataFrame(POINTS[rows] / 2, columns=[*"abcdefghijklmnop"]).assign(label=TEXT_LABELS[rows])
        table.to_parquet(directory / f"part{shard}.parquet")
        table.assign(id=[f"r{row}" for row in range(6000)[rows]]).to_csv(directory / f"part{shard}.csv", index=False)
    return directory


@pytest.mark.parametrize(
    ("source", "options", "labels"),
    [
        ("base.u8bin", {"labels": "labels.npy"}, LABELS),
        ("base.u8bin", {"labels": "words.csv"}, TEXT_LABELS),
        ("base.u8bin", {"labels": LABELS, "max_rows": 4000}, LABELS[:4000]),
        ("base.zarr", {"labels": TEXT_LABELS.astype(object)}, TEXT_LABELS),
        ("base.h5", {"labels": dask.array.from_array(LABELS, 700)}, LABELS),
        ("base.u8bin", {"labels": dask.array.from_array(TEXT_LABELS, 700)}, TEXT_LABELS),
        ("part*.bvecs.gz", {"labels": "part*.npy"}, LABELS),
        ("part*.bvecs.gz", {"labels": "labels.npy", "max_rows": 2501}, LABELS[:2501]),
        ("part*.parquet", {"label_column": "label"}, TEXT_LABELS),
        ("part*.csv", {"label_column": "label", "id_column": "id"}, TEXT_LABELS),
    ],
)
def test_files_give_same_store_on_every_executor(
    input_directory, tmp_path, client, monkeypatch, source, options, labels
):
    monkeypatch.chdir(input_directory)
    serial = convert(source, tmp_path / "serial", **options, **SMALL_BUDGET, n_jobs=1)
    points = POINTS[: len(labels)] / 2 if "label_column" in options else POINTS[: len(labels)]
    expected_labels = [None if label == "" else label for label in labels]
    assert_store_contains(serial, points, expected_labels, serial.ids() if serial.has_ids else None)
    expected = read_file_tree(serial.path)
    assert read_file_tree(convert(source, tmp_path / "threads", **options, **SMALL_BUDGET, n_jobs=3).path) == expected
    monkeypatch.setattr("lakm_scale.conversion.tasks.write_segment", None)  # only in the client's process
    assert (
        read_file_tree(convert(source, tmp_path / "workers", **options, **SMALL_BUDGET, client=client).path) == expected
    )


def test_dask_arrays_are_computed_and_written_by_the_workers(root, client, monkeypatch):
    client_pid = os.getpid()

    def assert_on_worker(block):
        assert os.getpid() != client_pid
        return block

    def make_worker_array(values, chunks):
        return dask.array.from_array(values, chunks).map_blocks(assert_on_worker, meta=values[:0])

    points = make_worker_array(POINTS.astype("i8"), (700, 5))
    labels = make_worker_array(LABELS, 1100)
    store = convert(points, root / "workers", labels=labels, dtype="uint8", client=client, **SMALL_BUDGET)
    expected = convert(POINTS, root / "threads", labels=LABELS, **SMALL_BUDGET)
    assert [read_file_tree(segment.path) for segment in store.segments] == [
        read_file_tree(segment.path) for segment in expected.segments
    ]
    assert_store_contains(store, POINTS, LABELS)


def test_append_and_regroup_on_workers_keep_all_rows(root, input_directory, client):
    options = {"client": client, **SMALL_BUDGET}
    store = append(
        input_directory / "base.u8bin",
        convert(input_directory / "base.u8bin", root / "out", **options),
        allow_duplicates=True,
        **options,
    )
    labels = ["a", "b", "c"] * 4000
    assert_store_contains(regroup(store, labels, **options), np.tile(POINTS, (2, 1)), labels)


def test_task_graph_contains_no_rows_or_labels(tmp_path, client, monkeypatch):
    (tmp_path / "base.u8bin").write_bytes(encode_bin(np.tile(POINTS, (20, 1))))
    sizes = []
    submit_graph = client.get

    def record_graph_size(graph, *arguments, **options):
        sizes.append(len(pickle.dumps(graph)))
        return submit_graph(graph, *arguments, **options)

    monkeypatch.setattr(client, "get", record_graph_size)
    store = convert(
        tmp_path / "base.u8bin", tmp_path / "out", labels=np.tile(LABELS, 20), client=client, memory_limit="5MB"
    )
    assert len(store.segments) == 8 and 0 < sum(sizes) < 10_000


def test_in_memory_array_is_converted_on_client(tmp_path, client, caplog):
    assert_store_contains(convert(POINTS, tmp_path / "out", labels=LABELS, client=client), POINTS, LABELS)
    assert "this process converts it" in caplog.text


def test_invalid_input_on_a_worker_leaves_no_files(root, tmp_path, client):
    points = POINTS.astype("f2")
    points[1600] = np.nan
    np.save(tmp_path / "invalid.npy", points)
    with pytest.raises(InputError, match="row 1,600 holds NaN"):
        convert(tmp_path / "invalid.npy", root / "out", client=client, **SMALL_BUDGET)
    assert not read_file_tree(root)


def test_worker_continues_during_fsync_and_reports_its_failure(input_directory, tmp_path, client):
    def install_failing_fsync(staging_directory):
        import time

        from lakm_scale.conversion import job

        def fail_fsync(path):
            deadline = time.monotonic() + 30
            while (
                len(list(staging_directory.glob("job-*/0-*/run_starts"))) < 3
            ):  # more segments than the cluster has threads
                assert time.monotonic() < deadline
                time.sleep(0.01)
            raise OSError(errno.ENOSPC, "full")

        job.fsync_tree = fail_fsync

    def restore_fsync():
        from lakm_scale.conversion import job
        from lakm_scale.io import locations

        job.fsync_tree = locations.fsync_tree

    client.run(install_failing_fsync, tmp_path / ".out.partial")
    try:
        with pytest.raises(InputError, match="no space to write"):
            convert(input_directory / "base.u8bin", tmp_path / "out", client=client, **SMALL_BUDGET)
    finally:
        client.run(restore_fsync)
    assert not (tmp_path / "out").exists()


def test_unsuitable_workers_are_refused_before_writing(input_directory, tmp_path, client, monkeypatch):
    with open(input_directory / "base.u8bin") as file:
        private_path = f"/proc/self/fd/{os.dup2(file.fileno(), 987)}"  # names a file only in this process
    try:
        with pytest.raises(InputError, match=f"cannot see {private_path}"):
            convert(private_path, tmp_path / "out", format="u8bin", client=client)
    finally:
        os.close(987)
    monkeypatch.setattr("lakm_scale.execution.executors.dask_executor.__version__", "9.9")
    with pytest.raises(InputError, match=r"but the client has 9\.9"):
        convert(input_directory / "base.u8bin", tmp_path / "out", client=client)
    assert not read_file_tree(tmp_path)


@pytest.mark.parametrize("source", ["base.u8bin", "part*.bvecs.gz"])
def test_segment_is_rewritten_after_worker_is_killed(input_directory, tmp_path, client, source):
    def install_kill_hook(trigger_path):
        from lakm_scale.store import segment_writer

        def write_vector(*arguments, write=segment_writer._write_vector):
            try:
                os.remove(trigger_path)
            except FileNotFoundError:
                return write(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        segment_writer._write_vector = write_vector

    client.wait_for_workers(2)
    trigger_path = tmp_path / "kill-once"
    trigger_path.touch()
    client.run(install_kill_hook, trigger_path)
    options = {"labels": input_directory / "part*.npy", **SMALL_BUDGET}
    store = convert(input_directory / source, tmp_path / "workers", client=client, **options)
    assert not trigger_path.exists()
    assert read_file_tree(store.path) == read_file_tree(
        convert(input_directory / source, tmp_path / "threads", **options).path
    )
    client.wait_for_workers(2)
