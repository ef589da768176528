"""The k-means cost under each metric, and the refinement that all k-means methods use to lower it."""

from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import COSINE_COST_SCALE, Refiner, make_objective
from lakm_scale.algorithms.method import KMEANS
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement import passes
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN
from lakm_scale.kernels.distances.pairwise import PairwiseDistances


def _refine_centers(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    return passes.refine_on_larger_sample(problem, passes.refine_on_sample(problem, centers))


KMEANS_REFINER = Refiner(
    family=KMEANS,
    refine_centers=_refine_centers,
    make_pass_steps=lambda _problem, _centers: passes.PassSteps(),
    estimate_resources=passes.estimate_larger_sample_resources,
)
EUCLIDEAN_OBJECTIVE = make_objective(KMEANS, "euclidean", SQUARED_EUCLIDEAN, partial(PairwiseDistances, take_sqrt=True))
COSINE_OBJECTIVE = make_objective(
    KMEANS, "cosine", SQUARED_EUCLIDEAN, partial(PairwiseDistances, factor=COSINE_COST_SCALE), is_spherical=True
)
