"""The control protocol, on the daemon's Unix socket.

A frame is two u32 lengths, a JSON object, and raw bytes (file data; otherwise empty). A request is
`{"version", "op", "args"}`. Any number of `{"progress"}` frames follow, then `{"result"}` or `{"error", "kind"}`.
Version 2 adds `"trust"`, the caller's trusted keys. Only a request that has keys says 2, which an older daemon refuses.
"""

import contextlib
import json
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Concatenate

from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unavailable, Unreachable, Unsupported
from casfs.control.operations import Operations, P
from indexer.format import keys

VERSION = 2
LENGTHS = struct.Struct("<II")
MAX_FRAME = 256 << 20
SOCKET_SECONDS = 5
"""How long to wait for the socket of a daemon that is starting."""


def _kinds() -> dict[str, type[Error]]:
    """Exceptions that a client raises again under the same class. The first match is sent, so subclasses come first."""
    from cache_tiers.stores.base import NoStore  # Here, so that `casfs run` loads it only on a failure.

    kinds = (NoStore, NotFound, Denied, Unreachable, Unavailable, Damaged, Unsupported)
    return {kind.__name__: kind for kind in kinds} | {"PermissionError": Denied}


def encode(message: dict[str, Any], data: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return LENGTHS.pack(len(text), len(data)) + text + data


def request(op: str, args: dict[str, Any]) -> bytes:
    if "store" in args and (trust := keys.trust_text()):
        return encode({"version": 2, "op": op, "args": args, "trust": trust})
    return encode({"version": 1, "op": op, "args": args})


def request_for(op: Callable[Concatenate[Operations, P], object], /, *_: P.args, **args: P.kwargs) -> bytes:
    return request(op.__name__, args)


def failure(error: Exception) -> dict[str, Any]:
    names = (name for name, kind in _kinds().items() if isinstance(error, kind))
    return {"error": str(error), "kind": next(names, type(error).__name__)}


def result_of(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise _kinds().get(reply["kind"], Error)(reply["error"])
    return reply["result"]


@contextlib.contextmanager
def socket_address(state_dir: Path) -> Iterator[str]:
    """Name the control socket through a descriptor, since a socket's path may be only 107 bytes long."""
    directory = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/control.sock"
    finally:
        os.close(directory)
