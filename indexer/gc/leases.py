"""A lease: a small object that says "I am running", renewed until its holder ends, and void soon after it is killed.

Ages come from the store's own time stamps, so holders need not agree on the time.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from cache_tiers.errors import Error
from cache_tiers.stores.base import ObjectInfo, Store

RENEWAL = 30.0
TRUSTED = 240.0
"""A holder that has gone this long without renewing must not act on its lease."""
EXPIRY = 600.0
"""Others ignore a lease this old. The margin covers a request that was sent just in time, and its retries."""


def _elapsed() -> float:
    # Unlike the monotonic clock, this one runs while the machine is suspended.
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    def __init__(self, store: Store, prefix: str) -> None:
        self.key = prefix + os.urandom(16).hex()
        self._store = store
        self._lock = threading.RLock()
        self._data = b""
        self._renewed: float | None = None
        self._lapsed = False

    def write(self, data: bytes) -> None:
        with self._lock:
            began = _elapsed()
            self._store.put(self.key, data)
            self._lapsed = self._renewed is not None and not self.unbroken()
            self._data, self._renewed = data, began

    def unbroken(self) -> bool:
        return self._renewed is not None and not self._lapsed and _elapsed() - self._renewed < TRUSTED

    def store_time(self) -> float:
        """Return the time of the last renewal, by the store's clock."""
        return self._store.stat(self.key).modified

    @contextlib.contextmanager
    def held(self, data: bytes) -> Iterator[None]:
        self.write(data)
        ended = threading.Event()
        renewer = threading.Thread(target=self._renew, args=(ended,), name="lease", daemon=True)
        renewer.start()
        try:
            yield
        finally:
            ended.set()
            renewer.join()
            # A lease that cannot be deleted expires.
            with contextlib.suppress(Error):
                self._store.delete(self.key)

    def _renew(self, ended: threading.Event) -> None:
        while not ended.wait(RENEWAL):
            with contextlib.suppress(Error), self._lock:
                self.write(self._data)


def in_force(lease: ObjectInfo, now: float) -> bool:
    return now - lease.modified < EXPIRY
