"""Estimate how labels were corrupted, without mistaking the overlap of classes for noise.

Both make labels disagree with their prediction, and likelihood alone cannot tell them apart. But disagreement from
overlap vanishes among the most confidently predicted rows, the *anchors*, while disagreement from noise levels off
there. So the noise rate is the anchors' disagreement, less an allowance for how steeply it still falls.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.label_correction.predictors import ClassModel, Evidence

MIN_NOISE_RATE = 0.002  # assumed of any labels, so that error probabilities still rank the rows of clean data

# Rows are ranked by confidence, from quantile 0 to 1. The anchors are followed by a band that measures the slope.
_ANCHOR_QUANTILE = 0.2
_BAND_QUANTILE = 0.5
_CLASS_ANCHOR_QUANTILE = 0.25
_WIDE_BAND_QUANTILE = 0.6
_PAIR_QUANTILE = 0.4  # within each class; the errors of these rows show which labels its noise goes to
# The part of the anchors' disagreement that is overlap, as a multiple of the slope from them to the band.
_OVERLAP_PER_SLOPE = 0.5
_CLASS_OVERLAP_PER_SLOPE = 2.0  # of the disagreement of the anchors and the band together
# The rest is noise only if the band retains enough of the anchors' agreement (as Cohen's kappa): none of it at the
# first value, and all at the second. Two Gaussians whose retention is higher are covered by the allowance above.
_PLATEAU_RETENTIONS = (0.70, 0.76)
_CLASS_PLATEAU_RETENTIONS = (0.8, 0.9)  # for a single class, where all classes together show no plateau
# The allowance is a worst case, so the rate may be this multiple of what it leaves, up to the anchors' disagreement.
_MAX_AMPLIFICATION = 2.2
_MAX_RATE_PER_CHANCE_RATE = 0.9  # at the disagreement of random labels, classes are no longer defined
_MAX_CLASS_RATE = 0.45  # of a class that is noisier than the rest; nearer one half it may be two inseparable classes
_CLASS_STANDARD_ERRORS = 2.0  # by which such a class must exceed the overall rate
_CLASS_PRIOR_ROWS = 30  # shrink the rate of a class toward the overall rate
_MIN_CONCENTRATION = 2.0  # of the Dirichlet prior on the wrong labels of a class, in rows
_MAX_CONCENTRATION_PER_CLASS = 1000
# Noise that grows toward the class boundaries is the slope that remains after the impurity of the neighborhoods and a
# tolerance. It is extrapolated to the last quantile, but is credible only up to a multiple of the anchors' noise. For
# that, the allowance for overlap shrinks over a range of retentions, as the tails of two Gaussians do.
_OVERLAP_PER_IMPURITY = 0.6
_BOUNDARY_TOLERANCE = 0.01
_MAX_BOUNDARY_SLOPE_PER_RATE = 4.5
_BOUNDARY_RETENTIONS = (0.78, 0.86)
_MIN_OVERLAP_PER_SLOPE = 0.25
_BOUNDARY_EXTRAPOLATION = 3.8
_MAX_BOUNDARY_RATE = 0.45
_N_CONFIDENCE_LEVELS = 65
_EPSILON = 1e-12


class Predictions(NamedTuple):
    """Leave-one-out predictions of the given labels of a uniform sample. Each array has shape (n_rows,)."""

    given: np.ndarray
    predicted: np.ndarray
    confidences: np.ndarray  # the probability of `predicted`
    impurities: np.ndarray  # the fraction of the row's neighborhood for which another class is predicted


@dataclass(frozen=True)
class NoiseModel:
    """The probability of a given label, if a class is true.

    With a probability that grows from 0 to `boundary_rate` as its confidence falls, a row gets a label that is
    plausible near it. Otherwise its label follows a transition matrix: a constant for each class, plus sparse pairs.
    """

    class_rates: np.ndarray  # (n_classes,) the probability that a row of the class gets another label
    background_rates: np.ndarray  # (n_classes,) the probability of each other label
    pair_codes: np.ndarray  # sorted int64 `true * n_classes + given`, ending with a sentinel
    pair_rates: np.ndarray  # added to the background rate
    boundary_rate: float
    confidence_levels: np.ndarray  # evenly spaced quantiles of the confidence, ascending
    has_plateau: bool  # false if even the anchors overlap, so that noise cannot be measured

    def compute_likelihoods(self, evidence: Evidence, given: np.ndarray, label_model: ClassModel) -> np.ndarray:
        """Return the (n_rows, n_candidates) probability of each row's label if the candidate is true; 1 without one.

        `label_model` predicts the *given* label.
        """
        n_classes = len(self.class_rates)
        candidates = evidence.candidates
        is_given = evidence.find_slots(given)
        codes = candidates.astype(np.int64) * n_classes + given[:, None]
        indices = np.searchsorted(self.pair_codes, codes)
        pair_rates = np.where(self.pair_codes[indices] == codes, self.pair_rates[indices], 0)
        likelihoods = np.where(
            is_given, 1 - self.class_rates[candidates], self.background_rates[candidates] + pair_rates
        )
        if self.boundary_rate:
            label_probabilities = evidence.compute_probabilities(label_model)
            _, confidences = evidence.select_best(label_probabilities)
            quantiles = np.interp(confidences, self.confidence_levels, np.linspace(1, 0, _N_CONFIDENCE_LEVELS))
            rates = np.minimum(self.boundary_rate * quantiles, _MAX_BOUNDARY_RATE)[:, None]
            given_probabilities = (label_probabilities * is_given).sum(axis=1, keepdims=True)
            plausibilities = given_probabilities / np.maximum(1 - label_probabilities, given_probabilities)
            likelihoods = (1 - rates) * likelihoods + rates * np.where(is_given, 0, plausibilities)
        likelihoods[given == n_classes] = 1
        return likelihoods


class _Band(NamedTuple):
    """Counts over a range of confidence quantiles, for each group of rows."""

    n_rows: np.ndarray
    n_errors: np.ndarray  # rows whose label is not the predicted one
    n_chance_errors: np.ndarray  # expected if the labels were shuffled

    @property
    def rate(self) -> np.ndarray:
        return self.n_errors / np.maximum(self.n_rows, 1)

    @property
    def chance_rate(self) -> np.ndarray:
        return np.maximum(self.n_chance_errors / np.maximum(self.n_rows, 1), _EPSILON)

    @property
    def kappa(self) -> np.ndarray:
        """The agreement of labels and predictions, from 0 by chance to 1."""
        return 1 - self.rate / self.chance_rate

    @property
    def variance(self) -> np.ndarray:
        """Of `rate`, with one more error and one more agreement, so that it is positive."""
        rate = (self.n_errors + 1) / (self.n_rows + 2)
        return rate * (1 - rate) / (self.n_rows + 1)


class _RankedRows:
    """Rows ranked by descending confidence within their `groups`."""

    def __init__(self, predictions: Predictions, frequencies: np.ndarray, groups: np.ndarray, n_groups: int) -> None:
        order = np.lexsort((-predictions.confidences, groups))
        sizes = np.bincount(groups, minlength=n_groups)
        self.quantiles = np.empty(len(order))
        self.quantiles[order] = (np.arange(len(order)) + 0.5 - (sizes.cumsum() - sizes)[groups[order]]) / sizes[
            groups[order]
        ]
        self._groups = groups
        self._n_groups = n_groups
        self._chance_errors = 1 - frequencies[predictions.predicted]

    def select_rows(self, start: float, stop: float) -> np.ndarray:
        return (start <= self.quantiles) & (self.quantiles < stop)

    def count_band(self, is_error: np.ndarray, start: float, stop: float) -> _Band:
        rows = self.select_rows(start, stop)
        groups = self._groups[rows]
        values = (None, is_error[rows], self._chance_errors[rows])
        return _Band(*(np.bincount(groups, weights, self._n_groups) for weights in values))


def estimate_noise(predictions: Predictions, frequencies: np.ndarray, is_informative: bool) -> NoiseModel:
    """Estimate the noise of labels with the (n_classes,) `frequencies`.

    Unless the predictions are informative, every class has MIN_NOISE_RATE.
    """
    n_classes = len(frequencies)
    is_error = predictions.given != predictions.predicted
    overall = _RankedRows(predictions, frequencies, np.zeros(len(is_error), np.int64), 1)
    by_class = _RankedRows(predictions, frequencies, predictions.predicted, n_classes)
    anchors = overall.count_band(is_error, 0, _ANCHOR_QUANTILE)
    band = overall.count_band(is_error, _ANCHOR_QUANTILE, _BAND_QUANTILE)
    plateau = float(_score_plateau(anchors, band, _PLATEAU_RETENTIONS)[0])
    class_rates = np.zeros(n_classes)
    overall_rate = 0.0
    boundary_rate = 0.0
    if is_informative:
        overall_rate = plateau * _estimate_overall_rate(anchors, band, frequencies)
        class_rates = _estimate_class_rates(predictions, by_class, overall_rate, plateau)
        boundary_rate = _estimate_boundary_rate(predictions, overall, anchors, band, plateau)
    has_plateau = bool(plateau > 0 or class_rates.max() > MIN_NOISE_RATE)
    class_rates = np.maximum(class_rates, MIN_NOISE_RATE)

    codes = predictions.predicted.astype(np.int64) * n_classes + predictions.given
    # A class that is noisier than the rest has no rows among the overall anchors.
    is_noisier = (class_rates > max(overall_rate, MIN_NOISE_RATE))[predictions.predicted]
    is_anchor = overall.select_rows(0, _ANCHOR_QUANTILE) | (
        is_noisier & by_class.select_rows(0, _CLASS_ANCHOR_QUANTILE)
    )
    concentration = _estimate_concentration(codes[is_error & is_anchor], n_classes)
    pair_codes, pair_counts = np.unique(codes[is_error & by_class.select_rows(0, _PAIR_QUANTILE)], return_counts=True)
    true_classes = pair_codes // n_classes
    rates_per_count = class_rates / (np.bincount(true_classes, pair_counts, n_classes) + concentration)
    return NoiseModel(
        class_rates=class_rates,
        background_rates=rates_per_count * concentration / (n_classes - 1),
        pair_codes=np.append(pair_codes, np.iinfo(np.int64).max),
        pair_rates=np.append(rates_per_count[true_classes] * pair_counts, 0),
        boundary_rate=boundary_rate,
        confidence_levels=np.quantile(predictions.confidences, np.linspace(0, 1, _N_CONFIDENCE_LEVELS)),
        has_plateau=has_plateau,
    )


def _score_plateau(anchors: _Band, band: _Band, retentions: tuple[float, float]) -> np.ndarray:
    """Return from 0 to 1 how clearly the agreement levels off, by the retention less one standard error."""
    standard_error = np.sqrt(anchors.variance + band.variance) / band.chance_rate
    return np.interp((band.kappa - standard_error) / np.maximum(anchors.kappa, _EPSILON), retentions, (0, 1))


def _estimate_overall_rate(anchors: _Band, band: _Band, frequencies: np.ndarray) -> float:
    pooled_rate = (anchors.n_errors + band.n_errors) / np.maximum(anchors.n_rows + band.n_rows, 1)
    anchor_rate = np.minimum(anchors.rate, pooled_rate)
    slope = np.maximum(band.rate - anchors.rate, 0)
    anchor_noise = anchor_rate - _OVERLAP_PER_SLOPE * slope - MIN_NOISE_RATE
    max_rate = _MAX_RATE_PER_CHANCE_RATE * (1 - frequencies @ frequencies)
    return float(np.minimum(anchor_rate, _MAX_AMPLIFICATION * anchor_noise).clip(0, max_rate)[0])


def _estimate_class_rates(
    predictions: Predictions, by_class: _RankedRows, overall_rate: float, overall_plateau: float
) -> np.ndarray:
    """A class may have less than `overall_rate`, but more only if its own disagreement levels off above that."""
    is_error = predictions.given != predictions.predicted
    confident = by_class.count_band(is_error, 0, _WIDE_BAND_QUANTILE)
    observed_rates = (confident.n_errors + _CLASS_PRIOR_ROWS * overall_rate) / (confident.n_rows + _CLASS_PRIOR_ROWS)
    # A label that is the majority nowhere may be a class that the features cannot separate from a larger one.
    has_region = confident.rate + np.sqrt(confident.variance) < 0.5
    is_identifiable_error = is_error & has_region[predictions.given]
    anchors = by_class.count_band(is_identifiable_error, 0, _CLASS_ANCHOR_QUANTILE)
    band = by_class.count_band(is_identifiable_error, _CLASS_ANCHOR_QUANTILE, _WIDE_BAND_QUANTILE)
    pooled = by_class.count_band(is_identifiable_error, 0, _WIDE_BAND_QUANTILE)
    unexplained_rates = pooled.rate - by_class.count_band(predictions.impurities, 0, _WIDE_BAND_QUANTILE).rate
    # A class has few rows, so its entire slope counts against the test, but only the significant part against the rate.
    slopes = np.maximum(band.rate - anchors.rate, 0)
    significant_slopes = np.maximum(slopes - np.sqrt(anchors.variance + band.variance), 0)
    margins = _CLASS_OVERLAP_PER_SLOPE * slopes + _CLASS_STANDARD_ERRORS * np.sqrt(pooled.variance)
    is_noisier = (unexplained_rates - margins > overall_rate) & (confident.rate < _MAX_CLASS_RATE)
    plateaus = np.maximum(_score_plateau(anchors, band, _CLASS_PLATEAU_RETENTIONS), overall_plateau)
    plateau_rates = is_noisier * plateaus * (unexplained_rates - significant_slopes)
    return np.minimum(observed_rates, np.maximum(plateau_rates, overall_rate))


def _estimate_concentration(error_codes: np.ndarray, n_classes: int) -> float:
    """Fit a symmetric Dirichlet prior to how often two errors of one class have the same label.

    The concentration is low where each class is mistaken for few others, and high under uniform noise.
    """
    max_concentration = _MAX_CONCENTRATION_PER_CLASS * n_classes
    pair_counts = np.unique(error_codes, return_counts=True)[1].astype(float)
    class_counts = np.bincount(error_codes // n_classes).astype(float)
    collision_rate = pair_counts @ (pair_counts - 1) / max(class_counts @ (class_counts - 1), 1)
    excess_rate = collision_rate - 1 / (n_classes - 1)
    if excess_rate <= 0:
        return max_concentration
    return float(np.clip((1 - collision_rate) / excess_rate, _MIN_CONCENTRATION, max_concentration))


def _estimate_boundary_rate(
    predictions: Predictions, overall: _RankedRows, anchors: _Band, band: _Band, plateau: float
) -> float:
    flatness = _score_plateau(anchors, band, _BOUNDARY_RETENTIONS)
    overlap_per_slope = _OVERLAP_PER_SLOPE + flatness * (_MIN_OVERLAP_PER_SLOPE - _OVERLAP_PER_SLOPE)
    anchor_noise = anchors.rate - overlap_per_slope * np.maximum(band.rate - anchors.rate, 0) - MIN_NOISE_RATE
    max_slope = _MAX_BOUNDARY_SLOPE_PER_RATE * plateau * np.maximum(anchor_noise, 0)

    wide_band = overall.count_band(predictions.given != predictions.predicted, _ANCHOR_QUANTILE, _WIDE_BAND_QUANTILE)
    anchor_impurity = overall.count_band(predictions.impurities, 0, _ANCHOR_QUANTILE).rate
    band_impurity = overall.count_band(predictions.impurities, _ANCHOR_QUANTILE, _WIDE_BAND_QUANTILE).rate
    overlap = _OVERLAP_PER_IMPURITY * np.maximum(band_impurity - anchor_impurity, 0)
    tolerance = np.maximum(np.sqrt(anchors.variance + wide_band.variance), _BOUNDARY_TOLERANCE)
    slope = (wide_band.rate - anchors.rate - overlap - tolerance).clip(0, max_slope)
    return _BOUNDARY_EXTRAPOLATION * float(slope[0])
