"""Size limits, and the memory and thread budget of a job."""

import math
import os
import re
import sys
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

from lakm_scale.errors import InputError

MIB = 2**20
MAX_FEATURES = 65_536  # the squared norm of an 8-bit row must fit in 32 bits
MAX_CLUSTERS = 2**22
MAX_PARTITION_ROWS = 2**22  # sums of 8-bit values over one partition must fit in 32 bits
MAX_MAGNITUDE = 1e140  # sums of squares must stay within the range of float64
DEFAULT_MEMORY_LIMIT = 1400 * MIB  # with LIBRARY_BYTES, the process stays under 2 GB
LIBRARY_BYTES = 300 * MIB  # the interpreter, its libraries and the compiled kernels
_WORKER_MEMORY_FRACTION = 0.7  # above this fraction of its memory limit a Dask worker spills, and then pauses
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_BYTE_SIZE_PATTERN = re.compile(r"\d+(\.\d+)?(e\+?\d+)? *([kmgt]i?)?b?", re.IGNORECASE)


class MemoryRequirement(NamedTuple):
    """The limits that a job needs, in bytes. A field is 0 if the current limit is enough."""

    memory_limit: int = 0
    worker_bytes: int = 0  # the working memory of each worker, which is a fraction of its own limit
    worker_address: str | None = None  # of one worker that has less

    def merge(self, other: MemoryRequirement, growth: float = 1) -> MemoryRequirement:
        """Return the larger of each limit. A limit that `other` raises grows by at least the factor `growth`."""

        def raise_limit(n_bytes: int, other_bytes: int) -> int:
            return _round_up_to_mib(max(other_bytes, growth * n_bytes)) if other_bytes else n_bytes

        return MemoryRequirement(
            raise_limit(self.memory_limit, other.memory_limit),
            raise_limit(self.worker_bytes, other.worker_bytes),
            self.worker_address or other.worker_address,
        )


class MemoryLimitError(InputError):
    """A job needs more than the `limit_bytes` of its `memory_limit`, or more than a worker has."""

    def __init__(self, limit_bytes: int, requirement: MemoryRequirement) -> None:
        sentences = []
        if requirement.worker_bytes:
            required_mib = int((requirement.worker_bytes + LIBRARY_BYTES) / _WORKER_MEMORY_FRACTION) // MIB + 1
            sentences.append(
                f"Worker {requirement.worker_address} has too little memory for this job. "
                f"Give each worker at least {required_mib} MiB (dask worker --memory-limit {required_mib}MiB)."
            )
        if requirement.memory_limit:
            required_mib = requirement.memory_limit // MIB
            sentences.append(
                f"memory_limit is {limit_bytes / MIB:.0f} MiB, but this job needs {required_mib} MiB. "
                f"Raise memory_limit (--memory-limit) to at least '{required_mib}MiB'."
            )
        super().__init__(" ".join(sentences))
        self.limit_bytes = limit_bytes
        self.requirement = requirement

    def __reduce__(self) -> Any:
        return MemoryLimitError, (self.limit_bytes, self.requirement)


@dataclass(frozen=True)
class ResourceBudget:
    """The working memory and the threads of one process.

    Parameters
    ----------
    memory_bytes : int
        Working memory, including memory-mapped pages.
    n_jobs : int
        Maximum number of threads.
    worker_address : str, optional
        The Dask worker whose own memory limit determines `memory_bytes`, if any.
    is_default : bool
        Whether the job has no `memory_limit`, in which case workers use all of their own memory.
    own_budget : ResourceBudget, optional
        On a worker where `memory_limit` determines `memory_bytes`, the budget without that limit.
    """

    memory_bytes: int
    n_jobs: int
    worker_address: str | None = None
    is_default: bool = field(default=False, compare=False)
    own_budget: ResourceBudget | None = field(default=None, compare=False)

    @classmethod
    def from_options(cls, memory_limit: int | str | None = None, n_jobs: int | None = None) -> Self:
        """Validate a job's `memory_limit` (bytes, or a size such as "2GB") and `n_jobs`, and apply their defaults."""
        thread_count = (
            _get_default_thread_count() if n_jobs is None else _resolve_thread_count(n_jobs, _get_core_count())
        )
        return cls(_resolve_memory_limit(memory_limit), thread_count, is_default=memory_limit is None)

    @classmethod
    def for_worker(
        cls, address: str, worker_bytes: int | None, worker_threads: int, memory_limit: int | None, n_jobs: int | None
    ) -> ResourceBudget:
        """Compute the budget of a job on a Dask worker.

        Parameters
        ----------
        address : str
        worker_bytes : int or None
            The worker's memory limit, if it has one.
        worker_threads : int
        memory_limit, n_jobs : int or None
            The job's own limits, in bytes and threads. They can only lower those of the worker.
        """
        limit_bytes = min(worker_bytes or _get_system_memory(), _get_system_memory())
        usable_bytes = max(int(_WORKER_MEMORY_FRACTION * limit_bytes) - LIBRARY_BYTES, 0)
        thread_count = min(worker_threads, _resolve_thread_count(n_jobs, worker_threads))
        return cls(usable_bytes, thread_count, address).apply_memory_limit(memory_limit)

    def apply_memory_limit(self, memory_limit: int | None) -> ResourceBudget:
        """Return the budget of a job with `memory_limit` bytes on the worker that has this budget."""
        if memory_limit is None or self.memory_bytes < memory_limit:
            return self
        return replace(self, memory_bytes=memory_limit, worker_address=None, own_budget=self)

    def get_thread_count(self, task_bytes: int, reserved_bytes: int = 0) -> int:
        """Return how many tasks of `task_bytes` can run concurrently while `reserved_bytes` are in use.

        Raises a `MemoryLimitError` that names the required limit if not even one task fits.
        """
        task_capacity = (self.memory_bytes - reserved_bytes) // max(task_bytes, 1)
        if task_capacity >= 1:
            return min(self.n_jobs, task_capacity)
        required_bytes = _round_up_to_mib(max(task_bytes, 1) + reserved_bytes)
        if self.worker_address is None:
            raise MemoryLimitError(self.memory_bytes, MemoryRequirement(required_bytes))
        raise MemoryLimitError(self.memory_bytes, MemoryRequirement(0, required_bytes, self.worker_address))


def make_overflow_error(name: str) -> InputError:
    """Build the error for the input `name`, which has values above `MAX_MAGNITUDE`."""
    return InputError(f"{name} holds values beyond {MAX_MAGNITUDE:g}, too large to square and sum. Rescale them.")


def get_physical_memory() -> int:
    """Return the bytes of physical memory, regardless of a container's limit."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _resolve_memory_limit(memory_limit: int | str | None) -> int:
    if memory_limit is None:
        return min(DEFAULT_MEMORY_LIMIT, _get_system_memory() // 2)
    from dask.utils import parse_bytes

    if _BYTE_SIZE_PATTERN.fullmatch(str(memory_limit)) and parse_bytes(memory_limit) > 0:
        return int(parse_bytes(memory_limit))
    raise InputError(f"memory_limit must be a positive number of bytes or a size such as '2GB', got {memory_limit!r}.")


def _round_up_to_mib(n_bytes: float) -> int:
    return math.ceil(n_bytes / MIB) * MIB


@cache
def _get_system_memory() -> int:
    """Return the bytes of physical memory, or the limit of a container or a batch job if that is lower."""
    sizes = [get_physical_memory()]
    for directory in _list_cgroup_directories("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # cgroup v2 and v1
            with suppress(OSError, ValueError):  # the file is missing, or contains "max"
                sizes.append(int((directory / name).read_text()))
    return min(sizes)


@cache
def _get_core_count() -> int:
    """Return the cores in the CPU affinity mask, or the container's CPU quota, rounded up, if that is lower.

    Dask computes the same number, but importing it would take a tenth of the time of a small command.
    """
    core_counts = [os.process_cpu_count() or 1]
    for directory in _list_cgroup_directories("cpu", "cpu,cpuacct", "cpuacct,cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2 and v1
            with suppress(OSError, ValueError):  # a file is missing, or the quota is "max"
                quota, period = (int(value) for name in names for value in (directory / name).read_text().split())
                if quota > 0:  # cgroup v1 writes -1 for no quota
                    core_counts.append(math.ceil(quota / period))
    return min(core_counts)


def _list_cgroup_directories(*mount_names: str) -> list[Path]:
    """Return the cgroups of this process and all their ancestors, since a limit on any of them applies.

    `mount_names` are the directories in which distributions mount the controller under cgroup v1.
    """
    mounts = [_CGROUP_ROOT, *(_CGROUP_ROOT / name for name in mount_names)]
    directories = list(mounts)
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_PATH.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controllers in mount_names:
                cgroup = Path(path.lstrip("/"))
                mount = _CGROUP_ROOT / controllers
                directories += [mount / ancestor for ancestor in (cgroup, *cgroup.parents)]
    return list(dict.fromkeys(directories))


def _get_default_thread_count() -> int:
    """Return the threads for `n_jobs=None`: every core, unless `OMP_NUM_THREADS` or `joblib.parallel_config` has fewer.

    joblib sets `OMP_NUM_THREADS` in its worker processes, so that together they use each core once.
    """
    core_count = _get_core_count()
    thread_counts = [core_count]
    outermost_threads = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if outermost_threads.isdecimal() and int(outermost_threads) and not _has_environment_of_dask_workers():
        thread_counts.append(int(outermost_threads))
    if "joblib.parallel" in sys.modules:  # otherwise no configuration can be active
        _, joblib_n_jobs = sys.modules["joblib.parallel"].get_active_backend()
        thread_counts.append(_resolve_thread_count(joblib_n_jobs, core_count))
    return min(thread_counts)


def _has_environment_of_dask_workers() -> bool:
    """Return whether `OMP_NUM_THREADS` was meant for Dask workers, and this process is not a worker of any pool.

    To start a local worker, Dask sets these variables in the environment of the parent, and leaves them there.
    """
    is_set_by_dask = (
        os.environ["OMP_NUM_THREADS"] == "1" and {"MALLOC_TRIM_THRESHOLD_", "PYTHONHASHSEED"} <= os.environ.keys()
    )
    multiprocessing = sys.modules.get("multiprocessing")
    return is_set_by_dask and (multiprocessing is None or multiprocessing.parent_process() is None)


def _resolve_thread_count(n_jobs: int | None, core_count: int) -> int:
    if n_jobs is None:
        return core_count
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InputError(f"n_jobs must be a positive count, -1 (every core) or None, got {n_jobs!r}.")
    return int(n_jobs if n_jobs > 0 else max(1, core_count + 1 + n_jobs))
