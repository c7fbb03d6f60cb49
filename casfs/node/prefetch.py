"""Fetches what a start is known to read, and has it ready before the container asks."""

from collections.abc import Sequence
from typing import NamedTuple

import structlog

from cache_tiers.errors import Damaged, NotFound
from cache_tiers.flights import Flight, Why
from cache_tiers.layout import Locations, view_u32
from cache_tiers.packs import pack_key
from cache_tiers.spans import Part, gather
from casfs.node.image import Image
from casfs.node.whole_files import is_complete, make_whole
from casfs.tasks import blocking
from indexer.index import FileContent
from indexer.profile_reads import Read, chunk_rows, content_rows
from indexer.profiles import Profile

# Small first, so that the first files arrive after one round trip; then large, so that there are few requests.
_SIZES = [256 << 10, 768 << 10, 2 << 20, 3 << 20, *[5 << 20] * 64]
# A larger file would be opened, and so pinned to FUSE, long before it is whole.
_EAGER = 16 << 20

log = structlog.get_logger()


class Plan(NamedTuple):
    """Both in first-use order."""

    rows: Sequence[int]
    contents: Sequence[int]
    hot: Locations | None = None
    """Where `rows` lie in hot packs."""


def plan_of(profile: Profile | None) -> Plan:
    if profile is None:
        return Plan([], [])
    return Plan(view_u32(profile.rows), view_u32(profile.contents), Locations(profile.locations))


def plan_of_reads(image: Image, reads: list[Read]) -> Plan:
    contents = content_rows(image.index, (read.path for read in reads)).values()
    return Plan(chunk_rows(image.index, reads), list(dict.fromkeys(contents)))


def request(image: Image, plan: Plan, why: Why) -> list[Flight]:
    """Ask for the plan's chunks that the node lacks, from hot packs where they are in one."""
    tiers, origin, chunks = image.tiers, image.origin, image.index.chunks
    contents = map(image.index.content, plan.contents)
    covered = {row for content in contents if tiers.disk.has(content.digest) for row in content.rows}
    origin.hot = plan.hot or origin.hot
    parts = (
        Part(chunks.digest(row), plan.hot[place]) if plan.hot else origin.part(row)
        for place, row in enumerate(plan.rows)
        if row not in covered
    )
    return tiers.fetcher.fetch(origin, gather(tiers.lacking(parts), _SIZES), why)


async def prefetch(image: Image, plan: Plan) -> None:
    image.profiled |= frozenset(plan.contents)
    flights = request(image, plan, Why.PROFILE)
    pending = _sort_out(image, plan)
    errors = image.tiers.counters.errors
    damaged = errors["damaged"]
    for flight in flights:
        await flight.done.wait()
        pending = await blocking(_make_whole, image, pending)
        if isinstance(flight.error, Damaged | NotFound) or flight.wrong or errors["damaged"] > damaged:
            log.warning("a profile is damaged", image=image.name, pack=pack_key(flight.span.pack))
            image.warn(f"the profile of {image.name} is damaged, so starts are slower: run `casfs verify`")
            image.profiled = frozenset()
    await blocking(_make_whole, image, pending)
    image.mark("profile fetched")


def _sort_out(image: Image, plan: Plan) -> list[FileContent]:
    """Return the files to make whole. Of the others, note the parts to put in the page cache when they are opened."""
    rank = {row: place for place, row in enumerate(plan.rows)}
    entire = []
    for number in plan.contents:
        content = image.index.content(number)
        if image.tiers.disk.has(content.digest):
            continue
        if content.size <= _EAGER and all(row in rank for row in content.rows):
            entire.append(content)
        else:
            wanted = sorted((rank[row], place) for place, row in enumerate(content.rows) if row in rank)
            image.expected[number] = [place for _, place in wanted]
    return entire


def _make_whole(image: Image, contents: list[FileContent]) -> list[FileContent]:
    """Return those whose chunks have yet to arrive."""
    waiting = []
    for content in contents:
        if is_complete(image, content):
            make_whole(image, content)
        else:
            waiting.append(content)
    return waiting
