"""Requests through Rust's reqwest, whose threads receive and decrypt without the GIL."""

import contextlib
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

from cache_tiers.stores.base import Piece
from cache_tiers.stores.transport import base
from cache_tiers.stores.transport.base import Client, ConnectionFailed, Response
from cache_tiers.stores.transport.reqwest_library import (
    ProxyBuilder,
    PyreqwestError,
    SyncClientBuilder,
    runtime_worker_threads,
)

# A thread decrypts about 1 GB/s. The default, a thread for each core, only costs memory on a large node.
_MOST_THREADS = 16
_LARGEST_BATCH = 128 << 10
_TLS_REFUSAL = re.compile(r"certificate|fatal alert|peer is incompatible|peer misbehaved|tls handshake", re.IGNORECASE)


class Unsuitable(Exception):
    """reqwest cannot work with this process, CA bundle, proxy or server, and urllib3 may."""


class ReqwestClient(Client):
    def __init__(self, ca_bundle: str, proxy: str | None) -> None:
        super().__init__(ca_bundle, proxy)
        with contextlib.suppress(RuntimeError):  # The threads have been started already.
            runtime_worker_threads(min(len(os.sched_getaffinity(0)), _MOST_THREADS))
        builder = SyncClientBuilder().runtime_multithreaded(True).user_agent("casfs").follow_redirects(False)
        builder = builder.gzip(False).brotli(False).zstd(False).deflate(False)
        builder = builder.connect_timeout(timedelta(seconds=base.CONNECT_TIMEOUT))
        builder = builder.read_timeout(timedelta(seconds=base.READ_TIMEOUT))
        builder = builder.pool_max_idle_per_host(base.IDLE_CONNECTIONS).tcp_keepalive(timedelta(seconds=30))
        try:
            builder = builder.proxy(ProxyBuilder.all(proxy)) if proxy else builder.no_proxy()
            self._client = builder.add_root_certificate_pem(Path(ca_bundle).read_bytes()).build()
        except (OSError, ValueError, RuntimeError):  # RuntimeError says that this process was forked.
            raise Unsuitable from None
        self._batch = 1

    def send(self, method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> Response:
        try:
            builder = self._client.request(method, url).headers(headers)
            request = builder.streamed_read_buffer_limit(self._batch).build_streamed()
            response = request.__enter__()
        except ValueError:
            raise Unsuitable from None
        except PyreqwestError as error:
            failure = _failure(error)
            raise (Unsuitable() if _TLS_REFUSAL.search(str(failure)) else failure) from None
        reader = response.body_reader

        def read(size: int) -> Piece:
            # reqwest hands bytes over in batches, and holds three ahead of the reader. Large batches save wake-ups on
            # a fast link and hide progress on a slow one, so the next request's follow the size of the reads.
            self._batch = min(size // 4, _LARGEST_BATCH)
            try:
                piece = reader.read(size)
            except PyreqwestError as error:
                raise _failure(error) from None
            return b"" if piece is None else memoryview(piece)

        return Response(response.status, response.headers, read, lambda: request.__exit__(None, None, None))


def _failure(error: PyreqwestError) -> ConnectionFailed:
    # The outermost cause holds the whole URL, which may carry secrets.
    causes = [cause["message"] for cause in getattr(error, "details", {}).get("causes") or []][1:]
    reason = "timed out" if isinstance(error, TimeoutError) else causes[-1] if causes else error.message
    return ConnectionFailed(re.sub(r" \(os error \d+\)", "", reason), connected="client error (Connect)" not in causes)
