"""The base class of tables whose typed columns are read through Arrow, and Arrow tables in memory."""

from abc import abstractmethod
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakm_scale.errors import InputError
from lakm_scale.formats.casting import cast_points, select_storage_dtype
from lakm_scale.formats.reader import ReadOptions, RowBatch
from lakm_scale.formats.tabular.table import EXAMPLE_LENGTH, ColumnRoles, ColumnSample, FeatureLayout, Table
from lakm_scale.formats.tabular.vector_columns import (
    decode_vectors,
    is_binary_type,
    is_list_type,
    is_number_type,
    is_string_type,
    sample_binary_column,
    sample_nested_column,
    unwrap_column,
)
from lakm_scale.formats.text.column_samples import sample_text_column
from lakm_scale.io.prefetch import READ_BLOCK_BYTES, prefetch_blocks
from lakm_scale.kernels.rows.grouping import stack_columns

# The sample that classifies the columns has about _SAMPLE_CELLS cells, within these bounds on its rows.
_SAMPLE_CELLS = 2**17
_MIN_SAMPLE_ROWS = 16
_MAX_SAMPLE_ROWS = 500
_WIDTH_SAMPLE_ROWS = 64  # searched for a non-empty list
_METADATA_SAMPLE_ROWS = 1024  # estimate the bytes of a label and an id
# Each column costs a few calls for each block, so a block of wide rows grows to this many rows, or read blocks.
_MIN_BLOCK_ROWS = 1024
_MAX_READ_BLOCKS = 16
_MAX_VALUE_BYTES = 8
_MAX_TEXT_BLOCK_ROWS = 2**13  # text can be longer than any estimate
_QUEUED_BLOCK_FACTOR = 4  # memory per byte of queued text: its buffer grows by doubling, and the pool retains the rest


class _FeatureColumn(NamedTuple):
    column: int
    width: int  # the values in each row
    dtype: np.dtype
    bytes_dtype: Any  # the dtype of the values in a binary column; None if bytes are not decoded


class ArrowTable(Table):
    """A table that a subclass provides as Arrow arrays, through `read_head` and `iter_column_blocks`."""

    _inspected: tuple[Any, list[_FeatureColumn]] | None = None

    @abstractmethod
    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        """Return the first `n_rows` values of each of `columns`, as Arrow arrays."""

    @abstractmethod
    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        """Yield an Arrow array for each of `columns`, in blocks of about `n_rows` rows, using up to `threads`."""

    def get_stored_value_bytes(self, column: int) -> int:
        """Return the mean size of a value of `column` according to the metadata, or 0 if that records none."""
        return 0

    def sample_columns(self) -> list[ColumnSample]:
        column_count = len(self.column_names)
        n_rows = min(max(_SAMPLE_CELLS // max(column_count, 1), _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS)
        return [_sample_column(unwrap_column(head)) for head in self.read_head(list(range(column_count)), n_rows)]

    def get_feature_layout(self, roles: ColumnRoles, options: ReadOptions) -> FeatureLayout:
        return _combine_feature_columns(self._get_features(roles, options))

    def iter_blocks(self, roles: ColumnRoles, options: ReadOptions, threads: int) -> Generator[RowBatch]:
        features = self._get_features(roles, options)
        layout = _combine_feature_columns(features)
        dtype = select_storage_dtype(self.name, layout.dtype, options.dtype)
        may_round = options.dtype is not None
        columns = sorted(column for column in {*roles.features, roles.label, roles.id} if column is not None)
        is_small = self.n_rows is not None and self.n_rows <= _METADATA_SAMPLE_ROWS  # the estimate would read it all
        text_bytes = 0 if is_small else self._estimate_text_bytes(roles)
        metadata_bytes = _MAX_VALUE_BYTES * (1 + len({roles.label, roles.id} - {None})) + text_bytes
        row_bytes = metadata_bytes + layout.n_features * dtype.itemsize
        max_rows = _MAX_READ_BLOCKS * READ_BLOCK_BYTES // (_MAX_VALUE_BYTES * layout.n_features + metadata_bytes)
        block_rows = max(READ_BLOCK_BYTES // row_bytes, min(_MIN_BLOCK_ROWS, max_rows), 1)
        if text_bytes:
            block_rows = min(block_rows, _MAX_TEXT_BLOCK_ROWS)

        def estimate_block_bytes(block: list[Any]) -> int:
            return _QUEUED_BLOCK_FACTOR * sum(array.nbytes for array in block) if text_bytes else block_rows * row_bytes

        blocks = prefetch_blocks(self.iter_column_blocks(columns, block_rows, threads), estimate_block_bytes, threads)
        first_row = 0
        with closing(blocks):
            for block in blocks:
                remaining_rows = None if options.max_rows is None else options.max_rows - first_row
                arrays = {column: array[:remaining_rows] for column, array in zip(columns, block, strict=True)}
                row_count = len(arrays[columns[0]])
                matrices = [
                    self._convert_to_matrix(feature, arrays[feature.column], dtype, may_round, first_row)
                    for feature in features
                ]
                yield RowBatch(
                    points=matrices[0] if len(matrices) == 1 else stack_columns(matrices, row_count, dtype),
                    labels=None if roles.label is None else unwrap_column(arrays[roles.label]),
                    ids=None if roles.id is None else unwrap_column(arrays[roles.id]),
                )
                first_row += row_count

    def reuse_features(self, other: ArrowTable, schema: Any) -> None:
        """Skip the inspection of the features: `other` has the same `schema` and the same mean list lengths."""
        if other._inspected is not None:
            types = [schema.field(feature.column).type for feature in other._inspected[1]]
            if all(is_number_type(value_type) or is_list_type(value_type) for value_type in types):
                self._inspected = other._inspected

    def _get_features(self, roles: ColumnRoles, options: ReadOptions) -> list[_FeatureColumn]:
        """Cache `_inspect_features`, which costs as much as reading a small shard."""
        key = (roles.features, options.dtype is None or np.dtype(options.dtype).char)
        if self._inspected is None or self._inspected[0] != key:
            self._inspected = key, self._inspect_features(roles, options)
        return self._inspected[1]

    def _inspect_features(self, roles: ColumnRoles, options: ReadOptions) -> list[_FeatureColumn]:
        """Return the width and dtype of each feature column, or raise `InputError` if one is not numeric."""
        # Bytes are decoded only in a single feature column, so that columns="all" never reads a UUID as numbers.
        is_single = len(roles.features) == 1
        bytes_dtype = options.dtype if is_single else None
        features = []
        for column, head in zip(roles.features, self.read_head(list(roles.features), _WIDTH_SAMPLE_ROWS), strict=True):
            values = decode_vectors(head, bytes_dtype, self._format_location(column), 0)
            is_list = is_list_type(values.type)
            element_type = values.type.value_type if is_list else values.type
            if is_binary_type(element_type) and is_single and options.dtype is None:
                raise InputError(
                    f"{self._format_location(column)} holds bytes. If they are raw little-endian values, pass their "
                    "type as dtype (--dtype float32)."
                )
            if not is_number_type(element_type):
                raise InputError(
                    f"{self.name}: {self.format_column(column)} holds {head.type}, not numbers or lists of numbers. "
                    "Leave it out of the features with columns or drop_columns (--columns, --drop-columns)."
                )
            lengths = pc.list_value_length(values).drop_null().to_pylist() if is_list else [1]
            width = next(filter(None, lengths), getattr(values.type, "list_size", 0))
            features.append(_FeatureColumn(column, width, _get_numpy_dtype(element_type), bytes_dtype))
        if any(feature.width == 0 for feature in features):
            raise InputError(f"{self.name}: the lists of its first rows are all empty or null. Remove those rows.")
        return features

    def _estimate_text_bytes(self, roles: ColumnRoles) -> int:
        """Return the mean bytes of the label and the id of a row, without those that are numbers."""
        columns = [column for column in {roles.label, roles.id} if column is not None]
        heads = map(unwrap_column, self.read_head(columns, _METADATA_SAMPLE_ROWS) if columns else [])
        return sum(
            max(head.nbytes // max(len(head), 1), self.get_stored_value_bytes(column))
            for column, head in zip(columns, heads, strict=True)
            if not is_number_type(head.type)
        )

    def _format_location(self, column: int) -> str:
        return f"{self.name}, {self.format_column(column)}"

    def _convert_to_matrix(
        self, feature: _FeatureColumn, array: Any, dtype: np.dtype, may_round: bool, first_row: int
    ) -> np.ndarray:
        """Return `array` as (n_rows, feature.width) values of `dtype`. A null is NaN, so `on_nonfinite` applies."""
        location = self._format_location(feature.column)
        array = decode_vectors(array, feature.bytes_dtype, location, first_row)
        values = array
        if getattr(array.type, "list_size", None) == feature.width:
            values = array.flatten()
        elif is_list_type(array.type):
            lengths = pc.list_value_length(array)
            lengths = (lengths.fill_null(feature.width) if lengths.null_count else lengths).to_numpy()
            invalid_rows = np.flatnonzero(lengths != feature.width)
            if invalid_rows.size:
                row = invalid_rows[0]
                raise InputError(
                    f"{self.name}: row {first_row + row:,} has {lengths[row]:,} values in "
                    f"{self.format_column(feature.column)}, but the first row has {feature.width:,}. "
                    "Every list must have the same length."
                )
            values = array.flatten()
        if not is_number_type(values.type):
            raise InputError(
                f"{self.name}: {self.format_column(feature.column)} holds {values.type} after row {first_row:,}."
            )
        matrix = _to_masked_numbers(values).reshape(-1, feature.width)
        if len(matrix) < len(array):  # flatten() omitted the null lists
            valid_rows = matrix
            matrix = np.ma.array(np.zeros((len(array), feature.width), valid_rows.dtype), mask=True)
            matrix[array.is_valid().to_numpy(zero_copy_only=False)] = valid_rows
        return cast_points(matrix, dtype, may_round, location, first_row)


class InMemoryArrowTable(ArrowTable):
    """An Arrow table, or an in-memory object that converts to one, such as a Polars frame."""

    def __init__(self, table: Any, name: str) -> None:
        self._table = pa.table(table)
        self.name = name
        self.column_names = self._table.column_names
        self.n_rows = len(self._table)

    def read_head(self, columns: list[int], n_rows: int) -> list[Any]:
        return list(self._table.select(columns)[:n_rows].columns)

    def iter_column_blocks(self, columns: list[int], n_rows: int, threads: int = 1) -> Generator[list[Any]]:
        yield from (batch.columns for batch in self._table.select(columns).to_batches(n_rows))


def check_integer_columns(frame: Any) -> None:
    """Raise `InputError` if converting a pandas, Polars or Arrow table in memory to float64 would round an integer."""
    if hasattr(frame, "iloc"):
        indices = [index for index, dtype in enumerate(frame.dtypes) if dtype.kind in "iu"]
        columns = ((frame.columns[index], pa.array(np.asarray(frame.iloc[:, index].fillna(0)))) for index in indices)
    else:
        table = pa.table(frame)
        columns = (
            (field.name, table[index]) for index, field in enumerate(table.schema) if pa.types.is_integer(field.type)
        )
    for name, column in columns:
        if column.type.bit_width == 64:
            values = _to_masked_numbers(unwrap_column(column))[:, None]
            cast_points(values, np.dtype(np.float64), False, f"X, column {name!r}", 0)


def _combine_feature_columns(features: list[_FeatureColumn]) -> FeatureLayout:
    dtype = np.result_type(*{feature.dtype for feature in features}) if features else np.dtype(np.float64)
    return FeatureLayout(sum(feature.width for feature in features), dtype)


def _to_masked_numbers(values: Any) -> Any:
    """Return a NumPy array, masked if there are nulls. Integers stay integers, so that rounding can be detected."""
    if pa.types.is_decimal(values.type) and values.type.scale == 0:
        with suppress(pa.ArrowInvalid):
            values = values.cast(pa.int64())
    if pa.types.is_decimal(values.type) or pa.types.is_null(values.type):
        values = values.cast(pa.float64(), safe=False)
    if not values.null_count:
        return values.to_numpy(zero_copy_only=False)
    filled = values.fill_null(pa.scalar(0).cast(values.type)).to_numpy(zero_copy_only=False)
    return np.ma.array(filled, mask=values.is_null().to_numpy(zero_copy_only=False))


def _get_numpy_dtype(arrow_type: Any) -> np.dtype:
    if pa.types.is_decimal(arrow_type) or pa.types.is_null(arrow_type):
        return np.dtype(np.float64)
    return np.dtype(arrow_type.to_pandas_dtype())


def _sample_column(column: Any) -> ColumnSample:
    if pa.types.is_nested(column.type):
        return sample_nested_column(column)
    if is_binary_type(column.type):
        return sample_binary_column(column)
    if is_string_type(column.type):
        cells = column.drop_null().to_pylist()
        sample = sample_text_column(cells, ".")
        if sample.kind == "number" and len(sample.numbers):  # in a typed table, numbers as text are not features
            return ColumnSample("numeral", example=cells[0][:EXAMPLE_LENGTH])
        return sample if sample.kind in ("numeral", "vector", "encoded") else ColumnSample("other")
    if not is_number_type(column.type) or pa.types.is_null(column.type):
        return ColumnSample("other")
    numbers = column.drop_null().cast(pa.float64(), safe=False).to_numpy()
    return ColumnSample("number", numbers[np.isfinite(numbers)])
