"""Choose how many highest-cost rows an assignment pass collects, and above which cost it looks for them."""

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest
from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.problem import FitProblem

_THRESHOLD_MARGIN = 0.999  # rows that tie with the threshold must pass it despite rounding


def make_small_top_cost_request(problem: FitProblem, centers: np.ndarray) -> AssignmentRequest:
    """Request enough rows of the dataset to expose one small distant cluster."""
    budget = problem.budget.top_cost
    row_count = _get_small_row_count(problem)
    fraction = np.clip(budget.small_oversampling * row_count / problem.dataset.n_rows, *budget.small_fraction_range)
    return _make_request(problem, centers, row_count, fraction)


def make_large_top_cost_request(problem: FitProblem, centers: np.ndarray, n_rows: int) -> AssignmentRequest:
    """Request enough rows of a pass over `n_rows` rows to expose many small clusters at once."""
    budget = problem.budget.top_cost
    row_count = get_large_row_count(problem, len(problem.sample))
    fraction = np.clip(budget.large_oversampling * row_count / n_rows, *budget.large_fraction_range)
    return _make_request(problem, centers, row_count, fraction)


def get_large_row_count(problem: FitProblem, n_sample_rows: int) -> int:
    """Return the row count of a large request, which no other request exceeds."""
    budget = problem.budget.top_cost
    row_count = min(n_sample_rows // budget.sample_divisor, budget.max_rows_per_center * problem.n_clusters)
    return max(_get_small_row_count(problem), row_count)


def _get_small_row_count(problem: FitProblem) -> int:
    budget = problem.budget.top_cost
    return int(np.clip(budget.value_count // problem.dataset.n_features, budget.min_rows, budget.max_rows))


def _make_request(problem: FitProblem, centers: np.ndarray, row_count: int, fraction: float) -> AssignmentRequest:
    """Request `row_count` rows from about the `fraction` of rows with the highest cost at `centers`."""
    sample = problem.sample.take_prefix(problem.budget.top_cost.threshold_rows)
    costs = compute_min_costs(problem, sample.points, centers)
    if sample.user_weights is not None:
        costs = costs * sample.user_weights
    threshold = np.quantile(costs, 1 - fraction, weights=sample.sampling_weights, method="inverted_cdf")
    return AssignmentRequest(n_top_cost_rows=row_count, min_top_cost=_THRESHOLD_MARGIN * float(threshold))
