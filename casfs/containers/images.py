"""The images of one container, mounted: its root, and the volumes that `--mount` asks for."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from casfs.containers.request import ImageVolume, Volume
from casfs.control.client import Client, ContainerRoot


class Images(NamedTuple):
    root: ContainerRoot
    volumes: dict[ImageVolume, ContainerRoot]

    @property
    def mounts(self) -> list[ContainerRoot]:
        return [self.root, *self.volumes.values()]

    @property
    def binds(self) -> list[Volume]:
        return [Volume(str(mount.path), volume.target, read_only=True) for volume, mount in self.volumes.items()]

    @property
    def pinned(self) -> tuple[ImageVolume, ...]:
        """The same volumes by digest, wherever their tags move to."""
        return tuple(volume._replace(image=pin(volume.image, mount)) for volume, mount in self.volumes.items())


def pin(image: str, mount: ContainerRoot) -> str:
    return f"{image.partition('@')[0]}@{mount.digest}"


def other_build(root: ContainerRoot) -> str:
    return f"the checkpoint of this name has another image ({(root.checkpointed or '')[:12]}, not {root.digest[:12]})"


@contextlib.contextmanager
def mounted_images(
    client: Client,
    store: str,
    image: str,
    volumes: Sequence[ImageVolume],
    warn: Callable[[str], None],
    *,
    prefetch: bool,
    record: bool = False,
    checkpoints: bool = False,
    command: int | None = None,
) -> Iterator[Images]:
    """Ask for all the mounts at once: each takes round trips to the store, and starts its image's prefetch."""
    requests = [
        client.container_root(store, image, prefetch=prefetch, record=record, checkpoints=checkpoints, command=command),
        *(
            client.container_root(
                store, volume.image, prefetch=prefetch, record=record, writable=False, command=command
            )
            for volume in volumes
        ),
    ]
    mounts: dict[int, ContainerRoot] = {}
    failures: dict[int, Exception] = {}
    with contextlib.ExitStack() as stack:

        @stack.callback
        def report() -> None:
            for warning in dict.fromkeys(warning for mount in mounts.values() for warning in mount.late_warnings):
                warn(warning)

        def enter(place: int) -> None:
            try:
                mounts[place] = stack.enter_context(requests[place])
            except Exception as error:
                failures[place] = error

        # Not a pool: an interrupted command must not wait for these threads. Their leases lapse when it exits.
        threads = [threading.Thread(target=enter, args=[place], daemon=True) for place in range(1, len(requests))]
        for thread in threads:
            thread.start()
        enter(0)
        for thread in threads:
            thread.join()
        if failures:
            raise failures[min(failures)]
        images = Images(mounts[0], {volume: mounts[place] for place, volume in enumerate(volumes, 1)})
        for warning in dict.fromkeys(warning for mount in images.mounts for warning in mount.warnings):
            warn(warning)
        yield images
