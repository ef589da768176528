"""The base class of Arrow tables that can only be read from their first row on."""

from collections.abc import Generator, Iterable
from contextlib import closing
from typing import Any

import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.tabular.arrow_tables import ArrowTable

_MIN_BLOCK_FRACTION = 0.25  # of the requested rows; shorter batches are concatenated, since each block has a fixed cost


class SequentialTable(ArrowTable):
    """A table whose subclass calls `set_schema` and implements `iter_column_blocks`."""

    schema: Any

    def set_schema(self, schema: Any) -> None:
        """Set `schema` and `column_names`, or raise `InputError` if the names do not identify the columns."""
        if len(set(schema.names)) < len(schema.names) or not schema.names:
            raise InputError(f"{self.name} must have columns with distinct names. Rename them.")
        self.schema = schema
        self.column_names = schema.names

    def is_index_column(self, column: int) -> bool:
        index_names = (self.schema.pandas_metadata or {}).get("index_columns", [])
        return self.column_names[column] in index_names or super().is_index_column(column)

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        if not columns:
            return []
        with closing(self.iter_column_blocks(columns, n_rows)) as blocks:
            empty_block = [pa.nulls(0, self.schema.field(column).type) for column in columns]
            return [array[:n_rows] for array in next(blocks, empty_block)]


def iter_resized_blocks(batches: Iterable[Any], n_rows: int) -> Generator[list[Any]]:
    """Yield the columns of Arrow record batches or tables, in non-empty blocks of about `n_rows` rows."""
    pending: list[Any] = []
    pending_row_count = 0
    read_error = None
    try:
        for batch in batches:
            for start in range(0, len(batch), n_rows):
                pending.append(pa.table(batch.slice(start, n_rows)))
                pending_row_count += len(pending[-1])
                if pending_row_count >= _MIN_BLOCK_FRACTION * n_rows:
                    yield _concatenate_columns(pending)
                    pending = []
                    pending_row_count = 0
    except (InputError, OSError, pa.ArrowException) as error:
        read_error = error  # the rows before it may be all that `max_rows` requests
    if pending:
        yield _concatenate_columns(pending)
    if read_error is not None:
        raise read_error


def _concatenate_columns(tables: list[Any]) -> list[Any]:
    """`combine_chunks` would copy even a single chunk."""
    return [column.chunk(0) if column.num_chunks == 1 else column for column in pa.concat_tables(tables).columns]
