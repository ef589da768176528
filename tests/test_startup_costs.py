"""Work that a small job must not do: importing unused libraries, starting threads and scanning directories."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from lakm_scale import limits
from lakm_scale.execution.job import open_job
from lakm_scale.io import scratch

UNUSED_MODULES = {
    *("dask", "distributed", "fsspec", "h5py", "jinja2", "matplotlib", "pandas", "psutil", "pyarrow", "rich"),
    *("sklearn", "zarr", "lakm_scale.conversion.job", "lakm_scale.experiments", "lakm_scale.plotting"),
}
FIT_SCRIPT = """
import gc, sys
from lakm_scale.cli import main
main("fit x.npy --labels y.npy --out model --scratch-dir .".split(), standalone_mode=False)
assert gc.isenabled() and not gc.get_freeze_count()
print(*sys.modules)
"""


def test_small_fit_command_imports_no_unused_module(tmp_path):
    labels = np.arange(60) % 3
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(60, 3)) + 10 * labels[:, None])
    np.save(tmp_path / "y.npy", labels)
    process = subprocess.run([sys.executable, "-c", FIT_SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    module_names = set(process.stdout.splitlines()[-1].split())
    assert "lakm_scale.pipeline.fitting.fit" in module_names
    assert not module_names & UNUSED_MODULES


def test_jobs_scan_each_scratch_directory_once_per_interval(tmp_path, monkeypatch):
    scanned_directories = []
    monkeypatch.setattr(scratch, "reclaim_scratch", scanned_directories.append)
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    for seconds, directory in [(10.0, tmp_path), (10.9, tmp_path), (11.0, tmp_path), (11.1, other_directory)]:
        monkeypatch.setattr(scratch, "time", SimpleNamespace(monotonic=lambda seconds=seconds: seconds))
        with open_job(scratch_dir=directory):
            pass
    assert scanned_directories == [str(tmp_path), str(tmp_path), str(other_directory)]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"job/cpu.max": "max 100000"}, 8),
        ({"job/cpu.max": "250000 100000"}, 3),
        ({"job/cpu.max": "1600000 100000"}, 8),
        ({"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 8),
        ({"cpuacct,cpu/cpu.cfs_quota_us": "50000", "cpuacct,cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_default_thread_count_respects_cpu_quota(files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"membership": "0::/job"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(limits, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(limits, "_get_core_count", limits._get_core_count.__wrapped__)  # bypasses the cache
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    assert limits.ResourceBudget.from_options().n_jobs == expected
