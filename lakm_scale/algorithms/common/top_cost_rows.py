"""Track the highest-cost rows of a stream of blocks."""

from typing import NamedTuple

import numpy as np

from lakm_scale.dataset.partitions import Block
from lakm_scale.kernels.distances.row_distances import compute_assigned_costs

_MIN_COST = 1e-37  # near the smallest float32; a row at its center cannot expose a cluster
_APPROXIMATION_MARGIN = 0.99  # an approximate distance is at least this fraction of the exact one
_COMPACTION_FACTOR = 3  # buffered rows are merged at this multiple of the requested count, to amortize the work


class TopCostRows(NamedTuple):
    """The highest-cost rows, unordered. Ties go to the lower row number, so the read order does not matter."""

    costs: np.ndarray  # (n_rows,) weighted
    row_numbers: np.ndarray  # (n_rows,) int64
    points: np.ndarray  # (n_rows, n_features)
    weights: np.ndarray  # (n_rows,) float64
    labels: np.ndarray  # (n_rows,) int32

    def take(self, indices: np.ndarray) -> TopCostRows:
        return TopCostRows(*(column.take(indices, axis=0) for column in self))


def merge_top_cost_rows(groups: list[TopCostRows | None], count: int) -> TopCostRows | None:
    """Return the `count` highest-cost rows of all `groups`, or None if they have no rows."""
    nonempty = [rows for rows in groups if rows is not None and len(rows.row_numbers)]
    if not nonempty:
        return None
    merged = TopCostRows(*map(np.concatenate, zip(*nonempty, strict=True)))
    if len(merged.costs) <= count:
        return merged
    selected = np.flatnonzero(merged.costs >= np.partition(merged.costs, -count)[-count])
    if len(selected) > count:
        selected = selected[np.lexsort((merged.row_numbers[selected], -merged.costs[selected]))[:count]]
    return merged.take(selected)


class TopCostTracker:
    """Collects the `count` highest-cost rows of the partition at `first_row`, among those of at least `min_cost`."""

    def __init__(self, count: int, first_row: int = 0, min_cost: float = 0.0) -> None:
        self._count = count
        self._first_row = first_row
        self._min_cost = max(min_cost, _MIN_COST)
        self._buffer: list[TopCostRows | None] = []
        self._buffered_row_count = 0

    def add(
        self,
        block: Block,
        labels: np.ndarray,
        distances: np.ndarray,
        centers: np.ndarray | None = None,
        scales: np.ndarray | None = None,
    ) -> None:
        """Consider the rows of `block`.

        Parameters
        ----------
        labels, distances : arrays of shape (n_rows,)
            Each row's center, and its unweighted cost there.
        centers : float64 array of shape (n_centers, n_features), optional
            Given if `distances` are approximate: too high by any amount, or too low by 1%. They then only select the
            rows whose exact cost is computed.
        scales : array of shape (n_rows,), optional
            Rows are stored multiplied by these.
        """
        if not self._count:
            return
        costs = distances if block.weights is None else distances * block.weights
        threshold = self._min_cost if centers is None else _APPROXIMATION_MARGIN * self._min_cost
        selected = (costs >= threshold).nonzero()[0]
        if not len(selected):
            return
        weights = np.ones(len(selected)) if block.weights is None else block.weights[selected]
        points = block.points.take(selected, axis=0)
        labels = labels.take(selected)
        costs = costs.take(selected) if centers is None else weights * compute_assigned_costs(points, centers, labels)
        if len(selected) > self._count:
            self._min_cost = max(self._min_cost, float(np.partition(costs, -self._count)[-self._count]))
        if scales is not None:
            points = points * scales[selected, None]
        row_numbers = block.positions.take(selected) + np.int64(self._first_row)
        retained = (costs >= self._min_cost).nonzero()[0]
        self._buffer.append(TopCostRows(costs, row_numbers, points, weights, labels).take(retained))
        self._buffered_row_count += len(retained)
        if self._buffered_row_count > _COMPACTION_FACTOR * self._count:
            self._compact_buffer()

    def get_top_cost_rows(self) -> TopCostRows | None:
        return merge_top_cost_rows(self._buffer, self._count)

    def _compact_buffer(self) -> None:
        rows = self.get_top_cost_rows()
        assert rows is not None
        self._buffer = [rows]
        self._buffered_row_count = self._count
        self._min_cost = float(rows.costs.min())
