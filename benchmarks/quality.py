"""Compare the default fit's cost and labels with a reference clustering, under each kind of label corruption.

The studies are `corruptions` (several data sets), `recovery` (SIFT, ten seeds) and `planted` (uneven cluster sizes).
"""

import argparse
import ast
import itertools
import re
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import data
import numpy as np
from harness import print_table
from scipy.spatial.distance import pdist
from shapes import ERROR_RATE
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from sklearn.metrics.cluster import contingency_matrix
from text_encoder import encode_tokens, pool_tokens

from lakm_scale import LearningAugmentedKMeans
from lakm_scale.algorithms.method import KMEANS
from lakm_scale.algorithms.registry import get_method_names
from lakm_scale.experiments.corruption import CORRUPTION_KINDS, corrupt

N_CLUSTERS = 20
NAMED_METHODS = [name for name in get_method_names(KMEANS) if name != "auto"]
ALPHAS = (0.1, 0.2, 0.3, 0.45)
SEED_COUNT = 5
RECOVERY_SEED_COUNT = 10
PLANTED_SEED_COUNT = 2
PLANTED_SHAPES = ((100, 8), (127, 8), (128, 8), (300, 2), (300, 32), (1000, 8), (1000, 64), (2000, 8), (2000, 32))
STUDIES = ("corruptions", "recovery", "planted")
LABEL_COLUMNS = [f"{name}, median (minimum)" for name in ("Accuracy", "NMI", "ARI")]
SENTENCE_COUNT = 6000
EXCLUDED_DIRECTORIES = {"test", "tests", "site-packages", "lib2to3", "idle_test"}


class BenchmarkData(NamedTuple):
    """Points, and the `init` from which scikit-learn computes their reference clustering."""

    points: np.ndarray
    reference_init: np.ndarray | str = "k-means++"


class PlantedClusters(NamedTuple):
    """Generated points, their true labels, and the cost of the true centers."""

    points: np.ndarray
    labels: np.ndarray
    cost: float


def collect_docstring_sentences(sentence_count: int) -> list[str]:
    """Return a random subset of the first sentences of the docstrings in Python's standard library."""
    sentences = set()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("**/*.py")):
        if EXCLUDED_DIRECTORIES & set(path.parts):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (docstring := ast.get_docstring(node)):
                sentences.add(re.split(r"\.\s|\n\n", docstring)[0])
    return np.random.default_rng(0).permutation(sorted(sentences))[:sentence_count].tolist()


def write_embeddings(path: Path) -> None:
    """Write mean-pooled, normalized float32 sentence embeddings to `path` as a .npy file."""
    np.save(path, pool_tokens(encode_tokens(collect_docstring_sentences(SENTENCE_COUNT))))


def make_uneven_clusters() -> BenchmarkData:
    """Generate separated clusters of 100 to 20,000 rows. The reference starts from their true centers."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(N_CLUSTERS), np.geomspace(100, 20_000, N_CLUSTERS).astype(int))
    centers = rng.normal(0, 10, (N_CLUSTERS, 32))
    points = rng.permutation(centers[labels] + rng.normal(size=(len(labels), 32)))
    return BenchmarkData(points.astype(np.float32), centers)


class Scores(NamedTuple):
    """A fit compared with a reference clustering. Accuracy compares label values, without matching clusters."""

    cost_ratio: float
    accuracy: float
    nmi: float
    ari: float


class CorruptionResult(NamedTuple):
    """The table row of one data set, and the scores that it summarizes."""

    table_row: list[str]
    scores: list[Scores]


def fit_model(points, labels, seed, n_clusters=N_CLUSTERS, **options):
    return LearningAugmentedKMeans(n_clusters, random_state=seed, progress=False, **options).fit(points, labels)


def compute_fit_cost(points, labels, seed, **options):
    return fit_model(points, labels, seed, **options).inertia_


def score_model(model, reference_labels: np.ndarray, reference_cost: float) -> Scores:
    return Scores(
        cost_ratio=model.inertia_ / reference_cost,
        accuracy=np.mean(model.labels_ == reference_labels),
        nmi=normalized_mutual_info_score(reference_labels, model.labels_),
        ari=adjusted_rand_score(reference_labels, model.labels_),
    )


def format_label_scores(scores: list[Scores]) -> list[str]:
    """Format accuracy, NMI and ARI, each as "median (minimum)"."""
    columns = ([getattr(score, name) for score in scores] for name in ("accuracy", "nmi", "ari"))
    return [f"{np.median(column):.3f} ({min(column):.3f})" for column in columns]


def run_recovery_study() -> None:
    """Print the label accuracy on the real SIFT rows when `ERROR_RATE` of the predictions are wrong."""
    points = data.load_base_rows()
    centers = data.load_reference_centers(N_CLUSTERS)
    reference_labels = corrupt(points, centers, alpha=0)
    reference_cost = sum(
        ((points[reference_labels == label] - centers[label]) ** 2).sum() for label in range(N_CLUSTERS)
    )
    methods = {"auto": {}, "fast-filtering, refined": {"method": "fast-filtering", "refine": True}}
    rows = []
    for kind, (name, options) in itertools.product(CORRUPTION_KINDS, methods.items()):
        scores = []
        for seed in range(RECOVERY_SEED_COUNT):
            labels = corrupt(points, centers, kind=kind, alpha=ERROR_RATE, random_state=seed)
            scores.append(score_model(fit_model(points, labels, seed, **options), reference_labels, reference_cost))
        rows.append([kind, name, f"{max(score.cost_ratio for score in scores):.5f}", *format_label_scores(scores)])
    print_table(["Corruption", "Method", "Worst cost / reference", *LABEL_COLUMNS], rows)


def make_planted_clusters(n_clusters: int, n_features: int, rng) -> PlantedClusters:
    """Generate unit Gaussians: two of 200,000 rows, and the others of 20 to 200.

    The centers are at least 300 apart, so merging two clusters costs more than splitting a large one saves.
    """
    sizes = np.concatenate([[200_000] * 2, np.geomspace(20, 200, n_clusters - 2).astype(int)])
    labels = rng.permutation(np.repeat(np.arange(n_clusters), sizes))
    centers = rng.standard_normal((n_clusters, n_features))
    centers *= 300 / pdist(centers).min()
    points = (centers[labels] + rng.standard_normal((len(labels), n_features))).astype(np.float32)
    return PlantedClusters(points, labels, ((points - centers[labels]) ** 2).sum())


def run_planted_study() -> None:
    """Print the number of planted clusters whose rows are not exactly the rows of one fitted cluster."""
    rows = []
    for n_clusters, n_features in PLANTED_SHAPES:
        missed_counts = {"none": 0, "noisy": 0, "correct": 0}
        cost_ratios = []
        for seed in range(PLANTED_SEED_COUNT):
            rng = np.random.default_rng(seed)
            planted = make_planted_clusters(n_clusters, n_features, rng)
            row_count = len(planted.labels)
            is_corrupted = rng.random(row_count) < ERROR_RATE
            noisy_labels = np.where(is_corrupted, rng.integers(n_clusters, size=row_count), planted.labels)
            for kind, labels in zip(missed_counts, (None, noisy_labels, planted.labels), strict=True):
                model = fit_model(planted.points, labels, seed, n_clusters)
                overlaps = contingency_matrix(planted.labels, model.labels_) > 0
                is_found = overlaps @ overlaps.sum(axis=0) == 1
                missed_counts[kind] += int(np.count_nonzero(~is_found))
                cost_ratios.append(model.inertia_ / planted.cost)
        rows.append([f"{n_clusters:,}", str(n_features), *map(str, missed_counts.values()), f"{max(cost_ratios):.4f}"])
    print_table(["k", "d", "Missed, no predictions", "Missed, noisy", "Missed, correct", "Worst cost / planted"], rows)


def evaluate_corruptions(name: str, benchmark_data: BenchmarkData) -> CorruptionResult:
    """Fit one data set under every corruption and alpha, with uninformative labels, and without labels."""
    points = benchmark_data.points
    float64_points = points.astype(np.float64)
    reference = KMeans(N_CLUSTERS, init=benchmark_data.reference_init, n_init=1, tol=0, max_iter=1000, random_state=0)
    reference.fit(float64_points)
    scores = []
    named_method_ratios = []
    for seed, (kind, alpha) in enumerate(itertools.product(CORRUPTION_KINDS, ALPHAS)):
        labels = corrupt(points, reference.cluster_centers_, kind=kind, alpha=alpha, random_state=seed)
        model = fit_model(points, labels, seed)
        scores.append(score_model(model, reference.labels_, reference.inertia_))
        best_named_cost = min(compute_fit_cost(points, labels, seed, method=method) for method in NAMED_METHODS)
        named_method_ratios.append(model.inertia_ / best_named_cost)
    cost_ratios = [score.cost_ratio for score in scores]
    sklearn_cost = np.mean(
        [KMeans(N_CLUSTERS, random_state=seed).fit(float64_points).inertia_ for seed in range(SEED_COUNT)]
    )
    uninformative_labels = np.random.default_rng(0).integers(N_CLUSTERS, size=len(points))
    sklearn_ratios = [
        np.mean([compute_fit_cost(points, labels, seed) for seed in range(SEED_COUNT)]) / sklearn_cost
        for labels in (uninformative_labels, None)
    ]
    median_ratio = np.median(cost_ratios)
    worst_ratio = max(cost_ratios)
    print(f"{name}: median {median_ratio:.4f}, worst {worst_ratio:.4f}", file=sys.stderr)
    ratio_cells = [f"{ratio:.4f}" for ratio in (median_ratio, worst_ratio, max(named_method_ratios), *sklearn_ratios)]
    title = f"{name}, {len(points):,} x {points.shape[1]}"
    return CorruptionResult([title, *ratio_cells, *format_label_scores(scores)], scores)


def run_corruption_study(data_names: list[str], higgs_path: Path | None) -> None:
    """Print one row for each of `data_names`, one for HIGGS if `higgs_path` is given, and a summary row."""
    loaders = {
        "SIFT": lambda: BenchmarkData(data.load_base_rows()[:150_000]),
        "digits": lambda: BenchmarkData(load_digits().data),
        "embeddings": lambda: BenchmarkData(np.load(data.build_once("embeddings.npy", write_embeddings))),
        "uneven": make_uneven_clusters,
        "HIGGS": lambda: BenchmarkData(np.loadtxt(higgs_path, np.float32)[:, 1:]),
    }
    if higgs_path is not None:
        data_names = [*data_names, "HIGGS"]
    results = [evaluate_corruptions(name, loaders[name]()) for name in data_names]
    scores = [score for result in results for score in result.scores]
    ratios = [score.cost_ratio for score in scores]
    header = [
        "Data",
        "Median / reference",
        "Worst / reference",
        "Worst / best named method",
        "Uninformative labels / `KMeans`",
        "No labels / `KMeans`",
        *LABEL_COLUMNS,
    ]
    summary_row = ["All", f"{np.median(ratios):.4f}", f"{max(ratios):.4f}", "", "", "", *format_label_scores(scores)]
    print_table(header, [*(result.table_row for result in results), summary_row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data_names",
        nargs="*",
        default=["SIFT", "digits", "embeddings", "uneven"],
        help="the data sets of the corruptions study",
    )
    parser.add_argument("--higgs", type=Path, help="rows of UCI HIGGS as tab-separated text, the class first")
    parser.add_argument("--studies", nargs="+", choices=STUDIES, default=STUDIES)
    arguments = parser.parse_args()
    if "corruptions" in arguments.studies:
        run_corruption_study(arguments.data_names, arguments.higgs)
    if "recovery" in arguments.studies:
        run_recovery_study()
    if "planted" in arguments.studies:
        run_planted_study()


if __name__ == "__main__":
    main()
