"""The fits that `large_k.py` times. Each ends with the centers and a label for every row.

Each runs in a process of its own, and imports only the library that it measures.
"""

import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from timing import get_peak_bytes

LABEL_SAMPLE_ROWS = 20_000
_REPEAT_BUDGET_SECONDS = 1


class FitTask(NamedTuple):
    points_path: Path  # .npy, in random order
    row_count: int  # the leading rows to cluster
    cluster_count: int
    options: dict[str, Any]  # of the library


class FitOutput(NamedTuple):
    seconds: float  # excludes loading the rows, and converting them to the float32 that the peers require
    peak_bytes: int  # resident, including mapped pages and libraries
    centers: np.ndarray
    labels: np.ndarray  # of the first `LABEL_SAMPLE_ROWS` rows


def fit_lakm(task: FitTask) -> FitOutput:
    """Fit an array. A short fit is repeated, and the fastest run counts."""
    points = _load_points(task)
    outputs = [_fit_estimator(task, points)]
    while sum(output.seconds for output in outputs) < _REPEAT_BUDGET_SECONDS:
        outputs.append(_fit_estimator(task, points))
    return min(outputs, key=lambda output: output.seconds)


def fit_lakm_on_file(task: FitTask) -> FitOutput:
    return _fit_estimator(task, task.points_path, max_rows=task.row_count)


def fit_superkmeans(task: FitTask) -> FitOutput:
    """Rotate the rows in place and reuse the assignments of training, which its documentation gives as fastest."""
    from superkmeans import SuperKMeans

    points = _load_points(task, np.float32)
    start_time = time.perf_counter()
    model = SuperKMeans(task.cluster_count, points.shape[1], hierarchical=True, **task.options)
    rotated_centers = model.train(points, overwrite_input=True)
    labels = model.assign_training_points(points, rotated_centers)
    return _make_output(start_time, model.unrotate(rotated_centers), labels)


def fit_rabitqlib(class_name: str, task: FitTask) -> FitOutput:
    import rabitqlib

    points = _load_points(task, np.float32)
    start_time = time.perf_counter()
    model = getattr(rabitqlib, class_name)(points.shape[1], task.cluster_count, **task.options)
    model.train(points)
    return _make_output(start_time, model.centroids, model.assignments)


def fit_faiss(task: FitTask) -> FitOutput:
    """Train the quantizer of an `IndexIVFFlat` with faiss's defaults."""
    import faiss

    points = _load_points(task, np.float32)
    start_time = time.perf_counter()
    quantizer = faiss.IndexFlatL2(points.shape[1])
    faiss.IndexIVFFlat(quantizer, points.shape[1], task.cluster_count).train(points)
    labels = quantizer.assign(points, 1)[:, 0]
    return _make_output(start_time, quantizer.reconstruct_n(), labels)


def _fit_estimator(task: FitTask, points: Any, **read_options: Any) -> FitOutput:
    from lakm_scale import LearningAugmentedKMeans

    start_time = time.perf_counter()
    model = LearningAugmentedKMeans(task.cluster_count, random_state=0, progress=False, **task.options)
    model.fit(points, **read_options)
    return _make_output(start_time, model.cluster_centers_, model.labels_)


def _load_points(task: FitTask, dtype: type | None = None) -> np.ndarray:
    return np.array(np.load(task.points_path, mmap_mode="r")[: task.row_count], dtype)


def _make_output(start_time: float, centers: np.ndarray, labels: Any) -> FitOutput:
    seconds = time.perf_counter() - start_time
    return FitOutput(
        seconds, get_peak_bytes(), centers.astype(np.float32), np.asarray(labels[:LABEL_SAMPLE_ROWS], np.int32)
    )
