"""Conversions respect free space and `memory_limit`, and leave no temporary files behind."""

import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import zarr
from support.stores import assert_store_contains, read_file_tree

from lakm_scale import InputError, append, convert
from lakm_scale.conversion.job import ConversionJob
from lakm_scale.io.processes import get_current_process
from lakm_scale.io.scratch import ScratchSpace, reclaim_scratch

POINTS = np.random.default_rng(0).integers(256, size=(6000, 16), dtype=np.uint8)
STORE_BYTES = 6000 * (16 + 4)
UNUSED_PID = 2**22 + 1  # above the largest that Linux and macOS assign


def set_free_bytes(monkeypatch, free_bytes):
    usage = shutil.disk_usage(".")._replace(free=free_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


@pytest.mark.parametrize("function", [convert, append])
def test_sparse_array_is_refused_before_tasks_are_built(tmp_path, monkeypatch, function):
    zarr.create_array(tmp_path / "sparse.zarr", shape=(10**12, 16), chunks=(10**6, 16), dtype="u1")
    if function is append:
        convert(POINTS, tmp_path / "store")
    before = read_file_tree(tmp_path)
    monkeypatch.setattr(ConversionJob, "plan_tasks", None)
    with pytest.raises(InputError, match=r"needs 18.19 TiB .* free"):
        function(tmp_path / "sparse.zarr", tmp_path / "store", missing_chunks="fill")
    assert read_file_tree(tmp_path) == before


def test_space_check_counts_and_keeps_resumed_work(tmp_path, monkeypatch):
    def interrupt(event):
        if event.rows >= 3000:
            raise KeyboardInterrupt

    source = tmp_path / "points.npy"
    np.save(source, POINTS)
    options = {"memory_limit": 480_000, "n_jobs": 1}
    set_free_bytes(monkeypatch, STORE_BYTES - 1)
    with pytest.raises(InputError, match="needs"):
        convert(source, tmp_path / "store", **options)
    set_free_bytes(monkeypatch, STORE_BYTES)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "store", progress=interrupt, **options)
    set_free_bytes(monkeypatch, STORE_BYTES // 4)
    with pytest.raises(InputError, match="needs"):
        convert(source, tmp_path / "store", **options)
    set_free_bytes(monkeypatch, STORE_BYTES // 2)
    assert_store_contains(convert(source, tmp_path / "store", **options), POINTS)


@pytest.mark.parametrize("kind", ["frame", "csv", "parquet", "store", "label column", "label array"])
def test_segments_of_long_text_fit_the_memory_limit(tmp_path, kind):
    rows = pd.DataFrame({"text": [f"{index % 7:x>2000}" for index in range(600)], "x": 0.5})
    source = rows
    options = {"id_column": "text"}
    if kind in ("csv", "parquet"):
        source = tmp_path / f"rows.{kind}"
        getattr(rows, f"to_{kind}")(source, index=False)
    elif kind == "store":
        source = convert(rows, tmp_path / "source", **options)
        options = {}
    elif kind == "label column":
        options = {"label_column": "text"}
    elif kind == "label array":
        source = rows[["x"]].to_numpy()
        options = {"labels": rows["text"].to_numpy(object)}
    store = convert(source, tmp_path / "store", memory_limit=4_000_000, **options)
    assert len(store) == 600
    assert max(segment.entry.n_rows for segment in store.segments) * 2000 <= 4_000_000 // 8


def test_only_abandoned_scratch_directories_are_reclaimed(tmp_path):
    current = get_current_process()
    live = ScratchSpace(tmp_path)
    live_path = live.spill_array(POINTS).path
    container = current._replace(namespace="0" * 8)
    locked = ScratchSpace(tmp_path)
    locked_path = tmp_path / f"lakm-{container}-locked"
    os.rename(os.path.dirname(locked.make_path("file")), locked_path)
    os.utime(locked_path, (0, 0))
    cases = {  # name: (modification time, is kept)
        f"lakm-{current._replace(pid=UNUSED_PID)}-killed": (time.time(), False),
        f"lakm-{container}-killed": (0, False),
        f"lakm-{container}-starting": (time.time(), True),
        f"lakm-{current._replace(boot='0' * 8)}-rebooted": (0, False),
        f"lakm-{current._replace(boot='0' * 8)}-clone": (time.time(), True),
        f"lakm-{current._replace(host='0' * 8, boot='0' * 8, pid=UNUSED_PID)}-remote": (0, True),
        f"lakm-fit-{'0' * 32}": (0, True),
    }
    for name, (modified, _) in cases.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").touch()
        os.utime(tmp_path / name, (modified, modified))
    reclaim_scratch(str(tmp_path))
    assert {name for name in cases if (tmp_path / name).exists()} == {
        name for name, (_, is_kept) in cases.items() if is_kept
    }
    assert os.path.exists(live_path) and locked_path.exists()


SIGNALED_COMMAND = """
import os, sys
from lakm_scale.cli import main
from lakm_scale.conversion import scratch_store

def send_signal(*arguments):
    assert os.listdir(os.environ["TMPDIR"])
    os.kill(os.getpid(), int(sys.argv[1]))

scratch_store.build_manifest = send_signal
main(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_signaled_command_leaves_no_copy_of_its_input(tmp_path, monkeypatch, signal_number):
    from lakm_scale import LearningAugmentedKMeans

    temporary = tmp_path / "tmp"
    temporary.mkdir()
    points = POINTS / 7
    np.savetxt(tmp_path / "points.csv", points, "%.3f", ",")
    LearningAugmentedKMeans(2).fit(points[:50]).save(tmp_path / "model")
    command = [sys.executable, "-c", SIGNALED_COMMAND, str(int(signal_number)), "predict", "model", "points.csv"]
    environment = os.environ | {"TMPDIR": str(temporary)}
    result = subprocess.run([*command, "--out", "labels.zarr"], cwd=tmp_path, env=environment, capture_output=True)
    if signal_number == signal.SIGTERM:
        assert result.returncode == 143, result.stderr
    else:
        assert result.returncode == -signal.SIGKILL and read_file_tree(temporary), result.stderr
        monkeypatch.setattr("tempfile.tempdir", str(temporary))
        convert(POINTS, tmp_path / "store")
    assert not os.listdir(temporary)
