"""Class columns in sorted tables, integers with nulls, and NumPy masks."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError
from lakm_scale.formats.arrays import ArrayStream
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.arrow_tables import check_integer_columns
from lakm_scale.formats.tabular.sorted_classes import ClassRunDetector
from lakm_scale.formats.tabular.table import MatrixTable
from lakm_scale.formats.tabular.table_reader import TableReader

COLORS = np.random.default_rng(0).integers(256, size=(3000, 3))
FIRST_INEXACT_INTEGER = 2**53 + 1


def make_frame(values, index=3):
    frame = pd.DataFrame(COLORS, columns=[*"rgb"])
    frame.insert(index, "kind", values)
    return frame


@pytest.mark.parametrize("form", ["csv.gz", "parquet", "frame"])
@pytest.mark.parametrize(
    ("index", "classes"),
    [(3, np.repeat([1, 2], 1500)), (0, np.repeat([4, 2], [2990, 10])), (3, np.repeat([0, 1, 2], [450, 20, 2530]))],
)
def test_sorted_class_column_is_refused(tmp_path, form, index, classes):
    source = frame = make_frame(classes, index)
    if form != "frame":
        source = tmp_path / f"t.{form}"
        (frame.to_parquet if form == "parquet" else frame.to_csv)(source, index=False)
    with pytest.raises(InputError, match=r"'kind' looks like a class.*--label-column"):
        convert_to_store(source, tmp_path)
    assert_store_contains(convert_to_store(source, tmp_path, label_column="kind"), COLORS.astype(float), classes)
    assert_store_contains(convert_to_store(source, tmp_path, columns="all"), frame.to_numpy(float))


def test_sorted_class_column_among_constant_features_is_refused(tmp_path):
    frame = make_frame(np.repeat([0, 1], 1500), 0).assign(**{f"border{index}": 0 for index in range(6)})
    with pytest.raises(InputError, match="'kind' looks like a class"):
        convert_to_store(frame, tmp_path)


def test_grid_sorted_by_every_feature_is_read(tmp_path):
    grid = np.indices((3, 50, 20)).reshape(3, -1).T
    assert_store_contains(convert_to_store(pd.DataFrame(grid), tmp_path), grid.astype(float))


def test_class_column_with_one_value_per_shard_is_refused(tmp_path):
    for label in range(2):
        make_frame(label).to_parquet(tmp_path / f"part-{label}.parquet")
    with pytest.raises(InputError, match=r"part-1\.parquet: column 'kind' looks like a class"):
        convert_to_store(tmp_path / "part-*", tmp_path)


def test_class_column_is_detected_before_the_index_of_a_frame(tmp_path):
    frame = make_frame(COLORS[:, 0] % 3).set_axis([f"row{index}" for index in range(3000)])
    with pytest.raises(InputError, match="'kind' looks like a class"):
        convert_to_store(frame, tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        np.zeros(3000),
        np.repeat([0, 9, 0], [2000, 10, 990]),
        np.repeat([0, 9], [2997, 3]),
        np.r_[np.zeros(2000), COLORS[:1000, 0]],
        np.repeat([0, 0.5], 1500),
        np.repeat(np.arange(18, 78), 50),
    ],
)
def test_features_that_start_constant_are_read(tmp_path, values):
    frame = make_frame(values)
    assert_store_contains(convert_to_store(frame, tmp_path), frame.to_numpy(float))


def test_long_second_class_is_conclusive_before_the_end():
    detector = ClassRunDetector(0)
    detector.update(np.repeat([0, 1], [10, 4095]))
    assert not detector.is_class_column(is_complete=False)
    detector.update(np.ones(1))
    assert detector.is_class_column(is_complete=False)


@pytest.mark.parametrize(
    "column",
    [
        pa.array([FIRST_INEXACT_INTEGER, None]),
        pa.array([2**64 - 1, None], pa.uint64()),
        pa.array([[FIRST_INEXACT_INTEGER], None]),
        pa.array([[FIRST_INEXACT_INTEGER], [None]]),
        pa.array([FIRST_INEXACT_INTEGER, None], pa.decimal128(38, 0)),
    ],
)
def test_integers_with_a_null_are_rounded_only_on_request(tmp_path, column):
    table = pa.table({"n": column, "x": pa.array([0.5, 1.5], pa.float32())})
    with pytest.raises(InputError, match=r"'n': row 0.*cannot represent"):
        convert_to_store(table, tmp_path, columns="all", on_nonfinite="skip")
    store = convert_to_store(table, tmp_path, columns="all", on_nonfinite="skip", dtype="float64")
    assert_store_contains(store, np.array([[2.0**64 if column.type == pa.uint64() else 2.0**53, 0.5], [np.nan, 1.5]]))


@pytest.mark.parametrize("make_table", [pd.DataFrame, pa.table])
def test_check_integer_columns_rejects_values_that_float64_rounds(make_table):
    check_integer_columns(make_table({"n": pd.array([None, FIRST_INEXACT_INTEGER - 1], "Int64"), "x": [0.5, 1.5]}))
    for column in (pd.array([None, FIRST_INEXACT_INTEGER], "Int64"), np.array([0, FIRST_INEXACT_INTEGER])):
        with pytest.raises(InputError, match=r"'n': row 1.*cannot represent"):
            check_integer_columns(make_table({"n": column, "x": [0.5, 1.5]}))


@pytest.mark.parametrize("dtype", ["Float32", "boolean", "Int16", "halffloat[pyarrow]"])
def test_nulls_in_narrow_columns_become_float32_nan(tmp_path, dtype):
    frame = pd.DataFrame({"n": pd.array([1.0, None]).astype(dtype), "x": np.float32(0.5)})
    store = convert_to_store(frame, tmp_path, columns="all", on_nonfinite="skip")
    assert_store_contains(store, np.array([[1, 0.5], [np.nan, 0.5]], "f4"))


@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
def test_large_labels_and_ids_with_nulls_stay_exact(tmp_path, form):
    ids = [FIRST_INEXACT_INTEGER, FIRST_INEXACT_INTEGER + 1, FIRST_INEXACT_INTEGER + 2]
    labels = [FIRST_INEXACT_INTEGER, None, FIRST_INEXACT_INTEGER - 1]
    source = frame = pd.DataFrame({"id": ids, "label": pd.array(labels, "Int64"), "x": 0.5})
    if form != "frame":
        source = tmp_path / f"t.{form}"
        getattr(frame, f"to_{form}")(source, index=False)
    assert_store_contains(
        convert_to_store(source, tmp_path, id_column="id", label_column="label"), np.full((3, 1), 0.5), labels, ids
    )


@pytest.mark.parametrize("dtype", [float, int])
def test_masked_cells_of_a_frame_are_missing_values(tmp_path, dtype):
    points = np.ma.masked_equal(np.array([[1, 2], [3, 999], [5, 6]], dtype), 999)
    labels = pd.Series([FIRST_INEXACT_INTEGER, 8, np.ma.masked], dtype=object)
    frame = pd.DataFrame({"v": list(points), "label": labels})
    with pytest.raises(InputError, match="row 1 holds NaN"):
        convert_to_store(frame, tmp_path, label_column="label")
    store = convert_to_store(frame, tmp_path, label_column="label", on_nonfinite="skip")
    assert_store_contains(store, points.astype(float).filled(np.nan), [FIRST_INEXACT_INTEGER, 8, None])


def test_column_selection_preserves_masks_of_array_blocks():
    block = np.ma.masked_equal(np.array([[1, 2, 999], [3, 999, 7]]), 999)
    stream = ArrayStream(block.shape, block.dtype, lambda: (block for _ in range(1)))
    (batch,) = TableReader(MatrixTable(stream, "X"), ReadOptions(label_column=2)).iter_batches(10)
    np.testing.assert_array_equal(batch.points, np.array([[1, 2], [3, np.nan]]), strict=True)
    assert batch.labels.to_pylist() == [None, 7]
    with pytest.raises(InputError, match="row 1 has a null or masked value"):
        list(TableReader(MatrixTable(stream, "X"), ReadOptions(label_column=2, dtype="uint8")).iter_batches(10))
