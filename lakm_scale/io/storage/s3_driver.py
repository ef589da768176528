"""s3fs, adapted to policies that allow listing only under a prefix. Importing this module imports s3fs."""

from contextlib import suppress
from typing import Any

from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem


class PrefixAwareS3FileSystem(S3FileSystem):
    """Tells a missing key from a denied one."""

    async def _call_s3(self, method: str, *defaults: Any, **parameters: Any) -> Any:
        """S3 answers 403 for a missing key unless the caller may list the whole bucket."""
        try:
            return await super()._call_s3(method, *defaults, **parameters)
        except PermissionError:
            if method in ("head_object", "get_object") and await self._is_unlisted(parameters):
                raise FileNotFoundError(f"{parameters['Bucket']}/{parameters['Key']}") from None
            raise

    call_s3 = sync_wrapper(_call_s3)

    async def _is_unlisted(self, parameters: dict[str, Any]) -> bool:
        """Return whether a listing shows that the requested key is missing. A key is the first with its own prefix."""
        key = parameters["Key"]
        with suppress(PermissionError):
            listing = await self._call_s3("list_objects_v2", Bucket=parameters["Bucket"], Prefix=key, MaxKeys=1)
            return key not in [entry["Key"] for entry in listing.get("Contents", [])]
        return False
