"""Run reductions on threads of this process."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from lakm_scale.execution.cancellation import TaskCancelledError, cancellation_scope, is_in_task
from lakm_scale.execution.executors.base import Executor, RunOptions
from lakm_scale.execution.reduction_tree import ReductionTree, Span, TreeMerger
from lakm_scale.io.direct_io import get_buffer_pool


class ThreadExecutor(Executor):
    """Threads take partitions from a shared queue, so none waits for a scheduler. The caller is one of the threads.

    Parameters
    ----------
    max_threads : int
        Upper limit of `RunOptions.max_concurrency`, including the caller's thread.
    """

    def __init__(self, max_threads: int) -> None:
        self._max_threads = max_threads
        self._pool: ThreadPoolExecutor | None = None  # a job whose reductions have one partition each needs none
        self._pool_lock = threading.Lock()

    def run(self, tree: ReductionTree, options: RunOptions) -> Any:
        # A nested reduction must not wait for the pool that it runs on. A single partition runs outside a cancellation
        # scope, so that reductions nested in it can use the pool.
        if is_in_task() or len(tree.partitions) == 1:
            result = tree.compute_subtree(tree.root_span, {})
            options.on_done(tree.root_span)
            return result
        _buffer_pool = get_buffer_pool()  # this reference keeps the read buffers allocated until the run ends
        queue = _TaskQueue(tree, options.on_done)
        futures: list[Future[None]] = []
        try:
            for _ in range(min(options.max_concurrency, len(queue.pending_spans)) - 1):
                futures.append(self._get_pool().submit(queue.run_tasks, is_caller=False))
            queue.run_tasks(is_caller=True)
            for future in futures:
                if not future.cancel():
                    future.result()
        except BaseException:
            queue.cancel_event.set()
            # No task may still be writing files while the caller cleans up.
            wait([future for future in futures if not future.cancel()])
            raise
        queue.report_completed_spans()
        return queue.merger.get_result()

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)

    def _get_pool(self) -> ThreadPoolExecutor:
        with self._pool_lock:
            if self._pool is None:
                self._pool = ThreadPoolExecutor(max(self._max_threads - 1, 1), "lakm")
            return self._pool


class _TaskQueue:
    """The state that the threads of one run share."""

    def __init__(self, tree: ReductionTree, on_done: Callable[[Span], None]) -> None:
        self._tree = tree
        self._on_done = on_done
        self._completed_spans: deque[Span] = deque()
        self.pending_spans = deque(tree.iter_task_spans(lambda start: 1))
        self.merger = TreeMerger(tree)
        self.cancel_event = threading.Event()

    def run_tasks(self, is_caller: bool) -> None:
        """Run tasks until none is pending or the run is cancelled. A failure cancels the tasks of the other threads."""
        try:
            with cancellation_scope(self.cancel_event.is_set), suppress(TaskCancelledError):
                while span := self._pop_pending_span():
                    self.merger.add(span, self._tree.compute_subtree(span, {}))
                    self._completed_spans.append(span)
                    if is_caller:
                        self.report_completed_spans()
        except BaseException:
            self.cancel_event.set()
            raise

    def report_completed_spans(self) -> None:
        while self._completed_spans:
            self._on_done(self._completed_spans.popleft())

    def _pop_pending_span(self) -> Span | None:
        try:
            return self.pending_spans.popleft()
        except IndexError:
            return None
