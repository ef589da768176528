"""A store rejects the rows of a file that it already contains, unless `allow_duplicates=True`."""

import gzip
import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support.stores import assert_store_contains, encode_bin, read_file_tree

from lakm_scale import InputError, append, convert, open_store, regroup
from lakm_scale.cli import main
from lakm_scale.io.locations import write_atomically
from lakm_scale.store.chunked_array import ChunkedArray

POINTS = np.random.default_rng(0).integers(256, size=(6000, 16), dtype=np.uint8)
LABELS = np.arange(6000) % 5
SMALL_BUDGET = {"memory_limit": 480_000}  # segments of 1,500 rows


def write_points(path, points=POINTS):
    data = encode_bin(points)
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


@pytest.fixture
def source(tmp_path):
    return write_points(tmp_path / "base.u8bin")


@pytest.mark.parametrize("name", ["base.u8bin", "copy.u8bin", "copy.u8bin.gz"])
def test_append_refuses_the_converted_file_and_its_copies(root, source, tmp_path, name):
    convert(source, root / "store", labels=LABELS, **SMALL_BUDGET)
    before = read_file_tree(root)
    with pytest.raises(InputError, match=rf"6,000 rows of .*{name}, as its shard base.u8bin.*--allow-duplicates"):
        append(write_points(tmp_path / name), root / "store", memory_limit=300_000)
    assert read_file_tree(root) == before
    assert len(append(tmp_path / name, root / "store", allow_duplicates=True)) == 12_000


def test_append_command_refuses_a_second_run(source, tmp_path):
    store = convert(POINTS[:10], tmp_path / "store")
    command = ["append", str(source), store.path]
    results = [CliRunner().invoke(main, command + flags) for flags in ([], [], ["--allow-duplicates"])]
    assert [result.exit_code for result in results] == [0, 1, 0]
    assert len(open_store(store.path)) == 12_010


@pytest.mark.parametrize("row", [0, 1, 5999])
def test_append_accepts_a_rewritten_file_with_one_different_row(source, tmp_path, row):
    store = convert(source, tmp_path / "store", **SMALL_BUDGET)
    changed = POINTS.copy()
    changed[row] += 1
    assert_store_contains(
        append(write_points(source, changed), store, **SMALL_BUDGET), np.concatenate([POINTS, changed])
    )


@pytest.mark.parametrize("row_count", [1500, 2000])
def test_append_refuses_a_file_that_has_grown(source, tmp_path, row_count):
    store = convert(source, tmp_path / "store", max_rows=row_count, **SMALL_BUDGET)
    with pytest.raises(InputError, match=f"already holds {row_count:,} rows"):
        append(source, store, **SMALL_BUDGET)


def test_append_compares_ids_and_nan_in_tables(tmp_path):
    rows = pd.DataFrame({"id": ["a", "b", "c"], "x": [np.nan, 0.5, 1.5], "y": 0.25})
    options = {"id_column": "id", "on_nonfinite": "skip"}
    rows.to_csv(tmp_path / "a.csv", index=False)
    rows.assign(id=["a", "b", "d"]).to_csv(tmp_path / "b.csv", index=False)
    store = convert(tmp_path / "a.csv", tmp_path / "store", **options)
    with pytest.raises(InputError, match="already holds 3 rows"):
        append(shutil.copy(tmp_path / "a.csv", tmp_path / "c.csv"), store, **options)
    assert append(tmp_path / "b.csv", store, **options).ids().tolist() == list("abcabd")


def test_append_refuses_duplicates_after_regroup_and_from_a_store(source, tmp_path):
    store = regroup(convert(source, tmp_path / "store"), LABELS)
    for duplicate in (source, convert(source, tmp_path / "other")):
        with pytest.raises(InputError, match="already holds"):
            append(duplicate, store)


def test_store_without_checksums_is_protected_and_indexed_once(source, tmp_path, monkeypatch):
    path = tmp_path / "store"
    expected = convert(source, path, labels=LABELS, **SMALL_BUDGET).manifest.first_row_checksums
    document = json.loads((path / "zarr.json").read_bytes())
    del document["attributes"]["lakm_store"]["first_row_checksums"]
    write_atomically(path / "zarr.json", json.dumps(document).encode())
    with pytest.raises(InputError, match="already holds"):
        append(write_points(tmp_path / "renamed.u8bin"), path)
    assert append(write_points(source, POINTS + 1), path).manifest.first_row_checksums[:1] == expected
    monkeypatch.setattr(ChunkedArray, "_read_chunk_file", None)  # reading any chunk fails
    assert len(append(write_points(source, POINTS + 2), path)) == 18_000


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
def test_file_listed_twice_is_refused(source, tmp_path, link):
    alias = source if link is None else tmp_path / "link.u8bin"
    if link is not None:
        link(source, alias)
    store = convert(POINTS[:10], tmp_path / "store")
    for function, output in ((convert, tmp_path / "new"), (append, store)):
        with pytest.raises(InputError, match="is given twice"):
            function([source, alias], output)
    assert len(convert([source, alias], tmp_path / "new", allow_duplicates=True)) == 12_000


def test_store_may_not_overlap_its_inputs(source, tmp_path):
    store = convert(source, tmp_path / "store")
    before = read_file_tree(tmp_path)
    for run in (
        lambda: convert(store, store.path, overwrite=True),
        lambda: append(store, store, allow_duplicates=True),
        lambda: convert(tmp_path, tmp_path / "inside"),
        lambda: regroup(store, LABELS, out=tmp_path / "store/inside"),
    ):
        with pytest.raises(InputError, match="input of this job"):
            run()
    assert read_file_tree(tmp_path) == before
