"""Select the keys on which labels or weights are joined to the points, if there are any."""

from collections.abc import Sequence
from typing import NamedTuple

from lakm_scale.display.text import format_name_list
from lakm_scale.errors import InputError
from lakm_scale.formats.labels.row_ids import RowIds
from lakm_scale.formats.tabular.table import ID_NAME_PATTERN, LABEL_NAME_PATTERN
from lakm_scale.pairing.id_scans import compare_ids, summarize_ids
from lakm_scale.pairing.join_context import JoinContext
from lakm_scale.pairing.keys import (
    ROW_NUMBER_COLUMN,
    PointKeys,
    get_dropped_column_ids,
    get_row_number_ids,
    identifies_rows,
    is_id_like,
    is_implicit,
)


class JoinKeys(NamedTuple):
    point_ids: RowIds
    value_ids: RowIds
    are_row_numbers: bool = False  # one side counts its rows, so the order of its shards matters


def select_join_keys(
    context: JoinContext, points: PointKeys, candidates: Sequence[RowIds], value_count: int, role: str
) -> JoinKeys | None:
    """Return the keys of both sides, or None to pair by position. Ids take precedence over row numbers.

    `candidates` may identify the `value_count` values, and `role` names those in messages.
    """
    value_rows = next(filter(is_row_column, candidates), None)
    if points.ids is not None and is_row_column(points.ids):
        if value_rows is not None:
            are_keys = identifies_rows(points.ids) or identifies_rows(value_rows)
            return JoinKeys(points.ids, value_rows) if are_keys else None
        if points.source is None:  # the "points" are an export that is not in row order
            return JoinKeys(points.ids, get_row_number_ids(role, value_count), are_row_numbers=True)
    keys = _select_id_keys(points, [ids for ids in candidates if ids is not value_rows], role)
    if keys is None and value_rows is not None:
        return _select_row_number_keys(context, points, value_rows, role)
    return keys


def is_row_column(ids: RowIds) -> bool:
    return ids.column_name == ROW_NUMBER_COLUMN and ids.pandas_index is None


def _select_row_number_keys(context: JoinContext, points: PointKeys, value_rows: RowIds, role: str) -> JoinKeys | None:
    """The values have a `row` column, which holds the row numbers of the points if they are an export."""
    summary = summarize_ids(value_rows)
    if summary is None or summary.is_counter:
        return None
    subject = f"The column {ROW_NUMBER_COLUMN!r} of {value_rows.source_name}"
    remedy = f"remove that column to pair the {role} by position."
    if ROW_NUMBER_COLUMN in points.dropped_columns:
        if points.readers and compare_ids(context, get_dropped_column_ids(points, ROW_NUMBER_COLUMN), value_rows):
            return None
        raise InputError(
            f"{subject} may hold row numbers of {points.name}, or values of its column of the same name. Read the "
            f"points with id_column={ROW_NUMBER_COLUMN!r} (--id-column {ROW_NUMBER_COLUMN}) to join the two columns, "
            f"or sort the {role} as the points are and {remedy}"
        )
    # A stream is assumed to have one row for each value. Its row count is checked once it has been read.
    row_count = points.row_count or min(summary.row_count, context.max_rows or summary.row_count)
    is_in_range = summary.min_id >= 0 and (summary.max_id < row_count or row_count == context.max_rows)
    if is_in_range:
        return JoinKeys(get_row_number_ids(points.name, row_count), value_rows, are_row_numbers=True)
    if summary.is_ascending:  # the points are the same subset of an earlier table, or else the counts differ
        return None
    if points.row_count is None:
        remedy = f"convert the points first and give the {role} with the store, or {remedy}"
    raise InputError(
        f"{subject} is not sorted and runs from {summary.min_id:,} to {summary.max_id:,}, but the row numbers of "
        f"{points.name} are taken to run from 0 to {row_count - 1:,}. Correct the numbers, or {remedy}"
    )


def _select_id_keys(points: PointKeys, candidates: Sequence[RowIds], role: str) -> JoinKeys | None:
    value_index = next((ids for ids in candidates if ids.pandas_index is not None), None)
    if value_index and points.index and value_index.column_name == points.index.column_name:
        return _select_index_keys(points, value_index, role)
    by_name = {ids.column_name: ids for ids in candidates if not is_implicit(ids) or ids.column_name == "index"}
    for named_ids in filter(None, (points.ids, points.index)):
        if named_ids.column_name is not None and named_ids.column_name in by_name:
            return JoinKeys(named_ids, by_name[named_ids.column_name])
    id_like = [ids for ids in candidates if is_id_like(ids)]
    explicit = [ids for ids in id_like if not is_implicit(ids)]
    if points.ids is None or is_implicit(points.ids):
        for ids in explicit:
            if ids.column_name in points.dropped_columns and points.readers:
                return JoinKeys(get_dropped_column_ids(points, str(ids.column_name)), ids)
        _check_no_dropped_id_column(points, explicit, role)
    if value_index and points.index:
        return _select_index_keys(points, value_index, role)
    point_ids = points.ids or points.index
    if point_ids is None or not id_like or not identifies_rows(point_ids):
        return None
    if len(explicit) > 1 and "id" not in by_name:
        names = format_name_list([str(ids.column_name) for ids in explicit])
        raise InputError(
            f"{explicit[0].source_name} has several id columns: {names}. "
            f"Rename the one that holds the ids of {points.name} to 'id'."
        )
    value_ids = by_name.get("id") or (explicit or id_like)[0]
    return JoinKeys(point_ids, value_ids) if identifies_rows(value_ids) else None


def _check_no_dropped_id_column(points: PointKeys, explicit: Sequence[RowIds], role: str) -> None:
    """Refuse to pair by position if the points were read without an id column that the values have."""
    for ids in explicit:
        for name in points.dropped_columns:
            # Exports name their id column "id", whatever its name was among the points.
            is_alias = ids.column_name == "id" and points.ids is None and ID_NAME_PATTERN.fullmatch(name)
            if name == ids.column_name or (is_alias and not LABEL_NAME_PATTERN.fullmatch(name)):
                action = "Pass" if points.readers else "Convert the points again with"
                raise InputError(
                    f"{ids.source_name} has the id column {ids.column_name!r}, but the column {name!r} of "
                    f"{points.name} is not its id column. {action} id_column={name!r} (--id-column {name}) to join "
                    f"by id, or give {role} without ids to pair them by position."
                )


def _select_index_keys(points: PointKeys, value_ids: RowIds, role: str) -> JoinKeys | None:
    """Both sides have a pandas index. A default index may be the original one, or a new one that means nothing."""
    point_ids = points.index
    assert point_ids is not None
    if are_equal_indexes(point_ids, value_ids):
        return None
    point_summary = summarize_ids(point_ids)
    value_summary = summarize_ids(value_ids)
    is_point_default = point_ids.column_name is None and point_summary is not None and point_summary.is_row_number
    is_value_default = value_ids.column_name is None and value_summary is not None and value_summary.is_row_number
    if not (is_point_default or is_value_default):
        return JoinKeys(point_ids, value_ids)
    if is_point_default and not is_value_default and points.ids and identifies_rows(value_ids, value_summary):
        return JoinKeys(points.ids, value_ids)
    default = point_summary if is_point_default else value_summary
    other = value_summary if is_point_default else point_summary
    assert default is not None
    if other is None or other.is_counter or other.min_id < 0 or other.max_id >= default.row_count:
        return None
    if other.row_count != default.row_count:  # one side is a subset of the other
        return JoinKeys(point_ids, value_ids)
    if (other.min_id, other.max_id) == (0, default.row_count - 1):
        raise make_ambiguous_index_error(JoinKeys(point_ids, value_ids), role)
    return None


def is_dask_index(ids: RowIds) -> bool:
    return hasattr(ids.pandas_index, "npartitions")


def are_equal_indexes(left: RowIds, right: RowIds) -> bool:
    """Return whether both are the same pandas index. Dask indexes are not computed, and count as different."""
    are_loaded = all(ids.pandas_index is not None and not is_dask_index(ids) for ids in (left, right))
    return are_loaded and bool(left.pandas_index.equals(right.pandas_index))


def make_ambiguous_index_error(keys: JoinKeys, role: str) -> InputError:
    return InputError(
        f"The index of {keys.value_ids.source_name} differs from that of {keys.point_ids.source_name}, and one of them "
        f"is an unnamed integer index, which may or may not hold ids. To pair the {role} by position, give them "
        "without an index (Series.to_numpy(), or to_csv(index=False)). To join by id, name the index on both sides "
        "(rename_axis('id'))."
    )
