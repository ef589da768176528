"""The fit of both methods with outliers: solve on the sample, then evaluate and repair in full passes.

The number of outliers in a sample is random, and a single untrimmed outlier would attract a center. Therefore the
sample is trimmed slightly more than requested. A small distant cluster that is trimmed or never sampled appears in
the ring coreset of the first pass, and gets a center before the second.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.outliers.coreset_refinement import improve_on_coreset
from lakm_scale.algorithms.outliers.strategy import OutlierStrategy
from lakm_scale.algorithms.outliers.trimming import TrimResult, trim_outliers
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.objectives import SumObjective
from lakm_scale.algorithms.refinement.ring_coreset import RingCoresetBuilder
from lakm_scale.algorithms.refinement.row_swaps import Coreset, run_row_swap_search
from lakm_scale.dataset.row_cost_table import estimate_row_cost_resources
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.execution.resources import ResourceEstimate

_MARGIN_STANDARD_DEVIATIONS = 4  # of the sample's outlier count, which rarely exceeds its mean by more
_RING_ROW_OVERHEAD_BYTES = 48  # an upper bound on the fields of `RingSample` other than the point
_RING_SEED_RANGE = 2**62  # leaves headroom to add a row number in int64


class OutlierSolution(NamedTuple):
    centers: np.ndarray
    trim: TrimResult  # of `centers` on the dataset
    seeding_threshold: float  # at which the best seeding was drawn


class _EvaluatedCenters(NamedTuple):
    centers: np.ndarray
    trim: TrimResult
    objective_value: float


class _CoresetSize(NamedTuple):
    row_count: int  # the far rows that a pass keeps
    state_bytes: int  # the size of one task's result


def solve_with_outliers(problem: FitProblem, strategy: OutlierStrategy, outlier_weight: float) -> OutlierSolution:
    """Fit centers that exclude the outliers.

    Parameters
    ----------
    problem : FitProblem
        Its sample must have been drawn.
    strategy : OutlierStrategy
    outlier_weight : float
        `config.n_outliers` as a total weight; see `get_outlier_weight`.
    """
    budget = problem.budget.outliers
    context = problem.context
    sample = problem.sample
    search_sample = sample.take_prefix(max(budget.search_rows, budget.min_search_rows_per_center * problem.n_clusters))

    def make_sample_objective(prefix: StratifiedSample) -> SumObjective:
        sample_outlier_weight = _bound_sample_outlier_weight(problem, prefix, outlier_weight) if outlier_weight else 0.0
        return strategy.objective_type(sample_outlier_weight)

    rows = WeightedRows.from_sample(search_sample)
    objective = make_sample_objective(search_sample)
    with context.profile_phase("seed"):
        seeding = strategy.seed_centers(problem, rows, objective)
    weight_scale = search_sample.weight_scale if strategy.uses_means else 1.0
    seeding_cost = strategy.to_reported_cost(weight_scale * seeding.objective_value)
    problem.recorder.record("seeding", seeding_cost, is_estimate=not search_sample.is_complete)
    with context.profile_phase("refine"):
        centers = strategy.refine_centers(problem, rows, objective, seeding.centers)
        coreset = Coreset(rows, search_sample.is_subsampled)
        centers, relative_gain = run_row_swap_search(problem, coreset, centers, objective, problem.rng)
        if relative_gain > 0:
            centers = strategy.refine_centers(problem, rows, objective, centers)
        if len(search_sample) < len(sample) and strategy.uses_means:
            sample_rows = WeightedRows.from_sample(sample)
            centers = strategy.refine_centers(problem, sample_rows, make_sample_objective(sample), centers)
    best = _refine_in_passes(problem, strategy, outlier_weight, search_sample, centers)
    return OutlierSolution(best.centers, best.trim, seeding.threshold)


def estimate_solver_stages(problem: FitProblem) -> Iterator[ResourceEstimate]:
    """Estimate the stages of `solve_with_outliers`, of drawing its sample and of writing its labels."""
    dataset = problem.dataset
    yield problem.estimate_sample_resources()
    extra_passes = 0 if problem.estimate_sample().is_complete else problem.budget.outliers.max_passes - 1
    first_pass = dataset.estimate_pass("measure", _get_coreset_size(problem).state_bytes)
    yield first_pass._replace(extra_passes=extra_passes)
    yield estimate_row_cost_resources(problem.context, dataset, problem.n_clusters, extra_passes)


def _bound_sample_outlier_weight(problem: FitProblem, sample: StratifiedSample, outlier_weight: float) -> float:
    """Return a high-probability upper bound on the weight of the outliers in `sample`, in units of its `weights`."""
    if not sample.is_complete:
        total_weight = problem.dataset.group_weights.sum()
        max_row_weight = sample.sampling_weights[sample.is_subsampled].max(initial=0)
        margin = _MARGIN_STANDARD_DEVIATIONS * (np.sqrt(outlier_weight * max_row_weight) + max_row_weight)
        upper_bound = min(outlier_weight + margin, (outlier_weight + total_weight) / 2)  # keeps half of the inliers
        outlier_weight = upper_bound / total_weight * sample.sampling_weights.sum()
    if sample.weights is None:
        return float(min(np.ceil(outlier_weight / sample.weight_scale), len(sample) - 1))
    return float(outlier_weight)


def _get_coreset_size(problem: FitProblem) -> _CoresetSize:
    budget = problem.budget.outliers
    dataset = problem.dataset
    row_bytes = dataset.n_features * dataset.dtype.itemsize + _RING_ROW_OVERHEAD_BYTES
    max_rows = max(budget.max_coreset_rows, budget.coreset_rows_per_center * problem.n_clusters)
    row_count = int(np.clip(budget.coreset_bytes // row_bytes, budget.min_coreset_rows, max_rows))
    sums_bytes = np.dtype(np.float64).itemsize * problem.n_clusters * dataset.n_features
    return _CoresetSize(row_count, sums_bytes + row_count * row_bytes)


def _refine_in_passes(
    problem: FitProblem,
    strategy: OutlierStrategy,
    outlier_weight: float,
    search_sample: StratifiedSample,
    centers: np.ndarray,
) -> _EvaluatedCenters:
    """Evaluate `centers` exactly, and repeat while the ring coreset of a pass improves them. Return the best."""
    context = problem.context
    max_passes = problem.budget.outliers.max_passes
    objective = strategy.objective_type(outlier_weight)
    coreset_size = _get_coreset_size(problem)
    best: _EvaluatedCenters | None = None
    for pass_number in range(1, max_passes + 1):
        make_builder = None
        far_threshold = np.inf
        if not search_sample.is_complete and pass_number < max_passes:
            far_threshold = _estimate_far_threshold(problem, search_sample, centers, outlier_weight)
            seed = int(problem.rng.integers(_RING_SEED_RANGE))
            make_builder = partial(
                RingCoresetBuilder, centers, strategy.uses_means, far_threshold, coreset_size.row_count, seed
            )
        with context.profile_phase("assign"):
            trim, ring_coreset = trim_outliers(
                context, problem.dataset, centers, problem.config.n_outliers, make_builder, coreset_size.state_bytes
            )
        objective_value = trim.get_value(objective)
        name = strategy.name if pass_number == 1 else f"{strategy.name}, pass {pass_number}"
        problem.recorder.record(name, strategy.to_reported_cost(objective_value), is_estimate=False)
        if best is not None:
            if objective_value >= best.objective_value:
                break
            best.trim.cost_table.discard()
        best = _EvaluatedCenters(centers, trim, objective_value)
        if ring_coreset is None:
            break
        with context.profile_phase("refine"):
            improved_centers = improve_on_coreset(
                problem, strategy, objective, search_sample, centers, far_threshold, ring_coreset, trim.cost
            )
        if improved_centers is None:
            break
        centers = improved_centers
    assert best is not None
    return best


def _estimate_far_threshold(
    problem: FitProblem, search_sample: StratifiedSample, centers: np.ndarray, outlier_weight: float
) -> float:
    """Return a cost that all outliers of the dataset exceed with high probability."""
    objective = SumObjective(_bound_sample_outlier_weight(problem, search_sample, outlier_weight))
    costs = compute_min_costs(problem, search_sample.points, centers)
    return objective.evaluate_costs(costs, search_sample.weights).threshold
