"""`partition_rows` against a NumPy oracle, read back with pandas, Polars and DuckDB."""

import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from support.curation import fit_means, make_documents, make_points, sort_rows, write_shards

from lakm_scale import (
    InputError,
    LearningAugmentedKMeans,
    LearningAugmentedKMedian,
    ThresholdedKMeans,
    convert,
    partition_rows,
)
from lakm_scale.algorithms.common import dataset_search
from lakm_scale.cli import main
from lakm_scale.dataset.sorting import merging
from lakm_scale.execution.executors.thread_executor import ThreadExecutor
from lakm_scale.formats.tabular.parquet_row_groups import ParquetRowGroups
from lakm_scale.io.locations import list_file_sizes
from lakm_scale.pipeline.outputs import layouts, partitioning

POINTS, LABELS = make_points()
DOCUMENTS = make_documents(POINTS)
READERS = {
    "pandas": lambda path: pd.read_parquet(path).astype({"cluster": object}).to_dict("list"),
    "polars": lambda path: pl.read_parquet(path).to_dict(as_series=False),
    "duckdb": lambda path: duckdb.sql(f"FROM '{path}/**/*.parquet'").to_arrow_table().to_pydict(),
}
pytestmark = pytest.mark.usefixtures("small_partitions")


@pytest.fixture(scope="module")
def model():
    return fit_means(POINTS, LABELS)


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", DOCUMENTS)


def rank_file(name):
    return name.rpartition("/")[2], name.startswith("cluster=-1"), name


def read_output(directory):
    """Return the rows in the order of their clusters and files, as lists by column."""
    names = sorted((name for name in list_file_sizes(directory) if name.endswith(".parquet")), key=rank_file)
    tables = []
    for name in names:
        table = pq.ParquetFile(pa.BufferReader((directory / name).read_bytes())).read()
        if "/" in name:
            table = table.append_column("cluster", pa.repeat(int(name.split("/")[0].partition("=")[2]), len(table)))
        tables.append(table)
    return pa.concat_tables(tables).to_pydict()


def check_output(directory, model, source):
    rows, labels, distances = sort_rows(model, POINTS)
    output = read_output(directory)
    np.testing.assert_allclose(output.pop("distance"), distances, rtol=1e-12)
    assert output.pop("cluster") == labels.tolist()
    assert output == source.take(rows).to_pydict()


@pytest.mark.parametrize("layout", ["hive", "sorted"])
def test_every_column_is_written_in_cluster_and_distance_order(model, shards, root, layout):
    result = partition_rows(model, shards, root / "out", layout=layout)
    check_output(root / "out", model, DOCUMENTS)
    assert result["sizes"] == [900, 300, 40, 3]
    assert result["files"] == len(list_file_sizes(root / "out")) - 1 > 4


@pytest.mark.parametrize("layout", ["hive", "sorted"])
def test_other_tools_read_the_output(model, shards, tmp_path, layout):
    partition_rows(model, shards, tmp_path / "out", layout=layout)
    expected = read_output(tmp_path / "out")
    for name, read in READERS.items():
        actual = read(tmp_path / "out")
        assert actual.keys() == expected.keys()
        for column in ("doc_id", "cluster", "distance", "origin", "digest"):
            assert actual[column] == expected[column], (name, column)
        np.testing.assert_array_equal(actual["embedding"], expected["embedding"])


def test_parquet_is_read_once(model, shards, tmp_path, monkeypatch):
    row_counts = []
    extract_points = ParquetRowGroups.extract_points

    def count_rows(file, table, first_row):
        row_counts.append(len(table))
        return extract_points(file, table, first_row)

    monkeypatch.setattr(ParquetRowGroups, "extract_points", count_rows)
    partition_rows(model, shards, tmp_path / "out")
    assert len(POINTS) <= sum(row_counts) <= len(POINTS) + 100  # a row group may be probed to tune the search


def test_cluster_and_threads_write_the_same_rows(model, shards, root, client):
    partition_rows(model, shards, root / "threads", n_jobs=1)
    partition_rows(model, shards, root / "cluster", client=client)
    assert read_output(root / "cluster") == read_output(root / "threads")


@pytest.mark.parametrize("n_jobs", [2, 4])
def test_every_thread_gets_a_task_under_the_default_limit(model, tmp_path, set_chunking, monkeypatch, n_jobs):
    set_chunking(segment_bytes=2**27)
    concurrency = {}
    run_tree = ThreadExecutor.run

    def record_concurrency(executor, tree, options):
        concurrency[options.name] = options.max_concurrency
        return run_tree(executor, tree, options)

    monkeypatch.setattr(ThreadExecutor, "run", record_concurrency)
    partition_rows(model, POINTS, tmp_path / "out", n_jobs=n_jobs, memory_limit="1400MiB")
    assert concurrency["sort"] == concurrency["write"] == n_jobs


def test_many_sorted_files_are_merged_in_several_rounds(model, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "_MAX_FAN_IN", 3)
    sequence_counts = []
    split_sequences = merging._split_sequences

    def count_sequences(sequences, range_bytes):
        sequence_counts.append(len(sequences))
        return split_sequences(sequences, range_bytes)

    monkeypatch.setattr(merging, "_split_sequences", count_sequences)
    partition_rows(model, shards, tmp_path / "out")
    check_output(tmp_path / "out", model, DOCUMENTS)
    assert max(sequence_counts) == 3
    assert len(sequence_counts) > 5


def test_one_cluster_of_equal_rows_is_split_into_bounded_files(tmp_path):
    points = np.ones((3000, 2), np.float32)
    table = pa.table({"vector": pa.array(list(points)), "text": [f"{row:0100}" for row in range(len(points))]})
    pq.write_table(table, tmp_path / "in.parquet")
    partition_rows(fit_means(points, np.zeros(len(points), int)), tmp_path / "in.parquet", tmp_path / "out")
    row_counts = [pq.read_metadata(path).num_rows for path in (tmp_path / "out").glob("cluster=0/*")]
    assert 100 * max(row_counts) < 40_000
    assert read_output(tmp_path / "out")["text"] == table["text"].to_pylist()


def test_large_k_gets_row_groups_with_disjoint_statistics(tmp_path, monkeypatch):
    points, labels = make_points([30] * 40)
    model = fit_means(points, labels)
    monkeypatch.setattr(layouts, "MAX_HIVE_CLUSTERS", 40)
    assert partition_rows(model, points, tmp_path / "hive")["files"] == 40
    monkeypatch.setattr(layouts, "MAX_HIVE_CLUSTERS", 39)
    assert partition_rows(model, points, tmp_path / "out")["layout"] == "sorted"
    bounds = []
    for metadata in map(pq.read_metadata, sorted((tmp_path / "out").glob("*.parquet"))):
        for index in range(metadata.num_row_groups):
            statistics = metadata.row_group(index).column(2).statistics
            bounds += [statistics.min, statistics.max]
    assert len(bounds) > 8
    assert bounds == sorted(bounds)


@pytest.mark.parametrize(
    ("classes", "expected_layout"),
    [
        (["../up", "a/b=c", "news & é", "x%20y*"], "hive"),
        (["007", "1", "2", "3"], "sorted"),
        (["NULL", "a", "b", "c"], "sorted"),
        (["A", "a", "b", "c"], "sorted"),
        (["a", "b", "c", "d" * 300], "sorted"),
        ([0.5, 1.5, 2.5, 3.5], "sorted"),
        ([0, 1, 2, 2**40], "sorted"),
    ],
)
def test_labels_survive_every_reader(classes, expected_layout, tmp_path):
    labels = np.array(classes)[LABELS]
    model = fit_means(POINTS, labels)
    assert partition_rows(model, POINTS, tmp_path / "out")["layout"] == expected_layout
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    for name, read in READERS.items():
        output = read(tmp_path / "out")
        assert output["cluster"] == labels[output["row"]].tolist(), name
    if expected_layout == "sorted":
        with pytest.raises(InputError, match="Use layout='sorted'"):
            partition_rows(model, POINTS, tmp_path / "hive", layout="hive")


@pytest.mark.parametrize(("classes", "expected"), [([0, 1, 2, 3], -1), (list("abcd"), None), ([-1, 1, 2, 3], None)])
def test_skipped_rows_are_kept_without_a_cluster(classes, expected, tmp_path):
    model = fit_means(POINTS, np.array(classes)[LABELS], on_nonfinite="skip", unlabeled=None)
    vectors = [None if row == 700 else vector for row, vector in enumerate(POINTS.tolist())]
    vectors[5][0] = float("nan")
    shards = write_shards(tmp_path / "shards", DOCUMENTS.set_column(7, "embedding", pa.array(vectors)))
    assert partition_rows(model, shards, tmp_path / "out")["unassigned_rows"] == 2
    output = read_output(tmp_path / "out")
    assert output["doc_id"][-2:] == ["doc-5", "doc-700"]
    assert output["cluster"][-2:] == [expected] * 2
    assert output["distance"][-2:] == [None] * 2
    assert all(len(read(tmp_path / "out")["cluster"]) == len(POINTS) for read in READERS.values())
    with pytest.raises(InputError, match=r"1\.parquet: row 285 holds NaN"):
        partition_rows(model, shards / "1.parquet", tmp_path / "failed", on_nonfinite="raise")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "shards"]


@pytest.mark.parametrize(
    "estimator",
    [
        LearningAugmentedKMeans(method="mean", metric="cosine"),
        LearningAugmentedKMeans(method="mean", standardize=True),
        pytest.param(LearningAugmentedKMedian(metric="manhattan", random_state=0), marks=pytest.mark.slow),
        pytest.param(LearningAugmentedKMedian(random_state=0), marks=pytest.mark.slow),
        ThresholdedKMeans(3, n_outliers=10, random_state=0),
    ],
    ids=repr,
)
@pytest.mark.parametrize("use_fit_labels", [False, True])
def test_clusters_and_distances_are_those_of_predict_and_transform(estimator, use_fit_labels, tmp_path):
    model = estimator.fit(POINTS, LABELS)
    partition_rows(model, POINTS, tmp_path / "out", use_fit_labels=use_fit_labels)
    output = read_output(tmp_path / "out")
    rows = output["row"]
    np.testing.assert_array_equal(output["vector"], POINTS[rows])
    np.testing.assert_array_equal(output["cluster"], model.predict(POINTS)[rows])
    np.testing.assert_allclose(output["distance"], model.transform(POINTS).min(axis=1)[rows], rtol=1e-5)


def test_values_are_imputed_for_the_search_but_written_unchanged(tmp_path):
    points = POINTS.copy()
    points[3, 0] = np.nan
    model = fit_means(points, LABELS, on_nonfinite="impute", standardize=True)
    pq.write_table(pa.table({"vector": list(points)}), tmp_path / "in.parquet")
    assert partition_rows(model, tmp_path / "in.parquet", tmp_path / "out")["unassigned_rows"] == 0
    rows = np.lexsort([model.transform(points).min(axis=1), model.predict(points)])
    np.testing.assert_array_equal(read_output(tmp_path / "out")["vector"], points[rows])


@pytest.mark.slow
def test_an_approximate_model_gives_the_labels_of_predict(tmp_path, set_chunking, monkeypatch):
    set_chunking(segment_bytes=2**20, chunk_bytes=2**18)
    monkeypatch.setattr(dataset_search, "estimate_speedup", lambda *arguments: 2)
    points, _ = make_points([200] * 200, 64)
    model = LearningAugmentedKMeans.from_centers(points[:8192], assignment="approximate", target_recall=0.8)
    shards = write_shards(tmp_path / "shards", pa.table({"row": np.arange(len(points)), "v": list(points)}), 2, 5000)
    partition_rows(model, shards, tmp_path / "out")
    output = pd.read_parquet(tmp_path / "out").sort_values("row")
    np.testing.assert_array_equal(output["cluster"], model.predict(shards))
    exact_labels = model.set_params(assignment="exact").predict(points)
    assert 0.8 <= (output["cluster"] == exact_labels).mean() < 1


def test_fit_labels_replace_the_nearest_centers(tmp_path, client):
    model = fit_means(POINTS, np.array(list("abcd"))[LABELS])
    model.cluster_centers_ = model.cluster_centers_[::-1].copy()
    partition_rows(model, POINTS, tmp_path / "out", use_fit_labels=True, client=client)
    output = pd.read_parquet(tmp_path / "out").sort_values("row")
    assert output["cluster"].tolist() == model.labels_.tolist()
    np.testing.assert_allclose(output["distance"], np.linalg.norm(POINTS - model.cluster_centers_[LABELS], axis=1))
    with pytest.raises(InputError, match="fitted on 1,243 rows, but X has 10"):
        partition_rows(model, POINTS[:10], tmp_path / "short", use_fit_labels=True)


def test_a_store_gives_ids_and_vectors(model, shards, tmp_path):
    store = convert(shards, tmp_path / "store.zarr", id_column="doc_id", label_column="language")
    partition_rows(model, store, tmp_path / "out")
    check_output(tmp_path / "out", model, DOCUMENTS.select(["doc_id", "embedding"]).rename_columns(["id", "vector"]))


@pytest.mark.parametrize("kind", ["arrow", "polars", "pandas", "dask"])
def test_frames_keep_their_columns(model, tmp_path, kind):
    import dask.dataframe

    table = DOCUMENTS.select(["doc_id", "text", "language", "embedding"])
    frame = {"arrow": table, "polars": pl.from_arrow(table)}.get(kind, table.to_pandas())
    if kind == "dask":
        with dask.config.set({"dataframe.convert-string": False}):
            frame = dask.dataframe.from_pandas(frame, npartitions=3)
    partition_rows(model, frame, tmp_path / "out")
    check_output(tmp_path / "out", model, table)


def test_a_frame_may_have_more_columns_than_the_fit_had(tmp_path):
    features = pd.DataFrame(POINTS, columns=list("abcdef"))
    model = fit_means(features, LABELS)
    frame = features[list("fedcba")].assign(price=np.arange(len(POINTS)))
    partition_rows(model, frame, tmp_path / "out")
    check_output(tmp_path / "out", model, pa.table(frame))


def test_csv_keeps_its_text_columns(model, tmp_path):
    frame = pd.DataFrame(POINTS.astype(float), columns=list("abcdef"))
    frame = frame.assign(key=np.arange(len(POINTS)), note=[f'a, "b"\n{row}' for row in frame.index], city="Oslo")
    frame.to_csv(tmp_path / "in.csv", index=False)
    partition_rows(model, tmp_path / "in.csv", tmp_path / "out", id_column="key")
    check_output(tmp_path / "out", model, pa.table(frame))
    assert partition_rows(model, tmp_path / "in.csv", tmp_path / "head", id_column="key", max_rows=7)["rows"] == 7


def test_reserved_names_and_hive_keys_of_the_input_are_kept(model, tmp_path):
    table = DOCUMENTS.select(["doc_id", "text", "embedding"]).rename_columns(["Distance", "source_cluster", "vector"])
    partition_rows(model, table, tmp_path / "first")
    result = partition_rows(model, tmp_path / "first", tmp_path / "second", max_rows=1000)
    assert result["renamed_columns"] == {"distance": "source_source_distance", "cluster": "source_source_cluster"}
    output = read_output(tmp_path / "second")
    assert output["source_Distance"] == read_output(tmp_path / "first")["source_Distance"][:1000]
    assert output["source_source_cluster"] == output["cluster"]


def test_shards_of_different_types_are_unified_or_rejected(model, tmp_path):
    def write_shard(name, values):
        pq.write_table(pa.table({"vector": pa.array(list(POINTS[:1])), "extra": values}), tmp_path / f"{name}.parquet")

    write_shard(0, pa.nulls(1))
    write_shard(1, pa.array([1], pa.int8()))
    write_shard(2, [2**40])
    partition_rows(model, str(tmp_path / "*.parquet"), tmp_path / "out")
    assert read_output(tmp_path / "out")["extra"] == [None, 1, 2**40]
    write_shard(3, ["text"])
    with pytest.raises(InputError, match=r"3\.parquet: column 'extra' holds string"):
        partition_rows(model, str(tmp_path / "*.parquet"), tmp_path / "mixed")


def test_only_a_complete_output_replaces_an_earlier_one(model, shards, root, monkeypatch):
    out = root / "out"
    partition_rows(model, POINTS[:50], out)
    old_output = read_output(out)
    with pytest.raises(InputError, match="already exists"):
        partition_rows(model, shards, out)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(partitioning, "write_marker", lambda *arguments: 1 / 0)
        partition_rows(model, shards, out, overwrite=True)
    assert read_output(out) == old_output
    result = partition_rows(model, shards, out, overwrite=True, layout="sorted")
    check_output(out, model, DOCUMENTS)
    assert len(list_file_sizes(out)) == result["files"] + 1
    with (out / "notes.txt").open("wb") as file:
        file.write(b"kept")
    with pytest.raises(InputError, match="is not just a partitioned data set"):
        partition_rows(model, shards, out, overwrite=True)


def test_invalid_arguments_are_rejected(model, shards, tmp_path):
    with pytest.raises(InputError, match="Call fit first"):
        partition_rows(LearningAugmentedKMeans(), shards, tmp_path / "out")
    with pytest.raises(InputError, match="layout must be one of"):
        partition_rows(model, shards, tmp_path / "out", layout="flat")
    with pytest.raises(InputError, match="has 5 features"):
        partition_rows(model, POINTS[:, :5], tmp_path / "out")
    with pytest.raises(InputError, match="too large to square"):
        partition_rows(model, np.full((2, 6), 1e200), tmp_path / "out")
    with pytest.raises(InputError, match="memory_limit"):
        partition_rows(model, shards, tmp_path / "out", memory_limit="1MB")
    with pytest.raises(InputError, match="input"):
        partition_rows(model, shards, shards / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["shards"]


def test_partition_command(model, shards, tmp_path):
    fit_means(POINTS, LABELS).save(tmp_path / "model")
    arguments = ["partition", tmp_path / "model", shards, "--out", tmp_path / "out", "--layout", "sorted", "--json"]
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert json.loads(result.stdout)["layout"] == "sorted"
    check_output(tmp_path / "out", model, DOCUMENTS)
