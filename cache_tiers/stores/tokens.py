"""A cloud's access token, renewed before it expires."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cache_tiers.errors import Error

_RENEW_SECONDS = 240
"""Metadata services hand out the same token until it has five minutes left."""
_LAST_SECONDS = 20
_PAUSE_SECONDS = 10


class Token(NamedTuple):
    headers: Mapping[str, str]
    expires: float


class Tokens:
    def __init__(self, fetch: Callable[[], Token]) -> None:
        self._fetch = fetch
        self._lock = threading.Lock()
        self._token: Token | None = None
        self._renew_at = 0.0

    def headers(self) -> Mapping[str, str]:
        if token := self._valid():
            # One thread renews while the others go on, and a failure does no harm yet.
            if time.time() >= self._renew_at and self._lock.acquire(blocking=False):
                try:
                    self._renew_at = time.time() + _PAUSE_SECONDS
                    with contextlib.suppress(Error):
                        token = self._renew()
                finally:
                    self._lock.release()
            return token.headers
        with self._lock:
            return (self._valid() or self._renew()).headers

    def forget(self) -> None:
        """Call this when the store has refused the token."""
        self._token = None

    def _valid(self) -> Token | None:
        token = self._token
        return token if token and time.time() < token.expires - _LAST_SECONDS else None

    def _renew(self) -> Token:
        self._token = token = self._fetch()
        self._renew_at = max(token.expires - _RENEW_SECONDS, time.time() + _PAUSE_SECONDS)
        return token
