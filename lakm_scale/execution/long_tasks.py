"""Services for the tasks of a long-running reduction: progress within a task, and early release of a worker slot."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from lakm_scale.errors import InputError
from lakm_scale.execution.cancellation import TaskCancelledError, raise_if_cancelled
from lakm_scale.execution.reduction_tree import ReductionTree


class _TaskHooks(threading.local):
    report_progress: Callable[[int], None] | None = None
    release_slot: Callable[[], None] | None = None


_hooks = _TaskHooks()


def report_task_progress(row_count: int) -> None:
    """Report that the calling thread's task has completed `row_count` more rows. Raises if the task is cancelled.

    Only tasks in the client's process update the progress display. Other tasks are counted when they complete.
    """
    raise_if_cancelled()
    if _hooks.report_progress is not None:
        _hooks.report_progress(row_count)


def release_task_slot() -> None:
    """Let the executor start another task, since the calling one only waits for I/O from here on.

    This has no effect on an executor that defines no `task_slot_scope`.
    """
    if _hooks.release_slot is not None:
        _hooks.release_slot()


@contextmanager
def task_slot_scope(release_slot: Callable[[], None]) -> Iterator[None]:
    """Make `release_task_slot` on this thread call `release_slot`."""
    _hooks.release_slot = release_slot
    try:
        yield
    finally:
        _hooks.release_slot = None


class LongTaskMonitor:
    """Supervises a long-running reduction whose tasks run in this process.

    It forwards their progress to the thread that created it. If several tasks raise an InputError, it raises that of
    the first partition, regardless of timing: later partitions are cancelled, and earlier ones run to completion.

    Parameters
    ----------
    tree : ReductionTree
    add_rows : callable
        Receives each row count that a task reports.
    """

    def __init__(self, tree: ReductionTree, add_rows: Callable[[int], None]) -> None:
        self._tree = tree
        self._add_rows = add_rows
        self._caller_thread_id = threading.get_ident()
        self._unreported_row_counts: deque[int] = deque()
        self._errors: list[tuple[int, InputError]] = []  # with the index of their partition

    def run(self, run_tree: Callable[[ReductionTree], Any]) -> Any:
        """Return the result of the reduction, which `run_tree` executes."""
        state = run_tree(ReductionTree(self._map_partition, range(len(self._tree.partitions)), self._combine))
        if self._errors:
            _, first_error = min(self._errors)
            raise first_error
        self._flush_progress()
        return self._tree.finalize_if_root(self._tree.root_span, state)

    def _map_partition(self, index: int) -> Any:
        """Return the state of a partition, or None if it or an earlier partition is invalid."""
        _hooks.report_progress = partial(self._report_progress, index)
        try:
            report_task_progress(0)
            return self._tree.map_partition(self._tree.partitions[index])
        except InputError as error:
            self._errors.append((index, error))
        except TaskCancelledError:
            if not self._has_earlier_error(index):
                raise
        finally:
            _hooks.report_progress = None
        return None

    def _combine(self, left: Any, right: Any) -> Any:
        return None if self._errors else self._tree.combine(left, right)

    def _has_earlier_error(self, index: int) -> bool:
        return any(failed_index < index for failed_index, _ in self._errors)

    def _report_progress(self, index: int, row_count: int) -> None:
        if row_count:
            self._unreported_row_counts.append(row_count)
        if self._has_earlier_error(index):
            raise TaskCancelledError
        if threading.get_ident() == self._caller_thread_id:
            self._flush_progress()

    def _flush_progress(self) -> None:
        while self._unreported_row_counts:
            self._add_rows(self._unreported_row_counts.popleft())
