"""Time approximate `predict` and `find_nearest_centers` on real rows, beside faiss.

`approximate` labels 10^6 rows, index building included. Last week's centers are fitted on the first 540,000 of them,
and give the seeds. This week's centers follow from one Lloyd step on the first 600,000. The exact pass and HNSW's
search are timed on subsets and scaled. `two-nearest` compares two exact searches. `prepare` only fits.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from data import build_once
from harness import parse_count, print_table
from large_k_fits import map_points
from peer_environment import measure_peer
from peer_search import search_flat, try_hnsw
from scipy.sparse import csr_array
from timing import TimedCall, select_median, time_call

from lakm_scale import LearningAugmentedKMeans

ROW_COUNT = 1_000_000
LAST_WEEK_ROW_COUNT = 540_000
THIS_WEEK_ROW_COUNT = 600_000
CHECKED_ROW_COUNT = 8000  # drawn from all rows, to measure recall and to time the slow searches
ORACLE_ROW_COUNT = 200
SEARCH_PRODUCTS = 2e11  # rows * k * d, so that a search takes a few seconds
OPTIONS: dict[str, Any] = {"progress": False, "memory_limit": "8GB"}


def build_centers(data: str, cluster_count: int) -> Path:
    """Return a directory with this week's float32 `centers.npy`, and last week's labels as `seeds.npy`."""

    def write_files(path: Path) -> None:
        points = map_points(data)[:ROW_COUNT]
        model = LearningAugmentedKMeans(
            cluster_count, assignment="approximate", compute_labels=False, random_state=0, **OPTIONS
        )
        seeds = model.fit(points[:LAST_WEEK_ROW_COUNT]).predict(points)
        rows = np.arange(THIS_WEEK_ROW_COUNT)
        membership = csr_array((np.ones(len(rows), np.float32), (seeds[rows], rows)), (cluster_count, len(rows)))
        sizes = membership.sum(axis=1)[:, None]
        means = membership @ points[: len(rows)].astype(np.float32) / np.maximum(sizes, 1)
        path.mkdir(exist_ok=True)
        np.save(path / "centers.npy", np.where(sizes > 0, means, model.cluster_centers_).astype(np.float32))
        np.save(path / "seeds.npy", seeds)

    return build_once(f"search-{data}-{cluster_count}", write_files)


def time_median(run_count: int, function: Any, *arguments: Any) -> TimedCall:
    return select_median(time_call(function, *arguments) for _ in range(run_count))


def extrapolate_seconds(model: LearningAugmentedKMeans, points: np.ndarray) -> float:
    """Fit a line through the times of two subsets, so that building the index is not scaled with the rows."""
    row_count = int(SEARCH_PRODUCTS / model.cluster_centers_.size)
    short_seconds, long_seconds = (
        time_call(model.predict, points[:count]).seconds for count in (row_count, 3 * row_count)
    )
    return short_seconds + (long_seconds - short_seconds) * (len(points) - row_count) / (2 * row_count)


def measure_approximate(
    data: str, cluster_count: int, hnsw_settings: list[list[int]], run_count: int
) -> list[list[Any]]:
    directory = build_centers(data, cluster_count)
    points = np.array(map_points(data)[:ROW_COUNT])
    seeds = np.load(directory / "seeds.npy")
    model = LearningAugmentedKMeans.from_centers(np.load(directory / "centers.npy"), **OPTIONS)
    checked_rows = np.random.default_rng(0).choice(ROW_COUNT, CHECKED_ROW_COUNT, replace=False)
    checked = points[checked_rows]
    exact = model.predict(checked)
    exact_seconds = extrapolate_seconds(model, points)
    table = []

    def add_row(search: str, seconds: float, recall: float) -> None:
        name = f"{data}, {cluster_count:,}"
        table.append([name, search, f"{seconds:.1f}", f"{exact_seconds / seconds:.1f}x", f"{recall:.1%}"])

    add_row("exact (scaled)", exact_seconds, 1)
    small_model = LearningAugmentedKMeans.from_centers(
        model.cluster_centers_[:4096], assignment="approximate", **OPTIONS
    )
    small_model.predict(points[:30_000], seeds=seeds[:30_000] % 4096)  # loads the kernels
    model.set_params(assignment="approximate")
    right_fraction = np.mean(seeds[checked_rows] == exact)
    recalls = []
    for search, row_seeds in ("approximate", None), (f"with seeds, {right_fraction:.0%} right", seeds):
        call = time_median(run_count, lambda row_seeds=row_seeds: model.predict(points, seeds=row_seeds))
        recalls.append(np.mean(call.value[checked_rows] == exact))
        add_row(search, call.seconds, recalls[-1])
    for degree, ef_construction in hnsw_settings:
        arguments = (directory / "centers.npy", checked, exact, recalls[0], degree, ef_construction)
        trial = measure_peer(try_hnsw, *arguments).value
        search = f"HNSW (scaled), M={degree}, efConstruction={ef_construction}"
        if trial is None:
            table.append([table[0][0], search, "", "", "not reached"])
            continue
        search += f", efSearch={trial.ef_search:.0f}, built in {trial.build_seconds:.1f} s"
        add_row(search, trial.build_seconds + ROW_COUNT * trial.row_seconds, recalls[0])
    return table


def measure_two_nearest(data: str, cluster_count: int, run_count: int) -> list[Any]:
    """The centers are a random subset of 65,536 trained ones."""
    centers = np.load(build_centers(data, 65_536) / "centers.npy")
    centers = centers[np.random.default_rng(0).permutation(len(centers))[:cluster_count]]
    points = np.array(map_points(data)[-min(int(SEARCH_PRODUCTS / centers.size), ROW_COUNT) :])
    model = LearningAugmentedKMeans.from_centers(centers, **OPTIONS)
    model.find_nearest_centers(points[: len(points) // 20], 2)
    call = time_median(run_count, model.find_nearest_centers, points, 2)
    warm_up = (centers, points[:1000], 2)
    peer = select_median(measure_peer(search_flat, centers, points, 2, warm_up=warm_up) for _ in range(run_count))
    labels, distances = call.value
    oracle = np.array([np.linalg.norm(model.cluster_centers_ - point, axis=1) for point in points[:ORACLE_ROW_COUNT]])
    np.testing.assert_array_equal(labels[:ORACLE_ROW_COUNT], oracle.argsort(axis=1, kind="stable")[:, :2])
    np.testing.assert_allclose(distances[:ORACLE_ROW_COUNT], np.sort(oracle, axis=1)[:, :2], rtol=1e-12)
    seconds = [f"{call.seconds:.2f}", f"{peer.seconds:.2f}", f"{peer.seconds / call.seconds:.1f}x"]
    return [f"{data}, {cluster_count:,}", f"{len(points):,}", *seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["approximate", "two-nearest", "prepare"])
    parser.add_argument("--data", nargs="+", choices=["sift", "text"], default=["sift", "text"])
    parser.add_argument("--clusters", nargs="+", type=parse_count, help="default: 65536 262144, or 256 4096 16384")
    parser.add_argument("--hnsw", nargs="*", default=["16,40", "32,40", "32,100"], metavar="M,EF_CONSTRUCTION")
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many")
    arguments = parser.parse_args()
    default_counts = [256, 4096, 16_384] if arguments.benchmark == "two-nearest" else [65_536, 262_144]
    cases = [(data, count) for data in arguments.data for count in arguments.clusters or default_counts]
    if arguments.benchmark == "two-nearest":
        rows = [measure_two_nearest(*case, arguments.runs) for case in cases]
        print_table(["Data, k", "Rows", "lakm_scale, s", "faiss, s", "Speedup"], rows)
        return
    hnsw_settings = [list(map(int, text.split(","))) for text in arguments.hnsw]
    for case in cases:
        build_centers(*case)
        if arguments.benchmark == "approximate":
            rows = measure_approximate(*case, hnsw_settings, arguments.runs)
            print_table(["Data, k", "Search", "Seconds", "Over exact", "Recall"], rows)


if __name__ == "__main__":
    main()
