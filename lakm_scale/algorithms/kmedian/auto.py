"""The default k-median method: the search of `kmeans.auto`, with medians for means and row swaps for repairs."""

from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.augmented import make_search_method
from lakm_scale.algorithms.common.assignment import assign_dataset
from lakm_scale.algorithms.common.label_matching import align_centers_to_labels
from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.kmeans import fast_filtering, initializations, mean
from lakm_scale.algorithms.kmeans.initializations import Initialization
from lakm_scale.algorithms.kmedian.median_refinement import (
    KMEDIAN_REFINER,
    SAMPLE_TOL_DIVISOR,
    estimate_outlier_thresholds,
    make_cost_accumulator,
    refine_on_sample,
)
from lakm_scale.algorithms.kmedian.medians import (
    compute_medians,
    estimate_initial_medians,
    run_median_lloyd_steps,
    take_rows_per_group,
)
from lakm_scale.algorithms.kmedian.relocation import relocate_centers
from lakm_scale.algorithms.method import SearchOutcome
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.center_count import adjust_center_count
from lakm_scale.algorithms.refinement.lloyd import anneal_centers
from lakm_scale.algorithms.refinement.merge_split import run_merge_split_search
from lakm_scale.algorithms.refinement.objectives import SumObjective
from lakm_scale.algorithms.refinement.preference import REFINED_SUFFIX, Finalist, select_finalist
from lakm_scale.algorithms.refinement.row_swaps import Coreset, run_row_swap_search
from lakm_scale.algorithms.refinement.top_cost_requests import make_large_top_cost_request
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN

UNSUPERVISED_INIT_NAME = "k-median++"
_INITIALIZATION_RTOL = 1e-2  # of the geometric medians of the predicted clusters, which Lloyd steps move anyway
_MAX_SEARCH_FINALISTS = 3  # two annealed initializations and one that is only repaired


class _RepairedInitialization(NamedTuple):
    name: str
    centers: np.ndarray
    cost: float  # on the search sample


class _FinalistTask(NamedTuple):
    initialization: _RepairedInitialization
    should_anneal: bool


def search_centers(problem: FitProblem) -> SearchOutcome:
    """Build several initializations and return the best, after repair and annealing if `config.refine`."""
    search_sample = initializations.get_search_sample(problem)
    with problem.context.profile_phase("starts"):
        kmeans_candidates, alpha = initializations.build_initializations(problem, search_sample)
        candidates = [_adapt_initialization(problem, search_sample, candidate) for candidate in kmeans_candidates]
    with problem.context.profile_phase("refine"):
        if problem.config.refine:
            name, centers = _search_initializations(problem, candidates, search_sample)
            centers = refine_on_sample(problem, _relocate_on_sample(problem, centers))
        else:
            name, centers = initializations.select_initialization(problem, candidates)
        return SearchOutcome(name, align_centers_to_labels(problem, centers), alpha)


def _adapt_initialization(
    problem: FitProblem, search_sample: StratifiedSample, initialization: Initialization
) -> Initialization:
    """Replace the means of the predicted clusters by their medians, and rename k-means++ for this metric."""
    if initialization.name == mean.NAME:
        rows, groups = take_rows_per_group(search_sample, np.inf)
        initial_centers = estimate_initial_medians(problem, search_sample)
        medians = compute_medians(problem, rows, groups, initial_centers, _INITIALIZATION_RTOL)
        return Initialization("median", adjust_center_count(problem, medians))
    if initialization.name == initializations.UNSUPERVISED_INIT_NAME:
        return Initialization(UNSUPERVISED_INIT_NAME, initialization.centers)
    return initialization


def _search_initializations(
    problem: FitProblem, candidates: list[Initialization], search_sample: StratifiedSample
) -> Initialization:
    """Repair all `candidates`, anneal the unsupervised one (the last) and the best other one, and select a result."""
    budget = problem.budget.medians
    coreset = Coreset(WeightedRows.from_sample(search_sample), search_sample.is_subsampled)
    # All finalists end on the same rows, so that none is favored for having been fitted to the rows that compare them.
    finalist_sample = problem.sample.take_prefix(budget.finalist_sample_factor * len(search_sample))
    finalist_rows = WeightedRows.from_sample(finalist_sample)

    repair_rngs = problem.rng.spawn(len(candidates))
    repaired = problem.context.map(
        lambda index: _repair_initialization(problem, coreset, candidates[index], repair_rngs[index]),
        range(len(candidates)),
    )
    *supervised, unsupervised = repaired
    get_cost = attrgetter("cost")
    tasks = [_FinalistTask(min(supervised, key=get_cost), should_anneal=True)] if supervised else []
    tasks.append(_FinalistTask(unsupervised, should_anneal=True))
    tasks.append(_FinalistTask(min(repaired, key=get_cost), should_anneal=False))
    finalist_rngs = problem.rng.spawn(_MAX_SEARCH_FINALISTS)

    def build_finalist(index: int) -> Initialization:
        initialization, should_anneal = tasks[index]
        centers = initialization.centers
        if should_anneal:
            centers = _perturb_centers(problem, centers, len(search_sample), finalist_rngs[index])
        centers = run_median_lloyd_steps(problem, finalist_rows, centers, budget.finalist_steps).centers
        return Initialization(f"{initialization.name}, {'annealed' if should_anneal else 'repaired'}", centers)

    finalists = problem.context.map(build_finalist, range(len(tasks)))
    filtered_centers = initializations.get_informative_start(problem, candidates)
    if filtered_centers is not None:
        min_relative_gain = problem.config.tol / SAMPLE_TOL_DIVISOR
        refined = run_median_lloyd_steps(
            problem, finalist_rows, filtered_centers, budget.repair_steps, min_relative_gain
        )
        finalists.append(Initialization(fast_filtering.NAME + REFINED_SUFFIX, refined.centers))
    best_finalist = select_finalist(problem, [Finalist.measure(problem, name, centers) for name, centers in finalists])
    return Initialization(best_finalist.initialization_name, best_finalist.centers)


def _repair_initialization(
    problem: FitProblem, coreset: Coreset, initialization: Initialization, rng: np.random.Generator
) -> _RepairedInitialization:
    n_steps = problem.budget.medians.repair_steps
    refined = run_median_lloyd_steps(problem, coreset.rows, initialization.centers, n_steps)
    swapped = run_row_swap_search(problem, coreset, refined.centers, SumObjective(), rng)
    if swapped.relative_gain > 0:
        refined = run_median_lloyd_steps(problem, coreset.rows, swapped.centers, n_steps)
    return _RepairedInitialization(initialization.name, refined.centers, refined.cost)


def _perturb_centers(
    problem: FitProblem, centers: np.ndarray, search_row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Run the k-means merges, splits and annealing on the inliers, since they use means; then return to medians."""
    budget = problem.budget.medians
    rows = WeightedRows.from_sample(problem.sample)
    row_count = len(rows.points)
    n_clusters = len(centers)
    visit_budget = problem.get_row_visit_budget(budget.annealing_pass_fraction)
    visit_count = min(
        problem.budget.auto.max_run_visits_per_center * n_clusters,
        int(np.clip(visit_budget, row_count, budget.max_annealing_epochs * row_count)),
    )
    min_batch_rows, max_batch_rows = np.multiply(problem.budget.auto.batch_rows_per_center, n_clusters)
    batch_rows = int(np.clip(problem.budget.auto.batch_rows, min_batch_rows, max_batch_rows))

    costs = compute_min_costs(problem, rows.points, centers)
    is_inlier = costs <= estimate_outlier_thresholds(costs[: budget.cost_quantile_rows])
    inliers = rows if is_inlier.all() else rows.take(np.flatnonzero(is_inlier))
    kmeans_problem = problem.with_config(metric=SQUARED_EUCLIDEAN)
    centers, _ = run_merge_split_search(kmeans_problem, inliers.take(slice(search_row_count)), centers, rng)
    centers = anneal_centers(kmeans_problem, inliers, centers, visit_count, batch_rows, rng)
    final_rows = rows.take(slice(budget.finalist_sample_factor * search_row_count))
    return run_median_lloyd_steps(problem, final_rows, centers, n_steps=1).centers


def _relocate_on_sample(problem: FitProblem, centers: np.ndarray) -> np.ndarray:
    """Move a center to each distant cluster that is in the sample but not in the search sample."""
    sample = problem.sample
    for _ in range(problem.budget.passes.max_passes):
        request = make_large_top_cost_request(problem, centers, len(sample))._replace(
            metric=problem.metric,
            make_accumulator=partial(make_cost_accumulator, problem.metric),
        )
        result = assign_dataset(problem.context, sample.to_dataset(len(centers)), centers, request)
        if result.top_cost_rows is None:
            break
        relocated_centers, gain = relocate_centers(
            problem,
            centers,
            result.totals.total_weights,
            result.top_cost_rows,
            sample_row_numbers=np.arange(len(sample)),
            is_subsampled=sample.is_subsampled[result.top_cost_rows.row_numbers],
        )
        if gain <= 0:
            break
        centers = relocated_centers
    return centers


METHOD = make_search_method(KMEDIAN_REFINER, search_centers=search_centers)
