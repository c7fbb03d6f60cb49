"""Eviction order: what the disk tier holds, least recently used first, and what may go. No I/O happens here."""

import enum
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Need(enum.IntEnum):
    LOOSE = 0
    RUNNING = 1
    """A running image uses it, but can fetch it again. It is evicted only when no `LOOSE` entry is left."""
    KEPT = 2


class EvictionOrder(Generic[K]):
    """An item's need is looked up only when it is next to be evicted. A needed one is set aside until `reconsider`."""

    def __init__(self, need: Callable[[K], Need]) -> None:
        self._need = need
        self._queues: dict[Need, OrderedDict[K, int]] = {each: OrderedDict() for each in Need}
        self._loose = self._queues[Need.LOOSE]
        self._sizes: dict[K, int] = {}
        self.used = 0
        self.kept = 0
        """The bytes found so far that may not be evicted. This is all of them once no `LOOSE` item is left."""

    def __contains__(self, key: K) -> bool:
        """Like `size`, this is safe without the lock that guards the other methods."""
        return key in self._sizes

    def keys(self) -> list[K]:
        return list(self._sizes)

    def size(self, key: K) -> int | None:
        return self._sizes.get(key)

    def add(self, key: K, size: int) -> None:
        self._unqueue(key)
        self.used += size - self._sizes.get(key, 0)
        self._loose[key] = self._sizes[key] = size

    def remove(self, key: K) -> int | None:
        self._unqueue(key)
        self.used -= self._sizes.get(key, 0)
        return self._sizes.pop(key, None)

    def touch(self, key: K) -> None:
        if key in self._sizes:
            self.add(key, self._sizes[key])

    def _unqueue(self, key: K) -> None:
        for need, queue in self._queues.items():
            size = queue.pop(key, 0)
            self.kept -= size if need is Need.KEPT else 0

    def next_victim(self, up_to: Need) -> K | None:
        while self._loose:
            key = next(iter(self._loose))
            if (need := self._need(key)) is Need.LOOSE:
                return key
            self._queues[need][key] = size = self._loose.pop(key)
            self.kept += size if need is Need.KEPT else 0
        running = self._queues[Need.RUNNING]
        while running and up_to is Need.RUNNING:
            key = next(iter(running))
            if self._need(key) is not Need.KEPT:
                return key
            self._queues[Need.KEPT][key] = size = running.pop(key)
            self.kept += size
        return None

    def reconsider(self) -> None:
        """Put the items that were set aside back at the old end of the order, as some may no longer be needed."""
        for need in (Need.RUNNING, Need.KEPT):
            queue = self._queues[need]
            while queue:
                key, size = queue.popitem()
                self._loose[key] = size
                self._loose.move_to_end(key, last=False)
        self.kept = 0
