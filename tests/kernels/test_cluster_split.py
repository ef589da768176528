import numpy as np
import pytest
from support import oracles

from lakm_scale.kernels.accumulators.cluster_split import split_clusters


def split_with_numpy(points, weights, seed_row):
    """Run three 2-means iterations from two initializations; return the larger gain and its means, heavier first."""
    mean = np.average(points, 0, weights)
    outcomes = []
    for half_means in ([2 * mean - seed_row, seed_row], [mean, seed_row]):
        for _ in range(3):
            sides = oracles.compute_squared_distances(points, np.array(half_means)).argmin(axis=1)
            half_means = [np.average(points[sides == side], 0, weights[sides == side]) for side in (0, 1)]
        gain = weights @ (
            ((points - mean) ** 2).sum(axis=1) - ((points - np.array(half_means)[sides]) ** 2).sum(axis=1)
        )
        outcomes.append((gain, np.array(half_means)[np.argsort(-np.bincount(sides, weights), kind="stable")]))
    return max(outcomes, key=lambda outcome: outcome[0])


@pytest.mark.parametrize(("dtype", "weighted"), [("uint8", False), ("float16", True), ("float64", True)])
def test_splits_match_numpy_2_means(dtype, weighted):
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 100, (603, 21)).astype(dtype)
    labels = rng.permutation(np.arange(603, dtype="i4") % 3)
    points[labels == 1] //= 8
    points[np.flatnonzero(labels == 1)[:2]] += 150  # a small distant cluster
    float_points = points.astype(float)
    weights = rng.exponential(size=603) if weighted else np.ones(603)
    members = [np.flatnonzero(labels == cluster) for cluster in range(3)]
    means = np.array([np.average(float_points[member_rows], 0, weights[member_rows]) for member_rows in members])
    seed_rows = np.array([member_rows[0] for member_rows in members])
    gains, halves = split_clusters(points, weights if weighted else None, labels, means, seed_rows)
    for rows, gain, half_means in zip(members, gains, halves, strict=True):
        expected_gain, expected_means = split_with_numpy(float_points[rows], weights[rows], float_points[rows[0]])
        np.testing.assert_allclose(gain, expected_gain, rtol=1e-9)
        np.testing.assert_allclose(half_means, expected_means, rtol=1e-9)


def test_empty_and_constant_clusters_have_zero_gain():
    points = np.full((7, 3), 0.1)
    means = np.array([[5.0] * 3, [0.1 + 1e-17] * 3])
    gains, halves = split_clusters(points, None, np.ones(7, "i4"), means, np.zeros(2, "i8"))
    assert not gains.any()
    np.testing.assert_array_equal(halves, np.stack([means, means], axis=1))
