"""The label of every row between two passes: one page for each partition, in memory or in scratch space."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.large_k.cells import store_array
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.label_output import LabelOutput, LabelWriter
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.reduction import Reduction
from lakm_scale.store.labels import LabelSlice

STORED_ROW_BYTES = 160  # at most, of the pages, keys and alternatives of one row that exist at once
TALLY_CLUSTER_BYTES = 16
_TASK_ROW_BYTES = 128  # the columns of a page, and the masks, keys and indices that are derived from them
_RESIDENT_MEMORY_DIVISOR = 4  # values stay in memory if they take at most `memory_limit` divided by this


class Page(NamedTuple):
    """Columns of shape (n_rows,) for one partition, in input order. Each may be a `FileArray`, or None if unneeded.

    Distances are squared and float64. They are 0 for an invalid row.
    """

    first_row: int
    labels: Any  # int32 center; -1 for an invalid row
    predictions: Any  # int32 predicted center, or -1
    weights: Any = None  # float64
    distances: Any = None  # to the center of `labels`
    nearest_distances: Any = None  # to the nearest center that the search found
    predicted_distances: Any = None  # to the center of `predictions`

    def apply_weights(self, values: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return `values`, one for each of `rows`, multiplied by the weights of those rows."""
        return values if self.weights is None else values * self.weights[:][rows]

    def move_rows(self, rows: np.ndarray, labels: np.ndarray, distances: np.ndarray) -> Page:
        """Return a page in which `rows` have these `labels` and `distances`."""
        page = self._replace(labels=self.labels[:].copy(), distances=self.distances[:].copy())
        page.labels[rows] = labels
        page.distances[rows] = distances
        return page


class Labeling(NamedTuple):
    """The pages of consecutive partitions, and their totals."""

    pages: list[Page]
    sizes: np.ndarray  # (n_clusters,) int64
    unchanged_sizes: np.ndarray  # (n_clusters,) int64 rows whose label is their prediction
    cost: float
    displaced_count: int  # rows that have a nearer center than that of their label

    def merge(self, other: Labeling) -> Labeling:
        return Labeling(
            self.pages + other.pages,
            self.sizes + other.sizes,
            self.unchanged_sizes + other.unchanged_sizes,
            self.cost + other.cost,
            self.displaced_count + other.displaced_count,
        )

    def index_pages(self) -> dict[int, Page]:
        """Return the pages by their first row, for the tasks of a pass."""
        return {page.first_row: page for page in self.pages}


register_record_types({"label_page": Page, "page_labeling": Labeling})


def tally_page(n_clusters: int, directory: str | None, page: Page) -> Labeling:
    """Return the totals of `page`, and write those of its columns that are in memory to `directory`."""
    labels = page.labels[:]
    sizes = np.bincount(labels + 1, minlength=n_clusters + 1)[1:]
    unchanged_sizes = sizes - np.bincount(labels[labels != page.predictions[:]], minlength=n_clusters)
    cost = 0.0
    displaced_count = 0
    if page.distances is not None:
        distances = page.distances[:]
        cost = float(page.apply_weights(distances).sum())
        displaced_count = int(np.count_nonzero(distances > page.nearest_distances[:]))
    return Labeling([store_columns(directory, page.first_row, page)], sizes, unchanged_sizes, cost, displaced_count)


def store_columns[T: tuple[Any, ...]](directory: str | None, first_row: int, columns: T) -> T:
    """Apply `store_array` to each array in the named tuple `columns` of the partition that starts at `first_row`."""
    stored = (
        store_array(directory, f"{first_row}-{index}", column) if isinstance(column, np.ndarray) else column
        for index, column in enumerate(columns)
    )
    record_type: Callable[..., T] = type(columns)
    return record_type(*stored)


def fits_in_memory(problem: FitProblem, n_bytes: int) -> bool:
    """Return whether tasks may keep values of `n_bytes` in all in memory. No result depends on it."""
    return n_bytes <= get_max_resident_bytes(problem)


def get_max_resident_bytes(problem: FitProblem) -> int:
    context = problem.context
    return context.budget.memory_bytes // _RESIDENT_MEMORY_DIVISOR if context.executor.shares_memory else 0


def make_page_directory(problem: FitProblem) -> str | None:
    """Return a new directory for pages, or None if they stay in memory."""
    is_resident = fits_in_memory(problem, problem.dataset.n_rows * STORED_ROW_BYTES)
    return None if is_resident else problem.context.make_scratch_directory("pages")


def get_page_task_bytes(problem: FitProblem) -> int:
    """Return the working memory of a task on the largest page."""
    return _TASK_ROW_BYTES * max(partition.n_rows for partition in problem.dataset.partitions)


def reduce_pages(
    problem: FitProblem, function: Callable[[Any], Any], combine: Callable[[Any, Any], Any], items: Sequence[Any]
) -> Any:
    """Run a reduction over `items`, one for each partition, that reads no point."""
    state_bytes = TALLY_CLUSTER_BYTES * problem.n_clusters
    reduction = Reduction(function, combine, state_bytes=state_bytes, work_bytes=get_page_task_bytes(problem))
    return problem.context.run(reduction, items)


def write_labels(problem: FitProblem, labeling: Labeling, output: LabelOutput) -> None:
    """Make the labels of `labeling` the result of `output`."""
    writer = output.create_writer()
    items = [
        (BlockIterator(partition, None), page.labels)
        for partition, page in zip(problem.dataset.partitions, labeling.pages, strict=True)
    ]
    reduce_pages(problem, partial(_write_page, writer), partial(_write_pending_slices, writer), items)
    output.select_writer(writer)


def _write_page(writer: LabelWriter, item: tuple[BlockIterator, Any]) -> list[LabelSlice]:
    blocks, stored_labels = item
    labels = stored_labels[:]
    buffer = writer.get_buffer(blocks)
    np.copyto(buffer, writer.stored_values.take(labels), where=labels >= 0)
    return writer.write([LabelSlice(blocks.first_row, buffer)])


def _write_pending_slices(writer: LabelWriter, left: list[LabelSlice], right: list[LabelSlice]) -> list[LabelSlice]:
    return writer.write(left + right)
