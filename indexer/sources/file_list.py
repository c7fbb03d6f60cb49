"""Files that their source lists with hashes, as one layer: a hub's commit, or the plain blobs of a model artifact."""

import contextlib
import copy
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Set
from typing import NamedTuple

import msgspec

from cache_tiers.errors import Damaged
from indexer.format import limits
from indexer.format.entries import Content, Entry, Kind
from indexer.sources.base import Advance, Body, HashedFile, ListedLayer
from indexer.sources.blocks import Blocks, BlockStream, read_ahead


class ListedFile(NamedTuple):
    path: str
    size: int
    checksum: str
    """In hex: the file's SHA-256, or else Git's ID of the blob."""
    is_sha256: bool

    def hashed(self) -> HashedFile:
        return HashedFile(f"{'sha256' if self.is_sha256 else 'git'}:{self.checksum}", self.size)


class _FileBody(NamedTuple):
    stream: BlockStream
    end: int

    def read(self, size: int, /) -> bytes:
        return self.stream.read(min(size, self.end - self.stream.position))


class FileListLayer(ListedLayer):
    """Owners and times are fixed and anyone may read, so that the same files always give the same image."""

    def __init__(
        self,
        label: str,
        files: list[ListedFile],
        read: Callable[[ListedFile], Blocks],
        advice: str,
        executables: Set[str] = frozenset(),
    ) -> None:
        """`advice` says what to do about a path that no image can have."""
        self.label = label
        self._files = sorted(files)
        self._entries = _describe(self._files, executables, label, advice)
        self._read = read
        self._known: Mapping[HashedFile, Content] = {}
        self.files = {file.path.encode(): file.hashed() for file in self._files}
        self.size = sum(file.size for file in files)
        # The listing fixes every byte, so its digest lets a store recognise the layer without reading it again.
        # The hashed text is shorter than a tar header, so no layer of a container image can have the same diff ID.
        listing = hashlib.sha256(msgspec.msgpack.encode([*self._files, *sorted(executables)])).digest()
        self.blob_digest = self.diff_id = "sha256:" + hashlib.sha256(b"casfs hub-listing 1\n" + listing).hexdigest()

    def without(self, known: Mapping[HashedFile, Content]) -> "FileListLayer":
        layer = copy.copy(self)
        layer._known = known
        layer._files = [file for file in self._files if file.hashed() not in known]
        layer.size = sum(file.size for file in layer._files)
        return layer

    def entries(self, advance: Advance) -> Iterator[tuple[Entry, Body | None]]:
        def counted(blocks: Blocks) -> Blocks:
            for block in blocks:
                advance(len(block))
                yield block

        with contextlib.closing(read_ahead(self._checked_blocks())) as blocks:
            stream = BlockStream(counted(blocks))
            for entry in self._entries:
                if entry.size and (content := self._known.get(self.files[entry.path])):
                    yield msgspec.structs.replace(entry, content=content), None
                    continue
                end = stream.position + entry.size
                yield msgspec.structs.replace(entry), _FileBody(stream, end) if entry.size else None
                stream.skip(end - stream.position)
            stream.skip(1)  # Waits for the last file's check.

    def _checked_blocks(self) -> Blocks:
        for file in self._files:
            git_header = b"blob %d\0" % file.size
            found = hashlib.sha256() if file.is_sha256 else hashlib.sha1(git_header, usedforsecurity=False)
            left = file.size
            with contextlib.closing(self._read(file)) as blocks:
                for block in blocks:
                    if (left := left - len(block)) < 0:
                        break
                    found.update(block)
                    yield block
            if left or found.hexdigest() != file.checksum:
                raise Damaged(
                    f"{limits.quoted(file.path.encode())} in {self.label} does not match the size and hash that the "
                    "source states: try again, and check any mirror or proxy between"
                )


def _describe(files: list[ListedFile], executables: Set[str], label: str, advice: str) -> list[Entry]:
    """Return the files in their order, each after the directories above it."""
    entries = {b"": Entry(b"", Kind.DIRECTORY, 0o755)}
    for file in files:
        path = file.path.encode()
        names = path.split(b"/")
        what = f"{label} lists {limits.quoted(path)}"
        if b"\0" in path or {b"", b".", b".."}.intersection(names):
            raise Damaged(f"{what}, which is not a path inside it: {advice}")
        limits.check_path(path, label)
        if file.size not in range(1 << 63) or not re.fullmatch(
            f"[0-9a-f]{{{64 if file.is_sha256 else 40}}}", file.checksum
        ):
            raise Damaged(f"{what} with no size or hash to check it against: check any mirror or proxy between")
        above = (b"/".join(names[:depth]) for depth in range(1, len(names)))
        kinds = [entries.setdefault(each, Entry(each, Kind.DIRECTORY, 0o755)).kind for each in above]
        if path in entries or Kind.FILE in kinds:
            raise Damaged(f"{what}, which clashes with another of its files: {advice}")
        entries[path] = Entry(path, Kind.FILE, 0o755 if file.path in executables else 0o644, size=file.size)
    return list(entries.values())
