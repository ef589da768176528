"""`RowLabeler`: the cluster of each row under a fitted model, and its distance to that cluster's center."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.dataset_search import DatasetSearch
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.partitions import FLOAT64_BYTES, Block, Partition, RawBlock, ScanOptions
from lakm_scale.dataset.source_rows.columns import SourceBatch
from lakm_scale.io.memory_map import FileArray
from lakm_scale.kernels.distances.metrics import Metric
from lakm_scale.limits import make_overflow_error
from lakm_scale.store.chunked_array import ChunkedArray


class LabeledRows(NamedTuple):
    """A cluster is numbered by the rank of its label among the classes. `n_clusters` means no cluster."""

    clusters: np.ndarray  # (n_rows,) int32
    distances: np.ndarray  # (n_rows,) float64, as `transform` gives them; infinite for a skipped row


class FitLabels(NamedTuple):
    """The labels that a fit gave to the rows of the dataset."""

    stored: ChunkedArray | FileArray | np.ndarray  # (n_rows,) in input order
    center_values: np.ndarray  # (n_clusters,) the stored value of each center


@dataclass(frozen=True)
class RowLabeler:
    """Labels the blocks of a pass. It is sent to workers.

    Attributes
    ----------
    centers : float64 ndarray of shape (n_clusters, n_features)
    cluster_of_center : int32 ndarray of shape (n_clusters,)
    search : DatasetSearch
    search_bytes : int
        The memory that `label_blocks` needs for the batches of `search`.
    metric : Metric
        Its costs are squared Euclidean or Manhattan distances.
    convert_costs : callable
        Converts those costs to the distances that users see.
    input_name : str
    outlier_radius : float
        A row farther than this from every center has no cluster.
    fit_labels : FitLabels or None
        Replaces the search for the nearest center.
    """

    centers: np.ndarray
    cluster_of_center: np.ndarray
    search: DatasetSearch
    search_bytes: int
    metric: Metric
    convert_costs: Callable[[np.ndarray], np.ndarray]
    input_name: str
    outlier_radius: float
    fit_labels: FitLabels | None

    @property
    def n_clusters(self) -> int:
        return len(self.centers)

    def label_blocks(self, blocks: BlockIterator) -> Iterator[tuple[Block, LabeledRows]]:
        """Label the valid rows of a partition."""
        fit_centers = self._read_fit_centers(blocks.first_row, blocks.n_rows)
        for block, _ in self.search.iter_batches(blocks):
            yield block, self._label_block(block, fit_centers)

    def label_batches(
        self, partition: Partition, scan_options: ScanOptions, batches: Iterator[SourceBatch]
    ) -> Iterator[tuple[SourceBatch, LabeledRows]]:
        """Label every row of the `batches` of `partition`, after the checks and the preprocessing of a pass."""
        fit_centers = self._read_fit_centers(partition.first_row, partition.n_rows)
        for batch in batches:
            n_rows = len(batch.positions)
            labeled = LabeledRows(np.full(n_rows, self.n_clusters, np.int32), np.full(n_rows, np.inf))
            for block in BlockIterator(_BatchPartition(**partition.get_row_range_fields(), batch=batch), scan_options):
                labeled.clusters[block.groups], labeled.distances[block.groups] = self._label_block(block, fit_centers)
            yield batch, labeled

    def _read_fit_centers(self, first_row: int, n_rows: int) -> np.ndarray | None:
        """Return the int32 center of each row, or -1 for a row that the fit left out."""
        if self.fit_labels is None:
            return None
        stored = self.fit_labels.stored[first_row : first_row + n_rows]
        values = self.fit_labels.center_values
        order = np.argsort(values)
        centers = order[np.searchsorted(values, stored, sorter=order).clip(max=len(order) - 1)]
        return np.where(values[centers] == stored, centers, -1).astype(np.int32)

    def _label_block(self, block: Block, fit_centers: np.ndarray | None) -> LabeledRows:
        if fit_centers is None:
            labels = self.search.index.search(block.points).labels
            distances = self._compute_distances(block.points, labels)
            is_outlier = distances > self.outlier_radius
        else:
            labels = fit_centers[block.positions]
            is_outlier = labels < 0
            if is_outlier.any():
                labels[is_outlier] = self.search.index.search(block.points[is_outlier]).labels
            distances = self._compute_distances(block.points, labels)
        return LabeledRows(np.where(is_outlier, np.int32(self.n_clusters), self.cluster_of_center[labels]), distances)

    def _compute_distances(self, points: np.ndarray, labels: np.ndarray) -> np.ndarray:
        costs = self.metric.compute_costs(points, self.centers, labels)
        if not np.isfinite(costs).all():
            raise make_overflow_error(self.input_name)
        return self.convert_costs(costs)


@dataclass(frozen=True, kw_only=True)
class _BatchPartition(Partition):
    """Rows that have already been read. The group of a row is its index in the batch."""

    batch: SourceBatch

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        points = self.batch.points
        indices = np.arange(len(points), dtype=np.int32)
        block_rows = scan_options.chunking.get_block_rows(len(points), FLOAT64_BYTES * points.shape[1])
        for start in range(0, len(points), block_rows):
            rows = slice(start, start + block_rows)
            yield points[rows], self.batch.positions[rows], indices[rows]
