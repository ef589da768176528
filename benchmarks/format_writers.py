"""Write the input files of `formats.py`: normal values, which parse like those of HIGGS, and random bytes."""

import io
import json
import struct
import tarfile
import zipfile

import numpy as np
from isal import igzip

BLOCK_ROWS = 50_000  # each file repeats one block, which is far longer than any compressor's window
ZIP_MEMBER_NAME = "HIGGS.csv.gz"


def generate_block(feature_count: int, dtype: str = "float32") -> np.ndarray:
    rng = np.random.default_rng(0)
    shape = (BLOCK_ROWS, feature_count)
    return rng.integers(256, size=shape, dtype=dtype) if dtype == "uint8" else rng.standard_normal(shape, dtype)


def _write_repeated(file, block_bytes: bytes, row_count: int) -> None:
    for _ in range(row_count // BLOCK_ROWS):
        file.write(block_bytes)


def _format_higgs_block(number_format: str = "%.18e", delimiter: str = ",") -> bytes:
    buffer = io.BytesIO()
    np.savetxt(buffer, np.column_stack([np.arange(BLOCK_ROWS) % 2, generate_block(28)]), number_format, delimiter)
    return buffer.getvalue()


def write_text(path, row_count, *, number_format, delimiter):
    with open(path, "wb") as file:
        _write_repeated(file, _format_higgs_block(number_format, delimiter), row_count)


def write_gzipped_higgs(path, row_count):
    with igzip.open(path, "wb", compresslevel=3) as file:
        _write_repeated(file, _format_higgs_block(), row_count)


def write_zipped_higgs(path, row_count):
    with zipfile.ZipFile(path, "w") as archive, archive.open(ZIP_MEMBER_NAME, "w", force_zip64=True) as member:
        write_gzipped_higgs(member, row_count)


def write_csv_with_header(path, row_count, *, quote_style):
    import polars

    frame = polars.DataFrame(generate_block(28)).with_columns(
        label=polars.Series([f"class {index % 20}" for index in range(BLOCK_ROWS)]),
        id=polars.Series([f"r{index}" for index in range(BLOCK_ROWS)]),
    )
    with open(path, "wb") as file:
        file.write(frame.clear().write_csv().encode())
        _write_repeated(file, frame.write_csv(include_header=False, quote_style=quote_style).encode(), row_count)


def write_vecs(path, row_count, *, dtype):
    is_compressed = path.suffix == ".gz"
    values = generate_block(128, dtype).view(np.uint8)
    if is_compressed:
        values = values // 16 * (values % 3)  # gives about the compression ratio of SIFT
    records = np.hstack([np.full((BLOCK_ROWS, 1), 128, "<i4").view(np.uint8), values])
    with (igzip.open if is_compressed else open)(path, "wb") as file:
        _write_repeated(file, records.tobytes(), row_count)


def write_u8bin(path, row_count):
    with open(path, "wb") as file:
        file.write(np.array([row_count, 128], "<u4"))
        _write_repeated(file, generate_block(128, "uint8").tobytes(), row_count)


def write_npy(path, row_count):
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (row_count, 128)})
        _write_repeated(file, generate_block(128).tobytes(), row_count)


def write_cifar(path, row_count):
    records = np.random.default_rng(0).binomial(255, 0.5, (10_000, 3073)).astype(np.uint8)
    records[:, 0] %= 10
    with igzip.open(path, "wb") as file, tarfile.open(fileobj=file, mode="w|", bufsize=2**18) as archive:
        for index in range(row_count // len(records)):
            entry = tarfile.TarInfo(f"data_batch_{index}.bin")
            entry.size = records.nbytes
            archive.addfile(entry, io.BytesIO(records))


def write_parquet(path, row_count, *, as_list_column):
    import pyarrow as pa
    import pyarrow.parquet as pq

    if as_list_column:
        columns = {"vector": pa.FixedSizeListArray.from_arrays(generate_block(128).ravel(), 128)}
    else:
        columns = {f"x{index}": column for index, column in enumerate(generate_block(28).T)}
    table = pa.table(columns | {"id": np.arange(BLOCK_ROWS), "label": np.arange(BLOCK_ROWS) % 20})
    with pq.ParquetWriter(path, table.schema, use_dictionary=["label"]) as writer:
        for _ in range(row_count // BLOCK_ROWS):
            writer.write_table(table)


def _fill_array(array) -> None:
    block = generate_block(128)
    for start in range(0, array.shape[0], BLOCK_ROWS):
        array[start : start + BLOCK_ROWS] = block


def write_hdf5(path, row_count, **dataset_options):
    import h5py

    with h5py.File(path, "w") as file:
        _fill_array(file.create_dataset("train", (row_count, 128), "float32", **dataset_options))


def _make_vector_table(row_count):
    """Return `row_count` rows that reference one block."""
    import pyarrow as pa

    vectors = pa.FixedSizeListArray.from_arrays(generate_block(128).ravel(), 128)
    table = pa.table({"vector": vectors, "id": np.arange(BLOCK_ROWS), "label": np.arange(BLOCK_ROWS) % 20})
    return pa.concat_tables([table] * (row_count // BLOCK_ROWS))


def _tile_block(row_count, dtype="float32") -> np.ndarray:
    return np.tile(generate_block(128).astype(dtype), (row_count // BLOCK_ROWS, 1))


def write_ipc(path, row_count, *, compression):
    import pyarrow as pa

    table = _make_vector_table(row_count)
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table)


def write_hugging_face(path, row_count):
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset(_make_vector_table(row_count), fingerprint="generated").save_to_disk(path)


def write_json_lines(path, row_count):
    rows = enumerate(generate_block(128).astype(float).round(8).tolist())
    lines = (json.dumps({"id": index, "label": index % 20, "vector": row}) + "\n" for index, row in rows)
    with open(path, "wb") as file:
        _write_repeated(file, "".join(lines).encode(), row_count)


def write_word2vec(path, row_count):
    buffer = io.BytesIO()
    np.savetxt(buffer, generate_block(128), "%.5f")
    lines = buffer.getvalue().splitlines(keepends=True)
    with open(path, "wb") as file:
        file.write(b"%d 128\n" % row_count)
        file.writelines(b"word%d %b" % (index, lines[index % BLOCK_ROWS]) for index in range(row_count))


def write_safetensors(path, row_count, *, dtype):
    import ml_dtypes  # noqa: F401  (registers bfloat16)
    import safetensors.numpy

    safetensors.numpy.save_file({"embeddings": _tile_block(row_count, dtype)}, path)


def write_idx(path, row_count):
    with open(path, "wb") as file:
        file.write(struct.pack(">HBB3I", 0, 0x08, 3, row_count, 28, 28))
        _write_repeated(file, generate_block(28 * 28, "uint8").tobytes(), row_count)


def write_raw(path, row_count):
    with open(path, "wb") as file:
        _write_repeated(file, generate_block(128).tobytes(), row_count)


def write_h5ad(path, row_count):
    import anndata
    import pandas as pd

    obs = pd.DataFrame({"label": pd.Categorical(np.arange(row_count) % 20)}, index=np.arange(row_count).astype(str))
    anndata.AnnData(_tile_block(row_count), obs).write_h5ad(path)


def write_zipped_zarr(path, row_count):
    import zarr

    with zarr.storage.ZipStore(path, mode="w") as store:
        write_zarr(store, row_count)


def write_shards_with_metadata(path, row_count):
    import pyarrow.parquet as pq

    path.mkdir()
    table = _make_vector_table(BLOCK_ROWS).select(["id", "label"])
    for index in range(row_count // BLOCK_ROWS):
        np.save(path / f"points_{index}.npy", generate_block(128) if index == 0 else np.load(path / "points_0.npy"))
        pq.write_table(table, path / f"metadata_{index}.parquet")


def write_zarr(path, row_count):
    import zarr

    _fill_array(zarr.create_array(path, shape=(row_count, 128), dtype="float32", chunks=(BLOCK_ROWS // 5, 128)))
