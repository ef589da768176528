"""Partition the shards of a table by row group, so that passes read Parquet in place, and outputs all its columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.chunking import get_chunking
from lakm_scale.dataset.input.opened_input import OpenedInput
from lakm_scale.dataset.partitions import Partition, RawBlock, ScanOptions
from lakm_scale.dataset.source_rows.columns import SourceBatch, SourceColumns
from lakm_scale.dataset.source_rows.schemas import conform_table, unify_schemas
from lakm_scale.dataset.source_rows.spooling import spool_table
from lakm_scale.errors import InputError
from lakm_scale.execution.context import JobContext
from lakm_scale.execution.reduction import Reduction
from lakm_scale.formats.tabular.parquet_row_groups import ParquetRowGroups, RowGroup
from lakm_scale.formats.tabular.parquet_table import ParquetTable
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.kernels.rows.grouping import make_row_key
from lakm_scale.limits import MAX_PARTITION_ROWS


@dataclass(frozen=True, kw_only=True)
class RowGroupPartition(Partition):
    """Consecutive row groups of one Parquet file."""

    file: ParquetRowGroups
    groups: Sequence[RowGroup]

    def get_positions(self, first_row_in_file: int, n_rows: int) -> np.ndarray:
        start = first_row_in_file - self.groups[0].first_row
        return np.arange(start, start + n_rows, dtype=np.uint32)

    def read_raw_blocks(self, scan_options: ScanOptions) -> Iterator[RawBlock]:
        for start, table in self.file.iter_tables(self.groups, features_only=True):
            yield self.file.extract_points(table, start), self.get_positions(start, len(table)), None


@dataclass(frozen=True)
class TableColumns(SourceColumns):
    """Every column of a table."""

    def iter_batches(self, partition: Partition, scan_options: ScanOptions) -> Iterator[SourceBatch]:
        assert isinstance(partition, RowGroupPartition)
        for start, table in partition.file.iter_tables(partition.groups):
            points = partition.file.extract_points(table, start)
            columns = conform_table(table, self.schema, partition.name)
            yield SourceBatch(columns, points, partition.get_positions(start, len(table)))

    def iter_columns(
        self, partition: Partition, scan_options: ScanOptions, positions: np.ndarray
    ) -> Iterator[tuple[pa.Table, np.ndarray]]:
        """Only the row groups that contain `positions` are read."""
        assert isinstance(partition, RowGroupPartition)
        starts = np.array([group.first_row for group in partition.groups])
        indices = np.unique(np.searchsorted(starts - starts[0], positions, "right") - 1)
        for start, table in partition.file.iter_tables([partition.groups[index] for index in indices]):
            yield conform_table(table, self.schema, partition.name), partition.get_positions(start, len(table))


class _ShardFile(NamedTuple):
    file: ParquetRowGroups
    groups: list[RowGroup]
    text_columns: list[str]  # whose type was inferred from text or from Python objects, so that it may vary


def open_table_rows(
    context: JobContext, readers: Sequence[TableReader], partition_bytes: int, on_workers: bool
) -> tuple[OpenedInput, TableColumns]:
    """Partition the shards of a table. Those that are not Parquet are first copied to scratch space.

    Parameters
    ----------
    context : JobContext
    readers : sequence of TableReader
    partition_bytes : int
        The most decoded bytes in a partition of several row groups.
    on_workers : bool
        Whether the job's executor can run `readers`. Otherwise this process does.
    """
    first = readers[0]
    is_parquet = all(isinstance(reader.table, ParquetTable) for reader in readers)
    open_shard = partial(_open_shard, "" if is_parquet else context.make_scratch_directory("tables"))
    with context.profile_phase("open"):
        shards = context.run(Reduction.collect(open_shard, is_local=not on_workers), readers)
    files = [file for shard in shards for file in shard]
    if not files:
        raise InputError(f"{first.name} holds no rows.")
    text_columns = {name for file in files for name in file.text_columns}
    schema = unify_schemas([(file.file.name, file.file.schema) for file in files], text_columns)
    n_bytes = sum(group.n_rows * group.row_bytes for file in files for group in file.groups)
    partitions = _make_partitions(shards, min(partition_bytes, n_bytes // get_chunking().min_segment_count))
    opened_input = OpenedInput(first.name, partitions, first.n_features, first.dtype)
    return opened_input, TableColumns(schema, first.has_ids, n_bytes // opened_input.n_rows)


def _open_shard(spool_directory: str, reader: TableReader) -> list[_ShardFile]:
    if isinstance(reader.table, ParquetTable):
        assert reader.n_rows is not None
        file = ParquetRowGroups(reader.table, reader.roles, reader.options, reader.dtype)
        return [_ShardFile(file, file.list_row_groups(reader.n_rows), file.path_keys)]
    files = []
    for path in spool_table(spool_directory, reader):
        table = ParquetTable(InputFile(reader.name, path, ScratchSpace(Path(spool_directory))))
        assert table.n_rows is not None
        file = ParquetRowGroups(table, reader.roles, reader.options, reader.dtype)
        files.append(_ShardFile(file, file.list_row_groups(table.n_rows), file.schema.names))
    return files


def _make_partitions(shards: list[list[_ShardFile]], max_bytes: int) -> list[RowGroupPartition]:
    partitions = []
    first_row = 0
    for shard_index, shard in enumerate(shards):
        shard_start = first_row
        for file in shard:
            for groups in _pack_row_groups(file.groups, max_bytes):
                partition = RowGroupPartition(
                    name=file.file.name,
                    first_row=first_row,
                    row_in_shard=first_row - shard_start,
                    first_row_key=make_row_key(shard_index, first_row - shard_start),
                    n_rows=sum(group.n_rows for group in groups),
                    file=file.file,
                    groups=groups,
                )
                partitions.append(partition)
                first_row += partition.n_rows
    return partitions


def _pack_row_groups(groups: list[RowGroup], max_bytes: int) -> Iterator[list[RowGroup]]:
    packed: list[RowGroup] = []
    n_bytes = 0
    for group in groups:
        group_bytes = group.n_rows * group.row_bytes
        stop = group.first_row + group.n_rows
        if packed and (n_bytes + group_bytes > max_bytes or stop - packed[0].first_row > MAX_PARTITION_ROWS):
            yield packed
            packed = []
            n_bytes = 0
        packed.append(group)
        n_bytes += group_bytes
    yield packed
