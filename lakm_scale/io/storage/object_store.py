"""Object storage: immutable objects under flat keys, with conditional writes and no rename."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from copy import replace
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import AccessError, redact_credentials, translate_remote_errors
from lakm_scale.io.storage.base import FileSizeError, Storage, WritableStorage
from lakm_scale.io.storage.buffering import GrowingPartWriter, register_growing_read_ahead
from lakm_scale.io.storage.remote import FsspecStorage

MAX_CONCURRENT_DELETES = 16  # where each object takes one request


@dataclass(frozen=True, repr=False)
class ObjectPath:
    """An object or a key prefix, with the subset of `pathlib.Path` that stores and results need.

    It prints without credentials, and pickles with them, for the workers.
    """

    storage: ObjectStorage
    key: str  # starts with the bucket

    def __repr__(self) -> str:
        return f"{self.storage.protocols[0]}://{self.key}"

    def __truediv__(self, name: str) -> ObjectPath:
        return replace(self, key=f"{self.key}/{name}")

    @property
    def filesystem(self) -> Any:
        return self.storage.filesystem

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> ObjectPath:
        return replace(self, key=self.key.rpartition("/")[0])

    def get_checkpoint_key(self) -> str:
        """Identify the location in a checkpoint. Credentials are excluded, since they may change between runs."""
        return str(self)

    def get_info(self) -> dict[str, Any]:
        """Return fsspec's `info`, or {} if nothing exists. (Its `isfile` is also False for a failed request.)"""
        with suppress(FileNotFoundError), self._translate_read_errors():
            return dict(self.filesystem.info(self.key))
        return {}

    def exists(self) -> bool:
        return bool(self.get_info())

    def is_file(self) -> bool:
        return self.get_info().get("type") == "file"

    def is_dir(self) -> bool:
        return self.get_info().get("type") == "directory"

    def iterdir(self) -> list[ObjectPath]:
        with self._translate_read_errors():
            return [self / name for name in sorted(self.storage.list_children(self))]

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a prefix exists as soon as an object has it."""

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self._translate_read_errors():
            return bytes(self.filesystem.cat_file(self.key, start=start, end=stop))

    @contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        if "w" not in mode:
            with self._translate_read_errors(), self.filesystem.open(self.key, mode) as stream:
                yield stream
            return
        # No listing of objects shows an unfinished upload, so an empty object marks its key for `abort_uploads`.
        with self.translate_write_errors(), self.filesystem.open(self.key, mode) as stream:
            yield GrowingPartWriter(stream, lambda: self.storage.write_atomically(self, (), durable=False))

    def translate_write_errors(self) -> AbstractContextManager[None]:
        return translate_remote_errors(str(self), self.filesystem, "written")

    def _translate_read_errors(self) -> AbstractContextManager[None]:
        return translate_remote_errors(str(self), self.filesystem, passthrough=FileNotFoundError)


class ObjectState(NamedTuple):
    """The response to a metadata request."""

    version: str  # what a conditional request compares
    age_seconds: float  # since the last write, by the server's clock
    holder: str | None  # as passed to `put_object_if`


class ObjectStorage(FsspecStorage, WritableStorage[ObjectPath]):
    """The logic common to object stores.

    A subclass sets `protocols`, and implements the four requests below and `get_change_token`.
    Leases and output transactions are built on those.
    """

    supports_range_reads = True
    supports_rename = False
    has_empty_directories = False
    has_durable_writes = True
    max_concurrent_uploads = 3

    default_options: ClassVar[dict[str, Any]] = {"use_listings_cache": False}  # a cache hides other writers' objects
    unused_version: ClassVar[str] = f'"{"0" * 32}"'  # well formed, but never that of an object

    @classmethod
    def open_filesystem(cls, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        if cls.url_has_credentials(url):
            raise InputError(
                f"A URL that starts with {cls.protocols[0]}:// cannot hold credentials. "
                "Give them in storage_options (--storage-options)."
            )
        return cls.open_driver(url, cls.default_options | options)

    @classmethod
    def open_driver(cls, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        """The part of `open_filesystem` that follows the validation of `url`. `options` include the defaults."""
        return super().open_filesystem(url, options)

    @classmethod
    def url_has_credentials(cls, url: str) -> bool:
        return bool(re.match(r"\w+://([^/]*@|[^/:]*:[^@]*@)", url))

    @abstractmethod
    def head_object(self, file: ObjectPath) -> ObjectState | None:
        """Return the state of an object, or None if it does not exist."""

    @abstractmethod
    def put_object_if(self, file: ObjectPath, body: bytes, expected_version: str | None, holder: str) -> str | None:
        """Write an object if it has `expected_version`, or for None if it does not exist.

        Returns the new version, or None if the condition failed. `holder` is stored in the object's metadata.
        """

    @abstractmethod
    def delete_object_if(self, file: ObjectPath, expected_version: str) -> None:
        """Delete an object if it has `expected_version`. Raises `AccessError` if the server rejects the request."""

    @abstractmethod
    def delete_objects(self, directory: ObjectPath, names: Iterable[str]) -> None:
        """Delete the objects with these names relative to `directory`. Missing ones are ignored."""

    def abort_uploads(self, location: ObjectPath) -> None:
        """Abort the unfinished uploads to `location` and below it, on a system that would bill them indefinitely."""

    def split_key(self, key: str) -> tuple[str, str]:
        """Return the bucket, and the key within it."""
        bucket, _, name = key.partition("/")
        return bucket, name

    def list_children(self, directory: ObjectPath) -> set[str]:
        """Return the names of the objects and prefixes directly below `directory`. Errors are those of the driver."""
        keys = {key.rstrip("/") for key in self.filesystem.ls(directory.key, detail=False)}
        return {key.rpartition("/")[2] for key in keys - {directory.key}}

    def format_name(self, path: str) -> str:
        return redact_credentials(str(self.get_location(path)))

    def get_parent(self, path: str) -> str:
        return super().get_parent(path) if self.split_key(path)[1] else ""

    def is_directory(self, path: str) -> bool:
        try:
            return super().is_directory(path)
        except PermissionError:  # reading one object must not require the permission to list
            if self.filesystem.info(path)["type"] != "file":
                raise
        return False

    def open_file(self, path: str, buffer_bytes: int | None = None) -> Any:
        return self.filesystem.open(path, "rb", block_size=buffer_bytes, cache_type=register_growing_read_ahead())

    def write_atomically(self, file: ObjectPath, buffers: tuple[Any, ...], durable: bool) -> None:
        with file.translate_write_errors():
            self.filesystem.pipe_file(file.key, b"".join(buffers))

    def get_location(self, path: str) -> ObjectPath:
        return ObjectPath(self, path)

    def get_path(self, location: ObjectPath) -> str:
        return location.key

    def check_output_location(self, location: ObjectPath, kind: str) -> ObjectPath:
        if not self.has_parent(location):
            raise InputError(f"The {kind} cannot be an entire bucket. Give it a name, as in {location}/NAME.")
        return location

    def has_parent(self, location: ObjectPath) -> bool:
        return bool(self.split_key(location.key)[1])

    def translate_write_errors(self, location: ObjectPath) -> AbstractContextManager[None]:
        return location.translate_write_errors()

    def get_disk_space(self, location: ObjectPath) -> None:
        return None

    def list_file_sizes(self, directory: ObjectPath) -> dict[str, int]:
        with self.translate_errors(str(directory)):
            infos = self.filesystem.find(directory.key, detail=True)
        prefix = f"{directory.key}/"
        return {key.removeprefix(prefix): info["size"] for key, info in infos.items() if key.startswith(prefix)}

    def read_bytes(self, file: ObjectPath, start: int, stop: int) -> bytes:
        return file.read_bytes(start, stop)

    def read_chunk(self, directory: ObjectPath, name: str, file_size: int) -> np.ndarray:
        # Requesting one byte too many checks the size without another request.
        return np.frombuffer(_fetch_range(directory / name, 0, file_size + 1, file_size), np.uint8)

    def read_chunk_ranges(
        self, directory: ObjectPath, name: str, file_size: int, ranges: list[tuple[int, int]], bypass_cache: bool
    ) -> np.ndarray:
        """One request covers all the ranges."""
        start, _ = ranges[0]
        last_offset, last_size = ranges[-1]
        data = _fetch_range(directory / name, start, last_offset + last_size, file_size)
        selected = b"".join(data[offset - start : offset - start + size] for offset, size in ranges)
        return np.frombuffer(selected, np.uint8)

    def can_copy_from(self, other: Storage) -> bool:
        """A server-side copy needs the same endpoint and credentials."""
        return type(other) is type(self) and other.filesystem.storage_options == self.filesystem.storage_options

    def copy_file(self, source: ObjectPath, target: ObjectPath) -> None:
        with target.translate_write_errors():
            self.filesystem.cp_file(source.key, target.key)

    def delete_recursively(self, location: ObjectPath) -> None:
        names = [f"{location.name}/{name}" for name in self.list_file_sizes(location)]
        self.delete_objects(location.parent, [location.name, *names])

    def sync(self, location: ObjectPath) -> None:
        """Do nothing: the server acknowledges a write only once it is durable."""


def _fetch_range(file: ObjectPath, start: int, stop: int, file_size: int) -> bytes:
    """Return a byte range of an object that must have `file_size` bytes."""
    try:
        data = file.read_bytes(start, stop)
    except AccessError as error:
        if re.search(r"(?i)range|\b416\b", str(error)):  # the object ends before `start`
            _check_size(file, file_size)
        raise
    expected_size = min(stop, file_size) - start
    if len(data) != expected_size:
        _check_size(file, file_size)
        raise AccessError(f"A request for {expected_size:,} bytes of {file} returned {len(data):,}. Check the network.")
    return data


def _check_size(file: ObjectPath, expected_size: int) -> None:
    actual_size = file.get_info().get("size", 0)
    if actual_size != expected_size:
        raise FileSizeError(actual_size)
