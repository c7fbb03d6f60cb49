"""What the daemon can be asked, and what it replies. Names and fields cross between releases, so none is renamed."""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, TypedDict, Unpack

P = ParamSpec("P")
Progress = Callable[[int, int], Any]
"""Takes how much is done, and the total. Each call that the daemon makes is passed on to the client's function."""
Reads = list[tuple[str, int, int]]
"""Each is a path, an offset and a length."""


class Identity(TypedDict):
    version: str
    started: float


class Warnings(TypedDict):
    warnings: list[str]


class MountOptions(TypedDict, total=False):
    target: str | None
    mode: str
    rw: bool
    prefetch: bool
    fill: bool
    record: bool
    checkpoints: bool
    label: str | None


class MountSummary(TypedDict):
    id: str
    image: str
    digest: str
    target: str
    mode: str
    writable: bool
    purpose: str


class Mounted(MountSummary, Warnings):
    why: str
    directory: str
    config: str
    checkpoints: str | None
    checkpointed: str | None


class Unmounted(TypedDict):
    kept: str | None
    in_use: bool


class Published(TypedDict):
    digest: str
    commands: list[list[str]]
    files: int
    chunks: int
    bytes: int
    bytes_added: int


class CachedImage(TypedDict):
    digest: str
    store: str
    size: int
    resident: int
    mounts: int
    pinned: bool


class Warmed(CachedImage, Warnings):
    image: str
    fetched: int


class NamedImage(CachedImage):
    names: list[str]


class CacheListing(TypedDict):
    used: int
    limit: int
    images: list[NamedImage]
    writable_layers: list[dict[str, str]]


class Pruned(TypedDict):
    freed: int
    used: int


class Verified(TypedDict):
    checked: int
    damaged: int
    remount: list[str]


PodOutcome = Literal["restored", "booted", "restore_failed", "saved", "save_skipped", "save_failed"]


class PodStart(TypedDict):
    store: str
    digests: dict[str, str]
    """Of the container's lazy images, by their paths in it."""
    checkpoints: str | None
    why_none: str
    """What to say if there are no checkpoints."""
    given_up: list[str]
    """The subjects that have failed too often."""
    checkpoint_key: str
    """The path of the key file."""
    saver_env: dict[str, str] | None
    """With --save-checkpoints, the daemon's environment, which leads to its credentials."""


class Operations(Protocol):
    """The daemon implements these. A client names one: `client.ask(Operations.umount, target=path)`."""

    async def ping(self) -> Identity: ...
    async def stats(self) -> dict[str, Any]: ...
    async def check_store(self, *, store: str) -> None: ...
    async def shutdown(self, *, force: bool = ...) -> None: ...
    async def mount(self, *, id: str, store: str, image: str, **options: Unpack[MountOptions]) -> Mounted: ...
    async def umount(
        self, *, target: str, force: bool = ..., discard: bool = ..., leftovers: bool = ...
    ) -> Unmounted: ...
    async def release(self, *, id: str) -> Warnings: ...
    async def mounts(self) -> list[MountSummary]: ...
    # `row` is the file ID. FUSE workers outlive an upgrade, so the name is fixed.
    async def read(self, *, id: str, row: int, offset: int, length: int) -> bytes | bytearray: ...
    async def recorded(self, *, id: str) -> Reads: ...
    async def publish_profile(
        self,
        *,
        store: str,
        digest: str,
        name: str | None,
        command: list[str],
        reads: Reads,
        replace: bool = ...,
        until_ready: bool = ...,
    ) -> Published: ...
    async def prefetch(
        self, *, store: str, image: str, reads: Reads | None = ..., checkpoint: str | None = ...
    ) -> None: ...
    async def warm(
        self,
        *,
        store: str,
        image: str,
        everything: bool,
        pin: bool,
        progress: Progress,
        checkpoint_key: str | None = ...,
    ) -> Warmed: ...
    async def unpin(self, *, store: str, image: str) -> None: ...
    async def cache_list(self) -> CacheListing: ...
    async def cache_prune(self, *, keep: int) -> Pruned: ...
    async def cache_verify(self, *, progress: Progress) -> Verified: ...
    async def unlock_checkpoint(self, *, store: str, image: str, files: str, key: str) -> None: ...
    async def erase_checkpoint(self, *, files: str) -> None: ...
    async def pod_start(self, *, container: str, pod: str, image: str, trees: dict[str, str]) -> PodStart: ...
    async def pod_outcome(
        self, *, container: str, pod: str, outcome: PodOutcome, message: str, subject: str
    ) -> None: ...
