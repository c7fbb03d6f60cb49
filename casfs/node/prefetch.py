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
from casfs.node.whole_files import make_whole
from casfs.tasks import blocking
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
    preparer = await blocking(_Preparer, image, plan)
    for flight in flights:
        await flight.done.wait()
        await blocking(preparer.advance)
        if isinstance(flight.error, Damaged | NotFound) or flight.wrong or preparer.met_damage:
            log.warning("a profile is damaged", image=image.name, pack=pack_key(flight.span.pack))
            image.warn(f"the profile of {image.name} is damaged, so starts are slower: run `casfs verify`")
            image.profiled = frozenset()
    await blocking(preparer.advance)
    image.mark("profile fetched")


class _Preparer:
    """Makes whole the files that a plan reads entirely, and decodes into memory its chunks of the others."""

    def __init__(self, image: Image, plan: Plan) -> None:
        self.met_damage = False
        self._image = image
        self._room = image.tiers.memory.limit // 2
        rank = {row: place for place, row in enumerate(plan.rows)}
        steps: list[tuple[int, Sequence[int], int | None]] = []
        for number in plan.contents:
            content = image.index.content(number)
            if image.tiers.disk.has(content.digest):
                continue
            places = [rank[row] for row in content.rows if row in rank]
            if len(places) == len(content.rows) and content.size <= _EAGER:
                steps.append((min(places, default=0), content.rows, number))
            else:
                steps += [(place, [plan.rows[place]], None) for place in places]
        self._steps = [(rows, number) for _, rows, number in sorted(steps, key=lambda step: step[0])]

    def advance(self) -> None:
        """Take the steps whose chunks have arrived."""
        tiers, index = self._image.tiers, self._image.index
        waiting = []
        damaged = tiers.counters.errors["damaged"]
        for rows, number in self._steps:
            if not all(tiers.holds(index.chunks.digest(row)) for row in rows):
                waiting.append((rows, number))
            elif number is not None:
                make_whole(self._image, index.content(number))
            elif self._room > 0:
                digest = index.chunks.digest(rows[0])
                if data := tiers.local(digest, index.chunks.sizes[rows[0]]):
                    tiers.memory.put(digest, data)
                    self._room -= len(data)
        self._steps = waiting
        self.met_damage = tiers.counters.errors["damaged"] > damaged
