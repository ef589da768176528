"""Bring the labels and weights of a fit into the row order of its points, and check their lengths."""

from functools import partial

import numpy as np

from lakm_scale.dataset.input.descriptor import InputDescriptor
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.kernels.rows.grouping import get_shard_index
from lakm_scale.pairing.column_pairing import check_label_row_counts, pair_column
from lakm_scale.pairing.join_context import JoinContext
from lakm_scale.pairing.keys import get_point_keys
from lakm_scale.store.model_labels import get_label_fingerprint, is_store_prefix


def align_labels(
    context: JobContext, descriptor: InputDescriptor, opened_input: OpenedInput, column: MetadataColumn
) -> MetadataColumn:
    """Return `column` with one label for each row of `opened_input`, or for those that precede an append."""
    store = descriptor.store
    labels = descriptor.inputs.labels
    fingerprint = None
    if store is not None and labels is not None and len(column) < store.n_rows:
        fingerprint = get_label_fingerprint(labels.value, descriptor.options.storage_options)
        if is_store_prefix(store, len(column), fingerprint):
            return column.drop_ids()
    column = _pair_with_points(context, descriptor, opened_input, column, "labels")
    if descriptor.store is None:
        shard_lengths = _get_shard_lengths(descriptor, opened_input)
        check_label_row_counts(column, descriptor.readers, shard_lengths, descriptor.options.max_rows)
    elif fingerprint is not None and len(column) < opened_input.n_rows:
        raise InputError(
            f"{column.name} has {len(column):,} labels, but {opened_input.name} has {opened_input.n_rows:,} rows, and "
            "it is not the store of that fit with rows appended, or it has been regrouped since. Label all its rows "
            "with predict (lakm predict), and pass those labels."
        )
    _check_row_count(descriptor, opened_input, column)
    return column


def align_weights(
    context: JobContext, descriptor: InputDescriptor, opened_input: OpenedInput, column: MetadataColumn | None
) -> MetadataColumn:
    """Return one weight for each row of `opened_input`: those of `column`, or without one the scalar weight."""
    if column is None:
        weights = descriptor.inputs.weights
        assert weights is not None
        return MetadataColumn(weights.name, np.broadcast_to(weights.value, opened_input.n_rows))
    column = _pair_with_points(context, descriptor, opened_input, column, "weights")
    _check_row_count(descriptor, opened_input, column)
    return column


def _pair_with_points(
    context: JobContext, descriptor: InputDescriptor, opened_input: OpenedInput, column: MetadataColumn, role: str
) -> MetadataColumn:
    join_context = JoinContext(
        context,
        make_directory=partial(context.make_scratch_directory, f"join-{role}"),
        use_cluster=not context.executor.shares_memory,
        max_rows=descriptor.options.max_rows,
    )
    point_keys = get_point_keys(descriptor.inputs.points, descriptor.readers, opened_input.store)
    return pair_column(join_context, point_keys, column, role)


def _get_shard_lengths(descriptor: InputDescriptor, opened_input: OpenedInput) -> list[int]:
    if descriptor.is_streamed and opened_input.store is None:  # a preview, whose segments ignore the shards
        return [reader.n_rows or 0 for reader in descriptor.readers]
    shard_indexes = [get_shard_index(partition.first_row_key) for partition in opened_input.partitions]
    row_counts = [partition.n_rows for partition in opened_input.partitions]
    return list(map(int, np.bincount(shard_indexes, row_counts)))


def _check_row_count(descriptor: InputDescriptor, opened_input: OpenedInput, column: MetadataColumn) -> None:
    is_truncated = opened_input.n_rows == descriptor.options.max_rows
    column.check_row_count(opened_input.n_rows, opened_input.name, may_be_longer=is_truncated)
