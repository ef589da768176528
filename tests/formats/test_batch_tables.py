"""Arrow IPC files, Hugging Face data sets, lazy queries and frames, each written by its own library."""

import gzip
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError, LearningAugmentedKMeans, suspects
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions

LABELS = np.array(["cat", "dog", "émeu"])[np.arange(60) % 3]
POINTS = (np.random.default_rng(0).random((60, 4)) + 9 * (np.arange(60) % 3)[:, None]).astype(np.float32)
IDS = [f"r{index}" for index in range(60)]
TABLE = pa.table({"id": IDS, "embedding": list(POINTS), "kind": LABELS})
COLUMN_OPTIONS = {"label_column": "kind", "id_column": "id"}


def write_ipc(path, table=TABLE, new_writer=pa.ipc.new_stream, compression=None, batch_rows=7):
    with new_writer(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, batch_rows)
    return path


def make_query(library, directory):
    path = directory / "rows.parquet"
    pq.write_table(TABLE, path, row_group_size=25)
    match library:
        case "polars":
            return pytest.importorskip("polars").scan_parquet(path)
        case "duckdb":
            return pytest.importorskip("duckdb").connect().read_parquet(str(path))
        case "dataset":
            return pyarrow.dataset.dataset(path)
        case "reader":
            return TABLE.to_reader(7)
        case "hugging-face":
            return pytest.importorskip("datasets").Dataset(TABLE[::-1]).select(range(59, -1, -1))
        case "hugging-face-stream":
            return pytest.importorskip("datasets").Dataset(TABLE).to_iterable_dataset(num_shards=3)


# Importing `datasets` takes seconds.
HUGGING_FACE_LIBRARIES = [
    pytest.param(name, marks=pytest.mark.slow) for name in ("hugging-face", "hugging-face-stream")
]
QUERY_LIBRARIES = ["polars", "duckdb", "dataset", "reader", *HUGGING_FACE_LIBRARIES]


@pytest.mark.parametrize("new_writer", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_ipc_file(tmp_path, new_writer, compression):
    path = write_ipc(tmp_path / "rows.arrow", TABLE, new_writer, compression)
    (tmp_path / "rows.feather.gz").write_bytes(gzip.compress(path.read_bytes()))
    for source in (path, tmp_path / "rows.feather.gz"):
        assert_store_contains(convert_to_store(source, tmp_path, **COLUMN_OPTIONS), POINTS, LABELS, IDS)
    assert_store_contains(convert_to_store(POINTS, tmp_path, labels=f"{path}#kind"), POINTS, LABELS)


def test_ipc_reader_pickles_without_rows_and_slices_large_batches(tmp_path):
    (reader,) = open_readers(write_ipc(tmp_path / "rows.arrow", batch_rows=60), ReadOptions())
    assert POINTS[0].tobytes() not in pickle.dumps(reader)
    blocks = list(reader.table.iter_column_blocks([2, 0], 25))
    assert [len(kinds) for kinds, _ in blocks] == [25, 25, 10]
    assert [value for _, ids in blocks for value in ids.to_pylist()] == IDS


def test_damaged_ipc_stream(tmp_path):
    path = write_ipc(tmp_path / "rows.arrow")
    data = path.read_bytes()
    for content, cause in ((data[:-100], "truncated"), (data * 2, "more bytes"), (data[:-8], "max_rows=60")):
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"rows\.arrow.*{cause}"):
            convert_to_store(path, tmp_path)
    assert_store_contains(convert_to_store(path, tmp_path, max_rows=60), POINTS)


def test_ipc_offsets_are_validated(tmp_path):
    path = write_ipc(tmp_path / "rows.arrow", batch_rows=60)
    offsets = np.arange(0, 40, 4, dtype="<i4").tobytes()
    path.write_bytes(path.read_bytes().replace(offsets, offsets[:-4] + b"\xff\xff\xff\x7f"))
    with pytest.raises(InputError, match="damaged"):
        convert_to_store(path, tmp_path)


def test_empty_ipc_shard_is_skipped(tmp_path):
    write_ipc(tmp_path / "part0.arrow", TABLE[:0])
    write_ipc(tmp_path / "part1.arrow")
    assert_store_contains(convert_to_store(tmp_path / "part*", tmp_path), POINTS)


@pytest.mark.slow
def test_saved_hugging_face_directory(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(train=datasets.Dataset(TABLE), test=datasets.Dataset(TABLE[:5])).save_to_disk(
        tmp_path / "saved", num_shards={"train": 12, "test": 1}
    )
    write_ipc(tmp_path / "saved/train/cache-0123456789abcdef.arrow")
    assert_store_contains(convert_to_store(tmp_path / "saved/train", tmp_path, **COLUMN_OPTIONS), POINTS, LABELS, IDS)
    (tmp_path / "saved/train/cache-0123456789abcdef.arrow").unlink()
    with pytest.raises(InputError, match="different files") as error:
        convert_to_store(tmp_path / "saved", tmp_path)
    assert_store_contains(convert_to_store(str(error.value).split("'")[-2], tmp_path), POINTS)
    with pytest.raises(InputError, match=r"X\['train'\]"):
        LearningAugmentedKMeans().fit(datasets.load_from_disk(tmp_path / "saved/train").train_test_split())


@pytest.mark.parametrize("library", QUERY_LIBRARIES)
def test_query(tmp_path, library):
    store = convert_to_store(make_query(library, tmp_path), tmp_path, labels="kind", id_column="id")
    assert_store_contains(store, POINTS, LABELS, IDS)
    assert_store_contains(convert_to_store(make_query(library, tmp_path), tmp_path, max_rows=9), POINTS[:9])
    model = LearningAugmentedKMeans(method="mean").fit(make_query(library, tmp_path), "kind")
    assert np.asarray(model.predict(make_query(library, tmp_path))).tolist() == LABELS.tolist()
    assert len(suspects(make_query(library, tmp_path), LABELS, method="mean").table) == 0


def test_unordered_query_runs_once_for_a_join(tmp_path):
    query = make_query("duckdb", tmp_path).order("random()")
    pq.write_table(TABLE.select(["id", "kind"]), tmp_path / "labels.parquet")
    store = convert_to_store(query, tmp_path, labels=tmp_path / "labels.parquet", id_column="id")
    rows = [IDS.index(row_id) for row_id in store.ids()]
    assert_store_contains(store, POINTS[rows], LABELS[rows], store.ids())


@pytest.mark.slow
def test_hugging_face_transform_is_refused_with_a_remedy(tmp_path):
    transformed = make_query("hugging-face", tmp_path).with_transform(dict)
    with pytest.raises(InputError, match=r"with_format\(None\)"):
        convert_to_store(transformed, tmp_path)
    assert_store_contains(convert_to_store(transformed.with_format(None), tmp_path), POINTS)


@pytest.mark.parametrize(
    "make_points",
    [
        lambda: TABLE,
        lambda: TABLE["embedding"],
        TABLE.to_pandas,
        lambda: TABLE.to_pandas()["embedding"],
        lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
        lambda: pd.DataFrame({"embedding": list(map(str, POINTS.tolist()))}),
        lambda: pytest.importorskip("polars").from_arrow(TABLE),
        lambda: pytest.importorskip("polars").from_arrow(TABLE)["embedding"],
    ],
)
def test_frame_with_a_vector_column_gives_numpy_results(make_points):
    model = LearningAugmentedKMeans(method="mean").fit(make_points(), LABELS)
    expected = [POINTS[label == LABELS].mean(axis=0) for label in model.classes_]
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-6)
    for labels in (model.labels_, model.predict(make_points())):
        assert type(labels) is np.ndarray
        assert labels.tolist() == LABELS.tolist()


def test_label_column_by_name():
    frame = pd.DataFrame(POINTS, columns=[*"abcd"]).assign(kind=LABELS)
    model = LearningAugmentedKMeans(method="mean").fit(frame, "kind")
    assert model.feature_names_in_.tolist() == [*"abcd"]
    assert model.labels_.tolist() == model.predict(frame[[*"abcd"]]).tolist() == LABELS.tolist()
    with pytest.raises(InputError, match=r"'knid' is neither a file nor a column.*kind"):
        model.fit(frame, "knid")
    with pytest.raises(InputError, match="labels once"):
        model.fit(frame, "kind", label_column="a")
