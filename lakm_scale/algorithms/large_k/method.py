"""Make a k-means `Method` use large-k training for the problems on which that is faster."""

import copy
from collections.abc import Iterator
from functools import partial

import numpy as np

from lakm_scale.algorithms.augmented import estimate_verification, get_cost_scale
from lakm_scale.algorithms.common.assignment import AssignmentRequest
from lakm_scale.algorithms.common.dataset_search import SeedReader
from lakm_scale.algorithms.large_k.cells import StoredArray
from lakm_scale.algorithms.large_k.resources import estimate_training_resources
from lakm_scale.algorithms.large_k.training import TrainedCenters, train_centers
from lakm_scale.algorithms.method import LabelingSummary, Method, Solution
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.passes import INIT_NAME, BestLabeling, estimate_assignment_pass
from lakm_scale.dataset.label_output import LabelOutput
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.costs import select_cost_accumulator
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher


def add_large_k_training(method: Method) -> Method:
    """Return a method that runs `train_centers` if `uses_large_k_training`, and otherwise `method`."""
    return copy.replace(method, fit=partial(_fit, method), estimate_resources=partial(_estimate_resources, method))


def uses_large_k_training(problem: FitProblem) -> bool:
    """Return whether the problem has enough clusters. `alpha` and `refine=False` ask for Fast-Filtering's centers."""
    budget = problem.budget.large_k
    n_clusters = problem.n_clusters
    if not problem.config.refine or problem.config.alpha_grid is not None or n_clusters < budget.min_clusters:
        return False
    is_long = problem.dataset.n_rows > budget.max_rows_per_cluster * n_clusters
    return not is_long or n_clusters >= budget.min_clusters_at_any_size


def _fit(method: Method, problem: FitProblem, output: LabelOutput | None) -> Solution:
    if not uses_large_k_training(problem):
        return method.fit(problem, output)
    if problem.config.init is not None:
        problem = problem.with_config(init=problem.project_centers(problem.config.init))
    trained = train_centers(problem)
    problem.context.memory.retain(trained.centers.nbytes + (0 if trained.labels is None else trained.labels.nbytes))
    centers = trained.centers
    name = trained.initialization_name
    init = problem.config.init
    if init is not None and np.isnan(init[:, 0]).any():
        init = np.where(np.isnan(init[:, :1]), centers, init)
    cost_scale = get_cost_scale(problem.config.is_spherical)
    labeling = None
    problem.recorder.record(f"{name}, trained", trained.cost, is_estimate=True)
    if output is not None:
        labeler = BestLabeling(problem, output, select_cost_accumulator(*centers.shape))
        request = AssignmentRequest(seeds=_make_seed_reader(problem, trained.labels))
        labeler.run_pass(name, centers, request)
        if init is not None and not _is_clearly_better(problem, trained, init):
            labeler.run_pass(INIT_NAME, init, request)
        assert labeler.centers is not None and labeler.result is not None
        centers = labeler.centers
        result = labeler.result
        name = INIT_NAME if centers is init else name
        labeling = LabelingSummary(cost_scale * result.totals.cost, result.sizes, result.changed_counts, result.recall)
    return Solution(
        centers=centers,
        alpha=trained.error_rate,
        initialization_name=name,
        labeling=labeling,
        candidates=problem.recorder.get_candidates(cost_scale),
        sample=None,
        init=init,
    )


def _make_seed_reader(problem: FitProblem, labels: np.ndarray | None) -> SeedReader | None:
    """Return the training `labels` as the seeds of an approximate labeling pass."""
    if labels is None or problem.config.target_recall is None:
        return None
    context = problem.context
    return partial(_read_seeds, labels if context.executor.shares_memory else context.scratch.spill_array(labels))


def _read_seeds(labels: StoredArray, first_row: int, n_rows: int) -> np.ndarray:
    return labels[first_row : first_row + n_rows]


def _is_clearly_better(problem: FitProblem, trained: TrainedCenters, init: np.ndarray) -> bool:
    """Return whether a paired test on random rows shows that the trained centers cost less than `init`."""
    probe = trained.probe
    init_costs, costs = (
        CandidateSearcher(centers, probe.dtype).search_all(probe).distances[:, 0] for centers in (init, trained.centers)
    )
    gains = init_costs - costs
    standard_error = gains.std() / np.sqrt(len(gains))
    return bool(gains.mean() > problem.budget.large_k.comparison_standard_errors * standard_error)


def _estimate_resources(method: Method, problem: FitProblem, compute_labels: bool) -> Iterator[ResourceEstimate]:
    if not uses_large_k_training(problem):
        yield from method.estimate_resources(problem, compute_labels)
        return
    stages = list(estimate_training_resources(problem))
    yield from stages
    if compute_labels:
        make_accumulator = select_cost_accumulator(problem.n_clusters, problem.dataset.n_features)
        stage = estimate_assignment_pass(problem, "assign", AssignmentRequest(make_accumulator=make_accumulator))
        yield stage._replace(extra_passes=int(problem.config.init is not None))
    else:
        yield from estimate_verification(problem.dataset, stages)
