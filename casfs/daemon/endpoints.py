"""The sockets on which the daemon serves other programs. One that fails is tried again, while the mounts carry on."""

import contextlib
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import trio

from cache_tiers.errors import Error
from cache_tiers.tasks import blocking
from casfs.csi import DRIVER
from casfs.csi.access import Access
from casfs.daemon.config import Config
from casfs.daemon.health import Health
from casfs.daemon.volumes import PodVolumes
from casfs.snapshotter.node import LazyImages


class Endpoint:
    def __init__(self, client: str, path: Path, serve: Callable[[], AbstractContextManager[None]]) -> None:
        """`serve` gives a context in which `client` is answered on the socket `path`. Entering it may block."""
        self._client = client
        self._path = path
        self._serve = serve
        self._serving = contextlib.ExitStack()
        self.failure: str | None = None

    async def open(self) -> None:
        try:
            await blocking(self.close)
            await blocking(lambda: self._serving.enter_context(self._serve()))
        except (Error, OSError, ImportError) as error:
            self.failure = str(error)
        else:
            self.failure = None

    def close(self) -> None:
        self._serving.close()

    async def keep_open(self, health: Health, part: str, stopping: Callable[[], bool]) -> None:
        while True:
            health.report(part, self.failure and f"{self._client} is not served: {self.failure}")
            await trio.sleep(1)
            if not stopping() and (self.failure or not os.path.exists(self._path)):
                await self.open()


def for_containerd(config: Config, images: LazyImages) -> Endpoint:
    path = Path(str(config.snapshotter))

    def serve() -> AbstractContextManager[None]:
        from casfs.snapshotter import server  # gRPC is an optional dependency.

        return server.serve(path, Path(config.snapshotter_root), images, config.lazy)

    return Endpoint("containerd", path, serve)


def for_kubelet(kubelet_dir: Path, grants: str | None, volumes: PodVolumes) -> Endpoint:
    path = kubelet_dir / "plugins_registry" / f"{DRIVER}.sock"

    def serve() -> AbstractContextManager[None]:
        from casfs.csi import server  # gRPC is an optional dependency.

        return server.serve(path, kubelet_dir, Access(grants), volumes)

    return Endpoint("the kubelet", path, serve)
