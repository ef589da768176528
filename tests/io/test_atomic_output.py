"""Outputs appear complete or not at all."""

import csv
import os

import numpy as np
import pyarrow.parquet
import pytest
from support.stores import assert_store_contains, read_file_tree

from lakm_scale import InputError, convert, open_store
from lakm_scale.formats.tabular.output import write_table
from lakm_scale.io.atomic_output import open_output_transaction
from lakm_scale.io.locations import copy_file
from lakm_scale.io.storage import local

POINTS = np.arange(12.0).reshape(6, 2)


@pytest.mark.parametrize("contains_store", [False, True])
def test_output_directory_with_other_files_is_rejected_with_overwrite(tmp_path, contains_store):
    out = tmp_path / "out"
    if contains_store:
        convert(POINTS, out)
    else:
        out.mkdir()
    (out / "thesis.tex").write_text("mine")
    expected_files = read_file_tree(tmp_path)
    with pytest.raises(InputError, match="was not modified"):
        convert(POINTS, out, overwrite=True)
    assert read_file_tree(tmp_path) == expected_files


@pytest.mark.parametrize("fast_fsync_seconds", [-1, 60])
def test_commit_syncs_every_file_before_the_rename(tmp_path, monkeypatch, fast_fsync_seconds):
    out = tmp_path / "out"
    synced_inodes = set()
    monkeypatch.setattr(local, "_FAST_FSYNC_SECONDS", fast_fsync_seconds)
    monkeypatch.setattr(os, "fsync", lambda descriptor: out.exists() or synced_inodes.add(os.fstat(descriptor).st_ino))
    convert(POINTS, out)
    assert synced_inodes >= {path.stat().st_ino for path in [out, *out.rglob("*")]}


def test_output_rejects_a_file_and_accepts_an_empty_directory(tmp_path):
    source = tmp_path / "points.npy"
    np.save(source, POINTS)
    with pytest.raises(InputError, match="was not modified"):
        convert(source, source, overwrite=True)
    (tmp_path / "empty").mkdir()
    assert_store_contains(convert(source, tmp_path / "empty"), POINTS)


def test_overwrite_requires_the_flag_and_keeps_the_old_store_on_failure(tmp_path):
    out = tmp_path / "out"
    convert(POINTS, out)
    expected_files = read_file_tree(tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        convert(POINTS + 1, out)
    with pytest.raises(InputError, match="NaN"):
        convert(POINTS * np.nan, out, overwrite=True)
    assert read_file_tree(tmp_path) == expected_files
    assert_store_contains(convert(POINTS + 1, out, overwrite=True), POINTS + 1)
    assert list(tmp_path.iterdir()) == [out]


def test_interrupt_leaves_no_files(tmp_path):
    def raise_interrupt(event):
        if event.rows:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(np.zeros((9000, 8)), tmp_path / "out", progress=raise_interrupt, memory_limit="1MB")
    assert not list(tmp_path.iterdir())


def test_second_writer_is_rejected(tmp_path):
    with open_output_transaction(tmp_path / "out", "store"), pytest.raises(InputError, match="Another process"):
        convert(POINTS, tmp_path / "out")


def test_recovery_restores_the_output_after_a_crash_between_renames(tmp_path):
    convert(POINTS, tmp_path / ".out.partial/old")
    convert(POINTS + 1, tmp_path / ".out.partial/new")
    with pytest.raises(InputError, match="already exists"):
        convert(POINTS + 2, tmp_path / "out")
    assert_store_contains(open_store(tmp_path / "out"), POINTS)


TEXT = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", 'say "a,b"\n', "-1", "é"]


@pytest.mark.parametrize(("suffix", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_text_table_escapes_formulas(tmp_path, suffix, delimiter):
    batches = [{"n": np.array([-n]), "text": np.array([text])} for n, text in enumerate(TEXT)]
    path = tmp_path / f"table.{suffix}"
    assert write_table(path, batches) == len(TEXT)
    with open(path, newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter=delimiter))
    assert rows == [["n", "text"], *([str(-n), "'" * (n < 6) + text] for n, text in enumerate(TEXT))]


def test_parquet_table_keeps_text_unchanged(tmp_path):
    path = tmp_path / "table.parquet"
    write_table(path, [{"text": np.array([], object)}, {"text": np.array(TEXT, object)}])
    assert pyarrow.parquet.read_table(path).to_pydict() == {"text": TEXT}


def test_failed_table_write_keeps_the_old_file(tmp_path):
    def iter_failing_batches():
        yield {"n": np.arange(3)}
        raise OSError("disk full")

    path = tmp_path / "table.csv"
    write_table(path, [{"n": np.arange(2)}])
    expected_files = read_file_tree(tmp_path)
    with pytest.raises(OSError, match="disk full"):
        write_table(path, iter_failing_batches(), overwrite=True)
    with pytest.raises(InputError, match="already exists"):
        write_table(path, iter_failing_batches())
    with pytest.raises(InputError, match="must end in"):
        write_table(tmp_path / "table.xlsx", iter_failing_batches())
    assert read_file_tree(tmp_path) == expected_files


def test_tilde_expands_in_output_and_input_paths(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    np.save(home / "points.npy", POINTS)
    np.save(home / "labels.npy", np.arange(6))
    convert("~/points.npy", "~/out", labels=["~/labels.npy"])
    assert list(tmp_path.iterdir()) == [home]
    assert_store_contains(convert("~/out", "~/copy"), POINTS, range(6))


def test_mount_point_is_rejected_as_output(tmp_path, monkeypatch):
    volume = tmp_path / "volume"
    volume.mkdir()
    monkeypatch.setattr("os.path.ismount", lambda path: path == volume)
    with pytest.raises(InputError, match="volume/NAME"):
        convert(POINTS, volume)
    assert_store_contains(convert(POINTS, volume / "out"), POINTS)


def test_copy_file_is_idempotent_and_does_not_write_through_links(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    for name in "aab":
        copy_file(tmp_path / name, tmp_path / "copy")
    assert read_file_tree(tmp_path) == {"a": b"a", "b": b"b", "copy": b"b"}
