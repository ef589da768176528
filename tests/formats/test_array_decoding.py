"""Packed values, absent chunks, HDF5 links, NumPy masks, and headers that declare impossible row counts."""

import bz2
import gzip
import io
import lzma
import pickle
import zipfile
from compression import zstd
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import xarray
import zarr
from support.stores import convert_to_store, read_contents

from lakm_scale import InputError, LearningAugmentedKMeans
from lakm_scale.formats.binary import fixed_records
from lakm_scale.formats.chunked import slabs
from lakm_scale.formats.labels.opening import open_metadata_column
from lakm_scale.formats.opening import open_readers
from lakm_scale.formats.reader import ReadOptions, SeekableReader

PACKED_POINTS = np.random.default_rng(0).integers(1, 100, size=(24, 6), dtype=np.int16)
POINTS = PACKED_POINTS.astype("f4")
MASK = np.arange(PACKED_POINTS.size).reshape(PACKED_POINTS.shape) == 44  # in row 7
COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_points(source, **options):
    (reader,) = open_readers(source, ReadOptions(**options))
    if isinstance(source, str):
        reader = pickle.loads(pickle.dumps(reader))
    return np.concatenate([batch.points for batch in reader.iter_batches(5)])


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "int16", "scale_factor": 0.01, "add_offset": 50.0, "_FillValue": -32768},
        {"dtype": "int16", "missing_value": -1},
        {"dtype": "float32", "_FillValue": -9999.9},
        {"dtype": "int8", "_Unsigned": "true", "scale_factor": 0.5, "_FillValue": -1},
    ],
    ids=["scaled", "missing_value", "float", "unsigned"],
)
def test_zarr_written_by_xarray_is_decoded(zarr_format, encoding):
    expected = np.where(MASK, np.nan, POINTS)
    dataset = xarray.Dataset({"points": (("row", "feature"), expected)})
    dataset.to_zarr("data.zarr", encoding={"points": encoding}, zarr_format=zarr_format, consolidated=False)
    array = zarr.open_array("data.zarr/points")
    for source in ("data.zarr", array, xarray.open_zarr("data.zarr", consolidated=False)["points"]):
        np.testing.assert_allclose(read_points(source), expected, rtol=1e-6)
    np.testing.assert_array_equal(read_points("data.zarr", mask_and_scale=False), array[:])


@pytest.mark.parametrize("chunks", [None, (5, 6)])
def test_packed_hdf5_is_decoded(chunks, tmp_path):
    with h5py.File("data.h5", "w") as file:
        dataset = file.create_dataset("train", data=np.where(MASK, -2, PACKED_POINTS).astype(">i2"), chunks=chunks)
        dataset.attrs.update(scale_factor=np.float32([0.25]), add_offset=np.float32(3), missing_value=[-1, -2, 10**6])
    expected = np.where(MASK, np.nan, POINTS / 4 + 3)
    with h5py.File("data.h5") as file:
        for source in ("data.h5", file["train"]):
            np.testing.assert_array_equal(read_points(source), expected, strict=True)
    with pytest.raises(InputError, match="row 7"):
        convert_to_store("data.h5", tmp_path)


def test_attributes_without_effect_keep_hdf5_seekable():
    with h5py.File("data.h5", "w") as file:
        file.create_dataset("train", data=POINTS).attrs.update(_FillValue=np.nan, scale_factor=1.0, add_offset=0.0)
    assert isinstance(open_readers("data.h5", ReadOptions())[0], SeekableReader)


@pytest.mark.parametrize("value", ["large", [1, 2]])
def test_invalid_scale_factor_is_refused(value):
    zarr.create_array("data.zarr", data=POINTS, attributes={"scale_factor": value})
    with pytest.raises(InputError, match=r"data\.zarr has the attribute scale_factor=.*--no-mask-and-scale"):
        read_points("data.zarr")


def test_fill_value_in_labels_is_unlabeled(tmp_path):
    zarr.create_array("labels.zarr", data=np.array([3, 255, 4], "u1"), attributes={"_FillValue": 255})
    assert read_contents(convert_to_store(POINTS[:3], tmp_path, labels="labels.zarr"))[1] == [3, None, 4]


@pytest.mark.parametrize("first_row", [8, 20])
@pytest.mark.parametrize(
    "layout",
    [{"zarr_format": 2, "fill_value": None}, {"fill_value": np.nan}, {"shards": (12, 6), "fill_value": 1}],
    ids=["v2", "v3", "sharded"],
)
def test_absent_zarr_chunk_is_refused_unless_accepted(layout, first_row, monkeypatch):
    monkeypatch.setattr(slabs, "MAX_SLAB_BYTES", 6 * POINTS[0].nbytes)  # slabs then start inside chunks
    expected = POINTS.copy()
    expected[first_row : first_row + 4, 3:] = layout["fill_value"] or 0
    array = zarr.create_array("data.zarr", data=expected, chunks=(4, 3), config={"write_empty_chunks": True}, **layout)
    np.testing.assert_array_equal(read_points("data.zarr"), expected)
    array.with_config({"write_empty_chunks": False})[:] = expected
    for source in ("data.zarr", array):
        with pytest.raises(InputError, match=f"no chunk stored at row {first_row}, column 3.*--missing-chunks fill"):
            read_points(source)
    np.testing.assert_array_equal(read_points("data.zarr", missing_chunks="fill"), expected)
    np.testing.assert_array_equal(read_points("data.zarr", max_rows=first_row), expected[:first_row])


def test_sparse_zarr_array_is_refused_on_opening():
    zarr.create_array("data.zarr", shape=(10**12, 6), dtype="f4", chunks=(24, 6))[:24] = POINTS
    with pytest.raises(InputError, match="no chunk stored at row 999,999,999,984"):
        open_readers("data.zarr", ReadOptions())


@pytest.mark.parametrize(("chunks", "row_count"), [((4, 3), 8), (None, 0)])
def test_unallocated_hdf5_storage_is_refused_unless_accepted(chunks, row_count):
    expected = np.where(np.arange(24)[:, None] < row_count, POINTS, 0)
    with h5py.File("data.h5", "w") as file:
        dataset = file.create_dataset("train", POINTS.shape, "f4", chunks=chunks)
        if row_count:
            dataset[:row_count] = POINTS[:row_count]
            np.testing.assert_array_equal(read_points(dataset, max_rows=row_count), POINTS[:row_count])
    with h5py.File("data.h5") as file:
        for source in ("data.h5", file["train"]):
            with pytest.raises(InputError, match=f"no chunk stored at row {row_count}, column 0"):
                read_points(source)
            np.testing.assert_array_equal(read_points(source, missing_chunks="fill"), expected)


@pytest.mark.parametrize("shape", [(12,), (12, 1)])
def test_absent_chunk_of_labels_is_accepted(shape):
    labels = np.repeat([2, 0, 1], 4)
    array = zarr.create_array("labels.zarr", data=labels.reshape(shape), chunks=(4, *shape[1:]))
    assert array.nchunks_initialized == 2
    for source in ("labels.zarr", array):
        np.testing.assert_array_equal(open_metadata_column(source, "labels").read(0, 12), labels)


@pytest.mark.parametrize("link_type", ["soft", "hard"])
def test_hdf5_links_within_the_file_are_followed(link_type):
    with h5py.File("data.h5", "w") as file:
        file["group/points"] = POINTS
        file["train"] = h5py.SoftLink("/alias/points") if link_type == "soft" else file["group/points"]
        file["alias"] = h5py.SoftLink("group")
        file["test"] = -POINTS
    for member in (None, "train", "/alias/points"):
        np.testing.assert_array_equal(read_points("data.h5", member=member), POINTS)
    with h5py.File("data.h5", "a") as file:
        del file["test"]
        file.move("train", "second_name")
    np.testing.assert_array_equal(read_points("data.h5"), POINTS)


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (h5py.ExternalLink("other.h5", "/points"), r"external link to /points in other\.h5"),
        (h5py.SoftLink("/absent"), "soft link to /absent"),
        (h5py.SoftLink("/train"), "soft link to /train"),
    ],
    ids=["external", "dangling", "cyclic"],
)
def test_no_other_array_replaces_an_unreadable_hdf5_link(link, message):
    with h5py.File("data.h5", "w") as file:
        file["train"] = link
        file["test"] = POINTS
    with pytest.raises(InputError, match=f"data.h5: train is an? {message}"):
        read_points("data.h5")
    with h5py.File("data.h5", "a") as file:
        file.move("train", "base")
    with pytest.raises(InputError, match=r"test \(24, 6\), base \(a link\).*--member"):
        read_points("data.h5")
    np.testing.assert_array_equal(read_points("data.h5", member="test"), POINTS)


@pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
def test_masked_points_are_nan(dtype):
    masked = np.ma.array(PACKED_POINTS.astype(dtype), mask=MASK)
    expected = np.where(MASK, np.nan, POINTS)
    for source in (masked, list(masked), dask.array.from_array(masked, (5, 4))):
        np.testing.assert_array_equal(read_points(source), expected)
        np.testing.assert_array_equal(read_points(source, columns="1-3"), expected[:, 1:4])
    np.testing.assert_array_equal(masked.data, PACKED_POINTS)
    assert read_points(np.ma.array(PACKED_POINTS.astype("u1"), mask=False)).dtype == "u1"


def test_on_nonfinite_applies_to_masked_points(tmp_path):
    masked = np.ma.array(PACKED_POINTS, mask=MASK)
    for source in (masked, dask.array.from_array(masked, (5, 4))):
        with pytest.raises(InputError, match="row 7"):
            convert_to_store(source, tmp_path)
        store = convert_to_store(source, tmp_path, labels=np.zeros(24, int), on_nonfinite="skip")
        centers = LearningAugmentedKMeans(method="mean").fit(store).cluster_centers_
        np.testing.assert_allclose(centers[0], np.delete(POINTS, 7, axis=0).mean(axis=0), rtol=1e-6)


def write_compressed_npy(suffix, points, header_row_count):
    buffer = io.BytesIO()
    header = {"descr": points.dtype.str, "fortran_order": False, "shape": (header_row_count, points.shape[1])}
    np.lib.format.write_array_header_1_0(buffer, header)
    data = buffer.getvalue() + points.tobytes()
    if suffix == "zip":
        with zipfile.ZipFile("data.npy.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("data.npy", data)
    else:
        Path(f"data.npy.{suffix}").write_bytes(COMPRESSORS[suffix](data))
    return f"data.npy.{suffix}"


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zip"])
def test_impossible_row_count_is_refused_on_opening(suffix, monkeypatch):
    path = write_compressed_npy(suffix, POINTS, 10**12)
    with pytest.raises(InputError, match=r"declares 1,000,000,000,000 rows.*--max-rows 24"):
        LearningAugmentedKMeans(2).fit(path)
    monkeypatch.setattr(fixed_records, "_PROBE_BYTES", 256)
    with pytest.raises(InputError, match=r"declares 1,000,000,000,000 rows.*holds at most"):
        open_readers(path, ReadOptions())
    np.testing.assert_array_equal(read_points(path, max_rows=24), POINTS)


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zip"])
def test_highly_compressed_file_is_accepted(suffix):
    points = np.zeros((2**18, 80), "u1")
    assert points.nbytes > fixed_records._PROBE_BYTES
    assert open_readers(write_compressed_npy(suffix, points, len(points)), ReadOptions())[0].n_rows == len(points)


def test_truncated_zstd_stream_is_refused():
    path = Path(write_compressed_npy("zst", POINTS, len(POINTS)))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(InputError, match=r"data\.npy\.zst is damaged"):
        read_points(str(path))
