"""The control protocol, on the daemon's Unix socket.

A frame is two u32 lengths, a JSON object, and raw bytes (file data; otherwise empty). A request is
`{"version", "op", "args"}`. Any number of `{"progress"}` frames follow, then `{"result"}` or `{"error", "kind"}`.
"""

import contextlib
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cache_tiers import errors
from cache_tiers.errors import Unreachable
from cache_tiers.stores.base import NoStore

VERSION = 1
LENGTHS = struct.Struct("<II")
MAX_FRAME = 256 << 20
# The failures that keep their class on the way to a client. Of two that fit, the earlier is sent.
_KINDS = {
    kind.__name__: kind
    for kind in (
        NoStore,
        errors.NotFound,
        errors.Denied,
        Unreachable,
        errors.Unavailable,
        errors.Damaged,
        errors.Unsupported,
    )
} | {"PermissionError": errors.Denied}


def encode(message: dict[str, Any], data: bytes = b"") -> bytes:
    text = json.dumps(message).encode()
    return LENGTHS.pack(len(text), len(data)) + text + data


def request(op: str, args: dict[str, Any]) -> bytes:
    return encode({"version": VERSION, "op": op, "args": args})


def failure(error: Exception) -> dict[str, Any]:
    names = (name for name, kind in _KINDS.items() if isinstance(error, kind))
    return {"error": str(error), "kind": next(names, type(error).__name__)}


def result_of(reply: dict[str, Any]) -> Any:
    if "error" in reply:
        raise _KINDS.get(reply["kind"], errors.Error)(reply["error"])
    return reply["result"]


@contextlib.contextmanager
def socket_address(cache_dir: Path) -> Iterator[str]:
    """Name the control socket through a descriptor, since a socket's path may be only 107 bytes long."""
    directory = os.open(cache_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/control.sock"
    finally:
        os.close(directory)
