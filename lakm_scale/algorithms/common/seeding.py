"""Choose centers from the rows alone: k-means++ and farthest-point seeding."""

import numpy as np

from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.sampling import split_into_tasks

_FLOAT64_WORK_FACTOR = 8  # the work of an exact float64 distance, relative to one in the search kernels


def seed_kmeans_plus_plus(
    problem: FitProblem, rows: WeightedRows, n_clusters: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw (n_clusters, n_features) float64 centers from `rows`, each in proportion to its weighted cost.

    The first centers are each the best of a few draws (greedy k-means++). Later ones are drawn in batches.
    """
    budget = problem.budget.seeding
    points = rows.points
    n_trials = 2 + int(np.log(n_clusters))  # as in scikit-learn
    batches = [points[sample_indices(rows.apply_weights(np.ones(len(points))), 1, rng)].astype(np.float64)]
    costs = compute_min_costs(problem, points, batches[0])
    n_chosen = 1
    while n_chosen < n_clusters:
        if n_chosen < budget.sequential_centers:
            trials = points[sample_indices(rows.apply_weights(costs), n_trials, rng)].astype(np.float64)
            trial_costs = np.minimum(_compute_cost_matrix(problem, points, trials).T, costs)
            best = rows.apply_weights(trial_costs).sum(axis=1).argmin()
            batch = trials[best : best + 1]
            costs = trial_costs[best]
        else:
            n_draws = min(n_chosen // budget.batch_divisor, n_clusters - n_chosen)
            batch = points[np.unique(sample_indices(rows.apply_weights(costs), n_draws, rng))].astype(np.float64)
            costs = np.minimum(costs, compute_min_costs(problem, points, batch))
        batches.append(batch)
        n_chosen += len(batch)
    return np.concatenate(batches)


def select_farthest_rows(problem: FitProblem, points: np.ndarray, centers: np.ndarray, count: int) -> np.ndarray:
    """Return `count` rows of `points` as float64 centers, each the farthest from `centers` and those before it.

    Later ones are selected in batches, whose rows may be near each other.
    """
    budget = problem.budget.seeding
    batches = []
    costs = compute_min_costs(problem, points, centers)
    n_chosen = 0
    while n_chosen < count:
        batch_size = 1 if n_chosen < budget.sequential_centers else n_chosen // budget.batch_divisor
        batch_size = min(batch_size, count - n_chosen)
        farthest = np.array([costs.argmax()]) if batch_size == 1 else np.argsort(-costs, kind="stable")[:batch_size]
        batch = points[farthest].astype(np.float64)
        costs = np.minimum(costs, compute_min_costs(problem, points, batch))
        batches.append(batch)
        n_chosen += len(batch)
    return np.concatenate(batches)


def compute_min_costs(problem: FitProblem, points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the exact (n_rows,) float64 cost of each row of `points` at its nearest center."""
    labels = np.zeros(len(points), np.int32) if len(centers) == 1 else assign_rows(problem, points, centers).labels
    return problem.metric.compute_costs(points, centers, labels)


def sample_indices(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` indices with replacement, in proportion to `weights`, or uniformly if they are all 0."""
    cumulative_weights = np.cumsum(weights)
    if not cumulative_weights[-1] > 0:
        return rng.integers(len(weights), size=count)
    draws = rng.random(count) * cumulative_weights[-1]
    return np.searchsorted(cumulative_weights, draws, "right").clip(max=len(weights) - 1)


def _compute_cost_matrix(problem: FitProblem, points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    slices = split_into_tasks(points, _FLOAT64_WORK_FACTOR * len(centers))
    blocks = problem.map_tasks(lambda rows: problem.metric.compute_pairwise_costs(points[rows], centers), slices)
    return np.concatenate(blocks)
