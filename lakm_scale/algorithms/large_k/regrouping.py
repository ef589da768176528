"""Build the `TrainingSet`: find coarse centers on a sample, then group the training rows by the nearest one.

If the dataset has more rows than training needs, the same pass samples them. A row far from every coarse center is
sampled in proportion to its cost, so a small distant cluster is in the training set however rare it is.
"""

import hashlib
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.seeding import compute_min_costs
from lakm_scale.algorithms.common.weighted_rows import WeightedRows, assign_rows
from lakm_scale.algorithms.large_k.cells import Cell, CellTable, Rows, TrainingSet, consolidate_cells, store_rows
from lakm_scale.algorithms.large_k.resources import TrainingLayout, estimate_regrouping, get_cell_task_bytes
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.refinement.lloyd import run_lloyd_steps
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.partitions import Block, BlockHandling, HashWindow
from lakm_scale.dataset.passes import run_pass, verify_checksums
from lakm_scale.dataset.sampling import draw_sample
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.index_selection import make_index
from lakm_scale.kernels.distances.row_distances import compute_row_norms
from lakm_scale.kernels.rows.grouping import HASH_RANGE, scatter_rows
from lakm_scale.kernels.rows.random_draws import hash_row_numbers
from lakm_scale.kernels.statistics.quickselect import argsort_by_group
from lakm_scale.kernels.training.bisection import bisect_rows
from lakm_scale.kernels.training.vectors import compute_row_distances, select_working_dtype
from lakm_scale.limits import MAX_MAGNITUDE, make_overflow_error

_SEED_RANGE = 2**62  # a seed is added to row numbers, so two seeds must differ by more than the row count


@dataclass(frozen=True)
class _Regrouping:
    """What every task of the pass needs."""

    centers: np.ndarray  # (n_cells, n_features) float64
    is_spherical: bool
    sampling_rate: float
    pilot_fraction: float
    high_cost: float  # from which the probability of a row grows with its cost
    seed: int
    pilot_seed: int
    directory: str | None


class _Piece(NamedTuple):
    """The training rows of one partition, sorted by cell, then pilot rows first, then by row number."""

    rows: Rows
    bounds: np.ndarray  # (2 * n_cells + 1,) offsets of the pilot rows and of the other rows of each cell
    cell_weights: np.ndarray
    cell_costs: np.ndarray
    max_cost: float  # of one row, unweighted
    row_norms: np.ndarray  # the lowest, the median and the highest length of a row with a scale; otherwise ones


register_record_types({"training_piece": _Piece})


def build_training_set(problem: FitProblem, layout: TrainingLayout) -> TrainingSet:
    """Read the dataset once, and return its training rows by cell. Advances `problem.rng`."""
    context = problem.context
    dataset = problem.dataset
    sample = _draw_coarse_sample(problem, layout.n_coarse_rows)
    centers, _ = bisect_rows(sample, layout.n_cells, int(problem.rng.integers(HASH_RANGE)), by_size=True)
    centers, _ = run_lloyd_steps(
        problem, WeightedRows(sample, None), problem.project_centers(centers), problem.budget.large_k.coarse_steps
    )
    is_complete = bool(np.isinf(layout.sampling_rate))
    if not is_complete:
        sizes = np.bincount(assign_rows(problem, sample, centers).labels, minlength=len(centers))
        centers = centers[sizes >= min(problem.budget.large_k.min_coarse_cell_rows, int(sizes.max()))]
    regrouping = _Regrouping(
        centers=centers,
        is_spherical=problem.config.is_spherical,
        sampling_rate=layout.sampling_rate,
        pilot_fraction=layout.pilot_fraction,
        high_cost=np.inf if is_complete else _find_high_cost(problem, compute_min_costs(problem, sample, centers)),
        seed=int(problem.rng.integers(_SEED_RANGE)),
        pilot_seed=int(problem.rng.integers(_SEED_RANGE)),
        directory=context.make_scratch_directory("rows") if layout.is_spilled else None,
    )
    work_bytes = estimate_regrouping(problem, layout).task_bytes - dataset.task_bytes
    pieces = run_pass(
        context,
        dataset,
        Reduction(partial(_regroup_partition, regrouping), work_bytes=work_bytes, combine_on_client=True),
        window=HashWindow(0, np.full(dataset.n_groups + 1, np.inf)) if is_complete else None,
        handling=BlockHandling(normalizes=True),
    )
    if not max(piece.max_cost for piece in pieces) <= MAX_MAGNITUDE**2 * dataset.n_features:
        verify_checksums(context, dataset)
        raise make_overflow_error(dataset.name)
    training_set = _assemble_cells(problem, layout, regrouping, pieces, sample)
    if regrouping.directory is None or len(pieces) <= problem.budget.large_k.max_cell_pieces:
        return training_set
    return consolidate_cells(context, training_set, regrouping.directory, get_cell_task_bytes(problem, layout))


def _draw_coarse_sample(problem: FitProblem, n_rows: int) -> np.ndarray:
    """Return about `n_rows` rows in random order."""
    dataset = problem.dataset
    if dataset.scan_options is not None:
        return draw_sample(problem.context, dataset, n_rows, 0, problem.rng).points
    blocks = [
        block.points[problem.rng.permutation(len(block.points))[: -(-n_rows * len(block.points) // dataset.n_rows)]]
        for block in dataset.partitions
    ]
    return problem.rng.permutation(np.concatenate(blocks))


def _find_high_cost(problem: FitProblem, sample_costs: np.ndarray) -> float:
    """Return the cost from which rows are oversampled. It is 0 only if every sampled row is at a center."""
    budget = problem.budget.large_k
    positive_costs = sample_costs[sample_costs > 0]
    if not len(positive_costs):
        return 0.0
    high_cost = budget.high_cost_ratio * float(np.median(positive_costs))
    # The factors are limited to that which makes a row certain, so one outlier cannot raise the threshold far.
    max_factor = problem.dataset.n_rows / problem.n_clusters / budget.training_rows_per_cluster[0]
    while np.clip(sample_costs / high_cost, 1, max(max_factor, 1)).mean() > 1 + budget.max_oversampling:
        high_cost *= 2
    return high_cost


def _regroup_partition(regrouping: _Regrouping, blocks: BlockIterator) -> list[_Piece]:
    selections = []
    index = None
    for block in blocks:
        block, scales = _measure_scales(blocks, block) if regrouping.is_spherical else (block, None)
        if not len(block.points):
            continue
        if index is None:  # among centers of one length, the nearest to a row is also the nearest to its direction
            center_norm = 1.0 if scales is None else min(1 / float(np.median(scales)), MAX_MAGNITUDE)
            index = make_index(center_norm * regrouping.centers, block.points.dtype, blocks.n_rows)
        selections.append(_select_rows(regrouping, block, scales, index.search(block.points).labels, blocks.first_row))
    if not any(len(labels) for _, labels, _ in selections):
        return []
    block_rows, block_labels, block_costs = zip(*selections, strict=True)
    columns = zip(*(rows[1:] for rows in block_rows), strict=True)
    rows = Rows(None, *(None if column[0] is None else np.concatenate(column) for column in columns))
    labels = np.concatenate(block_labels)
    costs = np.concatenate(block_costs)
    n_cells = len(regrouping.centers)
    input_order = np.argsort(rows.row_numbers, kind="stable")  # so that an array and its store give the same cells
    is_after_pilot = hash_row_numbers(rows.row_numbers, regrouping.pilot_seed) >= HASH_RANGE * regrouping.pilot_fraction
    order, bounds = argsort_by_group((2 * labels + is_after_pilot)[input_order], 2 * n_cells)
    order = input_order[order]
    sorted_rows = rows.take(order)._replace(points=_permute_blocks([rows.points for rows in block_rows], order))
    piece = _Piece(
        rows=store_rows(regrouping.directory, str(blocks.first_row), sorted_rows),
        bounds=bounds,
        cell_weights=np.bincount(labels, rows.weights, n_cells),
        cell_costs=np.bincount(labels, rows.weights * costs, n_cells),
        max_cost=float(costs.max()),
        row_norms=np.ones(3) if rows.scales is None else 1 / np.quantile(rows.scales, [1, 0.5, 0]),
    )
    return [piece]


def _permute_blocks(blocks: list[np.ndarray], order: np.ndarray) -> np.ndarray:
    """Return `np.concatenate(blocks)[order]`, with one copy."""
    points = np.empty((len(order), blocks[0].shape[1]), blocks[0].dtype)
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order))
    offset = 0
    for block in blocks:
        scatter_rows(block, destinations[offset : offset + len(block)], points)
        offset += len(block)
    return points


def _measure_scales(blocks: BlockIterator, block: Block) -> tuple[Block, np.ndarray]:
    """Return the rows of `block` that have a direction, and their inverse norms."""
    if block.points.dtype == np.float64:  # normalizing takes no more space, and is right at any magnitude
        block = blocks.normalize_block(block)
        return block, np.ones(len(block.points))
    norms = compute_row_norms(block.points)
    if not norms.all():
        blocks.normalize_block(block)  # raises, unless invalid rows are skipped
        block = block.take(np.flatnonzero(norms))
    return block, 1 / norms[norms > 0]


def _select_rows(
    regrouping: _Regrouping, block: Block, scales: np.ndarray | None, labels: np.ndarray, first_row: int
) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Return the training rows of `block`, their cells, and their unweighted costs there."""
    costs = compute_row_distances(block.points, scales, regrouping.centers, labels)
    row_numbers = block.positions + np.int64(first_row)
    weights = np.ones(len(labels)) if block.weights is None else block.weights
    is_selected = weights > 0
    if np.isfinite(regrouping.sampling_rate):
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            probabilities = np.fmin(regrouping.sampling_rate * weights * np.fmax(costs / regrouping.high_cost, 1), 1)
            weights = weights / probabilities
        is_selected &= hash_row_numbers(row_numbers, regrouping.seed) < HASH_RANGE * probabilities
    rows = Rows(block.points, scales, weights, block.groups, row_numbers)
    if block.draws is not None and is_selected.all():  # the blocks of a window stay valid, and need no copy
        return rows, labels, costs
    selected = np.flatnonzero(is_selected)
    return rows.take(selected), labels[selected], costs[selected]


def _assemble_cells(
    problem: FitProblem, layout: TrainingLayout, regrouping: _Regrouping, pieces: list[_Piece], sample: np.ndarray
) -> TrainingSet:
    """Drop the empty cells, and cut each oversized one into consecutive ranges of its rows."""
    bounds = np.stack([piece.bounds for piece in pieces], axis=1)  # (2 * n_cells + 1, n_pieces)
    cells: list[Cell] = []
    sources = []
    fractions = []
    for source in range(len(regrouping.centers)):
        pilot, rest = (
            Cell(0, np.arange(len(pieces)), bounds[i], bounds[i + 1], 0) for i in (2 * source, 2 * source + 1)
        )
        n_parts = -(-(pilot.n_rows + rest.n_rows) // layout.max_cell_rows)
        for part in range(n_parts):
            first, second = (
                each.take_range(each.n_rows * part // n_parts, each.n_rows * (part + 1) // n_parts)
                for each in (pilot, rest)
            )
            if first.n_rows + second.n_rows:
                indices, starts, stops = map(np.concatenate, zip(first[1:4], second[1:4], strict=True))
                cells.append(Cell(len(cells), indices, starts, stops, n_pilot_rows=max(first.n_rows, 1)))
                sources.append(source)
                fractions.append(1 / n_parts)
    weights = np.sum([piece.cell_weights for piece in pieces], axis=0)[sources] * fractions
    costs = np.sum([piece.cell_costs for piece in pieces], axis=0)[sources] * fractions
    row_norms = np.array([piece.row_norms for piece in pieces])
    magnitudes = [
        np.abs(regrouping.centers).max() + np.sqrt(max(piece.max_cost for piece in pieces)),
        np.sqrt(np.median(costs / weights)),
        row_norms.min(),
        row_norms.max(),
    ]
    table = CellTable(
        pieces=[piece.rows for piece in pieces],
        dtype=select_working_dtype(pieces[0].rows.points.dtype, magnitudes),
        row_norm=float(2 ** np.round(np.log2(np.median(row_norms[:, 1])))),
        key=hashlib.sha256(bounds.tobytes() + costs.tobytes()).hexdigest(),
    )
    return TrainingSet(
        table=table,
        cells=cells,
        cell_centers=regrouping.centers[sources],
        cell_weights=weights,
        cell_costs=costs,
        is_local=problem.dataset.scan_options is None,
        probe=sample[: problem.budget.large_k.comparison_rows].copy(),
    )
