"""Enforce `max_changed_fraction`: keep the moves that save the most cost, and undo the others."""

import math
import operator
from functools import partial

import numpy as np

from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.algorithms.sizes.pages import (
    Labeling,
    Page,
    make_page_directory,
    reduce_pages,
    store_columns,
    tally_page,
)
from lakm_scale.algorithms.sizes.search import get_predicted_sizes
from lakm_scale.algorithms.sizes.selection import KeyedRows, find_thresholds, make_keys

_ROUNDING_GUARD = 1 + 2.0**-50  # keeps floor(0.29 * 100) from rounding down to 28


def get_change_limit(problem: FitProblem) -> int:
    """Return the most predicted rows whose label may differ from their prediction."""
    fraction = problem.config.max_changed_fraction
    predicted_count = int(get_predicted_sizes(problem).sum())
    return predicted_count if fraction is None else math.floor(fraction * predicted_count * _ROUNDING_GUARD)


def count_changes(problem: FitProblem, labeling: Labeling) -> int:
    """Return the predicted rows whose label differs from their prediction."""
    return int(get_predicted_sizes(problem).sum() - labeling.unchanged_sizes.sum())


def count_excess_rows(problem: FitProblem, sizes: np.ndarray) -> int:
    """Return the total by which (n_clusters,) `sizes` exceed `max_cluster_size`."""
    limit = problem.config.max_cluster_size
    return 0 if limit is None else int(np.maximum(sizes - limit, 0).sum())


def limit_changes(problem: FitProblem, labeling: Labeling) -> Labeling:
    """Return `labeling` itself, or one with fewer changes, such that `limit_sizes` can stay within the change limit."""
    change_count = count_changes(problem, labeling)
    change_limit = get_change_limit(problem)
    if change_count + count_excess_rows(problem, labeling.unchanged_sizes) <= change_limit:
        return labeling
    undo_count = change_count - (change_limit - count_excess_rows(problem, get_predicted_sizes(problem)))
    list_moves = partial(_list_moves, problem.dataset.n_rows, make_page_directory(problem))
    moves = reduce_pages(problem, list_moves, operator.add, labeling.pages)
    thresholds = find_thresholds(problem, moves, np.array([change_count]), np.array([undo_count]))
    undo_moves = partial(_undo_moves, problem.n_clusters, thresholds, make_page_directory(problem))
    return reduce_pages(problem, undo_moves, Labeling.merge, list(zip(labeling.pages, moves, strict=True)))


def _list_moves(n_rows: int, directory: str | None, page: Page) -> list[KeyedRows]:
    predictions = page.predictions[:]
    rows = np.flatnonzero((page.labels[:] != predictions) & (predictions >= 0))
    gains = page.apply_weights(page.predicted_distances[:][rows] - page.distances[:][rows], rows)
    moves = KeyedRows(rows, np.zeros(len(rows), np.int32), make_keys(gains, page.first_row + rows, n_rows))
    return [store_columns(directory, page.first_row, moves)]


def _undo_moves(
    n_clusters: int, thresholds: np.ndarray, directory: str | None, item: tuple[Page, KeyedRows]
) -> Labeling:
    page, moves = item
    rows = moves.positions[:][moves.find_selected(thresholds)]
    page = page.move_rows(rows, page.predictions[:][rows], page.predicted_distances[:][rows])
    return tally_page(n_clusters, directory, page)
