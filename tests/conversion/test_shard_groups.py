"""Many small shards share segments and partitions, and still behave as separate shards."""

import json
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.stores import assert_store_contains, read_file_tree

from lakm_scale import InputError, LearningAugmentedKMeans, append, convert, open_store, regroup
from lakm_scale.conversion import duplicates, tasks
from lakm_scale.dataset.partitions import ReaderPartition
from lakm_scale.store import shard_reader

RNG = np.random.default_rng(0)
SHARD_ROWS = [7, 0, 1, 30, 12] * 8
BOUNDS = np.cumsum([0, *SHARD_ROWS])
POINTS = RNG.integers(1000, size=(BOUNDS[-1], 3)) + 0.5
LABELS = RNG.integers(4, size=len(POINTS))
IDS = [f"r{row}" for row in range(len(POINTS))]
SUFFIXES = ["npy", "parquet", "csv"]  # seekable, streamed with a known length, and streamed without one


def write_shards(directory, suffix, points=POINTS):
    """Write the shards, and return the arguments that convert them with their labels and any ids."""
    directory.mkdir()
    for shard, (start, stop) in enumerate(pairwise(BOUNDS)):
        path = directory / f"part-{shard:02}.{suffix}"
        frame = pd.DataFrame(points[start:stop], columns=list("xyz")).assign(id=IDS[start:stop], c=LABELS[start:stop])
        if suffix == "npy":
            np.save(path, points[start:stop])
        else:
            getattr(frame, f"to_{suffix}")(path, index=False)
    return {"labels": LABELS} if suffix == "npy" else {"label_column": "c", "id_column": "id", "dtype": "float64"}


def get_ids(suffix):
    return None if suffix == "npy" else IDS


def record_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or function(*args, **kwargs))
    return calls


@pytest.fixture
def short_segments(monkeypatch):
    """Segments that begin and end inside shards."""
    monkeypatch.setattr("lakm_scale.conversion.store_writer.select_batch_rows", lambda *arguments: 90)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_shared_segments_keep_rows_ids_and_shard_records(tmp_path, suffix, set_chunking, short_segments):
    options = write_shards(tmp_path / "in", suffix)
    set_chunking(min_small_shard_count=len(SHARD_ROWS))
    shared = convert(tmp_path / "in", tmp_path / "shared", **options)
    set_chunking(min_small_shard_count=len(SHARD_ROWS) + 1)
    separate = convert(tmp_path / "in", tmp_path / "separate", **options)
    assert_store_contains(shared, POINTS, LABELS, get_ids(suffix))
    assert [(store.info()["segments"], store.info()["format_version"]) for store in (shared, separate)] == [
        (5, 2),
        (32, 1),
    ]
    assert shared.manifest.shards == separate.manifest.shards
    assert shared.manifest.get_shard_rows() == separate.manifest.get_shard_rows() == SHARD_ROWS
    assert shared.manifest.first_row_checksums == separate.manifest.first_row_checksums
    record = json.loads((tmp_path / "shared/zarr.json").read_text())["attributes"]["lakm_store"]
    assert (record["version"], record["manifest"]["shard_rows"]) == (2, SHARD_ROWS)


def test_large_shard_has_its_own_segments(tmp_path, set_chunking):
    set_chunking(small_shard_bytes=30 * POINTS[0].nbytes, min_small_shard_count=32)
    options = write_shards(tmp_path / "in", "npy")
    store = convert(tmp_path / "in", tmp_path / "store", **options)
    assert_store_contains(store, POINTS, LABELS)
    assert [entry.n_rows for entry in store.manifest.segments] == [8, *[30, 20] * 7, 30, 12]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_max_rows_ends_inside_a_group(tmp_path, suffix, short_segments):
    options = write_shards(tmp_path / "in", suffix)
    store = convert(tmp_path / "in", tmp_path / "store", max_rows=370, **options)
    assert_store_contains(store, POINTS[:370], LABELS[:370], None if suffix == "npy" else IDS[:370])
    assert store.manifest.get_shard_rows()[:39] == [*SHARD_ROWS[:38], 12]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_nonfinite_row_is_located_in_its_file(tmp_path, suffix, short_segments):
    points = POINTS.copy()
    points[BOUNDS[18] + 4, 1] = np.inf
    options = write_shards(tmp_path / "in", suffix, points)
    with pytest.raises(InputError, match=rf"part-18\.{suffix}: row 4\b"):
        convert(tmp_path / "in", tmp_path / "store", **options)
    if suffix == "npy":
        with pytest.raises(InputError, match=r"part-18\.npy: row 4\b"):
            LearningAugmentedKMeans(method="mean").fit(tmp_path / "in", LABELS)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_interrupted_group_resumes(tmp_path, suffix, short_segments, monkeypatch):
    options = write_shards(tmp_path / "in", suffix) | {"n_jobs": 1}
    convert(tmp_path / "in", tmp_path / "expected", **options)

    def interrupt(event):
        if event.rows >= 180:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path / "in", tmp_path / "store", progress=interrupt, **options)
    writes = record_calls(monkeypatch, tasks, "write_segment")
    convert(tmp_path / "in", tmp_path / "store", **options)
    assert len(writes) <= 3
    assert read_file_tree(tmp_path / "store") == read_file_tree(tmp_path / "expected")


@pytest.mark.parametrize("has_index", [True, False])
def test_append_refuses_a_shard_of_a_shared_segment(tmp_path, short_segments, has_index):
    path = tmp_path / "store"
    convert(POINTS[:5] + 1, path)
    write_shards(tmp_path / "in", "npy")
    checksums = append(tmp_path / "in", path).manifest.first_row_checksums
    if not has_index:
        document = json.loads((path / "zarr.json").read_text())
        del document["attributes"]["lakm_store"]["first_row_checksums"]
        (path / "zarr.json").write_text(json.dumps(document))
    np.save(tmp_path / "copy.npy", POINTS[BOUNDS[18] : BOUNDS[19]])  # it spans two segments
    with pytest.raises(InputError, match=r"already holds 30 rows of .*copy\.npy, as its shard part-18\.npy"):
        append(tmp_path / "copy.npy", path)
    np.save(tmp_path / "new.npy", -POINTS[:30])
    store = append(tmp_path / "new.npy", path)
    assert_store_contains(store, np.concatenate([POINTS[:5] + 1, POINTS, -POINTS[:30]]))
    assert store.manifest.shard_rows == [5, *SHARD_ROWS, 30]
    assert store.manifest.first_row_checksums[:-1] == checksums


def test_shards_with_one_first_row_are_not_compared_in_pairs(tmp_path, monkeypatch):
    for name, sign in (("old", 1), ("new", -1)):
        (tmp_path / name).mkdir()
        for shard in range(40):
            np.save(tmp_path / name / f"{shard:02}.npy", [np.zeros(3), sign * POINTS[shard]])
    convert(tmp_path / "old", tmp_path / "store")
    comparisons = record_calls(monkeypatch, duplicates, "_count_repeated_rows")
    assert len(append(tmp_path / "new", tmp_path / "store")) == 160
    assert not comparisons


def test_regroup_decodes_each_shared_segment_once(tmp_path, short_segments, monkeypatch):
    options = write_shards(tmp_path / "in", "parquet")
    convert(tmp_path / "in", tmp_path / "store", **options)
    reads = record_calls(monkeypatch, shard_reader._SegmentDecoder, "read_segment")
    store = regroup(tmp_path / "store", LABELS[::-1])
    assert [index for _, index in reads] == list(range(5))
    assert_store_contains(store, POINTS, LABELS[::-1], IDS)
    assert store.manifest.shard_rows == SHARD_ROWS


def test_label_file_is_checked_against_its_own_shard(tmp_path):
    write_shards(tmp_path / "in", "csv")
    (tmp_path / "labels").mkdir()
    bounds = BOUNDS.copy()
    bounds[19] += 1
    for shard, labels in enumerate(np.split(LABELS, bounds[1:-1])):
        np.save(tmp_path / f"labels/part-{shard:02}.npy", labels)
    with pytest.raises(InputError, match=r"part-18\.npy has 31 values, but .*part-18\.csv has 30 rows"):
        convert(tmp_path / "in", tmp_path / "store", labels=tmp_path / "labels", columns="x,y,z")


def test_shards_may_differ_in_the_types_of_labels_and_ids(tmp_path, set_chunking):
    set_chunking(min_small_shard_count=2)
    labels = [pa.array(["a"]).dictionary_encode(), pa.array(["b"]).dictionary_encode(), pa.nulls(1), pa.array(["a"])]
    ids = [1, 2, 3.0, "x"]
    for shard in range(4):
        table = pa.table({"vector": [POINTS[shard]], "label": labels[shard], "id": [ids[shard]]})
        pq.write_table(table, tmp_path / f"{shard}.parquet")
    store = convert(tmp_path / "*.parquet", tmp_path / "store", label_column="label", id_column="id")
    assert_store_contains(store, POINTS[:4], ["a", "b", None, "a"], ["1", "2", "3", "x"])


def test_parquet_shard_of_another_width_is_refused(tmp_path):
    for shard, width in enumerate([3, 3, 2]):
        pq.write_table(pa.table({"vector": list(POINTS[:4, :width])}), tmp_path / f"{shard}.parquet")
    with pytest.raises(InputError, match=r"2\.parquet has 2 float64 features, but .*0\.parquet has 3"):
        convert(tmp_path / "*.parquet", tmp_path / "store")


def test_direct_fit_has_few_partitions_and_equals_the_fit_of_the_store(tmp_path, monkeypatch):
    options = write_shards(tmp_path / "in", "npy")
    convert(tmp_path / "in", tmp_path / "store", **options)
    model = LearningAugmentedKMeans(method="mean")
    expected = model.fit(open_store(tmp_path / "store")).labels_[:]
    reads = record_calls(monkeypatch, ReaderPartition, "read_raw_blocks")
    np.testing.assert_array_equal(model.fit(tmp_path / "in", LABELS).labels_[:], expected)
    np.testing.assert_array_equal(model.predict(tmp_path / "in")[:], expected)
    assert {(partition.first_row_key, partition.n_rows) for partition, _ in reads} == {(0, len(POINTS))}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_workers_write_the_same_shared_segments(tmp_path, client, suffix, short_segments):
    options = write_shards(tmp_path / "in", suffix)
    for name, job_client in (("threads", None), ("workers", client)):
        store = convert(tmp_path / "in", tmp_path / name, client=job_client, **options)
        regroup(store, LABELS[::-1], client=job_client)
    assert read_file_tree(tmp_path / "workers") == read_file_tree(tmp_path / "threads")
