"""The shared stages of the methods that estimate each coordinate of a center independently."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np

from lakm_scale.algorithms.common.model_selection import select_best_alpha
from lakm_scale.algorithms.method import CenterEstimate
from lakm_scale.algorithms.problem import FitProblem
from lakm_scale.dataset.columnar.column_tasks import ColumnBatch, estimate_column_resources, map_columns
from lakm_scale.dataset.columnar.layout import SplitFunction
from lakm_scale.execution.resources import ResourceEstimate
from lakm_scale.io.memory_map import FileArray
from lakm_scale.kernels.statistics.buckets import estimate_bucket_bytes
from lakm_scale.kernels.statistics.columns import N_BYTE_VALUES


def fit_per_dimension(
    problem: FitProblem,
    name: str,
    alphas: np.ndarray,
    compute_coordinates: Callable[[ColumnBatch], np.ndarray],
    split_function: SplitFunction | None = None,
    column_bytes: int | np.ndarray = 0,
) -> CenterEstimate:
    """Compute centers for each alpha from all rows, and return those of the lowest cost on the sample.

    Parameters
    ----------
    name : str
        The method's name, for the report.
    alphas : float64 array of shape (n_alphas,)
    compute_coordinates : callable (batch)
        Returns an array of shape (n_alphas, n_columns). A column is one feature of one predicted cluster.
    split_function : SplitFunction, optional
        Selects the rows of `batch.second_half`.
    column_bytes : int or array of shape (n_groups,)
        The working memory of `compute_coordinates` for one column.
    """
    with problem.context.profile_phase(name):
        centers = map_columns(
            problem.context, problem.dataset, compute_coordinates, len(alphas), split_function, column_bytes
        )

    def get_centers(index: int) -> np.ndarray:
        return centers[index : index + 1][0]  # a `FileArray` accepts only slices

    best_index = select_best_alpha(problem, name, alphas, get_centers)
    return CenterEstimate(np.array(get_centers(best_index)), float(alphas[best_index]))


def estimate_per_dimension_stages(
    problem: FitProblem, n_alphas: int, is_split: bool = False, column_bytes: int | np.ndarray = 0
) -> Iterable[ResourceEstimate]:
    """Estimate the stages of `fit_per_dimension`. `is_split` is whether it has a `split_function`."""
    return estimate_column_resources(problem.context, problem.dataset, n_alphas, is_split, column_bytes)


def estimate_column_bucket_bytes(problem: FitProblem, resolution: int) -> np.ndarray:
    """Return the (n_groups,) bytes of the buckets of one column of each predicted cluster."""
    column_sizes = problem.dataset.group_counts[:-1]
    if problem.dataset.dtype.itemsize == 1:  # such a column stores each distinct value once
        column_sizes = column_sizes.clip(max=N_BYTE_VALUES)
    return estimate_bucket_bytes(column_sizes, resolution)


class GroupedSample(NamedTuple):
    """Rows of the sample, sorted by predicted cluster and stored where tasks can read them."""

    points: np.ndarray | FileArray  # (n_rows, n_features)
    sampling_weights: np.ndarray | FileArray  # (n_rows,)
    bounds: np.ndarray  # (n_groups + 1,) the first row of each predicted cluster, then n_rows

    @classmethod
    def from_sample_rows(cls, problem: FitProblem, row_indices: np.ndarray) -> Self:
        """Copy the rows `row_indices` of `problem.sample`, which must be sorted by predicted cluster."""
        sample = problem.sample
        context = problem.context
        points = sample.points[row_indices]
        weights = sample.sampling_weights[row_indices]
        bounds = np.searchsorted(sample.groups[row_indices], np.arange(sample.n_groups + 1))
        if not context.executor.shares_memory and len(row_indices):
            return cls(context.scratch.spill_array(points), context.scratch.spill_array(weights), bounds)
        context.memory.retain(points.nbytes)
        return cls(points, weights, bounds)

    def slice_for_batch(self, batch: ColumnBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the points, weights and bounds of the clusters and features of `batch`, in its float dtype."""
        bounds = self.bounds[batch.groups.start : batch.groups.stop + 1]
        rows = slice(bounds[0], bounds[-1])
        points = self.points[rows][:, batch.dims].astype(batch.columns.values.dtype, order="C")
        return points, self.sampling_weights[rows], bounds - bounds[0]

    def fill_missing_pivots(self, batch: ColumnBatch, pivots: np.ndarray) -> np.ndarray:
        """Replace the (..., n_columns) `pivots` of each cluster without sampled rows by the column's mean."""
        is_missing = batch.broadcast_to_columns(np.diff(self.bounds)) == 0
        if not is_missing.any():
            return pivots
        means, _ = batch.columns.compute_interval_means(-np.inf, np.inf)
        return np.where(is_missing, means[0], pivots)
