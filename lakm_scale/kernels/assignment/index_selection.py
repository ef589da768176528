"""Choose the search strategy, and build its index, in the process that searches."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.groups import NearestCenters
from lakm_scale.kernels.assignment.candidates.scan_index import ScanIndex, is_scan_faster
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.assignment.center_index import CenterIndex, IndexBuilder, IndexSpec, PackedIndex, SearchResult
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.kernels.assignment.dense_index import DenseIndex
from lakm_scale.kernels.assignment.grid_index import GridIndex
from lakm_scale.kernels.assignment.int8_index import Int8Index
from lakm_scale.kernels.assignment.manhattan_index import ManhattanIndex
from lakm_scale.kernels.assignment.pruned_index import PrunedIndex
from lakm_scale.kernels.assignment.small_k_index import SmallKIndex
from lakm_scale.kernels.distances.row_distances import compute_assigned_costs, compute_reproducible_distances
from lakm_scale.kernels.jit.compiler import as_kernel_input

# The first whose `plan` accepts a spec is used. The first accepts every Manhattan spec, and the last every other one.
STRATEGIES: tuple[type[PackedIndex], ...] = (
    ManhattanIndex,
    GridIndex,
    SmallKIndex,
    PrunedIndex,
    ScanIndex,
    Int8Index,
    DenseIndex,
)


class _Built(NamedTuple):
    builder: IndexBuilder
    packed: PackedIndex


class PortableIndex(CenterIndex):
    """An index that can be sent to a worker with any CPU: it pickles as its `spec`.

    The first search in a process chooses a strategy and packs the centers, and the result lives as long as this
    object. A worker unpickles a pass once, so it builds one index per pass and frees it with the pass.
    """

    def __init__(self, spec: IndexSpec) -> None:
        self.centers = _as_centers(spec.centers)
        self.spec = spec._replace(centers=self.centers)
        self._built: _Built | None = None
        self._searcher: CandidateSearcher | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> Any:
        return PortableIndex, (self.spec,)

    @property
    def packed(self) -> PackedIndex:
        """The index of the strategy chosen for this process's CPU."""
        return self._build_once().packed

    @property
    def detects_nonfinite(self) -> bool:
        return self.packed.detects_nonfinite

    def search(self, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None) -> SearchResult:
        if self._uses_searcher(n_centers):
            return super().search(points, n_centers, seeds)
        return self.packed.search(points, n_centers)

    def find_nearest(self, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None) -> NearestCenters:
        if self._uses_searcher(n_centers):
            return self._build_searcher_once().search_all(points, n_centers, seeds)
        result = self.packed.search(points, n_centers)
        labels = np.column_stack([result.labels, result.runner_up_labels])
        compute_costs = (
            partial(compute_assigned_costs, is_manhattan=True)
            if self.spec.is_manhattan
            else compute_reproducible_distances
        )
        costs = [compute_costs(points, self.centers, np.ascontiguousarray(column)) for column in labels.T]
        return NearestCenters(labels, np.column_stack(costs))

    def _uses_searcher(self, n_centers: int) -> bool:
        """Whether a `CandidateSearcher` finds `n_centers` centers, because the strategies cannot or are slower."""
        return n_centers > 2 or (n_centers == 2 and is_scan_faster(self.spec, n_centers))

    def _build_searcher_once(self) -> CandidateSearcher:
        with self._lock:
            if self._searcher is None:
                self._searcher = CandidateSearcher(self.centers, self.spec.dtype, self.spec.is_manhattan)
            return self._searcher

    def with_centers(self, centers: np.ndarray) -> PortableIndex:
        """An index of updated `centers` of the same shape, which reuses this one's strategy and tuning."""
        builder = self._build_once().builder
        updated = PortableIndex(self.spec._replace(centers=centers))
        updated._built = _Built(builder, builder(updated.centers))
        return updated

    def _build_once(self) -> _Built:
        with self._lock:
            if self._built is None:
                builder = next(filter(None, (strategy.plan(self.spec) for strategy in STRATEGIES)))
                self._built = _Built(builder, builder(self.centers))
            return self._built


def make_index(
    centers: np.ndarray,
    dtype: np.dtype,
    n_rows: int = 0,
    read_sample: Callable[[], np.ndarray] | None = None,
    *,
    batch_rows: int | None = None,
    is_manhattan: bool = False,
) -> PortableIndex:
    """Describe an index of `centers`. Nothing is packed until its first search.

    Parameters
    ----------
    centers : (n_centers, n_features) array
        Must not be modified while the index is in use.
    dtype : dtype
        Of the rows to search.
    n_rows : int
        The expected number of rows to search. 0 selects the strategy that is quickest to build.
    read_sample : callable, optional
        Returns (n_sampled, n_features) typical rows. Called only if a strategy can be tuned with them.
    batch_rows : int, optional
        The rows searched between calls of `with_centers`, in mini-batch training.
    is_manhattan : bool
        Whether the distance is Manhattan, not Euclidean.
    """
    spec = IndexSpec(centers, np.dtype(dtype), is_manhattan, n_rows, batch_rows, None, COST_MODEL)
    if read_sample is not None and not is_manhattan and any(strategy.needs_sample(spec) for strategy in STRATEGIES):
        spec = spec._replace(sample=read_sample())
    return PortableIndex(spec)


def _as_centers(centers: np.ndarray) -> np.ndarray:
    return as_kernel_input(np.ascontiguousarray(centers, np.float64))
