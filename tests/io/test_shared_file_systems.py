"""Jobs work on file systems that lack flock, mmap or a directory's fsync, and that other programs also touch."""

import errno
import mmap
import os
import stat
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.stores import assert_store_contains

from lakm_scale import InputError, LearningAugmentedKMeans, convert, load_model
from lakm_scale.io import scratch
from lakm_scale.io.atomic_output import open_output_transaction
from lakm_scale.io.locations import list_names
from lakm_scale.io.mounts import is_memory_backed
from lakm_scale.io.storage.local import LOCAL_STORAGE
from lakm_scale.io.transactions import lease

POINTS = np.random.default_rng(0).random((6000, 8))
LABELS = np.arange(6000) % 3
SMALL_BUDGET = {"memory_limit": 1_500_000, "n_jobs": 1}
TMPFS = Path("/dev/shm")


@pytest.fixture
def source(tmp_path):
    np.save(tmp_path / "points.npy", POINTS)
    return tmp_path / "points.npy"


def make_failing_call(code):
    def raise_error(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return raise_error


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_lock_of_a_dead_writer_on_another_node_expires_without_flock(tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", make_failing_call(code))
    monkeypatch.setattr(lease, "RENEWALS_PER_LEASE", 600)
    staging_directory = tmp_path / ".store.partial"
    with open_output_transaction(tmp_path / "store", "store") as transaction:
        assert transaction.lock_path.exists()
        with pytest.raises(InputError, match="Another process is writing"):
            convert(POINTS, tmp_path / "store")
    staging_directory.mkdir()
    (staging_directory / "lock").write_text("12345\nother-node\n")
    owner_file = staging_directory / f"owner-{'0' * 8}.{'0' * 8}.{'0' * 8}.12345-{'0' * 32}"
    owner_file.touch()
    os.utime(owner_file, (0, 0))
    assert_store_contains(convert(POINTS, tmp_path / "store"), POINTS)
    assert os.listdir(tmp_path) == ["store"]


def test_files_are_read_where_they_cannot_be_mapped(source, tmp_path, monkeypatch):
    model = LearningAugmentedKMeans(method="mean")
    expected = model.fit(source, LABELS).labels_[:]
    map_file = mmap.mmap
    refuse = make_failing_call(errno.ENODEV)
    monkeypatch.setattr(mmap, "mmap", lambda fd, *args, **kwargs: (map_file if fd < 0 else refuse)(fd, *args, **kwargs))
    store = convert(source, tmp_path / "store", labels=LABELS)
    assert_store_contains(store, POINTS, LABELS)
    for arguments in ((store,), (source, LABELS)):
        np.testing.assert_array_equal(model.fit(*arguments).labels_[:], expected)


@pytest.mark.parametrize(
    ("is_affected", "code", "is_tolerated"),
    [(stat.S_ISDIR, errno.EINVAL, True), (stat.S_ISDIR, errno.EIO, False), (stat.S_ISREG, errno.EINVAL, False)],
)
def test_only_an_unsupported_directory_fsync_is_tolerated(tmp_path, monkeypatch, is_affected, code, is_tolerated):
    refuse = make_failing_call(code)
    monkeypatch.setattr(os, "fsync", lambda descriptor: is_affected(os.fstat(descriptor).st_mode) and refuse())
    if is_tolerated:
        assert_store_contains(convert(POINTS, tmp_path / "store"), POINTS)
    else:
        with pytest.raises(OSError, match=os.strerror(code)):
            convert(POINTS, tmp_path / "store")
        assert not (tmp_path / "store").exists()


def test_chmod_and_hard_link_neither_fail_nor_restart_a_job(source, tmp_path, caplog):
    def interrupt(event):
        if event.rows:
            raise KeyboardInterrupt

    def change_metadata(event=None):
        source.chmod(0o640)
        os.link(source, tmp_path / f"link-{source.stat().st_nlink}")

    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "store", progress=interrupt, **SMALL_BUDGET)
    change_metadata()
    assert_store_contains(convert(source, tmp_path / "store", progress=change_metadata, **SMALL_BUDGET), POINTS)
    assert "Continuing" in caplog.text and source.stat().st_nlink > 2


@pytest.mark.parametrize(("size", "offset"), [(2**16, 40_000), (2**20, 0), (2**20, 2**20 - 1)])
def test_rewrite_that_restores_the_modification_time_is_detected(tmp_path, size, offset):
    path = tmp_path / "file"
    path.write_bytes(bytes(size))
    status = path.stat()
    version = LOCAL_STORAGE.read_version(str(path), False)
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"x", offset)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert LOCAL_STORAGE.read_version(str(path), False) != version


def test_desktop_metadata_does_not_block_an_overwrite(tmp_path):
    model = LearningAugmentedKMeans(method="mean").fit(POINTS, LABELS)
    for overwrite in (False, True):  # first an otherwise empty directory, then an output
        for output in ("store", "model"):
            (tmp_path / output).mkdir(exist_ok=True)
            for directory, _, _ in os.walk(tmp_path / output):
                Path(directory, ".DS_Store").touch()
                Path(directory, "._zarr.json").touch()
        assert_store_contains(convert(POINTS, tmp_path / "store", overwrite=overwrite), POINTS)
        model.save(tmp_path / "model", overwrite=overwrite)
    np.testing.assert_array_equal(load_model(tmp_path / "model").cluster_centers_, model.cluster_centers_)
    (tmp_path / "store/.notes").touch()
    with pytest.raises(InputError, match="is not just a store"):
        convert(POINTS, tmp_path / "store", overwrite=True)


@pytest.mark.skipif(not os.access(TMPFS, os.W_OK), reason="There is no writable /dev/shm.")
def test_default_scratch_directory_is_not_on_tmpfs(source, tmp_path, monkeypatch):
    if is_memory_backed(tmp_path):
        pytest.skip("The test's own directory is on tmpfs.")
    disk = tmp_path / "disk"
    disk.mkdir()
    monkeypatch.delenv("LAKM_SCRATCH_DIR", raising=False)
    monkeypatch.setattr(scratch, "_DISK_DIRECTORIES", (str(tmp_path / "missing"), str(TMPFS), str(disk)))
    with tempfile.TemporaryDirectory(dir=TMPFS) as memory_directory:
        monkeypatch.setattr(tempfile, "tempdir", memory_directory)
        model = LearningAugmentedKMeans(method="mean")
        assert model.plan(source, LABELS)["scratch_dir"] == str(disk)
        model.fit(source, LABELS)
        assert list_names(disk) and not os.listdir(memory_directory)
        monkeypatch.setenv("LAKM_SCRATCH_DIR", memory_directory)
        assert model.plan(source, LABELS)["scratch_dir"] == memory_directory
