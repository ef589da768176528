"""Benchmark files: real SIFT descriptors, repeated with jitter to any size (this is not SIFT1B), and generated shapes.

Each file is built on first use, and reused afterwards.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from shapes import ERROR_RATE, Shape, ShapeFiles
from sift import load_descriptors

import lakm_scale

DATA_DIRECTORY = Path(os.environ.get("LAKM_BENCH_DATA") or Path(__file__).parent / "data")
BASE_ROW_COUNT = 1_000_000
WARM_UP_ROW_COUNT = 1_000_000
CLUSTER_COUNT = 20  # the paper's default k
PHOTO_PACKAGES = [
    "mate-backgrounds",
    "plasma-workspace-wallpapers",
    "lomiri-wallpapers-16.04",
    "lomiri-wallpapers-20.04",
]


def build_once(name: str, write: Callable[[Path], object], directory: Path = DATA_DIRECTORY) -> Path:
    """Return `directory / name`. If it is missing, call `write` with a temporary path, and rename that."""
    path = directory / name
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        temporary_path = directory / f"partial-{name}"
        write(temporary_path)
        temporary_path.rename(path)
    return path


def extract_packages(packages: list[str], directory: Path) -> Path:
    """Download Debian packages, unpack them into `directory`, and return it."""
    subprocess.run(["apt-get", "download", *packages], cwd=directory, check=True)
    for package in directory.glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, directory], check=True)
    return directory


def load_base_rows(source: Path | None = None) -> np.ndarray:
    """Return real descriptors from `source` (photographs or a `.bvecs` file), by default from Debian's wallpapers."""

    def write_rows(path: Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            np.save(path, load_descriptors(source or extract_packages(PHOTO_PACKAGES, Path(directory)), BASE_ROW_COUNT))

    return np.load(build_once("base.npy", write_rows))


def load_reference_centers(cluster_count: int) -> np.ndarray:
    """Return float64 centers of the base rows.

    scikit-learn runs to convergence up to 50 clusters, and 60 iterations up to 1,000. Above that, faiss runs 10.
    """

    def write_centers(path: Path) -> None:
        import faiss
        from sklearn.cluster import KMeans

        rows = load_base_rows().astype(np.float32)
        if cluster_count <= 1000:
            model = KMeans(cluster_count, tol=0, max_iter=1000 if cluster_count <= 50 else 60, random_state=0)
            np.save(path, model.fit(rows).cluster_centers_)
        else:
            model = faiss.Kmeans(rows.shape[1], cluster_count, niter=10, max_points_per_centroid=len(rows))
            model.train(rows)
            np.save(path, model.centroids)

    return np.load(build_once(f"reference-{cluster_count}.npy", write_centers)).astype(np.float64)


def _generate_base_indices(row_count: int, base_row_count: int) -> Iterator[np.ndarray]:
    """For each repetition of the base rows, yield the index of the base row that each row copies."""
    for start in range(0, row_count, base_row_count):
        yield np.random.default_rng(start).permutation(base_row_count)[: row_count - start]


def build_points(row_count: int) -> Path:
    """Return a `.u8bin` file in which each value differs from that of its base row by at most 3."""

    def write_points(path: Path) -> None:
        base_rows = load_base_rows()
        base_row_count, feature_count = base_rows.shape
        rng = np.random.default_rng(1)
        noise = rng.integers(0, 4, (3 * base_row_count, feature_count), np.uint8)
        with open(path, "wb") as file:
            file.write(np.array([row_count, feature_count], "<u4"))
            for indices in _generate_base_indices(row_count, base_row_count):
                rows = base_rows[indices]
                increment_start, decrement_start = rng.integers(2 * base_row_count, size=2)
                rows += np.minimum(noise[increment_start : increment_start + len(rows)], 255 - rows)
                rows -= np.minimum(noise[decrement_start : decrement_start + len(rows)], rows)
                file.write(rows)

    return build_once(f"sift-{row_count}.u8bin", write_points)


def build_labels(row_count: int, cluster_count: int = CLUSTER_COUNT) -> Path:
    """Return a `.npy` file of the reference labels, with the paper's corruption.

    The `ERROR_RATE` fraction of each cluster that is nearest its center gets other labels at random.
    """

    def write_labels(path: Path) -> None:
        import faiss

        centers = load_reference_centers(cluster_count).astype(np.float32)
        distances, neighbors = faiss.knn(load_base_rows().astype(np.float32), centers, 1)
        true_labels = neighbors[:, 0]
        base_row_count = len(true_labels)
        sizes = np.bincount(true_labels, minlength=cluster_count)
        order = np.lexsort((distances[:, 0], true_labels))
        rank_in_cluster = np.empty(base_row_count, np.int64)
        rank_in_cluster[order] = np.arange(base_row_count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        is_corrupted = rank_in_cluster < np.floor(ERROR_RATE * sizes)[true_labels]
        rng = np.random.default_rng(2)
        batches = []
        for indices in _generate_base_indices(row_count, base_row_count):
            shifts = is_corrupted[indices] * rng.integers(1, cluster_count, len(indices))
            batches.append(((true_labels[indices] + shifts) % cluster_count).astype(np.int32))
        np.save(path, np.concatenate(batches))

    return build_once(f"labels-{row_count}-{cluster_count}.npy", write_labels)


def build_store(row_count: int, cluster_count: int = CLUSTER_COUNT) -> Path:
    def write_store(path: Path) -> None:
        lakm_scale.convert(build_points(row_count), path, labels=build_labels(row_count, cluster_count))

    return build_once(f"sift-{row_count}-{cluster_count}.zarr", write_store)


def build_shape_files(shape: Shape) -> ShapeFiles:
    points = build_once(f"{shape.file_stem}.npy", lambda path: np.save(path, shape.generate_rows()))
    labels = build_once(f"{shape.file_stem}-labels.npy", lambda path: np.save(path, shape.generate_predicted_labels()))
    store = build_once(f"{shape.file_stem}.zarr", lambda path: lakm_scale.convert(points, path, labels=labels))
    return ShapeFiles(points, labels, store)
