"""The baseline: each center is the plain mean of its predicted cluster. It takes one pass and no sample."""

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.label_means import compute_label_means
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.method import CenterEstimate
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.group_sums import estimate_group_sum_resources
from lakm_scale.execution.resources import ResourceEstimate

NAME = "mean"


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    with problem.context.profile_phase(NAME):
        return CenterEstimate(compute_label_means(problem, problem.dataset))


def estimate_stages(problem: FitProblem) -> list[ResourceEstimate]:
    return [estimate_group_sum_resources(problem.dataset, NAME)]


METHOD = make_estimator_method(
    KMEANS_REFINER, NAME, estimate_centers=estimate_centers, estimate_stages=estimate_stages, uses_sample=False
)
