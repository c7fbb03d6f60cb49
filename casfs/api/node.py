"""`casfs.Node`: the commands that go through the daemon."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from cache_tiers.errors import Error
from casfs import settings
from casfs.api.reporting import as_errors, warn
from casfs.api.store import Place, Store, address_of
from casfs.control.client import Client
from casfs.control.mounting import mount
from casfs.control.operations import MountOptions, Operations, Warmed
from casfs.short_digests import in_full


class Node:
    """This machine's cache, reading from one store. Both default as for the commands. The daemon starts when needed."""

    def __init__(self, store: Store | Place | None = None, *, cache_dir: Place | None = None) -> None:
        self._store = address_of(store)
        self._cache = settings.cache_dir(os.fspath(cache_dir) if cache_dir else os.environ.get("CASFS_CACHE_DIR"))

    @contextlib.contextmanager
    def mount(
        self,
        image: str,
        directory: Place | None = None,
        *,
        mode: Literal["auto", "kernel", "fuse"] = "auto",
        rw: bool = False,
        fill: bool = False,
        prefetch: bool = True,
    ) -> Iterator[Path]:
        """Mount an image for the length of a `with` block. Files that are open at its end can still be read.

        Without a `directory` it is on a temporary one, and what `rw` let you write is discarded.
        """
        if mode not in ("auto", "kernel", "fuse"):
            raise Error(f"{mode!r} is not a mode: give auto, kernel or fuse")
        client = Client(self._cache)
        with contextlib.ExitStack() as stack:
            with as_errors():
                target = os.path.realpath(directory or tempfile.mkdtemp(prefix="casfs-"))
                if not directory:
                    stack.callback(as_errors()(os.rmdir), target)
                options = MountOptions(target=target, mode=mode, rw=rw, fill=fill, prefetch=prefetch)
                reply = mount(client, self._store, in_full(self._store, image), **options)
            stack.callback(_unmount, client, target, discard=rw and not directory)
            for warning in reply["warnings"]:
                warn(warning)
            yield Path(target)

    @as_errors()
    def warm(self, image: str, *, all: bool = False, pin: bool = False) -> Warmed:
        """Bring the image's profile and checkpoints, or `all` of it, to this node."""
        image = in_full(self._store, image)
        reply = Client(self._cache).ask(
            Operations.warm,
            store=self._store,
            image=image,
            everything=all,
            pin=pin,
            progress=lambda *_: None,
            checkpoint_key=settings.checkpoint_key(),
        )
        for warning in reply["warnings"]:
            warn(warning)
        return reply

    @as_errors()
    def stats(self) -> dict[str, Any]:
        """Return the daemon's counters. Raises `NotFound` if none runs."""
        return Client(self._cache, start=False).ask(Operations.stats)


@as_errors()
def _unmount(client: Client, target: str, discard: bool) -> None:
    try:
        client.ask(Operations.umount, target=target, force=True, discard=discard)
    except Error as error:
        if os.path.ismount(target):
            raise
        warn(str(error))  # Such as a writable layer that stays, because a file in it is open.
