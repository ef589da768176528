"""The files of cluster_configs/. Every cluster here runs on loopback."""

import importlib
import importlib.metadata
import os
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import jsonschema
import numpy as np
import psutil
import pytest
import yaml
from distributed import Client
from support import clusters, oracles

from lakm_scale import LearningAugmentedKMeans, convert, load_model
from lakm_scale.execution.executors.tls_errors import isolate_tls_errors

pytestmark = pytest.mark.slow
CONFIGS = Path(__file__).parents[1] / "cluster_configs"
CRD = "dask_kubernetes/operator/deployment/helm/dask-kubernetes-operator/crds/daskjob.yaml"


@pytest.fixture(autouse=True)
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DASK_CONFIG", str(tmp_path / "dask"))  # Dask's extensions write their defaults there
    monkeypatch.setattr("dask.config.PATH", str(tmp_path / "dask"))
    monkeypatch.syspath_prepend(CONFIGS)
    return importlib.import_module("launch")


@pytest.fixture
def expected_model(small_partitions):
    points, predicted, _ = oracles.make_blobs(20_000, 8, 4, "float32")
    store = convert(points, "points.zarr", labels=predicted)
    assert len(store.segments) > 8
    return LearningAugmentedKMeans(random_state=0).fit(store)


def assert_saved_model_equals(expected):
    model = load_model("model")
    np.testing.assert_array_equal(model.cluster_centers_, expected.cluster_centers_)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    assert model.inertia_ == expected.inertia_


def write_edited_config(name, old="", new=""):
    text = (CONFIGS / name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new).replace("scheduler_host: null", "scheduler_host: 127.0.0.1"))
    return name


def get_listening_addresses(pid):
    root = psutil.Process(pid)
    processes = [root, *root.children(recursive=True)]
    return {
        connection.laddr
        for process in processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }


def assert_connection_requires_key(address):
    """Neither plain TCP nor TLS with another key can connect."""
    from launch import create_tls_key

    with create_tls_key(".") as other_key:
        for scheme, security in (("tcp", None), ("tls", other_key)):
            with pytest.raises(OSError):
                Client(f"{scheme}://{address.partition('://')[2]}", security=security, timeout=1)


def test_workstation_readme_command_saves_the_expected_model(expected_model):
    (line,) = re.findall(r"^python .*workstation.yaml .*", (CONFIGS / "README.md").read_text(), re.MULTILINE)
    arguments = [word.replace("cluster_configs", str(CONFIGS)) for word in shlex.split(line)[1:]]
    subprocess.run([sys.executable, *arguments], check=True, timeout=300)
    assert_saved_model_equals(expected_model)
    assert not list(Path().glob("lakm-*"))  # neither the key nor scratch files


def test_workstation_listens_on_loopback_with_tls(launch):
    before = get_listening_addresses(os.getpid())
    with launch.open_cluster(CONFIGS / "workstation.yaml") as (cluster, _):
        assert {address.ip for address in get_listening_addresses(os.getpid()) - before} == {"127.0.0.1"}
        workers = cluster.scheduler.workers.values()
        addresses = [
            cluster.scheduler_address,
            *(address for worker in workers for address in (worker.address, worker.nanny)),
        ]
        assert len(addresses) == 5
        assert all(address.startswith("tls://") for address in addresses)
        assert Path(cluster.security.tls_client_key).parent.stat().st_mode & 0o077 == 0
        assert_connection_requires_key(cluster.scheduler_address)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("workstation.yaml", "threads:", "thread:", "'thread'"),
        ("workstation.yaml", "kind: workstation", "kind: laptop", "kind must be"),
        ("workstation.yaml", "scratch_dir: .", "scratch_dir: absent", "absent is not a directory"),
        ("ssh.yaml", "ssh_options:", "ssh_option:", "'ssh_option'"),
        ("ssh.yaml", "  - node1\n  - node2", "  node1", "hosts must be a list"),
        ("slurm.yaml", "jobs:", "n_jobs:", "'n_jobs'"),
        ("slurm.yaml", "walltime:", "wall_time:", "'wall_time'"),
        ("slurm.yaml", '"02:00:00"', "12:00:00", "walltime must be in quotes"),
    ],
)
def test_invalid_config_is_rejected_before_startup(launch, name, old, new, message):
    with pytest.raises(launch.ConfigError, match=message), launch.open_cluster(write_edited_config(name, old, new)):
        pass
    assert not list(Path().glob("lakm-*"))


def connect_over_tls(stack, key):
    """Return the non-blocking server side and the client side of a new connection on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        client_context = key.get_connection_args("client")["ssl_context"]
        client_side = pool.submit(client_context.wrap_socket, socket.create_connection(listener.getsockname()))
        server_context = key.get_listen_args("scheduler")["ssl_context"]
        server_side = stack.enter_context(server_context.wrap_socket(listener.accept()[0], server_side=True))
    server_side.setblocking(False)
    return server_side, stack.enter_context(client_side.result())


def test_failed_tls_write_leaves_other_connections_open(launch):
    isolate_tls_errors()
    with ExitStack() as stack:
        key = stack.enter_context(launch.create_tls_key("."))
        broken, broken_peer = connect_over_tls(stack, key)
        healthy, _ = connect_over_tls(stack, key)
        broken_peer.close()
        with pytest.raises(ConnectionError):
            clusters.wait_until(lambda: not broken.send(b"x"))
        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv(1)


def test_ssh_config_is_valid(launch):
    config = launch.read_config(CONFIGS / "ssh.yaml")
    assert config.start_cluster is launch.start_ssh_cluster
    assert config.options["hosts"] == ["node1", "node2"]


def test_slurm_job_script_has_valid_directives_and_worker_flags(launch):
    from distributed.cli.dask_worker import main as dask_worker

    options = launch.read_config(write_edited_config("slurm.yaml")).options
    with (
        launch.create_tls_key(".") as key,
        launch.create_slurm_cluster(key, options["job"], options["scheduler_host"]) as cluster,
    ):
        script = cluster.job_script()
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        arguments = shlex.split(script.strip().splitlines()[-1])
        assert arguments[:3] == [sys.executable, "-m", "distributed.cli.dask_worker"]
        worker_options = dask_worker.make_context(
            "worker", arguments[3:]
        ).params  # rejects an unknown flag or a missing file
        assert worker_options["scheduler"] == cluster.scheduler_address
        assert worker_options["scheduler"].startswith("tls://127.0.0.1:")
        assert worker_options["tls_key"] == os.path.realpath(key.tls_worker_key)
    assert (worker_options["n_workers"], worker_options["nthreads"], worker_options["dashboard_address"]) == (
        "2",
        4,
        "127.0.0.1:0",
    )
    directives = set(re.findall(r"^#SBATCH (.*)", script, re.MULTILINE))
    assert directives >= {"-J lakm", "-n 1", "--cpus-per-task=8", "--mem=10G", "-t 02:00:00"}
    assert "PRIVATE KEY" not in script


def make_strict_schema(schema):
    """Reject unknown keys, which Kubernetes drops silently, and translate its int-or-string format."""
    if schema.get("format") == "int-or-string":
        return {"type": ["integer", "string"]}
    schema = schema | {
        key: make_strict_schema(schema[key]) for key in ("items", "additionalProperties") if key in schema
    }
    if "properties" in schema:
        schema |= {"properties": {key: make_strict_schema(child) for key, child in schema["properties"].items()}}
        schema.setdefault("additionalProperties", False)
    return schema


def test_kubernetes_job_matches_the_operator_schema():
    crd = yaml.safe_load(importlib.metadata.distribution("dask-kubernetes").locate_file(CRD).read_text())["spec"]
    (version,) = crd["versions"]
    validator = jsonschema.Draft4Validator(
        make_strict_schema(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    )
    job = yaml.safe_load((CONFIGS / "kubernetes.yaml").read_text())
    validator.validate(job.pop("spec"))
    kind = {"apiVersion": f"{crd['group']}/{version['name']}", "kind": crd["names"]["kind"]}
    assert job == kind | {"metadata": {"name": "lakm"}}
    for old, new in (("replicas:", "replica:"), ("readOnly:", "readonly:"), ('value: "True"', "value: True")):
        assert not validator.is_valid(
            yaml.safe_load(Path(write_edited_config("kubernetes.yaml", old, new)).read_text())["spec"]
        )


def test_kubernetes_commands_run_as_separate_processes(launch, expected_model):
    """`dask scheduler`, two of `dask worker` and `lakm fit`, with the arguments and variables of their containers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ExitStack() as stack:
        key = stack.enter_context(launch.create_tls_key(os.getcwd()))
        replacements = {"lakm-scheduler": "127.0.0.1", "8786": str(port), "/data": os.getcwd()}
        replacements["/tls/"] = f"{os.path.dirname(key.tls_ca_file)}/"
        text = re.sub(
            "|".join(replacements), lambda match: replacements[match[0]], (CONFIGS / "kubernetes.yaml").read_text()
        )
        spec = yaml.safe_load(text)["spec"]
        job = spec["job"]["spec"]
        cluster = spec["cluster"]["spec"]

        def start_container(container, *extra_arguments, **variables):
            variables |= {entry["name"]: entry.get("value", "127.0.0.1") for entry in container["env"]}
            program, *arguments = (
                re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], arg) for arg in container["args"]
            )
            module = {"dask": "dask", "lakm": "lakm_scale"}[program]
            process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments, *extra_arguments], env=os.environ | variables
            )
            stack.enter_context(process)
            stack.callback(process.send_signal, signal.SIGINT)
            return process

        # As pods do, all start at once.
        scheduler = start_container(*cluster["scheduler"]["spec"]["containers"])
        workers = [start_container(*cluster["worker"]["spec"]["containers"], DASK_WORKER_NAME=name) for name in "ab"]
        assert start_container(*job["containers"], "--seed=0").wait() == 0
        address = f"tls://127.0.0.1:{port}"
        with Client(address, security=key, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
            assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0
        daemons = [scheduler, *workers]
        assert {listener.ip for daemon in daemons for listener in get_listening_addresses(daemon.pid)} == {"127.0.0.1"}
        assert_connection_requires_key(address)
    assert_saved_model_equals(expected_model)
