"""The interface between the pipeline and the algorithms: `Method`, `Objective` and what they return."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from lakm_scale.algorithms.budget import SearchBudget
from lakm_scale.algorithms.common.assignment import AssignmentRequest
from lakm_scale.algorithms.common.candidates import CandidateCost
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.distance_matrix import DistanceFactory
from lakm_scale.dataset.label_output import LabelOutput
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.distances.metrics import Metric

# A family is the set of methods and objectives of one estimator.
KMEANS = "kmeans"
KMEDIAN = "kmedian"
THRESHOLDED_KMEANS = "thresholded-kmeans"
KCENTER = "kcenter"

DEFAULT_METHOD_NAME = "auto"


class CenterEstimate(NamedTuple):
    """The result of a paper's method."""

    centers: np.ndarray  # (n_groups, n_features) float64; the row of a predicted cluster without rows is arbitrary
    alpha: float | None = None  # the selected error rate


class SearchOutcome(NamedTuple):
    """The centers that a search found, before the assignment passes."""

    initialization_name: str
    centers: np.ndarray  # (n_clusters, n_features) float64
    alpha: float | None  # the selected error rate, whichever initialization won


class LabelingSummary(NamedTuple):
    """The statistics of the pass that labeled every row."""

    cost: float
    sizes: np.ndarray  # (n_clusters,) rows of each final cluster
    # (n_groups + 1,) rows that left each predicted cluster; the last entry is for rows without a prediction
    changed_counts: np.ndarray | None = None
    recall: float | None = None  # the measured fraction of exact labels; None if the search was exact


class OutlierSummary(NamedTuple):
    """The rows that a fit excluded from its cost."""

    inertia: float  # the sum of squared distances of the other rows
    radius: float  # the largest distance among the other rows
    row_count: int
    details: dict[str, Any]  # the method's own entries of `report["outliers"]`
    notes: tuple[str, ...] = ()  # for `report["notes"]`


@dataclass(frozen=True, kw_only=True, eq=False)
class Solution:
    """The result of `Method.fit`. Costs are in the units that users see.

    Attributes
    ----------
    centers : float64 array of shape (n_clusters, n_features)
    alpha : float or None
        The selected error rate of the predictions.
    initialization_name : str
        The origin of the centers.
    labeling : LabelingSummary or None
        None if no labels were written.
    candidates : tuple of CandidateCost
    sample : StratifiedSample or None
        None if the fit drew none.
    init : float64 array of shape (n_clusters, n_features), optional
        `FitConfig.init` as the fit used it: projected, and with centers for new classes.
    outliers : OutlierSummary, optional
    size_details : dict, optional
        The entries of `report["sizes"]`, after a refresh or a fit under limits.
    """

    centers: np.ndarray
    alpha: float | None
    initialization_name: str
    labeling: LabelingSummary | None
    candidates: tuple[CandidateCost, ...]
    sample: StratifiedSample | None
    init: np.ndarray | None = None
    outliers: OutlierSummary | None = None
    size_details: dict[str, int] | None = None


class WindowRule(NamedTuple):
    """How a method selects the window of values that determines one coordinate of a center."""

    alpha_factor: float  # the trimmed fraction is alpha times this
    # The coordinate is the window's "mean" or "median", or the window is the "shortest" one of its weight.
    selection: Literal["mean", "median", "shortest"]


@dataclass(frozen=True, kw_only=True)
class Method:
    """One clustering algorithm, as `registry.register_method` takes it.

    Attributes
    ----------
    family, name : str
        The estimator that offers it, and its value of the parameter `method`.
    validate : callable (problem)
        Raises `InputError` for parameters that the algorithm does not accept. It reads no row.
    estimate_resources : callable (problem, compute_labels)
        Yields the stages of `fit` in order. It reads no row.
    fit : callable (problem, output)
        Finds the centers, and writes each row's label to `output` unless that is None.
    label_use : {"required", "optional", "ignored"}
        Its use of predicted labels.
    refines_by_default : bool
        The meaning of `refine="auto"`.
    budget : SearchBudget
        The limits for its `FitConfig`.
    get_window_rule : callable (eps, cluster_size), optional
        For plots of a method that retains a window of each feature's values. `cluster_size` is a row count.
    """

    family: str
    name: str
    validate: Callable[[FitProblem], object]
    estimate_resources: Callable[[FitProblem, bool], Iterator[ResourceEstimate]]
    fit: Callable[[FitProblem, LabelOutput | None], Solution]
    label_use: Literal["required", "optional", "ignored"]
    refines_by_default: bool = False
    budget: SearchBudget = field(default_factory=SearchBudget)
    get_window_rule: Callable[[float | None, int], WindowRule] | None = None


@dataclass(frozen=True, kw_only=True)
class Objective:
    """A family's cost function under one metric: all that is needed to apply fitted centers to new rows.

    Attributes
    ----------
    family, metric_name : str
        The estimator that offers it, and its value of the parameter `metric`.
    metric, is_spherical
        The fields of `FitConfig`.
    distance_factory : DistanceFactory
        Computes the distances of `transform`.
    compute_cost : callable (context, dataset, centers, n_outliers)
        Returns the cost of `dataset` in the units that users see.
    write_labels : callable (context, dataset, centers, request, radius)
        Writes each row's label to `request.label_writer`, and returns the (n_clusters,) cluster sizes. In a family
        with outliers, a row farther than `radius` from every center is one.
    """

    family: str
    metric_name: str
    metric: Metric
    is_spherical: bool = False
    distance_factory: DistanceFactory
    compute_cost: Callable[[JobContext, Dataset, np.ndarray, int | float], float]
    write_labels: Callable[[JobContext, Dataset, np.ndarray, AssignmentRequest, float], np.ndarray]
