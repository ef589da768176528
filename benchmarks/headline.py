"""The default fit, Fast-Filtering and conversion on SIFT rows, compared with their peers. Builds missing data."""

import argparse
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import data
import numpy as np
from baseline_filtering import ALPHA_GRID, fit_fast_filtering
from data import DATA_DIRECTORY, WARM_UP_ROW_COUNT
from file_io import copy_and_sync, evict_page_cache, fill_page_cache, map_u8bin
from harness import compute_cost, parse_count, print_table
from peer_assignment import AssignerSettings
from peer_environment import install_peers, measure_peer
from peer_fit import RawInput, Trainer, fit_files, train_on_files, tune_on_file
from timing import Measurement, measure_in_subprocess, select_median

import lakm_scale

BASELINE_ROW_COUNT = 200_000
MAX_SMALL_K = 50  # above it, the runs are long, and the secondary ones are skipped
MAX_FAISS_K = 1000  # above it, faiss would train for many minutes
TRAINERS = [
    Trainer("faiss", 256),
    Trainer("e-means", 256),
    Trainer("faiss", 1024),
    Trainer("e-means", 1024),
    Trainer("e-means", 4096),
    Trainer("e-means", 4096, from_label_means=False),
]
LARGE_K_TRAINERS = [Trainer("e-means", 64), Trainer("e-means", 256)]


class Workload(NamedTuple):
    row_count: int
    cluster_count: int

    def build_store(self) -> Path:
        return data.build_store(self.row_count, self.cluster_count)

    def build_raw_input(self) -> RawInput:
        labels_path = data.build_labels(self.row_count, self.cluster_count)
        return RawInput(data.build_points(self.row_count), labels_path, self.cluster_count)

    def build_raw_files(self) -> list[Path]:
        raw_input = self.build_raw_input()
        return [raw_input.points_path, raw_input.labels_path]


WARM_UP_WORKLOAD = Workload(WARM_UP_ROW_COUNT, data.CLUSTER_COUNT)


class RunOptions(NamedTuple):
    repeat_count: int
    include_cold: bool


class FitResult(NamedTuple):
    cost: float
    alpha: float | None


class PeerFit(NamedTuple):
    settings: AssignerSettings
    warm: Measurement
    cold: Measurement | None


def fit_model(inputs: list[Path], options: dict) -> FitResult:
    model = lakm_scale.LearningAugmentedKMeans(random_state=0, progress=False, **options)
    model.fit(*inputs, labels_out=DATA_DIRECTORY / "lakm-labels.zarr", overwrite=True)
    return FitResult(model.inertia_, model.alpha_)


def run_fit_command(store: Path) -> None:
    command = ["lakm", "fit", store, "--out", DATA_DIRECTORY / "model", "--seed", "0", "--overwrite"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure_median(
    measure_once: Callable[[], Measurement], files: list[Path], repeat_count: int, cold: bool = False
) -> Measurement:
    """Return the run of median time, with `files` in the page cache, or evicted before each run if `cold`."""
    if not cold:
        fill_page_cache(*files)
    runs = []
    for _ in range(repeat_count):
        if cold:
            evict_page_cache(*files)
        runs.append(measure_once())
    return select_median(runs)


def measure_fit(
    workload: Workload, repeat_count: int, *, cold: bool = False, from_raw_files: bool = False, **options
) -> Measurement:
    def build_inputs(workload: Workload) -> list[Path]:
        return workload.build_raw_files() if from_raw_files else [workload.build_store()]

    inputs = build_inputs(workload)
    warm_up = (build_inputs(WARM_UP_WORKLOAD), options)
    measure_once = partial(measure_in_subprocess, fit_model, inputs, options, warm_up=warm_up)
    return measure_median(measure_once, inputs, repeat_count, cold)


def tune_peer_assignment(workload: Workload) -> list[AssignerSettings]:
    """Print the best settings of each library, and return them, fastest first."""
    points_path = data.build_points(WARM_UP_ROW_COUNT)
    centers = data.load_reference_centers(workload.cluster_count)
    trials = sorted(measure_peer(tune_on_file, library, points_path, centers).value for library in install_peers())
    rows = [[*trial.settings, f"{trial.seconds_per_row * workload.row_count:.1f}"] for trial in trials]
    print_table(["Assignment alone", "Block rows", "Python threads", "Seconds, extrapolated"], rows)
    return [trial.settings for trial in trials]


def measure_peer_training(workload: Workload, trainer: Trainer) -> Measurement:
    warm_up = (WARM_UP_WORKLOAD.build_raw_input(), Trainer(trainer.library, 64))
    return measure_peer(train_on_files, workload.build_raw_input(), trainer, warm_up=warm_up)


def measure_peer_fit(
    workload: Workload, trainer: Trainer, ranked_settings: list[AssignerSettings], options: RunOptions
) -> PeerFit:
    def measure_settings(settings: AssignerSettings, repeat_count: int, cold: bool = False) -> Measurement:
        arguments = (trainer, settings, DATA_DIRECTORY / "peer-labels.npy")
        warm_up = (WARM_UP_WORKLOAD.build_raw_input(), *arguments)
        measure_once = partial(measure_peer, fit_files, workload.build_raw_input(), *arguments, warm_up=warm_up)
        return measure_median(measure_once, workload.build_raw_files(), repeat_count, cold)

    # Trials on a slice are noisy, so at small k the two fastest settings run on all rows.
    finalists = ranked_settings[: 2 if workload.cluster_count <= MAX_SMALL_K else 1]
    warm_runs = {settings: measure_settings(settings, options.repeat_count) for settings in finalists}
    fastest = min(finalists, key=lambda settings: warm_runs[settings].seconds)
    cold_run = measure_settings(fastest, 1, cold=True) if options.include_cold else None
    return PeerFit(fastest, warm_runs[fastest], cold_run)


def format_cold_seconds(run: Measurement | None, extra_seconds: float = 0.0) -> str:
    return "" if run is None else f"{run.seconds + extra_seconds:.1f}"


def print_fit_table(workload: Workload, options: RunOptions) -> None:
    row_count, cluster_count = workload
    store = workload.build_store()
    is_small_k = cluster_count <= MAX_SMALL_K
    trainers = TRAINERS if cluster_count <= MAX_FAISS_K else LARGE_K_TRAINERS
    ranked_settings = tune_peer_assignment(workload)

    # All trainers share the fastest assignment, so the complete job is timed only with the fastest trainer.
    training_runs = {trainer: measure_peer_training(workload, trainer) for trainer in trainers}
    fastest_trainer = min(trainers, key=lambda trainer: training_runs[trainer].seconds)
    peer_fit = measure_peer_fit(workload, fastest_trainer, ranked_settings, options)
    raw_run = measure_fit(workload, options.repeat_count, from_raw_files=True) if is_small_k else None
    evict_page_cache(*workload.build_raw_files())

    cold_run = measure_fit(workload, options.repeat_count, cold=True) if options.include_cold else None
    warm_run = measure_fit(workload, options.repeat_count)
    command_run = measure_in_subprocess(run_fit_command, store) if is_small_k else None
    reference_cost = compute_cost(data.load_reference_centers(cluster_count), store)

    def format_row(name, run, cost, cold_run=None, extra_seconds=0.0):
        seconds = run.seconds + extra_seconds
        return [
            name,
            f"{seconds:.2f}",
            format_cold_seconds(cold_run, extra_seconds),
            f"{seconds / warm_run.seconds:.2f}",
            f"{cost / reference_cost:.5f}",
            "" if run is command_run else f"{run.peak_gb:.2f}",  # the command's memory is in another process
        ]

    rows = [format_row("**Default fit, store**", warm_run, warm_run.value.cost, cold_run)]
    if is_small_k:
        rows.append(format_row("Default fit, raw file and label file", raw_run, raw_run.value.cost))
        rows.append(format_row("`lakm fit`, store, with start-up", command_run, warm_run.value.cost))
    for trainer, run in training_runs.items():
        rows_per_center = min(trainer.rows_per_center, row_count // cluster_count)
        initialization = "from label means" if trainer.from_label_means else "without the labels"
        name = f"{trainer.library}, {rows_per_center:,} rows per center, {initialization}"
        extra_seconds = run.seconds - training_runs[fastest_trainer].seconds
        rows.append(format_row(name, peer_fit.warm, compute_cost(run.value, store), peer_fit.cold, extra_seconds))
    print(
        f"The peers assign with {peer_fit.settings.library}, in blocks of {peer_fit.settings.block_rows:,} rows "
        f"on {peer_fit.settings.python_thread_count} Python threads.\n"
    )
    title = f"{row_count:,} rows, k = {cluster_count}"
    print_table([title, "Warm, s", "Cold, s", "Time / ours", "Cost / reference", "Peak GB"], rows)


def print_default_fit_table(workload: Workload, options: RunOptions) -> None:
    """Time only the default fit of the store, to compare two versions of lakm_scale."""
    cold_run = measure_fit(workload, options.repeat_count, cold=True) if options.include_cold else None
    run = measure_fit(workload, options.repeat_count)
    title = f"{workload.row_count:,} rows, k = {workload.cluster_count}"
    figures = [f"{run.seconds:.2f}", format_cold_seconds(cold_run), f"{run.value.cost:.7g}", f"{run.peak_gb:.2f}"]
    print_table([title, "Warm, s", "Cold, s", "Cost", "Peak GB"], [["Default fit, store", *figures]])


def run_filtering_baseline(row_count: int, cluster_count: int) -> None:
    points = map_u8bin(data.build_points(WARM_UP_ROW_COUNT))
    labels = np.load(data.build_labels(WARM_UP_ROW_COUNT, cluster_count))
    fit_fast_filtering(points[:row_count], labels[:row_count], cluster_count)


def print_filtering_table(workload: Workload, options: RunOptions) -> None:
    row_count, cluster_count = workload
    cold_run = measure_fit(workload, 1, cold=True, method="fast-filtering") if options.include_cold else None
    run = measure_fit(workload, options.repeat_count, method="fast-filtering")
    baseline_run = measure_in_subprocess(
        run_filtering_baseline, BASELINE_ROW_COUNT, cluster_count, warm_up=(5000, cluster_count)
    )
    baseline_seconds = baseline_run.seconds * row_count / BASELINE_ROW_COUNT
    baseline_name = f"Naive baseline, extrapolated from {BASELINE_ROW_COUNT:,} rows"
    print_table(
        [f"Fast-Filtering, 15 guesses, {row_count:,} rows", "Warm, s", "Cold, s", "Time / ours", "Peak GB"],
        [
            ["**lakm_scale**", f"{run.seconds:.2f}", format_cold_seconds(cold_run), 1, f"{run.peak_gb:.2f}"],
            [baseline_name, f"{baseline_seconds:,.0f}", "", f"{baseline_seconds / run.seconds:.0f}", ""],
        ],
    )


def print_alpha_table(workload: Workload) -> None:
    """Compare the alpha that Fast-Filtering selects on a sample with the best one on all rows."""
    store = workload.build_store()
    fill_page_cache(store)
    selected = fit_model([store], {"method": "fast-filtering"})
    best = min(fit_model([store], {"method": "fast-filtering", "alpha": alpha}) for alpha in ALPHA_GRID)
    print_table(
        ["Selected alpha", "Best alpha", "Selected cost / best"],
        [[f"{selected.alpha:.3f}", f"{best.alpha:.3f}", f"{selected.cost / best.cost:.6f}"]],
    )


def convert_points(raw_input: RawInput, target: Path) -> None:
    lakm_scale.convert(raw_input.points_path, target, labels=raw_input.labels_path, progress=False, overwrite=True)


def copy_points(raw_input: RawInput, target: Path) -> None:
    copy_and_sync(raw_input.points_path, target)


def print_conversion_table(workload: Workload, options: RunOptions) -> None:
    functions = {"**Conversion**": convert_points, "Synced copy": copy_points}
    runs = {name: [] for name in functions}
    for _ in range(options.repeat_count):
        for name, function in functions.items():
            evict_page_cache(*workload.build_raw_files(), workload.build_store())
            with tempfile.TemporaryDirectory(prefix="conversion-", dir=DATA_DIRECTORY) as directory:
                warm_up = (WARM_UP_WORKLOAD.build_raw_input(), Path(directory, "warm-up"))
                target = Path(directory, "output")
                runs[name].append(measure_in_subprocess(function, workload.build_raw_input(), target, warm_up=warm_up))
    rows = [
        [
            name,
            f"{statistics.median(run.seconds for run in runs[name]):.1f}",
            ", ".join(f"{run.seconds:.1f}" for run in runs[name]),
            f"{max(run.peak_gb for run in runs[name]):.2f}",
        ]
        for name in functions
    ]
    print_table([f"{workload.row_count:,} rows, cold source", "Median, s", "Runs, s", "Peak GB"], rows)


TABLES = {
    "fit": print_fit_table,
    "filtering": print_filtering_table,
    "guesses": lambda workload, _: print_alpha_table(workload),
    "conversion": print_conversion_table,
    "default-fit": print_default_fit_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="by default all but default-fit, which fit includes")
    parser.add_argument("--rows", type=parse_count, nargs="+", default=[10**7, 10**8])
    parser.add_argument("-k", type=int, default=data.CLUSTER_COUNT)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm-only", action="store_true")
    parser.add_argument("--source", type=Path, help="a directory of photographs, or a .bvecs file")
    arguments = parser.parse_args()
    table_names = arguments.tables or ["fit", "filtering", "guesses", "conversion"]
    if "fit" in table_names:
        install_peers()  # report a missing interpreter before the data is built
    data.load_base_rows(arguments.source)
    WARM_UP_WORKLOAD.build_store()
    options = RunOptions(arguments.repeats, include_cold=not arguments.warm_only)
    for row_count in arguments.rows:
        for name in table_names:
            TABLES[name](Workload(row_count, arguments.k), options)


if __name__ == "__main__":
    main()
