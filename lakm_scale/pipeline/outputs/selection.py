"""`find_representatives` and `sample_balanced`: one pass selects row numbers, and then only those rows are read."""

import json
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.algorithms.curation.row_selection import CANDIDATE_DTYPE, SelectionRule, select_rows
from lakm_scale.dataset.partitions import Partition, ScanOptions
from lakm_scale.dataset.passes import get_scan_options
from lakm_scale.dataset.source_rows.columns import SourceColumns
from lakm_scale.errors import InputError
from lakm_scale.execution.reduction import Reduction
from lakm_scale.formats.tabular.encoding import get_table_suffix
from lakm_scale.formats.tabular.output import write_table
from lakm_scale.io.atomic_output import check_file_replaceable
from lakm_scale.io.locations import Location, LocationLike
from lakm_scale.pipeline.outputs.model_rows import (
    CLUSTER_COLUMN,
    DISTANCE_COLUMN,
    ModelRows,
    OutputRequest,
    build_output_request,
    open_model_rows,
)
from lakm_scale.pipeline.validation import check_count, make_rng

_ROW_COLUMN = "row"
_HASH_SEED_LIMIT = 2**62  # a row number is added to it
_RESULT_COPIES = 3  # the rows of each partition, their concatenation, and that in the final order
_TEXT_BATCH_ROWS = 1024  # converted to Python objects at once


def find_representatives(
    model: Any,
    X: Any,
    n_rows: int = 5,
    *,
    out: LocationLike | None = None,
    use_fit_labels: bool | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pa.Table:
    """Return the rows of each cluster that are nearest to its center. Ties go to the earlier row.

    Parameters
    ----------
    model : fitted estimator, or the directory of a saved model
    X : numeric array-like of shape (n_samples, n_features), data frame, store or path
    n_rows : int, default 5
        The number of rows for each cluster. A smaller cluster gives all of its rows.
    out : path ending in .parquet, .csv or .tsv, optional
        Also write the table to this file.
    use_fit_labels, overwrite, **options
        As for `partition_rows`.

    Returns
    -------
    pyarrow.Table
        The columns that `partition_rows` writes, in its row order, without outliers and skipped rows. A table that has
        no id column also gets `row`, the input row number.
    """
    rule = SelectionRule(_check_row_count(n_rows), is_per_cluster=True)
    return _select_table(build_output_request(model, X, use_fit_labels, options), rule, out, overwrite)


def sample_balanced(
    model: Any,
    X: Any,
    n_rows: int,
    *,
    random_state: Any = 0,
    out: LocationLike | None = None,
    use_fit_labels: bool | None = None,
    overwrite: bool = False,
    **options: Any,
) -> pa.Table:
    """Return a random sample without replacement that is spread as evenly as possible over the clusters.

    A cluster that is too small gives all of its rows, and the counts of the other clusters differ by at most one.

    Parameters
    ----------
    model, X, out, use_fit_labels, overwrite, **options
        As for `find_representatives`.
    n_rows : int
        The number of rows in all. The sample is smaller only if fewer rows have a cluster.
    random_state : int, NumPy generator or None, default 0
        For one seed, the sample depends only on the rows and their order, and contains every smaller sample.

    Returns
    -------
    pyarrow.Table
        As for `find_representatives`.
    """
    hash_seed = int(make_rng(random_state).integers(_HASH_SEED_LIMIT))
    rule = SelectionRule(_check_row_count(n_rows), is_per_cluster=False, hash_seed=hash_seed)
    return _select_table(build_output_request(model, X, use_fit_labels, options), rule, out, overwrite)


def _check_row_count(n_rows: Any) -> int:
    row_count = check_count("n_rows", n_rows)
    if row_count is None:
        raise InputError("n_rows must be a positive integer, got None.")
    return row_count


def _select_table(request: OutputRequest, rule: SelectionRule, out: LocationLike | None, overwrite: bool) -> pa.Table:
    location = None if out is None else request.resolve_output(out)
    if location is not None:
        get_table_suffix(location)  # raises for an unsupported suffix
        check_file_replaceable(location, overwrite)
    with open_model_rows(request) as rows:
        context = rows.context
        max_rows = rule.count_max_rows(rows.dataset.n_rows, rows.labeler.n_clusters)
        result_bytes = _RESULT_COPIES * max_rows * (rows.columns.row_bytes + CANDIDATE_DTYPE.itemsize)
        context.budget.get_thread_count(rows.dataset.task_bytes, result_bytes)  # raises before any row is read
        with context.profile_phase("select"):
            selected = np.sort(select_rows(context, rows.dataset, rows.labeler, rule), order="row")
        with context.profile_phase("read"), context.memory.reserve(result_bytes // _RESULT_COPIES):
            table = _read_rows(rows, selected["row"])
    if rows.columns.has_key:
        table = table.rename_columns(rows.get_output_names())
    else:
        table = table.rename_columns(rows.get_output_names(_ROW_COLUMN))
        table = table.add_column(0, _ROW_COLUMN, pa.array(selected["row"]))
    table = table.append_column(CLUSTER_COLUMN, rows.labels.values.take(selected["cluster"]))
    table = table.append_column(DISTANCE_COLUMN, pa.array(selected["distance"]))
    table = table.take(np.lexsort([selected["distance"], selected["cluster"]]))
    if location is not None:
        _write_selection(location, table, overwrite)
    return table


class _PartitionRows(NamedTuple):
    partition: Partition
    positions: np.ndarray  # ascending


def _read_rows(rows: ModelRows, row_numbers: np.ndarray) -> pa.Table:
    """Return the source columns of the ascending `row_numbers`."""
    dataset = rows.dataset
    bounds = np.searchsorted(row_numbers, [partition.first_row for partition in dataset.partitions[1:]])
    tasks = [
        _PartitionRows(partition, numbers - partition.first_row)
        for partition, numbers in zip(dataset.partitions, np.split(row_numbers, bounds), strict=True)
        if len(numbers)
    ]
    if not tasks:
        return rows.columns.schema.empty_table()
    take_rows = partial(_take_rows, rows.columns, get_scan_options(rows.context, dataset))
    taken_bytes = _RESULT_COPIES * rows.columns.row_bytes * max(len(task.positions) for task in tasks)
    reduction = Reduction.collect(take_rows, work_bytes=dataset.task_bytes + taken_bytes)
    return pa.concat_tables(rows.context.run(reduction, tasks, [task.partition.n_rows for task in tasks]))


def _take_rows(columns: SourceColumns, scan_options: ScanOptions, task: _PartitionRows) -> pa.Table:
    return columns.take(task.partition, scan_options, task.positions)


def _write_selection(location: Location, table: pa.Table, overwrite: bool) -> None:
    if get_table_suffix(location) == ".parquet":
        write_table(location, [dict(zip(table.column_names, table.columns, strict=True))], overwrite)
        return
    batches = (table[start : start + _TEXT_BATCH_ROWS] for start in range(0, len(table) or 1, _TEXT_BATCH_ROWS))
    cells = (dict(zip(batch.column_names, map(_to_cells, batch.columns), strict=True)) for batch in batches)
    write_table(location, cells, overwrite)


def _to_cells(column: pa.ChunkedArray) -> Any:
    """CSV has no type for nested values or bytes, so they become JSON and hexadecimal digits."""
    data_type = column.type
    is_bytes = pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type)
    if pa.types.is_nested(data_type):
        to_text: Any = partial(json.dumps, default=_format_value, ensure_ascii=False)
    elif is_bytes or pa.types.is_fixed_size_binary(data_type) or isinstance(data_type, pa.BaseExtensionType):
        to_text = _format_value
    else:
        return column
    return pa.array([None if value is None else to_text(value) for value in column.to_pylist()], pa.large_string())


def _format_value(value: Any) -> str:
    return value.hex() if isinstance(value, bytes) else str(value)
