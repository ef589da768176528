"""The `Table` of a Parquet file."""

import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from lakm_scale.errors import InputError
from lakm_scale.formats.tabular.arrow_tables import ArrowTable
from lakm_scale.io.access_errors import is_access_error, redact_credentials
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.prefetch import READ_BLOCK_BYTES

_NULL_PARTITION_VALUE = "__HIVE_DEFAULT_PARTITION__"
_LOCAL_BUFFER_BYTES = 2**16  # for each column; a local read is cheap, and a table may have thousands of columns


class ParquetTable(ArrowTable):
    """A Parquet `file`. A `label_column` that it lacks may be a Hive partition key in its path, as in `label=3/`.

    `first_table` is the first shard of the same input, if this is a later one.
    """

    def __init__(self, file: InputFile, label_column: Any = None, first_table: Any = None) -> None:
        self.name = file.name
        self._file = file.to_uncompressed()
        with self._open() as parquet:
            schema = parquet.schema_arrow
            self.n_rows = parquet.metadata.num_rows
            stored_names = schema.names
            self._index_names = (schema.pandas_metadata or {}).get("index_columns", [])
            layout = (schema, _compute_mean_list_lengths(parquet.metadata))
        self._layout = layout if first_table is None else None
        if len(set(stored_names)) < len(stored_names) or not stored_names:
            raise InputError(f"{self.name} must have columns with distinct names. Rename them, and write it again.")
        partition_values = _parse_partition_values(file.name)
        self._partition_columns = {
            key: value for key, value in partition_values.items() if key == label_column and key not in stored_names
        }
        self.column_names = [*stored_names, *self._partition_columns]
        if isinstance(first_table, ParquetTable) and first_table._layout == layout and not self._partition_columns:
            self.reuse_features(first_table, schema)

    @property
    def has_text_partition(self) -> bool:
        return any(isinstance(value, str) for value in self._partition_columns.values())

    def use_text_partitions(self) -> None:
        self._partition_columns = {
            key: None if value is None else str(value) for key, value in self._partition_columns.items()
        }

    def is_index_column(self, column: int) -> bool:
        return self.column_names[column] in self._index_names or super().is_index_column(column)

    def get_stored_value_bytes(self, column: int) -> int:
        """The mean is that of the row group in which it is largest."""
        name = self.column_names[column]
        with self._open() as parquet:
            metadata = parquet.metadata
            leaves = [leaf for leaf in range(metadata.num_columns) if metadata.schema.column(leaf).path == name]
            groups = map(metadata.row_group, range(metadata.num_row_groups))
            sizes = (
                group.column(leaf).total_uncompressed_size // group.num_rows
                for group in groups
                for leaf in leaves
                if group.num_rows
            )
            return int(max(sizes, default=0))

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        with self._open() as parquet:
            batch = next(self._iter_batches(parquet, columns, n_rows), None)
            return self._select_columns(batch or pa.RecordBatch.from_pylist([], parquet.schema_arrow), columns)

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        with self._open() as parquet:
            for batch in self._iter_batches(parquet, columns, n_rows):
                yield self._select_columns(batch, columns)

    def _iter_batches(self, parquet: Any, columns: list[int], n_rows: int) -> Iterator[Any]:
        names = [self.column_names[column] for column in columns]
        stored_names = [name for name in names if name not in self._partition_columns]
        return iter(parquet.iter_batches(n_rows, columns=stored_names, use_threads=False))

    def _select_columns(self, batch: Any, columns: list[int]) -> list[Any]:
        for name, value in self._partition_columns.items():
            batch = batch.append_column(name, pa.repeat(value, len(batch)))
        return list(batch.select([self.column_names[column] for column in columns]).columns)

    @contextmanager
    def _open(self) -> Iterator[Any]:
        is_mappable = self._file.is_mappable
        with self._file.open() as stream:
            try:
                with (
                    pa.OSFile(self._file.path) if is_mappable else nullcontext(stream) as source,
                    pq.ParquetFile(
                        source,
                        buffer_size=_LOCAL_BUFFER_BYTES if is_mappable else READ_BLOCK_BYTES,
                        pre_buffer=False,
                        page_checksum_verification=True,
                    ) as parquet,
                ):
                    yield parquet
            except InputError:
                raise
            except (pa.ArrowException, OSError, ValueError) as error:
                if is_access_error(error):
                    raise
                raise InputError(
                    f"{self.name} is damaged, truncated or not Parquet ({redact_credentials(str(error))}). "
                    "Download or write it again."
                ) from None


def _compute_mean_list_lengths(metadata: Any) -> list[float]:
    """Return the values per row of each leaf column in the first row group."""
    if not metadata.num_row_groups:
        return []
    group = metadata.row_group(0)
    return [group.column(leaf).num_values / max(group.num_rows, 1) for leaf in range(group.num_columns)]


def _parse_partition_values(path: str) -> dict[str, int | str | None]:
    """Return the value of each `key=value` directory in `path`. A canonical integer that fits int64 is converted."""
    values: dict[str, int | str | None] = {}
    for key, quoted_text in re.findall(r"/([^/=]+)=([^/]*)(?=/)", path):
        text = unquote(quoted_text)
        value = int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text
        values[unquote(key)] = None if text == _NULL_PARTITION_VALUE else value
    return values
