"""Follows each start to its end, keeps a report of it for `casfs explain`, and with --learn publishes its reads."""

import contextlib
import time
from collections import deque
from pathlib import Path

import msgspec
import structlog
import trio
from msgspec.structs import replace

from cache_tiers.errors import Error
from cache_tiers.formats import Format
from cache_tiers.tasks import blocking
from casfs import records
from casfs.node.image import OpenImage
from casfs.node.metadata import HASTY, persist
from casfs.node.node import Node
from casfs.node.start import Start
from casfs.observe.explain import Observed, explain
from casfs.observe.report import StartStats
from casfs.prefetch import learning

_KEPT = 20
# Seconds without the first use of a chunk, after which a start is published, and after which it has ended.
_SETTLED, _ENDED = 3, 30
_LONGEST = 600
_PUBLISH_SECONDS = 10

log = structlog.get_logger()


class History(msgspec.Struct):
    starts: list[StartStats]
    """Oldest first."""


HISTORY = Format("starts", 1, History)


def _load(path: Path) -> list[StartStats]:
    with contextlib.suppress(Error, OSError):
        return HISTORY.decode(path.read_bytes(), str(path)).starts
    return []


class Starts:
    def __init__(self, node: Node, learn: bool, path: Path) -> None:
        """The reports of past starts are saved at `path`, for the next serving process."""
        self._node = node
        self._learn = learn
        self._running: dict[Start, Observed] = {}
        self._past: deque[StartStats] = deque(_load(path), maxlen=_KEPT)
        self._path = path
        self._saving = trio.Lock()
        self._accounts: dict[Start, tuple[object, StartStats]] = {}
        self._finished = trio.lowlevel.ParkingLot()

    @property
    def busy(self) -> bool:
        return any(start.ended.is_set() for start in self._running)

    def mounted(self, image: OpenImage, asked: float, command: int | None, learnable: bool) -> None:
        """Note that a mount, asked for at this time, is ready. It begins a start, or joins the one under way."""
        start, timeline = image.files.start, image.timeline
        if not start.ended.is_set():
            if (observed := self._running[start]).command != command:
                observed.command = None
            return
        first = not timeline.starts
        timeline.starts += 1
        if not first:
            timeline.brought.intersection_update(image.origin.unused)
        start = image.files.start = Start(image.origin, self._node.counters, asked)
        before = (0, 0.0) if first else (timeline.fetched, timeline.fetching.seconds)
        learns = self._learn and learnable
        observed = Observed(image, start, command, *before, "on" if learns else "off", self._node.disk.root.parent)
        self._running[start] = observed
        self._node.nursery.start_soon(self._follow, observed, learns)

    async def accounts(self) -> list[StartStats]:
        """Return the reports of the starts, newest first."""
        self._node.opens.drain()
        past = list(self._past)
        running = [await self._account(observed) for observed in list(self._running.values())]
        return sorted(running + past, key=lambda each: -each.started)

    async def save(self) -> None:
        """The next serving process cannot follow a start that is under way, so that is saved as it stands."""
        async with self._saving:
            accounts = [replace(each, ended=True) for each in reversed(await self.accounts())]
            with contextlib.suppress(OSError):
                await blocking(records.save, self._path, HISTORY, History(accounts))

    async def finished(self) -> None:
        """Wait for the starts that have ended to be published."""
        while self.busy:
            await self._finished.park()

    async def _account(self, observed: Observed) -> StartStats:
        start = observed.start
        state = (start.last_use, start.ended.is_set(), observed.image.timeline.fetched, observed.learning)
        if (known := self._accounts.get(start)) is None or known[0] != state:
            known = state, await blocking(explain, observed)
            if start in self._running:
                self._accounts[start] = known
        return known[1]

    async def _follow(self, observed: Observed, learns: bool) -> None:
        start, when, published = observed.start, time.time(), 0
        when_idle = 0  # How many chunks it had used when it first fell idle.
        try:
            while not start.ended.is_set():
                with trio.move_on_after(1):
                    await start.ended.wait()
                quiet = time.monotonic() - start.last_use
                # containerd mounts when it creates a container, which may be long before it starts it.
                if start.uses and quiet > _ENDED:
                    when_idle = when_idle or len(start.uses)
                    # A server that is ready may wait long for its first request, which is worth learning too.
                    if not learns or len(start.uses) > when_idle:
                        start.ended.set()
                if time.monotonic() > start.began + _LONGEST:
                    start.ended.set()
                if start.ended.is_set():
                    await trio.sleep(0.05)  # The container's client is still waiting for its mount to go.
                while learns and len(start.uses) > published and (quiet > _SETTLED or start.ended.is_set()):
                    published, quiet = len(start.uses), 0
                    await self._publish(observed, when)
            self._past.append(await self._account(observed))
        except Exception:
            self._node.counters.errors["internal"] += 1
            log.exception("cannot follow a start", image=observed.image.name)
        finally:
            start.ended.set()
            del self._running[start]
            self._accounts.pop(start, None)
            self._finished.unpark_all()
        await self.save()

    async def _publish(self, observed: Observed, when: float) -> None:
        image = observed.image
        if not learning.has_news(image, observed.start):
            return
        try:
            with trio.fail_after(_PUBLISH_SECONDS):
                done = await blocking(
                    persist, HASTY, lambda: learning.publish(image, observed.start, when, observed.command)
                )
        except (Error, OSError, trio.TooSlowError) as error:
            observed.learning = str(error) or "the store did not answer"
            log.warning("cannot publish what a start read", image=image.name, error=observed.learning)
        else:
            observed.learning = "published" if done else "on"
