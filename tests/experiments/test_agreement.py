"""`evaluate` and the agreement scores."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans, evaluate, reference_clustering
from lakm_scale.experiments.agreement import compute_agreement


def test_compute_agreement_with_products_beyond_int64():
    scores = compute_agreement(np.array([[4e7, 1e7], [1e7, 4e7]]))
    assert scores.ari == pytest.approx(0.3599999936, abs=1e-10)
    assert scores.nmi == pytest.approx(0.2780719051, abs=1e-10)
    assert scores.alpha == pytest.approx(0.2)


@pytest.mark.parametrize(("n_clusters", "n_reference_clusters"), [(1, 1), (1, 4), (7, 7), (300, 5)])
def test_evaluate_matches_scikit_learn_over_several_batches(n_clusters, n_reference_clusters, monkeypatch):
    monkeypatch.setattr("lakm_scale.experiments.agreement._BATCH_ROWS", 64)
    rng = np.random.default_rng(0)
    labels = np.sort(rng.integers(n_clusters, size=1000))[::-1]
    reference = (
        np.where(rng.random(1000) < 0.7, labels, rng.integers(n_reference_clusters, size=1000)) % n_reference_clusters
    )
    scores = evaluate([f"c{label}" for label in labels], reference)
    assert scores["nmi"] == pytest.approx(normalized_mutual_info_score(labels, reference), abs=1e-12)
    assert scores["ari"] == pytest.approx(adjusted_rand_score(labels, reference), abs=1e-12)


def test_evaluate_reports_worst_cluster_alpha_and_excludes_unlabeled_rows():
    scores = evaluate([*"aaaaaabbbb", "-1", None, "a"], [1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0, -1])
    assert (scores["rows"], scores["alpha"], scores["accuracy"]) == (10, 0.5, 0.8)
    assert evaluate([0, 0, 0, 0], [0, 0, 0, 1])["alpha"] == 1


def test_evaluate_computes_costs_of_models_references_and_labels():
    points, predicted, _ = oracles.make_blobs(500, 4, 3)
    model = LearningAugmentedKMeans(method="det").fit(points, predicted)
    reference = reference_clustering(points, 3)
    scores = evaluate(model, reference, points)
    assert scores["cost"] == pytest.approx(oracles.compute_cost(points, model.cluster_centers_))
    assert scores["cost_ratio"] == pytest.approx(model.inertia_ / oracles.compute_cost(points, reference.centers))
    means = [points[predicted == label].mean(axis=0) for label in range(3)]
    assert evaluate(predicted, reference, points)["cost"] == pytest.approx(oracles.compute_cost(points, means))


def test_evaluate_accepts_scikit_learn_estimator():
    points, predicted, _ = oracles.make_blobs(500, 4, 3)
    model = KMeans(3, random_state=0).fit(points)
    assert evaluate(model, predicted, points)["cost"] == pytest.approx(model.inertia_)


def test_evaluate_rejects_model_without_labels():
    points, predicted, _ = oracles.make_blobs(500, 4, 3)
    model = LearningAugmentedKMeans(method="mean", compute_labels=False).fit(points, predicted)
    with pytest.raises(InputError, match="result is a model without labels"):
        evaluate(model, predicted)
    assert evaluate(model.set_params(compute_labels=True).fit(points, predicted), predicted)["rows"] == 500


@pytest.mark.parametrize(("reference", "message"), [([0, 1, 1], "2 labels, but reference has 3"), ([-1, -1], "No row")])
def test_evaluate_rejects_incomparable_labels(reference, message):
    with pytest.raises(InputError, match=message):
        evaluate([0, 1], reference)
