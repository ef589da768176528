"""Conversions that are killed, interrupted, out of disk space or concurrent."""

import json
import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from support.stores import assert_store_contains, encode_bin, read_file_tree

from lakm_scale import InputError, StoreError, convert, discard, open_store
from lakm_scale.io.locations import delete_recursively
from lakm_scale.io.storage.object_store import ObjectPath

RNG = np.random.default_rng(0)
POINTS = RNG.integers(256, size=(6000, 16), dtype=np.uint8)
LABELS = RNG.integers(5, size=6000)
# Imports once, and forks a conversion for each line. Each signals itself at its n-th file system change or S3 request.
FORK_SERVER_SCRIPT = """
import itertools, json, os, sys
import numpy as np
from lakm_scale import convert
from lakm_scale.io.transactions import lease as leases
import s3fs

convert(np.zeros((9, 16), np.uint8), sys.argv[1], labels=np.arange(9))
for line in sys.stdin:
    arguments, options, signal_step, signal_number, leases.LEASE_SECONDS = json.loads(line)
    if not (child := os.fork()):
        steps = itertools.count()

        def count_step():
            if next(steps) == signal_step:
                os.kill(os.getpid(), signal_number)

        async def call(*arguments, call=s3fs.S3FileSystem._call_s3, **options):
            count_step()
            return await call(*arguments, **options)

        s3fs.S3FileSystem._call_s3, s3fs.S3FileSystem.call_s3 = call, s3fs.core.sync_wrapper(call)
        sys.addaudithook(lambda event, _: event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") and count_step())
        try:
            convert(*arguments, **options)
        except BaseException as error:
            print(json.dumps(repr(error)), flush=True)
        else:
            print(next(steps), flush=True)
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        print('"killed"', flush=True)
"""


@pytest.fixture(scope="module")
def convert_in_child(tmp_path_factory):
    command = [sys.executable, "-c", FORK_SERVER_SCRIPT, str(tmp_path_factory.mktemp("warm") / "store")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run_conversion(arguments, options, signal_step=None, signal_number=signal.SIGKILL, lease_seconds=1):
            print(
                json.dumps([arguments, options, signal_step, signal_number, lease_seconds]),
                file=process.stdin,
                flush=True,
            )
            return json.loads(process.stdout.readline())

        yield run_conversion


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr("lakm_scale.io.transactions.lease.LEASE_SECONDS", 1)


@pytest.fixture
def conversion_inputs(tmp_path):
    (tmp_path / "base.u8bin").write_bytes(encode_bin(POINTS))
    np.save(tmp_path / "labels.npy", LABELS)
    return str(tmp_path / "base.u8bin"), {"labels": str(tmp_path / "labels.npy"), "memory_limit": 480_000}


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_overwrite_survives_signal_at_random_steps(root, conversion_inputs, convert_in_child, signal_number):
    """A reader of the overwritten store finds the complete old or new one, or briefly, on a disk, none."""
    is_s3 = isinstance(root, ObjectPath)
    source, options = conversion_inputs
    options |= {"overwrite": True, "storage_options": root.filesystem.storage_options if is_s3 else None}
    arguments = [source, str(root / "out")]
    rng = np.random.default_rng(signal_number)
    outcomes = []

    def reset_output():
        discard(root / "out")
        delete_recursively(root / "out")
        convert(source, root / "out", max_rows=10)

    reset_output()
    step_count = convert_in_child(arguments, options)
    expected = read_file_tree(root)
    assert_store_contains(open_store(root / "out"), POINTS, LABELS)
    for signal_step in rng.choice(step_count - 1, 3 if is_s3 else 15, replace=False).tolist():
        reset_output()
        outcomes.append(convert_in_child(arguments, options, signal_step, signal_number))
        if (root / "out").exists() and len(store := open_store(root / "out")) > 10:
            assert_store_contains(store, POINTS, LABELS)
        else:
            if (root / "out").exists():
                assert_store_contains(store, POINTS[:10])
            assert isinstance(convert_in_child(arguments, options), int)
            assert read_file_tree(root) == expected
    assert ("killed" if signal_number == signal.SIGKILL else "KeyboardInterrupt()") in outcomes
    assert all(outcome in ("killed", "KeyboardInterrupt()") or isinstance(outcome, int) for outcome in outcomes)


@pytest.mark.slow
def test_second_writer_is_refused(root, conversion_inputs, convert_in_child):
    source, options = conversion_inputs
    outcomes = []
    options["storage_options"] = root.filesystem.storage_options if isinstance(root, ObjectPath) else None

    def start_second_writer(event):
        if event.rows and not outcomes:
            outcomes.append(
                convert_in_child(
                    [source, str(root / "out")], options | {"overwrite": True, "max_rows": 5}, lease_seconds=30
                )
            )

    assert_store_contains(convert(source, root / "out", **options, progress=start_second_writer), POINTS, LABELS)
    assert "Another process is writing" in outcomes[0]


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def small_disk(tmp_path):
    """A real file system, and a function that sets its size."""
    (disk := tmp_path / "disk").mkdir()
    if sys.platform != "linux" or os.geteuid() or subprocess.call(["mount", "-t", "tmpfs", "tmpfs", disk]):
        pytest.skip("Mounting a tmpfs needs root on Linux.")
    yield disk, lambda size: subprocess.check_call(["mount", "-o", f"remount,size={size}", disk])
    subprocess.check_call(["umount", "--lazy", disk])


@pytest.mark.parametrize("size", [130_000, 200_000, 270_000])
def test_full_disk_is_reported_and_conversion_resumes(conversion_inputs, small_disk, tmp_path, size):
    source, options = conversion_inputs
    disk, resize = small_disk
    resize(size)
    with pytest.raises(InputError, match=rf"no space to write {disk}/.*No space left.*Free some space"):
        convert(source, disk / "out", **options)
    with pytest.raises(StoreError, match="was interrupted"):
        open_store(disk / "out")
    resize(10**7)
    assert read_file_tree(convert(source, disk / "out", **options).path) == read_file_tree(
        convert(source, tmp_path / "a", **options).path
    )


def test_file_size_limit_is_reported_and_old_store_is_kept(conversion_inputs, tmp_path):
    source, options = conversion_inputs
    before = read_file_tree(convert(source, tmp_path / "out", **options).path)
    with pytest.raises(InputError, match=r"no space to write .*points/c\.0\.0"), limit_file_size(20_000):
        convert(source, tmp_path / "out", overwrite=True, memory_limit=480_000)
    assert read_file_tree(tmp_path / "out") == before
