"""The location and the lifetime of an unfinished fit's journal, seed and scratch space."""

import logging
import os
import secrets
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import replace
from pathlib import Path
from stat import S_ISVTX
from typing import NamedTuple

from lakm_scale.errors import StoreError
from lakm_scale.execution.checkpoint.journal import CheckpointJournal
from lakm_scale.execution.checkpoint.serialization import (
    CheckpointRecord,
    load_checkpoint_record,
    register_record_types,
)
from lakm_scale.execution.context import JobContext, JobScratch
from lakm_scale.execution.worker_access import require_directory_access
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, delete_recursively, list_names
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.store.label_destination import LabelDestination, ScratchDestination

_HEADER_NAME = "fit"
_SCRATCH_PREFIX = "lakm-fit-"
_SEED_BITS = 128  # the entropy that NumPy's SeedSequence draws by default
_logger = logging.getLogger("lakm_scale")

# The last interrupted fit of this process that had no output path, by its fingerprint and scratch_dir.
_interrupted_fits: dict[tuple[str, str | None], ScratchDestination] = {}


class CheckpointedFit(NamedTuple):
    """What a fit uses in order to be resumable."""

    context: JobContext  # with a journal and persistent scratch space
    destination: LabelDestination
    seed: int


class _FitHeader(NamedTuple):
    """What a rerun must know before its first step."""

    seed: int
    scratch_directory: str


register_record_types({"fit_header": _FitHeader})


class _PersistentScratch(ScratchSpace):
    """Scratch space that outlives the process, and returns the same sequence of paths in every run."""

    def __init__(self, parent_directory: str | None, directory: str) -> None:
        super().__init__(parent_directory)
        self._persistent_directory = directory
        self._path_counts = Counter[str]()

    def make_path(self, name: str) -> str:
        if not _is_own_scratch_directory(self._persistent_directory):
            os.mkdir(self._persistent_directory, 0o700)
        self._path_counts[name] += 1
        return f"{self._persistent_directory}/{name}-{self._path_counts[name]}"

    def close(self) -> None:
        """Keep the directory. `open_checkpointed_fit` deletes it unless the fit can be resumed."""


@contextmanager
def open_checkpointed_fit(
    context: JobContext, destination: LabelDestination | None, fingerprint: str, seed: int | None
) -> Iterator[CheckpointedFit]:
    """Resume the interrupted fit with the same `fingerprint`, or start a new one.

    Parameters
    ----------
    context : JobContext
        The yielded context is derived from it.
    destination : LabelDestination or None
        Its staging directory holds the journal. Without one, only this process can resume the fit.
    fingerprint : str
        Digest of the input and the parameters.
    seed : int or None
        If None, the yielded seed is that of the interrupted fit, or a random one.
    """
    scratch_parent = context.scratch.parent_directory
    if destination is None:
        destination = _interrupted_fits.pop((fingerprint, scratch_parent), None) or ScratchDestination(scratch_parent)
        _interrupted_fits.clear()
    previous_scratch_directories = _find_scratch_directories(destination.staging_directory)
    work_directory = destination.begin(fingerprint)
    is_temporary = isinstance(destination, ScratchDestination)
    header = _prepare_header(work_directory, str(work_directory if is_temporary else context.scratch_dir), seed)
    for orphan in previous_scratch_directories - {header.scratch_directory}:
        delete_recursively(Path(orphan))
    journal = CheckpointJournal(work_directory)
    scratch = JobScratch(_PersistentScratch(scratch_parent, header.scratch_directory))
    if journal.was_resumed:
        _logger.warning("Continuing the interrupted fit.")
    is_resumable = False
    try:
        require_directory_access(context, work_directory)
        yield CheckpointedFit(replace(context, scratch=scratch, journal=journal), destination, header.seed)
    except BaseException as error:
        # The corrupt file may be one of the checkpoints, and keeping it would make every rerun fail.
        is_corrupt = journal.was_resumed and isinstance(error, StoreError | FileNotFoundError)
        with suppress(AccessError):
            is_resumable = not is_corrupt and journal.has_records()
        destination.abort(is_resumable, error)
        if is_resumable and isinstance(destination, ScratchDestination):
            _interrupted_fits[fingerprint, scratch_parent] = destination
        if is_corrupt and isinstance(error, FileNotFoundError):
            raise StoreError(
                f"The file {error.filename} of the interrupted fit is missing. Run the fit again to restart it."
            ) from None
        raise
    finally:
        if not is_resumable and _is_own_scratch_directory(header.scratch_directory):
            delete_recursively(Path(header.scratch_directory))


def delete_fit_scratch(staging_directory: Location) -> None:
    """Delete the scratch space of the unfinished fits whose journals are in `staging_directory`."""
    for directory in _find_scratch_directories(staging_directory):
        delete_recursively(Path(directory))


def _is_own_scratch_directory(path: str) -> bool:
    """Test a path that was read from a header, before anything is written to it or deleted.

    In a sticky directory such as /tmp, another user may have created it. Elsewhere the owner is not checked, since
    network file systems map user ids.
    """
    if not os.path.basename(path).startswith(_SCRATCH_PREFIX) or not os.path.isdir(path) or os.path.islink(path):
        return False
    return os.stat(path).st_uid == os.getuid() or not os.stat(os.path.dirname(path)).st_mode & S_ISVTX


def _prepare_header(work_directory: Location, scratch_parent: str, seed: int | None) -> _FitHeader:
    """Load or create the header. If the scratch directory must move, only the steps that used it are lost."""
    header = _try_load_header(work_directory)
    if header is None:
        for name in list_names(work_directory):
            delete_recursively(work_directory / name)
        header = _FitHeader(secrets.randbits(_SEED_BITS) if seed is None else seed, scratch_directory="")
    path = header.scratch_directory
    is_foreign = os.path.lexists(path) and not _is_own_scratch_directory(path)
    if is_foreign or os.path.dirname(path) != scratch_parent:
        header = header._replace(scratch_directory=os.path.join(scratch_parent, _SCRATCH_PREFIX + uuid.uuid4().hex))
        CheckpointRecord(header).save(work_directory / _HEADER_NAME)
    return header


def _find_scratch_directories(staging_directory: Location | None) -> set[str]:
    if staging_directory is None:
        return set()
    headers = filter(None, (_try_load_header(staging_directory / name) for name in list_names(staging_directory)))
    return {header.scratch_directory for header in headers if _is_own_scratch_directory(header.scratch_directory)}


def _try_load_header(work_directory: Location) -> _FitHeader | None:
    with suppress(FileNotFoundError, NotADirectoryError, StoreError):
        return load_checkpoint_record(work_directory / _HEADER_NAME)
    return None
