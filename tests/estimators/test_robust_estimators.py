"""The k-median estimator and the estimators with outliers, through their public API and the CLI."""

import json
import os
import pickle

import numpy as np
import pytest
import zarr
from click.testing import CliRunner
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import oracles, robust_oracles

from lakm_scale import InputError, KCenter, LearningAugmentedKMedian, StoreError, ThresholdedKMeans, convert, load_model
from lakm_scale.cli import main

DEFAULT_MODELS = {
    "kmedian": LearningAugmentedKMedian(3, random_state=0),
    "kmedian --metric manhattan": LearningAugmentedKMedian(3, metric="manhattan", random_state=0),
    "thresholded-kmeans --n-outliers 0.02": ThresholdedKMeans(3, n_outliers=0.02, random_state=0),
    "kcenter --n-outliers 33 --radius 60": KCenter(3, n_outliers=33, radius=60, random_state=0),
}
NAMED_METHOD_MODELS = {
    f"{method} {metric}": LearningAugmentedKMedian(method=method, alpha=[0.1, 0.2], metric=metric, random_state=0)
    for method in ("nguyen", "ergun", "fast-sampling")
    for metric in ("euclidean", "manhattan")
}
OUTLIER_ESTIMATORS = [ThresholdedKMeans, KCenter]
parametrize_default_models = pytest.mark.parametrize("model", DEFAULT_MODELS.values(), ids=DEFAULT_MODELS)


def check_against_oracle(model, points, weights=None):
    """Assert that the cost and the score equal those of the oracle at the model's centers. Return its labels."""
    if isinstance(model, LearningAugmentedKMedian):
        distances = robust_oracles.compute_distances(points, model.cluster_centers_, model.metric_)
        labels = distances.argmin(axis=1)
        cost = (distances.min(axis=1) * (1 if weights is None else weights)).sum()
        objective_value = cost
    else:
        outlier_weight = model.n_outliers
        if not isinstance(outlier_weight, int):
            outlier_weight = int(outlier_weight * len(points)) if weights is None else outlier_weight * weights.sum()
        labels, cost, radius = robust_oracles.trim_outliers(points, model.cluster_centers_, outlier_weight, weights)
        objective_value = radius if isinstance(model, KCenter) else cost
    np.testing.assert_allclose([model.inertia_, model.report_["cost"]], [cost, objective_value], rtol=1e-11)
    np.testing.assert_allclose(model.score(points, sample_weight=weights), -objective_value, rtol=1e-11)
    return labels


@pytest.mark.parametrize(
    ("model", "dtype"),
    [(model, dtype) for model in DEFAULT_MODELS.values() for dtype in ("uint8", "float32")]
    + list(
        zip(NAMED_METHOD_MODELS.values(), ["float32", "uint8", "uint8", "float32", "uint8", "float32"], strict=True)
    ),
    ids=lambda value: " ".join(str(value).split()),
)
def test_fit_is_identical_across_inputs_and_executors(model, dtype, client, tmp_path, set_chunking):
    set_chunking(segment_bytes=50_000 * np.dtype(dtype).itemsize)
    points, predicted, _ = oracles.make_blobs(25_000, 6, 3, dtype, spread=25)
    vector_file = tmp_path / ("x.u8bin" if dtype == "uint8" else "x.fbin")
    vector_file.write_bytes(np.array(points.shape, "<u4").tobytes() + points.tobytes())
    store = convert(points, tmp_path / "store", labels=predicted)
    expected = clone(model).fit(points, predicted)
    np.testing.assert_array_equal(expected.labels_, check_against_oracle(expected, points))
    robust_oracles.assert_same_model(clone(model).set_params(client=client).fit(vector_file, predicted), expected)
    serial_model = clone(model).set_params(n_jobs=1).fit(store)
    assert serial_model.report_["phases"][-1]["tasks"] > 1
    robust_oracles.assert_same_model(serial_model, expected, rtol=1e-9)
    for job_options in ({"n_jobs": 2}, {"client": client}):
        robust_oracles.assert_same_model(clone(model).set_params(**job_options).fit(store), serial_model)


@parametrize_default_models
@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_predict_and_transform_match_oracle(model, dtype, tmp_path):
    points, predicted, _ = oracles.make_blobs(2000, 9, 3, dtype, spread=20)
    model = clone(model).fit(points, predicted)
    new_points = np.concatenate([points[::3], np.full((1, 9), 127, dtype)])
    distances = robust_oracles.compute_distances(
        new_points, model.cluster_centers_, getattr(model, "metric_", "euclidean")
    )
    labels = np.where(
        distances.min(axis=1) > getattr(model, "radius_", np.inf) * (1 + 1e-14), -1, distances.argmin(axis=1)
    )
    assert (labels[-1] == -1) == hasattr(model, "radius_")
    for X in (new_points, convert(new_points, tmp_path / "store")):
        np.testing.assert_array_equal(model.predict(X), labels)
        np.testing.assert_allclose(np.asarray(model.transform(X)), distances, rtol=1e-12)


@parametrize_default_models
def test_fit_with_weights_and_skipped_rows(model, tmp_path, small_partitions):
    points, predicted, _ = oracles.make_blobs(25_000, 4, 3, "float32", spread=20)
    weights = np.arange(25_000) % 5 * 0.25
    is_invalid = np.arange(25_000) % 997 == 2
    points[is_invalid, 1] = np.nan
    with pytest.raises(InputError, match="row 2 "):
        clone(model).fit(points[:900], predicted[:900])
    store = convert(points, tmp_path / "store", labels=predicted, on_nonfinite="skip")
    for X, sample_weight in ((points, None), (store, weights)):
        fitted = clone(model).set_params(on_nonfinite="skip").fit(X, predicted, sample_weight)
        labels = np.asarray(fitted.labels_)
        valid_weights = None if sample_weight is None else sample_weight[~is_invalid]
        np.testing.assert_array_equal(
            labels[~is_invalid], check_against_oracle(fitted, points[~is_invalid], valid_weights)
        )
        assert (labels[is_invalid] == -1).all()
        assert (np.asarray(fitted.predict(X))[is_invalid] == -1).all()
        assert fitted.report_["input"]["skipped_rows"] == is_invalid.sum()


@pytest.mark.parametrize("flags", DEFAULT_MODELS)
def test_cli_and_saved_models_match_estimator(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, predicted, _ = oracles.make_blobs(3000, 6, 3, "float32")
    store = convert(points, "store", labels=predicted)
    expected = clone(DEFAULT_MODELS[flags]).fit(points, predicted)
    result = CliRunner().invoke(main, f"fit store --out model -k 3 --seed 0 --json --estimator {flags}")
    assert json.loads(result.stdout)["cost"] == pytest.approx(expected.report_["cost"])
    assert CliRunner().invoke(main, "predict model store --out new.zarr").exit_code == 0
    np.testing.assert_array_equal(zarr.open_array("new.zarr", mode="r")[:], expected.labels_)
    expected.save("saved")
    for loaded_model in (load_model("model"), type(expected).load("saved"), pickle.loads(pickle.dumps(expected))):
        robust_oracles.assert_same_model(loaded_model, expected, rtol=1e-9)
        assert loaded_model.score(store) == pytest.approx(expected.score(points))
        assert ("outliers" in str(loaded_model.report_)) == hasattr(expected, "radius_")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--estimator kmedian --n-outliers 3", "--n-outliers does not apply"),
        ("--estimator thresholded-kmeans --radius 1", "--radius does not apply"),
        ("--estimator kcenter --labels x.npy", "--labels does not apply"),
        ("--estimator kcenter --n-outliers many", "give a count"),
        ("--estimator kcenter --n-outliers 50", "leaves nothing to cluster"),
        ("--estimator kmedian --metric cosine", "'manhattan'"),
    ],
)
def test_cli_rejects_inapplicable_flags(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", np.arange(100.0).reshape(50, 2))
    result = CliRunner().invoke(main, f"fit x.npy --out model {flags}", catch_exceptions=False)
    assert result.exit_code != 0
    assert message in result.stderr
    assert os.listdir() == ["x.npy"]


@parametrize_default_models
def test_fit_names_corrupt_chunk_and_cleans_scratch_space(model, tmp_path):
    points, predicted, _ = oracles.make_blobs(100_000, 8, 3, "float32")
    store = convert(points, tmp_path / "store", labels=predicted)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    chunk = next((tmp_path / "store/segments/0/points").glob("c.*"))
    chunk.write_bytes(bytes([chunk.read_bytes()[0] ^ 1]) + chunk.read_bytes()[1:])
    with pytest.raises(StoreError, match=chunk.name):
        clone(model).set_params(scratch_dir=scratch).fit(store, labels_out=tmp_path / "labels")
    assert (sorted(os.listdir(tmp_path)), os.listdir(scratch)) == (["scratch", "store"], [])


@pytest.mark.parametrize("estimator", OUTLIER_ESTIMATORS)
def test_outlier_fit_on_hand_computed_cases(estimator):
    column = np.array([0.0, 1, 2, 100, 10, 11, 12])[:, None]
    model = estimator(2, n_outliers=1, random_state=0).fit(column)
    assert sorted(model.cluster_centers_[:, 0]) == [1, 11]
    assert (model.inertia_, model.radius_, model.labels_[3]) == (4, 1, -1)
    constant_model = estimator(5, n_outliers=0.29, random_state=0).fit(np.tile([3, 4], (100, 1)))
    assert (constant_model.inertia_, constant_model.radius_) == (0, 0)
    np.testing.assert_array_equal(constant_model.labels_, [-1] * 29 + [0] * 71)
    weighted_model = estimator(2, n_outliers=1 / 7, random_state=0).fit(column, sample_weight=np.full(7, 0.1))
    assert (weighted_model.radius_, weighted_model.n_outliers_) == (pytest.approx(1), 1)
    assert estimator(2, n_outliers=0).fit(column).predict([[1e6]]) != -1


@pytest.mark.parametrize("estimator", OUTLIER_ESTIMATORS)
def test_extra_centers_and_invalid_parameters(estimator):
    points = oracles.make_blobs(200, 3, 4)[0]
    for extra_centers, center_count in ((3, 13), (0.3, 13), (0.21, 13), (1.0, 20)):
        assert (
            len(np.unique(estimator(10, extra_centers=extra_centers).fit(points).cluster_centers_, axis=0))
            == center_count
        )
    for parameters in ({"n_outliers": -1}, {"n_outliers": 1.0}, {"n_outliers": "1%"}, {"extra_centers": np.nan}):
        with pytest.raises(InputError, match=f"{next(iter(parameters))} must be"):
            estimator(**parameters).fit(points)
    with pytest.raises(InputError, match="fewer than n_clusters=201"):
        estimator(200, extra_centers=1).fit(points)


def test_kcenter_uses_given_radius_and_reports_infeasible_one():
    points, _, _ = robust_oracles.make_planted_clusters(2000, 3, 4, 20)
    feasible_model = KCenter(4, n_outliers=20, radius=1, random_state=0).fit(points)
    infeasible_model = KCenter(4, n_outliers=20, radius=0.1, random_state=0).fit(points)
    assert feasible_model.radius_ <= 2
    assert (feasible_model.report_["outliers"]["drawn_at_radius"], feasible_model.report_["notes"]) == (1, [])
    assert "twice radius=0.1" in str(infeasible_model.report_)


@parametrize_default_models
def test_estimator_in_scikit_learn_pipeline(model):
    points, predicted, true_labels = oracles.make_blobs(900, 4, 3)
    pipeline = make_pipeline(StandardScaler(), clone(model))
    labels = pipeline.fit_predict(points, predicted)
    assert len(set(zip(labels[labels >= 0], true_labels[labels >= 0], strict=True))) == 3
    np.testing.assert_array_equal(pipeline.predict(points), labels)
    assert pipeline.set_output(transform="pandas").fit_transform(points, predicted).shape == (900, 3)


@parametrize_with_checks(
    [LearningAugmentedKMedian(), LearningAugmentedKMedian(metric="manhattan"), ThresholdedKMeans(), KCenter()],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "as for KMeans: the random draws differ"
    },
)
@pytest.mark.filterwarnings("default")
def test_robust_estimator_passes_scikit_learn_checks(estimator, check):
    check(estimator)
