"""An interrupted fit resumes when it is run again, and gives the result of an uninterrupted one."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import fits, s3
from support.stores import encode_bin, read_file_tree

from lakm_scale import StoreError, convert, load_model
from lakm_scale.execution.checkpoint import journal, resume
from lakm_scale.execution.checkpoint.serialization import load_checkpoint_record
from lakm_scale.io.locations import list_names
from lakm_scale.store.label_destination import TransactionDestination

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch, small_partitions):
    """Checkpoint every node, and return the directory that replaces the system's temporary directory."""
    monkeypatch.setattr(journal, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(resume, "_interrupted_fits", {})
    directory = tmp_path / "tmp"
    directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(directory))
    return directory


@pytest.fixture
def small_label_chunks(set_chunking):
    set_chunking(min_label_chunk_rows=1000, max_label_chunk_rows=5000)


@pytest.fixture
def store(tmp_path):
    points, predicted = fits.make_rows()
    return convert(points, tmp_path / "store", labels=predicted)


@pytest.fixture
def labels_path(tmp_path):
    return tmp_path / "labels"


def is_late_in_assignment(event):
    return event.phase == "assign" and event.rows > 25_000


def interrupt_fit(model, *inputs, when=is_late_in_assignment, **options):
    """Fit on one thread, and raise KeyboardInterrupt at the first progress event for which `when` is true."""

    def handle_progress(event):
        if when(event):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.set_params(progress=handle_progress, n_jobs=1).fit(*inputs, **options)


def count_resumed_tasks(model):
    return fits.count_tasks(model, "resumed_tasks")


@pytest.mark.parametrize("name", [name if name == "auto" else pytest.param(name, marks=slow) for name in fits.MODELS])
def test_resume_restores_every_completed_task(name, store, labels_path, tmp_path):
    events = []
    expected = fits.make_model(name, progress=events.append).fit(store)
    countdown = iter(range(len(events) - 2, -1, -1))  # reaches 0 before the last task of the last pass
    interrupt_fit(fits.make_model(name), store, labels_out=labels_path, when=lambda event: not next(countdown))
    resumed = fits.make_model(name, n_jobs=1).fit(store, labels_out=labels_path)
    fits.assert_identical(resumed, expected)
    assert count_resumed_tasks(resumed) == fits.count_tasks(expected) - 1
    del expected
    assert sorted(os.listdir(tmp_path)) == ["labels", "store", "tmp"]
    assert not list(tmp_path.glob("tmp/lakm-fit-*"))


def test_resume_keeps_seed_and_does_not_reread_completed_rows(store, labels_path, tmp_path):
    interrupt_fit(fits.make_model("auto", random_state=None), store, labels_out=labels_path)
    [header_path] = tmp_path.glob(".labels.partial/job-*/fit")
    expected = fits.make_model("auto", random_state=load_checkpoint_record(header_path).seed).fit(store)
    for segment in store.segments[:12]:
        os.remove(segment.points.get_chunk_path(1))
    fits.assert_identical(fits.make_model("auto", random_state=None).fit(store, labels_out=labels_path), expected)


@slow
@pytest.mark.parametrize("name", ["auto", "thresholded"])
@pytest.mark.parametrize("first_executor", ["threads", "cluster"])
def test_resume_on_another_executor(name, first_executor, store, labels_path, client):
    first_client = client if first_executor == "cluster" else None
    second_client = None if first_executor == "cluster" else client
    interrupt_fit(fits.make_model(name, client=first_client), store, labels_out=labels_path)
    resumed = fits.make_model(name, client=second_client).fit(store, labels_out=labels_path)
    fits.assert_identical(resumed, fits.make_model(name).fit(store))
    assert count_resumed_tasks(resumed) >= len(store.segments) * 1.5


@slow
@pytest.mark.usefixtures("small_label_chunks")
@pytest.mark.parametrize("executor", ["threads", "cluster"])
def test_resume_with_output_on_s3(executor, store, tmp_path, temporary_directory, bucket, s3_options, client):
    output = {"labels_out": f"{bucket}/labels", "storage_options": s3_options}
    interrupt_fit(fits.make_model("mean"), store, **output)
    assert list_names(bucket) == {".labels.partial"}
    assert not any(s3.SECRET.encode() in data for data in read_file_tree(bucket).values())
    resumed = fits.make_model("mean", client=client if executor == "cluster" else None).fit(store, **output)
    assert count_resumed_tasks(resumed) > 1.5 * len(store.segments)
    fits.assert_identical(resumed, fits.make_model("mean").fit(store, labels_out=tmp_path / "local/labels"))
    assert read_file_tree(bucket) == read_file_tree(tmp_path / "local")
    assert not os.listdir(temporary_directory)


def test_resume_after_ids_were_copied(labels_path, tmp_path, monkeypatch):
    points, predicted = fits.make_rows(3000)
    frame = pd.DataFrame(points).add_prefix("x").assign(id=7 * np.arange(3000))
    store = convert(frame, tmp_path / "store", labels=predicted, id_column="id")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TransactionDestination, "commit", lambda *_: 1 / 0)
        fits.make_model("mean").fit(store, labels_out=labels_path)
    resumed = fits.make_model("mean").fit(store, labels_out=labels_path)
    assert count_resumed_tasks(resumed) == fits.count_tasks(resumed) - len(store.segments)
    fits.make_model("mean").fit(store, labels_out=tmp_path / "expected")
    assert read_file_tree(labels_path) == read_file_tree(tmp_path / "expected")


@pytest.mark.usefixtures("small_label_chunks")
def test_rerun_on_shorter_array_leaves_no_stale_labels(labels_path, tmp_path):
    points, predicted = fits.make_rows()
    interrupt_fit(fits.make_model("mean"), points, predicted, labels_out=labels_path)
    for path in (labels_path, tmp_path / "expected"):
        fits.make_model("mean").fit(points[:5000], predicted[:5000], labels_out=path)
    assert read_file_tree(labels_path) == read_file_tree(tmp_path / "expected")


def test_rerun_detects_same_bytes_with_another_dtype(labels_path):
    points, predicted = fits.make_rows(dtype="uint8")
    interrupt_fit(fits.make_model("mean"), points, predicted, labels_out=labels_path)
    rerun = fits.make_model("mean").fit(points.view(np.int8), predicted, labels_out=labels_path)
    fits.assert_identical(rerun, fits.make_model("mean").fit(points.view(np.int8), predicted))


@slow
def test_rerun_detects_change_in_middle_of_long_column_list(labels_path, tmp_path):
    """The `repr` of a long pandas or NumPy array contains only its ends."""
    frame = pd.DataFrame(np.random.default_rng(0).random((200, 120))).add_prefix("x")
    path = tmp_path / "x.parquet"
    frame.to_parquet(path)
    predicted = np.arange(200) % 3
    first_options = {"columns": frame.columns.drop("x50"), "labels_out": labels_path}
    interrupt_fit(fits.make_model("mean"), path, predicted, when=lambda event: event.phase == "assign", **first_options)
    columns = frame.columns.drop("x60")
    rerun = fits.make_model("mean").fit(path, predicted, columns=columns, labels_out=labels_path)
    fits.assert_identical(rerun, fits.make_model("mean").fit(path, predicted, columns=columns))


def test_resume_without_output_in_same_process(store, temporary_directory):
    interrupt_fit(fits.make_model("auto"), store)
    resumed = fits.make_model("auto").fit(store)
    assert count_resumed_tasks(resumed) > len(store.segments)
    fits.assert_identical(resumed, fits.make_model("auto").fit(store))
    del resumed
    assert not os.listdir(temporary_directory)


@slow
@pytest.mark.parametrize("change", ["nothing", "points", "labels", "weights", "parameter", "init", "version"])
def test_rerun_resumes_only_if_nothing_changed(change, labels_path, temporary_directory, monkeypatch):
    points, predicted = fits.make_rows()
    weights = np.ones(len(points))
    parameters = {}
    interrupt_fit(fits.make_model("mean"), points, predicted, weights, labels_out=labels_path)
    match change:
        case "points":
            points[:2] = [[2], [0]]
        case "labels":
            predicted[:2] = [2, 0]
        case "weights":
            weights[:2] = [2, 0]
        case "parameter":
            parameters["tol"] = 0.1
        case "init":
            parameters["init"] = np.eye(4, 6)
        case "version":
            monkeypatch.setattr("lakm_scale.pipeline.fitting.fit_job.__version__", "99")
    rerun = fits.make_model("mean", **parameters).fit(points, predicted, weights, labels_out=labels_path)
    fits.assert_identical(rerun, fits.make_model("mean", **parameters).fit(points, predicted, weights))
    assert bool(count_resumed_tasks(rerun)) == (change == "nothing")
    assert not os.listdir(temporary_directory)


@slow
@pytest.mark.parametrize("is_changed", [False, True])
def test_rerun_converts_stream_again_only_if_changed(is_changed, labels_path, tmp_path, temporary_directory):
    points, predicted = fits.make_rows()
    path = tmp_path / "x.fbin.gz"
    path.write_bytes(gzip.compress(encode_bin(points), 1))
    interrupt_fit(fits.make_model("mean"), path, predicted, labels_out=labels_path)
    if is_changed:
        path.write_bytes(gzip.compress(encode_bin(points[::-1]), 1))
    events = []
    rerun = fits.make_model("mean", progress=events.append).fit(path, predicted, labels_out=labels_path)
    assert any(event.phase == "convert" for event in events) == is_changed
    assert not os.listdir(temporary_directory)
    fits.assert_identical(rerun, fits.make_model("mean").fit(path, predicted))


@slow
@pytest.mark.parametrize("damage", ["deleted", "flipped"])
@pytest.mark.parametrize("pattern", [".labels.partial/*/step-*", ".labels.partial/*/fit", "tmp/lakm-fit-*/*/*"])
def test_resume_recomputes_corrupt_checkpoints(pattern, damage, store, labels_path, tmp_path):
    interrupt_fit(fits.make_model("thresholded"), store, labels_out=labels_path)
    paths = sorted(tmp_path.glob(pattern))[::2]
    assert paths
    for path in paths:
        if damage == "deleted":
            path.unlink()
        else:
            data = bytearray(path.read_bytes())
            data[-9] ^= 64
            path.write_bytes(data)
    resumed = fits.make_model("thresholded").fit(store, labels_out=labels_path)
    fits.assert_identical(resumed, fits.make_model("thresholded").fit(store))


@slow
@pytest.mark.usefixtures("small_label_chunks")
def test_resume_rewrites_label_chunk_zeroed_by_power_failure(store, labels_path, tmp_path):
    interrupt_fit(fits.make_model("auto"), store, labels_out=labels_path)
    [chunk_path] = tmp_path.glob(".labels.partial/*/labels-0/c.3")
    chunk_path.write_bytes(bytes(chunk_path.stat().st_size))
    resumed = fits.make_model("auto").fit(store, labels_out=labels_path)
    fits.assert_identical(resumed, fits.make_model("auto").fit(store))


@slow
@pytest.mark.parametrize(("name", "uses_scratch"), [("auto", False), ("thresholded", True)])
def test_resume_with_another_scratch_dir(name, uses_scratch, store, labels_path, tmp_path, temporary_directory):
    interrupt_fit(fits.make_model(name), store, labels_out=labels_path)
    scratch_dir = tmp_path / "other"
    scratch_dir.mkdir()
    resumed = fits.make_model(name, scratch_dir=scratch_dir).fit(store, labels_out=labels_path)
    assert not os.listdir(temporary_directory) + os.listdir(scratch_dir)
    assert (count_resumed_tasks(resumed) > len(store.segments)) == (not uses_scratch)
    fits.assert_identical(resumed, fits.make_model(name).fit(store))


def test_resume_after_missing_chunk_is_restored(store, labels_path, tmp_path):
    chunk_path = Path(store.segments[-2].points.get_chunk_path(0))
    chunk_path.rename(tmp_path / "backup")
    with pytest.raises(StoreError, match="is missing"):
        fits.make_model("mean", n_jobs=1).fit(store, labels_out=labels_path)
    (tmp_path / "backup").rename(chunk_path)
    assert count_resumed_tasks(fits.make_model("mean").fit(store, labels_out=labels_path)) > 20


# Arguments: the index of the checkpointed task to interrupt (-1 for none), then the command line. The hook is a method
# of the tree, which is not part of the step hash.
CLI_SCRIPT = """
import atexit, itertools, sys
from lakm_scale.cli import main
from lakm_scale.execution.checkpoint import journal
journal.MIN_CHECKPOINT_SECONDS = 0
compute_node = journal.CheckpointedTree.compute_node
task_indices = itertools.count()

def compute_or_interrupt(tree, span, child_states):
    if not child_states and not tree.is_restored(span) and next(task_indices) == int(sys.argv[1]):
        raise KeyboardInterrupt
    return compute_node(tree, span, child_states)

journal.CheckpointedTree.compute_node = compute_or_interrupt
atexit.register(lambda: print(next(task_indices), file=sys.stderr))
main(sys.argv[2:])
"""


@slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("mean", "--method mean"),
        ("mean", "--method mean --no-compute-labels"),
        ("auto", "--alpha 0.1 --seed 0"),
        ("det", "--method det --alpha 0.1 --seed 0"),
        ("thresholded", "--estimator thresholded-kmeans -k 3 --seed 0"),
    ],
)
def test_cli_resumes_in_new_process_with_other_thread_count(name, flags, store, tmp_path, temporary_directory):
    def run_cli(interrupted_task, n_jobs):
        command = [sys.executable, "-c", CLI_SCRIPT, str(interrupted_task), "fit", store.path, "--json", *flags.split()]
        environment = os.environ | {"TMPDIR": str(temporary_directory), "PYTHONHASHSEED": str(n_jobs)}
        options = ["--n-jobs", str(n_jobs), "--out", tmp_path / "out"]
        return subprocess.run([*command, *options], env=environment, capture_output=True, text=True)

    # Interrupt the last pass, so that every step hash of the fit is compared.
    parameters = {"compute_labels": False} if "--no-compute-labels" in flags else {}
    expected = fits.make_model(name, **parameters).fit(store)
    remaining_task_count = 5
    completed_task_count = fits.count_tasks(expected) - remaining_task_count
    expected_centers = expected.cluster_centers_
    del expected
    assert run_cli(completed_task_count, n_jobs=1).returncode == 1
    assert not (tmp_path / "out").exists()
    rerun = run_cli(-1, n_jobs=2)
    assert rerun.returncode == 0, rerun.stderr
    assert sum(phase["resumed_tasks"] for phase in json.loads(rerun.stdout)["phases"]) == completed_task_count
    assert int(rerun.stderr.split()[-1]) == remaining_task_count
    np.testing.assert_array_equal(load_model(tmp_path / "out").cluster_centers_, expected_centers)
    assert sorted(os.listdir(tmp_path)) == ["out", "store", "tmp"]


def test_short_fit_neither_hashes_nor_saves(store, labels_path, tmp_path, temporary_directory, monkeypatch):
    monkeypatch.setattr(journal, "MIN_CHECKPOINT_SECONDS", 1e4)
    monkeypatch.setattr(journal, "compute_step_hash", lambda value: pytest.fail("A step was hashed."))
    interrupt_fit(fits.make_model("thresholded"), store, labels_out=labels_path)
    assert sorted(path.name for path in tmp_path.glob("*")) == ["store", "tmp"]
    assert not os.listdir(temporary_directory)
