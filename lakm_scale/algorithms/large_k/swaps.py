"""Merge-and-split repair among neighbors: move centers from where they save least to where they save most."""

import copy
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.large_k.budget import LargeKBudget
from lakm_scale.algorithms.large_k.state import TrainingState
from lakm_scale.algorithms.large_k.statistics import Splits
from lakm_scale.kernels.training.merges import add_means, find_cheapest_merges, pair_splits_with_merges


class Swaps(NamedTuple):
    """Each cluster `sources[i]` is merged into `targets[i]`, and its index is reused for the i-th of `splits`.

    No cluster appears twice, except that an empty source is its own target.
    """

    sources: np.ndarray
    targets: np.ndarray
    splits: Splits
    gains: np.ndarray  # the cost that each is expected to save


def plan_swaps(state: TrainingState, budget: LargeKBudget, min_gain: float) -> Swaps:
    """Select swaps that each save the fraction `min_gain` of the mean cluster's cost, after an iteration."""
    assert state.neighbors is not None
    weights = state.weights
    merge_costs, partners = find_cheapest_merges(
        state.means, weights, state.neighbors[:, : budget.merge_neighbors + 1], state.is_frozen
    )
    # The rows of a removed cluster need not all go to one neighbor.
    merge_costs = np.where(np.isfinite(merge_costs), np.minimum(merge_costs, state.removal_costs), np.inf)
    gains = np.where(state.is_frozen[state.splits.clusters], 0, state.splits.gains)
    splits, merged = pair_splits_with_merges(
        state.splits.clusters, gains, merge_costs, partners, min_gain * state.cost / len(weights)
    )
    is_heavier = weights[merged] > weights[partners[merged]]  # the heavier cluster keeps its index
    sources = np.where(is_heavier, partners[merged], merged)
    targets = np.where(is_heavier, merged, partners[merged])
    return Swaps(sources, targets, state.splits.take(splits), gains[splits] - merge_costs[merged])


def select_free_swaps(state: TrainingState, swaps: Swaps) -> Swaps:
    """Return the `swaps` whose source is empty or duplicates its target, so that no row would be labeled with it."""
    free = np.flatnonzero((state.means[swaps.sources] == state.means[swaps.targets]).all(axis=1))
    return Swaps(swaps.sources[free], swaps.targets[free], swaps.splits.take(free), swaps.gains[free])


def apply_swaps(state: TrainingState, swaps: Swaps) -> TrainingState:
    """Return the state after `swaps`. The next iteration assigns the rows of the split clusters."""
    sources, targets, splits, _ = swaps
    assert state.neighbors is not None
    means = state.means
    weights = state.weights.copy()
    add_means(means, weights, targets, means[sources], weights[sources])
    add_means(means, weights, splits.clusters, splits.means, -splits.weights)
    means[sources] = splits.means
    weights[sources] = splits.weights
    if state.shifts is not None:
        state.shifts[np.concatenate([sources, targets, splits.clusters])] = 0
    redirects = state.redirects.copy()
    redirects[sources] = targets
    siblings = state.siblings.copy()
    siblings[splits.clusters] = sources
    neighbors = redirects[state.neighbors]
    neighbors[sources] = neighbors[splits.clusters]
    return copy.replace(
        state, weights=np.maximum(weights, 0), neighbors=neighbors, redirects=redirects, siblings=siblings
    )
