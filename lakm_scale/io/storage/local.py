"""Local and mounted file systems."""

import errno
import glob
import os
import re
import shutil
import stat
import uuid
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, NoReturn

import numpy as np
from crc32c import crc32c

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import AccessError, make_access_error
from lakm_scale.io.memory_map import map_descriptor_range, map_file_range
from lakm_scale.io.storage.base import DiskSpace, FileSizeError, FileVersion, WritableStorage, compute_digest

_MIN_MAPPED_BYTES = 2**16  # a smaller file is faster to copy than to map
_FAST_FSYNC_SECONDS = 0.001  # a slower fsync has waited for the disk
_MAX_FSYNC_THREADS = 32
_SAMPLE_BLOCK_BYTES = 2**14
_SAMPLE_BLOCK_COUNT = 4
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}")  # of the files of `write_atomically`


@dataclass(frozen=True)
class LocalStorage(WritableStorage[Path]):
    """The file systems of the operating system. Unlike fsspec's local driver, it follows symbolic links."""

    can_memory_map = True
    supports_range_reads = True
    has_high_latency = False
    has_credentials = False
    supports_rename = True
    has_empty_directories = True
    has_durable_writes = False
    max_concurrent_uploads = 1

    def format_name(self, path: str) -> str:
        return path

    def translate_errors(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()  # an OSError names its file and holds no credentials

    def make_read_error(self, name: str, cause: Exception) -> AccessError:
        return make_access_error(name, cause)

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_directory(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_regular_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)

    def find_files(self, directory: str) -> list[str]:
        walk = os.walk(directory, onerror=_raise_error, followlinks=True)
        return [f"{root}/{name}" for root, _, names in walk for name in names]

    def list_directory(self, directory: str) -> list[str]:
        return os.listdir(directory)

    def resolve_links(self, path: str) -> str:
        return os.path.realpath(path)

    def get_file_key(self, path: str) -> Hashable:
        status = os.stat(path)
        return status.st_dev, status.st_ino or os.path.realpath(path)  # some file systems have no inode numbers

    def get_size(self, path: str) -> int:
        return os.path.getsize(path)

    def read_version(self, path: str, is_directory: bool) -> FileVersion:
        """The change time is not used, since a chmod or a hard link advances it.

        A sample of the bytes of a file detects a rewrite that keeps its size and restores its modification time.
        """
        paths = [path]
        if is_directory:
            paths = sorted(f"{root}/{name}" for root, _, names in os.walk(path, followlinks=True) for name in names)
        statuses = {file.removeprefix(path).lstrip("/"): os.stat(file) for file in paths}
        contents = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]
        inodes = [status.st_ino for status in statuses.values()]
        sample = None if is_directory else _compute_sample_checksum(path, statuses[""].st_size)
        return FileVersion(content_digest=compute_digest(contents), inode_digest=compute_digest(inodes, sample))

    def open_file(self, path: str, buffer_bytes: int | None = None) -> Any:
        return open(path, "rb", buffering=buffer_bytes or -1)

    def read_range(self, path: str, offset: int, size: int) -> np.ndarray:
        return map_file_range(path, offset, size)

    def get_zarr_store(self, path: str) -> str:
        return path

    def get_location(self, path: str) -> Path:
        return Path(path)

    def get_path(self, location: Path) -> str:
        return str(location)

    def check_output_location(self, location: Path, kind: str) -> Path:
        target = location.resolve()
        if target.is_dir() and os.path.ismount(target):  # nothing can be renamed onto a mount point
            raise InputError(f"The {kind} cannot replace a mount point. Give it a name, as in {target / 'NAME'}.")
        return target

    def has_parent(self, location: Path) -> bool:
        return bool(location.name)

    def translate_write_errors(self, location: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def get_disk_space(self, location: Path) -> DiskSpace:
        ancestor = next(path for path in (location, *location.parents) if path.exists())
        return DiskSpace(device=os.stat(ancestor).st_dev, free_bytes=shutil.disk_usage(ancestor).free)

    def get_change_token(self, file: Path) -> Hashable:
        with suppress(OSError):
            status = file.stat()
            return status.st_ino, status.st_mtime_ns
        return None

    def list_file_sizes(self, directory: Path) -> dict[str, int]:
        sizes = {}
        for root, _, names in os.walk(directory):
            for name in names:
                path = f"{root}/{name}"
                with suppress(FileNotFoundError):  # a temporary file that has been renamed since the listing
                    sizes[path.removeprefix(f"{directory}/")] = os.path.getsize(path)
        return sizes

    def read_bytes(self, file: Path, start: int, stop: int) -> bytes:
        with open(file, "rb", buffering=0) as stream:
            return os.pread(stream.fileno(), stop - start, start)

    def read_chunk(self, directory: Path, name: str, file_size: int) -> np.ndarray:
        # This runs for every chunk of every pass. A `Path` and a file object would cost more than the mapping does.
        descriptor = _open_with_size(f"{directory}/{name}", file_size)
        try:
            if file_size < _MIN_MAPPED_BYTES:
                return np.frombuffer(os.read(descriptor, file_size), np.uint8)
            return map_descriptor_range(descriptor, 0, file_size)
        finally:
            os.close(descriptor)

    def read_chunk_ranges(
        self, directory: Path, name: str, file_size: int, ranges: list[tuple[int, int]], bypass_cache: bool
    ) -> np.ndarray:
        data = np.empty(sum(size for _, size in ranges), np.uint8)
        remaining = data.data
        descriptor = _open_with_size(f"{directory}/{name}", file_size)
        try:
            for offset, size in ranges:
                if os.preadv(descriptor, [remaining[:size]], offset) < size:
                    raise FileSizeError(os.fstat(descriptor).st_size)
                remaining = remaining[size:]
            if bypass_cache:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)
        return data

    def write_atomically(self, file: Path, buffers: tuple[Any, ...], durable: bool) -> None:
        temporary_path = file.with_name(f".{uuid.uuid4().hex}")
        try:
            with open(temporary_path, "wb") as stream:
                stream.writelines(buffers)
                if durable and hasattr(os, "posix_fadvise"):  # start the writeback, so that fsync has little to do
                    stream.flush()
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.replace(temporary_path, file)
        except OSError as error:
            temporary_path.unlink(missing_ok=True)
            if error.errno:
                error.filename = str(file)
            raise

    def copy_file(self, source: Path, target: Path) -> None:
        target.unlink(missing_ok=True)  # an interrupted job may have linked it already
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    def delete_recursively(self, location: Path) -> None:
        if location.is_dir():
            shutil.rmtree(location, ignore_errors=True)
        else:
            location.unlink(missing_ok=True)

    def sync(self, location: Path) -> None:
        """A disk serves concurrent fsync calls with one flush, so after the first slow call the rest use threads."""
        paths = [f"{root}/{name}" for root, directories, files in os.walk(location) for name in (*directories, *files)]
        is_slow = False
        while paths and not is_slow:
            start_time = perf_counter()
            fsync_path(paths.pop())
            is_slow = perf_counter() - start_time > _FAST_FSYNC_SECONDS
        with ThreadPoolExecutor(min(1 + len(paths) // 2, _MAX_FSYNC_THREADS)) as pool:
            list(pool.map(fsync_path, paths))
        fsync_path(location)


LOCAL_STORAGE = LocalStorage()


def resolve_local_path(text: str) -> str:
    """Return the absolute path for a relative path, a path that starts with `~`, or a file:// URL."""
    return os.path.abspath(os.path.expanduser(text.removeprefix("file://")))


def fsync_path(path: Path | str) -> None:
    """Flush one file, or the entries of one directory, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # CIFS and some FUSE file systems cannot sync a directory
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise
    finally:
        os.close(descriptor)


def delete_temporary_files(directory: Path) -> None:
    """Delete the files that processes killed in `write_atomically` left below `directory`."""
    for root, _, names in os.walk(directory):
        for name in filter(_TEMPORARY_NAME.fullmatch, names):
            Path(root, name).unlink(missing_ok=True)


def _compute_sample_checksum(path: str, size: int) -> int:
    """Return the CRC-32C of a small file, or of evenly spaced blocks from the start to the end of a larger one."""
    sample_bytes = _SAMPLE_BLOCK_COUNT * _SAMPLE_BLOCK_BYTES
    with open(path, "rb", buffering=0) as file:
        if size <= sample_bytes:
            return crc32c(file.read(size))
        offsets = np.linspace(0, size - _SAMPLE_BLOCK_BYTES, _SAMPLE_BLOCK_COUNT, dtype=np.int64).tolist()
        return crc32c(b"".join(os.pread(file.fileno(), _SAMPLE_BLOCK_BYTES, offset) for offset in offsets))


def _open_with_size(path: str, expected_size: int) -> int:
    """Return a file descriptor for reading."""
    descriptor = os.open(path, os.O_RDONLY)
    actual_size = os.fstat(descriptor).st_size
    if actual_size != expected_size:
        os.close(descriptor)
        raise FileSizeError(actual_size)
    return descriptor


def _raise_error(error: OSError) -> NoReturn:
    raise error
