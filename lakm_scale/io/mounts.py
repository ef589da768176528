"""Tell disks from file systems that keep their files in memory."""

import os
from contextlib import suppress
from functools import lru_cache

_MOUNT_TABLE = "/proc/self/mountinfo"
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")


def is_memory_backed(path: str | os.PathLike[str]) -> bool:
    """Return whether the existing `path` is on tmpfs or ramfs, whose files count toward a job's memory limit."""
    return _get_file_system_type(os.stat(path).st_dev) in _MEMORY_FILE_SYSTEMS


@lru_cache
def _get_file_system_type(device: int) -> str | None:
    with suppress(OSError), open(_MOUNT_TABLE, errors="replace") as mounts:  # only Linux has it
        for line in mounts:
            _mount_id, _parent_id, device_number, *_ = line.split()
            if device_number == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return None
