"""Exhaustive search by Manhattan (L1) distance, as sums of absolute differences (SAD).

Memory layout: centers are [block, word, center in block]. A word is one float32, or several bytes for 8-bit rows.

Error bound: for 8-bit rows, the L1 distance from a center to its rounded value. It is zero for integer centers such as
medians, so only exact ties are reranked. For other rows, a relative `1.01 * (n_features + 8) * 2**-24`, plus the error
of rounding the center to float32.
"""

from functools import partial

import numpy as np

from lakm_scale.kernels.assignment.center_index import IndexBuilder, IndexSpec
from lakm_scale.kernels.assignment.dense_index import ExhaustiveIndex
from lakm_scale.kernels.assignment.tiles.dense import (
    BIAS,
    DOT_FACTOR,
    ERROR_BOUND,
    FLOAT32_ROUNDOFF,
    N_SCORE_TERMS,
    WORD_BYTES,
    make_filter_limits,
)
from lakm_scale.kernels.assignment.tiles.layout import TileLayout, make_tile_layout
from lakm_scale.kernels.assignment.tiles.manhattan import get_word_bytes
from lakm_scale.kernels.assignment.tiles.packed_centers import UNDERFLOW_ERROR, PackedCenters
from lakm_scale.kernels.jit.instruction_set import ISA

_BLOCK_CENTERS = ISA.centers_per_block
_SAD_WORD_BYTES = get_word_bytes()
_MAX_ERROR_BOUND = 1e29  # centers with a larger one are so distant that float32 sums can overflow


class ManhattanIndex(ExhaustiveIndex):
    """Manhattan distance by sums of absolute differences, in bytes for 8-bit rows and otherwise in float32."""

    _is_manhattan = True

    def __init__(self, centers: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(centers, *_pack_centers(centers, dtype))

    @classmethod
    def plan(cls, spec: IndexSpec) -> IndexBuilder | None:
        return partial(cls, dtype=spec.dtype) if spec.is_manhattan else None

    @property
    def detects_nonfinite(self) -> bool:
        return False


def _pack_centers(centers: np.ndarray, dtype: np.dtype) -> tuple[TileLayout, PackedCenters]:
    """The tile layout for rows of `dtype`, and the (n_centers, n_features) float64 `centers` packed to match."""
    n_centers, n_features = centers.shape
    n_padded_centers = -(-n_centers // _BLOCK_CENTERS) * _BLOCK_CENTERS
    tile_layout = make_tile_layout(centers, dtype)
    with np.errstate(over="ignore"):
        if dtype.itemsize == 1:
            dtype_min = np.iinfo(dtype).min
            row_bytes = -(-n_features // _SAD_WORD_BYTES) * _SAD_WORD_BYTES
            rounded_centers = np.rint(centers).clip(dtype_min, dtype_min + 255)
            words = np.zeros((n_padded_centers, row_bytes), np.uint8)
            words[:n_centers, :n_features] = rounded_centers - dtype_min
            error_bounds = np.abs(centers - rounded_centers).sum(axis=1)
            words = words.view(f"u{_SAD_WORD_BYTES}")
            relative_error = 4 * FLOAT32_ROUNDOFF if error_bounds.any() else 0.0
            tail_masks = (
                (-(np.arange(row_bytes) < n_features).astype(np.int8))
                .view(np.int32)
                .reshape(-1, _SAD_WORD_BYTES // WORD_BYTES)
            )
            packed_origin, _ = tile_layout.pack_layout
            tile_layout = tile_layout._replace(
                pack_layout=(packed_origin, tail_masks), words_per_row=row_bytes // WORD_BYTES
            )
        else:
            words = np.zeros((n_padded_centers, n_features), np.float32)
            shifted_centers = centers - tile_layout.origin[:n_features]
            words[:n_centers] = shifted_centers
            error_bounds = 3 * FLOAT32_ROUNDOFF * np.abs(shifted_centers).sum(axis=1) + n_features * UNDERFLOW_ERROR
            relative_error = 1.01 * (n_features + 8) * FLOAT32_ROUNDOFF
        error_bounds = error_bounds * (1 + 8 * FLOAT32_ROUNDOFF)
        score_terms = np.zeros((n_padded_centers, N_SCORE_TERMS), np.float32)
        score_terms[n_centers:, BIAS] = np.inf
        score_terms[:, DOT_FACTOR] = 1 - relative_error
        score_terms[:n_centers, BIAS] = -error_bounds
        score_terms[:n_centers, ERROR_BOUND] = 2 * error_bounds
    bound_factor = 1 + 6 * relative_error if error_bounds.max() < _MAX_ERROR_BOUND else np.nan  # NaN: rerank all
    packed = (
        np.ascontiguousarray(words.reshape(-1, _BLOCK_CENTERS, words.shape[1]).transpose(0, 2, 1))
        .ravel()
        .view(np.int32)
    )
    return tile_layout, PackedCenters(packed, score_terms, make_filter_limits(bound_factor=bound_factor))
