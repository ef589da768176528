"""Identify the process that owns a file, and tell whether it has exited."""

import hashlib
import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

OWNER_PATTERN = r"(?P<host>[0-9a-f]{8})\.(?P<boot>[0-9a-f]{8})\.(?P<namespace>[0-9a-f]{8})\.(?P<pid>\d+)"


class ProcessId(NamedTuple):
    """A pid, with hashes of the scopes that it is valid in. Its `str` matches `OWNER_PATTERN`."""

    host: str
    boot: str
    namespace: str
    pid: int

    def __str__(self) -> str:
        return f"{self.host}.{self.boot}.{self.namespace}.{self.pid}"

    @classmethod
    def parse(cls, text: str) -> ProcessId:
        host, boot, namespace, pid = text.split(".")
        return cls(host, boot, namespace, int(pid))

    @property
    def is_visible(self) -> bool:
        """Whether `pid` belongs to this process's pid namespace."""
        return self._replace(pid=os.getpid()) == get_current_process()

    def has_exited(self) -> bool:
        """Return False if it is running, and also if that cannot be determined from this process."""
        import psutil

        if not self.is_visible:
            return False
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False


def get_current_process() -> ProcessId:
    """Return the id of this process."""
    return ProcessId(*_get_scopes(), os.getpid())


@cache
def _get_scopes() -> tuple[str, str, str]:
    """Return the first three fields of `ProcessId`, which a fork does not change."""
    host = socket.gethostname() + _read_text("/etc/machine-id")
    boot = _read_text("/proc/sys/kernel/random/boot_id") or host
    namespace = ""
    with suppress(OSError):  # only Linux has pid namespaces
        namespace = os.readlink("/proc/self/ns/pid")
    return _hash_text(host), _hash_text(boot), _hash_text(namespace)


def _read_text(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
