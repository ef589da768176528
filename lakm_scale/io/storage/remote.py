"""Read-only access to any URL that fsspec has a driver for."""

import posixpath
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import AccessError, make_access_error, redact_credentials, translate_remote_errors
from lakm_scale.io.prefetch import MAX_READS_AHEAD, READ_BLOCK_BYTES, map_in_threads
from lakm_scale.io.storage.base import FileVersion, Storage, compute_digest

_RANGE_REQUEST_BYTES = 4 * READ_BLOCK_BYTES  # a longer range is split into concurrent requests
# Keys of fsspec's `info`, in lower case. A strong key changes with every change of content. A weak key can miss one,
# as a timestamp with a resolution of one second does.
_STRONG_KEYS = frozenset(("etag", "generation", "md5hash", "content-md5", "digest", "blob_id", "sha"))
_TIME_KEYS = ("lastmodified", "last-modified", "last_modified", "modificationtime", "modify", "mtime", "updated")
_WEAK_KEYS = frozenset(("etag", "created", *_TIME_KEYS))


@dataclass(frozen=True)
class FsspecStorage(Storage):
    """The storage of every protocol that has no class of its own, and the base of those that do."""

    filesystem: Any = field(repr=False)
    # Each `user:password@` of the URL. A driver may keep it in its paths, where no pattern can recognize it.
    url_credentials: tuple[str, ...] = field(default=(), repr=False, compare=False, kw_only=True)

    protocols: ClassVar[tuple[str, ...]] = ()  # the URL schemes of a registered class, the canonical one first
    package_extra: ClassVar[str | None] = None  # the extra of lakm_scale that installs the driver

    @classmethod
    def open_filesystem(cls, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        """Return the driver for `url` with the user's `options`, and the path of `url` in it."""
        import fsspec

        filesystem, path = fsspec.url_to_fs(url, **options)
        return filesystem, path

    def format_name(self, path: str) -> str:
        return self._redact_credentials(self.filesystem.unstrip_protocol(path))

    @contextmanager
    def translate_errors(self, name: str) -> Iterator[None]:
        try:
            with translate_remote_errors(name, self.filesystem):
                yield
        except AccessError as error:
            error.args = (self._redact_credentials(str(error)),)
            raise

    def make_read_error(self, name: str, cause: Exception) -> AccessError:
        return AccessError(self._redact_credentials(str(make_access_error(name, cause, self.filesystem))))

    def _redact_credentials(self, text: str) -> str:
        for credentials in self.url_credentials:
            text = text.replace(credentials, "")
        return redact_credentials(text)

    def exists(self, path: str) -> bool:
        return bool(self.filesystem.exists(path))

    def is_directory(self, path: str) -> bool:
        return bool(self.filesystem.isdir(path))

    def is_regular_file(self, path: str) -> bool:
        return True

    def glob(self, pattern: str) -> list[str]:
        return list(self.filesystem.glob(pattern))

    def find_files(self, directory: str) -> list[str]:
        # In object storage, an empty object whose key ends in a slash represents a directory.
        return [path for path in self.filesystem.find(directory) if not path.endswith("/")]

    def list_directory(self, directory: str) -> list[str]:
        return [posixpath.basename(path) for path in self.filesystem.ls(directory, detail=False)]

    def resolve_links(self, path: str) -> str:
        return path

    def get_file_key(self, path: str) -> Hashable:
        return self.format_name(path), path

    def get_size(self, path: str) -> int | None:
        size = self.filesystem.size(path)
        return None if size is None else int(size)

    def read_version(self, path: str, is_directory: bool) -> FileVersion:
        self.filesystem.invalidate_cache()  # a cached listing would repeat the previous version
        infos = self.filesystem.find(path, detail=True) if is_directory else {"": self.filesystem.info(path)}
        entries = {}
        is_strong = True
        is_size_only = False
        for file, info in infos.items():
            fields = {key.lower(): str(value) for key, value in info.items() if value}
            strong_tags = {
                key: value for key, value in fields.items() if key in _STRONG_KEYS and not value.startswith("W/")
            }
            # Timestamps are ignored if there is a strong tag, since the replicas of one object can differ in them.
            tags = strong_tags or {key: value for key, value in fields.items() if key in _WEAK_KEYS}
            if tags.keys() <= {"created"}:  # overwriting a file keeps its creation time
                with suppress(NotImplementedError):
                    tags["modified"] = str(self.filesystem.modified(file or path))
            entries[file] = (info.get("size"), tags)
            is_strong &= bool(strong_tags)
            is_size_only |= not tags
        return FileVersion(compute_digest(entries), is_strong=is_strong, is_size_only=is_size_only)

    def open_file(self, path: str, buffer_bytes: int | None = None) -> Any:
        return self.filesystem.open(path, "rb", block_size=buffer_bytes)

    def read_range(self, path: str, offset: int, size: int) -> np.ndarray:
        data = np.empty(size, np.uint8)

        def fetch_range(start: int) -> None:
            buffer = data[start : start + _RANGE_REQUEST_BYTES]
            response = self.filesystem.cat_file(path, start=offset + start, end=offset + start + len(buffer))
            if len(response) != len(buffer):
                raise InputError(
                    f"{self.format_name(path)} ends before byte {offset + size:,}: it shrank while it was being read."
                )
            buffer[:] = np.frombuffer(response, np.uint8)

        with self.translate_errors(self.format_name(path)):
            list(map_in_threads(fetch_range, range(0, size, _RANGE_REQUEST_BYTES), MAX_READS_AHEAD))
        return data

    def get_zarr_store(self, path: str) -> Any:
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
        from zarr.storage import FsspecStore

        return FsspecStore(AsyncFileSystemWrapper(self.filesystem, asynchronous=True), path=path)
