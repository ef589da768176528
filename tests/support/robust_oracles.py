"""NumPy oracles and data for the tests of k-median and of clustering with outliers."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.input.preparation import open_input
from lakm_scale.execution.job import open_job
from support import oracles

EDGE_CASES = ["ties", "constant columns", "offset", "far outliers", "tiny clusters"]


class TrimmedClustering(NamedTuple):
    labels: np.ndarray  # -1 for an outlier
    cost: float
    radius: float


class PlantedClusters(NamedTuple):
    points: np.ndarray
    labels: np.ndarray  # -1 for an outlier
    centers: np.ndarray


def make_edge_case_data(kind, n_rows=600):
    """Return points in four clusters, and their noisy labels."""
    points, predicted, _ = oracles.make_blobs(n_rows, 5, 4, spread=12, seed=len(kind))
    if kind == "ties":
        points = np.rint(points / 25).astype(np.int8)
    elif kind == "constant columns":
        points[:, [0, 3]] = [7, 0]
        points = points.astype(np.float16)
    elif kind == "offset":
        points = (points + 1e6).astype(np.float32)
    elif kind == "far outliers":
        points[::50] = 1e12 * np.random.default_rng(0).normal(size=points[::50].shape)
    else:
        predicted = np.where(predicted < 2, 2, predicted)
        predicted[:3] = [0, 1, 1]
    return points, predicted


@contextmanager
def make_problem(points, n_clusters, weights=None, **config_fields):
    """Yield a `FitProblem` without predictions or a sample."""
    with open_job() as context:
        dataset = open_input(context, points, None, weights).to_dataset(context, np.zeros(0), 0)
        yield FitProblem(context, dataset, FitConfig(n_clusters, tol=1e-3, **config_fields), np.random.default_rng(0))


def trim_outliers(points, centers, outlier_weight, weights=None):
    """Exclude the farthest rows, with ties broken by row number. A partly excluded row keeps its label."""
    squared_distances = oracles.compute_squared_distances(points, centers)
    costs = squared_distances.min(axis=1)
    labels = squared_distances.argmin(axis=1)
    weights = np.ones(len(points)) if weights is None else weights
    order = np.argsort(-costs, kind="stable")
    cumulative_weights = np.cumsum(weights[order])
    inlier_weights = np.minimum(weights[order], np.maximum(cumulative_weights - outlier_weight, 0))
    labels[order[(cumulative_weights <= outlier_weight) & (outlier_weight > 0)]] = -1
    return TrimmedClustering(labels, inlier_weights @ costs[order], np.sqrt(costs[order][inlier_weights > 0][0]))


def make_planted_clusters(n_rows, n_features, n_clusters, n_outliers, seed=0, dtype="float64"):
    """Return well-separated balls of radius 1, and scattered outliers that are much farther away."""
    rng = np.random.default_rng(seed)
    centers = rng.normal(0, 100, (n_clusters, n_features))
    labels = rng.integers(n_clusters, size=n_rows)
    directions = rng.normal(size=(n_rows, n_features))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    points = centers[labels] + directions * rng.random((n_rows, 1)) ** (1 / n_features)
    outlier_rows = rng.choice(n_rows, n_outliers, replace=False)
    points[outlier_rows] = rng.normal(0, 1e4, (n_outliers, n_features))
    labels[outlier_rows] = -1
    return PlantedClusters(points.astype(dtype), labels, centers)


def compute_distances(points, centers, metric):
    """Return the (n_rows, n_centers) "euclidean" or "manhattan" distances."""
    if metric == "euclidean":
        return np.sqrt(oracles.compute_squared_distances(points, centers))
    return np.stack([np.abs(np.asarray(points, np.float64) - center).sum(axis=1) for center in centers], axis=1)


def compute_kmedian_cost(points, centers, metric):
    return compute_distances(points, centers, metric).min(axis=1).sum()


def compute_median(points, weights, metric):
    """Return the weighted median of each column, or the geometric median by the unmodified Weiszfeld iteration."""
    points = np.asarray(points, np.float64)[weights > 0]
    weights = weights[weights > 0]
    cumulative_fractions = np.cumsum(weights[points.argsort(axis=0)], axis=0) / weights.sum()
    middle_ranks = np.stack([(cumulative_fractions > half).argmax(axis=0) for half in (0.5 - 1e-12, 0.5 + 1e-12)])
    column_medians = np.take_along_axis(np.sort(points, axis=0), middle_ranks, 0).mean(axis=0)
    if metric == "manhattan":
        return column_medians
    centered_points = points - column_medians
    offset = np.full(len(column_medians), 1e-3)
    for _ in range(3000):
        coefficients = weights / np.maximum(np.linalg.norm(centered_points - offset, axis=1), 1e-14)
        previous_offset = offset
        offset = coefficients @ centered_points / coefficients.sum()
        if np.abs(offset - previous_offset).max() < 1e-11:
            break
    return column_medians + offset


def assert_same_model(model, expected, rtol=0.0):
    np.testing.assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=rtol, atol=rtol)
    np.testing.assert_allclose(model.inertia_, expected.inertia_, rtol=rtol)
    np.testing.assert_array_equal(np.asarray(model.labels_), np.asarray(expected.labels_))
