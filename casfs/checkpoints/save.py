"""Boots a container, waits until it is ready, and saves its memory and its writable layer into a folder."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cache_tiers.errors import Error
from casfs.checkpoints import gvisor
from casfs.checkpoints.capture import Ended, Source, capture
from casfs.checkpoints.equipment import equip
from casfs.checkpoints.obstacles import find_obstacles
from casfs.checkpoints.ports import Address, Ports
from casfs.checkpoints.processes import listening_addresses
from casfs.checkpoints.volume_reads import VolumeReads
from casfs.containers.container import Container
from casfs.containers.readiness import succeeds, wait_until
from casfs.containers.request import Request
from indexer.format.checkpoints import Checkpoint


class Recipe(NamedTuple):
    """When to save a container, and how to try the result."""

    ready_file: str | None
    ready_cmd: str | None
    first_work: str | None
    timeout: float
    ports: Sequence[Address]
    shared_random_state: bool = False


def save(
    container: Container, request: Request, recipe: Recipe, draft: Checkpoint, reads: VolumeReads, folder: Path
) -> Checkpoint:
    deadline = time.monotonic() + recipe.timeout
    ports = Ports(container)
    container.exits.callback(ports.close)

    def ready() -> bool:
        if recipe.ready_cmd:
            ports.discover()
            return succeeds(recipe.ready_cmd, container, deadline)
        return container.tree.find(recipe.ready_file or "") is not None

    if recipe.ready_file and container.tree.find(recipe.ready_file):
        raise Error(f"{recipe.ready_file} exists before the container has started: remove it, or choose another")
    if recipe.ready_cmd and succeeds(recipe.ready_cmd, container, deadline):
        raise Error("--ready-cmd succeeds before the container has started: stop whatever answers it")
    ports.publish(recipe.ports)
    ports.running.set()
    container.edit_spec = lambda spec: equip(spec, container.bundle, container.notices, container.runtime.sandboxed)
    connection_log = container.bundle / "connections.log"
    container.launch_flags = gvisor.connection_log_flags(connection_log) if container.runtime.sandboxed else []
    container.boot(stdin=None, stdout=2)
    if not wait_until(container, ready, deadline):
        raise Error(f"no checkpoint was made, as {_why_not_ready(container, recipe)}")
    ports.discover()
    addresses: list[Address] = []

    def note_addresses() -> None:
        addresses.extend(ports.addresses if container.runtime.sandboxed else listening_addresses(container))
        if container.runtime.sandboxed:
            gvisor.check_no_outgoing(connection_log, addresses)

    source = Source(
        container,
        container.notices,
        container.root.upper,
        lambda: find_obstacles(container, request.volumes),
        settle_seconds=1,
        allow_sharing=None if recipe.shared_random_state else "--shared-random-state",
        end=container.destroy,
    )
    try:
        return replace(capture(source, draft, reads, folder, note_addresses), ports=addresses)
    except Error as error:
        why = _why_not_ready(container, recipe) if isinstance(error, Ended) or container.interrupted else error
        raise Error(f"no checkpoint was made, as {why}") from error


def _why_not_ready(container: Container, recipe: Recipe) -> str:
    if container.interrupted:
        return "casfs was interrupted"
    if (status := container.wait(0)) is not None:
        exited = f"the container exited with status {status} first: it must keep running once it is ready"
        return container.runtime_failure() or exited
    sign = (
        "--ready-cmd, which runs on the host, did not succeed"
        if recipe.ready_cmd
        else f"{recipe.ready_file} did not appear"
    )
    return f"{sign} within {recipe.timeout:g} s: check it, or give a longer --timeout"
