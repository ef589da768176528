"""Sliceable arrays and streams of row blocks, and the readers of both."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.casting import cast_points, select_storage_dtype
from lakm_scale.formats.masks import fill_masked, get_nullable_dtype, has_mask
from lakm_scale.formats.reader import ReadOptions, RowBatch, SeekableReader, StreamReader, check_feature_count
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.prefetch import READ_BLOCK_BYTES, prefetch_blocks
from lakm_scale.io.scratch import ScratchSpace

_BLOCKS_PER_SLICE = 8  # a slice of a file maps or fetches its rows, and this amortizes that fixed cost


class SliceableArray(Protocol):
    """An array of which any range of rows is cheap to read, such as an `np.ndarray` or a `FileArray`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class ArrayStream(NamedTuple):
    """An array that is read sequentially, in blocks of rows."""

    shape: tuple[Any, ...]  # shape[0] is None if the row count is unknown
    dtype: np.dtype
    iter_blocks: Callable[..., Generator[np.ndarray]]
    chunk_rows: int | None = None  # if set, `iter_blocks` also accepts a start row and a stop row


@dataclass(frozen=True)
class ConcatenatedArray:
    """A lazy concatenation of sliceable arrays along their rows."""

    arrays: Sequence[Any]
    bounds: np.ndarray  # (len(arrays) + 1,) integers: the first row of each array, then the total row count

    @property
    def shape(self) -> tuple[int, ...]:
        return int(self.bounds[-1]), *self.arrays[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*{array.dtype for array in self.arrays})

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(int(self.bounds[-1]))
        first, last = np.searchsorted(self.bounds, [start, stop - 1], "right") - 1
        overlapping = zip(self.arrays[first : last + 1], self.bounds[first : last + 1].tolist(), strict=False)
        slices = [array[max(start - offset, 0) : stop - offset] for array, offset in overlapping]
        if not slices:
            return np.empty(0, np.int64)
        return slices[0] if len(slices) == 1 else np.concatenate(slices)


def iter_row_blocks(array: Any) -> Generator[np.ndarray]:
    """Yield the rows of an `ArrayStream` or a `SliceableArray` in blocks."""
    if isinstance(array, ArrayStream):
        yield from array.iter_blocks()
        return
    block_rows = count_rows_in_bytes(_BLOCKS_PER_SLICE * READ_BLOCK_BYTES, array)
    for start in range(0, array.shape[0], block_rows):
        yield np.asanyarray(array[start : start + block_rows])


def stream_masked_array(array: Any, name: str) -> ArrayStream:
    """Return a stream of the masked `array` with NaN for its masked values. `name` identifies it in messages."""
    dtype = get_nullable_dtype(array.dtype)

    def iter_blocks() -> Generator[np.ndarray]:
        block_rows = count_rows_in_bytes(READ_BLOCK_BYTES, array)
        for start in range(0, len(array), block_rows):
            yield fill_masked(array[start : start + block_rows], name, start).astype(dtype, copy=False)

    return ArrayStream(array.shape, dtype, iter_blocks)


def stream_if_scratch_copy(array: SliceableArray | ArrayStream, file: InputFile) -> SliceableArray | ArrayStream:
    """Return the contents `array` of `file`, as a stream if they are in scratch space.

    Workers on other machines cannot read scratch space, so passes must not run on such an array in place.
    """
    is_copy = file.is_scratch_copy or (isinstance(array, FileArray) and not file.is_mappable)
    if isinstance(array, ArrayStream) or not is_copy:
        return array
    return ArrayStream(array.shape, array.dtype, partial(_iter_scratch_blocks, array, file.scratch))


def _iter_scratch_blocks(array: SliceableArray, scratch: ScratchSpace) -> Generator[np.ndarray]:
    """Yield the rows of `array`. The stream's reference to `scratch` keeps the copy from being deleted."""
    return iter_row_blocks(array)


def count_rows_in_bytes(byte_count: int, array: Any) -> int:
    """Return the number of rows of `array` that fit in `byte_count` bytes, and at least 1."""
    row_bytes = prod(array.shape[1:]) * array.dtype.itemsize
    return max(byte_count // max(row_bytes, 1), 1)


def get_feature_count(name: str, array: Any) -> int:
    """Return the number of columns of `array`, or raise `InputError` if it is not 2-D."""
    if len(array.shape) != 2:
        raise InputError(f"{name} has shape {array.shape}, but points must be 2-D: (n_samples, n_features).")
    return int(array.shape[1])


class SliceReader(SeekableReader):
    """The reader of a 2-D `SliceableArray` in which each row is contiguous.

    Parameters
    ----------
    array : (n_samples, n_features), of any real dtype. Masked values are read as NaN.
    name : identifies the array in messages.
    max_rows : the number of leading rows to read; None for all.
    dtype : the dtype to cast to, with rounding; None selects a lossless one.
    """

    def __init__(self, array: Any, name: str, max_rows: int | None = None, dtype: Any = None) -> None:
        self.array = array
        self.name = name
        self.n_features = get_feature_count(name, array)
        check_feature_count(name, self.n_features)
        self.n_rows = min(array.shape[0], max_rows or array.shape[0])
        self._has_mask = has_mask(array)
        input_dtype = get_nullable_dtype(array.dtype) if self._has_mask else array.dtype
        self.dtype = select_storage_dtype(name, input_dtype, dtype)
        self._may_round = dtype is not None
        self.has_high_latency = getattr(array, "has_high_latency", False)

    def read(self, start: int, stop: int) -> np.ndarray:
        if self.array.dtype == self.dtype and not self._has_mask:
            return np.asarray(self.array[start:stop])
        # Cast block by block, because the input dtype can be eight times as wide as the output dtype.
        points = np.empty((min(stop, self.n_rows) - start, self.n_features), self.dtype)
        block_rows = count_rows_in_bytes(READ_BLOCK_BYTES, self.array)
        for offset in range(0, len(points), block_rows):
            first_row = start + offset
            block = self.array[first_row : start + min(offset + block_rows, len(points))]
            block = fill_masked(block, self.name, first_row)
            points[offset : offset + block_rows] = cast_points(block, self.dtype, self._may_round, self.name, first_row)
        return points


class ArrayReader(SliceReader):
    """The reader of a 2-D array with any strides and byte order. It returns C-contiguous, aligned rows."""

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.require(super().read(start, stop), self.dtype, ["C", "A"])


class ArrayStreamReader(StreamReader):
    """The reader of a 2-D `ArrayStream`."""

    def __init__(self, stream: ArrayStream, name: str, options: ReadOptions) -> None:
        n_features = get_feature_count(name, stream)
        super().__init__(name, stream.shape[0], n_features, stream.dtype, options)
        self.stream = stream
        self.seek_unit_rows = stream.chunk_rows

    def iter_blocks_in_range(self, start: int, stop: int) -> Generator[RowBatch]:
        with closing(self.stream.iter_blocks(start, stop)) as blocks:
            yield from map(RowBatch, blocks)

    def iter_blocks(self, threads: int) -> Generator[RowBatch]:
        with closing(prefetch_blocks(self.stream.iter_blocks(), lambda block: block.nbytes, threads)) as blocks:
            yield from map(RowBatch, blocks)
