"""Restores a checkpoint once before it is published. That proves that it restores, and shows what a restore reads."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.errors import Error
from casfs.checkpoints.ports import Ports
from casfs.checkpoints.restore import PodCopy, mounted_files, restore
from casfs.checkpoints.throwaway import throwaway_views
from casfs.containers.container import RESTORED, Container
from casfs.containers.images import mounted_images
from casfs.containers.request import Request
from casfs.containers.runtimes import Runtime
from casfs.control.client import Client, ContainerRoot
from casfs.control.operations import Operations
from indexer.format.checkpoints import Checkpoint
from indexer.format.profile_reads import Read


class Trial(NamedTuple):
    client: Client
    container: Container
    ports: Ports
    views: dict[str, str]
    """The path that the container has in place of each writable volume's source."""

    def reads(self) -> dict[Digest, list[Read]]:
        """Return what has been read so far from the root's image, and from those of the volumes."""
        reads: dict[Digest, list[Read]] = {}
        for mount in self.container.images.mounts:
            reads.setdefault(bytes.fromhex(mount.digest), []).extend(recorded(self.client, mount))
        return reads


@contextlib.contextmanager
def trial_restore(
    client: Client,
    store: str,
    checkpoint: Checkpoint,
    runtime: Runtime,
    request: Request,
    warn: Callable[[str], None],
    pod: PodCopy | None = None,
) -> Iterator[Trial]:
    """The restored container lives for the block. The request must name its `mounts` by digest."""
    image = checkpoint.image_by_digest
    with (
        mounted_images(client, store, image, request.mounts, warn, prefetch=False, record=True) as images,
        mounted_files(client, store, checkpoint) as files,
        throwaway_views(request.volumes, images.root, warn) as views,
    ):
        volumes = tuple(each._replace(source=views.get(each.source, each.source)) for each in request.volumes)
        with Container(runtime, images, request._replace(volumes=volumes), RESTORED) as container:
            try:
                streams, ports = restore(container, checkpoint, files.path, pod)
            except Error as error:
                raise Error(f"the saved container does not restore: {error}") from error
            streams.connect(stdin=None, stdout=2, stderr=2)
            yield Trial(client, container, ports, views)


def recorded(client: Client, root: ContainerRoot) -> list[Read]:
    reads = client.ask(Operations.recorded, id=root.id)
    return [Read(os.fsencode(path), offset, size) for path, offset, size in reads]
