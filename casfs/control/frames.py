"""Reads the control protocol's frames from a trio stream."""

import trio

from casfs.control import protocol


async def receive_frame(stream: trio.SocketStream) -> tuple[bytes, bytes]:
    """Return the JSON text and the raw bytes. Raises `EOFError` when the peer has gone or sends something else."""
    text, data = protocol.LENGTHS.unpack(await _exactly(stream, protocol.LENGTHS.size))
    if text + data > protocol.MAX_FRAME:
        raise EOFError
    body = await _exactly(stream, text + data)
    return body[:text], body[text:]


async def _exactly(stream: trio.SocketStream, size: int) -> bytes:
    pieces = []
    while size:
        if not (piece := await stream.receive_some(min(size, 1 << 20))):
            raise EOFError
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)
