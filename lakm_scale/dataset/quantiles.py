"""Exact weighted quantiles of a score within each group, in bounded memory and usually in one pass.

A sample gives a confidence interval, the bracket, for each group's threshold. A pass then sums the weight outside the
bracket and collects the scores inside it, and quickselect finds the threshold among those. If the bracket misses the
threshold or contains too many rows, the pass's histogram gives a narrower bracket for another pass.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block
from lakm_scale.dataset.passes import run_pass
from lakm_scale.dataset.sampling import StratifiedSample
from lakm_scale.execution.checkpoint.serialization import register_record_types
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights
from lakm_scale.kernels.statistics.quickselect import add_scores_to_bins, compute_group_quantiles

type ScoreFunction = Callable[[Block], tuple[np.ndarray, np.ndarray]]  # int32 groups, and non-negative float64 scores

_BRACKET_STANDARD_ERRORS = 4.5  # on each side of the sample's quantile, so that a miss is very rare
_BRACKET_EXTRA_ROWS = 4  # on each side, for extreme quantiles, whose standard error approaches zero
_MIN_DENOMINATOR = 1e-300  # replaces a zero denominator
_SCORED_ROW_BYTES = 20  # an int32 group, a float64 score and a float64 weight
_SCORED_ROW_COPIES = 3  # collected, concatenated, and sorted by group
_MAX_COLLECTED_ROWS = 2**22
_COLLECTED_MEMORY_DIVISOR = 16  # one partial result may use this fraction of the memory, since several are pending
_TOTAL_BINS = 2**16  # divided among the groups, which keeps a partial result at about 1.5 MiB
_MIN_GROUP_BINS = 8
_MAX_GROUP_BINS = 1024
_OUTER_BINS = 2  # one below the bracket and one above
_BIN_BYTES = 24
_MAX_RETRY_PASSES = 3  # after a bracket that misses, or for scores that concentrate in one bin


class GroupThresholds(NamedTuple):
    """A group's target weight is its rows that score below the threshold, plus a fraction of each row equal to it."""

    thresholds: np.ndarray  # (n_groups,) float64
    tie_fractions: np.ndarray  # (n_groups,) float64


class ScoreHistogram(NamedTuple):
    """Three (n_groups, n_bins + 2) float64 arrays. The first bin is below a group's bracket, and the last is above."""

    weights: np.ndarray
    min_scores: np.ndarray  # infinity in an empty bin
    max_scores: np.ndarray  # zero in an empty bin

    def merge(self, other: ScoreHistogram) -> ScoreHistogram:
        """Return the histogram of the scores of both."""
        return ScoreHistogram(
            self.weights + other.weights,
            np.minimum(self.min_scores, other.min_scores),
            np.maximum(self.max_scores, other.max_scores),
        )


class ScoredRows(NamedTuple):
    groups: np.ndarray
    scores: np.ndarray
    weights: np.ndarray | None


class ThresholdScan(NamedTuple):
    """The partial result of a pass."""

    histogram: ScoreHistogram
    bracketed_rows: list[ScoredRows] | None  # None once there are too many


class ThresholdSearch(NamedTuple):
    """The state between passes."""

    result: GroupThresholds
    is_pending: np.ndarray  # (n_groups,) mask of the groups whose threshold is not yet known
    brackets: np.ndarray  # (n_groups, 2) float64 inclusive bounds on their thresholds


class _ScanLimits(NamedTuple):
    n_bins: int  # inside each group's bracket
    max_collected_rows: int
    histogram_bytes: int


# These occur only inside a `ThresholdScan`.
register_record_types({"score_histogram": ScoreHistogram, "scored_rows": ScoredRows})


def find_group_thresholds(
    context: JobContext,
    dataset: Dataset,
    score: ScoreFunction,
    target_weights: np.ndarray,
    total_weights: np.ndarray,
    sample: StratifiedSample,
) -> GroupThresholds:
    """For each group, find the score at which the cumulative weight of its lowest-scoring rows reaches a target.

    Parameters
    ----------
    dataset : Dataset
        The input that `sample` was drawn from, or the dataset of an in-memory sample.
    score : ScoreFunction
        Returns the group and the score of each row. Rows of group `n_groups` or higher are ignored.
    target_weights : (n_groups,) float64 array
    total_weights : (n_groups,) float64 array
        The total weight of each group.
    sample : StratifiedSample
        It determines the number of passes, but not the result.
    """
    if dataset.scan_options is None or sample.is_complete:
        rows = _score_in_memory(context, dataset if dataset.scan_options is None else sample.to_dataset(), score)
        quantiles = compute_group_quantiles(rows.groups, rows.scores, rows.weights, target_weights)
        return GroupThresholds(quantiles.thresholds, quantiles.tie_fractions)

    n_groups = len(target_weights)
    limits = _get_scan_limits(context, n_groups)
    rows = _score_in_memory(context, sample.to_dataset(), score)
    fractions = target_weights / np.maximum(total_weights, _MIN_DENOMINATOR)
    search = ThresholdSearch(
        result=GroupThresholds(np.where(target_weights > 0, np.inf, 0), np.zeros(n_groups)),
        is_pending=target_weights > 0,
        brackets=_estimate_brackets(rows.groups, rows.scores, sample.sampling_weights, fractions),
    )
    while search.is_pending.any():
        bracket_bits = np.where(search.is_pending[:, None], search.brackets, 0).view(np.int64)
        reduction = Reduction(
            map_partition=partial(_scan_scores, score, bracket_bits, limits.n_bins, limits.max_collected_rows),
            combine=partial(_merge_scans, limits.max_collected_rows),
            finalize=partial(_narrow_search, search, target_weights),
            state_bytes=limits.histogram_bytes,
        )
        search = run_pass(context, dataset, reduction)
    return search.result


def estimate_quantile_resources(
    context: JobContext, dataset: Dataset, n_groups: int, n_sampled: float
) -> ResourceEstimate:
    """Estimate the resources of `find_group_thresholds` with a sample of `n_sampled` rows.

    It takes one pass if the bracketed rows fit in memory, and otherwise also the passes that narrow the brackets.
    """
    limits = _get_scan_limits(context, n_groups)
    n_bracketed = dataset.n_rows * min(_BRACKET_STANDARD_ERRORS / np.sqrt(n_sampled / n_groups), 1)
    excess_factor = max(n_bracketed / max(limits.max_collected_rows, 1), 1)
    narrowing_passes = int(np.ceil(np.log(excess_factor) / np.log(limits.n_bins)))
    return dataset.estimate_pass("select", limits.histogram_bytes)._replace(
        extra_passes=narrowing_passes + _MAX_RETRY_PASSES,
        buffer_bytes=_SCORED_ROW_COPIES * _SCORED_ROW_BYTES * int(min(n_bracketed, limits.max_collected_rows)),
    )


def _get_scan_limits(context: JobContext, n_groups: int) -> _ScanLimits:
    n_bins = int(np.clip(_TOTAL_BINS // n_groups, _MIN_GROUP_BINS, _MAX_GROUP_BINS))
    rows_in_budget = context.task_budget.memory_bytes // (_COLLECTED_MEMORY_DIVISOR * _SCORED_ROW_BYTES)
    return _ScanLimits(n_bins, min(_MAX_COLLECTED_ROWS, rows_in_budget), _BIN_BYTES * n_groups * (n_bins + _OUTER_BINS))


def _score_in_memory(context: JobContext, dataset: Dataset, score: ScoreFunction) -> ScoredRows:
    groups, scores = zip(*context.map(score, dataset.partitions), strict=True)
    weights = np.concatenate([block.weights for block in dataset.partitions]) if dataset.is_weighted else None
    return ScoredRows(np.concatenate(groups), np.concatenate(scores), weights)


def _estimate_brackets(
    groups: np.ndarray, scores: np.ndarray, weights: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    """Return (n_groups, 2) confidence intervals for the quantiles `fractions`, from the scores of a sample."""
    n_groups = len(fractions)
    fractions = fractions.clip(0, 1)
    totals = np.bincount(groups, weights, n_groups)[:n_groups]
    squared_totals = np.bincount(groups, weights**2, n_groups)[:n_groups]
    standard_errors = np.sqrt(squared_totals * fractions * (1 - fractions))
    row_weights = squared_totals / np.maximum(totals, _MIN_DENOMINATOR)
    margins = _BRACKET_STANDARD_ERRORS * standard_errors + _BRACKET_EXTRA_ROWS * row_weights
    low_targets = fractions * totals - margins
    high_targets = fractions * totals + margins
    low, high = compute_group_quantiles(groups, scores, weights, np.stack([low_targets, high_targets])).thresholds
    return np.stack([np.where(low_targets > 0, low, 0), np.where(high_targets < totals, high, np.inf)], axis=1)


def _scan_scores(
    score: ScoreFunction, bracket_bits: np.ndarray, n_bins: int, max_collected_rows: int, blocks: BlockIterator
) -> ThresholdScan:
    # The kernel interleaves the fields of `ScoreHistogram` along the last axis.
    bins = np.empty((len(bracket_bits), n_bins + _OUTER_BINS, len(ScoreHistogram._fields)))
    histogram = ScoreHistogram(*np.moveaxis(bins, -1, 0))
    histogram.weights[:] = 0
    histogram.min_scores[:] = np.inf
    histogram.max_scores[:] = 0
    bracketed_rows = []
    n_bracketed = 0
    for block in blocks:
        groups, scores = score(block)
        weights = as_kernel_weights(block.weights)
        score_bits = as_kernel_input(scores.view(np.int64))
        rows = np.empty(len(groups), np.int64)
        n_rows = add_scores_to_bins(
            as_kernel_input(groups), score_bits, weights, as_kernel_input(bracket_bits), bins, rows
        )
        n_bracketed += n_rows
        if n_rows and n_bracketed <= max_collected_rows:
            rows = rows[:n_rows]
            row_weights = weights[rows] if len(weights) else np.ones(n_rows)
            bracketed_rows.append(ScoredRows(groups[rows], scores[rows], row_weights))
    return ThresholdScan(histogram, bracketed_rows if n_bracketed <= max_collected_rows else None)


def _merge_scans(max_collected_rows: int, left: ThresholdScan, right: ThresholdScan) -> ThresholdScan:
    histogram = left.histogram.merge(right.histogram)
    if left.bracketed_rows is None or right.bracketed_rows is None:
        return ThresholdScan(histogram, None)
    bracketed_rows = left.bracketed_rows + right.bracketed_rows
    n_bracketed = sum(len(rows.groups) for rows in bracketed_rows)
    return ThresholdScan(histogram, bracketed_rows if n_bracketed <= max_collected_rows else None)


def _narrow_search(search: ThresholdSearch, target_weights: np.ndarray, scan: ThresholdScan) -> ThresholdSearch:
    """Resolve the groups that a pass has determined, and bracket the others by the bin that contains their target.

    This runs where the last merge does, so the collected scores never leave the cluster.
    """
    histogram = scan.histogram
    result = GroupThresholds(search.result.thresholds.copy(), search.result.tie_fractions.copy())
    cumulative_weights = np.cumsum(histogram.weights, axis=1)
    total_weights = cumulative_weights[:, -1]
    target_weights = np.minimum(target_weights, total_weights)
    bin_indices = ((cumulative_weights >= target_weights[:, None]) & (histogram.weights > 0)).argmax(axis=1)
    target_bins = (np.arange(len(target_weights)), bin_indices)
    min_scores = histogram.min_scores[target_bins]
    max_scores = histogram.max_scores[target_bins]
    is_pending = search.is_pending & (total_weights > 0)

    is_tied = is_pending & (min_scores == max_scores)
    excess_weights = cumulative_weights[target_bins] - target_weights
    result.thresholds[is_tied] = min_scores[is_tied]
    result.tie_fractions[is_tied] = 1 - excess_weights[is_tied] / histogram.weights[target_bins][is_tied]
    is_pending &= ~is_tied

    if scan.bracketed_rows:
        is_bracketed = is_pending & (bin_indices > 0) & (bin_indices < histogram.weights.shape[1] - 1)
        groups, scores, weights = (np.concatenate(arrays) for arrays in zip(*scan.bracketed_rows, strict=True))
        weights_below = histogram.weights[:, 0]
        quantiles = compute_group_quantiles(groups, scores, weights, target_weights - weights_below)
        result.thresholds[is_bracketed] = quantiles.thresholds[is_bracketed]
        result.tie_fractions[is_bracketed] = quantiles.tie_fractions[is_bracketed]
        is_pending &= ~is_bracketed
    return ThresholdSearch(result, is_pending, np.stack([min_scores, max_scores], axis=1))
