"""Passes over a dataset: partitioning, cancellation, progress, checksums and probe rows."""

import copy
import dataclasses
import threading
import time

import numpy as np
import pytest
from support import oracles

from lakm_scale import LearningAugmentedKMeans, convert
from lakm_scale.dataset.group_counts import recount_groups
from lakm_scale.dataset.input.preparation import open_input
from lakm_scale.dataset.partitions import BlockHandling, HashWindow, ReaderPartition, ScanOptions
from lakm_scale.dataset.passes import get_scan_options, read_probe_rows, run_pass, verify_checksums
from lakm_scale.dataset.subsets import make_subset
from lakm_scale.errors import StoreError
from lakm_scale.execution.cancellation import TaskCancelledError, raise_if_cancelled
from lakm_scale.execution.job import open_job
from lakm_scale.execution.reduction import Reduction

TIMEOUT_SECONDS = 10
POINTS = np.random.default_rng(0).normal(size=(5000, 8))
WINDOW = HashWindow(0, np.array([0.01]))


def open_dataset(context, X, **options):
    return open_input(context, X).to_dataset(context, np.empty(0), 0, **options)


def get_block_sizes(context, dataset, **options):
    """Run a pass, and return the row counts of the blocks of each partition."""
    reduction = Reduction(lambda blocks: [[len(block.points) for block in blocks]])
    return run_pass(context, dataset, reduction, **options)


def get_phase_names(context):
    return [phase.name for phase in context.profiler.phases]


def corrupt_last_chunk(store):
    array = store.segments[-1].points
    path = array.get_chunk_path(array.n_chunks - 1)
    data = bytearray(path.read_bytes())
    data[0] ^= 1
    path.write_bytes(data)


@pytest.fixture
def store(small_partitions, tmp_path):
    return convert(POINTS, tmp_path / "store")


@pytest.mark.parametrize("on_cluster", [False, True], ids=["threads", "cluster"])
@pytest.mark.parametrize("input_kind", ["array", "npy", "store", "csv"])
def test_small_partitions_gives_several_partitions_of_several_blocks(
    input_kind, on_cluster, small_partitions, tmp_path, request
):
    points = np.tile(POINTS, (2, 1))
    X = points
    if input_kind == "npy":
        X = tmp_path / "points.npy"
        np.save(X, points)
    elif input_kind == "store":
        X = convert(points, tmp_path / "store")
    elif input_kind == "csv":  # converted to a scratch store by the job
        X = tmp_path / "points.csv"
        np.savetxt(X, points, delimiter=",")
    with open_job(client=request.getfixturevalue("client") if on_cluster else None, scratch_dir=tmp_path) as context:
        block_sizes = get_block_sizes(context, open_dataset(context, X))
    assert len(block_sizes) >= 4
    assert all(len(sizes) >= 2 for sizes in block_sizes[:-1])
    assert sum(map(sum, block_sizes)) == len(points)


def test_run_pass_failure_cancels_running_and_pending_tasks(small_partitions):
    sibling_started = threading.Event()
    events = []

    def wait_until_cancelled():
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                raise_if_cancelled()
            except TaskCancelledError:
                return
            time.sleep(0.001)
        pytest.fail("The sibling task was never cancelled.")

    def map_blocks(blocks):
        if blocks.first_row == 0:
            assert sibling_started.wait(TIMEOUT_SECONDS)
            raise KeyError("broken")
        try:
            for _ in blocks:
                events.append("block")
                sibling_started.set()
                wait_until_cancelled()
        except TaskCancelledError:
            time.sleep(0.05)  # `run_pass` must wait for a task that is slow to exit
            events.append("cancelled")
            raise
        return 0

    with open_job(n_jobs=2) as context:
        dataset = open_dataset(context, np.zeros((100_000, 8)))
        assert len(dataset.partitions) > 2
        with pytest.raises(KeyError):
            run_pass(context, dataset, Reduction(map_blocks))
        assert events == ["block", "cancelled"]


def test_progress_counts_every_row_of_every_phase(small_partitions, client):
    points, predicted, _ = oracles.make_blobs(20_000, 4, 3)
    for cluster in (None, client):
        events = []
        LearningAugmentedKMeans(method="mean", client=cluster, progress=events.append).fit(points, predicted)
        for phase in ("mean", "assign"):
            rows = [event.rows for event in events if event.phase == phase]
            assert rows == sorted(rows)
            assert (rows[0], rows[-1], len(rows)) == (0, 20_000, 17)


@pytest.mark.parametrize(("n_clusters", "n_tasks"), [(2, 1), (2000, 16)])
def test_small_array_is_partitioned_by_work(n_clusters, n_tasks):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(21_000, 8)).astype("f4")
    centers = rng.normal(size=(n_clusters, 8))
    model = LearningAugmentedKMeans(method="mean", compute_labels=False).fit(centers, np.arange(n_clusters))
    events = []
    labels = model.set_params(progress=events.append).predict(points)
    assert len({event.rows for event in events} - {0}) == n_tasks
    np.testing.assert_array_equal(labels[::50], oracles.compute_squared_distances(points[::50], centers).argmin(axis=1))
    np.testing.assert_array_equal(model.transform(points).argmin(axis=1), labels)


def test_recount_groups_leaves_its_argument_unchanged():
    with open_job() as context:
        dataset = make_subset(open_dataset(context, POINTS), lambda block: np.full(len(block.points), 2.0), True)
        recounted = recount_groups(context, dataset)
    assert dataset.group_weights.tolist() == [5000]
    assert recounted.group_weights.tolist() == [10_000]
    assert recounted.group_counts.tolist() == [5000]
    with pytest.raises(dataclasses.FrozenInstanceError):
        dataset.group_weights = recounted.group_weights


def test_checksums_are_verified_once_for_each_job(store):
    with open_job() as context:
        dataset = open_dataset(context, store)
        subset = make_subset(dataset, lambda block: None, False)
        get_block_sizes(context, subset)
        corrupt_last_chunk(store)  # only a pass that verifies again would notice
        for derived in (dataset, subset, copy.replace(dataset)):
            get_block_sizes(context, derived)
    with open_job() as context, pytest.raises(StoreError):
        get_block_sizes(context, dataset)


def test_checksums_of_two_stores_are_tracked_separately(store, tmp_path):
    other_store = convert(POINTS, tmp_path / "other")
    corrupt_last_chunk(other_store)
    with open_job() as context:
        get_block_sizes(context, open_dataset(context, store))
        with pytest.raises(StoreError):
            get_block_sizes(context, open_dataset(context, other_store))


@pytest.mark.parametrize("through_subset", [False, True])
def test_verify_checksums_runs_once_and_only_after_sampling(through_subset, store):
    with open_job() as context:
        dataset = open_dataset(context, store)
        verify_checksums(context, dataset)
        assert "verify" not in get_phase_names(context)
        if through_subset:
            get_block_sizes(context, make_subset(dataset, lambda block: None, False, WINDOW))
        else:
            get_block_sizes(context, dataset, window=WINDOW)
        assert get_scan_options(context, dataset).verify_checksums
        verify_checksums(context, copy.replace(dataset))
        verify_checksums(context, dataset)
        assert [phase.passes for phase in context.profiler.phases if phase.name == "verify"] == [1]
        assert not get_scan_options(context, dataset).verify_checksums


def test_probe_rows_are_read_once_for_each_job_and_normalization(monkeypatch):
    reads = []
    read_raw_blocks = ReaderPartition.read_raw_blocks
    monkeypatch.setattr(ReaderPartition, "read_raw_blocks", lambda *args: reads.append(args) or read_raw_blocks(*args))
    with open_job() as context:
        dataset = open_dataset(context, POINTS[:200], normalize=True)
        for _ in range(2):
            np.testing.assert_array_equal(read_probe_rows(context, dataset, normalize=False), POINTS[:200])
            np.testing.assert_allclose(np.linalg.norm(read_probe_rows(context, dataset), axis=1), 1)
    assert len(reads) == 2
    with open_job() as context:
        read_probe_rows(context, dataset)
    assert len(reads) == 3


@pytest.mark.parametrize(
    ("options", "window", "expected"),
    [
        ({}, None, BlockHandling(reads_once=True)),
        ({"check_finite": True}, None, BlockHandling(checks_finite=True, reads_once=True)),
        ({"check_finite": True}, WINDOW, BlockHandling()),
        ({"check_finite": True, "skip_invalid": True}, None, BlockHandling()),
        ({"check_finite": True, "normalize": True}, None, BlockHandling(normalizes=True)),
        ({"normalize": True}, None, BlockHandling(normalizes=True)),
    ],
)
def test_scan_defers_only_applicable_work(options, window, expected):
    scan_options = ScanOptions(np.zeros(1, np.int32), **options)
    requested = BlockHandling(checks_finite=True, normalizes=True, reads_once=True)
    assert scan_options.derive_for_pass(window, requested).handling == expected
