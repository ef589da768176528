"""Readers of the newer formats reach the workers of a real cluster, and give the results of threads."""

import shutil

import dask.array as da
import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import zarr
from click.testing import CliRunner
from support.stores import assert_store_contains, convert_to_store

from lakm_scale import LearningAugmentedKMeans
from lakm_scale.cli import main

LABELS = np.arange(60) % 3
POINTS = (np.random.default_rng(0).integers(8, size=(60, 4)) + 50 * LABELS[:, None]).astype(np.float32)
TABLE = pa.table({"embedding": list(POINTS)})
PROBABILITIES = 0.1 + 0.7 * np.eye(3)[LABELS]
FILE_KINDS = ["arrow", "jsonl", "vec", "safetensors", "raw", "zip", "metadata", "h5ad"]


def write_input(kind, directory):
    """Return the source and its read options."""
    path = directory / f"points.{kind}"
    match kind:
        case "arrow":
            with pa.ipc.new_file(path, TABLE.schema) as writer:
                writer.write_table(TABLE)
        case "jsonl":
            path.write_text("\n".join(map(str, POINTS.tolist())))
        case "vec":
            path.write_text("".join(f"w{index} {' '.join(map(str, row))}\n" for index, row in enumerate(POINTS)))
            return path, {"dtype": "float32"}
        case "safetensors":
            safetensors.numpy.save_file({"x": POINTS.astype(ml_dtypes.bfloat16).reshape(60, 2, 2)}, path)
        case "raw":
            POINTS.tofile(path)
            return path, {"width": 4, "dtype": "float32"}
        case "zip":
            zarr.create_array(directory / "array.zarr", data=POINTS, chunks=(7, 4))
            shutil.make_archive(directory / "points", "zip", directory / "array.zarr")
        case "metadata":
            np.save(directory / "points.npy", POINTS)
            pq.write_table(pa.table({"id": np.arange(60)}), directory / "ids.parquet")
            return directory / "points.npy", {"metadata": directory / "ids.parquet"}
        case "h5ad":
            pytest.importorskip("anndata").AnnData(POINTS).write_h5ad(path)
        case "bfloat16":
            return POINTS.astype(ml_dtypes.bfloat16), {}
        case "frame":
            return TABLE.to_pandas(), {}
        case "query":
            return pyarrow.dataset.dataset(TABLE), {}
        case "images":
            return da.from_array(POINTS.reshape(60, 2, 2), (25, 1, 2)), {}
    return path, {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*FILE_KINDS, "bfloat16", "frame", "query", "images"])
def test_cluster(tmp_path, client, kind):
    source, options = write_input(kind, tmp_path)
    np.save(tmp_path / "probabilities.npy", PROBABILITIES)
    labels = tmp_path / "probabilities.npy" if kind in FILE_KINDS else da.from_array(PROBABILITIES, (25, 2))
    store = convert_to_store(source, tmp_path, labels=labels, client=client, **options | {"dtype": "float32"})
    assert_store_contains(store, POINTS, LABELS, store.ids() if kind in ("vec", "metadata", "h5ad") else None)
    model = LearningAugmentedKMeans(method="mean", client=client).fit(source, labels, **options)
    np.testing.assert_array_equal(model.labels_, LABELS)
    np.testing.assert_array_equal(model.predict(source, **options), LABELS)


@pytest.mark.parametrize("kind", ["raw", "metadata"])
def test_commands(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    source, options = write_input(kind, tmp_path)
    np.save("probabilities.npy", PROBABILITIES)
    arguments = " ".join([str(source), *(f"--{name} {value}" for name, value in options.items())])
    for command in (
        f"fit {arguments} --labels probabilities.npy --method mean --out model",
        f"predict model {arguments} --out labels.parquet",
        f"suspects {arguments} --labels probabilities.npy --method mean --out suspects.parquet",
    ):
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0, result.output
    assert pq.read_table("labels.parquet")["label"].to_pylist() == LABELS.tolist()
    assert pq.read_table("suspects.parquet").num_rows == 0
