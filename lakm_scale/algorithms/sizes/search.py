"""The passes that fill the pages. Each searches only the rows that need it; the others keep their labels."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.dataset_search import SearchOptions, is_approximate, prepare_approximate_search
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.pages import (
    TALLY_CLUSTER_BYTES,
    Labeling,
    Page,
    get_page_task_bytes,
    make_page_directory,
    tally_page,
)
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.passes import read_probe_rows, run_pass, verify_checksums
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.distances.row_distances import compute_reproducible_distances
from lakm_scale.limits import MIB, make_overflow_error

_MAX_BATCH_BYTES = 32 * MIB  # more rows hardly fill the tiles of an approximate search better
_BATCH_MEMORY_DIVISOR = 64  # of `memory_limit`
_BATCH_COPIES = 3  # the selected rows, their concatenation, and the rows whose seeds were wrong
_SEARCH_ROW_BYTES = 512  # the ranked cells and the results of a row


class RowSearch(NamedTuple):
    """An index, and how to use it."""

    center_index: CenterIndex
    recall: float | None  # None if it is exact
    batch_rows: int

    def iter_batches(self, blocks: Iterable[Block]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the points and the positions of `blocks`. An approximate search needs large batches to be fast."""
        pending: list[Block] = []
        n_rows = 0
        for block in blocks:
            pending.append(block)
            n_rows += len(block.points)
            if n_rows and (self.recall is None or n_rows >= self.batch_rows):
                yield from self._pop_batches(pending)
                n_rows = 0
        if n_rows:
            yield from self._pop_batches(pending)

    def _pop_batches(self, pending: list[Block]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        points = pending[0].points if len(pending) == 1 else np.concatenate([block.points for block in pending])
        positions = np.concatenate([block.positions for block in pending])
        pending.clear()
        n_batches = max(len(points) // self.batch_rows, 1)
        yield from zip(np.array_split(points, n_batches), np.array_split(positions, n_batches), strict=True)


def prepare_search(
    problem: FitProblem, centers: np.ndarray, n_rows: int, options: SearchOptions, n_centers: int = 1
) -> RowSearch:
    """Return a search for the `n_centers` nearest `centers` of `n_rows` of the rows."""
    context = problem.context
    dataset = problem.dataset
    batch_rows = max(_get_batch_bytes(problem) // (dataset.n_features * dataset.dtype.itemsize + _SEARCH_ROW_BYTES), 1)
    if is_approximate(copy.replace(dataset, n_rows=n_rows), len(centers), options.target_recall):
        search = prepare_approximate_search(context, dataset, centers, options, n_centers)
        if search is not None:
            return RowSearch(search.index, search.recall, batch_rows)
    index = problem.metric.make_index(centers, dataset.dtype, n_rows, partial(read_probe_rows, context, dataset))
    return RowSearch(index, None, batch_rows)


def _get_batch_bytes(problem: FitProblem) -> int:
    return min(problem.context.budget.memory_bytes // _BATCH_MEMORY_DIVISOR, _MAX_BATCH_BYTES)


def get_search_task_bytes(problem: FitProblem) -> int:
    """Return the memory of a task that searches the rows of a page, without that of reading them."""
    return get_page_task_bytes(problem) + _BATCH_COPIES * _get_batch_bytes(problem) + problem.dataset.task_bytes


def take_rows(block: Block, is_selected: np.ndarray) -> Block:
    """Return the points, the groups and the positions of the rows of the mask `is_selected`."""
    if is_selected.all():
        return block
    rows = np.flatnonzero(is_selected)
    return Block(block.points.take(rows, axis=0), block.groups[rows], block.positions[rows])


@dataclass(frozen=True, kw_only=True)
class SearchRequest:
    """What `label_rows` does.

    Attributes
    ----------
    centers : (n_clusters, n_features) float64 array
        A center of NaN is not searched, and requires `computes_distances=False`.
    is_searched : (n_clusters,) bool array
        The clusters whose rows are searched. Rows without a label always are.
    target_recall : float or None
    previous : Labeling, optional
        The current labels, which are the predictions by default.
    penalties : (n_clusters,) float64 array, optional
        Added to the squared distance to each center.
    computes_distances : bool
    """

    centers: np.ndarray
    is_searched: np.ndarray
    target_recall: float | None
    previous: Labeling | None = None
    penalties: np.ndarray | None = None
    computes_distances: bool = True


class SearchOutcome(NamedTuple):
    labeling: Labeling
    recall: float | None  # of the searched rows; None if their search was exact


@dataclass(frozen=True)
class _Pass:
    """What every task of `label_rows` needs."""

    request: SearchRequest  # without `previous`
    previous_pages: dict[int, Page] | None
    search: RowSearch
    center_indices: np.ndarray  # of the centers in `search`
    prediction_of_group: np.ndarray  # (n_groups + 1,) int32
    n_candidates: int
    is_weighted: bool
    limits_changes: bool
    directory: str | None


def get_predicted_sizes(problem: FitProblem) -> np.ndarray:
    """Return the (n_clusters,) int64 predicted rows: zeros unless there is one predicted cluster for each center."""
    dataset = problem.dataset
    if dataset.n_groups != problem.n_clusters:
        return np.zeros(problem.n_clusters, np.int64)
    return dataset.group_counts[:-1].astype(np.int64)


def label_rows(problem: FitProblem, request: SearchRequest) -> SearchOutcome:
    """Label every row in one pass, with no limit on sizes or changes."""
    dataset = problem.dataset
    n_clusters = problem.n_clusters
    previous = request.previous
    sizes = get_predicted_sizes(problem) if previous is None else previous.sizes
    pages = None if previous is None else previous.index_pages()
    center_indices = np.flatnonzero(~np.isnan(request.centers[:, 0])).astype(np.int32)
    n_candidates = 1 if request.penalties is None else min(problem.budget.sizes.n_penalized_candidates, n_clusters)
    search = prepare_search(
        problem,
        request.centers if len(center_indices) == n_clusters else request.centers[center_indices],
        int(dataset.group_counts.sum() - sizes[~request.is_searched].sum()),
        SearchOptions(request.target_recall, None if pages is None else partial(_read_labels, pages)),
        n_candidates,
    )
    prediction_of_group = np.full(dataset.n_groups + 1, -1, np.int32)
    if dataset.n_groups == n_clusters:
        prediction_of_group[:-1] = np.arange(n_clusters)
    labeling_pass = _Pass(
        request=copy.replace(request, previous=None),
        previous_pages=pages,
        search=search,
        center_indices=center_indices,
        prediction_of_group=prediction_of_group,
        n_candidates=n_candidates,
        is_weighted=dataset.is_weighted,
        limits_changes=problem.config.max_changed_fraction is not None,
        directory=make_page_directory(problem),
    )
    reduction = Reduction(
        partial(_label_partition, labeling_pass),
        Labeling.merge,
        state_bytes=TALLY_CLUSTER_BYTES * n_clusters,
        work_bytes=get_search_task_bytes(problem),
    )
    labeling = run_pass(problem.context, dataset, reduction)
    if not np.isfinite(labeling.cost):
        verify_checksums(problem.context, dataset)
        raise make_overflow_error(dataset.name)
    return SearchOutcome(labeling, search.recall)


def _read_labels(pages: dict[int, Page], first_row: int, _n_rows: int) -> np.ndarray:
    return pages[first_row].labels[:]


def _label_partition(labeling_pass: _Pass, blocks: BlockIterator) -> Labeling:
    request = labeling_pass.request
    n_rows = blocks.n_rows
    if labeling_pass.previous_pages is None:
        page = Page(blocks.first_row, np.full(n_rows, -1, np.int32), np.full(n_rows, -1, np.int32))
    else:
        previous = labeling_pass.previous_pages[blocks.first_row]
        page = Page(blocks.first_row, previous.labels[:].copy(), previous.predictions)
    if request.computes_distances:
        page = page._replace(
            weights=np.zeros(n_rows) if labeling_pass.is_weighted else None,
            distances=np.zeros(n_rows),
            nearest_distances=np.zeros(n_rows),
            predicted_distances=np.zeros(n_rows) if labeling_pass.limits_changes else None,
        )
    searched_blocks = (_start_block(labeling_pass, page, block) for block in blocks)
    for points, positions in labeling_pass.search.iter_batches(searched_blocks):
        _search_batch(labeling_pass, page, points, positions)
    return tally_page(len(request.centers), labeling_pass.directory, page)


def _start_block(labeling_pass: _Pass, page: Page, block: Block) -> Block:
    """Fill `page` for the rows of `block` that keep their labels, and return the other rows."""
    request = labeling_pass.request
    positions = block.positions.astype(np.intp)
    predictions = labeling_pass.prediction_of_group.take(block.groups)
    if labeling_pass.previous_pages is None:
        page.predictions[positions] = page.labels[positions] = predictions
    labels = page.labels.take(positions)
    is_searched = np.append(request.is_searched, True).take(labels)
    if request.computes_distances:
        if page.weights is not None:
            page.weights[positions] = 1 if block.weights is None else block.weights
        if page.predicted_distances is not None or not is_searched.all():
            distances = compute_reproducible_distances(block.points, request.centers, np.maximum(labels, 0))
            page.distances[positions] = page.nearest_distances[positions] = distances
        if page.predicted_distances is not None:
            rows = np.flatnonzero((labels != predictions) & (predictions >= 0))
            distances[rows] = compute_reproducible_distances(block.points[rows], request.centers, predictions[rows])
            page.predicted_distances[positions] = distances
    return take_rows(block, is_searched)


def _search_batch(labeling_pass: _Pass, page: Page, points: np.ndarray, positions: np.ndarray) -> None:
    request = labeling_pass.request
    has_all_centers = len(labeling_pass.center_indices) == len(request.centers)
    seeds = page.labels[positions] if has_all_centers else None
    nearest = labeling_pass.search.center_index.find_nearest(points, labeling_pass.n_candidates, seeds)
    ranks: np.ndarray | int = 0
    if request.penalties is not None:
        ranks = (nearest.distances + request.penalties[nearest.labels]).argmin(axis=1)
    rows = np.arange(len(points))
    page.labels[positions] = labeling_pass.center_indices[nearest.labels[rows, ranks]]
    if request.computes_distances:
        page.distances[positions] = nearest.distances[rows, ranks]
        page.nearest_distances[positions] = nearest.distances[:, 0]
