"""`standardize` and `on_nonfinite="impute"`, against rows that NumPy preprocessed."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support import oracles
from support.fits import assert_identical, make_model

from lakm_scale import InputError, LearningAugmentedKMeans, StoreError, convert, export, load_model
from lakm_scale.cli import main

pytestmark = pytest.mark.usefixtures("small_partitions")
BOTH = {"standardize": True, "on_nonfinite": "impute"}


def make_mixed_units(missing_fraction=0.0):
    points, predicted, _ = oracles.make_blobs(3000, 4, 3)
    points = points * [1, 1e4, 1e-3, 5] + [0, 1e9, 0, -7]
    points[np.random.default_rng(0).random(points.shape) < missing_fraction] = np.nan
    return points, predicted


def preprocess(points, weights=None):
    """Return the imputed and standardized rows, the means and the standard deviations."""
    masked = np.ma.array(np.nan_to_num(points, posinf=0), mask=~np.isfinite(points), dtype=np.float64)
    means = np.ma.average(masked, axis=0, weights=weights).filled(0)
    centered = (masked - means).filled(0)
    deviations = np.sqrt(np.average(centered**2, axis=0, weights=weights))
    return centered / deviations, means, deviations


def compute_distances(points, centers):
    return np.linalg.norm(points[:, None] - centers, axis=2)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_every_method_of_a_model_matches_the_oracle(is_weighted):
    points, predicted = make_mixed_units(0.05)
    points[7, 0] = np.inf
    original = points.copy()
    weights = np.random.default_rng(1).integers(4, size=len(points)) if is_weighted else None
    model = make_model("auto", **BOTH).fit(points, predicted, weights)
    rows, means, deviations = preprocess(points, weights)
    distances = compute_distances(rows, (model.cluster_centers_ - means) / deviations)
    cost = (distances.min(axis=1) ** 2 * (1 if weights is None else weights)).sum()
    np.testing.assert_array_equal(model.labels_, distances.argmin(axis=1))
    np.testing.assert_array_equal(model.predict(points[:50]), model.labels_[:50])
    np.testing.assert_allclose(model.transform(points[:50]), distances[:50], rtol=1e-6)
    assert model.inertia_ == pytest.approx(cost)
    assert model.score(points, sample_weight=weights) == pytest.approx(-cost)
    np.testing.assert_array_equal(points, original)


@pytest.mark.parametrize(
    "name", ["mean", *(pytest.param(name, marks=pytest.mark.slow) for name in ("det", "manhattan auto", "k-center"))]
)
def test_fit_equals_a_fit_on_preprocessed_rows(name):
    points, predicted = make_mixed_units(0.05)
    rows, means, deviations = preprocess(points)
    model = make_model(name, **BOTH).fit(points, predicted)
    expected = make_model(name).fit(rows, predicted)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    np.testing.assert_allclose((model.cluster_centers_ - means) / deviations, expected.cluster_centers_, atol=1e-6)


def test_skipped_rows_do_not_enter_the_statistics():
    points, predicted = make_mixed_units(0.05)
    is_finite = np.isfinite(points).all(axis=1)
    model = make_model("mean", standardize=True, on_nonfinite="skip").fit(points, predicted)
    expected = make_model("mean", standardize=True).fit(points[is_finite], predicted[is_finite])
    assert model.inertia_ == pytest.approx(expected.inertia_)
    assert (model.labels_[~is_finite] == -1).all()
    with pytest.raises(InputError, match="NaN or infinity"):
        expected.predict(points)


@pytest.mark.parametrize("standardize", [False, True])
def test_constant_and_empty_features_have_no_effect(standardize):
    points, predicted = make_mixed_units(0.05)
    padded = np.column_stack([points, np.full(len(points), 0.1), np.full(len(points), np.nan)])
    model = make_model("mean", standardize=standardize, on_nonfinite="impute").fit(padded, predicted)
    expected = make_model("mean", standardize=standardize, on_nonfinite="impute").fit(points, predicted)
    assert "Ignored for having no finite value: feature 5." in model.report_["notes"]
    np.testing.assert_allclose(model.cluster_centers_[:, 4:], [[0.1, 0]] * 3)
    padded[:, 5] = 1e6
    np.testing.assert_allclose(model.transform(padded), expected.transform(points), rtol=1e-6)


def test_input_without_a_finite_value_is_refused():
    with pytest.raises(InputError, match="no finite value"):
        LearningAugmentedKMeans(2, on_nonfinite="impute").fit(np.full((9, 2), np.nan))


def test_cosine_normalizes_last_and_skips_a_row_without_direction():
    points, predicted = make_mixed_units(0.05)
    points[0] = np.nan
    rows, *_ = preprocess(points)
    model = make_model("mean", metric="cosine", **BOTH).fit(points, predicted)
    expected = make_model("mean", metric="cosine", on_nonfinite="skip").fit(rows, predicted)
    assert model.labels_[0] == -1
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    np.testing.assert_array_equal(model.predict(points), expected.labels_)
    assert model.inertia_ == pytest.approx(expected.inertia_)


def test_8_bit_store_is_standardized_as_float32_in_one_planned_pass(tmp_path):
    points, predicted, _ = oracles.make_blobs(30_000, 4, 3, "uint8")
    store = convert(points, tmp_path / "store", labels=predicted)
    model = make_model("mean", standardize=True).fit(store)
    expected = make_model("mean").fit(preprocess(points)[0], predicted)
    np.testing.assert_array_equal(np.asarray(model.labels_), expected.labels_)
    assert model.inertia_ == pytest.approx(expected.inertia_, rel=1e-6)
    assert model.report_["passes"] == model.plan(store)["passes"] == expected.report_["passes"] + 1


def test_init_is_in_the_units_of_the_input_and_passes_on_standardize():
    points, _ = make_mixed_units()
    first = LearningAugmentedKMeans(3, standardize=True, random_state=0).fit(points)
    for parameters in ({"init": first}, {"init": first.cluster_centers_, "standardize": True}):
        second = LearningAugmentedKMeans(**parameters).fit(points)
        np.testing.assert_allclose(second.cluster_centers_, first.cluster_centers_)
        assert second.inertia_ == pytest.approx(first.inertia_)
    assert LearningAugmentedKMeans(init=first, standardize=False).fit(points).inertia_ > 1e6 * first.inertia_
    first.cluster_centers_ = first.cluster_centers_[::-1]
    np.testing.assert_array_equal(first.predict(points), 2 - first.labels_)


def test_saved_and_pickled_models_keep_the_preprocessing(tmp_path):
    points, predicted = make_mixed_units(0.05)
    model = make_model("mean", **BOTH).fit(points, predicted)
    model.save(tmp_path / "model")
    model.save(tmp_path / "model", overwrite=True)
    for restored in (load_model(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_identical(restored, model)
        np.testing.assert_array_equal(restored.transform(points), model.transform(points))
    export(tmp_path / "model", centers=tmp_path / "exported.npy")
    for path in (tmp_path / "exported.npy", tmp_path / "model/centers.npy"):
        np.testing.assert_array_equal(np.load(path), model.cluster_centers_)
    np.save(tmp_path / "model/standardized_centers.npy", np.zeros((3, 4)))
    with pytest.raises(StoreError, match="does not match"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("parameters", "version"), [({}, 1), ({"standardize": False}, 1), ({"on_nonfinite": "impute"}, 2), (BOTH, 2)]
)
def test_only_a_model_with_preprocessing_has_version_2(tmp_path, parameters, version):
    make_model("mean", **parameters).fit(*make_mixed_units()).save(tmp_path / "model")
    record = json.loads((tmp_path / "model/report.json").read_text())["model"]
    assert record["version"] == version
    assert ("standardize" in record["parameters"]) == (parameters == BOTH)


def test_pickle_without_the_new_parameters_still_predicts():
    points, predicted = make_mixed_units()
    model = make_model("mean").fit(points, predicted)
    del model.standardize
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(points), model.labels_)


def test_model_without_means_cannot_impute():
    points, predicted = make_mixed_units()
    with pytest.raises(InputError, match="feature means"):
        make_model("mean").fit(points, predicted).set_params(on_nonfinite="impute").predict(points)


def test_commands_impute_the_empty_cells_of_a_file_and_of_its_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, predicted = make_mixed_units(0.03)
    pd.DataFrame(points, columns=list("abcd")).to_csv("rows.csv", index=False)
    np.save("labels.npy", predicted)
    expected = make_model("mean", **BOTH).fit(points, predicted)
    with pytest.raises(InputError, match="Convert with on_nonfinite='skip'"):
        convert("rows.csv", "store", on_nonfinite="impute")
    convert("rows.csv", "store", on_nonfinite="skip")
    for source in ("rows.csv", "store"):
        for command in (
            f"fit {source} --labels labels.npy --method mean --standardize --on-nonfinite impute --out model",
            f"predict model {source} --out predicted.npy",
        ):
            result = CliRunner().invoke(main, [*command.split(), "--overwrite"])
            assert result.exit_code == 0, result.output
        np.testing.assert_array_equal(np.load("predicted.npy"), expected.labels_)


def test_cluster_gives_the_result_of_threads(client):
    points, predicted = make_mixed_units(0.05)
    model = make_model("mean", client=client, **BOTH).fit(points, predicted)
    assert_identical(model, make_model("mean", **BOTH).fit(points, predicted))
    np.testing.assert_array_equal(model.predict(points), model.labels_)


@pytest.mark.parametrize(
    ("fraction", "standardize", "has_note"), [(0.96, False, True), (0.94, False, False), (0.99, True, False)]
)
def test_note_on_a_feature_with_nearly_all_the_variance(fraction, standardize, has_note):
    rows, *_ = preprocess(make_mixed_units()[0])
    variances = [(1 - fraction) / 3] * 3 + [fraction]
    frame = pd.DataFrame(rows * np.sqrt(variances), columns=["a", "b", "c", "income"])
    notes = LearningAugmentedKMeans(3, standardize=standardize, random_state=0).fit(frame).report_["notes"]
    assert any("feature 'income' holds 9" in note for note in notes) == has_note
