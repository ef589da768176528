"""Rank the rows of each reference cluster for corruption, and find the last row to corrupt.

Rows are ranked by a score, then by a random tie breaker that depends only on the row number. So the number of
corrupted rows is exact despite ties, and an array and its store get the same labels.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.common.assignment import AssignmentRequest, assign_dataset
from lakm_scale.algorithms.common.retained_weights import compute_retained_weights
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.partitions import Block, Partition, RawBlock, ScanOptions
from lakm_scale.dataset.passes import get_scan_options, run_pass
from lakm_scale.dataset.quantiles import ScoreFunction, find_group_thresholds
from lakm_scale.dataset.sampling import draw_sample
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.distances.row_distances import compute_reproducible_distances

# The columns of a row's sort key.
_SCORE = 0
_TIE_BREAKER = 1
_KEY_COLUMNS = 2
_KEY_DTYPE = np.dtype(np.float64)

_SAMPLE_ROWS = 2**16  # sort keys in memory, to bracket each cluster's threshold
_MIN_SAMPLE_ROWS_PER_CLUSTER = 16  # so that small clusters get a bracket too


class RankedBlock(NamedTuple):
    block: Block
    labels: np.ndarray  # (n_rows,) int32: the nearest center
    keys: np.ndarray  # (n_rows, 2) float64: the score and the tie breaker; the lowest rows are corrupted
    wrong_labels: np.ndarray  # (n_rows,) int32: the second nearest center for "confusion", otherwise a random one


class RankThresholds(NamedTuple):
    """The sort key of the last row to corrupt in each cluster."""

    scores: np.ndarray  # (n_clusters,) float64; -1 if no row is corrupted
    tie_breakers: np.ndarray  # (n_clusters,) float64

    def select_rows(self, ranked: RankedBlock) -> np.ndarray:
        """Return the indices of the rows of `ranked` to corrupt."""
        scores = ranked.keys[:, _SCORE]
        max_scores = self.scores.take(ranked.labels)
        wins_tie = ranked.keys[:, _TIE_BREAKER] <= self.tie_breakers.take(ranked.labels)
        return np.flatnonzero((scores < max_scores) | ((scores == max_scores) & wins_tie))


@dataclass(frozen=True)
class RowRanker:
    """Computes the sort keys of one `kind` of corruption. Every pass gets the same keys."""

    kind: str
    index: CenterIndex  # of the reference centers
    seed: int

    def rank_blocks(self, blocks: BlockIterator) -> Iterator[RankedBlock]:
        """Rank each block of one partition."""
        centers = self.index.centers
        rng = np.random.Generator(np.random.PCG64(self.seed).advance(_KEY_COLUMNS * blocks.first_row))
        random_keys = rng.random((blocks.n_rows, _KEY_COLUMNS))
        for block in blocks:
            nearest = self.index.search(block.points, 2 if self.kind == "confusion" else 1)
            labels = nearest.labels
            keys = random_keys.take(block.positions, axis=0)
            # Several passes compute each score, and a row on a threshold must equal it in all of them.
            compute_distances = partial(compute_reproducible_distances, block.points, centers)
            if self.kind == "confusion":
                wrong_labels = nearest.second_labels
                keys[:, _SCORE] = np.maximum(compute_distances(wrong_labels) - compute_distances(labels), 0)
            else:
                # The score column still holds a random number, independent of the tie breaker.
                label_offsets = 1 + (keys[:, _SCORE] * (len(centers) - 1)).astype(np.int32)
                wrong_labels = (labels + label_offsets) % len(centers)
                keys[:, _SCORE] = compute_distances(labels) if self.kind == "closest" else keys[:, _TIE_BREAKER]
            yield RankedBlock(block, labels, keys, wrong_labels)


@dataclass(frozen=True, kw_only=True)
class _KeyPartition(Partition):
    """The sort keys of another partition's rows, grouped by reference cluster."""

    point_partition: Partition
    point_scan_options: ScanOptions
    ranker: RowRanker

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        for ranked in self.ranker.rank_blocks(BlockIterator(self.point_partition, self.point_scan_options)):
            yield ranked.keys, ranked.block.positions, ranked.labels


def estimate_ranking_bytes(dataset: Dataset) -> int:
    """Return the memory that `RowRanker.rank_blocks` holds for the largest partition."""
    return _KEY_COLUMNS * _KEY_DTYPE.itemsize * max(partition.n_rows for partition in dataset.partitions)


def find_rank_thresholds(
    context: JobContext, dataset: Dataset, ranker: RowRanker, alpha: float, rng: np.random.Generator
) -> RankThresholds:
    """Find the thresholds that select exactly floor(`alpha` * n) rows of each reference cluster of n rows."""
    key_dataset = _make_key_dataset(context, dataset, ranker)
    cluster_sizes = key_dataset.group_counts[:-1]
    sample = draw_sample(context, key_dataset, _SAMPLE_ROWS, _MIN_SAMPLE_ROWS_PER_CLUSTER, rng)
    corrupted_counts = cluster_sizes - compute_retained_weights(key_dataset, alpha)
    by_score = find_group_thresholds(context, key_dataset, _get_scores, corrupted_counts, cluster_sizes, sample)
    scores = np.where(corrupted_counts > 0, by_score.thresholds, -1)
    tie_breakers = np.ones(len(cluster_sizes))
    splits_tie = (corrupted_counts > 0) & (by_score.tie_fractions < 1)
    if splits_tie.any():
        score_ties = partial(_get_tie_breakers, scores)
        tied_counts = run_pass(context, key_dataset, Reduction(partial(_count_groups, score_ties, len(cluster_sizes))))
        selected_counts = np.rint(by_score.tie_fractions * tied_counts) * splits_tie
        by_tie_breaker = find_group_thresholds(context, key_dataset, score_ties, selected_counts, tied_counts, sample)
        tie_breakers[splits_tie] = by_tie_breaker.thresholds[splits_tie]
    return RankThresholds(scores, tie_breakers)


def _make_key_dataset(context: JobContext, dataset: Dataset, ranker: RowRanker) -> Dataset:
    """Count the reference clusters in one pass, and return the sort keys as a dataset."""
    sizes = assign_dataset(context, dataset, ranker.index.centers, AssignmentRequest(compute_sums=False)).sizes
    group_counts = np.append(sizes, 0.0)
    point_scan_options = get_scan_options(context, dataset)  # that pass verified the checksums
    partitions = [
        _KeyPartition(
            **partition.get_row_range_fields(),
            point_partition=partition,
            point_scan_options=point_scan_options,
            ranker=ranker,
        )
        for partition in dataset.partitions
    ]
    return Dataset(
        name=dataset.name,
        partitions=partitions,
        scan_options=ScanOptions(np.zeros(1, np.int32), verify_checksums=False),
        n_rows=dataset.n_rows,
        n_features=_KEY_COLUMNS,
        dtype=_KEY_DTYPE,
        group_counts=group_counts,
        group_weights=group_counts,
        is_weighted=False,
        task_bytes=dataset.task_bytes + estimate_ranking_bytes(dataset),
    )


def _get_scores(block: Block) -> tuple[np.ndarray, np.ndarray]:
    return block.groups, block.points[:, _SCORE].copy()


def _get_tie_breakers(score_thresholds: np.ndarray, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The `ScoreFunction` of the rows whose score equals their cluster's threshold. Other rows get no group."""
    is_tied = block.points[:, _SCORE] == score_thresholds[block.groups]
    return np.where(is_tied, block.groups, np.int32(len(score_thresholds))), block.points[:, _TIE_BREAKER].copy()


def _count_groups(score_block: ScoreFunction, n_groups: int, blocks: BlockIterator) -> np.ndarray:
    counts = np.zeros(n_groups)
    for block in blocks:
        groups, _ = score_block(block)
        counts += np.bincount(groups, minlength=n_groups + 1)[:-1]
    return counts
