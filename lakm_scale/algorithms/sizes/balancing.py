"""Train centers so that few rows are nearest to an oversized cluster.

Only the active clusters are trained; the other centers do not move. Unused centers first split the largest clusters.
Then iterations alternate with swaps, in which a row over the limit counts as the cost of sending it elsewhere. A
cluster that stays oversized gets a penalty, which passes its outer rows to its neighbors and draws their centers in.
"""

import copy
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.large_k.iteration import run_iteration, update_neighbors
from lakm_scale.algorithms.large_k.state import TrainingState
from lakm_scale.algorithms.large_k.swaps import Swaps, apply_swaps
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.changes import get_change_limit
from lakm_scale.algorithms.sizes.gathering import ClusterRows, gather_rows
from lakm_scale.algorithms.sizes.pages import Labeling
from lakm_scale.algorithms.sizes.splits import apportion_centers, count_training_rows, propose_splits, start_training
from lakm_scale.kernels.training.merges import find_cheapest_merges, pair_splits_with_merges

_DONORS_PER_SPLIT = 2  # the clusters that a refresh considers merging, for each center that it must move


class BalancedCenters(NamedTuple):
    """The result of `balance_centers`."""

    centers: np.ndarray  # (n_clusters, n_features) float64
    is_active: np.ndarray  # (n_clusters,) bool; the other centers are unchanged
    neighbors: np.ndarray | None = None  # (n_clusters, n_neighbors) int32; None without training
    penalties: np.ndarray | None = None  # (n_clusters,) float64, if labeling should use them
    split_count: int = 0
    merge_count: int = 0


class _SizeLimits(NamedTuple):
    """Numbers of rows."""

    mean: float
    penalty: float  # above which a cluster is penalized
    split: float  # above which a cluster is oversized; no merge may exceed it


class _ClusterLoads(NamedTuple):
    """Arrays of shape (n_clusters,), which include the rows of inactive clusters."""

    sizes: np.ndarray
    weights: np.ndarray
    margins: np.ndarray  # the mean squared distance that a row would add at its second center

    def get_eviction_costs(self) -> np.ndarray:
        """Return the weighted cost of sending one row of each cluster to its second center."""
        return self.margins * self.weights / np.maximum(self.sizes, 1)


class _Iterate(NamedTuple):
    state: TrainingState
    loads: _ClusterLoads
    penalties: np.ndarray  # under which the rows chose their clusters
    merge_count: int


def _get_size_limits(problem: FitProblem) -> _SizeLimits:
    budget = problem.budget.sizes
    mean = float(problem.dataset.group_counts.sum()) / problem.n_clusters
    if problem.config.max_cluster_size is None:
        return _SizeLimits(mean, np.inf, budget.default_split_ratio * mean)
    limit = max(budget.limit_fraction * problem.config.max_cluster_size, mean)
    return _SizeLimits(mean, limit, max(limit, budget.min_split_ratio * mean))


def select_active_clusters(problem: FitProblem, centers: np.ndarray, labeling: Labeling) -> np.ndarray:
    """Return the mask of the clusters that a refresh trains: those with many new rows, and those to split or merge."""
    budget = problem.budget.sizes
    limits = _get_size_limits(problem)
    sizes = labeling.sizes
    is_active = (sizes - labeling.unchanged_sizes >= budget.min_new_fraction * sizes) | np.isnan(centers[:, 0])
    is_active |= sizes > limits.split
    n_missing = int((np.ceil(sizes / limits.split) - 1).sum())  # an empty cluster counts as -1
    order = np.argsort(sizes, kind="stable")[np.count_nonzero(sizes == 0) :]
    n_starved = np.count_nonzero(sizes[order] < budget.starved_ratio * limits.mean)
    is_active[order[: max(n_starved, _DONORS_PER_SPLIT * n_missing)]] = True
    is_active[order[::-1][:n_starved]] = True
    return is_active


def balance_centers(
    problem: FitProblem, centers: np.ndarray, labeling: Labeling, is_active: np.ndarray
) -> BalancedCenters:
    """Train the centers of the mask `is_active`, and of the clusters that empty ones split. It takes one pass.

    A row of NaN in `centers` is a cluster without a center yet. `labeling` holds each row's first cluster.
    """
    budget = problem.budget.sizes
    empty_clusters = np.flatnonzero(labeling.sizes == 0)
    split_counts = apportion_centers(labeling.sizes, len(empty_clusters))
    is_active = is_active | (split_counts > 0) | (labeling.sizes == 0)
    if not is_active.any():
        return BalancedCenters(centers, is_active)
    rows = gather_rows(problem, centers, labeling, is_active)
    with problem.context.memory.reserve(rows.resident_bytes):
        state = start_training(problem, rows, centers, is_active, empty_clusters, split_counts)
        split_count = int(np.count_nonzero(state.weights[empty_clusters]))
        trainer = _Trainer(problem, rows, np.where(is_active, 0, labeling.sizes))
        state = trainer.train(state, budget.max_iterations if is_active.all() else budget.max_refresh_iterations)
    uses_penalties = np.mean(trainer.penalties > 0) >= budget.min_penalized_fraction
    return BalancedCenters(
        centers=_update_centers(problem, centers, state),
        is_active=is_active,
        neighbors=state.neighbors,
        penalties=trainer.penalties if uses_penalties else None,
        split_count=split_count + trainer.merge_count,
        merge_count=trainer.merge_count,
    )


def move_centers_to_means(
    problem: FitProblem, centers: np.ndarray, labeling: Labeling, is_active: np.ndarray
) -> np.ndarray:
    """Return `centers`, with those of the mask `is_active` at the means of their training rows. It takes one pass."""
    is_active = is_active & (labeling.sizes > 0)
    if not is_active.any():
        return centers
    rows = gather_rows(problem, centers, labeling, is_active)
    with problem.context.memory.reserve(rows.resident_bytes):
        state = start_training(problem, rows, centers, is_active, np.empty(0, int), np.zeros(len(centers), int))
    return _update_centers(problem, centers, state)


def _update_centers(problem: FitProblem, centers: np.ndarray, state: TrainingState) -> np.ndarray:
    updated = centers.copy()
    updated[~state.is_frozen] = problem.project_centers(state.means[~state.is_frozen].astype(np.float64))
    return updated


class _Trainer:
    """The iterations, with the penalties and the count of merged rows that they accumulate."""

    def __init__(self, problem: FitProblem, rows: ClusterRows, inactive_sizes: np.ndarray) -> None:
        self._problem = problem
        self._rows = rows
        self._inactive_sizes = inactive_sizes
        self._limits = _get_size_limits(problem)
        self._mergeable_row_count = np.inf
        if problem.config.max_changed_fraction is not None:
            self._mergeable_row_count = problem.budget.sizes.merge_change_fraction * get_change_limit(problem)
        self.penalties = np.zeros(problem.n_clusters)
        self.merge_count = 0

    def train(self, state: TrainingState, n_iterations: int) -> TrainingState:
        """Return the best iterate: in a dense region, further Lloyd steps may make the sizes uneven again."""
        problem = self._problem
        budget = problem.budget.sizes
        state = update_neighbors(problem, state)
        best = None
        for remaining_count in reversed(range(n_iterations)):
            previous_cost = state.cost
            state = run_iteration(
                problem,
                self._rows.training_set,
                copy.replace(state, shifts=None),  # momentum would make the penalties oscillate
                self._rows.task_bytes,
                proposes_splits=False,
                penalties=self.penalties,
            )
            loads = self._measure_loads(state)
            if best is None or self._is_improvement(best, state, loads):
                best = _Iterate(copy.replace(state, means=state.means.copy()), loads, self.penalties, self.merge_count)
            if not remaining_count:
                break
            self._update_penalties(loads)
            swaps = self._plan_swaps(state, loads) if remaining_count >= budget.final_iterations else None
            if swaps is not None and len(swaps.sources):
                self.penalties[swaps.splits.clusters] /= 2
                self.penalties[swaps.sources] = self.penalties[swaps.splits.clusters]
                state = apply_swaps(state, swaps)
                if not state.is_frozen.any():
                    state = update_neighbors(problem, state)
            elif not self.penalties.any() and previous_cost - state.cost <= problem.config.tol * state.cost:
                break
        assert best is not None
        state, loads, self.penalties, self.merge_count = best
        self._duplicate_centers(state, loads)
        return state

    def _is_improvement(self, best: _Iterate, state: TrainingState, loads: _ClusterLoads) -> bool:
        limit = self._problem.config.max_cluster_size or self._limits.split
        added_excess = np.maximum(loads.sizes - limit, 0).sum() - np.maximum(best.loads.sizes - limit, 0).sum()
        row_cost = self._problem.budget.sizes.excess_cost_factor * np.median(loads.get_eviction_costs())
        return bool(state.cost + row_cost * added_excess <= best.state.cost)

    def _update_penalties(self, loads: _ClusterLoads) -> None:
        """A penalty of a fraction of the mean margin sheds about that fraction of a cluster's rows."""
        budget = self._problem.budget.sizes
        excess_fractions = np.maximum(1 - self._limits.penalty / np.maximum(loads.sizes, 1), -1)
        steps = budget.penalty_step * loads.margins * excess_fractions
        self.penalties = np.maximum(self.penalties + steps, budget.min_retained_penalty * self.penalties)
        self.penalties[(steps < 0) & (self.penalties < budget.negligible_penalty * loads.margins)] = 0

    def _measure_loads(self, state: TrainingState) -> _ClusterLoads:
        dataset = self._problem.dataset
        mean_weight = dataset.group_weights.sum() / dataset.group_counts.sum()
        with np.errstate(divide="ignore", invalid="ignore"):
            margins = state.removal_costs / state.weights
        is_measured = np.isfinite(margins) & (margins > 0) & ~state.is_frozen
        default_margin = np.median(margins[is_measured]) if is_measured.any() else 0.0
        return _ClusterLoads(
            sizes=self._inactive_sizes + count_training_rows(self._problem, self._rows, state),
            weights=mean_weight * self._inactive_sizes + state.weights,
            margins=np.where(is_measured, margins, default_margin),
        )

    def _find_merges(self, state: TrainingState, loads: _ClusterLoads) -> tuple[np.ndarray, np.ndarray]:
        """Return the cost of removing each cluster, infinite if it must stay, and the cluster that takes its rows."""
        assert state.neighbors is not None
        sizes = loads.sizes
        neighbors = state.neighbors[:, : self._problem.budget.large_k.merge_neighbors + 1]
        own_indices = np.arange(len(sizes), dtype=np.int32)[:, None]
        can_merge = (sizes[neighbors] + sizes[:, None] <= self._limits.split) & ~state.is_frozen[:, None]
        can_merge &= sizes[neighbors] >= sizes[:, None]  # the larger cluster keeps its number
        costs, partners = find_cheapest_merges(
            state.means, loads.weights, np.where(can_merge, neighbors, own_indices), np.zeros(len(sizes), bool)
        )
        return np.where(np.isfinite(costs), np.minimum(costs, state.removal_costs), np.inf), partners

    def _count_affordable_merges(self, merged_sizes: np.ndarray) -> int:
        """Return how many leading merges `max_changed_fraction` allows, and record them."""
        count = int(np.count_nonzero(merged_sizes.cumsum() <= self._mergeable_row_count))
        self._mergeable_row_count -= merged_sizes[:count].sum()
        self.merge_count += count
        return count

    def _plan_swaps(self, state: TrainingState, loads: _ClusterLoads) -> Swaps | None:
        problem = self._problem
        limits = self._limits
        merge_costs, partners = self._find_merges(state, loads)
        is_selected = (loads.sizes > limits.mean) & ~state.is_frozen
        if not is_selected.any() or np.isinf(merge_costs).all():
            return None
        splits = propose_splits(problem, self._rows, state, is_selected)
        sizes = loads.sizes[splits.clusters]
        separated_sizes = sizes * splits.weights / loads.weights[splits.clusters]
        relieved_sizes = np.where(
            sizes > limits.split, np.minimum(sizes - min(limits.penalty, limits.split), separated_sizes), 0
        )
        eviction_costs = relieved_sizes * loads.get_eviction_costs()[splits.clusters]
        gains = splits.gains + problem.budget.sizes.excess_cost_factor * eviction_costs
        min_gain = problem.budget.large_k.min_warm_swap_gain * state.cost / np.count_nonzero(~state.is_frozen)
        selected, sources = pair_splits_with_merges(splits.clusters, gains, merge_costs, partners, min_gain)
        count = self._count_affordable_merges(loads.sizes[sources])
        selected = selected[:count]
        sources = sources[:count]
        return Swaps(sources, partners[sources], splits.take(selected), gains[selected] - merge_costs[sources])

    def _duplicate_centers(self, state: TrainingState, loads: _ClusterLoads) -> None:
        """Copy the center of a cluster that is still several times too large, as one of equal rows is, in place."""
        limit = self._problem.config.max_cluster_size
        if limit is None:
            return
        n_clusters = len(loads.sizes)
        n_copies = np.where(loads.sizes > self._limits.split, np.rint(loads.sizes / limit) - 1, 0).clip(0)
        originals = np.repeat(np.arange(n_clusters), n_copies.astype(int))
        merge_costs, partners = self._find_merges(state, loads)
        copies = n_clusters + np.arange(len(originals))  # each is paired as a cluster of its own, which cannot merge
        gains = self._problem.budget.sizes.excess_cost_factor * limit * loads.get_eviction_costs()[originals]
        selected, sources = pair_splits_with_merges(
            copies, gains, np.append(merge_costs, np.full(len(copies), np.inf)), np.append(partners, copies), 0.0
        )
        count = self._count_affordable_merges(loads.sizes[sources])
        state.means[sources[:count]] = state.means[originals[selected[:count]]]
