"""Convert and fit generated rows at sizes beyond memory. "Scaling" in `docs/benchmarks.md` describes the method.

`narrow` is 10^9 x 16 uint8 (21 GB of disk), and `wide` 2.5 x 10^8 x 128 (34 GB). Each also runs at 10^7 rows.
"""

import argparse
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import data
import numpy as np
from data import CLUSTER_COUNT, DATA_DIRECTORY, WARM_UP_ROW_COUNT
from file_io import evict_page_cache, fault_in_pages, fill_page_cache
from harness import format_phases, parse_count, print_table
from shapes import ERROR_RATE
from timing import Measurement, measure_in_subprocess, select_median, time_call

import lakm_scale

TRIAL_BYTES = 2**30  # read with each `ReadSettings`, to select the fastest
RESERVED_DISK_BYTES = 2 * 10**9
GENERATION_BLOCK_BYTES = 2**20


class Case(NamedTuple):
    row_count: int
    feature_count: int
    include_reads: bool

    @property
    def disk_bytes(self) -> int:
        """Per row: the point, its input index, and one label byte (first the prediction, then the result)."""
        return self.row_count * (self.feature_count + 4 + 1)


CASES = {"narrow": Case(10**9, 16, include_reads=False), "wide": Case(250_000_000, 128, include_reads=True)}


class BaseFiles(NamedTuple):
    points: Path
    labels: Path


class ReadSettings(NamedTuple):
    reader: str
    thread_count: int


class StepResult(NamedTuple):
    run: Measurement
    remark: str


def build_base_files(feature_count: int) -> BaseFiles:
    """Build the first features of the real descriptors, shuffled, and their corrupted reference labels."""

    def write_points(path: Path) -> None:
        np.save(path, np.random.default_rng(0).permutation(data.load_base_rows()[:, :feature_count]))

    def write_labels(path: Path) -> None:
        rows = np.load(points_path)
        centers = lakm_scale.reference_clustering(rows[::10], CLUSTER_COUNT, random_state=0, progress=False).centers
        np.save(path, lakm_scale.corrupt(rows, centers, ERROR_RATE, random_state=0, progress=False).astype(np.int8))

    points_path = data.build_once(f"real-{feature_count}.npy", write_points)
    return BaseFiles(points_path, data.build_once(f"real-{feature_count}-labels-{CLUSTER_COUNT}.npy", write_labels))


class RepeatedArray:
    """`base` repeated to `row_count` rows, as a chunked array that generates each slice on demand.

    With `jitter`, the two lowest bits of each value are flipped at random, so it changes by at most 3.
    """

    def __init__(self, base: np.ndarray, row_count: int, jitter: bool) -> None:
        self.shape = (row_count, *base.shape[1:])
        self.dtype = base.dtype
        self.chunks = (1, *base.shape[1:])
        self.generation_cpu_seconds = 0.0
        self._base = base
        self._block_rows = GENERATION_BLOCK_BYTES // base[:1].nbytes
        self._noise = (
            np.random.default_rng(0).integers(0, 4, 2 * GENERATION_BLOCK_BYTES, base.dtype) if jitter else None
        )

    def __getitem__(self, rows: slice) -> np.ndarray:
        start_time = time.thread_time()
        start, stop, _ = rows.indices(self.shape[0])
        rng = np.random.default_rng(start)
        result = np.empty((stop - start, *self.shape[1:]), self.dtype)
        offset = 0
        while offset < len(result):
            block = self._base[(start + offset) % len(self._base) :][: min(self._block_rows, len(result) - offset)]
            if self._noise is None:
                result[offset : offset + len(block)] = block
            else:
                noise = self._noise[rng.integers(GENERATION_BLOCK_BYTES) :][: block.size].reshape(block.shape)
                np.bitwise_xor(block, noise, out=result[offset : offset + len(block)])
            offset += len(block)
        self.generation_cpu_seconds += time.thread_time() - start_time
        return result


def convert_generated_rows(row_count: int, feature_count: int, store: Path) -> float:
    """Write `store`, and return the CPU seconds spent on generating its rows."""
    files = build_base_files(feature_count)
    points = RepeatedArray(np.load(files.points), row_count, jitter=True)
    labels = RepeatedArray(np.load(files.labels), row_count, jitter=False)
    lakm_scale.convert(points, store, labels=labels, overwrite=True, progress=False)
    return points.generation_cpu_seconds + labels.generation_cpu_seconds


def fit_store(store: Path) -> dict:
    model = lakm_scale.LearningAugmentedKMeans(random_state=0, progress=False)
    return dict(model.fit(store, labels_out=store.with_suffix(".labels")).report_)


def _read_into_buffer(files: list[Path], open_flags: int) -> None:
    buffer = mmap.mmap(-1, 2**23, flags=mmap.MAP_PRIVATE)  # page-aligned, as O_DIRECT requires
    buffer.madvise(mmap.MADV_HUGEPAGE)
    for path in files:
        descriptor = os.open(path, os.O_RDONLY | open_flags)
        while os.readv(descriptor, [buffer]) == len(buffer):
            pass
        os.close(descriptor)


def _read_through_mmap(files: list[Path]) -> None:
    for path in files:
        fault_in_pages(path)


READERS = {
    "O_DIRECT": partial(_read_into_buffer, open_flags=os.O_DIRECT),
    "buffered reads": partial(_read_into_buffer, open_flags=0),
    "mmap": _read_through_mmap,
}
READERS_BY_STEP = {
    "Cold read, bypassing the page cache": ["O_DIRECT"],
    "Cold read, through the page cache": ["buffered reads", "mmap"],
}


def read_files(files: list[Path], settings: ReadSettings) -> None:
    """Read every byte into memory, without processing it."""
    thread_count = settings.thread_count
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(READERS[settings.reader], [files[index::thread_count] for index in range(thread_count)]))


def list_chunk_files(store: Path) -> list[Path]:
    return sorted(store.rglob("c.*"))


def tune_read_settings(store: Path, readers: list[str]) -> ReadSettings:
    """Return the reader and thread count that are fastest on the first `TRIAL_BYTES` of the cold store."""
    files = list_chunk_files(store)
    trial_files = files[: np.searchsorted(np.cumsum([path.stat().st_size for path in files]), TRIAL_BYTES) + 1]

    def time_trial(settings: ReadSettings) -> float:
        evict_page_cache(*trial_files)
        return time_call(read_files, trial_files, settings).seconds

    return min(
        (ReadSettings(reader, thread_count) for reader in readers for thread_count in (2, 8, 32)), key=time_trial
    )


def measure_fit(store: Path, warm_up_store: Path, prepare_page_cache: Callable, repeat_count: int) -> Measurement:
    """Return the run of median time."""
    runs = []
    for _ in range(repeat_count):
        prepare_page_cache(store)
        runs.append(measure_in_subprocess(fit_store, store, warm_up=(warm_up_store,)))
        shutil.rmtree(store.with_suffix(".labels"))
        shutil.rmtree(warm_up_store.with_suffix(".labels"))
    return select_median(runs)


def run_steps(case: Case, directory: Path, repeat_count: int, include_warm_fit: bool) -> dict[str, StepResult]:
    store = directory / f"{case.row_count}.zarr"
    warm_up_store = directory / "warm-up.zarr"
    warm_up = (WARM_UP_ROW_COUNT, case.feature_count, warm_up_store)
    run = measure_in_subprocess(convert_generated_rows, case.row_count, case.feature_count, store, warm_up=warm_up)
    results = {"Conversion": StepResult(run, f"includes {run.value:.1f} CPU seconds of generating the rows")}
    fit_steps = {"Fit, cold": evict_page_cache}
    if include_warm_fit:
        fit_steps["Fit, warm"] = fill_page_cache
    for step, prepare_page_cache in fit_steps.items():
        run = measure_fit(store, warm_up_store, prepare_page_cache, repeat_count)
        report = run.value
        remark = f"passes: {report['passes']}; cost per row {report['cost'] / case.row_count:,.0f}"
        results[step] = StepResult(run, f"{remark}; {format_phases(report)}")
    if case.include_reads:
        for step, readers in READERS_BY_STEP.items():
            settings = tune_read_settings(store, readers)
            evict_page_cache(store)
            warm_up = (list_chunk_files(warm_up_store), settings)
            run = measure_in_subprocess(read_files, list_chunk_files(store), settings, warm_up=warm_up)
            fit_ratio = results["Fit, cold"].run.seconds / run.seconds
            remark = f"{settings.reader}, {settings.thread_count} threads; the cold fit takes {fit_ratio:.2f}x"
            results[step] = StepResult(run, remark)
    shutil.rmtree(store)
    return results


def print_case_table(case: Case, small_row_count: int, repeat_count: int) -> None:
    build_base_files(case.feature_count)
    small_case = case._replace(row_count=small_row_count)
    required_bytes = max(case.disk_bytes, small_case.disk_bytes) + RESERVED_DISK_BYTES
    free_bytes = shutil.disk_usage(DATA_DIRECTORY).free
    if free_bytes < required_bytes:
        raise SystemExit(
            f"{DATA_DIRECTORY} has {free_bytes / 1e9:.1f} GB free, and this case needs {required_bytes / 1e9:.1f} GB. "
            "Lower --rows, or set LAKM_BENCH_DATA to a directory on another disk."
        )
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fits_in_page_cache = case.disk_bytes < memory_bytes / 2
    with tempfile.TemporaryDirectory(prefix="scale-", dir=DATA_DIRECTORY) as directory:
        small_results = run_steps(small_case, Path(directory), max(repeat_count, 3), fits_in_page_cache)
        large_results = run_steps(case, Path(directory), repeat_count, fits_in_page_cache)

    def format_row(step: str, row_count: int, result: StepResult) -> list[str]:
        seconds_per_row = result.run.seconds / row_count
        return [
            step,
            f"{row_count:,}",
            f"{result.run.seconds:.2f}",
            f"{1e9 * seconds_per_row:.1f}",
            f"{seconds_per_row / (small_results[step].run.seconds / small_row_count):.2f}",
            f"{result.run.peak_gb:.2f}",
            result.remark,
        ]

    rows = []
    for step in large_results:
        rows.append(format_row(step, small_row_count, small_results[step]))
        rows.append(format_row(step, case.row_count, large_results[step]))
    title = f"{case.feature_count} uint8 features"
    ratio_title = f"Time per row / that at {small_row_count:,} rows"
    print_table([title, "Rows", "Seconds", "ns per row", ratio_title, "Peak GB", "Remarks"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rows", type=parse_count, help="replaces the row count of the case")
    parser.add_argument("--small-rows", type=parse_count, default=10**7, help="the baseline of the time per row")
    parser.add_argument("--repeats", type=int, default=1, help="fits of the large store; the median is reported")
    arguments = parser.parse_args()
    case = CASES[arguments.case]
    print_case_table(case._replace(row_count=arguments.rows or case.row_count), arguments.small_rows, arguments.repeats)


if __name__ == "__main__":
    main()
