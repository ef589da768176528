"""Lloyd and mini-batch steps on rows in memory: a sample, or a summary of the dataset."""

from functools import reduce

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import WeightedRows, sum_by_cluster
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import split_into_tasks
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.kernels.accumulators.sums import ClusterSums
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.assignment.index_selection import make_index

_MIN_AVERAGE_WEIGHT = 1e-200  # a decaying weight below this is set to 0, before its sums underflow


def run_lloyd_steps(
    problem: FitProblem, rows: WeightedRows, centers: np.ndarray, max_steps: int, min_gain: float = 0.0
) -> tuple[np.ndarray, float]:
    """Run 1 to `max_steps` steps, until one saves a negligible fraction of the cost, or at most `min_gain`.

    Returns the (n_centers, n_features) float64 centers, and an upper bound of their cost on `rows`.
    """
    min_gain = max(problem.sample_tolerance / problem.budget.lloyd.tolerance_divisor, min_gain)
    index = make_index(centers, rows.points.dtype, len(rows.points), lambda: rows.points)
    for step in range(max_steps):
        totals = _assign_and_sum(problem, rows, index.with_centers(centers) if step else index)
        centers, gain = problem.apply_lloyd_step(centers, totals)
        if gain <= min_gain * totals.cost:
            break
    return centers, max(totals.cost - gain, 0.0)


def anneal_centers(
    problem: FitProblem,
    rows: WeightedRows,
    centers: np.ndarray,
    n_visits: int,
    batch_rows: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Run mini-batch steps whose moving average has a rising momentum, and return the new centers.

    Early steps are Lloyd steps on one small batch, whose noise moves the centers out of shallow minima. Late steps
    average many batches. The result is the mean of the rows that each center was assigned in the second half.

    Parameters
    ----------
    rows : WeightedRows
        In random order.
    centers : float64 array of shape (n_centers, n_features)
    n_visits : int
        The total rows of all batches.
    batch_rows : int
        The rows of one batch; at most half of `rows` are used.
    """
    budget = problem.budget.lloyd
    n_rows = len(rows.points)
    batch_rows = max(1, min(batch_rows, n_rows // 2))
    n_steps = -(-n_visits // batch_rows)
    index = make_index(centers, rows.points.dtype, n_rows, lambda: rows.points, batch_rows=batch_rows)
    stable_rows = budget.stable_rows_per_center * len(centers)
    initial_momentum = float(np.clip(1 - batch_rows / stable_rows, 0, budget.max_initial_momentum))
    second_half_sums = ClusterSums(np.zeros(centers.shape), np.zeros(len(centers)), 0.0)
    start = int(rng.integers(n_rows))
    for step in range(n_steps):
        if start + batch_rows > n_rows:  # a random offset keeps the batches of the next epoch from repeating
            start = int(rng.integers(min(batch_rows, n_rows - batch_rows + 1)))
        batch = rows.take(slice(start, start + batch_rows))
        start += batch_rows
        batch_sums = _assign_and_sum(problem, batch, index.with_centers(centers) if step else index)
        if 2 * step >= n_steps - 1:
            second_half_sums = second_half_sums.merge(batch_sums)
        if step == 0:  # the initial centers count as one batch
            mean_weight = batch_sums.total_weights.mean()
            average = ClusterSums(centers * mean_weight, np.full(len(centers), mean_weight), 0.0)
        momentum = initial_momentum + (budget.final_momentum - initial_momentum) * step / n_steps
        average = ClusterSums(
            momentum * average.sums + (1 - momentum) * batch_sums.sums,
            momentum * average.total_weights + (1 - momentum) * batch_sums.total_weights,
            0.0,
        )
        centers = problem.project_centers(average.compute_means(centers))
        average.total_weights[average.total_weights < _MIN_AVERAGE_WEIGHT] = 0  # such a center stops moving
    return problem.project_centers(second_half_sums.compute_means(centers))


def _assign_and_sum(problem: FitProblem, rows: WeightedRows, index: CenterIndex) -> ClusterSums:
    """Do the work of `assign_rows` and `sum_by_cluster` in the same tasks."""
    raise_if_cancelled()

    def sum_slice(row_slice: slice) -> ClusterSums:
        return sum_by_cluster(rows.take(row_slice), index.search(rows.points[row_slice]).labels, index.centers)

    return reduce(ClusterSums.merge, problem.map_tasks(sum_slice, split_into_tasks(rows.points, len(index.centers))))
