"""Column-major tiles of rows, in memory or in scratch files.

A tile is one byte array with these consecutive sections:

1. `bounds[n_slots + 1]`, int64: the row offset of each slot.
2. `weights[slot][row]`, float64, if the layout is weighted.
3. `scales[slot][row]`, float64, if the layout is scaled.
4. `values[slot][feature][row]`, in the dtype of the input.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.dataset.columnar.layout import ColumnLayout, GroupedBlock
from lakm_scale.dataset.dataset import BlockIterator
from lakm_scale.execution.checkpoint.journal import register_task_file
from lakm_scale.kernels.jit.compiler import NO_WEIGHTS, as_kernel_input
from lakm_scale.kernels.statistics.columns import (
    N_BYTE_VALUES,
    RaggedColumns,
    add_columns_to_histograms,
    append_runs,
    make_columns_from_histograms,
    transpose_rows,
)

type Allocator = Callable[[int, Any], np.ndarray]  # has the signature of `np.empty`
WORD_BYTES = 8  # of a slot bound, a weight or a scale
ROW_INDEX_BYTES = 32  # for each row of a pending block: its sort order, group, weight and scale


class ColumnTile(NamedTuple):
    """One tile."""

    data: np.ndarray | str  # its bytes, or the path of the file that contains them
    offset: int  # in that file
    n_rows: int
    dtype: np.dtype  # of the values

    def get_checkpoint_key(self) -> tuple[str | None, int, int]:
        """Return the tile's location. Its contents follow from the earlier steps of the checkpoint journal."""
        return self.data if isinstance(self.data, str) else None, self.offset, self.n_rows

    def read(self, start_byte: int, count: int, dtype: Any) -> np.ndarray:
        """Return `count` items of `dtype`, read-only."""
        if not isinstance(self.data, str):
            return as_kernel_input(self.data[start_byte : start_byte + count * np.dtype(dtype).itemsize].view(dtype))
        items = np.empty(count, dtype)
        with open(self.data, "rb", buffering=0) as file:
            if os.preadv(file.fileno(), [items.data], self.offset + start_byte) < items.nbytes:
                raise OSError(f"The scratch file {self.data} is truncated. Choose another scratch_dir.")
        return as_kernel_input(items)


class _TileSlice(NamedTuple):
    """The data of some slots and features in one tile."""

    slot_sizes: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    scales: np.ndarray


class ColumnTiles(NamedTuple):
    """A transposed dataset, as tiles."""

    layout: ColumnLayout
    tiles: list[ColumnTile]
    slot_sizes: np.ndarray  # (n_slots,) int64 rows

    @property
    def reserved_bytes(self) -> int:
        """The memory that the tiles occupy."""
        return sum(tile.data.nbytes for tile in self.tiles if isinstance(tile.data, np.ndarray))

    def read_columns(self, slots: slice, dims: slice, allocate: Allocator) -> RaggedColumns:
        """Read all features of several slots, or some features of one slot. Either is contiguous in every tile."""
        layout = self.layout
        n_dims = dims.stop - dims.start
        if layout.dtype.itemsize == 1:
            counts = np.zeros((slots.stop - slots.start, n_dims, N_BYTE_VALUES))
            for data in self._iter_tile_slices(slots, dims):
                add_columns_to_histograms(data.values.view(np.uint8), data.weights, data.slot_sizes, counts)
            return make_columns_from_histograms(counts.reshape(-1, N_BYTE_VALUES), layout.dtype)
        bounds = np.append(0, np.cumsum(np.repeat(self.slot_sizes[slots], n_dims)))
        values = allocate(bounds[-1], np.promote_types(layout.dtype, np.float32))
        weights = allocate(bounds[-1] if layout.is_weighted else 0, np.float64)
        column_ends = bounds[:-1].copy()
        for data in self._iter_tile_slices(slots, dims):
            append_runs(data.values, data.scales, data.slot_sizes, n_dims, 1, column_ends, values)
            if layout.is_weighted:  # every feature of a slot repeats the same run of weights
                append_runs(data.weights, NO_WEIGHTS, data.slot_sizes, n_dims, 0, column_ends, weights)
            column_ends += np.repeat(data.slot_sizes, n_dims)
        return RaggedColumns(values, weights, bounds, allocate)

    def _iter_tile_slices(self, slots: slice, dims: slice) -> Iterator[_TileSlice]:
        layout = self.layout
        for tile in self.tiles:
            bounds = tile.read(WORD_BYTES * slots.start, slots.stop - slots.start + 1, np.int64)
            first_row = int(bounds[0])
            n_rows = int(bounds[-1]) - first_row
            if not n_rows:
                continue
            section_start = WORD_BYTES * (layout.n_slots + 1)
            weights = NO_WEIGHTS
            if layout.is_weighted:
                weights = tile.read(section_start + WORD_BYTES * first_row, n_rows, np.float64)
                section_start += WORD_BYTES * tile.n_rows
            scales = NO_WEIGHTS
            if layout.is_scaled:
                scales = tile.read(section_start + WORD_BYTES * first_row, n_rows, np.float64)
                section_start += WORD_BYTES * tile.n_rows
            values_start = section_start + (first_row * layout.n_features + dims.start * n_rows) * layout.stored_bytes
            values = tile.read(values_start, n_rows * (dims.stop - dims.start), tile.dtype)
            yield _TileSlice(np.diff(bounds), values, weights, scales)


type WrittenTiles = tuple[list[ColumnTile], np.ndarray]  # `ColumnTiles.tiles` and `ColumnTiles.slot_sizes`


def write_tiles(
    layout: ColumnLayout, tile_bytes: int, rows_in_memory: int, directory: str, blocks: BlockIterator
) -> WrittenTiles:
    """Transpose one partition into tiles of about `tile_bytes`.

    They stay in memory if the partition lies within the first `rows_in_memory` input rows, and otherwise go to one new
    file in `directory`.
    """
    tiles = []
    slot_sizes = np.zeros(layout.n_slots, np.int64)
    path = f"{directory}/{uuid.uuid4().hex}"  # unique, because a task can run twice
    file_bytes = 0
    checksum = 0
    for batch in _iter_batches(layout.iter_grouped_blocks(blocks), tile_bytes):
        data, tile_slot_sizes = _encode_tile(layout, batch)
        slot_sizes += tile_slot_sizes
        tile = ColumnTile(data, 0, int(tile_slot_sizes.sum()), batch[0].points.dtype)
        if blocks.first_row + blocks.n_rows > rows_in_memory:
            with open(path, "ab") as file:
                file.write(data.data)
            tile = tile._replace(data=path, offset=file_bytes)
            file_bytes += len(data)
            checksum = crc32c(data.data, checksum)
        tiles.append(tile)
        del data  # free a written tile before the next batch is read
    if file_bytes:
        register_task_file(path, checksum)
    return tiles, slot_sizes


def merge_written_tiles(left: WrittenTiles, right: WrittenTiles) -> WrittenTiles:
    """Combine the results of `write_tiles` for consecutive partitions."""
    left_tiles, left_sizes = left
    right_tiles, right_sizes = right
    return left_tiles + right_tiles, left_sizes + right_sizes


def _iter_batches(blocks: Iterator[GroupedBlock], batch_bytes: int) -> Iterator[list[GroupedBlock]]:
    """Yield lists of blocks that occupy about `batch_bytes`. The list is cleared and reused, which frees its blocks."""
    batch = []
    n_bytes = 0
    for block in blocks:
        batch.append(block)
        n_bytes += block.points.nbytes + ROW_INDEX_BYTES * len(block.order) + block.bounds.nbytes
        if n_bytes >= batch_bytes:
            yield batch
            batch.clear()
            n_bytes = 0
    if batch:
        yield batch


def _encode_tile(layout: ColumnLayout, batch: list[GroupedBlock]) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of the tile, and the number of rows in each slot."""
    bounds = np.sum([block.bounds for block in batch], axis=0)
    slot_starts = bounds[:-1]
    slot_sizes = np.diff(bounds)
    n_rows = int(bounds[-1])
    n_row_sections = layout.is_weighted + layout.is_scaled
    values_start = bounds.nbytes + WORD_BYTES * n_rows * n_row_sections
    data = np.empty(values_start + n_rows * layout.value_bytes, np.uint8)
    data[: bounds.nbytes] = bounds.view(np.uint8)
    # The kernel only moves values, so unsigned integers of the same width stand in for every dtype.
    value_dtype = f"u{layout.stored_bytes}"
    row_sections = data[bounds.nbytes : values_start].view(np.uint64).reshape(n_row_sections, n_rows)
    values = data[values_start:].view(value_dtype)
    rows_written = np.zeros_like(slot_sizes)
    for block in batch:
        points = as_kernel_input(block.points.view(value_dtype))
        value_starts = slot_starts * layout.n_features + rows_written
        transpose_rows(points, block.order, block.bounds, value_starts, slot_sizes, values)
        row_arrays = [array for array in (block.weights, block.scales) if array is not None]
        for array, section in zip(row_arrays, row_sections, strict=True):
            column = as_kernel_input(array.view(np.uint64)[:, None])
            transpose_rows(column, block.order, block.bounds, slot_starts + rows_written, slot_sizes, section)
        rows_written += np.diff(block.bounds)
    return data, slot_sizes
