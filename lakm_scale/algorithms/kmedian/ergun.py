"""The k-median algorithm of Ergun et al. (2022), "Learning-Augmented k-means Clustering".

Each center is the median of ln(k / alpha)^2 / alpha^4 random rows of its predicted cluster, or of all its rows if it
has fewer. Values of alpha are compared on the sample; the dataset is read only if the best one requires more rows.
"""

from functools import cache

import numpy as np

from lakm_scale.algorithms.augmented import make_estimator_method
from lakm_scale.algorithms.common.alpha_grid import resolve_alpha_grid
from lakm_scale.algorithms.common.model_selection import select_best_alpha
from lakm_scale.algorithms.kmedian.exact_medians import compute_exact_medians, estimate_exact_median_stages
from lakm_scale.algorithms.kmedian.median_refinement import KMEDIAN_REFINER
from lakm_scale.algorithms.kmedian.medians import compute_medians, estimate_initial_medians, take_rows_per_group
from lakm_scale.algorithms.method import CenterEstimate
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.partitions import Block, HashWindow
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.rows.grouping import HASH_RANGE

NAME = "ergun"
_MIN_ALPHA = 1e-9  # keeps the sample size finite at alpha = 0
_ALL_ROWS_RATE = 1e200  # a sampling rate per unit of weight that selects every row, and does not overflow


def estimate_centers(problem: FitProblem) -> CenterEstimate:
    """Compute the sample medians for each alpha, and return those of lowest cost."""
    alpha_grid = resolve_alpha_grid(problem, NAME)
    dataset = problem.dataset
    sample = problem.sample
    sample_sizes = _compute_sample_sizes(dataset.n_groups, alpha_grid)
    sampled_counts = np.bincount(sample.groups, minlength=dataset.n_groups + 1)[:-1]
    available_sizes = np.minimum(sample_sizes, sampled_counts.max())
    with problem.context.profile_phase(NAME):
        initial_centers = estimate_initial_medians(problem, sample)

        @cache
        def compute_sample_medians(rows_per_group: float) -> np.ndarray:
            rows, groups = take_rows_per_group(sample, rows_per_group)
            return compute_medians(problem, rows, groups, initial_centers)

        best_index = select_best_alpha(
            problem, NAME, alpha_grid, lambda index: compute_sample_medians(available_sizes[index])
        )
        centers = compute_sample_medians(available_sizes[best_index])
        required_counts = np.minimum(sample_sizes[best_index], dataset.group_counts[:-1])
        if not sample.is_complete and (sampled_counts < required_counts).any():
            centers = _compute_dataset_medians(problem, sample_sizes[best_index], centers)
        return CenterEstimate(centers, float(alpha_grid[best_index]))


def _compute_sample_sizes(n_clusters: int, alpha_grid: np.ndarray) -> np.ndarray:
    alphas = np.maximum(alpha_grid, _MIN_ALPHA)
    return np.ceil(np.log(n_clusters / alphas) ** 2 / alphas**4)


def _compute_dataset_medians(problem: FitProblem, rows_per_group: float, initial_centers: np.ndarray) -> np.ndarray:
    """Return the medians of about `rows_per_group` rows of each predicted cluster, drawn from the dataset."""
    dataset = problem.dataset
    is_subsampled = (dataset.group_counts > rows_per_group) & (dataset.group_weights > 0)
    rates = np.full(len(is_subsampled), _ALL_ROWS_RATE)
    np.divide(rows_per_group, dataset.group_weights, out=rates, where=is_subsampled)
    window = HashWindow(int(problem.rng.integers(HASH_RANGE)), rates)
    if not is_subsampled[:-1].any():
        return compute_exact_medians(problem, initial_centers, _keep_weights, dataset.is_weighted)
    # Unweighted rows of one cluster all have the same sampling weight, which does not affect their median.
    compute_weights = window.compute_sampling_weights if dataset.is_weighted else _keep_weights
    return compute_exact_medians(problem, initial_centers, compute_weights, dataset.is_weighted, window)


def _keep_weights(block: Block) -> None:
    """The `WeightFunction` that leaves a block's weights unchanged."""


def _estimate_stages(problem: FitProblem) -> list[ResourceEstimate]:
    """All stages are optional, since the best alpha may require no more rows than the sample has."""
    if problem.estimate_sample().is_complete:
        return []
    dataset = problem.dataset
    stages = [dataset.estimate_pass("verify"), *estimate_exact_median_stages(problem, dataset.is_weighted)]
    return [stage.as_optional() for stage in stages]


METHOD = make_estimator_method(
    KMEDIAN_REFINER,
    NAME,
    estimate_centers=estimate_centers,
    estimate_stages=_estimate_stages,
    validate=lambda problem: resolve_alpha_grid(problem, NAME),
)
