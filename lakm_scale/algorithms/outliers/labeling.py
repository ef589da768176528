"""Write the labels of a clustering with outliers: -1 for an outlier, otherwise the nearest center."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.outliers.trimming import ExactCostAssigner, TrimResult, profile_cost_table_reads
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.label_output import LabelWriter
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.rows.scatter import scatter_labels
from lakm_scale.store.labels import SKIPPED_LABEL, LabelSlice

type _LabeledBlocks = Iterator[tuple[Block, np.ndarray]]  # int32 labels, in which n_clusters marks an outlier
type _Labeler = Callable[[BlockIterator], _LabeledBlocks]


class WrittenLabels(NamedTuple):
    """The result of labeling consecutive partitions."""

    cluster_sizes: np.ndarray  # (n_clusters,) int64: the inliers of each cluster
    outlier_count: int
    pending_slices: list[LabelSlice]  # labels that do not fill an output chunk yet; empty at the end of the pass


def write_trimmed_labels(context: JobContext, trim: TrimResult, label_writer: LabelWriter) -> WrittenLabels:
    """Label the outliers that `trim` found -1. Among rows on the threshold, those that come first are outliers."""
    labeler = partial(_label_by_rank, trim.threshold, trim.tie_quotas, len(label_writer.stored_values))
    with profile_cost_table_reads(context):
        return _write_labels(context, trim.cost_dataset, labeler, label_writer)


def write_labels_within_radius(
    context: JobContext, dataset: Dataset, centers: np.ndarray, radius: float, label_writer: LabelWriter
) -> WrittenLabels:
    """Label -1 the rows whose Euclidean distance to each of the (n_clusters, n_features) `centers` exceeds `radius`."""
    labeler = partial(_label_by_radius, ExactCostAssigner.from_centers(context, dataset, centers), radius, len(centers))
    return _write_labels(context, dataset, labeler, label_writer)


def _label_by_rank(
    threshold: float, tie_quotas: dict[int, float] | None, outlier_label: int, blocks: BlockIterator
) -> _LabeledBlocks:
    quota = 0.0 if tie_quotas is None else tie_quotas[blocks.first_row]
    for block in blocks:
        costs = block.points.ravel()
        labels = block.groups
        if tie_quotas is not None:
            far_rows = np.flatnonzero(costs >= threshold)
            is_tied = costs[far_rows] == threshold
            cumulative_weights = np.cumsum(is_tied if block.weights is None else is_tied * block.weights[far_rows])
            # A tied row is an outlier only if all of its weight fits in the quota.
            labels[far_rows[~is_tied | (cumulative_weights <= quota)]] = outlier_label
            quota -= cumulative_weights[-1] if len(far_rows) else 0
        yield block, labels


def _label_by_radius(
    assigner: ExactCostAssigner, radius: float, outlier_label: int, blocks: BlockIterator
) -> _LabeledBlocks:
    for block in blocks:
        labels, costs = assigner.assign_block(block)
        labels[np.sqrt(costs) > radius] = outlier_label
        yield block, labels


def _write_labels(context: JobContext, dataset: Dataset, labeler: _Labeler, label_writer: LabelWriter) -> WrittenLabels:
    reduction = Reduction(
        map_partition=partial(_write_partition, labeler, label_writer),
        combine=partial(_merge_written_labels, label_writer),
    )
    return run_pass(context, dataset, reduction)


def _write_partition(labeler: _Labeler, label_writer: LabelWriter, blocks: BlockIterator) -> WrittenLabels:
    cluster_values = label_writer.stored_values
    stored_values = as_kernel_input(np.append(cluster_values, SKIPPED_LABEL).astype(cluster_values.dtype))
    buffer = label_writer.get_buffer(blocks)
    counts = np.zeros(len(stored_values), np.int64)
    for block, labels in labeler(blocks):
        scatter_labels(labels, stored_values, as_kernel_input(block.positions), buffer)
        counts += np.bincount(labels, minlength=len(stored_values))
    return WrittenLabels(counts[:-1], int(counts[-1]), label_writer.write([LabelSlice(blocks.first_row, buffer)]))


def _merge_written_labels(label_writer: LabelWriter, left: WrittenLabels, right: WrittenLabels) -> WrittenLabels:
    return WrittenLabels(
        cluster_sizes=left.cluster_sizes + right.cluster_sizes,
        outlier_count=left.outlier_count + right.outlier_count,
        pending_slices=label_writer.write(left.pending_slices + right.pending_slices),
    )
