"""A lock on a file system that does not rely on `flock`, which NFS `nolock` and Lustre `localflock` keep per node.

Each writer creates an owner file, and then looks for the files of others. Of two writers, the later one therefore sees
the earlier. The holder updates its file's modification time; a successor revokes the lease by deleting the file.
"""

import os
import re
import time
import uuid
from contextlib import suppress
from pathlib import Path

from lakm_scale.io.locations import list_names
from lakm_scale.io.processes import OWNER_PATTERN, ProcessId, get_current_process
from lakm_scale.io.transactions.lease import Lease, get_poll_seconds, is_expired, log_wait

OWNER_FILE = re.compile(rf"owner-(?P<owner>{OWNER_PATTERN})-[0-9a-f]{{32}}")


class FileLease(Lease):
    """A lease on `directory`, which holds the owner files."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self._path = directory / f"owner-{get_current_process()}-{uuid.uuid4().hex}"

    def acquire(self) -> bool:
        while not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # the previous holder has just removed the directory
                self._path.touch()
        for name in list_names(self._path.parent) - {self._path.name}:
            if match := OWNER_FILE.fullmatch(name):
                other = self._path.with_name(name)
                if not ProcessId.parse(match["owner"]).has_exited() and self._wait_for_renewal(other):
                    return False
                other.unlink(missing_ok=True)
        self._renewal_thread.start()
        return self.renew()

    def renew(self) -> bool:
        try:
            os.utime(self._path)
        except FileNotFoundError:
            return False
        return True

    def release(self) -> None:
        self._released.set()
        self._path.unlink(missing_ok=True)

    def _wait_for_renewal(self, other: Path) -> bool:
        """Return True when the owner file `other` is renewed, and False when it expires or is deleted.

        Ages are differences of modification times, so they use the file server's clock.
        """
        with suppress(FileNotFoundError):
            renewed_at = _read_modification_time(other)
            has_warned = False
            while _read_modification_time(other) == renewed_at:
                if not self.renew():
                    return True
                if is_expired(abs(_read_modification_time(self._path) - renewed_at)):
                    return False
                if not has_warned:
                    log_wait(self._path.parent)
                    has_warned = True
                time.sleep(get_poll_seconds())
            return True
        return False


def _read_modification_time(path: Path) -> float:
    with open(path, "rb") as file:  # opening makes an NFS client revalidate its cached attributes
        return os.fstat(file.fileno()).st_mtime
