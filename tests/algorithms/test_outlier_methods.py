"""Seeding, trimming and ring coresets against their definitions, and the guarantees on planted data."""

from functools import partial

import numpy as np
import pytest
from support import oracles, robust_oracles
from support.robust_oracles import EDGE_CASES, make_planted_clusters, make_problem

from lakm_scale import InputError, KCenter, ThresholdedKMeans
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.outliers import kcenter, thresholded_kmeans
from lakm_scale.algorithms.outliers.robust_seeding import draw_centers
from lakm_scale.algorithms.outliers.trimming import trim_outliers
from lakm_scale.algorithms.refinement.objectives import MaxObjective, SumObjective
from lakm_scale.algorithms.refinement.ring_coreset import N_RINGS, RingCoresetBuilder, get_ring_indices

ESTIMATORS = [ThresholdedKMeans, KCenter]


def draw_centers_sequentially(points, weights, n_clusters, compute_weights, rng):
    """The oracle of `draw_centers`. If all sampling weights are zero, it takes the farthest row."""
    center_rows = []
    sampling_weights = weights
    for _ in range(n_clusters):
        if center_rows:
            costs = oracles.compute_squared_distances(points, points[center_rows]).min(axis=1)
            sampling_weights = weights * compute_weights(costs)
        cumulative_weights = np.cumsum(sampling_weights)
        if cumulative_weights[-1]:
            center_rows.append(np.searchsorted(cumulative_weights, rng.random() * cumulative_weights[-1], "right"))
        else:
            center_rows.append(costs.argmax())
    return points[center_rows]


@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(
    ("method", "oracle_weights"), [(thresholded_kmeans, np.minimum), (kcenter, np.less)], ids=["thresholded", "kcenter"]
)
def test_draw_centers_matches_definition_given_same_draws(kind, is_weighted, method, oracle_weights):
    points, _ = robust_oracles.make_edge_case_data(kind)
    weights = 1 + np.arange(len(points)) % 4 * float(is_weighted)
    rows = WeightedRows(points, weights if is_weighted else None)
    median_cost = np.median(oracles.compute_squared_distances(points, points[1:2]))
    with make_problem(points, 9) as problem:
        for seed, threshold in enumerate([median_cost / 20, median_cost, 50 * median_cost, np.inf]):
            compute_weights = partial(method.compute_sampling_weights, threshold)
            centers, costs = draw_centers(problem, rows, compute_weights, np.random.default_rng(seed))
            expected = draw_centers_sequentially(
                points, weights, 9, partial(oracle_weights, threshold), np.random.default_rng(seed)
            )
            np.testing.assert_array_equal(centers, expected)
            np.testing.assert_allclose(costs, oracles.compute_squared_distances(points, centers).min(axis=1))


def test_draw_centers_in_batches_keeps_centers_2r_apart():
    points = np.random.default_rng(0).random((4000, 2))
    compute_weights = partial(kcenter.compute_sampling_weights, 0.05**2)
    with make_problem(points, 200) as problem:
        centers = draw_centers(problem, WeightedRows(points), compute_weights, problem.rng).centers
    assert np.sort(oracles.compute_squared_distances(centers, centers), axis=1)[:, 1].min() > 0.05**2


@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_outliers_cost_and_radius_are_exact(kind, estimator, small_partitions, monkeypatch):
    monkeypatch.setattr("lakm_scale.dataset.row_cost_table._COST_SAMPLE_ROWS", 500)
    points, _ = robust_oracles.make_edge_case_data(kind, 6000)
    for n_outliers, weights in ((0, None), (401, None), (1234, np.arange(6000) % 4 * 0.75)):
        model = estimator(4, n_outliers=n_outliers, random_state=0).fit(points, sample_weight=weights)
        expected = robust_oracles.trim_outliers(points, model.cluster_centers_, n_outliers, weights)
        np.testing.assert_array_equal(model.labels_, expected.labels)
        np.testing.assert_allclose([model.inertia_, model.radius_], [expected.cost, expected.radius], rtol=1e-11)
        assert model.n_outliers_ == (expected.labels == -1).sum()


@pytest.mark.parametrize("method", [thresholded_kmeans.METHOD, kcenter.METHOD], ids=lambda method: method.family)
def test_validate_rejects_outlier_count_that_leaves_no_rows(method):
    with make_problem(np.zeros((10, 2)), 1) as problem:
        method.validate(problem.with_config(n_outliers=9))
        with pytest.raises(InputError, match="n_outliers=10 leaves nothing to cluster"):
            method.validate(problem.with_config(n_outliers=10))


@pytest.mark.parametrize("kind", [kind for kind in EDGE_CASES if kind != "ties"])
def test_thresholded_kmeans_centers_are_inlier_means(kind):
    points, _ = robust_oracles.make_edge_case_data(kind)
    model = ThresholdedKMeans(4, n_outliers=30, tol=0, random_state=0).fit(points)
    means = [points[model.labels_ == label].mean(axis=0, dtype=float) for label in range(4)]
    np.testing.assert_allclose(model.cluster_centers_, means, rtol=1e-12)


def test_thresholded_kmeans_passes_converge_beyond_sample(small_partitions):
    points = make_planted_clusters(200_000, 4, 2, 2000).points
    model = ThresholdedKMeans(2, tol=1e-9, random_state=0).fit(points)
    means = [points[model.labels_ == label].mean(axis=0) for label in range(2)]
    np.testing.assert_allclose(model.cluster_centers_, means, atol=1e-9)
    assert 2 <= model.report_["passes"] <= 3


def test_thresholded_seeding_meets_bound_where_kmeans_plus_plus_does_not():
    n_clusters = 8
    n_outliers = 40
    points, _, centers = make_planted_clusters(4000, 6, n_clusters, n_outliers)
    optimal_cost = robust_oracles.trim_outliers(points, centers, n_outliers).cost
    optimal_threshold = optimal_cost / n_outliers

    def compute_mean_ratio(n_centers, threshold):
        compute_weights = partial(np.minimum, threshold)
        with make_problem(points, n_centers) as problem:
            costs = [draw_centers(problem, WeightedRows(points), compute_weights, problem.rng).costs for _ in range(20)]
        return np.minimum(costs, optimal_threshold).sum(axis=1).mean() / optimal_cost

    ratio = compute_mean_ratio(n_clusters, optimal_threshold)
    assert ratio < 65 * np.log(n_clusters)
    assert compute_mean_ratio(2 * n_clusters, optimal_threshold) < 5
    assert compute_mean_ratio(n_clusters, np.inf) > 5 * ratio


def test_kcenter_seeding_meets_bound_where_farthest_first_does_not():
    n_clusters = 8
    n_outliers = 40
    extra_fraction = 0.5  # c in the paper
    success_probability = 0.5  # delta in the paper
    squared_diameter = 4
    points = make_planted_clusters(4000, 6, n_clusters, n_outliers).points
    max_uncovered = (1 + extra_fraction) * n_outliers / (extra_fraction * (1 - success_probability))
    with make_problem(points, int((1 + extra_fraction) * n_clusters)) as problem:

        def count_uncovered_rows(threshold):
            compute_weights = partial(kcenter.compute_sampling_weights, threshold)
            costs = draw_centers(problem, WeightedRows(points), compute_weights, problem.rng).costs
            return (costs > squared_diameter).sum()

        successes = [count_uncovered_rows(squared_diameter) <= max_uncovered for _ in range(20)]
        assert np.mean(successes) >= success_probability
        assert count_uncovered_rows(np.inf) > 10 * max_uncovered


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_threshold_search_finds_optimum_at_any_scale(scale):
    planted = make_planted_clusters(4000, 6, 8, 40)
    rows = WeightedRows(planted.points * scale)
    optimum = robust_oracles.trim_outliers(rows.points, planted.centers * scale, 40)
    with make_problem(rows.points, 8) as problem:
        assert thresholded_kmeans.seed_centers(problem, rows, SumObjective(40)).objective_value < 3 * optimum.cost
        assert kcenter.seed_centers(problem, rows, MaxObjective(40)).objective_value <= (2 * optimum.radius) ** 2


@pytest.mark.parametrize(
    ("n_rows", "n_clusters", "n_outliers"), [(3000, 5, 600), (3000, 60, 30), (60_000, 10, 600), (60_000, 10, 3)]
)
def test_planted_outliers_are_found_where_untrimmed_kmeans_fails(n_rows, n_clusters, n_outliers):
    points, true_labels, centers = make_planted_clusters(n_rows, 8, n_clusters, n_outliers, dtype="float32")
    optimum = robust_oracles.trim_outliers(points, centers, n_outliers)
    kmeans_model = ThresholdedKMeans(n_clusters, n_outliers=n_outliers, random_state=0).fit(points)
    kcenter_model = KCenter(n_clusters, n_outliers=n_outliers, random_state=0).fit(points)
    for model in (kmeans_model, kcenter_model):
        np.testing.assert_array_equal(model.labels_ == -1, true_labels == -1)
    assert kmeans_model.inertia_ < 1.002 * optimum.cost
    assert kcenter_model.radius_ <= 2 * optimum.radius
    assert (kcenter_model.transform(points).min(axis=0) == 0).all()  # its centers are rows
    untrimmed_model = ThresholdedKMeans(n_clusters, n_outliers=0, random_state=0).fit(points)
    assert robust_oracles.trim_outliers(points, untrimmed_model.cluster_centers_, n_outliers).cost > 10 * optimum.cost


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(
    ("n_outliers", "offset"), [(0, 3e3), (10, 1e4), (100, 1e4), (4000, 1e3), (4000, 1e6)], ids="{:g}".format
)
def test_small_distant_clusters_get_centers(estimator, n_outliers, offset):
    """Two clusters of 12 rows, rarely sampled, lie nearer than the outliers, among them or beyond them."""
    points, true_labels, _ = make_planted_clusters(400_000, 6, 3, n_outliers, dtype="float32")
    moved_rows = np.flatnonzero(true_labels >= 0)[:24]
    points[moved_rows] = offset * np.repeat([[1], [-1]], 12, axis=0) + np.random.default_rng(0).random((24, 6))
    model = estimator(5, n_outliers=n_outliers, random_state=0).fit(points)
    np.testing.assert_array_equal(model.labels_ == -1, true_labels == -1)
    assert model.radius_ < 2
    assert model.report_["passes"] <= 2


def test_thresholded_kmeans_recovers_clusters_of_10_to_100000_rows():
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 100, (20, 8))
    sizes = np.geomspace(10, 1e5, 20).astype(int)
    inliers = centers.repeat(sizes, axis=0) + rng.normal(size=(sizes.sum(), 8))
    points = np.concatenate([inliers, rng.normal(0, 1e4, (2000, 8))])
    model = ThresholdedKMeans(20, n_outliers=2000, random_state=0).fit(points)
    assert sorted(model.report_["clusters"]["size"]) == sizes.tolist()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_pass_count_is_independent_of_n_clusters(estimator):
    for n_clusters in (2, 30, 120):
        points = make_planted_clusters(50_000, 8, n_clusters, 500, dtype="float32").points
        assert estimator(n_clusters, random_state=0).fit(points).report_["passes"] <= 2


@pytest.mark.parametrize("is_weighted", [False, True])
def test_ring_coreset_preserves_weights_for_any_partitioning(is_weighted, set_chunking):
    points = np.random.default_rng(0).lognormal(0, 2, (60_000, 1))
    weights = np.arange(60_000) % 3 if is_weighted else np.ones(60_000)
    centers = np.zeros((1, 1))
    threshold = 1
    capacity = 600
    seed = 5

    def build_ring_coreset(segment_bytes):
        set_chunking(segment_bytes=segment_bytes, max_block_rows=1000)
        make_builder = partial(RingCoresetBuilder, centers, True, threshold, capacity, seed)
        with make_problem(points, 1, weights=weights if is_weighted else None) as problem:
            _, ring_coreset = trim_outliers(problem.context, problem.dataset, centers, 0, make_builder)
        return ring_coreset

    coreset = build_ring_coreset(50_000)
    far_rows = coreset.far_rows
    np.testing.assert_array_equal(far_rows.row_numbers, build_ring_coreset(10**9).far_rows.row_numbers)

    costs = points[:, 0] ** 2
    is_far = costs > threshold
    sampling_weights, is_subsampled = coreset.compute_sampling_weights()
    assert len(sampling_weights) <= capacity
    np.testing.assert_allclose(
        np.bincount(get_ring_indices(far_rows.costs), sampling_weights, N_RINGS),
        np.bincount(get_ring_indices(costs[is_far]), weights[is_far], N_RINGS),
    )
    exact_rows = far_rows.row_numbers[~is_subsampled]
    np.testing.assert_allclose(sampling_weights[~is_subsampled], weights[exact_rows])
    assert (costs * (weights > 0)).argmax() in exact_rows
    np.testing.assert_allclose(coreset.near_sums.sums[0], weights[~is_far] @ points[~is_far])
