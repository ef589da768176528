"""Small generated versions of the files that the shell examples of the docs name. All hold the same rows."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd

from lakm_scale import LearningAugmentedKMeans, convert

_rng = np.random.default_rng(0)
LABELS = np.arange(400) % 4
POINTS = (50 * LABELS[:, None] + _rng.integers(40, size=(400, 8))).astype("uint8")
FLOATS = POINTS + _rng.random(POINTS.shape, "float32")


def _encode_bin(rows):
    return np.array(rows.shape, "<u4").tobytes() + rows.tobytes()


def _encode_vecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows)


def _make_table(label_column, id_column, first_id=0):
    return pd.DataFrame({id_column: first_id + np.arange(len(LABELS)), label_column: LABELS, "vector": list(FLOATS)})


def _write_shards(path):
    Path(path).parent.mkdir()
    for shard in range(2):
        _make_table("topic", "doc_id", shard * len(LABELS)).to_parquet(path.replace("*", str(shard)))


def _save_model(path):
    LearningAugmentedKMeans(method="mean").fit(np.tile(FLOATS, (3, 1)), np.tile(LABELS, 3)).save(path)


INPUT_WRITERS = {
    "base.u8bin": lambda path: Path(path).write_bytes(_encode_bin(POINTS)),
    "bigann_learn.bvecs.gz": lambda path: Path(path).write_bytes(gzip.compress(_encode_vecs(POINTS))),
    "centers.npy": lambda path: np.save(path, FLOATS[:4]),
    "fit": _save_model,  # of the shards and new.parquet
    "lists.npy": lambda path: np.save(path, LABELS),
    "new.fvecs": lambda path: Path(path).write_bytes(_encode_vecs(FLOATS)),
    "new.parquet": lambda path: _make_table("topic", "doc_id", 2 * len(LABELS)).to_parquet(path),
    "points.zarr": lambda path: convert(FLOATS, path, labels=LABELS),
    "predicted.npy": lambda path: np.save(path, LABELS),
    "rows.csv": lambda path: pd.DataFrame(np.column_stack([LABELS, FLOATS])).to_csv(path, header=False, index=False),
    "rows.zarr": lambda path: convert(FLOATS[::-1], path),
    "shards/*.parquet": _write_shards,
    "vectors.fbin": lambda path: Path(path).write_bytes(_encode_bin(FLOATS)),
    "vectors.parquet": lambda path: _make_table("class", "key").to_parquet(path),
}


def create_inputs(arguments):
    """Create the inputs of a command that earlier examples have not created."""
    outputs = [arguments[index + 1] for index, word in enumerate(arguments) if word == "--out"]
    if arguments[0] == "convert":
        outputs += [word for word in arguments if word.endswith(".zarr")][-1:]
    for word in arguments[1:]:
        name = word if word in INPUT_WRITERS else word.partition("/")[0]
        if name in INPUT_WRITERS and word not in outputs and not any(Path().glob(name)):
            INPUT_WRITERS[name](name)
