"""The k-median methods against their definitions, and their approximation ratios on planted data."""

import math

import numpy as np
import pytest
from support import column_oracles, oracles, robust_oracles
from support.budgets import override_budget
from support.robust_oracles import EDGE_CASES, compute_distances, compute_kmedian_cost, compute_median

from lakm_scale import LearningAugmentedKMedian
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.kmedian import ergun, nguyen
from lakm_scale.algorithms.kmedian.medians import compute_medians
from lakm_scale.kernels.accumulators.median_step import MedianStepAccumulator
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldAccumulator
from lakm_scale.kernels.distances.metrics import EUCLIDEAN, MANHATTAN
from lakm_scale.kernels.rows.random_draws import hash_row_numbers

METRICS = ["euclidean", "manhattan"]


def fit_kmedian(X, y=None, weights=None, **parameters):
    return LearningAugmentedKMedian(**{"random_state": 0} | parameters).fit(X, y, weights)


def record_results(monkeypatch, owner, name):
    """Return a list that receives each later return value of `owner.name`."""
    results = []
    function = getattr(owner, name)

    def record_call(*arguments):
        results.append(result := function(*arguments))
        return result

    monkeypatch.setattr(owner, name, record_call)
    return results


def assert_is_median(center, points, weights, metric, atol=1e-3):
    """The geometric median of two rows is any point between them, so that case is compared only by cost."""
    expected = compute_median(points, weights, metric)
    if metric == "manhattan" or np.count_nonzero(weights) > 2:
        np.testing.assert_allclose(center, expected, rtol=0, atol=atol * (metric == "euclidean"))
    cost, expected_cost = weights @ compute_distances(points, [center, expected], metric)
    assert cost <= expected_cost * (1 + 1e-8) + 1e-9


def compute_trimmed_weights(points, weights, pivot, alpha, metric):
    """Return each row's weight after the fraction `alpha` farthest from `pivot` is removed."""
    if weights is None:
        retained_weight = oracles.count_retained_rows(alpha, len(points))
    else:
        retained_weight = (1 - alpha) * weights.sum()
    distances = compute_distances(points, [pivot], metric)[:, 0]
    return oracles.compute_retained_fractions(distances, retained_weight, weights)


def compute_cluster_medians(points, labels, metric):
    return [compute_median(points, 1.0 * (labels == label), metric) for label in np.unique(labels)]


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@pytest.mark.parametrize("metric", [EUCLIDEAN, MANHATTAN], ids=METRICS)
def test_compute_medians_matches_oracle(dtype, metric):
    points, _, labels = oracles.make_blobs(401, 19, 4, dtype)
    for weights in (None, np.arange(401) % 3 / 10):
        with robust_oracles.make_problem(points, 3, metric=metric) as problem:
            rows = WeightedRows(points, weights)
            medians = compute_medians(problem, rows, labels.astype(np.int32), points[:3].astype(float))
        for label, center in enumerate(medians):
            assert_is_median(center, points, (labels == label) * (1.0 if weights is None else weights), metric.name)


@pytest.mark.parametrize("initial_center", [[9, 0], [9 + 1e-13, 0], [3, 3]])
def test_compute_medians_ends_exactly_on_median_row(initial_center):
    rows = WeightedRows(np.array([[0.0, 0], [0, 0], [0, 0], [9, 0], [0, 7]]))
    with robust_oracles.make_problem(rows.points, 1, metric=EUCLIDEAN) as problem:
        medians = compute_medians(problem, rows, np.zeros(5, np.int32), np.array([initial_center], float))
    assert medians.tolist() == [[0, 0]]


@pytest.mark.parametrize("kind", ["ties", "offset"])
def test_weiszfeld_step_achieves_its_gain_for_any_partitioning(kind):
    points, labels = robust_oracles.make_edge_case_data(kind)
    labels = labels.astype(np.int32)

    def sum_rows(rows):
        accumulator = WeiszfeldAccumulator(points[:4].astype(float))
        accumulator.add(points[rows], labels[rows], None)
        return accumulator.get_totals()

    totals = sum_rows(slice(None))
    merged_totals = sum_rows(slice(100)).merge(sum_rows(slice(100, 101)).merge(sum_rows(slice(101, None))))
    centers, gain = totals.compute_step()
    merged_centers, _ = merged_totals.compute_step()
    np.testing.assert_allclose(merged_centers, centers, rtol=1e-12, atol=1e-12)
    assert np.linalg.norm(points - centers[labels], axis=1).sum() <= totals.cost - gain < totals.cost


@pytest.mark.parametrize("dtype", oracles.DTYPES)
def test_median_step_accumulator_gives_exact_cost_changes(dtype):
    points, _, _ = oracles.make_blobs(300, 37, 2, dtype)
    center = points[:1].astype(float)
    step_sizes = 1 + np.arange(37.0)[None] * 6
    for weights in (None, np.arange(300) % 3 * 0.5):
        accumulator = MedianStepAccumulator(MANHATTAN, step_sizes, center)
        accumulator.add(points, np.zeros(300, np.int32), weights)
        totals = accumulator.get_totals()
        row_weights = np.ones(300) if weights is None else weights
        for direction, sign in enumerate((1, -1)):
            expected = row_weights @ (np.abs(points - (center + sign * step_sizes)) - np.abs(points - center))
            cost_changes = totals.total_weights[0] * step_sizes[0] - 2 * totals.sums[0, direction]
            np.testing.assert_allclose(cost_changes, expected, atol=1e-8)


@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_nguyen_matches_definition_given_same_draws(kind, metric, is_weighted, monkeypatch):
    points, predicted = robust_oracles.make_edge_case_data(kind, 300)
    weights = 1 + np.arange(300) % 3 / 2 if is_weighted else None
    scoring_samples = record_results(monkeypatch, nguyen, "take_rows_per_group")
    draws = record_results(monkeypatch, nguyen.GroupedWeightedSampler, "draw_rows")
    model = fit_kmedian(points, predicted, weights, method="nguyen", alpha=0.29, metric=metric)
    assert len(draws) == math.ceil(math.log(40) / (1 - 2 * 0.29))
    for label, center in enumerate(model.cluster_centers_):
        cluster = points[predicted == label]
        cluster_weights = None if weights is None else weights[predicted == label]
        pivots = [scoring_samples[0].rows.points[drawn_rows[label]] for drawn_rows in draws]
        trimmed_weights = [compute_trimmed_weights(cluster, cluster_weights, pivot, 0.29, metric) for pivot in pivots]
        medians = np.array([compute_median(cluster, row_weights, metric) for row_weights in trimmed_weights])
        row_weights = np.ones(len(cluster)) if weights is None else cluster_weights
        costs = row_weights @ compute_distances(cluster, medians, metric)
        # Sums that include rows at 1e12 cannot separate nearly equal draws, and draws are scored to 1e-3.
        max_cost = costs.min() * (1 + 1e-14) + (metric == "euclidean") * 1e-3 * len(cluster)
        best_draws = np.flatnonzero(costs <= max_cost)
        selected_draw = best_draws[np.abs(medians[best_draws] - center).sum(axis=1).argmin()]
        assert_is_median(center, cluster, trimmed_weights[selected_draw], metric)


@pytest.mark.parametrize("kind", ["ties", "far outliers"])
@pytest.mark.parametrize("metric", METRICS)
def test_nguyen_is_exact_with_incomplete_sample(kind, metric, monkeypatch, small_partitions):
    override_budget(monkeypatch, "sampling", rows_per_cluster=300)
    points, predicted = robust_oracles.make_edge_case_data(kind, 8000)
    predicted[::7] = -1
    scoring_samples = record_results(monkeypatch, nguyen, "take_rows_per_group")
    pivot_rows = record_results(monkeypatch, nguyen, "_select_pivot_rows")
    model = fit_kmedian(points, predicted, method="nguyen", alpha=0.2, metric=metric)
    assert model.report_["passes"] > 2
    for label, pivot in enumerate(scoring_samples[0].rows.points[pivot_rows[0]]):
        cluster = points[predicted == label]
        trimmed_weights = compute_trimmed_weights(cluster, None, pivot, 0.2, metric)
        assert_is_median(model.cluster_centers_[label], cluster, trimmed_weights, metric)


@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("metric", METRICS)
def test_ergun_matches_definition_given_same_draws(kind, metric, monkeypatch):
    points, predicted = robust_oracles.make_edge_case_data(kind)
    samples = record_results(monkeypatch, ergun, "take_rows_per_group")
    for alpha, sample_size in ((0.5, 70), (0.1, 600)):
        model = fit_kmedian(points, predicted, method="ergun", alpha=alpha, metric=metric)
        rows, groups = samples[-1]
        np.testing.assert_array_equal(np.bincount(groups), np.bincount(predicted).clip(max=sample_size))
        for label, center in enumerate(model.cluster_centers_):
            drawn_points = rows.points[groups == label]
            assert oracles.compute_squared_distances(drawn_points, points[predicted == label]).min(axis=1).max() == 0
            assert_is_median(center, drawn_points, np.ones(len(drawn_points)), metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_ergun_draws_from_dataset_when_sample_is_too_small(metric, is_weighted, monkeypatch, small_partitions):
    override_budget(monkeypatch, "sampling", rows_per_cluster=100)
    points, predicted = robust_oracles.make_edge_case_data("far outliers", 12_000)
    weights = 1.0 + is_weighted * (np.arange(12_000) % 3)
    sample_weight = weights if is_weighted else None
    windows = record_results(monkeypatch, ergun, "HashWindow")
    for alpha, sample_size in ((0.3, 829), (0.05, np.inf)):
        model = fit_kmedian(points, predicted, sample_weight, method="ergun", alpha=alpha, metric=metric)
        uniform_draws = (hash_row_numbers(np.arange(12_000), 0) - windows[-1].offset) % 2**32 / 2**32
        for label, center in enumerate(model.cluster_centers_):
            probabilities = np.minimum(1, sample_size * weights / weights[predicted == label].sum())
            is_drawn = (predicted == label) & (uniform_draws < probabilities)
            assert_is_median(center, points, is_drawn * weights / probabilities, metric)


@pytest.mark.parametrize("metric", METRICS)
def test_ergun_uses_all_rows_of_small_clusters_with_zero_weights(metric):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(90, 3))
    predicted = np.arange(90) % 3
    weights = np.where((predicted == 2) | (np.arange(90) < 10), 0, 1 + rng.random(90))
    model = fit_kmedian(points, predicted, weights, method="ergun", alpha=0.1, metric=metric)
    for label in (0, 1):
        assert_is_median(model.cluster_centers_[label], points[predicted == label], weights[predicted == label], metric)


@pytest.mark.parametrize("kind", EDGE_CASES)
@pytest.mark.parametrize("metric", METRICS)
def test_fast_sampling_selects_alpha_of_lowest_cost_under_metric(kind, metric):
    points, predicted = robust_oracles.make_edge_case_data(kind, 200)
    alpha_grid = [0.05, 0.2, 0.4]

    def estimate_center(label, alpha):
        cluster = points[predicted == label].astype(float)
        retained_count = oracles.count_retained_rows(alpha, len(cluster))
        return [column_oracles.estimate_median(column, None, retained_count) for column in cluster.T]

    expected_centers = np.array([[estimate_center(label, alpha) for label in range(4)] for alpha in alpha_grid])
    expected_costs = [compute_kmedian_cost(points, centers, metric) for centers in expected_centers]
    model = fit_kmedian(points, predicted, method="fast-sampling", alpha=alpha_grid, metric=metric)
    np.testing.assert_allclose(model.cluster_centers_, expected_centers[alpha_grid.index(model.alpha_)], rtol=1e-12)
    reported_costs = [candidate["cost"] for candidate in model.report_["candidates"][:3]]
    np.testing.assert_allclose(reported_costs, expected_costs, rtol=1e-12)
    np.testing.assert_allclose(model.inertia_, min(expected_costs), rtol=1e-12)


@pytest.mark.parametrize("alpha", [0.05, 0.2, 0.4])
@pytest.mark.parametrize("metric", METRICS)
def test_proven_ratios_hold_where_means_violate_them(alpha, metric):
    """Each cluster's false positives all come from one other cluster, which is far away."""
    planted = robust_oracles.make_planted_clusters(2000, 5, 4, 0)
    points = np.concatenate([planted.points[planted.labels == label][:400] for label in range(4)])
    true_labels = np.repeat(np.arange(4), 400)
    predicted = np.where(np.arange(1600) % 400 < alpha * 400, (true_labels + 1) % 4, true_labels)
    optimal_cost = compute_kmedian_cost(points, compute_cluster_medians(points, true_labels, metric), metric)
    denominator = (1 - alpha) * (1 - 2 * alpha)
    ratios = {
        "auto": 1.001,
        "nguyen": 1 + alpha * (7 + 10 * alpha - 10 * alpha**2) / denominator,
        "ergun": 1 + (4 * alpha) ** 0.25,  # its bound states no constant; this assumes 1
    }
    if metric == "manhattan":  # Lemma 17 with an exact search, which is eps = 0
        ratios["fast-sampling"] = 1 + alpha * (6 - 4 * alpha) / denominator
    for method, ratio in ratios.items():
        model = fit_kmedian(points, predicted, method=method, alpha=alpha, metric=metric)
        assert model.inertia_ <= ratio * optimal_cost
    means = [points[predicted == label].mean(axis=0) for label in range(4)]
    assert compute_kmedian_cost(points, means, metric) > max(ratios.values()) * optimal_cost


@pytest.mark.parametrize("metric", METRICS)
def test_auto_recovers_small_clusters_dominated_by_false_positives(metric):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, 30, (12, 10))
    true_labels = np.repeat(np.arange(12), np.geomspace(40, 8000, 12).astype(int))
    points = centers[true_labels] + rng.normal(size=(len(true_labels), 10))
    farthest_labels = oracles.compute_squared_distances(points, centers).argmax(axis=1)
    predicted = np.where(rng.random(len(points)) < 0.45, farthest_labels, true_labels)
    planted_cost = compute_kmedian_cost(points, centers, metric)
    assert fit_kmedian(points, predicted, metric=metric).inertia_ < planted_cost
    assert fit_kmedian(points, n_clusters=12, metric=metric).inertia_ < planted_cost
    assert fit_kmedian(points, predicted, method="ergun", alpha=0.01, metric=metric).inertia_ > 1.5 * planted_cost


@pytest.mark.parametrize("metric", METRICS)
def test_auto_takes_second_pass_only_for_unsampled_distant_cluster(metric):
    points, predicted, true_labels = oracles.make_blobs(600_000, 4, 2, "float32", spread=1)
    model = fit_kmedian(points, predicted, metric=metric)
    assert model.report_["passes"] == 1
    np.testing.assert_array_equal(model.labels_, true_labels)
    points[:5] += 1e5
    model = fit_kmedian(points, predicted, metric=metric, n_clusters=3)
    assert model.report_["passes"] == 2
    np.testing.assert_array_equal(model.labels_, np.where(np.arange(600_000) < 5, 2, true_labels))


@pytest.mark.parametrize(
    ("metric", "dtype"), [("euclidean", "float32"), ("manhattan", "float32"), ("manhattan", "uint8")]
)
def test_passes_converge_from_sample_medians_to_exact_medians(metric, dtype, monkeypatch):
    override_budget(monkeypatch, "sampling", rows_per_cluster=100)
    points, predicted, true_labels = oracles.make_blobs(20_000, 30, 2, dtype, spread=15)
    optimal_cost = compute_kmedian_cost(points, compute_cluster_medians(points, true_labels, metric), metric)
    sample_model = fit_kmedian(points, predicted, metric=metric, compute_labels=False)
    assert -sample_model.score(points) > 1.002 * optimal_cost
    assert fit_kmedian(points, predicted, metric=metric, tol=1e-6).inertia_ < 1.0003 * optimal_cost


@pytest.mark.parametrize("metric", METRICS)
def test_refinement_never_increases_cost(metric):
    points, predicted, _ = oracles.make_blobs(3000, 3, 5, spread=40)
    unrefined = fit_kmedian(points, predicted, method="nguyen", alpha=0.1, metric=metric)
    refined = fit_kmedian(points, predicted, method="nguyen", alpha=0.1, metric=metric, refine=True)
    assert refined.inertia_ < unrefined.inertia_
    converged = fit_kmedian(points, predicted, metric=metric, tol=0)
    assert fit_kmedian(points, metric=metric, init=converged.cluster_centers_, tol=0.5).inertia_ <= converged.inertia_
