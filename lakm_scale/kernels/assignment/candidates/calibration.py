"""Choose the limits of a `CellIndex` that reach a target recall, by an exact search of a sample of the rows.

Recall is the fraction of the exact nearest centers that a search returns. Costs are in units of the time to score one
row against one center. Nothing here depends on the CPU, so neither do the labels.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.cell_index import (
    SEED_CELL_ONLY,
    CellIndex,
    CellProber,
    ProbeLimits,
    RankedCells,
)
from lakm_scale.kernels.assignment.candidates.cells import TaskMapper, build_cells, count_cells, split_rows
from lakm_scale.kernels.assignment.candidates.groups import NearestCenters, allocate_nearest
from lakm_scale.kernels.assignment.cost_model import COST_MODEL

_ROWS_PER_SAMPLED_ROW = 256  # so that the exact search of the sample takes a small part of the time
_MIN_SAMPLE_MISSES = 45  # expected at the target recall; fewer would make the margin larger than the miss rate
_MAX_SAMPLE_MISSES = 500  # more hardly narrow the margin
_HELD_OUT_DIVISOR = 3  # one in this many sampled rows measures the recall, and is not used for tuning
_MARGIN_STANDARD_ERRORS = 2.33  # by which the recall of the tuning rows exceeds the target: 99% confidence
_MIN_RANKED_CELLS = 64
_MAX_RANKED_FRACTION = 0.125  # of the cells, if that is more; ranking them all would slow the calibration
_WIDTH_GROWTH = 1.25  # between the values of `max_cells` that are tried
_TASK_ROWS = 256


@dataclass(frozen=True)
class Calibration:
    index: CellIndex
    recall: float  # measured on sampled rows that were not used for tuning


class _Tuning(NamedTuple):
    limits: ProbeLimits
    row_cost: float


class _Requirements(NamedTuple):
    """What it takes to find each exact center of the tuning rows. Both arrays have shape (n_rows, n_centers)."""

    ranks: np.ndarray  # of the center's cell; 0 if no further probe is needed
    keys: np.ndarray  # the probe key of that cell; infinite if it was not ranked


def count_sample_rows(n_rows: int, target_recall: float) -> int:
    """The rows with which to calibrate a search of `n_rows` rows, for a `target_recall` below 1."""
    miss_rate = min(1 - target_recall, 0.03)  # a low target needs as many rows, because its margin is absolute
    return round(
        min(max(n_rows / _ROWS_PER_SAMPLED_ROW, _MIN_SAMPLE_MISSES / miss_rate), _MAX_SAMPLE_MISSES / miss_rate)
    )


def estimate_speedup(n_rows: int, n_clusters: int, n_features: int, target_recall: float) -> float:
    """How many times faster than an exact search a typical approximate one is, including its calibration.

    It is 1 where the search would be exact, because it would save too little.
    """
    model = COST_MODEL
    if target_recall >= 1 or n_features < model.approximate_min_features or not n_rows:
        return 1.0
    row_cost = model.typical_fixed_cost + model.typical_cost_per_root_center * math.sqrt(n_clusters)
    center_cost = count_sample_rows(n_rows, target_recall) + 2 * count_cells(n_clusters) + model.quantized_center_cost
    time_ratio = row_cost / n_clusters + center_cost / n_rows
    return 1 / time_ratio if time_ratio < model.approximate_max_time_ratio else 1.0


def calibrate_index(
    centers: np.ndarray,
    sample: np.ndarray,
    target_recall: float,
    n_centers: int = 1,
    seeds: np.ndarray | None = None,
    map_tasks: TaskMapper = map,
) -> Calibration | None:
    """Build the cheapest `CellIndex` that reaches `target_recall`, or return None if an exact search is as fast.

    Parameters
    ----------
    centers : (n_clusters, n_features) float32 or float64 array
    sample : (n_sampled, n_features) array
        Finite rows in random order, of the dtype to search. See `count_sample_rows`.
    target_recall : float in (0, 1)
    n_centers : int
        The centers that each search will return for a row.
    seeds : (n_sampled,) integer array, optional
        The seeds of `sample`. Searches must then have seeds from the same source, or none.
    map_tasks : callable (function, items), default `map`
        Runs tasks in this process, and returns their results in order.
    """
    n_held_out = len(sample) // _HELD_OUT_DIVISOR
    n_tuning = len(sample) - n_held_out
    margin = _MARGIN_STANDARD_ERRORS * math.sqrt(target_recall * (1 - target_recall) / max(n_tuning, 1))
    if not n_held_out or target_recall + margin >= 1:
        return None
    cells = build_cells(centers, map_tasks)
    prober = CellProber(centers, sample.dtype, cells)
    tasks = split_rows(len(sample), _TASK_ROWS)
    exact = np.concatenate(
        list(map_tasks(lambda rows: prober.searcher.search_all(sample[rows], n_centers).labels, tasks))
    )
    tuner = _Tuner(prober, sample[:n_tuning], exact[:n_tuning], target_recall + margin)
    tuning = tuner.tune_unseeded()
    if tuning is None or tuning.row_cost > COST_MODEL.approximate_max_time_ratio * len(centers):
        return None
    seeded_limits = None if seeds is None or n_centers > 1 else tuner.tune_seeded(seeds[:n_tuning], tuning)
    index = CellIndex(centers, sample.dtype, cells, tuning.limits, seeded_limits, prober)
    found = index.find_nearest(sample[n_tuning:], n_centers, None if seeds is None else seeds[n_tuning:]).labels
    n_found = sum(np.count_nonzero(found == column[:, None]) for column in exact[n_tuning:].T)
    return Calibration(index, n_found / found.size)


class _Tuner:
    """Finds the cheapest limits that return `recall` of the (n_rows, n_centers) `exact` labels of `points`."""

    def __init__(self, prober: CellProber, points: np.ndarray, exact: np.ndarray, recall: float) -> None:
        self._prober = prober
        self._points = points
        self._exact = exact
        self._n_required = math.ceil(recall * exact.size)
        self._cell_sizes = np.diff(prober.cells.offsets)
        self._n_ranked = max(_MIN_RANKED_CELLS, int(_MAX_RANKED_FRACTION * len(self._cell_sizes)))
        self._ranked = prober.probe_nearest_cell(points, self._n_ranked, allocate_nearest(*exact.shape))
        self._unseeded = self._find_requirements(self._ranked)

    def tune_unseeded(self) -> _Tuning | None:
        return self._select_limits(self._ranked, self._unseeded)

    def tune_seeded(self, seeds: np.ndarray, unseeded: _Tuning) -> ProbeLimits | None:
        """Return None if the seeds are so often wrong that checking them first would take longer."""
        is_right = seeds[:, None] == self._exact
        limits = unseeded.limits
        is_found_unseeded = (self._unseeded.ranks < limits.max_cells) & (self._unseeded.keys <= limits.max_key)

        def find_solved_rows(nearest: NearestCenters) -> np.ndarray:
            """The rows that need no further probe: the seed is right, or is rejected and the full search succeeds."""
            is_rejected = (nearest.labels != seeds[:, None]) | (nearest.labels < 0)
            return is_right | (nearest.labels == self._exact) | (is_rejected & is_found_unseeded)

        nearest = self._start_from_seeds(seeds)
        has_seed = nearest.labels >= 0
        self._prober.probe_cells(self._points, SEED_CELL_ONLY, nearest)
        tuning: _Tuning | None = _Tuning(SEED_CELL_ONLY, self._cell_sizes.mean() + COST_MODEL.probed_cell_cost)
        if np.count_nonzero(find_solved_rows(nearest)) < self._n_required:
            nearest = self._start_from_seeds(seeds)
            ranked = self._prober.probe_nearest_cell(self._points, self._n_ranked, nearest)
            ranks, keys = self._find_requirements(ranked)
            is_solved = find_solved_rows(nearest)
            keys = np.where(is_solved, 0, np.where(has_seed, keys, np.inf))
            tuning = self._select_limits(ranked, _Requirements(np.where(is_solved, 0, ranks), keys))
        return tuning.limits if tuning is not None and tuning.row_cost < is_right.mean() * unseeded.row_cost else None

    def _start_from_seeds(self, seeds: np.ndarray) -> NearestCenters:
        nearest = allocate_nearest(len(seeds), 1)
        self._prober.searcher.merge_seeds(self._points, seeds, nearest)
        return nearest

    def _find_requirements(self, ranked: RankedCells) -> _Requirements:
        exact_cells = self._prober.cell_indices[self._exact]
        ranks = np.column_stack([(ranked.indices == column[:, None]).argmax(axis=1) for column in exact_cells.T])
        is_ranked = np.take_along_axis(ranked.indices, ranks, axis=1) == exact_cells
        return _Requirements(ranks, np.where(is_ranked, np.take_along_axis(ranked.keys, ranks, axis=1), np.inf))

    def _select_limits(self, ranked: RankedCells, requirements: _Requirements) -> _Tuning | None:
        probe_costs = self._cell_sizes[ranked.indices] + COST_MODEL.probed_cell_cost
        tunings = []
        max_cells = 1
        while max_cells <= ranked.keys.shape[1]:
            keys = np.where(requirements.ranks < max_cells, requirements.keys, np.inf)
            max_key = float(np.sort(keys, axis=None)[self._n_required - 1])
            if max_key < np.inf:
                probe_cost = probe_costs[:, :max_cells][ranked.keys[:, :max_cells] <= max_key].sum() / len(keys)
                ranking_cost = len(self._cell_sizes) + max_cells * COST_MODEL.ranked_cell_cost
                tunings.append(_Tuning(ProbeLimits(max_cells, max_key), ranking_cost + probe_cost))
            max_cells = math.ceil(max_cells * _WIDTH_GROWTH)
        return min(tunings, key=lambda tuning: tuning.row_cost, default=None)
