"""Tells the disk tier, from any thread, how much each thing in it is needed."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from cache_tiers.digest import Digest
from cache_tiers.disk.eviction import Need
from cache_tiers.disk.segments import chunk_key, chunk_list
from casfs.node.image import OpenImage


class RetentionPolicy:
    def __init__(self) -> None:
        self.images: dict[tuple[str, Digest], OpenImage] = {}
        """The open images, by store and digest. `OpenImages` writes this."""
        self.pinned: dict[OpenImage, frozenset[int]] = {}
        """The keys of each pinned image's pinned chunks. `Pins` writes this."""
        self.irreplaceable: frozenset[OpenImage] = frozenset()
        """Images in use that gc is removing from their store. `Rescue` writes this."""
        self.kept_documents: frozenset[str] = frozenset()
        """The digests, in hex, of images that are not open but must stay mountable, for the snapshotter."""
        self._coming: list[tuple[OpenImage, frozenset[int]]] = []

    @contextlib.contextmanager
    def pinning(self, keys: Mapping[OpenImage, frozenset[int]]) -> Iterator[None]:
        """Keep chunks as if they were pinned, while a pin that is yet to be recorded is being fetched."""
        entries = list(keys.items())
        self._coming = [*self._coming, *entries]
        try:
            yield
        finally:
            self._coming = [each for each in self._coming if not any(each is entry for entry in entries)]

    def _pins(self) -> list[tuple[OpenImage, frozenset[int]]]:
        return [*list(self.pinned.items()), *self._coming, *((each, each.chunk_keys) for each in self.irreplaceable)]

    def _open(self) -> list[OpenImage]:
        return list(self.images.values())

    def of_file(self, digest: Digest) -> Need:
        # An overlay may have the file open, and then unlinking it would free nothing.
        held = any(image.index.find_content(digest) is not None for image in self._open())
        return Need.KEPT if held else Need.LOOSE

    def of_stretch(self, digest: Digest, offset: int, length: int) -> Need:
        # A download stays a partial file when other images' whole files fill their share of the cache.
        for image, pinned in self._pins():
            if (file_id := image.index.find_content(digest)) is not None:
                content = image.index.content(file_id)
                chunk_ids = (content.chunk_ids[position] for position in content.span(offset, length))
                if not pinned.isdisjoint(map(chunk_key, map(image.index.chunks.digest, chunk_ids))):
                    return Need.KEPT
        return min(self.of_file(digest), Need.RUNNING)

    def of_chunks(self, keys: Iterable[int]) -> Need:
        if any(not pinned.isdisjoint(keys) for _, pinned in self._pins()):
            return Need.KEPT
        return Need.RUNNING if any(not image.chunk_keys.isdisjoint(keys) for image in self._open()) else Need.LOOSE

    def of_document(self, name: str) -> Need:
        digest = name[:64]
        held = digest in self.kept_documents or any(image.index.digest.hex() == digest for image in self._open())
        return Need.KEPT if held else Need.LOOSE

    def disputes(self, digest: Digest, listed: bytes) -> bool:
        found = ((image.index, image.index.find_content(digest)) for image in self._open())
        return any(
            each is not None and chunk_list(index.chunks, index.content(each)) != listed for index, each in found
        )
