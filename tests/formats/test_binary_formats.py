"""Every format round-trips, in any compression or archive, and corruption raises a clear error."""

import bz2
import gzip
import lzma
import pickle
import sys
import tarfile
import tracemalloc
import zipfile

import dask.array
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from support.stores import assert_store_contains, convert_to_store, encode_bin, encode_vecs

from lakm_scale import InputError
from lakm_scale.formats.binary import fixed_records
from lakm_scale.formats.chunked import slabs
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions, SeekableReader
from lakm_scale.formats.tabular import arrow_tables

POINTS = np.random.default_rng(0).integers(256, size=(40, 8), dtype=np.uint8)
SUPPORTED_DTYPES = ["u1", "i1", "f2", "f4", "f8"]


def write_hdf5(path, points, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("train", data=points, **options)
        file["test"] = points[:1]


def write_lists(path, points):
    pq.write_table(pa.table({"v": list(points)}), path, row_group_size=16, write_page_checksum=True)


def write_columns(path, points):
    pq.write_table(pa.table({f"x{j}": column for j, column in enumerate(points.T)}), path, write_page_checksum=True)


def make_writer(encode):
    return lambda path, points: path.write_bytes(encode(points))


WRITERS = {
    "a.bvecs": (make_writer(encode_vecs), ["u1"]),
    "a.fvecs": (make_writer(encode_vecs), ["f4"]),
    "a.ivecs": (make_writer(encode_vecs), ["i4"]),
    "a.u8bin": (make_writer(encode_bin), ["u1"]),
    "a.i8bin": (make_writer(encode_bin), ["i1"]),
    "a.f16bin": (make_writer(encode_bin), ["f2"]),
    "a.fbin": (make_writer(encode_bin), ["f4"]),
    "a.npy": (np.save, [*SUPPORTED_DTYPES, ">f4", ">i8"]),
    "fortran.npy": (lambda path, points: np.save(path, np.asfortranarray(points)), [*SUPPORTED_DTYPES, ">f8"]),
    "a.hdf5": (write_hdf5, [*SUPPORTED_DTYPES, ">f4"]),
    "chunked.h5": (lambda path, points: write_hdf5(path, points, chunks=True, fletcher32=True), SUPPORTED_DTYPES),
    "lists.parquet": (write_lists, SUPPORTED_DTYPES),
    "columns.parquet": (write_columns, SUPPORTED_DTYPES),
    "a.csv": (lambda path, points: np.savetxt(path, points, delimiter=","), ["f8"]),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd"),
}


def wrap_file(path, wrapping):
    out = path.with_name(f"{path.name}.{wrapping}")
    if wrapping in COMPRESSORS:
        out.write_bytes(COMPRESSORS[wrapping](path.read_bytes()))
    elif wrapping == "zip":
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(path, path.name)
    elif wrapping in ("tar", "tgz"):
        with tarfile.open(out, "w" if wrapping == "tar" else "w:gz") as archive:
            archive.add(path, f"directory/{path.name}")
    elif wrapping == "url":
        return f"simplecache::file://{path}"
    return out if wrapping else path


def read_points(source, batch_rows=7, **options):
    (reader,) = open_readers(source, ReadOptions(**options))
    batches = [batch.points for batch in pickle.loads(pickle.dumps(reader)).iter_batches(batch_rows, 2)]
    assert all(len(batch) == batch_rows and batch.dtype == reader.dtype for batch in batches[:-1])
    return np.concatenate(batches) if batches else np.empty((0, reader.n_features))


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(data=st.data(), n_rows=st.integers(1, 60), n_features=st.integers(1, 9), batch_rows=st.integers(1, 70))
def test_every_binary_format_round_trips_for_any_shape(tmp_path_factory, name, data, n_rows, n_features, batch_rows):
    write, dtypes = WRITERS[name]
    dtype = np.dtype(data.draw(st.sampled_from(dtypes)))
    points = (
        (np.random.default_rng(n_rows).normal(size=(n_rows, n_features)) * 100)
        .astype(int if dtype.kind != "f" else dtype)
        .astype(dtype)
    )
    write(path := tmp_path_factory.mktemp("trip") / name, points)
    source = wrap_file(path, data.draw(st.sampled_from(["", *COMPRESSORS, "zip", "tar", "tgz", "url"])))
    max_rows = data.draw(st.none() | st.integers(1, 70))
    options = {"columns": "all"} if name == "columns.parquet" or data.draw(st.booleans()) else {}
    with pytest.MonkeyPatch.context() as patch:
        for module in (fixed_records, arrow_tables):
            patch.setattr(module, "READ_BLOCK_BYTES", 100)
        actual = read_points(source, batch_rows, max_rows=max_rows, **options)
    np.testing.assert_array_equal(actual, points[:max_rows])
    assert actual.dtype == ("f8" if dtype.kind == "i" and dtype.itemsize > 1 else dtype.newbyteorder("="))


@pytest.mark.parametrize("wrapping", ["", "gz", "zip", "tgz"])
@pytest.mark.parametrize("name", [name for name in WRITERS if name != "a.csv"])
def test_truncated_or_mutated_file_is_refused_or_read_without_a_large_allocation(tmp_path, name, wrapping):
    write, dtypes = WRITERS[name]
    write(tmp_path / name, points := POINTS.astype(dtypes[0]))
    path = wrap_file(tmp_path / name, wrapping)
    rng = np.random.default_rng(0)
    original = path.read_bytes()
    options = {"columns": "all"} if name == "columns.parquet" else {}
    read_points(path, **options)
    tracemalloc.start()
    try:
        for size in (1, 3, 7, len(original) // 2 + 1, len(original) - 1):
            path.write_bytes(original[:size])
            with pytest.raises(InputError, match=name):
                read_points(path, **options)
        offsets = [
            *range(8),
            *rng.integers(8, min(130, len(original)), 6),
            *rng.integers(-60, 0, 4 * ("parquet" in name)),
        ]
        for offset in offsets:
            mutated = bytearray(original)
            mutated[offset] ^= rng.integers(1, 256)
            path.write_bytes(mutated)
            try:
                actual = read_points(path, **options)
            except InputError as error:
                assert name in str(error)
            else:  # the byte was padding, or a value that nothing can check
                assert actual.shape == points.shape
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def encode_vecs_with_invalid_row_3():
    data = bytearray(encode_vecs(POINTS))
    data[3 * 12] = 9
    return bytes(data)


def compress_with_invalid_checksum(data):
    packed = gzip.compress(data)
    return packed[:-8] + bytes([packed[-8] ^ 1]) + packed[-7:]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.bvecs", encode_bin(POINTS), r"row 1 declares .* misnamed.*\.u8bin"),
        ("a.u8bin", encode_vecs(POINTS), "byte 4"),
        ("a.fbin", encode_bin(POINTS), "declares 40 rows of 8 float32 values.*suffix"),
        ("a.u8bin", encode_bin(POINTS) + b"\0", "declares 40 rows"),
        ("a.u8bin.gz", gzip.compress(encode_bin(POINTS) + bytes(8)), "declares 40 rows"),
        ("a.bvecs", encode_vecs_with_invalid_row_3(), "row 3 declares 9 features"),
        ("a.bvecs.gz", gzip.compress(encode_vecs_with_invalid_row_3()), "row 3 declares 9 features"),
        ("a.bvecs", encode_vecs(POINTS)[:-1], "row 39 is truncated.*--max-rows 39"),
        ("a.bvecs.gz", gzip.compress(encode_vecs(POINTS)[:-1]), "row 39 is truncated"),
        ("a.bvecs.gz", compress_with_invalid_checksum(encode_vecs(POINTS)), "damaged.* before byte .*CRC"),
        ("a.csv.gz", compress_with_invalid_checksum(b"0.5,1.5\n"), "damaged.* before byte .*CRC"),
        ("a.bvecs", b"", "inside its header"),
        ("a.bin", encode_bin(POINTS), "--format"),
        ("a.bin", encode_bin(POINTS.astype("i4")), "--format"),
        ("a.xlsx", b"PK", "--format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_name_the_file_the_position_and_the_cause(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        convert_to_store(tmp_path / name, tmp_path)


@pytest.mark.parametrize("wrapping", ["", "gz"])
def test_cropped_file_requires_max_rows(tmp_path, wrapping):
    (path := tmp_path / "base.1B.u8bin").write_bytes(np.array([10**9, 8], "<u4").tobytes() + POINTS.tobytes() + b"\1")
    for max_rows in (None, 41):
        with pytest.raises(InputError, match=r"declares 1,000,000,000 rows.*--max-rows 40"):
            read_points(wrap_file(path, wrapping), max_rows=max_rows)
    np.testing.assert_array_equal(read_points(wrap_file(path, wrapping), max_rows=40), POINTS)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("base.1B.u8bin.crop_nb_40", "u1", {}),
        ("a.bin", "f4", {}),
        ("a.bin", "i1", {"format": "i8bin"}),
        ("A.FBIN", "f4", {}),
    ],
)
def test_big_ann_file_is_read_with_dtype_from_name_or_option(tmp_path, name, dtype, options):
    (tmp_path / name).write_bytes(encode_bin(POINTS.astype(dtype)))
    assert_store_contains(convert_to_store(tmp_path / name, tmp_path, **options), POINTS.astype(dtype))


def test_objects_are_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[1, None]]))
    with pytest.raises(InputError, match="never unpickled"):
        convert_to_store(tmp_path / "a.npy", tmp_path)


def test_reader_is_seekable_only_for_random_access_files(tmp_path):
    def is_seekable(source):
        return isinstance(open_readers(source, ReadOptions())[0], SeekableReader)

    for name in ("a.bvecs", "a.u8bin", "a.npy", "a.hdf5", "chunked.h5", "lists.parquet"):
        WRITERS[name][0](path := tmp_path / name, POINTS)
        assert is_seekable(path) == name.startswith("a.")
        assert not any(is_seekable(wrap_file(path, wrapping)) for wrapping in ("gz", "tar", "url"))


def test_member_option_selects_hdf5_dataset(tmp_path):
    write_hdf5(path := tmp_path / "a.hdf5", POINTS)
    np.testing.assert_array_equal(read_points(path, member="test"), POINTS[:1])
    with h5py.File(path) as file:
        assert_store_contains(convert_to_store(file["train"], tmp_path), POINTS)
    with pytest.raises(InputError, match=r"test \(1, 8\), train \(40, 8\).*--member"):
        read_points(path, member="base")


def test_missing_extra_gives_its_install_command(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "a.hdf5", POINTS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match=r"pip install 'lakm_scale\[hdf5\]'"):
        read_points(tmp_path / "a.hdf5")


@pytest.mark.parametrize(("version", "chunks", "shards"), [(2, (7, 3), None), (3, (40, 1), None), (3, (2, 8), (16, 8))])
def test_zarr_array_is_read_for_any_version_and_chunking(tmp_path, monkeypatch, version, chunks, shards):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 100)
    group = zarr.create_group(tmp_path / "group", zarr_format=version)
    array = group.create_array("points", data=POINTS, chunks=chunks, shards=shards)
    for source in (array, tmp_path / "group", tmp_path / "group/points", f"local://{tmp_path}/group"):
        np.testing.assert_array_equal(read_points(source), POINTS)


def test_dask_and_xarray_arrays_convert_with_irregular_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 50)
    lazy = dask.array.from_array(POINTS, ((0, 3, 0, 2, 30, 5), (5, 3)))
    for source in (lazy, xarray.DataArray(lazy), xarray.DataArray(POINTS)):
        assert_store_contains(convert_to_store(source, tmp_path), POINTS)
    assert_store_contains(
        convert_to_store(lazy[lazy[:, 0] > 99], tmp_path, labels=lazy[:, 1][lazy[:, 0] > 99]),
        POINTS[POINTS[:, 0] > 99],
        POINTS[POINTS[:, 0] > 99, 1],
    )


def test_dask_chunks_are_computed_once(tmp_path):
    calls = []
    lazy = dask.array.from_array(POINTS, (4, 8)).map_blocks(lambda block: calls.append(1) or block, meta=POINTS[:0])
    convert_to_store(lazy, tmp_path)
    assert len(calls) == 10
