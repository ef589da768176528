"""`correct_labels`, `lakm correct`, and the ranking of `suspects` by the same probability."""

import copy
import gc
import json
import re
import tracemalloc

import dask.array
import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from sklearn.datasets import load_digits

from lakm_scale import InputError, convert, correct_labels, suspects
from lakm_scale.algorithms.label_correction import budget
from lakm_scale.cli import main


@pytest.fixture
def set_budget(monkeypatch):
    def replace_fields(**changes):
        monkeypatch.setattr(budget, "DEFAULT_BUDGET", copy.replace(budget.DEFAULT_BUDGET, **changes))

    return replace_fields


def make_classes(n_rows, n_classes, n_features=8, modes_per_class=2, spread=0.15, frequencies=None):
    """Classes of several modes each, which one center cannot describe."""
    rng = np.random.default_rng(0)
    classes = rng.choice(n_classes, n_rows, p=frequencies)
    modes = rng.normal(size=(n_classes, modes_per_class, n_features))
    points = modes[classes, rng.integers(modes_per_class, size=n_rows)] + rng.normal(0, spread, (n_rows, n_features))
    return points.astype(np.float32), classes


def flip_labels(classes, rate, is_pairwise=False):
    rng = np.random.default_rng(1)
    n_classes = classes.max() + 1
    shifts = 1 if is_pairwise else rng.integers(1, n_classes, len(classes))
    return np.where(rng.random(len(classes)) < rate, (classes + shifts) % n_classes, classes)


def compute_calibration_error(probabilities, is_wrong):
    bins = np.minimum((10 * probabilities).astype(int), 9)
    return np.abs(np.bincount(bins, probabilities - is_wrong)).sum() / len(bins)


@pytest.mark.parametrize(("method", "max_wrong_rate"), [("neighbors", 0.03), ("clusters", 0.04)])
@pytest.mark.parametrize("is_pairwise", [False, True])
def test_digit_labels_are_corrected_and_calibrated(method, max_wrong_rate, is_pairwise):
    points, classes = load_digits(return_X_y=True)
    given = flip_labels(classes, 0.2, is_pairwise)
    result = correct_labels(points, given, method=method, random_state=0)
    assert np.mean(result.labels != classes) < max_wrong_rate
    assert compute_calibration_error(result.error_probability, given != classes) < 0.03
    expected_transitions = pd.crosstab(classes, given, normalize="index")
    np.testing.assert_allclose(result.transition_matrix, expected_transitions, atol=0.08)
    is_changed = result.labels != given
    assert (result.confidence[is_changed] >= 1 - result.error_probability[is_changed]).all()
    np.testing.assert_allclose(result.confidence[~is_changed], 1 - result.error_probability[~is_changed], atol=1e-6)


def test_tables_match_the_arrays(small_partitions):
    points, classes = make_classes(3000, 5)
    given = flip_labels(classes, 0.2)
    given[::7] = -1
    result = correct_labels(points, given, random_state=0)
    assert np.mean(result.labels != classes) < 0.005
    np.testing.assert_array_equal(np.isnan(result.error_probability), given == -1)
    frame = pd.DataFrame({"given": given, "corrected": result.labels, "probability": result.error_probability})
    labeled = frame.query("given >= 0")
    changed = labeled.query("given != corrected")
    summary = result.summary.to_pandas()
    assert summary.rows.tolist() == np.bincount(labeled.given).tolist()
    assert summary.changed.tolist() == np.bincount(changed.given).tolist()
    assert summary.filled.tolist() == np.bincount(result.labels[::7]).tolist()
    assert summary.corrected_rows.tolist() == np.bincount(result.labels).tolist()
    np.testing.assert_allclose(summary.error_rate, labeled.groupby("given").probability.mean(), rtol=1e-5)
    confusions = result.confusions.to_pandas().set_index(["given", "corrected"]).rows
    assert confusions.to_dict() == changed.groupby(["given", "corrected"]).size().to_dict()
    examples = result.examples.to_pandas()
    assert len(examples) == 50
    assert examples.error_probability.tolist() == result.error_probability[examples.row].tolist()
    assert (
        examples.groupby("given").error_probability.max().tolist()
        == changed.groupby("given").probability.max().tolist()
    )
    assert (result.report["changed_rows"], result.report["filled_rows"]) == (len(changed), len(given[::7]))


@pytest.mark.parametrize("n_features", [2, 30])
@pytest.mark.parametrize("separation", [0.7, 1.1, 1.4, 2, 3])
def test_overlap_is_not_mistaken_for_noise(separation, n_features):
    rng = np.random.default_rng(0)
    classes = rng.integers(2, size=3000)
    points = rng.normal(size=(3000, n_features))
    points[:, 0] += separation * classes
    result = correct_labels(points, classes, random_state=0)
    assert np.mean(result.labels != classes) <= 0.005
    if separation < 1:
        assert result.report["status"] == "overlapping"


def test_class_hidden_in_another_is_kept():
    points, classes = make_classes(3000, 6)
    classes[(classes == 0) & (np.arange(3000) % 4 == 0)] = 6
    np.testing.assert_array_equal(correct_labels(points, classes, random_state=0).labels, classes)


def test_noise_of_one_class_is_found():
    points, classes = make_classes(3000, 6)
    given = np.where(classes == 0, flip_labels(classes, 0.3, is_pairwise=True), classes)
    result = correct_labels(points, given, random_state=0)
    assert np.mean(result.labels != classes) < 0.005
    assert result.transition_matrix[0, 1] == pytest.approx(0.3, abs=0.06)


@pytest.mark.parametrize("method", ["neighbors", "clusters"])
@pytest.mark.parametrize("n_classes", [2, 200])
def test_uninformative_features_change_nothing(n_classes, method, caplog):
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, n_classes + 1)
    given = rng.choice(n_classes, 2000, p=frequencies / frequencies.sum())
    given[:20] = -1
    result = correct_labels(rng.normal(size=(2000, 8)).astype(np.float32), given, method=method, random_state=0)
    np.testing.assert_array_equal(result.labels, given)
    assert result.report["status"] == "uninformative"
    assert "do not predict the labels" in caplog.text


@pytest.mark.parametrize("method", ["neighbors", "clusters"])
@pytest.mark.parametrize("n_classes", [32, 33, 150])
def test_uneven_classes_on_both_sides_of_the_dense_limit(n_classes, method):
    frequencies = 30 ** -np.linspace(0, 1, n_classes)
    points, classes = make_classes(8000, n_classes, modes_per_class=1, frequencies=frequencies / frequencies.sum())
    given = flip_labels(classes, 0.2)
    result = correct_labels(points, given, method=method, random_state=0)
    assert np.mean(result.labels != classes) < 0.015
    assert compute_calibration_error(result.error_probability, given != classes) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("is_pairwise", [False, True])
def test_ten_thousand_classes_need_no_table_of_rows_by_classes(is_pairwise):
    points, classes = make_classes(300_000, 10_000, n_features=16, modes_per_class=1)
    given = flip_labels(classes, 0.2, is_pairwise)
    correct_labels(points[:5000], given[:5000] % 40, method="clusters")  # loads the kernels
    tracemalloc.start()
    result = correct_labels(points, given, random_state=0, memory_limit="600MB")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 600e6
    assert np.mean(result.labels != classes) < 0.03
    np.testing.assert_allclose(result.transition_matrix.sum(axis=1), 1)
    assert result.transition_matrix.diagonal().mean() == pytest.approx(0.8, abs=0.03)


def test_cosine_ignores_lengths_and_wide_rows_are_projected(set_budget):
    set_budget(max_dimensions=6)
    points, classes = make_classes(1500, 4, n_features=20)
    given = flip_labels(classes, 0.2)
    lengths = 2.0 ** np.random.default_rng(0).integers(-20, 20, (1500, 1))
    results = [correct_labels(X, given, metric="cosine", random_state=0) for X in (points, points * lengths)]
    assert np.mean(results[1].labels != classes) < 0.005
    np.testing.assert_allclose(results[0].error_probability, results[1].error_probability, atol=1e-4)


def test_standardize_restores_features_of_small_scale():
    points, classes = make_classes(1500, 4)
    points = np.column_stack([points, np.random.default_rng(0).normal(0, 1e4, (1500, 3))])
    given = flip_labels(classes, 0.2)
    results = [correct_labels(points, given, standardize=value, random_state=0) for value in (False, True)]
    assert np.mean(results[1].labels != classes) < 0.03 < np.mean(results[0].labels != classes)


@pytest.mark.parametrize("n_classes", [4, 40])
def test_probabilities_are_the_prior_of_their_row(n_classes):
    points, classes = make_classes(3000, n_classes, n_features=4, modes_per_class=1, spread=0.35)
    given = flip_labels(classes, 0.2)
    one_hot = np.eye(n_classes)[given]
    hard = correct_labels(points, given, random_state=0)
    np.testing.assert_allclose(
        correct_labels(points, one_hot, random_state=0).error_probability, hard.error_probability, atol=0.02
    )
    # Where the arg-max is wrong, the true class is a close second.
    soft = correct_labels(points, 0.5 * one_hot + 0.4 * np.eye(n_classes)[classes] + 0.1 / n_classes, random_state=0)
    assert np.mean(soft.labels != classes) < 0.7 * np.mean(hard.labels != classes)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_skipped_rows_keep_their_labels(metric):
    points, classes = make_classes(1000, 3)
    given = np.array(["ant", "bee", "cat"])[flip_labels(classes, 0.2)]
    invalid_rows = [7, 500] if metric == "cosine" else [7]
    points[500] = 0
    points[7, 1] = np.nan
    with pytest.raises(InputError, match="row 7 holds NaN"):
        correct_labels(points, given, metric=metric)
    result = correct_labels(points, given, metric=metric, on_nonfinite="skip", random_state=0)
    assert np.flatnonzero(np.isnan(result.error_probability)).tolist() == invalid_rows
    np.testing.assert_array_equal(result.labels[invalid_rows], given[invalid_rows])
    assert np.mean(result.labels != result.classes[classes]) < 0.01


@pytest.mark.parametrize("method", ["neighbors", "clusters"])
@pytest.mark.parametrize(
    ("points", "given"),
    [([[0.0], [1.0]], [0, 1]), (np.ones((100, 3)), np.arange(100) % 2 > 0), (np.eye(40) * 1e30, np.arange(40))],
)
def test_degenerate_inputs_are_unchanged(points, given, method):
    result = correct_labels(points, given, method=method, random_state=0)
    np.testing.assert_array_equal(result.labels, given)
    assert np.isfinite(result.error_probability).all()


@pytest.mark.parametrize(("max_row_cells", "method", "passes"), [(6000, "neighbors", 1), (5999, "clusters", 2)])
def test_threads_and_cluster_agree(max_row_cells, method, passes, client, tmp_path, small_partitions, set_budget):
    set_budget(max_row_cells=max_row_cells, sample_rows=3000, tuning_rows=2000, batch_rows=300)
    points, classes = make_classes(6000, 5)
    store = convert(points, tmp_path / "store", labels=flip_labels(classes, 0.2))
    events = []
    expected = correct_labels(store, random_state=0, n_jobs=1, progress=events.append)
    assert (expected.report["method"], expected.report["passes"]) == (method, passes)
    assert "correct" in {event.phase for event in events}
    for options in ({"n_jobs": 3}, {"client": client}):
        result = correct_labels(store, random_state=0, **options)
        assert (result.summary, result.examples) == (expected.summary, expected.examples)
        np.testing.assert_array_equal(result.transition_matrix, expected.transition_matrix)
        error_probability = result.error_probability
        del result
        gc.collect()  # the lazy array alone must keep its scratch space
        assert isinstance(error_probability, dask.array.Array)
        np.testing.assert_array_equal(error_probability, expected.error_probability)
    assert np.mean(expected.labels.compute() != classes) < 0.005


def test_advised_memory_limit_suffices():
    points, classes = make_classes(20_000, 3, n_features=128)
    with pytest.raises(InputError, match="memory_limit") as refusal:
        correct_labels(points, classes, method="clusters", memory_limit="32MB")
    advised_limit = re.findall(r"[\d.]+ ?[MG]i?B", str(refusal.value))[-1]
    assert correct_labels(points, classes, method="clusters", memory_limit=advised_limit).report["changed_rows"] == 0


def test_command_writes_ids_labels_and_probabilities(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    points, classes = make_classes(600, 2, n_features=3)
    names = np.array(["=1+1", "dog"])
    given = names[flip_labels(classes, 0.1)].astype(object)
    given[3] = None
    frame = pd.DataFrame(points, columns=list("xyz")).assign(key=[f"n{row}" for row in range(600)], kind=given)
    frame.to_csv("in.csv", index=False)

    def run_command(arguments):
        return CliRunner().invoke(
            main, f"correct in.csv --label-column kind --id-column key --seed 0 {arguments}".split()
        )

    report = json.loads(run_command("--out out.parquet --summary-out classes.csv --json").stdout)
    table = pd.read_parquet("out.parquet")
    assert list(table) == ["id", "label", "given", "error_probability", "confidence"]
    assert table.id.tolist() == frame.key.tolist()
    assert np.mean(table.label != names[classes]) < 0.01
    assert table.given.fillna("").tolist() == frame.kind.fillna("").tolist()
    assert report["changed_rows"] == (table.error_probability > 0.5).sum() > 0
    assert pd.read_csv("classes.csv").label.tolist() == ["'=1+1", "dog"]
    assert "already exists" in run_command("--out other.csv --summary-out classes.csv").stderr
    assert not (tmp_path / "other.csv").exists()
    assert "1 of 1 missing labels" in run_command("--out out.npy").stdout
    np.testing.assert_array_equal(np.load("out.npy")["error_probability"], table.error_probability)
    for _ in range(2):
        assert run_command("--out out.zarr --overwrite").exit_code == 0
    np.testing.assert_array_equal(zarr.open_group("out.zarr")["confidence"], table.confidence)
    assert run_command("--out in.csv --overwrite").exit_code == 1


def test_suspects_rank_by_the_same_probability():
    points, classes = load_digits(return_X_y=True)
    given = flip_labels(classes, 0.1)
    correction = correct_labels(points, given, random_state=0)
    table = suspects(points, given, top=100, random_state=0).table.to_pandas()
    assert table.error_probability.tolist() == np.sort(correction.error_probability)[::-1][:100].tolist()
    assert table.suggested.tolist() == correction.labels[table.row].tolist()
    by_margin = suspects(points, given, method="det", random_state=0).table.to_pandas()
    assert list(table) == [*by_margin, "error_probability"]
    shared = table.merge(by_margin, on=["row", "suggested"])
    assert len(shared) > 80
    np.testing.assert_allclose(shared.margin_x, shared.margin_y)


def test_suspects_of_a_single_class_are_empty():
    result = suspects(np.eye(9), np.zeros(9, int))
    assert (len(result.table), result.summary["rows"].to_pylist()) == (0, [9])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": None}, "at least 2 classes"),
        ({"y": np.zeros(9, int)}, "have 1"),
        ({"method": "det"}, "method must be"),
        ({"metric": "manhattan"}, "metric must be"),
        ({"out": "a.txt"}, "must end in"),
        ({"out": "a.csv", "summary_out": "a.csv"}, "its own path"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        correct_labels(**{"X": np.eye(9), "y": np.arange(9) % 2} | options)
