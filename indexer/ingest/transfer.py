"""Copies the chunks of an image that this store lacks from another store, and checks each on the way."""

import collections
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, NotFound
from cache_tiers.fetch.spans import Part, Span, gather
from cache_tiers.locations import LOCATIONS, Locations
from cache_tiers.packs import PACK_HEADER, Location, decode_chunk, pack_key
from cache_tiers.stores.base import Store
from indexer.format.index import INDEX, Index
from indexer.format.layers import READER, LayerRecord, load_layer, placements
from indexer.format.metadata import EROFS, ImageDocuments, load_erofs, load_locations
from indexer.ingest.dedup import Deduplicator
from indexer.ingest.layers import Built, ImageIngest
from indexer.ingest.summary import Progress
from indexer.repair.pack_check import PackChecker

_READS = 12
_GAP = 32 << 10


@dataclass(slots=True)
class _Remote:
    """Stands for a chunk's bytes, which stay in the other store until they are known to be needed."""

    location: Location
    size: int

    def __len__(self) -> int:
        return self.size


class _Wanted(dict[Digest, _Remote]):
    """Takes the place of a pack writer, and only notes what it is given."""

    def add(self, digest: Digest, data: _Remote) -> None:
        self[digest] = data

    def start_job(self) -> None: ...

    def flush(self) -> None: ...


class ImageTransfer(ImageIngest):
    def __init__(self, source: Store, store: Store, pool: Executor, checker: PackChecker) -> None:
        super().__init__(store, pool, checker, Progress())
        self._source = source

    def bring(self, index: Index, index_body: bytes, similar: Iterable[Digest]) -> Built:
        """Every pack is in the store when this returns."""
        index_data, erofs_data = INDEX.seal(index_body), EROFS.seal(load_erofs(self._source, index))
        theirs = load_locations(self._source, index)
        wanted = _Wanted()
        dedup = Deduplicator(self._pool, self._finder, wanted, self.places)
        for image in similar:
            dedup.consider(image)
        lacking = self._lacking_layers(index.tables.diff_ids)
        for record in lacking:
            # In the order of the layer's tar, which gives the hooks that indexing the layer gives.
            places = dict(record.placements())
            for entry in record.decode_entries():
                for digest, size in entry.content.chunks() if entry.content else ():
                    dedup.add(digest, _Remote(places[digest], size))
            dedup.end_layer()
        for (digest, location), size in zip(placements(index.chunks, theirs), index.chunks.sizes, strict=True):
            dedup.add(digest, _Remote(location, size))
        dedup.end_layer()
        dedup.finish()
        self._move(wanted)
        for record in lacking:
            self._records[record.diff_id] = replace(record, locations=self._locate(record.chunks).tables)
            self._unwritten.add(record.diff_id)
        locations_data = LOCATIONS.encode(self._locate(index.chunks).tables)
        return self._finish(ImageDocuments(index.digest, index_data, erofs_data, locations_data), dedup.hooks)

    def _lacking_layers(self, diff_ids: list[str]) -> list[LayerRecord]:
        """Reuse the layer records that this store has, and return the other store's records of the remaining layers."""

        def ours(diff_id: str) -> LayerRecord | None:
            try:
                return load_layer(self._store, diff_id)
            except (NotFound, Damaged):
                return None

        for record in filter(None, self._pool.map(ours, diff_ids)):
            if self._checker.holds_all(Locations(record.locations)):
                if record.reader >= READER:  # Otherwise the other store's record may come from a later tar reader.
                    self._records[record.diff_id] = record
                self.places.update(record.placements())
        lacking = [diff_id for diff_id in dict.fromkeys(diff_ids) if diff_id not in self._records]
        return list(self._pool.map(lambda diff_id: load_layer(self._source, diff_id), lacking))

    def _move(self, wanted: _Wanted) -> None:
        self._checker.check_soon({remote.location.pack for remote in wanted.values()})
        by_pack = collections.defaultdict(list)
        for digest, remote in wanted.items():
            if self._checker.holds(remote.location):
                self.places[digest] = remote.location
            else:
                by_pack[remote.location.pack].append(Part(digest, remote.location))
        # A pack that is wanted whole is copied by itself. It then keeps its name, by which a second run finds it.
        alone = {pack for pack, parts in by_pack.items() if _has_no_gap(parts)}
        runs = [by_pack.pop(pack) for pack in list(by_pack) if pack in alone]
        for run in [*runs, [part for parts in by_pack.values() for part in parts]]:
            spans = gather(sorted(run, key=lambda part: part.location), gap=_GAP)
            self._writer.add_encoded(self._download(spans, wanted))
            self._writer.flush()

    def _download(self, spans: list[Span], wanted: _Wanted) -> Iterator[tuple[Digest, bytes]]:
        def read(span: Span) -> list[tuple[Digest, bytes]]:
            key = pack_key(span.pack)
            try:
                data = self._source.get(key, span.start, span.size)
                chunks = [
                    (digest, data[(start := at.offset - span.start) : start + at.length]) for digest, at in span.parts
                ]
                for digest, stored in chunks:
                    decode_chunk(stored, digest, wanted[digest].size)
            except (Damaged, NotFound) as error:
                raise Damaged(f"cannot copy {self._source.describe(key)}, so run `casfs verify`: {error}") from error
            return chunks

        for first in range(0, len(spans), _READS):
            batch = spans[first : first + _READS]
            self._summary.bytes_read += sum(span.size for span in batch)
            for chunks in self._pool.map(read, batch):
                yield from chunks


def _has_no_gap(parts: list[Part]) -> bool:
    end = max(at.offset + at.length for _, at in parts)
    return len(PACK_HEADER) + sum(at.length for _, at in parts) == end
