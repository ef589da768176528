"""Time one large-k fit of a store with stale predictions: on threads, through the CLI and on a cluster."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import format_phases, print_table, start_local_cluster
from large_k_fits import evaluate_quality, map_points
from peer_large_k import LABEL_SAMPLE_ROWS
from timing import time_call

from lakm_scale import LearningAugmentedKMeans, convert, load_model


def fit_store(store: Path, output: Path, **options) -> None:
    model = LearningAugmentedKMeans(assignment="approximate", random_state=0, progress=False, **options)
    model.fit(store).save(output, overwrite=True)


def run_fit_command(store: Path, output: Path) -> None:
    arguments = ["fit", store, "--assignment=approximate", "--seed=0", "--out", output]
    subprocess.run([sys.executable, "-m", "lakm_scale", *arguments], check=True, capture_output=True)


def convert_with_stale_labels(points: np.ndarray, cluster_count: int, path: Path) -> None:
    """Write a store whose labels come from a fit of the first quarter of the rows."""
    model = LearningAugmentedKMeans(cluster_count, assignment="approximate", random_state=1, progress=False)
    convert(points, path, labels=model.fit(points[: len(points) // 4]).predict(points), progress=False)


def print_job_times(row_count: int = 1_000_000, cluster_count: int = 16_384) -> None:
    """Each time includes saving the model. The CLI's includes starting Python, and the cluster is already running."""
    points = map_points("sift")
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        store = directory / "store"
        warm_up_store = directory / "warm-up"
        convert_with_stale_labels(np.array(points[:row_count]), cluster_count, store)
        convert_with_stale_labels(np.array(points[: row_count // 8]), cluster_count // 4, warm_up_store)
        fit_store(warm_up_store, directory / "Threads")
        seconds = {
            "Threads": time_call(fit_store, store, directory / "Threads").seconds,
            "lakm fit": time_call(run_fit_command, store, directory / "lakm fit").seconds,
        }
        with start_local_cluster() as client:
            fit_store(warm_up_store, directory / "2 workers", client=client)
            seconds["2 workers"] = time_call(lambda: fit_store(store, directory / "2 workers", client=client)).seconds
        rows = []
        for name, job_seconds in seconds.items():
            model = load_model(directory / name)
            quality = evaluate_quality(points, model.cluster_centers_, np.asarray(model.labels_[:LABEL_SAMPLE_ROWS]))
            figures = [f"{job_seconds:.1f}", f"{quality['cost']:,.0f}", f"{quality['agreement']:.1%}"]
            rows.append([name, *figures, format_phases(model.report_)])
    print_table(["Job", "Seconds", "Held-out cost", "Exact labels", "Phases"], rows)
