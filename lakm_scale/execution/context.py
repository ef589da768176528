"""`JobContext`: the services of one job, and the single entry point for running a reduction."""

import operator
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from lakm_scale.execution.checkpoint.journal import CheckpointJournal, FileChecksum, is_file_intact
from lakm_scale.execution.executors.base import Executor, RunOptions
from lakm_scale.execution.long_tasks import LongTaskMonitor
from lakm_scale.execution.profiler import PhaseProfile, Profiler
from lakm_scale.execution.reduction import DaskChunks, Reduction, TaskProgress
from lakm_scale.execution.reduction_tree import ReductionTree, Span
from lakm_scale.execution.resources import MemoryBudget, estimate_pass_memory
from lakm_scale.io.locations import LocationLike, location_exists
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.scratch import ScratchSpace, get_default_scratch_directory
from lakm_scale.limits import ResourceBudget


class InputChecks:
    """Functions that raise if an input has changed since it was opened. They run after each pass over the input."""

    def __init__(self) -> None:
        self._checks: list[Callable[[], None]] = []

    def add(self, check: Callable[[], None]) -> None:
        self._checks.append(check)

    def run(self) -> None:
        for check in self._checks:
            check()


class JobScratch:
    """The scratch space of a job, which is deleted when the job ends unless a result has taken ownership of it."""

    def __init__(self, space: ScratchSpace) -> None:
        self._space = space

    @property
    def parent_directory(self) -> str | None:
        """The job's `scratch_dir` as an absolute path, or None for the system's temporary directory."""
        return self._space.parent_directory

    def make_path(self, name: str) -> str:
        """Return an unused path whose last component contains `name`."""
        return self._space.make_path(name)

    def spill_array(self, array: np.ndarray) -> FileArray:
        """Write `array` to a scratch file."""
        return self._space.spill_array(array)

    def release(self) -> ScratchSpace:
        """Transfer the existing files to the caller. They last until the returned object is garbage collected."""
        released = self._space
        self._space = ScratchSpace(released.parent_directory)
        return released

    def close(self) -> None:
        self._space.close()


@dataclass(frozen=True, eq=False, kw_only=True)
class JobContext:
    """The services of one job. Create it with `open_job`, and derive variants with `copy.replace`.

    Parameters
    ----------
    executor : Executor
        Runs the reductions.
    local_executor : Executor
        Runs the reductions that are declared `is_local`. Without a `client` it is `executor`.
    memory : MemoryBudget
    scratch : JobScratch
    profiler : Profiler
    input_checks : InputChecks
    journal : CheckpointJournal, optional
        Present in the context of a fit that can be resumed.
    trial_worker_budget : ResourceBudget, optional
        Replaces the budget of the executor's workers, to plan a job under other limits.
    """

    executor: Executor
    local_executor: Executor
    memory: MemoryBudget
    scratch: JobScratch
    profiler: Profiler
    input_checks: InputChecks
    journal: CheckpointJournal | None = None
    trial_worker_budget: ResourceBudget | None = None
    _states: dict[type, Any] = field(default_factory=dict, repr=False)

    @property
    def budget(self) -> ResourceBudget:
        """The total budget of this process."""
        return self.memory.total

    @property
    def local_budget(self) -> ResourceBudget:
        """The unreserved budget of this process."""
        return self.memory.available

    @property
    def task_budget(self) -> ResourceBudget:
        """The budget that concurrent tasks divide among themselves: that of each worker, or `local_budget`."""
        return self.get_worker_budget() or self.local_budget

    @property
    def is_resumed(self) -> bool:
        """Whether the job continues an interrupted run, so that much of its output may already be on disk."""
        return self.journal is not None and self.journal.was_resumed

    @property
    def scratch_dir(self) -> Path:
        """The parent directory of the scratch files."""
        return Path(self.scratch.parent_directory or get_default_scratch_directory())

    def get_worker_budget(self) -> ResourceBudget | None:
        """Return the budget of each worker process, or None if tasks use the budget of this process."""
        return self.trial_worker_budget or self.executor.get_worker_budget()

    def get_state[T](self, state_type: type[T]) -> T:
        """Return the job's only instance of `state_type`, in which a higher layer caches results.

        It is created without arguments on first use, and derived contexts return the same instance.
        """
        if state_type not in self._states:
            self._states.setdefault(state_type, state_type())
        return self._states[state_type]

    def make_scratch_directory(self, name: str) -> str:
        """Create a new scratch directory, and check that tasks can access it."""
        directory = self.scratch.make_path(name)
        os.makedirs(directory, exist_ok=True)
        self.require_worker_access(os.path.dirname(directory))
        return directory

    def require_worker_access(self, *locations: LocationLike) -> None:
        """Raise an InputError unless the executor's tasks can access all `locations`."""
        self.executor.check_workers({str(location): partial(location_exists, location) for location in locations})

    def profile_phase(self, name: str) -> AbstractContextManager[PhaseProfile]:
        """Account the enclosed work to the phase `name`. See `Profiler.profile_phase`."""
        return self.profiler.profile_phase(name)

    def count_concurrent_tasks(self, task_bytes: int, pending_bytes: int = 0, is_local: bool = False) -> int:
        """Return how many tasks fit in the budget of the process that runs them. Raises an InputError if none does.

        Parameters
        ----------
        task_bytes : int
            Memory of each running task.
        pending_bytes : int
            Memory of the states that wait to be combined.
        is_local : bool
            Whether the tasks run in this process regardless of the executor.
        """
        worker_budget = None if is_local else self.get_worker_budget()
        if worker_budget is not None:
            return worker_budget.get_thread_count(task_bytes, pending_bytes)
        return self.budget.get_thread_count(task_bytes, self.memory.reserved_bytes + pending_bytes)

    def map[P, R](self, function: Callable[[P], R], items: Sequence[P], task_bytes: int = 0) -> list[R]:
        """Return `[function(item) for item in items]`, computed on local threads that use `task_bytes` each."""
        return self.run(Reduction.collect(function, work_bytes=task_bytes, is_local=True), items) if items else []

    def run[P](
        self,
        reduction: Reduction[P, Any],
        partitions: Sequence[P],
        row_counts: Sequence[int] | TaskProgress | None = None,
    ) -> Any:
        """Run `reduction` on `partitions` and return its result.

        Parameters
        ----------
        reduction : Reduction
        partitions : sequence
            At least one. For the chunks of a Dask array pass `DaskChunks`, which cannot be checkpointed.
        row_counts : sequence of int, or TaskProgress, optional
            The input rows that each partition represents; `DaskChunks` supplies its own. With row counts the run is a
            pass over the input: it emits progress events, and runs the `input_checks` at the end. A `TaskProgress`
            requires a reduction that `is_long_running`.
        """
        if not partitions:
            raise ValueError("partitions must not be empty.")
        if isinstance(partitions, DaskChunks):
            if reduction.is_checkpointed:
                raise ValueError("A reduction over DaskChunks must have is_checkpointed=False.")
            row_counts = partitions.row_counts
        executor = self.local_executor if reduction.is_local else self.executor
        memory = estimate_pass_memory(reduction.work_bytes, reduction.state_bytes, len(partitions))
        options = RunOptions(
            name="call" if row_counts is None else self.profiler.current_phase_name.replace(" ", "_"),
            max_concurrency=self.count_concurrent_tasks(*memory, is_local=reduction.is_local),
            task_bytes=memory.task_bytes,
            state_bytes=reduction.state_bytes,
            combine_on_client=reduction.combine_on_client,
            is_long_running=reduction.is_long_running,
        )
        tree = ReductionTree(reduction.map_partition, partitions, reduction.combine, reduction.finalize)
        journal = self.journal if reduction.is_checkpointed else None
        if journal is not None:
            are_files_intact = partial(self._are_files_intact, executor)
            tree = journal.begin_step(tree, are_files_intact, must_pickle=not executor.shares_memory)
            self.profiler.record_tasks(resumed_task_count=tree.restored_partition_count)
        if isinstance(row_counts, TaskProgress):
            if journal is not None or not reduction.is_long_running:
                raise ValueError("TaskProgress requires is_long_running=True and is_checkpointed=False.")
            result = self._run_long_tasks(executor, tree, options, row_counts)
        else:
            result = self._run_tree(executor, tree, options, row_counts)
        if row_counts is not None:
            self.input_checks.run()
        return result if journal is None else journal.finish_step(result)

    def _run_tree(
        self, executor: Executor, tree: ReductionTree, options: RunOptions, row_counts: Sequence[int] | None
    ) -> Any:
        if row_counts is not None:
            self.profiler.record_tasks(len(row_counts))
            add_rows = self.profiler.start_progress(sum(row_counts))

            def report_span(span: Span) -> None:
                for row_count in row_counts[span.start : span.stop]:
                    add_rows(row_count)

            options = replace(options, on_done=report_span)
        if tree.is_restored(tree.root_span):  # loading one checkpoint needs no task
            result = tree.compute_subtree(tree.root_span, {})
            options.on_done(tree.root_span)
            return result
        return executor.run(tree, options)

    def _run_long_tasks(
        self, executor: Executor, tree: ReductionTree, options: RunOptions, progress: TaskProgress
    ) -> Any:
        add_rows = self.profiler.start_progress(progress.total_rows)
        if executor.shares_memory:
            return LongTaskMonitor(tree, add_rows).run(partial(executor.run, options=options))

        def report_span(span: Span) -> None:
            row_count = sum(map(progress.count_rows, tree.partitions[span.start : span.stop]))
            if row_count:
                add_rows(row_count)

        return executor.run(tree, replace(options, on_done=report_span))

    def _are_files_intact(self, executor: Executor, files: list[FileChecksum]) -> bool:
        options = RunOptions(name="check", max_concurrency=self.budget.n_jobs)
        return not files or bool(executor.run(ReductionTree(is_file_intact, files, operator.and_), options))
