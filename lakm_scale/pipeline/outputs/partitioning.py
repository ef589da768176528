"""`partition_rows`: write the rows of an input as Parquet, grouped by cluster.

It is an external merge sort. One pass labels the rows and writes them to sorted files in scratch space. Each output
task then merges one range of keys from those files. Ranges have about equal bytes, so a large cluster spans several.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakm_scale.algorithms.curation.row_labeler import RowLabeler
from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.partitions import Partition, ScanOptions
from lakm_scale.dataset.passes import get_scan_options
from lakm_scale.dataset.sorting.merging import KeyRange, SortBudget, plan_key_ranges
from lakm_scale.dataset.sorting.sorted_files import (
    KEY_COLUMN_COUNT,
    KEY_DTYPE,
    SortedFile,
    compute_sort_order,
    consolidate_tables,
    get_key_columns,
    make_keyed_table,
    make_row_taker,
    write_sorted_file,
)
from lakm_scale.dataset.source_rows.columns import SourceColumns
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.execution.reduction import Reduction
from lakm_scale.execution.resources import SCRATCH_OPTION, check_disk_space
from lakm_scale.io.atomic_output import stage_output
from lakm_scale.io.locations import Location, LocationLike, supports_rename, write_atomically
from lakm_scale.pipeline.outputs.layouts import (
    LAYOUTS,
    get_directory_name,
    is_partition_directory,
    make_writer_options,
    select_layout,
    write_marker,
)
from lakm_scale.pipeline.outputs.model_rows import (
    CLUSTER_COLUMN,
    DISTANCE_COLUMN,
    ModelRows,
    build_output_request,
    open_model_rows,
)
from lakm_scale.pipeline.validation import check_choice

_MIN_FILE_NUMBER_DIGITS = 5


def partition_rows(
    model: Any,
    X: Any,
    out: LocationLike,
    *,
    layout: str = "auto",
    use_fit_labels: bool | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Write every row of `X` to a directory of Parquet files, sorted by cluster and then by distance to its center.

    The files have the source columns, `cluster` and `distance`. The source columns of a table are all of its columns,
    and those of an array or a store are `id` (or `row`) and `vector`. One that is named `cluster` or `distance` gets
    the prefix `source_`. Outliers and skipped rows come last. Their cluster is -1 if the classes are other signed
    integers, and otherwise null. A skipped row has a null distance.

    Parameters
    ----------
    model : fitted estimator, or the directory of a saved model
    X : numeric array-like of shape (n_samples, n_features), data frame, store or path
    out : local path or object storage URL
        The directory. It appears complete or not at all.
    layout : {"auto", "hive", "sorted"}, default "auto"
        "hive" writes a directory `cluster=LABEL` for each cluster. "sorted" writes consecutive files, whose row-group
        statistics let readers skip other clusters. "auto" is "hive" for up to 1,024 clusters whose labels readers can
        recover from directory names.
    use_fit_labels : bool, optional
        Group by `labels_` instead of by `predict(X)`. `X` must then be the input of the fit. By default, True
        for the input of a fit under `max_cluster_size` or `max_changed_fraction`, which one more pass recognizes.
    overwrite : bool, default False
        Whether to replace an earlier output of this function. Other directories are never replaced.
    **options
        Options for reading a file, as for `convert`, and `on_nonfinite`, `memory_limit`, `scratch_dir`, `client`,
        `n_jobs` and `progress`, which default to those of `model`.

    Returns
    -------
    dict
        `path`, `layout`, the numbers of `rows`, `unassigned_rows` and `files`, the sorted `classes` with their `sizes`
        in rows, and `renamed_columns`, which maps old names to new ones.
    """
    check_choice("layout", layout, LAYOUTS)
    request = build_output_request(model, X, use_fit_labels, options)
    location = request.resolve_output(out)
    classes = np.sort(request.model.classes).tolist()
    select_layout(layout, classes, len(classes))  # raises before any row is read
    with (
        stage_output(location, "partitioned data set", is_partition_directory, overwrite) as staged,
        open_model_rows(request) as rows,
    ):
        context = rows.context
        staged.mkdir()
        if supports_rename(staged):
            context.require_worker_access(staged)
        budget = SortBudget.from_context(context)
        scratch_directory = context.make_scratch_directory("sorted")
        sorted_rows = _write_sorted_files(rows, scratch_directory, budget)
        labels = rows.labels.values
        *sizes, unassigned_count = sorted_rows.cluster_sizes.tolist()
        layout = select_layout(layout, labels.to_pylist() if unassigned_count else classes, len(classes))
        key_ranges = plan_key_ranges(context, scratch_directory, sorted_rows.files, budget)
        file_names = _write_output_files(rows, staged, layout, key_ranges, budget)
        write_marker(staged, file_names)
    name_pairs = zip(rows.columns.schema.names, rows.get_output_names(), strict=True)
    return {
        "path": str(location),
        "layout": layout,
        "rows": rows.dataset.n_rows,
        "unassigned_rows": unassigned_count,
        "files": len(file_names),
        "classes": classes,
        "sizes": sizes,
        "renamed_columns": {name: new_name for name, new_name in name_pairs if name != new_name},
    }


class _SortedRows(NamedTuple):
    files: list[SortedFile]
    cluster_sizes: np.ndarray  # (n_clusters + 1,) int64; the last counts the rows without a cluster

    def merge(self, other: _SortedRows) -> _SortedRows:
        return _SortedRows(self.files + other.files, self.cluster_sizes + other.cluster_sizes)


def _write_sorted_files(rows: ModelRows, directory: str, budget: SortBudget) -> _SortedRows:
    context = rows.context
    dataset = rows.dataset
    scratch_bytes = dataset.n_rows * (rows.columns.row_bytes + KEY_DTYPE.itemsize)
    check_disk_space([(context.scratch_dir, scratch_bytes, SCRATCH_OPTION)])
    reduction = Reduction(
        partial(_sort_partition, rows.columns, rows.labeler, get_scan_options(context, dataset), directory, budget),
        _SortedRows.merge,
        state_bytes=np.int64().itemsize * rows.labeler.n_clusters,
        work_bytes=budget.task_bytes,
    )
    with context.profile_phase("sort"):
        return context.run(reduction, dataset.partitions, [partition.n_rows for partition in dataset.partitions])


def _sort_partition(
    columns: SourceColumns,
    labeler: RowLabeler,
    scan_options: ScanOptions,
    directory: str,
    budget: SortBudget,
    partition: Partition,
) -> _SortedRows:
    files = []
    cluster_sizes = np.zeros(labeler.n_clusters + 1, np.int64)
    tables: list[pa.Table] = []
    buffered_bytes = 0
    for batch, labeled in labeler.label_batches(partition, scan_options, columns.iter_batches(partition, scan_options)):
        if buffered_bytes >= budget.buffer_bytes:
            files.append(write_sorted_file(directory, consolidate_tables(tables), budget.interval_bytes))
            buffered_bytes = 0
        np.add.at(cluster_sizes, labeled.clusters, 1)
        row_numbers = partition.first_row + batch.positions.astype(np.int64)
        tables.append(make_keyed_table(labeled.clusters, labeled.distances, row_numbers, batch.columns))
        buffered_bytes += tables[-1].nbytes
    files.append(write_sorted_file(directory, consolidate_tables(tables), budget.interval_bytes))
    return _SortedRows(files, cluster_sizes)


class _OutputTask(NamedTuple):
    file_name: str
    key_range: KeyRange


@dataclass(frozen=True)
class _RangeWriter:
    """Writes one range of keys: one file, or under the Hive layout one file for each cluster in the range."""

    directory: Location
    is_hive: bool
    schema: pa.Schema
    writer_options: dict[str, Any]
    labels: pa.Array  # of each cluster number
    row_group_bytes: int

    def write_range(self, task: _OutputTask) -> list[str]:
        """Return the names of the files, relative to `directory`."""
        table = task.key_range.read()
        order = compute_sort_order(table)
        group_rows = max(len(table) * self.row_group_bytes // table.nbytes, 1)
        take_rows = make_row_taker(table)
        if not self.is_hive:
            self._write_file(task.file_name, take_rows, order, group_rows)
            return [task.file_name]
        clusters, starts = np.unique(table.column(0).to_numpy()[order], return_index=True)
        names = [f"{get_directory_name(label)}/{task.file_name}" for label in self.labels.take(clusters).to_pylist()]
        for name, (start, stop) in zip(names, pairwise([*starts, len(order)]), strict=True):
            self._write_file(name, take_rows, order[start:stop], group_rows)
        return names

    def _write_file(
        self, name: str, take_rows: Callable[[np.ndarray], pa.Table], order: np.ndarray, group_rows: int
    ) -> None:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, self.schema, **self.writer_options) as writer:
            for indices in np.array_split(order, -(-len(order) // group_rows)):
                raise_if_cancelled()
                group = take_rows(indices)
                clusters, distances, _ = get_key_columns(group)
                label_columns = [] if self.is_hive else [self.labels.take(clusters)]
                distance_column = pa.array(distances, mask=np.isinf(distances))
                columns = [*group.columns[KEY_COLUMN_COUNT:], *label_columns, distance_column]
                writer.write_table(pa.table(columns, schema=self.schema))
        file = self.directory / name
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, sink.getvalue(), durable=True)


def _write_output_files(
    rows: ModelRows, directory: Location, layout: str, key_ranges: list[KeyRange], budget: SortBudget
) -> list[str]:
    is_hive = layout == "hive"
    label_fields = [] if is_hive else [(CLUSTER_COLUMN, rows.labels.values.type)]
    source_fields = zip(rows.get_output_names(), rows.columns.schema.types, strict=True)
    schema = pa.schema([*source_fields, *label_fields, (DISTANCE_COLUMN, pa.float64())])
    row_group_bytes = get_chunking().get_chunk_bytes(budget.buffer_bytes)
    writer = _RangeWriter(directory, is_hive, schema, make_writer_options(schema), rows.labels.values, row_group_bytes)
    digit_count = max(len(str(len(key_ranges))), _MIN_FILE_NUMBER_DIGITS)
    tasks = [_OutputTask(f"part-{index:0{digit_count}}.parquet", item) for index, item in enumerate(key_ranges)]
    row_counts = np.diff(np.linspace(0, rows.dataset.n_rows, len(tasks) + 1).astype(np.int64))  # for progress only
    reduction = Reduction(writer.write_range, work_bytes=budget.task_bytes, combine_on_client=True)
    with rows.context.profile_phase("write"):
        return rows.context.run(reduction, tasks, row_counts.tolist())
