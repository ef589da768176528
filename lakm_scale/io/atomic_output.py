"""Write outputs that appear complete or not at all, and that never replace files this package did not write."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lakm_scale.errors import InputError, StoreError
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, LocationLike, get_storage, list_names, resolve_location, supports_rename
from lakm_scale.io.storage.registry import is_remote_url
from lakm_scale.io.transactions.base import OutputTransaction, log_resumable_work
from lakm_scale.io.transactions.local import LocalOutputTransaction
from lakm_scale.io.transactions.object_store import ObjectOutputTransaction

type OutputPredicate = Callable[[Any], bool]  # whether a `Location` holds an output of one kind and nothing else

_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def stage_output(output: LocationLike, kind: str, is_same_kind: OutputPredicate, overwrite: bool) -> Iterator[Any]:
    """Yield a `Location` to build an output at. If the block succeeds, it is synced and replaces `output`.

    The other parameters are those of `check_replaceable`.
    """
    with open_output_transaction(output, kind) as transaction:
        check_replaceable(transaction.target, kind, is_same_kind, overwrite)
        staged = transaction.open_work_directory() / "new"
        yield staged
        check_replaceable(transaction.target, kind, is_same_kind, overwrite)
        transaction.commit(staged)


@contextmanager
def open_output_transaction(output: LocationLike, kind: str) -> Iterator[OutputTransaction[Any]]:
    """Become the only writer of `output`. A resumable work directory survives every failure but a permanent error.

    Parameters
    ----------
    output : path or Location
        A URL must have been resolved with `resolve_location`, which takes its credentials.
    kind : str
        What the output is, for messages, such as "store".
    """
    transaction = _create_transaction(output, kind)
    with translate_disk_full_errors(transaction.target):
        if not transaction.acquire():
            raise InputError(f"Another process is writing {transaction.target}. Wait for it, or choose another path.")
        try:
            transaction.recover()
            transaction.clean_staging_directory()
            yield transaction
        except BaseException as error:
            _clean_up_after_failure(transaction, error)
            raise
        else:
            transaction.delete_work_directory()
            transaction.clean_staging_directory()
        finally:
            transaction.release()


def _create_transaction(output: LocationLike, kind: str) -> OutputTransaction[Any]:
    if isinstance(output, str) and is_remote_url(output):
        raise InputError(f"The {kind} must be written to a local or mounted path, not to a URL.")
    location = resolve_location(output)
    target: Location = get_storage(location).check_output_location(location, kind)
    return LocalOutputTransaction(target) if supports_rename(target) else ObjectOutputTransaction(target)


def _clean_up_after_failure(transaction: OutputTransaction[Any], error: BaseException) -> None:
    with suppress(AccessError):  # the first failure is the one to report
        directory = transaction.resumable_directory
        if transaction.is_committed or is_permanent_error(error) or (directory and not list_names(directory)):
            transaction.delete_work_directory()
        transaction.clean_staging_directory()
    if transaction.resumable_directory is not None:
        log_resumable_work(transaction)


def is_permanent_error(error: BaseException) -> bool:
    """Return whether running the same job again would fail in the same way."""
    return isinstance(error, InputError | StoreError) and not isinstance(error, AccessError)


@contextmanager
def translate_disk_full_errors(target: Location) -> Iterator[None]:
    """Report a full disk or an exceeded quota as an `AccessError` that names the file, or else `target`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise AccessError(
            f"There is no space to write {error.filename or target} ({os.strerror(error.errno)}). "
            "Free some space there and run this again, or choose a path on another disk."
        ) from None


def check_replaceable(target: Location, kind: str, is_same_kind: OutputPredicate, overwrite: bool) -> None:
    """Raise `InputError` unless `target` is missing, an empty directory, or an output that may be overwritten.

    Parameters
    ----------
    target : Location
    kind : str
        What the output is, for messages.
    is_same_kind : callable
        Returns whether an existing `target` is an output of this kind and nothing else.
    overwrite : bool
        Whether such an output may be replaced.
    """
    if not target.exists() or (target.is_dir() and not list_names(target)):
        return
    if not is_same_kind(target):
        raise InputError(f"{target} exists and is not just a {kind}, so it was not modified. Choose another path.")
    if not overwrite:
        raise InputError(f"{target} already exists. Pass overwrite=True (--overwrite) to replace it.")


def check_file_replaceable(path: LocationLike, overwrite: bool) -> None:
    """Raise, before a job does its work, the error that `open_atomic_file` would raise after it."""
    check_replaceable(resolve_location(path), "file", _is_file, overwrite)


@contextmanager
def open_atomic_file(path: LocationLike, overwrite: bool) -> Iterator[Any]:
    """Yield a binary stream whose contents replace `path` if the block succeeds."""
    with stage_output(resolve_location(path), "file", _is_file, overwrite) as staged, staged.open("wb") as stream:
        yield stream


def _is_file(location: Location) -> bool:
    return location.is_file()
