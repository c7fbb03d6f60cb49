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

from cache_tiers.errors import Error, NotFound
from casfs.rpc.client import call
from casfs.rpc.protos import containers_pb2, content_pb2, cri_pb2, leases_pb2, snapshots_pb2

_MODULES = {
    service: module
    for module in (containers_pb2, content_pb2, cri_pb2, leases_pb2, snapshots_pb2)
    for service in module.DESCRIPTOR.services_by_name
}


@dataclass(frozen=True)
class Api:
    channel: grpc.Channel
    headers: tuple[tuple[str, str], ...] = (("containerd-namespace", "k8s.io"),)

    def call(self, method: str, **fields: Any) -> Any:
        """Call `SERVICE.METHOD` with the fields of its request."""
        try:
            return call(self.channel, _MODULES[method.partition(".")[0]], method, headers=self.headers, **fields)
        except Error as error:
            raise type(error)(f"containerd's {error}") from error

    def blobs(self) -> list[content_pb2.Info]:
        return [blob for part in self.call("Content.List") for blob in part.info]

    def snapshot(self, snapshotter: str, key: str) -> snapshots_pb2.Info | None:
        with contextlib.suppress(NotFound):
            info: snapshots_pb2.Info = self.call("Snapshots.Stat", snapshotter=snapshotter, key=key).info
            return info
        return None

    def image_folder(self) -> str:
        """Where the snapshotter that CRI is using keeps images."""
        return str(self.call("ImageService.ImageFsInfo").image_filesystems[0].fs_id.mountpoint)

    def runtimes(self) -> tuple[str, dict[str, Any]]:
        """Return the name of CRI's default runtime, and the settings of each runtime that it has loaded."""
        status = self.call("RuntimeService.Status", verbose=True)
        settings = json.loads(status.info.get("config", "{}")).get("containerd", {})
        return settings.get("defaultRuntimeName", ""), settings.get("runtimes") or {}

    def remove_image(self, name: str) -> None:
        self.call("ImageService.RemoveImage", image={"image": name})

    @contextlib.contextmanager
    def leased(self) -> Iterator["Api"]:
        """What is made through this is safe from containerd's collector until the end, or an hour if we are killed."""
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=1)
        lease = f"casfs-{uuid.uuid4().hex}"
        self.call("Leases.Create", id=lease, labels={"containerd.io/gc.expire": expiry.isoformat()})
        try:
            yield replace(self, headers=(*self.headers, ("containerd-lease", lease)))
        finally:
            self.call("Leases.Delete", id=lease)


@contextlib.contextmanager
def connect(socket: Path) -> Iterator[Api]:
    # A node's list of containers, with their specs, is larger than gRPC's default limit.
    options = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 200)]
    with grpc.insecure_channel(f"unix:{socket}", options) as channel:
        yield Api(channel)
