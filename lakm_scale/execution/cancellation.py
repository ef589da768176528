"""Cooperative cancellation of running tasks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _TaskState(threading.local):
    is_cancelled: Callable[[], bool] | None = None  # None outside a cancellation scope


_task_state = _TaskState()


class TaskCancelledError(Exception):
    """Raised in a task after another task of the same reduction has failed, or the job has been interrupted."""


def raise_if_cancelled() -> None:
    """Raise TaskCancelledError if the calling thread's task is cancelled. Tasks call this between blocks."""
    is_cancelled = _task_state.is_cancelled
    if is_cancelled is not None and is_cancelled():
        raise TaskCancelledError


def is_in_task() -> bool:
    """Return whether the calling thread is inside a `cancellation_scope`."""
    return _task_state.is_cancelled is not None


@contextmanager
def cancellation_scope(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Make `raise_if_cancelled` on this thread raise whenever `is_cancelled()` returns True."""
    _task_state.is_cancelled = is_cancelled
    try:
        yield
    finally:
        _task_state.is_cancelled = None
