"""Uniform grid search in at most four dimensions. Each cell lists the centers that can be nearest to a point in it.

The lists are built by the dominance test of the filtering algorithm (Kanungo et al., 2002).

Memory layout: see `Grid`.

Error bound: a center is dropped from a list only if it is dominated by a relative margin of 1e-6, and distances to
the listed centers are computed in float64.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.accelerated_index import AcceleratedIndex
from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec, SearchResult
from lakm_scale.kernels.assignment.tiles.layout import TileLayout, make_tile_layout
from lakm_scale.kernels.jit.compiler import disable_refcounting, inlined_kernel, kernel
from lakm_scale.kernels.jit.intrinsics import fast_max, fast_min, to_float64

MAX_GRID_FEATURES = 4
_MAX_CANDIDATES = 2**21  # in all lists together; bounds their memory
_UNROLL = 3  # lists are padded to a multiple of this, so that most take one loop iteration
_BOX_QUANTILES = (0.002, 0.998)  # outliers would make the cells large
_BOX_MARGIN = 0.15  # of each side, for rows beyond the sample
_MIN_BOX_MARGIN = 1e-3  # of the longest side, so that no side has length zero
_DOMINANCE_RTOL = 1e-6  # far above the float64 rounding of distances and of cell indices
_MAX_CELL_INDEX = 1e6  # keeps the conversion to an integer defined for rows outside the grid
_MAX_LIST_LENGTH_DIVISOR = 10  # the dense index is faster than a list of more than a tenth of the centers


class Grid(NamedTuple):
    """Candidate lists in compressed sparse row (CSR) form. Unused axes have one cell and coordinate zero."""

    lower_corner: np.ndarray  # (4,) float64
    cells_per_unit: np.ndarray  # (4,) float64: the reciprocal of a cell's side lengths
    cell_counts: np.ndarray  # (4,) int64: cells along each axis
    padded_centers: np.ndarray  # (n_centers, 4) float64
    offsets: np.ndarray  # (n_cells + 2,) int64, row-major; the last list is empty, for rows outside the grid
    candidates: np.ndarray  # int32 center indices, ascending within each list


class GridIndex(AcceleratedIndex):
    """Computes float64 distances to the centers that a row's cell lists.

    The dense index takes the rows outside `box`, the (2, n_features) corners of the grid, and those in crowded cells.
    The grid has up to `2**n_halvings` cells.
    """

    def __init__(self, centers: np.ndarray, tile_layout: TileLayout, box: np.ndarray, n_halvings: int) -> None:
        super().__init__(centers, tile_layout)
        self.grid = make_grid(centers, box, n_halvings)

    @classmethod
    def needs_sample(cls, spec: IndexSpec) -> bool:
        n_centers, n_features = spec.centers.shape
        model = spec.cost_model
        if spec.batch_rows and spec.batch_rows * n_centers < model.grid_min_batch_pairs:
            return False
        return (
            n_features <= MAX_GRID_FEATURES
            and n_centers >= model.grid_min_centers
            and spec.n_rows >= model.grid_min_rows
        )

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        model = spec.cost_model
        if spec.sample is None or not cls.needs_sample(spec):
            return None
        box = _find_bounding_box(np.concatenate([spec.centers, spec.sample[: model.grid_sample_rows]]))
        if box is None:
            return None
        n_centers = len(spec.centers)
        n_pairs = (spec.batch_rows or spec.n_rows) * n_centers
        n_cells = min(
            model.grid_cells_per_center * n_centers, n_pairs // model.grid_pairs_per_cell, model.grid_max_cells
        )
        return partial(
            cls, tile_layout=make_tile_layout(spec.centers, spec.dtype), box=box, n_halvings=n_cells.bit_length() - 1
        )

    def _assign_rows(self, points: np.ndarray, out: SearchResult) -> None:
        unassigned_rows = np.empty(len(points) + 1, np.int64)
        unassigned_rows = unassigned_rows[
            : _assign_by_cell(points, self.grid, out.labels, out.approximate_distances, unassigned_rows)
        ]
        if len(unassigned_rows):
            result = self.dense.search(points.take(unassigned_rows, axis=0))
            out.labels[unassigned_rows] = result.labels
            out.approximate_distances[unassigned_rows] = result.approximate_distances


def _find_bounding_box(points: np.ndarray) -> np.ndarray | None:
    """The (2, n_features) corners of a padded box around all but the outermost `points`; None if it is degenerate."""
    low, high = np.quantile(points, _BOX_QUANTILES, axis=0)
    longest_side = (high - low).max()
    if not 1e-100 < longest_side <= np.abs(points).max() * 2 < 1e100:
        return None
    margin = _BOX_MARGIN * (high - low) + _MIN_BOX_MARGIN * longest_side
    return np.stack([low - margin, high + margin])


def make_grid(centers: np.ndarray, box: np.ndarray, n_halvings: int) -> Grid:
    """Halve the cells of the (2, n_features) `box` along their longest side, up to `n_halvings` times.

    Each half filters its parent's candidate list. `centers` is (n_centers, n_features) float64.
    """
    n_centers, n_features = centers.shape
    padded_centers = np.zeros((n_centers, MAX_GRID_FEATURES))
    lower_corner = np.zeros(MAX_GRID_FEATURES)
    cell_sides = np.zeros(MAX_GRID_FEATURES)
    cell_counts = np.ones(MAX_GRID_FEATURES, np.int64)
    padded_centers[:, :n_features] = centers
    lower_corner[:n_features] = box[0]
    cell_sides[:n_features] = box[1] - box[0]
    offsets = np.array([0, n_centers + -n_centers % _UNROLL])
    candidates = np.arange(n_centers + -n_centers % _UNROLL, dtype=np.int32).clip(max=n_centers - 1)
    for _ in range(n_halvings):
        if len(candidates) > _MAX_CANDIDATES:  # many centers coincide, so smaller cells cannot separate them
            break
        axis = int(cell_sides.argmax())
        cell_sides[axis] = cell_sides[axis] / 2
        cell_counts[axis] = cell_counts[axis] * 2
        new_offsets = np.zeros(2 * len(offsets) - 1, np.int64)
        new_candidates = np.empty(2 * len(candidates), np.int32)
        _halve_cells(
            padded_centers - lower_corner,
            cell_sides,
            cell_counts,
            axis,
            offsets,
            candidates,
            new_offsets,
            new_candidates,
            np.empty(MAX_GRID_FEATURES),
        )
        offsets = new_offsets
        candidates = new_candidates[: new_offsets[-1]]
    cells_per_unit = np.divide(1, cell_sides, out=np.zeros(MAX_GRID_FEATURES), where=cell_sides > 0)
    return Grid(
        lower_corner, cells_per_unit, cell_counts, padded_centers, np.append(offsets, len(candidates)), candidates
    )


@disable_refcounting
@kernel
def _halve_cells(
    centers: np.ndarray,
    cell_sides: np.ndarray,
    cell_counts: np.ndarray,
    axis: int,
    offsets: np.ndarray,
    candidates: np.ndarray,
    new_offsets: np.ndarray,
    new_candidates: np.ndarray,
    midpoint: np.ndarray,
) -> None:
    """Write each new cell's list: its parent's, without the centers that are dominated everywhere in the cell.

    The dominating center is the one nearest the cell's midpoint. `centers` are relative to the grid's lower corner,
    `cell_sides` and `cell_counts` describe the grid after halving `axis`, and `midpoint` is a scratch buffer.
    """
    n_written = 0
    for cell in range(len(new_offsets) - 1):
        remaining_index = cell
        parent = 0
        parent_stride = 1
        for feature in range(MAX_GRID_FEATURES - 1, -1, -1):
            axis_index = remaining_index % cell_counts[feature]
            is_split_axis = np.int64(feature == axis)
            midpoint[feature] = (axis_index + 0.5) * cell_sides[feature]
            remaining_index = remaining_index // cell_counts[feature]
            parent = parent + (axis_index >> is_split_axis) * parent_stride
            parent_stride = parent_stride * (cell_counts[feature] >> is_split_axis)
        nearest_center = 0
        min_distance = np.inf
        for index in range(offsets[parent], offsets[parent + 1]):
            distance = _compute_squared_distance(
                midpoint[0], midpoint[1], midpoint[2], midpoint[3], centers, candidates[index]
            )
            if distance < min_distance:
                nearest_center = candidates[index]
                min_distance = distance
        for index in range(offsets[parent], offsets[parent + 1]):
            max_variation = 0.0  # bounds how much the difference of the two squared distances varies in the cell
            for feature in range(MAX_GRID_FEATURES):
                max_variation += cell_sides[feature] * (
                    abs(centers[candidates[index], feature] - centers[nearest_center, feature])
                    + _DOMINANCE_RTOL * cell_sides[feature]
                )
            distance = _compute_squared_distance(
                midpoint[0], midpoint[1], midpoint[2], midpoint[3], centers, candidates[index]
            )
            new_candidates[n_written] = candidates[index]
            is_padding = index > offsets[parent] and candidates[index] == candidates[index - 1]
            n_written += (
                not is_padding
                and distance - min_distance <= _DOMINANCE_RTOL * distance + (1 + _DOMINANCE_RTOL) * max_variation
            )
        while n_written % _UNROLL:
            new_candidates[n_written] = new_candidates[n_written - 1]
            n_written = n_written + 1
        new_offsets[cell + 1] = n_written


@disable_refcounting
@inlined_kernel
def _compute_squared_distance(x0: float, x1: float, x2: float, x3: float, centers: np.ndarray, center: int) -> float:
    index = np.uint32(center)
    return float(
        ((x0 - centers[index, 0]) ** 2 + (x1 - centers[index, 1]) ** 2)
        + ((x2 - centers[index, 2]) ** 2 + (x3 - centers[index, 3]) ** 2)
    )


@disable_refcounting
@kernel
def _assign_by_cell(
    points: np.ndarray, grid: Grid, labels: np.ndarray, approximate_distances: np.ndarray, unassigned_rows: np.ndarray
) -> int:
    """Assign the rows whose cell has a short list. Writes the others to `unassigned_rows`, and returns their number."""
    lower_corner = grid.lower_corner
    cells_per_unit = grid.cells_per_unit
    cell_counts = grid.cell_counts
    centers = grid.padded_centers
    offsets = grid.offsets
    candidates = grid.candidates
    n_features = points.shape[1]
    max_list_length = 2 * _UNROLL + len(centers) // _MAX_LIST_LENGTH_DIVISOR
    n_unassigned = 0
    for row in range(len(points)):  # a separate loop, so that the CPU can load the lists of later rows early
        cell = 0
        is_inside = True
        for feature in range(n_features):
            position = (to_float64(points[row, feature]) - lower_corner[feature]) * cells_per_unit[feature]
            is_inside &= (position >= 0) & (position < cell_counts[feature])
            cell = cell * cell_counts[feature] + np.int64(fast_min(fast_max(position, 0.0), _MAX_CELL_INDEX))
        labels[row] = cell if is_inside else len(offsets) - 2
    for row in range(len(points)):
        start = offsets[np.uint32(labels[row])]
        stop = offsets[np.uint32(labels[row] + 1)]
        if not 0 < stop - start <= max_list_length:
            unassigned_rows[n_unassigned] = row
            n_unassigned = n_unassigned + 1
            continue
        x0 = to_float64(points[row, 0])
        x1 = to_float64(points[row, 1]) if n_features > 1 else 0.0
        x2 = to_float64(points[row, 2]) if n_features > 2 else 0.0
        x3 = to_float64(points[row, 3]) if n_features > 3 else 0.0
        best_index = np.uint64(start)
        min_distance = np.inf
        while start < stop:
            for i in range(_UNROLL):
                index = np.uint64(start + i)
                distance = _compute_squared_distance(x0, x1, x2, x3, centers, candidates[index])
                best_index = max(best_index, index * np.uint64(distance < min_distance))
                min_distance = fast_min(distance, min_distance)
            start += _UNROLL
        labels[row] = candidates[best_index]
        approximate_distances[row] = min_distance
    return n_unassigned
