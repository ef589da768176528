"""Recognize an input that consists of files, and list its files once for a job."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.name_filters import WORK_DIRECTORY_PATTERN
from lakm_scale.formats.discovery.paths import PathMatch, find_matches
from lakm_scale.formats.discovery.shard_order import order_paths
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.registry import detect_format
from lakm_scale.io.access_errors import redact_credentials
from lakm_scale.io.storage.local import resolve_local_path
from lakm_scale.io.storage.registry import is_remote_url


class ListedPath(NamedTuple):
    """One path of an input, with the files that it denotes."""

    path: str  # as the user gave it, without the selector
    selector: str | None  # the NAME of FILE#NAME, which only labels and weights have
    matches: tuple[PathMatch, ...]

    def __repr__(self) -> str:
        return f"ListedPath({redact_credentials(self.path)!r}, {self.selector!r}, {self.matches!r})"


@dataclass(frozen=True)
class FileListing:
    """The files of an input, in shard order. It can be pickled, and references no extracted copy."""

    paths: tuple[ListedPath, ...]
    is_weights: bool = False
    metadata_matches: tuple[PathMatch, ...] = ()  # the files of the option `metadata`

    @property
    def matches(self) -> list[PathMatch]:
        return [match for path in self.paths for match in path.matches]


def list_point_files(source: Any, options: ReadOptions) -> FileListing:
    """List the files of the points. `source` is a path, glob pattern, directory or URL, or a list of them."""
    paths = order_paths(iter_paths(source), options.shard_order)
    _reject_work_directories([path.name for path in paths])
    listed_paths = tuple(ListedPath(path.name, None, tuple(find_matches(path, options))) for path in paths)
    if options.metadata is None:
        return FileListing(listed_paths)
    metadata_listing = list_point_files(options.metadata, options.get_metadata_options())
    return FileListing(listed_paths, metadata_matches=tuple(metadata_listing.matches))


def list_column_files(source: Any, options: ReadOptions, is_weights: bool = False) -> FileListing:
    """List the files of labels or weights, as `list_point_files` does. Each path may end in `#NAME`."""
    options = options.get_label_options()
    listed_paths = []
    for entry in order_paths(iter_paths(source), options.shard_order):
        path, selector = split_column_selector(entry.name)
        listed_paths.append(ListedPath(path, selector, tuple(find_matches(entry._replace(name=path), options))))
    return FileListing(tuple(listed_paths), is_weights)


def _reject_work_directories(paths: list[str]) -> None:
    """A glob that the shell expanded is indistinguishable from typed paths, so no path is dropped silently."""
    work_paths = [path for path in paths if WORK_DIRECTORY_PATTERN.search(path)]
    if 0 < len(work_paths) < len(paths):
        raise InputError(
            f"{redact_credentials(work_paths[0])} is uncommitted output in the work directory of a job, and may repeat "
            "rows of the other inputs. Remove it from the list, or quote the glob so that it is skipped."
        )


def is_path_input(source: Any) -> bool:
    """Return whether the points `source` are a path or a list of paths."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, str | os.PathLike)


def refers_to_files(values: Any) -> bool:
    """Return whether the labels or weights `values` are a path or a list of paths.

    A list of strings is a list of labels, unless each is a URL or an existing path with the suffix of a known format.
    """
    if isinstance(values, list | tuple):
        return len(values) > 0 and all(map(_is_file_path, values))
    return isinstance(values, str | os.PathLike)


def _is_file_path(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, os.PathLike)
    path = value.split("#")[0]
    return detect_format(path) is not None and (is_remote_url(path) or os.path.exists(resolve_local_path(path)))


def iter_paths(source: Any) -> Iterator[Any]:
    """Yield the paths of `source`, which is one path or a list of paths."""
    yield from source if isinstance(source, list | tuple) else [source]


def split_column_selector(path: str) -> tuple[str, str | None]:
    """Split `FILE#NAME` into the file and the selector. The name of an existing file may itself contain `#`."""
    file, separator, selector = path.rpartition("#")
    return (file, selector) if separator and not os.path.exists(path) else (path, None)
