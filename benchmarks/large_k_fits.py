"""Run the fits of `large_k.py`, and keep each one's centers and figures in a results directory."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import real_data
from data import build_once
from peer_environment import BENCHMARK_DIRECTORY, measure_checkout, measure_peer
from peer_large_k import FitTask, fit_faiss, fit_lakm, fit_lakm_on_file, fit_rabitqlib, fit_superkmeans

HELD_OUT_ROW_COUNT = 20_000
INVOCATION_TIME = datetime.now(UTC).strftime("%Y-%m-%d %H:%M")
_WARM_UP_ROW_COUNT = 60_000
_MAX_WARM_UP_CLUSTERS = 4096
_DISTANCE_BLOCK_VALUES = 2**24
_MAX_EVALUATED_DISTANCES = 2**31  # above 107,000 centers, fewer rows are evaluated
_PAIR_BLOCK_ROWS = 2**14


def build_text() -> Path:
    return real_data.build_wordnet() / "tokens.npy"


def build_text_pairs() -> Path:
    """Return a `.npy` file of unit (n_rows, 768) float16 rows, each made of two unrelated token vectors."""

    def write_rows(path: Path) -> None:
        tokens = np.load(build_text(), mmap_mode="r")
        pairs = np.lib.format.open_memmap(path, "w+", np.float16, (len(tokens) - 1, 2 * tokens.shape[1]))
        for start in range(0, len(pairs), _PAIR_BLOCK_ROWS):
            block = tokens[start : start + _PAIR_BLOCK_ROWS + 1].astype(np.float32) * 0.5**0.5
            pairs[start : start + _PAIR_BLOCK_ROWS] = np.hstack([block[:-1], block[1:]])

    return build_once("text-pairs.npy", write_rows)


DATA_BUILDERS = {
    "sift": real_data.build_sift,
    "text": build_text,
    "dense-sift": real_data.build_dense_sift,
    "text-pairs": build_text_pairs,
}


class System(NamedTuple):
    title: str
    fit: Callable
    options: dict[str, Any]


SYSTEMS = {
    "approximate": System("lakm_scale, approximate labels", fit_lakm, {"assignment": "approximate"}),
    "exact": System("lakm_scale, exact labels", fit_lakm, {}),
    "limited": System(
        "lakm_scale, max_cluster_size=92", fit_lakm, {"assignment": "approximate", "max_cluster_size": 92}
    ),
    "file": System("Default memory limit", fit_lakm_on_file, {"assignment": "approximate"}),
    "file-4gb": System("memory_limit='4GB'", fit_lakm_on_file, {"assignment": "approximate", "memory_limit": "4GB"}),
    "release": System("lakm_scale, previous release", fit_lakm, {"memory_limit": "8GB"}),
    "superkmeans-f32": System("SuperKMeans, hierarchical, f32", fit_superkmeans, {"quantizer": "f32"}),
    "superkmeans-sq8": System("SuperKMeans, hierarchical, sq8", fit_superkmeans, {"quantizer": "sq8"}),
    "qgkmeans": System("QGKMeans, 12 iterations", partial(fit_rabitqlib, "QGKMeans"), {"niter": 12}),
    "qgemeans": System("QGEMeans, 8 iterations", partial(fit_rabitqlib, "QGEMeans"), {}),
    "faiss": System("faiss, IVF defaults", fit_faiss, {}),
}


class Fit(NamedTuple):
    """Identifies one fit."""

    data: str  # a key of `DATA_BUILDERS`
    row_count: int
    cluster_count: int
    system: str  # a key of `SYSTEMS`

    def get_path(self, results_directory: Path, suffix: str) -> Path:
        return results_directory / f"{self.data}-{self.row_count}-{self.cluster_count}-{self.system}{suffix}"


class NearestCenters(NamedTuple):
    labels: np.ndarray
    squared_distances: np.ndarray


def map_points(data: str) -> np.ndarray:
    return np.load(DATA_BUILDERS[data](), mmap_mode="r")


def run_fit(fit: Fit, results_directory: Path, release_checkout: Path | None) -> None:
    """Time `fit` in a new process, and replace its recorded results."""
    system = SYSTEMS[fit.system]
    task = FitTask(DATA_BUILDERS[fit.data](), fit.row_count, fit.cluster_count, system.options)
    if system.fit is fit_lakm:
        checkout = release_checkout if fit.system == "release" else BENCHMARK_DIRECTORY.parent
        warm_up = task._replace(
            row_count=_WARM_UP_ROW_COUNT, cluster_count=min(fit.cluster_count, _MAX_WARM_UP_CLUSTERS)
        )
        measurement = measure_checkout(checkout, system.fit, task, warm_up=(warm_up,))
    elif system.fit is fit_lakm_on_file:
        measurement = measure_checkout(BENCHMARK_DIRECTORY.parent, system.fit, task)
    else:
        measurement = measure_peer(system.fit, task)
    output = measurement.value
    results_directory.mkdir(parents=True, exist_ok=True)
    np.savez(fit.get_path(results_directory, ".npz"), centers=output.centers, labels=output.labels)
    figures = {"seconds": output.seconds, "peak_gb": output.peak_bytes / 1e9, "invocation": INVOCATION_TIME}
    fit.get_path(results_directory, ".json").write_text(json.dumps(figures))
    print(f"{fit.get_path(results_directory, '').name}: {output.seconds:.1f} s", flush=True)


def load_centers(fit: Fit, results_directory: Path) -> np.ndarray:
    with np.load(fit.get_path(results_directory, ".npz")) as arrays:
        return arrays["centers"]


def load_figures(fit: Fit, results_directory: Path) -> dict[str, Any] | None:
    """Return the figures of `fit`, or None if it has not run. Its quality is evaluated at the first call."""
    path = fit.get_path(results_directory, ".json")
    if not path.exists():
        return None
    figures = json.loads(path.read_text())
    if "cost" not in figures:
        points = map_points(fit.data)
        with np.load(fit.get_path(results_directory, ".npz")) as arrays:
            figures |= evaluate_quality(points, arrays["centers"], arrays["labels"])
        path.write_text(json.dumps(figures))
    return figures


def evaluate_quality(points: np.ndarray, centers: np.ndarray, leading_labels: np.ndarray) -> dict[str, float]:
    """Return the mean `cost` of the held-out rows, and the `agreement` of `leading_labels` with a full search."""
    row_count = min(HELD_OUT_ROW_COUNT, _MAX_EVALUATED_DISTANCES // len(centers))
    leading_labels = leading_labels[:row_count]
    held_out = find_nearest_centers(points[-row_count:], centers)
    exact_labels = find_nearest_centers(points[: len(leading_labels)], centers).labels
    return {"cost": held_out.squared_distances.mean(), "agreement": np.mean(exact_labels == leading_labels)}


def find_nearest_centers(points: np.ndarray, centers: np.ndarray) -> NearestCenters:
    """Compare every row with every center in float32 NumPy, so that no system evaluates itself."""
    centers = centers.astype(np.float32)
    half_norms = np.einsum("ij,ij->i", centers, centers) / 2
    block_rows = max(_DISTANCE_BLOCK_VALUES // len(centers), 256)
    labels = np.empty(len(points), np.intp)
    for start in range(0, len(points), block_rows):
        scores = points[start : start + block_rows].astype(np.float32) @ centers.T
        scores -= half_norms
        labels[start : start + block_rows] = scores.argmax(axis=1)
    return NearestCenters(labels, np.square(points.astype(np.float64) - centers[labels]).sum(axis=1))
