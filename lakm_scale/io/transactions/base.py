"""The interface of an output transaction: a lease, a staging directory, and an atomic commit."""

import hashlib
import logging
import shlex
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, get_storage, list_names, resolve_links
from lakm_scale.io.storage.object_store import ObjectPath
from lakm_scale.io.transactions.lease import Lease

LOCK_NAME = "lock"
JOB_PREFIX = "job-"  # of the names of resumable work directories
JOB_TAG_LENGTH = 16  # the suffix of a work directory's name that prefixes its segments' names in object storage
_JOB_DIGEST_LENGTH = 24  # hexadecimal digits
_logger = logging.getLogger("lakm_scale")


class OutputTransaction[PathType: (Path, ObjectPath)](ABC):
    """The exclusive writer of one output. Create it with `open_output_transaction`.

    Attributes
    ----------
    target : Location
        The output.
    staging_directory : Location
        A sibling of `target`. It is emptied when a transaction begins and ends, except for a resumable work directory.
    resumable_directory : Location or None
        This job's work directory, as long as a later run could resume it.
    is_committed : bool
        Whether readers of `target` get this job's output.
    """

    _lease: Lease

    def __init__(self, target: PathType) -> None:
        self.target: PathType = target
        self.staging_directory: PathType = get_staging_directory(target)
        self.lock_path: PathType = self.staging_directory / LOCK_NAME
        self.resumable_directory: PathType | None = None
        self.is_committed = False

    def open_work_directory(self, fingerprint: str | None = None) -> PathType:
        """Return a directory to build the output in. It is empty unless a job with the same `fingerprint` left it.

        No other job uses its name, so tasks of an earlier job that are still running cannot corrupt it.
        """
        self.resumable_directory = (
            None if fingerprint is None else self.staging_directory / self._get_job_name(fingerprint)
        )
        self.delete_other_work_directories()
        if self.resumable_directory is None:
            return self.create_private_directory()
        self.resumable_directory.mkdir(exist_ok=True)
        return self.resumable_directory

    def create_private_directory(self) -> PathType:
        """Return a temporary directory that no other writer uses, not even one that resumes this job."""
        directory = self.staging_directory / uuid.uuid4().hex
        directory.mkdir()
        return directory

    def delete_other_work_directories(self, quiet: bool = False) -> None:
        """Delete the unfinished work of other jobs, with a warning unless `quiet`."""
        others = [directory for directory in self.list_resumable_directories() if directory != self.resumable_directory]
        if others and not quiet:
            _logger.warning("Starting %s anew: the unfinished work was for other inputs or settings.", self.target)
        if others and not self.delete(others):
            raise self._make_takeover_error()

    def list_resumable_directories(self) -> list[PathType]:
        """Return the resumable work directories of all jobs for this output."""
        names = list_names(self.staging_directory)
        return [self.staging_directory / name for name in names if name.startswith(JOB_PREFIX)]

    def delete_work_directory(self) -> None:
        """Delete this job's resumable work directory, if it has one."""
        if self.resumable_directory is not None:
            self.delete([self.resumable_directory])
        self.resumable_directory = None

    def check_lease(self) -> None:
        """Renew the lease. Raises `AccessError` if another writer has taken over."""
        if not self._lease.renew():
            raise self._make_takeover_error()

    def _get_job_name(self, fingerprint: str) -> str:
        return JOB_PREFIX + hashlib.sha256(fingerprint.encode()).hexdigest()[:_JOB_DIGEST_LENGTH]

    def _make_takeover_error(self) -> AccessError:
        return AccessError(
            f"Another process took over writing {self.target} while this one was stalled or disconnected. "
            "Wait for it, or choose another path."
        )

    @abstractmethod
    def acquire(self) -> bool:
        """Acquire the lease. Returns False if another process is writing."""

    @abstractmethod
    def release(self) -> None:
        """Release the lease."""

    @abstractmethod
    def delete(self, locations: list[PathType]) -> bool:
        """Delete files and directories. Returns False, and deletes nothing, if another writer has taken over."""

    @abstractmethod
    def clean_staging_directory(self) -> None:
        """Delete what is in `staging_directory` and is needed neither to resume a job nor to recover the output."""

    @abstractmethod
    def recover(self) -> None:
        """Complete or roll back the commit of a writer that died during it."""

    @abstractmethod
    def forget_stalled_writers(self) -> None:
        """Drop the fencing against earlier writers, which the user declares to have exited."""

    @abstractmethod
    def commit(self, staged: PathType) -> None:
        """Replace the target with `staged`, a file or a directory below `staging_directory`."""

    @abstractmethod
    def commit_file(self, staged: PathType, target: PathType) -> None:
        """Atomically replace the file `target` with `staged`, which is in a private directory."""


def get_staging_directory(target: Any) -> Any:
    """Return the staging directory of the output at the `Location` `target`."""
    return target.parent / f".{target.name}.partial"


def has_unfinished_output(target: Location) -> bool:
    """Return whether a writer has begun `target` and not finished it."""
    target = resolve_links(target)  # as its writer did
    return get_storage(target).has_parent(target) and bool(list_names(get_staging_directory(target)))


def describe_unfinished_output(target: Location) -> str:
    """Return sentences to append to the error about a missing output if a writer has begun it, or else ""."""
    with suppress(AccessError, PermissionError):  # a reader's permissions may cover the target only
        if has_unfinished_output(target):
            return f" A job that writes it is running or was interrupted. {format_resume_hint(resolve_links(target))}"
    return ""


def format_resume_hint(target: Location) -> str:
    """Return the sentence that says how to resume or discard the unfinished output `target`."""
    return f"Run it again to continue, or remove what it left with `lakm discard {shlex.quote(str(target))}`."


def log_resumable_work(transaction: OutputTransaction[Any]) -> None:
    """Tell the user of a failed job that its work is kept."""
    hint = format_resume_hint(transaction.target)
    _logger.warning("The work so far is kept in %s. %s", transaction.staging_directory, hint)
