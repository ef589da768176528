"""Google Cloud Storage, through gcsfs."""

import json
from collections.abc import Hashable, Iterable
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any

from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.storage.buffering import BLOCK_BYTES
from lakm_scale.io.storage.object_store import MAX_CONCURRENT_DELETES, ObjectPath, ObjectState, ObjectStorage

_OBJECT_ENDPOINT = "b/{}/o/{}"  # of the JSON API; gcsfs quotes the bucket and the key into it


class GcsStorage(ObjectStorage):
    """The version of an object is its generation. gcsfs raises `FileExistsError` for the status 412."""

    protocols = ("gs", "gcs")
    package_extra = "gcs"
    default_options = ObjectStorage.default_options | {"block_size": BLOCK_BYTES}
    unused_version = "1"  # a generation is a timestamp in microseconds

    def get_change_token(self, file: ObjectPath) -> Hashable:
        return file.get_info().get("generation")

    def list_children(self, directory: ObjectPath) -> set[str]:
        """The driver's own listing includes the empty folders of a bucket with a hierarchical namespace."""
        bucket, prefix = self.split_key(f"{directory.key}/")
        keys: list[str] = []
        page: dict[str, Any] = {"nextPageToken": None}
        while "nextPageToken" in page:
            page = self.filesystem.call(
                "GET", "b/{}/o", bucket, prefix=prefix, delimiter="/", pageToken=page["nextPageToken"], json_out=True
            )
            keys += [*page.get("prefixes", []), *(item["name"] for item in page.get("items", []))]
        return {key.removeprefix(prefix).rstrip("/") for key in keys} - {""}

    def head_object(self, file: ObjectPath) -> ObjectState | None:
        with file.translate_write_errors():
            try:
                headers, body = self.filesystem.call("GET", _OBJECT_ENDPOINT, *self.split_key(file.key))
            except FileNotFoundError:
                return None
            resource = json.loads(body)
            age = parsedate_to_datetime(headers["Date"]) - datetime.fromisoformat(resource["updated"])
        return ObjectState(resource["generation"], age.total_seconds(), resource.get("metadata", {}).get("holder"))

    def put_object_if(self, file: ObjectPath, body: bytes, expected_version: str | None, holder: str) -> str | None:
        from gcsfs.core import GenerationMismatchError

        generation = int(expected_version or 0)  # 0 matches only a missing object
        with file.translate_write_errors(), suppress(FileExistsError, GenerationMismatchError):
            resource = self.filesystem.pipe_file(
                file.key, body, metadata={"holder": holder}, if_generation_match=generation
            )
            return str(resource["generation"])
        return None

    def delete_object_if(self, file: ObjectPath, expected_version: str) -> None:
        self._delete_object(file, ifGenerationMatch=expected_version)

    def delete_objects(self, directory: ObjectPath, names: Iterable[str]) -> None:
        list(map_in_threads(self._delete_object, [directory / name for name in names], MAX_CONCURRENT_DELETES))

    def _delete_object(self, file: ObjectPath, **condition: str) -> None:
        with file.translate_write_errors(), suppress(FileNotFoundError, FileExistsError):
            self.filesystem.call("DELETE", _OBJECT_ENDPOINT, *self.split_key(file.key), **condition)
