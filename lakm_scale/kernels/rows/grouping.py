"""Row hashing (SplitMix64), LSD radix sort by group and hash, and gather, scatter and counting loops. All exact.

Memory layout: rows are moved as raw bytes, addressed by integers. A run is the consecutive rows of one group in a
segment, ordered by hash bucket.
"""

import numpy as np

from lakm_scale.kernels.jit.compiler import as_kernel_input, inlined_kernel, kernel
from lakm_scale.kernels.jit.intrinsics import copy_bytes, get_address, prefetch

HASH_RANGE = 2**32
HASH_BUCKET_SHIFT = 20  # a run is ordered by the top 12 bits of the hash
N_HASH_BUCKETS = HASH_RANGE >> HASH_BUCKET_SHIFT
_SHORT_ROW_BYTES = 16  # rows up to this size are copied by two fixed-size moves
_SHARD_SHIFT = 40  # the low bits of a row key are the row's index in its shard
_CACHE_LINE_BYTES = 64
_PACKED_ROW_BYTES = 8  # an int64 with the group in its high half and the row in its low half
_PREFETCH_ROWS = 24  # prefetch distance that hides the latency of a cache miss
_MAX_PREFETCH_BYTES = 256  # of one row; the hardware prefetcher follows longer ones
_TRANSPOSE_TILE_ROWS = 64  # output rows that stay in cache while every column is written
# With few distinct values, repeats are frequent, and copies of the counters avoid a dependency chain.
_COUNTER_COPIES = 8
_FEW_VALUES = 256


@kernel
def hash_row_key(row_key: int) -> int:
    """Hash `row_key` to 32 uniform bits with SplitMix64, whose constants these are. Part of the store format."""
    state = (np.uint64(row_key) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64(state >> np.uint64(32)))


def make_row_key(shard: int, row_in_shard: int) -> int:
    """Return the key `shard * 2**40 + row_in_shard`, which identifies a row across all shards."""
    return (shard << _SHARD_SHIFT) + row_in_shard


def get_shard_index(row_key: int) -> int:
    """Return the shard index of a key from `make_row_key`."""
    return row_key >> _SHARD_SHIFT


def group_rows(groups: np.ndarray, counts: np.ndarray, first_key: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort the rows of a segment by group, hash bucket and position.

    Parameters
    ----------
    groups : (n_samples,) int32 array
        The group index of each row.
    counts : (n_groups,) integer array
        The row count of each group.
    first_key : int
        The row key of position 0.

    Returns
    -------
    The (n_samples,) uint32 positions in sorted order, and the (n_groups,) start of each group's run.
    """
    starts = np.cumsum(counts) - counts
    order = np.empty(len(groups), np.uint32)
    bucket_offsets = np.zeros(N_HASH_BUCKETS + 1, np.uint32)
    packed_rows = np.empty(len(groups), np.int64)
    _radix_sort_rows(as_kernel_input(groups), first_key, bucket_offsets, starts.astype(np.uint32), packed_rows, order)
    return order, starts


@kernel
def _radix_sort_rows(
    groups: np.ndarray,
    first_key: int,
    bucket_offsets: np.ndarray,
    run_offsets: np.ndarray,
    packed_rows: np.ndarray,
    out: np.ndarray,
) -> None:
    """Counting-sort by bucket, then by group. The group is packed with the row to avoid a cache miss."""
    for row in range(len(groups)):
        bucket_offsets[np.uint64((hash_row_key(first_key + row) >> HASH_BUCKET_SHIFT) + 1)] += 1
    for i in range(1, len(bucket_offsets)):
        bucket_offsets[i] += bucket_offsets[i - 1]
    for row in range(len(groups)):
        bucket = np.uint64(hash_row_key(first_key + row) >> HASH_BUCKET_SHIFT)
        destination = bucket_offsets[bucket]
        prefetch(get_address(packed_rows) + _PACKED_ROW_BYTES * destination + _CACHE_LINE_BYTES)
        packed_rows[destination] = np.int64(groups[row]) << 32 | row
        bucket_offsets[bucket] = destination + 1
    for i in range(len(packed_rows)):
        group = np.uint64(packed_rows[i] >> 32)
        destination = run_offsets[group]
        out[destination] = np.uint32(packed_rows[i])
        run_offsets[group] = destination + 1


def gather_rows(rows: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    """Set `out[i] = rows[order[i]]`.

    Parameters
    ----------
    rows : (n_samples, n_features) array
        Each row is contiguous, but rows may be strided, as in a `.bvecs` file.
    order : (n_selected,) integer array
    out : (n_selected, n_features) array
        C-contiguous, with the dtype of `rows`.
    """
    _gather_rows(
        rows.ctypes.data, rows.strides[0], as_kernel_input(order), out.ctypes.data, rows.shape[1] * rows.itemsize
    )


@kernel
def _gather_rows(source: int, stride: int, order: np.ndarray, target: int, row_bytes: int) -> None:
    for i in range(len(order)):
        next_address = source + order[np.uint64(min(i + _PREFETCH_ROWS, len(order) - 1))] * stride
        prefetch(next_address)
        if row_bytes > _SHORT_ROW_BYTES:
            for offset in range(
                _CACHE_LINE_BYTES, min(row_bytes + _CACHE_LINE_BYTES - 1, _MAX_PREFETCH_BYTES), _CACHE_LINE_BYTES
            ):
                prefetch(next_address + min(offset, row_bytes - 1))
        _copy_row(target + i * row_bytes, source + order[i] * stride, row_bytes)


@inlined_kernel
def _copy_row(target: int, source: int, row_bytes: int) -> None:
    """Copy one row. A short row takes two fixed-size moves, which may overlap and are cheaper than a `memcpy` call."""
    if row_bytes > _SHORT_ROW_BYTES:
        copy_bytes(target, source, row_bytes)
    elif row_bytes >= 8:
        _copy_ends(target, source, row_bytes, 8)
    elif row_bytes >= 4:
        _copy_ends(target, source, row_bytes, 4)
    elif row_bytes >= 2:
        _copy_ends(target, source, row_bytes, 2)
    else:
        copy_bytes(target, source, 1)


@inlined_kernel
def _copy_ends(target: int, source: int, row_bytes: int, size: int) -> None:
    copy_bytes(target, source, size)
    copy_bytes(target + row_bytes - size, source + row_bytes - size, size)


def scatter_rows(rows: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    """Set `out[order[i]] = rows[i]` for C-contiguous arrays: the inverse of `gather_rows`."""
    _scatter_rows(rows.ctypes.data, as_kernel_input(order[: len(rows)]), out.ctypes.data, rows.shape[1] * rows.itemsize)


@kernel
def _scatter_rows(source: int, order: np.ndarray, target: int, row_bytes: int) -> None:
    for i in range(len(order)):
        prefetch(target + order[min(i + _PREFETCH_ROWS, len(order) - 1)] * row_bytes)
        _copy_row(target + order[i] * row_bytes, source + i * row_bytes, row_bytes)


def stack_columns(parts: list[np.ndarray], n_rows: int, dtype: np.dtype) -> np.ndarray:
    """Return `np.hstack` of (n_rows, width) arrays of `dtype`. Single columns use a tiled transpose."""
    if any(part.shape[1] != 1 for part in parts):
        return np.hstack(parts)
    bits_dtype = np.dtype(f"u{dtype.itemsize}")
    columns = np.empty((len(parts), n_rows), dtype)
    out = np.empty((n_rows, len(parts)), dtype)
    for j, part in enumerate(parts):
        columns[j] = part[:, 0]
    _transpose(columns.view(bits_dtype), out.view(bits_dtype))
    return out


@kernel
def _transpose(columns: np.ndarray, out: np.ndarray) -> None:
    for low in range(0, len(out), _TRANSPOSE_TILE_ROWS):
        tile = out[low : low + _TRANSPOSE_TILE_ROWS]
        for j in range(len(columns)):
            column = columns[j, low : low + _TRANSPOSE_TILE_ROWS]
            for i in range(len(tile)):
                tile[i, j] = column[i]


@kernel
def expand_runs(bounds: np.ndarray, values: np.ndarray, start: int, out: np.ndarray) -> None:
    """Decode a run-length encoding.

    Parameters
    ----------
    bounds : (n_runs + 1,) integer array
        The row offsets of the runs.
    values : (n_runs,) array
        The value of each run.
    start : int
        The first row to decode.
    out : (n_rows,) array
        Output.
    """
    run = 0
    high = len(values)
    while high - run > 1:
        middle = (run + high) // 2
        if bounds[middle] <= start:
            run = middle
        else:
            high = middle
    filled_count = 0
    while filled_count < len(out):
        run_output = out[filled_count : bounds[run + 1] - start]
        value = values[run]
        for i in range(len(run_output)):
            run_output[i] = value
        filled_count += len(run_output)
        run += 1


def allocate_counters(n_values: int) -> np.ndarray:
    """Allocate (n_copies, n_values) int64 zeros for `count_values`. The count of a value is the sum of its column."""
    return np.zeros((_COUNTER_COPIES if n_values < _FEW_VALUES else 1, n_values), np.int64)


@kernel
def count_values(values: np.ndarray, min_value: int, counts: np.ndarray) -> None:
    """Count each `value - min_value` in the rows of `counts` in rotation, so that repeats form no dependency chain."""
    for i in range(len(values)):
        counts[np.uint64(i & (len(counts) - 1)), np.uint64(np.int64(values[i]) - min_value)] += 1


@kernel
def apply_lookup_table(values: np.ndarray, min_value: int, table: np.ndarray, out: np.ndarray) -> None:
    """Set `out[i] = table[values[i] - min_value]` for flat integer `values`, without bounds checks."""
    for i in range(len(values)):
        out[i] = table[np.uint64(np.int64(values[i]) - min_value)]
