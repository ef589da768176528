"""A lease in object storage: an object that conditional writes create and renew."""

import threading
import time
import uuid
from contextlib import suppress

from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.storage.object_store import ObjectPath
from lakm_scale.io.transactions.lease import Lease, get_poll_seconds, is_expired, log_wait


class ObjectLease(Lease):
    """A lease held in the object at `path`. Each renewal gives the object a new version."""

    def __init__(self, path: ObjectPath) -> None:
        super().__init__()
        self._path = path
        self._storage = path.storage
        self._holder = uuid.uuid4().hex
        self._version = ""
        self._renewal_lock = threading.Lock()

    def acquire(self) -> bool:
        observed_version = None
        while not self._write(expected_version=None):
            state = self._storage.head_object(self._path)
            if state is not None and observed_version not in (None, state.version):
                return False
            if state is not None and is_expired(state.age_seconds) and self._write(state.version):
                break
            if observed_version is None:
                log_wait(self._path)
            observed_version = "" if state is None else state.version
            time.sleep(get_poll_seconds())
        self._check_conditional_writes()
        self._renewal_thread.start()
        return True

    def renew(self) -> bool:
        with self._renewal_lock:
            return self._write(self._version)

    def release(self) -> None:
        self._released.set()
        self._renewal_thread.join()
        with suppress(AccessError):  # the lease then expires
            if self.renew():
                self._delete()

    def _check_conditional_writes(self) -> None:
        """The object exists by now, so a write must fail on the condition that it does not, or has another version."""
        wrong_versions = (None, self._storage.unused_version)
        if any(
            self._storage.put_object_if(self._path, b"", wrong, self._holder) is not None for wrong in wrong_versions
        ):
            self._storage.delete_objects(self._path.parent, [self._path.name])
            raise AccessError(
                f"The server of {self._path.parent.parent} ignores conditional writes, so two writers could "
                "corrupt an output. Upgrade it, or write to a local path and upload that."
            )

    def _delete(self) -> None:
        """The condition protects a successor's lease from a delayed request, on servers that evaluate it."""
        try:
            self._storage.delete_object_if(self._path, self._version)
        except AccessError:  # some servers reject conditional deletes
            if self.renew():
                self._storage.delete_objects(self._path.parent, [self._path.name])

    def _write(self, expected_version: str | None) -> bool:
        """Write a new version if the object has `expected_version`, or for None if it does not exist."""
        if expected_version is not None and self._storage.head_object(self._path) is None:
            return False  # on some servers a missing object matches every version
        version = self._storage.put_object_if(self._path, uuid.uuid4().hex.encode(), expected_version, self._holder)
        if version is None:  # the condition also fails on the retry of a write whose response was lost
            state = self._storage.head_object(self._path)
            if state is None or state.holder != self._holder:
                return False
            version = state.version
        self._version = version
        return True
