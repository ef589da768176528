"""The kernels of large-k training, against NumPy."""

import numpy as np
import pytest

from lakm_scale.kernels.training.bisection import bisect_rows, summarize_clusters
from lakm_scale.kernels.training.candidate_lists import build_candidate_lists
from lakm_scale.kernels.training.merges import add_means, find_cheapest_merges, pair_splits_with_merges
from lakm_scale.kernels.training.row_moves import move_rows
from lakm_scale.kernels.training.vectors import select_working_dtype

FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def rows():
    """Points, weights, and labels of 5 clusters."""
    rng = np.random.default_rng(0)
    points = rng.standard_normal((200, 19)).astype(np.float32)
    return points, rng.uniform(0.5, 2, 200), rng.integers(5, size=200).astype(np.int32)


def compute_means(points, weights, labels):
    return np.array([np.average(points[labels == i], 0, weights[labels == i]) for i in range(labels.max() + 1)])


def compute_cost(points, weights, labels):
    return weights @ ((points - compute_means(points, weights, labels)[labels]) ** 2).sum(axis=1)


def test_summary_holds_the_means_costs_and_splits_of_scaled_rows(rows):
    points, weights, labels = rows
    is_far = np.arange(len(points)) < 40
    points[is_far] += 100
    scales = np.random.default_rng(1).uniform(0.99, 1, len(points))
    scaled = points * scales[:, None]
    summary = summarize_clusters(points, scales, weights, labels, 6, FLOAT32, split_seed=0)
    np.testing.assert_allclose(summary.weights, np.bincount(labels, weights, 6))
    np.testing.assert_allclose(summary.means[:5], compute_means(scaled, weights, labels), rtol=1e-5)
    assert summary.costs.sum() == pytest.approx(compute_cost(scaled, weights, labels), rel=1e-5)
    expected_gain = summary.costs.sum() - compute_cost(scaled, weights, labels + 5 * is_far)
    assert summary.split_gains.sum() == pytest.approx(expected_gain, rel=1e-5)
    np.testing.assert_allclose(summary.split_weights[:5], np.bincount(labels, weights * is_far))
    far_means = compute_means(scaled[is_far], weights[is_far], labels[is_far])
    np.testing.assert_allclose(summary.split_means[:5], far_means, rtol=1e-5)


def test_bisection_splits_by_gain_or_by_size():
    points = np.concatenate([np.linspace(0, 1, 100), [1000, 2000]]).astype(np.float32)[:, None]
    assert sorted(np.bincount(bisect_rows(points, 3, seed=0)[1])) == [1, 1, 100]
    assert np.bincount(bisect_rows(points, 4, seed=0, by_size=True)[1]).max() < 100
    means, _ = bisect_rows(points[-2:].repeat(5, axis=0), 4, seed=0)
    assert sorted(means.ravel()) == [1000, 2000]


@pytest.mark.parametrize("penalty", [0, 3])
def test_row_moves_are_those_of_exhaustive_search(penalty, rows):
    points, weights, labels = rows
    penalties = penalty * np.linspace(0, 1, 5)
    expected = labels.copy()
    for row in range(len(points)):
        trials = [np.where(np.arange(len(points)) == row, cluster, expected) for cluster in range(5)]
        expected = min(trials, key=lambda trial: compute_cost(points, weights, trial) + weights @ penalties[trial])
    shortlists = ((labels[:, None] + np.arange(5)) % 5).astype(np.int32)
    centers = compute_means(points, weights, labels).astype(np.float32)
    center_weights = np.bincount(labels, weights)
    margins = np.empty(len(points))
    move_rows(points, None, weights, shortlists, centers, center_weights, penalties, margins, np.arange(len(points)))
    np.testing.assert_array_equal(shortlists[:, 0], expected)
    np.testing.assert_allclose(centers, compute_means(points, weights, expected), atol=1e-5)
    own_distance, second_distance = ((points[-1] - centers[shortlists[-1, :2]]) ** 2).sum(axis=1)
    assert margins[-1] == pytest.approx(weights[-1] * (second_distance - own_distance), rel=1e-3)


def test_lists_hold_the_chosen_centers_the_most_voted_neighbors_and_siblings():
    choices = np.array([[0, 1], [0, -1], [0, -1], [2, -1], [3, -1], [7, -1]], np.int32)
    neighbors = ((np.arange(10)[:, None] + [0, 5, 4]) % 10).astype(np.int32)
    siblings = np.where(np.arange(10) == 1, 9, -1).astype(np.int32)
    lists = build_candidate_lists(choices, neighbors, siblings, min_group_rows=2, n_candidates=2)
    assert lists.row_offsets.tolist() == [0, 3, 5, 6]
    centers = [sorted(each) for each in np.split(lists.centers, lists.center_offsets[1:-1])]
    assert centers == [[0, 1, 4, 5, 9], [2, 3, 7, 8], [1, 2, 7, 9]]


def test_merges_cost_what_recomputing_the_means_gives(rows):
    points, weights, labels = rows
    means = compute_means(points, weights, labels).astype(np.float32)
    totals = np.bincount(labels, weights)
    neighbors = np.tile(np.arange(5, dtype=np.int32), (5, 1))
    costs, partners = find_cheapest_merges(means, totals, neighbors, np.arange(5) == 3)
    merged_costs = [compute_cost(points, weights, np.where(labels == 4, other, labels)) for other in range(3)]
    expected = min(merged_costs) - compute_cost(points, weights, labels)
    assert (costs[3], costs[4], partners[4]) == (np.inf, pytest.approx(expected, rel=1e-4), np.argmin(merged_costs))
    assert add_means(means, totals, partners[4:], means[4:], totals[4:]) == pytest.approx(expected, rel=1e-4)
    expected_means = compute_means(points, weights, np.where(labels == 4, partners[4], labels))
    np.testing.assert_allclose(means[:4], expected_means, atol=1e-6)


@pytest.mark.parametrize(("min_gain", "expected"), [(3.9, ([1, 0], [2, 5])), (4.0, ([1], [2]))])
def test_pairs_are_disjoint_and_save_the_minimum(min_gain, expected):
    merge_costs = np.array([0.0, 9, 1, 1, 2, 3, 9])
    partners = np.array([1, 0, 3, 2, 3, 6, 5])
    splits, merges = pair_splits_with_merges(
        np.array([1, 0, 0]), np.array([7.0, 9, 8]), merge_costs, partners, min_gain
    )
    assert (splits.tolist(), merges.tolist()) == expected


@pytest.mark.parametrize(
    ("dtype", "magnitude", "expected"),
    [("u1", 0, "f4"), ("f4", 9e9, "f4"), ("f4", 2e10, "f8"), ("f4", 2e-10, "f4"), ("f4", 9e-11, "f8"), ("f8", 1, "f8")],
)
def test_working_dtype_holds_the_squares(dtype, magnitude, expected):
    assert select_working_dtype(np.dtype(dtype), [1, magnitude]) == expected
