"""Plain NumPy definitions that the optimized code is tested against, and data to test it on."""

import math
from fractions import Fraction

import numpy as np

DTYPES = ["uint8", "int8", "float16", "float32", "float64"]


def compute_squared_distances(points, centers):
    """Return the (n_rows, n_centers) float64 squared Euclidean distances."""
    points = np.asarray(points, np.float64)
    return np.stack([((points - center) ** 2).sum(axis=1) for center in np.asarray(centers, np.float64)], axis=1)


def compute_cost(points, centers, weights=1):
    """Return the k-means cost, summed without rounding error."""
    return math.fsum(compute_squared_distances(points, centers).min(axis=1) * weights)


def count_retained_rows(trimmed_fraction, n_rows):
    """Return the rows that remain without `trimmed_fraction` of them, in exact decimal arithmetic."""
    return max(1, n_rows - math.floor(Fraction(str(round(trimmed_fraction, 12))) * n_rows))


def compute_retained_fractions(scores, retained_weight, weights=None):
    """Return each row's weight within the lowest-scoring `retained_weight`. Tied rows retain equal fractions."""
    weights = np.ones(len(scores)) if weights is None else weights
    order = np.argsort(scores)
    last_index = np.searchsorted(np.cumsum(weights[order]), retained_weight * (1 - 1e-13))
    threshold = scores[order][min(last_index, len(scores) - 1)]
    tie_fraction = (retained_weight - weights[scores < threshold].sum()) / weights[scores == threshold].sum()
    return weights * np.where(scores == threshold, tie_fraction, scores < threshold)


def cast_points(points, dtype):
    """Convert float `points` around 0 to `dtype`: rounded and clipped if it has 8 bits, and shifted if unsigned."""
    if np.dtype(dtype).kind != "f":
        points = np.rint(points).clip(-128, 127) + 128 * (dtype == "uint8")
    return points.astype(dtype)


def make_blobs(n_rows, n_features, n_clusters, dtype="float64", noise=0.2, seed=0, spread=6.0):
    """Return the points, the predicted labels and the true labels of Gaussian clusters that fit every dtype.

    `noise` is the fraction of predictions that are random, and `spread` is the standard deviation of a cluster.
    """
    rng = np.random.default_rng(seed)
    truth = rng.integers(n_clusters, size=n_rows)
    points = rng.uniform(-90, 90, (n_clusters, n_features))[truth] + rng.normal(0, spread, (n_rows, n_features))
    predicted = np.where(rng.random(n_rows) < noise, rng.integers(n_clusters, size=n_rows), truth)
    return cast_points(points, dtype), predicted, truth
