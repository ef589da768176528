"""Emulators of Azure Blob Storage and Google Cloud Storage on loopback, and an environment that keeps SDKs there."""

import base64
import json
import os
import re
import sys
import threading
from urllib.parse import parse_qs, quote, urlsplit

from support.s3 import FaultInjectingProxy, Response
from support.servers import run_server

AZURE_ACCOUNT = "testaccount"
AZURE_KEY = base64.b64encode(b"dummy-azure-key-0123456789").decode()
ENVIRONMENT_PREFIXES = ("AZURE_", "GOOGLE_", "GCE_", "GCSFS_")


def make_environment(closed_port):
    """Return variables under which no SDK looks for credentials, sends telemetry or leaves loopback by default."""
    return {
        "AZURE_STORAGE_ANON": "true",
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": f"127.0.0.1:{closed_port}",
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{closed_port}",
        "GCSFS_NO_TELEMETRY": "1",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # it needs a gRPC service that the emulator lacks
    }


def make_azure_options(port, credential=f"AccountKey={AZURE_KEY}"):
    endpoint = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
    return {"connection_string": f"AccountName={AZURE_ACCOUNT};{credential};BlobEndpoint={endpoint}"}


def make_gcs_options(port):
    assert os.environ["GCSFS_NO_TELEMETRY"] == "1", "gcsfs would query a metadata server"
    return {"token": "anon", "endpoint_url": f"http://127.0.0.1:{port}"}


def run_azurite(program, directory):
    """Return a context manager that runs Azurite's `azurite-blob` executable, and yields its port."""
    flags = ["--disableTelemetry", "--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]
    command = [program, *flags, "--blobHost", "127.0.0.1", "--blobPort"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    return run_server(lambda port: [*command, str(port)], directory, environment)


def run_gcs_emulator(directory):
    """Return a context manager that runs gcp-storage-emulator, and yields its port. It ignores preconditions."""
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--in-memory", "--host", "127.0.0.1", "--port"]
    return run_server(lambda port: [*command, str(port)], directory, os.environ)


class GcsPreconditionProxy(FaultInjectingProxy):
    """Adds `ifGenerationMatch` on uploads and deletions to the emulator: 0 requires that the object is missing."""

    def __init__(self, upstream):
        super().__init__(upstream)
        self._lock = threading.Lock()

    def send_upstream(self, method, path, body, headers):
        url = urlsplit(path)
        expected = parse_qs(url.query).get("ifGenerationMatch")
        with self._lock:
            if expected:
                resource_path = url.path.removeprefix("/upload")
                if method == "POST":
                    resource_path += "/" + quote(json.loads(re.search(rb"\{.*\}", body)[0])["name"], safe="")
                current = super().send_upstream("GET", resource_path, b"", {})
                if expected != [json.loads(current.body)["generation"] if current.status == 200 else "0"]:
                    return Response(412, [("Content-Length", "0")], b"")
            return super().send_upstream(method, path, body, headers)
