"""An open `casfs://` file. It fetches only the chunks that are read, until the reads turn out to be sequential."""

from typing import Any

from fsspec.spec import AbstractBufferedFile

from casfs.api.reader import ImageReader
from indexer.format.index import Inode

_MOST_AHEAD = 32 << 20


class OpenedFile(AbstractBufferedFile):  # type: ignore[misc]  # fsspec has no types.
    DEFAULT_BLOCK_SIZE = 16 << 10  # What `readline` asks for at a time.

    def __init__(self, reader: ImageReader, inode: Inode, *args: Any, cache_type: str = "none", **options: Any) -> None:
        """fsspec's own default would read a whole block past every read."""
        self._reader = reader
        self._inode = inode
        self._buffer, self._buffer_start = b"", 0
        self._run_start = 0
        """The offset at which the present run of sequential reads began."""
        super().__init__(*args, cache_type=cache_type, **options)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if (end := min(end, self.size)) <= start:
            return b""
        buffer_end = self._buffer_start + len(self._buffer)
        if not self._buffer_start <= start <= buffer_end:
            self._buffer_start, self._buffer = self._chunks_of(start, end)
            self._run_start = start
        elif end > buffer_end:
            # Read ahead by the length of the run so far, so that at most half of what is fetched goes unread.
            ahead = min(max(start - self._run_start, 0), _MOST_AHEAD)
            first, more = self._chunks_of(buffer_end, min(max(end, start + ahead), self.size))
            self._buffer = self._buffer[start - self._buffer_start :] + more[buffer_end - first :]
            self._buffer_start = start
        return self._buffer[start - self._buffer_start : end - self._buffer_start]

    def _chunks_of(self, start: int, end: int) -> tuple[int, bytes]:
        first, last = self._reader.chunk_bounds(self._inode, start, end)
        return first, self._reader.read(self._inode, first, last)

    def close(self) -> None:
        self._buffer = b""
        super().close()
