"""The first clusters: those of `init` or of the predictions, completed by bisecting k-means within each cell.

The center of a predicted cluster starts as the mean of its rows in the cell that has the most of them. Wrong
predictions are mostly in other cells, so this filters them out.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.large_k.cells import Cell, CellTable, Rows, StoredArray, TrainingSet, store_array
from lakm_scale.algorithms.large_k.state import TrainingState, make_state, scale_to_length
from lakm_scale.algorithms.large_k.statistics import (
    ClusterStatistics,
    make_statistics,
    merge_statistics,
    number_locally,
)
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.rows.grouping import HASH_RANGE
from lakm_scale.kernels.statistics.quickselect import argsort_by_group
from lakm_scale.kernels.training.bisection import ClusterSummary, bisect_clusters, summarize_clusters
from lakm_scale.kernels.training.vectors import compute_row_distances, convert_rows

INIT_START = "init"
PREDICTED_START = "predictions"
BISECTING_START = "bisecting k-means"


class Initialization(NamedTuple):
    name: str
    state: TrainingState


class _PredictedMeans(NamedTuple):
    """The mean of each predicted cluster's rows in the cell that has the most of them."""

    clusters: np.ndarray  # ascending
    weights: np.ndarray
    means: np.ndarray


register_record_types({"predicted_means": _PredictedMeans})


class _CellPlan(NamedTuple):
    given: np.ndarray  # the clusters with a given center in the cell, or else the nearest one; none without any
    new: np.ndarray  # the clusters that the cell creates
    center: np.ndarray  # (1, n_features) the center of the cell, in the working dtype
    seed: int


@dataclass(frozen=True)
class _Start:
    """The given centers, which every task needs."""

    centers: np.ndarray  # (n_clusters, n_features) in the working dtype
    is_given: np.ndarray  # (n_clusters,) bool
    uses_predictions: bool


def initialize_clusters(
    problem: FitProblem, training_set: TrainingSet, pilot: TrainingSet, task_bytes: int, uses_predictions: bool
) -> Initialization:
    """Return the first state of training, without neighbors.

    `init` and the predictions are ignored if a trial on some cells shows that bisecting k-means starts better.
    Only in that case, the state is that of the `pilot` rows.
    """
    n_clusters = problem.n_clusters
    init = problem.config.init
    start = _get_start(problem, training_set, task_bytes, uses_predictions)
    is_frozen = _find_absent_classes(problem, training_set, start, task_bytes)
    cold_start = _Start(start.centers, np.zeros(n_clusters, bool), uses_predictions=False)
    name = BISECTING_START
    plans = _plan_cells(problem, pilot, cold_start, np.flatnonzero(~is_frozen))
    if start.is_given.any():
        warm_plans = _plan_cells(problem, training_set, start, np.flatnonzero(~start.is_given))
        costs = [
            _try_plans(problem, training_set, *each, task_bytes) for each in [(start, warm_plans), (cold_start, plans)]
        ]
        if costs[0] <= problem.budget.large_k.max_warm_cost_ratio * costs[1]:
            name = PREDICTED_START if init is None else INIT_START
            plans = warm_plans
    initialize = partial(
        _initialize_cell,
        cold_start if name == BISECTING_START else start,
        training_set.make_directory(problem.context, "choices"),
    )
    reduction = Reduction(initialize, partial(merge_statistics, 0), work_bytes=task_bytes)
    statistics = (pilot if name == BISECTING_START else training_set).run(problem.context, reduction, plans)
    state = make_state(statistics, start.centers, is_frozen, None, problem.config.is_spherical)
    if name == INIT_START and start.is_given.all():  # the means of rows that searched only their own cell are worse
        return Initialization(name, copy.replace(state, means=start.centers, is_provisional=True))
    is_undefined = (state.weights == 0) & ~(is_frozen if name == BISECTING_START else start.is_given)
    state.means[is_undefined] = statistics.means[0]
    return Initialization(name, state)


def extend_to_all_rows(
    problem: FitProblem, training_set: TrainingSet, pilot_state: TrainingState, task_bytes: int
) -> TrainingState:
    """Return the provisional state of `training_set`, given that of its pilot rows after an iteration."""
    centers = pilot_state.means
    growth = training_set.cell_weights.sum() / pilot_state.weights.sum()
    centers_per_row = len(centers) / sum(cell.n_pilot_rows for cell in training_set.cells)
    extend = partial(
        _extend_cell,
        scale_to_length(centers, 1) if problem.config.is_spherical else centers,
        problem.budget.large_k.extension_center_factor * centers_per_row,
        training_set.make_directory(problem.context, "choices"),
    )
    choices = training_set.run(problem.context, Reduction(extend, work_bytes=task_bytes), pilot_state.choices)
    return copy.replace(
        pilot_state, weights=growth * pilot_state.weights, choices=choices, shifts=None, is_provisional=True
    )


def _extend_cell(
    centers: np.ndarray,
    centers_per_row: float,
    directory: str | None,
    table: CellTable,
    cell: Cell,
    pilot_choices: StoredArray,
) -> list[StoredArray]:
    """Search the centers that the most pilot rows of the cell chose."""
    choices = np.full((cell.n_rows, 2), -1, np.int32)
    choices[: cell.n_pilot_rows] = pilot_choices[:]
    clusters, counts = np.unique(choices[: cell.n_pilot_rows, 0], return_counts=True)
    clusters = clusters[np.argsort(-counts, kind="stable")[: int(centers_per_row * cell.n_pilot_rows) + 1]]
    points = table.read_column(cell.take_range(cell.n_pilot_rows, cell.n_rows), "points")
    choices[cell.n_pilot_rows :, 0] = _search_among(centers, clusters, table, points)
    return [store_array(directory, str(cell.number), choices)]


def _get_start(problem: FitProblem, training_set: TrainingSet, task_bytes: int, uses_predictions: bool) -> _Start:
    """Return the centers of `init`, and those of the predictions for the clusters that it lacks."""
    init = problem.config.init
    centers = np.zeros((problem.n_clusters, problem.dataset.n_features), training_set.table.dtype)
    is_given = np.zeros(problem.n_clusters, bool)
    if uses_predictions and (init is None or np.isnan(init[:, 0]).any()):
        average = partial(_average_predictions, problem.n_clusters)
        reduction = Reduction(average, _keep_heavier_means, work_bytes=task_bytes)
        predicted = training_set.run(problem.context, reduction, range(len(training_set.cells)))
        centers[predicted.clusters] = predicted.means
        is_given[predicted.clusters] = True
    if init is not None:
        has_center = ~np.isnan(init[:, 0])
        limit = np.sqrt(np.finfo(centers.dtype).max) / centers.shape[1]  # squared distances must stay finite
        np.clip(init, -limit, limit, out=centers, where=has_center[:, None], casting="unsafe")
        is_given |= has_center
    return _Start(scale_to_length(centers, 1) if problem.config.is_spherical else centers, is_given, uses_predictions)


def _average_predictions(n_clusters: int, table: CellTable, cell: Cell, _number: int) -> _PredictedMeans:
    rows = table.read_rows(cell)
    clusters, labels = number_locally(rows.groups, n_clusters + 1)
    clusters = clusters[clusters < n_clusters]
    summary = summarize_clusters(rows.points, rows.scales, rows.weights, labels, len(clusters), table.dtype)
    return _PredictedMeans(clusters, summary.weights, summary.means)


def _keep_heavier_means(left: _PredictedMeans, right: _PredictedMeans) -> _PredictedMeans:
    clusters = np.union1d(left.clusters, right.clusters)
    merged = _PredictedMeans(
        clusters, np.zeros(len(clusters)), np.empty((len(clusters), left.means.shape[1]), left.means.dtype)
    )
    for part in (left, right):
        indices = np.searchsorted(clusters, part.clusters)
        is_heavier = part.weights > merged.weights[indices]
        merged.weights[indices[is_heavier]] = part.weights[is_heavier]
        merged.means[indices[is_heavier]] = part.means[is_heavier]
    return merged


def _find_absent_classes(problem: FitProblem, training_set: TrainingSet, start: _Start, task_bytes: int) -> np.ndarray:
    """Return the mask of the classes of `init` that are neither predicted for a row nor nearest to an unlabeled one."""
    group_weights = problem.dataset.group_weights
    if not problem.config.keeps_absent_classes:
        return np.zeros(problem.n_clusters, bool)
    is_absent = (group_weights[:-1] == 0) & start.is_given
    if is_absent.any() and group_weights[-1]:
        plans = _plan_cells(problem, training_set, start, np.empty(0, int))
        reduction = Reduction(partial(_find_nearest_classes, start), np.union1d, work_bytes=task_bytes)
        is_absent[training_set.run(problem.context, reduction, plans)] = False
    return is_absent


def _find_nearest_classes(start: _Start, table: CellTable, cell: Cell, plan: _CellPlan) -> np.ndarray:
    rows = table.read_rows(cell)
    return np.unique(_search_among(start.centers, plan.given, table, rows.points[rows.groups == len(start.centers)]))


def _plan_cells(problem: FitProblem, training_set: TrainingSet, start: _Start, new: np.ndarray) -> list[_CellPlan]:
    """Give each cell its given centers, and divide the clusters `new` among the cells by their cost."""
    dtype = training_set.table.dtype
    cell_centers = training_set.cell_centers
    n_cells = len(cell_centers)
    given = np.flatnonzero(start.is_given)
    given_by_cell = [given] * n_cells
    n_given = np.zeros(n_cells, int)
    if len(given):
        centers = start.centers if start.is_given.all() else start.centers[given]
        # The parts of an oversized cell have one center, and all get its given centers.
        distinct_centers, sources = np.unique(cell_centers, axis=0, return_inverse=True)
        homes = CandidateSearcher(distinct_centers, dtype).search_all(centers).labels[:, 0].copy()
        order, bounds = argsort_by_group(homes, len(distinct_centers))
        given_by_cell = [given[order[bounds[source] : bounds[source + 1]]] for source in sources]
        n_given = np.diff(bounds)[sources] // np.bincount(sources)[sources]
        if uncovered := [number for number, clusters in enumerate(given_by_cell) if not len(clusters)]:
            nearest = CandidateSearcher(centers, cell_centers.dtype).search_all(cell_centers[uncovered]).labels
            for number, clusters in zip(uncovered, given[nearest], strict=True):
                given_by_cell[number] = clusters
    counts = _count_new_centers(problem, training_set, n_given, len(new), needs_first=not len(given))
    new_by_cell = np.split(new, np.cumsum(counts))[:n_cells]
    if not len(given):  # with fewer clusters than cells, the others share the first one
        new_by_cell = [clusters if len(clusters) else new[:1] for clusters in new_by_cell]
    seeds = problem.rng.integers(HASH_RANGE, size=n_cells).tolist()
    return list(map(_CellPlan, given_by_cell, new_by_cell, cell_centers.astype(dtype)[:, None], seeds, strict=True))


def _count_new_centers(
    problem: FitProblem, training_set: TrainingSet, n_given: np.ndarray, n_new: int, needs_first: bool
) -> np.ndarray:
    """Return the (n_cells,) numbers of new centers, which sum to `n_new` unless the cells have fewer rows."""
    max_ratio = problem.budget.large_k.max_cost_ratio
    mean_costs = training_set.cell_costs / training_set.cell_weights
    median_cost = float(np.median(mean_costs[mean_costs > 0])) if mean_costs.any() else 1.0
    shares = training_set.cell_weights * np.clip(mean_costs / median_cost, 1 / max_ratio, max_ratio)
    capacities = training_set.cell_sizes
    counts = ((np.arange(len(shares)) < n_new) & needs_first).astype(int)
    demands = np.maximum(shares / shares.sum() * (n_given.sum() + n_new) - n_given, 1 / len(shares))
    while (n_remaining := min(n_new, capacities.sum()) - counts.sum()) > 0:
        cumulative_demands = np.cumsum(demands * (counts < capacities))
        offsets = np.rint(cumulative_demands / cumulative_demands[-1] * n_remaining).astype(int)
        counts = np.minimum(counts + np.diff(offsets, prepend=0), capacities)
    return counts


def _try_plans(
    problem: FitProblem, training_set: TrainingSet, start: _Start, plans: list[_CellPlan], task_bytes: int
) -> float:
    """Return the cost of some cells after `plans`."""
    budget = problem.budget.large_k
    stride = max(min(budget.trial_cell_stride, len(plans) // budget.min_trial_cells), 1)
    trials = [None if number % stride else plan for number, plan in enumerate(plans)]
    return training_set.run(problem.context, Reduction(partial(_try_plan, start), work_bytes=task_bytes), trials)


def _try_plan(start: _Start, table: CellTable, cell: Cell, plan: _CellPlan) -> float:
    _, clusters, summary = _cluster_cell(start, table, table.read_rows(cell), plan)
    # A cluster that lies in another cell would not follow the few rows that it has in this one.
    is_foreign = ~np.isin(clusters, np.concatenate([plan.given, plan.new]))
    shifts = compute_row_distances(summary.means[is_foreign], None, start.centers, clusters[is_foreign])
    return float(summary.costs.sum() + summary.weights[is_foreign] @ shifts)


def _initialize_cell(
    start: _Start, directory: str | None, table: CellTable, cell: Cell, plan: _CellPlan
) -> ClusterStatistics:
    labels, clusters, summary = _cluster_cell(start, table, table.read_rows(cell), plan)
    choices = store_array(directory, str(cell.number), np.stack([labels, np.full_like(labels, -1)], axis=1))
    return make_statistics(clusters, summary, np.full(len(clusters), np.inf), choices)


def _cluster_cell(
    start: _Start, table: CellTable, rows: Rows, plan: _CellPlan
) -> tuple[np.ndarray, np.ndarray, ClusterSummary]:
    """Return the int32 cluster of each row, the distinct clusters, and their summary."""
    n_clusters = len(start.centers)
    if len(plan.given):
        labels = _assign_to_given(start, table, rows, plan)
        new = plan.new
    else:
        labels = np.full(len(rows.points), plan.new[0], np.int32)
        new = plan.new[1:]
    if len(new):
        clusters, labels = number_locally(labels, n_clusters)
        vectors = convert_rows(rows.points, rows.scales, table.dtype)
        labels = bisect_clusters(vectors, rows.weights, labels, len(clusters), len(new), plan.seed)
        labels = np.concatenate([clusters, new]).astype(np.int32)[labels]
        del vectors
    clusters, local_labels = number_locally(labels, n_clusters)
    summary = summarize_clusters(rows.points, rows.scales, rows.weights, local_labels, len(clusters), table.dtype)
    return labels, clusters, summary


def _assign_to_given(start: _Start, table: CellTable, rows: Rows, plan: _CellPlan) -> np.ndarray:
    """Keep each prediction whose center is nearer than the center of the cell, and search for the other rows."""
    if not start.uses_predictions:
        return _search_among(start.centers, plan.given, table, rows.points)
    labels = np.minimum(rows.groups, len(start.centers) - 1)
    predicted_costs = compute_row_distances(rows.points, rows.scales, start.centers, labels)
    cell_costs = compute_row_distances(rows.points, rows.scales, plan.center, np.zeros_like(labels))
    is_kept = (labels == rows.groups) & start.is_given[labels] & (predicted_costs <= cell_costs)
    labels[~is_kept] = _search_among(start.centers, plan.given, table, rows.points[~is_kept])
    return labels


def _search_among(centers: np.ndarray, clusters: np.ndarray, table: CellTable, points: np.ndarray) -> np.ndarray:
    """Return the int32 nearest of `clusters` for each of `points`."""
    searcher = CandidateSearcher(centers[clusters] * table.row_norm, points.dtype)
    return clusters.astype(np.int32)[searcher.search_all(points).labels[:, 0]]
