"""Large-k training gives the same result in memory, in scratch space, on a cluster and after an interruption."""

import os
import tracemalloc

import numpy as np
import pytest
from support import fits, oracles
from support.budgets import override_budget

from lakm_scale import InputError, LearningAugmentedKMeans, convert
from lakm_scale.algorithms.large_k import resources
from lakm_scale.execution.checkpoint import journal, resume

N_CLUSTERS = 100


@pytest.fixture(autouse=True)
def small_cells(monkeypatch, small_partitions):
    override_budget(monkeypatch, "large_k", min_clusters=2, min_clusters_at_any_size=2, cell_rows=1000)


@pytest.fixture
def rows():
    points, predicted, _ = oracles.make_blobs(8000, 8, N_CLUSTERS, "float32", spread=25)
    return points, predicted


def make_model(**parameters):
    return LearningAugmentedKMeans(N_CLUSTERS, random_state=0, **parameters)


def force_spilling(monkeypatch):
    monkeypatch.setattr(resources, "_fits_in_memory", lambda *_: False)


@pytest.mark.parametrize("has_predictions", [False, True])
@pytest.mark.parametrize("tol", [0.003, 0.3], ids=["complete", "sampled"])
def test_result_depends_on_neither_threads_nor_spilling(has_predictions, tol, rows, monkeypatch, tmp_path):
    inputs = rows[: 1 + has_predictions]
    expected = make_model(n_jobs=1, tol=tol).fit(*inputs)
    fits.assert_identical(make_model(n_jobs=2, tol=tol).fit(*inputs), expected)
    force_spilling(monkeypatch)
    n_partitions = make_model().plan(*inputs)["input"]["parts"]
    for max_cell_pieces in (n_partitions, n_partitions - 1):
        override_budget(monkeypatch, "large_k", max_cell_pieces=max_cell_pieces)
        directories = set()

        def list_scratch(_event, directories=directories):
            directories.update(path.name.partition("-")[2] for path in tmp_path.glob("*/*"))

        fits.assert_identical(make_model(tol=tol, scratch_dir=tmp_path, progress=list_scratch).fit(*inputs), expected)
        assert ("cells" in directories) == (max_cell_pieces < n_partitions)
        assert "rows" in directories
        assert not os.listdir(tmp_path)


def test_store_gives_the_centers_of_its_array(rows, tmp_path):
    points, predicted = rows
    store = convert(points, tmp_path / "store", labels=predicted)
    expected = make_model().fit(points, predicted)
    np.testing.assert_array_equal(make_model().fit(store).cluster_centers_, expected.cluster_centers_)


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_cluster_gives_the_result_of_threads(metric, rows, client, tmp_path):
    points, predicted = rows
    store = convert(points, tmp_path / "store", labels=predicted if metric == "cosine" else None)
    actual = make_model(metric=metric, client=client, scratch_dir=tmp_path).fit(store)
    fits.assert_identical(actual, make_model(metric=metric).fit(store))


@pytest.mark.parametrize("is_spilled", [pytest.param(False, marks=pytest.mark.slow), True])
def test_interrupted_training_resumes(is_spilled, rows, monkeypatch, tmp_path):
    monkeypatch.setattr(journal, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(resume, "_interrupted_fits", {})
    override_budget(monkeypatch, "large_k", max_cell_pieces=2)
    if is_spilled:
        force_spilling(monkeypatch)
    store = convert(rows[0], tmp_path / "store")
    events = []
    expected = make_model(progress=events.append).fit(store)
    n_training_tasks = next(phase["tasks"] for phase in expected.report_["phases"] if phase["name"] == "train")
    assert sum(event.phase == "train" and event.rows > 0 for event in events) == n_training_tasks
    countdown = iter(range(n_training_tasks - 2, -1, -1))

    def interrupt_late(event):
        if event.phase == "train" and event.rows and not next(countdown):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_model(progress=interrupt_late, n_jobs=1).fit(store, labels_out=tmp_path / "labels")
    resumed = make_model().fit(store, labels_out=tmp_path / "labels")
    fits.assert_identical(resumed, expected)
    training = next(phase for phase in resumed.report_["phases"] if phase["name"] == "train")
    assert training["resumed_tasks"] == n_training_tasks - 1


@pytest.mark.parametrize(("metric", "value"), [("euclidean", np.nan), ("cosine", 0)])
def test_invalid_rows_are_reported_or_skipped(metric, value, rows):
    points, _ = rows
    points[5000] = value
    with pytest.raises(InputError, match=r"5,?000"):
        make_model(metric=metric).fit(points)
    model = make_model(metric=metric, on_nonfinite="skip").fit(points)
    assert np.flatnonzero(np.asarray(model.labels_) < 0).tolist() == [5000]
    assert np.isfinite(model.cluster_centers_).all()


@pytest.mark.slow
@pytest.mark.parametrize(("memory_limit", "is_spilled"), [("1GB", False), ("90MB", True)])
def test_plan_bounds_the_memory_and_counts_the_passes(memory_limit, is_spilled, monkeypatch, set_chunking, tmp_path):
    set_chunking(segment_bytes=2**22, chunk_bytes=2**20)
    points, _, _ = oracles.make_blobs(200_000, 64, 500, "float32", spread=40)
    store = convert(points, tmp_path / "store")
    model = LearningAugmentedKMeans(8000, memory_limit=memory_limit, random_state=0)
    make_model().fit(points[:2000])  # loads the kernels
    plan = model.plan(store)
    assert (plan["scratch_bytes"] > points.nbytes) == is_spilled
    tracemalloc.start()
    try:
        model.fit(store)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert plan["memory_bytes"] / 3 < peak_bytes <= plan["memory_bytes"]
    assert model.report_["passes"] == plan["passes"]
    assert model.report_["bytes_read"] == pytest.approx(plan["bytes_read"], rel=0.01)  # the coarse sample is random
