"""A connection to Valkey or Redis, single or cluster, that answers in time or not at all.

Commands run on threads of their own, so that neither the network nor the client can hold a reader past its deadline.
After one failure the server is left alone, and only a background probe, never a reader, finds out that it is back.
"""

import contextlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import structlog

from cache_tiers.errors import Error, Unsupported

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError as missing:
    raise Unsupported("a shared cache needs redis-py: run `pip install 'casfs[shared-cache]'`") from missing

log = structlog.get_logger()

Command = tuple[str | bytes | int, ...]

_CONNECTIONS = 32
_SLOWEST_RATE = 4 << 20
"""In bytes a second. A cache below this rate is slower than a single request to the store."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_SCHEMES = {"redis": "redis", "valkey": "redis", "rediss": "rediss", "valkeys": "rediss"}
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_NUMBERS = {"timeout": 0.5, "ttl": 86400.0}


class Address(NamedTuple):
    shown: str
    """The URL without credentials or options."""
    client_options: dict[str, Any]
    timeout: float
    ttl: float


def parse_url(url: str) -> Address:
    """No message repeats any of the URL: a password that is not percent-encoded can end up in any part of it."""
    malformed = Error(
        "the shared cache's URL is not of the form redis[s]://[[USER]:PASSWORD@]HOST[:PORT][/DB][?OPTION=VALUE]: "
        "correct it, and percent-encode any punctuation in the password"
    )
    try:
        parts = urlsplit(url.strip())
        port, database = parts.port or 6379, int(parts.path.strip("/") or 0)
    except ValueError:
        raise malformed from None
    if parts.scheme not in _SCHEMES or not parts.hostname or parts.fragment or "@" in parts.query or database < 0:
        raise malformed
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    timeout, ttl = (_seconds(name, query.pop(name, default)) for name, default in _NUMBERS.items())
    options: dict[str, Any] = {"host": parts.hostname, "port": port}
    if _SCHEMES[parts.scheme] == "rediss":
        files = {name: query.pop(name) for name in _TLS_FILES if name in query}
        for name, path in files.items():
            if not os.path.isfile(path):
                raise Error(f"the shared cache's option {name} does not name a file: give its absolute path")
        options.update(files, ssl=True, ssl_check_hostname=True)
    if query:
        allowed = f"{', '.join(_NUMBERS)} and, with rediss://, {', '.join(_TLS_FILES)}"
        raise Error(f"the shared cache's URL has an unknown option: it takes {allowed}")
    given = {"db": database, "username": unquote(parts.username or ""), "password": unquote(parts.password or "")}
    options.update({name: value for name, value in given.items() if value})
    return Address(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", options, timeout, ttl)


def _seconds(name: str, text: str | float) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= (seconds := float(text)) <= 1e9:
            return seconds
    raise Error(f"the shared cache's option {name} must be a number of seconds, from 0.001 to 1e9")


class Valkey:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "shared-cache")
        self._client: redis.Redis | redis.RedisCluster | None = None
        self._connecting = threading.Lock()
        self._switching = threading.Lock()
        self._closed = threading.Event()
        self._pause = _FIRST_PAUSE
        self._refusals: set[type[Exception]] = set()
        self.available = True
        self.outages = 0

    def run(self, commands: Sequence[Command], size: int = 0) -> list[Any] | None:
        """Send commands that move about `size` bytes. Return their replies, refusals included, or None."""
        if not self.available:
            return None
        try:
            replies = self._threads.submit(self._send, commands)
            result = replies.result(2 * self._address.timeout + size / _SLOWEST_RATE)
        except Exception as error:  # The client's failures have no common base, and none of them may fail a read.
            self._mark_down(error)
            return None
        for reply in result or ():
            if isinstance(reply, Exception) and type(reply) not in self._refusals:
                self._refusals.add(type(reply))
                log.warning("the shared cache refuses a command", url=self._address.shown, reason=self._reason(reply))
        self._pause = max(_FIRST_PAUSE, self._pause * 0.99)
        return result

    def close(self) -> None:
        self.available = False
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._disconnect()

    def _send(self, commands: Sequence[Command]) -> list[Any] | None:
        with self._connecting:
            if not self.available:
                return None
            client = self._client = self._client or self._connect()
        pipeline = client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute(raise_on_error=False))

    def _connect(self) -> redis.Redis | redis.RedisCluster:
        timeout = self._address.timeout
        options = dict(self._address.client_options)
        options.update(socket_timeout=timeout, socket_connect_timeout=timeout)
        # One more attempt renews a connection that the server closed while it was idle.
        options.update(protocol=2, retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)))
        single = redis.Redis(**options)
        # Every user may send HELLO, whatever its ACL.
        if b"cluster" not in single.execute_command("HELLO"):  # type: ignore[no-untyped-call]
            return single
        single.close()
        cluster = redis.RedisCluster(**options)
        cluster.ping(target_nodes=redis.RedisCluster.PRIMARIES)
        return cluster

    def _disconnect(self) -> None:
        client, self._client = self._client, None
        if client:
            with contextlib.suppress(Exception):
                client.close()

    def _mark_down(self, error: Exception) -> None:
        with self._switching:
            if not self.available:
                return
            self.available = False
            self.outages += 1
        log.warning(
            "passing over the shared cache until it answers", url=self._address.shown, reason=self._reason(error)
        )
        threading.Thread(target=self._probe, name="shared-cache-probe", daemon=True).start()

    def _reason(self, error: Exception) -> str:
        reason = str(error) or "no answer in time"
        # A server that does not know AUTH quotes its arguments.
        if password := self._address.client_options.get("password"):
            reason = reason.replace(password, "***")
        return reason[:200]

    def _probe(self) -> None:
        # The pause is not reset after an outage, so a server that connects but serves badly is tried ever less often.
        while not self._closed.wait(self._pause):
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._disconnect()
            with contextlib.suppress(Exception):
                self._client = self._connect()
                self.available = not self._closed.is_set()
                log.info("the shared cache answers again", url=self._address.shown)
                return
