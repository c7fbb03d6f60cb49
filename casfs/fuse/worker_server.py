"""The serving process of a worker. It shows one image's tree, and gets file data from the daemon."""

import contextlib
import json
from pathlib import Path

import trio

from cache_tiers.counters import Counters
from cache_tiers.errors import Error, Unavailable
from casfs.cache_layout import CacheLayout
from casfs.control import protocol
from casfs.control.frames import receive_frame
from casfs.control.operations import Operations
from casfs.fuse.handlers import Handlers
from casfs.fuse.journal import Journal
from casfs.fuse.session import Session
from casfs.fuse.views import TreeView
from casfs.fuse.wire import ROOT_INODE
from casfs.logs import configure_logs
from indexer.format.index import Index

_IDLE_CONNECTIONS = 16


class _Daemon:
    def __init__(self, cache_dir: Path, mount_id: str) -> None:
        self._cache_dir = cache_dir
        self._mount_id = mount_id
        self._idle: list[trio.SocketStream] = []
        self._give_up_at: float | None = None

    async def read(self, file_id: int, offset: int, length: int) -> bytes:
        try:
            return await self._ask(file_id, offset, length)
        except Error:
            with contextlib.suppress(OSError):
                CacheLayout(self._cache_dir).reopen_log()
            raise

    async def _ask(self, file_id: int, offset: int, length: int) -> bytes:
        request = protocol.request_for(Operations.read, id=self._mount_id, row=file_id, offset=offset, length=length)
        while True:
            stream = self._idle.pop() if self._idle else await self._connect()
            try:
                await stream.send_all(request)
                text, data = await receive_frame(stream)
            except (trio.BrokenResourceError, EOFError):
                stream.socket.close()
                await trio.sleep(0.02)
                continue
            except BaseException:
                stream.socket.close()
                raise
            if len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(stream)
            else:
                stream.socket.close()
            protocol.result_of(json.loads(text))
            return data

    async def _connect(self) -> trio.SocketStream:
        """All reads share one deadline, so that they fail at once when the daemon has been gone for a while."""
        while True:
            try:
                with protocol.socket_address(CacheLayout(self._cache_dir).state) as address:
                    stream = await trio.open_unix_socket(address)
            except OSError as error:
                self._give_up_at = self._give_up_at or trio.current_time() + protocol.SOCKET_SECONDS
                if trio.current_time() > self._give_up_at:
                    raise Unavailable(f"the daemon of {self._cache_dir} is gone: unmount, and mount again") from error
                await trio.sleep(0.02)
            else:
                self._give_up_at = None
                return stream


def serve(descriptor: int, cache_dir: str, mount_id: str, index_path: str, digest: str, journal: int) -> None:
    """The worker's supervisor may be of the last release, so these arguments must not change."""
    configure_logs("text")
    index = Index.decode(Path(index_path).read_bytes(), bytes.fromhex(digest))
    view = TreeView(ROOT_INODE, index, _Daemon(Path(cache_dir), mount_id).read)
    handlers = Handlers(descriptor, lambda inode: view, Counters())
    trio.run(lambda: Session(Journal(descriptor, journal), handlers).serve())
