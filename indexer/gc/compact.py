"""Copies what is in use of some packs into new ones, and points documents at the copies.

Nothing here deletes. The old packs become unreachable, and go as any garbage does. A node that then misses one fetches
the image's locations again.
"""

import bisect
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from cache_tiers.digest import Digest, digest_of
from cache_tiers.errors import NotFound
from cache_tiers.locations import Locations
from cache_tiers.packs import PACK_HEADER, PLANES_PACK_HEADER, Location, pack_key
from cache_tiers.stores.base import ObjectInfo, Store
from indexer.gc.usage import Remains, format_of, tables_of

Put = Callable[[str, bytes], None]


def repoint(store: Store, key: str, moved: Callable[[Location], Location], put: Put) -> None:
    """Point a document at its chunks' new places. It is read afresh, as a writer may have replaced it meanwhile."""
    kind = format_of(key)
    try:
        document = kind.decode(store.get(key), key)
    except NotFound:
        return
    old = Locations(tables_of(document))
    tables = Locations.of([moved(old[chunk_id]) for chunk_id in range(len(old))]).tables
    if tables != old.tables:
        put(key, kind.encode(tables if document is old.tables else replace(document, locations=tables)))


class Compaction:
    def __init__(self, store: Store, put: Put, warn: Callable[[str], None]) -> None:
        self._store = store
        self._put = put
        self._warn = warn
        self._moves: dict[Digest, list[tuple[int, Location]]] = {}
        """For each old pack, the old start and the new place of each run of chunks, sorted by the old start."""

    @property
    def packs(self) -> set[Digest]:
        """The old packs that have been copied."""
        return set(self._moves)

    def copy(self, group: list[Remains]) -> ObjectInfo | None:
        """Write one new pack. Any thread may call this."""
        data = bytearray(PACK_HEADER)
        starts: dict[Digest, list[tuple[int, int, int]]] = {}
        for pack, runs in group:
            if old := self._intact(pack, runs[-1][1]):
                if old.startswith(PLANES_PACK_HEADER):
                    data[: len(PACK_HEADER)] = PLANES_PACK_HEADER
                starts[pack] = []
                for start, end in runs:
                    starts[pack].append((start, len(data), end - start))
                    data += old[start:end]
        if not starts:
            return None
        name = digest_of(data)
        self._put(pack_key(name), bytes(data))
        for pack, moved in starts.items():
            self._moves[pack] = [(start, Location(name, offset, length)) for start, offset, length in moved]
        return ObjectInfo(pack_key(name), len(data), 0)

    def _intact(self, pack: Digest, extent: int) -> bytes | None:
        """Check the whole pack first. Once copied, damage would lie in a pack that matches its name, and go unseen."""
        try:
            data = self._store.get(pack_key(pack))
            if digest_of(data) == pack and len(data) >= extent:
                return data
        except NotFound:
            pass
        self._warn(f"{self._store.describe(pack_key(pack))} is damaged, and was not repacked: run `casfs verify`")
        return None

    def leave(self, packs: Iterable[Digest]) -> None:
        """Let documents go on pointing into these packs."""
        for pack in packs:
            del self._moves[pack]

    def repoint(self, key: str) -> None:
        repoint(self._store, key, self._moved, self._put)

    def _moved(self, chunk: Location) -> Location:
        moves = self._moves.get(chunk.pack, [])
        if place := bisect.bisect_right(moves, chunk.offset, key=lambda move: move[0]):
            start, run = moves[place - 1]
            if chunk.offset + chunk.length <= start + run.length:
                return chunk._replace(pack=run.pack, offset=run.offset + chunk.offset - start)
        return chunk
