"""Label cleaning compared with cleanlab, the time of small jobs, and fits with very many clusters."""

import argparse
import os
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import print_table
from shapes import ERROR_RATE
from sklearn.datasets import load_digits
from timing import measure_in_subprocess, time_call

import lakm_scale

SEEDS = range(5)


class CorruptedDigits(NamedTuple):
    points: np.ndarray
    labels: np.ndarray
    flipped_rows: np.ndarray


def load_corrupted_digits(seed: int) -> CorruptedDigits:
    points, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(seed)
    flipped_rows = rng.choice(len(labels), int(ERROR_RATE * len(labels)), replace=False)
    labels[flipped_rows] = (labels[flipped_rows] + rng.integers(1, 10, len(flipped_rows))) % 10
    return CorruptedDigits(points, labels, flipped_rows)


def rank_with_suspects(points: np.ndarray, labels: np.ndarray, top_count: int) -> np.ndarray:
    return lakm_scale.suspects(points, labels, top=top_count, random_state=0).table["row"]


def rank_with_cleanlab(classifier, points: np.ndarray, labels: np.ndarray, top_count: int) -> np.ndarray:
    from cleanlab.rank import get_label_quality_scores
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    probabilities = cross_val_predict(classifier, points / 16, labels, cv=folds, method="predict_proba")
    scores = get_label_quality_scores(labels, probabilities, method="normalized_margin")
    return np.argsort(scores, kind="stable")[:top_count]


def print_label_cleaning_table() -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier

    rankers = {
        "**`suspects`**": rank_with_suspects,
        "cleanlab, logistic regression": partial(rank_with_cleanlab, LogisticRegression(alpha=10, max_iter=1000)),
        "cleanlab, 10 nearest neighbors": partial(rank_with_cleanlab, KNeighborsClassifier(10)),
    }
    datasets = [load_corrupted_digits(seed) for seed in SEEDS]
    top_count = len(datasets[0].flipped_rows)
    rows = []
    for name, rank_rows in rankers.items():
        rank_rows(datasets[0].points, datasets[0].labels, top_count)  # warm-up
        seconds = []
        precisions = []
        for digits in datasets:
            call = time_call(rank_rows, digits.points, digits.labels, top_count)
            seconds.append(call.seconds)
            precisions.append(np.isin(call.value, digits.flipped_rows).mean())
        rows.append([name, f"{np.mean(precisions):.3f}", f"{min(precisions):.3f}", f"{1000 * np.median(seconds):.0f}"])
    print_table(["Digits, 20% flipped", "Precision of the top 20%", "Worst seed", "Milliseconds"], rows)


def fit_planted_clusters(row_count: int, cluster_count: int) -> float:
    """Return the cost of the default fit divided by that of the planted clustering."""
    rng = np.random.default_rng(0)
    true_labels = rng.permutation(row_count) % cluster_count
    centers = rng.normal(size=(cluster_count, 8))
    points = (centers[true_labels] + rng.normal(0, 0.05, (row_count, 8))).astype(np.float32)
    sums = np.stack([np.bincount(true_labels, column) for column in points.T], axis=1)
    means = sums / np.bincount(true_labels)[:, None]
    is_corrupted = rng.random(row_count) < ERROR_RATE
    predicted_labels = np.where(is_corrupted, rng.integers(cluster_count, size=row_count), true_labels)
    model = lakm_scale.LearningAugmentedKMeans(cluster_count, random_state=0, progress=False)
    return model.fit(points, predicted_labels).inertia_ / ((points - means[true_labels]) ** 2).sum()


def print_many_clusters_table() -> None:
    rows = []
    for row_count, cluster_count in [(200_000, 20_000), (131_072, 65_536)]:
        run = measure_in_subprocess(fit_planted_clusters, row_count, cluster_count, warm_up=(2000, 200))
        name = f"{row_count:,} x 8, k = {cluster_count:,}"
        rows.append([name, f"{run.seconds:.1f}", f"{run.value:.4f}", f"{run.peak_gb:.2f}"])
    print_table(["Generated, 20% of labels wrong", "Seconds", "Cost / planted", "Peak GB"], rows)


def time_small_job(name: str, job: Callable, repeat_count: int) -> list[str]:
    return [name, f"{np.median(timeit.repeat(job, number=1, repeat=repeat_count)):.3f}"]


def print_small_jobs_table() -> None:
    digits = load_corrupted_digits(0)
    estimator_class = lakm_scale.LearningAugmentedKMeans
    fit_arguments = ["fit", "x.npy", "--labels", "y.npy", "--out", "model", "--overwrite"]

    def fit_digits() -> None:
        estimator_class(random_state=0).fit(digits.points, digits.labels)

    with tempfile.TemporaryDirectory() as directory:

        def run_lakm(arguments: list[str], **variables: str) -> None:
            command = ["lakm", *arguments]
            subprocess.run(command, cwd=directory, env=os.environ | variables, check=True, capture_output=True)

        np.save(Path(directory, "x.npy"), digits.points)
        np.save(Path(directory, "y.npy"), digits.labels)
        fit_with_empty_cache = partial(run_lakm, fit_arguments, LAKM_CACHE_DIR=f"{directory}/cache")
        rows = [
            time_small_job("Default fit on digits, in Python", fit_digits, repeat_count=30),
            time_small_job("`lakm --help`", partial(run_lakm, ["--help"]), repeat_count=8),
            time_small_job("`lakm fit` on digits", partial(run_lakm, fit_arguments), repeat_count=5),
            time_small_job("The same on an empty kernel cache", fit_with_empty_cache, repeat_count=1),
        ]
    print_table(["Small jobs", "Seconds"], rows)


TABLES = {
    "label-cleaning": print_label_cleaning_table,
    "small-jobs": print_small_jobs_table,
    "many-clusters": print_many_clusters_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=TABLES, help="all by default")
    for name in parser.parse_args().tables or TABLES:
        TABLES[name]()


if __name__ == "__main__":
    main()
