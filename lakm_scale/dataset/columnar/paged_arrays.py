"""File-backed working arrays, for a column that is larger than the memory limit."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lakm_scale.dataset.columnar.tiles import Allocator

_POLL_SECONDS = 0.0003  # a kernel can touch a few megabytes of new pages in this time
_SMALL_ARRAY_DIVISOR = 8  # an array within this fraction of `max_growth_bytes` is allocated normally


@contextmanager
def open_paged_allocator(directory: str, max_growth_bytes: int) -> Iterator[Allocator]:
    """Yield a replacement for `np.empty` whose arrays are memory maps, on which the same kernels run unchanged.

    Parameters
    ----------
    directory : str
        Where the anonymous temporary files are created.
    max_growth_bytes : int
        Whenever the resident memory of the process has grown by this much, a thread releases the mapped pages to the
        operating system, which caches them or writes them to disk.
    """
    import psutil

    mappings: list[weakref.ref[mmap.mmap]] = []
    stop_event = threading.Event()
    process = psutil.Process()

    def allocate(size: int, dtype: Any) -> np.ndarray:
        n_bytes = int(size) * np.dtype(dtype).itemsize
        if n_bytes <= max_growth_bytes // _SMALL_ARRAY_DIVISOR:
            return np.empty(size, dtype)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(n_bytes)
            if hasattr(os, "posix_fallocate"):  # a full disk raises OSError here, instead of SIGBUS later
                os.posix_fallocate(file.fileno(), 0, n_bytes)
            mapping = mmap.mmap(file.fileno(), n_bytes)
        mappings.append(weakref.ref(mapping))
        return np.frombuffer(mapping, dtype)

    def release_pages() -> None:
        baseline_bytes = process.memory_info().rss
        while not stop_event.wait(_POLL_SECONDS):
            resident_bytes = process.memory_info().rss
            baseline_bytes = min(baseline_bytes, resident_bytes)
            if resident_bytes > baseline_bytes + max_growth_bytes:
                for mapping in filter(None, (reference() for reference in mappings)):
                    mapping.madvise(mmap.MADV_DONTNEED)
                baseline_bytes = process.memory_info().rss

    pager = threading.Thread(target=release_pages, name="lakm-paging")
    pager.start()
    try:
        yield allocate
    finally:
        stop_event.set()
        pager.join()
