"""Where the tasks of a join by id run, and how large they are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.formats.arrow_memory import release_arrow_memory
from lakm_scale.limits import MIB

MAX_PARTITION_BYTES = 64 * MIB
_TASK_MEMORY_FACTOR = 6  # copies of a run or partition that a task holds at its peak


@dataclass(frozen=True)
class JoinContext:
    """The job in which a join runs.

    Attributes
    ----------
    job : JobContext
    make_directory : callable
        Returns a new scratch directory that lasts until the job ends.
    use_cluster : bool
        Whether the tasks may run on workers, which requires that those can reach the directory.
    max_rows : int or None
        The limit on the rows of the points.
    """

    job: JobContext
    make_directory: Callable[[], str]
    use_cluster: bool
    max_rows: int | None = None

    @property
    def partition_bytes(self) -> int:
        """The target size of a run or hash partition."""
        budget = self.job.task_budget if self.use_cluster else self.job.local_budget
        return min(MAX_PARTITION_BYTES, max(budget.memory_bytes // (2 * _TASK_MEMORY_FACTOR * budget.n_jobs), MIB))

    def run_tasks[T, R](self, function: Callable[[T], R], items: Sequence[T], is_portable: bool = True) -> list[R]:
        """Map `function` over `items`: on the cluster if they are `is_portable`, and otherwise on threads."""
        is_local = not (self.use_cluster and is_portable)
        task_bytes = _TASK_MEMORY_FACTOR * self.partition_bytes
        reduction = Reduction.collect(function, work_bytes=task_bytes, is_local=is_local)
        results: list[R] = self.job.run(reduction, items, None if is_local else [1] * len(items))
        release_arrow_memory()
        return results
