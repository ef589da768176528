"""The `Table` of a Polars, DuckDB, Arrow or Hugging Face object whose rows are produced on demand."""

from collections.abc import Callable, Generator, Iterable
from typing import Any

import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.batches import query_types
from lakm_scale.formats.batches.ipc_table import IpcTable
from lakm_scale.formats.batches.query_types import RepeatableQuery, get_query_type
from lakm_scale.formats.batches.sequential_table import SequentialTable, iter_resized_blocks
from lakm_scale.formats.file_format import OpenRequest
from lakm_scale.formats.tabular.table import Table
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.scratch import ScratchSpace

# Takes a query, the names of its columns to read (None for all) and a row count, and yields Arrow batches or tables.
type BatchScanner = Callable[[Any, list[str] | None, int], Iterable[Any]]

_HEAD_ROWS = 1024
_SPOOL_BATCH_ROWS = 4096


class QueryTable(SequentialTable):
    """A `query` that can run several times: once for its first rows, and then once for each read."""

    def __init__(self, query: Any, name: str) -> None:
        self.name = name
        self._query = query
        self._head = _read_first_rows(query, name)
        self.set_schema(self._head.schema)
        if get_query_type(query) == query_types.HUGGING_FACE_DATASET:
            self.n_rows = len(query)

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        return list(self._head.select(columns)[:n_rows].columns)

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        names = [self.column_names[column] for column in columns]
        batches = _scan_query(self._query, names, n_rows)
        yield from iter_resized_blocks((batch.select(names) for batch in batches), n_rows)


def open_query(source: Any, name: str, request: OpenRequest) -> Table:
    """Return the table of a query or a `RepeatableQuery`. `name` identifies it in messages."""
    if not isinstance(source, RepeatableQuery):
        return QueryTable(source, name)
    if source.file is None:
        source.file = _spool_query(source.query, name, request.options.max_rows, ScratchSpace(request.scratch_dir))
    return IpcTable(source.file)


def _spool_query(query: Any, name: str, max_rows: int | None, scratch: ScratchSpace) -> InputFile:
    """Write the stream format, in which the dictionary of a column may change between batches."""
    batches = filter(len, _scan_query(query, None, _SPOOL_BATCH_ROWS))
    batch = next(batches, None)
    if batch is None:
        raise InputError(f"{name} holds no rows.")
    path = scratch.make_path("query")
    row_count = 0
    with pa.ipc.new_stream(path, batch.schema) as writer:
        while batch is not None and (max_rows is None or row_count < max_rows):
            writer.write(batch)
            row_count += len(batch)
            batch = next(batches, None)
    return InputFile(name, path, scratch, is_scratch_copy=True)


def _read_first_rows(query: Any, name: str) -> Any:
    query_type = get_query_type(query)
    if query_type == query_types.ARROW_DATASET:
        head = query.head(_HEAD_ROWS, **_get_scan_options(_HEAD_ROWS))
    else:
        is_limitable = query_type in (query_types.POLARS_QUERY, query_types.DUCKDB_RELATION)
        batches = _scan_query(query.limit(_HEAD_ROWS) if is_limitable else query, None, _HEAD_ROWS)
        head = next(filter(len, batches), ())
    if not len(head):
        raise InputError(f"{name} holds no rows.")
    return head


def _scan_query(query: Any, names: list[str] | None, n_rows: int) -> Iterable[Any]:
    return _SCANNERS[get_query_type(query)](query, names, n_rows)


def _scan_polars(query: Any, names: list[str] | None, n_rows: int) -> Iterable[Any]:
    selection = query if names is None else query.select(names)
    return (frame.to_arrow() for frame in selection.collect_batches(chunk_size=n_rows, engine="streaming"))


def _scan_duckdb(query: Any, names: list[str] | None, n_rows: int) -> Iterable[Any]:
    if names is not None:
        query = query.project(", ".join('"' + name.replace('"', '""') + '"' for name in names))
    with query.to_arrow_reader(n_rows) as reader:
        yield from reader


def _scan_arrow_dataset(query: Any, names: list[str] | None, n_rows: int) -> Iterable[Any]:
    options = _get_scan_options(n_rows)
    return iter(query.to_batches(columns=names, **options))


def _get_scan_options(n_rows: int) -> dict[str, Any]:
    """By default, a scan reads several files ahead and keeps every Parquet row group that it has read."""
    import pyarrow.dataset

    return {
        "batch_size": n_rows,
        "batch_readahead": 2,
        "fragment_readahead": 1,
        "fragment_scan_options": pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True),
    }


def _scan_hugging_face(query: Any, names: list[str] | None, n_rows: int) -> Iterable[Any]:
    if getattr(query, "format", {}).get("type") == "custom":
        raise InputError(
            "The data set has a transform from with_transform or set_transform, which applies only to Python objects. "
            "Apply the function with map(function, batched=True), or remove it with with_format(None)."
        )
    query = query.with_format("arrow")
    return iter((query if names is None else query.select_columns(names)).iter(n_rows))


_SCANNERS: dict[str | None, BatchScanner] = {
    query_types.POLARS_QUERY: _scan_polars,
    query_types.DUCKDB_RELATION: _scan_duckdb,
    query_types.ARROW_DATASET: _scan_arrow_dataset,
    query_types.ARROW_READER: lambda reader, *_: reader,
    query_types.ARROW_SCANNER: lambda scanner, *_: scanner.to_batches(),
    query_types.HUGGING_FACE_DATASET: _scan_hugging_face,
    query_types.HUGGING_FACE_STREAM: _scan_hugging_face,
}
