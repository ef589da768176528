"""Pairwise distances between all rows and all centers, by a register-blocked matrix product in float64.

Squared distances use the expansion `|x|**2 + |c|**2 - 2 x.c`, after subtracting an origin that lies among the centers.
Manhattan distances are summed directly.

Memory layout: a batch of rows and all centers are copied to aligned float64 arrays, zero-padded to complete vectors and
tiles. The output is (n_samples, n_centers).

Error bound: where cancellation would lose more than 10 bits, the cost is recomputed from the differences. The relative
error is therefore at most about `n_features * 2**-43`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.assignment.tiles.layout import select_origin
from lakm_scale.kernels.distances.row_distances import compute_reproducible_cost
from lakm_scale.kernels.jit.compiler import (
    allocate_aligned,
    as_kernel_input,
    disable_refcounting,
    kernel,
    reassociating_kernel,
)
from lakm_scale.kernels.jit.instruction_set import ISA
from lakm_scale.kernels.jit.intrinsics import F64, I64, get_address, to_float64
from lakm_scale.kernels.jit.ir_building import make_variable
from lakm_scale.kernels.jit.vector_ir import VectorEmitter, make_intrinsic

_LANES = ISA.lanes // 2  # float64 values in one vector
# The accumulators of this many rows and centers fit in vector registers.
_TILE_ROWS = 3
_TILE_CENTERS = 4
_CACHED_VALUES = 2**12  # row values in one batch, which stays in cache while all centers are read
_MIN_TILES_PER_BATCH = 4
_MAX_TILES_PER_BATCH = 12
_CANCELLATION_THRESHOLD = 2.0**-10  # a cost below this fraction of the summed squared norms has lost three digits
_FLOAT64_BYTES = 8
_NO_ROW_INDICES = as_kernel_input(np.empty(0, np.uint32))  # as `rows`: write row `i` to `out[i]`


def compute_pairwise_distances(
    points: np.ndarray, centers: np.ndarray, is_manhattan: bool | None = None, take_sqrt: bool = False
) -> np.ndarray:
    """Return the (n_samples, n_centers) float64 costs of `points` at `centers`. See `PairwiseDistances`."""
    out = np.empty((len(points), len(centers)))
    PairwiseDistances(centers, is_manhattan, take_sqrt).write(points, out)
    return out


class PairwiseDistances:
    """Computes the costs of rows at all `centers`. It owns scratch buffers, so each thread needs its own instance.

    Parameters
    ----------
    centers : (n_clusters, n_features) float64 array
    is_manhattan : True or None
        True selects Manhattan distance, None squared Euclidean distance.
    take_sqrt : bool
        Whether to take the square root of squared distances.
    factor : float
        Multiplies every result.
    """

    def __init__(
        self, centers: np.ndarray, is_manhattan: bool | None = None, take_sqrt: bool = False, factor: float = 1.0
    ) -> None:
        n_centers, n_features = centers.shape
        centers = as_kernel_input(np.ascontiguousarray(centers, np.float64))
        width = n_features + -n_features % _LANES
        cached_tile_count = _CACHED_VALUES // (n_features * _TILE_ROWS)
        n_rows = _TILE_ROWS * min(max(cached_tile_count, _MIN_TILES_PER_BATCH), _MAX_TILES_PER_BATCH)
        padded_center_count = n_centers + -n_centers % _TILE_CENTERS
        shifted_centers = allocate_aligned((padded_center_count, width), np.float64)
        norms = np.zeros(padded_center_count)
        origin = np.zeros(n_features) if is_manhattan else select_origin(centers, centers.dtype)
        _shift_rows(centers, origin, shifted_centers, norms)
        self._centers = centers
        self._origin = origin
        self._shifted_centers = shifted_centers
        self._center_norms = norms
        self._is_manhattan = is_manhattan
        self._take_sqrt = take_sqrt
        self._factor = factor
        self._shifted_rows = allocate_aligned((n_rows, width), np.float64)
        self._row_norms = np.zeros(n_rows)
        self._tile_costs = np.empty((n_rows, _TILE_CENTERS))

    def get_cost_converter(self) -> Callable[[np.ndarray], np.ndarray]:
        """A picklable function from squared Euclidean or Manhattan distances to the values that `write` gives."""
        return partial(_convert_costs, self._take_sqrt, self._factor)

    def write(self, points: np.ndarray, out: np.ndarray, rows: np.ndarray = _NO_ROW_INDICES) -> None:
        """Write the costs of `points` to `out`.

        Parameters
        ----------
        points : (n_samples, n_features) array
            C-contiguous rows.
        out : (n_output_rows, n_centers) float array
        rows : (n_samples,) uint32 array, optional
            The row of `out` for each point. By default, the first `n_samples` rows.
        """
        _write_costs(
            as_kernel_input(points),
            self._centers,
            self._origin,
            self._shifted_centers,
            self._center_norms,
            self._is_manhattan,
            self._take_sqrt,
            self._factor,
            self._shifted_rows,
            self._row_norms,
            self._tile_costs,
            as_kernel_input(rows),
            out,
        )


def _convert_costs(take_sqrt: bool, factor: float, costs: np.ndarray) -> np.ndarray:
    return factor * (np.sqrt(costs) if take_sqrt else costs)


class PairwiseEmitter(VectorEmitter):
    """Emits code that writes the costs of padded float64 rows at `_TILE_CENTERS` centers. Arrays are addresses."""

    def emit_squared_costs(
        self,
        rows: Any,
        row_count: Any,
        centers: Any,
        width: Any,
        out: Any,
        norms: Any,
        center_norms: Any,
        take_sqrt: Any,
    ) -> None:
        """Emit squared distances from dot products and squared norms. A cost with too much cancellation is NaN."""
        builder = self.builder

        def accumulate(total: Any, value: Any, center: Any) -> Any:
            return self._call_intrinsic(f"llvm.fmuladd.v{total.type.count}f64", total.type, [value, center, total])

        for row, dot_products in self._emit_tile_sums(rows, row_count, centers, width, accumulate):
            norm_sums = builder.fadd(
                self._splat(self._load(norms, F64, row), _TILE_CENTERS),
                self._load(center_norms, dot_products.type, I64(0)),
            )
            costs = builder.fsub(norm_sums, builder.fadd(dot_products, dot_products))
            costs = builder.select(
                builder.fcmp_ordered(">", costs, builder.fmul(norm_sums, dot_products.type(_CANCELLATION_THRESHOLD))),
                costs,
                dot_products.type(np.nan),
            )
            self._store(costs, out, row)
            with builder.if_then(builder.icmp_signed("!=", take_sqrt, I64(0))):
                self._store(
                    self._call_intrinsic(f"llvm.sqrt.v{_TILE_CENTERS}f64", dot_products.type, [costs]), out, row
                )

    def emit_manhattan_costs(self, rows: Any, row_count: Any, centers: Any, width: Any, out: Any) -> None:
        def accumulate(total: Any, value: Any, center: Any) -> Any:
            difference = self.builder.fsub(value, center)
            return self.builder.fadd(
                total, self._call_intrinsic(f"llvm.fabs.v{total.type.count}f64", total.type, [difference])
            )

        for row, costs in self._emit_tile_sums(rows, row_count, centers, width, accumulate):
            self._store(costs, out, row)

    def _emit_tile_sums(
        self, rows: Any, row_count: Any, centers: Any, width: Any, accumulate: Callable[..., Any]
    ) -> Iterator[tuple[Any, Any]]:
        """Emit a loop over the rows; inside it, yield each row's index and its vector of one sum per center."""
        builder = self.builder
        lanes = self.isa.lanes // 2
        vector_type = ir.VectorType(F64, lanes)
        n_vectors = builder.udiv(width, I64(lanes))
        with self._loop_without_unrolling(
            builder.udiv(builder.add(row_count, I64(_TILE_ROWS - 1)), I64(_TILE_ROWS))
        ) as tile_index:
            row_indices = [builder.add(builder.mul(tile_index, I64(_TILE_ROWS)), I64(i)) for i in range(_TILE_ROWS)]
            sums = [[make_variable(builder, vector_type(0.0)) for _ in range(_TILE_CENTERS)] for _ in row_indices]
            with self._loop_without_unrolling(n_vectors) as vector_index:
                values = [
                    self._load(rows, vector_type, builder.add(builder.mul(row, n_vectors), vector_index))
                    for row in row_indices
                ]
                for c in range(_TILE_CENTERS):
                    center = self._load(centers, vector_type, builder.add(builder.mul(I64(c), n_vectors), vector_index))
                    for value, accumulators in zip(values, sums, strict=True):
                        builder.store(accumulate(builder.load(accumulators[c]), value, center), accumulators[c])
            for row, accumulators in zip(row_indices, sums, strict=True):
                pairs = self._concatenate(
                    [self._reduce_lanes(builder.load(accumulator), builder.fadd, 2) for accumulator in accumulators]
                )
                yield row, builder.fadd(*(self._shuffle(pairs, pairs, range(i, 2 * _TILE_CENTERS, 2)) for i in (0, 1)))


_compute_squared_tile = make_intrinsic(PairwiseEmitter.emit_squared_costs, PairwiseEmitter)
_compute_manhattan_tile = make_intrinsic(PairwiseEmitter.emit_manhattan_costs, PairwiseEmitter)


@disable_refcounting
@kernel
def _write_costs(
    points: np.ndarray,
    centers: np.ndarray,
    origin: np.ndarray,
    shifted_centers: np.ndarray,
    center_norms: np.ndarray,
    is_manhattan: bool | None,
    take_sqrt: bool,
    factor: float,
    shifted_rows: np.ndarray,
    norms: np.ndarray,
    costs: np.ndarray,
    rows: np.ndarray,
    out: np.ndarray,
) -> None:
    n_centers = len(centers)
    width = shifted_centers.shape[1]
    for start in range(0, len(points), len(shifted_rows)):
        row_count = min(len(shifted_rows), len(points) - start)
        _shift_rows(points[start : start + row_count], origin, shifted_rows, norms)
        for first_center in range(0, n_centers, _TILE_CENTERS):
            arguments = (
                get_address(shifted_rows),
                row_count,
                get_address(shifted_centers) + _FLOAT64_BYTES * width * first_center,
                width,
                get_address(costs),
            )
            if is_manhattan is None:
                _compute_squared_tile(
                    shifted_rows,
                    (
                        *arguments,
                        get_address(norms),
                        get_address(center_norms) + _FLOAT64_BYTES * first_center,
                        np.int64(take_sqrt),
                    ),
                )
            else:
                _compute_manhattan_tile(shifted_rows, arguments)
            for i in range(row_count):
                row = np.uint64(rows[np.uint64(start + i)] if len(rows) else start + i)
                for j in range(_TILE_CENTERS):
                    if first_center + j < n_centers:
                        cost = costs[i, j]
                        if np.isnan(cost):
                            cost = compute_reproducible_cost(points, start + i, centers, first_center + j, is_manhattan)
                            cost = np.sqrt(cost) if take_sqrt else cost
                        out[row, np.uint64(first_center + j)] = factor * cost


@disable_refcounting
@reassociating_kernel
def _shift_rows(points: np.ndarray, origin: np.ndarray, shifted: np.ndarray, norms: np.ndarray) -> None:
    """Write `points - origin` to `shifted`, and the squared norm of each shifted row to `norms`."""
    for i in range(len(points)):
        total = 0.0
        for j in range(points.shape[1]):
            value = to_float64(points[i, j]) - origin[j]
            shifted[i, j] = value
            total += value * value
        norms[i] = total
