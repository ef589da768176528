"""Memory-map byte ranges of files, and arrays that map only the rows that are sliced."""

import errno
import mmap
import os
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.kernels.rows.page_faults import prefault_pages


@dataclass(frozen=True)
class FileArray:
    """An uncompressed array at byte `offset` of a local file. Slicing its rows maps only those rows."""

    path: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(len(self))
        if stop <= start:
            return np.empty((0, *self.shape[1:]), self.dtype)
        row_length = prod(self.shape[1:])
        if self.fortran_order and row_length > 1:
            columns = np.empty((row_length, stop - start), self.dtype)
            for column in range(row_length):
                columns[column] = self._map_values(column * len(self) + start, stop - start)
            return columns.reshape(*self.shape[:0:-1], -1).T
        return self._map_values(start * row_length, (stop - start) * row_length).reshape(-1, *self.shape[1:])

    def _map_values(self, start: int, count: int) -> np.ndarray:
        itemsize = self.dtype.itemsize
        return map_file_range(self.path, self.offset + start * itemsize, count * itemsize).view(self.dtype)


def memmap_to_file_array(array: np.ndarray) -> np.ndarray | FileArray:
    """Return a `FileArray` for a contiguous `np.memmap`, so that its pages do not accumulate in resident memory.

    Any other array, and a memmap whose file may differ from it, is returned unchanged.
    """
    if not isinstance(array, np.memmap) or array.mode == "c" or not (array.flags.forc and array.size):
        return array
    base = _get_base_array(array)
    if not isinstance(base.base, mmap.mmap) or base.filename is None or not _is_file_still_mapped(base):
        return array
    offset = base.offset + array.ctypes.data - base.ctypes.data
    return FileArray(os.fspath(base.filename), offset, array.shape, array.dtype, not array.flags.c_contiguous)


def _get_base_array(array: Any) -> Any:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _is_file_still_mapped(memmap: Any) -> bool:
    """Return whether `memmap.filename` is the file that is mapped: it may since have been deleted or replaced."""
    with suppress(OSError), open("/proc/self/maps") as mappings:
        for line in mappings:
            addresses, _permissions, _offset, _device, inode, *_ = line.split()
            start, stop = (int(address, 16) for address in addresses.split("-"))
            if start <= memmap.ctypes.data < stop:
                return int(inode) == os.stat(memmap.filename).st_ino
    return False


def map_file_range(path: str, offset: int, size: int) -> np.ndarray:
    """Map `size` bytes from `offset` as a read-only uint8 array. They count as resident memory until it is freed."""
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < offset + size:
            raise InputError(f"{path} ends before byte {offset + size:,}: it shrank while it was being read.")
        return map_descriptor_range(file.fileno(), offset, size)


def map_descriptor_range(descriptor: int, offset: int, size: int) -> np.ndarray:
    """Like `map_file_range`, for an open file that is known to contain the range."""
    padding = offset % mmap.ALLOCATIONGRANULARITY
    try:
        mapping = mmap.mmap(descriptor, padding + size, access=mmap.ACCESS_READ, offset=offset - padding)
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
        return _read_descriptor_range(descriptor, offset, size)
    with suppress(AttributeError, OSError):  # huge pages, where available, are read and mapped twice as fast
        mapping.madvise(mmap.MADV_HUGEPAGE)
    data = np.frombuffer(mapping, np.uint8, size, padding)
    prefault_pages(data)
    return data


def _read_descriptor_range(descriptor: int, offset: int, size: int) -> np.ndarray:
    """Copy the range, on a file system that cannot map files, such as FUSE with direct I/O."""
    data = np.empty(size, np.uint8)
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(offset)
        if file.readinto(data.data) < size:
            raise InputError(f"An input file ends before byte {offset + size:,}: it shrank while it was being read.")
    data.flags.writeable = False
    return data
