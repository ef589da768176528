"""Encode batches of a table as Parquet, CSV or TSV. `output.write_table` writes them to a file atomically."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import redact_credentials

TABLE_SUFFIXES = (".parquet", ".csv", ".tsv")
# A spreadsheet runs a cell that starts like this as a formula, even inside quotes. A plain number is harmless.
_FORMULA_PATTERN = r"^\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}]|^[\t\r\n]"
_NEGATIVE_NUMBER_PATTERN = r"^-[0-9]+(\.[0-9]+)?$"
_CSV_BATCH_ROWS = 2**14  # amortizes the overhead of each write; pyarrow's default is 1,024


def get_table_suffix(path: object) -> str:
    """Return the lowercase suffix of `path`, or raise `InputError` if it is not one of `TABLE_SUFFIXES`."""
    suffix = os.path.splitext(str(path))[1].lower()
    if suffix not in TABLE_SUFFIXES:
        raise InputError(
            f"{redact_credentials(str(path))}: the name of a table must end in {', '.join(TABLE_SUFFIXES)}."
        )
    return suffix


def write_table_batches(stream: Any, suffix: str, batches: Iterable[Mapping[str, Any]]) -> int:
    """Write batches of named NumPy or Arrow columns, and return the rows written. The first batch sets the types."""
    n_rows = 0
    writer = None
    schema = None
    with ExitStack() as stack:
        for batch in batches:
            table = pa.table({name: _convert_text_column(column) for name, column in batch.items()})
            if suffix != ".parquet":
                table = pa.table(
                    [_escape_formulas(column) for column in table.columns],
                    names=_escape_formulas(pa.array(table.column_names)).to_pylist(),
                )
            if writer is None:
                # A column that cannot hold a null is faster to write without definition levels.
                pairs = zip(table.schema, batch.values(), strict=True)
                schema = pa.schema(field.with_nullable(not _is_numeric_array(column)) for field, column in pairs)
                writer = stack.enter_context(_open_writer(stream, suffix, schema))
            writer.write_table(table.cast(schema))
            n_rows += len(table)
        if writer is None:
            raise ValueError("A table needs at least one batch, which may be empty, to name its columns.")
    return n_rows


def _is_numeric_array(column: Any) -> bool:
    return type(column) is np.ndarray and column.dtype.kind in "iuf"


def _convert_text_column(column: Any) -> Any:
    is_text = isinstance(column, np.ndarray) and column.dtype.kind in "OU"
    if is_text and all(isinstance(value, str) for value in column[:1]):
        return pa.array(column, pa.string(), from_pandas=True)
    return column


def _open_writer(stream: Any, suffix: str, schema: Any) -> Any:
    if suffix == ".parquet":
        import pyarrow.parquet

        # Row numbers and ids never repeat, so a dictionary would be built and then discarded.
        dictionary_columns = [name for name in schema.names if name not in ("row", "id")]
        column_encodings = {name: "DELTA_BINARY_PACKED" for name in schema.names if name == "row"}
        return pyarrow.parquet.ParquetWriter(
            stream,
            schema,
            use_dictionary=dictionary_columns,
            column_encoding=column_encodings,
            write_page_checksum=True,
        )
    import pyarrow.csv

    options = pyarrow.csv.WriteOptions(delimiter="," if suffix == ".csv" else "\t", batch_size=_CSV_BATCH_ROWS)
    return pyarrow.csv.CSVWriter(stream, schema, write_options=options)


def _escape_formulas(column: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would evaluate as a formula."""
    if pa.types.is_dictionary(column.type):
        column = column.combine_chunks()
        return _escape_formulas(column.dictionary).take(column.indices)
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    is_formula = pc.match_substring_regex(column, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return column
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(column, _NEGATIVE_NUMBER_PATTERN))
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)
