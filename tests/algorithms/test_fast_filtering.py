"""Both variants of Fast-Filtering match their definitions, given the same random draws."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from support import column_oracles, oracles
from support.budgets import override_budget

from lakm_scale import LearningAugmentedKMeans
from lakm_scale.algorithms.common import pivots
from lakm_scale.algorithms.kmeans import fast_filtering
from lakm_scale.dataset.sampling import StratifiedSample


@dataclass
class RecordedDraws:
    sample: StratifiedSample | None = None
    candidates: list = field(default_factory=list)  # for each draw, (n_groups,) indices into `sample`


@pytest.fixture
def draws(monkeypatch):
    recorded = RecordedDraws()
    draw_rows = pivots.GroupedWeightedSampler.draw_rows

    def record_candidates(sampler, rng):
        row_indices = draw_rows(sampler, rng)
        recorded.candidates.append(row_indices)
        return row_indices

    def record_sample(problem, sample):
        recorded.sample = sample
        return pivots.select_scoring_rows(problem, sample)

    monkeypatch.setattr(pivots.GroupedWeightedSampler, "draw_rows", record_candidates)
    monkeypatch.setattr(fast_filtering, "select_scoring_rows", record_sample)
    return recorded


def fit_filtering(points, labels, weights=None, method="fast-filtering", **parameters):
    return LearningAugmentedKMeans(method=method, random_state=0, **parameters).fit(points, labels, weights)


def trim_rows(points, weights, pivot, trimmed_fraction):
    """Return each row's squared distance to `pivot`, and its weight without the farthest `trimmed_fraction`."""
    retained_weight = column_oracles.compute_retained_weight(trimmed_fraction, points, weights)
    distances = oracles.compute_squared_distances(points, [pivot])[:, 0]
    return distances, oracles.compute_retained_fractions(distances, retained_weight, weights)


def compute_expected_centers(points, labels, weights, draws, score_trimmed_fraction, mean_trimmed_fraction):
    """Algorithms 3 and 4, which differ in the two fractions."""
    sample = draws.sample
    centers = []
    for label in np.unique(labels):
        scoring_rows = np.flatnonzero(sample.groups == label)[:2048]
        scoring_weights = None if sample.weights is None else sample.sampling_weights[scoring_rows]
        candidates = [sample.points[row_indices[label]] for row_indices in draws.candidates]
        scores = [
            np.dot(*trim_rows(sample.points[scoring_rows], scoring_weights, candidate, score_trimmed_fraction))
            for candidate in candidates
        ]
        rows = points[labels == label].astype(np.float64)
        row_weights = None if weights is None else weights[labels == label]
        _, retained_weights = trim_rows(rows, row_weights, candidates[np.argmin(scores)], mean_trimmed_fraction)
        centers.append(np.average(rows, axis=0, weights=retained_weights))
    return np.array(centers)


@pytest.mark.parametrize("dtype", oracles.DTYPES)
@pytest.mark.parametrize("n_rows", [300, 40_000], ids=["complete sample", "partial sample"])
def test_fast_filtering_matches_definition(dtype, n_rows, draws, small_partitions):
    points, predicted, _ = oracles.make_blobs(n_rows, 3, 3, dtype, spread=2)  # many 8-bit rows tie at the threshold
    model = fit_filtering(points, predicted, alpha=0.29)
    assert len(draws.candidates) == 10
    expected = compute_expected_centers(points, predicted, None, draws, 0.5, 0.29)  # 2.3 * alpha is limited to 0.5
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-10)


@pytest.mark.parametrize("n_rows", [300, 40_000])
def test_fast_filtering_with_weights_offset_and_outliers(n_rows, draws, small_partitions):
    points, predicted, _ = oracles.make_blobs(n_rows, 3, 3)
    points += 1e6
    points[::50] = 1e12
    weights = np.random.default_rng(0).choice([0, 0.5, 3], n_rows)
    model = fit_filtering(points, predicted, weights, alpha=0.2)
    expected = compute_expected_centers(points, predicted, weights, draws, 2.3 * 0.2, 0.2)
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_guaranteed_filtering_matches_definition(dtype, draws, small_partitions):
    points, labels = column_oracles.make_edge_case_data(dtype, [1, 2, 11, 1500])
    model = fit_filtering(points, labels, method="fast-filtering-guaranteed", alpha=0.2)
    assert draws.sample.is_complete
    assert len(draws.candidates) == np.ceil(2 * np.log(400) / 0.6)
    expected = compute_expected_centers(points, labels, None, draws, 1.9 * 0.2, 2.3 * 0.2)
    np.testing.assert_allclose(model.cluster_centers_, expected, rtol=1e-11)


def test_alpha_search_adds_no_pass_and_selects_near_best():
    points, predicted, _ = oracles.make_blobs(100_000, 8, 4, "uint8", spread=20)
    model = fit_filtering(points, predicted)
    fixed_models = [fit_filtering(points, predicted, alpha=alpha) for alpha in np.linspace(0.01, 0.5, 15)]
    assert model.report_["passes"] == fixed_models[0].report_["passes"] == 3
    assert model.inertia_ <= 1.0002 * min(fixed.inertia_ for fixed in fixed_models)


def test_threaded_scoring_selects_same_pivots(monkeypatch):
    points, predicted, _ = oracles.make_blobs(900, 3, 3, "uint8", spread=2)
    expected = fit_filtering(points, predicted, n_jobs=3).cluster_centers_
    override_budget(monkeypatch, "work", min_pivot_task_values=0)
    monkeypatch.delattr(fast_filtering, "reduce")  # the inline path would now fail
    np.testing.assert_array_equal(fit_filtering(points, predicted, n_jobs=3).cluster_centers_, expected)


def test_sampler_draws_within_group_by_weight():
    groups = np.array([2, 0, 3, 2, 0, 2], np.int32)  # group 1 has no rows, and 3 means no prediction
    sampler = pivots.GroupedWeightedSampler(groups, np.array([1, 1e12, 5, 2, 3e12, 7]), 3)
    rows = sampler.order[sampler.draw_positions(np.random.default_rng(0), 20_000)]
    np.testing.assert_allclose(np.bincount(rows[0], None, 6) / 20_000, [0, 0.25, 0, 0, 0.75, 0], rtol=0.06)
    np.testing.assert_allclose(np.bincount(rows[2], None, 6) / 20_000, [0.1, 0, 0, 0.2, 0, 0.7], rtol=0.06)


def test_n_candidates_sample_size_and_eps_take_effect(draws):
    points, predicted, _ = oracles.make_blobs(3000, 5, 15, spread=30)

    def fit_centers(points, n_candidates=40, **parameters):
        return fit_filtering(points, predicted, alpha=0.1, n_candidates=n_candidates, **parameters).cluster_centers_

    fit_centers(points, n_candidates=3)
    assert len(draws.candidates) == 3
    assert not np.array_equal(fit_centers(points), fit_centers(points, sample_size=2))
    skewed_points = np.random.default_rng(0).exponential(size=points.shape)  # their best pivot depends on eps
    assert not np.array_equal(fit_centers(skewed_points, eps=0.001), fit_centers(skewed_points, eps=1))
