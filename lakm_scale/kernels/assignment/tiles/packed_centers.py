"""Packing of centers for the dense matrix product, as float32 or as scalar-quantized int16.

Memory layout: words as [block, word, center in block], with one row of score terms per center.

Error bound: the computed score `|c|^2 / 2 - x.c` is within a multiple of `|x|^2` plus a constant per center. The
multiple is the filter's `NORM_MARGIN`, and the constant is already subtracted from the center's `BIAS`.
"""

from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.tiles.dense import (
    BIAS,
    BOUND_FACTOR,
    DOT_FACTOR,
    ERROR_BOUND,
    FLOAT32_ROUNDOFF,
    N_FILTER_LIMITS,
    N_SCORE_TERMS,
    NORM_MARGIN,
)
from lakm_scale.kernels.assignment.tiles.layout import PADDING_SCORE
from lakm_scale.kernels.jit.compiler import as_kernel_input, reassociating_kernel
from lakm_scale.kernels.jit.instruction_set import ISA

_BLOCK_CENTERS = ISA.centers_per_block
_MAX_INT16 = 32_767
_MAX_DOT_PRODUCT = 2e9  # below the int32 maximum
_MAX_SQUARED_NORM = 1e36  # above it, float32 scores can overflow
UNDERFLOW_ERROR = 1e-37  # bounds the absolute error per feature from float32 underflow


class PackedCenters(NamedTuple):
    """Centers in the layout of `TileEmitter`, padded to whole blocks."""

    words: np.ndarray  # int32 words, as [block, word, center in block]
    score_terms: np.ndarray  # (n_padded_centers, N_SCORE_TERMS) float32
    filter_limits: np.ndarray  # see `make_filter_limits`


def pack_centers(
    centers: np.ndarray, origin: np.ndarray, features_per_word: int, words_per_row: int, max_row_value: int = 255
) -> PackedCenters:
    """Pack `centers` minus `origin`, and bound the error of their scores.

    Parameters
    ----------
    centers : (n_centers, n_features) float64 array
    origin : float64 array of at least n_features values
    features_per_word : int
        1 for float32 words, 2 for int16 pairs.
    words_per_row : int
        The length of a packed center.
    max_row_value : int
        For int16 pairs, the maximum magnitude of a row's values, which limits the quantization scale.
    """
    n_padded_centers = -(-len(centers) // _BLOCK_CENTERS) * _BLOCK_CENTERS
    packed_centers = PackedCenters(
        words=np.zeros(n_padded_centers * words_per_row, np.int32),
        score_terms=np.zeros((n_padded_centers, N_SCORE_TERMS), np.float32),
        filter_limits=np.zeros(N_FILTER_LIMITS, np.float32),
    )
    _pack_centers(as_kernel_input(centers), origin, features_per_word, words_per_row, max_row_value, *packed_centers)
    return packed_centers


@reassociating_kernel
def _pack_centers(
    centers: np.ndarray,
    origin: np.ndarray,
    features_per_word: int,
    words_per_row: int,
    max_row_value: int,
    words: np.ndarray,
    score_terms: np.ndarray,
    filter_limits: np.ndarray,
) -> None:
    n_centers, n_features = centers.shape
    scale = 1.0
    typical_norm = 1.0
    if features_per_word > 1:
        max_magnitude = 1e-3
        max_l1_norm = 1e-3
        sum_of_squares = 0.0
        for center in range(n_centers):
            l1_norm = 0.0
            for feature in range(n_features):
                magnitude = abs(centers[center, feature] - origin[feature])
                max_magnitude = max(max_magnitude, magnitude)
                l1_norm = l1_norm + magnitude
                sum_of_squares = sum_of_squares + magnitude * magnitude
            max_l1_norm = max(max_l1_norm, l1_norm)
        scale = min(_MAX_INT16 / max_magnitude, _MAX_DOT_PRODUCT / (max_row_value * max_l1_norm))
        typical_norm = 1 + 1.5 * np.sqrt(sum_of_squares / n_centers)  # a typical |x|; the bound holds for any value
    relative_error = FLOAT32_ROUNDOFF * (10 if features_per_word > 1 else 1.01 * (n_features + 10))
    max_rounding_error = 0.0
    for center in range(n_centers, len(score_terms)):
        score_terms[center, BIAS] = PADDING_SCORE
    for center in range(n_centers):
        first_word = center // _BLOCK_CENTERS * words_per_row * _BLOCK_CENTERS + center % _BLOCK_CENTERS
        squared_norm = 0.0
        squared_error = 0.0
        for feature in range(n_features):
            value = centers[center, feature] - origin[feature]
            squared_norm += value * value
            if features_per_word == 1:
                words[first_word + feature * _BLOCK_CENTERS] = np.float32(value).view(np.int32)
                continue
            rounded = np.int64(np.rint(value * scale))
            squared_error += (value - rounded / scale) ** 2
            # Of each four features, one word holds 0 and 2, and the next holds 1 and 3.
            words[first_word + (feature // 4 * 2 + feature % 2) * _BLOCK_CENTERS] |= (rounded & 0xFFFF) << (
                8 * (feature & 2)
            )
        # Rounding moves x.c by at most |x| |error|, and |x| <= (|x|^2 / typical_norm + typical_norm) / 2.
        error_bound = (
            relative_error * squared_norm + np.sqrt(squared_error) * typical_norm / 2 + n_features * UNDERFLOW_ERROR
        )
        score_terms[center, BIAS] = squared_norm / 2 - error_bound
        score_terms[center, DOT_FACTOR] = -1 / scale
        score_terms[center, ERROR_BOUND] = 2 * error_bound
        # An infinite error makes every center a candidate for every row.
        max_rounding_error = (
            max(max_rounding_error, np.sqrt(squared_error)) if squared_norm < _MAX_SQUARED_NORM else np.inf
        )
    filter_limits[BOUND_FACTOR] = 1
    filter_limits[NORM_MARGIN] = 2 * relative_error + max_rounding_error / typical_norm
