"""Fast-Filtering with a proven ratio: Algorithm 4 of "New Algorithms for the Learning-Augmented k-means Problem".

It draws more candidates than `fast_filtering`, and retains fewer rows around the pivot: the fraction
1 - (2 + eps) * alpha of Lemma 12.
"""

from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.model_selection import select_best_alpha
from lakm_scale.algorithms.kmeans.fast_filtering import (
    DEFAULT_EPS,
    FAILURE_ODDS,
    MAX_CANDIDATES,
    compute_trimmed_means,
    estimate_stages,
    make_sample_estimator,
    select_pivots,
)
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate
from lakm_scale.algorithms.problem import FitProblem

NAME = "fast-filtering-guaranteed"


def get_alpha_grid(problem: FitProblem) -> np.ndarray:
    """Return the values of alpha to try. Raises `InputError` if the largest would trim all of a cluster."""
    return resolve_alpha_grid(problem, NAME, max(_get_trim_factors(problem)))


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    sample = problem.sample
    alphas = get_alpha_grid(problem)
    score_trim_factor, mean_trim_factor = _get_trim_factors(problem)
    trimmed_fractions = mean_trim_factor * alphas
    sufficient_count = 2 * np.log(FAILURE_ODDS * problem.dataset.n_groups) / (1 - 2 * alphas[-1])
    n_candidates = problem.config.n_candidates or min(MAX_CANDIDATES, int(np.ceil(sufficient_count)))
    with problem.context.profile_phase(NAME):
        pivot_rows = select_pivots(problem, sample, n_candidates, score_trim_factor * alphas)
        get_centers = make_sample_estimator(problem, sample, pivot_rows, trimmed_fractions)
        best_index = select_best_alpha(problem, NAME, alphas, get_centers)
        pivots = sample.points[pivot_rows[best_index]]
        centers = compute_trimmed_means(problem, problem.dataset, pivots, trimmed_fractions[best_index])
    return CenterEstimate(centers, float(alphas[best_index]))


def _get_trim_factors(problem: FitProblem) -> tuple[float, float]:
    """Return the multiples of alpha that are trimmed from a candidate's score and from the mean."""
    eps = problem.config.eps or DEFAULT_EPS
    return 1 + 3 * eps, 2 + eps


METHOD = make_estimator_method(
    KMEANS_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=partial(estimate_stages, NAME),
    validate=get_alpha_grid,
)
