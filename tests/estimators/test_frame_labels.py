"""scikit-learn's fitted attributes, and the labels of a Dask frame."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client
from support import oracles
from support.fits import make_model

from lakm_scale import InputError, LearningAugmentedKMeans, ThresholdedKMeans, convert, load_model

FEATURES = ["a", "b", "c", "d"]


@pytest.fixture
def table():
    points, _, truth = oracles.make_blobs(1200, 4, 3)
    keys = np.random.default_rng(0).permutation(len(points))
    return pd.DataFrame(points, columns=FEATURES).assign(key=keys, truth=truth)


def make_merged_frame(table, shuffle_method):
    left = dd.from_pandas(table[["key", "a", "b"]], npartitions=4)
    right = dd.from_pandas(table[["key", "c", "d", "truth"]].sort_values("key", ignore_index=True), npartitions=3)
    return left.merge(right, on="key", shuffle_method=shuffle_method, broadcast=False)


def assert_nearest(result, model, row_count):
    distances = np.linalg.norm(result[FEATURES].to_numpy()[:, None] - model.cluster_centers_, axis=2)
    assert len(result) == row_count
    np.testing.assert_array_equal(result["cluster"], model.classes_[distances.argmin(axis=1)])


@pytest.mark.parametrize("operation", ["filter", "merge", pytest.param("parquet", marks=pytest.mark.slow)])
def test_assigned_labels_belong_to_their_rows(table, operation, tmp_path):
    frame = dd.from_pandas(table, npartitions=4)
    if operation == "parquet":  # Dask joins the partitions of a projection of small files
        frame.to_parquet(tmp_path / "rows")
        frame = dd.read_parquet(tmp_path / "rows")
    elif operation == "merge":
        frame = make_merged_frame(table, "disk")
    else:
        frame = frame[(frame.key % 3 > 0) & (frame.index >= 300)]  # which empties a partition
    model = LearningAugmentedKMeans(3, random_state=0).fit(frame[FEATURES])
    for labels in (model.labels_, model.predict(frame[FEATURES]), model.predict(frame, columns=FEATURES)):
        assert (labels.npartitions, labels.divisions) == (frame.npartitions, frame.divisions)
        assert_nearest(frame.assign(cluster=labels).compute(), model, len(frame))
    projected = frame.assign(cluster=model.labels_)[["truth", "cluster"]].compute()
    assert len(projected.drop_duplicates()) == 3


@pytest.mark.slow
def test_labels_after_a_merge_on_a_cluster(table, client):
    frame = make_merged_frame(table, "p2p")
    with Client(client.scheduler.address):  # a P2P shuffle needs a default client
        model = make_model("mean", client=client).fit(frame[FEATURES], frame["truth"].astype(str))
        assert_nearest(frame.assign(cluster=model.labels_).compute(), model, len(table))


def test_labels_of_a_frame_survive_changes_and_serve_as_predictions(table):
    frame = dd.from_pandas(table[FEATURES], npartitions=3)
    model = make_model("mean").fit(frame, table["truth"].to_numpy())
    centers = model.cluster_centers_.copy()
    frame["a"] = 0.0
    model.cluster_centers_[:] = 0
    np.testing.assert_array_equal(model.labels_.to_dask_array(lengths=True), table["truth"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).labels_, table["truth"])
    refitted = make_model("mean").fit(dd.from_pandas(table[FEATURES], npartitions=3), model.labels_)
    np.testing.assert_allclose(refitted.cluster_centers_, centers)


def test_label_column_is_no_feature_of_the_labels(table):
    frame = dd.from_pandas(table.drop(columns="key"), npartitions=3)
    np.testing.assert_array_equal(make_model("mean").fit(frame, "truth").labels_.compute(), table["truth"])


def test_outliers_at_equal_distances_keep_the_labels_of_the_fit(table):
    table.loc[:9, FEATURES] = 1000.0
    frame = dd.from_pandas(table[FEATURES], npartitions=3)
    model = ThresholdedKMeans(1, n_outliers=4, random_state=0).fit(frame)
    assert np.flatnonzero(frame.assign(cluster=model.labels_).compute()["cluster"] == -1).tolist() == [0, 1, 2, 3]


def test_predict_checks_columns_at_once_and_values_when_computed(table):
    model = make_model("mean").fit(table[FEATURES], table["truth"])
    table.loc[700, "a"] = np.nan
    frame = dd.from_pandas(table, npartitions=2)
    with pytest.raises(InputError, match="feature 0 is 'd'"):
        model.predict(frame[FEATURES[::-1]])
    with pytest.raises(InputError, match=r"starts at index 600: .*100"):
        model.predict(frame[FEATURES]).compute()


@pytest.mark.parametrize("columns", [FEATURES, ["a"]])
def test_file_and_store_set_feature_names(table, tmp_path, columns):
    table[columns].to_csv(tmp_path / "rows.csv", index=False)
    for source in (tmp_path / "rows.csv", convert(tmp_path / "rows.csv", tmp_path / "store")):
        make_model("mean").fit(source, table["truth"].to_numpy()).save(tmp_path / "model", overwrite=True)
        model = load_model(tmp_path / "model")
        assert model.feature_names_in_.dtype == object
        assert model.feature_names_in_.tolist() == columns
        np.testing.assert_array_equal(model.predict(table[columns].to_numpy().tolist()), model.predict(table[columns]))


def test_n_iter_counts_the_labeling_passes(tmp_path):
    points = np.random.default_rng(0).random((20_000, 4))
    model = LearningAugmentedKMeans(3, tol=0, random_state=0).fit(points)
    assert model.n_iter_ == sum(not candidate["is_estimate"] for candidate in model.report_["candidates"]) > 1
    model.save(tmp_path / "model")
    assert load_model(tmp_path / "model").n_iter_ == model.n_iter_
    assert LearningAugmentedKMeans(3, compute_labels=False).fit(points).n_iter_ == 0
