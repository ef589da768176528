"""Approximate search: each row is compared with the centers of its nearest coarse cells.

A row always probes its nearest cell. It probes a further cell while the *probe key* is within a limit:

    (squared distance to that cell - to the nearest cell) * (centers up to and including that cell) / best distance

The best distance is the squared distance to the best center so far. So a row that is near a center, or deep inside its
cell, stops early. The (row, cell) pairs are sorted by cell, which makes each cell a dense tile.

Every distance is exact, so a row's result depends only on the row and its seed: not on the CPU, nor on other rows.
"""

import threading
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.cells import Cells
from lakm_scale.kernels.assignment.candidates.groups import NearestCenters, allocate_nearest, group_by_list
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.jit.compiler import kernel


class ProbeLimits(NamedTuple):
    """The effort of a search."""

    max_cells: int  # that a row probes
    max_key: float  # see the module docstring


SEED_CELL_ONLY = ProbeLimits(0, 0.0)  # as `seeded_limits`: probe the cell of the seed, and rank no cells


class RankedCells(NamedTuple):
    """The nearest cells of some rows, nearest first. Each array has shape (n_rows, n_ranked)."""

    indices: np.ndarray  # int32
    keys: np.ndarray  # float64 probe keys; 0 for the nearest cell


class CellProber:
    """The quantized centers and cells of a `CellIndex`, which are valid only in the process that built them."""

    def __init__(self, centers: np.ndarray, dtype: np.dtype, cells: Cells) -> None:
        self.cells = cells
        self.cell_indices = cells.get_cell_indices()
        self.searcher = CandidateSearcher(centers, dtype)
        self._cell_searcher = CandidateSearcher(cells.means, dtype)

    def probe_nearest_cell(self, points: np.ndarray, n_ranked: int, nearest: NearestCenters) -> RankedCells:
        """Rank the `n_ranked` nearest cells of each row, and merge the centers of the first into `nearest`."""
        ranked = self._cell_searcher.search_all(points, min(n_ranked, len(self.cells.means)))
        self._probe(points, ranked.labels[:, 0], nearest)
        _convert_to_keys(ranked, self.cells.offsets.astype(np.int64), nearest.distances)
        return RankedCells(*ranked)

    def probe_cells(self, points: np.ndarray, limits: ProbeLimits, nearest: NearestCenters) -> None:
        """Merge the centers of all cells within `limits` into `nearest`, which may hold each row's seed."""
        if limits == SEED_CELL_ONLY:
            seeds = nearest.labels[:, 0]
            self._probe(points, np.where(seeds >= 0, self.cell_indices[seeds], -1), nearest)
            return
        ranked = self.probe_nearest_cell(points, limits.max_cells, nearest)
        self._probe(points, np.where(ranked.keys[:, 1:] <= limits.max_key, ranked.indices[:, 1:], -1), nearest)

    def _probe(self, points: np.ndarray, cell_indices: np.ndarray, nearest: NearestCenters) -> None:
        groups = group_by_list(cell_indices, self.cells.members, self.cells.offsets)
        self.searcher.update_nearest(points, groups, nearest)


class CellIndex(CenterIndex):
    """An approximate Euclidean index. It pickles as its arguments, and quantizes the centers at its first search.

    Parameters
    ----------
    centers : (n_clusters, n_features) float32 or float64 array
    dtype : dtype
        Of the rows to search.
    cells : Cells
        Of `centers`.
    limits : ProbeLimits
    seeded_limits : ProbeLimits, optional
        Lower limits for a search of the one nearest center. A seed is accepted if no center within them is nearer.
        Every other row is searched within `limits`, as if it had no seed.
    prober : CellProber, optional
        One that this process has already built from the same arguments.
    """

    def __init__(
        self,
        centers: np.ndarray,
        dtype: np.dtype,
        cells: Cells,
        limits: ProbeLimits,
        seeded_limits: ProbeLimits | None = None,
        prober: CellProber | None = None,
    ) -> None:
        self.centers = centers
        self.dtype = dtype
        self.cells = cells
        self.limits = limits
        self.seeded_limits = seeded_limits
        self._prober = prober
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return CellIndex, (self.centers, self.dtype, self.cells, self.limits, self.seeded_limits)

    def find_nearest(self, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None) -> NearestCenters:
        prober = self._build_once()
        if seeds is None or self.seeded_limits is None or n_centers > 1:
            return self._search_unseeded(points, n_centers, seeds)
        nearest = allocate_nearest(len(points), 1)
        prober.searcher.merge_seeds(points, seeds, nearest)
        has_seed = nearest.labels[:, 0] >= 0
        if has_seed.any():
            prober.probe_cells(points, self.seeded_limits, nearest)
        rows = np.flatnonzero(~has_seed | (nearest.labels[:, 0] != seeds))
        best_labels = np.where(has_seed[rows], nearest.labels[rows, 0], -1)
        nearest.labels[rows], nearest.distances[rows] = self._search_unseeded(points[rows], 1, best_labels)
        return nearest

    def _search_unseeded(self, points: np.ndarray, n_centers: int, seeds: np.ndarray | None) -> NearestCenters:
        """`seeds` are merged last, so that they cannot change which cells are probed, and only improve the result."""
        prober = self._build_once()
        nearest = allocate_nearest(len(points), n_centers)
        prober.probe_cells(points, self.limits, nearest)
        incomplete_rows = np.flatnonzero(nearest.labels[:, -1] < 0)
        if len(incomplete_rows):
            prober.searcher.update_from_all(points, incomplete_rows, nearest)
        prober.searcher.merge_seeds(points, seeds, nearest)
        return nearest

    def _build_once(self) -> CellProber:
        with self._lock:
            if self._prober is None:
                self._prober = CellProber(self.centers, self.dtype, self.cells)
            return self._prober


@kernel
def _convert_to_keys(ranked: NearestCenters, cell_offsets: np.ndarray, best_distances: np.ndarray) -> None:
    """Replace the squared distances to the `ranked` cells by their probe keys."""
    for row in range(len(ranked.labels)):
        min_distance = ranked.distances[row, 0]
        scale = 1 / best_distances[row, -1]
        n_scanned = 0
        for rank in range(ranked.labels.shape[1]):
            cell = max(ranked.labels[row, rank], 0)
            n_scanned += cell_offsets[cell + 1] - cell_offsets[cell]
            gap = ranked.distances[row, rank] - min_distance
            ranked.distances[row, rank] = gap * n_scanned * scale if gap > 0 else 0.0
