"""Prove that kubelet's pulls go through casfs, with a pull through CRI of a new image from a registry on loopback."""

import contextlib
import hashlib
import http.server
import io
import json
import platform
import socket
import tarfile
import threading
import uuid
from collections.abc import Iterator, Mapping

from cache_tiers.errors import Error
from casfs.snapshotter.origins import REFERENCE
from deploy.installer.containerd_api import Api
from deploy.installer.containerd_config import NAME

_OCI = "application/vnd.oci.image"
_MANIFEST = f"{_OCI}.manifest.v1+json"
_TAG = "latest"
_TLS_HANDSHAKE = b"\x16"
# containerd sets it when it offers the snapshotter a layer before the download, which is what makes a pull lazy.
_OFFERED = "containerd.io/snapshot.ref"


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _new_image() -> tuple[str, dict[str, bytes]]:
    """Return the chain ID of an image that no node has, and what a registry has of it, by tag and digest."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo(uuid.uuid4().hex))
    layer = buffer.getvalue()
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
    rootfs = {"type": "layers", "diff_ids": [_digest(layer)]}
    config = json.dumps({"architecture": architecture, "os": "linux", "rootfs": rootfs}).encode()
    layer_entry: dict[str, object]
    config_entry, layer_entry = (
        {"mediaType": f"{_OCI}.{kind}", "digest": _digest(data), "size": len(data)}
        for kind, data in (("config.v1+json", config), ("layer.v1.tar", layer))
    )
    # Any pod's author could do this, to claim that the image came from someone else's repository.
    layer_entry["annotations"] = {REFERENCE: "claimed.invalid/image:1"}
    document = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": config_entry, "layers": [layer_entry]}
    manifest = json.dumps(document).encode()
    return _digest(layer), {_TAG: manifest, **{_digest(data): data for data in (manifest, config, layer)}}


@contextlib.contextmanager
def _registry(objects: Mapping[str, bytes]) -> Iterator[str]:
    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with contextlib.suppress(OSError):
                # containerd tries TLS first, and falls back only on an answer that looks like HTTP.
                if self.connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                    self.connection.recv(65536)
                    self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
                else:
                    super().handle()

        def do_GET(self) -> None:
            if (data := objects.get(self.path.partition("?")[0].rpartition("/")[2])) is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", _MANIFEST if "/manifests/" in self.path else "application/octet-stream")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data)

        do_HEAD = do_GET

        def log_message(self, *_: object) -> None:
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def trial_pull(api: Api) -> None:
    chain_id, objects = _new_image()
    with _registry(objects) as address:
        reference = f"{address}/casfs-trial:{_TAG}"
        api.call("ImageService.PullImage", image={"image": reference})
    try:
        layer = api.snapshot(NAME, chain_id)
    finally:
        api.remove_image(reference)
    if layer is None or _OFFERED not in layer.labels:
        raise Error("a trial pull did not go through casfs: docs/containerd.md has the settings that containerd needs")
    if layer.labels.get(REFERENCE) != reference:
        raise Error(
            "containerd does not tell casfs where an image comes from, so pull secrets would not hold: "
            "set disable_snapshot_annotations = false in its configuration, as docs/containerd.md shows"
        )
