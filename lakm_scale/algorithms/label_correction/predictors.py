"""Leave-one-out predictors of a row's class, and the weights that combine them into probabilities."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.label_correction.budget import CorrectionBudget
from lakm_scale.algorithms.label_correction.neighborhoods import Neighborhoods, Neighbors
from lakm_scale.algorithms.label_correction.projection import ProjectedRows, split_rows
from lakm_scale.kernels.label_correction.likelihood import LikelihoodTerms, compute_softmax, sum_likelihood_terms
from lakm_scale.kernels.label_correction.linear import multiply_rows, score_class_means
from lakm_scale.kernels.label_correction.votes import NO_CLASS, LabelHistograms, collect_votes

_PSEUDO_VOTES_PER_CLASS = 0.02
_MAX_PSEUDO_VOTES = 0.5  # of all classes together
_MIN_SHRINKAGE = 0.02  # of the mean variance, added to the covariance; more where rows are few for their dimension
_MIN_WITHIN_VARIANCE = 0.02  # as a fraction of the total variance along a direction
_COVARIANCE_ROWS = 2**14
_INTERCEPT_ROUNDS = 4
_INTERCEPT_PRECISION = 1.0  # of their Gaussian prior
_INTERCEPT_DAMPING = 0.6  # each step ignores that the other intercepts move too
_MAX_NEWTON_STEPS = 25
_MAX_STEP_HALVINGS = 12
_MIN_STEP_GAIN = 0.3  # in nats, over all rows
# Multiples of the golden ratio are spread evenly over [0, 1), so they serve as a uniform draw for each row number.
_GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2


class ClassModel(NamedTuple):
    """A multinomial logistic model over the predictors."""

    weights: np.ndarray  # (n_predictors,) float64
    intercepts: np.ndarray  # (n_classes,) float32


class Evidence(NamedTuple):
    """What the other rows say about the class of some rows."""

    candidates: np.ndarray  # (n_rows, n_candidates) int32 classes
    # (n_rows, n_candidates, n_predictors) float32: log votes for each kernel width, the discriminant, the log frequency
    predictors: np.ndarray
    # (n_rows, n_candidates) float32 logarithm of the number of classes that a slot stands for; -inf if it is unused
    offsets: np.ndarray

    @property
    def is_single_class(self) -> np.ndarray:
        """The mask of the slots that stand for their own class only, and can therefore become a label."""
        return self.offsets == 0

    def compute_probabilities(self, model: ClassModel) -> np.ndarray:
        """Return the (n_rows, n_candidates) float64 class probabilities."""
        return compute_softmax(self.predictors, self.offsets + model.intercepts[self.candidates], model.weights)

    def select_best(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the most probable class of each row, and its probability."""
        slots = np.where(self.is_single_class, probabilities, -1).argmax(axis=1)
        rows = np.arange(len(slots))
        return self.candidates[rows, slots], probabilities[rows, slots]

    def find_slots(self, classes: np.ndarray) -> np.ndarray:
        """Return the (n_rows, n_candidates) mask of the slot of each row's entry in `classes`."""
        return (self.candidates == classes[:, None]) & self.is_single_class


@dataclass(frozen=True)
class Discriminant:
    """Linear discriminant analysis: distances to the class means, in the metric of the within-class covariance."""

    origin: np.ndarray  # (n_dimensions,) float32
    whitening: np.ndarray  # (n_dimensions, n_dimensions) float32; one direction a row
    means: np.ndarray  # (n_classes, n_dimensions) float32, whitened
    counts: np.ndarray  # (n_classes,) float64 rows of each class, plus one that shrinks its mean toward `origin`

    def score_candidates(self, rows: ProjectedRows, candidates: np.ndarray) -> np.ndarray:
        whitened = multiply_rows(rows.points - self.origin, self.whitening)
        return score_class_means(whitened, rows.given, candidates, self.means, self.counts)


def fit_discriminant(sample: np.ndarray, class_sums: np.ndarray, class_counts: np.ndarray) -> Discriminant:
    """Fit to the sums of all rows of each class, and to the total covariance of a uniform float32 `sample`."""
    n_dimensions = sample.shape[1]
    origin = class_sums.sum(axis=0) / class_counts.sum()
    covariance = np.zeros((n_dimensions, n_dimensions))
    for rows in split_rows(len(sample), _COVARIANCE_ROWS):
        centered = sample[rows] - origin
        covariance += centered.T @ centered / len(sample)
    # Shrinking toward the diagonal, not the identity, keeps features of small scale useful.
    variances = covariance.diagonal() + _MIN_SHRINKAGE**2 * (covariance.diagonal().mean() or 1)
    covariance += np.diag((_MIN_SHRINKAGE + n_dimensions / len(sample)) * variances)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    whitening = eigenvectors / np.sqrt(eigenvalues)

    counts = class_counts + 1.0
    means = (class_sums - np.outer(class_counts, origin)) / counts[:, None] @ whitening
    between_variances, directions = np.linalg.eigh((means.T * (class_counts / class_counts.sum())) @ means)
    rescaling = directions / np.sqrt(np.maximum(1 - between_variances, _MIN_WITHIN_VARIANCE))
    return Discriminant(
        origin.astype(np.float32),
        np.ascontiguousarray((whitening @ rescaling).T, np.float32),
        (means @ rescaling).astype(np.float32),
        counts,
    )


@dataclass(frozen=True)
class EvidenceCollector:
    """Computes the predictors of rows. None of them depends on the row's own label."""

    neighborhoods: Neighborhoods
    histograms: LabelHistograms
    discriminant: Discriminant
    frequencies: np.ndarray  # (n_classes,) float64 positive fractions of the given labels
    budget: CorrectionBudget

    @property
    def initial_model(self) -> ClassModel:
        """The model that averages the votes, and ignores the other predictors."""
        n_widths = len(self.budget.kernel_widths)
        return ClassModel(np.array([*[1 / n_widths] * n_widths, 0, 0]), np.zeros(len(self.frequencies), np.float32))

    def collect_evidence(
        self, rows: ProjectedRows, neighbors: Neighbors, runner_up_classes: np.ndarray | None = None
    ) -> Evidence:
        """The given class is always a candidate, and so is the row's entry in the int32 `runner_up_classes`."""
        budget = self.budget
        n_classes = len(self.frequencies)
        is_dense = n_classes <= budget.max_dense_classes
        n_voted = n_classes if is_dense else budget.voted_candidates
        sampled = self._sample_classes(rows.row_numbers, 0 if is_dense else budget.sampled_candidates)
        candidates, votes = collect_votes(
            self.histograms,
            neighbors.cells,
            neighbors.compute_kernel_weights(budget.kernel_widths),
            self.neighborhoods.compute_label_weights(neighbors),
            np.column_stack([rows.given, rows.given if runner_up_classes is None else runner_up_classes]),
            sampled,
            n_classes,
            n_voted,
        )
        offsets = np.where(candidates == NO_CLASS, -np.inf, 0).astype(np.float32)
        # With these offsets, a softmax over the sampled classes estimates one over all classes that were not voted for.
        is_voted = (sampled[:, :, None] == candidates[:, None, :n_voted]).any(axis=2)
        offsets[:, n_voted:] = np.where(is_voted, -np.inf, -np.log(sampled.shape[1] * self.frequencies[sampled]))
        candidates = candidates.clip(0)
        pseudo_votes = (
            min(_PSEUDO_VOTES_PER_CLASS * n_classes, _MAX_PSEUDO_VOTES) * (self.frequencies + 1 / n_classes) / 2
        )
        votes += pseudo_votes.astype(np.float32)[candidates, None]
        predictors = np.empty((*candidates.shape, votes.shape[2] + 2), np.float32)
        predictors[:, :, :-2] = np.log(votes, out=votes)
        predictors[:, :, -2] = self.discriminant.score_candidates(rows, candidates)
        predictors[:, :, -1] = np.log(self.frequencies)[candidates]
        return Evidence(candidates, predictors, offsets)

    def _sample_classes(self, row_numbers: np.ndarray, n_sampled: int) -> np.ndarray:
        """Draw (n_rows, n_sampled) int32 classes by their frequency. The draws depend only on the row number."""
        draws = ((row_numbers * _GOLDEN_RATIO_FRACTION % 1)[:, None] + np.arange(n_sampled)) / n_sampled
        return np.searchsorted(np.cumsum(self.frequencies)[:-1], draws).astype(np.int32)


def fit_class_model(evidence: Evidence, likelihoods: np.ndarray, initial: ClassModel) -> ClassModel:
    """Maximize the leave-one-out likelihood of the given labels, with a Gaussian prior around `initial`.

    `likelihoods` is (n_rows, n_candidates) float64: the probability of the given label if the candidate is true.
    """
    model = fit_weights(evidence, likelihoods, initial, initial.weights)
    classes = evidence.candidates.ravel()
    n_classes = len(initial.intercepts)
    for _ in range(_INTERCEPT_ROUNDS):
        prior = evidence.compute_probabilities(model)
        joint = prior * likelihoods
        residuals = (joint / joint.sum(axis=1, keepdims=True) - prior).ravel()
        gradients = np.bincount(classes, residuals, n_classes) - _INTERCEPT_PRECISION * model.intercepts
        curvatures = np.bincount(classes, residuals**2, n_classes) + _INTERCEPT_PRECISION
        intercepts = model.intercepts + (_INTERCEPT_DAMPING * gradients / curvatures).astype(np.float32)
        model = fit_weights(evidence, likelihoods, ClassModel(model.weights, intercepts), initial.weights)
    return model


def fit_weights(evidence: Evidence, likelihoods: np.ndarray, start: ClassModel, prior_mean: np.ndarray) -> ClassModel:
    """Like `fit_class_model`, with the intercepts of `start`. The gradients' outer product serves as the Hessian."""
    offsets = evidence.offsets + start.intercepts[evidence.candidates]

    def evaluate(weights: np.ndarray) -> LikelihoodTerms:
        terms = sum_likelihood_terms(evidence.predictors, offsets, weights, likelihoods)
        deviation = weights - prior_mean
        return LikelihoodTerms(
            terms.log_likelihood - deviation @ deviation / 2,
            terms.gradient - deviation,
            terms.information + np.eye(len(weights)),
        )

    weights = start.weights
    terms = evaluate(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        step = np.linalg.lstsq(terms.information, terms.gradient)[0]
        if step @ terms.gradient < _MIN_STEP_GAIN:
            break
        for _ in range(_MAX_STEP_HALVINGS):
            trial_terms = evaluate(weights + step)
            if trial_terms.log_likelihood > terms.log_likelihood:
                break
            step /= 2
        else:
            break
        weights = weights + step
        terms = trial_terms
    return ClassModel(weights, start.intercepts)
