"""The likelihood of noisy labels under a log-linear model of the true class."""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, inlined_kernel, kernel

_MIN_LOGIT = -60.0  # below the row's maximum; keeps every probability positive and normal


class LikelihoodTerms(NamedTuple):
    log_likelihood: float
    gradient: np.ndarray  # (n_predictors,)
    information: np.ndarray  # (n_predictors, n_predictors): the sum of the outer products of the rows' gradients


def compute_softmax(predictors: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the (n_rows, n_candidates) float64 softmax of `predictors @ weights + offsets`.

    `predictors` is (n_rows, n_candidates, n_predictors) float32, and `offsets` is (n_rows, n_candidates) float32.
    """
    probabilities = np.empty(offsets.shape)
    _compute_softmax(*map(as_kernel_input, (predictors, offsets, weights)), probabilities)
    return probabilities


def sum_likelihood_terms(
    predictors: np.ndarray, offsets: np.ndarray, weights: np.ndarray, likelihoods: np.ndarray
) -> LikelihoodTerms:
    """Sum over the rows the logarithm of `compute_softmax(...) @ likelihoods`, and its derivatives by `weights`.

    `likelihoods` is (n_rows, n_candidates) float64: the probability of the given label if the candidate is true.
    """
    gradient = np.zeros(len(weights))
    information = np.zeros((len(weights), len(weights)))
    arguments = map(as_kernel_input, (predictors, offsets, weights, likelihoods))
    return LikelihoodTerms(_sum_likelihood_terms(*arguments, gradient, information), gradient, information)


@inlined_kernel
def _compute_row_softmax(
    predictors: np.ndarray, offsets: np.ndarray, weights: np.ndarray, row: int, probabilities: np.ndarray
) -> None:
    max_logit = -np.inf
    for slot in range(len(probabilities)):
        logit = np.float64(offsets[row, slot])
        for index in range(len(weights)):
            logit += predictors[row, slot, index] * weights[index]
        probabilities[slot] = logit
        max_logit = max(max_logit, logit)
    total = 0.0
    for slot in range(len(probabilities)):
        is_used = offsets[row, slot] > -np.inf
        probabilities[slot] = np.exp(max(probabilities[slot] - max_logit, _MIN_LOGIT)) if is_used else 0.0
        total += probabilities[slot]
    scale = 1 / total
    for slot in range(len(probabilities)):
        probabilities[slot] *= scale


@kernel
def _compute_softmax(
    predictors: np.ndarray, offsets: np.ndarray, weights: np.ndarray, probabilities: np.ndarray
) -> None:
    for row in range(len(offsets)):
        _compute_row_softmax(predictors, offsets, weights, row, probabilities[row])


@kernel
def _sum_likelihood_terms(
    predictors: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    likelihoods: np.ndarray,
    gradient: np.ndarray,
    information: np.ndarray,
) -> float:
    probabilities = np.empty(offsets.shape[1])
    row_gradient = np.empty(len(weights))
    log_likelihood = 0.0
    for row in range(len(offsets)):
        _compute_row_softmax(predictors, offsets, weights, row, probabilities)
        marginal = 0.0
        for slot in range(len(probabilities)):
            marginal += probabilities[slot] * likelihoods[row, slot]
        log_likelihood += np.log(marginal)
        scale = 1 / marginal
        row_gradient[:] = 0
        for slot in range(len(probabilities)):
            residual = probabilities[slot] * (likelihoods[row, slot] * scale - 1)
            for index in range(len(weights)):
                row_gradient[index] += residual * predictors[row, slot, index]
        for index in range(len(weights)):
            gradient[index] += row_gradient[index]
            for other in range(len(weights)):
                information[index, other] += row_gradient[index] * row_gradient[other]
    return log_likelihood
