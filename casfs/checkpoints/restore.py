"""Restores a checkpoint. The runtime reads it from a mount, so its memory streams in."""

import contextlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path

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
from casfs.containers.streams import Streams
from casfs.control.client import Client, ContainerRoot
from casfs.control.operations import Operations
from indexer.format.checkpoints import Checkpoint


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
    files: Path,
    root: Path,
    scratch: Sequence[Volume] = (),
    stopped: bool = False,
) -> None:
    """Put back the files, and then the processes. With `stopped`, those do not run.

    `launch` runs the runtime with the words that it is given, and returns the runtime's messages if that fails.
    """
    apply_layers(files, root, scratch)
    criu.set_options(container.bundle, *criu.RESTORE_OPTIONS, *["leave-stopped"] * stopped)
    options = [] if container.runtime.sandboxed else criu.runc_flags(container.bundle)
    if (failure := launch(["restore", f"--image-path={files / MEMORY}", *options])) is not None:
        raise Error(explain(failure, criu.work_folder(container.bundle) / "restore.log"))


def restore(container: Container, checkpoint: Checkpoint, files: Path) -> tuple[Streams, Ports]:
    """Return once the container runs, with its streams yet to be connected. After a failure, discard its root."""
    ports = Ports(container)
    streams: list[Streams] = []
    container.exits.callback(ports.close)
    container.edit_spec = lambda spec: equip(spec, container.bundle, container.notices, container.runtime.sandboxed)

    def launch(action: list[str]) -> str | None:
        for address in [] if container.runtime.sandboxed else checkpoint.ports:
            check_free(address)
        ports.publish(checkpoint.ports)
        streams.append(container.launch_piped(action))
        return None if _comes_up(container) else streams[0].unread_errors() or container.runtime_failure() or ""

    restore_with(launch, container, files, container.root.path)
    resume_gpus(container, container.spec, checkpoint.gpu_processes, checkpoint.gpu_uuids)
    ports.running.set()
    return streams[0], ports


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
