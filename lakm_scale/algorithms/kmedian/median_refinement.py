"""Refinement of k-median centers: Lloyd steps on the sample, then a step or a relocation after each pass."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lakm_scale.algorithms.augmented import Refiner
from lakm_scale.algorithms.common.top_cost_rows import TopCostRows
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows, sum_by_cluster
from lakm_scale.algorithms.kmedian.medians import run_median_lloyd_steps, uses_coordinate_medians
from lakm_scale.algorithms.kmedian.relocation import relocate_centers
from lakm_scale.algorithms.method import KMEDIAN
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.passes import PassSteps
from lakm_scale.kernels.accumulators.median_step import MedianStepAccumulator
from lakm_scale.kernels.accumulators.sums import ClusterSums
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldAccumulator, WeiszfeldSums
from lakm_scale.kernels.distances.metrics import Metric

SAMPLE_TOL_DIVISOR = 4  # steps on the sample continue to a relative gain of tol / this, so that a pass gains under tol
_SAMPLING_ERROR_MARGIN = 8  # passes compute steps unless tol exceeds the sample's relative excess cost by this factor
_BULK_QUANTILE = 0.9  # a quantile that up to 10% of outliers do not affect
_OUTLIER_FACTOR = 4  # a value above this multiple of that quantile is an outlier
_STEP_SIZE_FACTOR = 2  # the standard error of a median of m values is about this * mean deviation / sqrt(m)
_MAX_BYTE_STEP = 255  # the range of 8-bit values


def refine_on_sample(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    """Run Lloyd steps on the sample until they converge. On a large sample, most of them run on a prefix."""
    budget = problem.budget.medians
    sample = problem.sample
    visit_budget = problem.get_row_visit_budget(problem.budget.work.sample_stage_fraction)
    is_expensive = visit_budget < budget.min_full_sample_steps * len(sample)
    prefixes = [sample]
    if is_expensive and len(sample) > budget.min_rows_per_center_for_prefix * len(centers):
        prefixes.insert(0, sample.take_prefix(len(sample) // budget.prefix_divisor))
    min_relative_gain = problem.config.tol / SAMPLE_TOL_DIVISOR
    for prefix in prefixes:
        rows = WeightedRows.from_sample(prefix)
        centers = run_median_lloyd_steps(problem, rows, centers, visit_budget // len(prefix), min_relative_gain).centers
    return centers


def estimate_outlier_thresholds(values: np.ndarray) -> np.ndarray:
    """Return the level above which non-negative `values` are outliers, along the first axis."""
    return _OUTLIER_FACTOR * np.quantile(values, _BULK_QUANTILE, axis=0)


def make_cost_accumulator(metric: Metric, centers: np.ndarray) -> MedianStepAccumulator:
    """Return an accumulator of the cost and the cluster weights only."""
    return MedianStepAccumulator(metric, None, centers)


class MedianRefiner:
    """Improves medians from the totals of each pass.

    Exact coordinate-wise medians would require a histogram for each cluster and feature. Instead, a pass computes the
    exact gain of moving each coordinate up or down by about its sampling error. Medians of m rows cost about 1 / m
    more than exact medians; where that is far below `tol`, a pass computes no step.

    Parameters
    ----------
    problem : FitProblem
    centers : (n_clusters, n_features) float64 array
        The centers of the first pass.
    """

    def __init__(self, problem: FitProblem, centers: np.ndarray) -> None:
        sample = problem.sample
        needs_steps = _needs_pass_steps(problem, len(sample), sample.is_complete)
        self._step_sizes: np.ndarray | None = None
        self.make_accumulator: Callable[[np.ndarray], Any]
        if not needs_steps:
            self.make_accumulator = partial(make_cost_accumulator, problem.metric)
        elif uses_coordinate_medians(problem):
            self._step_sizes = _estimate_step_sizes(problem, centers)
            self.make_accumulator = partial(MedianStepAccumulator, problem.metric, self._step_sizes)
        else:
            self.make_accumulator = WeiszfeldAccumulator

    def improve_centers(
        self, problem: FitProblem, centers: np.ndarray, totals: Any, top_cost_rows: TopCostRows | None
    ) -> tuple[np.ndarray, float]:
        """Return the centers after a step or a relocation, whichever gains more, and that gain."""
        if isinstance(totals, WeiszfeldSums):
            stepped_centers, step_gain = totals.compute_step()
        else:
            stepped_centers, step_gain = self._apply_coordinate_step(problem, centers, totals)
        if top_cost_rows is not None:
            is_subsampled = np.zeros(len(top_cost_rows.row_numbers), bool)
            relocated_centers, relocation_gain = relocate_centers(
                problem, centers, totals.total_weights, top_cost_rows, problem.sample.row_numbers, is_subsampled
            )
            if relocation_gain > step_gain:
                return relocated_centers, relocation_gain
        return stepped_centers, step_gain

    def _apply_coordinate_step(
        self, problem: FitProblem, centers: np.ndarray, totals: ClusterSums
    ) -> tuple[np.ndarray, float]:
        step_sizes = self._step_sizes
        if step_sizes is None:
            return centers, 0.0
        gains = (2 * totals.sums - (totals.total_weights[:, None] * step_sizes)[:, None]).clip(0)
        upward_gains, downward_gains = gains.swapaxes(0, 1)
        displacements = np.sign(upward_gains - downward_gains) * step_sizes
        is_stationary = displacements == 0
        # In place, since `make_accumulator` refers to this array.
        step_sizes[is_stationary] = _round_step_sizes(problem, step_sizes[is_stationary] / 2)
        return centers + displacements, float(gains.sum())


def _estimate_step_sizes(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    """Return the approximate standard error of each coordinate's sample median."""
    budget = problem.budget.medians
    sample = problem.sample
    prefix = sample.take_prefix(max(budget.step_size_rows, budget.min_rows_per_center * len(centers)))
    labels = assign_rows(problem, prefix.points, centers).labels
    deviations = np.abs(prefix.points - centers[labels])
    # Outliers do not increase the error of a median.
    deviations = np.minimum(deviations, estimate_outlier_thresholds(deviations[: budget.deviation_quantile_rows]))
    totals = sum_by_cluster(WeightedRows(deviations), labels, np.zeros(centers.shape))
    mean_deviations = totals.compute_means(np.tile(deviations.mean(axis=0), (len(centers), 1)))
    sampled_counts = np.maximum(totals.total_weights, 1) * len(sample) / len(prefix)
    return _round_step_sizes(problem, _STEP_SIZE_FACTOR * mean_deviations / np.sqrt(sampled_counts)[:, None])


def _round_step_sizes(problem: FitProblem, step_sizes: np.ndarray) -> np.ndarray:
    """Keep the medians of 8-bit rows integer, as the 8-bit kernels require."""
    return np.rint(step_sizes).clip(1, _MAX_BYTE_STEP) if problem.dataset.dtype.itemsize == 1 else step_sizes


def _needs_pass_steps(problem: FitProblem, n_sample_rows: float, is_complete: bool) -> bool:
    """Whether the medians of a sample of this size may cost over `tol` more than those of all rows."""
    return not is_complete and _SAMPLING_ERROR_MARGIN * problem.n_clusters / n_sample_rows > problem.config.tol


def _plan_accumulator(problem: FitProblem) -> Callable[[np.ndarray], Any]:
    sample = problem.estimate_sample()
    if not (problem.config.refine and _needs_pass_steps(problem, sample.expected_rows, sample.is_complete)):
        return partial(make_cost_accumulator, problem.metric)
    if uses_coordinate_medians(problem):
        return lambda centers: MedianStepAccumulator(problem.metric, np.ones_like(centers), centers)
    return WeiszfeldAccumulator


def _make_pass_steps(problem: FitProblem, centers: np.ndarray) -> PassSteps:
    if not problem.config.refine:
        return PassSteps(partial(make_cost_accumulator, problem.metric), None)
    refiner = MedianRefiner(problem, centers)
    return PassSteps(refiner.make_accumulator, refiner.improve_centers)


KMEDIAN_REFINER = Refiner(
    family=KMEDIAN,
    refine_centers=refine_on_sample,
    make_pass_steps=_make_pass_steps,
    plan_accumulator=_plan_accumulator,
)
