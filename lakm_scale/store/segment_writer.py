"""Group a batch of rows by label and write it as one segment."""

from collections.abc import Callable
from copy import replace
from typing import NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.chunking import ChunkingConfig
from lakm_scale.errors import InputError
from lakm_scale.formats.labels.encoding import EncodedLabels, encode_labels, select_code_dtype
from lakm_scale.formats.reader import RowBatch
from lakm_scale.io.locations import Location, get_storage, list_file_sizes
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.kernels.rows.grouping import gather_rows, group_rows, make_row_key
from lakm_scale.kernels.rows.nonfinite import find_nonfinite_rows
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, ChunkedArray, write_zarr_group
from lakm_scale.store.ids import write_ids
from lakm_scale.store.manifest import Segment, SegmentEntry


class ShardStart(NamedTuple):
    """Where a shard begins, relative to a batch that has rows of it."""

    name: str  # for messages
    shard: int
    row_in_batch: int  # negative if it begins in an earlier batch
    describe_feature: Callable[[int], str]  # see `Reader`


class BatchOrigin(NamedTuple):
    """The position of a batch in the input. `shard` and `row_in_shard` are those of a `SegmentEntry`."""

    shard: int
    row_in_shard: int
    shard_starts: list[ShardStart]  # in input order


class WrittenSegment(NamedTuple):
    """A segment that lacks only its run codes, which depend on the labels of the segments before it."""

    segment: Segment
    label_values: np.ndarray  # distinct
    label_counts: np.ndarray  # the rows of each value, then of nulls
    nonfinite_count: int
    first_row_checksums: dict[int, int]  # by the index of each shard that begins in it


def write_segment(
    path: Location,
    batch: RowBatch,
    origin: BatchOrigin,
    allow_nonfinite: bool,
    durable: bool,
    chunking: ChunkingConfig,
) -> WrittenSegment:
    """Group a batch by label and write it. Segments share no state, so any number can be written concurrently.

    Parameters
    ----------
    path : Location
        The directory of the segment.
    batch : RowBatch
        At least one row. Its labels may be a function that returns `EncodedLabels`, to read them on this thread.
    origin : BatchOrigin
    allow_nonfinite : bool
        If False, a row with NaN or infinity raises `InputError`.
    durable : bool
        Whether the caller will sync the segment.
    chunking : ChunkingConfig
        Sets the chunk size of the points.
    """
    points = batch.points
    n_rows, n_features = points.shape
    labels = _encode_batch_labels(batch)
    positions, group_starts = group_rows(labels.codes, labels.counts, make_row_key(origin.shard, origin.row_in_shard))
    run_starts = group_starts[labels.counts > 0]
    entry = SegmentEntry(
        shard=origin.shard,
        row_in_shard=origin.row_in_shard,
        n_rows=n_rows,
        chunk_rows=chunking.get_chunk_rows(n_rows, points[0].nbytes),
        n_runs=len(run_starts),
        code_dtype="int8",  # `write_run_codes` sets the final one
    )
    segment = Segment(path, entry, n_features, points.dtype)
    write_zarr_group(path)
    nonfinite_rows = _write_points(segment.points, points, positions, durable)
    if len(nonfinite_rows) and not allow_nonfinite:
        row = int(nonfinite_rows.min())
        start = next(start for start in reversed(origin.shard_starts) if start.row_in_batch <= row)
        raise make_nonfinite_error(
            start.name, row - start.row_in_batch, describe_nonfinite(points[row], start.describe_feature)
        )
    _write_vector(segment.positions, "row", positions, durable)
    _write_vector(segment.run_starts, "run", run_starts)
    if batch.ids is not None:
        segment = write_ids(segment, batch.ids)
    checksums = {
        start.shard: compute_row_checksum(points[start.row_in_batch])
        for start in origin.shard_starts
        if start.row_in_batch >= 0
    }
    return WrittenSegment(segment, labels.values, labels.counts, len(nonfinite_rows), checksums)


def _encode_batch_labels(batch: RowBatch) -> EncodedLabels:
    if batch.labels is None:
        n_rows = len(batch.points)
        return EncodedLabels(np.empty(0, np.int64), np.zeros(n_rows, np.int32), np.array([n_rows]))
    labels: EncodedLabels = batch.labels() if callable(batch.labels) else encode_labels(batch.labels)
    return labels


def _write_points(array: ChunkedArray, points: np.ndarray, positions: np.ndarray, durable: bool) -> np.ndarray:
    """Write `points[positions]` to `array`, and return the indices in `points` of the rows with NaN or infinity."""
    array.create(["row", "feature"])
    n_uploads = array.storage.max_concurrent_uploads
    chunk_shape = (array.chunk_rows, points.shape[1])
    shared_buffer = np.empty(chunk_shape, points.dtype) if n_uploads == 1 else None

    def write_chunk(index: int) -> np.ndarray:
        chunk_positions = positions[index * array.chunk_rows : (index + 1) * array.chunk_rows]
        buffer = np.empty(chunk_shape, points.dtype) if shared_buffer is None else shared_buffer
        chunk = buffer[: len(chunk_positions)]
        gather_rows(points, chunk_positions, chunk)
        nonfinite_rows = chunk_positions[find_nonfinite_rows(chunk)]
        array.write_chunk(index, chunk, durable)
        return nonfinite_rows

    indices = range(array.n_chunks)
    results = map(write_chunk, indices) if n_uploads == 1 else map_in_threads(write_chunk, indices, n_uploads)
    return np.concatenate(list(results))


def count_chunk_buffers(directory: Location) -> int:
    """Return the maximum number of chunks in memory during one `write_segment` below `directory`."""
    n_uploads = get_storage(directory).max_concurrent_uploads
    # Concurrent uploads each have their own buffer and a request body, and one more is queued.
    return 1 if n_uploads == 1 else 2 * (n_uploads + 1)


def compute_row_checksum(row: np.ndarray) -> int:
    """Return the CRC-32C of one point, or of consecutive points."""
    return crc32c(row.tobytes())


def is_segment_complete(segment: Segment) -> bool:
    """Return whether every file that `write_segment` writes exists, and each chunk has the expected size."""
    file_sizes = list_file_sizes(segment.path)

    def is_array_complete(array: ChunkedArray) -> bool:
        name = array.path.name
        chunk_sizes = (file_sizes.get(f"{name}/{array.get_chunk_name(index)}") for index in range(array.n_chunks))
        return f"{name}/{ZARR_METADATA_FILE}" in file_sizes and all(size == array.chunk_bytes for size in chunk_sizes)

    arrays = [array for array, _ in segment.list_arrays() if array.path.name != "run_codes"]
    return ZARR_METADATA_FILE in file_sizes and all(map(is_array_complete, arrays))


def write_run_codes(written: WrittenSegment, codes: np.ndarray) -> SegmentEntry:
    """Complete a segment and return its manifest entry.

    `codes` holds the store's code for each of `written.label_values`, followed by the code for null.
    """
    segment = written.segment
    run_codes = codes[written.label_counts > 0]
    code_dtype = select_code_dtype(int(run_codes.max()) + 1)
    entry = segment.entry._replace(code_dtype=code_dtype.name, directory_name=segment.path.name)
    _write_vector(replace(segment, entry=entry).run_codes, "run", run_codes)
    return entry


def describe_nonfinite(row: np.ndarray, describe_feature: Callable[[int], str]) -> str:
    """Return the `problem` of a `row` with NaN or infinity, which names the first such feature."""
    return f"holds NaN or infinity in {describe_feature(int(np.isfinite(row).argmin()))}"


def make_nonfinite_error(name: str, row: int, problem: str) -> InputError:
    """Return the error for the invalid `row` of the input `name`."""
    return InputError(
        f"{name}: row {row:,} {problem} (rows count from 0; masked values count as NaN). "
        "Correct the row, or exclude such rows from fits with on_nonfinite='skip' (--on-nonfinite skip)."
    )


def _write_vector(array: ChunkedArray, dimension_name: str, values: np.ndarray, durable: bool = False) -> None:
    array.create([dimension_name])
    array.write_chunk(0, values, durable)
