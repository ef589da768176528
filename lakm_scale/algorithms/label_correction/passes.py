"""The final pass of a `Corrector`: write the corrected labels, or rank the suspects."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.label_correction.budget import CorrectionBudget
from lakm_scale.algorithms.label_correction.corrector import (
    CorrectionPlan,
    Corrector,
    Posterior,
    estimate_model_bytes,
)
from lakm_scale.algorithms.label_correction.neighborhoods import estimate_batch_bytes
from lakm_scale.algorithms.label_correction.projection import iter_batches
from lakm_scale.algorithms.label_correction.soft_labels import READ_VALUES
from lakm_scale.algorithms.label_correction.suspects import (
    MAX_CONFUSION_PAIRS,
    SuspectCollector,
    SuspectLimit,
    SuspectScan,
    compute_class_distances,
    estimate_suspect_bytes,
    merge_suspect_scans,
    sum_by_pair,
)
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.label_output import LabelWriter
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.distances.row_distances import normalize_rows
from lakm_scale.kernels.rows.nonfinite import find_nonfinite_rows
from lakm_scale.store.labels import SKIPPED_LABEL, LabelSlice

_MIN_TRANSITION_PROBABILITY = 1e-3  # of a row's posterior; smaller ones are left out of the transition counts
_MAX_DENSE_PAIRS = 2**16  # up to which pairs are summed in a table, which is faster than sorting them
_OUTPUT_BYTES_PER_ROW = 24  # two labels and two probabilities
_BYTES_PER_PAIR = 48  # a code and a count, and their copies in a merge


class CorrectionWriters(NamedTuple):
    labels: LabelWriter
    given: LabelWriter
    error_probability: LabelWriter
    confidence: LabelWriter


class CorrectionScan(NamedTuple):
    """The statistics of consecutive partitions."""

    changes: SuspectScan  # the changed rows, ranked by their error probability
    expected_errors: np.ndarray  # (n_classes,) the sum of the error probabilities of each given class
    filled_counts: np.ndarray  # (n_classes,) int64 rows without a label that got each class
    corrected_counts: np.ndarray  # (n_classes,) int64 rows that have each class afterward
    transition_pairs: np.ndarray  # int64 pair codes: true * n_classes + given
    transition_counts: np.ndarray  # float64 expected rows of each pair
    unwritten_slices: Sequence[list[LabelSlice]]  # for each of the writers


def estimate_final_pass(
    context: JobContext, dataset: Dataset, plan: CorrectionPlan, budget: CorrectionBudget, limit: SuspectLimit
) -> ResourceEstimate:
    """Estimate `write_corrections` or `rank_suspects`."""
    worker_model_bytes = 0 if context.executor.shares_memory else estimate_model_bytes(dataset, plan, budget)
    work_bytes = _estimate_work_bytes(dataset, budget) + worker_model_bytes
    return dataset.estimate_pass("correct", _estimate_state_bytes(dataset, limit), work_bytes)


def _estimate_state_bytes(dataset: Dataset, limit: SuspectLimit) -> int:
    n_pairs = min(dataset.n_groups**2, MAX_CONFUSION_PAIRS, 4 * dataset.n_rows)
    return estimate_suspect_bytes(dataset, dataset.n_groups, limit) + _BYTES_PER_PAIR * n_pairs


def _estimate_work_bytes(dataset: Dataset, budget: CorrectionBudget) -> int:
    partition_rows = max(partition.n_rows for partition in dataset.partitions)
    probability_bytes = 12 * min(READ_VALUES, dataset.n_rows * dataset.n_groups)
    return estimate_batch_bytes(dataset, budget) + _OUTPUT_BYTES_PER_ROW * partition_rows + probability_bytes


def write_corrections(
    context: JobContext, dataset: Dataset, corrector: Corrector, writers: CorrectionWriters, limit: SuspectLimit
) -> CorrectionScan:
    """Write the most probable class of every row, in one pass. An invalid row keeps its label, and gets NaN."""
    options = dataset.scan_options
    assert options is not None
    reads_invalid_rows = options.skip_invalid and (options.check_finite or options.normalize)
    scanner = _CorrectionScanner(corrector, writers, limit, reads_invalid_rows, options.normalize)
    if reads_invalid_rows:
        dataset = replace(dataset, scan_options=replace(options, check_finite=False, normalize=False))
    reduction = Reduction(
        map_partition=scanner.scan_partition,
        combine=partial(_merge_correction_scans, writers, limit),
        state_bytes=_estimate_state_bytes(dataset, limit),
        work_bytes=_estimate_work_bytes(dataset, corrector.collector.budget),
    )
    with context.profile_phase("correct"):
        return run_pass(context, dataset, reduction)


@dataclass(frozen=True)
class _CorrectionScanner:
    corrector: Corrector
    writers: CorrectionWriters
    limit: SuspectLimit
    reads_invalid_rows: bool  # blocks arrive unchecked and not normalized, so that the labels of all rows are seen
    is_cosine: bool

    def scan_partition(self, blocks: BlockIterator) -> CorrectionScan:
        corrector = self.corrector
        n_classes = len(self.writers.labels.stored_values)
        collector = SuspectCollector(self.limit, n_classes)
        given = np.empty(blocks.n_rows, np.int32)
        labels = np.empty(blocks.n_rows, np.int32)
        error_probabilities = np.full(blocks.n_rows, np.nan, np.float32)
        confidences = np.full(blocks.n_rows, np.nan, np.float32)
        transitions = _TransitionCounter(n_classes)
        for batch in iter_batches(blocks, corrector.collector.budget.batch_rows):
            given[batch.positions] = batch.groups
            labels[batch.positions] = batch.groups
            block = self._select_valid_rows(batch) if self.reads_invalid_rows else batch
            rows = corrector.projection.project_block(block, blocks.first_row)
            posterior = corrector.compute_posterior(rows)
            decision = _decide(corrector, posterior, rows.given)
            labels[block.positions] = decision.labels
            error_probabilities[block.positions] = decision.error_probabilities
            confidences[block.positions] = decision.confidences
            transitions.add_rows(posterior, rows.given)
            changed = np.flatnonzero((decision.labels != rows.given) & (rows.given < n_classes))
            columns = {
                "row": rows.row_numbers,
                "given": rows.given,
                "suggested": decision.labels,
                "score": decision.error_probabilities,
            }
            collector.add_block(batch.groups, {name: column[changed] for name, column in columns.items()})

        writers = self.writers
        outputs = (_encode(labels, writers.labels), _encode(given, writers.given), error_probabilities, confidences)
        return CorrectionScan(
            collector.finish(),
            np.bincount(given, np.nan_to_num(error_probabilities), n_classes + 1)[:n_classes],
            np.bincount(labels[given == n_classes], minlength=n_classes + 1)[:n_classes],
            np.bincount(labels, minlength=n_classes + 1)[:n_classes],
            *transitions.sum_pending(),
            [_write_partition(writer, blocks, values) for writer, values in zip(writers, outputs, strict=True)],
        )

    def _select_valid_rows(self, block: Block) -> Block:
        block = block.take(np.delete(np.arange(len(block.points)), find_nonfinite_rows(block.points)))
        if not self.is_cosine:
            return block
        points, zero_rows = normalize_rows(block.points)
        return block._replace(points=points).take(np.delete(np.arange(len(points)), zero_rows))


class _Decision(NamedTuple):
    labels: np.ndarray
    error_probabilities: np.ndarray  # NaN for a row without a label
    confidences: np.ndarray  # the probability of `labels`; NaN for a row that stays without a label


def _decide(corrector: Corrector, posterior: Posterior, given: np.ndarray) -> _Decision:
    is_labeled = given < len(corrector.collector.frequencies)
    is_given = posterior.evidence.find_slots(given)
    given_probabilities = np.where(is_labeled, (posterior.probabilities * is_given).sum(axis=1), np.nan)
    # Summing the other classes keeps small probabilities distinct, where subtracting from 1 would round them.
    error_probabilities = np.where(is_labeled, (posterior.probabilities * ~is_given).sum(axis=1), np.nan)
    best_classes, best_probabilities = posterior.evidence.select_best(posterior.probabilities)
    is_replaced = np.where(is_labeled, (best_probabilities > given_probabilities) & corrector.noise.has_plateau, True)
    is_replaced &= corrector.is_informative
    return _Decision(
        np.where(is_replaced, best_classes, given),
        error_probabilities,
        np.where(is_replaced, best_probabilities, given_probabilities),
    )


class _TransitionCounter:
    """Sums the posteriors of labeled rows by true and given class."""

    def __init__(self, n_classes: int) -> None:
        self._n_classes = n_classes
        self._pair_codes = [np.empty(0, np.int64)]
        self._counts = [np.empty(0)]

    def add_rows(self, posterior: Posterior, given: np.ndarray) -> None:
        is_counted = posterior.evidence.is_single_class & (given < self._n_classes)[:, None]
        rows, slots = np.nonzero(is_counted & (posterior.probabilities >= _MIN_TRANSITION_PROBABILITY))
        codes = posterior.evidence.candidates[rows, slots].astype(np.int64) * self._n_classes + given[rows]
        counts = posterior.probabilities[rows, slots]
        if self._n_classes**2 <= _MAX_DENSE_PAIRS:
            table = np.bincount(codes, counts)
            codes = np.flatnonzero(table)
            counts = table[codes]
        self._pair_codes.append(codes)
        self._counts.append(counts)
        if sum(map(len, self._counts[1:])) > MAX_CONFUSION_PAIRS:
            self.sum_pending()

    def sum_pending(self) -> tuple[np.ndarray, np.ndarray]:
        pair_codes, counts = sum_by_pair(self._pair_codes, self._counts)
        self._pair_codes = [pair_codes]
        self._counts = [counts]
        return pair_codes, counts


def _encode(classes: np.ndarray, writer: LabelWriter) -> np.ndarray:
    """Return the stored value of each class index, and SKIPPED_LABEL for no class."""
    return np.append(writer.stored_values, SKIPPED_LABEL).astype(writer.stored_values.dtype)[classes]


def _write_partition(writer: LabelWriter, blocks: BlockIterator, values: np.ndarray) -> list[LabelSlice]:
    buffer = writer.get_buffer(blocks)
    buffer[:] = values
    return writer.write([LabelSlice(blocks.first_row, buffer)])


def _merge_correction_scans(
    writers: CorrectionWriters, limit: SuspectLimit, left: CorrectionScan, right: CorrectionScan
) -> CorrectionScan:
    slices = zip(writers, left.unwritten_slices, right.unwritten_slices, strict=True)
    return CorrectionScan(
        merge_suspect_scans(limit, left.changes, right.changes),
        left.expected_errors + right.expected_errors,
        left.filled_counts + right.filled_counts,
        left.corrected_counts + right.corrected_counts,
        *sum_by_pair(
            [left.transition_pairs, right.transition_pairs], [left.transition_counts, right.transition_counts]
        ),
        [writer.write(left_slices + right_slices) for writer, left_slices, right_slices in slices],
    )


def rank_suspects(
    context: JobContext, dataset: Dataset, corrector: Corrector, centers: np.ndarray, limit: SuspectLimit
) -> SuspectScan:
    """Rank the rows whose features favor another class by their error probability, in one pass.

    The (n_classes, n_features) float64 `centers` give only the distances that are reported.
    """
    assert dataset.scan_options is not None
    reduction = Reduction(
        map_partition=partial(_rank_partition, corrector, centers, dataset.scan_options.normalize, limit),
        combine=partial(merge_suspect_scans, limit),
        state_bytes=estimate_suspect_bytes(dataset, dataset.n_groups, limit),
        work_bytes=_estimate_work_bytes(dataset, corrector.collector.budget),
    )
    with context.profile_phase("suspects"):
        return run_pass(context, dataset, reduction)


def _rank_partition(
    corrector: Corrector, centers: np.ndarray, is_cosine: bool, limit: SuspectLimit, blocks: BlockIterator
) -> SuspectScan:
    collector = SuspectCollector(limit, len(centers))
    for batch in iter_batches(blocks, corrector.collector.budget.batch_rows):
        block = batch.take(np.flatnonzero(batch.groups < len(centers)))
        rows = corrector.projection.project_block(block, blocks.first_row)
        posterior = corrector.compute_posterior(rows)
        evidence = posterior.evidence
        decision = _decide(corrector, posterior, rows.given)
        favored_classes, _ = evidence.select_best(posterior.prior)
        indices = np.flatnonzero((favored_classes != rows.given) | (decision.labels != rows.given))
        suggested, _ = evidence.select_best(np.where(evidence.find_slots(rows.given), -1, posterior.probabilities))
        points = block.points[indices]
        columns = {
            "row": rows.row_numbers[indices],
            "given": rows.given[indices],
            "suggested": suggested[indices],
            "to_given": compute_class_distances(points, centers, rows.given[indices], is_cosine),
            "to_suggested": compute_class_distances(points, centers, suggested[indices], is_cosine),
            "score": decision.error_probabilities[indices].astype(np.float32).astype(np.float64),
        }
        collector.add_block(rows.given, columns)
    return collector.finish()
