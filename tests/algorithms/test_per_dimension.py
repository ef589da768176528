"""Each per-dimension method matches its definition, given the same random draws."""

import numpy as np
import pytest
from support import column_oracles, oracles

from lakm_scale import InputError, LearningAugmentedKMeans, LearningAugmentedKMedian
from lakm_scale.algorithms import problem as algorithms_problem
from lakm_scale.algorithms.kmeans import ergun, fast_estimation, fast_sampling

METHODS = ["det", "fast-sampling", "fast-estimation", "ergun"]


@pytest.fixture
def draws(monkeypatch):
    """The sample of the last fit, and the result of each function that draws from it, by name."""
    recorded = {}

    def record_calls(module, name):
        function = getattr(module, name)

        def call_and_record(problem, *arguments):
            recorded["sample"] = problem.sample
            recorded[name] = function(problem, *arguments)
            return recorded[name]

        monkeypatch.setattr(module, name, call_and_record)

    record_calls(fast_sampling, "draw_candidates")
    record_calls(fast_estimation, "select_scoring_rows")
    record_calls(ergun, "make_half_splitter")
    return recorded


def compute_expected_centers(method, points, labels, weights, alpha, draws, **parameters):
    centers = np.empty((labels.max() + 1, points.shape[1]))
    for label, feature in np.ndindex(centers.shape):
        rows = np.flatnonzero((labels == label) & (weights is None or weights > 0))
        values = points[rows, feature].astype(float)
        row_weights = None if weights is None else weights[rows]
        window_weight = column_oracles.compute_retained_weight(alpha, values, row_weights)
        if method == "fast-sampling":
            drawn_rows, offsets = draws["draw_candidates"]
            drawn_values = drawn_rows.points[drawn_rows.bounds[label] + offsets[label], feature].astype(float)
            assert np.isin(drawn_values, values).all()
            coordinate = column_oracles.estimate_fast_sampling(
                values, row_weights, window_weight, drawn_values, **parameters
            )
        elif method == "fast-estimation":
            sample = draws["sample"].take(draws["select_scoring_rows"])
            sample = sample.take(sample.groups == label)
            sample_values = sample.points[:, feature].astype(float)
            sample_weights = None if weights is None else sample.sampling_weights
            coordinate = column_oracles.estimate_fast_estimation(
                values, row_weights, alpha, sample_values, sample_weights, **parameters
            )
        elif method == "ergun":
            is_second_half = draws["make_half_splitter"](labels[rows], rows)
            n_rows = (labels == label).sum()
            coordinate = column_oracles.estimate_ergun(values, row_weights, alpha, is_second_half, n_rows)
        elif method == "det":
            coordinate = column_oracles.estimate_det(values, row_weights, window_weight)
        else:
            coordinate = column_oracles.estimate_median(values, row_weights, window_weight)
        centers[label, feature] = coordinate
    return centers


def fit_method(method, points, labels, weights=None, **parameters):
    """Fit a k-means `method`, or Fast-Sampling for k-median if it is "median"."""
    if method == "median":
        model = LearningAugmentedKMedian(method="fast-sampling", random_state=0, **parameters)
    else:
        model = LearningAugmentedKMeans(method=method, random_state=0, **parameters)
    return model.fit(points, labels, weights)


@pytest.mark.parametrize("is_weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("dtype", oracles.DTYPES)
@pytest.mark.parametrize("method", [*METHODS, "median"])
def test_centers_match_definition(method, dtype, is_weighted, draws, small_partitions):
    points, labels = column_oracles.make_edge_case_data(dtype, [1, 2, 11, 200])
    weights = None
    if is_weighted:
        weights = np.where(labels < 2, 2, np.random.default_rng(0).choice([0, 0.3, 1, 4.7], len(labels)))
    alpha = 0.07 if method == "ergun" else 0.29
    model = fit_method(method, points, labels, weights, alpha=alpha, n_candidates=5)
    expected = compute_expected_centers(method, points, labels, weights, alpha, draws)
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11, atol=1e-9)


@pytest.mark.parametrize("dtype", ["int8", "float64"])
@pytest.mark.parametrize("method", ["fast-sampling", "fast-estimation", "ergun"])
def test_centers_are_exact_with_partial_sample(method, dtype, draws, small_partitions):
    points, labels = column_oracles.make_edge_case_data(dtype, [300, 15_000])
    model = fit_method(method, points, labels, alpha=0.15, n_candidates=1, sample_size=200)
    assert not draws["sample"].is_complete
    expected = compute_expected_centers(method, points, labels, None, 0.15, draws)
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11, atol=1e-9)


@pytest.mark.parametrize("method", ["fast-sampling", "fast-estimation"])
def test_centers_match_definition_with_eps_and_default_draw_count(method, draws):
    points, labels = column_oracles.make_edge_case_data("float64", [60, 70])
    model = fit_method(method, points, labels, alpha=0.2, eps=0.6)
    expected = compute_expected_centers(method, points, labels, None, 0.2, draws, eps=0.6)
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11, atol=1e-9)
    if method == "fast-sampling":
        assert draws["draw_candidates"].offsets.shape == (2, np.ceil(2 * np.log(100 * 2 * 6) / 0.8))


def test_ergun_splits_evenly_and_retains_two_values_at_max_alpha(draws):
    points, labels = column_oracles.make_edge_case_data("float64", [10, 11, 500])
    model = fit_method("ergun", points, labels, alpha=0.2)
    assert np.bincount(labels, draws["make_half_splitter"](labels, np.arange(len(labels)))).tolist() == [0, 5, 250]
    expected = compute_expected_centers("ergun", points, labels, None, 0.2, draws)
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11)


@pytest.mark.parametrize("method", METHODS)
def test_alpha_of_lowest_cost_is_selected(method):
    points, predicted, _ = oracles.make_blobs(900, 5, 4, spread=25)
    model = fit_method(method, points, predicted, n_candidates=6)
    alphas = [candidate["alpha"] for candidate in model.report_["candidates"] if candidate["alpha"] is not None]
    assert len(alphas) == (13 if method == "fast-estimation" else 15)
    costs = [fit_method(method, points, predicted, alpha=alpha, n_candidates=6).inertia_ for alpha in alphas]
    assert model.inertia_ == pytest.approx(min(costs), rel=1e-12)
    assert model.alpha_ == alphas[np.argmin(costs)]


@pytest.mark.parametrize(("method", "alpha"), [("fast-sampling", 0.2), ("fast-estimation", 0.1)])
def test_unsampled_cluster_uses_its_mean_as_pivot(method, alpha, monkeypatch, draws):
    draw_sample = algorithms_problem.draw_sample

    def draw_sample_without_cluster(*arguments):
        sample = draw_sample(*arguments)
        return sample.take(sample.groups != 1)

    monkeypatch.setattr(algorithms_problem, "draw_sample", draw_sample_without_cluster)
    points = np.array([[0, 1, 2, 3, 4, 50, 51, 52, 53, 90, 200, 201]], float).T
    model = fit_method(method, points, np.repeat([0, 1, 2], [5, 5, 2]), alpha=alpha)
    assert 1 not in draws["sample"].groups
    assert model.cluster_centers_[1, 0] == 51.5


def test_det_matches_hand_computed_example():
    points = np.array([[0, 1, 2, 3, 100, 100, 101, 102, 103, 2]]).T
    model = fit_method("det", points, ["cat"] * 5 + ["dog"] * 5, alpha=0.2)
    assert model.cluster_centers_.tolist() == [[1.5], [101.5]]
    assert model.inertia_ == 12.5


@pytest.mark.parametrize("method", [*METHODS, "fast-filtering-guaranteed"])
def test_fit_with_duplicate_rows_and_unpredicted_clusters(method):
    assert fit_method(method, np.tile([3.0, 4], (100, 1)), np.arange(100) % 5).inertia_ == 0
    points = np.array([[100.0], [102], [110], [112], [111]])
    model = fit_method(method, points, [0, 0, 2, 2, -1], n_clusters=4, alpha=0.1)
    assert model.cluster_centers_[[0, 2], 0].tolist() == [101, 111]


@pytest.mark.parametrize(
    ("method", "limit"),
    [("ergun", r"0\.2\]"), ("fast-estimation", r"0\.4348\)"), ("fast-filtering-guaranteed", "0.4348")],
)
def test_excessive_alpha_error_states_range(method, limit):
    with pytest.raises(InputError, match=rf"alpha must be in \[0, {limit}"):
        fit_method(method, np.zeros((4, 1)), [0, 0, 1, 1], alpha=[0.1, 0.45])
