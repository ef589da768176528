"""Per-cluster sums, weights and cost: the update step of Lloyd's algorithm.

Memory layout: sums are (n_clusters, n_features) float64. Unweighted 8-bit rows are summed in int16 and flushed to
int32, in arrays padded to complete vectors.

Error bound: the integer sums are exact. Other sums have the rounding error of float64 summation.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from lakm_scale.kernels.accumulators.accumulator import Accumulator
from lakm_scale.kernels.assignment.tiles.dense import WIDTH_ALIGNMENT
from lakm_scale.kernels.assignment.tiles.layout import get_padded_width
from lakm_scale.kernels.jit.compiler import (
    allocate_aligned,
    as_kernel_input,
    as_kernel_weights,
    kernel,
    reassociating_kernel,
)
from lakm_scale.kernels.jit.instruction_set import InstructionSet
from lakm_scale.kernels.jit.intrinsics import I8, I32, I64, copy_bytes, get_address, to_float64
from lakm_scale.kernels.jit.ir_building import make_variable
from lakm_scale.kernels.jit.vector_ir import VectorEmitter, make_intrinsic

# `WIDTH_ALIGNMENT` set bytes, then as many zeros. A slice of it masks out the padding in the last vector of a row.
_TAIL_MASKS = np.repeat(np.array([-1, 0], np.int8), WIDTH_ALIGNMENT)
_ROWS_PER_FLUSH = 128  # an int16 holds the sum of this many 8-bit values
_MAX_VALUES_PER_CALL = 2**19  # keeps each lane's sum of squares within 32 bits
_LABEL_BYTES = 4
# The union of the int8 and uint8 ranges.
_MIN_BYTE_VALUE = -128.0
_MAX_BYTE_VALUE = 255.0
MAX_TABLE_BYTES = 2**25  # of the sums of one task, where a pass can divide the clusters into ranges or omit the sums


def count_clusters_per_table(n_features: int) -> int:
    """Return how many clusters' float64 sums fit in `MAX_TABLE_BYTES`."""
    return max(MAX_TABLE_BYTES // (n_features * np.dtype(np.float64).itemsize), 1)


class ClusterSums(NamedTuple):
    """The sufficient statistics of k-means for a set of rows."""

    sums: np.ndarray  # (n_clusters, n_features) float64: weighted sums of the rows
    total_weights: np.ndarray  # (n_clusters,) float64: the total weight, or the row count
    cost: float  # the weighted sum of squared distances from the rows to their assigned centers

    def merge(self, other: ClusterSums) -> ClusterSums:
        """Combine with the sums of a disjoint set of rows."""
        return ClusterSums(self.sums + other.sums, self.total_weights + other.total_weights, self.cost + other.cost)

    def compute_means(self, fallback: np.ndarray) -> np.ndarray:
        """Return the (n_clusters, n_features) float64 means. An empty cluster gets its row of `fallback`."""
        if self.total_weights.all():
            return self.sums / self.total_weights[:, None]
        return np.divide(
            self.sums, self.total_weights[:, None], out=fallback.copy(), where=self.total_weights[:, None] > 0
        )


class _ByteSums(NamedTuple):
    """Integer sums of unweighted 8-bit rows. The sum of a cluster is `partial_sums + flushed_sums`."""

    partial_sums: np.ndarray  # (n_clusters, padded_width) int16: the rows since the last flush
    flushed_sums: np.ndarray  # (n_clusters, padded_width) int32
    counts: np.ndarray  # (n_clusters,) int32


class SumAccumulator(Accumulator[ClusterSums]):
    """Accumulates `ClusterSums` over at most `MAX_PARTITION_ROWS` rows.

    Unweighted 8-bit rows are summed in integers. Their cost is derived from the sums, so `add` returns no row costs.

    Parameters
    ----------
    centers : (n_clusters, n_features) float64 array
    """

    def __init__(self, centers: np.ndarray) -> None:
        self._centers = as_kernel_input(centers)
        self._sums: np.ndarray | None = None
        self._byte_sums: _ByteSums | None = None
        self._total_weights = np.zeros(len(centers))
        self._cost = 0.0
        self._sum_of_squares = 0

    def add(self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
        if points.itemsize == 1 and weights is None:
            if self._byte_sums is None:
                shape = len(self._centers), get_padded_width(points.shape[1])
                self._byte_sums = _ByteSums(
                    partial_sums=allocate_aligned(shape, np.int16),
                    flushed_sums=allocate_aligned(shape, np.int32),
                    counts=np.zeros(len(self._centers), np.int32),
                )
            scratch_buffer = np.zeros(points.shape[1] + 2 * WIDTH_ALIGNMENT, np.uint8)
            self._sum_of_squares += _add_byte_rows(
                as_kernel_input(points), as_kernel_input(labels), scratch_buffer, _TAIL_MASKS, *self._byte_sums
            )
            return None
        return self.add_scaled(points, labels, weights, None)

    def add_scaled(
        self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray | None, scales: np.ndarray | None
    ) -> np.ndarray:
        """Scales inside the kernel, without a copy of the rows. `scales=None` leaves them unscaled."""
        if self._sums is None:
            self._sums = allocate_aligned(self._centers.shape, np.float64)
        distances = np.empty(len(points))
        kernel_weights = as_kernel_weights(weights)
        self._cost += _add_float_rows(
            as_kernel_input(points),
            as_kernel_input(labels),
            kernel_weights,
            scales,
            self._centers,
            self._sums,
            self._total_weights,
            distances,
        )
        return distances

    def get_totals(self) -> ClusterSums:
        sums = np.zeros(self._centers.shape) if self._sums is None else self._sums.copy()
        if self._byte_sums is None:
            return ClusterSums(sums, self._total_weights, self._cost)
        cost = _finalize_byte_sums(self._centers, *self._byte_sums, self._sum_of_squares, sums)
        return ClusterSums(sums, self._total_weights + self._byte_sums.counts, self._cost + cost)


@reassociating_kernel
def _add_float_rows(
    points: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray | None,
    centers: np.ndarray,
    sums: np.ndarray,
    total_weights: np.ndarray,
    distances: np.ndarray,
) -> float:
    """Add rows to `sums` and `total_weights`, write their squared `distances`, and return their weighted cost."""
    cost = 0.0
    for i in range(len(points)):
        label = np.uint32(labels[i])
        weight = weights[i] if len(weights) else 1.0
        distance = 0.0
        scale = 1.0 if scales is None else scales[i]
        for j in range(points.shape[1]):
            value = to_float64(points[i, j]) if scales is None else to_float64(points[i, j]) * scale
            difference = value - centers[label, j]
            distance += difference * difference
            sums[label, j] += weight * value
        distances[i] = distance
        total_weights[label] += weight
        if weight > 0:
            cost += weight * distance
    return cost


class ByteSumEmitter(VectorEmitter):
    """Emits the summation of 8-bit rows. LLVM would vectorize a plain loop, but its runtime checks double the cost."""

    def __init__(self, builder: Any, isa: InstructionSet, dtype: np.dtype) -> None:
        super().__init__(builder, isa._replace(lanes=WIDTH_ALIGNMENT // 2), dtype)

    def add(
        self,
        rows: Any,
        n_rows: Any,
        n_features: Any,
        labels: Any,
        tail_mask: Any,
        partial_sums: Any,
        sums: Any,
        counts: Any,
    ) -> Any:
        """Add rows to int16 `partial_sums`, flushed to int32 `sums` before they overflow. Return the sum of squares."""
        builder = self.builder
        byte_vector = ir.VectorType(I8, WIDTH_ALIGNMENT)
        sum_vector = ir.VectorType(I32, WIDTH_ALIGNMENT)
        last_vector = builder.udiv(builder.sub(n_features, I64(1)), I64(WIDTH_ALIGNMENT))
        mask = self._load(tail_mask, byte_vector, I64(0))
        sum_of_squares = make_variable(builder, self.int32_vector(0))
        with self._loop_without_unrolling(n_rows) as row:
            label = builder.zext(self._load(labels, I32, row), I64)
            start = builder.add(rows, builder.mul(row, n_features))
            first_vector = builder.mul(label, builder.add(last_vector, I64(1)))

            def add_vector(values: Any, index: Any) -> None:
                values = (builder.sext if self.dtype.kind == "i" else builder.zext)(values, self.int16_vector)
                sum_index = builder.add(first_vector, index)
                self._store(
                    builder.add(self._load(partial_sums, self.int16_vector, sum_index), values), partial_sums, sum_index
                )
                builder.store(
                    builder.add(builder.load(sum_of_squares), self._multiply_int16_pairs(values, values)),
                    sum_of_squares,
                )

            with (
                builder.if_then(builder.icmp_signed("!=", last_vector, I64(0))),
                self._loop_without_unrolling(last_vector) as index,
            ):
                add_vector(self._load(start, byte_vector, index), index)
            add_vector(builder.and_(self._load(start, byte_vector, last_vector), mask), last_vector)
            count = builder.add(self._load(counts, I32, label), I32(1))
            self._store(count, counts, label)
            is_full = builder.icmp_signed("==", builder.urem(count, I32(_ROWS_PER_FLUSH)), I32(0))
            with (
                builder.if_then(is_full, likely=False),
                self._loop_without_unrolling(builder.add(last_vector, I64(1))) as index,
            ):
                sum_index = builder.add(first_vector, index)
                flushed = builder.sext(self._load(partial_sums, self.int16_vector, sum_index), sum_vector)
                self._store(builder.add(self._load(sums, sum_vector, sum_index), flushed), sums, sum_index)
                self._store(self.int16_vector(0), partial_sums, sum_index)
        lanes = builder.zext(builder.load(sum_of_squares), ir.VectorType(I64, self.isa.lanes))
        return builder.extract_element(self._reduce_lanes(lanes, builder.add, 1), I32(0))


_sum_byte_rows = make_intrinsic(ByteSumEmitter.add, ByteSumEmitter)


@kernel
def _add_byte_rows(
    points: np.ndarray,
    labels: np.ndarray,
    scratch_buffer: np.ndarray,
    tail_masks: np.ndarray,
    partial_sums: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Add 8-bit rows to the arrays of a `_ByteSums`, and return the sum of the squares of their values."""
    n_samples, n_features = points.shape
    width = partial_sums.shape[1]
    start = 0
    sum_of_squares = 0
    # Vector loads of the last rows would read past the array, so those rows are copied to the scratch buffer.
    in_place_row_count = max(n_samples - -(-(width - n_features) // n_features), 0)
    while start < n_samples:
        rows = get_address(points) + start * n_features
        count = min(_MAX_VALUES_PER_CALL // width, in_place_row_count - start)
        if start >= in_place_row_count:
            count = n_samples - start
            copy_bytes(get_address(scratch_buffer), rows, count * n_features)
            rows = get_address(scratch_buffer)
        targets = (
            get_address(tail_masks) + width - n_features,
            get_address(partial_sums),
            get_address(sums),
            get_address(counts),
        )
        sum_of_squares += _sum_byte_rows(
            points, (rows, count, n_features, get_address(labels) + _LABEL_BYTES * start, *targets)
        )
        start += count
    return sum_of_squares


@kernel
def _finalize_byte_sums(
    centers: np.ndarray,
    partial_sums: np.ndarray,
    sums: np.ndarray,
    counts: np.ndarray,
    sum_of_squares: int,
    out: np.ndarray,
) -> float:
    """Add the integer sums to the float64 `out`, and return the cost.

    The sum of squares is first recentered on each center's nearest 8-bit value, in exact integer arithmetic. The
    correction for the remainder is too small to cause cancellation.
    """
    remainder_cost = 0.0
    for cluster in range(len(centers)):
        count = np.int64(counts[cluster])
        for j in range(centers.shape[1]):
            total = np.int64(sums[cluster, j]) + partial_sums[cluster, j]
            out[cluster, j] += total
            rounded_center = np.int64(np.rint(min(max(centers[cluster, j], _MIN_BYTE_VALUE), _MAX_BYTE_VALUE)))
            remainder = centers[cluster, j] - rounded_center
            offset = total - count * rounded_center
            sum_of_squares -= rounded_center * (total + offset)
            remainder_cost += remainder * (count * remainder - 2 * offset)
    return sum_of_squares + remainder_cost
