"""Stores the floating-point chunks of images that are already in a store again, as byte planes.

Nothing here deletes, and no digest changes. New packs are written, and every document that pointed to the old copies
is pointed to the new ones. gc then frees the old packs, and a node that misses one fetches the locations again.
"""

import contextlib
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound, Unavailable, Unsupported
from cache_tiers.locations import ChunkTable, Locations
from cache_tiers.packs import Location, decode_chunk, pack_key
from cache_tiers.stores.base import Store
from indexer.format import checkpoints
from indexer.format.metadata import image_key, load_index, load_locations
from indexer.gc import marks
from indexer.gc.compact import repoint
from indexer.gc.reachability import image_of_key
from indexer.gc.usage import format_of, tables_of
from indexer.ingest.encoding import LEAST_FOR_PLANES, as_planes
from indexer.ingest.packing import PackWriter
from indexer.sources.base import Warn

_THREADS = 12
_PACKS_AT_ONCE = 4  # Each pack is in memory in both encodings.
_POINTS_INTO_PACKS = re.compile(
    r"layers/[0-9a-f]{64,128}|images/[0-9a-f]{64}/(locations|profile)|checkpoints/[0-9a-f]{64}/.+\.profile"
)


class Sizes(NamedTuple):
    """The bytes of an image's distinct chunks."""

    plain: int
    before: int
    after: int


class Recoded(NamedTuple):
    images: dict[Digest, Sizes]
    checkpoints: dict[Digest, list[Sizes]]
    """For each image, the saved files of its checkpoints."""
    bytes_added: int
    other_images: int
    """Those that share chunks with the images asked for, and now point to the new copies too."""


def recode_images(
    store: Store, images: Iterable[Digest], warn: Warn, advance: Callable[[int, int], None] = lambda done, total: None
) -> Recoded:
    """Recode these images and their checkpoints. `advance` is told how many stored bytes of an image have been read."""
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(marks.writing(store, warn))
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="recode")
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        recoder = _Recoder(store, pool, writer, advance)
        sizes = {image: recoder.write_packs(image) for image in dict.fromkeys(images)}
        saved = {
            image: [recoder.write_packs(each.files) for each in checkpoints.checkpoints_of(store, image)]
            for image in sizes
        }
        others = recoder.repoint_documents(warn)
        return Recoded(sizes, saved, recoder.packs.bytes_written, others)


class _Recoder:
    def __init__(self, store: Store, pool: Executor, writer: marks.Writer, advance: Callable[[int, int], None]) -> None:
        self._store = store
        self._pool = pool
        self._writer = writer
        self._advance = advance
        self._images: list[Digest] = []
        self._moved: dict[Location, Digest] = {}
        """The old copies that have been replaced."""
        self._places: dict[Digest, Location] = {}
        """The new copies."""
        self.packs = PackWriter(store, pool, self._places, writer.marked_packs)

    def write_packs(self, image: Digest) -> Sizes:
        # Claim before reading the locations, so that gc neither repacks the image nor deletes it from here on.
        self._writer.claim(image)
        self._images.append(image)
        index = load_index(self._store, image)
        chunks, locations = index.chunks, load_locations(self._store, index)
        by_pack = [
            {chunk_id: locations[chunk_id] for chunk_id in chunk_ids if locations[chunk_id] not in self._moved}
            for _, chunk_ids in itertools.groupby(locations.order, locations.pack.__getitem__)
        ]
        wanted = [
            places
            for places in by_pack
            if any(not at.planes and chunks.sizes[chunk_id] >= LEAST_FOR_PLANES for chunk_id, at in places.items())
        ]
        lengths = [sum(at.length for at in places.values()) for places in wanted]
        results = self._in_order(lambda places: _recode_pack(self._store, chunks, places), wanted)
        for places, recoded, done in zip(wanted, results, itertools.accumulate(lengths), strict=True):
            digests = {chunk_id: chunks.digest(chunk_id) for chunk_id in recoded}
            self.packs.add_encoded(
                (digests[chunk_id], recoded[chunk_id]) for chunk_id in recoded if digests[chunk_id] not in self._places
            )
            self._moved |= {places[chunk_id]: digest for chunk_id, digest in digests.items()}
            self._advance(done, sum(lengths))
        self.packs.flush()
        self.packs.wait()
        after = sum(self._new_place(locations[chunk_id]).length for chunk_id in range(len(locations)))
        return Sizes(sum(chunks.sizes), sum(locations.length), after)

    def repoint_documents(self, warn: Warn) -> int:
        """Return how many images changed besides those that were recoded."""
        if not self._moved:
            return 0
        listed = (
            info.key for prefix in ("layers/", "images/", checkpoints.PREFIX) for info in self._store.list(prefix)
        )
        keys = list(filter(_POINTS_INTO_PACKS.fullmatch, listed))
        keys = list(itertools.compress(keys, self._pool.map(lambda key: self._is_affected(key, warn), keys)))
        new_packs = {pack_key(at.pack) for at in self._places.values()}
        if lost := self._writer.claim(self._images[0], needed=new_packs, planned=keys):
            raise Unavailable(f"{self._store.describe(lost[0])} has vanished, and no image has changed: run this again")

        def put(key: str, data: bytes) -> None:
            self._writer.confirm()
            self._store.put(key, data)

        # The recoded images change last. Until then a second run, after this one was killed, finds the same work to do.
        last = {image_key(image, "locations") for image in self._images}.intersection(keys)
        first = set(keys) - last
        for stage in first, last:
            list(self._pool.map(lambda key: repoint(self._store, key, self._new_place, put), stage))
        return len({image_of_key(key) for key in first if key.endswith("/locations")})

    def _new_place(self, old: Location) -> Location:
        return self._places[self._moved[old]] if old in self._moved else old

    def _is_affected(self, key: str, warn: Warn) -> bool:
        try:
            locations = Locations(tables_of(format_of(key).decode(self._store.get(key), self._store.describe(key))))
        except NotFound:
            return False
        except (Damaged, Unsupported) as error:
            warn(f"left as it is: {error}")
            return False
        return any(locations[chunk_id] in self._moved for chunk_id in range(len(locations)))

    def _in_order(
        self, work: Callable[[dict[int, Location]], dict[int, bytes]], packs: list[dict[int, Location]]
    ) -> Iterator[dict[int, bytes]]:
        """Like `Executor.map`, which would start on every pack at once."""
        running: deque[Future[dict[int, bytes]]] = deque()
        for places in packs:
            running.append(self._pool.submit(work, places))
            if len(running) == _PACKS_AT_ONCE:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _recode_pack(store: Store, chunks: ChunkTable, places: dict[int, Location]) -> dict[int, bytes]:
    """Return the new stored form of each of these chunks of one pack, or nothing if none would shrink.

    Chunks that keep their encoding move with the rest. A file then still lies in one run, and the old pack can go.
    """
    first, last = min(places.values()), max(places.values())
    recoded = {}
    try:
        data = store.get(pack_key(first.pack), first.offset, last.offset + last.length - first.offset)
        for chunk_id, at in places.items():
            stored = recoded[chunk_id] = data[(start := at.offset - first.offset) : start + at.length]
            plain = decode_chunk(stored, chunks.digest(chunk_id), chunks.sizes[chunk_id])
            if not at.planes and (planes := as_planes(plain)) and len(planes) < len(stored):
                # gc will delete the old copy, which may be the only one anywhere.
                decode_chunk(planes, chunks.digest(chunk_id), chunks.sizes[chunk_id])
                recoded[chunk_id] = planes
    except (Damaged, NotFound) as error:
        key = store.describe(pack_key(first.pack))
        raise Damaged(f"cannot recode {key}, and no image has changed, so run `casfs verify`: {error}") from error
    return recoded if any(len(recoded[chunk_id]) < at.length for chunk_id, at in places.items()) else {}
