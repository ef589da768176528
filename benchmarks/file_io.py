"""Map, copy and sync files, and control the page cache. The peers' interpreter imports this module too."""

import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

U8BIN_HEADER_BYTES = 8
PREFETCH_WINDOW_BYTES = 2**24
PREFETCH_THREAD_COUNT = 4


def list_files(*paths: Path) -> list[Path]:
    """Return the regular files among `paths` and under the directories among them."""
    return [file for path in paths for file in [path, *sorted(path.rglob("*"))] if file.is_file()]


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def map_file(path: Path, offset: int = 0, byte_count: int = 0) -> np.ndarray:
    """Map `byte_count` bytes (0 means all) read-only, in huge pages where available, as lakm_scale does."""
    with open(path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), byte_count, access=mmap.ACCESS_READ, offset=offset)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def map_u8bin(path: Path) -> np.ndarray:
    """Map a `.u8bin` file as a uint8 array of shape (row_count, feature_count)."""
    content = map_file(path)
    row_count, feature_count = content[:U8BIN_HEADER_BYTES].view("<u4").tolist()
    return content[U8BIN_HEADER_BYTES:].reshape(row_count, feature_count)


def fault_in_pages(path: Path, offset: int = 0, byte_count: int = 0) -> None:
    """Map a range of a file, and read one byte of each page."""
    map_file(path, offset, byte_count)[:: mmap.PAGESIZE].max()


def evict_page_cache(*paths: Path) -> None:
    os.sync()  # dirty pages cannot be evicted
    for path in list_files(*paths):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fill_page_cache(*paths: Path) -> None:
    """Read files into the page cache, in huge pages where available, which speeds up lakm_scale and its peers alike."""
    windows = []
    for path in list_files(*paths):
        file_bytes = path.stat().st_size
        for offset in range(0, file_bytes, PREFETCH_WINDOW_BYTES):
            windows.append((path, offset, min(PREFETCH_WINDOW_BYTES, file_bytes - offset)))
    with ThreadPoolExecutor(PREFETCH_THREAD_COUNT) as pool:
        # The second pass reloads any page that was evicted during the first.
        list(pool.map(lambda window: fault_in_pages(*window), windows * 2))


def sync_file(path: Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())


def copy_and_sync(source: Path, target: Path) -> None:
    """Copy a file or a directory. The files of a directory are synced in one call."""
    if source.is_dir():
        shutil.copytree(source, target)
        os.sync()
    else:
        sync_file(shutil.copyfile(source, target))
