"""Report storage and network failures as `AccessError`, with credentials redacted."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, TypeGuard

from lakm_scale.errors import InputError, LakmError

_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp", "azure", "gcsfs", "google")
_DENIED_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_SECRET_OPTION_NAME = re.compile("(?i)key|secret|token|pass|user|auth|credential|connection_string")
_SECRET_FIELD = re.compile(r"(?i)\b(AccountKey|SharedAccessSignature|sig)=[^;&\s'\"]+")  # of Azure


class AccessError(InputError):
    """A file cannot be read or written at the moment. The same job may succeed later."""


def redact_credentials(text: str) -> str:
    """Remove the user, the password and the query string from each URL in `text`."""
    without_user = re.sub(r"://[^/\s]*@", "://", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", without_user)


def is_access_error(error: BaseException) -> bool:
    """Return whether `error` is a failure of the operating system or the network, rather than of decoding."""
    if isinstance(error, PermissionError | ConnectionError | TimeoutError) or getattr(error, "errno", None):
        return True
    return type(error).__module__.startswith(_NETWORK_LIBRARIES)


def make_access_error(name: str, error: Exception, filesystem: Any = None, verb: str = "read") -> AccessError:
    """Return the error "`name` cannot be `verb`", without the secrets among the options of the fsspec `filesystem`."""
    if isinstance(error, FileNotFoundError) and _is_failed_request(error.__cause__):
        error = error.__cause__
    cause = redact_secrets(f"{type(error).__name__}: {error}", getattr(filesystem, "storage_options", {}))
    remedy = "the URL, storage_options and the network"
    if filesystem is None:
        remedy = "the path, its permissions, and free space"
    elif isinstance(error, PermissionError) or getattr(error, "status", None) in _DENIED_STATUSES:
        remedy = "the URL, storage_options and your permissions; some servers also deny a path that does not exist"
    return AccessError(f"{name} cannot be {verb} ({cause}). Check {remedy}.")


def redact_secrets(text: str, options: dict[str, Any]) -> str:
    """Like `redact_credentials`, and also remove the secrets among the storage `options`."""
    for secret in _iter_secrets(options):
        text = text.replace(secret, "...")
    return _SECRET_FIELD.sub(r"\1=...", redact_credentials(text))


def _is_failed_request(cause: BaseException | None) -> TypeGuard[Exception]:
    """fsspec's HTTP driver raises `FileNotFoundError` from any failure, such as a 403 or a refused connection."""
    return type(cause).__module__.startswith("aiohttp") and getattr(cause, "status", None) != HTTPStatus.NOT_FOUND


def _iter_secrets(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _iter_secrets(value)
        elif isinstance(value, str) and _SECRET_OPTION_NAME.search(str(name)):
            yield from value.split()
            yield from (match[0].partition("=")[2] for match in _SECRET_FIELD.finditer(value))


@contextmanager
def translate_remote_errors(
    name: str, filesystem: Any = None, verb: str = "read", passthrough: Any = LakmError
) -> Iterator[None]:
    """Re-raise every exception, except `passthrough` and this package's own, through `make_access_error`.

    Each driver has its own exception types, and their messages may contain a signed URL or a key.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, LakmError | passthrough):
            raise
        raise make_access_error(name, error, filesystem, verb) from None
