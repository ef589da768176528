"""Azure Blob Storage, through adlfs and the Azure SDK client that it holds."""

import atexit
import re
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import AccessError
from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.storage.buffering import BLOCK_BYTES
from lakm_scale.io.storage.object_store import MAX_CONCURRENT_DELETES, ObjectPath, ObjectState, ObjectStorage

_FAILED_CONDITION_CODES = ("ConditionNotMet", "BlobAlreadyExists", "BlobNotFound")
_COPY_POLL_SECONDS = 0.2
_CONTAINER_IN_AUTHORITY = re.compile(r"(?<=://)[a-z0-9$-]+@(?=\w+\.(dfs|blob)\.)")  # abfss://CONTAINER@ACCOUNT.dfs...


class AzureStorage(ObjectStorage):
    """The version of a blob is its ETag."""

    protocols = ("az", "abfs", "abfss")
    package_extra = "azure"
    default_options = ObjectStorage.default_options | {"blocksize": BLOCK_BYTES}
    unused_version = '"0x1"'

    @classmethod
    def url_has_credentials(cls, url: str) -> bool:
        return super().url_has_credentials(_CONTAINER_IN_AUTHORITY.sub("", url)) or bool(re.search("[?&]sig=", url))

    @classmethod
    def open_driver(cls, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        filesystem, path = super().open_driver(url, options)
        _finalize_before_event_loop(filesystem)
        return filesystem, path

    def check_output_location(self, location: ObjectPath, kind: str) -> ObjectPath:
        """Transactions rely on a prefix disappearing with its last object, which a real directory does not."""
        super().check_output_location(location, kind)
        information = {}
        with suppress(AccessError), location.translate_write_errors():  # the first write reports any denial
            information = self._run(self._get_blob(location).get_account_information)
        if information.get("is_hns_enabled"):
            raise InputError(
                f"The {kind} cannot be written to {location}: its account has a hierarchical namespace (Data Lake "
                "Storage). Write to an account without one, or to a local path and upload that."
            )
        return location

    def get_change_token(self, file: ObjectPath) -> Hashable:
        return file.get_info().get("etag")

    def list_children(self, directory: ObjectPath) -> set[str]:
        return {name.rstrip("/") for name in self._list_blobs(directory, is_recursive=False)} - {""}

    def list_file_sizes(self, directory: ObjectPath) -> dict[str, int]:
        with self.translate_errors(str(directory)):
            return {name: blob.size for name, blob in self._list_blobs(directory, is_recursive=True).items()}

    def write_atomically(self, file: ObjectPath, buffers: tuple[Any, ...], durable: bool) -> None:
        with file.translate_write_errors():
            self._run(self._get_blob(file).upload_blob, b"".join(buffers), overwrite=True)

    def copy_file(self, source: ObjectPath, target: ObjectPath) -> None:
        """The service may finish a copy in the background, and the driver's own copy does not wait for that."""
        blob = self._get_blob(target)
        with target.translate_write_errors():
            status = self._run(blob.start_copy_from_url, self._get_blob(source).url)["copy_status"]
            while status == "pending":
                time.sleep(_COPY_POLL_SECONDS)
                status = self._run(blob.get_blob_properties).copy.status
            if status != "success":
                raise OSError(f"the copy of {source} has the status {status!r}")

    def head_object(self, file: ObjectPath) -> ObjectState | None:
        responses: list[Any] = []
        with _ignore_failed_condition(file):
            properties = self._run(self._get_blob(file).get_blob_properties, raw_response_hook=responses.append)
            age = parsedate_to_datetime(responses[-1].http_response.headers["Date"]) - properties.last_modified
            return ObjectState(properties.etag, age.total_seconds(), properties.metadata.get("holder"))
        return None

    def put_object_if(self, file: ObjectPath, body: bytes, expected_version: str | None, holder: str) -> str | None:
        upload = self._get_blob(file).upload_blob
        with _ignore_failed_condition(file):
            condition = _make_condition(expected_version)
            return str(self._run(upload, body, metadata={"holder": holder}, overwrite=True, **condition)["etag"])
        return None

    def delete_object_if(self, file: ObjectPath, expected_version: str) -> None:
        self._delete_blob(file, **_make_condition(expected_version))

    def delete_objects(self, directory: ObjectPath, names: Iterable[str]) -> None:
        list(map_in_threads(self._delete_blob, [directory / name for name in names], MAX_CONCURRENT_DELETES))

    def _delete_blob(self, file: ObjectPath, **condition: Any) -> None:
        with _ignore_failed_condition(file):
            self._run(self._get_blob(file).delete_blob, **condition)

    def _list_blobs(self, directory: ObjectPath, is_recursive: bool) -> dict[str, Any]:
        """Return the entries by relative name. The driver's own listing also reads every sibling with this prefix."""
        container_name, prefix = self.split_key(f"{directory.key}/")
        container = self.filesystem.service_client.get_container_client(container_name)

        async def collect_blobs() -> dict[str, Any]:
            list_blobs = container.list_blobs if is_recursive else container.walk_blobs
            blobs: AsyncIterator[Any] = list_blobs(name_starts_with=prefix or None)
            return {blob.name.removeprefix(prefix): blob async for blob in blobs}

        return dict(self._run(collect_blobs))

    def _get_blob(self, file: ObjectPath) -> Any:
        return self.filesystem.service_client.get_blob_client(*self.split_key(file.key))

    def _run(self, request: Callable[..., Awaitable[Any]], *arguments: Any, **options: Any) -> Any:
        """Run a coroutine function of the SDK on the event loop of the driver."""
        from fsspec.asyn import sync

        return sync(self.filesystem.loop, request, *arguments, **options)


@cache
def _finalize_before_event_loop(filesystem: Any) -> None:
    """adlfs closes its client at exit on fsspec's event loop, and prints a traceback if that has already stopped."""
    for reference in weakref.getweakrefs(filesystem):
        if isinstance(finalizer := getattr(reference, "__callback__", None), weakref.finalize):
            atexit.register(finalizer)  # the last one registered runs first


def _make_condition(expected_version: str | None) -> dict[str, Any]:
    from azure.core import MatchConditions

    if expected_version is None:
        return {"match_condition": MatchConditions.IfMissing}
    return {"match_condition": MatchConditions.IfNotModified, "etag": expected_version}


@contextmanager
def _ignore_failed_condition(file: ObjectPath) -> Iterator[None]:
    """Leave the block if the blob is missing or a condition failed. Report any other error as a failed write."""
    from azure.core.exceptions import HttpResponseError

    with file.translate_write_errors():
        try:
            yield
        except HttpResponseError as error:
            if getattr(error, "error_code", None) not in _FAILED_CONDITION_CODES:
                raise
