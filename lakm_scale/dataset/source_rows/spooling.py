"""Copy a table that has no row groups, such as a CSV file or a data frame, to Parquet files in scratch space."""

import uuid
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lakm_scale.dataset.source_rows.schemas import conform_table, unify_schemas
from lakm_scale.errors import InputError
from lakm_scale.execution.cancellation import raise_if_cancelled
from lakm_scale.formats.tabular.arrow_tables import ArrowTable
from lakm_scale.formats.tabular.table import ColumnRoles
from lakm_scale.formats.tabular.table_reader import TableReader
from lakm_scale.io.prefetch import READ_BLOCK_BYTES

_MAX_BLOCK_ROWS = 2**13  # text can be longer than any estimate


def spool_table(directory: str, reader: TableReader) -> list[str]:
    """Write every column of `reader` to files in `directory`, and return their paths in row order.

    A new file starts where the types change, as they can between the blocks of a data frame.
    """
    names = reader.table.column_names
    if len(set(names)) < len(names):
        raise InputError(f"{reader.name} has several columns of one name, which Parquet does not allow. Rename them.")
    paths = []
    remaining_rows = reader.options.max_rows
    with ExitStack() as writer_stack, closing(_iter_column_blocks(reader)) as blocks:
        schema = None
        for columns in blocks:
            raise_if_cancelled()
            table = pa.table(columns, names=names)[:remaining_rows]
            if not len(table):
                continue
            table = conform_table(table, unify_schemas([(reader.name, table.schema)], ()), reader.name)
            if schema is None or table.schema != schema:
                writer_stack.close()
                schema = table.schema
                paths.append(f"{directory}/{uuid.uuid4().hex}.parquet")
                writer = writer_stack.enter_context(
                    pq.ParquetWriter(paths[-1], schema, compression=None, use_dictionary=False, write_statistics=False)
                )
            writer.write_table(table)
            if remaining_rows is not None:
                remaining_rows -= len(table)
                if not remaining_rows:
                    break
    return paths


def _iter_column_blocks(reader: TableReader) -> Generator[list[Any]]:
    table = reader.table
    if not isinstance(table, ArrowTable):
        return _iter_parsed_blocks(reader)
    block_rows = min(max(READ_BLOCK_BYTES // (reader.n_features * reader.dtype.itemsize), 1), _MAX_BLOCK_ROWS)
    return table.iter_column_blocks(list(range(len(table.column_names))), block_rows)


def _iter_parsed_blocks(reader: TableReader) -> Generator[list[Any]]:
    """A text table parses only columns that have a role, so each other one is read as the id of a further scan."""
    table = reader.table
    roles = reader.roles
    all_columns = range(len(table.column_names))
    text_columns = sorted({*all_columns} - {*roles.features, roles.label, roles.id})
    with ExitStack() as stack:
        scans = [
            stack.enter_context(closing(table.iter_blocks(scan_roles, reader.options, 1)))
            for scan_roles in (roles, *(ColumnRoles((), id=column) for column in text_columns))
        ]
        for batch, *text_batches in zip(*scans, strict=True):
            n_rows = min(len(block.points) for block in (batch, *text_batches))  # a scan stops short before an error
            columns = {column: block.ids for column, block in zip(text_columns, text_batches, strict=True)}
            if len(roles.features) == reader.n_features:
                columns.update(zip(roles.features, np.ascontiguousarray(batch.points.T), strict=True))
            else:
                columns[roles.features[0]] = pa.FixedSizeListArray.from_arrays(batch.points.ravel(), reader.n_features)
            if roles.label is not None:
                columns[roles.label] = batch.labels
            if roles.id is not None:
                columns[roles.id] = table.convert_ids(batch.ids)
            yield [columns[column][:n_rows] for column in all_columns]
