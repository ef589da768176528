"""Passes that fuse the finiteness check or the normalization into the search match the separate steps."""

import copy

import numpy as np
import pytest
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans
from lakm_scale.kernels.assignment import index_selection


@pytest.fixture(params=["dense", "int8"], autouse=True)
def select_index(request, monkeypatch):
    """Run every test with each of the two center indexes."""
    min_products = 0 if request.param == "int8" else np.inf
    cost_model = copy.replace(index_selection.COST_MODEL, int8_min_products=min_products)
    monkeypatch.setattr(index_selection, "COST_MODEL", cost_model)


def make_points_and_model(dtype, metric="euclidean"):
    points, predicted, _ = oracles.make_blobs(3000, 70, 24, dtype)
    return points, LearningAugmentedKMeans(method="mean", metric=metric).fit(points, predicted)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_search_detects_nonfinite_value(dtype, value):
    points, model = make_points_and_model(dtype)
    for row, column in ((0, 0), (1234, 33), (2999, 69)):
        invalid_points = points.copy()
        invalid_points[row, column] = value
        with pytest.raises(InputError, match=f"row {row:,} .*NaN or infinity"):
            model.predict(invalid_points)


def test_search_accepts_finite_row_that_overflows_float32():
    points, model = make_points_and_model("float32")
    points[7] = 1e30
    assert model.score(points) == pytest.approx(-oracles.compute_cost(points, model.cluster_centers_))


@pytest.mark.usefixtures("small_partitions")
@pytest.mark.parametrize(
    ("dtype", "max_exponent"), [("uint8", 0), ("int8", 0), ("float16", 1), ("float32", 1), ("float64", 30)]
)
def test_cosine_search_is_exact_for_any_row_norm(dtype, max_exponent):
    points, model = make_points_and_model(dtype, "cosine")
    points[1500:] = points[1500:] * 10 ** np.random.default_rng(0).uniform(-max_exponent, max_exponent, (1500, 1))
    unit_points = points / np.linalg.norm(points.astype(float), axis=1, keepdims=True)
    distances = oracles.compute_squared_distances(unit_points, model.cluster_centers_) / 2
    np.testing.assert_array_equal(model.predict(points), distances.argmin(axis=1))
    assert -model.score(points) == pytest.approx(distances.min(axis=1).sum(), rel=1e-11)
