"""A naive implementation of the paper's Fast-Filtering: one run and one cost evaluation for each guess of alpha."""

import numpy as np
from sklearn.metrics import pairwise_distances_argmin_min

ALPHA_GRID = np.linspace(0.01, 0.5, 15)
CANDIDATE_COUNT = 10


def fit_fast_filtering(points: np.ndarray, labels: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the centers of lowest cost, with the paper's settings: 10 candidates, scored on 1/20 of the rows."""
    rng = np.random.default_rng(0)
    points = points.astype(np.float64)
    clusters = [points[labels == label] for label in range(cluster_count)]
    solutions = [
        np.array([_estimate_center(cluster, alpha, len(points) // 20, rng) for cluster in clusters])
        for alpha in ALPHA_GRID
    ]
    return min(solutions, key=lambda centers: compute_baseline_cost(points, centers))


def compute_baseline_cost(points: np.ndarray, centers: np.ndarray) -> float:
    _, distances = pairwise_distances_argmin_min(points, centers)
    return (distances**2).sum(dtype=np.float64)


def _estimate_center(cluster: np.ndarray, alpha: float, sample_size: int, rng: np.random.Generator) -> np.ndarray:
    sample = cluster[rng.integers(len(cluster), size=sample_size)]
    scored_count = int((1 - min(2.3 * alpha, 0.5)) * sample_size)
    candidates = cluster[rng.integers(len(cluster), size=CANDIDATE_COUNT)]
    scores = [
        np.partition(_compute_squared_distances(sample, candidate), scored_count)[:scored_count].sum()
        for candidate in candidates
    ]
    kept_count = len(cluster) - int(alpha * len(cluster))
    distances = _compute_squared_distances(cluster, candidates[np.argmin(scores)])
    return cluster[np.argpartition(distances, kept_count - 1)[:kept_count]].mean(axis=0)


def _compute_squared_distances(rows: np.ndarray, pivot: np.ndarray) -> np.ndarray:
    differences = rows - pivot
    return np.einsum("ij,ij->i", differences, differences)
