"""Pairing of labels and weights with rows, by position and by id."""

from glob import glob

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from support.stores import assert_store_contains, read_contents

from lakm_scale import LakmError, LearningAugmentedKMeans, append, convert, evaluate, export, regroup, suspects
from lakm_scale.dataset.input import partitioning
from lakm_scale.pairing import id_join, join_context

ROW_COUNT = 240
RNG = np.random.default_rng(0)
LABELS = RNG.integers(3, size=ROW_COUNT)
POINTS = 50.0 * LABELS[:, None] + RNG.normal(size=(ROW_COUNT, 2))
IDS = RNG.permutation(10_000)[:ROW_COUNT] + 1000
ORDER = RNG.permutation(ROW_COUNT)
FRAME = pd.DataFrame(POINTS, columns=["u", "v"])
LABEL_TABLE = pd.DataFrame({"id": IDS, "label": LABELS}).iloc[ORDER]


@pytest.fixture(autouse=True)
def write_points(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(join_context, "MAX_PARTITION_BYTES", 4000)  # several runs and partitions
    for index in range(2):
        FRAME.assign(id=IDS)[120 * index : 120 * index + 120].to_csv(f"points{index}.csv", index=False)


@pytest.fixture(params=["threads", pytest.param("cluster", marks=pytest.mark.slow)])
def optional_client(request):
    return request.getfixturevalue("client") if request.param == "cluster" else None


def fit_means(points, labels=None, weights=None, client=None, **options):
    return LearningAugmentedKMeans(method="mean", client=client).fit(points, labels, weights, **options)


def assert_class_means(model, weights=None):
    weights = np.ones(ROW_COUNT) if weights is None else weights
    expected = [np.average(POINTS, 0, weights * (label == LABELS)) for label in range(3)]
    np.testing.assert_allclose(model.cluster_centers_, expected)


@pytest.mark.parametrize("id_type", [int, str])
def test_join_counts_unmatched_rows(optional_client, id_type):
    LABEL_TABLE[10:].astype({"id": id_type}).to_parquet("labels.parquet")
    is_matched = ~np.isin(np.arange(ROW_COUNT), ORDER[:10])
    store = convert("points*.csv", "store.zarr", id_column="id", labels="labels.parquet", client=optional_client)
    assert store.info()["unmatched_rows"] == store.info()["null_labels"] == 10
    assert_class_means(fit_means(store), is_matched)
    model = fit_means("points*.csv", "labels.parquet", client=optional_client, id_column="id")
    assert model.report_["input"]["unmatched_rows"] == 10
    assert_class_means(model, is_matched)


def test_join_of_text_labels_respects_max_rows():
    LABEL_TABLE.assign(label=lambda table: "c" + table.label.astype(str)).to_csv("labels.csv", index=False)
    store = convert("points*.csv", "store.zarr", id_column="id", labels="labels.csv", max_rows=150)
    assert_class_means(fit_means(store), np.arange(ROW_COUNT) < 150)


def test_repeated_and_disjoint_ids_are_errors():
    pd.concat([LABEL_TABLE, LABEL_TABLE[:1]]).to_csv("labels.csv", index=False)
    with pytest.raises(LakmError, match=rf"labels\.csv: the id {IDS[ORDER[0]]} is repeated"):
        convert("points*.csv", "store.zarr", id_column="id", labels="labels.csv")
    LABEL_TABLE.assign(id=-IDS).to_csv("labels.csv", index=False)
    with pytest.raises(LakmError, match=r"No id in .*labels\.csv"):
        convert("points*.csv", "store.zarr", id_column="id", labels="labels.csv")


def test_dropped_id_column_is_joined_or_reported():
    LABEL_TABLE.to_csv("labels.csv", index=False)
    assert_class_means(fit_means("points*.csv", "labels.csv", columns="u,v"))
    with pytest.raises(LakmError, match="id_column='id'"):
        fit_means(convert("points*.csv", "store.zarr", columns="u,v"), "labels.csv")


def test_exports_and_saved_labels_are_joined():
    store = convert("points*.csv", "store.zarr", id_column="id", labels=LABELS)
    shuffled = convert(FRAME.assign(id=IDS).iloc[ORDER], "shuffled.zarr", id_column="id", labels=LABELS[ORDER])
    model = fit_means(shuffled)
    model.save("model")
    for path in ("labels.npy", "labels.zarr", "labels.csv"):
        export(model, labels=path)
        assert_class_means(fit_means(store, path))
    assert evaluate(fit_means(store), "model")["ari"] == 1
    assert_class_means(fit_means(regroup(store, "model/labels.zarr")))


def test_pandas_indexes_are_join_keys():
    frame = FRAME.set_axis(IDS)
    weights = pd.Series(RNG.random(ROW_COUNT), IDS)
    assert_class_means(fit_means(frame, pd.Series(LABELS, IDS).sort_index(), weights.sort_index()), weights.to_numpy())
    with pytest.raises(LakmError, match="no weight for row 0"):
        fit_means(frame, LABELS, weights[1:])
    assert_class_means(fit_means(frame, pd.Series(LABELS)))
    assert_class_means(fit_means(FRAME.set_axis(IDS % 7), pd.Series(LABELS, IDS % 7)))
    assert_class_means(fit_means(FRAME, pd.Series(LABELS)[5:]), np.arange(ROW_COUNT) >= 5)
    shuffled = pd.Series(LABELS).iloc[ORDER]
    with pytest.raises(LakmError, match="rename_axis"):
        fit_means(FRAME, shuffled)
    assert_class_means(fit_means(FRAME.rename_axis("id"), shuffled.rename_axis("id")))


def test_positional_pairing_across_shards_requires_shard_order():
    for index, shard in enumerate(np.split(POINTS, 12)):
        np.save(f"part{index}.npy", shard)
    for labels, weights in ((LABELS, None), (None, np.ones(ROW_COUNT))):
        with pytest.raises(LakmError, match="shard_order"):
            LearningAugmentedKMeans().fit("part*.npy", labels, weights)
    assert_class_means(fit_means("part*.npy", LABELS, shard_order="natural"))


def test_dask_collections_are_computed_in_one_graph(optional_client):
    chunks = da.from_array(np.c_[POINTS, LABELS], (60, 3))
    shuffled = chunks.map_blocks(lambda block: np.random.default_rng().permutation(block), meta=chunks._meta)
    assert_class_means(fit_means(shuffled[:, :2], shuffled[:, 2], client=optional_client))
    frame = dd.from_pandas(FRAME.assign(label=LABELS), npartitions=4)
    frame = frame.map_partitions(lambda partition: partition.sample(frac=1).reset_index(drop=True)).clear_divisions()
    store = convert(frame[["u", "v"]], "store.zarr", labels=frame["label"], client=optional_client)
    assert_class_means(fit_means(store))
    assert_class_means(fit_means(frame[["u", "v"]], frame["label"], client=optional_client))


def test_arrays_from_separate_shuffles_are_refused():
    frame = dd.from_pandas(FRAME.assign(label=LABELS), npartitions=4).shuffle("u", shuffle_method="disk")
    with pytest.raises(LakmError, match="separate Dask shuffles"):
        fit_means(frame[["u", "v"]].to_dask_array(), frame["label"].to_dask_array())


def test_masked_values_are_missing(optional_client):
    mask = np.arange(ROW_COUNT) < 20
    labels = np.ma.array(np.where(mask, 99, LABELS), mask=mask)
    assert_class_means(fit_means(POINTS, labels, client=optional_client), ~mask)
    assert convert("points*.csv", "s.zarr", id_column="id", labels=labels, client=optional_client).counts.sum() == 220
    with pytest.raises(LakmError, match="no weight for row 0"):
        fit_means(POINTS, LABELS, labels, client=optional_client)
    with pytest.raises(LakmError, match="row 0"):
        fit_means(np.ma.array(POINTS, mask=np.c_[mask, mask]), LABELS, client=optional_client)


@pytest.mark.parametrize("wrap", [list, pa.array, lambda values: pd.Series(values, dtype="Int64")])
def test_large_integers_with_null_stay_exact(wrap):
    labels = [2**60, 2**60 + 1, None]
    assert convert(POINTS[:3], "store.zarr", labels=wrap(labels)).classes.tolist() == labels[:2]


def test_probabilities_are_not_classes():
    assert len(convert(POINTS, "store.zarr", labels=np.arange(ROW_COUNT) % 100 + 0.5).classes) == 100
    with pytest.raises(LakmError, match="probabilities"):
        fit_means(POINTS, np.arange(ROW_COUNT) % 101 + 0.5)


def test_label_files_take_missing_labels():
    pd.DataFrame({"label": ["US", "DE", "NA"]}).to_csv("labels.csv", index=False)
    assert len(fit_means(POINTS[:3], "labels.csv", missing_labels="").classes_) == 3


@pytest.mark.parametrize("weights", [np.ones(3), -np.ones(ROW_COUNT), np.zeros(ROW_COUNT)])
def test_plan_checks_weights(weights):
    with pytest.raises(LakmError, match="sample_weight"):
        LearningAugmentedKMeans().plan(POINTS, LABELS, weights)


def test_space_is_checked_before_partitions_are_built(monkeypatch):
    zarr.create_array("huge.zarr", shape=(10**12, 128), chunks=(10**6, 128), dtype="f4")
    monkeypatch.setattr(partitioning, "_make_segment_partition", lambda *_: pytest.fail("built a partition"))
    with pytest.raises(LakmError, match="free"):
        LearningAugmentedKMeans().fit("huge.zarr", missing_chunks="fill")


def test_append_joins_labels_by_id():
    LABEL_TABLE.to_csv("labels.csv", index=False)
    store = convert("points0.csv", "store.zarr", id_column="id", labels="labels.csv")
    store = append("points1.csv", store, id_column="id", labels="labels.csv")
    assert_store_contains(store, read_contents(store)[0], LABELS, IDS)
    assert "unmatched_rows" not in store.info()


def test_suspects_joins_labels_by_id():
    labels = LABELS.copy()
    labels[7] = (labels[7] + 1) % 3
    pd.DataFrame({"id": IDS, "label": labels}).iloc[ORDER].to_csv("labels.csv", index=False)
    table = suspects("points*.csv", "labels.csv", id_column="id").table
    assert table["id"].to_pylist() == [IDS[7]]
    assert table["suggested"].to_pylist() == [LABELS[7]]


def write_sorted_export(path):
    export(fit_means(POINTS, LABELS), labels="export.csv")
    pd.read_csv("export.csv").sort_values("label").to_csv(path, index=False)


def test_row_column_of_sorted_export_is_join_key(optional_client):
    write_sorted_export("labels.csv")
    assert_class_means(fit_means(POINTS, "labels.csv", client=optional_client))
    # The points have ids here, which the row numbers must not be mistaken for.
    store = convert("points*.csv", "store.zarr", id_column="id", labels="labels.csv", client=optional_client)
    assert_class_means(fit_means(store))
    assert_class_means(fit_means(store, "labels.csv", client=optional_client))


def test_row_column_joins_subsets_and_evaluate_inputs():
    write_sorted_export("labels.csv")
    assert_class_means(fit_means(POINTS, "labels.csv", max_rows=150), np.arange(ROW_COUNT) < 150)
    assert evaluate("labels.csv", LABELS)["ari"] == evaluate(LABELS, "labels.csv")["ari"] == 1
    pd.read_csv("labels.csv").query("row >= 20").to_csv("subset.csv", index=False)
    model = fit_means(POINTS, "subset.csv")
    assert model.report_["input"]["unmatched_rows"] == 20
    assert_class_means(model, np.arange(ROW_COUNT) >= 20)
    with pytest.raises(LakmError, match="convert the points first"):
        convert("points*.csv", "store.zarr", id_column="id", labels="subset.csv")
    store = regroup(convert("points*.csv", "store.zarr", id_column="id"), "subset.csv")
    assert store.info()["unmatched_rows"] == 20


def test_out_of_range_row_column_is_accepted_only_if_sorted():
    pd.DataFrame({"row": np.sort(IDS), "label": LABELS}).to_csv("labels.csv", index=False)
    assert_class_means(fit_means(POINTS, "labels.csv"))
    pd.DataFrame({"row": IDS, "label": LABELS}).to_csv("labels.csv", index=False)
    with pytest.raises(LakmError, match=r"'row' of .*labels\.csv is not sorted"):
        fit_means(POINTS, "labels.csv")


def test_row_columns_in_different_orders_require_id_column():
    FRAME.assign(row=ORDER).to_csv("numbered.csv", index=False)
    labels = pd.DataFrame({"row": ORDER, "label": LABELS})
    labels.to_csv("labels.csv", index=False)
    assert_class_means(fit_means("numbered.csv", "labels.csv", columns="u,v"))
    labels.sort_values("label").to_csv("labels.csv", index=False)
    with pytest.raises(LakmError, match="id_column='row'"):
        fit_means("numbered.csv", "labels.csv", columns="u,v")
    assert_class_means(fit_means("numbered.csv", "labels.csv", id_column="row"))


def test_store_with_assumed_shard_order_needs_confirmation():
    for index, (points, labels) in enumerate(zip(np.split(POINTS, 12), np.split(LABELS, 12), strict=True)):
        np.save(f"part{index}.npy", points)
        np.save(f"labels{index}.npy", labels)
    store = convert("part*.npy", "store.zarr")
    for shard_order in (None, "lexicographic"):
        with pytest.raises(LakmError, match="pass shard_order='natural'"):
            fit_means(store, LABELS, shard_order=shard_order)
    assert_class_means(fit_means(store, LABELS, shard_order="natural"))
    assert_class_means(fit_means(store, "labels*.npy"))  # the shard numbers pair the files
    with pytest.raises(LakmError, match="shard_order"):
        regroup(store, LABELS)
    assert_class_means(fit_means(regroup(store, LABELS, shard_order="natural"), LABELS))

    lexicographic_labels = np.concatenate([np.load(path) for path in sorted(glob("labels*.npy"))])
    store = convert("part*.npy", "chosen.zarr", shard_order="lexicographic")
    assert_class_means(fit_means(store, lexicographic_labels))
    store = convert(sorted(glob("part*.npy")), "listed.zarr")
    with pytest.raises(LakmError, match="pass shard_order='lexicographic'"):
        fit_means(store, lexicographic_labels)
    assert_class_means(fit_means(store, lexicographic_labels, shard_order="lexicographic"))


def measure_directory_bytes(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("id_format", [int, "{:x>200}".format])
def test_plan_counts_join_scratch_space(tmp_path, monkeypatch, id_format):
    ids = [id_format(value) for value in range(20_000)]
    store = convert(pd.DataFrame({"id": ids, "x": 0.5}), "store.zarr", id_column="id")
    labels = pd.DataFrame({"id": ids[::-1], "label": 1})
    labels.to_parquet("labels.parquet")
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    monkeypatch.setattr(join_context, "MAX_PARTITION_BYTES", 10**6)
    model = LearningAugmentedKMeans(method="mean", scratch_dir=scratch_directory)
    planned_bytes = model.plan(store, "labels.parquet")["scratch_bytes"]
    assert "join" not in model.plan(store, labels["label"].to_numpy())["stages"]
    sizes = []
    delete_files = id_join._delete_files

    def measure_and_delete_files(files):
        sizes.append(measure_directory_bytes(scratch_directory))
        delete_files(files)

    monkeypatch.setattr(id_join, "_delete_files", measure_and_delete_files)
    model.fit(store, "labels.parquet")
    assert max(sizes) <= planned_bytes < 2 * max(sizes)


def test_plan_counts_staging_scratch_space(tmp_path):
    table = da.random.default_rng(0).random((20_000, 9), chunks=(5000, 9))
    arguments = (table[:, :8], (table[:, 8] > 0.5).astype(int))
    scratch_directory = tmp_path / "scratch"
    scratch_directory.mkdir()
    sizes = []

    def measure_scratch(_event):
        sizes.append(measure_directory_bytes(scratch_directory))

    model = LearningAugmentedKMeans(method="mean", scratch_dir=scratch_directory, n_jobs=1, progress=measure_scratch)
    planned_bytes = model.plan(*arguments)["scratch_bytes"]
    model.fit(*arguments)
    assert max(sizes) <= planned_bytes < 1.2 * max(sizes)
