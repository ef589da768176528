"""Base classes of the strategies that are faster than `DenseIndex` on some inputs and fall back to it for the rest."""

from abc import abstractmethod
from typing import Any

import numpy as np

from lakm_scale.kernels.assignment.center_index import PackedIndex, SearchResult
from lakm_scale.kernels.assignment.dense_index import DenseIndex, allocate_results
from lakm_scale.kernels.assignment.tiles.layout import MAX_FLOAT32_MAGNITUDE, MIN_FLOAT32_MAGNITUDE, TileLayout
from lakm_scale.kernels.jit.compiler import allocate_aligned, as_kernel_input


class AcceleratedIndex(PackedIndex):
    """A Euclidean strategy for the nearest center alone. Second nearest centers come from the dense index."""

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout) -> None:
        self.centers = centers
        self.tile_layout = tile_layout
        self.dense = DenseIndex(centers, tile_layout)

    @property
    def detects_nonfinite(self) -> bool:
        return self.dense.detects_nonfinite

    def search(self, points: np.ndarray, n_centers: int = 1) -> SearchResult:
        if n_centers > 1:
            return self.dense.search(points, n_centers)
        n_rows = len(points)
        out = allocate_results(n_rows, n_centers)
        self._assign_rows(as_kernel_input(points), out)
        return SearchResult(out.labels[:n_rows], out.approximate_distances[:n_rows], out.runner_up_labels[:n_rows])

    @abstractmethod
    def _assign_rows(self, points: np.ndarray, out: SearchResult) -> None:
        """Write every row's label and approximate distance to `out`, which comes from `allocate_results`."""


class Float32Index(AcceleratedIndex):
    """A strategy that computes distances to candidate centers in float32."""

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout, shifted: np.ndarray) -> None:
        super().__init__(centers, tile_layout)
        self.shifted_centers = shifted  # (n_centers, padded width) float32: the centers minus the origin

    @classmethod
    def build(cls, centers: np.ndarray, tile_layout: TileLayout, **tuning: Any) -> PackedIndex:
        """This strategy's index, or a dense one if squared distances would overflow or underflow float32."""
        n_centers, n_features = centers.shape
        shifted = allocate_aligned((n_centers, len(tile_layout.origin)), np.float32)
        with np.errstate(over="ignore"):
            np.subtract(centers, tile_layout.origin[:n_features], out=shifted[:, :n_features])
        if not MIN_FLOAT32_MAGNITUDE < max(shifted.max(), -shifted.min()) < MAX_FLOAT32_MAGNITUDE:
            return DenseIndex(centers, tile_layout)
        return cls(centers, tile_layout, shifted, **tuning)
