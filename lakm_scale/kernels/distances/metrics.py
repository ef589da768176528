"""Cost functions as values, for code that is generic over squared Euclidean, Euclidean and Manhattan distance."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.groups import NearestCenters
from lakm_scale.kernels.assignment.center_index import CenterIndex
from lakm_scale.kernels.assignment.index_selection import PortableIndex, make_index
from lakm_scale.kernels.distances import row_distances
from lakm_scale.kernels.distances.pairwise import compute_pairwise_distances


class Metric(NamedTuple):
    """A cost function. Its costs are computed in float64, without quantization."""

    name: str
    # (points, centers, labels) -> the (n_samples,) float64 cost of each row at its assigned center
    compute_costs: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
    # (points, centers) -> the (n_samples, n_centers) float64 costs; see `compute_pairwise_distances`
    compute_pairwise_costs: Callable[..., np.ndarray]

    def make_index(
        self,
        centers: np.ndarray,
        dtype: np.dtype,
        n_rows: int = 0,
        read_sample: Callable[[], np.ndarray] | None = None,
    ) -> PortableIndex:
        """Build an index of `centers` under this metric. See `index_selection.make_index` for the parameters."""
        return make_index(centers, dtype, n_rows, read_sample, is_manhattan=self.name == "manhattan")

    def find_nearest(
        self, index: CenterIndex, points: np.ndarray, n_centers: int = 1, seeds: np.ndarray | None = None
    ) -> NearestCenters:
        """`CenterIndex.find_nearest` of an index under this metric, with this metric's costs as the distances."""
        nearest = index.find_nearest(points, n_centers, seeds)
        if self.name == "euclidean":
            np.sqrt(nearest.distances, out=nearest.distances)
        return nearest


def narrow_centers(centers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast float64 `centers` to the rows' `dtype` if it has 8 bits and the cast is lossless; else return them as is.

    `Metric.compute_costs` is much faster with 8-bit centers.
    """
    if dtype.itemsize > 1:
        return centers
    byte_centers = centers.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    return byte_centers if (byte_centers == centers).all() else centers


def _compute_euclidean_costs(points: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    squared_distances = row_distances.compute_assigned_costs(points, centers, labels)
    return np.sqrt(squared_distances, out=squared_distances)


SQUARED_EUCLIDEAN = Metric("squared", row_distances.compute_assigned_costs, compute_pairwise_distances)
EUCLIDEAN = Metric("euclidean", _compute_euclidean_costs, partial(compute_pairwise_distances, take_sqrt=True))
MANHATTAN = Metric(
    "manhattan",
    partial(row_distances.compute_assigned_costs, is_manhattan=True),
    partial(compute_pairwise_distances, is_manhattan=True),
)
