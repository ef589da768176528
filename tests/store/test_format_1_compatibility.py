"""Stores and label arrays of format 1 keep opening.

The files are built from the specification with the standard library and NumPy, so that a change to the writer cannot
change them. They have no key that was added after the first release.
"""

import json

import numpy as np
import pandas as pd
import pytest
from crc32c import crc32c
from support.stores import assert_store_contains

from lakm_scale import LearningAugmentedKMeans, append, export, open_store
from lakm_scale.store.labels import open_label_array

LABEL_VALUES = ["öl", "cat", "dog"]  # by code; not sorted, as after an append
CODES = np.array([0, 2, 2, 0, -1, 2, 0, 1, 0, 2, 1, 1, 2, 1])
LABELS = [None if code < 0 else LABEL_VALUES[code] for code in CODES]
IDS = [f"é{'x' * (row % 3)}{row}" for row in range(len(CODES))]
POINTS = (100 * np.maximum(CODES, 0)[:, None] + np.arange(2 * len(CODES)).reshape(-1, 2) % 5).astype("<f4")
SHARD_ROWS = [range(7), range(7, 14)]  # one segment for each shard
CHUNK_ROWS = 3  # the last chunk of each segment is padded


def write_group(directory, attributes):
    directory.mkdir()
    (directory / "zarr.json").write_text(json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}))


def write_array(directory, values, dimension_names, chunk_rows=None, attributes=None):
    chunk_rows = chunk_rows or len(values)
    metadata = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": values.shape,
        "data_type": values.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [chunk_rows, *values.shape[1:]]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": 0,
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
        "dimension_names": dimension_names,
        "attributes": attributes or {},
    }
    directory.mkdir()
    (directory / "zarr.json").write_text(json.dumps(metadata))
    for index, start in enumerate(range(0, len(values), chunk_rows)):
        data = values[start : start + chunk_rows].tobytes().ljust(chunk_rows * values[:1].nbytes, b"\0")
        name = f"c.{index}.0" if values.ndim == 2 else f"c.{index}"
        (directory / name).write_bytes(data + crc32c(data).to_bytes(4, "little"))


def write_text_ids(directory, rows):
    encoded_ids = [IDS[row].encode() for row in rows]
    write_array(directory / "ids", np.cumsum(list(map(len, encoded_ids)), dtype="<i8"), ["input_row"])
    write_array(directory / "id_text", np.frombuffer(b"".join(encoded_ids), np.uint8), ["byte"])


def compute_row_hash(shard, row_in_shard):
    state = ((shard << 40) + row_in_shard + 1) * 0x9E3779B97F4A7C15 % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
    return state >> 32


def make_segment_entry(shard):
    rows = SHARD_ROWS[shard]
    return {
        "shard": shard,
        "row_in_shard": 0,
        "n_rows": len(rows),
        "chunk_rows": CHUNK_ROWS,
        "n_runs": len(set(CODES[rows])),
        "code_dtype": "int8",
        "id_dtype": "text",
        "id_bytes": sum(len(IDS[row].encode()) for row in rows),
    }


def write_segment(directory, shard):
    rows = SHARD_ROWS[shard]

    def get_sort_key(position):
        label = LABELS[rows[position]]
        return label is None, label or "", compute_row_hash(shard, position) >> 20, position

    positions = np.array(sorted(range(len(rows)), key=get_sort_key), "<u4")
    stored_codes = CODES[rows][positions]
    run_starts = np.flatnonzero(np.append(True, stored_codes[1:] != stored_codes[:-1]))
    write_group(directory, {})
    write_array(directory / "points", POINTS[rows][positions], ["row", "feature"], CHUNK_ROWS)
    write_array(directory / "positions", positions, ["row"])
    write_array(directory / "run_starts", run_starts.astype("<u4"), ["run"])
    write_array(directory / "run_codes", stored_codes[run_starts].astype("i1"), ["run"])
    write_text_ids(directory, rows)


@pytest.fixture
def store_path(tmp_path, set_chunking):
    set_chunking(segment_bytes=64, chunk_bytes=16)  # readers must not derive any size from these
    path = tmp_path / "store.zarr"
    manifest = {
        "n_features": 2,
        "dtype": "float32",
        "shards": ["a.csv", "b.csv"],
        "segments": [make_segment_entry(0), make_segment_entry(1) | {"folder": "5f0c1e7a9b3d2c48-1-0"}],
        "labels": LABEL_VALUES,
        "counts": [LABELS.count(label) for label in LABEL_VALUES],
        "null_count": 1,
        "nonfinite_count": 0,
        "understood": {"feature_columns": ["x", "y"], "label_column": "label", "id_column": "id"},
    }
    checksum = crc32c(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode("ascii"))
    write_group(path, {"lakm_store": {"version": 1, "checksum": checksum, "manifest": manifest}})
    write_group(path / "segments", {})
    write_segment(path / "segments/0", 0)
    write_segment(path / "segments/5f0c1e7a9b3d2c48-1-0", 1)
    return path


def test_format_1_store_opens_and_verifies(store_path):
    store = open_store(store_path)
    assert store.verify() == len(list(store_path.rglob("c.*")))
    assert_store_contains(store, POINTS, LABELS, IDS)
    assert store.classes.tolist() == ["cat", "dog", "öl"]
    assert store.counts.tolist() == [4, 5, 4]
    assert store.info()["feature_columns"] == ["x", "y"]


def test_format_1_store_is_fitted_and_exported_with_its_ids(store_path, tmp_path):
    model = LearningAugmentedKMeans(method="mean", random_state=0).fit(store_path)
    expected_labels = [label or "öl" for label in LABELS]  # the unlabeled row is in that cluster
    assert np.asarray(model.labels_).tolist() == expected_labels
    export(model, labels=tmp_path / "labels.parquet")
    assert pd.read_parquet(tmp_path / "labels.parquet").to_dict("list") == {"id": IDS, "label": expected_labels}


def test_format_1_store_accepts_an_append(store_path):
    new_points = np.array([[7, 8], [9, 10]], "<f4")
    frame = pd.DataFrame({"id": ["p", "q"], "x": new_points[:, 0], "y": new_points[:, 1], "label": ["ant", "cat"]})
    append(frame, store_path, id_column="id", label_column="label")
    store = open_store(store_path)
    assert store.verify() == len(list(store_path.rglob("c.*")))
    assert_store_contains(store, np.vstack([POINTS, new_points]), [*LABELS, "ant", "cat"], [*IDS, "p", "q"])
    assert store.manifest.label_values == [*LABEL_VALUES, "ant"]


@pytest.mark.parametrize("has_text_classes", [False, True])
def test_format_1_label_array_opens_with_its_ids(tmp_path, has_text_classes):
    path = tmp_path / "labels.zarr"
    attributes = {"lakm_labels": 1, "classes": LABEL_VALUES} if has_text_classes else {"lakm_labels": 1}
    write_array(path, CODES.astype("i1"), ["row"], chunk_rows=4, attributes=attributes)
    write_group(path / "ids", {"segments": [make_segment_entry(shard) for shard in range(len(SHARD_ROWS))]})
    for shard, rows in enumerate(SHARD_ROWS):
        write_group(path / f"ids/{shard}", {})
        write_text_ids(path / f"ids/{shard}", rows)
    labels = open_label_array(path)
    assert labels[:].tolist() == ([label or "-1" for label in LABELS] if has_text_classes else CODES.tolist())
    assert labels.ids.take(np.arange(len(IDS))).to_pylist() == IDS
