"""Serves the kubelet, from threads of its own. One socket both announces the driver and takes its requests."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import grpc
import structlog

from cache_tiers.errors import Error
from casfs import __version__
from casfs.csi import DRIVER
from casfs.csi.access import Access
from casfs.csi.requests import VolumeRequest, parse_request, real_target
from casfs.rpc.protos import csi_pb2, registration_pb2
from casfs.rpc.server import listen, service

# A request may wait on the store, and a node starts up to 110 pods at once.
_THREADS = 128

log = structlog.get_logger()


class Volumes(Protocol):
    """What the driver needs from the daemon. Both methods block, and may be repeated for one volume."""

    def publish(self, request: VolumeRequest) -> None: ...

    def unpublish(self, target: Path) -> None: ...


def _registration() -> grpc.GenericRpcHandler:
    def notify(status: registration_pb2.Status) -> None:
        if status.plugin_registered:
            log.info("the kubelet has registered the CSI driver")
        else:
            log.error("the kubelet has refused the CSI driver", error=status.error)

    info = registration_pb2.PluginInfo(type="CSIPlugin", name=DRIVER, supported_versions=["1.0.0"])
    operations = {"GetInfo": lambda _: info, "NotifyRegistrationStatus": notify}
    return service(registration_pb2.DESCRIPTOR.services_by_name["Registration"], operations)


def _identity() -> grpc.GenericRpcHandler:
    info = csi_pb2.PluginInfo(name=DRIVER, vendor_version=__version__)
    operations = {"GetPluginInfo": lambda _: info, "GetPluginCapabilities": lambda _: None, "Probe": lambda _: None}
    return service(csi_pb2.DESCRIPTOR.services_by_name["Identity"], operations)


def _node(kubelet_dir: Path, access: Access, volumes: Volumes) -> grpc.GenericRpcHandler:
    def publish(request: csi_pb2.PublishRequest) -> None:
        try:
            target = real_target(kubelet_dir, request.target_path)
            volumes.publish(parse_request(target, request.readonly, request.volume_context, access))
        except Error as error:
            log.warning("a pod's volume was not mounted", target=request.target_path, error=str(error))
            raise

    return service(
        csi_pb2.DESCRIPTOR.services_by_name["Node"],
        {
            # Only a driver that attaches disks has a use for this name.
            "NodeGetInfo": lambda _: csi_pb2.NodeInfo(node_id=os.uname().nodename),
            "NodeGetCapabilities": lambda _: None,
            "NodePublishVolume": publish,
            "NodeUnpublishVolume": lambda request: volumes.unpublish(real_target(kubelet_dir, request.target_path)),
        },
    )


@contextlib.contextmanager
def serve(path: Path, kubelet_dir: Path, access: Access, volumes: Volumes) -> Iterator[None]:
    """Answer the kubelet while in the context. It notices the socket by itself, also after a restart of either."""
    threads = ThreadPoolExecutor(_THREADS, "csi")
    server = grpc.server(threads, [_registration(), _identity(), _node(kubelet_dir, access, volumes)])
    listen(server, path, "--csi")
    server.start()
    log.info("CSI driver listening", socket=str(path))
    try:
        yield
    finally:
        server.stop(None).wait()  # The kubelet repeats the requests that this cuts off.
        threads.shutdown(wait=False, cancel_futures=True)
