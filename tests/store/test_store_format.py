"""The store format, against NumPy and against the libraries that must open it."""

import hashlib
import json
import re
from pathlib import Path

import dask.array
import numpy as np
import pytest
import xarray
import zarr
from support.stores import assert_store_contains, convert_to_store, read_file_tree

from lakm_scale import InputError, StoreError, convert, open_store
from lakm_scale.kernels.rows.grouping import gather_rows, hash_row_key, scatter_rows

MULTI_SEGMENT_OPTIONS = {"memory_limit": "600kB"}  # for a few thousand rows


def compute_splitmix_hash(keys):
    state = (np.asarray(keys, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state >> np.uint64(32)


@pytest.fixture(autouse=True)
def small_chunks(set_chunking):
    set_chunking(chunk_bytes=8192, min_segment_count=1)


@pytest.fixture
def labeled_points():
    rng = np.random.default_rng(0)
    return rng.normal(size=(5000, 6)).astype(np.float32), rng.choice([-1, 3, 7, 500], 5000)


@pytest.fixture
def store(labeled_points, tmp_path):
    return convert_to_store(labeled_points[0], tmp_path, labels=labeled_points[1], **MULTI_SEGMENT_OPTIONS)


def test_row_hash_is_the_top_of_splitmix64():
    # The first outputs of SplitMix64 from the seed 0 are 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F.
    # The row hash omits its last xorshift, which changes only the lowest of the top 32 bits.
    assert [hash_row_key(key) for key in range(3)] == [0xE220A838, 0x6E789E6A, 0x06C45D18]
    keys = [2**40, 2**40 + 1, 5 * 2**40 + 10**9]
    assert [hash_row_key(key) for key in keys] == compute_splitmix_hash(keys).tolist()


@pytest.mark.parametrize("width", [*range(1, 19), 300])
def test_gather_and_scatter_touch_only_their_rows(width):
    rng = np.random.default_rng(width)
    rows = rng.integers(1, 256, (50, width + 4), np.uint8)[:, 4:]
    order = rng.permutation(50).astype(np.uint32)
    gathered, scattered = np.zeros((2, 52, width), np.uint8)
    gather_rows(rows, order, gathered[1:-1])
    scatter_rows(gathered[1:-1], order, scattered[1:-1])
    np.testing.assert_array_equal(gathered, np.pad(rows[order], [(1, 1), (0, 0)]))
    np.testing.assert_array_equal(scattered, np.pad(rows, [(1, 1), (0, 0)]))


def test_layout_matches_the_specification_through_zarr(labeled_points, tmp_path):
    points, labels = labeled_points
    for shard, rows in enumerate((slice(3000), slice(3000, None))):
        np.save(tmp_path / f"{shard}.npy", points[rows])
    store = convert_to_store(tmp_path / "*.npy", tmp_path, labels=labels, **MULTI_SEGMENT_OPTIONS)
    root = zarr.open_group(store.path, mode="r")
    manifest = root.attrs["lakm_store"]["manifest"]
    assert len(manifest["segments"]) > 2
    first_row = 0
    for index, entry in enumerate(manifest["segments"]):
        group = root[f"segments/{index}"]
        rows = np.arange(entry["n_rows"])
        assert first_row == 3000 * entry["shard"] + entry["row_in_shard"]
        buckets = compute_splitmix_hash((entry["shard"] << 40) + entry["row_in_shard"] + rows) >> np.uint64(20)
        order = np.lexsort((rows, buckets, labels[first_row + rows]))
        values, starts = np.unique(labels[first_row + order], return_index=True)
        np.testing.assert_array_equal(group["positions"][:], order)
        np.testing.assert_array_equal(group["points"][:], points[first_row + order])
        np.testing.assert_array_equal(group["run_starts"][:], starts)
        np.testing.assert_array_equal(np.array(manifest["labels"])[group["run_codes"][:]], values)
        first_row += len(rows)
    assert first_row == len(points)


def test_dask_and_xarray_open_a_store(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("id,a,b,label\né,1.5,2.5,7\nx,3.5,4.5,2\n", encoding="utf-8")
    store = convert_to_store(path, tmp_path, id_column="id", label_column="label")
    expected = [[3.5, 4.5], [1.5, 2.5]]
    assert dask.array.from_zarr(store.path, component="segments/0/points").compute().tolist() == expected
    dataset = xarray.open_zarr(store.path, group="segments/0", consolidated=False)
    assert dataset["points"].dims == ("row", "feature")
    assert dataset["points"].values.tolist() == expected
    assert dataset["ids"].values.tolist() == [2, 3]
    assert dataset["id_text"].values.tobytes() == "éx".encode()


def test_format_1_is_pinned(tmp_path):
    """A failure means that the store format has changed and needs a new version number."""
    path = tmp_path / "golden.csv"
    path.write_text("id,a,b,label\nr0,0,1,dog\nr1,2,3,cat\nr2,4,5,\nr3,6,7,dog\nr4,8,9,cat\nr5,10,11,dog\n")
    files = read_file_tree(convert_to_store(path, tmp_path, id_column="id", label_column="label", dtype="uint8").path)
    assert files["segments/0/points/c.0.0"][:-4] == bytes([8, 9, 2, 3, 10, 11, 0, 1, 6, 7, 4, 5])
    record = json.loads(files["zarr.json"])["attributes"]["lakm_store"]
    assert record["version"] == 1
    del record["manifest"]["understood"]  # informational; no reader depends on it
    entry = {"shard": 0, "row_in_shard": 0, "n_rows": 6, "chunk_rows": 6, "n_runs": 3, "code_dtype": "int8"}
    assert record["manifest"] == {
        "n_features": 2,
        "dtype": "uint8",
        "shards": ["golden.csv"],
        "segments": [entry | {"id_dtype": "text", "id_bytes": 12}],
        "labels": ["cat", "dog"],
        "counts": [2, 3],
        "null_count": 1,
        "nonfinite_count": 0,
    }
    del files["zarr.json"]
    assert hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16] == "641bffaf2ee78527"


@pytest.mark.parametrize("page", ["converting.md", "store-format.md"])
def test_documentation_examples_run(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_bytes_do_not_depend_on_the_thread_count(labeled_points, tmp_path):
    labels = np.sort(np.random.default_rng(1).integers(300, size=5000))[::-1].astype(str)
    one_thread, two_threads = (
        convert(labeled_points[0], tmp_path / f"{n}", labels=labels, n_jobs=n, **MULTI_SEGMENT_OPTIONS) for n in (1, 2)
    )
    assert len(one_thread.segments) > 2
    assert read_file_tree(one_thread.path) == read_file_tree(two_threads.path)
    assert_store_contains(two_threads, labeled_points[0], labels)


def test_dask_views_match_the_input_rows(store, labeled_points):
    points, labels = labeled_points
    rows = store.rows.compute()
    np.testing.assert_array_equal(store.points.compute(), points[rows])
    np.testing.assert_array_equal(store.cluster(7).compute(), points[rows[labels[rows] == 7]])
    assert [store.classes.tolist(), store.counts.tolist()] == [list(a) for a in np.unique(labels, return_counts=True)]
    with pytest.raises(InputError, match="no label 8"):
        store.cluster(8)


def test_chunks_of_zeros_are_written(tmp_path):
    store = convert_to_store(np.zeros((5000, 8), np.uint8), tmp_path)
    array = zarr.open_array(store.segments[0].points.path, mode="r")
    assert array.nchunks_initialized == array.nchunks > 1


@pytest.mark.parametrize("array", ["points/c.1.0", "positions/c.0", "run_starts/c.0", "run_codes/c.0"])
@pytest.mark.parametrize("corruption", ["deleted", "shortened", "flipped"])
def test_damaged_chunk_is_named(store, tmp_path, array, corruption):
    assert store.verify() == sum("/c." in name for name in read_file_tree(store.path))
    chunk = tmp_path / "converted.zarr/segments/1" / array
    content = chunk.read_bytes()
    chunk.unlink()
    if corruption != "deleted":
        chunk.write_bytes(content[:-1] if corruption == "shortened" else bytes([content[0] ^ 4]) + content[1:])
    with pytest.raises(StoreError, match=f"segments/1/{array}"):
        store.verify()


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("zarr.json", '"null_count": 0', '"null_count": 1', "checksum does not match"),
        ("zarr.json", '"version": 1', '"version": 3', "store format 3"),
        ("zarr.json", "}}}", "", "is damaged"),
        ("zarr.json", "lakm_store", "other", "not a store"),
        ("segments/0/points/zarr.json", "little", "big", "disagrees with the manifest"),
    ],
)
def test_damaged_metadata_is_rejected(store, tmp_path, name, old, new, message):
    path = tmp_path / "converted.zarr" / name
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(StoreError, match=message):
        open_store(store.path).verify()


def test_replaced_store_is_not_read_with_its_old_manifest(store, labeled_points, tmp_path):
    convert_to_store(labeled_points[0], tmp_path, labels=-labeled_points[1], **MULTI_SEGMENT_OPTIONS)
    with pytest.raises(StoreError, match="changed since it was opened"):
        store.cluster(7)


def test_manifest_and_segment_keys_are_those_of_format_1(tmp_path):
    store = convert(np.eye(2), tmp_path / "store", labels=["a", "b"])
    segment = {"shard": 0, "row_in_shard": 0, "n_rows": 2, "chunk_rows": 2, "n_runs": 2, "code_dtype": "int8"}
    expected = {
        "n_features": 2,
        "dtype": "float64",
        "shards": ["X"],
        "segments": [segment | {"id_dtype": None, "id_bytes": 0}],
        "labels": ["a", "b"],
        "counts": [1, 1],
        "null_count": 0,
        "nonfinite_count": 0,
        "understood": {},
    }
    assert zarr.open_group(store.path, mode="r").attrs["lakm_store"]["manifest"] == expected
    assert store.manifest.from_json(expected).to_json() == expected
