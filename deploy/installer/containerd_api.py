"""The calls that the installer makes to a running containerd, in the namespace that kubelet uses."""

import contextlib
import datetime
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc

from cache_tiers.errors import Error, NotFound, Unavailable
from casfs.snapshotter.protos import define

_SERVICES = {
    "Snapshots": "containerd.services.snapshots.v1.Snapshots",
    "Content": "containerd.services.content.v1.Content",
    "Containers": "containerd.services.containers.v1.Containers",
    "Leases": "containerd.services.leases.v1.Leases",
    "Images": "runtime.v1.ImageService",
    "Pods": "runtime.v1.RuntimeService",
}
_TIME_LIMIT = 60

messages = define(
    {
        "Empty": {},
        "Text": {"value": (1, "string")},
        "Texts": {"values": (1, "repeated string")},
        "Lease": {"id": (1, "string"), "labels": (3, "map")},
        "Snapshot": {"snapshotter": (1, "string"), "key": (2, "string"), "parent": (3, "string")},
        "Commit": {"snapshotter": (1, "string"), "name": (2, "string"), "key": (3, "string")},
        "SnapshotInfo": {"parent": (2, "string"), "labels": (6, "map")},
        "Stat": {"info": (1, "SnapshotInfo")},
        "Mount": {"type": (1, "string"), "source": (2, "string"), "options": (4, "repeated string")},
        "Mounts": {"mounts": (1, "repeated Mount")},
        "Blob": {"digest": (1, "string"), "labels": (5, "map")},
        "Blobs": {"blobs": (1, "repeated Blob")},
        "UpdateBlob": {"blob": (1, "Blob"), "fields": (2, "Texts")},
        "Container": {"id": (1, "string"), "snapshotter": (6, "string")},
        "Containers": {"containers": (1, "repeated Container")},
        "Image": {"image": (1, "Text")},
        "Pod": {"id": (1, "string"), "stopped": (3, "int32")},
        "Pods": {"pods": (1, "repeated Pod")},
        "StatusRequest": {"verbose": (1, "bool")},
        "Status": {"info": (2, "map")},
        "Filesystem": {"mountpoint": (2, "Text")},
        "Filesystems": {"filesystems": (1, "repeated Filesystem")},
    }
)


class Exists(Error):
    pass


_ERRORS = {
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.ALREADY_EXISTS: Exists,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
}


@contextlib.contextmanager
def _reporting(method: str) -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise _ERRORS.get(error.code(), Error)(f"containerd failed {method}: {error.details()}") from error


@dataclass(frozen=True)
class Api:
    channel: grpc.Channel
    headers: tuple[tuple[str, str], ...] = (("containerd-namespace", "k8s.io"),)

    def _start(self, kind: Any, method: str, request: Any) -> Any:
        service, name = method.split(".")
        call = kind(f"/{_SERVICES[service]}/{name}")
        return call(request.SerializeToString(), metadata=self.headers, timeout=_TIME_LIMIT)

    def call(self, method: str, request: Any, reply: Any = messages.Empty) -> Any:
        with _reporting(method):
            return reply.FromString(self._start(self.channel.unary_unary, method, request))

    def blobs(self) -> list[Any]:
        with _reporting("Content.List"):
            parts = self._start(self.channel.unary_stream, "Content.List", messages.Empty())
            return [blob for part in parts for blob in messages.Blobs.FromString(part).blobs]

    def snapshot(self, snapshotter: str, key: str) -> Any:
        """Return its parent and labels, or None."""
        with contextlib.suppress(NotFound):
            return self.call("Snapshots.Stat", messages.Snapshot(snapshotter=snapshotter, key=key), messages.Stat).info
        return None

    def image_folder(self) -> str:
        """Where the snapshotter that CRI is using keeps images."""
        reply = self.call("Images.ImageFsInfo", messages.Empty(), messages.Filesystems)
        return str(reply.filesystems[0].mountpoint.value)

    def runtimes(self) -> tuple[str, dict[str, Any]]:
        """Return the name of CRI's default runtime, and the settings of each runtime that it has loaded."""
        status = self.call("Pods.Status", messages.StatusRequest(verbose=True), messages.Status)
        settings = json.loads(status.info.get("config", "{}")).get("containerd", {})
        return settings.get("defaultRuntimeName", ""), settings.get("runtimes") or {}

    def remove_image(self, name: str) -> None:
        self.call("Images.RemoveImage", messages.Image(image={"value": name}))

    @contextlib.contextmanager
    def leased(self) -> Iterator["Api"]:
        """What is made through this is safe from containerd's collector until the end, or an hour if we are killed."""
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        lease = f"casfs-{uuid.uuid4().hex}"
        self.call("Leases.Create", messages.Lease(id=lease, labels={"containerd.io/gc.expire": expiry.isoformat()}))
        try:
            yield replace(self, headers=(*self.headers, ("containerd-lease", lease)))
        finally:
            self.call("Leases.Delete", messages.Lease(id=lease))


@contextlib.contextmanager
def connect(socket: Path) -> Iterator[Api]:
    # A node's list of containers, with their specs, is larger than gRPC's default limit.
    options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 200)]
    with grpc.insecure_channel(f"unix:{socket}", options) as channel:
        yield Api(channel)
