"""Data and oracles for fits under size and change limits."""

import numpy as np
import pytest

from lakm_scale import LearningAugmentedKMeans


def make_uneven_rows(n_rows, seed=0):
    """Return (n_rows, 8) float32 rows: a wide Gaussian, and half of the rows in a narrow one inside it."""
    rng = np.random.default_rng(seed)
    scales = rng.choice([0.3, 1.0], (n_rows, 1))
    return (rng.normal(size=(n_rows, 8)) * scales + 1).astype(np.float32)


def fit_model(points, predictions=None, weights=None, **parameters):
    return LearningAugmentedKMeans(random_state=0, **parameters).fit(points, predictions, weights)


def compute_distances(model, points):
    """Return the (n_rows, n_clusters) cost of each row at each center."""
    points = points.astype(np.float64)
    is_cosine = model.metric_ == "cosine"
    if is_cosine:
        points = points / np.linalg.norm(points, axis=1, keepdims=True)
    return np.square(points[:, None] - model.cluster_centers_).sum(axis=2) / (2 if is_cosine else 1)


def assert_consistent(model, points):
    """Check the cost, the sizes and the displaced rows that an exact fit reports against its labels."""
    distances = compute_distances(model, points)
    labels = np.searchsorted(model.classes_, np.asarray(model.labels_))
    own_distances = distances[np.arange(len(points)), labels]
    assert model.inertia_ == pytest.approx(own_distances.sum(), rel=1e-9, abs=1e-9)
    assert model.report_["clusters"]["size"] == np.bincount(labels, minlength=len(model.classes_)).tolist()
    assert model.report_["sizes"]["displaced_rows"] == np.count_nonzero(own_distances > distances.min(axis=1))
