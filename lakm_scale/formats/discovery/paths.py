"""Expand one path, glob pattern, directory or URL to its files, in `shard_order`."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.name_filters import check_single_template, is_hidden_match, select_data_files
from lakm_scale.formats.discovery.saved_datasets import INFO_FILE, STATE_FILE, list_saved_shards
from lakm_scale.formats.discovery.shard_order import ShardName, sort_shards
from lakm_scale.formats.file_format import PREFIX_BYTES
from lakm_scale.formats.reader import ReadOptions
from lakm_scale.formats.registry import get_directory_markers
from lakm_scale.io.access_errors import redact_credentials
from lakm_scale.io.input_file import InputFile, split_compression_suffix
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.io.storage.base import Storage
from lakm_scale.io.storage.registry import is_remote_url, open_storage

# Listing copies nothing. `iter_shard_files` gives each file the scratch space of its job.
_UNUSED_SCRATCH = ScratchSpace()


class PathMatch(NamedTuple):
    """A file, or a directory that is one shard, as a Zarr array is."""

    file: InputFile
    directory_format: str | None = None  # the name of the format of a directory; None for a file

    @property
    def is_directory(self) -> bool:
        return self.directory_format is not None


def find_matches(path: ShardName, options: ReadOptions) -> list[PathMatch]:
    """Return the files that `path` denotes. They inherit its `is_order_ambiguous`. Archives are not opened."""
    storage, pattern = open_storage(path.name, options.storage_options)
    # Redact the URL itself: a driver can rewrite it to a path in which the credentials are no longer recognizable.
    name = redact_credentials(path.name) if is_remote_url(path.name) else pattern
    with storage.translate_errors(name):
        shards = _expand_pattern(storage, pattern, options.shard_order)
        if not shards:
            raise InputError(f"{name}: no such file or directory. Check the path.")
        return [
            _inherit_ambiguity(match, path, shard)
            for shard in shards
            for match in _iter_path_matches(storage, shard.name, options)
        ]


def _expand_pattern(storage: Storage, pattern: str, shard_order: str | None) -> list[ShardName]:
    if not storage.has_directories or storage.exists(pattern):
        return [ShardName(pattern)]
    paths = [path for path in storage.glob(pattern) if not is_hidden_match(path, pattern)]
    return sort_shards(paths, shard_order)


def _iter_path_matches(storage: Storage, path: str, options: ReadOptions) -> Iterator[PathMatch]:
    if not (storage.has_directories and storage.is_directory(path)):
        if not storage.is_regular_file(path):
            raise InputError(f"{storage.format_name(path)} is not a regular file. Save its contents to one first.")
        yield PathMatch(_make_file(storage, path))
        return
    for marker, format_name in get_directory_markers().items():
        if storage.exists(f"{path}/{marker}"):
            yield PathMatch(_make_file(storage, path), format_name)
            return
    if storage.exists(f"{path}/{STATE_FILE}") and storage.exists(f"{path}/{INFO_FILE}"):
        names = list_saved_shards(_make_file(storage, f"{path}/{STATE_FILE}"))
        yield from (PathMatch(_make_file(storage, f"{path}/{name}")) for name in names)
        return
    yield from _iter_directory_matches(storage, path, options)


def _iter_directory_matches(storage: Storage, directory: str, options: ReadOptions) -> Iterator[PathMatch]:
    """Yield the data files at any depth of `directory`. A subdirectory with a format's marker file is one shard."""
    root = directory.rstrip("/") + "/"
    file_names = [path.removeprefix(root) for path in storage.find_files(directory)]
    markers = get_directory_markers()
    directory_formats = {
        os.path.dirname(name): markers[os.path.basename(name)]
        for name in file_names
        if os.path.basename(name) in markers
    }

    def read_prefix(name: str) -> bytes:
        return b"" if name in directory_formats else _make_file(storage, root + name).read_prefix(PREFIX_BYTES)

    candidates = [name for name in [*file_names, *directory_formats] if not _is_inside(name, directory_formats)]
    names = select_data_files(candidates, options.requested_format, read_prefix)
    directory_name = storage.format_name(directory)
    remedy = f"Name the files to read, or give a pattern such as '{glob.escape(directory_name.rstrip('/'))}/"
    check_single_template(names, directory_name, lambda pattern: f"{remedy}{pattern}'.")
    for shard in sort_shards(names, options.shard_order):
        match = PathMatch(_make_file(storage, root + shard.name), directory_formats.get(shard.name))
        yield _inherit_ambiguity(match, shard)


def _is_inside(name: str, directories: Collection[str]) -> bool:
    return any(name[: slash.start()] in directories for slash in re.finditer("/", name))


def _make_file(storage: Storage, path: str) -> InputFile:
    name = storage.format_name(path)
    _, compression = split_compression_suffix(name)
    return InputFile(name, path, _UNUSED_SCRATCH, storage, compression=compression)


def _inherit_ambiguity(match: PathMatch, *shards: ShardName) -> PathMatch:
    if not any(shard.is_order_ambiguous for shard in shards):
        return match
    return match._replace(file=replace(match.file, is_order_ambiguous=True))
