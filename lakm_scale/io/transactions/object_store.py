"""The output transaction for object storage, which cannot rename."""

import json
import logging
import re
import shlex
import uuid
from collections.abc import Iterable
from contextlib import suppress

from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.interrupts import defer_interrupts
from lakm_scale.io.locations import (
    MAX_CONCURRENT_REQUESTS,
    copy_file,
    copy_files,
    list_file_sizes,
    list_names,
    write_atomically,
)
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.storage.object_store import ObjectPath
from lakm_scale.io.transactions.base import JOB_PREFIX, JOB_TAG_LENGTH, LOCK_NAME, OutputTransaction
from lakm_scale.io.transactions.object_lease import ObjectLease
from lakm_scale.io.transactions.publication import JOURNAL_PREFIX, Publication, list_journals, read_journal

_PENDING_PREFIX = "pending-"
_DELETE_INTENT_PREFIX = "deleting-"
_PRIVATE_DIRECTORY_NAME = re.compile("[0-9a-f]{32}")
_logger = logging.getLogger("lakm_scale")


class ObjectOutputTransaction(OutputTransaction[ObjectPath]):
    """A transaction on object storage, which commits a directory through a journal (see `publication.py`).

    A writer may stall past its lease before any request, so checking the lease is not enough. Requests are fenced:

    - Every write to the target is a copy from a private object, which the next holder of the lease deletes first.
    - Before it deletes keys that a successor could use again, a writer lists them in an intent object, and then renews
      its lease. So every successor sees the intent, and does not depend on those keys.
    """

    def acquire(self) -> bool:
        self._lease = ObjectLease(self.lock_path)
        return self._lease.acquire()

    def release(self) -> None:
        self._lease.release()

    def delete(self, locations: list[ObjectPath]) -> bool:
        all_sizes = map_in_threads(list_file_sizes, locations, MAX_CONCURRENT_REQUESTS)
        listings = list(zip(locations, all_sizes, strict=True))
        for root, sizes in listings:
            if self._is_private(root):  # an empty object there may mark an unfinished upload
                self._abort_uploads([root / name for name, size in sizes.items() if not size])
        keys = [key for root, sizes in listings for key in (root.key, *((root / name).key for name in sizes))]
        return self._delete_keys(keys, [location.key for location in locations if not self._is_private(location)])

    def _abort_uploads(self, locations: list[ObjectPath]) -> None:
        """This needs permissions that writing does not, so a failure is only a warning."""
        for location in locations:
            try:
                location.storage.abort_uploads(location)
            except AccessError as error:
                _logger.warning(
                    "Unfinished multipart uploads may remain, and are billed until they are aborted: %s", error
                )
                return

    def _is_private(self, location: ObjectPath) -> bool:
        return location.parent.key == self.staging_directory.key and not location.name.startswith(JOB_PREFIX)

    def _delete_keys(self, keys: list[str], reusable_keys: list[str]) -> bool:
        """Delete `keys`, which were listed before this call. Returns False if another writer has taken over.

        `reusable_keys` go into the intent object: the keys or prefixes that a successor could write again.
        """
        if not keys:
            return True
        intent = self.staging_directory / (_DELETE_INTENT_PREFIX + uuid.uuid4().hex)
        root = self.target.parent
        try:
            if reusable_keys:
                write_atomically(intent, json.dumps(reusable_keys).encode())
            is_held = self._lease.renew()
            if is_held:
                root.storage.delete_objects(root, [key.removeprefix(f"{root.key}/") for key in keys])
        finally:
            if reusable_keys:
                root.storage.delete_objects(self.staging_directory, [intent.name])
        return is_held

    def _list_staged_names(self, prefix: str) -> list[str]:
        return [name for name in list_names(self.staging_directory) if name.startswith(prefix)]

    def _read_unsafe_keys(self) -> set[str]:
        """Return the keys and prefixes that a stalled predecessor may still delete."""
        keys: set[str] = set()
        for name in self._list_staged_names(_DELETE_INTENT_PREFIX):
            with suppress(FileNotFoundError):
                keys.update(json.loads((self.staging_directory / name).read_bytes()))
        return keys

    def _get_job_name(self, fingerprint: str) -> str:
        unsafe_keys = self._read_unsafe_keys()
        name = super()._get_job_name(fingerprint)
        while any(name[-JOB_TAG_LENGTH:] in key for key in unsafe_keys):
            name = super()._get_job_name(name)
        return name

    def forget_stalled_writers(self) -> None:
        self._abort_uploads([self.staging_directory, self.target])
        self._delete_private(self._list_staged_names(_DELETE_INTENT_PREFIX))
        self.recover()

    def _delete_private(self, names: Iterable[str]) -> None:
        if not self.delete([self.staging_directory / name for name in names]):
            raise self._make_takeover_error()

    def clean_staging_directory(self) -> None:
        names = list_names(self.staging_directory) - {LOCK_NAME}
        for journal_name in [name for name in names if name.startswith(JOURNAL_PREFIX)]:
            with suppress(FileNotFoundError):
                names.discard(read_journal(self.staging_directory / journal_name).directory.partition("/")[0])
        kept_prefixes = (JOB_PREFIX, _DELETE_INTENT_PREFIX, JOURNAL_PREFIX)
        self.delete([self.staging_directory / name for name in names if not name.startswith(kept_prefixes)])

    def recover(self) -> None:
        # After this deletion, no predecessor can commit a journal.
        self._delete_private(self._list_staged_names(_PENDING_PREFIX))
        if any(map(_PRIVATE_DIRECTORY_NAME.fullmatch, list_names(self.staging_directory))):
            self._abort_uploads([self.target])  # nor complete a multipart copy
        journal_names = list_journals(self.staging_directory)
        if journal_names:
            publication = read_journal(self.staging_directory / journal_names[-1])
            if set(publication.new_names) <= list_file_sizes(self.staging_directory / publication.directory).keys():
                self._copy_to_target(publication, self._create_pending(publication), journal_names)
            else:
                self._delete_private(journal_names)

    def commit(self, staged: ObjectPath) -> None:
        names = list(list_file_sizes(staged))
        if not names:  # it is a single object
            self.commit_file(staged, self.target)
            return
        directory = self.staging_directory / staged.key.removeprefix(f"{self.staging_directory.key}/").partition("/")[0]
        if not self._is_private(directory):  # a stalled run of the same job could still change it
            directory = self.create_private_directory()
            copy_files(staged, directory, names)
            staged = directory
        publication = Publication(
            directory=staged.key.removeprefix(f"{self.staging_directory.key}/"),
            new_names=names,
            old_names=list(list_file_sizes(self.target)),
        )
        pending = self._create_pending(publication)
        journal_names = list_journals(self.staging_directory)
        # A longer name sorts later. Earlier journals remain only while a stalled writer's intent does.
        journal_names.append(f"{max(journal_names, default=JOURNAL_PREFIX)}-{uuid.uuid4().hex[:12]}")
        self.commit_file(pending, self.staging_directory / journal_names[-1])
        self._copy_to_target(publication, pending, journal_names)

    def commit_file(self, staged: ObjectPath, target: ObjectPath) -> None:
        self.check_lease()
        with defer_interrupts():
            copy_file(staged, target)
            self.is_committed = True

    def _create_pending(self, publication: Publication) -> ObjectPath:
        """Write the private object that is copied to the journal, and over the old metadata to invalidate it."""
        pending = self.staging_directory / (_PENDING_PREFIX + uuid.uuid4().hex)
        write_atomically(pending, json.dumps(publication.to_json()).encode())
        self.check_lease()
        return pending

    def _copy_to_target(self, publication: Publication, pending: ObjectPath, journal_names: list[str]) -> None:
        """JSON files are invalidated first and written last, so that other tools never read a mix of two versions."""
        source = self.staging_directory / publication.directory
        names = publication.new_names
        unsafe_keys = self._read_unsafe_keys()
        for metadata_names in _group_metadata_by_depth(publication.old_names):
            for name in metadata_names & set(names):
                copy_file(pending, self.target / name)
        obsolete_names = (set(publication.old_names) - set(names)) & list_file_sizes(self.target).keys()
        obsolete_keys = [(self.target / name).key for name in obsolete_names]
        if not self._delete_keys(obsolete_keys, obsolete_keys):
            raise self._make_takeover_error()
        copy_files(source, self.target, [name for name in names if not name.endswith(".json")])
        for metadata_names in reversed(_group_metadata_by_depth(names)):
            copy_files(source, self.target, metadata_names)
        if unsafe_keys.isdisjoint((self.target / name).key for name in names):
            for journal_name in journal_names:
                self._delete_private([journal_name])
        else:
            _logger.warning(
                "An earlier writer of %s stopped while it was deleting objects, so readers use the copy in %s. "
                "Once that process has exited, run `lakm discard %s`.",
                self.target,
                self.staging_directory,
                shlex.quote(str(self.target)),
            )


def _group_metadata_by_depth(names: list[str]) -> list[set[str]]:
    """Return the names of the JSON files, grouped by directory depth from the top."""
    depths = {name: name.count("/") for name in names if name.endswith(".json")}
    return [{name for name in depths if depths[name] == depth} for depth in sorted(set(depths.values()))]
