"""The interface of the backends that run reductions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from lakm_scale.execution.reduction_tree import ReductionTree, Span
from lakm_scale.limits import ResourceBudget


def ignore_span(span: Span) -> None:
    """The `on_done` callback of a run that shows no progress."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How to schedule one reduction. No option affects its result.

    Parameters
    ----------
    name : str
        Prefix of the task names, for dashboards.
    max_concurrency : int
        How many tasks fit in the budget of a worker process.
    task_bytes : int
        Peak memory of one running task.
    state_bytes, combine_on_client, is_long_running
        As in `Reduction`.
    on_done : callable
        Called on the caller's thread with each completed span. Together these spans cover each partition once.
    """

    name: str = "call"
    max_concurrency: int = 1
    task_bytes: int = 0
    state_bytes: int = 0
    combine_on_client: bool = False
    is_long_running: bool = False
    on_done: Callable[[Span], None] = ignore_span


class Executor(ABC):
    """Runs the tasks of reductions. A subclass implements `run`; the other defaults suit tasks in this process.

    Attributes
    ----------
    shares_memory : bool
        Whether tasks run in this process, and so can use its arrays, closures and local files.
    """

    shares_memory: ClassVar[bool] = True

    @abstractmethod
    def run(self, tree: ReductionTree, options: RunOptions) -> Any:
        """Return the state of the root of `tree`, computing each node with `tree.compute_subtree`.

        After an error or an interrupt, no task may still be running when the exception leaves this method.
        """

    @property
    def dask_scheduler(self) -> Any:
        """The `scheduler` argument with which to compute a user's Dask collection. None selects Dask's default."""
        return None

    def get_worker_budget(self) -> ResourceBudget | None:
        """Return the budget of each worker process, or None if tasks use the budget of this process."""
        return None

    def check_workers(self, access_probes: Mapping[str, Callable[[], bool]]) -> None:
        """Raise an InputError unless every probe returns True in every worker process.

        `access_probes` maps a path or URL, which the error names, to a picklable function that tries to access it.
        """
        return None

    def close(self) -> None:
        """Release threads and connections when the job ends."""
        return None
