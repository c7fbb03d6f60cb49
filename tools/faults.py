"""A loopback HTTP proxy that makes a store misbehave, from a seed, for tests and the chaos run.

    with faulty_proxy(minio_port, seed=1) as proxy:
        proxy.rates = {Fault.RESET: 0.1, Fault.THROTTLE: 0.1}

The Host header passes through unchanged, so S3 signatures stay valid. Every attribute may be set at any time.
"""

import collections
import contextlib
import enum
import http.client
import http.server
import random
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple


class Fault(enum.Enum):
    ERROR = "500"
    THROTTLE = "503"
    TOO_MANY = "429"
    CONFLICT = "409"
    RESET = "the connection is reset before any answer"
    LOST_ANSWER = "the request is carried out, then the connection is reset"
    CUT = "the body breaks off halfway"
    CORRUPT = "one byte of the body is wrong"
    IGNORE_RANGE = "a range is answered with 200 and the whole object"
    STALL = "the answer waits for `stall` seconds"


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    fault: Fault | None


_CODES = {
    Fault.ERROR: "InternalError",
    Fault.THROTTLE: "SlowDown",
    Fault.TOO_MANY: "TooManyRequests",
    Fault.CONFLICT: "OperationAborted",
}


class FaultyProxy(http.server.ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, upstream_port: int, seed: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.port = self.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.rates: dict[Fault, float] = {}
        """The share of requests that meet each fault."""
        self.script: collections.deque[Fault | None] = collections.deque()
        """What the next requests meet, in order, before `rates` apply."""
        self.only = ""
        """Faults and delays touch only paths that contain this."""
        self.down = False
        """An outage: every request is reset, whatever its path."""
        self.delay = 0.0
        self.stall = 5.0
        self.requests: list[Request] = []
        self.bytes_sent = 0
        self.connections = 0
        self.closing = threading.Event()
        self.lock = threading.Lock()
        self._random = random.Random(seed)

    def count(self, method: str = "", containing: str = "") -> int:
        return sum(containing in request.path and method in ("", request.method) for request in self.requests)

    def admit(self, method: str, path: str, byte_range: str | None) -> Fault | None:
        with self.lock:
            fault = Fault.RESET if self.down else self._draw() if self.only in path else None
            self.requests.append(Request(method, path, byte_range, fault))
        return fault

    def _draw(self) -> Fault | None:
        if self.script:
            return self.script.popleft()
        rates = dict(self.rates)
        return self._random.choices([*rates, None], [*rates.values(), max(0.0, 1 - sum(rates.values()))])[0]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: FaultyProxy

    def handle(self) -> None:
        with self.server.lock:
            self.server.connections += 1
        self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=60)
        with contextlib.closing(self._upstream), contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """`requests` is the log."""

    def _serve(self) -> None:
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.admit(self.command, self.path, self.headers.get("Range"))
        if proxy.only in self.path:
            proxy.closing.wait(proxy.stall if fault is Fault.STALL else proxy.delay)
        if fault is Fault.RESET or proxy.closing.is_set():
            self._reset()
        elif fault in _CODES:
            text = f"<Error><Code>{_CODES[fault]}</Code><Message>injected</Message></Error>".encode()
            self._answer(
                int(fault.value), [("Content-Length", str(len(text)))], b"" if self.command == "HEAD" else text
            )
        else:
            self._forward(body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _forward(self, body: bytes, fault: Fault | None) -> None:
        status, headers, data = self._ask(dict(self.headers), body)
        if fault is Fault.IGNORE_RANGE and status == 206:
            status, headers, data = self._ask({k: v for k, v in self.headers.items() if k.lower() != "range"}, body)
            if status != 200:
                # The signature covered the Range header, so the whole object cannot be had.
                return self._reset()
        if fault is Fault.LOST_ANSWER:
            return self._reset()
        middle = len(data) // 2
        if fault is Fault.CUT:
            data = data[:middle]
            self.close_connection = True
        elif fault is Fault.CORRUPT and data and status in (200, 206):
            data = data[:middle] + bytes([data[middle] ^ 0xFF]) + data[middle + 1 :]
        self._answer(status, headers, data)

    def _ask(self, headers: dict[str, str], body: bytes) -> tuple[int, list[tuple[str, str]], bytes]:
        self._upstream.request(self.command, self.path, body or None, headers)
        with self._upstream.getresponse() as response:
            data = response.read()
        kept = [(k, v) for k, v in response.getheaders() if k.lower() not in ("transfer-encoding", "connection")]
        if response.getheader("Content-Length") is None and self.command != "HEAD":
            kept.append(("Content-Length", str(len(data))))
        return response.status, kept, data

    def _answer(self, status: int, headers: list[tuple[str, str]], data: bytes) -> None:
        with self.server.lock:
            self.server.bytes_sent += len(data)
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def _reset(self) -> None:
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.close_connection = True


@contextlib.contextmanager
def faulty_proxy(upstream_port: int, *, seed: int = 0) -> Iterator[FaultyProxy]:
    """Stand before the HTTP server on this loopback port."""
    with FaultyProxy(upstream_port, seed) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()
            thread.join()
