"""Amazon S3 and compatible servers, through s3fs."""

import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from itertools import batched
from typing import Any

from lakm_scale.io.prefetch import map_in_threads
from lakm_scale.io.storage.buffering import BLOCK_BYTES
from lakm_scale.io.storage.object_store import ObjectPath, ObjectState, ObjectStorage
from lakm_scale.limits import MIB

_MAX_CONNECTIONS = 1024  # they open on demand, so the threads of a job are the limit; botocore's default is 10
_MAX_KEYS_PER_DELETE = 1000  # the limit of a DeleteObjects request
_MAX_PART_COUNT = 10_000  # the limit of a multipart upload
_COPY_PART_BYTES = 256 * MIB  # a longer object is copied in parts
_MAX_CONCURRENT_COPIES = 8
_DELETE_RETRY_SECONDS = (0.1, 0.4, 1.6, 6.4)
_TRANSIENT_CODES = ("InternalError", "SlowDown", "ServiceUnavailable", "RequestTimeout", "OperationAborted")
_FAILED_CONDITION_CODES = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey", "404")


class S3Storage(ObjectStorage):
    """The version of an object is its ETag. The ARN of an access point may take the place of a bucket."""

    protocols = ("s3", "s3a")
    package_extra = "s3"
    default_options = ObjectStorage.default_options | {"default_block_size": BLOCK_BYTES}

    @classmethod
    def open_driver(cls, url: str, options: dict[str, Any]) -> tuple[Any, str]:
        from lakm_scale.io.storage.s3_driver import PrefixAwareS3FileSystem

        config = {"max_pool_connections": _MAX_CONNECTIONS} | (options.get("config_kwargs") or {})
        options = PrefixAwareS3FileSystem._get_kwargs_from_urls(url) | options | {"config_kwargs": config}
        return PrefixAwareS3FileSystem(**options), PrefixAwareS3FileSystem._strip_protocol(url)

    @classmethod
    def url_has_credentials(cls, url: str) -> bool:
        return "://arn:" not in url and super().url_has_credentials(url)

    def split_key(self, key: str) -> tuple[str, str]:
        """The ARN of an access point contains a slash."""
        bucket = self.filesystem.split_path(key.rstrip("/"))[0]
        return bucket, key.removeprefix(bucket).removeprefix("/")

    def list_children(self, directory: ObjectPath) -> set[str]:
        """For a missing prefix, the driver's own listing goes on to read all of its parent."""
        bucket, prefix = self.split_key(f"{directory.key}/")
        keys: list[str] = []
        for page in self._iter_pages("list_objects_v2", ["ContinuationToken"], bucket, prefix, Delimiter="/"):
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
            keys += [entry["Key"] for entry in page.get("Contents", [])]
        return {key.removeprefix(prefix).rstrip("/") for key in keys} - {""}

    def get_change_token(self, file: ObjectPath) -> Hashable:
        info = file.get_info()
        return info.get("ETag"), info.get("LastModified")

    def write_atomically(self, file: ObjectPath, buffers: tuple[Any, ...], durable: bool) -> None:
        with file.translate_write_errors():
            self._send_request("put_object", file, Body=b"".join(buffers))

    def head_object(self, file: ObjectPath) -> ObjectState | None:
        with file.translate_write_errors():
            response = self._send_conditional_request("head_object", file)
            if response is None:
                return None
            server_time = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"])
        metadata = {name.lower(): value for name, value in response["Metadata"].items()}
        age_seconds = (server_time - response["LastModified"]).total_seconds()
        return ObjectState(version=response["ETag"], age_seconds=age_seconds, holder=metadata.get("holder"))

    def put_object_if(self, file: ObjectPath, body: bytes, expected_version: str | None, holder: str) -> str | None:
        condition = {"IfNoneMatch": "*"} if expected_version is None else {"IfMatch": expected_version}
        with file.translate_write_errors():
            response = self._send_conditional_request(
                "put_object", file, Body=body, Metadata={"holder": holder}, **condition
            )
        return None if response is None else response.get("ETag", "")

    def delete_object_if(self, file: ObjectPath, expected_version: str) -> None:
        with file.translate_write_errors():
            self._send_conditional_request("delete_object", file, IfMatch=expected_version)

    def delete_objects(self, directory: ObjectPath, names: Iterable[str]) -> None:
        bucket, prefix = self.split_key(f"{directory.key}/")
        with directory.translate_write_errors():
            for batch in batched(names, _MAX_KEYS_PER_DELETE, strict=False):
                self._delete_batch(bucket, [prefix + name for name in batch])

    def _delete_batch(self, bucket: str, keys: list[str]) -> None:
        """The errors of single keys arrive with the status 200, so the driver does not retry them."""
        for delay in (*_DELETE_RETRY_SECONDS, None):
            request = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
            errors = self.filesystem.call_s3("delete_objects", Bucket=bucket, Delete=request).get("Errors")
            if not errors:
                return
            error = next((error for error in errors if error.get("Code") not in _TRANSIENT_CODES), errors[0])
            if delay is None or error.get("Code") not in _TRANSIENT_CODES:
                raise OSError(f"{error.get('Key')} was not deleted: {error.get('Code')}, {error.get('Message')}")
            keys = [error["Key"] for error in errors]
            time.sleep(delay)

    def copy_file(self, source: ObjectPath, target: ObjectPath) -> None:
        """The driver's own multipart copy fails through an access point, and above 500 GiB."""
        bucket, key = self.split_key(source.key)
        copy_source = {"Bucket": bucket, "Key": key}
        with target.translate_write_errors():
            size = self._send_request("head_object", source)["ContentLength"]
            if size <= _COPY_PART_BYTES:
                self._send_request("copy_object", target, CopySource=copy_source)
            else:
                self._copy_in_parts(copy_source, target, size)

    def _copy_in_parts(self, copy_source: dict[str, str], target: ObjectPath, size: int) -> None:
        part_bytes = max(_COPY_PART_BYTES, -(-size // _MAX_PART_COUNT))
        upload_id = self._send_request("create_multipart_upload", target)["UploadId"]

        def copy_part(start: int) -> dict[str, Any]:
            part = {"PartNumber": start // part_bytes + 1}
            source_range = f"bytes={start}-{min(start + part_bytes, size) - 1}"
            response = self._send_request(
                "upload_part_copy",
                target,
                UploadId=upload_id,
                CopySource=copy_source,
                CopySourceRange=source_range,
                **part,
            )
            return part | {"ETag": response["CopyPartResult"]["ETag"]}

        try:
            parts = list(map_in_threads(copy_part, range(0, size, part_bytes), _MAX_CONCURRENT_COPIES))
            self._send_request(
                "complete_multipart_upload", target, UploadId=upload_id, MultipartUpload={"Parts": parts}
            )
        except BaseException:
            with suppress(OSError):  # the first failure is the one to report
                self._send_request("abort_multipart_upload", target, UploadId=upload_id)
            raise

    def abort_uploads(self, location: ObjectPath) -> None:
        bucket, key = self.split_key(location.key)
        with location.translate_write_errors():
            for page in self._iter_pages("list_multipart_uploads", ["KeyMarker", "UploadIdMarker"], bucket, key):
                for upload in page.get("Uploads", []):
                    if f"{upload['Key']}/".startswith(f"{key}/"):
                        with suppress(FileNotFoundError):
                            self.filesystem.call_s3(
                                "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                            )

    def _iter_pages(
        self, method: str, marker_names: list[str], bucket: str, prefix: str, **parameters: Any
    ) -> Iterator[dict[str, Any]]:
        """Yield the pages of a listing. `marker_names` are the parameters that select the next page."""
        while True:
            page = self.filesystem.call_s3(method, Bucket=bucket, Prefix=prefix, **parameters)
            yield page
            if not page.get("IsTruncated"):
                return
            parameters |= {name: page[f"Next{name}"] for name in marker_names}

    def _send_request(self, method: str, file: ObjectPath, **parameters: Any) -> Any:
        """Call the S3 API, with the retries of s3fs and botocore."""
        bucket, key = self.split_key(file.key)
        return self.filesystem.call_s3(method, Bucket=bucket, Key=key, **parameters)

    def _send_conditional_request(self, method: str, file: ObjectPath, **parameters: Any) -> Any:
        """Return the response, or None if the object is missing or the condition failed."""
        try:
            return self._send_request(method, file, **parameters)
        except OSError as error:
            code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if code in _FAILED_CONDITION_CODES or (method == "head_object" and isinstance(error, FileNotFoundError)):
                return None
            raise
