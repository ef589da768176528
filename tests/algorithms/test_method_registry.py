"""The `Method` interface: registration, frozen inputs, and when the sample is drawn."""

import dataclasses
import json

import numpy as np
import pytest
from support import oracles

from lakm_scale import InputError, LearningAugmentedKMeans
from lakm_scale.algorithms import registry
from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.candidates import CandidateCost
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import KMEANS, KMEDIAN, CenterEstimate


@pytest.fixture
def register_method(monkeypatch):
    """A function that registers a k-means method named "custom" until the test ends."""
    monkeypatch.setattr(registry, "_methods", dict(registry._methods))

    def register_estimator(estimate_centers, estimate_stages=lambda problem: [], **fields):
        method = make_estimator_method(
            KMEANS_REFINER, "custom", estimate_centers=estimate_centers, estimate_stages=estimate_stages, **fields
        )
        registry.register_method(method)

    return register_estimator


def estimate_sample_medians(problem):
    sample = problem.sample
    medians = [np.median(sample.points[sample.groups == group], axis=0) for group in range(sample.n_groups)]
    return CenterEstimate(np.array(medians))


def get_phase_names(model):
    return [phase["name"] for phase in model.report_["phases"]]


def test_registered_method_can_be_planned_fitted_and_refined(register_method):
    points, predicted, truth = oracles.make_blobs(600, 3, 4)
    model = LearningAugmentedKMeans(method="custom")
    with pytest.raises(InputError, match="method must be one of"):
        model.fit(points, predicted)

    register_method(estimate_sample_medians)
    assert model.plan(points, predicted)["stages"] == ["labels and weights", "sample", "assign"]
    model.fit(points, predicted)
    medians = [np.median(points[predicted == label], axis=0) for label in range(4)]
    np.testing.assert_array_equal(model.cluster_centers_, medians)
    np.testing.assert_array_equal(model.labels_, truth)
    assert model.inertia_ == pytest.approx(oracles.compute_cost(points, medians))
    assert [candidate["name"] for candidate in model.report_["candidates"]] == ["custom"]

    model.set_params(refine=True).fit(points, predicted)
    np.testing.assert_allclose(model.cluster_centers_, [points[truth == label].mean(axis=0) for label in range(4)])
    with pytest.raises(InputError, match="predicted labels"):
        model.fit(points)


@pytest.mark.parametrize("action", ["plan", "fit"])
def test_registered_validation_runs_before_algorithm(register_method, action):
    def reject_parameters(problem):
        raise InputError(f"eps={problem.config.eps} is too large")

    register_method(lambda problem: pytest.fail("the algorithm ran"), validate=reject_parameters)
    points, predicted, _ = oracles.make_blobs(60, 3, 2)
    with pytest.raises(InputError, match=r"eps=0\.5 is too large"):
        getattr(LearningAugmentedKMeans(method="custom", eps=0.5), action)(points, predicted)


def test_registration_rejects_duplicate_and_is_limited_to_family(register_method):
    register_method(estimate_sample_medians)
    with pytest.raises(ValueError, match="'custom' is already registered"):
        register_method(estimate_sample_medians)
    assert registry.get_method_names(KMEANS)[-1] == "custom"
    with pytest.raises(InputError, match=r"method must be one of 'auto', .* got 'custom'"):
        registry.get_method(KMEDIAN, "custom")


def test_method_receives_frozen_problem(register_method):
    problems = []

    def record_problem(problem):
        problems.append(problem)
        return estimate_sample_medians(problem)

    register_method(record_problem)
    points, predicted, _ = oracles.make_blobs(60, 3, 2)
    LearningAugmentedKMeans(method="custom").fit(points, predicted)
    (problem,) = problems
    for target, name in [(problem, "config"), (problem.config, "init"), (problem.budget.passes, "max_passes")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(target, name, None)


def test_sample_attribute_does_not_draw_sample(register_method):
    register_method(estimate_sample_medians, uses_sample=False)
    points, predicted, _ = oracles.make_blobs(60, 3, 2)
    with pytest.raises(RuntimeError, match="ensure_sample"):
        LearningAugmentedKMeans(method="custom").fit(points, predicted)


@pytest.mark.parametrize(
    ("label_values", "parameters", "is_sampled"),
    [
        ([0, 1, 2, 3], {}, False),
        ([0, 1, 2, 3], {"n_clusters": 3}, False),
        ([0, 1, 2, 3], {"n_clusters": 3, "refine": True}, True),
        ([0, 1, 2, 3], {"refine": True}, True),
        ([0, 1, 2, 3], {"n_clusters": 5}, True),
        ([0, 1, 2, 2], {"init": np.eye(4, 3)}, False),
    ],
)
def test_mean_draws_sample_only_if_planned(label_values, parameters, is_sampled):
    points, predicted, _ = oracles.make_blobs(600, 3, 4)
    labels = np.take(label_values, predicted)
    model = LearningAugmentedKMeans(method="mean", **parameters)
    assert ("sample" in model.plan(points, labels)["stages"]) == is_sampled
    assert ("sample" in get_phase_names(model.fit(points, labels))) == is_sampled


def test_candidate_cost_json_has_report_keys():
    entry = CandidateCost("det", 1.5, is_estimate=True, alpha=0.1).to_json()
    assert json.dumps(entry) == '{"name": "det", "cost": 1.5, "is_estimate": true, "alpha": 0.1}'
