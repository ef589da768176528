"""Credentials stay out of names, errors and stores when a driver keeps them in its paths."""

import fsspec
import pytest
from support.stores import read_file_tree

from lakm_scale import InputError, convert
from lakm_scale.io.storage.registry import open_storage

DIRECTORY = "memory://user:hunter2@host"


@pytest.fixture
def filesystem():
    filesystem = fsspec.filesystem("memory")
    filesystem.pipe(f"{DIRECTORY}/a@b/points.csv", b"0.5,1.5\n2.5,3.5\n")
    filesystem.pipe(f"{DIRECTORY}/invalid.csv", b"0.5,1.5\n2.5,3.5\n4.5\n")
    yield filesystem
    filesystem.rm(DIRECTORY, recursive=True)


def test_store_and_messages_have_no_credentials(tmp_path, filesystem):
    store = convert(f"{DIRECTORY}/a@b", tmp_path / "store")
    storage, path = open_storage(f"{DIRECTORY}/a@b/points.csv")
    assert len(store) == 2
    assert storage.format_name(path) == "memory:///host/a@b/points.csv"
    assert "hunter2" not in repr(read_file_tree(tmp_path))
    with pytest.raises(InputError, match=r"host/invalid\.csv") as caught:
        convert(f"{DIRECTORY}/invalid.csv", tmp_path / "invalid")
    assert "hunter2" not in str(caught.value)


def test_driver_errors_have_no_credentials():
    storage, path = open_storage(f"{DIRECTORY}/missing.npy")
    with pytest.raises(InputError, match=r"host/missing\.npy") as caught:
        storage.read_range(path, 0, 1)
    read_error = storage.make_read_error("name", OSError(path))
    assert "hunter2" not in f"{caught.value!r} {read_error!r} {storage!r}"
