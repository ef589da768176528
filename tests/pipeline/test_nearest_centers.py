"""`find_nearest_centers`, `from_centers`, and the same through `lakm predict`."""

import gc

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from lakm_scale import KCenter, LearningAugmentedKMeans, LearningAugmentedKMedian, convert, export, load_model
from lakm_scale.cli import main
from lakm_scale.errors import InputError

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(3000, 9))
CENTERS = RNG.normal(size=(12, 9))
CLASSES = np.array(list("lkjihgfedcba"))


def get_expected(model, points, n_centers):
    distances = model.transform(points)
    order = np.argsort(distances, axis=1, kind="stable")[:, :n_centers]
    return model.classes_[order], np.take_along_axis(distances, order, axis=1)


def run_cli(command_line):
    return CliRunner().invoke(main, command_line.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("estimator_class", "metric"),
    [
        (LearningAugmentedKMeans, "euclidean"),
        (LearningAugmentedKMeans, "cosine"),
        (LearningAugmentedKMedian, "euclidean"),
        pytest.param(LearningAugmentedKMedian, "manhattan", marks=pytest.mark.slow),
    ],
)
def test_nearest_centers_are_the_smallest_distances_of_transform(estimator_class, metric):
    model = estimator_class.from_centers(CENTERS, CLASSES, metric=metric)
    for n_centers in 1, 2, 12:
        labels, distances = model.find_nearest_centers(POINTS, n_centers)
        expected_labels, expected_distances = get_expected(model, POINTS, n_centers)
        np.testing.assert_array_equal(labels, expected_labels)
        np.testing.assert_allclose(distances, expected_distances, rtol=1e-10)
    np.testing.assert_array_equal(model.predict(POINTS), labels[:, 0])


def test_results_for_a_store_are_lazy_and_in_input_order(client, small_partitions, tmp_path):
    points = POINTS.copy()
    points[17, 3] = np.nan
    convert(points, tmp_path / "store", labels=np.arange(3000) % 7, on_nonfinite="skip")
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    model = LearningAugmentedKMeans.from_centers(CENTERS, on_nonfinite="skip", scratch_dir=scratch)
    expected_labels, expected_distances = get_expected(model, points, 3)
    expected_labels[17] = -1
    labels, distances = model.find_nearest_centers(tmp_path / "store", 3)
    assert labels.npartitions > 1
    np.testing.assert_array_equal(labels[5:2000, 1:].compute(), expected_labels[5:2000, 1:])
    del labels
    gc.collect()
    np.testing.assert_allclose(distances.compute(), expected_distances)
    del distances
    gc.collect()
    assert not list(scratch.iterdir())
    labels, distances = model.set_params(client=client).find_nearest_centers(points, 3)
    assert isinstance(labels, np.ndarray)
    np.testing.assert_array_equal(labels, expected_labels)
    np.testing.assert_allclose(distances, expected_distances)


def test_model_from_centers_saves_loads_and_prints(tmp_path):
    LearningAugmentedKMeans.from_centers(CENTERS, CLASSES.tolist(), metric="cosine").save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    assert (model.metric_, model.n_clusters, model.n_features_in_) == ("cosine", 12, 9)
    unit_centers = CENTERS / np.linalg.norm(CENTERS, axis=1, keepdims=True)
    np.testing.assert_array_equal(model.predict(POINTS), CLASSES[(POINTS @ unit_centers.T).argmax(axis=1)])
    assert "without a fit" in str(model.report_)
    assert "without a fit" in model._repr_mimebundle_()["text/html"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS[0]), r"shape \(n_clusters, n_features\)"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS * np.nan), "center 0 contains NaN"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS * 0, metric="cosine"), "center 0 is all zero"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS, [1, 2]), "one label for each center"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS, [1] * 12), "distinct"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS, metric="manhattan"), "metric must be"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS, standardize=True), "lack the scaling"),
        (lambda: KCenter.from_centers(CENTERS), "outlier radius"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS).find_nearest_centers(POINTS, 13), "12 clusters, got 13"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS).find_nearest_centers(POINTS, 0), "n_centers must be"),
        (lambda: LearningAugmentedKMeans.from_centers(CENTERS).find_nearest_centers(POINTS * 1e200, 3), "too large"),
    ],
)
def test_invalid_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_command_writes_ids_labels_and_distances_from_a_file_of_centers(small_partitions, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = LearningAugmentedKMeans.from_centers(CENTERS, CLASSES, metric="cosine")
    export(model, centers="centers.csv")
    ids = [f"doc{index}" for index in range(3000)]
    pd.DataFrame(POINTS).add_prefix("x").assign(id=ids).to_parquet("x.parquet")
    command = "predict centers.csv x.parquet --id-column id --metric cosine"
    assert run_cli(f"{command} --n-centers 2 --distances --out nearest.parquet").exit_code == 0
    table = pd.read_parquet("nearest.parquet")
    labels, distances = get_expected(model, POINTS, 2)
    assert list(table) == ["id", "label", "distance", "label_2", "distance_2"]
    assert table["id"].tolist() == ids
    np.testing.assert_array_equal(table[["label", "label_2"]], labels)
    np.testing.assert_allclose(table[["distance", "distance_2"]], distances, rtol=1e-9)
    assert run_cli(f"{command} --out labels.csv").exit_code == 0
    np.testing.assert_array_equal(pd.read_csv("labels.csv")["label"], labels[:, 0])
    assert ".parquet, .csv, .tsv" in run_cli(f"{command} --distances --out labels.zarr").output
    centers_text = (tmp_path / "centers.csv").read_text()
    assert run_cli(f"{command} --out centers.csv --overwrite").exit_code != 0
    assert (tmp_path / "centers.csv").read_text() == centers_text
