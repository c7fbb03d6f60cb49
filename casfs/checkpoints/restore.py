"""Restores a checkpoint. The runtime reads it from a mount, so its memory streams in."""

import contextlib
import json
from pathlib import Path

from cache_tiers.errors import Error
from casfs.checkpoints import criu
from casfs.checkpoints.cuda import resume_gpus
from casfs.checkpoints.equipment import equip
from casfs.checkpoints.layer import apply_layer
from casfs.checkpoints.obstacles import explain
from casfs.checkpoints.ports import Ports
from casfs.checkpoints.sockets import check_free
from casfs.containers.container import Container
from casfs.containers.streams import Streams
from casfs.control.client import Client, ContainerRoot
from casfs.control.operations import Operations
from indexer.format.checkpoints import Checkpoint

MEMORY = "memory"
LAYER = "layer"


def mounted_files(
    client: Client, store: str, checkpoint: Checkpoint, *, prefetch: bool = True
) -> contextlib.AbstractContextManager[ContainerRoot]:
    files, key = checkpoint.files.hex(), checkpoint.key.hex()
    client.ask(Operations.unlock_checkpoint, store=store, image=checkpoint.image.hex(), files=files, key=key)
    image = f"checkpoint/{checkpoint.id}@{files}"
    label = f"checkpoint {checkpoint.id} of {checkpoint.name}"
    return client.container_root(store, image, prefetch=prefetch, writable=False, label=label)


def restore(container: Container, checkpoint: Checkpoint, files: Path) -> tuple[Streams, Ports]:
    """Return once the container runs, with its streams yet to be connected. After a failure, discard its root."""
    try:
        apply_layer(files / LAYER, container.root.path)
    except OSError as error:
        raise Error(f"its writable layer could not be put back: {error.strerror}") from error
    for address in [] if container.runtime.sandboxed else checkpoint.ports:
        check_free(address)
    ports = Ports(container)
    container.exits.callback(ports.close)
    ports.publish(checkpoint.ports)
    work = container.bundle / "work"
    container.edit_spec = lambda spec: equip(spec, container.bundle, container.notices, container.runtime.sandboxed)
    criu.set_options(container.bundle, *criu.RESTORE_OPTIONS)
    options = [] if container.runtime.sandboxed else [f"--work-path={work}", "--file-locks"]
    action = ["restore", f"--image-path={files / MEMORY}", *options]
    streams = container.launch_piped(action)
    if not _comes_up(container):
        raise Error(explain(streams.unread_errors() or container.runtime_failure() or "", work / "restore.log"))
    resume_gpus(container, container.spec, checkpoint.gpu_processes, checkpoint.gpu_uuids)
    ports.running.set()
    return streams, ports


def _comes_up(container: Container) -> bool:
    while container.pid is None and container.wait(0.004) is None:
        pass
    if container.pid is None or not container.runtime.sandboxed:
        return container.pid is not None
    # runsc names its sandbox before it restores into it. `state` waits for a restore that is under way.
    while container.wait(0.01) is None:
        if json.loads(container.control("state", container.name).stdout or "{}").get("status") == "running":
            return True
    return not container.runtime_failure()
