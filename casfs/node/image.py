"""An image that is open on this node, and the reading of its files."""

import functools
import time
from collections import Counter

import cachetools
import trio

from cache_tiers.disk.partial import Slice
from cache_tiers.disk.segments import chunk_key
from cache_tiers.fetch.readahead import CODE, DATA, Readahead
from cache_tiers.fetch.requests import Origin, Priority
from cache_tiers.locations import FileContent, Locations
from cache_tiers.stores.base import Store
from cache_tiers.tiers import Tiers
from indexer.format.index import INODE, Index, Inode
from indexer.format.large_files import LARGE, data_files, shard_sets
from indexer.format.profiles import Profile

_READAHEAD_FROM = 2 << 20
_REACH = 32 << 20
# The kernel's read-around differs a little from run to run. So many strays from a profile are fetched singly.
_STRAYS = 6


class Image:
    def __init__(self, tiers: Tiers, store: Store, index: Index, locations: Locations, name: str) -> None:
        self.tiers = tiers
        self.index = index
        self.origin = Origin(store, index.chunks, locations)
        self.store_url = store.url
        self.name = name
        self.chain: str | None = None
        self.profile: Profile | None = None
        self.profile_data: bytes | None = None
        self.profiled: frozenset[int] = frozenset()
        """The contents that the profile reads, once it is being prefetched."""
        self.expected: dict[int, list[int]] = {}
        """For contents that will not be whole in time: the places of the chunks that a start reads, in that order."""
        self.pushing: dict[int, set[int]] = {}
        """Those that are being put into the page cache now, each with the places that a reader has got to first."""
        self.documents: set[str] = set()
        self.users = 0
        """Mounts, pins and work under way. While there are any, its whole files are not evicted."""
        self.pinned = False
        self.pinned_keys: frozenset[int] = frozenset()
        self.erofs_checked = False
        self.tasks: dict[str, trio.CancelScope] = {}
        self.warnings: list[str] = []
        self.started = time.time()
        self.moments: list[tuple[float, str]] = []
        self.last_read = 0.0
        """When the kernel last got some of its bytes from us."""
        self.demanded: set[int] = set()
        """Contents that were read through FUSE, and are worth making whole."""
        self.data_files = data_files(index)
        self.downloading: set[int] = set()
        """Large contents that are being fetched whole, for a profile or as shards of a set."""
        self.programs: set[int] = set()
        """Contents that were seen to begin as an ELF file does."""
        self._strays = 0
        self._readaheads: cachetools.LRUCache[int, Readahead] = cachetools.LRUCache(256)

    @functools.cached_property
    def chunk_keys(self) -> frozenset[int]:
        return frozenset(map(chunk_key, map(self.index.chunks.digest, range(len(self.index.chunks)))))

    @functools.cached_property
    def duplicates(self) -> dict[int, int]:
        """For each content that several files have, how many."""
        inodes = map(Inode._make, INODE.iter_unpack(self.index.tables.inodes))
        counts = Counter(row for row in map(self.index.content_of, inodes) if row is not None)
        return {row: count for row, count in counts.items() if count > 1}

    @functools.cached_property
    def shard_sets(self) -> list[list[int]]:
        return shard_sets(self.index)

    def is_read_at_length(self, row: int) -> bool:
        """Whether a file is large data, of which no profile says that only a little is read."""
        return row in self.data_files and row not in self.profiled

    def has_chunks(self, content: FileContent) -> bool:
        return all(self.tiers.holds(self.index.chunks.digest(row)) for row in content.rows)

    def mark(self, what: str) -> None:
        """Put the first time that something happens on the timeline."""
        if all(what != seen for _, seen in self.moments):
            self.moments.append((time.monotonic() - self.origin.epoch, what))

    def warn(self, message: str) -> None:
        if message not in self.warnings and len(self.warnings) < 8:
            self.warnings.append(message)

    async def read(self, row: int, offset: int, length: int) -> bytes | bytearray:
        while isinstance(found := await self._locate(row, offset, length), Slice):
            if data := await found.read():
                return data
        return found

    async def locate(self, row: int, offset: int, length: int) -> bytes | Slice:
        """Like `_locate`. Far into a run, what is present beyond the read is accounted for with it, in one step."""
        found = await self._locate(row, offset, length)
        if not (isinstance(found, Slice) and (pattern := self._readaheads.get(row)) and pattern.streaming):
            return found
        end = offset + found.length
        if (more := min(found.file.present_from(end), _REACH) // length * length) and await self._locate(
            row, end, more
        ):
            self.tiers.counters.fuse_reads -= 1  # Those reads are counted as they come.
            return found._replace(reach=end + more)
        return found

    async def _locate(self, row: int, offset: int, length: int) -> bytes | Slice:
        """Return the bytes or, in a large file's download, where they lie."""
        content = self.index.content(row)
        if content.size >= LARGE and not self.tiers.disk.loaded:
            await self.tiers.loaded.wait()  # Part of it may be here, from before a restart.
        self.tiers.counters.fuse_reads += 1
        self.last_read = time.monotonic()
        self.demanded.add(row)
        places = content.span(offset, length)
        if row in self.pushing:
            self.pushing[row].update(places)
        ahead = self._ahead(row, content, offset, length)
        pattern = self._readaheads.get(row)
        streaming = bool(pattern and pattern.streaming)
        if self._is_downloaded(content, bool(ahead) and (streaming or row in self.data_files)):
            sequential = bool(pattern and pattern.sequential)
            if whole := await self.tiers.read_large(self.origin, content, offset, length, ahead, sequential):
                return whole
            # Only when the cache has no room for the download does the memory tier have to carry the read-ahead.
            ahead = (
                ahead[: self.tiers.memory.limit // 8] if self.tiers.downloader.has_no_room(content.digest) else range(0)
            )
        pieces: list[bytes | memoryview] = (
            [content.head[offset : offset + length]] if offset < len(content.head) else []
        )
        for place in places:
            start = content.start(place)
            data = self.tiers.cached(self.origin, content.rows[place], (content.digest, start), streaming)
            if data is None:
                window = self._wants_window(row, content, place)
                if not window:
                    self.tiers.fetch(self.origin, content.rows[place : places.stop], Priority.DEMAND)
                ahead = self._fetch_ahead(content, ahead)
                data = await self.tiers.demand(self.origin, content.rows[place], window, streaming)
            pieces.append(memoryview(data)[max(offset - start, 0) : offset + length - start])
        self._fetch_ahead(content, ahead)
        if offset == 0 and pieces and pieces[0][:4] == b"\x7fELF":
            self.programs.add(row)
        return b"".join(pieces)

    def _is_downloaded(self, content: FileContent, read_at_length: bool) -> bool:
        if self.tiers.downloader.has_begun(content.digest):
            return True
        # With every chunk here, a download would be a second copy that could push the first out of a small cache.
        return content.size >= LARGE and read_at_length and not self.has_chunks(content)

    def _wants_window(self, row: int, content: FileContent, place: int) -> bool:
        if row in self.profiled and self._strays < _STRAYS:
            self._strays += self.index.chunks.digest(content.rows[place]) not in self.tiers.fetcher.requests
            return False
        # In a large data file, one miss says little about the next.
        return row not in self.data_files or row in self.programs

    def _ahead(self, row: int, content: FileContent, offset: int, length: int) -> range:
        is_data = row in self.data_files
        # A profile says better than a pattern which parts of its programs are read.
        if content.size < _READAHEAD_FROM or (row in self.profiled and row in self.programs):
            return range(0)
        if (readahead := self._readaheads.get(row)) is None:
            room = max(self.tiers.disk.limit, self.tiers.memory.limit) // 8
            readahead = self._readaheads[row] = Readahead(content.size, room, DATA if is_data else CODE)
        wanted = readahead.advise(offset, length)
        return range(0) if self.tiers.disk.has(content.digest) else wanted

    def _fetch_ahead(self, content: FileContent, wanted: range) -> range:
        """Return what is left to ask for, which is nothing."""
        if places := content.span(wanted.start, len(wanted)):
            self.tiers.read_ahead(self.origin, content.rows[places.start : places.stop])
        return range(0)

    def footprint(self) -> tuple[int, int]:
        """Return the bytes of disk and the number of files that the image takes in the cache. Slow."""
        disk, chunks = self.tiers.disk, self.index.chunks
        digests = map(self.index.content_digest, range(self.index.content_count))
        files = [size for digest in digests if (size := disk.order.size(digest) or disk.partial_size(digest))]
        places = [place for row in range(len(chunks)) if (place := disk.chunks.find(chunks.digest(row)))]
        return sum(files) + sum(length for _, _, length in places), len(files) + len({place[0] for place in places})

    def resident(self) -> int:
        """Return how much of the image can be read without the network. Slow: call it in a thread."""
        chunks = self.index.chunks
        total = 0
        for row in range(self.index.content_count):
            content = self.index.content(row)
            here = content.size
            if not self.tiers.disk.has(content.digest):
                absent = sum(
                    chunks.sizes[chunk] for chunk in content.rows if not self.tiers.holds(chunks.digest(chunk))
                )
                here = 0 if absent == content.size - len(content.head) else here - absent
                here = max(here, min(self.tiers.disk.partial_size(content.digest), content.size))
            total += here * self.duplicates.get(row, 1)
        return total
