"""The per-dimension methods with 15 guesses of alpha, compared with naive implementations of the paper's algorithms.

lakm_scale's time is a complete fit of a store in the page cache, including the final labels. The baselines are timed
stage by stage on a slice, and extrapolated. "Naive" runs every stage for every guess, as the paper does. "Tuned" splits
the columns once for all guesses.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import data
import numpy as np
from baseline_filtering import compute_baseline_cost
from baseline_per_dimension import COORDINATE_ESTIMATORS, estimate_coordinates, get_alpha_grid, split_columns
from data import CLUSTER_COUNT, WARM_UP_ROW_COUNT
from file_io import fill_page_cache
from harness import format_phases, print_table
from shapes import ERROR_RATE
from timing import measure_in_subprocess, time_call

from lakm_scale import LearningAugmentedKMeans, convert, corrupt, open_store, reference_clustering

SIFT_ROW_COUNT = 10**8
HIGGS_ROW_COUNT = 11 * 10**6
SKEWED_ROW_COUNT = 6_250_000
SLICE_VALUE_COUNT = 10**8
COLUMN_VALUE_COUNT = 16 * 10**6
HIGGS_DISTRIBUTIONS = [
    *["lognormal", "normal", "uniform", "lognormal", "uniform"],  # the lepton and the missing energy
    *["lognormal", "normal", "uniform", "ternary"] * 4,  # the jets
    *["lognormal"] * 7,  # the invariant masses
]
DATASETS = ["sift", "higgs", "skewed"]


class BaselineSeconds(NamedTuple):
    naive: float
    tuned: float


def generate_higgs_rows(row_count: int) -> np.ndarray:
    """Generate rows whose features are distributed roughly like those of HIGGS."""
    rng = np.random.default_rng(0)
    rows = np.empty((row_count, len(HIGGS_DISTRIBUTIONS)), np.float32)
    for index, distribution in enumerate(HIGGS_DISTRIBUTIONS):
        normal_values = rng.standard_normal(row_count, np.float32)
        match distribution:
            case "lognormal":
                rows[:, index] = np.exp(0.45 * normal_values)
            case "normal":
                rows[:, index] = normal_values
            case "uniform":
                rows[:, index] = rng.uniform(-1.74, 1.74, row_count)
            case "ternary":
                rows[:, index] = 1.1 * rng.choice([0, 0, 1, 2], row_count)
    return rows


def build_higgs_store(row_count: int) -> Path:
    def write_store(path: Path) -> None:
        rows = generate_higgs_rows(row_count)
        centers = reference_clustering(rows[:200_000], CLUSTER_COUNT, random_state=0).centers
        convert(rows, path, labels=corrupt(rows, centers, ERROR_RATE, random_state=0))

    return data.build_once(f"higgs-{row_count}-{CLUSTER_COUNT}.zarr", write_store)


def fit_store(method: str, store: Path, memory_limit: str | None = None) -> dict:
    model = LearningAugmentedKMeans(method=method, memory_limit=memory_limit, random_state=0, progress=False)
    return dict(model.fit(store).report_)


def time_baselines(store_path: Path, methods: list[str]) -> dict[str, BaselineSeconds]:
    """Return the time of each method's baselines, extrapolated to all rows."""
    rng = np.random.default_rng(0)
    store = open_store(store_path)
    row_count, feature_count = store.points.shape
    value_count = row_count * feature_count
    clusters = [store.cluster(label) for label in range(CLUSTER_COUNT)]
    slices = [cluster[: len(cluster) * SLICE_VALUE_COUNT // value_count].compute() for cluster in clusters]
    slice_sizes = [len(rows) for rows in slices]
    order = rng.permutation(sum(slice_sizes))
    points = np.concatenate(slices)[order]
    labels = np.repeat(np.arange(CLUSTER_COUNT), slice_sizes)[order]
    float_points = points.astype(np.float32)

    def extrapolate_seconds(function, *arguments) -> float:
        return min(time_call(function, *arguments).seconds for _ in range(2)) * row_count / len(points)

    split_seconds = extrapolate_seconds(split_columns, points, labels, CLUSTER_COUNT)
    cost_seconds = extrapolate_seconds(compute_baseline_cost, float_points, float_points[:CLUSTER_COUNT])

    # The time per value of a sort grows with the column, so these are complete columns of the median cluster.
    median_cluster = sorted(clusters, key=len)[CLUSTER_COUNT // 2]
    column_count = min(feature_count, COLUMN_VALUE_COUNT // len(median_cluster))
    feature_indices = np.linspace(0, feature_count - 1, column_count).astype(int)
    all_columns = list(np.ascontiguousarray(median_cluster[:, feature_indices].compute().T, np.float32))
    seconds = {}
    for method in methods:
        columns = all_columns[:: 8 if method == "fast-sampling" else 1]
        alphas = get_alpha_grid(method)
        estimate_coordinates(method, [columns[0][:100]], 0.1, rng)  # warm-up
        times = [time_call(estimate_coordinates, method, columns, alpha, rng).seconds for alpha in alphas[2::5]]
        guess_seconds = np.mean(times) * value_count / sum(map(len, columns)) + cost_seconds
        seconds[method] = BaselineSeconds(
            naive=len(alphas) * (split_seconds + guess_seconds), tuned=split_seconds + len(alphas) * guess_seconds
        )
    return seconds


def print_comparison_table(title: str, store: Path, warm_up_store: Path, methods: list[str]) -> None:
    fill_page_cache(store)
    runs = {
        method: measure_in_subprocess(fit_store, method, store, warm_up=(method, warm_up_store)) for method in methods
    }
    baselines = time_baselines(store, methods)
    rows = []
    for method, run in runs.items():
        cells = [f"{seconds:,.0f} ({seconds / run.seconds:,.0f}x)" for seconds in baselines[method]]
        rows.append([method, f"{run.seconds:.2f}", f"{run.peak_gb:.2f}", *cells, format_phases(run.value)])
    print(f"{title}, k = {CLUSTER_COUNT}\n")
    print_table(["Method", "Seconds", "Peak GB", "Naive, extrapolated", "Tuned, extrapolated", "Phases"], rows)


def print_skewed_table(methods: list[str]) -> None:
    """Fit data of ten times `memory_limit` in which one label has 95% of the rows, so that no column's work fits."""
    rng = np.random.default_rng(0)
    points = rng.standard_normal((SKEWED_ROW_COUNT, 32), np.float32)
    labels = (rng.random(SKEWED_ROW_COUNT) < 0.05).astype(np.int8)
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        large_store = convert(points, Path(directory, "large"), labels=labels).path
        small_store = convert(points[:10_000], Path(directory, "small"), labels=labels[:10_000]).path
        for method in methods:
            small_run = measure_in_subprocess(fit_store, method, small_store)
            run = measure_in_subprocess(fit_store, method, large_store, "80MB", warm_up=(method, small_store))
            extra_mb = 1000 * (run.peak_gb - small_run.peak_gb)
            read_amplification = run.value["bytes_read"] / points.nbytes
            rows.append([method, f"{run.seconds:.1f}", f"{extra_mb:.0f}", f"{read_amplification:.1f}"])
    print("800 MB of float32, generated, under a limit of 80 MB\n")
    print_table(["Method", "Seconds", "Peak MB above a tiny fit", "Bytes read / data"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", choices=DATASETS, help="all by default")
    parser.add_argument("--methods", default=",".join(COORDINATE_ESTIMATORS), help="a comma-separated list")
    arguments = parser.parse_args()
    datasets = arguments.datasets or DATASETS
    methods = arguments.methods.split(",")
    if "sift" in datasets:
        title = "10^8 x 128 uint8, SIFT repeated with jitter"
        print_comparison_table(title, data.build_store(SIFT_ROW_COUNT), data.build_store(WARM_UP_ROW_COUNT), methods)
    if "higgs" in datasets:
        title = "1.1 x 10^7 x 28 float32, generated"
        print_comparison_table(title, build_higgs_store(HIGGS_ROW_COUNT), build_higgs_store(10**5), methods)
    if "skewed" in datasets:
        print_skewed_table(methods)


if __name__ == "__main__":
    main()
