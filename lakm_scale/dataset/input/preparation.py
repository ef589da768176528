"""Make an input ready for passes. It is never loaded into memory as a whole.

A store or a seekable file is read in place. A stream is converted to a store in scratch space, and an array that the
workers of a cluster cannot reach is copied there.
"""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from crc32c import crc32c

from lakm_scale.dataset.input.alignment import align_labels, align_weights
from lakm_scale.dataset.input.dask_points import spill_dask_points
from lakm_scale.dataset.input.descriptor import InputDescriptor, describe_input, open_headers
from lakm_scale.dataset.input.opened_input import WEIGHT_BYTES, OpenedInput
from lakm_scale.dataset.input.partitioning import partition_in_place, partition_readers, partition_store
from lakm_scale.dataset.input.probabilities import load_probabilities
from lakm_scale.dataset.input.row_metadata import attach_labels, attach_weights
from lakm_scale.dataset.partitions import Partition, ScanOptions, SegmentPartition
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import SCRATCH_OPTION, check_disk_space
from lakm_scale.formats.arrays import ArrayReader
from lakm_scale.limits import MAX_CLUSTERS
from lakm_scale.pairing.dask_staging import stage_inputs
from lakm_scale.store.input_source import classify_inputs
from lakm_scale.store.reader import Store


def open_input(context: JobContext, X: Any, y: Any = None, weights: Any = None, skip: bool = False) -> OpenedInput:
    """Classify, describe and prepare an input with the default read options. `skip` is `skip_nonfinite`."""
    return prepare_input(context, describe_input(context, classify_inputs(X, y, weights), skip_nonfinite=skip))


def prepare_input(context: JobContext, descriptor: InputDescriptor) -> OpenedInput:
    """Copy the points if necessary, partition them, and attach their label codes and weights."""
    if descriptor.needs_staging:
        staged = stage_inputs(context, descriptor.inputs, Path(context.make_scratch_directory("staged")))
        descriptor = open_headers(context, staged, False, descriptor.skip_nonfinite, descriptor.n_centers)
    if descriptor.needs_copy:
        opened_input = _copy_points(context, descriptor)
    else:
        opened_input = partition_in_place(descriptor, context.budget)
    opened_input, column_checksums = _attach_columns(context, descriptor, opened_input)
    _set_journal_fingerprint(context, descriptor, opened_input, column_checksums)
    storage_options = descriptor.options.storage_options
    if not descriptor.skip_nonfinite and storage_options is None:  # the defaults of `OpenedInput`
        return opened_input
    return copy.replace(opened_input, skip_nonfinite=descriptor.skip_nonfinite, storage_options=storage_options)


def _copy_points(context: JobContext, descriptor: InputDescriptor) -> OpenedInput:
    first = descriptor.readers[0]
    if descriptor.is_streamed:
        return partition_store(_convert_stream(context, descriptor), first.name)
    assert isinstance(first, ArrayReader)
    if descriptor.in_memory:
        points = first.read(0, first.n_rows) if np.ma.isMaskedArray(first.array) else first.array[: first.n_rows]
        file_array = context.scratch.spill_array(points)
        context.require_worker_access(file_array.path)
        reader = ArrayReader(file_array, first.name, dtype=descriptor.options.dtype)
    else:
        reader = spill_dask_points(context, first, descriptor.options)
    return partition_readers(descriptor, [reader], context.budget)


def _convert_stream(context: JobContext, descriptor: InputDescriptor) -> Store:
    from lakm_scale.conversion.scratch_store import convert_to_scratch_store

    points = descriptor.inputs.points
    start_seconds = context.profiler.elapsed_seconds
    try:
        with context.profile_phase("convert"):
            return convert_to_scratch_store(context, points, descriptor.readers, descriptor.skip_nonfinite)
    finally:
        if points.snapshot.fingerprint is not None and context.journal is not None:
            context.journal.record_external_work("converted", context.profiler.elapsed_seconds - start_seconds)


def _attach_columns(
    context: JobContext, descriptor: InputDescriptor, opened_input: OpenedInput
) -> tuple[OpenedInput, list[int]]:
    """Return `opened_input` with its labels and weights, and the checksum of each of them in each partition."""
    has_labels = descriptor.label_column is not None
    has_weights = descriptor.inputs.weights is not None
    # Columns stay in memory only if the points are there too.
    is_spilled = not (opened_input.in_memory and context.executor.shares_memory)
    if is_spilled and not context.is_resumed:
        min_row_bytes = has_labels + WEIGHT_BYTES * has_weights
        check_disk_space([(context.scratch_dir, min_row_bytes * opened_input.n_rows, SCRATCH_OPTION)])
    checksums: list[int] = []
    if descriptor.label_column is not None:
        column = align_labels(context, descriptor, opened_input, descriptor.label_column)
        directory = context.make_scratch_directory("codes") if is_spilled else None
        partitions, label_counts, checksums = attach_labels(context, opened_input.partitions, column, directory)
        opened_input = copy.replace(
            opened_input,
            partitions=partitions,
            labels=label_counts.values,
            label_counts=label_counts.counts[:-1],
            unmatched_count=column.unmatched_count,
        )
        if descriptor.label_column.probabilities is not None:
            load = partial(load_probabilities, context, descriptor, opened_input)
            opened_input = copy.replace(opened_input, load_probabilities=load)
    if has_weights:
        column = align_weights(context, descriptor, opened_input, descriptor.weight_column)
        directory = context.make_scratch_directory("weights") if is_spilled else None
        partitions, weight_checksums = attach_weights(context, opened_input.partitions, column, directory)
        opened_input = copy.replace(opened_input, partitions=partitions)
        checksums = checksums + weight_checksums
    return opened_input, checksums


def _set_journal_fingerprint(
    context: JobContext, descriptor: InputDescriptor, opened_input: OpenedInput, column_checksums: list[int]
) -> None:
    """Points that no file version identifies are identified by checksums, computed when the journal asks for them."""
    if context.journal is None:
        return
    has_file_fingerprint = descriptor.inputs.points.snapshot.fingerprint is not None
    description = [column_checksums, opened_input.n_features, opened_input.dtype.str]
    context.journal.set_input_fingerprint(
        lambda: [description, has_file_fingerprint or _compute_point_checksums(context, opened_input.partitions)],
        0 if has_file_fingerprint else opened_input.n_rows * opened_input.row_bytes,
    )


def _compute_point_checksums(context: JobContext, partitions: Sequence[Partition]) -> list[int]:
    point_partitions = [copy.replace(partition, label_codes=None, weights=None) for partition in partitions]
    reduction = Reduction.collect(_compute_partition_checksum)
    if context.executor.shares_memory:  # the first task that saves a checkpoint calls this, inside another phase
        return context.run(reduction, point_partitions)
    with context.profile_phase("checksum"):
        return context.run(reduction, point_partitions, [partition.n_rows for partition in partitions])


def _compute_partition_checksum(partition: Partition) -> int:
    checksum = 0
    if isinstance(partition, SegmentPartition):  # converted from an object, which may have included labels
        checksum = crc32c(np.concatenate(partition.segment.read_runs()).data)
    for points, positions, _ in partition.read_raw_blocks(ScanOptions(np.zeros(MAX_CLUSTERS + 1, np.int32))):
        checksum = crc32c(np.ascontiguousarray(points).view(np.uint8).data, checksum)
        checksum = crc32c(positions.data, checksum)
    return checksum
