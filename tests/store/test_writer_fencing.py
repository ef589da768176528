"""Writers that stall, crash or do not share file locks never corrupt an output."""

import itertools
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
from support.stores import assert_store_contains, encode_bin, read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, append, convert, discard, load_model, open_store
from lakm_scale.io.atomic_output import open_output_transaction
from lakm_scale.io.locations import list_names, resolve_location
from lakm_scale.io.storage.s3 import S3Storage
from lakm_scale.io.transactions import file_lease, lease, object_store
from lakm_scale.io.transactions.local import LocalOutputTransaction

POINTS = np.random.default_rng(0).integers(256, size=(3000, 16), dtype=np.uint8)
TWO_SEGMENT_OPTIONS = {"memory_limit": 480_000, "n_jobs": 1}
REMOTE_OWNER = f"owner-00000000.00000000.00000000.{2**22 + 1}-{'0' * 32}"


@pytest.fixture
def source(tmp_path):
    (tmp_path / "base.u8bin").write_bytes(encode_bin(POINTS))
    return tmp_path / "base.u8bin"


@pytest.fixture
def node_local_locks(monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *arguments: None)
    monkeypatch.setattr("filelock.FileLock.acquire", lambda lock: None)


def run_once_after_first_segment(action):
    actions = [action]
    return lambda event: event.rows and actions and actions.pop()()


def test_second_writer_is_rejected_without_file_locks(source, tmp_path, node_local_locks, monkeypatch):
    monkeypatch.setattr(lease, "RENEWALS_PER_LEASE", 600)

    def start_second_writer():
        for run in (lambda: convert(POINTS[:5], tmp_path / "store"), lambda: discard(tmp_path / "store")):
            with pytest.raises(InputError, match="Another process is writing"):
                run()

    progress = run_once_after_first_segment(start_second_writer)
    assert_store_contains(convert(source, tmp_path / "store", progress=progress, **TWO_SEGMENT_OPTIONS), POINTS)
    assert list_names(tmp_path) == {"base.u8bin", "store"}


@pytest.mark.parametrize("is_alive", [False, True])
def test_lease_of_another_node_is_taken_only_after_it_expires(tmp_path, monkeypatch, is_alive):
    staging_directory = tmp_path / ".store.partial"
    staging_directory.mkdir()
    owner = staging_directory / REMOTE_OWNER
    owner.touch()
    if is_alive:
        monkeypatch.setattr(file_lease, "log_wait", lambda lock: os.utime(owner, (time.time() + 1,) * 2))
        with pytest.raises(InputError, match="Another process is writing"):
            convert(POINTS, tmp_path / "store")
        assert owner.exists()
    else:
        os.utime(owner, (time.time() - lease.LEASE_SECONDS - 1,) * 2)
        assert_store_contains(convert(POINTS, tmp_path / "store"), POINTS)
        assert not staging_directory.exists()


def test_stalled_disk_writer_neither_deletes_nor_publishes(tmp_path, node_local_locks, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.05)
    monkeypatch.setattr(file_lease.FileLease, "_renew_periodically", lambda self: None)
    successor = LocalOutputTransaction(tmp_path / "out")
    with pytest.raises(InputError, match="took over"), open_output_transaction(tmp_path / "out", "file") as stalled:
        staged = stalled.open_work_directory("job") / "staged"
        staged.write_text("first")
        assert successor.acquire()
        work = successor.open_work_directory("job") / "work"
        work.write_text("second")
        private = successor.create_private_directory() / "work"
        private.write_text("second")
        stalled.commit(staged)
    assert work.exists() and private.exists() and not (tmp_path / "out").exists()
    successor.release()


@pytest.mark.parametrize("step", ["replace", "delete", "release"])
def test_interrupt_after_the_commit_is_reported_as_success(source, tmp_path, monkeypatch, caplog, step):
    store = convert(POINTS[:10], tmp_path / "store")
    owner, name = {
        "replace": (os, "replace"),
        "delete": (LocalOutputTransaction, "delete"),
        "release": (os, "rmdir"),
    }[step]
    original = getattr(owner, name)
    pending = [signal.SIGINT]

    def interrupt_after(*arguments, **options):
        result = original(*arguments, **options)
        if pending and threading.current_thread() is threading.main_thread() and len(open_store(store.path)) > 10:
            signal.raise_signal(pending.pop())
        return result

    monkeypatch.setattr(owner, name, interrupt_after)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert len(append(source, store)) == 3010
    except KeyboardInterrupt:
        pytest.fail("The committed append was reported as interrupted.")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert "was committed before an interrupt" in caplog.text and "Run it again" not in caplog.text


@pytest.fixture(scope="module")
def model_versions(tmp_path_factory):
    """Two models with ids, whose files have the same names, and one model without ids."""
    rows = pd.DataFrame({"id": np.arange(60) * 3, "x": np.random.default_rng(0).random(60)})
    store = convert(rows, tmp_path_factory.mktemp("rows") / "store", id_column="id")
    inputs = {2: store, 3: rows[["x"]].to_numpy(), 4: store}
    return {k: LearningAugmentedKMeans(k, random_state=0).fit(X) for k, X in inputs.items()}


def check_model(loaded, model_versions):
    """Return the key of `loaded` in `model_versions`, after comparing centers, labels and the presence of ids."""
    expected = model_versions[len(loaded.cluster_centers_)]
    np.testing.assert_array_equal(loaded.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(np.asarray(loaded.labels_), np.asarray(expected.labels_))
    assert (loaded._labels.ids is None) == (expected._labels.ids is None)
    return len(loaded.cluster_centers_)


@pytest.mark.slow
def test_reader_sees_a_complete_model_before_every_request_of_an_overwrite(model_versions, bucket, proxy, tmp_path):
    model_versions[2].save(bucket / "model")
    observed_versions = []
    lock = threading.Lock()

    def read_before_request(method, path):
        with lock:
            if method in ("PUT", "POST", "DELETE"):
                try:
                    loaded = load_model(bucket / "model")
                    observed_versions.append(check_model(loaded, model_versions))
                    opened.append(loaded)
                except Exception as error:
                    observed_versions.append(error)

    opened = []
    proxy.fault = read_before_request
    model_versions[3].save(resolve_location(f"{bucket}/model", proxy.options), overwrite=True)
    assert [version for version, _ in itertools.groupby(observed_versions)] == [2, 3]
    assert (
        check_model(opened[observed_versions.index(3)], model_versions) == 3
    )  # it was opened in the staging directory, now deleted
    model_versions[3].save(tmp_path / "model")
    assert read_file_tree(bucket) == read_file_tree(tmp_path)


def stall_before(monkeypatch, function_name, condition, run_successor):
    """Let the lease expire, and run a successor to completion, just before the first matching request."""
    monkeypatch.setattr(lease.Lease, "_renew_periodically", lambda self: None)
    owner = S3Storage if function_name == "delete_objects" else object_store
    original = getattr(owner, function_name)
    successors = [run_successor]

    def stall_and_call(*arguments):
        if successors and condition(*arguments):
            monkeypatch.setattr(lease, "LEASE_SECONDS", 0.1)
            successors.pop()()
        return original(*arguments)

    monkeypatch.setattr(owner, function_name, stall_and_call)
    return successors


@pytest.mark.slow
@pytest.mark.parametrize("request_kind", ["commit", "invalidate", "delete", "copy"])
def test_stalled_writer_cannot_damage_its_successors_model(model_versions, bucket, monkeypatch, tmp_path, request_kind):
    target = bucket / "model"
    model_versions[2].save(target)
    function_name, condition = {
        "commit": ("copy_file", lambda source, copy: copy.name.startswith("publishing")),
        "invalidate": ("copy_file", lambda source, copy: copy.name == "report.json"),
        "delete": ("delete_objects", lambda storage, root, names: any(name.startswith("model/") for name in names)),
        "copy": ("copy_files", lambda source, copy, names: "centers.npy" in names),
    }[request_kind]
    successors = stall_before(
        monkeypatch, function_name, condition, lambda: model_versions[4].save(target, overwrite=True)
    )
    with pytest.raises(InputError):
        model_versions[3].save(target, overwrite=True)
    assert not successors
    loaded = load_model(target)
    assert check_model(loaded, model_versions) == 4
    assert loaded._labels.ids.take(np.arange(60)).to_pylist() == list(range(0, 180, 3))
    discard(target)
    model_versions[4].save(tmp_path / "model")
    assert read_file_tree(bucket) == read_file_tree(tmp_path)


@pytest.mark.slow
def test_stalled_cleanup_cannot_delete_the_segments_of_a_rerun(source, bucket, monkeypatch):
    def raise_interrupt(event):
        if event.rows:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, bucket / "store", progress=raise_interrupt, **TWO_SEGMENT_OPTIONS)
    successors = stall_before(
        monkeypatch,
        "delete_objects",
        lambda storage, root, names: any("/points/" in name for name in names),
        lambda: convert(source, bucket / "store", **TWO_SEGMENT_OPTIONS),
    )
    discard(bucket / "store")
    assert not successors
    assert_store_contains(open_store(bucket / "store"), POINTS)


@pytest.mark.slow
def test_stalled_append_cannot_commit_after_a_takeover(source, bucket, monkeypatch):
    store = convert(POINTS[:10], bucket / "store")

    def take_over():
        with open_output_transaction(store.location, "store"):
            pass

    stall_before(monkeypatch, "copy_file", lambda source, copy: copy.name == "zarr.json", take_over)
    with pytest.raises(InputError):
        append(source, store)
    assert_store_contains(open_store(store.location), POINTS[:10])
