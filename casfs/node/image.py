"""An image that is open on this node. It holds what never changes, and an object for each part that does."""

import functools
from collections import Counter
from dataclasses import dataclass

from cache_tiers.disk.segments import chunk_key
from cache_tiers.fetch.origin import Origin
from cache_tiers.tiers import Tiers
from cache_tiers.timeline import Timeline
from casfs.node.files import FileReader
from casfs.node.metadata import Metadata
from casfs.node.policy import PrefetchPolicy
from indexer.format.index import INODE, Index, Inode
from indexer.format.large_files import shard_sets


@dataclass(frozen=True, eq=False)
class OpenImage:
    tiers: Tiers
    index: Index
    origin: Origin
    metadata: Metadata
    prefetch: PrefetchPolicy
    files: FileReader

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def store_url(self) -> str:
        return self.origin.store.url

    @property
    def timeline(self) -> Timeline:
        return self.origin.timeline

    @functools.cached_property
    def chunk_keys(self) -> frozenset[int]:
        return frozenset(map(chunk_key, map(self.index.chunks.digest, range(len(self.index.chunks)))))

    @functools.cached_property
    def duplicates(self) -> dict[int, int]:
        """For each content that several files have, how many."""
        inodes = map(Inode._make, INODE.iter_unpack(self.index.tables.inodes))
        counts = Counter(file_id for file_id in map(self.index.content_of, inodes) if file_id is not None)
        return {file_id: count for file_id, count in counts.items() if count > 1}

    @functools.cached_property
    def shard_sets(self) -> list[list[int]]:
        return shard_sets(self.index)

    def footprint(self) -> tuple[int, int]:
        """Return the bytes of disk and the number of files that the image takes in the cache. This is slow."""
        disk, chunks = self.tiers.disk, self.index.chunks
        digests = map(self.index.content_digest, range(self.index.content_count))
        files = [size for digest in digests if (size := disk.order.size(digest) or disk.partials.size(digest))]
        places = [place for chunk_id in range(len(chunks)) if (place := disk.chunks.find(chunks.digest(chunk_id)))]
        return sum(files) + sum(length for _, _, length in places), len(files) + len({place[0] for place in places})

    def resident(self) -> int:
        """Return how much of the image is on the disk. Slow: call it in a thread."""
        disk, chunks, holds = self.tiers.disk, self.index.chunks, self.tiers.local.is_on_disk
        total = 0
        for file_id in range(self.index.content_count):
            content = self.index.content(file_id)
            here = content.size
            if not disk.has(content.digest):
                absent = sum(
                    chunks.sizes[chunk_id] for chunk_id in content.chunk_ids if not holds(chunks.digest(chunk_id))
                )
                here = 0 if absent == content.size - len(content.head) else here - absent
                here = max(here, min(disk.partials.size(content.digest), content.size))
            total += here * self.duplicates.get(file_id, 1)
        return total
