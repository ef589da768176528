"""Measure the mean and the variance of each feature in one pass, and derive a `Preprocessing` from them."""

import copy
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import FLOAT64_BYTES, Block
from lakm_scale.dataset.passes import run_pass
from lakm_scale.dataset.preprocessing import Preprocessing
from lakm_scale.errors import InputError
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights
from lakm_scale.kernels.statistics.moments import add_shifted_moments
from lakm_scale.limits import make_overflow_error

_PHASE_NAME = "statistics"
# A feature is constant if its standard deviation is at most this fraction of its mean: a few float64 rounding errors.
_CONSTANT_RTOL = 8 * np.finfo(np.float64).eps


class FeatureMoments(NamedTuple):
    """The moments of the finite values of some rows. The arrays are float64, of shape (n_features,)."""

    weights: np.ndarray
    means: np.ndarray  # 0 where the weight is 0
    squared_deviations: np.ndarray  # the weighted sum, around `means`
    row_weight: float  # of all the rows, finite or not

    def merge(self, other: FeatureMoments) -> FeatureMoments:
        """Combine by the pairwise update of Chan, Golub and LeVeque, which is accurate for data far from zero."""
        weights = self.weights + other.weights
        fractions = _divide_by_weights(other.weights, weights)
        with np.errstate(over="ignore", invalid="ignore"):  # `compute_preprocessing` reports overflow
            differences = other.means - self.means
            between = self.weights * fractions * differences * differences
            squared_deviations = self.squared_deviations + other.squared_deviations + between
            means = self.means + fractions * differences
        return FeatureMoments(weights, means, squared_deviations, self.row_weight + other.row_weight)


register_record_types({"feature_moments": FeatureMoments})


def compute_preprocessing(context: JobContext, dataset: Dataset, standardizes: bool, imputes: bool) -> Preprocessing:
    """Run one pass over `dataset`, whose rows must be neither preprocessed nor normalized.

    With `imputes`, every finite value counts, and the variance is that of the imputed rows, as when scikit-learn's
    `StandardScaler` follows its `SimpleImputer`. Otherwise `dataset` skips or refuses rows that are not finite.
    """
    if imputes:
        assert dataset.scan_options is not None
        dataset = copy.replace(dataset, scan_options=copy.replace(dataset.scan_options, check_finite=False))
    measure = partial(_measure_partition, dataset.n_features)
    with context.profile_phase(_PHASE_NAME):
        moments = run_pass(
            context, dataset, Reduction(measure, FeatureMoments.merge, state_bytes=_get_state_bytes(dataset))
        )
    if not np.isfinite(moments.squared_deviations).all():
        raise make_overflow_error(dataset.name)
    if imputes and moments.row_weight and not moments.weights.any():
        raise InputError(f"{dataset.name} has no finite value, so there is no mean to impute. Check its columns.")
    factors = (moments.weights > 0).astype(np.float64)
    if standardizes and moments.row_weight:
        deviations = np.sqrt(moments.squared_deviations / moments.row_weight)
        is_varying = deviations > _CONSTANT_RTOL * np.abs(moments.means)
        factors[is_varying] = 1 / deviations[is_varying]
    return Preprocessing(moments.means, factors, standardizes)


def estimate_preprocessing_resources(dataset: Dataset) -> ResourceEstimate:
    """Estimate the resources of `compute_preprocessing`."""
    return dataset.estimate_pass(_PHASE_NAME, _get_state_bytes(dataset))


def _get_state_bytes(dataset: Dataset) -> int:
    return len(FeatureMoments._fields) * FLOAT64_BYTES * dataset.n_features


def _measure_partition(n_features: int, blocks: BlockIterator) -> FeatureMoments:
    moments = FeatureMoments(np.zeros(n_features), np.zeros(n_features), np.zeros(n_features), 0.0)
    for block in blocks:
        moments = moments.merge(_measure_block(block))
    return moments


def _measure_block(block: Block) -> FeatureMoments:
    """Traverse the block twice: the second time around the means of the first, so that the squares do not cancel."""
    points = as_kernel_input(block.points)
    means = np.zeros(points.shape[1])
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(2):
            weights, sums, squares = np.zeros((3, points.shape[1]))
            add_shifted_moments(points, as_kernel_weights(block.weights), means, weights, sums, squares)
            corrections = _divide_by_weights(sums, weights)
            means = means + corrections
        squared_deviations = np.maximum(squares - sums * corrections, 0)
    row_weight = len(points) if block.weights is None else block.weights.sum()
    return FeatureMoments(weights, means, squared_deviations, float(row_weight))


def _divide_by_weights(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.divide(values, weights, out=np.zeros_like(values), where=weights > 0)
