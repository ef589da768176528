"""k-median and the estimators with outliers, compared with the default k-means fit.

speed     fits the store of the headline benchmark
named     fits it with the named k-median methods
outliers  fits a temporary copy of its raw file in which 1% of the rows are uniformly random bytes
peers     compares with Lloyd iterations in NumPy and scikit-learn
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import data
import numpy as np
from data import CLUSTER_COUNT, WARM_UP_ROW_COUNT
from file_io import U8BIN_HEADER_BYTES, fill_page_cache, map_u8bin
from harness import format_phases, parse_count, print_table
from timing import measure_in_subprocess, select_median

import lakm_scale

PEER_ROW_COUNT = 10**6
PEER_ITERATION_COUNT = 10
COPY_BLOCK_ROWS = 10**6
METRICS = ("euclidean", "manhattan")
TABLE_NAMES = ["speed", "named", "outliers", "peers"]


class EstimatorSpec(NamedTuple):
    title: str
    class_name: str
    parameters: dict


def make_kmedian_spec(metric: str, method: str = "auto") -> EstimatorSpec:
    parameters = {"metric": metric, "method": method}
    return EstimatorSpec(f"k-median `{method}`, {metric}", "LearningAugmentedKMedian", parameters)


DEFAULT_KMEANS = EstimatorSpec("k-means, default", "LearningAugmentedKMeans", {})
THRESHOLDED_KMEANS = EstimatorSpec("`ThresholdedKMeans`", "ThresholdedKMeans", {})
OUTLIER_SPECS = [THRESHOLDED_KMEANS, EstimatorSpec("`KCenter`", "KCenter", {})]
AUTO_KMEDIAN_SPECS = [make_kmedian_spec(metric) for metric in METRICS]
NAMED_KMEDIAN_SPECS = [
    make_kmedian_spec(metric, method) for metric in METRICS for method in ("fast-sampling", "nguyen", "ergun")
]


def fit_estimator(spec: EstimatorSpec, source: Path, labels_path: Path) -> dict:
    model = getattr(lakm_scale, spec.class_name)(CLUSTER_COUNT, random_state=0, progress=False, **spec.parameters)
    return dict(model.fit(source, labels_out=labels_path, overwrite=True).report_)


def compute_outlier_recall(labels_path: Path, outlier_mask: np.ndarray) -> float:
    import zarr

    return (zarr.open_array(labels_path, mode="r")[:][outlier_mask] == -1).mean()


def print_comparison_table(
    specs: list[EstimatorSpec],
    source: Path,
    warm_up_source: Path,
    labels_path: Path,
    repeat_count: int,
    outlier_mask: np.ndarray | None = None,
) -> None:
    """Print the median run of the default k-means fit and of each of `specs`."""
    fill_page_cache(source)
    measure_in_subprocess(fit_estimator, DEFAULT_KMEANS, source, labels_path)  # the first fit after a cold read is slow
    rows = []
    for spec in [DEFAULT_KMEANS, *specs]:
        runs = []
        for _ in range(repeat_count):
            fill_page_cache(source)
            warm_up = (spec, warm_up_source, labels_path)
            runs.append(measure_in_subprocess(fit_estimator, spec, source, labels_path, warm_up=warm_up))
        run = select_median(runs)
        if spec is DEFAULT_KMEANS:
            kmeans_seconds = run.seconds
        report = run.value
        row = [spec.title, f"{run.seconds:.1f}", f"{run.seconds / kmeans_seconds:.1f}", report["passes"]]
        row += [f"{run.peak_gb:.2f}", f"{report['cost']:.5g}", format_phases(report)]
        if outlier_mask is not None:
            row.append(f"{compute_outlier_recall(labels_path, outlier_mask):.4%}")
        rows.append(row)
    header = ["Fit", "Seconds", "Time / k-means", "Passes", "Peak GB", "Cost", "Phases"]
    print_table(header if outlier_mask is None else [*header, "Outlier recall"], rows)


def write_with_outliers(source_path: Path, target_path: Path) -> np.ndarray:
    """Copy a `.u8bin` file with 1% of its rows replaced by random bytes, and return the mask of those rows."""
    rng = np.random.default_rng(3)
    row_count, feature_count = map_u8bin(source_path).shape
    outlier_mask = np.zeros(row_count, bool)
    with open(source_path, "rb") as source, open(target_path, "wb") as target:
        target.write(source.read(U8BIN_HEADER_BYTES))
        for start in range(0, row_count, COPY_BLOCK_ROWS):
            rows = np.fromfile(source, np.uint8, COPY_BLOCK_ROWS * feature_count).reshape(-1, feature_count)
            indices = rng.choice(len(rows), len(rows) // 100, replace=False)
            rows[indices] = rng.integers(0, 256, (len(indices), feature_count), np.uint8)
            outlier_mask[start + indices] = True
            target.write(rows)
    return outlier_mask


def fit_baseline_kmedian(metric: str, iteration_count: int) -> float:
    """Return the cost after Lloyd iterations with medians, from the predicted labels."""
    from sklearn.metrics import pairwise_distances_argmin_min

    points = map_u8bin(data.build_points(PEER_ROW_COUNT)).astype(np.float32)
    labels = np.load(data.build_labels(PEER_ROW_COUNT))
    centers = np.array([points[labels == label].mean(axis=0) for label in range(CLUSTER_COUNT)])
    for _ in range(iteration_count):
        for label in range(CLUSTER_COUNT):
            rows = points[labels == label]
            if metric == "manhattan":
                centers[label] = np.median(rows, axis=0)
            else:  # one Weiszfeld step
                weights = 1 / np.maximum(np.linalg.norm(rows - centers[label], axis=1), 1e-6)
                centers[label] = weights @ rows / weights.sum()
        labels, costs = pairwise_distances_argmin_min(points, centers, metric=metric)
    return costs.sum(dtype=float)


def fit_baseline_trimmed_kmeans(iteration_count: int) -> float:
    """Return the cost after k-means++ on a sample and Lloyd iterations that exclude the farthest 1% of the rows."""
    from scipy.sparse import csr_array
    from sklearn.cluster import kmeans_plusplus
    from sklearn.metrics import pairwise_distances_argmin_min

    points = map_u8bin(data.build_points(PEER_ROW_COUNT)).astype(np.float32)
    inlier_count = len(points) - len(points) // 100
    centers, _ = kmeans_plusplus(points[: 2**14], CLUSTER_COUNT, random_state=0)
    for _ in range(iteration_count + 1):
        labels, costs = pairwise_distances_argmin_min(points, centers, metric="sqeuclidean")
        inliers = np.argpartition(costs, inlier_count)[:inlier_count]
        indices = (labels[inliers], inliers)
        membership = csr_array((np.ones(inlier_count, np.float32), indices), (CLUSTER_COUNT, len(points)))
        centers = membership @ points / membership.sum(axis=1)[:, None]
    return costs[inliers].sum(dtype=float)


def print_peer_table(labels_path: Path) -> None:
    store = data.build_store(PEER_ROW_COUNT)

    def compare_with_baseline(spec: EstimatorSpec, fit_baseline: Callable[[int], float]) -> list[str]:
        run = measure_in_subprocess(fit_estimator, spec, store, labels_path, warm_up=(spec, store, labels_path))
        baseline_run = measure_in_subprocess(fit_baseline, PEER_ITERATION_COUNT, warm_up=(1,))
        cost_ratio = run.value["cost"] / baseline_run.value
        return [spec.title, f"{run.seconds:.2f}", f"{baseline_run.seconds:.1f}", f"{cost_ratio:.4f}"]

    rows = [
        compare_with_baseline(make_kmedian_spec(metric), partial(fit_baseline_kmedian, metric)) for metric in METRICS
    ]
    rows.append(compare_with_baseline(THRESHOLDED_KMEANS, fit_baseline_trimmed_kmeans))
    print_table([f"{PEER_ROW_COUNT:,} rows", "Seconds", "Ten Lloyd iterations, s", "Our cost / peer's"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=TABLE_NAMES, help="all by default")
    parser.add_argument("--rows", type=parse_count, default=10**8)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    warm_up_store = data.build_store(WARM_UP_ROW_COUNT)
    with tempfile.TemporaryDirectory(dir=data.DATA_DIRECTORY) as directory:
        labels_path = Path(directory, "labels.zarr")
        compare_specs = partial(print_comparison_table, labels_path=labels_path, repeat_count=arguments.repeats)
        for name in arguments.tables or TABLE_NAMES:
            match name:
                case "speed":
                    compare_specs(AUTO_KMEDIAN_SPECS + OUTLIER_SPECS, data.build_store(arguments.rows), warm_up_store)
                case "named":
                    compare_specs(NAMED_KMEDIAN_SPECS, data.build_store(arguments.rows), warm_up_store)
                case "outliers":
                    path = Path(directory, "outliers.u8bin")
                    outlier_mask = write_with_outliers(data.build_points(arguments.rows), path)
                    compare_specs(OUTLIER_SPECS, path, data.build_points(WARM_UP_ROW_COUNT), outlier_mask=outlier_mask)
                case "peers":
                    print_peer_table(labels_path)


if __name__ == "__main__":
    main()
