"""Start the cluster that a YAML file describes, run one `lakm` command on it, and stop it.

    python cluster_configs/launch.py cluster_configs/workstation.yaml fit points.zarr --out model

Anyone who can connect to a Dask port can run code as you, and on loopback that includes this machine's other users.
Every port therefore accepts only TLS connections that use a key generated for this run and deleted when it ends.
"""

import inspect
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import dask
import yaml
from distributed import LocalCluster, Security

from lakm_scale.execution.executors.tls_errors import isolate_tls_errors

LOOPBACK_ADDRESS = "127.0.0.1:0"  # for Dask's web servers, which cannot be turned off and have no login
NO_DASHBOARD_FLAGS = ["--no-dashboard", "--dashboard-address", LOOPBACK_ADDRESS]
SSH_TIMEOUT_SECONDS = 120  # for the workers of all SSH hosts to connect
SSH_POLL_SECONDS = 1
SLURM_POLL_SECONDS = 10  # each poll runs squeue, which loads the shared Slurm controller
SIGNAL_EXIT_BASE = 128  # a shell reports termination by signal N as the exit status 128 + N


class ConfigError(Exception):
    """The cluster cannot start as described."""


class ClusterConfig(NamedTuple):
    """The contents of a YAML file."""

    start_cluster: Callable[..., AbstractContextManager[Any]]  # takes a `Security`, and `options` as keywords
    scratch_dir: str
    options: dict[str, Any]


@contextmanager
def start_workstation_cluster(security: Security, *, workers: int, threads: int, memory: str) -> Iterator[Any]:
    """Run `workers` processes on this machine, each with `threads` threads and the memory limit `memory`."""
    with LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        memory_limit=memory,
        worker_dashboard_address=LOOPBACK_ADDRESS,
        security=security,
        **_make_scheduler_options("127.0.0.1"),
    ) as cluster:
        yield cluster


@contextmanager
def start_ssh_cluster(
    security: Security,
    *,
    hosts: list[str],
    threads: int,
    memory: str,
    scheduler_host: str | None = None,
    ssh_options: list[str] | None = None,
    python: str | None = None,
) -> Iterator[Any]:
    """Run the scheduler on this machine, and one worker on each of `hosts` through SSH."""
    if not hosts or not isinstance(hosts, list):
        raise ConfigError(f"hosts must be a list such as [node1, node2], got {hosts!r}.")
    with (
        ExitStack() as sessions,
        LocalCluster(n_workers=0, **_make_scheduler_options(scheduler_host), security=security) as cluster,
    ):
        worker_command = ["env", "DASK_LOGGING__DISTRIBUTED=warning", python or sys.executable, "-m", "dask", "worker"]
        worker_command += [cluster.scheduler_address, "--nthreads", str(threads), "--memory-limit", str(memory)]
        worker_command += ["--tls-ca-file", security.tls_ca_file, "--tls-cert", security.tls_worker_cert]
        worker_command += ["--tls-key", security.tls_worker_key, *NO_DASHBOARD_FLAGS]
        # With a terminal (-tt), the host terminates the worker as soon as the SSH session ends.
        ssh_command = ["ssh", "-tt", "-o", "BatchMode=yes", "-o", "LogLevel=ERROR", *map(str, ssh_options or ()), "--"]
        processes = []
        for host in hosts:
            command = [*ssh_command, host, shlex.join(worker_command)]
            processes.append(
                sessions.enter_context(_open_process(command, stdin=subprocess.DEVNULL, stdout=sys.stderr))
            )
        deadline = time.monotonic() + SSH_TIMEOUT_SECONDS
        while not _wait_for_workers(cluster, len(hosts), SSH_POLL_SECONDS):
            for host, process in zip(hosts, processes, strict=True):
                if process.poll() is not None:
                    raise ConfigError(f"The worker on {host} did not start. See its output above.")
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Not every host connected to {cluster.scheduler_address} within {SSH_TIMEOUT_SECONDS} s. "
                    "Check scheduler_host."
                )
        yield cluster


@contextmanager
def start_slurm_cluster(
    security: Security, *, jobs: int, job: dict[str, Any], scheduler_host: str | None = None
) -> Iterator[Any]:
    """Run the scheduler on this machine, and keep `jobs` Slurm jobs with the dask-jobqueue settings `job` queued."""
    with create_slurm_cluster(security, job, scheduler_host) as cluster:
        if subprocess.run(["sbatch", "--test-only"], input=cluster.job_script(), text=True).returncode:
            raise ConfigError("sbatch rejected the job. See its output above.")
        cluster.scale(jobs=jobs)
        print(f"Waiting for the first of {jobs} jobs; the others join as they start.", file=sys.stderr)
        while not _wait_for_workers(cluster, 1, SLURM_POLL_SECONDS):
            submitted = [worker.job_id for worker in cluster.workers.values()]
            queued_ids = _list_queued_jobs()
            if submitted and queued_ids is not None and queued_ids.isdisjoint(submitted):
                raise ConfigError("Every job ended before its worker connected. See the job logs.")
        stop_event = threading.Event()
        monitor = threading.Thread(target=_replace_ended_jobs, args=(cluster, stop_event))
        monitor.start()
        try:
            yield cluster
        finally:
            stop_event.set()
            monitor.join()


def _list_queued_jobs() -> set[str] | None:
    """Return the ids of this user's pending and running jobs, or None if the controller does not answer."""
    queue = subprocess.run(["squeue", "--me", "--noheader", "--format=%i"], stdout=subprocess.PIPE, text=True)
    return None if queue.returncode else set(queue.stdout.split())


def _replace_ended_jobs(cluster: Any, stop_event: threading.Event) -> None:
    """Submit a job for each one that leaves the queue, as at its wall time, until `stop_event` is set.

    A job whose workers never connected is not replaced, because its replacement would fail in the same way.
    """
    job_ids: dict[str, str] = {}  # by Dask's name, for the jobs that have had a worker

    async def record_connected_jobs() -> None:
        worker_names = {str(worker.name) for worker in cluster.scheduler.workers.values()}
        names = worker_names | {name.rpartition("-")[0] for name in worker_names}  # a job's processes get suffixes
        job_ids.update({name: job.job_id for name, job in cluster.workers.items() if name in names})

    async def replace_jobs(names: list[str]) -> None:
        # Each replacement gets a new name: Dask cancels a job that has the name of a worker it lost recently.
        for _ in names:
            cluster.worker_spec.update(cluster.new_worker_spec())
        for name in names:
            del cluster.worker_spec[name]
            cluster.workers.pop(name, None)
        cluster.scale(jobs=len(cluster.worker_spec))

    while True:
        cluster.sync(record_connected_jobs)
        if stop_event.wait(SLURM_POLL_SECONDS):
            return
        queued_ids = _list_queued_jobs()
        ended_names = [name for name, job_id in job_ids.items() if queued_ids is not None and job_id not in queued_ids]
        for name in ended_names:
            print(f"Job {job_ids.pop(name)} ended. Submitting a replacement.", file=sys.stderr)
        if ended_names:
            cluster.sync(replace_jobs, ended_names)


def create_slurm_cluster(security: Security, job: dict[str, Any], scheduler_host: str | None) -> Any:
    """Validate `job`, and return a `SLURMCluster` that has not submitted any jobs."""
    from dask_jobqueue.core import Job
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob

    known_keys = {*inspect.signature(Job).parameters, *inspect.signature(SLURMJob).parameters}
    unknown_keys = sorted(job.keys() - (known_keys - {"scheduler", "security", "protocol"}))
    if unknown_keys:
        raise ConfigError(f"job cannot have the key {unknown_keys[0]!r}.")
    if not isinstance(job.get("walltime", ""), str):
        raise ConfigError(f'walltime must be in quotes, as in "02:00:00"; YAML read it as {job["walltime"]}.')
    job = job | {"worker_extra_args": [*job.get("worker_extra_args", ()), *NO_DASHBOARD_FLAGS]}
    return SLURMCluster(**job, scheduler_options=_make_scheduler_options(scheduler_host), security=security)


CLUSTER_KINDS = {"workstation": start_workstation_cluster, "ssh": start_ssh_cluster, "slurm": start_slurm_cluster}


def _make_scheduler_options(host: str | None) -> dict[str, Any]:
    return {"host": host or socket.gethostname(), "protocol": "tls://", "dashboard_address": LOOPBACK_ADDRESS}


def _wait_for_workers(cluster: Any, n_workers: int, timeout_seconds: float) -> bool:
    """Return whether `n_workers` workers connected within the timeout."""
    with suppress(TimeoutError):
        cluster.wait_for_workers(n_workers, timeout=timeout_seconds)
        return True
    return False


@contextmanager
def _open_process(command: list[str], **options: Any) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextmanager
def create_tls_key(parent_directory: str) -> Iterator[Security]:
    """Create the TLS key and certificate for all processes of a cluster, in a directory only this user can read."""
    with tempfile.TemporaryDirectory(prefix="lakm-key-", dir=parent_directory) as directory:
        key = f"{directory}/tls.key"
        certificate = f"{directory}/tls.crt"
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "365", "-subj", "/CN=lakm"]
        subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        files = {f"tls_{role}_key": key for role in ("client", "scheduler", "worker")}
        files |= {f"tls_{role}_cert": certificate for role in ("client", "scheduler", "worker")}
        yield Security(require_encryption=True, tls_ca_file=certificate, **files)


def read_config(path: str | Path) -> ClusterConfig:
    """Parse and validate a YAML file. Raises `ConfigError`."""
    try:
        with open(path, "rb") as file:
            options = yaml.safe_load(file)
        if not isinstance(options, dict) or options.get("kind") not in CLUSTER_KINDS:
            raise ConfigError(f"kind must be one of {', '.join(CLUSTER_KINDS)}.")
        start_cluster = CLUSTER_KINDS[options.pop("kind")]
        scratch_dir = os.path.abspath(os.path.expanduser(options.pop("scratch_dir", ".")))
        signature = inspect.signature(start_cluster)
        signature.bind_partial(None, **options)  # report a misspelled key rather than the missing one it causes
        signature.bind(None, **options)
    except (OSError, TypeError, yaml.YAMLError) as error:
        raise ConfigError(str(error)) from None
    if not os.path.isdir(scratch_dir):
        raise ConfigError(f"scratch_dir {scratch_dir} is not a directory. Create it, or choose another.")
    return ClusterConfig(start_cluster, scratch_dir, options)


@contextmanager
def open_cluster(path: str | Path) -> Iterator[tuple[Any, str]]:
    """Yield the running Dask cluster, which `distributed.Client` takes, and its scratch directory."""
    config = read_config(path)
    isolate_tls_errors()  # the scheduler runs in this process
    with (
        dask.config.set({"distributed.scheduler.http.routes": []}),
        create_tls_key(config.scratch_dir) as security,
        config.start_cluster(security, **config.options) as cluster,
    ):
        yield cluster, config.scratch_dir


def run_command(path: str, arguments: list[str]) -> int:
    """Run `lakm` with `arguments` on the cluster that `path` describes, and return its exit status."""
    with open_cluster(path) as (cluster, scratch_dir):
        environment = {
            "TMPDIR": scratch_dir,
            "LAKM_SCRATCH_DIR": scratch_dir,  # the default of --scratch-dir
            "DASK_DISTRIBUTED__COMM__TLS__CA_FILE": cluster.security.tls_ca_file,
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT": cluster.security.tls_client_cert,
            "DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY": cluster.security.tls_client_key,
        }
        command = [sys.executable, "-m", "lakm_scale", *arguments, "--scheduler", cluster.scheduler_address]
        with _open_process(command, env=os.environ | environment) as process:
            return process.wait()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # so that jobs are cancelled and the key is deleted
        signal.signal(signal_number, lambda number, _: sys.exit(SIGNAL_EXIT_BASE + number))
    try:
        sys.exit(run_command(sys.argv[1], sys.argv[2:]))
    except (ConfigError, FileNotFoundError, ModuleNotFoundError) as error:  # or a missing program or package
        sys.exit(f"Error: {sys.argv[1]}: {error}")
    except KeyboardInterrupt:
        sys.exit(SIGNAL_EXIT_BASE + signal.SIGINT)
