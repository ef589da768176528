"""Formats of in-memory objects that have no module of their own: data frames, Arrow tables and array-likes."""

from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.casting import is_extension_float
from lakm_scale.formats.chunked.slabs import is_chunked_array, open_chunked_array
from lakm_scale.formats.file_format import ObjectFormat, OpenRequest, Rows
from lakm_scale.io.memory_map import memmap_to_file_array

_PROBE_ROWS = 16  # searched for a cell that is not null, before the entire column is


def _is_table(source: Any) -> bool:
    return hasattr(source, "columns") and hasattr(source, "shape")


def get_column_names(source: Any) -> list[str] | None:
    """Return the column names of a frame, table, data set or query, or None for any other object."""
    if hasattr(source, "collect_schema"):  # Polars
        return list(source.collect_schema().names())
    for owner, attribute in ((source, "column_names"), (source, "columns"), (getattr(source, "schema", None), "names")):
        if (names := getattr(owner, attribute, None)) is not None:
            return list(map(str, names))
    return None


def has_vector_column(source: Any) -> bool:
    """Return whether `source` is a pandas, Dask, Polars or Arrow table with a column of vectors."""
    if not _is_table(source) or getattr(source, "ndim", 2) == 1:  # a Dask Series also has `columns`
        return False
    if not hasattr(source, "iloc"):
        schema = source.schema
        return any(map(_is_nested_type, schema.types if hasattr(schema, "types") else schema.dtypes()))
    return any(dtype.kind == "O" and _has_vectors(source.iloc[:, index]) for index, dtype in enumerate(source.dtypes))


def series_to_table(source: Any) -> Any:
    """Return a pandas, Polars or Arrow column of vectors as a table of that column, and any other object unchanged."""
    if hasattr(source, "to_frame") and len(source.shape) == 1:
        is_vector = _has_vectors(source) if hasattr(source, "iloc") else _is_nested_type(source.dtype)
        return source.to_frame() if is_vector else source
    if hasattr(source, "null_count") and _is_nested_type(getattr(source, "type", None)):
        import pyarrow as pa

        return pa.table({"vector": source})
    return source


def _is_nested_type(column_type: Any) -> bool:
    """`column_type` is an Arrow or a Polars type."""
    if hasattr(column_type, "is_nested"):
        return bool(column_type.is_nested())
    return bool(getattr(getattr(column_type, "storage_type", column_type), "num_fields", 0))


def _has_vectors(series: Any) -> bool:
    """Test the first cell of a pandas `series` that is not null: a sequence, an array or a printed list."""
    if series.dtype.kind != "O" or hasattr(series, "npartitions"):
        return False
    cells = series.iloc[:_PROBE_ROWS].dropna()
    if not len(cells):
        cells = series.dropna()
    cell = next(iter(cells), None)
    if isinstance(cell, str):
        from lakm_scale.formats.tabular.printed_lists import PRINTED_LIST

        return bool(PRINTED_LIST.fullmatch(cell.strip()))
    is_array = getattr(cell, "ndim", 0) > 0 or hasattr(cell, "toArray")
    return is_array or isinstance(cell, list | tuple) or (isinstance(cell, dict) and "values" in cell)


def _open_data_frame(source: Any, name: str, request: OpenRequest) -> Rows:
    from lakm_scale.formats.tabular.data_frames import DataFrameTable

    return DataFrameTable(source, name)


def _open_arrow_table(source: Any, name: str, request: OpenRequest) -> Rows:
    from lakm_scale.formats.tabular.arrow_tables import InMemoryArrowTable

    return InMemoryArrowTable(source, name)


def needs_decoding(source: Any) -> bool:
    """Return whether the array-like `source` has more than two axes, or floats that NumPy does not define."""
    if is_extension_float(getattr(source, "dtype", None)):
        return True
    axis_count = 0
    while isinstance(source, list | tuple) and source and axis_count <= 2:
        source = source[0]
        axis_count += 1
    return axis_count + getattr(source, "ndim", 0) > 2


def _open_array_like(source: Any, name: str, request: OpenRequest) -> Rows:
    try:
        if isinstance(source, list | tuple) and any(map(np.ma.is_masked, source)):
            return np.ma.array(source)  # np.asanyarray would drop the masks of the rows
        return memmap_to_file_array(np.asanyarray(source))
    except ValueError as error:
        raise InputError(f"{name} is not an array of equal rows ({error}).") from None


DATA_FRAME = ObjectFormat(matches=lambda source: _is_table(source) and hasattr(source, "iloc"), open=_open_data_frame)
ARROW_TABLE = ObjectFormat(matches=_is_table, open=_open_arrow_table)
CHUNKED_ARRAY = ObjectFormat(matches=is_chunked_array, open=lambda source, name, _: open_chunked_array(source, name))
ARRAY_LIKE = ObjectFormat(matches=lambda _: True, open=_open_array_like)
