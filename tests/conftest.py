"""Fixtures for all tests: a Dask cluster, an S3 server, and small partitions."""

import copy
import os
import shutil
import socket
import uuid
from contextlib import ExitStack, closing

import dask
import pytest
from hypothesis import settings
from support import emulators, s3

from lakm_scale.chunking import get_chunking, use_chunking

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# By default, a LocalCluster closes a nanny permanently if it is restarting a worker 15 s after an earlier one was lost.
dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})


def pytest_configure(config):
    """Point the default storage endpoints at a loopback port that this process binds and that refuses connections."""
    unlistening_socket = socket.socket()
    config.add_cleanup(unlistening_socket.close)
    unlistening_socket.bind(("127.0.0.1", 0))
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", *emulators.ENVIRONMENT_PREFIXES))]:
        del os.environ[name]
    os.environ.update(s3.ENVIRONMENT, AWS_ENDPOINT_URL=f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}")
    os.environ.update(emulators.make_environment(unlistening_socket.getsockname()[1]))


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    """A real cluster of two worker processes, on loopback."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    directory = str(tmp_path_factory.mktemp("workers"))
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=directory, **options) as cluster,
        # Entering a Client would make it the default scheduler of every Dask array.
        closing(Client(cluster, set_as_default=False)) as cluster_client,
    ):
        yield cluster_client


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """A real S3 server, on loopback."""
    program = shutil.which("minio")
    if program is None:
        reason = "The S3 tests need `minio` on PATH; conda-forge has it as minio-server."
        pytest.fail(reason) if os.environ.get("LAKM_REQUIRE_S3") else pytest.skip(reason)
    with s3.run_minio(program, tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3_options(s3_port):
    return s3.make_storage_options(s3_port)


@pytest.fixture
def bucket(s3_options):
    """An empty bucket, as a `Location`. Its `str` is the s3:// URL."""
    from lakm_scale.io.locations import resolve_location

    url = resolve_location(f"s3://b{uuid.uuid4().hex[:12]}", s3_options)
    url.filesystem.call_s3("create_bucket", Bucket=url.key)
    return url


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def root(request, tmp_path):
    """An empty directory, or an empty bucket."""
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def proxy(s3_port):
    with s3.FaultInjectingProxy(s3_port) as server:
        yield server


@pytest.fixture
def set_chunking():
    """A function that overrides fields of the `ChunkingConfig` until the test ends."""
    with ExitStack() as stack:
        yield lambda **sizes: stack.enter_context(use_chunking(copy.replace(get_chunking(), **sizes)))


@pytest.fixture
def small_partitions(set_chunking):
    """Partitions and blocks of a few kilobytes, so that small inputs take the parallel paths."""
    set_chunking(segment_bytes=40_000, chunk_bytes=12_000)
