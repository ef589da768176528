"""Arrow columns that hold a vector in each row: how to recognize each encoding, and decode it to flat lists."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakm_scale.errors import InputError
from lakm_scale.formats.reader import check_feature_count
from lakm_scale.formats.tabular.printed_lists import describe_invalid_list, parse_printed_lists
from lakm_scale.formats.tabular.table import ColumnSample

_SPARK_FIELDS = {"type", "size", "indices", "values"}
_TENSOR_FIELDS = {"data", "shape"}  # Arrow's variable-shape tensor
_IDENTIFIER_BYTES = {*range(13), 16, 20, 28, 32, 48, 64}  # integers, UUIDs and digests
_MEDIA_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"BM", b"II*\0", b"MM\0*", b"%PDF", b"fLaC", b"ID3")
_NPY_MAGIC = b"\x93NUMPY"
_TYPE_NAME_LENGTH = 100  # the characters of a nested type that a message quotes
_BINARY_SAMPLE_ROWS = 64
# Measurements have magnitudes in this range, apart from one value in _VALUES_PER_OUTLIER.
_MIN_MAGNITUDE = 1e-15
_MAX_MAGNITUDE = 1e15
_VALUES_PER_OUTLIER = 50
_BYTES_REMEDY = (
    "If they are raw little-endian values, name the column and their type, as in --columns {name} --dtype float32"
)


def is_number_type(arrow_type: Any) -> bool:
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal, pa.types.is_null)
    return any(predicate(arrow_type) for predicate in predicates)


def is_list_type(arrow_type: Any) -> bool:
    list_types = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
    return isinstance(arrow_type, list_types) and not pa.types.is_map(arrow_type)


def is_string_type(arrow_type: Any) -> bool:
    return arrow_type in (pa.string(), pa.large_string(), pa.string_view())


def is_binary_type(arrow_type: Any) -> bool:
    return arrow_type in (pa.binary(), pa.large_binary(), pa.binary_view()) or pa.types.is_fixed_size_binary(arrow_type)


def unwrap_column(column: Any) -> Any:
    """Return `column` as one array without chunks, dictionary encoding, string views or a tensor extension type."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        column = unwrap_column(column.dictionary).take(column.indices)
    if pa.types.is_string_view(column.type):
        column = column.cast(pa.large_string())
    if isinstance(column.type, pa.BaseExtensionType):
        is_tensor = pa.types.is_nested(column.type.storage_type) and not column.type.extension_name.startswith("pandas")
        return column.storage if is_tensor else column
    return column


def sample_nested_column(column: Any) -> ColumnSample:
    """Classify the first values of a list, struct or map column."""
    field_names = _get_field_names(column.type)
    element_type = column.type
    while is_list_type(element_type):
        element_type = element_type.value_type
    is_flat = is_list_type(column.type) and is_number_type(column.type.value_type)
    if is_flat or field_names in (_SPARK_FIELDS, _TENSOR_FIELDS):
        return ColumnSample("vector")
    width = -(-_count_numbers(column) // max(len(column) - column.null_count, 1))
    if is_number_type(element_type):
        return ColumnSample("vector", width=width)
    if _find_feature_fields(column):
        remedy = "To read its numbers as the features, pass --columns {name}"
    else:
        remedy = "To read it, write it again as one list of numbers in each row"
    return ColumnSample("encoded", example=str(column.type)[:_TYPE_NAME_LENGTH], width=width, remedy=remedy)


def sample_binary_column(column: Any) -> ColumnSample:
    """Classify the first values of a binary column. Its `width` is 0 unless they could be raw vectors.

    Raw vectors have one length, and are not text or media files. At the length of a digest, they must be floats.
    """
    cells = [cell for cell in column[:_BINARY_SAMPLE_ROWS].to_pylist() if cell]
    lengths = set(map(len, cells))
    width = 0
    if len(lengths) == 1 and not all(cell.startswith(_MEDIA_SIGNATURES) or _is_text(cell) for cell in cells):
        (length,) = lengths
        dtypes = [dtype for dtype in map(np.dtype, ("<f2", "<f4", "<f8")) if length % dtype.itemsize == 0]
        has_floats = any(_has_float_values(np.frombuffer(b"".join(cells), dtype)) for dtype in dtypes)
        width = length if has_floats or length not in _IDENTIFIER_BYTES else 0
    return ColumnSample("encoded", example="bytes", width=width, remedy=_BYTES_REMEDY)


def decode_vectors(column: Any, bytes_dtype: Any, name: str, first_row: int) -> Any:
    """Decode a column to numbers, or to one flat list of numbers in each row. Other types are returned unchanged.

    Parameters
    ----------
    column : Arrow array
    bytes_dtype : dtype or None
        The type of the values in a binary column. With None, a binary column is not decoded.
    name : str
        The file and the column, for error messages.
    first_row : int
        The index of the column's first row within the file.
    """
    column = unwrap_column(column)
    field_names = _get_field_names(column.type)
    if field_names == _SPARK_FIELDS:
        return _decode_spark_vectors(column, name, first_row)
    if field_names == _TENSOR_FIELDS:
        return pc.struct_field(column, "data")
    fields = _find_feature_fields(column)
    if fields:
        if is_list_type(fields[0].type):
            return fields[0]
        values = pa.concat_arrays(_cast_to_common_type(fields, name))
        row_major = np.arange(len(values)).reshape(len(fields), -1).T.ravel()
        return _make_lists(values.take(row_major), np.full(len(column), len(fields)))
    if is_binary_type(column.type) and bytes_dtype is not None:
        return _decode_bytes(column, np.dtype(bytes_dtype), name, first_row)
    if is_string_type(column.type):
        parsed = parse_printed_lists(column)
        if parsed.invalid_index is None:
            return parsed.lists
        cause = describe_invalid_list(column[parsed.invalid_index].as_py())
        if first_row + parsed.invalid_index > 0:
            raise InputError(f"{name}: row {first_row + parsed.invalid_index:,} holds {cause}")
    while is_list_type(column.type) and is_list_type(column.type.value_type):
        column = _merge_outer_axes(column, name, first_row)
    return column


def _get_field_names(arrow_type: Any) -> set[str]:
    return {field.name for field in arrow_type} if pa.types.is_struct(arrow_type) else set()


def _find_feature_fields(column: Any) -> list[Any]:
    """Return the only list of numbers in a struct column, or its numeric fields if it has no nested field."""
    fields = column.flatten() if pa.types.is_struct(column.type) else []
    nested = [field for field in fields if pa.types.is_nested(field.type)]
    if not nested:
        return [field for field in fields if is_number_type(field.type)]
    is_vector = len(nested) == 1 and is_list_type(nested[0].type) and is_number_type(nested[0].type.value_type)
    return nested if is_vector else []


def _cast_to_common_type(fields: list[Any], name: str) -> list[Any]:
    if len({field.type for field in fields}) == 1:
        return fields
    try:
        return [field.cast(pa.float64()) for field in fields]
    except pa.ArrowInvalid as error:
        raise InputError(f"{name} has a field that float64 cannot represent ({error}). Remove the field.") from None


def _count_numbers(column: Any) -> int:
    """Count the numeric values at any depth, including fractions that are stored as strings."""
    column = unwrap_column(column)
    if pa.types.is_map(column.type):
        start = column.offsets[0].as_py()
        return _count_numbers(column.values[start : column.offsets[-1].as_py()].field(1))
    if pa.types.is_struct(column.type):
        return sum(map(_count_numbers, column.flatten()))
    if is_list_type(column.type):
        return _count_numbers(column.flatten())
    if is_string_type(column.type):
        return int(pc.sum(pc.match_substring_regex(column, r"^-?\d*\.\d+([eE][+-]?\d+)?$"), min_count=0).as_py())
    return int(len(column) - column.null_count) if is_number_type(column.type) else 0


def _is_text(cell: bytes) -> bool:
    return cell.isascii() and cell.decode().isprintable()


def _has_float_values(values: np.ndarray) -> bool:
    """Return whether the magnitudes are those of measurements. Random bytes have uniformly distributed exponents."""
    limit = min(float(np.finfo(values.dtype).max) / 16, _MAX_MAGNITUDE)  # float16 excludes its four largest exponents
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(values[values != 0].astype(np.float64))
        outlier_count = np.count_nonzero((magnitudes > limit) | (magnitudes < _MIN_MAGNITUDE))
    return bool(outlier_count <= len(magnitudes) // _VALUES_PER_OUTLIER)


def _get_lengths(lists: Any) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _make_lists(values: Any, lengths: np.ndarray, null_mask: Any = None) -> Any:
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), values, mask=null_mask)


def _merge_outer_axes(column: Any, name: str, first_row: int) -> Any:
    inner_lists = column.flatten()
    outer_lengths = _get_lengths(column)
    inner_lengths = _get_lengths(inner_lists)
    ragged = np.flatnonzero(inner_lengths != inner_lengths[:1])
    if ragged.size:
        row = first_row + np.searchsorted(np.cumsum(outer_lengths), ragged[0], "right")
        raise InputError(
            f"{name}: row {row:,} has an inner list of {inner_lengths[ragged[0]]:,} values, but earlier ones have "
            f"{inner_lengths[0]:,}. Every row must have the same shape; if the column is not a feature, pass it to "
            "drop_columns (--drop-columns)."
        )
    return _make_lists(inner_lists.flatten(), outer_lengths * inner_lengths.max(initial=0), column.is_null())


def _decode_spark_vectors(column: Any, name: str, first_row: int) -> Any:
    """Decode Spark's VectorUDT: `type` is 1 for dense `values`, and 0 for `values` at `indices` among `size`."""
    vector_types = np.asarray(pc.struct_field(column, "type").cast(pa.int64()).fill_null(-1))
    values = pc.struct_field(column, "values").cast(pa.large_list(pa.float64()))
    is_sparse = vector_types == 0

    def check_rows(invalid_rows: np.ndarray, cause: str) -> None:
        if invalid_rows.size:
            raise InputError(
                f"{name}: row {first_row + invalid_rows[0]:,} is not a valid Spark vector: {cause}. "
                "Correct or remove the row."
            )

    is_invalid = np.asarray(column.is_valid()) & ~is_sparse & (vector_types != 1)
    check_rows(np.flatnonzero(is_invalid), "its type is neither 0 (sparse) nor 1 (dense)")
    if not is_sparse.any():
        return values
    indices = pc.struct_field(column, "indices").cast(pa.large_list(pa.int64())).filter(is_sparse)
    sizes = np.asarray(pc.struct_field(column, "size").cast(pa.int64()).fill_null(-1))
    value_counts = _get_lengths(values)
    lengths = np.where(is_sparse, sizes, value_counts)
    check_rows(np.flatnonzero(lengths < 0), "its size is missing or negative")
    check_feature_count(name, int(lengths.max()), "Reduce the dimension first.")
    is_mismatched = _get_lengths(indices) != value_counts[is_sparse]
    check_rows(np.flatnonzero(is_sparse)[is_mismatched], "its indices and values differ in length")

    rows = np.repeat(np.arange(len(column)), value_counts)
    features = np.arange(len(rows)) - (np.cumsum(value_counts) - value_counts)[rows]
    features[is_sparse[rows]] = np.asarray(indices.flatten().fill_null(-1))
    check_rows(rows[(features < 0) | (features >= lengths[rows])], "an index is outside its size")
    positions = (np.cumsum(lengths) - lengths)[rows] + features
    check_rows(rows[1:][np.diff(positions) <= 0], "its indices do not increase")
    dense = np.zeros(lengths.sum())
    dense[positions] = values.flatten().to_numpy(zero_copy_only=False)
    return _make_lists(pa.array(dense), lengths, column.is_null())


def _decode_bytes(column: Any, dtype: np.dtype, name: str, first_row: int) -> Any:
    cells = column.cast(pa.large_binary())
    byte_counts = np.asarray(pc.binary_length(cells).fill_null(0))
    partial_rows = np.flatnonzero(byte_counts % dtype.itemsize)
    if partial_rows.size:
        raise InputError(
            f"{name}: row {first_row + partial_rows[0]:,} has {byte_counts[partial_rows[0]]:,} bytes, which is not a "
            f"whole number of {dtype} values. Pass the type that was written as dtype (--dtype)."
        )
    present = cells.drop_null()
    data = pc.binary_join(_make_lists(present, np.array([len(present)])), pa.scalar(b"", present.type))[0].as_buffer()
    if data[: len(_NPY_MAGIC)].to_pybytes() == _NPY_MAGIC:
        raise InputError(f"{name} holds .npy files, not raw values. Write it again as one list of numbers in each row.")
    values = np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)
    if first_row == 0 and dtype.itemsize >= 4 and not _has_float_values(values):
        raise InputError(
            f"{name}: read as {dtype}, its bytes give magnitudes outside 1e-15 to 1e15. Pass the type that was written "
            "as dtype (--dtype), or write the column again as one list of numbers in each row."
        )
    return _make_lists(pa.array(values), byte_counts // dtype.itemsize, column.is_null())
