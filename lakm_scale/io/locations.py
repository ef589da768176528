"""Locations of stores and results, and the operations on them that `pathlib.Path` lacks.

A `Location` is a `Path`, or an `ObjectPath` with the same basic methods. Each function here delegates to the
`WritableStorage` of its location.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeIs

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import redact_credentials
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.storage.base import DiskSpace, WritableStorage
from lakm_scale.io.storage.local import LOCAL_STORAGE
from lakm_scale.io.storage.object_store import ObjectPath, ObjectStorage
from lakm_scale.io.storage.registry import get_storage_class, is_remote_url, list_object_protocols, open_storage

MAX_CONCURRENT_REQUESTS = 8  # of small requests, whose time is mostly latency
_DESKTOP_METADATA = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|[dD]esktop\.ini")

type Location = Path | ObjectPath
type LocationLike = str | os.PathLike[str] | ObjectPath  # what `resolve_location` accepts


def is_location_like(value: Any) -> TypeIs[LocationLike]:
    """Return whether `value` is a path, a URL or a `Location`."""
    return isinstance(value, str | os.PathLike | ObjectPath)


def is_supported_location(path: LocationLike) -> bool:
    """Return whether `path` is on a storage that can hold stores and results."""
    text = str(path)
    return not is_remote_url(text) or issubclass(get_storage_class(text), ObjectStorage)


def resolve_location(path: LocationLike, storage_options: dict[str, Any] | None = None) -> Location:
    """Return an absolute `Path`, or an `ObjectPath` that carries `storage_options`. An `ObjectPath` is unchanged."""
    if isinstance(path, ObjectPath):
        return path
    text = os.fspath(path)
    if not is_supported_location(text):
        first, *others = (f"{protocol}://" for protocol in list_object_protocols())
        raise InputError(
            f"{redact_credentials(text)}: stores and results need a local path or an {first} URL, or one that starts "
            f"with {' or '.join(others)}."
        )
    storage, key = open_storage(text, storage_options)
    if isinstance(storage, ObjectStorage) and ("?" in key or {"", ".", ".."} & set(key.split("/"))):
        raise InputError(
            f"{redact_credentials(text)} must look like {storage.protocols[0]}://BUCKET/NAME, "
            "with no '?', '//' or '..' in it."
        )
    location: Location = storage.get_location(key)
    return location


def get_storage(location: Location) -> WritableStorage[Any]:
    """Return the storage system that `location` is on."""
    return location.storage if isinstance(location, ObjectPath) else LOCAL_STORAGE


def supports_rename(location: Location) -> TypeIs[Path]:
    """Return whether `location.rename` exists and is atomic."""
    return get_storage(location).supports_rename


def can_memory_map(location: Location) -> TypeIs[Path]:
    """Return whether the operating system can open and map the files at `location`."""
    return get_storage(location).can_memory_map


def location_exists(path: LocationLike) -> bool:
    """Return whether this process can see a file or a directory at `path`."""
    return path.exists() if isinstance(path, ObjectPath) else os.path.exists(path)


def resolve_links(location: Location) -> Location:
    """Return `location` with its symbolic links resolved."""
    storage = get_storage(location)
    resolved: Location = storage.get_location(storage.resolve_links(storage.get_path(location)))
    return resolved


def get_disk_space(location: Location) -> DiskSpace | None:
    """Return the free space at `location`, which need not exist yet, or None if space is not limited."""
    return get_storage(location).get_disk_space(location)


def map_requests(location: Location, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """Return `map(function, items)`, run on threads if requests to the storage of `location` have high latency."""
    if get_storage(location).has_high_latency:
        return map_in_threads(function, items, MAX_CONCURRENT_REQUESTS)
    return map(function, items)


def list_names(directory: Location) -> set[str]:
    """Return the names of the entries of `directory`, or an empty set if it is not a directory.

    The files that a desktop's file manager adds to any directory that it shows, such as `.DS_Store`, are omitted.
    """
    with suppress(FileNotFoundError, NotADirectoryError):
        return {child.name for child in directory.iterdir() if not _DESKTOP_METADATA.fullmatch(child.name)}
    return set()


def list_file_sizes(directory: Location) -> dict[str, int]:
    """Return the size in bytes of each file at any depth below `directory`, by relative name."""
    return get_storage(directory).list_file_sizes(directory)


def read_byte_range(file: Location, start: int, stop: int) -> bytes:
    """Return the bytes of `file` from `start` to `stop`, or fewer if it ends before `stop`."""
    return get_storage(file).read_bytes(file, start, stop)


def write_atomically(file: Location, *buffers: Any, durable: bool = False) -> None:
    """Write `buffers` to `file` so that no reader sees it partial, even if a lost worker still runs the same task.

    Pass `durable=True` if `fsync_tree` will follow: the writeback then starts at once.
    """
    get_storage(file).write_atomically(file, buffers, durable)


def copy_files(source: Location, target: Location, names: Iterable[str]) -> None:
    """Run `copy_file` concurrently for each of `names`, from the directory `source` to the directory `target`."""
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        list(pool.map(lambda name: copy_file(source / name, target / name), names))


def copy_file(source: Location, target: Location) -> None:
    """Copy an immutable file. Within one storage this is a hard link or a server-side copy, where possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    storage = get_storage(target)
    if storage.can_copy_from(get_storage(source)):
        storage.copy_file(source, target)
    else:
        write_atomically(target, source.read_bytes())


def delete_recursively(location: Location) -> None:
    """Delete a file or a directory, if it exists."""
    get_storage(location).delete_recursively(location)


def fsync_tree(location: Location) -> None:
    """Make a file, or a directory and its contents, survive a power failure."""
    get_storage(location).sync(location)
