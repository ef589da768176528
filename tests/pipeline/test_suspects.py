"""`suspects` and `lakm suspects`."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from sklearn.datasets import load_digits
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans, convert, suspects
from lakm_scale.cli import main


def test_suspects_match_hand_computed_example():
    X = np.array([0, 1, 2, 3, 100, 100, 101, 102, 103, 2.0])[:, None]
    y = ["cat"] * 5 + ["dog"] * 5
    model = LearningAugmentedKMeans(method="det", alpha=0.2).fit(X, y)
    assert (model.cluster_centers_.ravel().tolist(), model.inertia_) == ([1.5, 101.5], 12.5)
    result = suspects(X, y, method="det", alpha=0.2)
    assert [tuple(row.values()) for row in result.table.to_pylist()] == [
        (9, "dog", "cat", 99.5, 0.5, 99),
        (4, "cat", "dog", 98.5, 1.5, 97),
    ]
    assert tuple(result.summary.to_pylist()[0].values()) == ("cat", 5, 1, 0.2, "dog", 1, None, 0, None, 0)


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(("dtype", "metric"), [("uint8", "euclidean"), ("float32", "cosine")])
def test_suspects_match_pandas_oracle(dtype, metric, per_class, client, tmp_path, small_partitions):
    points, given, _ = oracles.make_blobs(30_000, 3, 5, dtype, spread=9)
    given[::11] = -1
    options = {"metric": metric, "random_state": 0}
    distances = LearningAugmentedKMeans(method="det", **options).fit(points, given).transform(points)
    given_distances = distances[np.arange(len(given)), given]
    min_distances = distances.min(axis=1)
    frame = pd.DataFrame({"row": np.arange(len(given)), "given": given, "suggested": distances.argmin(axis=1)})
    frame = frame.assign(
        given_distance=given_distances, suggested_distance=min_distances, margin=given_distances - min_distances
    ).query("margin > 0 and given >= 0")
    ranked = frame.sort_values(["margin", "row"], ascending=[False, True])
    expected = (ranked.groupby("given") if per_class else ranked).head(150).reset_index(drop=True)

    store = convert(points, tmp_path / "store", labels=given)
    for X, y, cluster in ((points, given, None), (store, None, client)):
        result = suspects(X, y, method="det", top=150, per_class=per_class, client=cluster, **options)
        pd.testing.assert_frame_equal(result.table.to_pandas(), expected, check_dtype=False)
        summary = result.summary.to_pandas()
        confusions = pd.crosstab(frame.given, frame.suggested)
        assert summary.suspects.tolist() == confusions.sum(axis=1).tolist()
        assert summary.confused_with_1.tolist() == confusions.idxmax(axis=1).tolist()
        assert summary.confused_rows_2.tolist() == np.sort(confusions, axis=1)[:, -2].tolist()


def test_flipped_digit_labels_rank_first():
    points, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    n_flipped = len(labels) // 5
    flipped = rng.choice(len(labels), n_flipped, replace=False)
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, n_flipped)) % 10
    assert np.isin(suspects(points, labels, top=n_flipped, random_state=0).table["row"], flipped).mean() >= 0.9


def test_command_writes_ids_and_escapes_formulas(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"name": [f"n{i}" for i in range(10)], "x": [0, 1, 2, 3, 100, 100, 101, 102, 103, 2.5]})
    frame.assign(kind=["=1+1"] * 5 + ["dog"] * 5).to_csv("in.csv", index=False)
    command_line = (
        "suspects in.csv --label-column kind --id-column name --alpha 0.2 --seed 0 --summary-out classes.parquet"
    )
    output = CliRunner().invoke(main, f"{command_line} --out out.csv --json".split())
    assert json.loads(output.stdout)["listed"] == 2
    assert sorted(pd.read_csv("out.csv")[["id", "given"]].values.tolist()) == [["n4", "'=1+1"], ["n9", "dog"]]
    assert pd.read_parquet("classes.parquet").label.tolist() == ["=1+1", "dog"]
    assert "already exists" in CliRunner().invoke(main, f"{command_line} --out again.csv".split()).stderr
    assert not (tmp_path / "again.csv").exists()
    assert (
        "2 of 10 labeled rows" in CliRunner().invoke(main, f"{command_line} --out again.csv --overwrite".split()).stdout
    )


def test_class_with_only_skipped_rows_is_never_suggested():
    X = np.array([np.nan, 0, 1, 2, 3, 100, 100, 101, 102, 103])[:, None]
    y = ["ant"] + ["cat"] * 5 + ["dog"] * 4
    result = suspects(X, y, on_nonfinite="skip").table
    assert [(row["row"], row["given"], row["suggested"]) for row in result.to_pylist()] == [(5, "cat", "dog")]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_nan_error_names_its_row(metric):
    X = np.random.default_rng(0).normal(size=(90, 3)).astype(np.float32)
    X[7, 1] = np.nan
    with pytest.raises(InputError, match="row 7 holds NaN"):
        suspects(X, np.arange(90) % 2, metric=metric)


def test_clean_labels_give_an_empty_table(tmp_path):
    points, _, truth = oracles.make_blobs(300, 4, 3)
    assert len(suspects(points, truth, out=tmp_path / "out.csv").table) == 0
    assert list(pd.read_csv(tmp_path / "out.csv"))[:3] == ["row", "given", "suggested"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": None}, "suspects needs predicted labels"),
        ({"top": 0}, "top must be"),
        ({"out": "a.txt"}, "must end in"),
        ({"n_clusters": 2}, "does not apply"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        suspects(**{"X": np.eye(9), "y": np.arange(9) % 2} | options)
