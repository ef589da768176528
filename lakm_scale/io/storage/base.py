"""The interfaces of a storage system: `Storage` holds inputs, and `WritableStorage` also holds stores and results.

Code outside `lakm_scale.io` never tests which system it has. It calls an operation, or asks for a named capability.
"""

import hashlib
import json
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lakm_scale.io.access_errors import AccessError


class FileVersion(NamedTuple):
    """The version of a file, or of all files in a directory."""

    content_digest: str  # of the sizes, and of the entity tags or modification times
    inode_digest: str = ""  # of local inodes, which can change when the content does not, and of sampled bytes
    is_strong: bool = True  # every change of content changes it, so it is safe to resume a job if it is equal
    is_size_only: bool = False  # the storage reports nothing but the size


class DiskSpace(NamedTuple):
    """The free space of a disk. Paths with the same `device` use the same space."""

    device: int
    free_bytes: int


class FileSizeError(Exception):
    """A file that must have a fixed size has `actual_size` bytes instead."""

    def __init__(self, actual_size: int) -> None:
        super().__init__(actual_size)
        self.actual_size = actual_size


def compute_digest(*values: Any) -> str:
    """Return the hexadecimal SHA-256 of `values` as JSON. A value that JSON cannot represent is hashed as its `str`."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


class Storage(ABC):
    """A system that input files are read from. Paths are strings without a protocol prefix.

    Instances are immutable and hashable. They pickle with their credentials, for workers, and print without them.
    """

    can_memory_map: ClassVar[bool] = False  # paths are those of the operating system
    supports_range_reads: ClassVar[bool] = False  # reading a byte range is cheap at any offset
    has_high_latency: ClassVar[bool] = True  # each request crosses a network, so requests should overlap
    has_directories: ClassVar[bool] = True  # paths can be listed and matched against patterns
    has_credentials: ClassVar[bool] = True  # a pickle of the storage, or of a location on it, may hold secrets

    @abstractmethod
    def format_name(self, path: str) -> str:
        """Return the absolute path or URL of `path` without credentials, for messages."""

    @abstractmethod
    def translate_errors(self, name: str) -> AbstractContextManager[None]:
        """Return a context manager that reports the errors of the driver as an `AccessError` about the file `name`."""

    @abstractmethod
    def make_read_error(self, name: str, cause: Exception) -> AccessError:
        """Return the error for a failed read of the file `name`, with credentials redacted."""

    @abstractmethod
    def exists(self, path: str) -> bool:
        """Return whether there is a file or a directory at `path`."""

    @abstractmethod
    def is_directory(self, path: str) -> bool:
        """Return whether `path` is a directory."""

    @abstractmethod
    def is_regular_file(self, path: str) -> bool:
        """Return False if `path`, which is not a directory, is a pipe, a device or a broken link."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """Return the paths that match `pattern`, in which `**` matches any number of directories."""

    @abstractmethod
    def find_files(self, directory: str) -> list[str]:
        """Return the paths of the files at any depth below `directory`, following symbolic links."""

    @abstractmethod
    def list_directory(self, directory: str) -> list[str]:
        """Return the base names of the entries of `directory`."""

    @abstractmethod
    def resolve_links(self, path: str) -> str:
        """Return `path` with its symbolic links resolved."""

    @abstractmethod
    def get_file_key(self, path: str) -> Hashable:
        """Return a value that is equal for all the paths, links included, of one file."""

    @abstractmethod
    def get_size(self, path: str) -> int | None:
        """Return the size of a file in bytes, or None if the server does not report it."""

    @abstractmethod
    def read_version(self, path: str, is_directory: bool) -> FileVersion:
        """Return the current version of a file, or of all the files below a directory."""

    @abstractmethod
    def open_file(self, path: str, buffer_bytes: int | None = None) -> Any:
        """Open a binary stream for reading. `buffer_bytes` limits how far it reads ahead."""

    @abstractmethod
    def read_range(self, path: str, offset: int, size: int) -> np.ndarray:
        """Return `size` bytes from `offset` as a uint8 array. Raises `InputError` if the file ends before them."""

    @abstractmethod
    def get_zarr_store(self, path: str) -> Any:
        """Return a store for the zarr library that reuses the open connections."""

    def get_parent(self, path: str) -> str:
        """Return the directory that contains `path`. Above the top one it is "", or that directory again."""
        return posixpath.dirname(path)

    def get_location(self, path: str) -> Any:
        """Return the `Location` of `path`, or None if this storage cannot hold stores and results."""
        return None


class WritableStorage[PathType](Storage):
    """A system that also holds stores and results. The operations added here take its `Location` type, `PathType`."""

    supports_rename: ClassVar[bool]  # a file or a directory can be renamed atomically
    has_empty_directories: ClassVar[bool]  # a directory exists before it contains a file
    has_durable_writes: ClassVar[bool]  # a completed write survives a power failure without fsync
    max_concurrent_uploads: ClassVar[int]  # the chunks that one writer should have in flight

    @abstractmethod
    def get_location(self, path: str) -> PathType:
        """Return the `Location` of `path`."""

    @abstractmethod
    def get_path(self, location: PathType) -> str:
        """Return the path of `location`: the inverse of `get_location`."""

    @abstractmethod
    def check_output_location(self, location: PathType, kind: str) -> PathType:
        """Return `location` with links resolved. Raises `InputError` if an output of this `kind` cannot replace it."""

    @abstractmethod
    def has_parent(self, location: PathType) -> bool:
        """Return whether a sibling of `location` can be created: False for a root directory or a bucket."""

    @abstractmethod
    def translate_write_errors(self, location: PathType) -> AbstractContextManager[None]:
        """Return a context manager that reports the errors of the driver as an `AccessError` about `location`."""

    @abstractmethod
    def get_disk_space(self, location: PathType) -> DiskSpace | None:
        """Return the free space at `location`, which need not exist yet, or None if space is not limited."""

    @abstractmethod
    def get_change_token(self, file: PathType) -> Hashable:
        """Return a value that changes when `file` is replaced or deleted, at the cost of one request."""

    @abstractmethod
    def list_file_sizes(self, directory: PathType) -> dict[str, int]:
        """Return the size in bytes of each file at any depth below `directory`, by relative name."""

    @abstractmethod
    def read_bytes(self, file: PathType, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`, or fewer if the file ends before `stop`."""

    @abstractmethod
    def read_chunk(self, directory: PathType, name: str, file_size: int) -> np.ndarray:
        """Return the entire file `directory/name` as a read-only uint8 array.

        Raises `FileNotFoundError`, or `FileSizeError` unless the file has `file_size` bytes.
        """

    @abstractmethod
    def read_chunk_ranges(
        self, directory: PathType, name: str, file_size: int, ranges: list[tuple[int, int]], bypass_cache: bool
    ) -> np.ndarray:
        """Return the ascending `(offset, size)` byte ranges of a file, concatenated. Raises as `read_chunk` does.

        With `bypass_cache`, the file is left out of the page cache.
        """

    @abstractmethod
    def write_atomically(self, file: PathType, buffers: tuple[Any, ...], durable: bool) -> None:
        """Write the concatenation of `buffers`, so that no reader sees a partial file.

        `durable` announces that `sync` will follow.
        """

    def can_copy_from(self, other: Storage) -> bool:
        """Return whether `copy_file` accepts a source on `other`."""
        return self == other

    @abstractmethod
    def copy_file(self, source: PathType, target: PathType) -> None:
        """Copy an immutable file within this storage, without reading it if possible."""

    @abstractmethod
    def delete_recursively(self, location: PathType) -> None:
        """Delete a file or a directory, if it exists."""

    @abstractmethod
    def sync(self, location: PathType) -> None:
        """Make a file, or a directory and its contents, survive a power failure."""
