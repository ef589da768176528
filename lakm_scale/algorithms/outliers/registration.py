"""Build the `Method` and the `Objective` that the registry holds for an `OutlierStrategy`."""

import math
from functools import partial

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest
from lakm_scale.algorithms.method import (
    DEFAULT_METHOD_NAME,
    LabelingSummary,
    Method,
    Objective,
    OutlierSummary,
    Solution,
)
from lakm_scale.algorithms.outliers.labeling import write_labels_within_radius, write_trimmed_labels
from lakm_scale.algorithms.outliers.solver import estimate_solver_stages, solve_with_outliers
from lakm_scale.algorithms.outliers.strategy import OutlierStrategy
from lakm_scale.algorithms.outliers.trimming import TrimResult, get_outlier_weight, trim_outliers
from lakm_scale.algorithms.problem import FitProblem, ensure_sample
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.label_output import LabelOutput
from lakm_scale.execution.context import JobContext
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN
from lakm_scale.kernels.distances.pairwise import PairwiseDistances


def make_outlier_method(family: str, strategy: OutlierStrategy) -> Method:
    """Return the only method of `family`. It ignores predicted labels, and always writes labels."""
    return Method(
        family=family,
        name=DEFAULT_METHOD_NAME,
        validate=_validate_outlier_count,
        estimate_resources=lambda problem, compute_labels: estimate_solver_stages(problem),
        fit=partial(_fit_strategy, strategy),
        label_use="ignored",
        refines_by_default=True,
    )


def make_outlier_objective(family: str, strategy: OutlierStrategy) -> Objective:
    """Return the objective with which a model of `family` predicts, scores and transforms."""
    return Objective(
        family=family,
        metric_name="euclidean",
        metric=SQUARED_EUCLIDEAN,
        distance_factory=partial(PairwiseDistances, take_sqrt=True),
        compute_cost=partial(_compute_cost, strategy),
        write_labels=_write_labels,
    )


def _validate_outlier_count(problem: FitProblem) -> None:
    """Reject an `n_outliers` that leaves no rows. The total of weighted rows is unknown until the fit reads them."""
    dataset = problem.dataset
    if not dataset.is_weighted and dataset.group_weights.any():
        get_outlier_weight(problem.config.n_outliers, dataset)


def _fit_strategy(strategy: OutlierStrategy, problem: FitProblem, output: LabelOutput | None) -> Solution:
    if output is None:
        raise ValueError(f"{strategy.name} requires a label output, got output=None.")
    outlier_weight = get_outlier_weight(problem.config.n_outliers, problem.dataset)  # may raise, so before any read
    problem = ensure_sample(problem)
    centers, trim, seeding_threshold = solve_with_outliers(problem, strategy, outlier_weight)
    label_writer = output.create_writer()
    counts = write_trimmed_labels(problem.context, trim, label_writer)
    output.select_writer(label_writer)
    radius = math.sqrt(trim.threshold)
    details, notes = strategy.describe_seeding(problem.config, seeding_threshold, radius)
    return Solution(
        centers=centers,
        alpha=None,
        initialization_name=strategy.name,
        labeling=LabelingSummary(_get_reported_cost(strategy, trim), counts.cluster_sizes, None),
        candidates=problem.recorder.get_candidates(),
        sample=problem.sample,
        outliers=OutlierSummary(
            inertia=trim.cost, radius=radius, row_count=counts.outlier_count, details=details, notes=notes
        ),
    )


def _get_reported_cost(strategy: OutlierStrategy, trim: TrimResult) -> float:
    return strategy.to_reported_cost(trim.get_value(strategy.objective_type()))


def _compute_cost(
    strategy: OutlierStrategy, context: JobContext, dataset: Dataset, centers: np.ndarray, n_outliers: int | float
) -> float:
    trim, _ = trim_outliers(context, dataset, centers, n_outliers)
    return _get_reported_cost(strategy, trim)


def _write_labels(
    context: JobContext, dataset: Dataset, centers: np.ndarray, request: AssignmentRequest, radius: float
) -> np.ndarray:
    assert request.label_writer is not None
    return write_labels_within_radius(context, dataset, centers, radius, request.label_writer).cluster_sizes
