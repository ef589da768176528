"""Labels and ids as other tools save them, and the options that reach their files."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError, open_store, regroup
from lakm_scale.cli import main
from lakm_scale.formats.text import text_table

POINTS = np.random.default_rng(0).random((24, 3))
CODES = np.arange(24) % 3
NAMES = np.array(["cat", "dog", "émeu"])[CODES]
IDS = [f"r{index}" for index in range(24)]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", POINTS)


@pytest.mark.parametrize(
    ("labels", "has_index"), [(NAMES, False), (NAMES, True), (CODES.astype(float), False), (CODES, True)]
)
def test_saved_series(tmp_path, labels, has_index):
    pd.Series(labels).to_csv("labels.csv", index=has_index)
    assert_store_contains(convert_to_store("points.npy", tmp_path, labels="labels.csv"), POINTS, labels)


def test_series_header_above_integers_is_ambiguous(tmp_path):
    pd.Series(CODES).to_csv("labels.csv", index=False)
    with pytest.raises(InputError, match="--label-option header=true"):
        convert_to_store("points.npy", tmp_path, labels="labels.csv")
    arguments = "convert points.npy out.zarr --labels labels.csv --label-option header=true"
    assert CliRunner().invoke(main, arguments).exit_code == 0
    assert_store_contains(open_store("out.zarr"), POINTS, CODES)
    np.savetxt("labels.csv", CODES, "%d")
    assert_store_contains(
        convert_to_store("points.npy", tmp_path, labels="labels.csv", max_rows=9), POINTS[:9], CODES[:9]
    )


@pytest.mark.parametrize("texts", [["1", "2", "30"], ["1.00", "2.00", "3.00"], ["0.10", "0.30", "7.00"]])
def test_decimal_labels(tmp_path, texts):
    decimals = [None, *(Decimal(texts[code]) for code in CODES[1:])]
    expected = [None, *map(float, decimals[1:])]
    pq.write_table(pa.table({"embedding": list(POINTS), "label": decimals}), "rows.parquet")
    assert_store_contains(convert_to_store("rows.parquet", tmp_path, label_column="label"), POINTS, expected)
    for labels in ("rows.parquet#label", decimals, pd.Series(decimals), pa.array(decimals)):
        assert_store_contains(convert_to_store(POINTS, tmp_path, labels=labels), POINTS, expected)


def test_encoding_and_format_reach_label_files(tmp_path):
    pd.DataFrame({"label": NAMES}).to_csv("labels.out", index=False, encoding="cp1252")
    pd.DataFrame(POINTS).add_prefix("é").to_csv("points.out", index=False, encoding="cp1252")
    with pytest.raises(InputError, match="--format"):
        convert_to_store("points.npy", tmp_path, labels="labels.out")
    with pytest.raises(InputError, match="--encoding cp1252"):
        convert_to_store("points.npy", tmp_path, labels="labels.out", format="csv")
    options = {"format": "csv", "encoding": "cp1252"}
    for points in ("points.npy", "points.out", POINTS):
        assert_store_contains(convert_to_store(points, tmp_path, labels="labels.out", **options), POINTS, NAMES)
    assert_store_contains(regroup(convert_to_store(POINTS, tmp_path), "labels.out", **options), POINTS, NAMES)


def test_label_options_override_those_of_the_points(tmp_path):
    pd.DataFrame({"label": NAMES}).to_csv("labels.csv", index=False)
    np.save("labels.npy", CODES)
    pd.DataFrame(POINTS).add_prefix("é").to_csv("points.out", index=False, encoding="cp1252")
    options = {"format": "csv", "encoding": "cp1252"}
    assert_store_contains(convert_to_store("points.out", tmp_path, labels="labels.npy", **options), POINTS, CODES)
    store = convert_to_store(
        "points.out", tmp_path, labels="labels.csv", label_options={"encoding": "utf-8"}, **options
    )
    assert_store_contains(store, POINTS, NAMES)
    with pytest.raises(InputError, match=r"encoding .* does not apply"):
        convert_to_store("points.npy", tmp_path, labels="labels.npy", encoding="cp1252")
    with pytest.raises(InputError, match="label_options must be"):
        convert_to_store("points.npy", tmp_path, labels="labels.csv", label_options={"max_rows": 1})


def test_titles_above_text_labels(tmp_path):
    (tmp_path / "labels.csv").write_text("Results\nof May\n" + "\n".join(NAMES))
    with pytest.raises(InputError, match="--label-option skip-rows=2"):
        convert_to_store("points.npy", tmp_path, labels="labels.csv")
    assert (
        CliRunner().invoke(main, "convert points.npy o.zarr --labels labels.csv --label-option skip-rows=2").exit_code
        == 0
    )
    assert_store_contains(open_store("o.zarr"), POINTS, NAMES)


def test_dialect_advice_for_a_label_file_names_label_options(tmp_path):
    (tmp_path / "labels.csv").write_text(
        "source,unit\nrow,label\n" + "\n".join(f"{row},{code}" for row, code in enumerate(CODES))
    )
    with pytest.raises(InputError, match=r"skip_rows.*label_options"):
        convert_to_store("points.npy", tmp_path, labels="labels.csv")
    store = convert_to_store("points.npy", tmp_path, labels="labels.csv", label_options={"skip_rows": 1})
    assert_store_contains(store, POINTS, CODES)


@pytest.mark.parametrize(
    ("values", "expected"), [(["01", "10"], ["01", "10"]), (["1", "x"], ["1", "x"]), ("12", [1, 2])]
)
def test_hive_values_have_one_type(tmp_path, values, expected):
    for value, points in zip(values, np.split(POINTS, 2), strict=True):
        (tmp_path / f"table/month={value}").mkdir(parents=True)
        pq.write_table(pa.table({"embedding": list(points)}), f"table/month={value}/part.parquet")
    assert_store_contains(convert_to_store("table", tmp_path, label_column="month"), POINTS, np.repeat(expected, 12))


def write_shards_with_metadata(directory):
    directory.mkdir()
    for index, rows in enumerate(np.split(np.arange(24), 12)):
        np.save(directory / f"emb_{index}.npy", POINTS[rows])
        metadata = {"key": [IDS[row] for row in rows], "kind": NAMES[rows], "size": POINTS[rows].tolist()}
        pq.write_table(pa.table(metadata), directory / f"meta_{index}.parquet")


def test_ids_and_labels_from_metadata_files(tmp_path):
    write_shards_with_metadata(tmp_path / "shards")
    with pytest.raises(InputError, match=r"shards/emb_\*\.npy.*--metadata"):
        convert_to_store("shards", tmp_path)
    options = {"metadata": "shards/*.parquet"}
    assert_store_contains(
        convert_to_store("shards/*.npy", tmp_path, label_column="kind", **options), POINTS, NAMES, IDS
    )
    assert_store_contains(convert_to_store("shards/*.npy", tmp_path, max_rows=5, **options), POINTS[:5], ids=IDS[:5])
    pd.DataFrame({"key": IDS, "label": CODES})[::-1].to_csv("labels.csv", index=False)
    assert_store_contains(
        convert_to_store("shards/*.npy", tmp_path, labels="labels.csv", **options), POINTS, CODES, IDS
    )


def test_metadata_files_that_do_not_match(tmp_path):
    write_shards_with_metadata(tmp_path / "shards")

    def assert_refused(cause, metadata="shards/*.parquet", points="shards/*.npy"):
        with pytest.raises(InputError, match=cause):
            convert_to_store(points, tmp_path, metadata=metadata)

    assert_refused("12 shards, but 10 metadata", "shards/meta_?.parquet")
    for row_count in (1, 3):
        pd.DataFrame({"key": IDS[:row_count], "n": 1}).to_json("meta.jsonl", orient="records", lines=True)
        assert_refused(rf"meta\.jsonl has {row_count} rows, but .* has 2", "meta.jsonl", "shards/emb_0.npy")
    pq.write_table(pq.read_table("shards/meta_3.parquet")[:1], "shards/meta_3.parquet")
    assert_refused(r"meta_3\.parquet has 1 rows, but .*emb_3\.npy has 2")
    (tmp_path / "shards/meta_3.parquet").rename("shards/meta_30.parquet")
    assert_refused(r"emb_3\.npy would be paired with .*meta_4\.parquet")


def test_empty_column_is_dropped_unless_a_number_follows(tmp_path, monkeypatch):
    monkeypatch.setattr(text_table, "_FIRST_SHARD_SAMPLE_LINES", 10)
    frame = pd.DataFrame(POINTS, columns=[*"abc"])
    frame.insert(1, "note", [""] * 20 + ["checked", "NA", "", ""])
    frame.assign(comment="").to_csv("rows.csv", index=False)
    store = convert_to_store("rows.csv", tmp_path)
    assert_store_contains(store, POINTS)
    assert store.info()["dropped_columns"] == ["note", "comment"]
    frame.loc[22, "note"] = "1.5"
    frame.to_csv("rows.csv", index=False)
    with pytest.raises(InputError, match=r"line 24 has a number in column 'note'.*--drop-columns note"):
        convert_to_store("rows.csv", tmp_path)
    assert_store_contains(convert_to_store("rows.csv", tmp_path, drop_columns="note"), POINTS)
