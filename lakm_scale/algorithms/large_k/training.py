"""Train many centers with work for each row that hardly grows with their number.

1. Group the training rows into cells of nearby rows, in memory or in scratch space (`regrouping`).
2. Start from `init` or the predictions, or else from bisecting k-means within each cell (`initialization`).
3. Iterate: the rows of a cluster are compared with a short list of nearby centers (`iteration`), and centers are
   swapped from where they save least to where they save most (`swaps`).
4. Number the clusters to match the predictions (`identity`).

Every step is a reduction over cells, so it runs on any executor, shows progress and resumes from checkpoints.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.config import FitConfig
from lakm_scale.algorithms.large_k.cells import TrainingSet
from lakm_scale.algorithms.large_k.identity import match_clusters
from lakm_scale.algorithms.large_k.initialization import (
    BISECTING_START,
    Initialization,
    extend_to_all_rows,
    initialize_clusters,
)
from lakm_scale.algorithms.large_k.iteration import run_iteration, update_neighbors
from lakm_scale.algorithms.large_k.regrouping import build_training_set
from lakm_scale.algorithms.large_k.resources import (
    REGROUPING_PHASE,
    TRAINING_PHASE,
    TrainingLayout,
    estimate_iteration,
    estimate_regrouping,
    get_cell_task_bytes,
    get_seed_bytes,
    get_training_tolerance,
    get_work_factor,
    plan_layout,
)
from lakm_scale.algorithms.large_k.state import TrainingState
from lakm_scale.algorithms.large_k.swaps import apply_swaps, plan_swaps, select_free_swaps
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import Dataset
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.sampling import split_into_tasks
from lakm_scale.execution.context import JobContext


class TrainedCenters(NamedTuple):
    """The result of `train_centers`."""

    centers: np.ndarray  # (n_clusters, n_features) float64; of length 1 if the problem is spherical
    weights: np.ndarray  # (n_clusters,) float64 total weight of each cluster's rows; an estimate after sampling
    cost: float  # the sum of the rows' weighted squared distances; an estimate after sampling
    # (n_rows,) int32 cluster of each row in input order, which is nearly always its nearest center, or -1 for a row
    # that is invalid or has no weight. None if training used a sample, or if the dataset is too long.
    labels: np.ndarray | None
    initialization_name: str
    error_rate: float | None  # the fraction of the predicted rows' weight that ended in another cluster
    probe: np.ndarray  # that of `TrainingSet`


def train_centers(
    problem: FitProblem, max_iterations: int | None = None, uses_predictions: bool = True
) -> TrainedCenters:
    """Find `problem.n_clusters` k-means centers of `problem.dataset`, with one pass over it.

    Parameters
    ----------
    problem : FitProblem
        Its `tol` sets the number of training rows, and the gain below which iterations end.
    max_iterations : int, optional
        By default, that of the budget. 2 or 3 give a quick, rough clustering.
    uses_predictions : bool
        If False, the groups of the dataset are ignored. They always are unless there is one for each cluster.
    """
    dataset = problem.dataset
    uses_predictions &= dataset.n_groups == problem.n_clusters and bool(dataset.group_weights[:-1].any())
    layout = plan_layout(problem)
    return _train(problem, layout, max_iterations, uses_predictions, keeps_labels=get_seed_bytes(problem, layout) > 0)


def cluster_rows(
    context: JobContext,
    points: np.ndarray,
    n_clusters: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    max_iterations: int = 3,
) -> tuple[np.ndarray, np.ndarray]:
    """Cluster rows in memory on local threads. Return the `centers` and the `labels` of `TrainedCenters`.

    `points` has shape (n_rows, n_features) and is finite and C-contiguous; `weights` is (n_rows,) float64.
    """
    n_rows = len(points)
    rows = Block(points, np.zeros(n_rows, np.int32), np.arange(n_rows, dtype=np.uint32), weights)
    dataset = Dataset(
        name="X",
        partitions=[rows.take(task_rows) for task_rows in split_into_tasks(points, 1)],
        scan_options=None,
        n_rows=n_rows,
        n_features=points.shape[1],
        dtype=points.dtype,
        group_counts=np.array([n_rows]),
        group_weights=np.array([n_rows if weights is None else weights.sum()]),
        is_weighted=weights is not None,
    )
    problem = FitProblem(context, dataset, FitConfig(n_clusters), rng)
    layout = plan_layout(problem, uses_all_rows=True)
    trained = _train(problem, layout, max_iterations, uses_predictions=False, keeps_labels=True)
    assert trained.labels is not None
    return trained.centers, trained.labels


def run_iterations(
    problem: FitProblem,
    training_set: TrainingSet,
    state: TrainingState,
    task_bytes: int,
    max_iterations: int,
    min_gain: float,
    min_swap_gain: float,
) -> TrainingState:
    """Alternate iterations and swaps, at most `max_iterations` times.

    They end once neither saves the fraction `min_gain` of the cost, and no swap finds a missing cluster. Empty and
    duplicate centers then move to the best splits, for which `choices` are not updated.
    `min_swap_gain` is the `min_gain` of `plan_swaps`.
    """
    budget = problem.budget.large_k
    min_gain *= 1 + budget.overfitting_rows * problem.n_clusters / training_set.cell_sizes.sum()
    unrefreshed_gain = np.inf if state.neighbors is None else 0.0
    proposes_splits = True
    for number in range(1, max_iterations + 1):
        if unrefreshed_gain > budget.neighbor_refresh_gain * state.cost:
            state = update_neighbors(problem, state)
            unrefreshed_gain = 0.0
        previous_cost = None if state.is_provisional else state.cost
        is_last = number == max_iterations
        state = run_iteration(problem, training_set, state, task_bytes, proposes_splits and not is_last)
        if is_last:
            break
        swaps = plan_swaps(state, budget, min_swap_gain)
        gain = state.shift_gain if previous_cost is None else previous_cost - state.cost
        unrefreshed_gain += gain
        lacks_cluster = swaps.gains.max(initial=0) > budget.missing_cluster_gain * state.cost / problem.n_clusters
        has_empty_cluster = not (state.weights + state.is_frozen).all()
        has_converged = max(gain, swaps.gains.sum()) <= min_gain * state.cost and not lacks_cluster
        if has_converged and (proposes_splits or not has_empty_cluster):
            return apply_swaps(state, select_free_swaps(state, swaps))
        has_useful_swaps = swaps.gains.sum() > budget.negligible_swap_fraction * min_gain * state.cost
        proposes_splits = lacks_cluster or has_empty_cluster or has_useful_swaps
        state = apply_swaps(state, swaps)
    return state


def _converge(
    problem: FitProblem, training_set: TrainingSet, task_bytes: int, max_iterations: int, uses_predictions: bool
) -> Initialization:
    """Initialize and iterate: first on the pilot rows, if they are not all rows. Returns the final state."""
    budget = problem.budget.large_k
    tol = get_training_tolerance(problem) * get_work_factor(problem, int(training_set.cell_sizes.sum()))
    pilot = training_set.take_pilot()
    has_pilot = pilot.cell_sizes.sum() < training_set.cell_sizes.sum()
    name, state = initialize_clusters(problem, training_set, pilot, task_bytes, uses_predictions)
    if name != BISECTING_START:
        min_swap_gain = budget.min_warm_swap_gain
    else:
        min_swap_gain = budget.min_swap_gain
        if has_pilot:
            min_gain = budget.pilot_tolerance_factor * tol
            state = run_iterations(problem, pilot, state, task_bytes, max_iterations, min_gain, min_swap_gain)
            state = extend_to_all_rows(problem, training_set, state, task_bytes)
    min_gain = budget.tolerance_factor * tol
    return Initialization(
        name, run_iterations(problem, training_set, state, task_bytes, max_iterations, min_gain, min_swap_gain)
    )


def _train(
    problem: FitProblem, layout: TrainingLayout, max_iterations: int | None, uses_predictions: bool, keeps_labels: bool
) -> TrainedCenters:
    context = problem.context
    budget = problem.budget.large_k
    task_bytes = get_cell_task_bytes(problem, layout)
    with (
        context.profile_phase(REGROUPING_PHASE),
        context.memory.reserve(estimate_regrouping(problem, layout).reserved_bytes),
    ):
        training_set = build_training_set(problem, layout)
    stage = estimate_iteration(problem, layout)
    statistics_bytes = stage.pending_result_bytes if context.executor.shares_memory else 0
    with context.profile_phase(TRAINING_PHASE), context.memory.reserve(stage.reserved_bytes + statistics_bytes):
        max_iterations = budget.max_iterations if max_iterations is None else max_iterations
        name, state = _converge(problem, training_set, task_bytes, max_iterations, uses_predictions)
        order = np.arange(problem.n_clusters)
        error_rate = None
        if uses_predictions:
            order, matched_weight = match_clusters(problem, training_set, state, task_bytes)
            error_rate = float(np.clip(1 - matched_weight / problem.dataset.group_weights[:-1].sum(), 0, 1))
        labels = _collect_labels(problem.dataset.n_rows, training_set, state, order) if keeps_labels else None
    probe = training_set.probe
    del training_set  # frees the rows before the centers are widened
    centers = problem.project_centers(state.means[order].astype(np.float64, copy=False))
    if problem.config.init is not None:
        centers[state.is_frozen] = problem.config.init[state.is_frozen]
    return TrainedCenters(centers, state.weights[order], state.cost, labels, name, error_rate, probe)


def _collect_labels(n_rows: int, training_set: TrainingSet, state: TrainingState, order: np.ndarray) -> np.ndarray:
    new_indices = np.argsort(order).astype(np.int32)
    labels = np.full(n_rows, -1, np.int32)
    for cell, choices in zip(training_set.cells, state.choices, strict=True):
        labels[training_set.table.read_column(cell, "row_numbers")] = new_indices[choices[:][:, 0]]
    return labels
