"""`find_representatives`, `sample_balanced` and the distances of `export`, against NumPy oracles."""

import json

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import zarr
from click.testing import CliRunner
from support.curation import fit_means, make_documents, make_points, sort_rows, write_shards

from lakm_scale import InputError, ThresholdedKMeans, convert, export, find_representatives, sample_balanced
from lakm_scale.cli import main
from lakm_scale.formats.tabular.parquet_row_groups import ParquetRowGroups

POINTS, LABELS = make_points()
DOCUMENTS = make_documents(POINTS)


@pytest.fixture(scope="module")
def model():
    return fit_means(POINTS, LABELS)


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", DOCUMENTS)


@pytest.mark.parametrize("n_rows", [1, 5, 10_000])
def test_representatives_are_the_nearest_rows_of_each_cluster(model, shards, small_partitions, n_rows):
    rows, labels, distances = sort_rows(model, POINTS)
    is_selected = np.arange(len(rows)) - np.searchsorted(labels, labels) < n_rows
    actual = find_representatives(model, shards, n_rows, id_column="doc_id").to_pydict()
    np.testing.assert_allclose(actual.pop("distance"), distances[is_selected], rtol=1e-12)
    assert actual.pop("cluster") == labels[is_selected].tolist()
    assert actual == DOCUMENTS.take(rows[is_selected]).to_pydict()


def test_ties_go_to_the_earlier_row(tmp_path, small_partitions):
    points = np.ones((5000, 6), np.float32)
    store = convert(points, tmp_path / "store.zarr")
    table = find_representatives(fit_means(points, np.zeros(len(points), int)), store, 3)
    assert table.column_names == ["row", "vector", "cluster", "distance"]
    assert table["row"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("n_rows", "expected_counts"),
    [(2, [0, 0, 1, 1]), (12, [3, 3, 3, 3]), (14, [3, 3, 4, 4]), (500, [3, 40, 228, 229]), (2000, [3, 40, 300, 900])],
)
def test_sample_is_as_even_as_the_clusters_allow(model, set_chunking, n_rows, expected_counts):
    table = sample_balanced(model, POINTS, n_rows)
    rows = table["row"].to_numpy()
    assert len(set(rows)) == len(rows)
    assert table["cluster"].to_pylist() == LABELS[rows].tolist()
    assert sorted(np.bincount(LABELS[rows], minlength=4)) == expected_counts
    np.testing.assert_array_equal(table["vector"].to_pylist(), POINTS[rows])
    assert set(rows) <= set(sample_balanced(model, POINTS, n_rows + 7)["row"].to_numpy())
    set_chunking(segment_bytes=9000, chunk_bytes=200)
    assert sample_balanced(model, POINTS, n_rows) == table


def test_sample_is_uniform_within_a_cluster():
    points, labels = make_points([10, 10])
    model = fit_means(points, labels)
    rows = np.concatenate([sample_balanced(model, points, 10, random_state=seed)["row"] for seed in range(100)])
    assert np.abs(np.bincount(rows) - 50).max() <= 20  # four standard deviations


@pytest.mark.parametrize("select", [find_representatives, sample_balanced])
def test_selection_depends_on_neither_workers_nor_format(model, shards, tmp_path, client, small_partitions, select):
    expected = select(model, shards, 30, n_jobs=1)
    assert select(model, shards, 30, n_jobs=2) == expected
    assert select(model, shards, 30, client=client) == expected
    store = convert(shards, tmp_path / "store.zarr", id_column="doc_id", label_column="language")
    assert select(model, store, 30, client=client)["id"].to_pylist() == expected["doc_id"].to_pylist()
    assert select(model, POINTS, 30)["row"] == expected["row"]


def test_only_selected_row_groups_are_read_with_all_columns(model, shards, monkeypatch):
    complete_groups = []
    iter_tables = ParquetRowGroups.iter_tables

    def record_groups(file, groups, features_only=False):
        complete_groups.extend([] if features_only else groups)
        return iter_tables(file, groups, features_only)

    monkeypatch.setattr(ParquetRowGroups, "iter_tables", record_groups)
    sample_balanced(model, shards, 1)
    assert len(complete_groups) == 1


def test_outliers_and_skipped_rows_are_never_selected():
    points = POINTS.copy()
    points[3] = np.nan
    model = ThresholdedKMeans(3, n_outliers=10, on_nonfinite="skip", random_state=0).fit(points)
    for select in (find_representatives, sample_balanced):
        assert sorted(select(model, points, len(points))["row"].to_pylist()) == list(np.flatnonzero(model.labels_ >= 0))
        assert select(model, points[3:4], 1).shape == (0, 4)


def test_invalid_arguments_are_rejected(model, tmp_path):
    for n_rows in (0, None, 0.5):
        with pytest.raises(InputError, match="n_rows must be a positive integer"):
            sample_balanced(model, POINTS, n_rows)
    with pytest.raises(InputError, match="must end in"):
        find_representatives(model, POINTS, out=tmp_path / "rows.txt")
    many_points = np.tile(POINTS, (100, 1))
    assert len(sample_balanced(model, many_points, 10, memory_limit="10MB")) == 10
    with pytest.raises(InputError, match="Raise memory_limit"):
        sample_balanced(model, many_points, len(many_points), memory_limit="10MB")


def test_commands_write_parquet_and_csv(model, shards, tmp_path):
    def run_command(name, out):
        arguments = [name, tmp_path / "model", shards, "-n", 8, "--out", tmp_path / out, "--json"]
        return json.loads(CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).stdout)

    fit_means(POINTS, LABELS).save(tmp_path / "model")
    assert run_command("sample", "sample.parquet")["clusters"] == 4
    assert pq.read_table(tmp_path / "sample.parquet").to_pydict() == sample_balanced(model, shards, 8).to_pydict()
    assert run_command("representatives", "nearest.csv")["rows"] == 27
    frame = pd.read_csv(tmp_path / "nearest.csv")
    expected = DOCUMENTS.take(frame["row"].to_numpy())
    assert list(map(json.loads, frame["tags"])) == expected["tags"].to_pylist()
    assert list(map(bytes.fromhex, frame["digest"])) == expected["digest"].to_pylist()


@pytest.mark.parametrize(
    ("suffix", "read"), [("parquet", pd.read_parquet), ("csv", pd.read_csv), ("npy", np.load), ("zarr", zarr.open)]
)
def test_export_adds_distances(tmp_path, set_chunking, suffix, read):
    set_chunking(segment_bytes=5000)
    points = POINTS.copy()
    points[7] = np.nan
    model = fit_means(points, LABELS, on_nonfinite="skip")
    for overwrite in (False, True):
        export(model, labels=tmp_path / f"labels.{suffix}", distances=points, overwrite=overwrite)
    output = read(tmp_path / f"labels.{suffix}")
    np.testing.assert_array_equal(output["label"][:], model.labels_)
    np.testing.assert_allclose(output["distance"][:], np.linalg.norm(points - model.cluster_centers_[LABELS], axis=1))


def test_export_command_adds_distances_on_a_cluster(shards, tmp_path, client):
    def run_command(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    run_command("fit", shards, "--id-column", "doc_id", "-k", 4, "--seed", 0, "--out", tmp_path / "model")
    command = ["export", tmp_path / "model", "--labels", tmp_path / "labels.parquet", "--distances", shards]
    assert "fitted on 1,243 rows" in run_command(*command, "--max-rows", 5).stderr
    assert "only with distances" in run_command(*command[:-2], "--max-rows", 5).stderr
    assert run_command(*command, "--scheduler", client.scheduler.address).exit_code == 0
    frame = pd.read_parquet(tmp_path / "labels.parquet")
    assert frame["id"].tolist() == DOCUMENTS["doc_id"].to_pylist()
    centers = np.load(tmp_path / "model" / "centers.npy")
    np.testing.assert_allclose(frame["distance"], np.linalg.norm(POINTS - centers[frame["label"]], axis=1))


@pytest.mark.parametrize("id_column", [None, "doc_id"])
def test_store_cluster_returns_the_id_of_each_point(shards, tmp_path, small_partitions, id_column):
    store = convert(shards, tmp_path / "store.zarr", labels=LABELS, id_column=id_column)
    points, ids = store.cluster(1, return_ids=True)
    rows = ids if id_column is None else [int(value.removeprefix("doc-")) for value in ids]
    assert sorted(rows) == np.flatnonzero(LABELS == 1).tolist()
    np.testing.assert_array_equal(points.compute(), POINTS[rows])
