"""Files on a web server, through fsspec's HTTP driver."""

import logging
import time
from typing import Any

from lakm_scale.io.access_errors import redact_credentials
from lakm_scale.io.storage.remote import FsspecStorage


class HttpStorage(FsspecStorage):
    """A web server, where a URL is always one file."""

    protocols = ("http", "https")
    package_extra = "http"
    has_directories = False

    def open_file(self, path: str, buffer_bytes: int | None = None) -> Any:
        """The driver retries every request but the one that opens a stream from a server without range requests."""
        for attempt in range(self.filesystem.retries):
            try:
                return super().open_file(path, buffer_bytes)
            except Exception as error:
                if getattr(error, "status", None) not in self.filesystem.retry_statuses:
                    raise
            time.sleep(self.filesystem.retry_wait * 2**attempt)
        return super().open_file(path, buffer_bytes)


def _redact_record(record: logging.LogRecord) -> bool:
    """The driver logs each retry with the signed URL, and with an exception whose `repr` has the request's headers."""
    if isinstance(record.args, tuple):
        record.args = tuple(str(value) if isinstance(value, Exception) else value for value in record.args)
    record.msg = redact_credentials(record.getMessage())
    record.args = ()
    record.exc_info = None
    return True


logging.getLogger("fsspec.http").addFilter(_redact_record)
