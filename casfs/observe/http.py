"""The read-only HTTP port: /stats, /metrics, /healthz and the status page.

waitress serves it. It reads requests and sends answers in one thread of its own, so a slow client takes no worker,
and it bounds the number of connections, so a flood cannot use up the descriptors that mounts need.
"""

import contextlib
import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from importlib import resources
from typing import Any, NamedTuple
from wsgiref.types import StartResponse, WSGIEnvironment

import msgspec
import structlog
from waitress import wasyncore
from waitress.server import create_server

from casfs.observe.report import Stats
from casfs.text import printable

MAX_CLIENTS = 256
MAX_REQUEST_BYTES = 16 * 1024
IDLE_SECONDS = 10
_WORKERS = 8
# Making a document holds the GIL, which reads need too. So pause afterwards, for this many times as long as it took.
_REST = 9
_MAX_REST_SECONDS = 2.0

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_HEADERS = [
    ("Allow", "GET, HEAD"),
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'"),
]

log = structlog.get_logger()
# Its warnings are about clients, who could fill the daemon's log with them.
logging.getLogger("waitress").setLevel(logging.ERROR)


class _Answer(NamedTuple):
    status: HTTPStatus
    body: bytes
    media_type: str = "text/plain"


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
    """An answer that needs the daemon's state. One is made at a time, for all the clients that were waiting."""

    def __init__(self, make: Callable[[], _Answer]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self._answer: _Answer | None = None
        self._started = self._rest_until = 0.0

    def get(self) -> _Answer:
        asked = time.monotonic()
        with self._lock:
            if self._answer is None or self._started < asked:
                time.sleep(max(self._rest_until - time.monotonic(), 0))
                self._started = time.monotonic()
                try:
                    self._answer = self._make()
                except Exception:
                    log.exception("cannot answer on the HTTP port")
                    self._answer = _Answer(HTTPStatus.INTERNAL_SERVER_ERROR, b"Failed: see the daemon's log.\n")
                ended = time.monotonic()
                self._rest_until = ended + min((ended - self._started) * _REST, _MAX_REST_SECONDS)
            return self._answer


class _Application:
    def __init__(self, stats: Callable[[], Stats], failures: Callable[[], list[str]]) -> None:
        self._documents = {
            "/stats": _Document(lambda: _stats(stats())),
            "/metrics": _Document(lambda: _metrics(stats())),
            "/healthz": _Document(lambda: _health(failures())),
        }

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        method = request["REQUEST_METHOD"]
        status, body, media_type = self._answer(method, request["PATH_INFO"])
        headers = [*_HEADERS, ("Content-Type", f"{media_type}; charset=utf-8"), ("Content-Length", str(len(body)))]
        start_response(f"{status.value} {status.phrase}", headers)
        return [] if method == "HEAD" else [body]

    def _answer(self, method: str, path: str) -> _Answer:
        if method not in ("GET", "HEAD"):
            return _refusal(HTTPStatus.METHOD_NOT_ALLOWED)
        if path in self._documents:
            return self._documents[path].get()
        if path in _PAGE_FILES:
            name, media_type = _PAGE_FILES[path]
            return _Answer(HTTPStatus.OK, (resources.files("casfs.observe") / "page" / name).read_bytes(), media_type)
        return _refusal(HTTPStatus.NOT_FOUND)


@contextlib.contextmanager
def serve(listener: socket.socket, stats: Callable[[], Stats], failures: Callable[[], list[str]]) -> Iterator[None]:
    """Answer on a listening socket, which stays open afterwards. `stats` and `failures` are called in other threads.

    Leaving the block does not wait for those calls, so they may safely block on the caller's own event loop.
    """
    connections: dict[int, Any] = {}
    server: Any = create_server(
        _Application(stats, failures),
        connections,
        sockets=[listener.dup()],
        threads=_WORKERS,
        connection_limit=MAX_CLIENTS,
        channel_timeout=IDLE_SECONDS,
        cleanup_interval=1,
        max_request_header_size=MAX_REQUEST_BYTES,
        max_request_body_size=MAX_REQUEST_BYTES,
        asyncore_use_poll=True,  # select() cannot watch a descriptor above 1023.
        log_socket_errors=False,
        ident="casfs",
    )

    def close() -> None:
        server.task_dispatcher.set_thread_count(0)
        # Clients go first, since a worker whose client is still connected writes to the server's trigger.
        for connection in list(server.active_channels.values()):
            connection.handle_close()
        wasyncore.close_all(connections)

    thread = threading.Thread(target=server.run, name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.trigger.pull_trigger(close)
        thread.join()
