"""Read planning: which ranges of which packs to ask for. Round trips are the cost, so near chunks travel together."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.locations import Locations
from cache_tiers.packs import Location

WINDOW = 4 << 20
GAP = 512 << 10
"""Unwanted bytes that are cheaper to read through than to ask around."""


class Part(NamedTuple):
    digest: Digest
    location: Location


class Span(NamedTuple):
    """One request: chunks of one pack, by offset."""

    parts: list[Part]

    @property
    def pack(self) -> Digest:
        return self.parts[0].location.pack

    @property
    def start(self) -> int:
        return self.parts[0].location.offset

    @property
    def size(self) -> int:
        last = self.parts[-1].location
        return last.offset + last.length - self.start


def chunks_in_window(locations: Locations, chunk_id: int) -> list[int]:
    """Return, by offset, the chunks that start in the aligned window of `chunk_id`."""
    return chunks_from(locations, locations.pack[chunk_id], locations.offset[chunk_id] // WINDOW * WINDOW, WINDOW)


def chunks_within(locations: Locations, span: Span) -> list[int]:
    """Return, by offset, the chunks of a span and those in its gaps."""
    return chunks_from(locations, locations.packs.index(span.pack), span.start, span.size)


def chunks_from(locations: Locations, pack: int, start: int, size: int) -> list[int]:
    """Return, by offset, the chunks that start in a range of the pack with this number."""

    def place(other: int) -> tuple[int, int]:
        return locations.pack[other], locations.offset[other]

    first = bisect.bisect_left(locations.order, (pack, start), key=place)
    return list(locations.order[first : bisect.bisect_left(locations.order, (pack, start + size), key=place)])


def gather(parts: Iterable[Part], sizes: Iterable[int] = (), gap: int = GAP) -> list[Span]:
    """Group chunks, given most urgent first, into spans, most urgent first.

    The spans of each pack take their greatest sizes from `sizes`, and then are a window each.
    """
    urgency = {part: rank for rank, part in enumerate(dict.fromkeys(parts))}
    sizes = list(sizes)
    spans: list[Span] = []
    for _, in_pack in itertools.groupby(
        sorted(urgency, key=lambda part: part.location), lambda part: part.location.pack
    ):
        spans += _cut(in_pack, itertools.chain(sizes, itertools.repeat(WINDOW)), gap)
    return sorted(spans, key=lambda span: min(map(urgency.__getitem__, span.parts)))


def _cut(parts: Iterable[Part], sizes: Iterator[int], gap: int) -> Iterator[Span]:
    run: list[Part] = []
    end = limit = 0
    for part in parts:
        offset, length = part.location.offset, part.location.length
        if run and (offset >= limit or offset - end > gap):
            yield Span(run)
            run = []
        if not run:
            limit = offset + next(sizes)
        run.append(part)
        end = offset + length
    if run:
        yield Span(run)
