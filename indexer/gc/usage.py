"""Which bytes of which packs are in use, and which packs are worth writing again without the rest."""

import collections
import itertools
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.formats import Format
from cache_tiers.locations import LOCATIONS, Locations, LocationTables
from cache_tiers.packs import PACK_HEADER, PACK_SIZE
from indexer.format.layers import LAYER, LayerRecord
from indexer.format.profiles import PROFILE, Profile

_MOST_UNUSED = 0.05
"""The waste that is tolerated, as a share of the bytes in use. Below it, only mostly unused packs are repacked."""

Run = tuple[int, int]
"""The start and the end of adjacent chunks in a pack."""


class Remains(NamedTuple):
    """What is still in use of one pack."""

    pack: Digest
    runs: list[Run]

    @property
    def size(self) -> int:
        return sum(end - start for start, end in self.runs)


def format_of(key: str) -> Format[Any]:
    """Return the format of a document that points into packs: locations, a layer record or a profile."""
    return LAYER if key.startswith("layers/") else LOCATIONS if key.endswith("/locations") else PROFILE


def tables_of(document: LocationTables | LayerRecord | Profile) -> LocationTables:
    return document if isinstance(document, LocationTables) else document.locations


class Usage:
    def __init__(self) -> None:
        self.documents = collections.defaultdict[Digest, set[str]](set)
        """The keys of the documents that point into each pack."""
        self._runs = collections.defaultdict[Digest, set[Run]](set)
        self._lock = threading.Lock()

    def add(self, key: str, tables: LocationTables) -> None:
        locations = Locations(tables)
        for number, chunk_ids in itertools.groupby(locations.order, locations.pack.__getitem__):
            runs = _joined(
                [(start := locations.offset[chunk_id], start + locations.length[chunk_id]) for chunk_id in chunk_ids]
            )
            with self._lock:
                self._runs[tables.packs[number]].update(runs)
                self.documents[tables.packs[number]].add(key)

    def runs(self) -> Iterator[Remains]:
        """Yield what is in use of each pack."""
        return (Remains(pack, _joined(sorted(self._runs[pack]))) for pack in sorted(self._runs))

    def plan(self, sizes: Mapping[Digest, int]) -> list[list[Remains]]:
        """Choose among the packs of `sizes`, and return what each new pack is to hold."""
        remains = [each for each in self.runs() if each.pack in sizes]
        unused = {each.pack: max(sizes[each.pack] - len(PACK_HEADER) - each.size, 0) for each in remains}
        excess = sum(unused.values()) - _MOST_UNUSED * sum(each.size for each in remains)
        chosen = []
        for each in sorted(remains, key=lambda each: unused[each.pack] / each.size, reverse=True):
            if excess > 0 or unused[each.pack] > each.size:
                chosen.append(each)
                excess -= unused[each.pack]
        # Packs that the same documents use become neighbours. A hot pack is read in long runs, so it stays apart.
        chosen.sort(key=lambda each: (self._is_hot(each.pack), sorted(self.documents[each.pack])))
        groups: list[list[Remains]] = []
        for _, alike in itertools.groupby(chosen, lambda each: self._is_hot(each.pack)):
            room = 0
            for each in alike:
                if each.size > room:
                    groups.append([])
                    room = PACK_SIZE - len(PACK_HEADER)
                groups[-1].append(each)
                room -= each.size
        return groups

    def _is_hot(self, pack: Digest) -> bool:
        return all(format_of(key) is PROFILE for key in self.documents[pack])


def _joined(runs: list[Run]) -> list[Run]:
    """`runs` is sorted."""
    joined: list[Run] = []
    for start, end in runs:
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined
