"""The default k-means method: improve several initializations on the sample, and keep one of the best.

The papers' methods alone can cost 50 times the optimum, when the wrong predictions of large clusters outnumber the
rows of small ones, and Lloyd steps do not always recover from that. So here the predictions only propose
initializations, and one that ignores them competes too. `search_centers` runs these stages:

1. Initialize from `init`, Fast-Filtering, the label means and k-means++ (`initializations`).
2. Repair each initialization by merge-and-split search on a prefix of the sample.
3. Anneal the best ones with mini-batch steps on the complete sample.
4. Add finalists that stay close to the predictions. Among the finalists within `tol` of the lowest cost, select the
   one that keeps the most predictions (`refinement.preference`).
5. Relocate centers to clusters that the prefix missed, and take a Lloyd step on a larger sample.
6. Reorder the centers to match the predicted labels.

The full passes follow in `refinement.passes.assign_and_refine`. All limits are in `budget.AutoBudget`.
With many clusters, `large_k.training` replaces all of this.
"""

from functools import partial
from itertools import permutations
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.augmented import make_search_method
from lakm_scale.algorithms.budget import SamplingBudget, SearchBudget
from lakm_scale.algorithms.common.assignment import assign_dataset
from lakm_scale.algorithms.common.label_matching import align_centers_to_labels
from lakm_scale.algorithms.common.seeding import compute_min_costs, seed_kmeans_plus_plus
from lakm_scale.algorithms.common.weighted_rows import WeightedRows
from lakm_scale.algorithms.kmeans import fast_filtering
from lakm_scale.algorithms.kmeans.initializations import (
    UNSUPERVISED_INIT_NAME,
    Initialization,
    build_initializations,
    get_informative_start,
    get_search_sample,
    select_initialization,
)
from lakm_scale.algorithms.kmeans.objectives import KMEANS_REFINER
from lakm_scale.algorithms.large_k.method import add_large_k_training
from lakm_scale.algorithms.method import SearchOutcome
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement import passes
from lakm_scale.algorithms.refinement.lloyd import anneal_centers, run_lloyd_steps
from lakm_scale.algorithms.refinement.merge_split import run_merge_split_search
from lakm_scale.algorithms.refinement.preference import (
    CONSENSUS_SUFFIX,
    REFINED_SUFFIX,
    Finalist,
    run_consensus_steps,
    select_finalist,
)
from lakm_scale.algorithms.refinement.relocation import relocate_centers
from lakm_scale.algorithms.refinement.top_cost_requests import make_large_top_cost_request

# This method runs no quantile search on the dataset, so a smaller sample of a large input is enough.
BUDGET = SearchBudget(sampling=SamplingBudget(rows_per_sampled_row=768))


class _RepairTask(NamedTuple):
    name: str
    centers: np.ndarray | None  # None for a new k-means++ seeding
    rng: np.random.Generator


class _RepairedCenters(NamedTuple):
    name: str  # of the initialization
    centers: np.ndarray
    cost: float  # on the search rows


class _AnnealingPlan(NamedTuple):
    n_runs: int
    row_visits: int  # of each run
    batch_rows: int


def search_centers(problem: FitProblem) -> SearchOutcome:
    """Run the stages that the module docstring lists. Without `refine`, select the best initialization instead."""
    search_sample = get_search_sample(problem)
    with problem.context.profile_phase("starts"):
        initializations, alpha = build_initializations(problem, search_sample)
    with problem.context.profile_phase("refine"):
        if problem.config.refine:
            best_finalist = _find_best_finalist(problem, initializations, WeightedRows.from_sample(search_sample))
            name = best_finalist.initialization_name
            is_converged = best_finalist.name.endswith((REFINED_SUFFIX, CONSENSUS_SUFFIX))
            centers = _relocate_on_sample(problem, best_finalist.centers, is_converged)
            centers = passes.refine_on_larger_sample(problem, centers)
        else:
            name, centers = select_initialization(problem, initializations)
        return SearchOutcome(name, align_centers_to_labels(problem, centers), alpha)


def _find_best_finalist(
    problem: FitProblem, initializations: list[Initialization], search_rows: WeightedRows
) -> Finalist:
    """Run stages 2 to 4."""
    filtered_centers = get_informative_start(problem, initializations)
    plan = _plan_annealing(problem, has_informative_predictions=filtered_centers is not None)
    ranked, are_identical = _repair_initializations(problem, initializations, search_rows, plan.n_runs)

    # The initializations that use `init` or the predictions mostly end alike, so only the best of them continues.
    best = next((result for result in ranked if result.name != UNSUPERVISED_INIT_NAME), ranked[0])
    if are_identical:  # annealing would find no other minimum
        sample_rows = WeightedRows.from_sample(problem.sample)
        centers, _ = run_lloyd_steps(problem, sample_rows, best.centers, problem.budget.auto.convergence_steps)
        candidates = [(f"{best.name}, converged", centers)]
    else:
        shortlist = [result for result in ranked if result.name == UNSUPERVISED_INIT_NAME or result is best]
        candidates = _anneal_shortlist(problem, shortlist, plan)

    if len(search_rows.points) == len(problem.sample):
        competing = ranked if problem.config.init is None else ranked[:1]
        candidates = [(f"{result.name}, repaired", result.centers) for result in competing] + candidates
    else:  # they would be evaluated on the rows that they were fitted to, and win by overfitting: only report them
        scale = problem.dataset.group_weights.sum() / search_rows.total_weight
        for result in ranked:
            problem.recorder.record(f"{result.name}, repaired", float(scale * result.cost), is_estimate=True)

    finalists = [Finalist.measure(problem, name, centers) for name, centers in candidates]
    return select_finalist(problem, finalists + _make_prediction_finalists(problem, filtered_centers, finalists))


def _plan_annealing(problem: FitProblem, has_informative_predictions: bool) -> _AnnealingPlan:
    """Divide the annealing budget into runs."""
    budget = problem.budget.auto
    n_sample_rows = len(problem.sample)
    min_visits, max_visits = (visits * n_sample_rows for visits in budget.run_visits_per_row)
    run_visits = int(np.clip(problem.get_row_visit_budget(budget.run_work_fraction), min_visits, max_visits))
    run_visits = min(run_visits, budget.max_run_visits_per_center * problem.n_clusters)

    if problem.config.init is not None:
        max_runs = 1  # the user expects an update: another minimum of slightly lower cost would relabel most rows
    elif problem.sample.points.size <= budget.tiny_sample_values:
        max_runs = budget.max_tiny_runs
    else:
        max_runs = budget.max_runs
    total_visits = problem.get_row_visit_budget(budget.total_work_fraction)
    if has_informative_predictions:
        total_visits -= budget.prediction_finalist_visits * n_sample_rows
    n_runs = int(np.clip(total_visits // run_visits, 1, max_runs))

    min_batch_rows, max_batch_rows = (rows * problem.n_clusters for rows in budget.batch_rows_per_center)
    batch_rows = int(np.clip(budget.batch_rows, min_batch_rows, max(max_batch_rows, budget.min_batch_row_limit)))
    return _AnnealingPlan(n_runs, run_visits, batch_rows)


def _repair_initializations(
    problem: FitProblem, initializations: list[Initialization], search_rows: WeightedRows, n_annealing_runs: int
) -> tuple[list[_RepairedCenters], bool]:
    """Repair each initialization, and one more k-means++ seeding for each annealing run that would have none.

    Returns the results from best to worst, and whether they are all identical.
    """
    n_shortlisted = min(len(initializations), 2)  # k-means++, and the best of the others
    sources = [*initializations, *[(UNSUPERVISED_INIT_NAME, None)] * (n_annealing_runs - n_shortlisted)]
    rngs = problem.rng.spawn(len(sources))
    tasks = [_RepairTask(name, centers, rng) for (name, centers), rng in zip(sources, rngs, strict=True)]
    repair = partial(_repair_centers, problem, search_rows)
    # If the initializations and one extra seeding end at the same centers, more seedings would too.
    n_first_tasks = len(initializations) + 1
    results = problem.context.map(repair, tasks[:n_first_tasks])
    are_identical = _are_identical(problem, search_rows, results)
    if not are_identical:
        results += problem.context.map(repair, tasks[n_first_tasks:])

    displacement_gain = problem.budget.auto.displacement_gain
    cost_multipliers = {passes.INIT_NAME: 1 - displacement_gain}
    if n_annealing_runs == 1:
        cost_multipliers[UNSUPERVISED_INIT_NAME] = 1 + displacement_gain
    return sorted(results, key=lambda result: result.cost * cost_multipliers.get(result.name, 1)), are_identical


def _repair_centers(problem: FitProblem, search_rows: WeightedRows, task: _RepairTask) -> _RepairedCenters:
    centers = task.centers
    if centers is None:
        centers = seed_kmeans_plus_plus(problem, search_rows, problem.n_clusters, task.rng)
    sparsity = _get_sparsity(problem, len(search_rows.points), task.name)
    centers, cost = run_merge_split_search(problem, search_rows, centers, task.rng, sparsity)
    return _RepairedCenters(task.name, centers, cost)


def _get_sparsity(problem: FitProblem, n_search_rows: int, initialization_name: str) -> float:
    """Return the `sparsity` of `run_merge_split_search`, which rises from 0 to 1 as the rows for each center fall."""
    if n_search_rows == len(problem.sample):
        return 0.0
    if initialization_name == passes.INIT_NAME:  # it may have been fitted to far more rows
        return 1.0
    rows_per_center = n_search_rows / problem.n_clusters
    return float(np.interp(rows_per_center, problem.budget.initialization.search_rows_per_center, [1, 0]))


def _are_identical(problem: FitProblem, search_rows: WeightedRows, results: list[_RepairedCenters]) -> bool:
    """Return whether there are several results, and their centers differ by a small fraction of a row's cost."""
    first, *others = results
    tolerance = problem.sample_tolerance / problem.budget.auto.identity_divisor * first.cost / search_rows.total_weight
    return bool(others) and all(
        compute_min_costs(problem, points, centers).mean() <= tolerance
        for other in others
        for points, centers in permutations([first.centers, other.centers])
    )


def _anneal_shortlist(
    problem: FitProblem, shortlist: list[_RepairedCenters], plan: _AnnealingPlan
) -> list[tuple[str, np.ndarray]]:
    """Anneal the first `plan.n_runs` entries of `shortlist`. Returns the candidate name and the centers of each."""
    sample_rows = WeightedRows.from_sample(problem.sample)
    rngs = problem.rng.spawn(plan.n_runs)

    def anneal_entry(index: int) -> tuple[str, np.ndarray]:
        name, centers, _ = shortlist[index]
        is_init = name == passes.INIT_NAME
        batch_rows = plan.row_visits // problem.budget.auto.init_batches if is_init else plan.batch_rows
        centers = anneal_centers(problem, sample_rows, centers, plan.row_visits, batch_rows, rngs[index])
        return f"{name}, annealed", centers

    return problem.context.map(anneal_entry, range(min(len(shortlist), plan.n_runs)))


def _make_prediction_finalists(
    problem: FitProblem, filtered_centers: np.ndarray | None, other_finalists: list[Finalist]
) -> list[Finalist]:
    """Return finalists that stay close to informative predictions: refined Fast-Filtering, and consensus centers.

    `filtered_centers` is the result of `get_informative_start`.
    """
    budget = problem.budget.auto
    # Means of m sampled rows cost about 1 / m more than exact ones. Steps that gain far less only fit that noise.
    sampling_error = problem.n_clusters * max(1 / len(problem.sample) - 1 / problem.dataset.group_counts.sum(), 0)

    def make_refined_finalist(name: str, centers: np.ndarray) -> Finalist:
        return Finalist.measure(problem, name, passes.refine_on_sample(problem, centers, min_gain=sampling_error / 2))

    finalists = []
    if filtered_centers is not None:
        finalists.append(make_refined_finalist(fast_filtering.NAME + REFINED_SUFFIX, filtered_centers))
    closest = max(finalists + other_finalists, key=lambda finalist: finalist.agreement.fraction)
    stage_visits = problem.get_row_visit_budget(problem.budget.work.sample_stage_fraction)
    if closest.agreement.fraction and len(problem.sample) <= budget.max_consensus_overrun * stage_visits:
        n_steps = int(np.clip(passes.get_sample_step_budget(problem) // 2, 1, budget.max_consensus_steps))
        centers = run_consensus_steps(problem, closest, n_steps)
        finalists.append(make_refined_finalist(closest.initialization_name + CONSENSUS_SUFFIX, centers))
    return finalists


def _relocate_on_sample(problem: FitProblem, centers: np.ndarray, is_converged: bool) -> np.ndarray:
    """Give a center to each cluster of the sample that the search rows missed, and converge on the sample.

    `is_converged` means that `centers` have already had the Lloyd steps that the budget allows.
    """
    dataset = problem.sample.to_dataset(problem.n_clusters)
    previous_cost = np.inf
    for _ in range(problem.budget.passes.max_passes):
        request = make_large_top_cost_request(problem, centers, dataset.n_rows)
        result = assign_dataset(problem.context, dataset, centers, request)
        cost = result.totals.cost
        centers, gain = relocate_centers(problem, centers, result.totals, result.top_cost_rows)
        # `gain` is infinite after any swap. Small swaps always exist, so the previous round must have gained too.
        if min(gain, previous_cost - cost) <= problem.budget.auto.min_relocation_gain * cost:
            break
        previous_cost = cost
        is_converged = False
    return centers if is_converged else passes.refine_on_sample(problem, centers, min_steps=0)


METHOD = add_large_k_training(make_search_method(KMEANS_REFINER, search_centers=search_centers, budget=BUDGET))
