"""Merge-and-split local search: move a center from where it saves least to where one is missing.

A swap merges two neighboring clusters and splits one, which may be one of the two. Both changes are evaluated
exactly, so every swap lowers the cost. Splits start from a row drawn by squared distance, as in Lattanzi and Sohler
(2019), "A Better k-means++ Algorithm via Local Search".
"""

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows, sum_by_cluster
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.lloyd import run_lloyd_steps
from lakm_scale.kernels.accumulators.cluster_split import split_clusters
from lakm_scale.kernels.distances.row_distances import compute_assigned_costs
from lakm_scale.kernels.rows.random_draws import argmax_by_group

MIN_DIVISOR = 1e-300  # replaces a divisor of 0 whose dividend is 0 too


def run_merge_split_search(
    problem: FitProblem,
    rows: WeightedRows,
    centers: np.ndarray,
    rng: np.random.Generator,
    sparsity: float = 0.0,
    exhaustive: bool = False,
) -> tuple[np.ndarray, float]:
    """Alternate swaps and Lloyd steps while swaps lower the cost. Return the centers and their cost on `rows`.

    Parameters
    ----------
    centers : float64 array of shape (n_centers, n_features)
    sparsity : float in [0, 1]
        How much steps and small swaps would overfit `rows`. It shortens each Lloyd step, and raises the gain that a
        swap needs. At 1 only swapped centers move, and the returned cost is what a full step would reach.
    exhaustive : bool
        Also try to split each cluster toward its highest-cost row.
    """
    budget = problem.budget.merge_split
    row_visits = problem.get_row_visit_budget(problem.budget.work.sample_stage_fraction)
    budget_fraction = (1 - sparsity) * min(row_visits / (budget.full_search_visits * len(rows.points)), 1)
    min_round_gain = budget_fraction * problem.sample_tolerance + (1 - budget_fraction) * budget.min_budget_round_gain
    min_cluster_gain = max(budget.sparse_swap_gain * sparsity, problem.sample_tolerance / budget.tolerance_divisor)
    min_swap_gain = min_cluster_gain / len(centers)

    def run_damped_steps(centers: np.ndarray, max_steps: int) -> tuple[np.ndarray, float]:
        stepped, cost = run_lloyd_steps(problem, rows, centers, max(1, int(budget_fraction * max_steps)))
        if sparsity:
            stepped = problem.project_centers(sparsity * centers + (1 - sparsity) * stepped)
        return stepped, cost

    centers, cost = run_damped_steps(centers, budget.initial_steps)
    for _ in range(budget.max_rounds):
        swapped = swap_centers(problem, rows, centers, rng, min_swap_gain * cost, exhaustive)
        if swapped is None:
            break
        swapped, new_cost = run_damped_steps(problem.project_centers(swapped), budget.steps_per_round)
        gain = cost - new_cost
        if gain > 0:
            centers = swapped
            cost = new_cost
        if gain <= min_round_gain * cost:
            break
    return centers, cost


def swap_centers(
    problem: FitProblem,
    rows: WeightedRows,
    centers: np.ndarray,
    rng: np.random.Generator,
    min_gain: float,
    exhaustive: bool = False,
) -> np.ndarray | None:
    """Make one round of swaps on disjoint clusters, each saving a cost above `min_gain`.

    Returns the new centers, not yet projected, or None if there is no such swap.
    """
    if len(centers) < 2:
        return None
    labels = assign_rows(problem, rows.points, centers).labels
    totals = sum_by_cluster(rows, labels, centers)
    means = totals.compute_means(centers)
    costs = rows.apply_weights(compute_assigned_costs(rows.points, means, labels))

    def split_toward_max(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return split_clusters(rows.points, rows.weights, labels, means, argmax_by_group(labels, scores, len(means)))

    # The maximum of cost divided by an exponential variate is a draw in proportion to cost.
    split_gains, halves = split_toward_max(costs / rng.exponential(size=len(labels)))
    if exhaustive:
        other_gains, other_halves = split_toward_max(costs)
        halves = np.where((other_gains > split_gains)[:, None, None], other_halves, halves)
        split_gains = np.maximum(split_gains, other_gains)
    is_changed = _pair_splits_with_merges(problem, means, totals.total_weights, split_gains, halves, min_gain)
    return np.where(is_changed[:, None], means, centers) if is_changed.any() else None


def _pair_splits_with_merges(
    problem: FitProblem,
    means: np.ndarray,
    weights: np.ndarray,
    split_gains: np.ndarray,
    halves: np.ndarray,
    min_gain: float,
) -> np.ndarray:
    """Greedily pair the best splits with the lowest-cost merges. Updates `means` in place; returns the changed mask.

    `halves` has shape (n_centers, 2, n_features): the two means of each cluster's split.
    """
    nearest = assign_rows(problem, means, means, find_second=True)
    neighbors = np.where(nearest.labels == np.arange(len(means)), nearest.second_labels, nearest.labels)
    neighbors[weights == 0] = np.flatnonzero(weights == 0)  # an empty cluster needs no partner
    merge_costs = _compute_merge_costs(means, weights, means[neighbors], weights[neighbors])

    is_changed = np.zeros(len(means), bool)
    merge_stack = np.argsort(merge_costs, kind="stable").tolist()[::-1]  # the lowest cost is on top
    for split in np.argsort(-split_gains, kind="stable").tolist():
        while merge_stack and (is_changed[merge_stack[-1]] or is_changed[neighbors[merge_stack[-1]]]):
            merge_stack.pop()
        if not merge_stack or split_gains[split] - merge_costs[merge_stack[-1]] <= min_gain:
            break
        if is_changed[split]:
            continue
        for source in reversed(merge_stack):  # `source` is merged into `target`, which frees its center
            target = neighbors[source]
            if split_gains[split] - merge_costs[source] <= min_gain:
                break
            if source == split or is_changed[source] or is_changed[target]:
                continue
            if target == split:
                merge_cost, new_means = _merge_into_half(
                    means[split], weights[split], halves[split], means[source], weights[source]
                )
                if split_gains[split] - merge_cost <= min_gain:
                    continue
            else:
                new_means = halves[split]
                if weights[source] > weights[target]:  # the larger cluster keeps its index
                    source, target = target, source
                if weights[target] > 0:
                    means[target] = np.average(means[[target, source]], axis=0, weights=weights[[target, source]])
            means[[split, source]] = new_means
            is_changed[[split, source, target]] = True
            break
    return is_changed


def _merge_into_half(
    mean: np.ndarray, weight: float, halves: np.ndarray, other_mean: np.ndarray, other_weight: float
) -> tuple[float, np.ndarray]:
    """Merge another cluster into one of the (2, n_features) `halves` of a split. Returns the added cost and the means.

    With heavy tails, one central cluster is both the only one worth splitting and the neighbor of all the others.
    """
    offsets = np.linalg.norm(halves - mean, axis=1)
    half_weights = weight * offsets[::-1] / max(offsets.sum(), MIN_DIVISOR)  # `mean` is the halves' weighted mean
    merge_costs = _compute_merge_costs(halves, half_weights, other_mean, other_weight)
    index = merge_costs.argmin()
    merged = halves.copy()
    merged[index] += (other_mean - halves[index]) * (other_weight / (half_weights[index] + other_weight))
    return float(merge_costs[index]), merged


def _compute_merge_costs(
    first_means: np.ndarray, first_weights: np.ndarray, second_means: np.ndarray, second_weights: np.ndarray | float
) -> np.ndarray:
    """Return the cost that is added when each pair of clusters gets one center (Ward's criterion)."""
    first_fractions = first_weights / np.maximum(first_weights + second_weights, MIN_DIVISOR)
    return first_fractions * second_weights * ((first_means - second_means) ** 2).sum(axis=1)
