"""Size limits against faiss's balanced E-means, and refreshes after drifting appends against full rebuilds.

`fit` times the fits, and keeps their centers and labels in the results directory. `report` measures their recall.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from data import DATA_DIRECTORY
from harness import print_table
from large_k_fits import DATA_BUILDERS, map_points
from peer_environment import measure_peer
from peer_sizes import fit_balanced_emeans

from lakm_scale import LearningAugmentedKMeans

ROWS_PER_CLUSTER = 1_000_000 / 4096
SIZE_RATIO = 1.5
APPEND_COUNT = 10
MAX_CHANGED_FRACTION = 0.1
QUERY_COUNT = 2000
SCANNED_ROW_COUNTS = (1000, 4000, 16_000)
DRIFT_NOISE = 1.0  # in standard deviations of the component that orders the rows
_COMPONENT_SAMPLE_ROWS = 20_000
_BLOCK_ROWS = 2**15
_WARM_UP_ROW_COUNT = 260_000  # enough clusters for large-k training


class Result(NamedTuple):
    seconds: float
    centers: np.ndarray
    labels: np.ndarray
    displaced_count: int = -1
    changed_fraction: float = 0.0


def time_fit(points: np.ndarray, predictions: np.ndarray | None = None, **parameters: Any) -> Result:
    model = LearningAugmentedKMeans(assignment="approximate", random_state=0, progress=False, **parameters)
    start_time = time.perf_counter()
    report = model.fit(points, predictions).report_
    seconds = time.perf_counter() - start_time
    displaced_count = report.get("sizes", {}).get("displaced_rows", 0)
    changed_fraction = (report["rows_changed"] or 0) / max(report["input"]["predicted_rows"], 1)
    return Result(seconds, model.cluster_centers_, model.labels_.astype(np.int32), displaced_count, changed_fraction)


def get_size_parameters() -> dict[str, int]:
    return {"target_cluster_size": round(ROWS_PER_CLUSTER), "max_cluster_size": int(SIZE_RATIO * ROWS_PER_CLUSTER)}


def fit_sizes(data: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    points = np.array(map_points(data)[: arguments.rows])
    n_clusters = round(arguments.rows / ROWS_PER_CLUSTER)
    limit = get_size_parameters()["max_cluster_size"]
    yield "unbalanced", time_fit(points, n_clusters=n_clusters)
    yield "balanced", time_fit(points, n_clusters=n_clusters, max_cluster_size=limit)


def fit_peer(data: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    n_clusters = round(arguments.rows / ROWS_PER_CLUSTER)
    task = (DATA_BUILDERS[data](), arguments.rows, n_clusters, SIZE_RATIO, arguments.peer_epochs)
    yield f"faiss-{arguments.peer_epochs}-epochs", Result(*measure_peer(fit_balanced_emeans, *task).value)


def load_drifting_rows(data: str, row_count: int) -> np.ndarray:
    """Return the rows in the order of their first principal component plus noise, so that later rows differ."""
    points = map_points(data)[:row_count]
    sample = points[:_COMPONENT_SAMPLE_ROWS].astype(np.float32)
    component = np.linalg.eigh(np.cov(sample.T)).eigenvectors[:, -1].astype(np.float32)
    component *= np.sign(component[np.abs(component).argmax()])
    scores = np.concatenate(
        [points[start : start + _BLOCK_ROWS] @ component for start in range(0, row_count, _BLOCK_ROWS)]
    )
    return points[np.argsort(scores / scores.std() + DRIFT_NOISE * np.random.default_rng(0).normal(size=row_count))]


def list_row_counts(arguments: argparse.Namespace) -> list[int]:
    """Return the rows before the appends, and after each."""
    append_rows = round(arguments.append_fraction * arguments.rows)
    return [arguments.rows - append_rows * remaining for remaining in range(APPEND_COUNT, -1, -1)]


def iter_refreshes(points: np.ndarray, row_counts: list[int]) -> Iterator[Result]:
    result = time_fit(points[: row_counts[0]], **get_size_parameters())
    for row_count in row_counts[1:]:
        predictions = np.append(result.labels, np.full(row_count - len(result.labels), -1, np.int32))
        parameters = {"init": result.centers, "max_changed_fraction": MAX_CHANGED_FRACTION} | get_size_parameters()
        result = time_fit(points[:row_count], predictions, **parameters)
        yield result


def fit_refreshes(data: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    points = load_drifting_rows(data, arguments.rows)
    for number, result in enumerate(iter_refreshes(points, list_row_counts(arguments)), 1):
        yield f"refresh-{number:02}", result
    yield "rebuild", time_fit(points, **get_size_parameters())


SECTIONS = {"sizes": fit_sizes, "peer": fit_peer, "refresh": fit_refreshes}


def load_results(directory: Path) -> dict[str, Result]:
    return {path.stem: Result(**np.load(path)) for path in sorted(directory.glob("*.npz"))}


def print_results(data: str, points: np.ndarray, query_sets: dict[str, np.ndarray], results: dict[str, Result]) -> None:
    """Print a row for each result. Recall is measured for those that label all `points`."""
    from ivf_recall import RecallMeter

    rows = []
    for query_name, queries in query_sets.items():
        meter = RecallMeter(points, queries)
        for name, result in results.items():
            recalls = ["-"] * len(SCANNED_ROW_COUNTS)
            if len(result.labels) == len(points):
                recalls = [f"{x:.2%}" for x in meter.measure_recalls(result.centers, SCANNED_ROW_COUNTS, result.labels)]
            displaced = "-" if result.displaced_count < 0 else f"{result.displaced_count / len(result.labels):.2%}"
            figures = [f"{result.seconds:.2f}", f"{np.bincount(result.labels).max():,}", displaced]
            rows.append([data, query_name, name, *figures, f"{result.changed_fraction:.1%}", *recalls])
    titles = ["Data", "Queries", "Fit", "Seconds", "Largest", "Displaced", "Old rows moved"]
    print_table([*titles, *(f"Recall at {count:,} rows" for count in SCANNED_ROW_COUNTS)], rows)


def report_results(data: str, directory: Path, arguments: argparse.Namespace) -> None:
    query_sets = {"held out": map_points(data)[-QUERY_COUNT:]}
    results = load_results(directory / "sizes") | load_results(directory / "peer")
    if results and {"sizes", "peer"} & {*arguments.sections}:
        print_results(data, map_points(data)[: arguments.rows], query_sets, results)
    if "refresh" in arguments.sections and (results := load_results(directory / "refresh")):
        print_results(data, load_drifting_rows(data, arguments.rows), query_sets, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=["fit", "report"], default=["fit", "report"])
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--data", nargs="+", choices=["sift", "text"], default=["sift", "text"])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--append-fraction", type=float, default=0.02, help="of --rows, in each append")
    parser.add_argument("--peer-epochs", type=int, default=25, help="25 is the default of faiss")
    parser.add_argument("--results", type=Path, default=DATA_DIRECTORY / "sizes", help="the results directory")
    arguments = parser.parse_args()
    for data in arguments.data:
        directory = arguments.results / f"{data}-{arguments.rows}"
        if "fit" in arguments.steps:
            if arguments.sections != ["peer"]:  # load every kernel
                row_count = min(_WARM_UP_ROW_COUNT, arguments.rows)
                list(iter_refreshes(np.array(map_points(data)[:row_count]), [row_count * 99 // 100, row_count]))
            for section in arguments.sections:
                (directory / section).mkdir(parents=True, exist_ok=True)
                for name, result in SECTIONS[section](data, arguments):
                    np.savez(directory / section / name, **result._asdict())
                    print(f"{data} {name}: {result.seconds:.2f} s", flush=True)
        if "report" in arguments.steps:
            report_results(data, directory, arguments)


if __name__ == "__main__":
    main()
