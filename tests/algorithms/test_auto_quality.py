"""`method="auto"` finds small clusters at any k, handles heavy tails, and keeps predictions within `tol`."""

import numpy as np
import pytest
from scipy.spatial.distance import pdist
from sklearn.cluster import KMeans
from support import oracles

from lakm_scale import LearningAugmentedKMeans, LearningAugmentedKMedian
from lakm_scale.algorithms.problem import FitProblem, SampleRequest

slow = pytest.mark.slow


def make_planted_clusters(n_clusters, large_size, small_size, n_features=4):
    """Two large unit Gaussians and many small ones, at least 30,000 apart."""
    rng = np.random.default_rng(n_clusters)
    truth = rng.permutation(np.repeat(np.arange(n_clusters), [large_size] * 2 + [small_size] * (n_clusters - 2)))
    centers = rng.standard_normal((n_clusters, n_features))
    centers *= 30_000 / pdist(centers).min()
    return (centers[truth] + rng.standard_normal((len(truth), n_features))).astype(np.float32), truth


def corrupt_labels(truth, fraction):
    rng = np.random.default_rng(1)
    return np.where(rng.random(len(truth)) < fraction, rng.integers(truth.max() + 1, size=len(truth)), truth)


def assert_same_partition(labels, truth):
    n_clusters = truth.max() + 1
    assert len(np.unique(labels)) == len(np.unique(truth * n_clusters + labels)) == n_clusters


# The search has 256 rows for each center up to k = 64, and 32 from k = 512.
@pytest.mark.parametrize("kind", ["none", "noisy", "correct"])
@pytest.mark.parametrize(
    ("estimator", "n_clusters"),
    [
        (LearningAugmentedKMeans, 128),
        (LearningAugmentedKMeans, 300),
        pytest.param(LearningAugmentedKMedian, 300, marks=slow),
        *(pytest.param(LearningAugmentedKMeans, k, marks=slow) for k in (63, 65, 100, 511, 513, 2000)),
        *(pytest.param(LearningAugmentedKMedian, k, marks=slow) for k in (63, 65, 513)),
    ],
)
def test_small_planted_clusters_are_all_found(estimator, n_clusters, kind):
    points, truth = make_planted_clusters(n_clusters, 60_000, 8)
    predictions = {"none": None, "noisy": corrupt_labels(truth, 0.2), "correct": truth}[kind]
    model = estimator(n_clusters, random_state=0).fit(points, predictions)
    assert_same_partition(model.labels_, truth)
    assert model.report_["passes"] == 1


@pytest.mark.parametrize(
    ("n_clusters", "n_rows"),
    [
        *((12, n_rows) for n_rows in (4096, 4098)),  # the search uses every row up to here
        *((12, n_rows) for n_rows in (32_768, 32_770)),  # tiny data, with at most two runs, has 2 ** 17 values
        *((12, n_rows) for n_rows in (61_440, 61_442)),  # the sample is complete up to here
        *((n_clusters, 20_000) for n_clusters in (32, 34)),  # k-means++ draws 32 centers one at a time
    ],
)
def test_planted_clusters_are_found_on_both_sides_of_size_thresholds(n_clusters, n_rows):
    points, truth = make_planted_clusters(n_clusters, n_rows // 2 - 2 * (n_clusters - 2), 4)
    assert len(points) == n_rows
    assert_same_partition(LearningAugmentedKMeans(n_clusters, random_state=0).fit(points).labels_, truth)


@pytest.mark.parametrize(("row_budget", "has_optional_candidates"), [(1000, False), (10**7, True)])
def test_planted_clusters_are_found_with_any_work_budget(row_budget, has_optional_candidates, monkeypatch):
    points, truth = make_planted_clusters(40, 10_000, 8)
    monkeypatch.setattr(FitProblem, "get_row_visit_budget", lambda *_: row_budget)
    model = LearningAugmentedKMeans(random_state=0).fit(points, corrupt_labels(truth, 0.2))
    assert_same_partition(model.labels_, truth)
    names = " ".join(each["name"] for each in model.report_["candidates"])
    assert "fast-filtering, refined" in names
    assert ("consensus" in names) == ("mean, " in names) == has_optional_candidates


def test_small_clusters_in_the_sample_are_found_without_a_full_pass():
    points, truth = make_planted_clusters(200, 60_000, 8)
    model = LearningAugmentedKMeans(200, compute_labels=False, random_state=0).fit(points)
    assert_same_partition(model.predict(points), truth)


@pytest.mark.parametrize("estimator", [LearningAugmentedKMeans, pytest.param(LearningAugmentedKMedian, marks=slow)])
def test_small_clusters_outside_the_sample_are_found_in_few_passes(estimator, monkeypatch):
    points, truth = make_planted_clusters(200, 300_000, 10)
    # This sample misses half of the small clusters.
    monkeypatch.setattr(FitProblem, "get_sample_size", lambda _: SampleRequest(40_000, min_group_rows=4))
    model = estimator(200, random_state=0).fit(points)
    assert_same_partition(model.labels_, truth)
    assert 1 < model.report_["passes"] <= 4


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("n_rows", "n_clusters"), [(100_000, 8), pytest.param(300_000, 40, marks=slow)])
def test_cauchy_cost_is_at_most_that_of_scikit_learn(n_rows, n_clusters, seed):
    points = np.random.default_rng(seed).standard_cauchy((n_rows, 8))
    expected = KMeans(n_clusters, n_init=1, random_state=0).fit(points).inertia_
    assert LearningAugmentedKMeans(n_clusters, random_state=0).fit(points).inertia_ <= 1.02 * expected


@pytest.mark.parametrize("estimator", [LearningAugmentedKMeans, LearningAugmentedKMedian])
@pytest.mark.parametrize(("tol", "keeps_predictions"), [(0.03, True), (0.001, False)])
def test_predictions_are_kept_only_within_tol(estimator, tol, keeps_predictions):
    # Four blobs on a rectangle. Cutting across its long side costs about 1% to 2% less.
    rng = np.random.default_rng(0)
    corners = np.array([[0, 0], [0, 1], [1.01, 0], [1.01, 1]])
    blob = np.arange(4000) % 4
    points = corners[blob] + 0.02 * rng.standard_normal((4000, 2))
    model = estimator(tol=tol, random_state=0).fit(points, corrupt_labels(blob % 2, 0.2))
    assert_same_partition(model.labels_, blob % 2 if keeps_predictions else blob // 2)


@pytest.mark.parametrize("seed", range(3))
def test_predictions_are_recovered_on_data_without_clusters(seed):
    points = np.random.default_rng(seed).standard_normal((20_000, 16))
    reference = KMeans(10, n_init=1, tol=0, max_iter=1000, random_state=0).fit(points)
    model = LearningAugmentedKMeans(random_state=seed).fit(points, corrupt_labels(reference.labels_, 0.2))
    assert np.mean(model.labels_ == reference.labels_) >= 0.95
    assert model.inertia_ <= 1.001 * reference.inertia_


def test_uninformative_predictions_do_not_justify_a_higher_cost():
    points, _, _ = oracles.make_blobs(20_000, 8, 10, spread=40)
    predictions = np.random.default_rng(7).integers(10, size=len(points))
    model = LearningAugmentedKMeans(tol=0.5, random_state=0).fit(points, predictions)
    assert not any(each["name"].endswith(("refined", "consensus")) for each in model.report_["candidates"])
    assert model.inertia_ <= 1.003 * LearningAugmentedKMeans(10, random_state=0).fit(points).inertia_
