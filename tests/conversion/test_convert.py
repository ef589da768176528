"""`convert`: labels, ids, limits and invalid input."""

import pickle

import dask.array
import numpy as np
import pandas as pd
import pytest
from support.stores import assert_store_contains, convert_to_store, encode_bin

from lakm_scale import InputError, convert
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.io.memory_map import FileArray

POINTS = np.arange(12, dtype=np.float32).reshape(6, 2)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([5, -1, 5, 2**40, 0, 0], None),
        (np.array([2**63 + 1, 0, 1, 1, 0, 2**63], np.uint64), None),
        (np.array([1, 0, 1, 1, 0, 3], ">i2"), None),
        (np.array([-128, 127, 0, 0, 0, 0], np.int8), None),
        ([True, False] * 3, None),
        ([1.0, np.nan, 2.0, 1.0, 1.0, 2.0], [1, None, 2, 1, 1, 2]),
        ([0.5, 1.0] * 3, None),
        (["é", "b", "", None, np.nan, "b"], ["é", "b", None, None, None, "b"]),
        (["e\u0301", "e", "É"] * 2, None),
        (np.array([b"a", "é".encode()] * 3), ["a", "é"] * 3),
        (np.array(["a", "b"] * 3, np.dtypes.StringDType()), None),
        (pd.Series(["a", None] * 3, dtype="category"), ["a", None] * 3),
        (pd.Series([4, None] * 3, dtype="Int64"), [4, None] * 3),
        (np.arange(6).reshape(6, 1), range(6)),
    ],
)
def test_convert_preserves_label_values(tmp_path, labels, expected):
    assert_store_contains(
        convert_to_store(POINTS, tmp_path, labels=labels), POINTS, labels if expected is None else expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0] * 5}, "5 values, but X has 6 rows"),
        ({"labels": [0] * 7}, "7 values, but X has 6 rows"),
        ({"labels": ["a", 1] * 3}, "all numbers or all text"),
        ({"labels": ["caf\xe9", "cafe\u0301"] * 3}, "two Unicode forms"),
        ({"labels": [np.inf] * 6}, "infinite"),
        ({"labels": np.zeros((6, 2))}, "one value for each row"),
        ({"labels": [0] * 6, "label_column": 0}, "labels once"),
        ({"max_rows": 0}, "max_rows must be"),
        ({"dtype": "int32"}, "dtype must be one of"),
        ({"dtype": "nonsense"}, "dtype must be one of"),
        ({"delimiter": ";"}, "does not apply"),
        ({"on_nonfinite": "zero"}, "on_nonfinite must be"),
        ({"memory_limit": 30}, "Raise memory_limit"),
    ],
)
def test_invalid_parameters_leave_no_files(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        convert_to_store(POINTS, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros((0, 2)), "no rows"),
        (np.zeros((2, 0)), "0 features"),
        (np.zeros((1, 65_537), np.uint8), "65,537 features"),
        (np.zeros(3), "2-D"),
        (np.zeros((2, 2), complex), "real numbers"),
        ([[1, 2], [3]], "equal rows"),
        (np.ma.masked_equal(POINTS, 3), "masked"),
    ],
)
def test_invalid_points_are_refused(tmp_path, points, message):
    with pytest.raises(InputError, match=message):
        convert_to_store(points, tmp_path)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("nonfinite_value", [np.nan, np.inf])
def test_nonfinite_rows_raise_or_are_counted(tmp_path, nonfinite_value, dtype):
    points = np.array([[0], [2], [nonfinite_value], [10], [12]], dtype)
    labels = [0, 0, 0, 1, 1]
    with pytest.raises(InputError, match="row 2 holds NaN or infinity"):
        convert_to_store(points, tmp_path, labels=labels)
    store = convert_to_store(points, tmp_path, labels=labels, on_nonfinite="skip")
    assert_store_contains(store, points, labels)
    assert store.info()["nonfinite_rows"] == 1


def test_read_only_strided_and_fortran_arrays_are_left_unchanged(tmp_path):
    wide = np.repeat(POINTS, 2, axis=1)
    wide.flags.writeable = False
    for points in (wide[:, ::2], np.asfortranarray(POINTS), POINTS.astype(">f4"), POINTS[::-1].copy()[::-1]):
        assert_store_contains(convert_to_store(points, tmp_path), POINTS)
        np.testing.assert_array_equal(points, POINTS)


@pytest.mark.parametrize(
    ("input_dtype", "stored_dtype"),
    [("bool", "uint8"), ("int16", "float32"), ("uint32", "float64"), ("int64", "float64")],
)
def test_convert_widens_unsupported_dtypes(tmp_path, input_dtype, stored_dtype):
    assert_store_contains(
        convert_to_store(POINTS.astype(input_dtype), tmp_path), POINTS.astype(input_dtype).astype(stored_dtype)
    )


@pytest.mark.parametrize("value", [2**53 + 1, 2**63 - 1, np.uint64(2**64 - 1)])
def test_large_integers_are_rounded_only_on_request(tmp_path, value):
    points = np.array([[0, 0], [2**60, value]], np.asarray(value).dtype)
    with pytest.raises(InputError, match=f"row 1, feature 1 holds {value}.*--dtype float64"):
        convert_to_store(points, tmp_path)
    assert_store_contains(convert_to_store(points, tmp_path, dtype="float64"), points.astype(np.float64))


@pytest.mark.parametrize(
    ("value", "dtype"), [(256, "uint8"), (-1, "uint8"), (0.5, "int8"), (np.nan, "int8"), (7e4, "f2")]
)
def test_narrowing_never_wraps_or_overflows(tmp_path, value, dtype):
    assert_store_contains(convert_to_store(POINTS, tmp_path, dtype=dtype), POINTS.astype(dtype))
    with pytest.raises(InputError, match="row 1, feature 0"):
        convert_to_store(np.array([[1], [value]]), tmp_path, dtype=dtype)


@pytest.mark.parametrize("sort", [False, True])
def test_skewed_labels_fit_a_small_memory_limit(tmp_path, sort):
    rng = np.random.default_rng(0)
    points = rng.integers(256, size=(40_000, 128), dtype=np.uint8)
    labels = np.where(rng.random(len(points)) < 0.95, 0, rng.integers(1, 400, len(points)))
    labels = np.sort(labels) if sort else labels
    store = convert_to_store(points, tmp_path, labels=labels, memory_limit=points.nbytes // 10)
    assert max(segment.entry.n_rows for segment in store.segments) * 3 < len(points) // 10
    assert_store_contains(store, points, labels)


def test_progress_counts_every_row(tmp_path):
    events = []
    convert_to_store(np.zeros((5000, 8)), tmp_path, progress=events.append, memory_limit="1MB")
    assert [event.rows for event in events] == sorted({event.rows for event in events})
    assert (events[0], events[-1]) == (("convert", 0, 5000), ("convert", 5000, 5000))


@pytest.mark.parametrize(
    "ids",
    [
        np.arange(3000)[::-1] * 2**40,
        np.arange(3000, dtype=np.uint64) + 2**63,
        np.array([f"é{i}" * (i % 3) for i in range(3000)], object),
    ],
)
def test_ids_are_returned_in_input_order(tmp_path, ids):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"key": ids, "x": rng.random(3000), "label": rng.integers(5, size=3000)})
    store = convert_to_store(frame, tmp_path, id_column="key", label_column="label", memory_limit="1MB")
    assert len(store.segments) > 2
    assert store.verify() > 4 * len(store.segments)
    np.testing.assert_array_equal(store.ids(700, 2100), ids[700:2100], strict=True)
    for rows in (rng.integers(3000, size=500), np.array([0, 2999]), np.array([], np.int64)):
        np.testing.assert_array_equal(store.ids_at(rows), ids[rows], strict=True)
    with pytest.raises(InputError, match="rows 0 to 2,999"):
        store.ids_at([3000])


def test_dask_source_has_bounded_read_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr("lakm_scale.formats.chunked.slabs.SLAB_BYTES", 8000)
    computed_row_counts = []
    read_ahead_rows = []

    def generate_block(block):
        computed_row_counts.append(len(block))
        return np.full((len(block), 16), block[0] // 1000, np.uint8)

    rows = dask.array.arange(100_000, chunks=1000)
    points = rows.map_blocks(generate_block, new_axis=1, chunks=(1000, 16), meta=np.empty((0, 0), np.uint8))
    options = {
        "memory_limit": "1MB",
        "n_jobs": 2,
        "progress": lambda event: read_ahead_rows.append(sum(computed_row_counts) - event.rows),
    }
    store = convert_to_store(points, tmp_path, labels=rows % 7, **options)
    assert sum(computed_row_counts) == len(store) == 100_000 and max(read_ahead_rows) < 30_000
    np.testing.assert_array_equal(store.counts, np.bincount(np.arange(100_000) % 7))


def test_file_column_pickles_without_its_values():
    column = MetadataColumn("labels", FileArray("labels.npy", 128, (2**60,), np.dtype("i1")))
    assert pickle.loads(pickle.dumps(column)) == column


def test_ids_of_store_without_ids_raise(tmp_path):
    with pytest.raises(InputError, match="id_column"):
        convert_to_store(POINTS, tmp_path).ids(0, 1)


@pytest.mark.slow
def test_convert_handles_more_than_2_to_the_31_values(tmp_path):
    n_rows = 17_000_000
    path = tmp_path / "zeros.u8bin"
    with open(path, "wb") as file:
        file.write(np.array([n_rows, 128], "<u4").tobytes())
        file.seek(8 + (n_rows - 1000) * 128)
        file.write(encode_bin(np.full((1000, 128), 200, np.uint8))[8:])
    store = convert(path, tmp_path / "store", labels=(np.arange(n_rows) >= n_rows - 1000).astype(np.int8))
    np.testing.assert_array_equal(store.cluster(1).compute(), np.full((1000, 128), 200))
