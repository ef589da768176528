"""The cells whose labels vote for a row: the labeled rows themselves, or many small clusters of them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.algorithms.label_correction.budget import CorrectionBudget
from lakm_scale.algorithms.label_correction.projection import (
    ProjectedRows,
    Projection,
    iter_batches,
    split_rows,
)
from lakm_scale.algorithms.large_k.training import cluster_rows
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.candidates.calibration import calibrate_index
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher, NearestCenters
from lakm_scale.kernels.label_correction.linear import add_class_sums
from lakm_scale.kernels.label_correction.votes import (
    LabelHistograms,
    add_labels,
    allocate_histograms,
    merge_histograms,
)

_CALIBRATION_ROWS = 384  # each contributes all its neighbors to the measured recall
_MIN_APPROXIMATE_CELLS = 4096  # fewer are searched exactly in about the time that calibration takes


class Neighbors(NamedTuple):
    """The nearest cells of some rows, nearest first. Both arrays have shape (n_rows, n_neighbors)."""

    cells: np.ndarray  # int32
    distances: np.ndarray  # float32 squared distances, scaled to run from 0 to 1 in each row

    def take(self, rows: np.ndarray | slice) -> Neighbors:
        return Neighbors(self.cells[rows], self.distances[rows])

    def compute_kernel_weights(self, widths: tuple[float, ...]) -> np.ndarray:
        """Return the (n_rows, n_neighbors, n_widths) float32 weights of the cells."""
        return np.stack([np.exp(self.distances * np.float32(-1 / width)) for width in widths], axis=2)


class LabelStatistics(NamedTuple):
    """Sums over all labeled rows."""

    histograms: LabelHistograms
    class_sums: np.ndarray  # (n_classes, n_dimensions) float64 sums of the projected rows


class Neighborhoods(ABC):
    """Finds the cells of rows. It is picklable, and several threads may use it at once."""

    @abstractmethod
    def find_neighbors(self, rows: ProjectedRows) -> Neighbors:
        """The result for a row does not depend on the other rows."""

    @abstractmethod
    def compute_label_weights(self, neighbors: Neighbors) -> np.ndarray:
        """Return the (n_rows, n_neighbors) float32 weight of a row's own label in the histograms of its `neighbors`."""

    @abstractmethod
    def sum_labels(self, context: JobContext, dataset: Dataset, projection: Projection) -> LabelStatistics:
        """Sum the labels of all rows of `dataset`."""

    @abstractmethod
    def get_cell_rows(self, n_classes: int) -> ProjectedRows:
        """Return the cells as rows whose class can be predicted. One that is no input row has a negative number."""


@dataclass(frozen=True)
class RowNeighborhoods(Neighborhoods):
    """Each labeled row is a cell. A row is not its own neighbor."""

    rows: ProjectedRows
    index: Any  # with `find_nearest(points, n_centers)`
    neighbors: Neighbors  # of `rows`
    row_order: np.ndarray  # sorts `rows.row_numbers`

    def find_neighbors(self, rows: ProjectedRows) -> Neighbors:
        ranks = np.searchsorted(self.rows.row_numbers, rows.row_numbers, sorter=self.row_order)
        cells = self.row_order.take(ranks, mode="clip")
        neighbors = self.neighbors.take(cells)
        unlabeled = np.flatnonzero(self.rows.row_numbers[cells] != rows.row_numbers)
        if len(unlabeled):
            nearest = self.index.find_nearest(rows.points[unlabeled], neighbors.cells.shape[1])
            neighbors.cells[unlabeled], neighbors.distances[unlabeled] = _to_neighbors(nearest)
        return neighbors

    def compute_label_weights(self, neighbors: Neighbors) -> np.ndarray:
        return np.zeros_like(neighbors.distances)

    def sum_labels(self, context: JobContext, dataset: Dataset, projection: Projection) -> LabelStatistics:
        class_sums = np.zeros((dataset.n_groups, projection.n_dimensions))
        add_class_sums(self.rows.points, self.rows.given, class_sums)
        classes = self.rows.given.reshape(-1, 1)
        return LabelStatistics(LabelHistograms(classes, np.ones(classes.shape, np.float32)), class_sums)

    def get_cell_rows(self, n_classes: int) -> ProjectedRows:
        return self.rows


@dataclass(frozen=True)
class ClusterNeighborhoods(Neighborhoods):
    """The cells are small clusters. A row spreads its label over the nearest few."""

    centers: np.ndarray  # (n_cells, n_dimensions) float32
    index: Any
    budget: CorrectionBudget

    def find_neighbors(self, rows: ProjectedRows) -> Neighbors:
        return _to_neighbors(
            self.index.find_nearest(rows.points, min(self.budget.cluster_neighbors, len(self.centers)))
        )

    def compute_label_weights(self, neighbors: Neighbors) -> np.ndarray:
        weights = neighbors.compute_kernel_weights((self.budget.label_kernel_width,))[:, :, 0]
        weights /= weights.sum(axis=1, keepdims=True)
        weights[weights < self.budget.min_label_weight] = 0
        return weights

    def sum_labels(self, context: JobContext, dataset: Dataset, projection: Projection) -> LabelStatistics:
        n_cells, n_dimensions = self.centers.shape
        reduction = Reduction(
            map_partition=partial(self._sum_partition, projection, dataset.n_groups),
            combine=_merge_statistics,
            state_bytes=estimate_statistics_bytes(n_cells, n_dimensions, dataset.n_groups, self.budget),
            work_bytes=estimate_batch_bytes(dataset, self.budget),
        )
        with context.profile_phase("histograms"):
            return run_pass(context, dataset, reduction)

    def get_cell_rows(self, n_classes: int) -> ProjectedRows:
        n_cells = len(self.centers)
        return ProjectedRows(self.centers, np.full(n_cells, n_classes, np.int32), -1 - np.arange(n_cells))

    def _sum_partition(self, projection: Projection, n_classes: int, blocks: BlockIterator) -> LabelStatistics:
        histograms = allocate_histograms(len(self.centers), min(n_classes, self.budget.max_dense_classes))
        class_sums = np.zeros((n_classes, projection.n_dimensions))
        for block in iter_batches(blocks, self.budget.batch_rows):
            rows = projection.project_block(block.take(np.flatnonzero(block.groups < n_classes)), blocks.first_row)
            if len(rows.points):
                neighbors = self.find_neighbors(rows)
                add_labels(histograms, neighbors.cells, self.compute_label_weights(neighbors), rows.given)
                add_class_sums(rows.points, rows.given, class_sums)
        return LabelStatistics(histograms, class_sums)


def estimate_statistics_bytes(n_cells: int, n_dimensions: int, n_classes: int, budget: CorrectionBudget) -> int:
    """Return the size of the `LabelStatistics` of clusters."""
    return 8 * n_cells * min(n_classes, budget.max_dense_classes) + 8 * n_classes * n_dimensions


def estimate_batch_bytes(dataset: Dataset, budget: CorrectionBudget) -> int:
    """Estimate the memory in which one batch of rows is projected, searched and scored."""
    n_dimensions = min(dataset.n_features, budget.max_dimensions)
    n_candidates = min(dataset.n_groups, budget.max_dense_classes)
    row_bytes = dataset.n_features * dataset.dtype.itemsize + 12 * n_dimensions + 128 * n_candidates
    return min(budget.batch_rows, dataset.n_rows) * (row_bytes + 64 * budget.row_neighbors)


def build_row_neighborhoods(
    context: JobContext, rows: ProjectedRows, budget: CorrectionBudget, batch_bytes: int
) -> RowNeighborhoods:
    """Find the neighbors of all labeled `rows`, of which there are at least two, among themselves."""
    n_rows = len(rows.points)
    n_neighbors = min(budget.row_neighbors, n_rows - 1)
    index = _build_index(context, rows.points, rows.points, n_neighbors + 1, budget, batch_bytes)

    def find_other_rows(batch: slice) -> Neighbors:
        nearest = index.find_nearest(rows.points[batch], n_neighbors + 1)
        is_self = nearest.labels == np.arange(n_rows)[batch, None]
        is_self[:, -1] |= ~is_self.any(axis=1)  # duplicates of the row displaced it
        return _to_neighbors(NearestCenters(*(column[~is_self].reshape(-1, n_neighbors) for column in nearest)))

    batches = context.map(find_other_rows, split_rows(n_rows, budget.batch_rows), batch_bytes)
    neighbors = Neighbors(*map(np.concatenate, zip(*batches, strict=True)))
    return RowNeighborhoods(rows, index, neighbors, rows.row_numbers.argsort())


def build_cluster_neighborhoods(
    context: JobContext,
    points: np.ndarray,
    n_clusters: int,
    budget: CorrectionBudget,
    batch_bytes: int,
    rng: np.random.Generator,
) -> ClusterNeighborhoods:
    """Cluster the float32 sample `points`, which is in random order."""
    centers, _ = cluster_rows(context, points, n_clusters, rng, max_iterations=budget.lloyd_iterations)
    centers = centers.astype(np.float32)
    index = _build_index(context, centers, points, min(budget.cluster_neighbors, n_clusters), budget, batch_bytes)
    return ClusterNeighborhoods(centers, index, budget)


@dataclass(frozen=True)
class _ExactIndex:
    searcher: CandidateSearcher

    def find_nearest(self, points: np.ndarray, n_centers: int) -> NearestCenters:
        return self.searcher.search_all(points, n_centers)


def _build_index(
    context: JobContext,
    centers: np.ndarray,
    sample: np.ndarray,
    n_neighbors: int,
    budget: CorrectionBudget,
    batch_bytes: int,
) -> Any:
    if len(centers) >= _MIN_APPROXIMATE_CELLS:
        map_tasks = partial(context.map, task_bytes=batch_bytes)
        calibration = calibrate_index(
            centers, sample[:_CALIBRATION_ROWS], budget.target_recall, n_neighbors, None, map_tasks
        )
        if calibration is not None:
            return calibration.index
    return _ExactIndex(CandidateSearcher(centers, centers.dtype))


def _to_neighbors(nearest: NearestCenters) -> Neighbors:
    gaps = nearest.distances - nearest.distances[:, :1]
    return Neighbors(nearest.labels, (gaps / np.maximum(gaps[:, -1:], np.finfo(float).tiny)).astype(np.float32))


def _merge_statistics(left: LabelStatistics, right: LabelStatistics) -> LabelStatistics:
    return LabelStatistics(merge_histograms(left.histograms, right.histograms), left.class_sums + right.class_sums)
