"""Large-k training against Lloyd's algorithm, on planted clusters, and from predictions of every quality."""

from unittest.mock import Mock

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans
from support import oracles
from support.budgets import override_budget

from lakm_scale import LearningAugmentedKMeans
from lakm_scale.algorithms.large_k import training
from lakm_scale.algorithms.large_k.statistics import Splits
from lakm_scale.algorithms.large_k.swaps import Swaps, select_free_swaps
from lakm_scale.algorithms.large_k.training import cluster_rows
from lakm_scale.pipeline.job_options import DEFAULT_JOB_OPTIONS, open_job_context

slow = pytest.mark.slow
N_CLUSTERS = 200


@pytest.fixture(autouse=True)
def small_cells(monkeypatch):
    override_budget(monkeypatch, "large_k", min_clusters=2, min_clusters_at_any_size=2, cell_rows=1000)


def make_rows(n_rows=12_000, dtype="float32", seed=0):
    """Overlapping Gaussians, fewer than the clusters."""
    return oracles.make_blobs(n_rows, 8, 30, dtype, seed=seed, spread=15)[0]


def fit(points, predictions=None, n_clusters=N_CLUSTERS, sample_weight=None, **parameters):
    model = LearningAugmentedKMeans(n_clusters, random_state=0, **parameters)
    return model.fit(points, predictions, sample_weight=sample_weight)


def is_trained_in_cells(model):
    return "train" in [phase["name"] for phase in model.report_["phases"]]


def compute_lloyd_cost(points, weights=None):
    return KMeans(N_CLUSTERS, n_init=1, random_state=0).fit(points.astype(np.float64), sample_weight=weights).inertia_


def assert_same_partition(labels, truth):
    n_clusters = truth.max() + 1
    assert len(np.unique(labels)) == len(np.unique(truth * n_clusters + labels)) == n_clusters


@pytest.fixture(scope="module")
def reference():
    points = make_rows()
    return points, KMeans(N_CLUSTERS, n_init=1, random_state=0).fit(points)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(dtype, marks=slow) for dtype in ("uint8", "int8", "float16", "float64"))]
)
def test_cost_is_below_that_of_lloyd_and_labels_are_nearest(dtype, metric):
    points = make_rows(dtype=dtype)
    model = fit(points, metric=metric)
    assert is_trained_in_cells(model)
    expected_points = points.astype(np.float64)
    if metric == "cosine":
        expected_points /= np.linalg.norm(expected_points, axis=1, keepdims=True)
        np.testing.assert_allclose(np.linalg.norm(model.cluster_centers_, axis=1), 1)
    distances = cdist(expected_points, model.cluster_centers_, "sqeuclidean")
    np.testing.assert_array_equal(model.labels_, distances.argmin(axis=1))
    cost = distances.min(axis=1).sum()
    assert model.inertia_ == pytest.approx(cost / 2 if metric == "cosine" else cost)
    assert cost <= compute_lloyd_cost(expected_points)
    assert model.report_["candidates"][0]["cost"] == pytest.approx(model.inertia_, rel=0.005)


def test_weights_set_the_cost_and_rows_without_weight_are_ignored():
    points = make_rows()
    weights = np.random.default_rng(0).exponential(size=len(points)) ** 2
    expected_cost = compute_lloyd_cost(points[100:], weights[100:])
    points[:100] += 1e6
    weights[:100] = 0
    model = fit(points, sample_weight=weights)
    assert np.abs(model.cluster_centers_).max() < 1000
    assert model.inertia_ <= expected_cost


@slow
@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [("float32", 1e-25, 0), ("float32", 1e25, 0), ("float64", 1e100, 0), ("float64", 1, 1e12)],
)
def test_cost_does_not_depend_on_scale_or_offset(dtype, scale, offset, reference):
    points, lloyd = reference
    assert fit((points.astype(np.float64) * scale + offset).astype(dtype)).inertia_ <= lloyd.inertia_ * scale**2


@pytest.mark.parametrize("n_distinct", [1, 150, N_CLUSTERS])
def test_each_distinct_row_gets_a_center_if_there_are_enough(n_distinct):
    model = fit(np.tile(make_rows(n_distinct), (6000 // n_distinct, 1)))
    assert len(np.unique(model.labels_)) == n_distinct
    assert model.inertia_ == 0


def test_free_swaps_are_those_of_empty_and_duplicate_centers():
    state = Mock(means=np.array([[0.0, 0], [1, 2], [1, 2], [3, 4], [3, 5]]))
    splits = Splits(np.array([5, 6, 7]), np.ones(3), np.ones(3), np.ones((3, 2)))
    swaps = select_free_swaps(state, Swaps(np.array([0, 3, 1]), np.array([0, 4, 2]), splits, np.ones(3)))
    assert swaps.sources.tolist() == [0, 1]
    assert swaps.splits.clusters.tolist() == [5, 7]


def test_training_does_not_end_with_an_empty_cluster(reference, monkeypatch):
    override_budget(monkeypatch, "large_k", training_rows_per_cluster=(4096, 4096), missing_cluster_gain=np.inf)
    points, lloyd = reference
    init = lloyd.cluster_centers_.copy()
    init[:3] += 1e4
    model = fit(points, init=init, tol=0.5)  # the first iteration meets this `tol`
    assert model.report_["winner"] == "init"
    assert len(np.unique(model.labels_)) == N_CLUSTERS


@pytest.mark.parametrize(
    ("feature_count", "value_count", "ends_earlier"), [(1, 1, True), (8, 1, False), (1, 12_000 * 8, False)]
)
def test_iterations_end_earlier_only_if_features_and_values_exceed_their_limits(
    feature_count, value_count, ends_earlier, reference, monkeypatch
):
    points, _ = reference
    run_iteration = Mock(wraps=training.run_iteration)
    monkeypatch.setattr(training, "run_iteration", run_iteration)
    default_cost = fit(points).inertia_
    default_count = run_iteration.call_count
    run_iteration.reset_mock()
    override_budget(monkeypatch, "large_k", costly_feature_count=feature_count, costly_value_count=value_count)
    assert fit(points).inertia_ == pytest.approx(default_cost, rel=0.02)
    assert np.sign(default_count - run_iteration.call_count) == ends_earlier


def test_there_may_be_as_many_clusters_as_rows():
    assert fit(make_rows(3000), n_clusters=3000).inertia_ == 0


@pytest.mark.parametrize(("n_large_rows", "n_passes"), [(5000, 1), (100_000, 2)], ids=["complete", "sampled"])
@pytest.mark.parametrize("noise", [None, 0.0, 0.2])
def test_small_distant_clusters_are_all_found(n_large_rows, n_passes, noise):
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(N_CLUSTERS), [n_large_rows] * 2 + [2] * (N_CLUSTERS - 2)))
    centers = rng.standard_normal((N_CLUSTERS, 8))
    centers *= 30_000 / pdist(centers).min()
    points = (centers[truth] + rng.standard_normal((len(truth), 8))).astype(np.float32)
    predictions = None
    if noise is not None:
        predictions = np.where(rng.random(len(truth)) < noise, rng.integers(N_CLUSTERS, size=len(truth)), truth)
    model = fit(points, predictions, tol=0.3)
    assert is_trained_in_cells(model)
    assert_same_partition(model.labels_, truth)
    assert model.report_["passes"] == n_passes
    if noise == 0:
        np.testing.assert_array_equal(model.labels_, truth)


def test_distant_cluster_that_a_uniform_sample_would_miss_is_found():
    points = make_rows(200_000)
    points[:3] = 1000  # 1 row in 20 is sampled
    model = fit(points, tol=0.3)
    assert is_trained_in_cells(model)
    assert np.count_nonzero(model.labels_ == model.labels_[0]) == 3


@pytest.mark.parametrize("kind", ["correct", "noisy", "partial", "missing classes"])
def test_predictions_keep_their_identity(kind, reference):
    points, lloyd = reference
    rng = np.random.default_rng(0)
    draws = rng.random(len(points))
    predictions = {
        "correct": lloyd.labels_,
        "noisy": np.where(draws < 0.4, rng.integers(N_CLUSTERS, size=len(points)), lloyd.labels_),
        "partial": np.where(draws < 0.8, -1, lloyd.labels_),
        "missing classes": np.where(lloyd.labels_ >= 150, -1, lloyd.labels_),
    }[kind]
    model = fit(points, predictions, unlabeled=-1)
    assert model.report_["winner"] == "predictions"
    assert model.inertia_ <= lloyd.inertia_
    assert np.mean((model.labels_ == lloyd.labels_)[predictions >= 0]) >= (0.6 if kind == "missing classes" else 0.7)
    is_predicted = predictions >= 0
    assert model.alpha_ == pytest.approx(np.mean((model.labels_ != predictions)[is_predicted]), abs=0.03)


@pytest.mark.parametrize("kind", ["predictions", "init"])
def test_useless_starts_are_discarded(kind, reference):
    points, lloyd = reference
    rng = np.random.default_rng(0)
    if kind == "init":
        model = fit(points, init=rng.normal(500, 1, (N_CLUSTERS, points.shape[1])))
    else:
        model = fit(points, rng.integers(N_CLUSTERS, size=len(points)))
    assert model.report_["winner"] == "bisecting k-means"
    assert model.inertia_ <= lloyd.inertia_


def test_init_keeps_its_identity_and_is_compared_in_a_pass_only_if_it_may_be_better(reference):
    points, lloyd = reference
    updated = fit(points + np.float32(2), init=lloyd.cluster_centers_)
    assert updated.report_["passes"] == 1
    assert np.mean(updated.labels_ == lloyd.labels_) >= 0.6

    converged = fit(points, tol=0)
    refitted = fit(points, init=converged.cluster_centers_)
    assert refitted.report_["passes"] == 2
    assert refitted.inertia_ <= converged.inertia_
    assert np.mean(refitted.labels_ == converged.labels_) >= 0.9


@pytest.mark.parametrize("has_unlabeled_rows", [False, True])
def test_center_of_an_absent_class_does_not_move(has_unlabeled_rows):
    points, _, truth = oracles.make_blobs(12_000, 8, N_CLUSTERS, "float32", spread=2)
    model = fit(points, truth)
    is_kept = truth >= (10 if has_unlabeled_rows else 20)
    updated = fit(points[is_kept] + 1, np.where(truth < 20, -1, truth)[is_kept], init=model, unlabeled=-1)
    has_moved = (updated.cluster_centers_ != model.cluster_centers_).any(axis=1)
    np.testing.assert_array_equal(has_moved, np.isin(np.arange(N_CLUSTERS), truth[is_kept]))
    np.testing.assert_array_equal(updated.labels_, truth[is_kept])


@pytest.mark.parametrize(
    ("n_clusters", "n_rows", "parameters", "expected"),
    [
        (9, 500, {}, False),
        (10, 500, {}, True),
        (10, 1000, {}, True),
        (10, 1001, {}, False),
        (19, 4000, {}, False),
        (20, 4000, {}, True),
        (20, 500, {"refine": False}, False),
        (20, 500, {"alpha": 0.1}, False),
    ],
)
def test_thresholds_select_the_training(n_clusters, n_rows, parameters, expected, monkeypatch):
    override_budget(monkeypatch, "large_k", min_clusters=10, max_rows_per_cluster=100, min_clusters_at_any_size=20)
    points = make_rows(n_rows)
    model = LearningAugmentedKMeans(n_clusters, **parameters)
    assert ("train" in model.plan(points)["stages"]) == expected
    assert is_trained_in_cells(model.fit(points)) == expected


@pytest.mark.parametrize(
    "limits",
    [
        {"max_pilot_fraction": 0.0},
        {"pilot_rows_per_cluster": (4, 4)},
        {"max_cell_growth": 1},
        {"max_cells": 1},
        {"training_rows_per_cluster": (32, 47)},
        {"training_rows_per_cluster": (32, 48)},
    ],
    ids=str,
)
def test_cost_is_low_on_both_sides_of_the_layout_limits(limits, reference, monkeypatch):
    points, lloyd = reference
    override_budget(monkeypatch, "large_k", **limits)
    model = fit(points)
    is_sampled = limits.get("training_rows_per_cluster") == (32, 47)
    assert model.report_["passes"] == 1 + is_sampled
    assert model.inertia_ <= (1.03 if is_sampled else 1) * lloyd.inertia_


@pytest.mark.parametrize("n_clusters", [1, 700])
def test_cluster_rows_returns_the_means_of_its_labels(n_clusters):
    points = make_rows(20_000)
    with open_job_context(DEFAULT_JOB_OPTIONS) as context:
        centers, labels = cluster_rows(context, points, n_clusters, np.random.default_rng(0))
    means = [points[labels == cluster].mean(axis=0, dtype=np.float64) for cluster in range(n_clusters)]
    np.testing.assert_allclose(centers, means, atol=1e-3)
    assert np.mean(labels == cdist(points, centers).argmin(axis=1)) >= 0.9
