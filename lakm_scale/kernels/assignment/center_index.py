"""The interface of nearest-center search.

A `PackedIndex` is one exact search strategy. It stores the centers in a layout that depends on the instruction set,
so it is valid only in the process that built it. Callers get a `PortableIndex`, which pickles as an `IndexSpec`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.groups import NearestCenters
from lakm_scale.kernels.assignment.cost_model import KernelCostModel


class SearchResult(NamedTuple):
    """The result of a search. Each array has one entry per row."""

    labels: np.ndarray  # int32: in an exact search, the float64 arg-min, the lowest center on ties
    # float32: approximate squared distances, or upper bounds; undefined under the Manhattan metric
    approximate_distances: np.ndarray
    runner_up_labels: np.ndarray  # (n_rows, n_centers - 1) int32: the next nearest centers, in order

    @classmethod
    def from_nearest(cls, nearest: NearestCenters) -> SearchResult:
        labels = np.maximum(nearest.labels, 0)  # a row with NaN has no center, but labels must be valid indices
        with np.errstate(over="ignore"):
            return cls(labels[:, 0].copy(), nearest.distances[:, 0].astype(np.float32), labels[:, 1:])

    @property
    def second_labels(self) -> np.ndarray:
        """The second nearest center of each row, if `n_centers` was at least 2."""
        return np.ascontiguousarray(self.runner_up_labels[:, 0])


class IndexSpec(NamedTuple):
    """All that is needed to choose and build an index. No field depends on the CPU."""

    centers: np.ndarray  # (n_centers, n_features) float64, C-contiguous and read-only
    dtype: np.dtype  # of the rows to search
    is_manhattan: bool  # otherwise the distance is Euclidean
    n_rows: int  # expected rows to search, over which the build time is amortized
    batch_rows: int | None  # rows searched between updates of the centers, in mini-batch training
    sample: np.ndarray | None  # (n_sampled, n_features) typical rows; they affect speed, never labels
    cost_model: KernelCostModel


class CenterIndex(ABC):
    """Finds the nearest centers of each row. Several threads may search one index at once."""

    centers: np.ndarray  # (n_clusters, n_features) float64

    @property
    def detects_nonfinite(self) -> bool:
        """Whether, in this process, a row with NaN or infinity gets a non-finite approximate distance."""
        return False

    @abstractmethod
    def find_nearest(self, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None) -> NearestCenters:
        """Find the nearest centers of each row, and their float64 squared Euclidean or Manhattan distances.

        Parameters
        ----------
        points : (n_samples, n_features) array
            C-contiguous, of the dtype that the index was built for. The result of a non-finite row is undefined.
        n_centers : int
            The centers to find for each row. Those past `n_clusters` are undefined.
        seeds : (n_samples,) integer array, optional
            A guess of each row's nearest center. Other values than center indices mean no guess.
        """

    def search(self, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None) -> SearchResult:
        """`find_nearest` without exact distances, which take longer than the search if there are few centers."""
        return SearchResult.from_nearest(self.find_nearest(points, n_centers, seeds))


type IndexBuilder = Callable[[np.ndarray], PackedIndex]  # takes centers like those of `IndexSpec`


class PackedIndex(ABC):
    """One search strategy. To add one, subclass this and list it in `index_selection.STRATEGIES`."""

    centers: np.ndarray  # (n_clusters, n_features) float64

    @property
    @abstractmethod
    def detects_nonfinite(self) -> bool:
        """See `CenterIndex.detects_nonfinite`."""

    @abstractmethod
    def search(self, points: np.ndarray, n_centers: int = 1) -> SearchResult:
        """`CenterIndex.search`, for `n_centers` of 1 or 2."""

    @classmethod
    def needs_sample(cls, spec: IndexSpec) -> bool:
        """Whether `plan` can use `spec.sample` on any CPU. Reading a sample costs a task."""
        return False

    @classmethod
    @abstractmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        """Tune this strategy for `spec` on this CPU, or return None if it does not apply or would be slower.

        The builder gives exact labels for any centers of the same shape, and is fast for those near `spec.centers`.
        """

    def __reduce__(self) -> Any:
        raise TypeError(f"{type(self).__name__} is packed for this process's CPU. Pickle a PortableIndex instead.")
