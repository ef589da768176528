"""The nearest centers of each center, in time proportional to `n_clusters ** 1.5` for many centers."""

import numpy as np

from lakm_scale.kernels.assignment.candidates.cells import TaskMapper, build_cells, count_cells, split_rows
from lakm_scale.kernels.assignment.candidates.groups import NearestCenters, allocate_nearest, group_by_list
from lakm_scale.kernels.assignment.candidates.searcher import CandidateSearcher
from lakm_scale.kernels.assignment.cost_model import COST_MODEL

_MAX_PROBED_FRACTION = 0.25  # of the cells; beyond it, building and ranking them saves too little
_EXACT_TASK_ROWS = 2**9


def find_center_neighbors(centers: np.ndarray, n_neighbors: int, map_tasks: TaskMapper = map) -> NearestCenters:
    """Find the nearest centers of each center: exactly for few centers, and otherwise among those of nearby cells.

    Parameters
    ----------
    centers : (n_clusters, n_features) float32 or float64 array
    n_neighbors : int
        Including the center itself.
    map_tasks : callable (function, items), default `map`
        Runs tasks in this process, and returns their results in order. It does not affect the result.

    Returns
    -------
    The (n_clusters, min(n_neighbors, n_clusters)) indices and squared distances, the same on every CPU.
    """
    searcher = CandidateSearcher(centers, centers.dtype)
    centers = searcher.centers
    n_clusters = len(centers)
    n_neighbors = min(n_neighbors, n_clusters)
    neighbors = allocate_nearest(n_clusters, n_neighbors)
    n_cells = count_cells(n_clusters)
    n_candidates = n_neighbors * COST_MODEL.neighbor_candidates_per_result
    n_probes = max(-(-n_candidates * n_cells // n_clusters), COST_MODEL.neighbor_min_cells)
    if n_probes <= _MAX_PROBED_FRACTION * n_cells:
        cells = build_cells(centers, map_tasks)
        cell_searcher = CandidateSearcher(cells.means, centers.dtype)

        def probe_cells(positions: slice) -> None:
            rows = cells.members[positions]  # in cell order, so that the rows of a task probe the same cells
            probes = cell_searcher.search_all(centers[rows], n_probes).labels
            for ranks in (probes[:, :2], probes[:, 2:]):  # the nearest cells give tight thresholds for the others
                groups = group_by_list(ranks, cells.members, cells.offsets, rows)
                searcher.update_nearest(centers, groups, neighbors)

        list(map_tasks(probe_cells, split_rows(n_clusters, COST_MODEL.neighbor_task_rows)))
    incomplete_rows = np.flatnonzero(neighbors.labels[:, -1] < 0)

    def scan_all(positions: slice) -> None:
        searcher.update_from_all(centers, incomplete_rows[positions], neighbors)

    list(map_tasks(scan_all, split_rows(len(incomplete_rows), _EXACT_TASK_ROWS)))
    return neighbors
