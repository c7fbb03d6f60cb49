"""One pass of gc: delete what an earlier pass marked and nothing reaches, and mark what has become unreachable.

The order of the steps is what makes it safe beside writers: see `indexer.gc.marks`.
"""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

import msgspec

from cache_tiers.errors import Damaged, Error, NotFound, Unsupported
from cache_tiers.stores.base import ObjectInfo, Store
from indexer.format import learned
from indexer.gc import marks
from indexer.gc.leases import EXPIRY, Lease, in_force
from indexer.gc.reachability import Reachable, image_of_key, named_images, read_history

DAY = 24 * 3600
GRACE = 30 * DAY

_HEX = "[0-9a-f]{64}"
# In the order of deletion: whatever points to an object goes before it. Keys of other shapes are not ours.
_KINDS = {
    "chains": f"{_HEX}(?:{_HEX})?",
    "lineage": "[^/]+/[^/]+",
    "hooks": _HEX,
    "blobs": "[0-9a-f]+/[0-9a-f]+",
    "checkpoints": f"{_HEX}/.+",
    "layers": f"{_HEX}(?:{_HEX})?",
    "images": f"{_HEX}/.+",
    "packs": f"[0-9a-f]{{2}}/{_HEX}",
}


class Tally(msgspec.Struct):
    objects: int
    bytes: int
    images: int
    packs: int

    @classmethod
    def of(cls, objects: list[ObjectInfo]) -> "Tally":
        images = sum(key.startswith("images/") and key.endswith("/index") for key, _, _ in objects)
        packs = sum(key.startswith("packs/") for key, _, _ in objects)
        return cls(len(objects), sum(size for _, size, _ in objects), images, packs)


class Report(msgspec.Struct):
    dry_run: bool
    kept: Tally
    marked: Tally
    """Unreachable, and left for a later pass."""
    deleted: Tally
    unnamed_images: int
    """Kept for the grace period, or for a chain or a checkpoint."""
    writers: int


def collect(store: Store, *, grace: float = GRACE, dry_run: bool = False) -> Report:
    # Fail here if the store is missing: taking the lease would create a directory whose name was mistyped.
    list(store.list(marks.COLLECTORS))
    # The lease must outlast the pool: a pass that fails still has deletions under way, which writers must wait for.
    with contextlib.nullcontext() if dry_run else _only_collector(store) as lease, ThreadPoolExecutor(8) as pool:
        return _Pass(store, pool, grace, lease).run()


@contextlib.contextmanager
def _only_collector(store: Store) -> Iterator[Lease]:
    lease = Lease(store, marks.COLLECTORS)
    with lease.held(marks.COLLECTOR.encode({"began": time.time()})):
        if marks.running_collectors(store, lease.store_time()) - {lease.key}:
            raise Error(
                f"another gc is running on the store {store.url}: try again when it ends, "
                f"or {EXPIRY / 60:.0f} minutes after it was killed"
            )
        yield lease


class _Pass:
    def __init__(self, store: Store, pool: Executor, grace: float, lease: Lease | None) -> None:
        self._store = store
        self._pool = pool
        self._grace = grace
        self._lease = lease
        self._now = lease.store_time() if lease else time.time()

    def _cutoff(self, age: float) -> float:
        # With an age of 0 every object is old enough, even if the store has rounded its time stamp up.
        return self._now - age if age else float("inf")

    def run(self) -> Report:
        store = self._store
        try:
            old = marks.load_marks(store)
            # Read writers before names: a writer that has ended by now has already published its name.
            writers = self._writers()
            named = named_images(store, self._pool)
            recent, expired_events = read_history(store, self._pool, self._cutoff(self._grace))
            objects = {info.key: info for kind, shape in _KINDS.items() for info in self._list(kind, shape)}
            young = [key for key, info in objects.items() if info.modified >= self._cutoff(self._grace)]
            reachable = Reachable(store, self._pool, objects, named)
            reachable.add([*named, *recent], [])
            reachable.add(map(image_of_key, _starting(young, "images/")), _starting(young, "layers/"))
            for writer in writers:
                reachable.add(writer.images, writer.keys)
            garbage = self._garbage(objects, reachable)
        except Unsupported as error:
            raise Unsupported(f"gc deleted nothing: {error}") from error
        except Damaged as error:
            raise Damaged(f"gc deleted nothing: {error}; repair or delete that object, then run gc again") from error

        last_seen = min([old.passes, *(writer.seen for writer in writers)])
        due = {key: info for key, info in garbage.items() if old.keys.get(key, last_seen + 1) <= last_seen}
        waiting = {key: old.keys.get(key, old.passes + 1) for key in garbage.keys() - due.keys()}
        if self._lease:
            self._sweep(due, expired_events)
            self._act(store.put, marks.MARKS_KEY, marks.MARKS.encode(marks.Marks(old.passes + 1, waiting)))
        stored = set(map(image_of_key, _starting(objects, "images/")))
        return Report(
            dry_run=self._lease is None,
            kept=Tally.of([info for key, info in objects.items() if key not in garbage]),
            marked=Tally.of([garbage[key] for key in waiting]),
            deleted=Tally.of(list(due.values())),
            unnamed_images=len(stored & reachable.images - set(named)),
            writers=len(writers),
        )

    def _list(self, kind: str, shape: str) -> Iterator[ObjectInfo]:
        return (info for info in self._store.list(f"{kind}/") if re.fullmatch(f"{kind}/{shape}", info.key))

    def _writers(self) -> list[marks.Claims]:
        found = []
        for info in self._store.list(marks.WRITERS):
            if in_force(info, self._now):
                with contextlib.suppress(NotFound):
                    found.append(marks.WRITER.decode(self._store.get(info.key), info.key))
        return found

    def _garbage(self, objects: dict[str, ObjectInfo], reachable: Reachable) -> dict[str, ObjectInfo]:
        # A new pack is most likely a running writer's, and a mark would keep other writers from sharing it.
        cutoff = self._cutoff(min(self._grace, DAY))
        old = [info for key, info in objects.items() if info.modified < cutoff or not key.startswith("packs/")]
        kept = self._pool.map(reachable.keeps, [info.key for info in old])
        return {info.key: info for info, keep in zip(old, kept, strict=True) if not keep}

    def _sweep(self, due: Iterable[str], expired_events: list[list[str]]) -> None:
        def delete(keys: list[str]) -> None:
            for key in keys:
                self._act(self._store.delete, key)

        stages = collections.defaultdict(list)
        for key in due:
            stages[key.partition("/")[0]].append([key])
        for runs in [expired_events, *(stages[kind] for kind in _KINDS), [self._leftovers(), self._old_records()]]:
            list(self._pool.map(delete, runs))

    def _leftovers(self) -> list[str]:
        """Return what killed processes left: leases, and files that a directory store was writing."""
        found = [info for kind in ("gc/writers", "gc/collectors", "tmp") for info in self._list(kind, "[0-9a-f]{32}")]
        return [info.key for info in found if not in_force(info, self._now)]

    def _old_records(self) -> list[str]:
        """Learned records point to nothing and nothing needs them, so they go by age alone."""
        return [info.key for info in self._list("learned", _HEX) if info.modified < self._now - learned.MAX_AGE]

    def _act(self, change: Callable[..., None], *arguments: object) -> None:
        if not (self._lease and self._lease.unbroken()):
            raise Error(f"gc lost touch with the store {self._store.url} for minutes, and stopped: run it again")
        change(*arguments)


def _starting(keys: Iterable[str], prefix: str) -> list[str]:
    return [key for key in keys if key.startswith(prefix)]
