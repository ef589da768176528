"""Create a `JobContext` from the parameters that every job accepts."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from lakm_scale.display.progress import ProgressCallback, open_progress
from lakm_scale.execution.context import InputChecks, JobContext, JobScratch
from lakm_scale.execution.executors.base import Executor
from lakm_scale.execution.executors.registry import create_executor
from lakm_scale.execution.executors.thread_executor import ThreadExecutor
from lakm_scale.execution.profiler import Profiler
from lakm_scale.execution.resources import MemoryBudget
from lakm_scale.io.scratch import ScratchSpace, reclaim_scratch_if_due
from lakm_scale.limits import ResourceBudget


@contextmanager
def open_job(
    memory_limit: int | str | None = None,
    n_jobs: int | None = None,
    client: Any = None,
    progress: bool | ProgressCallback = False,
    scratch_dir: str | os.PathLike[str] | None = None,
) -> Iterator[JobContext]:
    """Yield the context of a new job. Its threads, connections and scratch files are released on exit.

    Parameters
    ----------
    memory_limit : int or str, optional
        Working memory of this process and of each worker, in bytes or as a size such as "2GB".
    n_jobs : int, optional
        Threads of this process and of each worker. By default all cores, up to the limit of joblib or
        `OMP_NUM_THREADS` in this process.
    client : object, optional
        Selects a registered executor, such as `DaskExecutor` for a `distributed.Client`. By default, threads.
    progress : bool or callable
        Show a progress bar, or call this with each `Progress` event.
    scratch_dir : path, optional
        Parent directory of the scratch files. By default the system's temporary directory.
    """
    budget = ResourceBudget.from_options(memory_limit, n_jobs)
    with ExitStack() as stack:
        progress_callback = stack.enter_context(open_progress(progress))
        executor: Executor | None = None
        if client is not None:
            worker_memory_limit = None if memory_limit is None else budget.memory_bytes
            executor = stack.enter_context(closing(create_executor(client, worker_memory_limit, n_jobs)))
        scratch = stack.enter_context(closing(JobScratch(ScratchSpace(scratch_dir))))
        local_executor = stack.enter_context(closing(ThreadExecutor(budget.n_jobs)))
        reclaim_scratch_if_due(scratch.parent_directory)
        yield JobContext(
            executor=executor or local_executor,
            local_executor=local_executor,
            memory=MemoryBudget(budget),
            scratch=scratch,
            profiler=Profiler(progress_callback),
            input_checks=InputChecks(),
        )
