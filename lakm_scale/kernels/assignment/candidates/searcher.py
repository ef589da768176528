"""`CandidateSearcher`: the exact nearest centers of each row among the candidates of its group."""

from typing import Any

import numpy as np

from lakm_scale.kernels.assignment.candidates.group_scan import allocate_scan_buffers, merge_centers, scan_groups
from lakm_scale.kernels.assignment.candidates.groups import (
    CandidateGroups,
    NearestCenters,
    allocate_nearest,
    as_index_input,
    group_by_list,
)
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.kernels.assignment.tiles.dense import BIAS
from lakm_scale.kernels.assignment.tiles.int8_centers import QuantizedCenters, quantize_centers
from lakm_scale.kernels.assignment.tiles.layout import MAX_FLOAT32_MAGNITUDE, make_tile_layout
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.jit.instruction_set import ISA

__all__ = ["CandidateGroups", "CandidateSearcher", "NearestCenters", "allocate_nearest", "group_by_list"]


class CandidateSearcher:
    """Finds the float64 nearest centers among candidates. Several threads may search at once.

    Squared distances, and so labels, have the same bits on every CPU and for every grouping of the same
    (row, candidate) pairs. It pickles as its arguments.

    Parameters
    ----------
    centers : (n_clusters, n_features) float32 or float64 array
        Not copied if C-contiguous. Must not be modified while the searcher is in use.
    dtype : dtype
        Of the rows to search.
    is_manhattan : bool
        Whether costs are Manhattan distances, not squared Euclidean ones.
    """

    def __init__(self, centers: np.ndarray, dtype: np.dtype, is_manhattan: bool = False) -> None:
        center_dtype = np.float32 if centers.dtype == np.float32 else np.float64
        self.centers = as_kernel_input(np.ascontiguousarray(centers, center_dtype))
        self.dtype = np.dtype(dtype)
        self._is_manhattan = is_manhattan or None
        self._quantized = None if is_manhattan else _quantize_if_useful(self.centers, self.dtype)

    def __reduce__(self) -> Any:
        return CandidateSearcher, (self.centers, self.dtype, bool(self._is_manhattan))

    def find_nearest(self, points: np.ndarray, groups: CandidateGroups, n_centers: int = 1) -> NearestCenters:
        """The `n_centers` nearest candidates of each row of `points`. See `update_nearest`."""
        nearest = allocate_nearest(len(points), n_centers)
        self.update_nearest(points, groups, nearest)
        return nearest

    def update_nearest(self, points: np.ndarray, groups: CandidateGroups, nearest: NearestCenters) -> int:
        """Merge the candidates of each row's groups into `nearest`, in place.

        Parameters
        ----------
        points : (n_samples, n_features) array
            Of this searcher's dtype. A row with NaN gets no center.
        groups : CandidateGroups
            Indices into `points` and the centers, which are not checked.
        nearest : NearestCenters
            C-contiguous, with `n_samples` rows: from `allocate_nearest`, or an earlier result for the same centers.

        Returns
        -------
        The number of tiles that needed float64 sums, which are several times slower than int8 products.
        """
        n_features = self.centers.shape[1]
        points = self._as_rows(points)
        groups = CandidateGroups(
            as_index_input(groups.rows),
            as_index_input(groups.row_offsets),
            as_index_input(groups.candidates, np.int32),
            as_index_input(groups.candidate_starts),
            as_index_input(groups.candidate_stops),
        )
        buffers = allocate_scan_buffers(points, COST_MODEL.get_chunk_size(n_features, nearest.labels.shape[1]))
        max_fraction = COST_MODEL.get_max_rerank_fraction(n_features)
        return int(
            scan_groups(
                points, self.centers, self._quantized, self._is_manhattan, max_fraction, groups, buffers, nearest
            )
        )

    def merge_seeds(self, points: np.ndarray, seeds: np.ndarray | None, nearest: NearestCenters) -> None:
        """Merge one center for each row into `nearest`. A value of `seeds` that is no center is ignored."""
        if seeds is None:
            return
        if seeds.shape != (len(points),):
            raise ValueError(f"seeds must have shape ({len(points)},), got {seeds.shape}.")
        merge_centers(self._as_rows(points), self.centers, self._is_manhattan, as_index_input(seeds), nearest)

    def search_all(self, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None) -> NearestCenters:
        """The `n_centers` nearest of all centers. Good `seeds` (see `merge_seeds`) save reranking."""
        nearest = allocate_nearest(len(points), n_centers)
        self.merge_seeds(points, seeds, nearest)
        self.update_from_all(points, np.arange(len(points)), nearest)
        return nearest

    def update_from_all(self, points: np.ndarray, rows: np.ndarray, nearest: NearestCenters) -> None:
        """`update_nearest`, for one group of `rows` whose candidates are all centers."""
        list_offsets = np.array([0, len(self.centers)])
        candidates = np.arange(len(self.centers), dtype=np.int32)
        groups = CandidateGroups(rows, np.array([0, len(rows)]), candidates, list_offsets[:1], list_offsets[1:])
        self.update_nearest(points, groups, nearest)

    def _as_rows(self, points: np.ndarray) -> np.ndarray:
        if points.dtype != self.dtype or points.shape[1] != self.centers.shape[1]:
            raise ValueError(
                f"Expected rows of {self.centers.shape[1]} {self.dtype} features, got {points.shape[1]} {points.dtype}."
            )
        return as_kernel_input(np.ascontiguousarray(points))


def _quantize_if_useful(centers: np.ndarray, dtype: np.dtype) -> QuantizedCenters | None:
    """Return None if this CPU has no byte products, if float64 sums are as fast, or if scores could overflow."""
    if not ISA.int8_dot_instruction or centers.shape[1] < COST_MODEL.candidate_int8_min_features:
        return None
    tile_layout = make_tile_layout(centers, dtype)
    origin = tile_layout.origin
    if not max(float(centers.max()) - origin.min(), origin.max() - float(centers.min())) < MAX_FLOAT32_MAGNITUDE:
        return None
    quantized = quantize_centers(centers, tile_layout, centers_per_block=1)
    quantized.score_terms[:, BIAS] -= 2 * quantized.bias_errors  # twice, to cover the rounding of this subtraction
    return quantized
