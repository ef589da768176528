"""Read chosen row groups of a Parquet file, with every column or only as points."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.tabular.parquet_table import ParquetTable, _parse_partition_values
from lakm_scale.formats.tabular.table import ColumnRoles
from lakm_scale.io.prefetch import READ_BLOCK_BYTES
from lakm_scale.kernels.rows.grouping import stack_columns

_HEAD_ROWS = 64  # decoded to measure a row, whose encoded size can be far smaller
_BATCH_BYTES = 2 * READ_BLOCK_BYTES
_MAX_BATCH_ROWS = 2**14  # text can be longer than any estimate


class RowGroup(NamedTuple):
    number: int
    first_row: int  # in its file
    n_rows: int
    row_bytes: int  # the estimated mean, once decoded


class ParquetRowGroups(ParquetTable):
    """The file of `table`, whose columns have `roles`, read as points of `dtype`.

    Attributes
    ----------
    schema : pyarrow.Schema
        The stored columns, followed by the Hive partition keys of the file's path.
    """

    def __init__(self, table: ParquetTable, roles: ColumnRoles, options: ReadOptions, dtype: np.dtype) -> None:
        vars(self).update(vars(table))
        self._features = self._inspect_features(roles, options)
        self._dtype = dtype
        self._may_round = options.dtype is not None
        with self._open() as parquet:
            self.schema = parquet.schema_arrow
        path_values = _parse_partition_values(self.name)
        self._path_values = {key: value for key, value in path_values.items() if key not in self.schema.names}
        for key, value in self._path_values.items():
            self.schema = self.schema.append(pa.field(key, pa.scalar(value).type))

    @property
    def path_keys(self) -> list[str]:
        return list(self._path_values)

    def list_row_groups(self, max_rows: int) -> list[RowGroup]:
        """Return the non-empty row groups that hold the first `max_rows` rows. The last is truncated to them."""
        groups = []
        first_row = 0
        with self._open() as parquet:
            head = next(iter(parquet.iter_batches(_HEAD_ROWS, use_threads=False)))
            for number in range(parquet.metadata.num_row_groups):
                metadata = parquet.metadata.row_group(number)
                n_rows = min(metadata.num_rows, max_rows - first_row)
                if n_rows:
                    row_bytes = max(metadata.total_byte_size // metadata.num_rows, head.nbytes // len(head), 1)
                    groups.append(RowGroup(number, first_row, n_rows, row_bytes))
                    first_row += n_rows
        return groups

    def iter_tables(self, groups: Sequence[RowGroup], features_only: bool = False) -> Iterator[tuple[int, pa.Table]]:
        """Yield the rows of `groups` in tables of a few megabytes, each with the index of its first row in the file."""
        names = [self.column_names[feature.column] for feature in self._features] if features_only else None
        with self._open() as parquet:
            for group in groups:
                batch_rows = min(max(_BATCH_BYTES // group.row_bytes, 1), _MAX_BATCH_ROWS)
                start = group.first_row
                stop = start + group.n_rows
                for batch in parquet.iter_batches(batch_rows, [group.number], names, use_threads=False):
                    table = pa.Table.from_batches([batch[: stop - start]])
                    for key, value in self._path_values.items():
                        table = table.append_column(key, pa.repeat(value, len(table)))
                    yield start, table
                    start += len(table)
                    if start == stop:
                        break

    def extract_points(self, table: pa.Table, first_row: int) -> np.ndarray:
        """Return the (n_rows, n_features) points of an item of `iter_tables`."""
        matrices = [
            self._convert_to_matrix(
                feature, table[self.column_names[feature.column]].chunk(0), self._dtype, self._may_round, first_row
            )
            for feature in self._features
        ]
        return matrices[0] if len(matrices) == 1 else stack_columns(matrices, len(table), self._dtype)
