"""Row-to-center costs by direct summation of differences: squared Euclidean or Manhattan distances.

Memory layout: rows and centers are C-contiguous, with `n_features` values each.

Error bound: sums are in float64 and all terms are non-negative, so the relative error is at most about `n_features *
2**-53`. Costs between 8-bit rows and 8-bit centers are exact integers.

`is_manhattan` is True for Manhattan distance and otherwise None, not False, so that numba compiles a specialization for
each metric.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.jit.compiler import (
    as_kernel_input,
    disable_refcounting,
    inlined_kernel,
    kernel,
    reassociating_kernel,
)
from lakm_scale.kernels.jit.intrinsics import (
    F32,
    F64,
    I32,
    I64,
    compute_difference_cost,
    emit_float16_to_float32,
    get_address,
    never_inline,
    to_float64,
)
from lakm_scale.kernels.jit.ir_building import emit_loop, make_variable
from lakm_scale.kernels.jit.vector_ir import VectorEmitter, make_intrinsic

_PARTIAL_SUMS = 16  # lanes of the fixed-order sum, whatever the width of the CPU's vectors
# A sum of squares in this range is far from float64 underflow and overflow.
_MIN_SAFE_SQUARES = 1e-280
_MAX_SAFE_SQUARES = 1e280
_MIN_DIVISOR = 1e-307  # near the smallest normal float64; avoids dividing a zero row by 0


@disable_refcounting
@reassociating_kernel
def compute_row_cost(
    points: np.ndarray, row: int, centers: np.ndarray, center: int, is_manhattan: bool | None
) -> float:
    """Return the cost of `points[row]` at the float64 `centers[center]`."""
    total = 0.0
    for j in range(points.shape[1]):
        total += compute_difference_cost(to_float64(points[row, j]) - centers[center, j], is_manhattan)
    return total


@disable_refcounting
@kernel
def compute_reproducible_cost(
    points: np.ndarray, row: int, centers: np.ndarray, center: int, is_manhattan: bool | None
) -> float:
    """Call a single, non-inlined copy of `compute_row_cost`.

    Inlined copies may round differently, and then identical centers would not tie.
    """
    never_inline()
    return compute_row_cost(points, row, centers, center, is_manhattan)


def compute_assigned_costs(
    points: np.ndarray, centers: np.ndarray, labels: np.ndarray, is_manhattan: bool | None = None
) -> np.ndarray:
    """Compute the cost of each row at its assigned center.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.
    centers : (n_clusters, n_features) array
        float64, or the dtype of `points`. 8-bit centers are compared in integer arithmetic.
    labels : (n_samples,) int32 array
        The center index of each row.
    is_manhattan : True or None
        True selects Manhattan distance, None squared Euclidean distance.

    Returns
    -------
    The (n_samples,) float64 costs.
    """
    out = np.empty(len(points))
    if centers.itemsize == 1:
        _compute_byte_costs(
            as_kernel_input(points), as_kernel_input(centers), as_kernel_input(labels), is_manhattan, out
        )
    else:
        _compute_float_costs(
            as_kernel_input(points),
            as_kernel_input(centers.astype(np.float64, copy=False)),
            as_kernel_input(labels),
            is_manhattan,
            out,
        )
    return out


@kernel
def _compute_byte_costs(
    points: np.ndarray, centers: np.ndarray, labels: np.ndarray, is_manhattan: bool | None, out: np.ndarray
) -> None:
    for i in range(len(points)):
        label = np.uint32(labels[i])
        total = np.uint32(0)
        for j in range(points.shape[1]):
            difference = np.int32(np.int16(np.int16(points[i, j]) - np.int16(centers[label, j])))
            total = np.uint32(
                total + np.uint32(difference * difference if is_manhattan is None else np.int32(abs(difference)))
            )
        out[i] = total


@reassociating_kernel
def _compute_float_costs(
    points: np.ndarray, centers: np.ndarray, labels: np.ndarray, is_manhattan: bool | None, out: np.ndarray
) -> None:
    for i in range(len(points)):
        out[i] = compute_row_cost(points, i, centers, labels[i], is_manhattan)


def compute_reproducible_distances(points: np.ndarray, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Compute squared distances in a fixed summation order, so that the bits are the same on every CPU.

    Use it for values that are compared for equality between passes, which may run on different workers.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.
    centers : (n_clusters, n_features) float64 array
        C-contiguous.
    labels : (n_samples,) int32 array
        The center index of each row.

    Returns
    -------
    The (n_samples,) float64 squared distance from each row to its assigned center.
    """
    out = np.empty(len(points))
    _sum_in_fixed_order(as_kernel_input(points), as_kernel_input(centers), as_kernel_input(labels), out)
    return out


class _FixedOrderEmitter(VectorEmitter):
    def sum_squares(self, row: Any, center: Any, n_vectors: Any, center_type: Any = F64) -> Any:
        """The squared distance over the first `n_vectors * _PARTIAL_SUMS` features, as the bits of a float64."""
        builder = self.builder
        float64_vector = ir.VectorType(F64, _PARTIAL_SUMS)
        partial_sums = make_variable(builder, float64_vector(0.0))
        with emit_loop(builder, n_vectors) as index:
            values = self._load(row, ir.VectorType(self.element_type, _PARTIAL_SUMS), index)
            if self.dtype.itemsize == 1:
                values = (builder.sitofp if self.dtype.kind == "i" else builder.uitofp)(values, float64_vector)
            elif self.dtype.itemsize == 2:
                values = emit_float16_to_float32(builder, values, self.isa.has_float16)
            center_values = self._load(center, ir.VectorType(center_type, _PARTIAL_SUMS), index)
            differences = builder.fsub(*(builder.fpext(side, float64_vector) for side in (values, center_values)))
            builder.store(
                builder.fadd(builder.load(partial_sums), builder.fmul(differences, differences)), partial_sums
            )
        total = self._reduce_lanes(builder.load(partial_sums), builder.fadd, 1)
        return builder.bitcast(builder.extract_element(total, I32(0)), I64)


_sum_squares = make_intrinsic(_FixedOrderEmitter.sum_squares, _FixedOrderEmitter)
_sum_squares_to_float32_center = make_intrinsic(
    partial(_FixedOrderEmitter.sum_squares, center_type=F32), _FixedOrderEmitter
)


@disable_refcounting
@inlined_kernel
def compute_fixed_order_distance(points: np.ndarray, row: int, centers: np.ndarray, center: int) -> float:
    """The float64 squared distance from `points[row]` to the float `centers[center]`: the same bits on every CPU."""
    n_features = points.shape[1]
    n_vectors = n_features // _PARTIAL_SUMS
    row_address = get_address(points) + row * n_features * points.itemsize
    arguments = (row_address, get_address(centers) + center * n_features * centers.itemsize, n_vectors)
    is_float64 = centers.itemsize == 8
    bits = _sum_squares(points, arguments) if is_float64 else _sum_squares_to_float32_center(points, arguments)
    total = np.int64(bits).view(np.float64)
    for j in range(n_vectors * _PARTIAL_SUMS, n_features):
        difference = to_float64(points[row, j]) - centers[center, j]
        total += difference * difference
    return total


@disable_refcounting
@kernel
def _sum_in_fixed_order(points: np.ndarray, centers: np.ndarray, labels: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(points)):
        out[i] = compute_fixed_order_distance(points, i, centers, np.int64(labels[i]))


def compute_row_norms(points: np.ndarray) -> np.ndarray:
    """Return the (n_samples,) float64 Euclidean row norms: infinite or 0 if the squares overflow or underflow."""
    out = np.empty(len(points))
    _compute_row_norms(as_kernel_input(points), out)
    return out


@reassociating_kernel
def _compute_row_norms(points: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(points)):
        total = 0.0
        for j in range(points.shape[1]):
            total += to_float64(points[i, j]) * to_float64(points[i, j])
        out[i] = np.sqrt(total)


def normalize_rows(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scale each row to unit Euclidean norm.

    Parameters
    ----------
    points : (n_samples, n_features) array
        C-contiguous rows.

    Returns
    -------
    The (n_samples, n_features) float64 normalized rows, and the int64 indices of the zero rows, which stay zero.
    """
    out = np.empty(points.shape)
    norms = np.empty(len(points))
    _normalize_rows(as_kernel_input(points), out, norms)
    return out, np.flatnonzero(norms == 0)


@reassociating_kernel
def _normalize_rows(points: np.ndarray, out: np.ndarray, norms: np.ndarray) -> None:
    for i in range(len(points)):
        total = 0.0
        for j in range(points.shape[1]):
            out[i, j] = to_float64(points[i, j])
            total += out[i, j] * out[i, j]
        if not _MIN_SAFE_SQUARES < total < _MAX_SAFE_SQUARES:  # rescale to avoid underflow or overflow
            max_magnitude = _MIN_DIVISOR
            total = 0.0
            for j in range(points.shape[1]):
                max_magnitude = max(max_magnitude, abs(out[i, j]))
            for j in range(points.shape[1]):
                out[i, j] /= max_magnitude
                total += out[i, j] * out[i, j]
        norms[i] = np.sqrt(total)
        factor = 1 / norms[i] if total > 0 else 0.0
        for j in range(points.shape[1]):
            out[i, j] *= factor
