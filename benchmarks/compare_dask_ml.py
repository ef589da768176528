"""The default fit, compared with dask-ml's KMeans at the same cost, on one cluster of two workers.

dask-ml's time excludes loading its rows into worker memory as float32, the label means, and the trials that select its
chunk size, its initialization and the fewest Lloyd iterations that reach lakm_scale's cost. Both libraries end with
centers and every label.
"""

import argparse
import os
from pathlib import Path

import dask
import dask.array
import data
import numpy as np
from dask_ml.cluster import KMeans
from dask_ml.cluster.k_means import k_init, k_means
from data import CLUSTER_COUNT
from distributed import Client, wait
from file_io import fill_page_cache, map_u8bin
from harness import compute_cost, parse_count, print_table, start_local_cluster
from timing import select_median, time_call

from lakm_scale import LearningAugmentedKMeans

CHUNK_ROW_COUNTS = (2**16, 2**18, 2**20)
TRIAL_ROW_COUNT = 2**21
PARALLEL_INIT_OPTIONS = {"init": "k-means||", "oversampling_factor": 2 * CLUSTER_COUNT, "random_state": 0}
PARALLEL_INIT_ROUNDS = 2  # dask-ml's default, the logarithm of the cost, would be about 28 passes
PARALLEL_INIT_NAME = "k-means\\|\\|"  # escaped for a Markdown table


def fit_lakm(store: Path, client: Client) -> float:
    return LearningAugmentedKMeans(random_state=0, progress=False, client=client).fit(store).inertia_


def _load_float32_rows(path: Path, start: int, stop: int) -> np.ndarray:
    return map_u8bin(path)[start:stop].astype(np.float32)


def persist_rows(path: Path, max_rows: int, chunk_rows: int) -> dask.array.Array:
    row_count, feature_count = map_u8bin(path)[:max_rows].shape
    chunks = []
    for start in range(0, row_count, chunk_rows):
        stop = min(start + chunk_rows, row_count)
        task = dask.delayed(_load_float32_rows)(path, start, stop)
        chunks.append(dask.array.from_delayed(task, (stop - start, feature_count), np.float32))
    points = dask.array.concatenate(chunks).persist()
    wait(points)
    return points


def run_lloyd_iteration(points: dask.array.Array, centers: np.ndarray) -> np.ndarray:
    _, new_centers, _ = k_means(points, CLUSTER_COUNT, init=centers, max_iter=1, tol=0)
    return new_centers


def tune_chunk_rows(path: Path, centers: np.ndarray) -> int:
    def time_iteration(chunk_rows: int) -> float:
        points = persist_rows(path, TRIAL_ROW_COUNT, chunk_rows)
        return min(time_call(run_lloyd_iteration, points, centers).seconds for _ in range(2))

    trials = {chunk_rows: time_iteration(chunk_rows) for chunk_rows in CHUNK_ROW_COUNTS}
    rows = [[f"{chunk_rows:,}", f"{seconds:.2f}"] for chunk_rows, seconds in trials.items()]
    print_table(["Chunk rows", "One trial iteration, s"], rows)
    return min(trials, key=trials.get)


def iterate_to_cost(
    points: dask.array.Array, centers: np.ndarray, store: Path, target_cost: float, max_iterations: int
) -> list[float]:
    """Return the cost after each Lloyd iteration, until it is at most `target_cost`."""
    costs = []
    while len(costs) < max_iterations and min(costs, default=np.inf) > target_cost:
        centers = run_lloyd_iteration(points, centers)
        costs.append(compute_cost(centers, store))
    return costs


def fit_with_estimator(points: dask.array.Array, options: dict) -> np.ndarray:
    model = KMeans(CLUSTER_COUNT, tol=0, **options).fit(points)
    wait(model.labels_.persist())
    return model.cluster_centers_


def fit_with_function(points: dask.array.Array, options: dict) -> np.ndarray:
    """Call the function that the estimator wraps, which skips the validation pass and the cost pass."""
    labels, centers, _ = k_means(points, CLUSTER_COUNT, tol=0, **options)
    wait(labels.persist())
    return centers


def tune_fit_options(
    points: dask.array.Array, label_means: np.ndarray, store: Path, target_cost: float, max_iterations: int
) -> dict:
    """Return the initialization and iteration count that reach `target_cost` in the fewest passes, or come nearest."""
    costs_from_means = iterate_to_cost(points, label_means, store, target_cost, max_iterations)
    seeds = k_init(points, CLUSTER_COUNT, **PARALLEL_INIT_OPTIONS, max_iter=PARALLEL_INIT_ROUNDS)
    iteration_budget = max(len(costs_from_means) - PARALLEL_INIT_ROUNDS, 1)
    costs_from_seeds = iterate_to_cost(points, seeds, store, target_cost, iteration_budget)
    trials = {"label means": costs_from_means, PARALLEL_INIT_NAME: costs_from_seeds}
    rows = [[name, len(costs), f"{costs[-1] / target_cost:.5f}"] for name, costs in trials.items()]
    print_table(["Initialization", "Iterations", "Cost / ours"], rows)
    if costs_from_seeds[-1] <= max(costs_from_means[-1], target_cost):
        return PARALLEL_INIT_OPTIONS | {"init_max_iter": PARALLEL_INIT_ROUNDS, "max_iter": len(costs_from_seeds)}
    return {"init": label_means, "max_iter": len(costs_from_means)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=parse_count, default=10**7)
    parser.add_argument("--max-iterations", type=int, default=30, help="the limit of dask-ml's trials")
    parser.add_argument("--chunk-rows", type=int, help="skip the chunk size trials, and use this size")
    parser.add_argument("--iterations", type=int, help="skip the other trials, and run this many from the label means")
    arguments = parser.parse_args()
    points_path = data.build_points(arguments.rows)
    store = data.build_store(arguments.rows)
    mean_model = LearningAugmentedKMeans(method="mean", compute_labels=False, progress=False).fit(store)
    label_means = mean_model.cluster_centers_.astype(np.float32)  # float64 would disable scikit-learn's fast path

    os.environ["SKLEARN_ASSUME_FINITE"] = "1"  # the workers inherit it, and skip the validation of every chunk
    with start_local_cluster(set_as_default=True) as client:
        fit_with_estimator(persist_rows(points_path, 2**16, 2**13), {"init": label_means, "max_iter": 1})  # warm-up
        fill_page_cache(store)
        fit_lakm(store, client)  # warm-up
        lakm_seconds, lakm_cost = select_median(time_call(fit_lakm, store, client) for _ in range(3))
        chunk_rows = arguments.chunk_rows or tune_chunk_rows(points_path, label_means)
        points = persist_rows(points_path, arguments.rows, chunk_rows)
        if arguments.iterations is None:
            options = tune_fit_options(points, label_means, store, lakm_cost, arguments.max_iterations)
        else:
            options = {"init": label_means, "max_iter": arguments.iterations}
        runs = {
            "`KMeans`": time_call(fit_with_estimator, points, options),
            "`k_means`": time_call(fit_with_function, points, options),
        }

    initialization = "label means" if options["init"] is label_means else PARALLEL_INIT_NAME
    settings = f"{options['max_iter']} iterations from {initialization}, chunks of {points.chunksize[0]:,} rows"
    rows = [["**Default fit**", f"{lakm_seconds:.2f}", 1, 1, ""]]
    for name, (seconds, centers) in runs.items():
        cost_ratio = compute_cost(centers, store) / lakm_cost
        remark = settings + ("" if cost_ratio <= 1 else "; **it does not reach our cost**")
        rows.append([f"dask-ml {name}", f"{seconds:.2f}", f"{seconds / lakm_seconds:.1f}", f"{cost_ratio:.5f}", remark])
    title = f"{arguments.rows:,} x 128, k = {CLUSTER_COUNT}, two workers"
    print_table([title, "Seconds", "Time / ours", "Cost / ours", "Settings"], rows)


if __name__ == "__main__":
    main()
