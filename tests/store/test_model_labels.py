"""Daily refits: earlier labels after an append, the columns of an append, and `evaluate` on common rows."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support import oracles
from support.fits import assert_identical, make_model

from lakm_scale import InputError, append, convert, evaluate, load_model
from lakm_scale.cli import main

pytestmark = pytest.mark.usefixtures("small_partitions")
POINTS, PREDICTED, TRUTH = oracles.make_blobs(4000, 4, 3, spread=40)
OLD_ROWS = 3000


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_then_append(labels=PREDICTED):
    model = make_model("mean").fit(convert(POINTS[:OLD_ROWS], "store"), labels[:OLD_ROWS])
    model.save("yesterday")
    append(POINTS[OLD_ROWS:], "store")
    return model


@pytest.mark.parametrize("labels", [PREDICTED, np.array(["x", "y", "z"])[PREDICTED]], ids=["integers", "text"])
def test_earlier_labels_are_the_predictions_of_the_first_rows(labels):
    old_model = fit_then_append(labels)
    padded = np.concatenate([np.asarray(old_model.labels_), np.full(len(POINTS) - OLD_ROWS, -1)])
    expected = make_model("mean").fit("store", padded)
    assert expected.report_["input"]["predicted_rows"] == OLD_ROWS
    for y in ("yesterday", "yesterday/labels.zarr", old_model, old_model.labels_, load_model("yesterday").labels_):
        assert make_model("mean").plan("store", y)["clusters"] == 3
        assert_identical(make_model("mean").fit("store", y), expected)


def test_earlier_labels_on_a_cluster(client):
    old_model = fit_then_append()
    expected = make_model("mean").fit("store", "yesterday")
    for y in ("yesterday", old_model.labels_):
        assert_identical(make_model("mean", client=client).fit("store", y), expected)


def test_other_short_labels_are_refused():
    old_model = fit_then_append()
    edited = load_model("yesterday").labels_
    edited[0] = 2
    for y in (np.asarray(old_model.labels_), old_model.labels_[:-1], old_model.labels_[::-1], edited, PREDICTED[:-1]):
        with pytest.raises(InputError, match="one value for each row"):
            make_model("mean").fit("store", y)
    with pytest.raises(InputError, match="one value for each row"):
        make_model("mean").fit("store", PREDICTED, old_model.labels_)


def test_replaced_store_is_refused_and_the_remedy_works():
    old_model = fit_then_append()
    changed = POINTS[:OLD_ROWS].copy()
    changed[1234, 0] += 1
    convert(changed, "store", overwrite=True)
    append(POINTS[OLD_ROWS:], "store")
    with pytest.raises(InputError, match="not the store of that fit"):
        make_model("mean").fit("store", "yesterday")
    new_model = make_model("mean").fit("store", old_model.predict("store"))
    with pytest.raises(InputError, match="must label the same rows"):
        evaluate(new_model, "yesterday")


def test_command_refits_from_a_model_and_evaluate_compares_common_rows():
    old_model = fit_then_append()
    result = CliRunner().invoke(main, "fit store --labels yesterday --init yesterday --out model")
    assert result.exit_code == 0, result.output
    new_model = load_model("model")
    assert new_model.report_["input"]["predicted_rows"] == OLD_ROWS
    expected = evaluate(np.asarray(new_model.labels_)[:OLD_ROWS], np.asarray(old_model.labels_))
    for pair in (("model", "yesterday"), (old_model, new_model)):
        assert evaluate(*pair) == pytest.approx(expected | {"unmatched_rows": len(POINTS) - OLD_ROWS})


def test_evaluate_measures_both_costs_with_the_preprocessing_of_the_model():
    points = POINTS * [1, 1, 1, 1e4]
    points[5, 0] = np.nan
    model = make_model("mean", standardize=True, on_nonfinite="impute").fit(points, PREDICTED)
    model.save("model")
    scores = evaluate("model", PREDICTED, points)
    assert scores["cost"] == pytest.approx(model.inertia_)
    assert scores["cost_ratio"] == pytest.approx(1)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_append_remembers_the_columns_of_the_store(suffix):
    table = pd.DataFrame(POINTS[:30], columns=list("abcd")).assign(key=np.arange(30) * 7, group=TRUTH[:30])
    parts = [table[:10], table[10:20].iloc[:, ::-1], table[20:].drop(columns="group")]
    for index, part in enumerate(parts):
        getattr(part, f"to_{suffix}")(f"{index}.{suffix}", index=False)
    convert(f"0.{suffix}", "store", columns="c,a", label_column="group", id_column="key")
    append(f"1.{suffix}", "store")
    store = append(f"2.{suffix}", "store")
    np.testing.assert_allclose(np.asarray(store.points)[np.argsort(np.asarray(store.rows))], table[["c", "a"]])
    assert store.has_ids
    assert store.manifest.null_count == 10
    with pytest.raises(InputError, match="3 float64 features"):
        append(table.assign(e=0.5), "store")
    with pytest.raises(InputError, match="has the features"):
        append(table.rename(columns={"a": "e"})[["c", "e", "key"]], "store", id_column="key")
