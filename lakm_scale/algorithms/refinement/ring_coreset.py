"""The ring coreset of Chen (2009), built in one pass over the rows that are far from their centers.

Far rows are bucketed into rings by cost, two rings per power of two. Each ring keeps its exact total weight and a
priority sample of equal size, so a ring with few rows is kept completely. A small distant cluster therefore stays
visible among many outliers.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.dataset.partitions import Block
from lakm_scale.kernels.accumulators.sums import ClusterSums, SumAccumulator
from lakm_scale.kernels.rows.grouping import HASH_RANGE
from lakm_scale.kernels.rows.random_draws import hash_row_numbers
from lakm_scale.kernels.statistics.quickselect import rank_within_groups

_RING_SHIFT_BITS = 51  # leaves the 11 exponent bits and the first mantissa bit of a non-negative float64
N_RINGS = 2 ** (63 - _RING_SHIFT_BITS)
_MIN_ROWS_PER_RING = 8  # sampled rows, however many rings divide the capacity


def get_ring_indices(costs: np.ndarray) -> np.ndarray:
    """Return the int32 ring, in [0, N_RINGS), of each non-negative float64 cost."""
    return (costs.view(np.int64) >> _RING_SHIFT_BITS).astype(np.int32)


class RingSample(NamedTuple):
    """Sampled far rows. Each field has one entry per row."""

    priorities: np.ndarray  # float64: a uniform random number divided by the weight; the lowest are kept
    row_numbers: np.ndarray  # int64
    costs: np.ndarray  # float64
    labels: np.ndarray  # int32
    weights: np.ndarray  # float64
    points: np.ndarray  # (n_rows, n_features), in the dtype of the dataset

    def compute_max_priorities(self) -> np.ndarray:
        """Return the highest priority in each ring."""
        max_priorities = np.zeros(N_RINGS)
        np.maximum.at(max_priorities, get_ring_indices(self.costs), self.priorities)
        return max_priorities

    def find_subsampled_rings(self, ring_counts: np.ndarray) -> np.ndarray:
        """Return a mask of the rings that have fewer rows in this sample than `ring_counts`."""
        return np.bincount(get_ring_indices(self.costs), minlength=N_RINGS) < ring_counts


class RingCoreset(NamedTuple):
    """The exact sums of the near rows, and a sample of the far rows."""

    near_sums: ClusterSums  # `sums` has no columns unless the builder had `compute_sums`
    ring_counts: np.ndarray  # (N_RINGS,) int64: far rows of positive weight
    ring_weights: np.ndarray  # (N_RINGS,) float64: their total weight
    far_rows: RingSample
    capacity: int  # sampled rows, divided equally among the non-empty rings

    def merge(self, other: RingCoreset) -> RingCoreset:
        """Combine with the coreset of a disjoint set of rows."""
        ring_counts = self.ring_counts + other.ring_counts
        return RingCoreset(
            near_sums=self.near_sums.merge(other.near_sums),
            ring_counts=ring_counts,
            ring_weights=self.ring_weights + other.ring_weights,
            far_rows=_merge_samples([self.far_rows, other.far_rows], ring_counts, self.capacity),
            capacity=self.capacity,
        )

    def compute_sampling_weights(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight that each of `far_rows` represents, and a mask of those that represent other rows too."""
        far_rows = self.far_rows
        rings = get_ring_indices(far_rows.costs)
        is_subsampled = far_rows.find_subsampled_rings(self.ring_counts)[rings]
        estimated_weights = np.maximum(far_rows.weights, 1 / far_rows.compute_max_priorities()[rings])
        weights = np.where(is_subsampled, estimated_weights, far_rows.weights)
        return weights * (self.ring_weights[rings] / np.bincount(rings, weights)[rings]), is_subsampled


class RingCoresetBuilder:
    """Builds the `RingCoreset` of one partition.

    Parameters
    ----------
    centers : (n_clusters, n_features) float64 array
    compute_sums : bool
        Whether to sum the coordinates of the near rows, in addition to their weights.
    threshold : float
        Rows of higher cost are far.
    capacity : int
        The number of far rows to sample.
    seed : int
        Determines the priorities, together with the row numbers. They do not depend on the partitioning.
    blocks : BlockIterator
        The partition.
    """

    def __init__(
        self, centers: np.ndarray, compute_sums: bool, threshold: float, capacity: int, seed: int, blocks: BlockIterator
    ) -> None:
        self._far_label = len(centers)  # far rows are accumulated into an extra cluster, which `finish` discards
        self._accumulator = SumAccumulator(np.concatenate([centers, centers[:1]])) if compute_sums else None
        self._cluster_weights = np.zeros(len(centers) + 1)
        self._ring_counts = np.zeros(N_RINGS, np.int64)
        self._ring_weights = np.zeros(N_RINGS)
        self._max_priorities = np.full(N_RINGS, np.inf)  # a row of higher priority cannot enter the sample
        self._samples: list[RingSample] = []
        self._threshold = threshold
        self._capacity = capacity
        self._seed = seed
        self._first_row = blocks.first_row

    def add(self, block: Block, labels: np.ndarray, costs: np.ndarray) -> None:
        """Add `block`, with the int32 label and the float64 cost of each of its rows."""
        far_indices = np.flatnonzero(costs > self._threshold)
        near_labels = labels.copy()
        near_labels[far_indices] = self._far_label
        if self._accumulator is None:
            self._cluster_weights += np.bincount(near_labels, block.weights, len(self._cluster_weights))
        else:
            self._accumulator.add(block.points, near_labels, block.weights)

        if block.weights is None:
            weights = np.ones(len(far_indices))
        else:
            far_indices = far_indices[block.weights[far_indices] > 0]
            weights = block.weights[far_indices]
        rings = get_ring_indices(costs[far_indices])
        self._ring_counts += np.bincount(rings, minlength=N_RINGS)
        self._ring_weights += np.bincount(rings, weights, N_RINGS)

        row_numbers = block.positions[far_indices].astype(np.int64) + self._first_row
        priorities = (1 + hash_row_numbers(row_numbers, self._seed)) / HASH_RANGE / weights
        selected = np.flatnonzero(priorities <= self._max_priorities[rings])
        block_indices = far_indices[selected]
        self._samples.append(
            RingSample(
                priorities=priorities[selected],
                row_numbers=row_numbers[selected],
                costs=costs[block_indices],
                labels=labels[block_indices],
                weights=weights[selected],
                points=block.points[block_indices],
            )
        )
        if sum(len(sample.row_numbers) for sample in self._samples) > 2 * self._capacity:
            self._compact_samples()

    def finish(self) -> RingCoreset:
        """Return the coreset of the added blocks."""
        if self._accumulator is None:
            totals = ClusterSums(np.empty((len(self._cluster_weights), 0)), self._cluster_weights, 0.0)
        else:
            totals = self._accumulator.get_totals()
        return RingCoreset(
            near_sums=ClusterSums(totals.sums[: self._far_label], totals.total_weights[: self._far_label], 0.0),
            ring_counts=self._ring_counts,
            ring_weights=self._ring_weights,
            far_rows=_merge_samples(self._samples, self._ring_counts, self._capacity),
            capacity=self._capacity,
        )

    def _compact_samples(self) -> None:
        sample = _merge_samples(self._samples, self._ring_counts, self._capacity)
        self._samples = [sample]
        is_full = sample.find_subsampled_rings(self._ring_counts)
        self._max_priorities = np.where(is_full, sample.compute_max_priorities(), np.inf)


def _merge_samples(samples: list[RingSample], ring_counts: np.ndarray, capacity: int) -> RingSample:
    """Keep the lowest-priority rows of each ring.

    The number of non-empty rings never decreases, so a row that an earlier merge discarded is never required later.
    """
    nonempty_samples = [sample for sample in samples if len(sample.row_numbers)]
    if not nonempty_samples:
        return RingSample(*(np.empty(0, dtype) for dtype in (float, np.int64, float, np.int32, float, float)))
    combined = RingSample(*map(np.concatenate, zip(*nonempty_samples, strict=True)))
    priority_order = np.lexsort((combined.row_numbers, combined.priorities))
    ring_order, ranks = rank_within_groups(get_ring_indices(combined.costs)[priority_order], N_RINGS)
    rows_per_ring = max(capacity // np.count_nonzero(ring_counts), _MIN_ROWS_PER_RING)
    selected = priority_order[ring_order[ranks < rows_per_ring]]
    return RingSample(*(column.take(selected, axis=0) for column in combined))
