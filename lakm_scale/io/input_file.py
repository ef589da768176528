"""One input file on any storage, which may be compressed or a member of a zip archive."""

import bz2
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from contextlib import ExitStack, contextmanager
from copy import replace
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from lakm_scale.errors import InputError, LakmError
from lakm_scale.io.access_errors import is_access_error, redact_credentials
from lakm_scale.io.locations import Location
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.io.storage.base import FileVersion, Storage
from lakm_scale.io.storage.local import LOCAL_STORAGE

_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {"gz": igzip.open, "bz2": bz2.open, "xz": lzma.open, "zst": zstd.open}
# Upper bounds on decompressed bytes per compressed byte, from the longest run that each format's shortest code holds.
_MAX_RATIOS = {None: 1, "gz": 1032, "bz2": 2_500_000, "xz": 10_000, "zst": 2**15}
_ZIP_COMPRESSIONS = {zipfile.ZIP_STORED: None, zipfile.ZIP_DEFLATED: "gz"}
_PREFIX_BUFFER_BYTES = 2**12  # the default buffer of a remote file would fetch megabytes
_DECODING_ERRORS: Any = (
    OSError,
    EOFError,
    isal_zlib.error,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
    tarfile.TarError,
)


@dataclass(frozen=True)
class InputFile:
    """A file to read. Every failure of its methods is an `InputError` that names it."""

    name: str  # for messages: it has no credentials, and ends in the file's base name
    path: str = field(repr=False)  # within `storage`
    scratch: ScratchSpace  # for decompressed and downloaded copies
    storage: Storage = field(default=LOCAL_STORAGE, repr=False)
    zip_member: str | None = None
    compression: str | None = None
    is_scratch_copy: bool = False  # it is in `scratch`, which other machines cannot read
    is_order_ambiguous: bool = False  # see `ShardName`

    @property
    def location(self) -> Location | None:
        """The file as a `Location`, or None on a storage that cannot hold stores and results."""
        location: Location | None = self.storage.get_location(self.path)
        return location

    @property
    def is_uncompressed(self) -> bool:
        return self.zip_member is None and self.compression is None

    @property
    def is_mappable(self) -> bool:
        return self.is_uncompressed and self.storage.can_memory_map

    @property
    def supports_range_reads(self) -> bool:
        """Whether `read_range` is cheap at any offset."""
        return self.is_uncompressed and self.storage.supports_range_reads

    def get_size(self) -> int:
        """Return the stored size in bytes."""
        size = self.get_size_if_known()
        if size is None:
            raise self.storage.make_read_error(self.name, OSError("the server does not report its size"))
        return size

    def get_size_if_known(self) -> int | None:
        """Return the stored size in bytes, or None if the server does not report it."""
        with self._translate_errors():
            return self.storage.get_size(self.path)

    def get_max_decompressed_size(self) -> int | None:
        """Return an upper bound on the bytes that `open` yields, or None if the server reports no size."""
        size = self.get_size_if_known()
        if not size:
            return None
        if self.zip_member is not None:
            with replace(self, zip_member=None, compression=None).open() as stream, zipfile.ZipFile(stream) as archive:
                entry = archive.getinfo(self.zip_member)
            size = min(entry.file_size, size * _MAX_RATIOS[_ZIP_COMPRESSIONS.get(entry.compress_type, "bz2")])
        return size * _MAX_RATIOS[self.compression]

    def read_version(self, is_directory: bool) -> FileVersion:
        """Return the current version of the file, or with `is_directory` of all the files below it."""
        with self._translate_errors():
            return self.storage.read_version(self.path, is_directory)

    def read_prefix(self, size: int) -> bytes:
        """Return the first `size` decompressed bytes, or all if there are fewer."""
        with self.open(_PREFIX_BUFFER_BYTES if self.is_uncompressed else None) as stream:
            return bytes(stream.read(size))

    def read_range(self, offset: int, size: int) -> np.ndarray:
        """Return `size` stored bytes from `offset`, as a uint8 array."""
        return self.storage.read_range(self.path, offset, size)

    @contextmanager
    def open(self, buffer_bytes: int | None = None) -> Iterator[Any]:
        """Yield a binary stream of the decompressed bytes. `buffer_bytes` limits how far it reads ahead."""
        with self.storage.translate_errors(self.name), ExitStack() as stack:
            raw_stream = None
            try:
                raw_stream = stack.enter_context(self.storage.open_file(self.path, buffer_bytes))
                stream = raw_stream
                if self.zip_member is not None:
                    archive = stack.enter_context(zipfile.ZipFile(stream))
                    stream = stack.enter_context(self._open_member(archive, self.zip_member))
                if self.compression is not None:
                    stream = stack.enter_context(_DECOMPRESSORS[self.compression](stream))
                yield stream
            except _DECODING_ERRORS as error:
                if raw_stream is None or is_access_error(error):
                    raise self.storage.make_read_error(self.name, error) from None
                position = "" if raw_stream.closed else f" before byte {raw_stream.tell():,}"
                raise InputError(
                    f"{self.name} is damaged, misnamed or truncated{position} ({redact_credentials(str(error))}). "
                    "Download or copy it again."
                ) from None

    def to_uncompressed(self) -> InputFile:
        """Return this file, or a decompressed copy in scratch space, for formats that need random access."""
        return self if self.is_uncompressed else self.to_mappable()

    def to_mappable(self) -> InputFile:
        """Return this file, or a decompressed local copy in scratch space."""
        if self.is_mappable:
            return self
        with self.open() as stream:
            path = self.scratch.copy_stream(stream)
        return replace(self, path=path, storage=LOCAL_STORAGE, zip_member=None, compression=None, is_scratch_copy=True)

    def _open_member(self, archive: zipfile.ZipFile, member: str) -> Any:
        try:
            return archive.open(member)
        except RuntimeError as error:  # it is encrypted, or Python lacks its compression method
            raise InputError(f"{self.name} cannot be read ({error}). Unpack the archive first.") from None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except LakmError:
            raise
        except Exception as error:
            raise self.storage.make_read_error(self.name, error) from None


def split_compression_suffix(name: str) -> tuple[str, str | None]:
    """Return `name` without its compression suffix, and that suffix in lower case without the dot, or None."""
    stem, suffix = os.path.splitext(re.sub(r"(?i)\.tgz$", ".tar.gz", name))
    compression = suffix[1:].lower()
    return (stem, compression) if compression in _DECOMPRESSORS else (name, None)


def read_into(stream: Any, buffer: np.ndarray) -> np.ndarray:
    """Read into the uint8 `buffer` until it is full or the stream ends, and return the filled prefix."""
    n_filled = 0
    while n_filled < len(buffer) and (n_read := stream.readinto(buffer[n_filled:].data)):
        n_filled += n_read
    return buffer[:n_filled]
