"""Predict the result and the resources of `prepare_input` without reading a point."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from lakm_scale.conversion.sizing import POSITION_BYTES, SEGMENT_INDEX_BYTES_PER_ROW
from lakm_scale.dataset.input.alignment import align_labels, align_weights
from lakm_scale.dataset.input.descriptor import InputDescriptor, open_optional_column, open_weight_column
from lakm_scale.dataset.input.opened_input import WEIGHT_BYTES, OpenedInput
from lakm_scale.dataset.input.partitioning import partition_in_place, predict_segments
from lakm_scale.dataset.input.row_metadata import ENCODING_BYTES_PER_ROW, check_weights, count_labels
from lakm_scale.dataset.partitions import PartitionLabels
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.resources import SCRATCH_OPTION, ResourceEstimate, check_disk_space
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.pairing.column_pairing import estimate_join_bytes, estimate_table_join_bytes
from lakm_scale.pairing.dask_staging import estimate_staging_bytes
from lakm_scale.pairing.keys import count_total_rows, get_point_keys

_PLACEHOLDER = np.empty(0, np.int64)  # marks a partition of a preview as having labels or weights
_SEGMENT_METADATA_BYTES = 2**13  # JSON files and label runs
_CHUNK_PADDING_DIVISOR = 100  # the last chunk of a segment is padded by less than one row for each chunk
_SEGMENTS_IN_FLIGHT = 4  # that the conversion of a stream holds in memory


def preview_input(context: JobContext, descriptor: InputDescriptor, *, is_dry_run: bool = True) -> OpenedInput:
    """Return an `OpenedInput` with the sizes and label counts that `prepare_input` will give, for a plan.

    Parameters
    ----------
    context : JobContext
    descriptor : InputDescriptor
    is_dry_run : bool
        If False, a fit follows, so the checks that would read ids, weights or a Dask graph twice are left to it.
    """
    if not descriptor.has_known_length and descriptor.options.max_rows is None:
        raise InputError(
            f"A plan requires the row count, but {descriptor.readers[0].name} is a stream of unknown length. "
            "Convert it with `lakm convert` and plan on the store, or give its row count as max_rows (--max-rows)."
        )
    _check_copy_space(context, descriptor)
    if descriptor.is_streamed:
        preview = predict_segments(descriptor, context.budget)
    else:
        preview = partition_in_place(descriptor, context.budget)
    inputs = descriptor.inputs
    label_column = descriptor.label_column
    weight_column = descriptor.weight_column
    if descriptor.needs_staging and is_dry_run:
        label_column = open_optional_column(context, inputs.labels)
        weight_column = open_weight_column(context, inputs.weights)
    checks_pairing = is_dry_run and descriptor.has_known_length

    placeholders: dict[str, Any] = {}
    if inputs.weights is not None:
        if checks_pairing:
            check_weights(context, preview.partitions, align_weights(context, descriptor, preview, weight_column))
        placeholders["weights"] = _PLACEHOLDER
    if label_column is not None:
        if checks_pairing or not descriptor.is_streamed:
            label_column = align_labels(context, descriptor, preview, label_column)
        preview = _add_label_counts(context, preview, label_column.drop_ids())
        placeholders["label_codes"] = PartitionLabels(_PLACEHOLDER, _PLACEHOLDER)
    has_embedded_labels = descriptor.is_streamed and descriptor.readers[0].has_labels
    return copy.replace(
        preview,
        partitions=[copy.replace(partition, **placeholders) for partition in preview.partitions],
        skip_nonfinite=descriptor.skip_nonfinite,
        storage_options=descriptor.options.storage_options,
        has_unknown_labels=label_column is None and (has_embedded_labels or inputs.labels is not None),
    )


def _add_label_counts(context: JobContext, preview: OpenedInput, column: MetadataColumn) -> OpenedInput:
    partitions = [partition for partition in preview.partitions if partition.first_row < len(column)]
    label_counts = count_labels(context, partitions, column)
    return copy.replace(preview, labels=label_counts.values, label_counts=label_counts.counts[:-1])


def _check_copy_space(context: JobContext, descriptor: InputDescriptor) -> None:
    """A header can declare more rows than there is time to partition, so this check precedes the partitioning."""
    if descriptor.needs_copy and not context.is_resumed:
        first = descriptor.readers[0]
        byte_count = (count_total_rows(descriptor.readers) or 0) * first.n_features * first.dtype.itemsize
        check_disk_space([(context.scratch_dir, byte_count, SCRATCH_OPTION)])


def estimate_input_resources(
    context: JobContext, descriptor: InputDescriptor, preview: OpenedInput
) -> Iterator[ResourceEstimate]:
    """Yield an estimate for each stage of `prepare_input`. `preview` is the result of `preview_input`."""
    if descriptor.needs_staging:
        staged_bytes = estimate_staging_bytes(descriptor.inputs, preview.n_rows, preview.row_bytes)
        yield ResourceEstimate("stage", scratch_bytes=staged_bytes.minimum, extra_scratch_bytes=staged_bytes.extra)
    if descriptor.needs_copy:
        yield _estimate_copy(context, descriptor, preview)
    if join_bytes := _estimate_join_bytes(descriptor, preview):
        # Ids that turn out to be in the same order on both sides need no scratch space.
        yield ResourceEstimate("join", extra_scratch_bytes=join_bytes, is_optional=True)
    first = preview.partitions[0]
    code_bytes = 0 if first.label_codes is None else np.min_scalar_type(len(preview.labels)).itemsize
    weight_bytes = 0 if first.weights is None else WEIGHT_BYTES
    if code_bytes or weight_bytes:
        is_spilled = not (preview.in_memory and context.executor.shares_memory)
        yield ResourceEstimate(
            "labels and weights",
            n_tasks=len(preview.partitions),
            task_bytes=ENCODING_BYTES_PER_ROW * first.n_rows,
            scratch_bytes=preview.n_rows * (code_bytes + weight_bytes) if is_spilled else 0,
            extra_scratch_bytes=len(preview.partitions) * preview.labels.nbytes if is_spilled else 0,
        )


def _estimate_copy(context: JobContext, descriptor: InputDescriptor, preview: OpenedInput) -> ResourceEstimate:
    from lakm_scale.conversion.scratch_store import can_convert_on_workers

    byte_count = preview.n_rows * preview.row_bytes
    buffer_bytes = 0
    if descriptor.is_streamed:
        byte_count += preview.n_rows * POSITION_BYTES
        segment_bytes = preview.partitions[0].n_rows * (preview.row_bytes + SEGMENT_INDEX_BYTES_PER_ROW)
        buffer_bytes = min(context.budget.memory_bytes, _SEGMENTS_IN_FLIGHT * segment_bytes)
    return ResourceEstimate(
        "convert",
        scratch_bytes=byte_count,
        extra_scratch_bytes=byte_count // _CHUNK_PADDING_DIVISOR + _SEGMENT_METADATA_BYTES * len(preview.partitions),
        buffer_bytes=buffer_bytes,
        is_local=descriptor.is_streamed and not can_convert_on_workers(context, descriptor.inputs.points),
    )


def _estimate_join_bytes(descriptor: InputDescriptor, preview: OpenedInput) -> int:
    columns = [column for column in (descriptor.label_column, descriptor.weight_column) if column is not None]
    if descriptor.needs_staging:  # the columns are not open, so assume that each one that can have ids is joined
        sources = [source for source in descriptor.inputs.columns if source.index or source.listing]
        return len(sources) * estimate_table_join_bytes(preview.n_rows, preview.n_rows)
    if not columns:
        return 0
    point_keys = get_point_keys(descriptor.inputs.points, descriptor.readers)
    return sum(estimate_join_bytes(point_keys, preview.n_rows, column) for column in columns)
