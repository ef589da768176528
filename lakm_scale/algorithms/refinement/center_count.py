"""Turn one center for each predicted cluster into exactly `n_clusters` centers."""

import numpy as np

from lakm_scale.algorithms.common.seeding import seed_kmeans_plus_plus, select_farthest_rows
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.lloyd import run_lloyd_steps
from lakm_scale.algorithms.refinement.merge_split import run_merge_split_search


def adjust_center_count(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    """Map (n_groups, n_features) `centers` to (n_clusters, n_features) ones.

    Surplus centers are merged. A cluster without predictions keeps its `init` center, or else gets the sample row
    that is farthest from the other centers.
    """
    centers = problem.project_centers(centers)
    group_weights = problem.dataset.group_weights[:-1]
    has_rows = group_weights > 0
    if len(centers) > problem.n_clusters:
        return _merge_centers(problem, WeightedRows(centers[has_rows], group_weights[has_rows]))
    if has_rows.all() and len(centers) == problem.n_clusters:
        return centers
    centers = centers.copy()
    if needs_seeded_centers(problem):
        n_missing = problem.n_clusters - int(has_rows.sum())
        centers[~has_rows] = select_farthest_rows(problem, problem.sample.points, centers[has_rows], n_missing)
    elif problem.config.init is not None:
        centers[~has_rows] = problem.config.init[~has_rows]
    return centers


def needs_seeded_centers(problem: FitProblem) -> bool:
    """Return whether `adjust_center_count` takes centers from the sample."""
    dataset = problem.dataset
    is_merging = dataset.n_groups > problem.n_clusters
    return not is_merging and problem.config.init is None and not dataset.group_weights[:-1].all()


def _merge_centers(problem: FitProblem, centers: WeightedRows) -> np.ndarray:
    """Run k-means on the centers, each weighted by its predicted cluster."""
    seeds = seed_kmeans_plus_plus(problem, centers, problem.n_clusters, problem.rng)
    repaired, _ = run_merge_split_search(problem, centers, seeds, problem.rng)
    converged, _ = run_lloyd_steps(problem, centers, repaired, problem.budget.lloyd.max_steps)
    return converged
