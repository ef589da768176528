"""Collect the rows whose label is most likely wrong, and rank rows by their distances to the class centers."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.block_assigner import AssignedBlock, BlockAssigner, make_block_assigner
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.distances.metrics import SQUARED_EUCLIDEAN
from lakm_scale.kernels.distances.row_distances import compute_assigned_costs, normalize_rows
from lakm_scale.kernels.statistics.quickselect import rank_within_groups

# "given" and "suggested" are class indices, and "to_*" the distances to their centers. Rows are ranked by "score": the
# error probability, or the difference of the distances.
SUSPECT_DTYPE = np.dtype(
    [("row", "i8"), ("given", "i4"), ("suggested", "i4"), ("to_given", "f8"), ("to_suggested", "f8"), ("score", "f8")]
)
MAX_CONFUSION_PAIRS = 2**20  # pairs of classes that are counted exactly: all pairs of up to 1,024 classes
_SUSPECT_BUFFER_FACTOR = 3  # a task holds the top suspects, as many pending ones, and a copy while it selects
_BYTES_PER_CONFUSION_PAIR = 32  # an int64 code and an int64 count, and their copies in a merge
_BYTES_PER_PARTITION_ROW = 16  # an int64 pair code, and its copy while the codes are counted


class SuspectScan(NamedTuple):
    """The suspects of consecutive partitions, and their statistics."""

    suspects: np.ndarray  # of SUSPECT_DTYPE, sorted by descending score, then by row
    counts: np.ndarray  # (2, n_classes) int64: the labeled rows of each class, and the suspects among them
    confusion_pairs: np.ndarray  # int64 pair codes: given * n_classes + suggested
    confusion_counts: np.ndarray  # int64: the suspects of each pair


class SuspectLimit(NamedTuple):
    """Keep the `top` suspects of largest score: overall, or of each given class if `per_class`."""

    top: int
    per_class: bool

    def select_top(self, suspects: np.ndarray) -> np.ndarray:
        """Return the `suspects` within the limit, sorted by descending score, then by row."""
        if not self.per_class and len(suspects) > self.top:
            suspects = suspects[suspects["score"] >= np.partition(suspects["score"], -self.top)[-self.top]]
        ranked = suspects[np.lexsort((suspects["row"], -suspects["score"]))]
        if not self.per_class:
            return ranked[: self.top]
        order, ranks = rank_within_groups(ranked["given"].copy(), ranked["given"].max(initial=0) + 1)
        return ranked[np.sort(order[ranks < self.top])]

    def get_min_scores(self, selected: np.ndarray, n_classes: int) -> np.ndarray:
        """Return, for each class, the score below which a row cannot displace a result of `select_top`."""
        if not self.per_class:
            return np.full(n_classes, selected["score"][-1] if len(selected) == self.top else 0.0)
        min_scores = np.full(n_classes, np.inf)
        np.minimum.at(min_scores, selected["given"], selected["score"])
        return np.where(np.bincount(selected["given"], minlength=n_classes) == self.top, min_scores, 0.0)


class SuspectCollector:
    """Keeps the top suspects of one partition, and counts all of them."""

    def __init__(self, limit: SuspectLimit, n_classes: int) -> None:
        self._limit = limit
        self._n_classes = n_classes
        self._counts = np.zeros((2, n_classes), np.int64)
        self._pair_codes = [np.empty(0, np.int64)]
        self._min_scores = np.zeros(n_classes)
        self._selected = np.empty(0, SUSPECT_DTYPE)
        self._pending: list[np.ndarray] = []
        self._pending_count = 0

    def add_block(self, groups: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        """Add rows of the given classes `groups`. `columns` are fields of SUSPECT_DTYPE for their suspects."""
        n_classes = self._n_classes
        row_counts, suspect_counts = self._counts
        row_counts += np.bincount(groups, minlength=n_classes + 1)[:n_classes]
        suspect_counts += np.bincount(columns["given"], minlength=n_classes)
        self._pair_codes.append(columns["given"].astype(np.int64) * n_classes + columns["suggested"])
        indices = np.flatnonzero(columns["score"] >= self._min_scores[columns["given"]])
        records = np.zeros(len(indices), SUSPECT_DTYPE)
        for name, column in columns.items():
            records[name] = column[indices]
        self._pending.append(records)
        self._pending_count += len(records)
        if self._pending_count > len(self._selected) + self._limit.top:
            self._select_pending()

    def finish(self) -> SuspectScan:
        self._select_pending()
        pairs, pair_counts = np.unique(np.concatenate(self._pair_codes), return_counts=True)
        return SuspectScan(self._selected, self._counts, *_keep_frequent_pairs(pairs, pair_counts))

    def _select_pending(self) -> None:
        self._selected = self._limit.select_top(np.concatenate([self._selected, *self._pending]))
        self._min_scores = self._limit.get_min_scores(self._selected, self._n_classes)
        self._pending = []
        self._pending_count = 0


def find_suspects(problem: FitProblem, centers: np.ndarray, limit: SuspectLimit) -> SuspectScan:
    """Find the rows that are nearer to the center of another class than to their own, in one pass.

    Parameters
    ----------
    problem : FitProblem
        The groups of its dataset are the given classes.
    centers : (n_classes, n_features) float64 array
        A class whose rows were all skipped is never suggested, unless `config.init` gave it a center.
    limit : SuspectLimit
    """
    context = problem.context
    dataset = problem.dataset
    has_center = (dataset.group_counts[:-1] > 0) | (problem.config.init is not None)
    candidate_classes = np.flatnonzero(has_center).astype(np.int32)
    assigner = make_block_assigner(context, dataset, SQUARED_EUCLIDEAN, centers[candidate_classes])
    scanner = _SuspectScanner(centers, candidate_classes, assigner, limit, problem.config.is_spherical)
    reduction = Reduction(
        map_partition=scanner.scan_partition,
        combine=partial(merge_suspect_scans, limit),
        state_bytes=estimate_suspect_bytes(dataset, len(centers), limit),
    )
    with context.profile_phase("suspects"):
        return run_pass(context, dataset, reduction, handling=assigner.handling)


def estimate_suspect_bytes(dataset: Dataset, n_classes: int, limit: SuspectLimit) -> int:
    """Estimate the memory of a `SuspectCollector` or of its result."""
    max_suspects = min(limit.top * (n_classes if limit.per_class else 1), dataset.n_rows)
    return (
        _SUSPECT_BUFFER_FACTOR * max_suspects * SUSPECT_DTYPE.itemsize
        + _BYTES_PER_CONFUSION_PAIR * min(n_classes**2, MAX_CONFUSION_PAIRS, dataset.n_rows)
        + _BYTES_PER_PARTITION_ROW * max(partition.n_rows for partition in dataset.partitions)
    )


@dataclass(frozen=True)
class _SuspectScanner:
    centers: np.ndarray
    candidate_classes: np.ndarray  # the class of each center of `assigner`
    assigner: BlockAssigner
    limit: SuspectLimit
    is_cosine: bool

    def scan_partition(self, blocks: BlockIterator) -> SuspectScan:
        collector = SuspectCollector(self.limit, len(self.centers))
        for assigned in self.assigner.assign_blocks(blocks):
            columns = self._measure_reassigned_rows(assigned, blocks.first_row)
            is_suspect = columns["score"] > 0
            collector.add_block(assigned.block.groups, {name: column[is_suspect] for name, column in columns.items()})
        return collector.finish()

    def _measure_reassigned_rows(self, assigned: AssignedBlock, first_row: int) -> dict[str, np.ndarray]:
        """Return the fields of SUSPECT_DTYPE for the labeled rows whose nearest center is of another class."""
        block = assigned.block
        nearest_classes = self.candidate_classes.take(assigned.labels)
        indices = np.flatnonzero((nearest_classes != block.groups) & (block.groups < len(self.centers)))
        points = block.points[indices]
        if assigned.scales is not None:
            points, _ = normalize_rows(points)
        given = block.groups[indices]
        suggested = nearest_classes[indices]
        given_distances = compute_class_distances(points, self.centers, given, self.is_cosine)
        suggested_distances = compute_class_distances(points, self.centers, suggested, self.is_cosine)
        return {
            "row": block.positions[indices].astype(np.int64) + first_row,
            "given": given,
            "suggested": suggested,
            "to_given": given_distances,
            "to_suggested": suggested_distances,
            "score": given_distances - suggested_distances,
        }


def compute_class_distances(
    points: np.ndarray, centers: np.ndarray, classes: np.ndarray, is_cosine: bool
) -> np.ndarray:
    """Return the distance from each row to the center of its entry in `classes`. Under cosine, all have length 1."""
    squared_distances = compute_assigned_costs(points, centers, classes)
    return squared_distances / 2 if is_cosine else np.sqrt(squared_distances)


def merge_suspect_scans(limit: SuspectLimit, left: SuspectScan, right: SuspectScan) -> SuspectScan:
    pairs, pair_counts = sum_by_pair(
        [left.confusion_pairs, right.confusion_pairs], [left.confusion_counts, right.confusion_counts]
    )
    return SuspectScan(
        limit.select_top(np.concatenate([left.suspects, right.suspects])),
        left.counts + right.counts,
        pairs,
        pair_counts.astype(np.int64),
    )


def sum_by_pair(pair_codes: list[np.ndarray], counts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct codes, at most MAX_CONFUSION_PAIRS of them, and the float64 sum of the counts of each."""
    pairs, pair_indices = np.unique(np.concatenate(pair_codes), return_inverse=True)
    return _keep_frequent_pairs(pairs, np.bincount(pair_indices, np.concatenate(counts), len(pairs)))


def _keep_frequent_pairs(pairs: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the rarest pairs beyond MAX_CONFUSION_PAIRS. Merged counts are then lower bounds."""
    most_frequent = np.argsort(-counts, kind="stable")[:MAX_CONFUSION_PAIRS]
    return pairs[most_frequent], counts[most_frequent]
