"""Select the rows with the smallest scores in each cluster, in one pass whose state is the size of the result.

The score is a row's distance, or a hash of its row number. Ties go to the earlier row, so the result does not depend
on how the input is partitioned.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.algorithms.curation.row_labeler import RowLabeler
from lakm_scale.dataset.dataset import BlockIterator, Dataset
from lakm_scale.dataset.passes import run_pass
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.kernels.jit.compiler import as_kernel_input, as_kernel_weights
from lakm_scale.kernels.rows.hash_sampling import select_rows_by_hash

CANDIDATE_DTYPE = np.dtype([("cluster", np.int32), ("score", np.float64), ("row", np.int64), ("distance", np.float64)])
_PRUNING_COPIES = 8  # of the state: the pending candidates, their concatenation, its sorted copy and index arrays


class SelectionRule(NamedTuple):
    """Which rows to select. A row's rank is the number of rows of its cluster that have a smaller score."""

    n_rows: int
    is_per_cluster: bool  # `n_rows` of each cluster; otherwise `n_rows` in all, by ascending rank and then score
    hash_seed: int | None = None  # in [0, 2**62); None scores rows by distance

    def count_max_rows(self, dataset_rows: int, n_clusters: int) -> int:
        return min(self.n_rows * (n_clusters if self.is_per_cluster else 1), dataset_rows)


def select_rows(context: JobContext, dataset: Dataset, labeler: RowLabeler, rule: SelectionRule) -> np.ndarray:
    """Return the selected rows as an array of `CANDIDATE_DTYPE`. Skipped rows and outliers are never selected."""
    state_bytes = rule.count_max_rows(dataset.n_rows, labeler.n_clusters) * CANDIDATE_DTYPE.itemsize
    reduction = Reduction(
        partial(_select_in_partition, labeler, rule),
        partial(_merge_candidates, rule),
        state_bytes=state_bytes,
        work_bytes=_PRUNING_COPIES * state_bytes + labeler.search_bytes,
    )
    return run_pass(context, dataset, reduction)


def _select_in_partition(labeler: RowLabeler, rule: SelectionRule, blocks: BlockIterator) -> np.ndarray:
    selected = np.empty(0, CANDIDATE_DTYPE)
    max_scores = _compute_max_scores(rule, selected, labeler.n_clusters)
    pending = []
    pending_count = 0
    for block, (clusters, distances) in labeler.label_blocks(blocks):
        scores = distances if rule.hash_seed is None else _hash_rows(rule.hash_seed + blocks.first_row, block.positions)
        rows = np.flatnonzero(scores <= max_scores[clusters])
        candidates = np.empty(len(rows), CANDIDATE_DTYPE)
        candidates["cluster"] = clusters[rows]
        candidates["score"] = scores[rows]
        candidates["row"] = blocks.first_row + block.positions[rows].astype(np.int64)
        candidates["distance"] = distances[rows]
        pending.append(candidates)
        pending_count += len(rows)
        if pending_count > max(len(selected), labeler.n_clusters):  # which amortizes the sort
            selected = _merge_candidates(rule, selected, *pending)
            max_scores = _compute_max_scores(rule, selected, labeler.n_clusters)
            pending = []
            pending_count = 0
    return _merge_candidates(rule, selected, *pending)


def _hash_rows(first_key: int, positions: np.ndarray) -> np.ndarray:
    """Return a uniform value in [0, 1) for each row: its draw in a sample of rate 1."""
    draws = np.empty(len(positions))
    groups = as_kernel_input(np.zeros(len(positions), np.int32))
    rates = as_kernel_input(np.ones(1))
    selected_rows = np.empty(len(positions), np.int64)
    weights = as_kernel_weights(None)
    select_rows_by_hash(as_kernel_input(positions), first_key, 0, groups, weights, rates, selected_rows, draws)
    return draws


def _merge_candidates(rule: SelectionRule, *parts: np.ndarray) -> np.ndarray:
    """Return the rows that `rule` selects among `parts`, sorted by cluster and score.

    More rows only raise a row's rank and lower the largest selected rank, so a row that is dropped is never needed.
    """
    candidates = np.concatenate(parts)
    candidates = candidates[np.lexsort([candidates[name] for name in ("row", "score", "cluster")])]
    clusters = np.ascontiguousarray(candidates["cluster"])
    ranks = np.arange(len(clusters)) - np.searchsorted(clusters, clusters)
    if rule.is_per_cluster:
        return candidates[ranks < rule.n_rows]
    if len(candidates) <= rule.n_rows:
        return candidates
    return candidates[np.sort(np.lexsort([candidates["row"], candidates["score"], ranks])[: rule.n_rows])]


def _compute_max_scores(rule: SelectionRule, selected: np.ndarray, n_clusters: int) -> np.ndarray:
    """Return, for each cluster and then for no cluster, a score above which a row cannot join `selected`."""
    max_scores = np.append(np.full(n_clusters, np.inf), -np.inf)
    if len(selected) < rule.n_rows:
        return max_scores
    counts = np.bincount(selected["cluster"], minlength=n_clusters)
    full_clusters = np.flatnonzero(counts == (rule.n_rows if rule.is_per_cluster else counts.max()))
    max_scores[full_clusters] = selected["score"][counts.cumsum()[full_clusters] - 1]
    if not rule.is_per_cluster:  # a cluster that is one row short competes for the last rank
        last_rank_score = max_scores[full_clusters].max()
        short_clusters = np.flatnonzero((counts == counts.max() - 1) & (counts > 0))
        last_scores = selected["score"][counts.cumsum()[short_clusters] - 1]
        max_scores[short_clusters] = np.maximum(last_scores, last_rank_score)
    return max_scores
