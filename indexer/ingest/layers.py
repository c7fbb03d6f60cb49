"""Turns an image's layers into packs in the store, and into the documents and layer records that point into them."""

import ctypes
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from msgspec.structs import replace

from cache_tiers.digest import Digest
from cache_tiers.locations import LOCATIONS, ChunkTable, Locations
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.build.image import build_image
from indexer.format import limits
from indexer.format.entries import Entry
from indexer.format.hooks import HOOK, HOOK_IMAGES, Hook, hook_key
from indexer.format.index import Index
from indexer.format.layers import READER, LayerRecord, witness_key
from indexer.format.metadata import ImageDocuments, decode_locations
from indexer.ingest import repack
from indexer.ingest.chunking import cut_file
from indexer.ingest.dedup import ChunkFinder, Deduplicator
from indexer.ingest.listed_files import FileFinder, file_hooks
from indexer.ingest.packing import PackWriter
from indexer.ingest.reuse import image_diff_ids, recorded_chunks, witness_document
from indexer.ingest.summary import Progress, Summary
from indexer.repair.pack_check import PackChecker
from indexer.sources.base import Layer, ListedLayer, SourceImage


@dataclass
class Built:
    """An image whose packs are stored, and all that remains to be written."""

    documents: ImageDocuments
    index: Index
    locations: Locations
    new_records: list[LayerRecord]
    """Includes stored records whose chunks have moved, as those must be written again."""
    old_records: list[LayerRecord]
    hooks: dict[str, bytes]
    witnesses: dict[str, bytes]
    summary: Summary
    reader: int = 1
    """The index is known to come from this revision of the tar reader."""
    is_repair: bool = False


class ImageIngest:
    """Ingests one image. It writes the packs, and leaves every other object for the caller to publish."""

    def __init__(self, store: Store, pool: Executor, checker: PackChecker, progress: Progress) -> None:
        self._store = store
        self._pool = pool
        self._progress = progress
        self._checker = checker
        self.places: dict[Digest, Location] = {}
        self._finder = ChunkFinder(store, checker)
        self._writer = PackWriter(store, pool, self.places, checker.marked)
        self._dedup = Deduplicator(pool, self._finder, self._writer, self.places)
        self._records: dict[str, LayerRecord] = {}
        self._unwritten: set[str] = set()
        self._verified: dict[str, list[Entry]] = {}
        """The entries of each layer read, by the key of its witness."""
        self._witnesses: dict[str, Future[bytes]] = {}
        self._repository: str | None = None
        self._summary = Summary()

    def build(
        self,
        image: SourceImage,
        reused: list[LayerRecord | None],
        similar: Iterable[Digest],
        warn: Callable[[str], None],
    ) -> Built:
        """Read each layer for which `reused` has no record. Every pack is in the store when this returns."""
        self._repository = image.repository
        for record in filter(None, reused):
            self._records[record.diff_id] = record
            self.places.update(record.placements())
        similar = list(similar) if None in reused else []
        for digest in similar:
            self._dedup.consider(digest)
        pairs = list(zip(image.layers, reused, strict=True))
        unread = [layer for layer, record in pairs if not record]
        self.places.update(recorded_chunks(self._store, self._pool, self._checker, unread))
        layers = [layer if record else self._without_stored_files(layer, similar) for layer, record in pairs]
        stack = self._read_layers(layers, reused)
        _release_memory()
        documents = build_image(
            # Hand the lists over one by one, so that each is freed once it is merged.
            (stack.pop(0) for _ in image.layers),
            platform=image.platform,
            config=image.config,
            diff_ids=image_diff_ids(image),
            locate=self.places.__getitem__,
            warn=warn,
        )
        self._summary.bytes_new = self._dedup.bytes_new
        hooks = [hook for layer in layers if isinstance(layer, ListedLayer) for hook in file_hooks(layer).values()]
        built = self._finish(documents, self._dedup.hooks + hooks)
        built.reader, built.is_repair = READER, self._checker.thorough
        return built

    def _without_stored_files(self, layer: Layer, similar: list[Digest]) -> Layer:
        if self._checker.thorough or not isinstance(layer, ListedLayer):
            return layer
        finder = FileFinder(self._store, self._pool, self._checker, layer)
        finder.search(similar)
        self.places.update(finder.places)
        return layer.without(finder.contents)

    def _finish(self, documents: ImageDocuments, hooks: list[Digest]) -> Built:
        index = Index.decode(documents.index_data, documents.digest)
        locations = decode_locations(documents.locations_data, index)
        if windows := repack.windows_to_copy(locations):
            self._copy(index.chunks, locations, windows)
            locations = self._locate(index.chunks)
            documents = documents._replace(locations_data=LOCATIONS.encode(locations.tables))
        self._writer.wait()
        self._summary.bytes_added = self._writer.bytes_written
        new = [record for diff_id, record in self._records.items() if diff_id in self._unwritten]
        old = [record for diff_id, record in self._records.items() if diff_id not in self._unwritten]
        hook_documents = self._hooks(index.digest, hooks)
        witnesses = {key: document.result() for key, document in self._witnesses.items()}
        return Built(documents, index, locations, new, old, hook_documents, witnesses, self._summary)

    def _hooks(self, image: Digest, hooks: list[Digest]) -> dict[str, bytes]:
        # A hook also lists the images that shared most with this one, in case this one is removed first.
        others = [other for other, _ in self._finder.found.most_common(HOOK_IMAGES) if other != image]
        data = HOOK.encode(Hook([image, *others][:HOOK_IMAGES]))
        return {hook_key(chunk): data for chunk in hooks}

    def _read_layers(self, layers: list[Layer], reused: list[LayerRecord | None]) -> list[list[Entry]]:
        stack, count = [], 0
        for layer, record in zip(layers, reused, strict=True):
            stack.append(self._entries(layer, record))
            count += len(stack[-1])
            limits.ENTRIES.check(count, f"the image, up to {layer.label},")
        self._verified.clear()
        self._dedup.finish()
        for layer, entries in zip(layers, stack, strict=True):
            if layer.diff_id and layer.diff_id not in self._records:
                files = layer.files if isinstance(layer, ListedLayer) else {}
                hashes = {path: file.hash for path, file in files.items()}
                self._records[layer.diff_id] = LayerRecord.of(layer.diff_id, entries, self.places.__getitem__, hashes)
                self._unwritten.add(layer.diff_id)
        return stack

    def _entries(self, layer: Layer, record: LayerRecord | None) -> list[Entry]:
        witness = witness_key(layer.diff_id, layer.blob_digest) if layer.diff_id and layer.blob_digest else ""
        if record or witness in self._verified:
            self._summary.layers_skipped += 1
            self._progress.skipped(layer)
            return record.decode_entries() if record else self._verified[witness]
        entries = self._read(layer)
        if layer.diff_id and layer.blob_digest:
            self._verified[witness] = entries
            self._witnesses[witness] = self._pool.submit(
                witness_document, self._store, layer.diff_id, layer.blob_digest, self._repository
            )
        return entries

    def _read(self, layer: Layer) -> list[Entry]:
        entries = []
        with self._progress.reading(layer) as show:

            def advance(count: int) -> None:
                self._summary.bytes_read += count
                show(count)

            stream = layer.entries(advance)
            try:
                for entry, body in stream:
                    if body is not None:
                        entry.content = cut_file(body, entry.size, self._dedup.add)
                    entries.append(entry)
            finally:
                if isinstance(stream, Generator):
                    stream.close()  # After a failure here, this stops the download.
        self._dedup.end_layer()
        self._summary.layers_read += 1
        return entries

    def _copy(self, chunks: ChunkTable, locations: Locations, windows: list[list[int]]) -> None:
        self._writer.wait()
        self._writer.add_encoded(repack.read_windows(self._store, self._pool, chunks, locations, windows))
        self._writer.flush()
        # Layer records are updated too, or every image built on these layers would copy the same chunks again.
        moved = {chunks.digest(chunk_id) for chunk_ids in windows for chunk_id in chunk_ids}
        for diff_id, record in self._records.items():
            if any(chunk in moved for chunk, _ in record.placements()):
                self._records[diff_id] = replace(record, locations=self._locate(record.chunks).tables)
                self._unwritten.add(diff_id)

    def _locate(self, chunks: ChunkTable) -> Locations:
        return Locations.of([self.places[chunks.digest(chunk_id)] for chunk_id in range(len(chunks))])


def _release_memory() -> None:
    """glibc keeps the buffers that each thread has freed, and the tree that is built next cannot use them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
