"""Estimate, reserve and check the memory and disk space of a job."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, get_disk_space
from lakm_scale.limits import ResourceBudget

SCRATCH_OPTION = "scratch_dir (--scratch-dir)"


class MemoryBudget:
    """The memory of the client process, and how much of it the job keeps allocated between tasks.

    Parameters
    ----------
    total : ResourceBudget
        The job's `memory_limit` and `n_jobs`.
    """

    def __init__(self, total: ResourceBudget) -> None:
        self.total = total
        self._reserved_bytes = 0

    @property
    def reserved_bytes(self) -> int:
        return self._reserved_bytes

    @property
    def available(self) -> ResourceBudget:
        """The total budget minus the reserved bytes."""
        return copy.replace(self.total, memory_bytes=self.total.memory_bytes - self._reserved_bytes)

    def retain(self, n_bytes: int) -> None:
        """Reserve `n_bytes` until the job ends."""
        self._reserved_bytes += n_bytes

    @contextmanager
    def reserve(self, n_bytes: int) -> Iterator[None]:
        """Reserve `n_bytes` for the duration of the `with` block."""
        self._reserved_bytes += n_bytes
        try:
            yield
        finally:
            self._reserved_bytes -= n_bytes


class ResourceEstimate(NamedTuple):
    """The predicted cost of one stage of a job. Each `extra_` field is the most that the data can add to its base."""

    name: str
    passes: int = 0  # over the entire dataset
    extra_passes: int = 0
    partial_read_bytes: int = 0  # read outside those passes: slices and scratch files
    extra_partial_read_bytes: int = 0
    scratch_bytes: int = 0
    extra_scratch_bytes: int = 0
    n_tasks: int = 1
    task_bytes: int = 0  # memory of each running task
    pending_result_bytes: int = 0  # memory of the states that wait to be combined
    reserved_bytes: int = 0  # client memory during the stage, in addition to what earlier stages retain
    retained_bytes: int = 0  # client memory that stays allocated for later stages
    buffer_bytes: int = 0  # in addition to the tasks' memory, already limited to the available budget
    is_local: bool = False  # its tasks run in the client process on any executor
    is_optional: bool = False

    def as_optional(self) -> ResourceEstimate:
        """Return the estimate of the same stage if it may be skipped, in which all I/O counts as extra."""
        return self._replace(
            passes=0,
            extra_passes=self.passes + self.extra_passes,
            partial_read_bytes=0,
            extra_partial_read_bytes=self.partial_read_bytes + self.extra_partial_read_bytes,
            scratch_bytes=0,
            extra_scratch_bytes=self.scratch_bytes + self.extra_scratch_bytes,
            is_optional=True,
        )


class PassMemory(NamedTuple):
    """The memory of one reduction."""

    task_bytes: int  # of each running task
    pending_result_bytes: int  # of all states that wait for their siblings


def estimate_pass_memory(work_bytes: int, state_bytes: int, partition_count: int) -> PassMemory:
    """Estimate the memory of a `Reduction` with these `work_bytes` and `state_bytes`.

    A task holds two states while it combines them, and one state can be pending on each level of the tree.
    """
    tree_depth = (partition_count - 1).bit_length()
    return PassMemory(work_bytes + 2 * state_bytes, state_bytes * tree_depth)


def check_disk_space(writes: Iterable[tuple[Location | None, int, str]]) -> None:
    """Raise an AccessError if the planned writes to one file system together exceed its free space.

    Parameters
    ----------
    writes : iterable of (path, n_bytes, option)
        `option` names the parameter that sets `path`, for the error message. Object storage has no limit.
    """
    bytes_by_device = Counter[int]()
    for path, n_bytes, option in writes:
        space = get_disk_space(path) if path is not None and n_bytes else None
        if space is None:
            continue
        bytes_by_device[space.device] += n_bytes
        if bytes_by_device[space.device] > space.free_bytes:
            from dask.utils import format_bytes

            raise AccessError(  # unlike after an InputError, the checkpoints of an interrupted job are kept
                f"This job needs {format_bytes(bytes_by_device[space.device])} on the disk of {path}, which has "
                f"{format_bytes(space.free_bytes)} free. Free up space there, or move {option} to another disk."
            )
