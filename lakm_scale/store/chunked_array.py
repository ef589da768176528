"""Zarr v3 arrays whose chunks are raw little-endian bytes followed by a CRC-32C, read and written directly.

The zarr library opens these arrays, but passes do not use it: it copies every chunk, and it reads a missing one as
zeros.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from crc32c import crc32c

from lakm_scale.errors import StoreError
from lakm_scale.io.direct_io import get_buffer_pool, is_uncached, prefetch_direct_reads, read_direct
from lakm_scale.io.locations import Location, LocationLike, get_storage, resolve_location, write_atomically
from lakm_scale.io.prefetch import prefetch_reads
from lakm_scale.io.storage.base import FileSizeError, WritableStorage

ZARR_METADATA_FILE = "zarr.json"
CHECKSUM_BYTES = 4  # at the end of each chunk file
_MIN_DIRECT_READ_CHUNKS = 3  # with fewer, too few reads overlap to pay for checking the page cache
_REMEDY = "Restore it from a copy, or write the directory again."


@dataclass(frozen=True)
class ChunkedArray:
    """An array in the directory `path`, divided into chunks of `chunk_rows` along its first axis only.

    A missing or damaged chunk raises a `StoreError` that names it.
    """

    path: Location
    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows: int
    exceeds_page_cache: bool = False  # it belongs to a store that is larger than memory

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def n_chunks(self) -> int:
        return -(-len(self) // self.chunk_rows)

    @property
    def row_bytes(self) -> int:
        return prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def chunk_bytes(self) -> int:
        """The size of each chunk file, checksum included."""
        return self.chunk_rows * self.row_bytes + CHECKSUM_BYTES

    @property
    def storage(self) -> WritableStorage[Any]:
        return get_storage(self.path)

    @property
    def has_high_latency(self) -> bool:
        return self.storage.has_high_latency

    def get_chunk_path(self, index: int) -> Location:
        return self.path / self.get_chunk_name(index)

    def get_chunk_name(self, index: int) -> str:
        return f"c.{index}" + ".0" * (self.ndim - 1)

    def make_metadata(self, dimension_names: list[str], attributes: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the contents of the array's zarr.json."""
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [self.chunk_rows, *self.shape[1:]]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": 0,
            "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
            "dimension_names": dimension_names,
            "attributes": attributes or {},
        }

    def create(self, dimension_names: list[str], attributes: dict[str, Any] | None = None) -> None:
        """Create the directory and its zarr.json."""
        self.path.mkdir(exist_ok=True)
        write_json(self.path / ZARR_METADATA_FILE, self.make_metadata(dimension_names, attributes))

    def write_chunk(self, index: int, rows: np.ndarray, durable: bool = False) -> None:
        """Write all the `rows` of one chunk, padded to full size as Zarr requires. See `write_atomically`."""
        data = np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data
        padding = bytes(self.chunk_rows * self.row_bytes - len(data))
        checksum = crc32c(padding, crc32c(data)).to_bytes(CHECKSUM_BYTES, "little")
        write_atomically(self.get_chunk_path(index), data, padding + checksum, durable=durable)

    def write_all(self, rows: np.ndarray) -> None:
        """Write every chunk from `rows`, which has the array's shape."""
        for index in range(self.n_chunks):
            self.write_chunk(index, rows[index * self.chunk_rows : (index + 1) * self.chunk_rows])

    def read_chunk(self, index: int, verify: bool = True) -> np.ndarray:
        """Return the rows of one chunk, read-only. With `verify`, check its checksum."""
        return self._decode_chunk(index, self._read_chunk_file(index), verify or self.has_high_latency)

    def is_probably_uncached(self) -> bool:
        """Return whether reads should bypass the page cache, judging by the last chunk."""
        return (
            self.n_chunks >= _MIN_DIRECT_READ_CHUNKS
            and self.storage.can_memory_map
            and is_uncached(f"{self.path}/{self.get_chunk_name(self.n_chunks - 1)}")
        )

    def iter_chunks(self, verify: bool = True) -> Iterator[np.ndarray]:
        """Yield the rows of each chunk, while the next few are read in the background."""
        n_done = 0
        if self.is_probably_uncached():
            for data in prefetch_direct_reads(self._read_chunk_direct, range(self.n_chunks), self.exceeds_page_cache):
                yield self._decode_chunk(n_done, data, verify)
                n_done += 1
        if n_done < self.n_chunks:
            get_buffer_pool().clear()  # mapped chunks replace these buffers in the memory budget
        yield from self._iter_chunk_range(n_done, self.n_chunks, verify)

    def read_ranges(self, index: int, ranges: list[tuple[int, int]], bypass_cache: bool) -> np.ndarray:
        """Return ascending `(offset, size)` byte ranges of one chunk, concatenated as uint8 and not verified.

        With `bypass_cache`, the chunk is left out of the page cache, where a few small pages would prevent the rest
        from being cached as huge pages.
        """
        name = self.get_chunk_name(index)
        try:
            return self.storage.read_chunk_ranges(self.path, name, self.chunk_bytes, ranges, bypass_cache)
        except (FileNotFoundError, FileSizeError) as error:
            raise self._make_chunk_error(index, error) from None

    def __getitem__(self, key: slice | tuple[slice, ...]) -> np.ndarray:
        """Return a verified copy of the selected rows. Dask's `from_array` calls this."""
        row_slice, *other_slices = key if isinstance(key, tuple) else (key,)
        rows = range(*row_slice.indices(len(self)))
        if not rows:
            return np.empty((0, *self.shape[1:]), self.dtype)[:, *other_slices]
        first_chunk, last_chunk = sorted((rows[0] // self.chunk_rows, rows[-1] // self.chunk_rows))
        values = np.concatenate(list(self._iter_chunk_range(first_chunk, last_chunk + 1, verify=True)))
        return values[rows[0] - first_chunk * self.chunk_rows :: rows.step][: len(rows), *other_slices]

    def _iter_chunk_range(self, start: int, stop: int, verify: bool) -> Iterator[np.ndarray]:
        has_high_latency = self.has_high_latency
        verify = verify or has_high_latency  # each download is a new copy, and costs far more than its checksum
        for index, data in enumerate(
            prefetch_reads(self._read_chunk_file, range(start, stop), has_high_latency), start
        ):
            yield self._decode_chunk(index, data, verify)

    def _read_chunk_direct(self, index: int) -> np.ndarray:
        data = read_direct(f"{self.path}/{self.get_chunk_name(index)}", self.chunk_bytes)
        return self._read_chunk_file(index) if data is None else data

    def _read_chunk_file(self, index: int) -> np.ndarray:
        try:
            return get_storage(self.path).read_chunk(self.path, self.get_chunk_name(index), self.chunk_bytes)
        except (FileNotFoundError, FileSizeError) as error:
            raise self._make_chunk_error(index, error) from None

    def _decode_chunk(self, index: int, data: np.ndarray, verify: bool) -> np.ndarray:
        size = len(data) - CHECKSUM_BYTES
        if verify and crc32c(data.data[:size]) != int.from_bytes(data.data[size:], "little"):
            raise StoreError(f"Chunk {self.get_chunk_path(index)} is damaged: its checksum does not match. {_REMEDY}")
        return data[:size].view(self.dtype).reshape(-1, *self.shape[1:])[: len(self) - index * self.chunk_rows]

    def _make_chunk_error(self, index: int, cause: FileNotFoundError | FileSizeError) -> StoreError:
        problem = "is missing"
        if isinstance(cause, FileSizeError):
            problem = f"is damaged: it has {cause.actual_size:,} bytes, not {self.chunk_bytes:,}"
        return StoreError(f"Chunk {self.get_chunk_path(index)} {problem}. {_REMEDY}")


def write_json(path: LocationLike, document: Any) -> None:
    """Write `document` atomically, as standard JSON."""
    write_atomically(resolve_location(path), json.dumps(document, allow_nan=False).encode())


def read_json(path: LocationLike) -> Any:
    """Return the parsed file. Raises `StoreError` if it is missing or is not JSON."""
    try:
        return json.loads(resolve_location(path).read_bytes())
    except FileNotFoundError:
        raise StoreError(f"{path} is missing. {_REMEDY}") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise StoreError(f"{path} is damaged ({error}). {_REMEDY}") from None


def read_zarr_attributes(directory: Location) -> dict[str, Any]:
    """Return the attributes of a Zarr v3 group or array, or an empty dict if `directory` is neither."""
    metadata_path = directory / ZARR_METADATA_FILE
    document = read_json(metadata_path) if metadata_path.is_file() else None
    return dict(document.get("attributes", {})) if isinstance(document, dict) else {}


def write_zarr_group(directory: Location, attributes: dict[str, Any] | None = None) -> None:
    """Create `directory` as a Zarr v3 group, or replace its attributes."""
    directory.mkdir(exist_ok=True)
    write_json(directory / ZARR_METADATA_FILE, {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}})
