"""The peers of `formats.py`. Each only reads a file, on all cores and without a memory limit."""

import tarfile
import zipfile
from collections.abc import Callable
from functools import partial

import numpy as np
from format_writers import ZIP_MEMBER_NAME
from isal import igzip


def _open_unzipped(path):
    return zipfile.ZipFile(path).open(ZIP_MEMBER_NAME) if path.suffix == ".zip" else open(path, "rb")


def read_csv_with_polars(path, *, delimiter, has_header):
    import polars

    with _open_unzipped(path) as file:
        source = file.read() if path.suffix == ".zip" else path
    polars.read_csv(source, separator=delimiter, has_header=has_header)


def read_csv_with_pyarrow(path, *, delimiter, has_header):
    """Decompress gzip with ISA-L, which is faster than Arrow's zlib."""
    from pyarrow import csv

    read_options = csv.ReadOptions(autogenerate_column_names=not has_header, block_size=2**22)
    parse_options = csv.ParseOptions(delimiter=delimiter)
    with _open_unzipped(path) as file:
        csv.read_csv(igzip.open(file) if path.suffix in (".gz", ".zip") else path, read_options, parse_options)


def make_text_readers(delimiter: str = ",", has_header: bool = False) -> dict[str, Callable]:
    return {
        "polars": partial(read_csv_with_polars, delimiter=delimiter, has_header=has_header),
        "pyarrow": partial(read_csv_with_pyarrow, delimiter=delimiter, has_header=has_header),
    }


def read_gzip(path):
    with igzip.open(path) as file:
        while file.read(2**20):
            pass


def read_tar(path):
    with igzip.open(path) as file, tarfile.open(fileobj=file, mode="r|", bufsize=2**18) as archive:
        for entry in archive:
            archive.extractfile(entry).read()


def read_parquet_with_polars(path):
    import polars

    polars.read_parquet(path)


def read_parquet_with_pyarrow(path):
    import pyarrow.parquet

    pyarrow.parquet.read_table(path)


def read_hdf5(path):
    import h5py

    with h5py.File(path) as file:
        file["train"][:]


def read_ipc(path):
    import pyarrow as pa

    with pa.OSFile(str(path)) as file:
        pa.ipc.open_file(file).read_all()


def read_hugging_face(path):
    import datasets

    datasets.load_from_disk(path, keep_in_memory=True)


def read_json_with_pyarrow(path):
    import pyarrow.json

    pyarrow.json.read_json(path)


def read_json_with_polars(path):
    import polars

    polars.read_ndjson(path)


def read_word2vec_with_polars(path):
    """gensim, which defines the format, has no wheel that imports with current SciPy on Python 3.14."""
    import polars

    polars.read_csv(path, separator=" ", has_header=False, skip_rows=1, quote_char=None)


def read_safetensors(path):
    import ml_dtypes  # noqa: F401  (registers bfloat16)
    import safetensors.numpy

    for tensor in safetensors.numpy.load_file(path).values():
        tensor.astype(np.float32, copy=False)


def read_h5ad(path):
    import anndata

    anndata.read_h5ad(path)


def read_zipped_zarr(path):
    import zarr

    with zarr.storage.ZipStore(path) as store:
        read_zarr(store)


def read_shards_with_metadata(path):
    for file in path.iterdir():
        (np.load if file.suffix == ".npy" else read_parquet_with_pyarrow)(file)


def open_polars_query(path):
    import polars

    return polars.scan_parquet(path)


def open_duckdb_query(path):
    import duckdb

    return duckdb.read_parquet(str(path))


def open_arrow_dataset(path):
    import pyarrow.dataset

    return pyarrow.dataset.dataset(path)


def read_zarr(path):
    import zarr

    zarr.open_array(path, mode="r")[:]
