import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import oracles

from lakm_scale import LearningAugmentedKMeans
from lakm_scale.kernels.distances.pairwise import PairwiseDistances, compute_pairwise_distances


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
@given(
    n_samples=st.integers(1, 80), n_features=st.integers(1, 40), n_centers=st.integers(1, 11), seed=st.integers(0, 99)
)
def test_pairwise_costs_match_numpy(dtype, n_samples, n_features, n_centers, seed):
    """Some centers equal or nearly equal a row, so that the dot product expansion would cancel."""
    rng = np.random.default_rng(seed)
    points = rng.uniform(-100, 100, (n_samples, n_features)).astype(dtype)
    centers = points[rng.integers(n_samples, size=n_centers)] + rng.normal(size=(n_centers, n_features)) * rng.choice(
        [0, 1e-7, 1, 50], (n_centers, 1)
    )
    expected = oracles.compute_squared_distances(points, centers)
    np.testing.assert_allclose(compute_pairwise_distances(points, centers), expected, rtol=1e-11)
    np.testing.assert_allclose(
        compute_pairwise_distances(points, centers, True), np.abs(points[:, None] - centers).sum(axis=2)
    )
    rows = rng.permutation(n_samples + 2)[:n_samples].astype(np.uint32)
    out = np.zeros((n_samples + 2, n_centers))
    PairwiseDistances(centers, take_sqrt=True).write(points, out, rows)
    np.testing.assert_allclose(out[rows], np.sqrt(expected), rtol=1e-11)
    assert not np.delete(out, rows, axis=0).any()


def test_transform_of_small_input_with_many_centers_matches_scipy():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(2001, 70))
    centers = rng.normal(size=(500, 70))
    model = LearningAugmentedKMeans(method="mean").fit(centers, np.arange(500))
    np.testing.assert_allclose(model.transform(points), cdist(points, centers), rtol=1e-11)
