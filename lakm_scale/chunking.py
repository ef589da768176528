"""The sizes into which rows are divided: segments, partitions, chunks and blocks.

A partition is the rows of one task, and a segment is a partition of a store. A chunk is one file of a stored array. A
block is the rows that one kernel call receives.

Call `get_chunking` on the client while planning, and put the result into the task. Workers then use the client's sizes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lakm_scale.limits import MIB


@dataclass(frozen=True)
class ChunkingConfig:
    """Target sizes for dividing rows. A store records its own sizes, so these never affect whether it opens.

    Attributes
    ----------
    segment_bytes : int
        Maximum bytes of points in a segment, or in a partition of an array. It amortizes the overhead of a task, while
        a conversion still holds several segments in memory.
    min_segment_count : int
        A smaller input gets smaller segments, so that there are tasks for every core.
    chunk_bytes : int
        Bytes of points in a chunk or a block. At this size, computing the checksum leaves the chunk in the CPU cache
        for the kernel that follows.
    small_shard_bytes : int
        A shard with fewer bytes of points is small: the files of a segment of its own would cost more than its rows.
    min_small_shard_count : int
        From this many small shards in an input, consecutive ones share segments and partitions.
    large_partition_bytes : int
        Above this many bytes in a partition, its chunks grow in proportion, because each chunk adds interpreter
        overhead to a pass.
    max_chunk_growth : int
        The limit of that growth, as a multiple of `chunk_bytes`.
    max_block_rows : int
        Maximum rows in a block. It keeps the per-row arrays of a block of short rows in the CPU cache.
    min_label_chunk_rows : int
        Minimum rows in a chunk of output labels, which avoids many tiny files.
    max_label_chunk_rows : int
        Maximum rows in a chunk of output labels, which bounds the memory to write one.
    """

    segment_bytes: int = 128 * MIB
    min_segment_count: int = 16
    chunk_bytes: int = 4 * MIB
    small_shard_bytes: int = 4 * MIB
    min_small_shard_count: int = 32
    large_partition_bytes: int = 16 * MIB
    max_chunk_growth: int = 2
    max_block_rows: int = 2**16
    min_label_chunk_rows: int = 2**16
    max_label_chunk_rows: int = 2**22

    def get_chunk_bytes(self, partition_bytes: int) -> int:
        """Return the target bytes of a chunk or a block in a partition of `partition_bytes`."""
        growth = min(max(partition_bytes / self.large_partition_bytes, 1), self.max_chunk_growth)
        return int(self.chunk_bytes * growth)

    def get_chunk_rows(self, n_rows: int, row_bytes: int) -> int:
        """Return the rows in each chunk of points of a segment that has `n_rows` rows of `row_bytes`."""
        return get_even_chunk_rows(n_rows, row_bytes, self.get_chunk_bytes(n_rows * row_bytes))

    def get_block_rows(self, n_rows: int, row_bytes: int) -> int:
        """Return the rows in each block of a partition that has `n_rows` rows of `row_bytes`."""
        return max(1, min(self.get_chunk_bytes(n_rows * row_bytes) // row_bytes, self.max_block_rows))


_active_config = ChunkingConfig()


def get_chunking() -> ChunkingConfig:
    """Return the sizes for the jobs that this process plans."""
    return _active_config


@contextmanager
def use_chunking(config: ChunkingConfig) -> Iterator[None]:
    """Make `get_chunking` return `config`, in every thread, until the `with` block ends."""
    global _active_config
    previous_config = _active_config
    _active_config = config
    try:
        yield
    finally:
        _active_config = previous_config


def get_even_chunk_rows(n_rows: int, row_bytes: int, chunk_bytes: int) -> int:
    """Return the rows in each of the fewest equal chunks of at most about `chunk_bytes`.

    Zarr pads the last chunk to full size, and equal chunks minimize that padding.
    """
    if not n_rows:
        return 1
    chunk_count = -(-n_rows * row_bytes // chunk_bytes)
    return -(-n_rows // chunk_count)
