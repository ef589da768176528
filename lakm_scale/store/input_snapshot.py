"""File versions and checksums, which detect an input that changed during a job or before it is resumed."""

from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c

from lakm_scale.errors import InputError
from lakm_scale.formats.discovery.paths import PathMatch
from lakm_scale.formats.labels.column import MetadataColumn
from lakm_scale.io.input_file import InputFile
from lakm_scale.io.locations import MAX_CONCURRENT_REQUESTS, Location, get_storage
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.scratch import ScratchSpace
from lakm_scale.io.storage.base import FileVersion, compute_digest
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE
from lakm_scale.store.reader import Store

_FAST_VERSION_SECONDS = 0.0005  # for one file; a slower mean shows a network file system or a cold disk
_VERSION_GRACE_SECONDS = 0.05
_CHECKSUM_BLOCK_VALUES = 2**19  # a few megabytes of a column at a time


class FileIdentity(NamedTuple):
    """What identifies a file and its content, whichever path refers to it."""

    name: str
    digest: str | None  # of the resolved path and the version; None if the storage reports only a size


@dataclass(frozen=True)
class InputSnapshot:
    """The files of an input, and their versions before it was opened."""

    files: list[PathMatch]
    versions: list[FileVersion]
    column_selectors: list[str | None]  # what follows the # in the names of label files

    @property
    def fingerprint(self) -> str | None:
        """A digest of the input, or None if there are no files or one could change without its version changing."""
        if not self.files or not all(version.is_strong for version in self.versions):
            return None
        return compute_digest([(file.name, file.path) for file, _ in self.files], self.versions, self.column_selectors)

    @property
    def file_identities(self) -> list[FileIdentity]:
        """One for each file. Equal digests mean the same file with the same content."""
        identities = []
        for (file, _), version in zip(self.files, self.versions, strict=True):
            resolved_name = file.storage.format_name(file.storage.resolve_links(file.path))
            digest = None if version.is_size_only else compute_digest(resolved_name, version.content_digest)
            identities.append(FileIdentity(file.name, digest))
        return identities

    def get_locations(self) -> list[Location]:
        """Return the locations that show whether a worker can read the input.

        Where each check is a slow request, the first file represents all.
        """
        locations = [location for file, _ in self.files if (location := file.location) is not None]
        fast_locations = [location for location in locations if not get_storage(location).has_high_latency]
        slow_locations = [location for location in locations if get_storage(location).has_high_latency]
        return fast_locations + slow_locations[:1]

    def check_unchanged(self) -> None:
        """Raise `InputError` if a file has a different version now."""
        for (file, _), expected, actual in zip(self.files, self.versions, _read_versions(self.files), strict=True):
            if actual != expected:
                raise InputError(f"{file.name} changed while it was being read. Run this again once it is finished.")


def snapshot_files(matches: Sequence[PathMatch], column_selectors: Sequence[str | None] = ()) -> InputSnapshot:
    """Read the versions of files and Zarr directories that are already listed."""
    return InputSnapshot(list(matches), _read_versions(matches), list(column_selectors))


def snapshot_store(store: Store) -> InputSnapshot:
    """Read the version of the manifest, which every change to a store replaces."""
    manifest = store.location / ZARR_METADATA_FILE
    storage = get_storage(manifest)
    return snapshot_files([PathMatch(InputFile(str(manifest), storage.get_path(manifest), ScratchSpace(), storage))])


def _read_versions(files: Sequence[PathMatch]) -> list[FileVersion]:
    """Use threads once a read has had to wait. Before that, they would only contend for the interpreter."""

    def read_version(match: PathMatch) -> FileVersion:
        return match.file.read_version(match.is_directory)

    versions: list[FileVersion] = []
    start_time = perf_counter()
    for match in files:
        is_slow = perf_counter() - start_time > _VERSION_GRACE_SECONDS + len(versions) * _FAST_VERSION_SECONDS
        if is_slow or match.file.storage.has_high_latency:
            break
        versions.append(read_version(match))
    return [*versions, *map_in_threads(read_version, files[len(versions) :], MAX_CONCURRENT_REQUESTS)]


def compute_column_checksum(column: MetadataColumn) -> str:
    """Read every value of `column` and return their digest, for labels or weights that have no file version."""
    checksums: list[Any] = []
    for start in range(0, len(column), _CHECKSUM_BLOCK_VALUES):
        stop = min(start + _CHECKSUM_BLOCK_VALUES, len(column))
        values = column.read(start, stop) if getattr(column.array, "values", None) is None else None
        if values is None or values.dtype.kind not in "biuf":
            distinct_values, values, _ = column.read_encoded(start, stop)
            checksums.append(compute_digest(distinct_values.tolist()))
        checksums.append((values.dtype.str, crc32c(np.ascontiguousarray(values).view(np.uint8).data)))
    return compute_digest(checksums)
