"""Recognize the objects that produce record batches on demand, without importing their libraries."""

import sys
from dataclasses import dataclass
from typing import Any

from lakm_scale.io.input_file import InputFile

POLARS_QUERY = "polars.LazyFrame"
DUCKDB_RELATION = "duckdb.DuckDBPyRelation"
ARROW_DATASET = "pyarrow.dataset.Dataset"
ARROW_READER = "pyarrow.RecordBatchReader"
ARROW_SCANNER = "pyarrow.dataset.Scanner"
HUGGING_FACE_DATASET = "datasets.Dataset"
HUGGING_FACE_STREAM = "datasets.IterableDataset"
_ORDERED_TYPES = (ARROW_DATASET, HUGGING_FACE_DATASET)  # every read returns the same rows in the same order
_SINGLE_USE_TYPES = (ARROW_READER, ARROW_SCANNER)
_QUERY_TYPES = (POLARS_QUERY, DUCKDB_RELATION, HUGGING_FACE_STREAM, *_ORDERED_TYPES, *_SINGLE_USE_TYPES)


@dataclass
class RepeatableQuery:
    """A query that runs once, into the IPC stream `file` in scratch space, from which all reads are served."""

    query: Any
    file: InputFile | None = None


def is_instance_of(source: Any, type_name: str) -> bool:
    """Test for the class with the qualified name `type_name`, without importing its module."""
    module_name, _, class_name = type_name.rpartition(".")
    return isinstance(source, getattr(sys.modules.get(module_name), class_name, ()))


def get_query_type(source: Any) -> str | None:
    """Return the qualified name of the query class of `source`, or None. Probing attributes could run a query."""
    return next((type_name for type_name in _QUERY_TYPES if is_instance_of(source, type_name)), None)


def is_query(source: Any) -> bool:
    """Return whether `source` is a table that produces its rows on demand."""
    return isinstance(source, RepeatableQuery) or get_query_type(source) is not None


def make_repeatable(query: Any, is_read_twice: bool) -> Any:
    """Wrap `query` if it can be read only once, or if it `is_read_twice` and could return its rows in another order."""
    query_type = get_query_type(query)
    is_unordered = query_type is not None and query_type not in _ORDERED_TYPES
    return RepeatableQuery(query) if query_type in _SINGLE_USE_TYPES or (is_unordered and is_read_twice) else query
