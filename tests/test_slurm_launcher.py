"""The SLURM launcher, with stand-ins for the Slurm commands that run each job as a process on loopback."""

import importlib
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import dask
import numpy as np
import pytest
import yaml
from distributed import Client
from support import oracles

from lakm_scale import LearningAugmentedKMeans, convert

pytestmark = pytest.mark.slow
# A job's id is its process id. It is in the queue while the file queue/ID exists, and pending while `hold` does.
COMMANDS = {
    "sbatch": """
        [ "$1" = --test-only ] && exit
        script=$(cat "$1")
        setsid bash -c 'while [ -e hold ]; do sleep 0.1; done; eval "$0"' "$script" </dev/null >>log 2>&1 &
        touch "queue/$!"
        echo "Submitted batch job $!"
    """,
    "squeue": "ls queue",
    "scancel": 'rm "queue/$1" && kill -KILL -- "-$1"',
}
JOB = {"cores": 1, "processes": 1, "memory": "2GB", "nanny": False, "worker_extra_args": ["--host", "127.0.0.1"]}


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / "dask"))  # Dask's extensions write their defaults there
    monkeypatch.setattr("dask.config.PATH", str(tmp_path / "dask"))
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "cluster_configs")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    os.mkdir("bin")
    os.mkdir("queue")
    for name, script in COMMANDS.items():
        Path("bin", name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        Path("bin", name).chmod(0o700)
    monkeypatch.setattr(importlib.import_module("launch"), "SLURM_POLL_SECONDS", 0.1)
    yield importlib.import_module("launch")
    for job_id in os.listdir("queue"):
        end_job(job_id)


def end_job(job_id):
    with suppress(ProcessLookupError):
        os.killpg(int(job_id), signal.SIGKILL)
    os.remove(f"queue/{job_id}")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, Path("log").read_text()
        time.sleep(0.05)


def test_fit_outlasts_the_wall_time_of_its_only_job(launch, small_partitions, capsys):
    points, predicted, _ = oracles.make_blobs(20_000, 8, 4, "float32")
    store = convert(points, "points.zarr", labels=predicted)
    expected = LearningAugmentedKMeans(method="mean").fit(store)
    Path("slurm.yaml").write_text(yaml.dump({"kind": "slurm", "scheduler_host": "127.0.0.1", "jobs": 1, "job": JOB}))
    ended_ids = []

    def end_first_job(event):
        if event.rows and not ended_ids:
            ended_ids.extend(os.listdir("queue"))
            end_job(*ended_ids)

    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1s"}),
        launch.open_cluster("slurm.yaml") as (cluster, scratch_dir),
        Client(cluster, set_as_default=False) as client,
    ):
        model = LearningAugmentedKMeans(method="mean", client=client, scratch_dir=scratch_dir, progress=end_first_job)
        np.testing.assert_array_equal(model.fit(store).labels_, expected.labels_)
        assert f"Job {ended_ids[0]} ended" in capsys.readouterr().err

        # The replacement is replaced in turn, but a job that never had a worker is not.
        time.sleep(5 * launch.SLURM_POLL_SECONDS)
        Path("hold").touch()
        end_job(*os.listdir("queue"))
        wait_until(lambda: os.listdir("queue"))
        end_job(*os.listdir("queue"))
        time.sleep(10 * launch.SLURM_POLL_SECONDS)
        assert not os.listdir("queue")
