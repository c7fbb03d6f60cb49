"""The FUSE requests, handed to views. Some wait for data, and a failure fails its own request alone."""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import pyfuse3
import structlog
import trio
from pyfuse3 import EntryAttributes, FileHandleT, FUSEError, InodeT, RequestContext

from cache_tiers.errors import Error, Unavailable
from casfs.fuse.killed import process_of, stuck_dying
from casfs.fuse.views import View, attributes

P = ParamSpec("P")
T = TypeVar("T")

INODE_BITS = 46
"""A handle is its inode number, with the low bits of its opener's process ID above. So it outlives us."""
_OPENER_MASK = (1 << 64 - INODE_BITS) - 1
_INODE_MASK = (1 << INODE_BITS) - 1

log = structlog.get_logger()


class NotYet(Unavailable):
    """A view is on its way, so the request can wait for it."""

    def __init__(self, ready: trio.Event) -> None:
        super().__init__("the image's index is neither in the cache nor to be had from the store")
        self.ready = ready


def _contained(
    handler: Callable[Concatenate["Handlers", P], Awaitable[T]],
) -> Callable[Concatenate["Handlers", P], Coroutine[Any, Any, T]]:
    @functools.wraps(handler)
    async def contained(self: "Handlers", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            try:
                return await handler(self, *args, **kwargs)
            except NotYet as pending:
                with trio.move_on_after(self.patience):
                    await pending.ready.wait()
            return await handler(self, *args, **kwargs)
        except FUSEError:
            raise
        except Exception as error:
            self.report(handler.__name__, error)
            raise FUSEError(errno.EIO) from None

    return contained


class Handlers(pyfuse3.Operations):
    supports_dot_lookup = False

    def __init__(self, view_of: Callable[[int], View], errors: dict[str, int], patience: float = 0) -> None:
        super().__init__()
        self.patience = patience
        self.set_long_readahead: Callable[[bool], None] = lambda long: None
        self._view_of = view_of
        self._errors = errors
        self._reading: dict[trio.CancelScope, int] = {}
        self._reported = 0.0

    def report(self, request: str, error: Exception) -> None:
        expected = isinstance(error, Error)
        self._errors["read" if expected else "internal"] += 1
        if time.monotonic() > self._reported + 1:
            self._reported = time.monotonic()
            log.error("answered EIO", request=request, error=str(error), exc_info=None if expected else error)

    async def free_the_killed(self) -> None:
        """A process that is killed in a synchronous read cannot die until that read is answered."""
        before: set[trio.CancelScope] = set()
        while True:
            await trio.sleep(0.5)
            slow = {scope: self._reading[scope] >> INODE_BITS for scope in before & self._reading.keys()}
            before = set(self._reading)
            if slow:
                dying = await trio.to_thread.run_sync(stuck_dying, set(slow.values()), _OPENER_MASK)
                for scope, opener in slow.items():
                    if opener in dying:
                        scope.cancel()

    def has_view(self, inode: int) -> bool:
        with contextlib.suppress(Error):
            self._view_of(inode)
            return True
        return False

    @_contained
    async def view(self, inode: InodeT) -> View:
        return self._view_of(inode)

    @_contained
    async def lookup(self, parent_inode: InodeT, name: bytes, ctx: RequestContext) -> EntryAttributes:
        if len(name) > 255:
            raise FUSEError(errno.ENAMETOOLONG)
        view = self._view_of(parent_inode)
        if not (entry := view.lookup(parent_inode, name)):
            return attributes(0)
        file_id = view.content(entry.st_ino) if view.is_in_next_layer else None
        if view.is_in_next_layer and file_id is not None and await view.is_in_next_layer(file_id):
            raise FUSEError(errno.ENOENT)
        return entry

    @_contained
    async def getattr(self, inode: InodeT, ctx: RequestContext) -> EntryAttributes:
        return self._view_of(inode).attributes(inode)

    @_contained
    async def readlink(self, inode: InodeT, ctx: RequestContext) -> bytes:
        return self._view_of(inode).target(inode)

    async def opendir(self, inode: InodeT, ctx: RequestContext) -> FileHandleT:
        return FileHandleT(inode)

    @_contained
    async def readdir(self, fh: FileHandleT, start_id: int, token: pyfuse3.ReaddirToken) -> None:
        view = self._view_of(fh)
        for following, (name, inode) in enumerate(view.entries(fh, start_id), start_id + 1):
            if not pyfuse3.readdir_reply(token, name, view.attributes(inode), following):
                return

    async def releasedir(self, fh: FileHandleT) -> None:
        pass

    async def open(self, inode: InodeT, flags: int, ctx: RequestContext) -> pyfuse3.FileInfo:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            raise FUSEError(errno.EROFS)
        with contextlib.suppress(Error):
            self.set_long_readahead(self._view_of(inode).opened(inode))
        handle = inode | (process_of(ctx.pid) & _OPENER_MASK) << INODE_BITS
        return pyfuse3.FileInfo(fh=FileHandleT(handle), keep_cache=True)

    @_contained
    async def read(self, fh: FileHandleT, off: int, size: int) -> bytes:
        inode = fh & _INODE_MASK
        with trio.CancelScope() as scope:
            self._reading[scope] = fh
            try:
                # pyfuse3 takes any buffer. Only the views of the splicing session give a `Slice`.
                return cast(bytes, await self._view_of(inode).read(inode, off, size))
            finally:
                del self._reading[scope]
        raise FUSEError(errno.EINTR)

    async def release(self, fh: FileHandleT) -> None:
        pass

    @_contained
    async def getxattr(self, inode: InodeT, name: bytes, ctx: RequestContext) -> bytes:
        for key, value in self._view_of(inode).xattrs(inode):
            if key == name:
                return value
        raise FUSEError(errno.ENODATA)

    @_contained
    async def listxattr(self, inode: InodeT, ctx: RequestContext) -> Sequence[bytes]:
        return [name for name, _ in self._view_of(inode).xattrs(inode)]

    async def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        totals = pyfuse3.StatvfsData()
        totals.f_bsize = totals.f_frsize = 4096
        totals.f_namemax = 255
        return totals
