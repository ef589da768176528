"""Projection onto principal components plus a residual norm, which gives lower bounds of Euclidean distances.

Memory layout: a projected point has `width` values: its coordinates along `width - 1` orthonormal directions, then the
norm of its residual. With the principal directions of the centers, the bounds exclude nearly every center.

Error bound: the distance between exact projections never exceeds that between the points. A computed projection is
within 1e-6 of the exact one, relative to its norm.
"""

import threading
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from lakm_scale.kernels.jit.compiler import as_kernel_input, reassociating_kernel
from lakm_scale.kernels.jit.instruction_set import ISA

_BLAS_LOCK = threading.Lock()  # overlapping thread limits could restore the wrong value
_N_EXTRA_DIRECTIONS = 8  # oversampling, which makes the leading directions converge faster
_N_ITERATIONS = 2  # enough, because inexact directions cost only time
PROJECTED_VALUES_PER_WORD = 2 if ISA.is_x86 else 1


def compute_principal_directions(rows: np.ndarray, n_directions: int) -> np.ndarray:
    """The (n_directions, n_features) leading principal directions of `rows`, by randomized subspace iteration.

    `rows` is (n_samples, n_features) float64 and already centered. The directions are orthonormal.
    """
    subspace = np.random.default_rng(0).normal(
        size=(rows.shape[1], min(n_directions + _N_EXTRA_DIRECTIONS, rows.shape[1]))
    )
    # Idle BLAS threads busy-wait, which would take cores from the pass that follows.
    with _BLAS_LOCK, _get_blas_controller().limit(limits=1):
        for _ in range(_N_ITERATIONS):
            subspace = np.linalg.qr(rows.T @ (rows @ subspace))[0]
        coordinates = rows @ subspace
        return np.ascontiguousarray(
            (subspace @ np.linalg.eigh(coordinates.T @ coordinates)[1][:, ::-1]).T[:n_directions]
        )


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


def project_points(points: np.ndarray, origin: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Project the (n_samples, n_features) `points` minus `origin` onto the (width - 1, n_features) `basis`.

    All are float64. Returns (n_samples, width).
    """
    out = np.empty((len(points), len(basis) + 1))
    _project_points(
        as_kernel_input(points), as_kernel_input(origin), as_kernel_input(basis), np.empty(points.shape[1]), out
    )
    return out


def truncate_projection(projected: np.ndarray, width: int) -> np.ndarray:
    """Reduce `projected` points to (n_samples, width), as if projected onto only the first `width - 1` directions."""
    residuals = projected[:, width - 1 :]
    return np.column_stack([projected[:, : width - 1], np.sqrt(np.einsum("ij,ij->i", residuals, residuals))])


@reassociating_kernel
def _project_points(
    points: np.ndarray, origin: np.ndarray, basis: np.ndarray, shifted: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(points)):
        squared_residual = 0.0
        for feature in range(points.shape[1]):
            shifted[feature] = points[row, feature] - origin[feature]
        for feature in range(points.shape[1]):
            squared_residual += shifted[feature] * shifted[feature]
        for axis in range(len(basis)):
            coordinate = 0.0
            for feature in range(points.shape[1]):
                coordinate += shifted[feature] * basis[axis, feature]
            out[row, axis] = coordinate
            squared_residual = squared_residual - coordinate * coordinate
        out[row, len(basis)] = np.sqrt(max(squared_residual, 0.0))
