"""Select the storage class for a path or URL."""

import re
from typing import Any, NamedTuple

from lakm_scale.errors import InputError
from lakm_scale.io.access_errors import AccessError, redact_credentials, redact_secrets
from lakm_scale.io.storage.azure import AzureStorage
from lakm_scale.io.storage.base import Storage
from lakm_scale.io.storage.gcs import GcsStorage
from lakm_scale.io.storage.http import HttpStorage
from lakm_scale.io.storage.local import LOCAL_STORAGE, resolve_local_path
from lakm_scale.io.storage.object_store import ObjectStorage
from lakm_scale.io.storage.remote import FsspecStorage
from lakm_scale.io.storage.s3 import S3Storage

STORAGE_CLASSES: list[type[FsspecStorage]] = [S3Storage, GcsStorage, AzureStorage, HttpStorage]


class StoragePath(NamedTuple):
    """A path or glob pattern, and the storage that it refers to."""

    storage: Storage
    path: str


def is_remote_url(text: str) -> bool:
    """Return whether `text` is a URL other than a file:// URL."""
    return "://" in text and not text.startswith("file://")


def get_storage_class(url: str) -> type[FsspecStorage]:
    """Return the registered class for the protocol of a remote URL, or else the generic read-only one."""
    protocol = url.partition("://")[0]
    return next((registered for registered in STORAGE_CLASSES if protocol in registered.protocols), FsspecStorage)


def list_object_protocols() -> list[str]:
    """Return the canonical protocol of each object store: the URLs that outputs may have."""
    return [registered.protocols[0] for registered in STORAGE_CLASSES if issubclass(registered, ObjectStorage)]


def open_storage(url: str, storage_options: dict[str, Any] | None = None) -> StoragePath:
    """Return the storage of a local path or a URL, and the absolute path within it.

    Parameters
    ----------
    url : str
        A path or a URL, which may be a glob pattern.
    storage_options : dict, optional
        The options of the fsspec driver, or a dict of such options by protocol.
    """
    if not is_remote_url(url):
        return StoragePath(LOCAL_STORAGE, resolve_local_path(url))
    import fsspec

    storage_class = get_storage_class(url)
    name = redact_credentials(url)
    options = storage_options or {}
    if "::" not in url and options and options.keys() <= set(fsspec.available_protocols()):
        protocols = [url.partition("://")[0]]
        if issubclass(storage_class, ObjectStorage):  # its other protocols are aliases of the first
            protocols += storage_class.protocols
        options = next((options[protocol] for protocol in protocols if protocol in options), {})
    try:
        filesystem, path = storage_class.open_filesystem(url, options)
    except InputError:
        raise
    except ImportError as error:
        extra = storage_class.package_extra
        remedy = f"Install its driver with: pip install 'lakm_scale[{extra}]'" if extra else str(error)
        raise InputError(f"{name} cannot be opened. {remedy}") from None
    except Exception as error:
        message = f"{name} cannot be opened ({redact_secrets(str(error), options)}). Check the URL and storage_options."
        raise (InputError if isinstance(error, ValueError) else AccessError)(message) from None
    url_credentials = tuple(re.findall(r"://([^/]+@)", url))
    return StoragePath(storage_class(filesystem, url_credentials=url_credentials), path)
