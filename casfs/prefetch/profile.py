"""Fetches what a start is known to read, and has it ready before the container asks."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import structlog

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.fetch.fetcher import SpanRequest
from cache_tiers.fetch.requests import Priority
from cache_tiers.fetch.spans import Part, gather
from cache_tiers.locations import FileContent, Locations, view_u32
from cache_tiers.packs import pack_key
from cache_tiers.tasks import blocking, together
from casfs.node.image import OpenImage
from casfs.prefetch.weights import fetch_whole
from casfs.prefetch.whole_files import make_whole
from indexer.format.profile_reads import Read, chunk_ids_of, downloaded_whole, file_ids_by_path
from indexer.format.profiles import Profile

# Small first, so that the first files arrive after one round trip; then large, so that there are few requests.
_SIZES = [256 << 10, 768 << 10, 2 << 20, 3 << 20, *[5 << 20] * 64]
# A larger file would be opened, and so pinned to FUSE, long before it is whole.
_EAGER = 16 << 20
_LEAD = 60
_MOST_BEHIND = 512 << 20

log = structlog.get_logger()


class Plan(NamedTuple):
    """Both in first-use order."""

    chunk_ids: Sequence[int]
    contents: Sequence[int]
    hot: Locations | None = None
    """Where `chunk_ids` lie in hot packs."""
    source: str = "recorded"
    until_ready: bool = False


def plan_of(profile: Profile | None) -> Plan:
    if profile is None:
        return Plan([], [])
    return Plan(
        view_u32(profile.chunk_ids),
        view_u32(profile.contents),
        Locations(profile.locations),
        until_ready=profile.until_ready,
    )


def plan_of_reads(image: OpenImage, reads: list[Read], file_ids: Mapping[bytes, int] | None = None) -> Plan:
    file_ids = file_ids or file_ids_by_path(image.index, (read.path for read in reads))
    contents = dict.fromkeys(file_ids[read.path] for read in reads if read.path in file_ids)
    return Plan(chunk_ids_of(image.index, reads, file_ids), list(contents))


def large_files(image: OpenImage, plan: Plan) -> list[int]:
    """Return the plan's files that are downloaded whole, in first-use order."""
    whole = downloaded_whole(image.index, set(plan.chunk_ids)) if image.prefetch.data_files else set()
    return [file_id for file_id in plan.contents if file_id in whole]


def request_plan(image: OpenImage, plan: Plan, priority: Priority, large: Collection[int]) -> list[SpanRequest]:
    """Ask for the plan's chunks that the node lacks, from hot packs where they are in one, but for `large` files."""
    tiers, origin, chunks = image.tiers, image.origin, image.index.chunks
    whole = (
        file_id for file_id in plan.contents if file_id in large or tiers.disk.has(image.index.content_digest(file_id))
    )
    covered = {chunk_id for file_id in whole for chunk_id in image.index.content(file_id).chunk_ids}
    origin.hot = plan.hot or origin.hot
    parts = (
        Part(chunks.digest(chunk_id), plan.hot[position]) if plan.hot else origin.part(chunk_id)
        for position, chunk_id in enumerate(plan.chunk_ids)
        if chunk_id not in covered
    )
    return tiers.fetcher.fetch(origin, gather(tiers.lacking(origin, parts), _SIZES if plan.hot else ()), priority)


async def prefetch(image: OpenImage, plan: Plan) -> None:
    large = large_files(image, plan)
    image.prefetch.add_plan(plan.source, plan.chunk_ids, set(plan.contents) - set(large))
    image.prefetch.add_downloads(large)
    await together(
        lambda: _prefetch_chunks(image, plan, set(large)), lambda: fetch_whole(image, large, Priority.PROFILE)
    )
    if plan.until_ready:
        image.tiers.fetch(image.origin, await blocking(_rest_of_libraries, image, plan), Priority.FILL)


def _rest_of_libraries(image: OpenImage, plan: Plan) -> list[int]:
    """Return the chunks that the plan lacks of its own files, which are libraries or else small.

    A server's first request runs other parts of them than its boot did.
    """
    room, chunk_ids = min(_MOST_BEHIND, image.tiers.disk.limit // 8), list[int]()
    for file_id in plan.contents:
        content = image.index.content(file_id)
        if len(content.chunk_ids) > 1 and file_id not in image.prefetch.data_files:
            rest = [chunk_id for chunk_id in content.chunk_ids if chunk_id not in image.prefetch.planned]
            size = sum(map(image.origin.locations.length.__getitem__, rest))
            if size <= room and not image.tiers.disk.has(content.digest):
                room -= size
                chunk_ids += rest
    return chunk_ids


async def _prefetch_chunks(image: OpenImage, plan: Plan, large: set[int]) -> None:
    began = time.monotonic()
    requests = request_plan(image, plan, Priority.PROFILE, large)
    writer = await blocking(
        _FileWriter, image, plan._replace(contents=[each for each in plan.contents if each not in large])
    )
    for request in requests:
        await request.done.wait()
        await blocking(writer.advance)
        lost = isinstance(request.error, Damaged | NotFound)
        damaged = {digest for when, digest in image.tiers.local.damaged.copy() if when > began}
        if lost or request.wrong or _brought(requests, damaged):
            log.warning("a profile is damaged", image=image.name, pack=pack_key(request.span.pack))
            image.timeline.warn(f"the profile of {image.name} is damaged, so starts are slower: run `casfs verify`")
            image.prefetch.distrust_plans()
    image.timeline.mark("profile fetched")
    while not await blocking(writer.advance):
        await image.prefetch.pages.one_ends()
    image.timeline.mark("profile's files ready")


def _brought(requests: list[SpanRequest], digests: set[Digest]) -> bool:
    return bool(digests) and any(part.digest in digests for request in requests for part in request.span.parts)


class _FileWriter:
    """Makes whole the files that a plan reads entirely. Of the others, it notes the parts to put in the page cache."""

    def __init__(self, image: OpenImage, plan: Plan) -> None:
        self._image = image
        self._order = {file_id: turn for turn, file_id in enumerate(plan.contents)}
        self._pending: list[tuple[int, FileContent]] = []
        rank = {chunk_id: position for position, chunk_id in enumerate(plan.chunk_ids)}
        for file_id, turn in self._order.items():
            content = image.index.content(file_id)
            if image.tiers.disk.has(content.digest):
                continue
            if content.size <= _EAGER and all(chunk_id in rank for chunk_id in content.chunk_ids):
                self._pending.append((turn, content))
            else:
                wanted = sorted(
                    (rank[chunk_id], position)
                    for position, chunk_id in enumerate(content.chunk_ids)
                    if chunk_id in rank
                )
                image.prefetch.pages.add(file_id, [position for _, position in wanted])

    def advance(self) -> bool:
        """Make the files whose chunks have arrived. Return False if some were put off for more urgent work. Blocks."""
        waiting: list[tuple[int, FileContent]] = []
        for done, (turn, content) in enumerate(self._pending):
            # While the container is loading a large file, the cores are better spent on that than on what comes later.
            loading = [self._order[each] for each in self._image.prefetch.pages.being_pushed() if each in self._order]
            if loading and turn > max(loading) + _LEAD:
                self._pending = waiting + self._pending[done:]
                return False
            if self._image.tiers.holds_all(self._image.origin, content):
                make_whole(self._image, content)
            else:
                waiting.append((turn, content))
        self._pending = waiting
        return True
