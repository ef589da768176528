"""Temporary files that last as long as the object that needs them."""

import fcntl
import itertools
import os
import re
import shutil
import tempfile
import time
import weakref
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.io.interrupts import defer_interrupts
from lakm_scale.io.locations import write_atomically
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.mounts import is_memory_backed
from lakm_scale.io.processes import OWNER_PATTERN, ProcessId, get_current_process
from lakm_scale.limits import MIB

_DIRECTORY_NAME = re.compile(rf"lakm-(?P<owner>{OWNER_PATTERN})-\w+")
_DISK_DIRECTORIES = ("/var/tmp", "~/.cache")
_LOCK_GRACE_SECONDS = 60  # for the owner of a new directory to lock it
_RECLAIM_INTERVAL_SECONDS = 1  # scanning a directory can take longer than a small job
_COPY_BLOCK_BYTES = MIB  # amortizes the overhead of a call to a decompressor
_SPILL_BLOCK_BYTES = 4 * MIB  # bounds the contiguous copy of a strided array


class ScratchSpace:
    """A directory in `parent`, created on first use and removed by `close` or when this object is garbage collected.

    Its name identifies this process, so that `reclaim_scratch` can remove it if the process is killed.
    """

    def __init__(self, parent: str | os.PathLike[str] | None = None) -> None:
        if parent is not None and not os.path.isdir(parent):
            raise InputError(f"scratch_dir {os.fspath(parent)} is not a directory. Create it, or choose another.")
        self.parent_directory = None if parent is None else os.path.abspath(parent)
        self._directory: str | None = None
        self._finalizer: weakref.finalize | None = None
        self._path_counter = itertools.count()

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled copy, as on a worker, does not own the directory."""
        return ScratchSpace, ()

    def make_path(self, name: str) -> str:
        """Return an unused path in the directory that ends in `name`."""
        if self._directory is None:
            parent = self.parent_directory or get_default_scratch_directory()
            reclaim_scratch(parent)
            with defer_interrupts():
                self._directory = tempfile.mkdtemp(prefix=f"lakm-{get_current_process()}-", dir=parent)
                descriptor = os.open(self._directory, os.O_RDONLY)
                _try_lock(descriptor)
                self._finalizer = weakref.finalize(self, _remove_directory, self._directory, os.getpid(), descriptor)
        return f"{self._directory}/{next(self._path_counter)}-{name}"

    def copy_stream(self, stream: Any) -> str:
        """Copy the rest of a binary stream to a new file, and return its path."""
        path = self.make_path("copy")
        with open(path, "wb") as file:
            shutil.copyfileobj(stream, file, _COPY_BLOCK_BYTES)
        return path

    def spill_array(self, array: np.ndarray) -> FileArray:
        """Write `array` to a new file, so that tasks can carry its path and the memory can be freed."""
        path = self.make_path("array")
        with open(path, "wb") as file:
            block_rows = max(1, _SPILL_BLOCK_BYTES // max(array[:1].nbytes, 1))
            for start in range(0, len(array), block_rows):
                file.write(np.ascontiguousarray(array[start : start + block_rows]).view(np.uint8).data)
        return FileArray(path, 0, array.shape, array.dtype)

    def close(self) -> None:
        """Remove the directory and its contents."""
        if self._finalizer is not None:
            self._finalizer()
        self._directory = None


def get_default_scratch_directory() -> str:
    """Return the default `scratch_dir`: `LAKM_SCRATCH_DIR`, or the system's temporary directory if that is on a disk.

    Files on tmpfs would take the memory that scratch space is meant to save, so a directory on a disk is preferred.
    """
    return os.environ.get("LAKM_SCRATCH_DIR") or _select_disk_directory(tempfile.gettempdir())


@lru_cache
def _select_disk_directory(temporary_directory: str) -> str:
    for directory in (temporary_directory, *map(os.path.expanduser, _DISK_DIRECTORIES)):
        if os.access(directory, os.W_OK | os.X_OK) and not is_memory_backed(directory):
            return directory
    return temporary_directory


def _remove_directory(directory: str, owner_pid: int, descriptor: int) -> None:
    if os.getpid() == owner_pid:  # a forked child must not delete its parent's files
        shutil.rmtree(directory, ignore_errors=True)
    os.close(descriptor)


def reclaim_scratch(parent: str | None) -> None:
    """Remove the `ScratchSpace` directories in `parent` (or in the default directory) whose process has exited.

    Directories of other users and other machines stay, as do those of resumable fits, which have other names.
    """
    parent = parent or get_default_scratch_directory()
    with suppress(OSError):
        for match in filter(None, map(_DIRECTORY_NAME.fullmatch, os.listdir(parent))):
            path = os.path.join(parent, match[0])
            with suppress(OSError):
                if _is_abandoned(path, ProcessId.parse(match["owner"])):
                    shutil.rmtree(path, ignore_errors=True)


def reclaim_scratch_if_due(parent: str | None) -> None:
    """Run `reclaim_scratch`, at most once in each interval of `_RECLAIM_INTERVAL_SECONDS` for the same `parent`."""
    _reclaim_scratch_once(parent or get_default_scratch_directory(), time.monotonic() // _RECLAIM_INTERVAL_SECONDS)


@lru_cache(maxsize=1)
def _reclaim_scratch_once(parent: str, interval_index: float) -> None:
    """`interval_index` is only a part of the cache key."""
    reclaim_scratch(parent)


def _is_abandoned(path: str, owner: ProcessId) -> bool:
    import psutil

    current = get_current_process()
    if owner.is_visible and not owner.has_exited():
        return False
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.getuid():
            return False
        if owner.is_visible:
            return True
        if owner.boot == current.boot:  # another container: its pid is not visible, but this kernel holds its lock
            return time.time() - status.st_mtime > _LOCK_GRACE_SECONDS and _try_lock(descriptor)
        return owner.host == current.host and status.st_mtime < psutil.boot_time() and _try_lock(descriptor)
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    """Return False if another process holds the lock, or the file system has no locks."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def spill_if_needed(directory: str | None, name: str, values: np.ndarray) -> np.ndarray | FileArray:
    """Return `values` written to the file `directory/name`, or unchanged if `directory` is None."""
    if directory is None:
        return values
    write_atomically(Path(directory, name), np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return FileArray(f"{directory}/{name}", 0, values.shape, values.dtype)
