"""A changed input is detected by any version that its storage reports, but only a strong one allows resuming."""

import http.server
import io
import threading
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.stores import convert_to_store

from lakm_scale import InputError, LearningAugmentedKMeans, append
from lakm_scale.formats.binary.fixed_records import FixedSizeRecords
from lakm_scale.formats.discovery.listing import list_point_files
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.store.input_snapshot import snapshot_files, snapshot_store

POINTS = np.random.default_rng(0).random((20, 3))


def snapshot_path(path):
    return snapshot_files(list_point_files(path, ReadOptions()).matches)


def encode_npy(points):
    buffer = io.BytesIO()
    np.save(buffer, points)
    return buffer.getvalue()


@pytest.fixture
def http_resource():
    """A file on a loopback HTTP server, whose `body` and `headers` a test can replace."""
    state = SimpleNamespace(body=encode_npy(POINTS), headers={})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": len(state.body), **state.headers}.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}/points.npy"
        yield state
        server.shutdown()


@pytest.fixture
def memory_url(tmp_path):
    url = f"memory://{tmp_path.name}/points.npy"
    fsspec.filesystem("memory").pipe(url, encode_npy(POINTS))
    yield url
    fsspec.filesystem("memory").rm(url)


@pytest.mark.parametrize(
    ("header", "template", "is_strong"),
    [("ETag", '"{}"', True), ("ETag", 'W/"{}"', False), ("Last-Modified", "Fri, 08 Jan 2027 10:00:0{} GMT", False)],
)
def test_http_version_header_detects_a_change(http_resource, header, template, is_strong):
    http_resource.headers = {header: template.format(1)}
    snapshot = snapshot_path(http_resource.url)
    assert (snapshot.fingerprint is not None) == is_strong
    snapshot.check_unchanged()
    http_resource.headers = {header: template.format(2)}
    with pytest.raises(InputError, match=r"points\.npy changed while"):
        snapshot.check_unchanged()
    assert snapshot.file_identities != snapshot_path(http_resource.url).file_identities


def test_size_alone_detects_a_change_but_identifies_nothing(http_resource):
    snapshot = snapshot_path(http_resource.url)
    assert snapshot.fingerprint is None
    assert snapshot.file_identities[0].digest is None
    http_resource.body = encode_npy(POINTS[1:])
    with pytest.raises(InputError, match="changed while"):
        snapshot.check_unchanged()


@pytest.mark.parametrize("key", ["generation", "etag"])
def test_object_store_versions_are_strong(memory_url, monkeypatch, key):
    get_info = MemoryFileSystem.info
    version = {key: "1"}
    monkeypatch.setattr(MemoryFileSystem, "info", lambda *args, **kwargs: get_info(*args, **kwargs) | version)
    fingerprint = snapshot_path(memory_url).fingerprint
    assert fingerprint is not None
    version[key] = "2"
    assert snapshot_path(memory_url).fingerprint not in (None, fingerprint)


@pytest.mark.parametrize("job", ["convert", "fit"])
def test_job_fails_if_its_input_is_replaced(memory_url, tmp_path, monkeypatch, job):
    read_blocks = FixedSizeRecords.iter_blocks

    def read_then_replace(records, *arguments):
        blocks = list(read_blocks(records, *arguments))
        with fsspec.open(memory_url, "r+b") as file:
            file.write(encode_npy(-POINTS))
        yield from blocks

    monkeypatch.setattr(FixedSizeRecords, "iter_blocks", read_then_replace)
    with pytest.raises(InputError, match=r"points\.npy changed while"):
        if job == "convert":
            convert_to_store(memory_url, tmp_path)
        else:
            LearningAugmentedKMeans(2).fit(memory_url)
    assert not (tmp_path / "converted.zarr").exists()


def test_local_file_identity_depends_on_content_not_on_the_path(tmp_path):
    def get_digest(path):
        return snapshot_path(path).file_identities[0].digest

    path = tmp_path / "points.npy"
    np.save(path, POINTS)
    original = get_digest(path)
    (tmp_path / "link.npy").symlink_to(path)
    path.chmod(0o600)
    assert get_digest(tmp_path / "link.npy") == original
    np.save(path, POINTS[1:])
    assert get_digest(path) != original


def test_store_snapshot_detects_an_append(tmp_path):
    store = convert_to_store(POINTS, tmp_path)
    snapshot = snapshot_store(store)
    snapshot.check_unchanged()
    append(-POINTS, store)
    with pytest.raises(InputError, match=r"zarr\.json changed while"):
        snapshot.check_unchanged()
