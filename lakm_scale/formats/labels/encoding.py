"""Dictionary encoding of labels: the user's label values, and the small integer codes that represent them."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.kernels.jit.compiler import as_kernel_input
from lakm_scale.kernels.rows.grouping import allocate_counters, apply_lookup_table, count_values
from lakm_scale.limits import MAX_CLUSTERS

NULL_CODE = -1  # the code of a missing label in a `LabelDictionary`
MAX_FRACTIONAL_LABELS = 100  # distinct labels that are not integers; more indicate scores or measurements
MAX_EXACT_FLOAT_INTEGER = 2**53  # float64 represents every integer up to this magnitude
_MAX_INT64 = 2**63 - 1
_LIST_REMEDY = "Lists are read only if they are class probabilities, which are not negative and sum to 1."
_MAX_LOOKUP_TABLE_SIZE = 2**20  # integer labels within a range of this size are counted instead of sorted


class EncodedLabels(NamedTuple):
    """Labels as `values[codes]`. The code `len(values)` marks a null."""

    values: np.ndarray  # (n_values,): distinct and sorted
    codes: np.ndarray  # (n_rows,) int32
    counts: np.ndarray  # (n_values + 1,) integers: the rows of each code


def encode_labels(labels: Any) -> EncodedLabels:
    """Encode a 1-D NumPy or Arrow array of numbers or text.

    NaN, None, "" and masked values are nulls. Floats become integers if all of them are integral.
    """
    if isinstance(labels, np.ma.MaskedArray):
        return _encode_masked(labels)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind in "OUST":
        values, codes = _encode_with_arrow(labels)
    elif (value_range := _find_small_integer_range(labels)) is not None:
        return _encode_with_lookup_table(np.ascontiguousarray(labels, labels.dtype.newbyteorder("=")), value_range)
    else:
        values, codes = np.unique(labels, return_inverse=True)
    if values.dtype.kind not in "biufU":
        raise InputError(f"Labels must be integers, numbers or text, got {values.dtype}.")
    is_present = values != "" if values.dtype.kind == "U" else values == values  # NaN differs from itself
    distinct_values, new_codes = np.unique(_convert_integral_floats(values[is_present]), return_inverse=True)
    if distinct_values.dtype.kind == "U":
        _check_unicode_forms(distinct_values.tolist(), {})
    check_fractional_labels(distinct_values)
    null_code = len(distinct_values)
    code_table = np.full(len(values) + 1, null_code, np.int32)
    code_table[:-1][is_present] = new_codes
    codes = code_table[codes]
    return EncodedLabels(distinct_values, codes, np.bincount(codes, minlength=null_code + 1))


def _encode_masked(labels: np.ma.MaskedArray) -> EncodedLabels:
    is_present = ~np.ma.getmaskarray(labels)
    present = encode_labels(labels.data[is_present])
    null_code = len(present.values)
    codes = np.full(len(labels), null_code, np.int32)
    codes[is_present] = present.codes
    return EncodedLabels(present.values, codes, np.bincount(codes, minlength=null_code + 1))


def _find_small_integer_range(labels: np.ndarray) -> range | None:
    """Return the range of integer `labels` if a lookup table can cover it."""
    if labels.dtype.kind not in "iu" or not len(labels):
        return None
    min_value = int(labels.min())
    max_value = int(labels.max())
    is_small = max_value <= _MAX_INT64 and max_value - min_value < _MAX_LOOKUP_TABLE_SIZE
    return range(min_value, max_value + 1) if is_small else None


def _encode_with_lookup_table(labels: np.ndarray, value_range: range) -> EncodedLabels:
    counters = allocate_counters(len(value_range))
    count_values(as_kernel_input(labels), value_range.start, counters)
    counts = counters.sum(axis=0)
    code_table = np.cumsum(counts > 0, dtype=np.int32) - 1
    codes = np.empty(len(labels), np.int32)
    apply_lookup_table(as_kernel_input(labels), value_range.start, as_kernel_input(code_table), codes)
    present_offsets = np.flatnonzero(counts)
    return EncodedLabels(present_offsets + value_range.start, codes, np.append(counts[present_offsets], 0))


def _encode_with_arrow(labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values in order of appearance, and the codes, with `len(values)` for a null."""
    import pyarrow as pa

    column = to_arrow_labels(labels)
    if pa.types.is_nested(column.type):
        raise InputError(f"Labels must be integers, numbers or text, got {column.type}. {_LIST_REMEDY}")
    encoded = column.dictionary_encode()
    values = to_label_array([value for value in encoded.dictionary.to_pylist() if value is not None])
    return values, encoded.indices.fill_null(len(values)).to_numpy()


def _convert_integral_floats(values: np.ndarray) -> np.ndarray:
    """Return floats as int64 if all are integral, and otherwise as float64. Other dtypes are unchanged."""
    if values.dtype.kind != "f":
        return values
    if np.isinf(values).any():
        raise InputError("A label is infinite. Use -1 or NaN for a row that has no prediction.")
    floats = values.astype(np.float64)
    is_integral = (floats == np.rint(floats)) & (np.abs(floats) <= MAX_EXACT_FLOAT_INTEGER)
    return floats.astype(np.int64) if is_integral.all() else floats


def to_arrow_labels(labels: Any) -> Any:
    """Convert a 1-D NumPy or Arrow array to a plain Arrow array, decoding bytes as UTF-8 text."""
    import pyarrow as pa

    try:
        if isinstance(labels, np.ndarray):
            labels = _convert_numpy_to_arrow(labels)
        if isinstance(labels, pa.ChunkedArray):
            labels = labels.combine_chunks()
        if pa.types.is_dictionary(labels.type):
            labels = labels.dictionary_decode()
        if pa.types.is_decimal(labels.type):
            return _convert_decimals(labels)
        is_bytes = pa.types.is_binary(labels.type) or pa.types.is_large_binary(labels.type)
        return labels.cast(pa.large_string()) if is_bytes else labels
    except (pa.ArrowException, OverflowError) as error:
        raise InputError(f"Labels must be all numbers or all text ({error}).") from None


def _convert_decimals(labels: Any) -> Any:
    """Return integers where possible. Arrow's own cast to float64 is not correctly rounded, so fractions go by text."""
    import pyarrow as pa

    with suppress(pa.ArrowInvalid):
        return labels.cast(pa.int64())
    texts = labels.cast(pa.large_string())
    return texts.cast(pa.float64()) if labels.type.scale > 0 else texts  # no number type holds such integers


def _convert_numpy_to_arrow(labels: np.ndarray) -> Any:
    import pyarrow as pa

    native_dtype = object if labels.dtype.kind == "T" else labels.dtype.newbyteorder("=")
    values = np.asarray(labels).astype(native_dtype, copy=False)
    mask = np.ma.getmaskarray(labels) if np.ma.isMaskedArray(labels) else None
    try:
        return pa.array(values, mask=mask, from_pandas=True)
    except OverflowError:  # Python integers beyond int64
        return pa.array(values, pa.uint64(), mask=mask, from_pandas=True)


def mask_nulls(column: Any) -> np.ma.MaskedArray:
    """Convert an Arrow array of integers with nulls to a masked array, without rounding."""
    return np.ma.array(column.fill_null(0).to_numpy(), mask=column.is_null().to_numpy(zero_copy_only=False))


class LabelDictionary:
    """Assigns codes to label values in order of arrival, so that a code never changes as rows are added.

    Parameters
    ----------
    values : the existing label values, in the order of their codes.
    counts : the number of rows with each of `values`.
    null_count : the number of rows without a label.
    """

    def __init__(self, values: Iterable[Any] = (), counts: Iterable[int] = (), null_count: int = 0) -> None:
        self._codes = {value: code for code, value in enumerate(values)}
        self._counts = np.fromiter(counts, np.int64)
        self.null_count = null_count
        self._labels_by_nfc_form: dict[str, str] = {}
        self._unchecked_labels = list(self._codes)  # their Unicode forms matter only once a new label is added

    def add(self, values: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Add the `values` and `counts` of an `EncodedLabels`.

        Returns
        -------
        (len(values) + 1,) int32: the code of each value in this dictionary, then `NULL_CODE`.
        """
        is_text = values.dtype.kind == "U"
        if self._codes and len(values):
            existing = next(iter(self._codes))
            if isinstance(existing, str) != is_text:
                raise InputError(f"Labels must be all numbers or all text, got {existing!r} and {values[0].item()!r}.")
        known_codes = self._codes
        codes = [known_codes.setdefault(value, len(known_codes)) for value in values.tolist()]
        code_table = np.array([*codes, NULL_CODE], np.int32)
        check_label_count(len(known_codes))
        new_value_count = len(known_codes) - len(self._counts)
        if new_value_count and values.dtype.kind == "f":
            check_fractional_labels(np.array(list(known_codes)))
        if new_value_count and is_text:
            _check_unicode_forms(self._unchecked_labels + values.tolist(), self._labels_by_nfc_form)
            self._unchecked_labels = []
        self._counts = np.pad(self._counts, (0, new_value_count))
        self._counts[code_table[:-1]] += counts[:-1]
        self.null_count += int(counts[-1])
        return code_table

    @property
    def values(self) -> list[Any]:
        """The label values, in the order of their codes."""
        return list(self._codes)

    @property
    def counts(self) -> list[int]:
        """The number of rows with each value."""
        return list(self._counts.tolist())


def check_label_count(n_values: int) -> None:
    """Raise `InputError` if `n_values` distinct labels exceed the maximum number of clusters."""
    if n_values > MAX_CLUSTERS:
        raise InputError(
            f"The labels have more than {MAX_CLUSTERS:,} distinct values, the limit. "
            "Check that they are cluster labels, not row ids or measurements."
        )


def check_fractional_labels(values: np.ndarray) -> None:
    """Reject distinct `values` that are probabilities or measurements, each of which would become a cluster."""
    fractions = values[values != np.rint(values)] if values.dtype.kind == "f" else values[:0]
    if len(fractions) > MAX_FRACTIONAL_LABELS:
        raise InputError(
            f"The labels have more than {MAX_FRACTIONAL_LABELS} distinct fractional values, such as "
            f"{fractions[0]:.6g} and {fractions[-1]:.6g}, so they look like probabilities or measurements. Give the "
            "predicted class of each row (threshold or argmax the scores), or if these are classes, give them as text."
        )


def _check_unicode_forms(labels: Iterable[str], labels_by_nfc_form: dict[str, str]) -> None:
    """Add `labels` to `labels_by_nfc_form`, and raise `InputError` if two different labels have one NFC form.

    Merging them would give some rows a label that no longer equals the user's value.
    """
    for label in filterfalse(str.isascii, labels):
        existing = labels_by_nfc_form.setdefault(normalize("NFC", label), label)
        if existing != label:
            raise InputError(
                f"The label {label!r} is spelled in two Unicode forms that look the same, {existing!a} and {label!a}, "
                "which would be two clusters. Use one form, as unicodedata.normalize('NFC', label) gives."
            )


def to_label_array(values: list[Any]) -> np.ndarray:
    """Return the label `values` as an array whose dtype represents each of them exactly."""
    if not values:
        return np.empty(0, np.int64)
    exceeds_int64 = any(isinstance(value, int) and value > _MAX_INT64 for value in values)
    return np.array(values, np.uint64 if exceeds_int64 else None)


def select_code_dtype(n_values: int) -> np.dtype:
    """Return the narrowest signed dtype for the codes of `n_values` values and `NULL_CODE`."""
    return np.min_scalar_type(-max(n_values, 1))
