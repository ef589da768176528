"""The memory layout of a tile: the origin that rows are measured from, and the masks that clear their padding."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lakm_scale.kernels.assignment.tiles.dense import WIDTH_ALIGNMENT, get_word_kind
from lakm_scale.kernels.jit.instruction_set import ISA

PADDING_SCORE = 3e38  # the score of the centers that pad the last block; near the float32 maximum, so never the minimum
TILE_SLACK_WORDS = 8  # packing writes whole units, of up to this many words, so it can pass the end of a row
# The range of the largest shifted center value in which squared distances stay well within float32.
MIN_FLOAT32_MAGNITUDE = 1e-12
MAX_FLOAT32_MAGNITUDE = 1e12
_MAX_ORIGIN_CENTERS = 31  # the median of this many is central enough, and quick to compute


class TileLayout(NamedTuple):
    """How rows of one dtype are packed on this CPU. It can be reused for centers that have moved a little."""

    dtype: np.dtype  # of the rows to search
    origin: np.ndarray  # (padded width,) float64, padded with zeros
    origin_bytes: np.ndarray  # the bytes of `origin` as float32, or as float64 for float64 rows
    tail_mask: np.ndarray  # (1, WIDTH_ALIGNMENT) int32: clears the padding among a row's last values
    pack_layout: tuple[np.ndarray, np.ndarray]  # the origin and the tail masks that `TileEmitter.pack` reads
    features_per_word: int  # features in a word
    words_per_row: int  # words in a row


def make_tile_layout(centers: np.ndarray, dtype: np.dtype) -> TileLayout:
    """The layout for rows of `dtype` that lie near the (n_centers, n_features) float64 `centers`."""
    n_features = centers.shape[1]
    origin = np.zeros(get_padded_width(n_features))
    origin[:n_features] = select_origin(centers, dtype)
    typed_origin = origin.astype(np.float64 if dtype == np.float64 else np.float32)
    tail_mask, tail_masks = _make_float_masks(n_features)
    if get_features_per_word(dtype) == 2:
        return TileLayout(
            dtype,
            origin,
            typed_origin.view(np.uint8),
            tail_mask,
            make_byte_layout(origin, n_features, dtype),
            2,
            -(-n_features // 4) * 2,
        )
    packed_origin = typed_origin.reshape(-1, 1, 4).repeat(ISA.lanes // 4, axis=1)
    return TileLayout(
        dtype,
        origin,
        typed_origin.view(np.uint8),
        tail_mask,
        (packed_origin.ravel().view(np.uint8), tail_masks),
        1,
        n_features,
    )


def get_features_per_word(dtype: np.dtype) -> int:
    """How many features of a `dtype` row the dense kernel multiplies in each 32-bit lane on this CPU."""
    return 2 if get_word_kind(dtype) == "pairs" else 1


@lru_cache(16)
def _make_float_masks(n_features: int) -> tuple[np.ndarray, np.ndarray]:
    """Int32 masks, -1 for a feature and 0 for padding: one for a row's last values, and one for each unit of four."""
    is_feature = -(np.arange(get_padded_width(n_features)) < n_features).astype(np.int32)
    return is_feature[None, -WIDTH_ALIGNMENT:], np.tile(
        is_feature.reshape(-1, 4)[: -(-n_features // 4)], ISA.lanes // 4
    )


def get_padded_width(n_features: int) -> int:
    return -(-n_features // WIDTH_ALIGNMENT) * WIDTH_ALIGNMENT


def make_byte_layout(origin: np.ndarray, n_features: int, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The packed origin and tail masks for 8-bit rows, from the integer-valued (padded width,) float64 `origin`."""
    is_feature = np.arange(len(origin)) < n_features
    unsigned_origin = origin + 128 * (dtype.kind == "i") * is_feature
    packed_origin = unsigned_origin.astype(np.int16).reshape(-1, 2, 2).transpose(0, 2, 1)  # features 0, 2, 1, 3
    tail_masks = np.tile((-is_feature.astype(np.int8)).view(np.int32).reshape(-1, 4), ISA.lanes // 4)
    return packed_origin.ravel().view(np.uint8), tail_masks


def select_origin(centers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The (n_features,) median of a subsample of `centers`, rounded to the precision in which rows are shifted.

    Subtracting it avoids cancellation for data far from zero. Unlike a mean, a median ignores an outlying center.
    """
    sorted_centers = np.sort(centers[:: -(-len(centers) // _MAX_ORIGIN_CENTERS)], axis=0)
    median = sorted_centers[len(sorted_centers) // 2]
    if dtype.itemsize == 1:
        dtype_min = -128 * (dtype.kind == "i")
        return np.rint(median).clip(dtype_min, dtype_min + 255)
    return median if dtype == np.float64 else median.clip(-PADDING_SCORE, PADDING_SCORE).astype(np.float32)
