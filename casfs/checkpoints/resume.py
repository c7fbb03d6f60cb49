"""The restoring half of `casfs run`: choose a checkpoint, run the container from it, or say why it must boot."""

import contextlib
import threading
from collections.abc import Callable, Iterable

from cache_tiers.errors import Error, NotFound
from casfs.checkpoints.matching import predates_confinement
from casfs.checkpoints.plan import plan_request
from casfs.checkpoints.restore import mounted_files, restore
from casfs.checkpoints.sockets import format_address
from casfs.containers.container import Container
from casfs.containers.images import Images, other_build
from casfs.containers.process import read_accounts_ahead
from casfs.containers.request import ImageVolume, Request
from casfs.containers.runtimes import Runtime
from casfs.containers.tree import Tree
from casfs.control.client import Client
from casfs.control.operations import Operations
from indexer.format.checkpoints import Checkpoint, decode_catalog


class RestoreFailed(Error):
    """The container never ran, and its root may hold part of the checkpoint's writable layer."""


def find_checkpoint(client: Client, images: Images, request: Request, runtime: Runtime, insist: bool) -> Checkpoint:
    root = images.root
    # Asked for later, these two would queue behind the checkpoint's memory.
    read_accounts_ahead(Tree(str(root.path)))
    if root.checkpointed and not root.checkpoints:
        raise NotFound(other_build(root))
    records = decode_catalog(root.checkpoints, bytes.fromhex(root.digest)) if root.checkpoints else []
    return plan_request(client, images, request, runtime).choose(records, trust_unrecorded=insist)


def run_restored(
    client: Client,
    store: str,
    checkpoint: Checkpoint,
    container: Container,
    prefetch: bool,
    say: Callable[[str], None],
) -> int:
    """Return the container's exit status."""
    with contextlib.ExitStack() as mounts:
        try:
            files = mounts.enter_context(mounted_files(client, store, checkpoint, prefetch=prefetch))
            if prefetch:
                prefetch_images(client, store, checkpoint, container.images.pinned)
            streams, _ = restore(container, checkpoint, files.path)
        except Error as error:
            if container.interrupted:
                return 128 + container.interrupted
            raise RestoreFailed(f"checkpoint {checkpoint.id} did not restore: {error}") from error
        say(f"restored checkpoint {checkpoint.id}{network_note(checkpoint)}")
        if predates_confinement(checkpoint.launch):
            say("it was saved by an earlier release, so it has NET_RAW and no seccomp filter: create it again")
        streams.connect(stdin=0, stdout=1, stderr=2)
    return container.finish()


def prefetch_images(client: Client, store: str, checkpoint: Checkpoint, volumes: Iterable[ImageVolume]) -> None:
    """Call this once the memory is on its way: nothing runs without that, and a model's weights may be far larger."""

    def ask(image: str) -> None:
        with contextlib.suppress(Error, OSError):  # A failure costs only time.
            client.ask(Operations.prefetch, store=store, image=image, checkpoint=checkpoint.id)

    for image in [checkpoint.image_by_digest, *(volume.image for volume in volumes)]:
        threading.Thread(target=ask, args=[image], daemon=True).start()


def network_note(checkpoint: Checkpoint) -> str:
    if checkpoint.launch.runtime != "runsc":
        return ""
    listening = f", and is reached on {', '.join(map(format_address, checkpoint.ports))}" if checkpoint.ports else ""
    return f" (under runsc it can make no outgoing connection{listening})"
