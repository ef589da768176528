"""The `Table` of a pandas or Dask data frame."""

import sys
from collections.abc import Generator, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from lakm_scale.dask_compat import compute_delayed_groups, get_meta
from lakm_scale.formats.tabular.arrow_tables import ArrowTable

_BLOCK_SCALE = 4  # slicing a frame has a high fixed cost, so its blocks have this many times the requested rows
_CONVERSION_ERRORS = (pa.ArrowException, TypeError, OverflowError)


class DataFrameTable(ArrowTable):
    """A pandas or Dask data `frame`. An index other than the default one becomes the last column."""

    def __init__(self, frame: Any, name: str) -> None:
        self.name = name
        self._frame = frame
        self._is_lazy = hasattr(frame, "npartitions")
        self.n_rows = None if self._is_lazy else len(frame)
        self.column_names = list(map(str, frame.columns))
        self._index_column = len(self.column_names)
        if frame.index.name is not None or not (self._is_lazy or _has_default_index(frame)):
            self.column_names.append(str(frame.index.name or "__index_level_0__"))
        empty_frame = get_meta(frame) if self._is_lazy else frame
        self._first_partition = next(filter(len, self._iter_partitions()), empty_frame)

    def is_index_column(self, column: int) -> bool:
        return column == self._index_column or super().is_index_column(column)

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        arrays = self._convert_columns(self._first_partition.iloc[:n_rows], columns)
        for index, column in enumerate(columns):
            if pa.types.is_null(arrays[index].type) and column != self._index_column:  # later rows determine the type
                first_value = self._first_partition.iloc[:, column].dropna().iloc[:1]
                arrays[index] = pa.nulls(len(arrays[index]), _convert_series(first_value).type)
        return arrays

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        block_rows = _BLOCK_SCALE * n_rows
        for partition in self._iter_partitions():
            for start in range(0, len(partition), block_rows):
                yield self._convert_columns(partition.iloc[start : start + block_rows], columns)

    def _iter_partitions(self) -> Iterator[Any]:
        if not self._is_lazy:
            return iter([self._frame])
        return compute_delayed_groups([partition] for partition in self._frame.to_delayed())

    def _convert_columns(self, frame: Any, columns: list[int]) -> list[Any]:
        arrays = []
        for column in columns:
            is_index = column == self._index_column
            series = frame.index.to_series() if is_index else frame.iloc[:, column]
            if is_index and frame.index.nlevels > 1:
                series = series.map(str)
            elif hasattr(series, "sparse"):
                series = series.sparse.to_dense()
            arrays.append(_convert_series(series))
        return arrays


def _has_default_index(frame: Any) -> bool:
    return bool(frame.index.equals(type(frame)(index=range(len(frame))).index))


def _convert_series(series: Any) -> Any:
    """Return a pandas `series` as an Arrow array, by the fastest conversion that accepts its cells."""
    if series.dtype == object:
        cell_types = set(map(type, series.to_numpy()))
        if any(map(_needs_conversion, cell_types)):
            series = type(series)(list(map(_convert_cell, series)), dtype=object)  # map() would infer float64
    with suppress(*_CONVERSION_ERRORS):
        # NaN in a float column stays NaN, so that the column needs no copy.
        return pa.array(series, from_pandas=series.dtype.kind != "f")
    with suppress(*_CONVERSION_ERRORS):  # arrays with several axes, or of several dtypes
        return pa.array(series.map(_split_axes), from_pandas=True)
    with suppress(*_CONVERSION_ERRORS):
        return pa.array(series.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell))
    # Mixed types, or a type that Arrow lacks. Arrays are printed in full, because they may be parsed as features.
    with np.printoptions(floatmode="unique", threshold=sys.maxsize):
        return pa.array(series.astype(str))


def _needs_conversion(cell_type: type) -> bool:
    """Return whether Arrow would ignore the mask of such cells, or not recognize them as arrays."""
    is_array = any(hasattr(cell_type, method) for method in ("__array__", "toArray", "toarray"))
    return is_array and cell_type is not np.ndarray and not issubclass(cell_type, np.generic)


def _convert_cell(cell: Any) -> Any:
    """Convert a masked array, a tensor, or a Spark or SciPy vector to an array, or a list with None where masked."""
    if not _needs_conversion(type(cell)):
        return cell
    if isinstance(cell, np.ma.MaskedArray):
        if cell.ndim == 0 or cell.dtype.kind != "f":
            return cell.tolist()
        return cell.filled(np.nan)
    densify = getattr(cell, "toArray", None) or getattr(cell, "toarray", None)
    return np.asarray(densify() if densify else cell)


def _split_axes(cell: Any) -> Any:
    """Convert an array with several axes to nested lists of 1-D arrays, whose dtype Arrow preserves."""
    return list(map(_split_axes, cell)) if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell
