"""The journal that switches a directory in object storage from its old contents to its new ones atomically.

Objects cannot be renamed. A writer completes the new directory in the staging directory, commits a journal that names
it, copies it to the target, and deletes the journal. While a journal exists, readers read the staged directory.
"""

import json
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lakm_scale.errors import StoreError
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.locations import Location, list_names
from lakm_scale.io.storage.object_store import ObjectPath
from lakm_scale.io.transactions.base import get_staging_directory

JOURNAL_PREFIX = "publishing"


class Publication(NamedTuple):
    """The contents of a journal. The names are those of all files, relative to their directory."""

    directory: str  # the new contents, relative to the staging directory
    new_names: list[str]
    old_names: list[str]

    def to_json(self) -> dict[str, Any]:
        return {"folder": self.directory, "new": self.new_names, "old": self.old_names}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Publication:
        return cls(directory=document["folder"], new_names=document["new"], old_names=document["old"])


@dataclass(frozen=True, repr=False)
class _StagedPath(ObjectPath):
    """A path in a staged directory. Reads fall back to the target, so lazy results survive its deletion."""

    staged_key: str
    target_key: str

    def _get_target(self) -> ObjectPath:
        return ObjectPath(self.storage, self.target_key + self.key.removeprefix(self.staged_key))

    def get_info(self) -> dict[str, Any]:
        """While the staged directory exists, a name that only the target has is left from the old version."""
        info = super().get_info()
        if info or ObjectPath(self.storage, self.staged_key).exists():
            return info
        return self._get_target().get_info()

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        try:
            return super().read_bytes(start, stop)
        except FileNotFoundError:
            return self._get_target().read_bytes(start, stop)


def list_journals(staging_directory: ObjectPath) -> list[str]:
    """Return the names of the journals, oldest first."""
    return sorted(name for name in list_names(staging_directory) if name.startswith(JOURNAL_PREFIX))


def read_journal(journal: ObjectPath) -> Publication:
    return Publication.from_json(json.loads(journal.read_bytes()))


def _open_staged(target: ObjectPath, journal: ObjectPath) -> ObjectPath:
    key = (journal.parent / read_journal(journal).directory).key
    return _StagedPath(target.storage, key, staged_key=key, target_key=target.key)


class _PublishedVersion(NamedTuple):
    journal_name: str | None
    metadata_token: Hashable


def _read_published_version(target: ObjectPath, metadata_name: str) -> _PublishedVersion:
    # A copy to the target starts and ends with a write to the metadata file, and has a journal in between.
    metadata_token = target.storage.get_change_token(target / metadata_name)
    journal_names = []
    with suppress(AccessError):  # a reader's permissions may cover the target only
        journal_names = list_journals(get_staging_directory(target))
    return _PublishedVersion(max(journal_names, default=None), metadata_token)


def read_published[Result](target: Location, metadata_name: str, read: Callable[[Any], Result]) -> Result:
    """Return `read(directory)` for one complete version of `target`, retrying if a writer switches versions meanwhile.

    `metadata_name` is the JSON file at the top of the directory.
    """
    if not isinstance(target, ObjectPath) or not target.storage.has_parent(target):
        return read(target)
    if isinstance(target, _StagedPath):  # it belongs to a version that is already resolved
        return read(target)
    staging_directory = get_staging_directory(target)
    version = _read_published_version(target, metadata_name)
    while True:
        previous_version = version
        journal_name = version.journal_name
        try:
            result = read(target if journal_name is None else _open_staged(target, staging_directory / journal_name))
        except StoreError, FileNotFoundError:
            version = _read_published_version(target, metadata_name)
            if version == previous_version:
                raise
        else:
            version = _read_published_version(target, metadata_name)
            if version == previous_version:
                return result
