"""Read uncached chunks with O_DIRECT. Filling the page cache can take more CPU time than processing the rows does."""

import ctypes
import errno
import mmap
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from time import perf_counter

import numpy as np

from lakm_scale.io.prefetch import MAX_READS_AHEAD, map_in_threads
from lakm_scale.limits import MIB

_HUGE_PAGE_BYTES = 2 * MIB
_READ_ALIGNMENT_BYTES = 2**16  # O_DIRECT needs a multiple of the device's block size, and this covers every usual one
_MAX_POOLED_BUFFERS = 32
_TRIAL_CHUNKS = 8  # read before deciding whether the disk or the caller is the bottleneck
_libc = ctypes.CDLL(None)
_pools: weakref.WeakValueDictionary[None, deque[mmap.mmap]] = weakref.WeakValueDictionary()


def get_buffer_pool() -> deque[mmap.mmap]:
    """Return the buffers of completed reads. They are reused because the kernel would have to zero a new one.

    They are freed once nothing references the pool. A chunk references it while it is in use. A pass should too, so
    that the pool survives between its segments.
    """
    return _pools.setdefault(None, deque(maxlen=_MAX_POOLED_BUFFERS))


def is_uncached(path: str | Path) -> bool:
    """Return whether less than half of a file is in the page cache. Always False on a system without direct I/O."""
    if not hasattr(os, "O_DIRECT"):
        return False
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:  # the actual read reports any error
        mapping = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        page_flags = np.ones(-(-len(mapping) // mmap.PAGESIZE), np.uint8)  # bit 0: the page is resident
        _libc.mincore(ctypes.c_void_p(mapping.ctypes.data), ctypes.c_size_t(len(mapping)), page_flags.ctypes)
        return bool(2 * np.count_nonzero(page_flags & 1) < len(page_flags))
    return False


def read_direct(path: str | Path, size: int) -> np.ndarray | None:
    """Return the contents of a file of `size` bytes, as a read-only uint8 array.

    Returns None if the file is missing or has another size, or if its file system does not support direct I/O.
    """
    pool = get_buffer_pool()
    buffer = _take_buffer(pool, (size // _HUGE_PAGE_BYTES + 1) * _HUGE_PAGE_BYTES)
    request_size = (size // _READ_ALIGNMENT_BYTES + 1) * _READ_ALIGNMENT_BYTES  # over `size`, to detect a longer file
    try:
        with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file:
            if file.readinto(memoryview(buffer)[:request_size]) != size:
                return None
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOENT):
            raise
        return None
    data = np.frombuffer(buffer, np.uint8, size)
    weakref.finalize(data, pool.append, buffer)  # every view of `data` keeps it alive
    data.flags.writeable = False
    return data


def _take_buffer(pool: deque[mmap.mmap], capacity: int) -> mmap.mmap:
    with suppress(IndexError):
        buffer = pool.pop()
        if len(buffer) >= capacity:
            return buffer
    buffer = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # with huge pages, the disk gets a few large requests
        buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


def prefetch_direct_reads(
    read: Callable[[int], np.ndarray], items: Sequence[int], read_all: bool
) -> Iterator[np.ndarray]:
    """Yield `read(item)` in order, read ahead on threads.

    Unless `read_all`, stop early once the caller spends more time waiting than computing. Filling the page cache then
    costs no time, and makes the next pass faster.
    """
    wait_seconds = 0.0
    compute_seconds = 0.0
    with closing(map_in_threads(read, items, MAX_READS_AHEAD)) as results:
        request_time = perf_counter()
        for index, result in enumerate(results):
            yield_time = perf_counter()
            yield result
            if index > 0:  # nothing can overlap the first read
                wait_seconds += yield_time - request_time
            request_time = perf_counter()
            compute_seconds += request_time - yield_time
            if not read_all and index >= _TRIAL_CHUNKS and wait_seconds > compute_seconds:
                return
