"""Lazy views that convert each block of rows as it is read: flattening, and widening bfloat16."""

from collections.abc import Callable, Generator
from contextlib import closing
from copy import replace
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from lakm_scale.dask_compat import get_meta
from lakm_scale.formats.arrays import ArrayStream, SliceableArray
from lakm_scale.io.memory_map import FileArray

type BlockFunction = Callable[[np.ndarray], np.ndarray]

BFLOAT16_BITS = np.dtype("<u2")


@dataclass(frozen=True)
class MappedArray:
    """A sliceable `array` whose slices pass through `function`, which returns `shape[1:]` and `dtype` for each row."""

    array: SliceableArray
    function: BlockFunction
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def has_high_latency(self) -> bool:
        return getattr(self.array, "has_high_latency", False)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.function(self.array[rows])


def flatten_rows(rows: Any) -> Any:
    """Return an array, a Dask array or an `ArrayStream` with its axes after the first merged into one, in C order."""
    if len(rows.shape) <= 2:
        return rows
    shape = (rows.shape[0], prod(rows.shape[1:]))
    if isinstance(rows, FileArray) and not rows.fortran_order:
        return replace(rows, shape=shape)
    if isinstance(rows, np.ndarray) and not isinstance(rows, np.memmap):
        return rows.reshape(shape)
    if hasattr(rows, "numblocks"):
        return _flatten_dask_array(rows)
    return _map_rows(rows, _flatten_block, shape, rows.dtype)


def widen_bfloat16(rows: Any) -> Any:
    """Return a float32 view of an array or an `ArrayStream` whose two-byte values are little-endian bfloat16."""
    return _map_rows(rows, _widen_block, rows.shape, np.dtype(np.float32))


def _map_rows(rows: Any, function: BlockFunction, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    if isinstance(rows, ArrayStream):
        return ArrayStream(shape, dtype, partial(_iter_mapped_blocks, rows, function), rows.chunk_rows)
    return MappedArray(rows, function, shape, dtype)


def _iter_mapped_blocks(stream: ArrayStream, function: BlockFunction, *row_range: int) -> Generator[np.ndarray]:
    with closing(stream.iter_blocks(*row_range)) as blocks:
        yield from map(function, blocks)


def _flatten_dask_array(array: Any) -> Any:
    """`reshape` would reject row chunks of unknown length."""
    if np.isnan(array.shape[1:]).any():
        array = array.copy().compute_chunk_sizes()
    array = array.rechunk(dict.fromkeys(range(1, array.ndim), -1))
    chunks = (array.chunks[0], (prod(array.shape[1:]),))
    meta = _flatten_block(get_meta(array))
    return array.map_blocks(_flatten_block, drop_axis=list(range(2, array.ndim)), chunks=chunks, meta=meta)


def _flatten_block(block: np.ndarray) -> np.ndarray:
    return block.reshape(len(block), prod(block.shape[1:]))


def _widen_block(block: np.ndarray) -> np.ndarray:
    """bfloat16 is the upper half of float32."""
    return np.left_shift(block.view(BFLOAT16_BITS), 16, dtype=np.uint32, order="C").view(np.float32)
