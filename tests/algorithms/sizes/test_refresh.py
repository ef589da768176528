"""A refresh from `init`, and `max_changed_fraction`."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from support.fits import assert_identical
from support.sizes import assert_consistent, compute_distances, fit_model, make_uneven_rows

from lakm_scale import load_model
from lakm_scale.cli import main
from lakm_scale.errors import InputError

OLD_ROW_COUNT = 4000


@pytest.fixture(scope="module")
def drifted():
    """Uniform rows in a square, followed by rows beyond one corner; a model of the former; and the predictions."""
    rng = np.random.default_rng(0)
    points = np.concatenate([rng.uniform(1, 11, (OLD_ROW_COUNT, 2)), rng.uniform(10, 13, (500, 2))]).astype(np.float32)
    model = fit_model(points[:OLD_ROW_COUNT], target_cluster_size=100, max_cluster_size=150)
    return points, model, np.append(model.labels_, np.full(500, -1))


def count_changes(model, predictions):
    return np.count_nonzero((model.labels_ != predictions) & (predictions >= 0))


@pytest.mark.parametrize("assignment", ["exact", "approximate"])
def test_refresh_adds_clusters_where_rows_arrived(small_partitions, drifted, assignment):
    points, old, predictions = drifted
    model = fit_model(
        points, predictions, init=old, target_cluster_size=100, max_cluster_size=150, assignment=assignment
    )
    assert model.classes_.tolist() == list(range(45))
    assert np.bincount(model.labels_).max() <= 150
    assert (model.cluster_centers_[40:] > 9).all(axis=1).sum() >= 4
    is_unmoved = (model.cluster_centers_[:40] == old.cluster_centers_).all(axis=1)
    assert is_unmoved.sum() == 45 - model.report_["sizes"]["retrained_clusters"] >= 30
    assert model.report_["rows_changed"] == count_changes(model, predictions) < 200
    assert model.inertia_ < 1.05 * fit_model(points, target_cluster_size=100, max_cluster_size=150).inertia_
    distances = compute_distances(model, points)
    assert model.inertia_ == pytest.approx(distances[np.arange(len(points)), model.labels_].sum(), rel=1e-9)
    assert np.mean(model.labels_ == distances.argmin(axis=1)) > 0.96


def test_starved_clusters_merge_to_split_oversized_one(drifted):
    points, old, predictions = drifted
    is_kept = ~np.isin(predictions, [0, 1, 2]) | (np.arange(len(points)) % 20 == 0)
    model = fit_model(points[is_kept], predictions[is_kept], init=old, max_cluster_size=180)
    assert len(model.classes_) == 40
    assert model.report_["sizes"]["merges"] >= 2
    assert np.bincount(model.labels_).max() <= 180
    assert count_changes(model, predictions[is_kept]) < 400
    assert_consistent(model, points[is_kept])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("has_predictions", [False, True])
def test_refresh_without_trustworthy_predictions_retrains_all(metric, has_predictions):
    points = make_uneven_rows(2000)
    old = fit_model(points[:1000], n_clusters=10, metric=metric)
    predictions = np.arange(2000) % 11 - 1 if has_predictions else None
    model = fit_model(points, predictions, init=old, target_cluster_size=100)
    assert model.report_["sizes"]["retrained_clusters"] == 20
    assert min(model.report_["clusters"]["size"]) > 0
    assert_consistent(model, points)


def test_text_classes_keep_their_rows_and_new_clusters_get_unused_names(drifted):
    points, _, predictions = drifted
    names = np.array([f"list {label}" if label >= 0 else "-1" for label in predictions])
    named = fit_model(points[:OLD_ROW_COUNT], names[:OLD_ROW_COUNT])
    model = fit_model(points, names, init=named, target_cluster_size=100)
    assert set(model.classes_) - set(named.classes_) == {f"cluster_{index}" for index in range(5)}
    assert np.mean(model.labels_[:OLD_ROW_COUNT] == names[:OLD_ROW_COUNT]) > 0.8
    assert_consistent(model, points)


@pytest.mark.parametrize("fraction", [0, 0.05, 0.29])
def test_change_limit_keeps_moves_that_gain_most(small_partitions, fraction):
    points = make_uneven_rows(3100)
    predictions = np.where(np.arange(3100) < 3000, np.arange(3100) % 4, -1)
    weights = np.random.default_rng(0).uniform(0.5, 2, 3100)
    model = fit_model(points, predictions, weights, method="mean", max_changed_fraction=fraction)
    distances = compute_distances(model, points)
    gains = (weights * (distances[np.arange(3100), predictions] - distances.min(axis=1)))[:3000]
    expected = distances.argmin(axis=1)
    held_rows = np.argsort(-gains)[round(fraction * 3000) :]
    expected[held_rows] = predictions[held_rows]
    np.testing.assert_array_equal(model.labels_, expected)
    assert model.inertia_ == pytest.approx(distances[np.arange(3100), expected] @ weights, rel=1e-9)


def test_centers_follow_rows_that_change_limit_holds_back():
    points = make_uneven_rows(1000)
    predictions = np.arange(1000) % 4
    model = fit_model(points, predictions, max_changed_fraction=0)
    np.testing.assert_array_equal(model.labels_, predictions)
    means = [points[predictions == label].mean(axis=0) for label in range(4)]
    np.testing.assert_allclose(model.cluster_centers_, means, rtol=1e-5)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.1])
def test_both_limits_hold_in_refresh(small_partitions, drifted, fraction):
    points, old, predictions = drifted
    limit = np.bincount(old.labels_).max()
    model = fit_model(points, predictions, init=old, max_cluster_size=limit, max_changed_fraction=fraction)
    assert np.bincount(model.labels_).max() <= limit
    assert count_changes(model, predictions) <= fraction * OLD_ROW_COUNT
    assert_consistent(model, points)


def test_conflicting_limits_are_refused_and_remedies_work():
    points = make_uneven_rows(900)
    predictions = np.repeat([0, 1, 2], [500, 200, 200])
    with pytest.raises(InputError, match="requires moving 150 predicted rows") as error:
        fit_model(points, predictions, max_cluster_size=350, max_changed_fraction=0.1)
    fraction, limit = re.search(r"at least ([\d.]+), or max_cluster_size to (\d+)", str(error.value)).groups()
    model = fit_model(points, predictions, max_cluster_size=350, max_changed_fraction=float(fraction))
    assert count_changes(model, predictions) == 150
    assert np.bincount(model.labels_).max() == 350
    model = fit_model(points, predictions, max_cluster_size=int(limit), max_changed_fraction=0.1)
    assert count_changes(model, predictions) <= 90
    with pytest.raises(InputError, match="needs a cluster for each of the 3 predicted labels"):
        fit_model(points, predictions, n_clusters=2, max_changed_fraction=0.5)


def test_refresh_on_cluster_equals_threads(small_partitions, drifted, client):
    points, old, predictions = drifted
    parameters = {"init": old, "target_cluster_size": 100, "max_cluster_size": 130, "assignment": "approximate"}
    assert_identical(
        fit_model(points, predictions, client=client, **parameters), fit_model(points, predictions, **parameters)
    )


def test_daily_commands(small_partitions, drifted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("old.npy", drifted[0][:OLD_ROW_COUNT])
    np.save("new.npy", drifted[0][OLD_ROW_COUNT:])
    sizes = "--target-cluster-size 100 --max-cluster-size 150"
    for command in (
        "convert old.npy rows.zarr",
        f"fit rows.zarr {sizes} --out first",
        "append new.npy rows.zarr",
        f"fit rows.zarr {sizes} --labels first --init first --max-changed-fraction 0.02 --out second --dry-run",
        f"fit rows.zarr {sizes} --labels first --init first --max-changed-fraction 0.02 --out second",
    ):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    first, second = (np.asarray(load_model(name).labels_) for name in ("first", "second"))
    assert np.count_nonzero(second[:OLD_ROW_COUNT] != first) <= 80
    assert np.bincount(second).max() <= 150
    assert len(json.loads((tmp_path / "second" / "report.json").read_text())["clusters"]["size"]) == 45
