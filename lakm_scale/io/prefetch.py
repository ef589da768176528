"""Overlap reading and decoding with computation, on background threads."""

import resource
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from lakm_scale.limits import MIB

READ_BLOCK_BYTES = 2 * MIB  # small enough to be decoded, cast and copied while it is in the CPU cache
MAX_READS_AHEAD = 3  # concurrent reads that hide the latency of a network, or of direct I/O
_MAX_DISK_READS_AHEAD = 2  # the operating system also reads ahead into the page cache
_MAX_QUEUED_BLOCKS = 16
_MAX_QUEUED_BYTES = _MAX_QUEUED_BLOCKS * READ_BLOCK_BYTES


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Generator[Any]:
    """Yield `function(item)` in order, computed up to `threads` items ahead. `items` is iterated on this thread."""
    if isinstance(items, Sequence) and len(items) <= 1:  # nothing to overlap
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items, buffersize=threads)


def prefetch_blocks(blocks: Generator[Any], get_size: Callable[[Any], int], threads: int) -> Generator[Any]:
    """Yield `blocks`, produced ahead on a background thread unless `threads` is 1.

    `get_size` returns the bytes of a block, which bound how many are queued.
    """
    with closing(blocks):
        if threads == 1:
            yield from blocks
            return
        pool = ThreadPoolExecutor(1)
        try:
            pending = deque([pool.submit(next, blocks, None)])
            while (block := pending.popleft().result()) is not None:
                while not pending or (
                    len(pending) < _MAX_QUEUED_BLOCKS and len(pending) * get_size(block) < _MAX_QUEUED_BYTES
                ):
                    pending.append(pool.submit(next, blocks, None))
                yield block
        finally:
            pool.shutdown(cancel_futures=True)


def prefetch_reads(read: Callable[[Any], Any], items: Sequence[Any], has_high_latency: bool = False) -> Iterator[Any]:
    """Yield `read(item)` in order. After the first major page fault, the remaining reads run ahead on threads.

    A read from the page cache is faster than handing it to a thread. With `has_high_latency`, all reads use threads.
    At most four results are in memory at once, or five with `has_high_latency`.
    """
    if len(items) == 1:  # there is no later read to run ahead
        yield read(items[0])
        return
    n_done = 0
    use_threads = has_high_latency
    while n_done < len(items) and not use_threads:
        major_faults = resource.getrusage(resource.RUSAGE_SELF).ru_majflt
        result = read(items[n_done])
        use_threads = resource.getrusage(resource.RUSAGE_SELF).ru_majflt > major_faults
        n_done += 1
        yield result
    yield from map_in_threads(read, items[n_done:], MAX_READS_AHEAD if has_high_latency else _MAX_DISK_READS_AHEAD)
