"""The same rows give the same result for every input type and every executor."""

import gzip
import os
import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans, StoreError, convert, load_model

METHODS = ["auto", "fast-filtering", "mean"]


def fit_kmeans(X, y=None, **options):
    return LearningAugmentedKMeans(**{"random_state": 0} | options).fit(X, y)


def assert_same_fit(model, expected, rtol=0.0):
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=rtol)
    np.testing.assert_allclose(model.inertia_, expected.inertia_, rtol=rtol)
    np.testing.assert_array_equal(np.asarray(model.labels_), np.asarray(expected.labels_))


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_array_and_store_match_float64_oracle(dtype, method, tmp_path, small_partitions):
    points, predicted, _ = oracles.make_blobs(30_000, 7, 4, dtype, spread=30)
    model = fit_kmeans(points, predicted, method=method)
    np.testing.assert_array_equal(
        model.labels_, oracles.compute_squared_distances(points, model.cluster_centers_).argmin(1)
    )
    np.testing.assert_allclose(model.inertia_, oracles.compute_cost(points, model.cluster_centers_), rtol=1e-12)
    assert_same_fit(fit_kmeans(convert(points, tmp_path / "store", labels=predicted), method=method), model, rtol=1e-9)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_threads_and_cluster_give_identical_results(method, dtype, client, tmp_path, small_partitions):
    points, predicted, _ = oracles.make_blobs(60_000, 6, 5, dtype, spread=40)
    store = convert(points, tmp_path / "store", labels=predicted)
    for X, y in ((store, None), (points, predicted)):
        expected = fit_kmeans(X, y, method=method, n_jobs=1)
        assert expected.report_["phases"][-1]["tasks"] != 1
        assert_same_fit(fit_kmeans(X, y, method=method, n_jobs=2), expected)
        model = fit_kmeans(X, y, method=method, client=client)
        assert_same_fit(model, expected)
    np.testing.assert_array_equal(model.predict(store), model.labels_)
    assert clone(model).client is client


def test_mean_and_refinement_match_definitions(small_partitions):
    points, predicted, _ = oracles.make_blobs(50_000, 3, 4, spread=30)
    points += 1e9
    means = [points[predicted == label].mean(axis=0) for label in range(4)]
    model = fit_kmeans(points, predicted, method="mean")
    np.testing.assert_allclose(model.cluster_centers_ - 1e9, np.array(means) - 1e9, atol=1e-4)
    np.testing.assert_allclose(model.inertia_, oracles.compute_cost(points, model.cluster_centers_), rtol=1e-12)
    refined = fit_kmeans(points, predicted, method="mean", refine=True, tol=1e-7)
    lloyd_centers = [points[refined.labels_ == label].mean(axis=0) for label in range(4)]
    assert (
        model.inertia_ > refined.inertia_ > oracles.compute_cost(points, lloyd_centers) > (1 - 1e-6) * refined.inertia_
    )


def test_all_input_types_give_same_result(tmp_path, small_partitions):
    points, predicted, _ = oracles.make_blobs(20_000, 5, 3, "float32", spread=30)
    expected = fit_kmeans(points, predicted)
    original = points.copy()
    np.save(tmp_path / "x.npy", points)
    np.save(tmp_path / "y.npy", predicted)
    (tmp_path / "x.fbin").write_bytes(np.array(points.shape, "<u4").tobytes() + points.tobytes())
    records = np.column_stack([np.full(len(points), 5, "<i4"), points.view("<i4")]).tobytes()
    (tmp_path / "x.fvecs").write_bytes(records)
    (tmp_path / "x.fvecs.gz").write_bytes(gzip.compress(records, 1))
    points.flags.writeable = False
    input_variants = [
        points,
        np.asfortranarray(points),
        np.repeat(points, 2, axis=1)[:, ::2],
        points.astype(">f4"),
        pd.DataFrame(points),
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        da.from_array(points, (3000, 2)),
        zarr.create_array(str(tmp_path / "x.zarr"), data=points, chunks=(777, 5)),
        *(tmp_path / name for name in ("x.npy", "x.fbin", "x.fvecs", "x.fvecs.gz")),
    ]
    for X in input_variants:
        model = fit_kmeans(X, tmp_path / "y.npy")
        assert_same_fit(model, expected, rtol=1e-9)
        np.testing.assert_array_equal(model.predict(X), expected.labels_)
        np.testing.assert_allclose(
            np.asarray(model.transform(X)) ** 2, oracles.compute_squared_distances(points, model.cluster_centers_)
        )
        np.testing.assert_allclose(model.score(X), -expected.inertia_, rtol=1e-9)
    np.testing.assert_array_equal(points, original)


def test_separate_labels_and_weights_of_store_are_in_input_order(tmp_path, small_partitions):
    points, predicted, truth = oracles.make_blobs(20_000, 4, 3, "uint8")
    store = convert(points, tmp_path / "store", labels=predicted + 50)
    weights = np.arange(20_000) % 3
    models = [LearningAugmentedKMeans(random_state=0).fit(X, truth, weights) for X in (store, points)]
    assert_same_fit(*models, rtol=1e-9)
    np.testing.assert_allclose(models[0].inertia_, oracles.compute_cost(points, models[0].cluster_centers_, weights))


def test_default_fit_reads_store_once(tmp_path):
    points, predicted, truth = oracles.make_blobs(2_000_000, 16, 3, "uint8")
    model = fit_kmeans(convert(points, tmp_path / "store", labels=predicted))
    assert model.report_["passes"] == 1
    assert model.report_["bytes_read"] < 1.05 * points.nbytes
    assert isinstance(model.labels_, da.Array)
    np.testing.assert_array_equal(model.labels_, truth)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("by_label", [False, True], ids=["shuffled", "sorted by label"])
def test_imbalanced_data_larger_than_memory_limit_stays_within_limit(method, by_label, tmp_path):
    rng = np.random.default_rng(0)
    limit_bytes = 16 * 2**20
    predicted = (rng.random(1_320_000) > 0.95).astype(np.int8)
    predicted = np.sort(predicted) if by_label else predicted
    points = (rng.integers(0, 2**63, (len(predicted), 16)).view(np.uint8) >> 2) + 100 * predicted.view("u1")[:, None]
    assert points.nbytes > 10 * limit_bytes
    expected = fit_kmeans(points, predicted, method=method)
    store = convert(points, tmp_path / "store", labels=predicted, memory_limit=limit_bytes)
    tracemalloc.start()
    model = fit_kmeans(store, method=method, memory_limit=limit_bytes)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < limit_bytes
    assert_same_fit(model, expected, rtol=1e-12)


@pytest.mark.slow
def test_fit_handles_more_than_two_billion_values(tmp_path):
    with open(tmp_path / "x.u8bin", "wb") as file:
        file.write(np.array([17_000_000, 128], "<u4"))
        file.seek(8 + 16_999_000 * 128)
        file.write(bytes([200]) * 128_000)
    labels = (np.arange(17_000_000) >= 16_999_000).astype(np.int8)
    for X, y in ((tmp_path / "x.u8bin", labels), (convert(tmp_path / "x.u8bin", tmp_path / "s", labels=labels), None)):
        model = fit_kmeans(X, y, method="mean")
        assert (model.cluster_centers_ == [[0], [200]]).all()
        np.testing.assert_array_equal(model.labels_, labels)


@pytest.mark.parametrize("options", [{}, {"compute_labels": False}], ids=str)
@pytest.mark.parametrize("corruption", ["deleted", "truncated", "flipped"])
def test_corrupt_chunk_is_named_and_nothing_is_written(corruption, options, tmp_path):
    points, predicted, _ = oracles.make_blobs(300_000, 8, 2, "float32")
    store = convert(points, tmp_path / "store", labels=predicted)
    chunk = tmp_path / "store/segments/1/points/c.0.0"
    data = bytearray(chunk.read_bytes())
    data[len(data) // 2] ^= 1
    if corruption == "deleted":
        chunk.unlink()
    else:
        chunk.write_bytes(data[:-5] if corruption == "truncated" else data)
    with pytest.raises(StoreError, match=r"segments/1/points/c\.0\.0"):
        LearningAugmentedKMeans(**options).fit(store, labels_out=None if options else tmp_path / "labels")
    assert os.listdir(tmp_path) == ["store"]


@pytest.mark.parametrize("classes", [np.arange(3) * 1000, np.array(["a", "b", "ç"])], ids=["integers", "text"])
def test_save_load_and_pickle_preserve_model(classes, tmp_path):
    points, predicted, _ = oracles.make_blobs(900, 4, 3)
    frame = pd.DataFrame(points, columns=list("wxyz"))
    for X in (frame, convert(points, tmp_path / "store")):
        model = fit_kmeans(X, classes[predicted], method="fast-filtering", alpha=(0.1, 0.2), metric="cosine")
        model.save(tmp_path / "model", overwrite=True)
        for restored in (LearningAugmentedKMeans.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            assert_same_fit(restored, model)
            assert (restored.alpha_, restored.report_, restored.metric) == (model.alpha_, model.report_, "cosine")
            np.testing.assert_array_equal(restored.predict(X), np.asarray(model.labels_))
    assert sorted(os.listdir(tmp_path / "model")) == ["centers.npy", "labels.zarr", "report.json"]
    with pytest.raises(InputError, match="already exists"):
        model.save(tmp_path / "model")
    np.save(tmp_path / "model/centers.npy", model.cluster_centers_ + 1)
    with pytest.raises(StoreError, match="damaged or was changed"):
        load_model(tmp_path / "model")


def test_fit_without_compute_labels_finds_only_centers():
    points, predicted, _ = oracles.make_blobs(900, 4, 3)
    model = fit_kmeans(points, predicted).set_params(compute_labels=False).fit(points, predicted)
    assert not hasattr(model, "labels_")
    assert not hasattr(model, "inertia_")
    assert model.report_["cost"] is None
    np.testing.assert_allclose(model.cluster_centers_, fit_kmeans(points, predicted).cluster_centers_)


def test_scikit_learn_pipeline_forwards_predictions():
    points, predicted, truth = oracles.make_blobs(900, 4, 3)
    pipeline = make_pipeline(StandardScaler(), LearningAugmentedKMeans(random_state=0))
    np.testing.assert_array_equal(pipeline.fit_predict(points, predicted + 10), truth + 10)
    assert pipeline.set_output(transform="pandas").fit_transform(points, predicted).shape == (900, 3)


def get_expected_failed_checks(estimator):
    return {"check_sample_weight_equivalence_on_dense_data": "repeating a row changes the random draws"}


@parametrize_with_checks([LearningAugmentedKMeans()], expected_failed_checks=get_expected_failed_checks)
@pytest.mark.filterwarnings("default")
def test_kmeans_passes_scikit_learn_checks(estimator, check):
    check(estimator)
