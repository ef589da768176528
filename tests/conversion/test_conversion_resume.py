"""Interrupted conversions resume, on a disk and on S3, and write the same store as uninterrupted ones."""

import gzip
import os
import shlex
from functools import partial

import dask.array
import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from support.stores import assert_store_contains, encode_bin, encode_vecs, read_file_tree

from lakm_scale import InputError, StoreError, append, convert, discard, open_store, regroup
from lakm_scale.conversion import commit, tasks
from lakm_scale.formats.arrays import SliceReader
from lakm_scale.formats.text.text_table import TextTable
from lakm_scale.io.locations import delete_recursively, write_atomically
from lakm_scale.io.storage.object_store import ObjectPath

RNG = np.random.default_rng(0)
POINTS = RNG.integers(256, size=(6000, 16), dtype=np.uint8)
LABELS = RNG.integers(5, size=6000)
SMALL_BUDGET = {"memory_limit": 480_000, "n_jobs": 1}  # four segments of 1,500 rows


@pytest.fixture
def points_path(tmp_path):
    (tmp_path / "base.u8bin").write_bytes(encode_bin(POINTS))
    return tmp_path / "base.u8bin"


def get_storage_options(root):
    return root.filesystem.storage_options if isinstance(root, ObjectPath) else None


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments of each call of a function or method."""
    calls = []
    function = getattr(owner, name)

    def record_call(*arguments, **options):
        calls.append(arguments)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, record_call)
    return calls


@pytest.fixture
def segment_writes(monkeypatch):
    return record_calls(monkeypatch, tasks, "write_segment")


def run_until_interrupt(function, *arguments, interrupt_at_row=3000, **options):
    def raise_interrupt(event):
        if event.rows >= interrupt_at_row:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        function(*arguments, progress=raise_interrupt, **SMALL_BUDGET | options)


def test_finished_segments_are_neither_read_nor_written_again(root, points_path, segment_writes, monkeypatch, caplog):
    convert(points_path, root / "expected", labels=LABELS, **SMALL_BUDGET)
    run_until_interrupt(convert, points_path, root / "out", labels=LABELS)
    assert f"lakm discard {root / 'out'}" in caplog.text
    for opener in (open_store, partial(convert, store=root / "copy")):
        with pytest.raises(StoreError, match=r"was interrupted.*lakm discard"):
            opener(str(root / "out"), storage_options=get_storage_options(root))
    reads = record_calls(monkeypatch, SliceReader, "read")
    segment_writes.clear()
    assert_store_contains(
        convert(points_path, root / "out", labels=LABELS, **SMALL_BUDGET | {"n_jobs": 2}), POINTS, LABELS
    )
    assert sorted(start for _, start, _ in reads) == [3000, 4500] and len(segment_writes) == 2
    assert read_file_tree(root / "out") == read_file_tree(root / "expected")
    assert {name.split("/")[0] for name in read_file_tree(root)} == {"out", "expected"}


@pytest.mark.parametrize("kind", ["gzip", "zarr", "store"])
def test_conversion_of_gzip_zarr_or_store_input_resumes(tmp_path, points_path, segment_writes, kind):
    root = tmp_path / "root"
    root.mkdir()
    source = tmp_path / {"gzip": "in.bvecs.gz", "zarr": "in.zarr", "store": "in"}[kind]
    if kind == "gzip":
        source.write_bytes(gzip.compress(encode_vecs(POINTS), 1))
    elif kind == "zarr":
        zarr.create_array(source, data=POINTS, chunks=(350, 16))
    else:
        convert(points_path, source, **SMALL_BUDGET)
    labels = tmp_path / "labels.csv"
    np.savetxt(labels, LABELS, "%d")
    assert_store_contains(convert(source, root / "expected", labels=labels, **SMALL_BUDGET), POINTS, LABELS)
    run_until_interrupt(convert, source, root / "out", labels=labels, interrupt_at_row=1500)
    segment_writes.clear()
    convert(source, root / "out", labels=labels, **SMALL_BUDGET)
    assert 0 < len(segment_writes) < 4 and 0 not in [origin.row_in_shard for _, _, origin, *_ in segment_writes]
    assert read_file_tree(root / "out") == read_file_tree(root / "expected")


@pytest.mark.parametrize("has_label_array", [False, True])
def test_finished_shards_of_text_are_not_parsed_again(tmp_path, monkeypatch, has_label_array):
    rows = pd.DataFrame({"id": [f"r{i}" for i in range(900)], "x": RNG.random(900), "label": LABELS[:900]})
    for shard in range(3):
        (tmp_path / f"{shard}.csv").write_text(rows[300 * shard :][:300].to_csv(index=False) + ",,\n")
    options = {"labels": LABELS[:900], "drop_columns": "label"} if has_label_array else {"label_column": "label"}
    options["id_column"] = "id"
    assert convert(tmp_path / "*.csv", tmp_path / "expected", **options, **SMALL_BUDGET).info()["empty_rows"] == 3
    run_until_interrupt(convert, tmp_path / "*.csv", tmp_path / "out", interrupt_at_row=601, **options)
    parsed = record_calls(monkeypatch, TextTable, "iter_blocks")
    convert(tmp_path / "*.csv", tmp_path / "out", **options, **SMALL_BUDGET)
    assert [os.path.basename(table.name) for table, *_ in parsed] == ["2.csv"]
    assert read_file_tree(tmp_path / "out") == read_file_tree(tmp_path / "expected")


@pytest.mark.parametrize(
    ("root", "change"),
    [("disk", change) for change in ("points", "label file", "label array", "parameter")]
    + [pytest.param("s3", "points", marks=pytest.mark.slow)],
    indirect=["root"],
)
def test_changed_input_restarts_conversion(root, tmp_path, points_path, caplog, change):
    points = POINTS.copy()
    labels = LABELS.copy()
    source = root / "base.u8bin"
    write_atomically(source, encode_bin(points))
    label_file = tmp_path / "labels.npy"
    np.save(label_file, labels)
    options = {"labels": label_file if change == "label file" else labels}
    options["storage_options"] = get_storage_options(root)
    run_until_interrupt(convert, str(source), root / "out", **options)
    if change == "points":
        points[0] += 1
        status = os.stat(source) if isinstance(source, os.PathLike) else None
        with source.open("r+b" if status else "wb") as file:
            file.write(encode_bin(points))
        if status:
            os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "parameter":
        options["dtype"] = "float16"
        points = points.astype("f2")
    else:
        labels[0] += 1
        if change == "label file":
            np.save(label_file, labels)
    store = convert(str(source), root / "out", **options, **SMALL_BUDGET)
    assert_store_contains(store, points, labels)
    assert "anew" in caplog.text and "Continuing" not in caplog.text
    assert len({name.split("/")[1] for name in read_file_tree(root / "out") if "/points/" in name}) == len(
        store.segments
    )


def test_input_changed_during_conversion_is_refused(root, points_path):
    def rewrite_input(event):
        if event.rows == 3000:
            with open(points_path, "r+b") as file:
                file.write(encode_bin(POINTS[::-1]))

    with pytest.raises(InputError, match="changed while"):
        convert(points_path, root / "out", progress=rewrite_input, **SMALL_BUDGET)
    assert not read_file_tree(root)


def test_in_memory_object_or_invalid_input_leaves_no_checkpoint(root, tmp_path):
    run_until_interrupt(convert, dask.array.from_array(POINTS, (1000, 16)), root / "out")
    assert not read_file_tree(root)
    np.save(tmp_path / "invalid.npy", np.append(POINTS, np.full((1, 16), np.nan), axis=0).astype("f2"))
    run_until_interrupt(convert, tmp_path / "invalid.npy", root / "out")
    with pytest.raises(InputError, match="row 6,000"):
        convert(tmp_path / "invalid.npy", root / "out", **SMALL_BUDGET)
    assert not read_file_tree(root)


def test_invalid_call_keeps_checkpoints_until_discard(root, points_path):
    convert(POINTS[:10], root / "out")
    before = read_file_tree(root)
    run_until_interrupt(convert, points_path, root / "out", overwrite=True)
    assert_store_contains(open_store(root / "out"), POINTS[:10])
    for source, overwrite in ((points_path, False), (f"{points_path}x", True)):
        with pytest.raises(InputError, match=r"already exists|no such file"):
            convert(source, root / "out", overwrite=overwrite)
    assert len(read_file_tree(root)) > len(before) + 10
    assert discard(root / "out") and read_file_tree(root) == before
    assert not discard(root / "out")


def test_segment_with_missing_chunk_is_rewritten(root, points_path, segment_writes):
    run_until_interrupt(convert, points_path, root / "out")
    delete_recursively(root / next(name for name in read_file_tree(root) if name.endswith("0-1/points/c.0.0")))
    segment_writes.clear()
    assert_store_contains(convert(points_path, root / "out", **SMALL_BUDGET), POINTS)
    assert [origin.row_in_shard for _, _, origin, *_ in segment_writes] == [1500, 3000, 4500]


@pytest.mark.parametrize(("job", "fails_at_commit"), [("overwrite", True), ("append", True), ("regroup", False)])
def test_old_store_is_kept_until_job_is_resumed(root, points_path, segment_writes, monkeypatch, job, fails_at_commit):
    def run_job(store, **options):
        if job == "regroup":
            return regroup(store, LABELS[::-1], **options)
        if job == "append":
            return append(points_path, store, allow_duplicates=True, **options)
        return convert(points_path, store, overwrite=True, **options)

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    for name in ("expected", "out"):
        convert(points_path, root / name, labels=LABELS, **SMALL_BUDGET)
    run_job(root / "expected", **SMALL_BUDGET)
    with monkeypatch.context() as patch:
        if fails_at_commit:
            patch.setattr(commit, "write_manifest", raise_interrupt)
        run_until_interrupt(run_job, root / "out", interrupt_at_row=10**6 if fails_at_commit else 3000)
    assert_store_contains(open_store(root / "out"), POINTS, LABELS)
    segment_writes.clear()
    store = run_job(root / "out", **SMALL_BUDGET)
    assert len(segment_writes) == (0 if fails_at_commit else 2)
    expected = open_store(root / "expected")
    for segment, expected_segment in zip(store.segments, expected.segments, strict=True):
        assert read_file_tree(segment.path) == read_file_tree(expected_segment.path)
    assert len(read_file_tree(root / "out")) == len(read_file_tree(root / "expected")) == len(read_file_tree(root)) // 2


def test_append_interrupted_after_commit_is_not_repeated(root, points_path, monkeypatch):
    def interrupt_final_cleanup(transaction, *keep_prefix):
        if not keep_prefix:
            transaction.is_committed = False  # a killed process does not run the cleanup that follows a commit
            raise KeyboardInterrupt

    convert(POINTS[:10], root / "out")
    with monkeypatch.context() as patch:
        patch.setattr(commit, "delete_orphan_segments", interrupt_final_cleanup)
        run_until_interrupt(append, points_path, root / "out", interrupt_at_row=10**6, allow_duplicates=True)
    assert [len(append(points_path, root / "out", allow_duplicates=True)) for _ in range(2)] == [6010, 12_010]


def test_source_without_version_is_not_resumed(tmp_path):
    memory = fsspec.filesystem("memory")
    url = f"memory://{tmp_path.name}.u8bin"
    memory.pipe(url, encode_bin(POINTS))
    run_until_interrupt(convert, url, tmp_path / "out")
    assert not read_file_tree(tmp_path)
    memory.rm(url)


def test_zeroed_checkpoint_is_rewritten(tmp_path, points_path):
    run_until_interrupt(convert, points_path, tmp_path / "out")
    next(tmp_path.rglob("0-0.json")).write_bytes(bytes(101))
    assert_store_contains(convert(points_path, tmp_path / "out", **SMALL_BUDGET), POINTS)


def test_discard_hint_is_shell_quoted(tmp_path, points_path, caplog):
    out = tmp_path / "my data; ls"
    run_until_interrupt(convert, points_path, out)
    assert shlex.split(caplog.text.split("`")[1]) == ["lakm", "discard", str(out)]


def test_discard_follows_symlink(tmp_path, points_path):
    convert(POINTS[:10], tmp_path / "disk/store")
    before = read_file_tree(tmp_path / "disk")
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "disk/store")
    run_until_interrupt(append, points_path, link)
    assert discard(link) and read_file_tree(tmp_path / "disk") == before
