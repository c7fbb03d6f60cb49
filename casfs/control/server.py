"""Serves the control socket: one task for each connection, for the cache's owner alone."""

import contextlib
import functools
import json
import os
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import structlog
import trio

from cache_tiers.errors import Denied, Error, Unsupported
from cache_tiers.tasks import Progress
from casfs import __version__
from casfs.control import protocol
from casfs.control.frames import receive_frame

Operation = Callable[..., Awaitable[Any]]
"""Takes the request's arguments by name. One named in `WITH_PROGRESS` also gets `progress`."""

WITH_PROGRESS = frozenset({"warm", "cache_verify"})

log = structlog.get_logger()


async def serve(descriptor: int, operations: Mapping[str, Operation], errors: dict[str, int]) -> None:
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(socket.socket(fileno=descriptor)))
    await trio.serve_listeners(functools.partial(_converse, operations, errors), [listener])


async def _converse(operations: Mapping[str, Operation], errors: dict[str, int], stream: trio.SocketStream) -> None:
    _, user, _ = struct.unpack("3i", stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))

    async def progress(done: int, total: int) -> None:
        await stream.send_all(protocol.encode({"progress": [done, total]}))

    with contextlib.suppress(EOFError, trio.BrokenResourceError):
        while True:
            text, _ = await receive_frame(stream)
            try:
                if user != os.geteuid():
                    raise Denied(f"this daemon takes requests only from user {os.geteuid()}")
                result = await _dispatch(operations, json.loads(text), progress)
                data = isinstance(result, bytes | bytearray)
                reply = protocol.encode({"result": None if data else result}, result if data else b"")
            except (Error, OSError) as error:
                reply = protocol.encode(protocol.failure(error))
            except trio.BrokenResourceError:
                raise
            except Exception as error:
                errors["internal"] += 1
                log.exception("a request failed")
                reply = protocol.encode(protocol.failure(Error(f"the daemon failed, see its log: {error!r}")))
            await stream.send_all(reply)


async def _dispatch(operations: Mapping[str, Operation], request: dict[str, Any], progress: Progress) -> Any:
    name = request["op"]
    if request["version"] > protocol.VERSION or name not in operations:
        raise Unsupported(f"the daemon is casfs {__version__}, older than this command: run `casfs daemon --reload`")
    return await operations[name](**request["args"], **({"progress": progress} if name in WITH_PROGRESS else {}))
