"""Exhaustive search for many centers, a chunk at a time, with no copy of the centers but their int8 values."""

from functools import partial

import numpy as np

from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec, PackedIndex, SearchResult
from lakm_scale.kernels.jit.instruction_set import ISA


class ScanIndex(PackedIndex):
    """Scans all centers with a `CandidateSearcher`. Its working memory does not grow with their number."""

    def __init__(self, centers: np.ndarray, dtype: np.dtype) -> None:
        self.centers = centers
        self._searcher = CandidateSearcher(centers, dtype)

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        return partial(cls, dtype=spec.dtype) if is_scan_faster(spec, 1) else None

    @property
    def detects_nonfinite(self) -> bool:
        return False

    def search(self, points: np.ndarray, n_centers: int = 1) -> SearchResult:
        return SearchResult.from_nearest(self._searcher.search_all(points, n_centers))


def is_scan_faster(spec: IndexSpec, n_centers: int) -> bool:
    """Whether a `CandidateSearcher` finds the `n_centers` (1 or 2) nearest faster than the int8 or dense index."""
    n_clusters, n_features = spec.centers.shape
    model = spec.cost_model
    if spec.is_manhattan or not ISA.int8_dot_instruction or n_features < model.scan_min_features:
        return False
    if spec.centers.size >= model.scan_min_center_values:
        return True
    is_amortized = spec.n_rows * spec.centers.size >= model.int8_min_products
    return n_centers > 1 and is_amortized and n_clusters >= model.scan_min_centers_for_second
