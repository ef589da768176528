"""Nearest-center assignment with each peer library, at the block size and threading that trials find fastest."""

import importlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from timing import time_call

CORE_COUNT = len(os.sched_getaffinity(0))
BLOCK_ROW_COUNTS = (2**8, 2**10, 2**12, 2**14, 2**16)

type AssignBlock = Callable[[np.ndarray], np.ndarray]


def _make_numpy_assigner(centers: np.ndarray, thread_count: int) -> AssignBlock:
    """`run_in_threads` limits the threads of BLAS."""
    negated_centers = np.ascontiguousarray(-centers.T)
    half_norms = (centers**2).sum(axis=1) / 2

    def assign_block(block):
        scores = block @ negated_centers
        scores += half_norms
        return scores.argmin(axis=1)

    return assign_block


def _make_faiss_assigner(centers: np.ndarray, thread_count: int) -> AssignBlock:
    import faiss

    index = faiss.IndexFlatL2(centers.shape[1])
    index.add(centers)

    def assign_block(block):
        faiss.omp_set_num_threads(thread_count)
        _, neighbors = index.search(block, 1)
        return neighbors[:, 0]

    return assign_block


def _make_sklearn_assigner(module_name: str, centers: np.ndarray, thread_count: int) -> AssignBlock:
    import sklearn

    model = importlib.import_module(module_name).KMeans(len(centers), init=centers, n_init=1, max_iter=1)
    model.fit(np.concatenate([centers, centers]))  # a fit on the centers leaves them unchanged
    model._n_threads = thread_count

    def assign_block(block):
        with sklearn.config_context(assume_finite=True):
            return model.predict(block)

    return assign_block


def _make_superkmeans_assigner(centers: np.ndarray, thread_count: int) -> AssignBlock:
    from superkmeans import SuperKMeans

    model = SuperKMeans(len(centers), centers.shape[1], n_threads=thread_count)
    return lambda block: model.assign(block, centers)


ASSIGNER_FACTORIES = {
    "numpy": _make_numpy_assigner,
    "faiss": _make_faiss_assigner,
    "sklearn": partial(_make_sklearn_assigner, "sklearn.cluster"),
    "sklearnex": partial(_make_sklearn_assigner, "sklearnex.cluster"),
    "superkmeans": _make_superkmeans_assigner,
}


class AssignerSettings(NamedTuple):
    library: str
    block_rows: int
    python_thread_count: int  # each runs `CORE_COUNT // python_thread_count` threads of the library


class Trial(NamedTuple):
    seconds_per_row: float
    settings: AssignerSettings


class Assigner(NamedTuple):
    settings: AssignerSettings
    assign_block: AssignBlock
    center_count: int

    def assign_rows(self, points: np.ndarray) -> np.ndarray:
        labels = np.empty(len(points), np.min_scalar_type(self.center_count))
        block_rows = self.settings.block_rows

        def assign_blocks(starts: range) -> None:
            buffer = np.empty((min(block_rows, len(points)), points.shape[1]), np.float32)
            for start in starts:
                block = points[start : start + block_rows]
                if block.dtype != np.float32:
                    block = _cast_to_float32(block, buffer[: len(block)])
                labels[start : start + len(block)] = self.assign_block(block)

        run_in_threads(assign_blocks, range(0, len(points), block_rows), self.settings.python_thread_count)
        return labels


def make_assigner(settings: AssignerSettings, centers: np.ndarray) -> Assigner:
    factory = ASSIGNER_FACTORIES[settings.library]
    assign_block = factory(np.ascontiguousarray(centers, np.float32), CORE_COUNT // settings.python_thread_count)
    _get_threadpool_controller.cache_clear()  # the library may have loaded another thread pool
    return Assigner(settings, assign_block, len(centers))


@cache
def _get_threadpool_controller():
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def run_in_threads(function: Callable[[range], None], starts: range, thread_count: int = CORE_COUNT) -> None:
    """Distribute `starts` round-robin over Python threads, each of which calls `function` once."""
    if len(starts) == 1:
        function(starts)
        return
    with (
        _get_threadpool_controller().limit(limits=CORE_COUNT // thread_count),
        ThreadPoolExecutor(thread_count) as pool,
    ):
        list(pool.map(function, [starts[index::thread_count] for index in range(thread_count)]))


def _cast_to_float32(block: np.ndarray, out: np.ndarray) -> np.ndarray:
    if block.dtype != np.float16:
        out[:] = block
        return out
    import faiss  # its float16 codec is vectorized, and NumPy's cast is not

    codec = faiss.ScalarQuantizer(block.shape[1], faiss.ScalarQuantizer.QT_fp16)
    faiss.omp_set_num_threads(1)
    codec.decode_c(faiss.swig_ptr(block.view(np.uint8)), faiss.swig_ptr(out), len(block))
    return out


def tune_library(library: str, points: np.ndarray, centers: np.ndarray) -> Trial:
    """Return the fastest trial over block sizes and thread counts. The two fastest settings get two more trials."""
    unblocked = [AssignerSettings(library, len(points), thread_count) for thread_count in sorted({1, CORE_COUNT})]
    assigners = {settings.python_thread_count: make_assigner(settings, centers) for settings in unblocked}

    def run_trial(settings: AssignerSettings) -> Trial:
        assigner = assigners[settings.python_thread_count]._replace(settings=settings)
        return Trial(time_call(assigner.assign_rows, points).seconds / len(points), settings)

    assigners[1].assign_rows(points[:2])  # warm-up
    block_row_counts = [block_rows for block_rows in BLOCK_ROW_COUNTS if 2 * block_rows <= len(points)][-4:]
    blocked = [settings._replace(block_rows=block_rows) for settings in unblocked for block_rows in block_row_counts]
    finalists = sorted(map(run_trial, [*blocked, unblocked[0]]))[:2]
    return min(run_trial(trial.settings) for trial in finalists * 2)


def select_fastest_settings(libraries: list[str], points: np.ndarray, centers: np.ndarray) -> list[AssignerSettings]:
    """Tune each library on a slice of `points`, and return the settings of the two fastest, in order."""
    center_count, feature_count = centers.shape
    sample = points[: max(1024, int(2e7 / ((feature_count + 12) * (1 + center_count / 40))))]
    trials = sorted(
        (tune_library(library, sample, centers) for library in libraries), key=attrgetter("seconds_per_row")
    )
    return [trial.settings for trial in trials[:2]]
