"""A web server's transient errors are retried, and its refusals are reported as what they are."""

import http.server
import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from support.stores import assert_store_contains, convert_to_store, encode_bin

from lakm_scale.io.access_errors import AccessError

POINTS = np.arange(60, dtype=np.uint8).reshape(20, 3)
OPTIONS = {"retry_wait": 0, "headers": {"Authorization": "Bearer SECRET-HEADER"}}


@pytest.fixture
def server():
    """A loopback server of one file. Each request takes the next of the `statuses` of its method."""
    state = SimpleNamespace(statuses=None, headers={})
    body = encode_bin(POINTS)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(next(state.statuses[self.command]))
            for name, value in {"Content-Length": len(body), **state.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{listener.server_port}/points.u8bin?signature=SECRET-QUERY"
        yield state
        listener.shutdown()


@pytest.mark.parametrize("accept_ranges", ["bytes", "none"])
def test_503_is_retried_and_logged_without_credentials(server, tmp_path, caplog, accept_ranges):
    server.statuses = {"HEAD": itertools.repeat(200), "GET": itertools.cycle([503, 503, 200])}
    server.headers = {"Accept-Ranges": accept_ranges}
    assert_store_contains(convert_to_store(server.url, tmp_path, storage_options=OPTIONS), POINTS)
    assert ("503" in caplog.text or accept_ranges == "none") and "SECRET" not in caplog.text


@pytest.mark.parametrize(
    ("status", "message"), [(403, "403.*Forbidden.*permissions"), (503, "503"), (404, "FileNotFoundError")]
)
def test_error_names_the_status(server, tmp_path, status, message):
    server.statuses = dict.fromkeys(["HEAD", "GET"], itertools.repeat(status))
    with pytest.raises(AccessError, match=message) as caught:
        convert_to_store(server.url, tmp_path, storage_options=OPTIONS)
    assert "SECRET" not in str(caught.value) and ("NotFound" in str(caught.value)) == (status == 404)
