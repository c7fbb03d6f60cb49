"""Restores a checkpoint. The runtime reads it from a mount, so its memory streams in."""

import contextlib
import copy
import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from cache_tiers.errors import Error
from casfs.checkpoints import criu
from casfs.checkpoints.cuda import resume_gpus
from casfs.checkpoints.equipment import equip
from casfs.checkpoints.files import MEMORY, apply_layers
from casfs.checkpoints.obstacles import explain
from casfs.checkpoints.ports import Ports
from casfs.checkpoints.processes import Running
from casfs.checkpoints.sockets import check_free
from casfs.containers.container import Container
from casfs.containers.request import Volume
from casfs.containers.spec import Spec
from casfs.containers.streams import Streams
from casfs.control.client import Client, ContainerRoot
from casfs.control.operations import Operations
from indexer.format.checkpoints import Checkpoint

POD_SECONDS = 80
"""kubelet gives up on a container's start after two minutes, and a failed restore must leave time to boot."""


class PodCopy(NamedTuple):
    """A pod's container, to be restored beside itself. The copy has the pod's real volumes, so it is left stopped."""

    spec: Spec
    scratch: Sequence[Volume]
    """Empty folders, in place of the volumes that were saved with the container."""
    namespaces: dict[str, str]
    """The paths of those that it has in place of the sandbox's, by their OCI names."""

    def replace_spec(self, spec: Spec, container: Container) -> None:
        sources = {volume.target: volume.source for volume in [*self.scratch, *container.images.binds]}
        spec |= copy.deepcopy(self.spec)
        spec["root"]["path"], linux = str(container.root.path), spec["linux"]
        for mount in spec["mounts"]:
            mount["source"] = sources.get(mount["destination"], mount["source"])
        linux["cgroupsPath"], linux["resources"] = container.name, {"devices": linux["resources"].get("devices")}
        for namespace in linux["namespaces"]:
            namespace["path"] = self.namespaces.get(namespace["type"], "")
        criu.name_options_file(spec, container.bundle)


def mounted_files(
    client: Client, store: str, checkpoint: Checkpoint, *, prefetch: bool = True
) -> contextlib.AbstractContextManager[ContainerRoot]:
    files, key = checkpoint.files.hex(), checkpoint.key.hex()
    client.ask(Operations.unlock_checkpoint, store=store, image=checkpoint.image.hex(), files=files, key=key)
    image = f"checkpoint/{checkpoint.id}@{files}"
    label = f"checkpoint {checkpoint.id} of {checkpoint.name}"
    return client.container_root(store, image, prefetch=prefetch, writable=False, label=label)


def restore_with(
    launch: Callable[[list[str]], str | None],
    container: Running,
    checkpoint: Checkpoint,
    files: Path,
    root: Path,
    scratch: Sequence[Volume] = (),
    stopped: bool = False,
) -> None:
    """Put back the files, and then the processes. With `stopped`, those do not run.

    `launch` runs the runtime with the words that it is given, and returns the runtime's messages if that fails.
    """
    apply_layers(files, root, scratch)
    # criu reads each mapped file to compare its build ID. An image's files cannot differ, but a volume's can, even
    # after casfs has compared them, and so can a GPU driver's.
    only_images = checkpoint.inputs == [] and not checkpoint.launch.gpus
    validation = f"file-validation {'filesize' if only_images else 'buildid'}"
    criu.set_options(container.bundle, *criu.RESTORE_OPTIONS, validation, *["leave-stopped"] * stopped)
    options = [] if container.runtime.sandboxed else criu.runc_flags(container.bundle)
    if (failure := launch(["restore", f"--image-path={files / MEMORY}", *options])) is not None:
        raise Error(explain(failure, criu.work_folder(container.bundle) / "restore.log"))


def restore(
    container: Container, checkpoint: Checkpoint, files: Path, pod: PodCopy | None = None
) -> tuple[Streams, Ports]:
    """Return once the container runs, with its streams yet to be connected. After a failure, discard its root."""
    ports = Ports(container)
    streams: list[Streams] = []
    container.exits.callback(ports.close)

    def launch(action: list[str]) -> str | None:
        for address in [] if container.runtime.sandboxed else checkpoint.ports:
            check_free(address)
        ports.publish(checkpoint.ports)
        streams.append(container.launch_piped([*action, criu.IGNORE_CGROUPS] if pod else action))
        up = _comes_up(container, POD_SECONDS if pod else math.inf)
        return None if up else streams[0].unread_errors() or container.runtime_failure() or ""

    if pod:
        container.edit_spec = lambda spec: pod.replace_spec(spec, container)
        restore_with(launch, container, checkpoint, files, container.root.path, pod.scratch, stopped=True)
    else:
        container.edit_spec = lambda spec: equip(spec, container.bundle, container.notices, container.runtime.sandboxed)
        restore_with(launch, container, checkpoint, files, container.root.path)
        resume_gpus(container, container.spec, checkpoint.gpu_processes, checkpoint.gpu_uuids)
    ports.running.set()
    return streams[0], ports


def _comes_up(container: Container, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while container.pid is None and container.wait(0.004) is None:
        if time.monotonic() > deadline:
            raise Error(f"it took over {seconds} s")
    if container.pid is None or not container.runtime.sandboxed:
        return container.pid is not None
    # runsc names its sandbox before it restores into it. `state` waits for a restore that is under way.
    while container.wait(0.01) is None:
        if json.loads(container.control("state", container.name).stdout or "{}").get("status") == "running":
            return True
    return not container.runtime_failure()
