"""The output transaction for local and mounted file systems."""

import errno
import uuid
from contextlib import suppress
from pathlib import Path

import filelock

from lakm_scale.io.interrupts import defer_interrupts
from lakm_scale.io.locations import delete_recursively, fsync_tree, list_names
from lakm_scale.io.storage.local import delete_temporary_files, fsync_path
from lakm_scale.io.transactions.base import JOB_PREFIX, LOCK_NAME, OutputTransaction
from lakm_scale.io.transactions.file_lease import OWNER_FILE, FileLease

_NO_FLOCK_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class LocalOutputTransaction(OutputTransaction[Path]):
    """A transaction that commits by renaming.

    The file lock rejects a second writer immediately where locks work across nodes. The lease does so everywhere.
    """

    @property
    def _backup_path(self) -> Path:
        """The previous output, between the two renames of a commit."""
        return self.staging_directory / "old"

    def acquire(self) -> bool:
        self.staging_directory.mkdir(parents=True, exist_ok=True)
        self._file_lock = filelock.FileLock(self.lock_path, blocking=False, fallback_to_soft=False)
        self._lease = FileLease(self.staging_directory)
        is_acquired = False
        try:
            with suppress(filelock.Timeout):
                self._lock_file_if_supported()
                is_acquired = self._lease.acquire()
        finally:
            if not is_acquired:
                self._lease.release()
                self._file_lock.release()
        return is_acquired

    def _lock_file_if_supported(self) -> None:
        """Without `flock`, the lease is the only lock. A marker file in its place would outlive a killed writer."""
        try:
            self._file_lock.acquire()
        except OSError as error:
            if error.errno not in _NO_FLOCK_ERRNOS:
                raise
            self.lock_path.touch()  # workers look for it, to check that they share this directory

    def release(self) -> None:
        with defer_interrupts():
            self._lease.release()
            is_unused = list_names(self.staging_directory) <= {LOCK_NAME}
            if is_unused:
                self.lock_path.unlink(missing_ok=True)
            self._file_lock.release()
            if is_unused:
                with suppress(OSError):  # the next writer has arrived
                    self.staging_directory.rmdir()

    def delete(self, locations: list[Path]) -> bool:
        """Rename each path first, so that a long deletion cannot reach files that a successor creates under it."""
        for location in locations:
            if not self._lease.renew():
                return False
            with suppress(OSError):  # it is missing, or a full disk cannot hold another name
                location = location.rename(self.staging_directory / uuid.uuid4().hex)
            delete_recursively(location)
        return True

    def clean_staging_directory(self) -> None:
        if not self._needs_recovery():
            names = [
                name for name in list_names(self.staging_directory) - {LOCK_NAME} if not OWNER_FILE.fullmatch(name)
            ]
            self.delete([self.staging_directory / name for name in names if not name.startswith(JOB_PREFIX)])

    def _needs_recovery(self) -> bool:
        return not self.target.exists() and self._backup_path.exists()

    def recover(self) -> None:
        if self._needs_recovery():
            self._backup_path.rename(self.target)

    def forget_stalled_writers(self) -> None:
        """Do nothing: acquiring the lease has deleted their owner files."""

    def commit(self, staged: Path) -> None:
        delete_temporary_files(staged)
        fsync_tree(staged)
        self.check_lease()
        with defer_interrupts():
            try:
                if self.target.is_dir():
                    self.target.rename(self._backup_path)
                staged.replace(self.target)
                self.is_committed = True
            finally:
                self.recover()
            fsync_path(self.target.parent)
        if self._backup_path.exists():  # once its deletion has begun, it must never be recovered
            self._backup_path.rename(self.staging_directory / uuid.uuid4().hex)

    def commit_file(self, staged: Path, target: Path) -> None:
        fsync_path(staged)
        self.check_lease()
        with defer_interrupts():
            staged.replace(target)
            self.is_committed = True
            fsync_path(target.parent)
