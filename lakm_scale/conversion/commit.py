"""Publish the segments of a conversion as a store, and delete what an interrupted conversion left.

Where the storage supports renaming, segments are written to a work directory and renamed. On object storage they are
written in place, under names that no other job uses, and only the manifest makes them part of the store.
"""

import copy
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lakm_scale.errors import StoreError
from lakm_scale.io.atomic_output import check_replaceable
from lakm_scale.io.locations import (
    Location,
    delete_recursively,
    fsync_tree,
    list_names,
    supports_rename,
    write_atomically,
)
from lakm_scale.io.storage.base import compute_digest
from lakm_scale.io.storage.local import delete_temporary_files, fsync_path
from lakm_scale.io.transactions.base import JOB_TAG_LENGTH, OutputTransaction
from lakm_scale.store.chunked_array import ZARR_METADATA_FILE, write_json, write_zarr_group
from lakm_scale.store.manifest import SEGMENTS_DIRECTORY, Manifest, is_store_directory, read_manifest, write_manifest

_TAGGED_SEGMENT_NAME = re.compile(rf"[0-9a-f]{{{JOB_TAG_LENGTH}}}-\d+-\d+(-\d+)?")  # job tag, shard, segment, offset
_MOVES_FILE = "moves.json"
_NEW_STORE_DIRECTORY = "new"


class SegmentDestination(NamedTuple):
    directory: Location
    name_prefix: str


def get_segment_destination(target: Location, work_directory: Location) -> SegmentDestination:
    """Return where a job writes the segments for the store at `target`."""
    if supports_rename(target):
        return SegmentDestination(work_directory, "")
    return SegmentDestination(target / SEGMENTS_DIRECTORY, f"{work_directory.name[-JOB_TAG_LENGTH:]}-")


def move_segments(work_directory: Path, root: Path, manifest: Manifest, existing_count: int = 0) -> Manifest:
    """Rename the segments after the first `existing_count` into the store at `root`, and return its manifest."""
    root.mkdir(exist_ok=True)
    if not existing_count:
        write_zarr_group(root / SEGMENTS_DIRECTORY)
    new_entries = manifest.segments[existing_count:]
    moves = {str(entry.directory_name): index for index, entry in enumerate(new_entries, existing_count)}
    write_json(work_directory / _MOVES_FILE, moves)
    for name, index in moves.items():
        (work_directory / name).rename(root / SEGMENTS_DIRECTORY / str(index))
    moved_entries = [entry._replace(directory_name=None) for entry in new_entries]
    return copy.replace(manifest, segments=manifest.segments[:existing_count] + moved_entries)


def roll_back_moves(transaction: OutputTransaction[Any], work_directory: Location, is_append: bool) -> None:
    """Undo the `move_segments` of a run of the same job that was interrupted before it committed its manifest."""
    if not supports_rename(work_directory):
        return
    root = transaction.target if is_append else work_directory / _NEW_STORE_DIRECTORY
    with suppress(FileNotFoundError, ValueError):
        for name, index in json.loads((work_directory / _MOVES_FILE).read_bytes()).items():
            if not (work_directory / name).exists():
                with suppress(FileNotFoundError):
                    (root / SEGMENTS_DIRECTORY / str(index)).rename(work_directory / name)
    delete_recursively(work_directory / _MOVES_FILE)
    delete_recursively(work_directory / _NEW_STORE_DIRECTORY)


def commit_store(
    transaction: OutputTransaction[Any],
    work_directory: Location,
    manifest: Manifest,
    existing_count: int,
    job_fingerprint: str,
) -> None:
    """Publish `manifest` atomically. Its first `existing_count` segments are already in the store.

    A new store is renamed into place where that is possible. Otherwise the one step is the replacement of the manifest.
    """
    target = transaction.target
    transaction.check_lease()
    if not supports_rename(work_directory):
        write_zarr_group(target / SEGMENTS_DIRECTORY)
    elif existing_count:
        manifest = move_segments(work_directory, target, manifest, existing_count)
        for index in range(existing_count, len(manifest.segments)):
            segment_path = target / SEGMENTS_DIRECTORY / str(index)
            delete_temporary_files(segment_path)
            fsync_tree(segment_path)
        fsync_path(target / SEGMENTS_DIRECTORY)
    else:
        new_store = work_directory / _NEW_STORE_DIRECTORY
        write_manifest(new_store, move_segments(work_directory, new_store, manifest))
        transaction.commit(new_store)
        return
    manifest_directory = transaction.create_private_directory()
    write_manifest(manifest_directory, manifest)
    write_atomically(work_directory / compute_digest(job_fingerprint, manifest))  # the marker for `was_committed`
    transaction.commit_file(manifest_directory / ZARR_METADATA_FILE, target / ZARR_METADATA_FILE)


def was_committed(transaction: OutputTransaction[Any], job_fingerprint: str, manifest: Manifest) -> bool:
    """Return whether this job was interrupted just after it committed `manifest`. An append must not be repeated."""
    marker = compute_digest(job_fingerprint, manifest)
    return any((directory / marker).exists() for directory in transaction.list_resumable_directories())


def check_store_replaceable(target: Location, overwrite: bool) -> None:
    """Raise an `InputError` unless a store may be written to `target`. Uncommitted segments there are no obstacle."""
    if not supports_rename(target) and list_names(target) == {SEGMENTS_DIRECTORY}:
        segment_names = list_names(target / SEGMENTS_DIRECTORY) - {ZARR_METADATA_FILE}
        if all(map(_TAGGED_SEGMENT_NAME.fullmatch, segment_names)):
            return
    check_replaceable(target, "store", is_store_directory, overwrite)


def delete_orphan_segments(transaction: OutputTransaction[Any], keep_prefix: str = "") -> None:
    """Delete the segments that the manifest does not list, except those whose names start with `keep_prefix`."""
    directory = transaction.target / SEGMENTS_DIRECTORY
    names = list_names(directory)
    if not names:
        return
    orphans = set(filter(_TAGGED_SEGMENT_NAME.fullmatch, names))
    if (transaction.target / ZARR_METADATA_FILE).exists():
        manifest = try_read_manifest(transaction.target)
        if manifest is None:
            return
        orphans |= set(filter(str.isdecimal, names))
        orphans -= {entry.directory_name or str(index) for index, entry in enumerate(manifest.segments)}
    elif supports_rename(directory):
        return
    elif orphans and names - orphans == {ZARR_METADATA_FILE}:
        orphans.add(ZARR_METADATA_FILE)
    transaction.delete([directory / name for name in orphans if not (keep_prefix and name.startswith(keep_prefix))])


def try_read_manifest(root: Location) -> Manifest | None:
    """Return the manifest at `root`, or None if there is no valid one."""
    with suppress(StoreError):
        return read_manifest(root)
    return None
