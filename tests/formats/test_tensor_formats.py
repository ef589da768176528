"""safetensors, bfloat16, IDX, raw files, `.h5ad`, zipped Zarr, arrays with more axes, and refused inputs."""

import gzip
import pickle
import shutil
import struct
import sys

import dask.array as da
import h5py
import joblib
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse
import sklearn.datasets
import xarray as xr
import zarr
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import InputError, LearningAugmentedKMeans
from lakm_scale.formats.chunked import slabs

IMAGES = np.random.default_rng(0).normal(size=(30, 2, 3, 2)).astype(np.float32)
POINTS = IMAGES.reshape(30, 12)
BFLOAT16_POINTS = POINTS.astype(ml_dtypes.bfloat16)
LABELS = np.arange(30) % 3
IDS = [f"r{index}" for index in range(30)]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_reads_as(source, directory, points, **options):
    """Check a conversion, and a fit that reads `source` directly."""
    assert_store_contains(convert_to_store(source, directory, **options), points)
    model = LearningAugmentedKMeans(method="mean", refine=False).fit(source, LABELS, **options)
    expected = [points[label == LABELS].mean(axis=0, dtype=np.float64) for label in range(3)]
    np.testing.assert_allclose(model.cluster_centers_, expected, atol=1e-6)


def test_arrays_with_more_axes_are_flattened_by_row(tmp_path):
    np.save("c.npy", IMAGES)
    np.save("fortran.npy", np.asfortranarray(IMAGES))
    np.savez_compressed("images.npz", IMAGES)
    zarr.create_array("images.zarr", data=IMAGES, chunks=(7, 1, 2, 2))
    with h5py.File("images.h5", "w") as file:
        file.create_dataset("images", data=IMAGES, chunks=True)
    chunked = da.from_array(IMAGES, (7, 1, 2, 1))
    objects = [IMAGES, list(IMAGES), np.asfortranarray(IMAGES), np.load("fortran.npy", "r"), xr.DataArray(IMAGES)]
    lazy_objects = [chunked, chunked.map_blocks(np.copy, chunks=((np.nan,) * 5, *chunked.chunks[1:]))]
    for source in ["c.npy", "fortran.npy", "images.npz", "images.zarr", "images.h5", *objects, *lazy_objects]:
        assert_reads_as(source, tmp_path, POINTS)


def test_bfloat16(tmp_path):
    expected = BFLOAT16_POINTS.astype(np.float32)
    for source in (BFLOAT16_POINTS, da.from_array(BFLOAT16_POINTS, 7)):
        assert_reads_as(source, tmp_path, expected)
    np.save("points.npy", BFLOAT16_POINTS)
    with pytest.raises(InputError, match="raw_dtype='bfloat16'"):
        convert_to_store("points.npy", tmp_path)
    assert_reads_as("points.npy", tmp_path, expected, raw_dtype="bfloat16")
    np.save("points.npy", POINTS)
    with pytest.raises(InputError, match="holds float32"):
        convert_to_store("points.npy", tmp_path, raw_dtype="bfloat16")


def test_safetensors(tmp_path, monkeypatch):
    tensors = {
        "images": IMAGES,
        "half": BFLOAT16_POINTS,
        "labels": LABELS,
        "mask": LABELS > 0,
        "bytes": np.eye(30, dtype="u1"),
    }
    safetensors.numpy.save_file(tensors, "all.safetensors", {"model": "x"})
    data = (tmp_path / "all.safetensors").read_bytes()
    (tmp_path / "all.safetensors.gz").write_bytes(gzip.compress(data))
    for name in ("all.safetensors", "all.safetensors.gz"):
        assert_reads_as(name, tmp_path, BFLOAT16_POINTS.astype(np.float32), member="half")
        assert_store_contains(convert_to_store(name, tmp_path, member="images", labels=name), POINTS, LABELS)
    assert_store_contains(convert_to_store(name, tmp_path, member="bytes"), tensors["bytes"])
    with pytest.raises(InputError, match="--member"):
        convert_to_store("all.safetensors", tmp_path)
    (tmp_path / "all.safetensors").write_bytes(data[:-1])
    with pytest.raises(InputError, match="truncated"):
        convert_to_store("all.safetensors", tmp_path, member="half")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(InputError, match=r"pip install 'lakm_scale\[safetensors\]'"):
        convert_to_store("all.safetensors", tmp_path)


def test_idx(tmp_path):
    images = struct.pack(">HBB4I", 0, 0x0D, 4, *IMAGES.shape) + IMAGES.astype(">f4").tobytes()
    labels = struct.pack(">HBBI", 0, 0x08, 1, 30) + LABELS.astype("u1").tobytes()
    (tmp_path / "images-idx4-float.gz").write_bytes(gzip.compress(images))
    (tmp_path / "labels.idx1-ubyte").write_bytes(labels)
    store = convert_to_store("images-idx4-float.gz", tmp_path, labels="labels.idx1-ubyte")
    assert_store_contains(store, POINTS, LABELS)
    (tmp_path / "images.idx").write_bytes(images[:-1])
    with pytest.raises(InputError, match="max_rows=29"):
        convert_to_store("images.idx", tmp_path)
    assert_store_contains(convert_to_store("images.idx", tmp_path, max_rows=29), POINTS[:29])
    (tmp_path / "images.idx").write_bytes(gzip.compress(images))
    with pytest.raises(InputError, match=r"suffix \.gz"):
        convert_to_store("images.idx", tmp_path)


@pytest.mark.parametrize("name", ["points.raw", "points.bin", "points.f32", "points.npy", "points"])
def test_raw_file_is_refused_until_its_layout_is_stated(tmp_path, name):
    POINTS.tofile(name)
    with pytest.raises(InputError, match="--width 128 --dtype float32"):
        convert_to_store(name, tmp_path)
    assert_reads_as(name, tmp_path, POINTS, width=12, dtype="float32")


def test_raw_dtypes_and_mistakes(tmp_path):
    BFLOAT16_POINTS.tofile("half.dat")
    assert_reads_as("half.dat", tmp_path, BFLOAT16_POINTS.astype(np.float32), width=12, raw_dtype="bfloat16")
    POINTS.astype(">f8").tofile("wide.weights")
    with pytest.raises(InputError, match="format='raw'"):
        convert_to_store("wide.weights", tmp_path, width=12, raw_dtype=">f8")
    assert_reads_as("wide.weights", tmp_path, POINTS, width=12, raw_dtype=">f8", dtype="float32", format="raw")
    with pytest.raises(InputError, match=r"truncated.*Check width"):
        convert_to_store("half.dat", tmp_path, width=7, dtype="float32")
    np.save("header.npy", POINTS)
    with pytest.raises(InputError, match="may have one"):
        convert_to_store("header.npy", tmp_path, width=4, dtype="float32")


def test_h5ad(tmp_path):
    anndata = pytest.importorskip("anndata")
    kinds = [None, *"abb" * 9, "c", "c"]
    counts = pd.array([None, *LABELS[1:]], "Int64")
    obs = pd.DataFrame({"leiden": pd.Categorical(kinds), "count": counts, "size": POINTS[:, 0]}, index=IDS)
    data = anndata.AnnData(POINTS, obs, obsm={"X_pca": POINTS[:, :2].copy()})
    data.write_h5ad("cells.h5ad", compression="gzip")
    assert_store_contains(convert_to_store("cells.h5ad", tmp_path, label_column="leiden"), POINTS, kinds, IDS)
    store = convert_to_store("cells.h5ad", tmp_path, labels="cells.h5ad#count")
    assert_store_contains(store, POINTS, [None, *LABELS[1:]], IDS)
    with pytest.raises(InputError, match=r"X\.X, X\.obsm\['X_pca'\]"):
        LearningAugmentedKMeans().fit(data)
    data.X = scipy.sparse.csr_matrix(POINTS)
    data.write_h5ad("cells.h5ad")
    with pytest.raises(InputError, match=r"X is a sparse matrix.*--member obsm/X_pca"):
        convert_to_store("cells.h5ad", tmp_path)
    assert_store_contains(convert_to_store("cells.h5ad", tmp_path, member="obsm/X_pca"), POINTS[:, :2], ids=IDS)
    with pytest.raises(InputError, match="X is a sparse matrix"):
        convert_to_store("cells.h5ad", tmp_path, format="hdf5", member="X")


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zipped_zarr(tmp_path, zarr_format):
    group = zarr.create_group("data.zarr", zarr_format=zarr_format)
    group.create_array("points", data=POINTS, chunks=(7, 5))
    group.create_array("labels", data=LABELS)
    for path in (
        shutil.make_archive("flat.zarr", "zip", "data.zarr"),
        shutil.make_archive("outer", "zip", ".", "data.zarr"),
    ):
        assert_store_contains(convert_to_store(path, tmp_path, labels=f"{path}#labels"), POINTS, LABELS)
    (tmp_path / "data.zarr/points" / ("c/1/0" if zarr_format == 3 else "1.0")).unlink()
    with pytest.raises(InputError, match="no chunk stored at row 7"):
        convert_to_store(shutil.make_archive("flat.zarr", "zip", "data.zarr"), tmp_path)


def test_xarray_array_is_read_in_slabs(tmp_path, monkeypatch):
    xr.Dataset({"x": (("row", "feature"), POINTS)}).to_zarr(
        "x.zarr", encoding={"x": {"chunks": (5, 12)}}, consolidated=False
    )
    array = xr.open_zarr("x.zarr", chunks=None, consolidated=False)["x"]
    row_counts = []
    read = zarr.Array.__getitem__

    def record_read(self, key):
        values = read(self, key)
        row_counts.append(len(values))
        return values

    monkeypatch.setattr(zarr.Array, "__getitem__", record_read)
    monkeypatch.setattr(slabs, "SLAB_BYTES", POINTS[:11].nbytes)
    assert_reads_as(array, tmp_path, POINTS)
    assert max(row_counts) == 10


@pytest.mark.parametrize(
    ("name", "write", "description"),
    [
        ("x.npz", lambda path: scipy.sparse.save_npz(path, scipy.sparse.csr_array(POINTS)), "SciPy sparse"),
        ("x.mtx", lambda path: scipy.io.mmwrite(path, scipy.sparse.csr_array(POINTS)), "Matrix Market"),
        ("x.libsvm", lambda path: sklearn.datasets.dump_svmlight_file(POINTS, LABELS, path), "sparse LIBSVM"),
        ("x.pkl", lambda path: joblib.dump(POINTS, path), "Python pickle"),
        ("data_batch_1", lambda path: joblib.dump(POINTS, path), "Python pickle"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*spmatrix:DeprecationWarning")
def test_refusal_gives_code_that_converts_the_file(tmp_path, name, write, description):
    write(name)
    with pytest.raises(InputError, match=description) as error:
        convert_to_store(name, tmp_path)
    code = "numpy.save" + str(error.value).partition("numpy.save")[2].partition(". ")[0].rstrip(".")
    exec(code, {"numpy": np, "scipy": scipy, "sklearn": sklearn, "joblib": joblib, "path": name})
    assert_store_contains(convert_to_store("*.npy", tmp_path, dtype="float32"), POINTS)


def test_torch_file_is_not_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, ("loaded", "w")

    (tmp_path / "embeddings.pt").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(InputError, match=r"PyTorch pickle.*torch\.load"):
        convert_to_store("embeddings.pt", tmp_path)
    assert not (tmp_path / "loaded").exists()
