"""Class probabilities as the given labels. Their arg-max votes as a hard label, and they are the row's own prior."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lakm_scale.algorithms.label_correction.predictors import Evidence
from lakm_scale.algorithms.label_correction.projection import ProjectedRows, split_rows
from lakm_scale.dataset.input.probabilities import ProbabilityMatrix

READ_VALUES = 2**20  # of the matrix at once, whatever the number of classes
_MIN_EVIDENCE_EXPONENT = 0.25  # lets the neighbors break near ties, even if they share the classifier's errors
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class SoftLabels:
    matrix: ProbabilityMatrix
    columns: np.ndarray  # (n_classes,) the column of each class; other columns are the arg-max of no row

    def find_runner_up_classes(self, rows: ProjectedRows) -> np.ndarray:
        """Return the (n_rows,) int32 second most probable classes."""
        classes = np.empty(len(rows.given), np.int32)
        for batch, probabilities in self._iter_probabilities(rows):
            probabilities[rows.given[batch, None] == np.arange(len(self.columns))] = -1
            classes[batch] = probabilities.argmax(axis=1)
        return classes

    def read_candidates(self, rows: ProjectedRows, evidence: Evidence) -> np.ndarray:
        """Return the probability of each candidate. The slots that stand for other classes divide the remainder."""
        result = np.empty(evidence.candidates.shape)
        for batch, probabilities in self._iter_probabilities(rows):
            result[batch] = np.take_along_axis(probabilities, evidence.candidates[batch], axis=1)
        result *= evidence.is_single_class
        is_group = ~evidence.is_single_class & np.isfinite(evidence.offsets)
        remainders = np.maximum(1 - result.sum(axis=1), 0) / np.maximum(is_group.sum(axis=1), 1)
        return result + is_group * remainders[:, None]

    def _iter_probabilities(self, rows: ProjectedRows) -> Iterator[tuple[slice, np.ndarray]]:
        for batch in split_rows(len(rows.given), max(READ_VALUES // len(self.matrix.classes), 1)):
            probabilities = self.matrix.take(rows.row_numbers[batch])
            totals = np.maximum(probabilities.sum(axis=1, keepdims=True), _MIN_PROBABILITY)
            yield batch, probabilities[:, self.columns] / totals


@dataclass(frozen=True)
class SoftLabelTrust:
    """How to weigh a row's probabilities against its features.

    Probabilities that admit fewer errors than the estimated noise are overconfident, and are mixed with the noise
    model: one-hot rows act as hard labels. If they admit more, the rest are errors that the neighbors share, as under
    a classifier of the same features, and the features' evidence is tempered so as not to count it twice.
    """

    probability_weight: float  # in the mixture with the noise model
    evidence_exponent: float
    frequencies: np.ndarray  # (n_classes,)

    def combine(
        self,
        evidence: Evidence,
        given: np.ndarray,
        prior: np.ndarray,
        likelihoods: np.ndarray,
        probabilities: np.ndarray,
    ) -> np.ndarray:
        """Return the unnormalized posterior. All arrays but `given` have the shape of `evidence.candidates`."""
        base_rates = self.frequencies[evidence.candidates] * np.exp(evidence.offsets)
        noise_probabilities = base_rates * likelihoods / self.frequencies.take(given, mode="clip")[:, None]
        mixture = self.probability_weight * probabilities + (1 - self.probability_weight) * noise_probabilities
        return mixture * (prior / np.maximum(base_rates, _MIN_PROBABILITY)) ** self.evidence_exponent


def estimate_trust(max_probabilities: np.ndarray, noise_rate: float, frequencies: np.ndarray) -> SoftLabelTrust:
    """`max_probabilities` are those of a sample of rows, and `noise_rate` > 0 is the estimate for their arg-max."""
    admitted_rate = max(1 - float(max_probabilities.mean()), _MIN_PROBABILITY)
    exponent = float(np.clip(noise_rate / admitted_rate, _MIN_EVIDENCE_EXPONENT, 1))
    return SoftLabelTrust(min(admitted_rate / noise_rate, 1), exponent, frequencies)
