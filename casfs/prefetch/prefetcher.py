"""Owns the background work behind mounts: profiles, pages, shards, `--fill`, and making files whole."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable

import structlog
import trio

from cache_tiers.errors import Error, Unavailable
from cache_tiers.fetch.requests import Priority
from cache_tiers.tasks import blocking
from casfs.node.image import OpenImage
from casfs.node.node import Node
from casfs.prefetch.learned import LearnedJobs
from casfs.prefetch.pages import Push, push_pages
from casfs.prefetch.predictor import Predictor
from casfs.prefetch.profile import Plan, plan_of, prefetch
from casfs.prefetch.warming import warm_all
from casfs.prefetch.weights import await_whole, fetch_other_shards
from casfs.prefetch.whole_files import complete

_QUIET = 1.0
"""An image counts as started after this long without a read."""
_START = 15.0
"""For so long after it is opened, an image that is being read has the cores to itself."""
_LONGEST_DELAY = 8.0
_LONGEST_FILL_DELAY = 30.0

log = structlog.get_logger()


class _Task:
    def __init__(self) -> None:
        self.scope = trio.CancelScope()
        self.done = trio.Event()


async def _until(deadline: Callable[[], float]) -> None:
    """Sleep until a time that may move meanwhile."""
    while (left := deadline() - time.monotonic()) > 0:
        await trio.sleep(left)


class Prefetcher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._tasks: dict[tuple[OpenImage, str], _Task] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks) or self._node.tiers.network.busy

    def mounted(self, image: OpenImage) -> None:
        image.files.mounted = True
        predictor = Predictor(image, functools.partial(self.spawn, image))

        async def predict(file_id: int) -> bool:
            # A learned plan takes a moment to work out, and knows better than a guess.
            for (owner, name), task in list(self._tasks.items()):
                if owner is image and name.startswith("learned"):
                    await task.done.wait()
            return file_id not in image.prefetch.profiled and await predictor.first_read(file_id)

        image.prefetch.predict_with(predict)
        image.files.on_demanded = functools.partial(self.spawn, image, "complete", lambda: self._complete(image))

    def unmounted(self, image: OpenImage) -> None:
        """The image's last mount has gone."""
        tiers, files = self._node.tiers, image.files
        self._node.opens.drain()
        for (owner, _), task in self._tasks.items():
            if owner is image:
                task.scope.cancel()
        tiers.call_off(image.origin)
        tiers.counters.prefetch_wasted += sum(image.origin.unused.values())
        image.origin.unused.clear()
        image.timeline.warnings.clear()
        image.prefetch.unmounted()
        files.last_read, files.on_demanded, files.mounted = 0, None, False
        files.start.ended.set()
        if files.demanded:
            self.spawn(image, "complete", lambda: self._complete(image))

    async def finished(self, which: Callable[[OpenImage], bool]) -> None:
        """Wait until the work for these images has ended."""
        for task in [task for (image, _), task in self._tasks.items() if which(image)]:
            await task.done.wait()

    def prefetch(self, image: OpenImage, plan: Plan | None = None, command: int | None = None) -> None:
        """Fetch a plan, or else the image's profile and what was learned of the command that has this hash."""
        if plan is not None:
            return self.spawn(image, f"prefetch {id(plan)}", lambda: prefetch(image, plan))
        if image.metadata.profile:
            self.spawn(image, "prefetch", lambda: prefetch(image, plan_of(image.metadata.profile)))
        if image.metadata.learned:
            self._follow(image, LearnedJobs(image, image.metadata.learned), command)

    def _follow(self, image: OpenImage, jobs: LearnedJobs, command: int | None) -> None:
        """Fetch the likeliest job now, and another whenever the start reads something that only that one has."""
        misses: list[int] = []
        choosing = trio.Lock()

        async def take(choose: Callable[[], Plan | None]) -> None:
            async with choosing:
                if plan := await blocking(choose):
                    image.prefetch.add_plan(plan.source, plan.chunk_ids, set(plan.contents) - image.prefetch.data_files)
                    self.prefetch(image, plan)

        def next_job() -> Plan | None:
            chunk_id = misses.pop(0)
            return None if chunk_id in image.prefetch.planned else jobs.reading(chunk_id)

        async def follow_misses() -> None:
            while misses and jobs.any_left:
                await take(next_job)
            if not jobs.any_left:
                image.prefetch.report_misses(None)

        def on_miss(chunk_id: int) -> None:
            if not image.tiers.local.holds(image.index.chunks.digest(chunk_id)):
                misses.append(chunk_id)
                self.spawn(image, "misses", follow_misses)

        image.prefetch.report_misses(on_miss)
        self.spawn(image, f"learned {command}", lambda: take(lambda: jobs.first(command)))

    def opened(self, image: OpenImage, file_id: int, push: Push | None) -> bool:
        """A file has been opened through FUSE. Return whether the kernel should read it in long strides."""
        policy = image.prefetch
        if push and (positions := policy.pages.take(file_id)):
            self.spawn(image, f"pages {file_id}", lambda: push_pages(image, file_id, positions, push))
        if not policy.expects_long_reads(file_id):
            return False
        # A profile that has some shards of a set knows better than to fetch the others.
        if not policy.downloading or (file_id not in policy.downloading and not image.metadata.profile):
            self.spawn(image, f"shards {file_id}", lambda: fetch_other_shards(image, file_id))
        return True

    async def await_download(self, image: OpenImage, file_id: int) -> bool:
        """A large file is being opened. If all of it is wanted and it is arriving fast, wait until it is whole."""
        sets = [] if image.metadata.profile else await blocking(lambda: image.shard_sets)
        self.opened(image, file_id, None)
        wanted = file_id in image.prefetch.downloading or any(file_id in shards for shards in sets)
        return wanted and await await_whole(image, file_id)

    def fill(self, image: OpenImage) -> None:
        async def fill() -> None:
            with trio.move_on_after(_LONGEST_FILL_DELAY):
                await trio.sleep(_QUIET)
                await image.tiers.loaded.wait()
                if task := self._tasks.get((image, "prefetch")):
                    await task.done.wait()
                await _until(lambda: image.files.last_read + _QUIET)
            while True:
                with contextlib.suppress(Unavailable):
                    await warm_all(image, Priority.FILL, lambda done, total: trio.lowlevel.checkpoint())
                    return image.timeline.mark("filled")
                await trio.sleep(5)

        self.spawn(image, "fill", fill)

    def spawn(self, image: OpenImage, name: str, work: Callable[[], Awaitable[None]]) -> None:
        """Run work for an image, unless the same is running. It is cancelled when the image's last mount goes."""
        if (running := self._tasks.get((image, name))) and not running.scope.cancel_called:
            return
        task, handle = _Task(), self._node.open_images.acquire(image)
        self._tasks[image, name] = task

        async def run() -> None:
            try:
                with handle, task.scope:
                    await work()
            except Error as error:
                log.warning("background work failed", work=name, image=image.name, error=str(error))
            except Exception:
                self._node.counters.errors["internal"] += 1
                log.exception("background work failed", work=name, image=image.name)
            finally:
                if self._tasks.get((image, name)) is task:
                    del self._tasks[image, name]
                task.done.set()

        self._node.nursery.start_soon(run)

    async def _complete(self, image: OpenImage) -> None:
        """Make whole the files that were read through FUSE, so that the next mount reads them natively."""
        while image.files.demanded:
            await _until(lambda: image.files.last_read + _QUIET)
            # Not at once: the caller may be timing a container's exit, or about to start the next.
            await trio.sleep(0.2)
            with trio.move_on_after(_LONGEST_DELAY):
                await _until(self._end_of_starts)
            with trio.CancelScope(shield=True):
                file_ids, image.files.demanded = image.files.demanded, set()
                await complete(image, file_ids)

    def _end_of_starts(self) -> float:
        images = self._node.open_images.images.values()
        return max(min(image.files.last_read + _QUIET, image.timeline.epoch + _START) for image in images)
