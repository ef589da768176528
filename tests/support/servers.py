"""Run a server as a child process on loopback."""

import http.client
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress

_STARTUP_TIMEOUT_SECONDS = 120


@contextmanager
def run_server(make_command, directory, environment, health_path=None):
    """Run `make_command(port)` in `directory`, and yield the port once it answers: with 200, for a `health_path`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with (
        open(directory / "log", "w") as log,
        subprocess.Popen(make_command(port), cwd=directory, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + _STARTUP_TIMEOUT_SECONDS
            while not _is_ready(port, health_path):
                assert server.poll() is None and time.monotonic() < deadline, (directory / "log").read_text()
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def _is_ready(port, health_path):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", health_path or "/")
        return connection.getresponse().status == 200 or health_path is None
    return False
