"""Only `lakm_scale.io` distinguishes between storage systems, and one class adds a system."""

import ast
import hashlib
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.stores import assert_store_contains, encode_bin

import lakm_scale
from lakm_scale import InputError, LearningAugmentedKMeans, append, convert, load_model
from lakm_scale.io.atomic_output import open_output_transaction
from lakm_scale.io.locations import list_names, resolve_location, write_atomically
from lakm_scale.io.storage import registry
from lakm_scale.io.storage.object_store import ObjectState, ObjectStorage

PACKAGE_DIRECTORY = Path(lakm_scale.__file__).parent
PATH_TYPES = {"Path", "PurePath", "PosixPath"}
STORAGE_TYPES = {"ObjectPath", "LocalStorage", "FsspecStorage", "HttpStorage", "ObjectStorage", "S3Storage"}
STORAGE_TYPES |= {"GcsStorage", "AzureStorage"}
STORAGE_ATTRIBUTES = {"filesystem", "is_remote", "is_on_s3"}


def get_names(node):
    return {getattr(child, "id", None) or getattr(child, "attr", None) for child in ast.walk(node)}


def contains_url_prefix(node):
    return any(isinstance(child, ast.Constant) and str(child.value).endswith("://") for child in ast.walk(node))


def is_storage_type_test(node):
    match node:
        case ast.Name(id=name) | ast.alias(name=name):
            return name in STORAGE_TYPES
        case ast.Attribute(attr=name) | ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), *_]):
            return name in STORAGE_TYPES | STORAGE_ATTRIBUTES
        case ast.Call(func=ast.Name(id="isinstance"), args=[_, types]) | ast.MatchClass(cls=types):
            return bool(get_names(types) & PATH_TYPES)
        case ast.Call(func=ast.Attribute(attr="startswith")):
            return contains_url_prefix(node)
        case ast.Compare():
            return contains_url_prefix(node) or "LOCAL_STORAGE" in get_names(node)
    return False


def find_storage_type_tests(code):
    return sorted({node.lineno for node in ast.walk(ast.parse(code)) if is_storage_type_test(node)})


@pytest.mark.parametrize(
    ("code", "is_reported"),
    [
        ("isinstance(target, Path)", True),
        ("isinstance(target, str | pathlib.Path)", True),
        ("from lakm_scale.io.storage.object_store import ObjectPath", True),
        ("file.storage.filesystem is None", True),
        ("file.storage is LOCAL_STORAGE", True),
        ("getattr(reader, 'is_remote', False)", True),
        ("name.startswith(('http://', 'https://'))", True),
        ("'://' in name", True),
        ("isinstance(argument, str | os.PathLike)", False),
        ("file.storage.can_memory_map", False),
    ],
)
def test_storage_type_test_detection(code, is_reported):
    assert bool(find_storage_type_tests(code)) == is_reported


def test_no_storage_type_tests_outside_io():
    violations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if not path.is_relative_to(PACKAGE_DIRECTORY / "io")
        for line in find_storage_type_tests(path.read_text(encoding="utf-8"))
    ]
    assert not violations, "Use an operation or a capability of io/storage/base.py instead."


class BucketFileSystem(MemoryFileSystem):
    """fsspec's in-memory driver, with paths that start with a bucket name as those of object stores do."""

    protocol = "bucket"
    root_marker = ""

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("bucket://").strip("/")


class MemoryStorage(ObjectStorage):
    """An object store with only the methods that a new system must implement."""

    protocols = ("bucket",)
    lock = threading.Lock()

    def get_change_token(self, file):
        return hashlib.sha256(file.read_bytes()).hexdigest() if file.is_file() else None

    def write_atomically(self, file, buffers, durable):
        self.filesystem.pipe_file(file.key, b"".join(buffers))

    def head_object(self, file):
        version = self.get_change_token(file)
        return None if version is None else ObjectState(version, age_seconds=0, holder=None)

    def put_object_if(self, file, body, expected_version, holder):
        with self.lock:
            if self.get_change_token(file) != expected_version:
                return None
            self.filesystem.pipe_file(file.key, body)
            return self.get_change_token(file)

    def delete_object_if(self, file, expected_version):
        with self.lock:
            if self.get_change_token(file) == expected_version:
                self.filesystem.rm_file(file.key)

    def delete_objects(self, directory, names):
        for name in names:
            self.filesystem.store.pop((directory / name).key, None)


def test_registered_object_store_holds_inputs_stores_and_models(monkeypatch):
    fsspec.register_implementation("bucket", BucketFileSystem)
    url = "bucket://data"
    with pytest.raises(InputError, match="local path or an s3:// URL"):
        resolve_location(url)
    monkeypatch.setattr(registry, "STORAGE_CLASSES", [*registry.STORAGE_CLASSES, MemoryStorage])
    monkeypatch.setattr(BucketFileSystem, "store", {})
    monkeypatch.setattr("lakm_scale.io.transactions.lease.RENEWALS_PER_LEASE", 600)
    points = np.random.default_rng(0).integers(256, size=(60, 4), dtype=np.uint8)
    bucket = resolve_location(url)
    write_atomically(bucket / "base.u8bin", encode_bin(points[:40]))
    convert(f"{url}/base.u8bin", f"{url}/store")
    store = append(points[40:], f"{url}/store")
    assert_store_contains(store, points)
    model = LearningAugmentedKMeans(3, random_state=0).fit(store)
    model.save(f"{url}/model")
    np.testing.assert_array_equal(load_model(f"{url}/model").labels_, model.labels_)
    with open_output_transaction(store.location, "store"), pytest.raises(InputError, match="Another process"):
        append(points[:5], store)
    assert list_names(bucket) == {"base.u8bin", "store", "model"}
