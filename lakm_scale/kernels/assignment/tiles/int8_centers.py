"""Scalar quantization of centers for the int8 matrix product. See `tiles/int8.py` for the layout and error bound."""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.tiles.dense import BIAS, DOT_FACTOR, ERROR_BOUND, FLOAT32_ROUNDOFF, N_SCORE_TERMS
from lakm_scale.kernels.assignment.tiles.int8 import (
    HEADER_WORDS,
    INITIAL_SUM_WORD,
    MAX_INT8,
    MIN_STEP,
    MULTIPLIERS_WORD,
    NORM_TO_ERROR_RATIO,
    get_words_per_group,
)
from lakm_scale.kernels.assignment.tiles.layout import PADDING_SCORE, TileLayout, make_byte_layout
from lakm_scale.kernels.jit.compiler import disable_refcounting, inlined_kernel, kernel, reassociating_kernel
from lakm_scale.kernels.jit.instruction_set import ISA
from lakm_scale.kernels.jit.intrinsics import fast_max

_GROUP_WORDS = get_words_per_group(ISA)
_HAS_INT16_SUMS = ISA.int8_dot_instruction == "pmaddubsw"
_HAS_UNSIGNED_ROWS = ISA.int8_dot_instruction != "sdot"
_SAFETY_FACTOR = 1.001  # covers the float32 rounding of a step or an error bound
_PRODUCT_ROUNDING_ERROR = 2.0**-13  # of a float32 score, relative to |x| |c|
_BIAS_ROUNDING_ERROR = 2.0**-20  # of a float32 score, relative to the magnitude of the terms of its bias
_MIN_ERROR_BOUND = 1e-30  # covers float32 underflow


class QuantizedCenters(NamedTuple):
    """Centers in the layout of `Int8Emitter`, padded to whole blocks."""

    words: np.ndarray  # int32, as [block, group, header and words, center in block]
    score_terms: np.ndarray  # (n_padded_centers, N_SCORE_TERMS) float32
    bias_errors: np.ndarray  # (n_centers,) float64 bounds of the float32 rounding error of each center's scores
    errors: np.ndarray  # (up to n_errors + 1, n_features) float64 quantization errors; the first n_errors are valid
    packed_origin: np.ndarray  # this and `tail_masks` are read by `Int8Emitter.quantize`
    tail_masks: np.ndarray


def quantize_centers(
    centers: np.ndarray, tile_layout: TileLayout, centers_per_block: int, n_errors: int = 0
) -> QuantizedCenters:
    """Quantize the (n_centers, n_features) `centers`, a float kernel input, minus the origin of `tile_layout`."""
    dtype = tile_layout.dtype
    n_centers, n_features = centers.shape
    n_blocks = -(-n_centers // centers_per_block)
    n_groups = -(-n_features // (4 * _GROUP_WORDS))
    origin = tile_layout.origin[:n_features]
    words = np.zeros((n_blocks, n_groups, HEADER_WORDS + _GROUP_WORDS, centers_per_block), np.int32)
    score_terms = np.zeros((n_blocks * centers_per_block, N_SCORE_TERMS), np.float32)
    score_terms[n_centers:, BIAS] = PADDING_SCORE
    bias_errors = np.empty(n_centers)
    errors = np.empty((min(n_centers, n_errors + 1), n_features))
    row_zero_point = origin if dtype.itemsize > 1 else np.full(n_features, 128.0 * (dtype.kind == "u"))
    values = np.zeros(n_groups * 4 * _GROUP_WORDS, np.float32)
    rounded = np.zeros_like(values)
    _pack_centers(
        centers, origin, row_zero_point, dtype.itemsize > 1, values, rounded, errors, words, score_terms, bias_errors
    )
    packed_origin, tail_masks = (
        (tile_layout.origin_bytes, tile_layout.tail_mask)
        if dtype.itemsize > 1
        else make_byte_layout(tile_layout.origin, n_features, dtype)
    )
    return QuantizedCenters(words, score_terms, bias_errors, errors, packed_origin, tail_masks)


@reassociating_kernel
def _pack_centers(
    centers: np.ndarray,
    origin: np.ndarray,
    row_zero_point: np.ndarray,
    rows_are_rounded: bool,
    values: np.ndarray,
    rounded: np.ndarray,
    errors: np.ndarray,
    words: np.ndarray,
    score_terms: np.ndarray,
    bias_errors: np.ndarray,
) -> None:
    """Quantize each center with its own smallest step into `words`, `score_terms` and `bias_errors`.

    `row_zero_point` is the (n_features,) row that quantizes to zero. `values` and `rounded` are float32 scratch buffers
    for one center. `errors` receives the quantization errors; all centers past its end share its last row.
    """
    (n_centers, n_features) = centers.shape
    n_groups = words.shape[1]
    centers_per_block = words.shape[3]
    max_multiplier = min(256, 2**14 // n_groups) if _HAS_INT16_SUMS else 1  # so that sums fit int32
    for center in range(n_centers):
        for feature in range(n_features):
            values[feature] = centers[center, feature] - origin[feature]
        step = np.float32(MIN_STEP)
        for half_group in range(2 * n_groups):
            step = fast_max(
                step,
                _get_range_usage(values, half_group // 2 * 4 * _GROUP_WORDS + half_group % 2 * 2)
                * np.float32(_SAFETY_FACTOR / max_multiplier),
            )
        for group in range(n_groups):
            _pack_group(
                values[4 * _GROUP_WORDS * group :],
                step,
                rounded[4 * _GROUP_WORDS * group :],
                words[center // centers_per_block, group],
                center % centers_per_block,
            )
        squared_norm = 0.0
        squared_error = 0.0
        offset = 0.0
        offset_magnitude = 0.0
        center_errors = errors[min(center, len(errors) - 1)]
        for feature in range(n_features):
            value = centers[center, feature] - origin[feature]
            dequantized = np.float64(step) * rounded[feature]
            squared_norm = squared_norm + value * value
            squared_error = squared_error + (value - dequantized) ** 2
            center_errors[feature] = value - dequantized
            offset = offset + dequantized * (row_zero_point[feature] - origin[feature])
            offset_magnitude = offset_magnitude + abs(dequantized * (row_zero_point[feature] - origin[feature]))
        # |x.c - rounded x . rounded c| <= |rounded x| |c's error| + |x's error| |c|.
        # The Cauchy-Schwarz inequality separates this into one factor for the row and one for the center.
        error_bound = np.sqrt(squared_error + rows_are_rounded * squared_norm / NORM_TO_ERROR_RATIO**2) * (
            _SAFETY_FACTOR + n_features * FLOAT32_ROUNDOFF
        )
        score_terms[center, BIAS] = squared_norm / 2 - offset
        score_terms[center, DOT_FACTOR] = -step
        score_terms[center, ERROR_BOUND] = (
            error_bound + _PRODUCT_ROUNDING_ERROR * np.sqrt(squared_norm) + _MIN_ERROR_BOUND
        )
        bias_errors[center] = _BIAS_ROUNDING_ERROR * (squared_norm + offset_magnitude)


@disable_refcounting
@kernel
def _pack_group(
    values: np.ndarray, step: np.float32, rounded: np.ndarray, words: np.ndarray, center_in_block: int
) -> None:
    """Write one group of a center's `words`, and its quantized `values` to `rounded`, in units of `step`.

    `pmaddubsw` sums the two halves of the words separately, so each half has its own integer multiplier of `step`.
    """
    for half in range(2):
        multiplier = max(np.ceil(_get_range_usage(values, 2 * half) / step), np.float32(1))
        while True:
            scale = np.float32(1) / (multiplier * step)
            for feature in range(2 * half, 4 * _GROUP_WORDS, 4):
                rounded[feature] = np.rint(values[feature] * scale)
                rounded[feature + 1] = np.rint(values[feature + 1] * scale)
            if _get_range_usage(rounded, 2 * half) <= 1:
                break
            multiplier += np.float32(1)
        total = np.int64(0)
        for word in range(_GROUP_WORDS):
            feature = 4 * word + 2 * half
            first = np.int64(rounded[feature])
            second = np.int64(rounded[feature + 1])
            words[HEADER_WORDS + word, center_in_block] |= ((first & 255) | (second & 255) << 8) << (16 * half)
            rounded[feature] *= multiplier
            rounded[feature + 1] *= multiplier
            total += first + second
        if _HAS_INT16_SUMS:
            words[INITIAL_SUM_WORD, center_in_block] |= (-128 * total & 0xFFFF) << (16 * half)
            words[MULTIPLIERS_WORD, center_in_block] |= np.int64(multiplier) << (16 * half)
        elif _HAS_UNSIGNED_ROWS:
            words[INITIAL_SUM_WORD, center_in_block] -= 128 * total


@disable_refcounting
@inlined_kernel
def _get_range_usage(values: np.ndarray, start: int) -> np.float32:
    """The fraction of the integer range that one half of a group's words uses. At most 1 is safe.

    Each value must fit in a byte. `pmaddubsw` must also neither saturate on a pair nor overflow on the sum of pairs.
    """
    max_magnitude = np.float32(0)
    l1_norm = np.float32(0)
    for word in range(_GROUP_WORDS):
        first = values[np.uint64(start + 4 * word)]
        second = values[np.uint64(start + 4 * word + 1)]
        max_magnitude = fast_max(
            max_magnitude,
            fast_max(fast_max(abs(first), abs(second)), abs(first + second) * np.float32(_HAS_INT16_SUMS)),
        )
        l1_norm += abs(first) + abs(second)
    return fast_max(max_magnitude / np.float32(MAX_INT8), np.float32(_HAS_INT16_SUMS) * l1_norm / np.float32(255))
