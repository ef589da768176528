"""A matrix of points with a table that describes its rows, such as a `.npy` shard and its Parquet file of ids."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import get_feature_count, iter_row_blocks
from lakm_scale.formats.casting import select_storage_dtype
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.formats.tabular.arrow_tables import ArrowTable
from lakm_scale.formats.tabular.table import ID_NAME_PATTERN, LABEL_NAME_PATTERN, ColumnSample


class AnnotatedMatrix(ArrowTable):
    """The columns of `annotations`, followed by one column with the rows of `matrix` as vectors.

    Parameters
    ----------
    matrix : a 2-D `ArrayStream` or sliceable array.
    annotations : one row for each row of `matrix`. Its only column, or its one id-like column, is the id by default.
    name : identifies the matrix in messages.
    max_rows : the option of that name. The rows after these need not agree in number.
    """

    def __init__(self, matrix: Any, annotations: ArrowTable, name: str, max_rows: int | None) -> None:
        self.name = name
        self.n_rows = matrix.shape[0]
        self._matrix = matrix
        self._annotations = annotations
        self._max_rows = max_rows
        self._vector_column = len(annotations.column_names)
        width = get_feature_count(name, matrix)
        check_feature_count(name, width)
        select_storage_dtype(name, matrix.dtype)  # rejects values that are not numbers
        self._vector_type = pa.list_(pa.from_numpy_dtype(matrix.dtype.newbyteorder("=")), width)
        vector_name = "vector"
        while vector_name in annotations.column_names:
            vector_name += "_"
        self.column_names = [*annotations.column_names, vector_name]
        self.default_id_column = _find_id_column(annotations)
        if self.n_rows is not None and annotations.n_rows is not None:
            self._check_row_counts(self.n_rows, annotations.n_rows)

    def is_index_column(self, column: int) -> bool:
        return column != self._vector_column and self._annotations.is_index_column(column)

    def sample_columns(self) -> list[ColumnSample]:
        """No annotation is a feature unless it is selected."""
        samples = self._annotations.sample_columns()
        other = ColumnSample("other")
        samples = [sample if self.is_index_column(column) else other for column, sample in enumerate(samples)]
        return [*samples, ColumnSample("vector")]

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        """The vectors are zeros, since only their type is inspected and a read of the matrix can be large."""
        vectors = self._to_vectors(np.zeros((1, self._vector_type.list_size), self._matrix.dtype))
        annotation_columns = [column for column in columns if column != self._vector_column]
        arrays = self._annotations.read_head(annotation_columns, n_rows) if annotation_columns else []
        return self._merge_columns(columns, arrays, vectors)

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        annotation_columns = [column for column in columns if column != self._vector_column]
        if len(annotation_columns) == len(columns):
            yield from self._annotations.iter_column_blocks(columns, n_rows)
            return
        row_count = 0
        arrays: list[Any] = [()]
        with (
            closing(iter_row_blocks(self._matrix)) as matrix_blocks,
            closing(self._annotations.iter_column_blocks(annotation_columns or [0], n_rows)) as annotation_blocks,
        ):
            nonempty_blocks = (block for block in annotation_blocks if len(block[0]))
            for points in matrix_blocks:
                while len(points):
                    if not len(arrays[0]):
                        arrays = next(nonempty_blocks, arrays)
                    if not len(arrays[0]):
                        self._check_row_counts(row_count + len(points) + sum(map(len, matrix_blocks)), row_count)
                        return
                    length = min(len(points), len(arrays[0]))
                    vectors = self._to_vectors(points[:length])
                    yield self._merge_columns(columns, [array[:length] for array in arrays], vectors)
                    points = points[length:]
                    arrays = [array[length:] for array in arrays]
                    row_count += length
            if row_count != self._max_rows:
                extra_row_count = len(arrays[0]) + sum(len(block[0]) for block in nonempty_blocks)
                self._check_row_counts(row_count, row_count + extra_row_count)

    def _merge_columns(self, columns: list[int], annotation_arrays: list[Any], vectors: Any) -> list[Any]:
        remaining_arrays = iter(annotation_arrays)
        return [vectors if column == self._vector_column else next(remaining_arrays) for column in columns]

    def _to_vectors(self, points: np.ndarray) -> Any:
        values = np.ascontiguousarray(points, points.dtype.newbyteorder("=")).reshape(-1)
        return pa.FixedSizeListArray.from_arrays(values, points.shape[1])

    def _check_row_counts(self, point_count: int, annotation_count: int) -> None:
        has_max_rows = self._max_rows is not None and min(point_count, annotation_count) >= self._max_rows
        if point_count != annotation_count and not has_max_rows:
            raise InputError(
                f"{self._annotations.name} has {annotation_count:,} rows, but {self.name} has {point_count:,}. "
                "Give one row of metadata for each point, in the same order."
            )


def _find_id_column(table: ArrowTable) -> int | None:
    if table.default_id_column is not None:
        return table.default_id_column
    names = table.column_names
    candidates = [
        column
        for column, name in enumerate(names)
        if (len(names) == 1 or ID_NAME_PATTERN.fullmatch(name)) and not LABEL_NAME_PATTERN.fullmatch(name)
    ]
    return candidates[0] if len(candidates) == 1 else None
