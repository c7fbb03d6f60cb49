"""The read-only HTTP port: /stats, /metrics, /healthz and the status page.

It has an event loop of its own in one thread, so a client costs a descriptor and no thread. Clients are bounded in
number, time and memory by dropping the oldest, which keeps the port open to a new one however many others stall.
Each connection gets one answer.
"""

import contextlib
import json
import re
import socket
import threading
from collections.abc import Callable, Iterator
from http import HTTPStatus
from importlib import resources
from typing import NamedTuple

import h11
import msgspec
import structlog
import trio

from casfs.observe.report import Stats
from casfs.text import printable

MAX_CLIENTS = 64
MAX_REQUEST_BYTES = 16 * 1024
MAX_UNSENT_BYTES = 16 * 1024 * 1024
CLIENT_SECONDS = 10.0
# Making a document holds the GIL, which reads need too. So pause afterwards, for this many times as long as it took.
_REST = 9
_MAX_REST_SECONDS = 2.0

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_PAGE_FILES = {
    b"/": ("index.html", "text/html"),
    b"/status.css": ("status.css", "text/css"),
    b"/status.js": ("status.js", "text/javascript"),
}
_HEADERS = (
    "Allow: GET, HEAD\r\nCache-Control: no-store\r\nConnection: close\r\nX-Content-Type-Options: nosniff\r\n"
    "Content-Security-Policy: default-src 'self'; img-src data:; frame-ancestors 'none'\r\n"
)

log = structlog.get_logger()


class _Answer(NamedTuple):
    status: HTTPStatus
    body: bytes
    media_type: str = "text/plain"

    def head(self) -> bytes:
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\n{_HEADERS}"
            f"Content-Type: {self.media_type}; charset=utf-8\r\nContent-Length: {len(self.body)}\r\n\r\n"
        ).encode()


def _request_line(request: bytes) -> h11.Request | None:
    """No answer depends on a header, so h11 gets only the first line, and the Host header that it insists on."""
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(request.partition(b"\n")[0] + b"\nHost: casfs\n\n")
    with contextlib.suppress(h11.RemoteProtocolError):
        if isinstance(line := parser.next_event(), h11.Request) and line.http_version in (b"1.0", b"1.1"):
            return line if line.target.startswith(b"/") else None
    return None


def _refusal(status: HTTPStatus) -> _Answer:
    return _Answer(status, f"{status.phrase}. This port serves GET /, /stats, /metrics and /healthz.\n".encode())


def _stats(stats: Stats) -> _Answer:
    # Unlike msgspec, json can write a name that is not UTF-8.
    return _Answer(HTTPStatus.OK, json.dumps(msgspec.to_builtins(stats)).encode() + b"\n", "application/json")


def _metrics(stats: Stats) -> _Answer:
    from casfs.observe.metrics import exposition

    return _Answer(HTTPStatus.OK, exposition(stats), "text/plain; version=0.0.4")


def _health(failures: list[str]) -> _Answer:
    if not failures:
        return _Answer(HTTPStatus.OK, b"ok\n")
    text = "".join(f"{printable(line)}\n" for line in ["unhealthy", *failures])
    return _Answer(HTTPStatus.SERVICE_UNAVAILABLE, text.encode(errors="backslashreplace"))


class _Document:
    """An answer that needs the daemon's state. One is made at a time, in a thread, for all clients that wait."""

    def __init__(self, make: Callable[[], _Answer]) -> None:
        self._make = make
        self._wanted = trio.Event()
        self._next: tuple[trio.Event, list[_Answer]] = (trio.Event(), [])

    async def get(self) -> _Answer:
        done, answers = self._next
        self._wanted.set()
        await done.wait()
        return answers[0]

    async def produce(self) -> None:
        while True:
            await self._wanted.wait()
            (done, answers), self._next, self._wanted = self._next, (trio.Event(), []), trio.Event()
            started = trio.current_time()
            try:
                answers.append(await trio.to_thread.run_sync(self._make, abandon_on_cancel=True))
            except Exception:
                log.exception("cannot answer on the HTTP port")
                answers.append(_Answer(HTTPStatus.INTERNAL_SERVER_ERROR, b"Failed: see the daemon's log.\n"))
            done.set()
            await trio.sleep(min((trio.current_time() - started) * _REST, _MAX_REST_SECONDS))


class _Server:
    def __init__(self, stats: Callable[[], Stats], failures: Callable[[], list[str]]) -> None:
        self._documents = {
            b"/stats": _Document(lambda: _stats(stats())),
            b"/metrics": _Document(lambda: _metrics(stats())),
            b"/healthz": _Document(lambda: _health(failures())),
        }
        self._clients: dict[trio.CancelScope, bytes] = {}
        """Oldest first, each with the body that it is being sent."""

    async def run(self, listener: socket.socket, stop: socket.socket) -> None:
        with trio.socket.from_stdlib_socket(listener) as listening:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._accept, listening, nursery)
                for document in self._documents.values():
                    nursery.start_soon(document.produce)
                await trio.lowlevel.wait_readable(stop)
                nursery.cancel_scope.cancel()

    async def _accept(self, listening: trio.socket.SocketType, nursery: trio.Nursery) -> None:
        while True:
            try:
                connection, _ = await listening.accept()
            except OSError:  # out of descriptors, or the client has gone
                await trio.sleep(0.1)
            else:
                nursery.start_soon(self._serve_client, connection)
                await trio.sleep(0.002)  # a flood waits in the kernel's queue, where it costs no CPU

    def _track(self, client: trio.CancelScope, body: bytes) -> None:
        """Note what `client` is being sent, and drop the oldest clients while a limit is exceeded."""

        def unsent() -> int:
            return sum({id(held): len(held) for held in self._clients.values() if held is not body}.values())

        self._clients[client] = body
        while len(self._clients) > MAX_CLIENTS or unsent() > MAX_UNSENT_BYTES:
            oldest = next(iter(self._clients))
            oldest.cancel()
            del self._clients[oldest]

    async def _serve_client(self, connection: trio.socket.SocketType) -> None:
        with connection, contextlib.suppress(OSError, trio.BrokenResourceError):
            stream = trio.SocketStream(connection)
            with trio.move_on_after(CLIENT_SECONDS) as client:
                try:
                    self._track(client, b"")
                    request = b""
                    while len(request) <= MAX_REQUEST_BYTES and not _END_OF_HEAD.search(request):
                        if not (piece := await stream.receive_some(4096)):
                            return
                        request += piece
                    answer = await self._answer(request)
                    self._track(client, answer.body)
                    await stream.send_all(answer.head())
                    await stream.send_all(b"" if request.startswith(b"HEAD ") else answer.body)
                finally:
                    self._clients.pop(client, None)

    async def _answer(self, request: bytes) -> _Answer:
        if len(request) > MAX_REQUEST_BYTES:
            return _refusal(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        if not (line := _request_line(request)):
            return _refusal(HTTPStatus.BAD_REQUEST)
        if line.method not in (b"GET", b"HEAD"):
            return _refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        path = line.target.partition(b"?")[0]
        if path in self._documents:
            return await self._documents[path].get()
        if path in _PAGE_FILES:
            name, media_type = _PAGE_FILES[path]
            return _Answer(HTTPStatus.OK, (resources.files("casfs.observe") / "page" / name).read_bytes(), media_type)
        return _refusal(HTTPStatus.NOT_FOUND)


@contextlib.contextmanager
def serve(listener: socket.socket, stats: Callable[[], Stats], failures: Callable[[], list[str]]) -> Iterator[None]:
    """Answer on a listening socket, which stays open afterwards. `stats` and `failures` are called in other threads.

    Leaving the block does not wait for those calls, so they may safely block on the caller's own event loop.
    """
    stop, stopping = socket.socketpair()
    thread = threading.Thread(
        target=trio.run, args=(_Server(stats, failures).run, listener.dup(), stop), name="http", daemon=True
    )
    with stop, stopping:
        thread.start()
        try:
            yield
        finally:
            stopping.shutdown(socket.SHUT_WR)
            thread.join()
