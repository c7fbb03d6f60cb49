"""Keep a node's images usable when CRI changes from overlayfs to casfs, and back.

containerd would unpack an image again for the new snapshotter, but with `discard_unpacked_layers` it has nothing to
unpack, and some nodes cannot pull their pause image. So overlayfs's unpacked layers are given to casfs as hard links.
"""

import contextlib
import uuid

import structlog

from cache_tiers.errors import Error
from casfs.rpc.errors import Exists
from casfs.rpc.protos import content_pb2, cri_pb2
from deploy.installer.containerd_api import Api
from deploy.installer.containerd_config import NAME, OVERLAYFS
from deploy.installer.host import Host

log = structlog.get_logger()

# These labels on an image's config blob name its top layer in a snapshotter, so that containerd's gc keeps it.
_IN_OVERLAYFS, _IN_CASFS = (f"containerd.io/gc.ref.snapshot.{name}" for name in (OVERLAYFS, NAME))
_COPY_TIME_LIMIT = 1800


def _top_folder(api: Api, method: str, snapshotter: str, key: str, parent: str) -> str:
    (mount,) = api.call(f"Snapshots.{method}", snapshotter=snapshotter, key=key, parent=parent).mounts
    options = dict(option.partition("=")[::2] for option in mount.options)
    return str(options.get("upperdir") or options.get("lowerdir", mount.source).split(":")[0])


def _adopt_layer(host: Host, api: Api, chain_id: str, parent: str) -> None:
    key = f"adopt-{uuid.uuid4().hex}"
    source = _top_folder(api, "View", OVERLAYFS, key, chain_id)
    target = _top_folder(api, "Prepare", NAME, key, parent)
    copy = ("cp", "--archive", "--preserve=xattr", "--no-target-directory", source, target)
    try:
        host.run(*copy, "--link", timeout=_COPY_TIME_LIMIT)
    except Error:  # The two folders lie on different file systems.
        host.run(*copy, "--remove-destination", timeout=_COPY_TIME_LIMIT)
    host.run("sync", "-f", target, timeout=_COPY_TIME_LIMIT)
    with contextlib.suppress(Exists):  # A pull has made the layer meanwhile.
        api.call("Snapshots.Commit", snapshotter=NAME, name=chain_id, key=key)


def _adopt_image(host: Host, api: Api, config: content_pb2.Info) -> None:
    top = chain_id = config.labels[_IN_OVERLAYFS]
    missing = []
    while chain_id and api.snapshot(NAME, chain_id) is None:
        if (layer := api.snapshot(OVERLAYFS, chain_id)) is None:
            return  # The image is being removed.
        missing.append((chain_id, layer.parent))
        chain_id = layer.parent
    for chain_id, parent in reversed(missing):
        _adopt_layer(host, api, chain_id, parent)
    blob = {"digest": config.digest, "labels": {_IN_CASFS: top}}
    api.call("Content.Update", info=blob, update_mask={"paths": [f"labels.{_IN_CASFS}"]})
    log.info("image taken over from overlayfs", image=config.digest, layers=len(missing))


def adopt(host: Host, api: Api) -> None:
    """Give casfs every image that only overlayfs has. It stays in overlayfs too."""
    for config in api.blobs():
        if _IN_OVERLAYFS in config.labels and _IN_CASFS not in config.labels:
            with api.leased() as leased:
                _adopt_image(host, leased, config)


def give_up(api: Api) -> None:
    """Remove what only casfs has, so that kubelet pulls it again. Without casfs, containerd could not remove it."""
    for pod in api.call("RuntimeService.ListPodSandbox").items:
        if pod.state == cri_pb2.ListPodSandboxResponse.NOT_READY:
            api.call("RuntimeService.RemovePodSandbox", id=pod.id)
    containers = api.call("Containers.List").containers
    if count := sum(container.snapshotter == NAME for container in containers):
        raise Error(f"{count} containers still use casfs: stop kubelet, run `crictl rmp --all --force`, and try again")
    for config in api.blobs():
        if _IN_CASFS in config.labels and _IN_OVERLAYFS not in config.labels:
            api.remove_image(config.digest)
