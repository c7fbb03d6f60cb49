"""Mends damaged whole files in place, since a kernel-mode mount that has looked a file up keeps its inode.

The disk tier moves such a file to its folder `damaged`, where no new mount finds it. Once it is right it moves back.
"""

import contextlib
import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import structlog
import trio
from blake3 import blake3

from cache_tiers.digest import Digest, digest_of
from cache_tiers.disk.checking import settle
from cache_tiers.disk.segments import chunk_list
from cache_tiers.errors import Error
from cache_tiers.fetch.requests import Priority
from cache_tiers.locations import FileContent
from cache_tiers.tasks import blocking
from cache_tiers.tiers import Tiers
from casfs.node.image import OpenImage
from casfs.node.open_images import OpenImages
from casfs.node.retention import RetentionPolicy

_BATCH = 128
"""How many chunks are compared, and then fetched together."""
_RETRY_SECONDS = 5

log = structlog.get_logger()


class Mender:
    def __init__(self, tiers: Tiers, open_images: OpenImages, retention: RetentionPolicy) -> None:
        self._tiers = tiers
        self._disk = tiers.disk
        self._open_images = open_images
        self._retention = retention
        self._lock = trio.Lock()
        self._woken = trio.Event()
        self.beyond_repair: set[Digest] = set()
        """Files that could not be written to, and that a mount may go on showing as they are."""
        token = trio.lowlevel.current_trio_token()
        self._disk.on_damaged = functools.partial(token.run_sync_soon, lambda: self._woken.set())

    async def run(self) -> None:
        while True:
            self._woken = trio.Event()
            waiting = await self.mend_all()
            with trio.move_on_after(_RETRY_SECONDS if waiting else float("inf")):
                await self._woken.wait()

    async def mend_all(self) -> set[Digest]:
        """Return the files that have to wait for their store."""
        waiting = set()
        async with self._lock:
            for path in await blocking(_listed, self._disk.damaged):
                digest = bytes.fromhex(path.stem)
                try:
                    if await self._mend(path, digest):
                        continue  # If it has been damaged again since, it is back under the same name.
                except Error as error:
                    log.warning("cannot mend a damaged file yet", file=path.stem, error=str(error))
                    waiting.add(digest)
                    continue
                except OSError as error:
                    log.warning("cannot mend a damaged file", file=path.stem, error=error.strerror)
                    self.beyond_repair.add(digest)
                with contextlib.suppress(OSError):
                    await blocking(path.unlink)
        return waiting

    async def _mend(self, path: Path, digest: Digest) -> bool:
        """Return whether the file has moved back."""
        if not (found := _find(digest, list(self._open_images.images.values()))):
            return False
        with self._open_images.acquire(found[0]):
            return await self._mend_from(path, *found)

    async def _mend_from(self, path: Path, image: OpenImage, content: FileContent) -> bool:
        digest = content.digest
        listed = await blocking(chunk_list, image.index.chunks, content)
        # One image's index must not decide what another image reads.
        if await blocking(self._retention.disputes, digest, listed):
            self.beyond_repair.add(digest)
            return False
        with await blocking(_open_for_writing, path) as file:
            hasher = blake3(content.head)
            await blocking(_write, file, {0: content.head})
            for first in range(0, len(content.chunk_ids), _BATCH):
                for chunk in await self._mend_chunks(
                    file, image, content, range(len(content.chunk_ids))[first:][:_BATCH]
                ):
                    hasher.update(chunk)
            await blocking(file.truncate, content.size)
        if hasher.digest() != digest:
            return False
        moved = await blocking(self._put_back, path, content, listed)
        log.info("mended a damaged file", file=path.stem, image=image.name)
        return moved

    async def _mend_chunks(
        self, file: BinaryIO, image: OpenImage, content: FileContent, positions: range
    ) -> list[bytes]:
        """Return the right bytes of these chunks."""
        chunks = await blocking(lambda: {each: _sound_chunk(file, image, content, each) for each in positions})
        wrong = [position for position, chunk in chunks.items() if not chunk]
        self._tiers.fetch(image.origin, [content.chunk_ids[position] for position in wrong], Priority.READAHEAD)
        for position in wrong:
            chunks[position] = await self._tiers.peek(image.origin, content.chunk_ids[position])
        # All are written, since a chunk that was right in the page cache may be rotten on the disk.
        await blocking(_write, file, {content.start(position): chunk for position, chunk in chunks.items()})
        return list(chunks.values())

    def _put_back(self, path: Path, content: FileContent, listed: bytes) -> bool:
        disk = self._disk
        with disk.lock:
            if disk.has(content.digest) or content.digest in disk.partials:
                return False
            if not disk.adopt_file(str(path), content, listed):
                return False
            # Whatever damaged the file may have changed it again while it was being mended.
            disk.suspect(content.digest)
        settle(disk, content.digest)
        disk.fit()
        return True


def _listed(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9a-f]" * 64 + ".*"))


def _find(digest: Digest, images: Collection[OpenImage]) -> tuple[OpenImage, FileContent] | None:
    for image in images:
        if (file_id := image.index.find_content(digest)) is not None:
            return image, image.index.content(file_id)
    return None


def _open_for_writing(path: Path) -> BinaryIO:
    path.chmod(0o600)
    return path.open("r+b", buffering=0)


def _sound_chunk(file: BinaryIO, image: OpenImage, content: FileContent, position: int) -> bytes:
    """Return the chunk from the file, or no bytes if the file's copy is wrong."""
    chunk_id, chunks = content.chunk_ids[position], image.index.chunks
    with contextlib.suppress(OSError):
        if digest_of(data := os.pread(file.fileno(), chunks.sizes[chunk_id], content.start(position))) == chunks.digest(
            chunk_id
        ):
            return data
    return b""


def _write(file: BinaryIO, pieces: dict[int, bytes]) -> None:
    """Write the chunks in order, so that a truncated file grows with no gap that would read as zeros."""
    for offset, piece in pieces.items():
        while piece:
            written = os.pwrite(file.fileno(), piece, offset)
            offset, piece = offset + written, piece[written:]
