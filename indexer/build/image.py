"""Makes an image's stored objects from its layers' entries. Equal input gives equal bytes."""

import itertools
from array import array
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec

from cache_tiers.digest import Digest, digest_of
from cache_tiers.locations import LOCATIONS, Locations, pack_u32
from cache_tiers.packs import Location
from cache_tiers.stores.base import Store
from indexer.build.erofs import write_erofs
from indexer.build.inodes import Numbered, number_inodes
from indexer.build.tree import merge_layers
from indexer.format.chains import Chain
from indexer.format.entries import CHUNK_REF, Content, Entry, Kind
from indexer.format.index import CONTENT, DIRENT, INDEX, INODE, IndexTables
from indexer.format.layers import load_layer
from indexer.format.metadata import EROFS, ImageDocuments


def build_image(
    layers: Iterable[Iterable[Entry]],
    *,
    platform: str,
    config: bytes,
    diff_ids: list[str],
    locate: Callable[[Digest], Location],
    warn: Callable[[str], None],
) -> ImageDocuments:
    """`locate` is asked once for each chunk of the merged tree, in path order, after every layer has been read."""
    inodes = number_inodes(merge_layers(layers, warn))
    erofs = write_erofs(inodes)
    erofs_digest, erofs_data = digest_of(erofs), EROFS.seal(erofs)
    # Each stage's memory grows with the image's entries, so each is freed before the next is made.
    del erofs

    contents = _Contents(inode.entry.content for inode in inodes if inode.entry.content)
    tree = _Tree(inodes, contents.file_ids)
    del inodes
    contents.file_ids.clear()
    body = msgspec.msgpack.encode(
        IndexTables(
            platform=platform,
            config=config,
            diff_ids=diff_ids,
            erofs=erofs_digest,
            size=tree.size,
            inodes=bytes(tree.inodes),
            dirents=bytes(tree.dirents),
            text=bytes(tree.text),
            xattrs=[list(xattrs) for xattrs in tree.xattrs],
            contents=bytes(contents.table),
            ref_chunks=contents.ref_chunks.tobytes(),
            ref_ends=contents.ref_ends.tobytes(),
            chunk_digests=b"".join(contents.chunks),
            chunk_sizes=pack_u32(contents.chunk_sizes),
        )
    )
    chunks = list(contents.chunks)
    del tree, contents
    locations = Locations.of([locate(chunk) for chunk in chunks])
    return ImageDocuments(digest_of(body), INDEX.seal(body), erofs_data, LOCATIONS.encode(locations.tables))


def build_prefix(store: Store, chain: Chain) -> ImageDocuments:
    """Build the image that the chain's layers make, with an empty config. Nothing is written."""
    with ThreadPoolExecutor(8) as pool:
        records = list(pool.map(lambda diff_id: load_layer(store, diff_id), chain.diff_ids))
    places = dict(itertools.chain.from_iterable(record.placements() for record in records))
    return build_image(
        [record.decode_entries() for record in records],
        platform=chain.platform,
        config=b"{}",
        diff_ids=chain.diff_ids,
        locate=places.__getitem__,
        warn=lambda message: None,  # The indexer has already shown these warnings to someone who can act on them.
    )


class _Contents:
    """The tables of contents, refs and chunks. Refs and chunks keep the order given; contents are sorted."""

    def __init__(self, contents: Iterable[Content]) -> None:
        self.chunks: dict[Digest, int] = {}
        self.chunk_sizes = array("I")
        self.ref_chunks = array("I")
        self.ref_ends = array("Q")
        self.file_ids: dict[Digest, int] = {}
        unsorted = bytearray()
        for content in contents:
            if content.digest not in self.file_ids:
                self.file_ids[content.digest] = len(unsorted)
                first, count, head = len(self.ref_chunks), len(content.refs) // CHUNK_REF.size, content.head
                unsorted += CONTENT.pack(content.digest, content.size, first, count, len(head), head)
                self._add_refs(content)
        self.table = bytearray()
        for file_id, digest in enumerate(sorted(self.file_ids)):
            offset, self.file_ids[digest] = self.file_ids[digest], file_id
            self.table += unsorted[offset : offset + CONTENT.size]

    def _add_refs(self, content: Content) -> None:
        end = len(content.head)
        for chunk, size in content.chunks():
            chunk_id = self.chunks.setdefault(chunk, len(self.chunks))
            if chunk_id == len(self.chunk_sizes):
                self.chunk_sizes.append(size)
            end += size
            self.ref_chunks.append(chunk_id)
            self.ref_ends.append(end)


class _Tree:
    """The tables of inodes, dirents, text and xattrs."""

    def __init__(self, inodes: Sequence[Numbered], file_ids: dict[Digest, int]) -> None:
        self.inodes = bytearray()
        self.dirents = bytearray()
        self.text = bytearray()
        self.xattrs: dict[tuple[tuple[bytes, bytes], ...], int] = {(): 0}
        self.size = 0
        for inode in inodes:
            entry = inode.entry
            size = first = second = 0
            if entry.content:
                size, first = entry.content.size, file_ids[entry.content.digest]
                self.size += size
            elif inode.children is not None:
                first, second = len(self.dirents) // DIRENT.size, len(inode.children)
                for name, child in inode.children:
                    self.dirents += DIRENT.pack(len(self.text), len(name), child)
                    self.text += name
            elif entry.kind is Kind.SYMLINK:
                size, first = len(entry.target), len(self.text)
                self.text += entry.target
            elif entry.kind in (Kind.CHAR, Kind.BLOCK):
                first, second = entry.major, entry.minor
            xattrs = self.xattrs.setdefault(entry.xattrs, len(self.xattrs))
            self.inodes += INODE.pack(
                inode.mode, entry.uid, entry.gid, inode.nlink, entry.mtime, entry.mtime_nsec, xattrs,
                size, first, second, inode.parent,
            )  # fmt: skip
