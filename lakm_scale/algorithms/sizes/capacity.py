"""Enforce `max_cluster_size`.

1. One pass finds alternatives for the rows of oversized clusters: their nearest centers that have free slots.
2. Each such cluster evicts the rows whose best alternative adds the least cost.
3. In input order, each evicted row takes its first alternative that is not full yet.
4. If rows remain, as duplicates do, one more pass collects them. In stored order, each takes the nearest center that
   is not full yet.

The last two steps assign rows on the client, one page at a time.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.common.dataset_search import SearchOptions
from lakm_scale.algorithms.large_k.cells import StoredArray, store_array
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.changes import count_changes, count_excess_rows, get_change_limit
from lakm_scale.algorithms.sizes.pages import (
    Labeling,
    Page,
    make_page_directory,
    reduce_pages,
    store_columns,
    tally_page,
)
from lakm_scale.algorithms.sizes.sample import count_sample_rows
from lakm_scale.algorithms.sizes.search import RowSearch, get_search_task_bytes, prepare_search, take_rows
from lakm_scale.algorithms.sizes.selection import KeyedRows, find_thresholds, make_keys
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.candidates.searcher import (
    CandidateSearcher,
    NearestCenters,
    allocate_nearest,
    group_by_list,
)
from lakm_scale.kernels.rows.capacity import assign_first_available
from lakm_scale.limits import make_overflow_error

_LEFTOVER_BATCH_ROWS = 256  # a batch is searched again whenever one of its rows finds all its candidates full
_LEFTOVER_CANDIDATES = 16


class _Alternatives(NamedTuple):
    """For each of a page's `KeyedRows`, the nearest centers with free slots, as (n_rows, n_alternatives) arrays."""

    labels: Any
    distances: Any


class _Moves(NamedTuple):
    """The evicted rows of one page. A label of -1 marks a row that has no cluster yet."""

    positions: Any
    labels: Any
    distances: Any


register_record_types({"row_alternatives": _Alternatives})


@dataclass(frozen=True)
class _AlternativeSearch:
    """What every task of the first pass needs."""

    pages: dict[int, Page]
    group_of_cluster: np.ndarray  # (n_clusters + 1,) the rank of each among the oversized clusters, or -1
    open_clusters: np.ndarray  # those with free slots, which `search` holds
    search: RowSearch
    n_alternatives: int
    keeps_predictions: bool  # whether a row in its predicted cluster is evicted last
    n_rows: int
    key_directory: str | None
    directory: str | None


def limit_sizes(problem: FitProblem, centers: np.ndarray, labeling: Labeling) -> Labeling:
    """Return a labeling in which no cluster exceeds `max_cluster_size`, given a result of `limit_changes`."""
    excess_count = count_excess_rows(problem, labeling.sizes)
    if not excess_count:
        return labeling
    capacities = problem.config.max_cluster_size - labeling.sizes
    oversized = np.flatnonzero(capacities < 0)
    open_clusters = np.flatnonzero(capacities > 0).astype(np.int32)
    group_of_cluster = np.full(problem.n_clusters + 1, -1, np.int32)
    group_of_cluster[oversized] = np.arange(len(oversized))
    counts = labeling.sizes[oversized]
    n_alternatives = min(problem.budget.sizes.n_alternatives, len(open_clusters))
    options = SearchOptions(problem.config.target_recall)
    has_change_limit = problem.config.max_changed_fraction is not None
    exceeds_change_limit = count_changes(problem, labeling) + excess_count > get_change_limit(problem)
    search = _AlternativeSearch(
        pages=labeling.index_pages(),
        group_of_cluster=group_of_cluster,
        open_clusters=open_clusters,
        search=prepare_search(problem, centers[open_clusters], int(counts.sum()), options, n_alternatives),
        n_alternatives=n_alternatives,
        keeps_predictions=has_change_limit and exceeds_change_limit,
        n_rows=problem.dataset.n_rows,
        key_directory=make_page_directory(problem),
        directory=make_page_directory(problem),
    )
    reduction = Reduction.collect(partial(_find_alternatives, search), work_bytes=get_search_task_bytes(problem))
    keyed_rows, alternatives = zip(*run_pass(problem.context, problem.dataset, reduction), strict=True)
    thresholds = find_thresholds(problem, keyed_rows, counts, -capacities[oversized])

    directory = make_page_directory(problem)
    moves = {
        first_row: store_columns(directory, first_row, _evict_rows(rows, candidates, thresholds, capacities))
        for first_row, rows, candidates in zip(search.pages, keyed_rows, alternatives, strict=True)
    }
    moves |= _assign_leftovers(problem, centers, moves, capacities)
    apply_moves = partial(_apply_moves, problem.n_clusters, make_page_directory(problem))
    return reduce_pages(problem, apply_moves, Labeling.merge, list(zip(labeling.pages, moves.values(), strict=True)))


def _find_alternatives(search: _AlternativeSearch, blocks: BlockIterator) -> tuple[KeyedRows, _Alternatives]:
    first_row = blocks.first_row
    page = search.pages[first_row]
    groups = search.group_of_cluster.take(page.labels[:])
    is_oversized = groups >= 0
    rows = np.flatnonzero(is_oversized)
    labels, distances = allocate_nearest(len(rows), search.n_alternatives)
    selected_blocks = (take_rows(block, is_oversized.take(block.positions)) for block in blocks)
    for points, positions in search.search.iter_batches(selected_blocks if len(rows) else ()):
        indices = np.searchsorted(rows, positions)
        labels[indices], distances[indices] = search.search.center_index.find_nearest(points, search.n_alternatives)
    added_costs = page.apply_weights(distances[:, 0] - page.distances[:][rows], rows)
    is_last = search.keeps_predictions & (page.labels[:][rows] == page.predictions[:][rows])
    keys = make_keys(added_costs, first_row + rows, search.n_rows, is_last)
    return (
        store_columns(search.key_directory, first_row, KeyedRows(rows, groups[rows], keys)),
        store_columns(search.directory, first_row, _Alternatives(search.open_clusters[labels], distances)),
    )


def _evict_rows(rows: KeyedRows, alternatives: _Alternatives, thresholds: np.ndarray, capacities: np.ndarray) -> _Moves:
    evicted = rows.find_selected(thresholds)
    candidates = NearestCenters(alternatives.labels[:][evicted], alternatives.distances[:][evicted])
    return _Moves(rows.positions[:][evicted], *_assign_candidates(candidates, capacities, stops_on_failure=False))


def _assign_candidates(
    candidates: NearestCenters, capacities: np.ndarray, stops_on_failure: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the label, or -1, and the distance of each row that `assign_first_available` visits."""
    ranks = np.empty(len(candidates.labels), np.int64)
    rows = np.arange(assign_first_available(candidates.labels, capacities, stops_on_failure, ranks))
    ranks = ranks[rows]
    return np.where(ranks < 0, np.int32(-1), candidates.labels[rows, ranks]), candidates.distances[rows, ranks]


def _assign_leftovers(
    problem: FitProblem, centers: np.ndarray, moves: dict[int, _Moves], capacities: np.ndarray
) -> dict[int, _Moves]:
    """Return the completed `moves` of each page that has rows without a cluster."""
    incomplete = {first_row: each for first_row, each in moves.items() if (each.labels[:] < 0).any()}
    if not incomplete:
        return {}
    directory = make_page_directory(problem)
    leftover_count = sum(np.count_nonzero(each.labels[:] < 0) for each in incomplete.values())
    is_small = directory is None and leftover_count <= count_sample_rows(problem)
    point_directory = None if is_small else problem.context.make_scratch_directory("leftovers")
    reduction = Reduction.collect(
        partial(_collect_leftovers, incomplete, point_directory), work_bytes=get_search_task_bytes(problem)
    )
    chunks = dict(zip(moves, run_pass(problem.context, problem.dataset, reduction), strict=True))
    searcher = CandidateSearcher(centers, problem.dataset.dtype)
    completed = {}
    for first_row, each in incomplete.items():
        positions, labels, distances = (column[:].copy() for column in each)
        for stored_positions, points in chunks[first_row]:
            rows = np.searchsorted(positions, stored_positions[:])
            labels[rows], distances[rows] = _assign_nearest_open(searcher, points, capacities, problem.dataset.name)
        completed[first_row] = store_columns(directory, first_row, _Moves(positions, labels, distances))
    return completed


def _collect_leftovers(
    incomplete: dict[int, _Moves], directory: str | None, blocks: BlockIterator
) -> list[tuple[StoredArray, StoredArray]]:
    """Return the positions and the points of the rows without a cluster, for each block that has any."""
    if blocks.first_row not in incomplete:
        return []
    moves = incomplete[blocks.first_row]
    is_leftover = np.zeros(blocks.n_rows, bool)
    is_leftover[moves.positions[:][moves.labels[:] < 0]] = True
    chunks = []
    for number, block in enumerate(blocks):
        rows = np.flatnonzero(is_leftover[block.positions])
        if len(rows):
            name = f"{blocks.first_row}-{number}"
            positions = store_array(directory, f"{name}-positions", block.positions[rows])
            chunks.append((positions, store_array(directory, name, block.points[rows])))
    return chunks


def _assign_nearest_open(
    searcher: CandidateSearcher, points: StoredArray, capacities: np.ndarray, input_name: str
) -> tuple[np.ndarray, np.ndarray]:
    """Give each of `points`, in order, the nearest center with a free slot. Return the labels and the distances."""
    labels = np.empty(len(points), np.int32)
    distances = np.empty(len(points))
    start = 0
    while start < len(points):
        batch = points[start : start + _LEFTOVER_BATCH_ROWS]
        open_clusters = np.flatnonzero(capacities > 0).astype(np.int32)
        groups = group_by_list(np.zeros(len(batch), np.int32), open_clusters, np.array([0, len(open_clusters)]))
        candidates = searcher.find_nearest(batch, groups, min(_LEFTOVER_CANDIDATES, len(open_clusters)))
        batch_labels, batch_distances = _assign_candidates(candidates, capacities, stops_on_failure=True)
        if not len(batch_labels):  # only a row whose distances overflow has no candidate
            raise make_overflow_error(input_name)
        stop = start + len(batch_labels)
        labels[start:stop] = batch_labels
        distances[start:stop] = batch_distances
        start = stop
    return labels, distances


def _apply_moves(n_clusters: int, directory: str | None, item: tuple[Page, _Moves]) -> Labeling:
    page, moves = item
    return tally_page(n_clusters, directory, page.move_rows(*(column[:] for column in moves)))
