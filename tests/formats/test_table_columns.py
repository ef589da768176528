"""Selecting columns, and rejecting those that look like ids or classes."""

import dask.dataframe
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import load_digits
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError, LearningAugmentedKMeans

RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(300, 4))
CLASSES = RNG.integers(3, size=300)
BYTES = RNG.exponential(25, size=(300, 16)).astype(int)
FRAME = pd.DataFrame(POINTS, columns=[*"abcd"])


def write_tsv(tmp_path, *columns):
    np.savetxt(tmp_path / "table.tsv", np.column_stack(columns), "%.17g", "\t")
    return tmp_path / "table.tsv"


@pytest.mark.parametrize(
    ("options", "expected_columns"),
    [
        ({"columns": ["c", "a"]}, [2, 0]),
        ({"columns": "c,A"}, [2, 0]),
        ({"columns": "1-2"}, [1, 2]),
        ({"columns": ["2-", 0]}, [2, 3, 0]),
        ({"columns": range(2)}, [0, 1]),
        ({"columns": "all", "drop_columns": "-1"}, [0, 1, 2]),
        ({"drop_columns": [0, "c"]}, [1, 3]),
    ],
)
def test_columns_are_selected_by_name_or_index(tmp_path, options, expected_columns):
    FRAME.to_csv(tmp_path / "t.csv", index=False)
    FRAME.to_parquet(tmp_path / "t.parquet")
    for source in (FRAME, tmp_path / "t.csv", tmp_path / "t.parquet"):
        assert_store_contains(convert_to_store(source, tmp_path, **options), POINTS[:, expected_columns])


def test_column_options_apply_to_an_array(tmp_path):
    np.save(tmp_path / "t.npy", np.column_stack([np.arange(300), POINTS, CLASSES]))
    store = convert_to_store(tmp_path / "t.npy", tmp_path, id_column=0, label_column=-1, drop_columns=2)
    assert_store_contains(store, POINTS[:, [0, 2, 3]], CLASSES, range(300))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "e"}, "no column 'e'.*'a', 'b', 'c', 'd'"),
        ({"label_column": 4}, "no column 4"),
        ({"columns": "2-9"}, "no column '2-9'"),
        ({"id_column": "a,b"}, "must be one column"),
        ({"drop_columns": "all"}, "no column of numbers left"),
    ],
)
def test_invalid_column_selector_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        convert_to_store(FRAME, tmp_path, **options)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ((CLASSES, POINTS), "column 0 looks like a class"),
        ((POINTS, CLASSES), "column 4 looks like a class"),
        ((np.zeros(300), POINTS), "column 0 looks like a class"),  # the start of a file that is sorted by class
        ((CLASSES, BYTES), "column 0 looks like a class"),
        ((BYTES, 100_001 + np.arange(300)), "column 16 looks like a row id"),
        ((RNG.permutation(300), BYTES), "column 0 looks like a row id"),
        ((np.arange(300), POINTS[:, 0]), "column 0 looks like a row id"),
        ((np.arange(300), CLASSES, POINTS), "column 0 looks like a row id; column 1 looks like a class"),
        (load_digits(return_X_y=True), "column 64 looks like a class"),
    ],
)
def test_id_or_class_column_is_never_an_implicit_feature(tmp_path, columns, message):
    path = write_tsv(tmp_path, *columns)
    with pytest.raises(InputError, match=f"{message}.*--label-column.*--id-column"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, columns="all"), np.column_stack(columns).astype(float))


@pytest.mark.parametrize("points", [POINTS, BYTES, RNG.integers(2, size=(300, 9)), np.arange(1, 301).reshape(100, 3)])
def test_plain_features_are_accepted(tmp_path, points):
    assert_store_contains(convert_to_store(write_tsv(tmp_path, points), tmp_path), points.astype(float))


@pytest.mark.parametrize("name", ["id", "user_id", "userId", "label", "Class", "true_label", "target", "y"])
def test_integer_column_with_an_id_or_class_name_is_refused(tmp_path, name):
    frame = FRAME.copy()
    frame.insert(2, name, BYTES[:, 0])
    with pytest.raises(InputError, match=f"column '{name}' looks like"):
        convert_to_store(frame, tmp_path)


def test_text_is_dropped_and_reported_but_numeric_text_is_refused(tmp_path):
    frame = FRAME.assign(note="some words", day=pd.Timestamp("2024-01-01"), mixed=[{}, "a"] * 150)
    assert convert_to_store(frame, tmp_path).info()["dropped_columns"] == ["note", "day", "mixed"]
    with pytest.raises(InputError, match="'e' holds text"):
        convert_to_store(FRAME.assign(e="1.5"), tmp_path)
    with pytest.raises(InputError, match="'note' holds"):
        convert_to_store(frame, tmp_path, columns="a,note")


@pytest.mark.parametrize("index", [pd.Index(RNG.permutation(300)), pd.Index([f"r{i}" for i in range(300)], name="who")])
def test_custom_index_is_the_id(tmp_path, index):
    frame = FRAME.set_index(index)
    frame.to_parquet(tmp_path / "t.parquet")
    frame.rename_axis(None).to_csv(tmp_path / "t.csv")
    for source in (frame, tmp_path / "t.parquet", tmp_path / "t.csv"):
        assert_store_contains(convert_to_store(source, tmp_path), POINTS, ids=index)


def test_pandas_dask_and_arrow_tables_give_the_same_store(tmp_path):
    frame = FRAME.astype("f4").assign(label=pd.Categorical(CLASSES.astype(str)), n=BYTES[:, 0].astype("i2"))
    lazy = dask.dataframe.from_pandas(frame, npartitions=3)
    for source in (frame, lazy[lazy.a == lazy.a], pa.table(frame)):
        store = convert_to_store(source, tmp_path, label_column="label")
        assert_store_contains(store, frame.drop(columns="label").to_numpy("f4"), CLASSES.astype(str))


def test_sparse_multi_index_and_dictionary_frames_convert_but_empty_is_refused(tmp_path):
    assert_store_contains(convert_to_store(FRAME.astype("Sparse[float]"), tmp_path), POINTS)
    ids = convert_to_store(FRAME.set_index([["u"] * 300, ["v"] * 300]), tmp_path).ids(0, 1)
    assert ids.tolist() == ["('u', 'v')"]
    labels = pa.DictionaryArray.from_arrays(CLASSES, pa.array([*"xyz"], pa.string_view()))  # as Polars exports them
    store = convert_to_store(pa.table({"v": list(POINTS), "kind": labels}), tmp_path, label_column="kind")
    assert_store_contains(store, POINTS, np.array([*"xyz"])[CLASSES])
    with pytest.raises(InputError, match="no column of numbers"):
        convert_to_store(pd.DataFrame(), tmp_path)


def test_frame_rounds_only_on_request(tmp_path):
    frame = FRAME.assign(n=2**53 + 1)
    with pytest.raises(InputError, match=r"column 'n'.*cannot represent"):
        convert_to_store(frame, tmp_path, columns="all")
    assert_store_contains(convert_to_store(frame, tmp_path, columns="all", dtype=np.dtype("f4")), frame.to_numpy("f4"))


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, lambda element: pa.list_(element, 4)])
def test_parquet_lists_are_read_beside_a_long_text_column(tmp_path, kind):
    points = POINTS.astype("f4")
    table = pa.table({"text": ["words " * 500] * 300, "id": range(300), "score": POINTS[:, 0], "label": CLASSES})
    table = table.append_column("vector", pa.array(list(points), kind(pa.float32())))
    directory = tmp_path / "shards"
    directory.mkdir()
    for name, rows in (("1-ab12cd34ef", slice(0)), ("2-0f0f0f0f0f", slice(100)), ("10-deadbeef01", slice(100, 300))):
        pq.write_table(table[rows], directory / f"part-{name}.snappy.parquet", row_group_size=64)
    for name in ("_SUCCESS", ".part-1.parquet.crc", "README.txt"):
        (directory / name).touch()
    store = convert_to_store(directory, tmp_path, id_column="id", label_column="label")
    assert_store_contains(store, points, CLASSES, range(300))
    assert store.info()["dropped_columns"] == ["text", "score"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_id_column_is_detected_after_empty_first_shard(tmp_path, suffix):
    frame = FRAME.assign(n=range(300), kind="cat")
    directory = tmp_path / "shards"
    directory.mkdir()
    (directory / "_SUCCESS").touch()
    for index, shard in enumerate((frame[:0], frame)):
        getattr(shard, f"to_{suffix}")(directory / f"{index}.{suffix}", index=False)
        getattr(shard[["kind"]].set_axis(["label"], axis=1), f"to_{suffix}")(
            tmp_path / f"y{index}.{suffix}", index=False
        )
    with pytest.raises(InputError, match="'n' looks like a row id"):
        convert_to_store(directory / "*", tmp_path)
    for labels in ({"label_column": "kind"}, {"labels": tmp_path / "y*"}):
        assert_store_contains(
            convert_to_store(directory, tmp_path, id_column="n", **labels), POINTS, ["cat"] * 300, range(300)
        )


def test_parquet_partition_key_is_read_as_label_column(tmp_path):
    FRAME.assign(kind=np.sort(CLASSES)).to_parquet(tmp_path / "parts", partition_cols=["kind"])
    assert_store_contains(convert_to_store(tmp_path / "parts", tmp_path, label_column="kind"), POINTS, np.sort(CLASSES))


@pytest.mark.parametrize(
    ("rows", "element", "message"),
    [
        ([[1, 2], [3], [4, 5, 6]], "float32", "row 1 has 1 values"),
        ([[1, 2], [], [4, 5]], "float32", "row 1 has 0 values"),
        ([[1, 2], None, [4, 5]], "float32", "row 1 holds NaN"),
        ([None, [1, 2]], "float32", "row 0 holds NaN"),
        ([[1, 2], [3, None]], "int64", "row 1 holds NaN"),
        ([[1, 2], [3, None]], "uint8", "row 1 has a null"),
        ([[1, 2], None], "uint8", "row 1 has a null"),
    ],
)
def test_list_column_is_validated_in_every_row(tmp_path, rows, element, message):
    pq.write_table(pa.table({"v": pa.array(rows, pa.list_(pa.type_for_alias(element)))}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match=message):
        convert_to_store(tmp_path / "t.parquet", tmp_path)


def test_two_list_columns_require_the_columns_option(tmp_path):
    table = pa.table({"image": list(POINTS), "caption": list(-POINTS)})
    with pytest.raises(InputError, match="--columns image"):
        convert_to_store(table, tmp_path)
    assert_store_contains(convert_to_store(table, tmp_path, columns="caption,image"), np.hstack([-POINTS, POINTS]))


def test_nan_error_names_the_column(tmp_path):
    points = np.random.default_rng(0).random((20, 3))
    points[7, 1] = points[9, 0] = np.nan
    frame = pd.DataFrame(points, columns=["u", "v", "w"])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    cases = [
        (points, "column 1"),
        (frame, "column 'v'"),
        (tmp_path / "rows.csv", "column 'v'"),
        (pd.DataFrame({"embedding": list(points)}), "column 'embedding', element 1"),
    ]
    for source, column in cases:
        with pytest.raises(InputError, match=f"row 7 holds NaN or infinity in {column} "):
            convert_to_store(source, tmp_path)
        with pytest.raises(InputError, match=f"row 7 holds NaN or infinity in {column} "):
            LearningAugmentedKMeans(method="mean").fit(source, np.arange(20) % 2)
