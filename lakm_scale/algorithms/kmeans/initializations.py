"""The initial centers among which `method="auto"` chooses, for k-means and for k-median."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.alpha_grid import DEFAULT_ALPHA_GRID
from lakm_scale.algorithms.common.label_means import compute_label_means
from lakm_scale.algorithms.common.model_selection import select_lowest_cost
from lakm_scale.algorithms.common.seeding import seed_kmeans_plus_plus
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.kmeans import fast_filtering, mean
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.center_count import adjust_center_count
from lakm_scale.algorithms.refinement.passes import INIT_NAME
from lakm_scale.algorithms.refinement.preference import measure_agreement
from lakm_scale.dataset.sampling import StratifiedSample

UNSUPERVISED_INIT_NAME = "k-means++"


class Initialization(NamedTuple):
    name: str
    centers: np.ndarray  # (n_clusters, n_features) float64


def get_search_sample(problem: FitProblem) -> StratifiedSample:
    """Return the prefix of the sample on which initializations are seeded and repaired."""
    budget = problem.budget.initialization
    min_rows, max_rows = (rows * problem.n_clusters for rows in budget.search_rows_per_center)
    return problem.sample.take_prefix(max(budget.min_search_rows, int(np.clip(budget.search_rows, min_rows, max_rows))))


def build_initializations(
    problem: FitProblem, search_sample: StratifiedSample
) -> tuple[list[Initialization], float | None]:
    """Return the initializations, and the alpha that Fast-Filtering selected (None without predictions).

    In order, they are the user's `init`, Fast-Filtering, the label means and k-means++. Only the last always exists.
    """
    initializations = []
    alpha = None
    if problem.config.init is not None:
        initializations.append(Initialization(INIT_NAME, problem.config.init))
    if (search_sample.groups < search_sample.n_groups).any():
        supervised, alpha = _build_supervised_initializations(problem, len(search_sample))
        initializations += supervised
    seeds = seed_kmeans_plus_plus(problem, WeightedRows.from_sample(search_sample), problem.n_clusters, problem.rng)
    return [*initializations, Initialization(UNSUPERVISED_INIT_NAME, seeds)], alpha


def select_initialization(problem: FitProblem, initializations: Sequence[tuple[str, np.ndarray]]) -> Initialization:
    """Return the (name, centers) pair of the lowest cost on the sample, and record every cost."""
    names, all_centers = zip(*initializations, strict=True)
    best_index = select_lowest_cost(problem, names, all_centers.__getitem__)
    return Initialization(names[best_index], all_centers[best_index])


def get_informative_start(problem: FitProblem, initializations: Sequence[tuple[str, np.ndarray]]) -> np.ndarray | None:
    """Return the centers of Fast-Filtering, or None if they agree with the predictions little better than chance."""
    centers = dict(initializations).get(fast_filtering.NAME)
    return centers if centers is not None and measure_agreement(problem, centers).fraction else None


def _build_supervised_initializations(problem: FitProblem, n_search_rows: int) -> tuple[list[Initialization], float]:
    budget = problem.budget.initialization
    sample = problem.sample.take_prefix(max(n_search_rows, budget.filtering_rows_per_center * problem.n_clusters))
    row_visits = problem.get_row_visit_budget(budget.alpha_work_fraction)
    n_budgeted_alphas = row_visits // (budget.visits_per_alpha * len(sample))
    alphas = problem.config.alpha_grid
    if alphas is None:
        n_alphas = min(n_budgeted_alphas, budget.max_alpha_centers // problem.n_clusters)
        n_alphas = int(np.clip(n_alphas, budget.min_alphas, budget.max_alphas))
        alphas = np.linspace(DEFAULT_ALPHA_GRID[0], DEFAULT_ALPHA_GRID[-1], n_alphas)
    pivots, alpha = fast_filtering.search_alpha_grid(problem, sample, alphas)
    trimmed_means = fast_filtering.compute_trimmed_means(problem, sample.to_dataset(), pivots, alpha)
    initializations = [Initialization(fast_filtering.NAME, adjust_center_count(problem, trimmed_means))]
    # The smallest default alpha gives nearly the label means, so a tight budget omits them.
    if n_budgeted_alphas >= budget.max_alphas or problem.config.alpha_grid is not None:
        label_means = compute_label_means(problem, sample.to_dataset())
        initializations.append(Initialization(mean.NAME, adjust_center_count(problem, label_means)))
    return initializations, alpha
