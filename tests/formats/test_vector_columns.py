"""Each encoding of a vector column is read or refused, and never dropped in favor of a scalar column."""

import base64
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError

RNG = np.random.default_rng(0)
POINTS = RNG.integers(-40, 40, size=(100, 8)) / 8 * (RNG.random((100, 8)) < 0.6)
PRICES = RNG.random(100)
SPARK_TYPE = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def make_dense(row):
    return {"type": 1, "values": row.tolist()}


def make_sparse(row):
    return {"type": 0, "size": len(row), "indices": np.flatnonzero(row).tolist(), "values": row[row != 0].tolist()}


def write_parquet(tmp_path, column):
    pq.write_table(pa.table({"price": PRICES[: len(column)], "v": column}), tmp_path / "t.parquet", row_group_size=64)
    return tmp_path / "t.parquet"


SUPPORTED_COLUMNS = {
    "spark dense": pa.array(map(make_dense, POINTS), SPARK_TYPE),
    "spark sparse": pa.array(map(make_sparse, POINTS), SPARK_TYPE),
    "spark mixed": pa.array([(make_dense if i % 3 else make_sparse)(row) for i, row in enumerate(POINTS)], SPARK_TYPE),
    "list_view": pa.array(POINTS.tolist(), pa.list_view(pa.float64())),
    "large_list_view": pa.array(POINTS.tolist(), pa.large_list_view(pa.float64())),
    "batch axis": pa.array(POINTS[:, None].tolist()),
    "three axes": pa.array(POINTS.reshape(-1, 2, 2, 2).tolist()),
    "fixed tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(POINTS.reshape(-1, 2, 4)),
    "variable tensor": pa.array([{"data": row, "shape": [2, 4]} for row in POINTS.tolist()]),
    "json": pa.array(map(json.dumps, POINTS.tolist())),
}


@pytest.mark.parametrize("name", SUPPORTED_COLUMNS)
def test_unambiguous_vectors_are_the_features(tmp_path, name):
    path = write_parquet(tmp_path, SUPPORTED_COLUMNS[name])
    for source in (path, pd.read_parquet(path)):
        assert_store_contains(convert_to_store(source, tmp_path), POINTS)
    table = pa.table({"price": PRICES, "v": SUPPORTED_COLUMNS[name]})
    assert_store_contains(convert_to_store(table[7:], tmp_path), POINTS[7:])


@pytest.mark.parametrize("name", ["spark sparse", "spark mixed", "list_view", "three axes", "json"])
def test_null_vectors_are_nonfinite_rows(tmp_path, name):
    column = pa.array([None, *SUPPORTED_COLUMNS[name].to_pylist()[1:]], SUPPORTED_COLUMNS[name].type)
    store = convert_to_store(write_parquet(tmp_path, column), tmp_path, on_nonfinite="skip")
    assert_store_contains(store, np.vstack([np.full(8, np.nan), POINTS[1:]]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": 2}, "type is neither"),
        ({"size": None}, "size is missing"),
        ({"indices": [0]}, "differ in length"),
        ({"indices": [0, 8]}, "outside its size"),
        ({"indices": [3, 3]}, "do not increase"),
        ({"size": 9}, "has 9 values"),
    ],
)
def test_invalid_spark_vector_names_its_row(tmp_path, change, message):
    valid = {"type": 0, "size": 8, "indices": [0, 3], "values": [1.5, 2.5]}
    with pytest.raises(InputError, match=f"row 1 .*{message}"):
        convert_to_store(write_parquet(tmp_path, pa.array([valid, valid | change], SPARK_TYPE)), tmp_path)


@pytest.mark.parametrize("row", [[[1, 2, 3], [4]], [[1, 2]]])
def test_ragged_nested_lists_are_refused(tmp_path, row):
    with pytest.raises(InputError, match="row 1 has"):
        convert_to_store(write_parquet(tmp_path, pa.array([[[1, 2], [3, 4]], row])), tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
@pytest.mark.parametrize("is_fixed_size", [False, True])
def test_binary_column_requires_dtype(tmp_path, dtype, is_fixed_size):
    points = (np.tile(POINTS, 12) if dtype == "int8" else POINTS).astype(dtype)
    column = pa.array([row.tobytes() for row in points], pa.binary(points[0].nbytes if is_fixed_size else -1))
    path = write_parquet(tmp_path, column)
    with pytest.raises(InputError, match=r"'v' holds bytes.*--columns v --dtype.*--drop-columns v"):
        convert_to_store(path, tmp_path)
    with pytest.raises(InputError, match=r"holds bytes.*--dtype"):
        convert_to_store(path, tmp_path, columns="v")
    assert_store_contains(convert_to_store(path, tmp_path, columns="v", dtype=dtype), points)
    assert_store_contains(convert_to_store(path, tmp_path, drop_columns="v"), PRICES[:, None])


def test_float64_bytes_are_not_read_as_float32(tmp_path):
    path = write_parquet(tmp_path, pa.array([row.tobytes() for row in RNG.normal(size=(100, 8))]))
    with pytest.raises(InputError, match="read as float32"):
        convert_to_store(path, tmp_path, columns="v", dtype="float32")


@pytest.mark.parametrize(
    "cells",
    [
        [RNG.bytes(16) for _ in range(100)],
        [RNG.bytes(32) for _ in range(100)],
        [RNG.bytes(200 + index) for index in range(100)],
        [b"\x89PNG" + RNG.bytes(200) for _ in range(100)],
        [{"bytes": RNG.bytes(200), "path": "a.png"} for _ in range(100)],
        [{"source": "web", "page": index} for index in range(100)],
        [["red", "green"]] * 100,
    ],
)
def test_identifiers_images_and_metadata_are_dropped(tmp_path, cells):
    assert_store_contains(convert_to_store(write_parquet(tmp_path, pa.array(cells)), tmp_path), PRICES[:, None])


@pytest.mark.parametrize(
    "cells",
    [
        [{"model": "m", "values": row} for row in POINTS.tolist()],
        [dict(zip("abcdefgh", row, strict=True)) for row in POINTS.tolist()],
    ],
)
def test_structs_are_read_on_request(tmp_path, cells):
    path = write_parquet(tmp_path, pa.array(cells))
    with pytest.raises(InputError, match=r"'v' holds struct.*--columns v"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, columns="v"), POINTS)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([list(enumerate(row)) for row in POINTS.tolist()], pa.map_(pa.int32(), pa.float64())),
        pa.array([{"indices": list(range(8)), "values": row} for row in POINTS.tolist()]),
        pa.array(POINTS.astype(str).tolist()),
        pa.array([json.dumps({"embedding": row}) for row in POINTS.tolist()]),
        pa.array([base64.b64encode(np.tile(row, 4)).decode() for row in POINTS]),
    ],
)
def test_other_encodings_are_refused(tmp_path, column):
    path = write_parquet(tmp_path, column)
    with pytest.raises(InputError, match=r"'v' holds .*may be the features.*--drop-columns v"):
        convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, drop_columns="v"), PRICES[:, None])


def test_multidimensional_cells_of_a_frame_are_flattened(tmp_path):
    points = RNG.normal(size=(100, 8)).astype("f4")
    assert_store_contains(
        convert_to_store(pd.DataFrame({"price": PRICES, "v": list(points.reshape(-1, 2, 4))}), tmp_path), points
    )


def test_vector_column_of_a_frame_is_detected_after_many_nulls(tmp_path):
    with pytest.raises(InputError, match="empty or null"):
        convert_to_store(pd.DataFrame({"price": 0.5, "v": [None] * 600 + list(POINTS)}), tmp_path)


LIST_FORMATTERS = {
    "list": lambda row: str(row.tolist()),
    "tuple": lambda row: str(tuple(row.tolist())),
    "numpy str": lambda row: np.array2string(row, max_line_width=20),
    "numpy repr": lambda row: repr(row.astype("f4")),
    "numpy scalars": lambda row: str(list(row)),
    "batch axis": lambda row: str([row.tolist()]),
    "tensor": lambda row: f"tensor({row.tolist()}, device='cuda:0')",
    "postgresql": lambda row: "{" + ",".join(map(str, row)) + "}",
}


@pytest.mark.parametrize("name", LIST_FORMATTERS)
@pytest.mark.parametrize("columns", [["v"], ["v", "price", "title"], ["title", "v"]])
def test_printed_lists_in_csv_are_parsed(tmp_path, name, columns):
    frame = pd.DataFrame({"v": list(map(LIST_FORMATTERS[name], POINTS)), "price": PRICES, "title": "some words"})
    frame[columns].to_csv(tmp_path / "t.csv", index=False)
    assert_store_contains(convert_to_store(tmp_path / "t.csv", tmp_path), POINTS)


def test_multiline_printed_lists_are_parsed_in_every_shard(tmp_path):
    points = np.tile(POINTS, 40)
    for index, shard in enumerate(np.split(points, 2)):
        pd.DataFrame({"v": list(shard), "label": "cat"}).to_csv(tmp_path / f"{index}.csv", index=False)
    assert_store_contains(convert_to_store(tmp_path / "*.csv", tmp_path, label_column="label"), points, ["cat"] * 100)


@pytest.mark.parametrize(
    ("cell", "message"), [("[1, 2]", "has 2 values"), ("[1, x, 3]", "not a list"), ("[1 2 ... 9]", "printed with")]
)
def test_invalid_printed_list_names_its_line(tmp_path, cell, message):
    pd.DataFrame({"v": ["[1, 2, 3]"] * 9 + [cell], "price": 0.5}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=f"line 11 .*{message}"):
        convert_to_store(tmp_path / "t.csv", tmp_path)


def test_arrays_abbreviated_by_numpy_are_refused(tmp_path):
    pd.DataFrame({"price": PRICES, "v": list(np.tile(POINTS, 200))}).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=r"'\.\.\.'.*tolist"):
        convert_to_store(tmp_path / "t.csv", tmp_path)


def test_short_printed_lists_among_numeric_columns_require_a_selection(tmp_path):
    frame = pd.DataFrame(POINTS).add_prefix("x").assign(size="(640, 480)")
    with pytest.raises(InputError, match="--drop-columns size"):
        convert_to_store(frame, tmp_path)
    assert_store_contains(convert_to_store(frame, tmp_path, drop_columns="size"), POINTS)
