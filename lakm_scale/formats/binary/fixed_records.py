"""Files that consist of a header and rows of a fixed size.

An uncompressed file on a disk or on S3 opens as a sliceable array. Any other file opens as an `ArrayStream`.
"""

import struct
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.formats.arrays import ArrayStream, SliceableArray
from lakm_scale.io.input_file import InputFile, read_into
from lakm_scale.io.memory_map import FileArray
from lakm_scale.io.prefetch import READ_BLOCK_BYTES
from lakm_scale.limits import MIB

CHECK_SUFFIX_REMEDY = "Check that its suffix names its format (--format overrides it): "
_PROBE_BYTES = 16 * MIB  # a stream yields this many bytes, or ends, in a fraction of a second
_PROBE_ROWS = 16  # leading rows whose length prefix is validated on opening
_LENGTH_PREFIX_DTYPE = np.dtype("<i4")


@dataclass(frozen=True)
class FixedSizeRecords:
    """The rows from `offset` to the end of `file`. A slice reads only its own rows.

    Attributes
    ----------
    offset : the size of the header, in bytes.
    row_shape, dtype : the shape and dtype of one row.
    header_row_count : the row count that the header declares; None if the format has none.
    max_rows : the number of leading rows to read; None for all.
    has_length_prefix : whether each row starts with its number of values, as a little-endian int32.
    remedy : ends an error about the size of the file, in place of the advice to check its suffix.
    """

    file: InputFile
    offset: int
    row_shape: tuple[int, ...]
    dtype: np.dtype
    header_row_count: int | None = None
    max_rows: int | None = None
    has_length_prefix: bool = False
    remedy: str | None = None

    @property
    def _prefix_bytes(self) -> int:
        return _LENGTH_PREFIX_DTYPE.itemsize if self.has_length_prefix else 0

    @property
    def row_bytes(self) -> int:
        return self._prefix_bytes + prod(self.row_shape) * self.dtype.itemsize

    @cached_property
    def _data_bytes(self) -> int:
        return self.file.get_size() - self.offset

    @property
    def has_high_latency(self) -> bool:
        return self.file.storage.has_high_latency

    @property
    def shape(self) -> tuple[int, ...]:
        row_count = self._data_bytes // self.row_bytes
        return min(row_count, self.max_rows or row_count), *self.row_shape

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, _ = rows.indices(self.shape[0])
        if stop <= start:
            return np.empty((0, *self.row_shape), self.dtype)
        data = self.file.read_range(self.offset + start * self.row_bytes, (stop - start) * self.row_bytes)
        return self._decode_rows(data, start)

    def open_array(self) -> SliceableArray | ArrayStream:
        """Validate the size of the file, and return the fastest kind of array that the file supports."""
        if not self.file.supports_range_reads:
            self._check_header_row_count()
            return ArrayStream((self.header_row_count, *self.row_shape), self.dtype, self.iter_blocks)
        self[:_PROBE_ROWS]  # a wrong length prefix explains a misnamed file better than its size does
        self._check_size(self._data_bytes)
        if self.has_length_prefix or not self.file.storage.can_memory_map:
            return self
        return FileArray(self.file.path, self.offset, self.shape, self.dtype)

    def iter_blocks(self) -> Generator[np.ndarray]:
        """Yield the rows sequentially, in blocks of about `READ_BLOCK_BYTES`."""
        block_rows = max(READ_BLOCK_BYTES // self.row_bytes, 1)
        # If max_rows covers all declared rows, read to the end of the file, so that its size is validated.
        stops_early = self.header_row_count is None or (self.max_rows or 0) < self.header_row_count
        row_limit = self.max_rows if stops_early else None
        rows_read = 0
        with self.file.open() as stream:
            stream.read(self.offset)
            while rows_read != row_limit:
                row_count = block_rows if row_limit is None else min(block_rows, row_limit - rows_read)
                buffer = np.empty(row_count * self.row_bytes, np.uint8)
                data = read_into(stream, buffer)
                rows = self._decode_rows(data, rows_read)
                if len(data) < len(buffer):
                    self._check_size(rows_read * self.row_bytes + len(data))
                    row_limit = rows_read + len(rows)
                rows_read += len(rows)
                yield rows

    def _decode_rows(self, data: np.ndarray, first_row: int) -> np.ndarray:
        """Return a view of the complete rows in the uint8 array `data`."""
        row_count = len(data) // self.row_bytes
        records = data[: row_count * self.row_bytes].reshape(row_count, self.row_bytes)
        if self.has_length_prefix:
            lengths = records[:, : self._prefix_bytes].view(_LENGTH_PREFIX_DTYPE)[:, 0]
            invalid_rows = np.flatnonzero(lengths != self.row_shape[0])
            if invalid_rows.size:
                row = invalid_rows[0]
                raise InputError(
                    f"{self.file.name}: row {first_row + row:,} declares {lengths[row]:,} features, but row 0 "
                    f"has {self.row_shape[0]:,}. The file is damaged or misnamed. {self._suffix_remedy}"
                )
        return records[:, self._prefix_bytes :].view(self.dtype).reshape(row_count, *self.row_shape)

    def _check_header_row_count(self) -> None:
        """Reject a row count that the stream cannot contain, before a job is planned for that many rows."""
        if self.header_row_count is None:
            return
        required_bytes = min(self.header_row_count, self.max_rows or self.header_row_count) * self.row_bytes
        max_bytes = self.file.get_max_decompressed_size() if required_bytes > _PROBE_BYTES else None
        if max_bytes is None or required_bytes <= max_bytes:
            return
        with self.file.open() as stream:
            probed_bytes = len(read_into(stream, np.empty(_PROBE_BYTES, np.uint8)))
        if probed_bytes < _PROBE_BYTES:
            self._check_size(probed_bytes - self.offset)
        raise InputError(
            f"{self.file.name}: the header declares {self.header_row_count:,} rows of {self.row_bytes:,} bytes, but a "
            f"file of its size holds at most {max_bytes // self.row_bytes:,}. If it was cropped on purpose, pass its "
            f"row count as max_rows (--max-rows); otherwise download it again. {self._suffix_remedy}"
        )

    def _check_size(self, data_bytes: int) -> None:
        """Raise `InputError` unless `data_bytes` bytes are exactly the expected rows, or include `max_rows` of them."""
        row_count, partial_bytes = divmod(data_bytes, self.row_bytes)
        expected_count = row_count + bool(partial_bytes) if self.header_row_count is None else self.header_row_count
        covers_max_rows = self.max_rows is not None and self.max_rows <= row_count < expected_count
        if data_bytes == expected_count * self.row_bytes or covers_max_rows:
            return
        if self.header_row_count is None:
            problem = f"row {row_count:,} is truncated, at {partial_bytes:,} of {self.row_bytes:,} bytes"
        else:
            problem = (
                f"the header declares {expected_count:,} rows of {prod(self.row_shape):,} {self.dtype.name} values, "
                f"but its {self.offset + data_bytes:,} bytes hold {row_count:,} whole rows"
            )
        crop_remedy = ""
        if 0 < row_count < expected_count:
            crop_remedy = (
                f"If it was cropped on purpose, pass max_rows={row_count} (--max-rows {row_count}); "
                "otherwise download it again. "
            )
        raise InputError(f"{self.file.name}: {problem}. {crop_remedy}{self._suffix_remedy}")

    @property
    def _suffix_remedy(self) -> str:
        hint = "a .u8bin or .fbin file starts with a row count." if self.has_length_prefix else "it sets the dtype."
        return self.remedy or CHECK_SUFFIX_REMEDY + hint


def read_header(file: InputFile, layout: str) -> tuple[int, ...]:
    """Return the leading fields of `file`. `layout` is a format string of the module `struct`."""
    header_bytes = struct.calcsize(layout)
    with file.open() as stream:
        header = stream.read(header_bytes)
    if len(header) < header_bytes:
        raise InputError(f"{file.name} ends after {len(header)} bytes, inside its header. Download or copy it again.")
    return struct.unpack(layout, header)
