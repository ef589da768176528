"""Coarse cells: a k-means clustering of the centers, as in an inverted file (IVF) index."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.candidates.groups import as_index_input, sort_by_key
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.assignment.cost_model import COST_MODEL
from lakm_scale.kernels.jit.compiler import as_kernel_input, kernel

type TaskMapper = Callable[[Callable[[Any], Any], list[Any]], Iterable[Any]]  # like `map`; may use threads

_TASK_ROWS = 2**12  # centers that one task assigns to cells


class Cells(NamedTuple):
    """A partition of the centers. No field depends on the CPU."""

    means: np.ndarray  # (n_cells, n_features) float64
    members: np.ndarray  # (n_clusters,) int32 center indices, cell after cell
    offsets: np.ndarray  # (n_cells + 1,) int64 into `members`; no cell is empty

    def get_cell_indices(self) -> np.ndarray:
        """The (n_clusters,) cell of each center."""
        cell_indices = np.empty_like(self.members)
        cell_indices[self.members] = np.repeat(np.arange(len(self.means)), np.diff(self.offsets))
        return cell_indices


def count_cells(n_clusters: int) -> int:
    """The number of cells that `build_cells` aims for."""
    return max(1, min(round(COST_MODEL.cells_per_root_center * n_clusters**0.5), n_clusters // 4))


def build_cells(centers: np.ndarray, map_tasks: TaskMapper = map) -> Cells:
    """Cluster the (n_clusters, n_features) float32 or float64 `centers`. The result depends on nothing else."""
    n_cells = count_cells(len(centers))
    n_sampled = min(len(centers), n_cells * COST_MODEL.cell_training_centers)
    sample = centers[np.random.default_rng(0).choice(len(centers), n_sampled, replace=False)]
    means = sample[:n_cells].astype(np.float64)
    for _ in range(COST_MODEL.cell_training_iterations):
        means = _update_cells(sample, means, map_tasks).means
    return _update_cells(centers, means, map_tasks)


def split_rows(n_rows: int, max_rows: int) -> list[slice]:
    """Consecutive slices of at most `max_rows` that cover `n_rows`."""
    return [slice(start, min(start + max_rows, n_rows)) for start in range(0, n_rows, max_rows)]


def _update_cells(centers: np.ndarray, means: np.ndarray, map_tasks: TaskMapper) -> Cells:
    """One Lloyd iteration, which drops empty cells."""
    searcher = CandidateSearcher(means, centers.dtype)
    labels = map_tasks(lambda rows: searcher.search_all(centers[rows]).labels, split_rows(len(centers), _TASK_ROWS))
    cell_indices = np.concatenate(list(labels)).ravel()
    members, offsets = sort_by_key(cell_indices, len(means))
    sums = np.zeros(means.shape)
    _sum_by_cell(as_kernel_input(centers), as_index_input(cell_indices, np.int32), sums)
    sizes = np.diff(offsets)
    return Cells(sums[sizes > 0] / sizes[sizes > 0, None], members.astype(np.int32), np.unique(offsets))


@kernel
def _sum_by_cell(centers: np.ndarray, cell_indices: np.ndarray, sums: np.ndarray) -> None:
    for center, cell in enumerate(cell_indices):
        for feature in range(centers.shape[1]):
            sums[cell, feature] += centers[center, feature]
