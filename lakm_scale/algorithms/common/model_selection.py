"""Select the lowest-cost set of centers, on a prefix of the sample that grows until one candidate remains."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import StratifiedSample

# Returns the (n_centers, n_features) centers of one candidate. All candidates together may not fit in memory.
type CenterGetter = Callable[[int], np.ndarray]


class CostComparison(NamedTuple):
    best_index: int
    costs: np.ndarray  # (n_candidates,) estimates for the dataset, without the multipliers
    is_estimate: bool  # false if every candidate was evaluated on every row


def select_lowest_cost(problem: FitProblem, names: Sequence[str], get_centers: CenterGetter) -> int:
    """Return the index of the lowest-cost candidate, the first on ties, and record each cost under its name."""
    comparison = compare_costs(problem, get_centers, np.ones(len(names)))
    record_candidates(problem, names, comparison)
    return comparison.best_index


def select_best_alpha(
    problem: FitProblem,
    name: str,
    alphas: np.ndarray,
    get_centers: CenterGetter,
    sample: StratifiedSample | None = None,
) -> int:
    """Return the index in `alphas` whose (n_groups, n_features) centers cost least, and record each cost.

    Predicted clusters without rows are ignored. `sample` defaults to `problem.sample`.
    """
    if len(alphas) == 1:
        return 0
    has_rows = problem.dataset.group_weights[:-1] > 0

    def get_usable_centers(index: int) -> np.ndarray:
        return problem.project_centers(get_centers(index)[has_rows])

    with problem.context.profile_phase("compare"):
        comparison = compare_costs(problem, get_usable_centers, np.ones(len(alphas)), sample)
    for alpha, cost in zip(alphas.tolist(), comparison.costs.tolist(), strict=True):
        problem.recorder.record(name, cost, is_estimate=comparison.is_estimate, alpha=alpha)
    return comparison.best_index


def compare_costs(
    problem: FitProblem, get_centers: CenterGetter, multipliers: np.ndarray, sample: StratifiedSample | None = None
) -> CostComparison:
    """Find the candidate that minimizes its cost times its entry of the (n_candidates,) `multipliers`.

    `sample` defaults to `problem.sample`. Each round eliminates the candidates that are unlikely to beat the best one.
    """
    budget = problem.budget.selection
    if sample is None:
        sample = problem.sample
    remaining = list(range(len(multipliers)))
    n_rows = budget.initial_rows
    costs: dict[int, float] = {}
    while True:
        prefix = sample.take_prefix(n_rows)
        evaluate = partial(_compute_weighted_costs, problem, prefix, get_centers)
        row_costs = np.array(problem.map_tasks(evaluate, remaining, prefix.points.size * problem.n_clusters))
        row_costs *= multipliers[remaining, None]
        totals = row_costs.sum(axis=1)
        best_position = int(totals.argmin())
        best_index = remaining[best_position]
        # Eliminated candidates keep their distance from the best one, whose estimate changes with the prefix.
        shift = totals[best_position] - costs.get(best_index, totals[best_position])
        costs = {index: cost + shift for index, cost in costs.items()}
        costs.update(zip(remaining, totals.tolist(), strict=True))
        # All candidates are evaluated on the same rows, so their differences vary far less than their costs.
        row_costs -= row_costs[best_position]
        scale = totals.max() or 1  # the squares of large costs would overflow
        margins = budget.standard_errors * np.sqrt(len(prefix)) * scale * (row_costs / scale).std(axis=1)
        is_viable = totals - margins < totals[best_position] * (1 - budget.negligible_gain)
        is_viable[best_position] = True
        remaining = np.compress(is_viable, remaining).tolist()
        if len(remaining) == 1 or len(prefix) == len(sample):
            break
        n_rows *= budget.growth_factor
    is_exact = sample.is_complete and len(sample) <= budget.initial_rows
    all_costs = np.array([costs[index] for index in range(len(multipliers))]) / multipliers
    return CostComparison(best_index, all_costs, is_estimate=not is_exact)


def record_candidates(problem: FitProblem, names: Sequence[str], comparison: CostComparison) -> None:
    """Record the cost of each candidate in `comparison` under its name."""
    for name, cost in zip(names, comparison.costs.tolist(), strict=True):
        problem.recorder.record(name, cost, is_estimate=comparison.is_estimate)


def _compute_weighted_costs(
    problem: FitProblem, sample: StratifiedSample, get_centers: CenterGetter, index: int
) -> np.ndarray:
    return sample.sampling_weights * compute_min_costs(problem, sample.points, get_centers(index))
