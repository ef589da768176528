"""Collect the rows of some clusters, or a sample of them, as a `TrainingSet` whose cells are groups of clusters."""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.large_k.cells import Cell, CellTable, Rows, TrainingSet, consolidate_cells, store_rows
from lakm_scale.algorithms.large_k.resources import TrainingLayout, get_cell_task_bytes
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.pages import Labeling, Page, fits_in_memory, get_page_task_bytes
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.rows.grouping import HASH_RANGE
from lakm_scale.kernels.rows.random_draws import hash_row_numbers
from lakm_scale.kernels.statistics.quickselect import argsort_by_group
from lakm_scale.kernels.training.bisection import bisect_rows
from lakm_scale.kernels.training.vectors import select_working_dtype

_SEED_RANGE = 2**62  # a seed is added to row numbers
_MIN_CELLS = 8  # tasks for several threads
_MIN_WEIGHT_FRACTION = 1e-6  # of the mean weight: a row of weight 0 still takes a slot of its cluster
_FLOAT32_BYTES = 4
_ROW_OVERHEAD_BYTES = 52  # the weight, group and number of a row, and three copies of its two centers


class ClusterRows(NamedTuple):
    """Training rows, whose `groups` are their clusters when they were collected."""

    training_set: TrainingSet
    rates: np.ndarray  # (n_clusters,) the fraction of each cluster's rows that it holds
    cell_groups: np.ndarray  # (n_cells,) the group of clusters that each cell holds a part of
    group_of_cluster: np.ndarray  # (n_clusters,) int32; -1 for a cluster without training rows
    task_bytes: int
    resident_bytes: int


@dataclass(frozen=True)
class _Gathering:
    """What every task of the pass needs."""

    pages: dict[int, Page]
    rates: np.ndarray  # (n_clusters + 1,) with 0 for invalid rows
    group_of_cluster: np.ndarray
    n_groups: int
    min_weight: float
    dtype: np.dtype  # to which the points are converted
    seed: int
    directory: str | None


def plan_training_rows(problem: FitProblem, n_rows: int | None = None) -> TrainingLayout:
    """Return the layout of `n_rows` training rows; by default, of the most that `gather_rows` collects."""
    budget = problem.budget.large_k
    dataset = problem.dataset
    if n_rows is None:
        small_cluster_rows = problem.budget.sizes.min_cluster_rows * problem.n_clusters
        n_rows = min(dataset.n_rows, _count_training_rows(problem) + small_cluster_rows)
    cell_rows = max(min(budget.cell_rows, budget.cell_bytes // (_FLOAT32_BYTES * dataset.n_features)), 1)
    n_cells = min(max(-(-n_rows // cell_rows), _MIN_CELLS), budget.max_cells)
    # This never falls as `n_rows` grows, so the plan for the most rows covers every subset.
    mean_cell_rows = max(min(cell_rows, -(-n_rows // _MIN_CELLS)), -(-n_rows // budget.max_cells))
    max_cell_rows = min(budget.max_cell_growth * mean_cell_rows, n_rows)
    layout = TrainingLayout(
        n_rows=n_rows,
        sampling_rate=1.0,
        pilot_fraction=1.0,
        n_cells=n_cells,
        max_cell_rows=max_cell_rows,
        n_coarse_rows=0,
    )
    return layout._replace(is_spilled=not fits_in_memory(problem, get_training_bytes(problem, n_rows)))


def get_gathering_task_bytes(problem: FitProblem, layout: TrainingLayout) -> int:
    """Return the memory of a task of `gather_rows`, which holds its selected rows twice."""
    partition_rows = min(max(partition.n_rows for partition in problem.dataset.partitions), layout.n_rows)
    return get_page_task_bytes(problem) + 2 * get_training_bytes(problem, partition_rows)


def get_training_bytes(problem: FitProblem, n_rows: int) -> int:
    """Return the size of `n_rows` training rows with their labels."""
    return n_rows * (problem.dataset.n_features * _get_point_dtype(problem).itemsize + _ROW_OVERHEAD_BYTES)


def _get_point_dtype(problem: FitProblem) -> np.dtype:
    """Normalized rows arrive as float64, which only a float64 input needs."""
    dataset = problem.dataset
    is_widened = dataset.n_bytes < dataset.n_rows * dataset.n_features * dataset.dtype.itemsize
    return np.dtype(np.float32) if problem.config.is_spherical and is_widened else dataset.dtype


def _count_training_rows(problem: FitProblem) -> int:
    budget = problem.budget.sizes
    return max(budget.rows_per_cluster * problem.n_clusters, budget.min_training_rows)


def gather_rows(problem: FitProblem, centers: np.ndarray, labeling: Labeling, is_active: np.ndarray) -> ClusterRows:
    """Read the rows of the clusters of the mask `is_active`, of which one at least has rows, in one pass."""
    context = problem.context
    dataset = problem.dataset
    sizes = labeling.sizes
    clusters = np.flatnonzero(is_active & (sizes > 0))
    rates = np.zeros(problem.n_clusters + 1)
    small_cluster_rates = problem.budget.sizes.min_cluster_rows / sizes[clusters]
    rates[clusters] = np.clip(small_cluster_rates, min(_count_training_rows(problem) / sizes.sum(), 1), 1)
    layout = plan_training_rows(problem, max(int(rates[:-1] @ sizes), 1))
    active_centers = np.nan_to_num(centers[clusters])
    group_of_cluster = np.full(problem.n_clusters, -1, np.int32)
    group_centers, group_of_cluster[clusters] = bisect_rows(
        active_centers, min(layout.n_cells, len(clusters)), int(problem.rng.integers(HASH_RANGE)), by_size=True
    )
    gathering = _Gathering(
        pages=labeling.index_pages(),
        rates=rates,
        group_of_cluster=group_of_cluster,
        n_groups=len(group_centers),
        min_weight=_MIN_WEIGHT_FRACTION * dataset.group_weights.sum() / sizes.sum(),
        dtype=_get_point_dtype(problem),
        seed=int(problem.rng.integers(_SEED_RANGE)),
        directory=context.make_scratch_directory("rows") if layout.is_spilled else None,
    )
    reduction = Reduction(
        partial(_gather_partition, gathering),
        work_bytes=get_gathering_task_bytes(problem, layout),
        combine_on_client=True,
    )
    pieces, piece_bounds, magnitudes = zip(*run_pass(context, dataset, reduction), strict=True)
    bounds = np.stack(piece_bounds, axis=1)
    cells, cell_groups = _cut_cells(bounds, layout.max_cell_rows)
    table = CellTable(
        pieces=list(pieces),
        dtype=select_working_dtype(pieces[0].points.dtype, [max(magnitudes), np.nanmax(np.abs(centers))]),
        row_norm=1.0,
        key=hashlib.sha256(bounds.tobytes() + active_centers.tobytes()).hexdigest(),
    )
    cell_sizes = np.array([cell.n_rows for cell in cells], np.float64)
    training_set = TrainingSet(
        table=table,
        cells=cells,
        cell_centers=group_centers[cell_groups],
        cell_weights=cell_sizes,
        cell_costs=np.zeros(len(cells)),
        is_local=False,
        probe=np.empty((0, dataset.n_features)),
    )
    # The estimate for a subset counts the inactive centers as if they lay in its cells.
    task_bytes = min(get_cell_task_bytes(problem, each) for each in (layout, plan_training_rows(problem)))
    if gathering.directory is not None and len(pieces) > problem.budget.large_k.max_cell_pieces:
        training_set = consolidate_cells(context, training_set, gathering.directory, task_bytes)
    resident_bytes = 0 if layout.is_spilled else get_training_bytes(problem, layout.n_rows)
    return ClusterRows(training_set, rates[:-1], cell_groups, group_of_cluster, task_bytes, resident_bytes)


def _cut_cells(bounds: np.ndarray, max_cell_rows: int) -> tuple[list[Cell], np.ndarray]:
    """Return the non-empty cells and their groups, given the (n_groups + 1, n_pieces) offsets of the groups."""
    cells: list[Cell] = []
    groups = []
    for group in range(len(bounds) - 1):
        whole = Cell(0, np.arange(bounds.shape[1]), bounds[group], bounds[group + 1], n_pilot_rows=1)
        n_rows = whole.n_rows
        n_parts = -(-n_rows // max_cell_rows)
        for part in range(n_parts):
            cell = whole.take_range(n_rows * part // n_parts, n_rows * (part + 1) // n_parts)
            cells.append(cell._replace(number=len(cells)))
            groups.append(group)
    return cells, np.array(groups)


def _gather_partition(gathering: _Gathering, blocks: BlockIterator) -> list[tuple[Rows, np.ndarray, float]]:
    """Return the selected rows by group and then in input order, the offsets of the groups, and the largest value."""
    labels = gathering.pages[blocks.first_row].labels[:]
    positions = np.flatnonzero((gathering.rates > 0).take(labels))
    if (rates := gathering.rates.take(labels[positions])).min(initial=1) < 1:
        positions = positions[hash_row_numbers(positions + blocks.first_row, gathering.seed) < HASH_RANGE * rates]
    if not len(positions):
        return []
    order, bounds = argsort_by_group(gathering.group_of_cluster[labels[positions]], gathering.n_groups)
    positions = positions[order]
    labels = labels[positions]
    destination_of_row = np.full(blocks.n_rows, -1, np.int32)
    destination_of_row[positions] = np.arange(len(positions))
    points = None
    weights = 1 / gathering.rates[labels]
    for block in blocks:
        if points is None:
            points = np.empty((len(positions), block.points.shape[1]), gathering.dtype)
        destinations = destination_of_row.take(block.positions)
        rows = np.flatnonzero(destinations >= 0)
        points[destinations[rows]] = block.points.take(rows, axis=0)
        if block.weights is not None:
            weights[destinations[rows]] *= np.maximum(block.weights[rows], gathering.min_weight)
    assert points is not None
    magnitude = 1.0 if points.itemsize < _FLOAT32_BYTES else max(float(points.max()), -float(points.min()))
    piece = Rows(points, None, weights, labels, positions + blocks.first_row)
    return [(store_rows(gathering.directory, str(blocks.first_row), piece), bounds, magnitude)]
