"""Out-of-core medians: the median of each predicted cluster over a weighted subset of the dataset, of any size."""

import copy
from functools import partial

import numpy as np

from lakm_scale.algorithms.kmedian.fast_sampling import compute_window_medians
from lakm_scale.algorithms.kmedian.medians import has_converged, uses_coordinate_medians
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import estimate_column_resources, map_columns
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.group_counts import recount_groups
from lakm_scale.dataset.partitions import HashWindow
from lakm_scale.dataset.passes import run_pass, verify_checksums
from lakm_scale.dataset.subsets import WeightFunction, make_subset
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.weiszfeld import WeiszfeldAccumulator, WeiszfeldSums

_PASS_RTOL = 1e-5  # see `has_converged`; the relative excess cost is then about the square of this
_WEISZFELD_BYTES_PER_COORDINATE = 3 * 8  # the float64 centers, sums and anchors of `WeiszfeldSums`


def compute_exact_medians(
    problem: FitProblem,
    initial_centers: np.ndarray,
    compute_weights: WeightFunction,
    is_weighted: bool,
    window: HashWindow | None = None,
) -> np.ndarray:
    """Return the median of each predicted cluster. Geometric medians take one pass for each Weiszfeld step.

    Parameters
    ----------
    problem : FitProblem
    initial_centers : (n_groups, n_features) float64 array
        The medians of a sample of the subset. They are the result for a group without rows.
    compute_weights, is_weighted, window
        Define the subset; see `make_subset`.
    """
    context = problem.context
    if window is not None:
        verify_checksums(context, problem.dataset)  # reading a window does not verify checksums
    subset = make_subset(problem.dataset, compute_weights, is_weighted, window)
    if uses_coordinate_medians(problem):
        subset = recount_groups(context, subset)
        group_weights = subset.group_weights[:-1]
        # A window that retains all of a group's weight has the group's median.
        medians = map_columns(context, subset, partial(compute_window_medians, group_weights[None]), 1)
        return np.where(group_weights[:, None] > 0, medians[:1][0], initial_centers)
    centers = initial_centers
    for _ in range(problem.budget.medians.max_weiszfeld_passes):
        reduction = Reduction(
            map_partition=partial(_sum_partition, centers),
            combine=WeiszfeldSums.merge,
            state_bytes=_estimate_state_bytes(subset),
        )
        weiszfeld_sums = run_pass(context, subset, reduction)
        centers, _ = weiszfeld_sums.compute_step()
        if has_converged(weiszfeld_sums, centers, _PASS_RTOL):
            break
    return centers


def estimate_exact_median_stages(problem: FitProblem, is_weighted: bool) -> list[ResourceEstimate]:
    """Estimate the stages of `compute_exact_medians`, excluding the verification that a window requires."""
    dataset = problem.dataset
    if uses_coordinate_medians(problem):
        subset = copy.replace(dataset, is_weighted=is_weighted)
        return [dataset.estimate_pass("count"), *estimate_column_resources(problem.context, subset, 1)]
    first_pass = dataset.estimate_pass("medians", _estimate_state_bytes(dataset))
    return [first_pass._replace(extra_passes=problem.budget.medians.max_weiszfeld_passes - 1)]


def _estimate_state_bytes(dataset: Dataset) -> int:
    return _WEISZFELD_BYTES_PER_COORDINATE * dataset.n_groups * dataset.n_features


def _sum_partition(centers: np.ndarray, blocks: BlockIterator) -> WeiszfeldSums:
    accumulator = WeiszfeldAccumulator(centers)
    for block in blocks:
        accumulator.add(block.points, block.groups, block.weights)
    return accumulator.get_totals()
