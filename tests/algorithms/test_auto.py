"""`method="auto"` reaches a low cost whatever the quality of the predictions."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import oracles

from lakm_scale import LearningAugmentedKMeans, convert
from lakm_scale.algorithms.common.label_matching import match_labels
from lakm_scale.kernels.assignment.pruned_index import PrunedIndex


class PlantedClusters(NamedTuple):
    points: np.ndarray
    truth: np.ndarray
    centers: np.ndarray
    optimal_cost: float


def fit_kmeans(X, y=None, **parameters):
    return LearningAugmentedKMeans(**{"random_state": 0} | parameters).fit(X, y)


@pytest.fixture(scope="module")
def imbalanced_clusters():
    """Twelve separated clusters of 30 to 60,000 rows."""
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(12), np.geomspace(30, 60_000, 12).astype(int)))
    centers = rng.normal(0, 25, (12, 16))
    points = (centers[truth] + rng.normal(size=(len(truth), 16))).astype(np.float32)
    means = [points[truth == label].mean(axis=0, dtype=np.float64) for label in range(12)]
    return PlantedClusters(points, truth, centers, oracles.compute_cost(points, means))


def make_predictions(kind, clusters):
    rng = np.random.default_rng(1)
    truth = clusters.truth
    is_corrupted = rng.random(len(truth)) < 0.45
    farthest = oracles.compute_squared_distances(clusters.centers, clusters.centers).argmax(axis=1)
    return {
        "correct": truth,
        "adversarial": np.where(is_corrupted, farthest[truth], truth),
        "random": rng.integers(12, size=len(truth)),
        "partial": np.where(rng.random(len(truth)) < 0.99, -1, truth),
        "too few labels": truth % 5,
        "too many labels": 3 * truth + rng.integers(3, size=len(truth)),
        "absent": None,
    }[kind]


@pytest.mark.parametrize(
    "kind", ["correct", "adversarial", "random", "partial", "too few labels", "too many labels", "absent"]
)
def test_auto_reaches_optimum_with_any_predictions(imbalanced_clusters, kind):
    model = fit_kmeans(imbalanced_clusters.points, make_predictions(kind, imbalanced_clusters), n_clusters=12)
    assert model.inertia_ <= 1.001 * imbalanced_clusters.optimal_cost
    if kind == "correct":
        np.testing.assert_array_equal(model.labels_, imbalanced_clusters.truth)
    if kind in ("correct", "adversarial", "random"):
        assert model.report_["predictions_helped"] == (kind != "random")
        assert ("did not help" in str(model.report_)) == (kind == "random")


def test_fast_filtering_misses_optimum_with_adversarial_predictions(imbalanced_clusters):
    model = fit_kmeans(
        imbalanced_clusters.points, make_predictions("adversarial", imbalanced_clusters), method="fast-filtering"
    )
    assert model.inertia_ > 1.5 * imbalanced_clusters.optimal_cost


def test_report_describes_candidates_clusters_and_passes():
    points, predicted, truth = oracles.make_blobs(100_000, 4, 5)
    model = fit_kmeans(points, predicted)
    report = model.report_
    candidates = report["candidates"]
    assert [each["cost"] for each in candidates if not each["is_estimate"]] == [model.inertia_] == [report["cost"]]
    assert {each["name"].partition(",")[0] for each in candidates} == {"fast-filtering", "mean", "k-means++"}
    assert all(0.8 < each["cost"] / model.inertia_ < 1.2 for each in candidates if "," in each["name"])
    assert report["alpha"] == model.alpha_ > 0.1
    assert report["clusters"]["size"] == np.bincount(truth).tolist()
    changed_fractions = [np.mean(truth[predicted == label] != label) for label in range(5)]
    np.testing.assert_allclose(report["clusters"]["changed_share"], changed_fractions)
    assert {phase["name"]: phase["passes"] for phase in report["phases"] if phase["passes"]} == {"assign": 1}
    assert next(phase for phase in report["phases"] if phase["name"] == "assign")["bytes_read"] == points.nbytes


@pytest.mark.parametrize("n_rows", [2_000_000, pytest.param(10**7, marks=pytest.mark.slow)])
@pytest.mark.parametrize("has_own_label", [True, False])
@pytest.mark.parametrize("gain_ratio", [1.05, 0.9, 0.5, 50])
def test_distant_rows_get_center_only_if_cost_falls(n_rows, has_own_label, gain_ratio):
    rng = np.random.default_rng(0)
    n_distant = n_rows // 100_000
    labels = rng.integers(3, size=n_rows).astype(np.int8)
    points = rng.standard_normal((n_rows, 2), np.float32) * 0.1 + np.array([[0, 0], [1, 0], [9, 9]], "f4")[labels]
    distant_rows = rng.choice(n_rows, n_distant, replace=False)
    # Freeing a center means merging the first two clusters, which costs n_rows / 6.
    points[distant_rows] = (9, 9 + np.sqrt(gain_ratio * n_rows / 6 / n_distant))
    labels[distant_rows] = 2
    if has_own_label:
        labels[labels == 1] = 0
        labels[distant_rows] = 1
    for seed in range(6 if n_rows < 10**7 else 2):
        model = fit_kmeans(points, labels, random_state=seed)
        assert (np.bincount(model.labels_).min() == n_distant) == (gain_ratio > 1)


def test_cost_never_exceeds_that_of_init():
    points, _, _ = oracles.make_blobs(200_000, 2, 6, spread=40)
    converged = fit_kmeans(points, n_clusters=6, tol=0)
    refitted = fit_kmeans(points, converged.labels_, init=converged.cluster_centers_, random_state=1)
    assert refitted.inertia_ <= converged.inertia_
    assert refitted.report_["rows_changed"] < 0.03 * len(points)
    assert refitted.report_["candidates"][-1] == {
        "name": "init",
        "cost": pytest.approx(converged.inertia_),
        "is_estimate": False,
        "alpha": None,
    }


def test_init_is_returned_if_its_cost_is_lowest():
    points, _, truth = oracles.make_blobs(400_000, 2, 3, spread=1)
    exact_means = np.array([points[truth == label].mean(axis=0) for label in range(3)])
    model = fit_kmeans(points, truth, init=exact_means)  # one pass from a sample's means cannot match these
    np.testing.assert_array_equal(model.cluster_centers_, exact_means)
    np.testing.assert_array_equal(model.labels_, truth)
    assert model.inertia_ == pytest.approx(oracles.compute_cost(points, exact_means), rel=1e-12)


def test_init_numbering_is_preserved_without_predictions():
    points, _, truth = oracles.make_blobs(3000, 8, 9)
    init = np.array([points[truth == label][0] for label in range(9)])
    init[4] = 1e4  # far from every row, so another initialization must win
    np.testing.assert_array_equal(fit_kmeans(points, init=init).labels_[truth != 4], truth[truth != 4])


@given(st.integers(0, 999), st.integers(1, 5))
def test_match_labels_maximizes_overlap(seed, n_labels):
    rng = np.random.default_rng(seed)
    expected, actual = rng.integers(n_labels, size=(2, 8))
    weights = rng.integers(1, 9, 8).astype(float)

    def compute_overlap(order):
        return weights @ (np.array(order)[expected] == actual)

    order = match_labels(expected, actual, weights, n_labels)
    assert sorted(order) == list(range(n_labels))
    assert compute_overlap(order) == max(map(compute_overlap, itertools.permutations(range(n_labels))))


def test_large_k_uses_pruned_index_and_no_extra_tasks(tmp_path, monkeypatch, client):
    rng = np.random.default_rng(0)
    points = (rng.normal(0, 9, (100_000, 4)) @ rng.normal(size=(4, 96)) + 128).clip(0, 255).astype(np.uint8)
    store = convert(points, tmp_path / "store")
    pruned_row_counts = []
    assign_rows = PrunedIndex._assign_rows

    def count_and_assign_rows(index, rows, out):
        pruned_row_counts.append(len(rows))
        return assign_rows(index, rows, out)

    monkeypatch.setattr(PrunedIndex, "_assign_rows", count_and_assign_rows)
    small_model = fit_kmeans(store, n_clusters=3)
    assert not pruned_row_counts
    large_model = fit_kmeans(store, n_clusters=300)
    assert sum(pruned_row_counts) >= len(points)
    expected_labels = oracles.compute_squared_distances(points[:3000], large_model.cluster_centers_).argmin(axis=1)
    np.testing.assert_array_equal(large_model.labels_[:3000], expected_labels)
    for model in (small_model, large_model):
        phases = [phase for phase in model.report_["phases"] if phase["name"] == "assign"]
        assert {phase["tasks"] / phase["passes"] for phase in phases} == {len(store.segments)}
    distributed_model = fit_kmeans(store, n_clusters=300, client=client)
    np.testing.assert_array_equal(distributed_model.cluster_centers_, large_model.cluster_centers_)


@pytest.mark.parametrize(("separation", "last_stage"), [(30, "converged"), (0, "annealed")])
def test_annealing_is_skipped_only_if_all_initializations_agree(separation, last_stage):
    rng = np.random.default_rng(0)
    labels = np.arange(30_000) % 12
    points = separation * rng.normal(size=(12, 10))[labels] + rng.normal(size=(30_000, 10))
    model = fit_kmeans(points, labels)
    stages = {candidate["name"].partition(", ")[2] for candidate in model.report_["candidates"]}
    assert stages & {"converged", "annealed"} == {last_stage}
    means = np.array([points[labels == label].mean(axis=0) for label in range(12)])
    assert model.inertia_ <= (1 + 1e-9) * ((points - means[labels]) ** 2).sum()
