"""Account the time, passes and tasks of a job to named phases, and emit its progress events."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lakm_scale.display.meter import Progress
from lakm_scale.display.progress import ProgressCallback, report_phase


@dataclass
class PhaseProfile:
    """The cost of one phase of a job. Work on an in-memory sample counts only toward `seconds`."""

    name: str
    seconds: float = 0.0  # excluding nested phases
    passes: int = 0
    bytes_read: int = 0
    tasks: int = 0
    resumed_tasks: int = 0  # those of `tasks` that were restored from a checkpoint

    def to_json(self) -> dict[str, Any]:
        """Return the entry of a report's `phases`. The keys are documented, and independent of the field names."""
        return {
            "name": self.name,
            "seconds": self.seconds,
            "passes": self.passes,
            "bytes_read": self.bytes_read,
            "tasks": self.tasks,
            "resumed_tasks": self.resumed_tasks,
        }


class Profiler:
    """The phases of one job.

    Parameters
    ----------
    progress_callback : callable
        Receives each `Progress` event.
    """

    def __init__(self, progress_callback: ProgressCallback) -> None:
        self.progress_callback = progress_callback
        self._phases: dict[str, PhaseProfile] = {}
        self._phase_stack = [PhaseProfile("work")]  # this root phase is not reported
        self._start_time = time.perf_counter()

    @property
    def phases(self) -> list[PhaseProfile]:
        """The phases so far, in the order in which they first started."""
        return list(self._phases.values())

    @property
    def current_phase_name(self) -> str:
        return self._phase_stack[-1].name

    @property
    def elapsed_seconds(self) -> float:
        """Wall-clock time since the job started."""
        return time.perf_counter() - self._start_time

    @contextmanager
    def profile_phase(self, name: str) -> Iterator[PhaseProfile]:
        """Account the enclosed work to the phase `name`, and not to the phase that encloses it."""
        phase = self._phases.setdefault(name, PhaseProfile(name))
        outer_phase = self._phase_stack[-1]
        start_time = time.perf_counter()
        self._phase_stack.append(phase)
        report_phase(self.progress_callback, name)
        try:
            yield phase
        finally:
            self._phase_stack.pop()
            report_phase(self.progress_callback, outer_phase.name)
            seconds = time.perf_counter() - start_time
            phase.seconds += seconds
            outer_phase.seconds -= seconds

    def record_read(self, n_bytes: int, is_full_pass: bool) -> None:
        """Add `n_bytes` of input to the current phase, and one pass if they cover the entire dataset."""
        self._phase_stack[-1].bytes_read += n_bytes
        self._phase_stack[-1].passes += is_full_pass

    def record_tasks(self, task_count: int = 0, resumed_task_count: int = 0) -> None:
        """Add to the task counts of the current phase."""
        self._phase_stack[-1].tasks += task_count
        self._phase_stack[-1].resumed_tasks += resumed_task_count

    def start_progress(self, total_rows: int | None) -> Callable[[int], None]:
        """Emit the first event of a pass over `total_rows`, and return the function that adds completed rows."""
        name = self.current_phase_name
        completed_rows = 0

        def add_rows(row_count: int) -> None:
            nonlocal completed_rows
            completed_rows += row_count
            self.progress_callback(Progress(name, completed_rows, total_rows))

        add_rows(0)
        return add_rows
