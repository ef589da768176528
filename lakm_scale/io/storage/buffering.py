"""Request sizes that grow with a transfer: small for a header or a small table, and large for a long stream."""

import io
from collections.abc import Callable
from functools import cache
from typing import Any

from lakm_scale.limits import MIB

BLOCK_BYTES = 8 * MIB  # the default limit of read-ahead, and the size of the first parts of an upload
_MIN_READ_AHEAD_BYTES = 2**14
_READ_AHEAD_GROWTH = 8
_PART_SIZE_DIVISOR = 1000  # a part is this fraction of the bytes before it, so 10,000 parts hold over 20 TB
MAX_PART_BYTES = 4000 * MIB  # Azure's limit, which is below that of S3


@cache
def register_growing_read_ahead() -> str:
    """Return the `cache_type` of an fsspec file whose read-ahead grows to `block_size` during sequential reads."""
    from fsspec.caching import ReadAheadCache, register_cache

    class GrowingReadAheadCache(ReadAheadCache):
        name = "lakm-growing-read-ahead"

        def __init__(self, blocksize: int, fetcher: Any, size: int) -> None:
            super().__init__(blocksize, fetcher, size)
            self.max_blocksize = blocksize

        def _fetch(self, start: int, end: int) -> bytes:
            if not self.start <= start <= self.end or not self.cache:
                self.blocksize = min(_MIN_READ_AHEAD_BYTES, self.max_blocksize)
            elif end > self.end:
                self.blocksize = min(_READ_AHEAD_GROWTH * self.blocksize, self.max_blocksize)
            return bytes(super()._fetch(start, end))

    register_cache(GrowingReadAheadCache, clobber=True)
    return GrowingReadAheadCache.name


def get_part_bytes(uploaded_bytes: int) -> int:
    """Return the minimum size of the part that follows `uploaded_bytes`, in whole MiB."""
    return min(uploaded_bytes // _PART_SIZE_DIVISOR // MIB * MIB, MAX_PART_BYTES)


class GrowingPartWriter(io.RawIOBase):
    """Writes to the fsspec file `stream`, in parts that grow so that no upload exceeds the limit on their number.

    `before_first_part` is called once, if the data is too long for one request. Closing this leaves `stream` open.
    """

    def __init__(self, stream: Any, before_first_part: Callable[[], None]) -> None:
        self._stream = stream
        self._before_first_part = before_first_part
        self._is_multipart = False

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._stream.tell())

    def write(self, data: Any) -> int:
        stream = self._stream
        if not self._is_multipart and stream.tell() + memoryview(data).nbytes >= stream.blocksize:
            self._before_first_part()
            self._is_multipart = True
        byte_count = int(stream.write(data))
        if not getattr(stream.fs, "fixed_upload_size", False):  # an option for servers that require equal parts
            stream.blocksize = max(stream.blocksize, get_part_bytes(stream.tell()))
        return byte_count
