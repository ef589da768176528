"""Local search for objectives that means do not minimize: replace the least useful center by a data row.

Candidate rows are drawn in proportion to their cost, as in Lattanzi and Sohler (2019). Each swap is evaluated with
the objective itself.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.seeding import sample_indices
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.objectives import SumObjective, TrimmedCost
from lakm_scale.algorithms.refinement.ring_coreset import get_ring_indices
from lakm_scale.kernels.distances.metrics import narrow_centers

_MIN_SWAP_GAIN = 1e-9  # fraction of the objective; a smaller gain may be rounding error


class Coreset(NamedTuple):
    """Weighted rows that represent the dataset.

    A subsampled row has the weight of many rows, but a center placed on it removes the cost of only one.
    """

    rows: WeightedRows
    is_subsampled: np.ndarray  # (n_rows,) bool


class SwapResult(NamedTuple):
    centers: np.ndarray
    relative_gain: float  # the reduction of the objective on the coreset, as a fraction of its initial value


class _SwapCandidates(NamedTuple):
    ranked: list[int]  # row indices, by descending benefit to other rows
    unranked: list[int]  # row indices that are always tried


def build_coreset(
    near_rows: WeightedRows, labels: np.ndarray, cluster_weights: np.ndarray, centers: np.ndarray, far: Coreset
) -> Coreset:
    """Concatenate sampled near rows, reweighted to the known weight of each cluster, and a coreset of the far rows.

    A cluster that has no row in `near_rows` is represented by its center.

    Parameters
    ----------
    near_rows : WeightedRows
    labels : (n_near_rows,) int32 array
    cluster_weights : (n_clusters,) float64 array
        The total weight of each cluster's near rows in the dataset.
    centers : (n_clusters, n_features) float64 array
    far : Coreset
    """
    dtype = near_rows.points.dtype
    near_weights = near_rows.apply_weights(np.ones(len(labels)))
    sampled_weights = np.bincount(labels, near_weights, len(centers))
    unsampled_clusters = np.flatnonzero((sampled_weights == 0) & (cluster_weights > 0))
    points = np.concatenate(
        [
            near_rows.points,
            _cast_saturating(centers[unsampled_clusters], dtype),
            far.rows.points.reshape(-1, centers.shape[1]).astype(dtype),
        ]
    )
    weights = np.concatenate(
        [
            near_weights * cluster_weights[labels] / sampled_weights[labels],
            cluster_weights[unsampled_clusters],
            far.rows.apply_weights(np.ones(len(far.is_subsampled))),
        ]
    )
    is_subsampled = np.concatenate(
        [np.ones(len(labels), bool), np.zeros(len(unsampled_clusters), bool), far.is_subsampled]
    )
    positive_rows = np.flatnonzero(weights > 0)
    return Coreset(WeightedRows(points, weights).take(positive_rows), is_subsampled[positive_rows])


def _cast_saturating(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return values.clip(np.finfo(dtype).min, np.finfo(dtype).max).astype(dtype)
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


class _TwoNearestCenters:
    """The nearest and second nearest center of each row, with their costs, updated as centers are replaced."""

    def __init__(self, problem: FitProblem, points: np.ndarray, centers: np.ndarray) -> None:
        self._problem = problem
        self._points = points
        self._second_labels = np.empty(len(points), np.int32)
        self.centers = centers.copy()
        self.labels = np.empty(len(points), np.int32)
        self.costs = np.empty(len(points))
        self.second_costs = np.empty(len(points))
        self._reassign_rows(slice(None))

    def replace_center(self, center_index: int, row_index: int, candidate_costs: np.ndarray) -> None:
        """Move a center to a row. `candidate_costs` is the cost of each row at that row."""
        self.centers[center_index] = self._points[row_index]
        used_old_center = (self.labels == center_index) | (self._second_labels == center_index)
        self._reassign_rows(np.flatnonzero(used_old_center | (candidate_costs < self.second_costs)))

    def _reassign_rows(self, indices: np.ndarray | slice) -> None:
        points = self._points[indices]
        if not len(points):
            return
        nearest = assign_rows(self._problem, points, self.centers, find_second=True)
        centers = narrow_centers(self.centers, points.dtype)
        compute_costs = self._problem.metric.compute_costs
        self.labels[indices] = nearest.labels
        self._second_labels[indices] = nearest.second_labels
        self.costs[indices] = compute_costs(points, centers, nearest.labels)
        self.second_costs[indices] = (
            compute_costs(points, centers, nearest.second_labels) if len(centers) > 1 else np.inf
        )


class _SwapSearch:
    """The state of one search: the current centers, and their trimmed cost on the coreset."""

    def __init__(self, problem: FitProblem, coreset: Coreset, centers: np.ndarray, objective: SumObjective) -> None:
        self._problem = problem
        self._rows = coreset.rows
        self._is_subsampled = coreset.is_subsampled
        self._objective = objective
        self._zero_labels = np.zeros(len(coreset.is_subsampled), np.int32)
        self.nearest = _TwoNearestCenters(problem, coreset.rows.points, centers)
        self._trimmed_cost: TrimmedCost = objective.evaluate_costs(self.nearest.costs, coreset.rows.weights)

    @property
    def objective_value(self) -> float:
        return self._objective.get_value(self._trimmed_cost)

    def run_round(self, drawn_row_count: int, rng: np.random.Generator) -> float:
        """Draw candidates and try each. Return the largest relative gain of one swap."""
        max_failures = self._problem.budget.row_swaps.max_consecutive_failures
        min_useful_gain = self._problem.config.tol / len(self.nearest.centers)
        candidates = self._draw_candidates(drawn_row_count, rng)
        failure_count = 0
        max_gain = 0.0
        for position, row_index in enumerate([*candidates.ranked, *candidates.unranked]):
            if failure_count >= max_failures and position < len(candidates.ranked):
                continue
            gain = self._try_swap(row_index)
            failure_count = 0 if gain > min_useful_gain else failure_count + 1
            if gain > _MIN_SWAP_GAIN:
                max_gain = max(max_gain, gain)
                if not self.objective_value > 0:
                    break
        return max_gain

    def _try_swap(self, row_index: int) -> float:
        """Return the relative gain of moving the least useful center to a row, and apply it if it is positive."""
        rows = self._rows
        nearest = self.nearest
        candidate = rows.points[row_index : row_index + 1]
        candidate_costs = self._problem.metric.compute_costs(rows.points, candidate, self._zero_labels)
        if self._is_subsampled[row_index] and len(candidate_costs) > 1:
            # The rows that it represents are about as far from it as its nearest neighbor.
            candidate_costs[row_index] = np.partition(candidate_costs, 1)[1]
        costs_if_kept = np.minimum(nearest.costs, candidate_costs)
        costs_if_removed = np.minimum(nearest.second_costs, candidate_costs)
        removal_penalties = self._compute_penalties(costs_if_removed) - self._compute_penalties(costs_if_kept)
        center_penalties = np.bincount(nearest.labels, rows.apply_weights(removal_penalties), len(nearest.centers))
        removed_center = int(center_penalties.argmin())
        gain = self._compute_relative_gain(np.where(nearest.labels == removed_center, costs_if_removed, costs_if_kept))
        if gain > _MIN_SWAP_GAIN:
            nearest.replace_center(removed_center, row_index, candidate_costs)
            self._trimmed_cost = self._objective.evaluate_costs(nearest.costs, rows.weights)
        return gain

    def _compute_relative_gain(self, new_costs: np.ndarray) -> float:
        old_value = self.objective_value
        new_value = self._objective.compute_value(new_costs, self._rows.weights)
        if new_value == old_value:
            # A radius that two uncovered clusters determine decreases only with the second swap: compare penalties.
            old_value = self._rows.apply_weights(self._compute_penalties(self.nearest.costs)).sum()
            new_value = self._rows.apply_weights(self._compute_penalties(new_costs)).sum()
        return 1 - new_value / old_value

    def _compute_penalties(self, costs: np.ndarray) -> np.ndarray:
        return self._objective.compute_penalties(costs, self._trimmed_cost)

    def _draw_candidates(self, drawn_row_count: int, rng: np.random.Generator) -> _SwapCandidates:
        """Draw rows by weighted penalty, by unweighted penalty and by ring, and rank them."""
        budget = self._problem.budget.row_swaps
        costs = self.nearest.costs
        penalties = self._compute_penalties(costs)
        permutation = rng.permutation(len(costs))
        weighted_draws = sample_indices(self._rows.apply_weights(penalties), drawn_row_count // 2, rng)
        unweighted_draws = sample_indices(penalties, drawn_row_count // 2, rng)
        _, first_in_ring = np.unique(get_ring_indices(costs[permutation]), return_index=True)
        ring_draws = permutation[first_in_ring[-budget.max_far_rings :]]
        drawn_rows = np.unique(np.concatenate([weighted_draws, unweighted_draws, ring_draws]))

        benefits = self._estimate_benefits(drawn_rows, penalties)
        max_ranked = budget.min_ranked_candidates + self._problem.n_clusters // budget.centers_per_extra_candidate
        ranked = drawn_rows[np.argsort(-benefits, kind="stable")[: min(max_ranked, np.count_nonzero(benefits))]]
        row_on_threshold = int((costs == self._trimmed_cost.threshold).argmax())
        return _SwapCandidates(
            ranked=ranked.tolist(),
            unranked=[row_on_threshold, *weighted_draws[: budget.unranked_candidates].tolist()],
        )

    def _estimate_benefits(self, drawn_rows: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """Return the penalty that each drawn row would save the other rows to which it is the nearest drawn row."""
        problem = self._problem
        points = self._rows.points
        drawn_points = points[drawn_rows]
        drawn_centers = drawn_points.astype(np.float64)
        labels = assign_rows(problem, points, drawn_centers).labels
        labels[drawn_rows] = assign_rows(problem, drawn_points, drawn_centers, find_second=True).second_labels
        reductions = penalties - self._compute_penalties(problem.metric.compute_costs(points, drawn_points, labels))
        return np.bincount(labels, self._rows.apply_weights(reductions.clip(0)), len(drawn_rows))


def run_row_swap_search(
    problem: FitProblem,
    coreset: Coreset,
    centers: np.ndarray,
    objective: SumObjective,
    rng: np.random.Generator,
    drawn_row_count: int | None = None,
) -> SwapResult:
    """Swap centers for rows of `coreset` until the objective stops decreasing.

    Parameters
    ----------
    problem : FitProblem
    coreset : Coreset
    centers : (n_clusters, n_features) float64 array
        Not modified.
    objective : SumObjective
    rng : Generator
    drawn_row_count : int, optional
        Rows drawn in each round. The default is `RowSwapBudget.drawn_rows`.
    """
    budget = problem.budget.row_swaps
    search = _SwapSearch(problem, coreset, centers, objective)
    initial_value = search.objective_value
    stalled_rounds = 0
    for _ in range(budget.max_rounds):
        if stalled_rounds == budget.max_stalled_rounds or not search.objective_value > 0:
            break
        max_gain = search.run_round(drawn_row_count or budget.drawn_rows, rng)
        stalled_rounds = 0 if max_gain > problem.config.tol else stalled_rounds + 1
    relative_gain = 1 - search.objective_value / initial_value if initial_value > 0 else 0.0
    return SwapResult(search.nearest.centers, relative_gain)
