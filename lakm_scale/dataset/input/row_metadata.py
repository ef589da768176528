"""Read, validate and keep the labels and weights of each partition, with one task for each."""

import copy
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.dataset.partitions import NullCodes, Partition, PartitionLabels
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import ArrayChunk, DaskChunks, Reduction
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.formats.labels.encoding import LabelDictionary, to_label_array
from lakm_scale.formats.labels.spooling import SpooledColumn
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.scratch import spill_if_needed
from lakm_scale.pairing.opening import DaskColumn

ENCODING_BYTES_PER_ROW = 32  # peak memory while labels are encoded


class LabelCounts(NamedTuple):
    """Distinct labels and their row counts."""

    values: np.ndarray  # (n_labels,)
    counts: np.ndarray  # (n_labels + 1,); the last counts the rows without a label

    def merge(self, other: LabelCounts) -> LabelCounts:
        dictionary = LabelDictionary()
        dictionary.add(self.values, self.counts)
        dictionary.add(other.values, other.counts)
        return LabelCounts(to_label_array(dictionary.values), np.array([*dictionary.counts, dictionary.null_count]))

    def sort_by_label(self) -> LabelCounts:
        order = np.argsort(self.values)
        return LabelCounts(self.values[order], self.counts[np.append(order, len(order))])


class _ColumnSlice(NamedTuple):
    """The rows of a column that belong to one partition."""

    column: MetadataColumn
    start: int
    stop: int
    first_row: int  # among the points; it differs from `start` if `column` is one chunk of a Dask array


class _EncodedPartitions(NamedTuple):
    labels: list[PartitionLabels]
    checksums: list[int]
    label_counts: LabelCounts

    def merge(self, other: _EncodedPartitions) -> _EncodedPartitions:
        label_counts = self.label_counts.merge(other.label_counts)
        return _EncodedPartitions(self.labels + other.labels, self.checksums + other.checksums, label_counts)


class _PartitionWeights(NamedTuple):
    weights: np.ndarray | FileArray
    checksum: int


def count_labels(context: JobContext, partitions: Sequence[Partition], column: MetadataColumn) -> LabelCounts:
    """Count the labels of the rows of `partitions`, sorted by label."""
    return _reduce_column(context, partitions, column, _count_slice, LabelCounts.merge).sort_by_label()


def attach_labels(
    context: JobContext, partitions: Sequence[Partition], column: MetadataColumn, directory: str | None
) -> tuple[list[Partition], LabelCounts, list[int]]:
    """Return the partitions with label codes, the label counts, and a checksum of each partition's labels.

    The codes are written to `directory`, or stay in memory if it is None. Partitions after the end of `column` get
    no labels.
    """
    covered_count = sum(partition.first_row < len(column) for partition in partitions)
    with context.profile_phase("labels"):
        encode = partial(_encode_slice, directory)
        encoded = _reduce_column(context, partitions[:covered_count], column, encode, _EncodedPartitions.merge)
    no_values = encoded.label_counts.values[:0]
    null_labels = [PartitionLabels(NullCodes(partition.n_rows), no_values) for partition in partitions[covered_count:]]
    labeled = [
        copy.replace(partition, label_codes=labels)
        for partition, labels in zip(partitions, encoded.labels + null_labels, strict=True)
    ]
    return labeled, encoded.label_counts.sort_by_label(), encoded.checksums


def attach_weights(
    context: JobContext, partitions: Sequence[Partition], column: MetadataColumn, directory: str | None
) -> tuple[list[Partition], list[int]]:
    """Return the partitions with float64 weights, and a checksum of each one's. `directory` is as for labels."""
    with context.profile_phase("weights"):
        results = _reduce_column(context, partitions, column, partial(_store_weights, directory), list.__add__)
    weighted = [
        copy.replace(partition, weights=result.weights) for partition, result in zip(partitions, results, strict=True)
    ]
    return weighted, [result.checksum for result in results]


def check_weights(context: JobContext, partitions: Sequence[Partition], column: MetadataColumn) -> None:
    """Raise the `InputError` that a fit would raise for these weights, without keeping them."""
    if not _reduce_column(context, partitions, column, _has_positive_weight, operator.or_):
        raise InputError(f"Every weight in {column.name} is zero. Give at least one row a positive weight.")


def _reduce_column[T](
    context: JobContext,
    partitions: Sequence[Partition],
    column: MetadataColumn,
    map_slice: Callable[[_ColumnSlice], T],
    combine: Callable[[T, T], T],
) -> T:
    row_counts = [partition.n_rows for partition in partitions]
    if isinstance(column, DaskColumn):
        chunks = DaskChunks(column.array[: sum(row_counts)].rechunk((tuple(row_counts),)))
        map_chunk = partial(_map_chunk, map_slice, column.name)
        return context.run(Reduction(map_chunk, combine, combine_on_client=True), chunks)
    slices = [
        _ColumnSlice(column, partition.first_row, partition.first_row + partition.n_rows, partition.first_row)
        for partition in partitions
    ]
    arrays = column.array.runs if isinstance(column.array, SpooledColumn) else [column.array]
    context.require_worker_access(*(array.path for array in arrays[:1] if isinstance(array, FileArray)))
    in_memory = isinstance(column.array, np.ndarray)
    reduction = Reduction(map_slice, combine, work_bytes=ENCODING_BYTES_PER_ROW * max(row_counts), is_local=in_memory)
    return context.run(reduction, slices, None if in_memory else row_counts)


def _map_chunk[T](map_slice: Callable[[_ColumnSlice], T], name: str, chunk: ArrayChunk) -> T:
    column = MetadataColumn(name, np.asanyarray(chunk.values))
    return map_slice(_ColumnSlice(column, 0, len(column), chunk.first_row))


def _count_slice(rows: _ColumnSlice) -> LabelCounts:
    encoded = rows.column.read_encoded(rows.start, rows.stop)
    return LabelCounts(encoded.values, encoded.counts)


def _encode_slice(directory: str | None, rows: _ColumnSlice) -> _EncodedPartitions:
    encoded = rows.column.read_encoded(rows.start, rows.stop)
    codes = encoded.codes.astype(np.min_scalar_type(len(encoded.values)))
    labels = PartitionLabels(
        spill_if_needed(directory, f"codes-{rows.first_row}", codes),
        spill_if_needed(directory, f"values-{rows.first_row}", encoded.values),
    )
    checksum = crc32c(codes.data, crc32c(encoded.values.tobytes()))
    return _EncodedPartitions([labels], [checksum], LabelCounts(encoded.values, encoded.counts))


def _has_positive_weight(rows: _ColumnSlice) -> bool:
    return bool(_read_weights(rows).any())


def _store_weights(directory: str | None, rows: _ColumnSlice) -> list[_PartitionWeights]:
    weights = _read_weights(rows)
    return [_PartitionWeights(spill_if_needed(directory, f"weights-{rows.first_row}", weights), crc32c(weights.data))]


def _read_weights(rows: _ColumnSlice) -> np.ndarray:
    name = rows.column.name
    values = rows.column.read(rows.start, rows.stop)
    if np.ma.is_masked(values):
        row = rows.first_row + np.ma.getmaskarray(values).argmax()
        raise InputError(
            f"{name} has no weight for row {row:,} of the points: it is masked or null, or no id matches. "
            "Give every row a weight; 0 leaves a row out."
        )
    try:
        weights = np.asarray(values).astype(np.float64)
    except TypeError, ValueError:
        raise InputError(f"{name} must hold numbers, got {values.dtype}.") from None
    invalid_rows = np.flatnonzero(~((weights >= 0) & (weights < np.inf)))
    if invalid_rows.size:
        raise InputError(
            f"{name}: row {rows.first_row + invalid_rows[0]:,} has weight {weights[invalid_rows[0]]}. "
            "Weights must be finite and not negative."
        )
    return weights
