"""Build the `Method` and the `Objective` of a learning-augmented algorithm from the parts that are its own.

All these methods run the same stages: complete `init`, draw the sample, find centers, refine them, and label every
row. `_fit` runs the stages and `_estimate_resources` plans them, so the two are kept next to each other.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lakm_scale.algorithms.budget import SearchBudget
from lakm_scale.algorithms.common.assignment import AssignmentRequest, assign_dataset
from lakm_scale.algorithms.common.init_classes import complete_init, find_present_classes, restrict_problem
from lakm_scale.algorithms.method import (
    DEFAULT_METHOD_NAME,
    CenterEstimate,
    LabelingSummary,
    Method,
    Objective,
    SearchOutcome,
    Solution,
    WindowRule,
)
from lakm_scale.algorithms.problem import FitProblem, ensure_sample
from lakm_scale.algorithms.refinement import passes
from lakm_scale.algorithms.refinement.center_count import adjust_center_count, needs_seeded_centers
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.distance_matrix import DistanceFactory
from lakm_scale.dataset.group_counts import needs_group_counts
from lakm_scale.dataset.label_output import LabelOutput
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.accumulators.sums import SumAccumulator
from lakm_scale.kernels.distances.metrics import Metric

COSINE_COST_SCALE = 0.5  # between unit vectors, 1 - cosine is half the squared distance

type StageEstimator = Callable[[FitProblem], Iterable[ResourceEstimate]]


def _estimate_no_stages(_problem: FitProblem) -> Iterable[ResourceEstimate]:
    return ()


def _plan_sum_accumulator(_problem: FitProblem) -> Callable[[np.ndarray], Accumulator]:
    return SumAccumulator


def _accept_parameters(_problem: FitProblem) -> None:
    """The `validate` of a method that has no limits of its own."""


@dataclass(frozen=True, kw_only=True)
class Refiner:
    """How a family lowers the cost of given centers.

    Attributes
    ----------
    family : str
    refine_centers : callable (problem, centers)
        Returns improved (n_clusters, n_features) centers without a full pass.
    make_pass_steps : callable (problem, centers)
        Returns what the assignment passes accumulate, and how they improve the centers.
    estimate_resources : callable (problem)
        Returns the stages of `refine_centers` that read the dataset.
    plan_accumulator : callable (problem)
        Returns an accumulator factory whose totals are as large as those of `make_pass_steps`. It reads no row.
    """

    family: str
    refine_centers: Callable[[FitProblem, np.ndarray], np.ndarray]
    make_pass_steps: Callable[[FitProblem, np.ndarray], passes.PassSteps]
    estimate_resources: StageEstimator = _estimate_no_stages
    plan_accumulator: Callable[[FitProblem], Callable[[np.ndarray], Accumulator]] = _plan_sum_accumulator


@dataclass(frozen=True, kw_only=True)
class _Stages:
    """The parts in which the methods differ."""

    refiner: Refiner
    # Also returns the problem, with the sample if it drew one.
    find_centers: Callable[[FitProblem], tuple[FitProblem, SearchOutcome]]
    estimate_stages: StageEstimator = _estimate_no_stages
    uses_sample: bool = True
    relocates_centers: bool = False  # whether refinement passes may move a center to another cluster


def make_estimator_method(
    refiner: Refiner,
    name: str,
    *,
    estimate_centers: Callable[[FitProblem], CenterEstimate],
    estimate_stages: StageEstimator,
    validate: Callable[[FitProblem], object] = _accept_parameters,
    get_window_rule: Callable[[float | None, int], WindowRule] | None = None,
    uses_sample: bool = True,
) -> Method:
    """Build a method that estimates one center for each predicted cluster, as the papers' algorithms do.

    Parameters
    ----------
    refiner : Refiner
        That of the method's family.
    name, validate, get_window_rule
        The fields of `Method`.
    estimate_centers : callable (problem)
        The algorithm.
    estimate_stages : callable (problem)
        Returns the stages in which `estimate_centers` reads the dataset.
    uses_sample : bool
        Whether `estimate_centers` needs `problem.sample`.
    """

    def find_centers(problem: FitProblem) -> tuple[FitProblem, SearchOutcome]:
        estimate = estimate_centers(problem)
        centers = adjust_center_count(problem, estimate.centers)
        if problem.config.refine:
            problem = ensure_sample(problem)
            with problem.context.profile_phase("refine"):
                centers = refiner.refine_centers(problem, centers)
        return problem, SearchOutcome(name, centers, estimate.alpha)

    stages = _Stages(
        refiner=refiner, find_centers=find_centers, estimate_stages=estimate_stages, uses_sample=uses_sample
    )
    return Method(
        family=refiner.family,
        name=name,
        validate=validate,
        estimate_resources=partial(_estimate_resources, stages),
        fit=partial(_fit, stages),
        label_use="required",
        get_window_rule=get_window_rule,
    )


def make_search_method(
    refiner: Refiner, *, search_centers: Callable[[FitProblem], SearchOutcome], budget: SearchBudget | None = None
) -> Method:
    """Build a family's default method, which searches the sample with or without predictions.

    Parameters
    ----------
    refiner : Refiner
        That of the method's family.
    search_centers : callable (problem)
        Returns `n_clusters` centers, already refined if `problem.config.refine`.
    budget : SearchBudget, optional
    """
    stages = _Stages(
        refiner=refiner, find_centers=lambda problem: (problem, search_centers(problem)), relocates_centers=True
    )
    return Method(
        family=refiner.family,
        name=DEFAULT_METHOD_NAME,
        validate=_accept_parameters,
        estimate_resources=partial(_estimate_resources, stages),
        fit=partial(_fit, stages),
        label_use="optional",
        refines_by_default=True,
        budget=budget or SearchBudget(),
    )


def make_objective(
    family: str,
    metric_name: str,
    metric: Metric,
    distance_factory: DistanceFactory,
    make_accumulator: Callable[[np.ndarray], Accumulator] = SumAccumulator,
    is_spherical: bool = False,
) -> Objective:
    """Build an objective that sums the costs of all rows.

    `make_accumulator(centers)` must total the cost under `metric`. The other parameters are fields of `Objective`.
    """

    def compute_cost(context: JobContext, dataset: Dataset, centers: np.ndarray, _n_outliers: int | float) -> float:
        request = AssignmentRequest(metric=metric, make_accumulator=make_accumulator)
        return get_cost_scale(is_spherical) * assign_dataset(context, dataset, centers, request).totals.cost

    def write_labels(
        context: JobContext, dataset: Dataset, centers: np.ndarray, request: AssignmentRequest, _radius: float
    ) -> np.ndarray:
        return assign_dataset(context, dataset, centers, request._replace(metric=metric)).sizes

    return Objective(
        family=family,
        metric_name=metric_name,
        metric=metric,
        is_spherical=is_spherical,
        distance_factory=distance_factory,
        compute_cost=compute_cost,
        write_labels=write_labels,
    )


def get_cost_scale(is_spherical: bool) -> float:
    """Return the factor from the cost that the kernels compute to the cost that users see."""
    return COSINE_COST_SCALE if is_spherical else 1.0


def _needs_sample_first(stages: _Stages, problem: FitProblem) -> bool:
    """Return whether the sample is needed before refinement, which always needs it."""
    init = problem.config.init
    has_new_classes = init is not None and bool(np.isnan(init).any())
    return stages.uses_sample or has_new_classes or needs_seeded_centers(problem)


def _fit(stages: _Stages, problem: FitProblem, output: LabelOutput | None) -> Solution:
    config = problem.config
    may_lack_classes = config.refine and config.keeps_absent_classes and not problem.dataset.group_weights[:-1].all()
    if may_lack_classes or _needs_sample_first(stages, problem):
        problem = ensure_sample(problem)
    problem = complete_init(problem)
    init = problem.config.init

    is_present = find_present_classes(problem) if may_lack_classes else np.ones(problem.n_clusters, bool)
    if is_present.all():
        problem, outcome = stages.find_centers(problem)
        centers = outcome.centers
    else:
        assert init is not None
        _, outcome = stages.find_centers(restrict_problem(problem, is_present))
        centers = init.copy()
        centers[is_present] = outcome.centers

    name = outcome.initialization_name
    cost_scale = get_cost_scale(config.is_spherical)
    labeling = None
    if output is not None:
        relocates = config.refine and stages.relocates_centers and bool(is_present.all())
        steps = stages.refiner.make_pass_steps(problem, centers)
        centers, result = passes.assign_and_refine(problem, centers, output, name, config.refine, relocates, *steps)
        labeling = LabelingSummary(cost_scale * result.totals.cost, result.sizes, result.changed_counts, result.recall)
        if centers is init:
            name = passes.INIT_NAME
    return Solution(
        centers=centers,
        alpha=outcome.alpha,
        initialization_name=name,
        labeling=labeling,
        candidates=problem.recorder.get_candidates(cost_scale),
        sample=problem.drawn_sample,
        init=init,
    )


def _estimate_resources(stages: _Stages, problem: FitProblem, compute_labels: bool) -> Iterator[ResourceEstimate]:
    """Yield lazily: the caller reserves the memory that a stage retains before the next stage is estimated."""
    dataset = problem.dataset
    refine = problem.config.refine
    if refine or _needs_sample_first(stages, problem):
        yield problem.estimate_sample_resources()
    method_stages = list(stages.estimate_stages(problem))
    yield from method_stages
    if refine:
        yield from stages.refiner.estimate_resources(problem)
    if compute_labels:
        make_accumulator = stages.refiner.plan_accumulator(problem)
        yield passes.estimate_assignment_resources(problem, refine and stages.relocates_centers, make_accumulator)
    else:
        yield from estimate_verification(dataset, method_stages)


def estimate_verification(dataset: Dataset, stages: Iterable[ResourceEstimate]) -> Iterator[ResourceEstimate]:
    """Yield the pass that verifies the checksums of a store, unless a fit of `stages` has a full pass, which does."""
    has_full_pass = needs_group_counts(dataset) or any(stage.passes for stage in stages)
    if not has_full_pass and dataset.scan_options is not None and dataset.scan_options.verify_checksums:
        yield dataset.estimate_pass("verify")
