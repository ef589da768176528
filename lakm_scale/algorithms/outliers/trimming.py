"""Find exactly the z rows farthest from given centers, in one pass over the dataset.

The pass writes each row's squared distance and label to a `RowCostTable`. The threshold, the ties on it, the cost and
the final labels are then computed from that table alone, at 9 to 12 bytes per row.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from lakm_scale.algorithms.common.block_assigner import make_dataset_index
from lakm_scale.algorithms.common.retained_weights import trim_weights
from lakm_scale.algorithms.refinement.objectives import SumObjective, TrimmedCost, compute_inlier_weight
from lakm_scale.algorithms.refinement.ring_coreset import RingCoreset, RingCoresetBuilder
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.passes import run_pass
from lakm_scale.dataset.quantiles import find_group_thresholds
from lakm_scale.dataset.row_cost_table import RowCostEntry, RowCostTable, RowCostWriter
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN, narrow_centers

type _BuilderFactory = Callable[[BlockIterator], RingCoresetBuilder]


class TrimResult(NamedTuple):
    cost: float  # the weighted sum of the inliers' squared distances
    threshold: float  # the maximum squared distance of an inlier
    # By a partition's first row: the weight of its rows on the threshold that may be outliers. None if z = 0.
    tie_quotas: dict[int, float] | None
    cost_table: RowCostTable
    cost_dataset: Dataset  # reads `cost_table`

    def get_value(self, objective: SumObjective) -> float:
        """Return the value of `objective` on the dataset."""
        return objective.get_value(TrimmedCost(self.cost, self.threshold, tie_fraction=1.0))


class CostScan(NamedTuple):
    """The result of the pass over consecutive partitions."""

    entries: list[RowCostEntry]  # one per partition
    ring_coreset: RingCoreset | None

    def merge(self, other: CostScan) -> CostScan:
        """Combine with the result of the partitions that follow."""
        if self.ring_coreset is None or other.ring_coreset is None:
            return CostScan(self.entries + other.entries, None)
        return CostScan(self.entries + other.entries, self.ring_coreset.merge(other.ring_coreset))


@dataclass(frozen=True)
class ExactCostAssigner:
    """Finds each row's nearest center and its exact squared distance. It is sent to workers."""

    index: CenterIndex
    narrowed_centers: np.ndarray

    @classmethod
    def from_centers(cls, context: JobContext, dataset: Dataset, centers: np.ndarray) -> Self:
        """Index (n_clusters, n_features) float64 `centers` for the rows of `dataset`."""
        index = make_dataset_index(context, dataset, SQUARED_EUCLIDEAN, centers)
        return cls(index, narrow_centers(centers, dataset.dtype))

    def assign_block(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Return the int32 labels and the float64 squared distances."""
        labels = self.index.search(block.points).labels
        return labels, SQUARED_EUCLIDEAN.compute_costs(block.points, self.narrowed_centers, labels)


def get_outlier_weight(n_outliers: int | float, dataset: Dataset) -> float:
    """Convert `n_outliers`, a row count (int) or a fraction (float), to a weight. A row of weight w counts as w rows.

    Raises `InputError` if no weight would remain.
    """
    total_weight = float(dataset.group_weights.sum())
    if not total_weight:
        raise InputError(f"{dataset.name} has no rows to measure: each was skipped, or has a weight of zero.")
    if isinstance(n_outliers, int):
        outlier_weight: float = n_outliers
    else:
        outlier_weight = total_weight - float(trim_weights(np.array(total_weight), dataset.is_weighted, n_outliers))
    if outlier_weight >= total_weight:
        size_description = (
            f"a total weight of {total_weight:g}, and outliers count by weight"
            if dataset.is_weighted
            else f"{total_weight:,.0f} rows"
        )
        raise InputError(
            f"n_outliers={n_outliers} leaves nothing to cluster: {dataset.name} has {size_description}. "
            "Lower n_outliers, or pass a fraction such as 0.01."
        )
    return float(outlier_weight)


def trim_outliers(
    context: JobContext,
    dataset: Dataset,
    centers: np.ndarray,
    n_outliers: int | float,
    make_builder: _BuilderFactory | None = None,
    state_bytes: int = 0,
) -> tuple[TrimResult, RingCoreset | None]:
    """Evaluate `centers` without the outliers, and optionally build a ring coreset in the same pass.

    Parameters
    ----------
    context : JobContext
    dataset : Dataset
    centers : (n_clusters, n_features) float64 array
    n_outliers : int or float
        See `get_outlier_weight`.
    make_builder : callable, optional
        Returns the `RingCoresetBuilder` of a partition.
    state_bytes : int
        The size of one partition's ring coreset.
    """
    cost_table = RowCostTable.create(context, dataset, len(centers))
    assigner = ExactCostAssigner.from_centers(context, dataset, centers)
    reduction = Reduction(
        map_partition=partial(_scan_partition, assigner, cost_table, make_builder),
        combine=CostScan.merge,
        state_bytes=state_bytes,
    )
    scan = run_pass(context, dataset, reduction)
    cost_dataset, cost_sample = cost_table.to_dataset(dataset, scan.entries)
    outlier_weight = get_outlier_weight(n_outliers, cost_dataset)
    total_weight = cost_dataset.group_weights.item()
    inlier_weight = compute_inlier_weight(total_weight, outlier_weight)
    with profile_cost_table_reads(context):
        thresholds = find_group_thresholds(
            context, cost_dataset, _score_by_cost, np.array([inlier_weight]), cost_dataset.group_weights, cost_sample
        )
        threshold = thresholds.thresholds.item()
        partition_totals = run_pass(context, cost_dataset, Reduction(partial(_sum_around_threshold, threshold)))
    costs_below, tied_weights, weights_above = np.array(partition_totals).T
    tied_inlier_weight = np.clip(tied_weights.sum() + weights_above.sum() - outlier_weight, 0, tied_weights.sum())
    cost = float(costs_below.sum() + threshold * tied_inlier_weight)
    # Ties are broken by row number: a partition may use the outlier weight that earlier partitions leave.
    quotas = total_weight - inlier_weight - weights_above.sum() - (np.cumsum(tied_weights) - tied_weights)
    first_rows = [partition.first_row for partition in cost_dataset.partitions]
    tie_quotas = dict(zip(first_rows, quotas.tolist(), strict=True)) if outlier_weight else None
    return TrimResult(cost, threshold, tie_quotas, cost_table, cost_dataset), scan.ring_coreset


@contextmanager
def profile_cost_table_reads(context: JobContext) -> Iterator[None]:
    """Profile scans of a cost table. Their bytes are counted, but they are not passes over the input."""
    with context.profile_phase("outliers") as phase:
        yield
        phase.passes = 0


def _scan_partition(
    assigner: ExactCostAssigner, cost_table: RowCostTable, make_builder: _BuilderFactory | None, blocks: BlockIterator
) -> CostScan:
    writer = RowCostWriter(cost_table, blocks)
    builder = None if make_builder is None else make_builder(blocks)
    for block in blocks:
        labels, costs = assigner.assign_block(block)
        writer.add(block, labels, costs)
        if builder is not None:
            builder.add(block, labels, costs)
    return CostScan([writer.finish()], None if builder is None else builder.finish())


def _score_by_cost(block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The `ScoreFunction` that ranks all rows of a cost table in one group."""
    return np.zeros(len(block.points), np.int32), block.points.ravel()


def _sum_around_threshold(threshold: float, blocks: BlockIterator) -> list[np.ndarray]:
    """Return a list of one array: the cost below `threshold`, the weight on it and the weight above it."""
    cost_below = 0.0
    tied_and_above_weights = np.zeros(2)
    for block in blocks:
        costs = block.points.ravel()
        far_rows = np.flatnonzero(costs >= threshold)
        weighted_costs = costs.copy() if block.weights is None else costs * block.weights
        weighted_costs[far_rows] = 0
        cost_below += weighted_costs.sum()
        far_weights = None if block.weights is None else block.weights[far_rows]
        tied_and_above_weights += np.bincount(costs[far_rows] > threshold, far_weights, minlength=2)
    return [np.append(cost_below, tied_and_above_weights)]
