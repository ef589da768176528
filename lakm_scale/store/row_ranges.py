"""Read a few row ranges of a segment without reading the rest."""

from collections.abc import Iterator

import numpy as np

from lakm_scale.io.prefetch import MAX_READS_AHEAD, map_in_threads
from lakm_scale.store.chunked_array import ChunkedArray

_READ_OVERHEAD_BYTES = 16_384  # a small read takes about as long as mapping this many bytes
_RANGE_READ_COST_RATIO = 2  # the cost of a byte in a range read, relative to one in a full read
_MAX_BATCHES_PER_CHUNK = 8  # smaller batches are merged, since each has a fixed cost for the caller


def is_cheaper_than_full_read(array: ChunkedArray, slices: np.ndarray) -> bool:
    """Return whether `read_row_ranges(array, slices)` is expected to be faster than reading every chunk."""
    starts, stops = slices.T
    range_cost = _RANGE_READ_COST_RATIO * int((stops - starts).sum()) * array.row_bytes
    if not array.has_high_latency:  # otherwise a chunk takes one request either way, so only the bytes matter
        range_cost += len(slices) * _READ_OVERHEAD_BYTES
    return range_cost < len(array) * array.row_bytes


def read_row_ranges(array: ChunkedArray, slices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the indices and the values of the rows in `slices`, in batches of up to about one chunk.

    `slices` has shape (n_slices, 2) and holds ascending `(start, stop)` rows. The rows are not verified, since a
    checksum covers an entire chunk. They are copied, because mapping them would read far more from an uncached file.
    """
    chunk_rows = array.chunk_rows
    row_bytes = array.row_bytes
    bypass_cache = array.is_probably_uncached()
    slices_by_chunk = _split_slices_by_chunk(slices, chunk_rows)

    def read_chunk_slices(index: int) -> np.ndarray:
        first_row = index * chunk_rows
        ranges = [
            ((start - first_row) * row_bytes, (stop - start) * row_bytes) for start, stop in slices_by_chunk[index]
        ]
        return array.read_ranges(index, ranges, bypass_cache)

    if array.has_high_latency:
        results: Iterator[np.ndarray] = map_in_threads(read_chunk_slices, slices_by_chunk, MAX_READS_AHEAD)
    else:
        results = map(read_chunk_slices, slices_by_chunk)
    batch_slices: list[tuple[int, int]] = []
    batch_buffers: list[np.ndarray] = []
    batch_rows = 0
    for n_chunks_read, (chunk_slices, data) in enumerate(zip(slices_by_chunk.values(), results, strict=True), 1):
        batch_buffers.append(data)
        batch_slices += chunk_slices
        batch_rows += sum(stop - start for start, stop in chunk_slices)
        if batch_rows >= chunk_rows // _MAX_BATCHES_PER_CHUNK or n_chunks_read == len(slices_by_chunk):
            starts, stops = np.array(batch_slices).T
            indices = np.arange(batch_rows) + np.repeat(stops - np.cumsum(stops - starts), stops - starts)
            batch_bytes = np.concatenate(batch_buffers) if len(batch_buffers) > 1 else data
            yield indices, batch_bytes.view(array.dtype).reshape(batch_rows, -1)
            batch_slices = []
            batch_buffers = []
            batch_rows = 0


def _split_slices_by_chunk(slices: np.ndarray, chunk_rows: int) -> dict[int, list[tuple[int, int]]]:
    """Return the `(start, stop)` rows of the array that fall in each chunk, by chunk index."""
    slices_by_chunk: dict[int, list[tuple[int, int]]] = {}
    for start, stop in slices.tolist():
        for index in range(start // chunk_rows, (stop - 1) // chunk_rows + 1):
            clipped_slice = (max(start, index * chunk_rows), min(stop, (index + 1) * chunk_rows))
            slices_by_chunk.setdefault(index, []).append(clipped_slice)
    return slices_by_chunk
