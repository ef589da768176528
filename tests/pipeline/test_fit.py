"""`fit_model`, `plan_fit` and the functions that apply a `FittedModel`, called without an estimator."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans, export
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.pipeline.fitting.fit import fit_model, plan_fit
from lakm_scale.pipeline.job_options import JobOptions, split_options
from lakm_scale.pipeline.model_io import read_model
from lakm_scale.pipeline.parameters import KCenterParameters, KMeansParameters
from lakm_scale.pipeline.predict import compute_cost, compute_distances, predict_labels

POINTS, PREDICTED, _ = oracles.make_blobs(600, 4, 3)
MEAN_PARAMETERS = KMeansParameters(method="mean")


def test_fitted_model_matches_numpy_oracle():
    model = fit_model(MEAN_PARAMETERS, POINTS, PREDICTED)
    expected_centers = np.array([POINTS[label == PREDICTED].mean(axis=0) for label in range(3)])
    squared_distances = oracles.compute_squared_distances(POINTS, expected_centers)
    expected_labels = squared_distances.argmin(axis=1)
    np.testing.assert_allclose(model.centers, expected_centers)
    np.testing.assert_array_equal(model.labels[:], expected_labels)
    np.testing.assert_allclose([model.inertia, compute_cost(model, POINTS)], squared_distances.min(axis=1).sum())
    np.testing.assert_allclose(compute_distances(model, POINTS) ** 2, squared_distances)
    prediction = predict_labels(model, POINTS)
    np.testing.assert_array_equal(prediction.labels[:], expected_labels)
    np.testing.assert_array_equal(prediction.sizes, np.bincount(expected_labels))


def test_fitted_model_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit_model(MEAN_PARAMETERS, POINTS, PREDICTED).centers = None


def test_fitted_model_is_accepted_as_estimator(tmp_path):
    model = fit_model(MEAN_PARAMETERS, POINTS, PREDICTED + 10)
    export(model, centers=tmp_path / "centers.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "centers.npy"), model.centers)
    assert LearningAugmentedKMeans(init=model, random_state=0).fit(POINTS).classes_.tolist() == [10, 11, 12]


def test_fit_with_model_out_returns_labels_of_saved_model(tmp_path):
    model = fit_model(MEAN_PARAMETERS, POINTS, PREDICTED, model_out=tmp_path / "model")
    loaded = read_model(tmp_path / "model")
    assert loaded.report == model.report
    np.testing.assert_array_equal(loaded.centers, model.centers)
    np.testing.assert_array_equal(loaded.labels[:], model.labels[:])


@pytest.mark.parametrize("function", [fit_model, plan_fit])
def test_labels_out_with_model_out_is_rejected(function, tmp_path):
    with pytest.raises(InputError, match="not both"):
        function(MEAN_PARAMETERS, POINTS, PREDICTED, labels_out=tmp_path / "labels", model_out=tmp_path / "model")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("parameters", "job"),
    [
        (KMeansParameters(tol=2), JobOptions()),
        (KMeansParameters(method="ergun", alpha=0.4), JobOptions()),
        (KMeansParameters(init=np.zeros((3, 5))), JobOptions()),
        (KMeansParameters(), JobOptions(on_nonfinite="drop")),
        (KCenterParameters(n_outliers=1.5), JobOptions()),
        (KCenterParameters(n_clusters=601), JobOptions()),
    ],
)
def test_plan_raises_same_error_as_fit(parameters, job):
    with pytest.raises(InputError) as plan_error:
        plan_fit(parameters, POINTS, PREDICTED, job=job)
    with pytest.raises(InputError) as fit_error:
        fit_model(parameters, POINTS, PREDICTED, job=job)
    assert str(plan_error.value) == str(fit_error.value)


def test_plan_does_not_advance_random_generator():
    rng = np.random.default_rng(0)
    plan_fit(KMeansParameters(random_state=rng), POINTS, PREDICTED)
    assert rng.random() == np.random.default_rng(0).random()


def test_outlier_fit_ignores_label_column_of_table(tmp_path):
    pd.DataFrame(POINTS, columns=list("abcd")).assign(kind=PREDICTED).to_parquet(tmp_path / "table.parquet")
    arguments = (KCenterParameters(n_clusters=3, random_state=0), tmp_path / "table.parquet")
    read_options = ReadOptions(label_column="kind")
    assert plan_fit(*arguments, read_options=read_options)["notes"] == []
    assert fit_model(*arguments, read_options=read_options).centers.shape == (3, 4)


def test_split_options_rejects_unknown_keyword():
    assert split_options({"n_jobs": 2, "max_rows": 5}) == (JobOptions(n_jobs=2), ReadOptions(max_rows=5))
    with pytest.raises(TypeError, match="'n_job'"):
        split_options({"n_job": 2})
