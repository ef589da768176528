"""Find the nearest center of each row of a partition, without first checking or normalizing the rows.

Either step would read the block once more. The search kernel detects NaN anyway, and among centers of equal length
the nearest to a row is also the nearest to its direction.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.dataset_search import DatasetSearch
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block, BlockHandling
from lakm_scale.dataset.passes import read_probe_rows
from lakm_scale.execution.context import JobContext
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.distances.metrics import MANHATTAN, Metric
from lakm_scale.kernels.distances.row_distances import compute_row_norms

_MAX_NORM_RATIO = 2.0**10  # rows that are this much longer or shorter than the centers would lose precision
_MAX_CENTER_NORM = 1e9  # and its inverse; beyond these, scaled centers risk float32 overflow or underflow
_MAX_SCALED_CENTER_VALUES = 2**21  # with more, normalizing a row is negligible, and a scaled copy of them is large
_UNIT_NORM_ATOL = 1e-14  # the float64 rounding of a normalized center


class AssignedBlock(NamedTuple):
    block: Block
    labels: np.ndarray  # (n_rows,) int32
    approximate_distances: np.ndarray  # (n_rows,)
    scales: np.ndarray | None  # (n_rows,) factors that normalize the rows; None if they need none


class BlockAssigner(ABC):
    """Assigns the blocks of a pass. It is sent to workers, so nothing in it may depend on the client's CPU."""

    centers: np.ndarray

    @property
    @abstractmethod
    def handling(self) -> BlockHandling:
        """The `handling` of `run_pass`: the preprocessing that `assign_blocks` does itself."""

    @abstractmethod
    def assign_blocks(self, blocks: BlockIterator) -> Iterator[AssignedBlock]:
        """Assign each block of a pass that runs with `self.handling`."""


@dataclass(frozen=True)
class PlainAssigner(BlockAssigner):
    """Searches the rows as the pass delivers them."""

    centers: np.ndarray
    index: CenterIndex
    checks_finite: bool  # whether this checks for NaN and infinity, instead of the pass

    @property
    def handling(self) -> BlockHandling:
        return BlockHandling(checks_finite=self.checks_finite)

    def assign_blocks(self, blocks: BlockIterator) -> Iterator[AssignedBlock]:
        for block in blocks:
            result = self.index.search(block.points)
            # Whether the distances reveal NaN depends on this worker's CPU. If they cannot, every block is checked.
            if self.checks_finite and not (
                self.index.detects_nonfinite and np.isfinite(result.approximate_distances.max())
            ):
                blocks.check_finite(block)
            yield AssignedBlock(block, result.labels, result.approximate_distances, None)


@dataclass(frozen=True)
class CosineAssigner(BlockAssigner):
    """Searches unnormalized rows among the unit `centers` scaled to `center_norm`, a typical row length."""

    centers: np.ndarray
    scaled_index: CenterIndex
    center_norm: float
    metric: Metric

    @property
    def handling(self) -> BlockHandling:
        return BlockHandling(normalizes=True)

    def assign_blocks(self, blocks: BlockIterator) -> Iterator[AssignedBlock]:
        for block in blocks:
            result = self.scaled_index.search(block.points)
            norms = compute_row_norms(block.points)
            if self.center_norm / _MAX_NORM_RATIO < norms.min() and norms.max() < self.center_norm * _MAX_NORM_RATIO:
                yield AssignedBlock(block, result.labels, result.approximate_distances, 1 / norms)
                continue
            unit_block = blocks.normalize_block(block)
            if len(unit_block.points):
                index = self.metric.make_index(self.centers, unit_block.points.dtype, len(unit_block.points))
                result = index.search(unit_block.points)
                yield AssignedBlock(unit_block, result.labels, result.approximate_distances, None)


@dataclass(frozen=True)
class ApproximateAssigner(BlockAssigner):
    """Searches batches of several blocks, with their seeds. The pass checks and normalizes the rows."""

    centers: np.ndarray
    search: DatasetSearch

    @property
    def handling(self) -> BlockHandling:
        return BlockHandling()

    def assign_blocks(self, blocks: BlockIterator) -> Iterator[AssignedBlock]:
        for block, seeds in self.search.iter_batches(blocks):
            result = self.search.index.search(block.points, 1, seeds)
            yield AssignedBlock(block, result.labels, result.approximate_distances, None)


def make_block_assigner(context: JobContext, dataset: Dataset, metric: Metric, centers: np.ndarray) -> BlockAssigner:
    """Return the assigner for passes over `dataset` against (n_centers, n_features) float64 `centers`."""
    is_normalized = dataset.scan_options is not None and dataset.scan_options.normalize
    can_scale_centers = is_normalized and centers.size <= _MAX_SCALED_CENTER_VALUES
    if can_scale_centers and np.allclose(compute_row_norms(centers), 1, rtol=0, atol=_UNIT_NORM_ATOL):
        probe_rows = read_probe_rows(context, dataset, normalize=False)
        median_norm = np.median(compute_row_norms(probe_rows)) if len(probe_rows) else 0.0
        if 1 / _MAX_CENTER_NORM < median_norm < _MAX_CENTER_NORM:
            center_norm = float(2 ** np.round(np.log2(median_norm)))  # scaling by a power of two is exact
            index = metric.make_index(center_norm * centers, probe_rows.dtype, dataset.n_rows, lambda: probe_rows)
            return CosineAssigner(centers, index, center_norm, metric)
    checks_finite = dataset.dtype.kind == "f" and metric.name != MANHATTAN.name
    return PlainAssigner(centers, make_dataset_index(context, dataset, metric, centers), checks_finite)


def make_dataset_index(context: JobContext, dataset: Dataset, metric: Metric, centers: np.ndarray) -> CenterIndex:
    """Return an index of (n_centers, n_features) float64 `centers` that is tuned to the rows of `dataset`."""
    return metric.make_index(centers, dataset.dtype, dataset.n_rows, partial(read_probe_rows, context, dataset))
