"""The assignment pass. One read gives every label, the exact cost, the next Lloyd step and the highest-cost rows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.block_assigner import ApproximateAssigner, BlockAssigner, make_block_assigner
from lakm_scale.algorithms.common.dataset_search import (
    SearchOptions,
    SeedReader,
    advise_approximation,
    estimate_batch_bytes,
    prepare_approximate_search,
)
from lakm_scale.algorithms.common.top_cost_rows import TopCostRows, TopCostTracker, merge_top_cost_rows
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.label_output import LabelWriter
from lakm_scale.dataset.partitions import HashWindow
from lakm_scale.dataset.passes import run_pass, verify_checksums
from lakm_scale.display.progress import show_notice
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.accumulators.costs import CostAccumulator
from lakm_scale.kernels.accumulators.sums import ClusterSums, SumAccumulator
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN, Metric
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.rows.grouping import allocate_counters, count_values
from lakm_scale.kernels.rows.scatter import count_label_changes, scatter_labels
from lakm_scale.limits import make_overflow_error
from lakm_scale.store.labels import LabelSlice

_COUNTER_BYTES_PER_CENTER = 48  # its weights, sizes and changed counts


class AssignmentRequest(NamedTuple):
    """What an assignment pass computes.

    Attributes
    ----------
    label_writer : LabelWriter, optional
        Receives the label of each row.
    compute_sums : bool
        If False, `totals` and `top_cost_rows` of the result are empty.
    compute_sizes : bool
        If False, `sizes` of the result may be zeros.
    n_top_cost_rows : int
        The number of highest-cost rows to return.
    min_top_cost : float
        Rows of a lower weighted cost are not considered for those, which saves tracking them.
    metric : Metric
    make_accumulator : callable (centers)
        Builds what computes `totals`.
    target_recall : float, optional
        The fraction of the labels that must be exact. By default all are. It requires the squared Euclidean metric.
    seeds : SeedReader, optional
        Speeds up an approximate search. See `SearchOptions`.
    """

    label_writer: LabelWriter | None = None
    compute_sums: bool = True
    compute_sizes: bool = True
    n_top_cost_rows: int = 0
    min_top_cost: float = 0.0
    metric: Metric = SQUARED_EUCLIDEAN
    make_accumulator: Callable[[np.ndarray], Accumulator] = SumAccumulator
    target_recall: float | None = None
    seeds: SeedReader | None = None


class AssignmentResult(NamedTuple):
    """The result of an assignment pass, or of some of its partitions."""

    totals: ClusterSums
    sizes: np.ndarray  # (n_centers,) int64 rows of each center
    changed_counts: np.ndarray  # (n_groups + 1,) int64 rows of each predicted cluster that got another label
    top_cost_rows: TopCostRows | None
    pending_slices: list[LabelSlice]  # labels of incomplete output chunks; empty once the pass has ended
    recall: float | None = None  # the measured fraction of exact labels; None if the search was exact


def assign_dataset(
    context: JobContext,
    dataset: Dataset,
    centers: np.ndarray,
    request: AssignmentRequest,
    window: HashWindow | None = None,
) -> AssignmentResult:
    """Assign each row of `dataset` to its nearest center, in one pass.

    Parameters
    ----------
    centers : float64 array of shape (n_centers, n_features)
    request : AssignmentRequest
    window : HashWindow, optional
        Read only this sample, and weight its rows so that `totals` estimates those of all rows.
    """
    is_exact_labeling = request.label_writer is not None and request.target_recall is None
    if is_exact_labeling and request.metric.name == SQUARED_EUCLIDEAN.name:
        advice = advise_approximation(dataset, len(centers))
        if advice is not None:
            show_notice(advice)
    with context.memory.reserve(_estimate_index_bytes(dataset, len(centers))):
        options = SearchOptions(request.target_recall, request.seeds)
        search = prepare_approximate_search(context, dataset, centers, options)
        assigner = (
            make_block_assigner(context, dataset, request.metric, centers)
            if search is None
            else ApproximateAssigner(centers, search)
        )
        reduction = Reduction(
            partial(_assign_partition, assigner, dataset.n_groups, dataset.is_weighted, request, window),
            partial(_merge_results, request._replace(seeds=None)),
            state_bytes=estimate_assignment_state_bytes(dataset, len(centers), request),
            work_bytes=estimate_batch_bytes(context, dataset, len(centers), request.target_recall),
        )
        handling = assigner.handling._replace(reads_once=not request.compute_sums and search is None)
        result = run_pass(context, dataset, reduction, window=window, handling=handling)
    if not np.isfinite(result.totals.cost):
        verify_checksums(context, dataset)  # the cause may be a corrupt chunk that was read unverified
        raise make_overflow_error(dataset.name)
    return result._replace(recall=None if search is None else search.recall)


def estimate_assignment(
    context: JobContext, dataset: Dataset, n_centers: int, request: AssignmentRequest, stage_name: str
) -> ResourceEstimate:
    """Estimate the resources of `assign_dataset`, without the centers, which the caller holds."""
    state_bytes = estimate_assignment_state_bytes(dataset, n_centers, request)
    batch_bytes = estimate_batch_bytes(context, dataset, n_centers, request.target_recall)
    stage = dataset.estimate_pass(stage_name, state_bytes, batch_bytes)
    return stage._replace(reserved_bytes=stage.reserved_bytes + _estimate_index_bytes(dataset, n_centers))


def _estimate_index_bytes(dataset: Dataset, n_centers: int) -> int:
    """The index of a pass over a sample is part of the sample's working memory."""
    return 0 if dataset.scan_options is None else COST_MODEL.estimate_index_bytes(n_centers, dataset.n_features)


def estimate_assignment_state_bytes(dataset: Dataset, n_centers: int, request: AssignmentRequest) -> int:
    """Return the size of the `AssignmentResult` of one partition."""
    top_cost_bytes = 2 * request.n_top_cost_rows * dataset.n_features * dataset.dtype.itemsize  # twice while merging
    has_sums = request.compute_sums and request.make_accumulator is not CostAccumulator
    sum_bytes = _measure_sum_bytes(request.make_accumulator, dataset.n_features) if has_sums else 0
    return n_centers * (sum_bytes + _COUNTER_BYTES_PER_CENTER) + top_cost_bytes


def _measure_sum_bytes(make_accumulator: Callable[[np.ndarray], Accumulator], n_features: int) -> int:
    """Return the bytes for each center of an accumulator's (n_centers, ..., n_features) arrays."""
    center = np.zeros((1, n_features))
    totals = make_accumulator(center).get_totals()
    # An accumulator of only the cost has no such totals, but holds a copy of the centers in the dtype of the rows.
    return max(sum(field.nbytes for field in totals if np.ndim(field) > 1), center.nbytes)


def _assign_partition(
    assigner: BlockAssigner,
    n_groups: int,
    is_weighted: bool,
    request: AssignmentRequest,
    window: HashWindow | None,
    blocks: BlockIterator,
) -> AssignmentResult:
    centers = assigner.centers
    writer = request.label_writer
    # If every row has weight 1, the accumulator counts the rows anyway.
    weights_are_sizes = (
        request.compute_sums and request.make_accumulator is SumAccumulator and not is_weighted and window is None
    )
    accumulator = request.make_accumulator(centers if request.compute_sums else centers[:0])
    size_counters = allocate_counters(len(centers))
    changed_counts = np.zeros(n_groups + 1, np.int64)
    tracker = TopCostTracker(request.n_top_cost_rows, blocks.first_row, request.min_top_cost)
    label_buffer = None if writer is None else writer.get_buffer(blocks)
    for block, labels, approximate_distances, scales in assigner.assign_blocks(blocks):
        if n_groups:
            count_label_changes(labels, as_kernel_input(block.groups), changed_counts)
        if request.compute_sizes and not weights_are_sizes:
            count_values(as_kernel_input(labels), 0, size_counters)
        if writer is not None:
            stored_values = as_kernel_input(writer.stored_values)
            scatter_labels(labels, stored_values, as_kernel_input(block.positions), label_buffer)
        if not request.compute_sums:
            continue
        weights = block.weights if window is None else window.compute_sampling_weights(block)
        if scales is None:
            exact_distances = accumulator.add(block.points, labels, weights)
        else:
            exact_distances = accumulator.add_scaled(block.points, labels, weights, scales)
        if exact_distances is None:
            tracker.add(block, labels, approximate_distances, centers, scales)
        else:
            tracker.add(block, labels, exact_distances, None, scales)
    pending_slices = []
    if writer is not None and label_buffer is not None:
        pending_slices = writer.write([LabelSlice(blocks.first_row, label_buffer)])
    totals = accumulator.get_totals()
    sizes = totals.total_weights.astype(np.int64) if weights_are_sizes else size_counters.sum(axis=0)
    return AssignmentResult(totals, sizes, changed_counts, tracker.get_top_cost_rows(), pending_slices)


def _merge_results(request: AssignmentRequest, left: AssignmentResult, right: AssignmentResult) -> AssignmentResult:
    writer = request.label_writer
    return AssignmentResult(
        totals=left.totals.merge(right.totals),
        sizes=left.sizes + right.sizes,
        changed_counts=left.changed_counts + right.changed_counts,
        top_cost_rows=merge_top_cost_rows([left.top_cost_rows, right.top_cost_rows], request.n_top_cost_rows),
        pending_slices=[] if writer is None else writer.write(left.pending_slices + right.pending_slices),
    )
