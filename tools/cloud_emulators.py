"""Emulators of Azure Blob Storage and Google Cloud Storage on loopback, each with one empty bucket."""

import base64
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cache_tiers.stores.azure_account import Account
from cache_tiers.stores.cloud import Request
from cache_tiers.stores.transport import Transport
from tools.servers import BUCKET, SECRET_KEY, Server, accepts, free_port, running

AZURE_ACCOUNT = "casfstest"
AZURE_KEY = base64.b64encode(SECRET_KEY.encode()).decode()

_AZURITE = Path(__file__).resolve().parent.parent / ".tools/azurite/node_modules/.bin/azurite-blob"
# The emulator answers one request at a time, and would let only five wait.
_GCS_MAIN = """
import runpy, socketserver
socketserver.TCPServer.request_queue_size = 256
runpy.run_module("gcp_storage_emulator", run_name="__main__")
"""


@dataclass(frozen=True)
class Emulator(Server):
    bucket_url: str
    env: dict[str, str]
    """What casfs needs in its environment to reach this server and nothing else."""


@contextlib.contextmanager
def azurite(directory: Path) -> Iterator[Emulator]:
    """It speaks HTTPS, with the certificate `cert` and its `key` in `directory`, and takes tokens as well as keys."""
    port = free_port()
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=azurite"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{request} {extensions}".split(), cwd=directory, check=True, capture_output=True)
    endpoint, certificate = f"https://127.0.0.1:{port}/{AZURE_ACCOUNT}", str(directory / "cert")
    env = {
        "AZURE_STORAGE_ACCOUNT": AZURE_ACCOUNT,
        "AZURE_STORAGE_KEY": AZURE_KEY,
        "AZURE_STORAGE_SERVICE_ENDPOINT": endpoint,
        "REQUESTS_CA_BUNDLE": certificate,
    }
    options = (
        "--blobHost 127.0.0.1 --disableTelemetry --silent --inMemoryPersistence --oauth basic --cert cert --key key"
    )
    command = [_AZURITE, "--blobPort", port, *options.split()]
    with running(command, directory, lambda: accepts(port), {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}):
        account = Account("", "", {"accountname": AZURE_ACCOUNT, "accountkey": AZURE_KEY, "blobendpoint": endpoint})
        made = Transport(certificate).send(
            *account.authorized(Request("PUT", f"{endpoint}/{BUCKET}?restype=container"))
        )
        if (reason := made.content(4096)) or made.status != 201:
            raise RuntimeError(f"Azurite made no container: {made.status} {reason!r}")
        yield Emulator(port, f"az://{BUCKET}", env)


@contextlib.contextmanager
def gcs(directory: Path) -> Iterator[Emulator]:
    port = free_port()
    options = ["start", "--host", "127.0.0.1", "--port", port, "--no-store-on-disk", "--quiet"]
    with running(
        [sys.executable, "-c", _GCS_MAIN, *options, "--default-bucket", BUCKET], directory, lambda: accepts(port)
    ):
        yield Emulator(port, f"gs://{BUCKET}", {"STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}"})
