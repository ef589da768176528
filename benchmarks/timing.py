"""Measure elapsed time and peak memory. The peers' interpreter imports this module too."""

import multiprocessing
import resource
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

MAX_CALL_COUNT = 30
REPEAT_BUDGET_SECONDS = 0.3
LONG_CALL_SECONDS = 4


class TimedCall(NamedTuple):
    seconds: float
    value: Any


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float  # resident memory, including mapped pages and libraries
    value: Any


def time_call(function: Callable, *arguments) -> TimedCall:
    start_time = time.perf_counter()
    value = function(*arguments)
    return TimedCall(time.perf_counter() - start_time, value)


def measure_min_seconds(function: Callable, *arguments) -> float:
    """Return the minimum time of repeated calls in this process.

    The first call loads kernels, so it does not count toward `REPEAT_BUDGET_SECONDS`. A call that takes at least
    `LONG_CALL_SECONDS` is not repeated.
    """
    times = [time_call(function, *arguments).seconds]
    while times[0] < LONG_CALL_SECONDS and len(times) < MAX_CALL_COUNT and sum(times[1:]) < REPEAT_BUDGET_SECONDS:
        times.append(time_call(function, *arguments).seconds)
    return min(times)


def measure_call(function: Callable, arguments: tuple, warm_up: tuple | None) -> Measurement:
    """Measure `function(*arguments)` in this process.

    `function(*warm_up)` runs first, unless `warm_up` is None, so that the time excludes imports and kernel loading.
    """
    if warm_up is not None:
        function(*warm_up)
    call = time_call(function, *arguments)
    return Measurement(call.seconds, get_peak_bytes() / 1e9, call.value)


def measure_in_subprocess(function: Callable, *arguments, warm_up: tuple | None = None) -> Measurement:
    """Run `measure_call` in a new process of this interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_call, function, arguments, warm_up).result()


def select_median[T: (Measurement, TimedCall)](runs: Iterable[T]) -> T:
    """Return the run of median time."""
    sorted_runs = sorted(runs, key=lambda run: run.seconds)
    return sorted_runs[len(sorted_runs) // 2]


def get_peak_bytes(pid: int | str = "self") -> int:
    status_path = Path(f"/proc/{pid}/status")
    if status_path.exists():  # `ru_maxrss` would start from the size of the parent process
        return 1024 * int(status_path.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
