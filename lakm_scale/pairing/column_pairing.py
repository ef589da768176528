"""Pair labels or weights with the points: by id or row number where both sides have one, and otherwise by position."""

import copy
from collections.abc import Sequence

from lakm_scale.formats.discovery.shard_order import Shard, check_shard_order
from lakm_scale.formats.labels.column import ColumnShard, MetadataColumn
from lakm_scale.formats.reader import Reader
from lakm_scale.pairing.id_scans import compare_ids, estimate_id_bytes, summarize_ids
from lakm_scale.pairing.join_context import JoinContext
from lakm_scale.pairing.key_selection import (
    JoinKeys,
    are_equal_indexes,
    is_dask_index,
    is_row_column,
    make_ambiguous_index_error,
    select_join_keys,
)
from lakm_scale.pairing.keys import PointKeys, get_id_candidates, is_id_like, is_implicit
from lakm_scale.pairing.store_order import is_order_confirmed

_NUMBER_BYTES = 8  # of an integer id, a row number or a value in the files of a join
_JOIN_OVERHEAD_BYTES = 2**14  # for the headers of the files of a small join


def pair_column(context: JoinContext, points: PointKeys, column: MetadataColumn, role: str) -> MetadataColumn:
    """Return `column` in the row order of `points`. A row without a match gets a null.

    Parameters
    ----------
    context : JoinContext
    points : PointKeys
    column : MetadataColumn
    role : {"labels", "weights"}
        For messages.
    """
    keys = select_join_keys(context, points, get_id_candidates(column), len(column), role)
    column = column.drop_ids()
    if keys is None:
        _check_positions_defined(points, column.shard_names, role)
        return column
    if keys.are_row_numbers and points.source is not None:
        _check_positions_defined(points, (), role)
    with context.job.profile_phase("join"):
        shard_lengths = compare_ids(context, keys.point_ids, keys.value_ids)
        if shard_lengths is None:
            column, shard_lengths = _join_column(context, keys, column, role)
    has_reader_shards = len(shard_lengths) == len(points.readers) and not points.has_segment_ids
    if not has_reader_shards or context.max_rows is not None:
        shard_lengths = []
    shards = tuple(ColumnShard(column.name, length) for length in shard_lengths)
    return copy.replace(column, shards=shards, possible_header=None)


def _check_positions_defined(points: PointKeys, value_shards: Sequence[Shard], role: str) -> None:
    """Raise an `InputError` if the position of a row or of a value depends on a `shard_order` that was not given."""
    source = points.source
    if source and source.store and is_order_confirmed(source.store, value_shards, source.options.shard_order, role):
        return
    check_shard_order(points.shards, value_shards, role)


def _join_column(
    context: JoinContext, keys: JoinKeys, column: MetadataColumn, role: str
) -> tuple[MetadataColumn, list[int]]:
    """Return the joined column, and the row count of each shard of the points."""
    from lakm_scale.pairing.id_join import join_by_id  # it imports pyarrow, which most fits do not need

    result = join_by_id(context, keys.point_ids, keys.value_ids, column)
    has_one_implicit_side = is_implicit(keys.point_ids) != is_implicit(keys.value_ids)
    could_be_positional = has_one_implicit_side and sum(result.shard_lengths) == len(column)
    if result.unmatched_count and could_be_positional and summarize_ids(keys.value_ids) is not None:
        raise make_ambiguous_index_error(keys, role)
    return MetadataColumn(column.name, result.values, unmatched_count=result.unmatched_count), result.shard_lengths


def estimate_join_bytes(points: PointKeys, row_count: int, column: MetadataColumn) -> int:
    """Estimate the peak scratch space of `pair_column` for `row_count` points; 0 if it pairs by position.

    Only the first block of the ids of `column` is read, so a join is assumed wherever both sides may have keys.
    """
    has_point_keys = points.ids or points.index or points.dropped_columns
    candidates = [
        ids
        for ids in get_id_candidates(column)
        if is_row_column(ids) or (has_point_keys and (is_id_like(ids) or ids.column_name in points.key_names))
    ]
    if not candidates or (points.index and are_equal_indexes(points.index, candidates[0])):
        return 0
    id_bytes = max(_NUMBER_BYTES if is_dask_index(ids) else estimate_id_bytes(ids) for ids in candidates)
    return estimate_table_join_bytes(row_count, len(column), id_bytes)


def estimate_table_join_bytes(point_count: int, value_count: int, id_bytes: int = _NUMBER_BYTES) -> int:
    """Estimate the peak scratch space of a join of two tables of these lengths, whose ids take `id_bytes` each."""
    # Each id is in a run and, with its row number, in a hash partition. Each value is in a spool and in a partition.
    key_bytes = 2 * id_bytes + _NUMBER_BYTES
    return (point_count + value_count) * key_bytes + value_count * 3 * _NUMBER_BYTES + _JOIN_OVERHEAD_BYTES


def check_label_row_counts(
    column: MetadataColumn, readers: Sequence[Reader], shard_lengths: list[int], max_rows: int | None
) -> None:
    """Compare the label counts with `shard_lengths`, the last of which `max_rows` may have truncated."""
    row_count = sum(shard_lengths)
    is_truncated = row_count == max_rows
    for shard_index, length in enumerate(shard_lengths[:-1] if is_truncated else shard_lengths):
        column.check_shard_row_count(readers, shard_index, length)
    other_shards = f" with {len(readers) - 1:,} more" if len(readers) > 1 else ""
    column.check_row_count(row_count, readers[0].name + other_shards, may_be_longer=is_truncated)
