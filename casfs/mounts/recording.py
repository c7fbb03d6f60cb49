"""The reads made through one mount, for a profile. They go to a file, so that a restart of the daemon loses none."""

import os
import struct
from pathlib import Path

from cache_tiers.tasks import blocking
from indexer.format.index import Index
from indexer.format.profile_reads import Read

_READ = struct.Struct("<IQI")


class Recording:
    def __init__(self, path: Path) -> None:
        self._path = path

    async def note(self, inode: int, file_id: int, offset: int, length: int) -> None:
        await blocking(self._append, _READ.pack(inode, offset, length))

    def _append(self, entry: bytes) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(entry)

    def reads(self, index: Index) -> list[Read]:
        """This blocks, so call it from a worker thread."""
        noted = list(_READ.iter_unpack(self._path.read_bytes())) if os.path.exists(self._path) else []
        wanted = {inode for inode, _, _ in noted}
        paths = {inode: path for path, inode in index.walk() if inode in wanted}
        return [Read(paths[inode], offset, length) for inode, offset, length in noted]
