"""Fit the model that gives each row a posterior over its true class.

1. Project the rows, and divide the labeled ones into cells: single rows, or many small clusters.
2. Sum the given labels of each cell and the rows of each class.
3. Predict each row's label without that label, from the votes of its nearest cells at several kernel widths and from a
   linear discriminant. The weights of these predictors maximize the likelihood of the given labels.
4. Estimate the noise from how those predictions disagree with the labels.
5. Refit the weights, with class intercepts, as a model of the *true* class under that noise.
6. Bayes' rule combines that model and the given label into the posterior.
"""

from collections.abc import Callable, Iterator
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.label_correction.budget import CorrectionBudget
from lakm_scale.algorithms.label_correction.neighborhoods import (
    Neighborhoods,
    Neighbors,
    build_cluster_neighborhoods,
    build_row_neighborhoods,
    estimate_batch_bytes,
    estimate_statistics_bytes,
)
from lakm_scale.algorithms.label_correction.noise import MIN_NOISE_RATE, NoiseModel, Predictions, estimate_noise
from lakm_scale.algorithms.label_correction.predictors import (
    ClassModel,
    Evidence,
    EvidenceCollector,
    fit_class_model,
    fit_discriminant,
    fit_weights,
)
from lakm_scale.algorithms.label_correction.projection import (
    ProjectedRows,
    Projection,
    draw_labeled_sample,
    fit_projection,
    split_rows,
)
from lakm_scale.algorithms.label_correction.soft_labels import SoftLabels, SoftLabelTrust, estimate_trust
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.sampling import estimate_sample_resources
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import ResourceEstimate

CELL_METHODS = ("auto", "neighbors", "clusters")
# Nats by which the predictions must explain the labels better than the class frequencies do. Shuffled labels gain
# about one nat for each fitted weight.
_MIN_LOG_LIKELIHOOD_GAIN = 15.0
_MAX_WEIGHT_FIT_ROWS = 2**14  # ample for a few weights
_MIN_TUNING_ROWS = 2


class CorrectionPlan(NamedTuple):
    """The sizes of a job, from the class counts alone."""

    uses_row_cells: bool
    n_cells: int
    class_rates: np.ndarray  # (n_classes,) the probability with which a row of each class is sampled
    tuning_rate: float
    n_sample_rows: int  # expected
    n_tuning_rows: int


class Posterior(NamedTuple):
    """The true class of some rows. The probabilities have the shape of `evidence.candidates`."""

    evidence: Evidence
    prior: np.ndarray  # from the features alone
    probabilities: np.ndarray  # from the features and the given label


@dataclass(frozen=True)
class Corrector:
    """A fitted model. It is picklable, and several threads may use it at once."""

    projection: Projection
    collector: EvidenceCollector
    noise: NoiseModel
    label_model: ClassModel  # predicts the given label
    class_model: ClassModel  # predicts the true class
    is_informative: bool  # whether the features predict the labels significantly better than chance
    agreement: float  # the fraction of the labels that equal their leave-one-out prediction
    soft_labels: SoftLabels | None = None
    trust: SoftLabelTrust | None = None

    def compute_posterior(self, rows: ProjectedRows) -> Posterior:
        neighbors = self.collector.neighborhoods.find_neighbors(rows)
        runner_up_classes = None if self.soft_labels is None else self.soft_labels.find_runner_up_classes(rows)
        evidence = self.collector.collect_evidence(rows, neighbors, runner_up_classes)
        prior = evidence.compute_probabilities(self.class_model)
        likelihoods = self.noise.compute_likelihoods(evidence, rows.given, self.label_model)
        joint = prior * likelihoods
        if self.soft_labels is not None and self.trust is not None:
            labeled = rows.given < len(self.collector.frequencies)
            given_probabilities = self.soft_labels.read_candidates(rows, evidence)
            soft_joint = self.trust.combine(evidence, rows.given, prior, likelihoods, given_probabilities)
            joint[labeled] = soft_joint[labeled]
        return Posterior(evidence, prior, joint / joint.sum(axis=1, keepdims=True))


def plan_correction(dataset: Dataset, method: str, budget: CorrectionBudget) -> CorrectionPlan:
    """Plan for a `dataset` with exact group counts, and one of CELL_METHODS."""
    class_counts = dataset.group_counts[:-1]
    n_labeled = int(class_counts.sum())
    uses_row_cells = method == "neighbors" or (method == "auto" and n_labeled <= budget.max_row_cells)
    min_rows = budget.rows_per_class * len(class_counts)
    n_tuning_rows = min(max(budget.tuning_rows, min_rows), n_labeled)
    n_uniform_rows = n_labeled if uses_row_cells else min(max(budget.sample_rows, n_tuning_rows), n_labeled)
    class_rates = np.maximum(n_uniform_rows / n_labeled, budget.rows_per_class / np.maximum(class_counts, 1))
    n_sample_rows = int(np.minimum(class_rates, 1) @ class_counts)
    n_clusters = max(min(n_labeled // budget.rows_per_cluster, n_sample_rows // budget.sampled_rows_per_cluster), 2)
    return CorrectionPlan(
        uses_row_cells=uses_row_cells,
        n_cells=n_labeled if uses_row_cells else n_clusters,
        class_rates=np.where(class_rates < 1, class_rates, np.inf),
        tuning_rate=n_tuning_rows / n_labeled,
        n_sample_rows=n_sample_rows,
        n_tuning_rows=n_tuning_rows,
    )


def estimate_fit_resources(
    dataset: Dataset, plan: CorrectionPlan, budget: CorrectionBudget
) -> Iterator[ResourceEstimate]:
    """Estimate the stages of `fit_corrector`."""
    n_dimensions = min(dataset.n_features, budget.max_dimensions)
    batch_bytes = estimate_batch_bytes(dataset, budget)
    pilot = estimate_sample_resources(dataset, budget.projection_rows, 0)
    yield pilot._replace(
        reserved_bytes=pilot.reserved_bytes + 8 * min(budget.projection_rows, dataset.n_rows) * dataset.n_features
    )
    sample_bytes = plan.n_sample_rows * (4 * n_dimensions + 32)
    yield dataset.estimate_pass("sample")._replace(passes=0, reserved_bytes=2 * sample_bytes)
    model_bytes = estimate_model_bytes(dataset, plan, budget)
    if not plan.uses_row_cells:
        state_bytes = estimate_statistics_bytes(plan.n_cells, n_dimensions, dataset.n_groups, budget)
        histograms = dataset.estimate_pass("histograms", state_bytes, batch_bytes)
        yield histograms._replace(reserved_bytes=2 * sample_bytes + model_bytes)
    n_candidates = dataset.n_groups
    if n_candidates > budget.max_dense_classes:
        n_candidates = budget.voted_candidates + budget.sampled_candidates
    tuning_bytes = min(plan.n_tuning_rows, _MAX_WEIGHT_FIT_ROWS) * n_candidates * 96 + 96 * plan.n_tuning_rows
    reserved_bytes = (0 if plan.uses_row_cells else sample_bytes) + model_bytes + tuning_bytes
    yield ResourceEstimate(
        "tune", task_bytes=batch_bytes, reserved_bytes=reserved_bytes, retained_bytes=model_bytes, is_local=True
    )


def estimate_model_bytes(dataset: Dataset, plan: CorrectionPlan, budget: CorrectionBudget) -> int:
    """Estimate the size of a `Corrector`, including the quantized copy of its cells."""
    n_dimensions = min(dataset.n_features, budget.max_dimensions)
    label_bytes = 8 * (
        budget.row_neighbors + 4 if plan.uses_row_cells else min(dataset.n_groups, budget.max_dense_classes)
    )
    return plan.n_cells * (6 * n_dimensions + label_bytes) + 32 * dataset.n_groups * n_dimensions


def fit_corrector(
    context: JobContext,
    dataset: Dataset,
    plan: CorrectionPlan,
    budget: CorrectionBudget,
    rng: np.random.Generator,
    soft_labels: SoftLabels | None = None,
) -> Corrector:
    """Fit to `dataset`, whose groups are the given classes. At least two of them must have rows.

    It takes two partial passes, and one full pass if the cells are clusters.
    """
    class_counts = dataset.group_counts[:-1]
    batch_bytes = estimate_batch_bytes(dataset, budget)
    projection = fit_projection(context, dataset, budget, rng)
    sample = draw_labeled_sample(context, dataset, projection, plan.class_rates, plan.tuning_rate, rng)
    tuning_rows = sample.rows.take(slice(max(sample.n_tuning_rows, _MIN_TUNING_ROWS)))
    with context.memory.reserve(sample.rows.points.nbytes):
        neighborhoods: Neighborhoods
        with context.profile_phase("cells"):
            if plan.uses_row_cells:
                neighborhoods = build_row_neighborhoods(context, sample.rows, budget, batch_bytes)
            else:
                points = sample.rows.points
                neighborhoods = build_cluster_neighborhoods(context, points, plan.n_cells, budget, batch_bytes, rng)
        statistics = neighborhoods.sum_labels(context, dataset, projection)
        with context.profile_phase("tune"):
            discriminant = fit_discriminant(tuning_rows.points, statistics.class_sums, class_counts)
            frequencies = (class_counts + 1) / (class_counts + 1).sum()
            collector = EvidenceCollector(neighborhoods, statistics.histograms, discriminant, frequencies, budget)
            corrector = _tune(_BatchRunner(context, collector, batch_bytes), projection, tuning_rows, soft_labels)
    context.memory.retain(estimate_model_bytes(dataset, plan, budget))
    return corrector


@dataclass(frozen=True)
class _BatchRunner:
    """Applies a collector to rows in memory, on local threads."""

    context: JobContext
    collector: EvidenceCollector
    batch_bytes: int

    def find_neighbors(self, rows: ProjectedRows) -> Neighbors:
        def find_batch(batch: slice) -> Neighbors:
            return self.collector.neighborhoods.find_neighbors(rows.take(batch))

        return Neighbors(*self._map_batches(find_batch, rows))

    def collect_evidence(self, rows: ProjectedRows, neighbors: Neighbors) -> Evidence:
        def collect_batch(batch: slice) -> Evidence:
            return self.collector.collect_evidence(rows.take(batch), neighbors.take(batch))

        return Evidence(*self._map_batches(collect_batch, rows))

    def predict(self, rows: ProjectedRows, neighbors: Neighbors, model: ClassModel) -> list[np.ndarray]:
        """Return the most probable class of each row, and its probability."""

        def predict_batch(batch: slice) -> tuple[np.ndarray, np.ndarray]:
            evidence = self.collector.collect_evidence(rows.take(batch), neighbors.take(batch))
            return evidence.select_best(evidence.compute_probabilities(model))

        return self._map_batches(predict_batch, rows)

    def _map_batches(
        self, function: Callable[[slice], tuple[np.ndarray, ...]], rows: ProjectedRows
    ) -> list[np.ndarray]:
        batches = split_rows(len(rows.given), self.collector.budget.batch_rows)
        return list(map(np.concatenate, zip(*self.context.map(function, batches, self.batch_bytes), strict=True)))


def _test_significance(
    evidence: Evidence, is_given: np.ndarray, model: ClassModel, collector: EvidenceCollector
) -> bool:
    """Return whether `model` predicts the labels in the slots `is_given` better than their frequencies do."""
    frequency_weights = np.zeros_like(model.weights)
    frequency_weights[-1] = 1
    # The predictor is a smoothed frequency. The intercepts make it the exact one, which is harder to beat.
    class_counts = np.maximum(collector.discriminant.counts - 1, np.finfo(np.float32).eps)
    null_model = ClassModel(frequency_weights, np.log(class_counts / collector.frequencies).astype(np.float32))
    # Leaving a row out depletes its own class, in a full histogram or among a few rows. Negative weights exploit that.
    weights = model.weights.copy()
    for group in (weights[:-2], weights[-2:-1]):
        group *= group.sum() > 0
    probabilities = evidence.compute_probabilities(ClassModel(weights, model.intercepts))
    ratios = probabilities[is_given] / evidence.compute_probabilities(null_model)[is_given]
    return bool(np.log(ratios).sum() > _MIN_LOG_LIKELIHOOD_GAIN)


def _tune(
    runner: _BatchRunner, projection: Projection, rows: ProjectedRows, soft_labels: SoftLabels | None
) -> Corrector:
    collector = runner.collector
    frequencies = collector.frequencies
    initial_model = collector.initial_model
    neighbors = runner.find_neighbors(rows)
    fit_rows = rows.take(slice(_MAX_WEIGHT_FIT_ROWS))
    evidence = runner.collect_evidence(fit_rows, neighbors.take(slice(_MAX_WEIGHT_FIT_ROWS)))
    is_given = evidence.find_slots(fit_rows.given)
    label_model = fit_weights(evidence, is_given.astype(np.float64), initial_model, initial_model.weights)
    is_informative = _test_significance(evidence, is_given, label_model, collector)

    predicted, confidences = runner.predict(rows, neighbors, label_model)
    cell_rows = collector.neighborhoods.get_cell_rows(len(frequencies))
    cell_classes = predicted
    if not np.array_equal(cell_rows.row_numbers, rows.row_numbers):
        cell_classes, _ = runner.predict(cell_rows, runner.find_neighbors(cell_rows), label_model)
    kernel_weights = neighbors.compute_kernel_weights(collector.budget.kernel_widths[-1:])[:, :, 0]
    impurities = np.average(cell_classes[neighbors.cells] != predicted[:, None], axis=1, weights=kernel_weights)
    noise = estimate_noise(Predictions(rows.given, predicted, confidences, impurities), frequencies, is_informative)

    likelihoods = noise.compute_likelihoods(evidence, fit_rows.given, label_model)
    # Weights that are not significant may have any sign, and plain votes then rank the rows better.
    class_model = fit_class_model(evidence, likelihoods, initial_model) if is_informative else initial_model
    agreement = float(np.mean(predicted == rows.given))
    corrector = Corrector(projection, collector, noise, label_model, class_model, is_informative, agreement)
    if soft_labels is None:
        return corrector
    joint = evidence.compute_probabilities(class_model) * likelihoods
    noise_rate = max(1 - float(np.mean(joint[is_given] / joint.sum(axis=1))), MIN_NOISE_RATE)
    trust = estimate_trust(soft_labels.read_candidates(fit_rows, evidence)[is_given], noise_rate, frequencies)
    return replace(corrector, soft_labels=soft_labels, trust=trust)
