"""Keep one broken TLS connection of a Dask process from closing its other connections.

When TLS fails to write, CPython leaves the error in OpenSSL's queue, which belongs to the thread (CPython gh-148594).
The next read that would block, on any connection of that event loop, then raises the same `ConnectionResetError`, and
Tornado closes that connection without a message. This module is also a Dask preload, for schedulers and workers.
"""

import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any


@cache
def isolate_tls_errors() -> None:
    """Make every TLS socket of this process clear OpenSSL's error queue after a failed system call."""
    for name in ("do_handshake", "read", "send"):  # a read writes too, when it answers a broken stream with an alert
        setattr(ssl.SSLSocket, name, _clear_errors_after(getattr(ssl.SSLSocket, name)))


def dask_setup(_server: Any) -> None:
    """The hook that Dask calls in a preload module."""
    isolate_tls_errors()


def _clear_errors_after(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call_and_clear_errors(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except OSError as error:
            if not isinstance(error, ssl.SSLError):  # raising an SSLError has cleared the queue
                _clear_error_queue()
            raise

    return call_and_clear_errors


def _clear_error_queue() -> None:
    """`ssl` has no function for this, but it clears the queue when it rejects a cipher list."""
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no-such-cipher")
