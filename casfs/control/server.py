"""Serves the control socket: one task for each connection, for the cache's owner alone."""

import contextlib
import functools
import inspect
import json
import os
import socket
import struct
from collections.abc import Callable
from typing import Any, get_args

import msgspec
import structlog
import trio

from cache_tiers.errors import Denied, Error, Unsupported
from cache_tiers.tasks import Progress
from casfs import __version__
from casfs.control import protocol
from casfs.control.frames import receive_frame
from casfs.control.operations import Operations
from indexer.format import keys

log = structlog.get_logger()


def _request_type(operation: Callable[..., Any]) -> type[msgspec.Struct]:
    """Return a struct with a field for each of the operation's parameters, for msgspec to check requests against."""
    _, *parameters = inspect.signature(operation).parameters.values()
    fields: list[tuple[str, Any, Any]] = []
    for each in parameters:
        if each.kind is each.VAR_KEYWORD:  # Unpack[a TypedDict of optional arguments]
            fields += [(name, kind, None) for name, kind in get_args(each.annotation)[0].__annotations__.items()]
        else:
            fields.append((each.name, each.annotation, msgspec.NODEFAULT if each.default is each.empty else None))
    return msgspec.defstruct(operation.__name__, fields, kw_only=True)


_REQUESTS = {name: _request_type(method) for name, method in vars(Operations).items() if not name.startswith("_")}


async def serve_control(descriptor: int, operations: Operations, errors: dict[str, int]) -> None:
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(socket.socket(fileno=descriptor)))
    await trio.serve_listeners(functools.partial(_serve_connection, operations, errors), [listener])


async def _serve_connection(operations: Operations, errors: dict[str, int], stream: trio.SocketStream) -> None:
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


async def _dispatch(operations: Operations, request: dict[str, Any], progress: Progress) -> Any:
    name, given = request["op"], request["args"]
    kind = _REQUESTS.get(name)
    if request["version"] > protocol.VERSION or kind is None or given.keys() - kind.__struct_fields__:
        raise Unsupported(f"the daemon is casfs {__version__}, older than this command: run `casfs daemon --reload`")
    if "progress" in kind.__struct_fields__:
        given["progress"] = progress
    try:
        checked = msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise Error(f"the daemon cannot take this `{name}` request: {error}") from error
    with keys.also_requiring(request.get("trust")):
        return await getattr(operations, name)(**{field: getattr(checked, field) for field in given})
