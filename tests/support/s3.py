"""A real S3 server on loopback, and a proxy for it that records requests and injects faults."""

import http.client
import os
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support.servers import run_server

KEY = "dummy-key"
SECRET = "dummy-secret-0123456789"
# If a test omits storage options, botocore still queries no metadata service, reads no profile and stays on loopback.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "unknown-key",
    "AWS_SECRET_ACCESS_KEY": "unknown-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def make_storage_options(port):
    return {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}


def run_minio(program, directory):
    """Return a context manager that runs the MinIO executable `program` in `directory`, and yields its port."""
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(directory), "MINIO_CI_CD": "on"}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")

    def make_command(port):
        return [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", str(directory / "data")]

    return run_server(make_command, directory, settings | {"PATH": os.defpath}, "/minio/health/cluster")


class Response(NamedTuple):
    status: int
    headers: list
    body: bytes


class FaultInjectingProxy(ThreadingHTTPServer):
    """`fault(method, path)` returns None to forward a request, or the fault to inject:

    - an HTTP status: respond with it, without forwarding the request
    - "short": send half of the response body, then close the connection
    - "lost": forward the request, but send no response
    - "flipped": invert one bit of the response body

    `requests` records the method, the path and the response size of each request.
    """

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.requests = []
        self.fault = lambda method, path: None
        self.options = make_storage_options(self.server_port)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def send_upstream(self, method, path, body, headers):
        """Return the server's `Response`. A test may replace this method, to rewrite requests or responses."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            data = response.read()
        response_headers = [header for header in response.getheaders() if header[0] != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            response_headers.append(("Content-Length", str(len(data))))
        return Response(response.status, response_headers, data)

    def handle_error(self, request, address):
        """Ignore the dropped connections of killed clients."""

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward_request(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}.get(fault)
            status = fault
            data = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode() * bool(code)
            headers = [("Content-Length", str(len(data)))]
        else:
            request_headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            status, headers, data = self.server.send_upstream(self.command, self.path, body, request_headers)
        self.server.requests.append((self.command, self.path, len(data)))
        self.close_connection = fault in ("short", "lost")
        if fault == "lost":
            return
        if fault == "flipped":
            data = bytes([data[0] ^ 1]) + data[1:]
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if fault == "short" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *message):
        pass
