"""The sizes of the training set and its cells, and the memory, reads and scratch space that follow from them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.partitions import FLOAT64_BYTES
from lakm_scale.dataset.sampling import estimate_sample_resources
from lakm_scale.execution.resources import ResourceEstimate, estimate_pass_memory

TRAINING_PHASE = "train"
REGROUPING_PHASE = "regroup"
_FLOAT32_BYTES = 4
_SIZE_MARGIN = 1.25  # a dataset with this multiple of the training rows is used completely
_MIN_COARSE_ROWS_PER_CELL = 8
_STORED_ROW_BYTES = 28  # the weight, scale, group and number of a row
_CHOICE_BYTES = 8  # the two centers of a row, which each iteration stores
_CHOICE_COPIES = 3  # in memory: the initial ones, the current ones and the next
_TASK_ROW_BYTES = 256  # labels, orders, shortlists and candidate lists
_TASK_CLUSTER_BYTES = 48  # tables that a task indexes by center
_STATE_CLUSTER_BYTES = 64  # the entries of a cluster in `ClusterStatistics`, without its vectors
_CLIENT_CLUSTER_BYTES = 160  # weights, costs and the arrays that select swaps
_NEIGHBOR_BYTES = 28  # of one neighbor: its index in two tables, and its index and distance during the search
_SEARCHER_BYTES_PER_VALUE = 1.5  # the quantized centers
_LOCAL_CENTER_COPIES = 3  # a task's centers, their new means and the means of their splits
_FOREIGN_CENTER_FACTOR = 8  # the centers that the rows of a cell choose, relative to those inside it


class TrainingLayout(NamedTuple):
    """The planned shape of a training set. Results depend on all fields but `is_spilled`."""

    n_rows: int  # expected, at most
    sampling_rate: float  # for each unit of weight; infinite if all rows are used
    pilot_fraction: float  # of those rows; 1 without a pilot
    n_cells: int
    max_cell_rows: int
    n_coarse_rows: int  # of the sample that locates the cells
    is_spilled: bool = False


def get_training_tolerance(problem: FitProblem) -> float:
    """Return the fraction of the cost that sampling, and ending the iterations, may each give up."""
    budget = problem.budget.large_k
    n_values = problem.dataset.n_rows * problem.dataset.n_features
    fraction = min(n_values / budget.cheap_value_count, problem.n_clusters / budget.cheap_cluster_count, 1)
    return problem.config.tol * max(fraction, budget.min_tolerance_fraction)


def get_work_factor(problem: FitProblem, n_training_rows: int) -> float:
    """Return the factor, at least 1, by which the work of an iteration raises the gain at which iterations end."""
    budget = problem.budget.large_k
    n_features = problem.dataset.n_features
    factor = min(n_features / budget.costly_feature_count, n_training_rows * n_features / budget.costly_value_count)
    return float(np.clip(factor, 1, budget.max_work_factor))


def plan_layout(problem: FitProblem, uses_all_rows: bool = False) -> TrainingLayout:
    """Choose the training rows and the cells from the shape of the dataset, and spill them if memory is short."""
    budget = problem.budget.large_k
    dataset = problem.dataset
    n_valid_rows = int(dataset.group_counts.sum())
    min_rows, max_rows = budget.training_rows_per_cluster
    tol = max(get_training_tolerance(problem), budget.rows_times_tolerance / max_rows)
    rows_per_cluster = max(budget.rows_times_tolerance / tol, min_rows)
    n_rows = int(rows_per_cluster * problem.n_clusters)
    if uses_all_rows or n_valid_rows <= _SIZE_MARGIN * n_rows:
        n_rows = n_valid_rows
        sampling_rate = np.inf
    else:
        sampling_rate = n_rows / float(dataset.group_weights.sum())
        n_rows = int(n_rows * (1 + budget.max_oversampling))

    pilot_rows_per_cluster = np.clip(
        budget.pilot_fraction * n_rows / problem.n_clusters, *budget.pilot_rows_per_cluster
    )
    pilot_fraction = float(pilot_rows_per_cluster * problem.n_clusters / n_rows)
    if pilot_fraction > budget.max_pilot_fraction:
        pilot_fraction = 1.0
    cell_rows = max(min(budget.cell_rows, budget.cell_bytes // (_FLOAT32_BYTES * dataset.n_features)), 1)
    n_cells = max(min(-(-n_rows // cell_rows), problem.n_clusters // budget.min_cell_clusters, budget.max_cells), 1)
    max_cell_rows = min(budget.max_cell_growth * -(-n_rows // n_cells), n_rows)
    max_coarse_rows = budget.coarse_sample_bytes // (dataset.n_features * dataset.dtype.itemsize)
    n_coarse_rows = min(max(budget.coarse_rows_per_cell * n_cells, budget.comparison_rows), max_coarse_rows)
    n_coarse_rows = max(n_coarse_rows, _MIN_COARSE_ROWS_PER_CELL * n_cells)
    layout = TrainingLayout(n_rows, sampling_rate, pilot_fraction, n_cells, max_cell_rows, n_coarse_rows)
    if dataset.scan_options is None:
        return layout
    return layout._replace(is_spilled=not (problem.context.executor.shares_memory and _fits_in_memory(problem, layout)))


def estimate_training_resources(problem: FitProblem) -> Iterator[ResourceEstimate]:
    """Yield the stages of `train_centers`."""
    layout = plan_layout(problem)
    sample = estimate_sample_resources(problem.dataset, layout.n_coarse_rows, 0)
    yield sample._replace(name="coarse sample")
    yield estimate_regrouping(problem, layout)
    yield estimate_iteration(problem, layout)


def estimate_regrouping(problem: FitProblem, layout: TrainingLayout) -> ResourceEstimate:
    """Estimate the pass that groups the training rows by cell."""
    dataset = problem.dataset
    row_bytes = _get_point_bytes(problem) + _STORED_ROW_BYTES
    partition_rows = max(getattr(partition, "n_rows", layout.n_rows) for partition in dataset.partitions)
    # A task holds its selected rows twice. Weights can concentrate the sample in one partition.
    selected_rows = min(partition_rows, layout.n_rows)
    stage = dataset.estimate_pass(REGROUPING_PHASE, 0, 2 * selected_rows * (row_bytes + _STORED_ROW_BYTES))
    if np.isinf(layout.sampling_rate):  # a complete sample, which counts as in `estimate_sample_resources`
        stage = stage._replace(passes=0, partial_read_bytes=dataset.n_bytes)
    stored_bytes = layout.n_rows * row_bytes
    if not layout.is_spilled:
        return stage._replace(reserved_bytes=stored_bytes)
    is_rewritten = len(dataset.partitions) > problem.budget.large_k.max_cell_pieces
    return stage._replace(scratch_bytes=stored_bytes * (1 + is_rewritten))


def estimate_iteration(problem: FitProblem, layout: TrainingLayout) -> ResourceEstimate:
    """Estimate the initialization and the iterations."""
    budget = problem.budget.large_k
    n_clusters = problem.n_clusters
    n_values = n_clusters * problem.dataset.n_features
    vector_bytes = _get_vector_bytes(problem)
    task_bytes, pending_bytes = estimate_pass_memory(get_cell_task_bytes(problem, layout), 0, layout.n_cells)
    # The means, their shifts and directions, the quantized centers and the neighbors; workers hold them too.
    has_momentum = layout.n_rows > budget.momentum_rows_per_cluster[0] * n_clusters
    n_tables = 1 + has_momentum + problem.config.is_spherical
    shared_bytes = n_clusters * (n_tables * vector_bytes + budget.n_neighbors * _NEIGHBOR_BYTES + _CLIENT_CLUSTER_BYTES)
    shared_bytes += int(_SEARCHER_BYTES_PER_VALUE * n_values)
    # The two halves of the reduction tree and their merged result, each with means and splits.
    statistics_bytes = n_clusters * (3 * vector_bytes + 3 * _STATE_CLUSTER_BYTES)
    stage = ResourceEstimate(
        TRAINING_PHASE,
        n_tasks=layout.n_cells,
        task_bytes=task_bytes,
        pending_result_bytes=pending_bytes + statistics_bytes,
        reserved_bytes=shared_bytes + get_resident_row_bytes(problem, layout),
        retained_bytes=n_values * FLOAT64_BYTES + get_seed_bytes(problem, layout),
    )
    if not problem.context.executor.shares_memory:
        stage = stage._replace(pending_result_bytes=stage.pending_result_bytes + shared_bytes)
    if not layout.is_spilled:
        return stage
    choice_bytes = layout.n_rows * _CHOICE_BYTES
    return stage._replace(scratch_bytes=2 * choice_bytes, extra_scratch_bytes=2 * budget.max_iterations * choice_bytes)


def get_cell_task_bytes(problem: FitProblem, layout: TrainingLayout) -> int:
    """Return the peak memory of a task on the largest cell."""
    vector_bytes = _get_vector_bytes(problem)
    row_bytes = _get_point_bytes(problem) + _TASK_ROW_BYTES
    cell_clusters = problem.n_clusters * layout.max_cell_rows // layout.n_rows
    n_local_centers = min(_FOREIGN_CENTER_FACTOR * cell_clusters, 2 * layout.max_cell_rows, problem.n_clusters)
    # A task maps its rows, then converts them all to bisect them, or else holds the centers that they choose.
    n_vectors = max(layout.max_cell_rows, n_local_centers * _LOCAL_CENTER_COPIES)
    return layout.max_cell_rows * row_bytes + n_vectors * vector_bytes + problem.n_clusters * _TASK_CLUSTER_BYTES


def get_resident_row_bytes(problem: FitProblem, layout: TrainingLayout) -> int:
    """Return the memory of the training rows and their labels."""
    row_bytes = _get_point_bytes(problem) + _STORED_ROW_BYTES + _CHOICE_COPIES * _CHOICE_BYTES
    return 0 if layout.is_spilled else layout.n_rows * row_bytes


def get_seed_bytes(problem: FitProblem, layout: TrainingLayout) -> int:
    """Return the size of the training labels in input order, or 0 if they are not kept."""
    n_rows = problem.dataset.n_rows
    is_kept = np.isinf(layout.sampling_rate) and n_rows <= problem.budget.large_k.max_seeded_rows
    return n_rows * np.dtype(np.int32).itemsize if is_kept else 0


def _fits_in_memory(problem: FitProblem, layout: TrainingLayout) -> bool:
    """Return whether the rows can stay in memory while every thread runs a task."""
    budget = problem.context.local_budget
    sample_bytes = estimate_sample_resources(problem.dataset, layout.n_coarse_rows, 0).retained_bytes
    return all(
        sample_bytes
        + stage.reserved_bytes
        + stage.pending_result_bytes
        + min(budget.n_jobs, stage.n_tasks) * stage.task_bytes
        <= budget.memory_bytes
        for stage in (estimate_regrouping(problem, layout), estimate_iteration(problem, layout))
    )


def _get_point_bytes(problem: FitProblem) -> int:
    """Return the bytes of a stored row. A spherical problem stores its rows before they are normalized."""
    dataset = problem.dataset
    row_bytes = dataset.n_features * dataset.dtype.itemsize
    return dataset.n_bytes // dataset.n_rows if problem.config.is_spherical and dataset.n_bytes else row_bytes


def _get_vector_bytes(problem: FitProblem) -> int:
    """Return the bytes of a center in the working dtype, unless the values are too large or small for float32."""
    return max(_get_point_bytes(problem), _FLOAT32_BYTES * problem.dataset.n_features)
