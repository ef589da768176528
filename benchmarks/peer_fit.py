"""The peers' fit: train on a sample, then stream every row through the fastest assignment."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from file_io import map_u8bin
from peer_assignment import AssignerSettings, Trial, make_assigner, tune_library


class Trainer(NamedTuple):
    library: str  # "faiss" or "e-means"
    rows_per_center: int
    from_label_means: bool = True


class RawInput(NamedTuple):
    points_path: Path  # .u8bin
    labels_path: Path  # .npy
    cluster_count: int


def train_centers(
    trainer: Trainer, points: np.ndarray, labels: np.ndarray, cluster_count: int, spherical: bool = False
) -> np.ndarray:
    """Train on the first rows. The benchmark's rows are in random order, so that slice is a sample at no cost."""
    import faiss
    from faiss.contrib.e_means import NumpyEmeans

    sample = points[: trainer.rows_per_center * cluster_count].astype(np.float32)
    sample_size, feature_count = sample.shape
    if spherical:
        faiss.normalize_L2(sample)
    initial_centers = None
    if trainer.from_label_means:
        from scipy.sparse import csr_array

        indices = (labels[:sample_size], np.arange(sample_size))
        membership = csr_array((np.ones(sample_size, np.float32), indices), (cluster_count, sample_size))
        initial_centers = (membership @ sample / np.maximum(membership.sum(axis=1), 1)[:, None]).astype(np.float32)
    if trainer.library == "e-means":
        centers, *_ = NumpyEmeans(feature_count, cluster_count, seed=0).train(sample, initial_centers)
        return centers
    model = faiss.Kmeans(
        feature_count, cluster_count, max_points_per_centroid=trainer.rows_per_center, seed=0, spherical=spherical
    )
    model.train(sample, init_centroids=initial_centers)
    return model.centroids


def train_on_files(raw_input: RawInput, trainer: Trainer) -> np.ndarray:
    labels = np.load(raw_input.labels_path, mmap_mode="r")
    return train_centers(trainer, map_u8bin(raw_input.points_path), labels, raw_input.cluster_count)


def fit_files(raw_input: RawInput, trainer: Trainer, settings: AssignerSettings, output_path: Path) -> None:
    """Train, and write every label to `output_path`."""
    assigner = make_assigner(settings, train_on_files(raw_input, trainer))
    with open(output_path, "wb") as file:
        np.save(file, assigner.assign_rows(map_u8bin(raw_input.points_path)))
        os.fsync(file.fileno())  # lakm_scale syncs its labels too


def tune_on_file(library: str, points_path: Path, centers: np.ndarray) -> Trial:
    return tune_library(library, map_u8bin(points_path)[: max(2**14, 2**25 // len(centers))], centers)
