"""How writers and gc keep out of each other's way, with no lock and no conditional write.

Each side announces itself and only then looks for the other, so at least one of them sees the other:

- gc takes a lease, reads the marks, reads writers' leases, and only then finds what is reachable. It deletes what an
  earlier pass marked and is still unreachable, and replaces the marks last.
- A writer adds what its image needs to its lease, and then reads the marks. If any of that is marked, it waits for a
  running gc, which may not have seen the claim. Whatever is in the store after that stays there.

A pass also spares what was marked after a running writer began, so a writer that avoids marked packs loses none.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, Error, NotFound
from cache_tiers.formats import Format
from cache_tiers.stores.base import Store
from indexer.format.metadata import Part, image_key
from indexer.gc.leases import EXPIRY, Lease, in_force

MARKS_KEY = "gc/marks"
COLLECTORS = "gc/collectors/"
WRITERS = "gc/writers/"
_POLL = 0.5


class Marks(msgspec.Struct, frozen=True):
    passes: int = 0
    keys: dict[str, int] = {}
    """Each unreachable object, with the number of the pass that first found it so."""
    ages: dict[int, float] = {}
    """For earlier passes, how many seconds their marks had stood before this document was written."""

    def packs(self) -> set[Digest]:
        return {bytes.fromhex(key.rpartition("/")[2]) for key in self.keys if key.startswith("packs/")}


class Claims(msgspec.Struct):
    seen: int
    """`Marks.passes` when the writer began."""
    images: list[Digest] = []
    keys: list[str] = []


MARKS = Format("marks", 1, Marks)
WRITER = Format("writer", 1, Claims)
COLLECTOR = Format("collector", 1, dict[str, float])


def load_marks(store: Store) -> Marks:
    try:
        return MARKS.decode(store.get(MARKS_KEY), store.describe(MARKS_KEY))
    except NotFound:
        return Marks()
    except Damaged as error:
        raise Damaged(f"{error}; delete it while no gc runs, and the next gc marks afresh") from error


def mark_ages(store: Store, marks: Marks, now: float) -> dict[int, float]:
    """Return how many seconds the marks of each finished pass have stood, by the store's clock."""
    numbers = {number for number in marks.keys.values() if number <= marks.passes}
    since_written = max(now - store.stat(MARKS_KEY).modified, 0) if numbers else 0
    return {number: marks.ages.get(number, 0) + since_written for number in numbers}


def running_collectors(store: Store, now: float) -> set[str]:
    return {info.key for info in store.list(COLLECTORS) if in_force(info, now)}


class Writer:
    def __init__(self, store: Store, lease: Lease, marks: Marks, warn: Callable[[str], None]) -> None:
        self.marked_packs = marks.packs()
        """Packs not to reuse."""
        self._store = store
        self._lease = lease
        self._warn = warn
        self._claims = Claims(marks.passes)
        self._lock = threading.Lock()

    def claim(self, image: Digest | None, needed: Iterable[str] = (), planned: Iterable[str] = ()) -> list[str]:
        """Keep gc from an image and from these keys, and return those of `needed` that are not in the store.

        `planned` keys, like the image's own documents, are yet to be written, and must be written after this.
        """
        needed = sorted(set(needed))
        images = [image] if image else []
        keys = {*needed, *planned, *(image_key(each, part) for each in images for part in get_args(Part))}
        with self._lock:
            self._claims.images += images
            self._claims.keys = sorted(keys.union(self._claims.keys))
            self._lease.write(WRITER.encode(self._claims))
        if not keys.isdisjoint(load_marks(self._store).keys):
            self._wait_for_collectors()
        with ThreadPoolExecutor(16) as pool:
            return [key for key, there in zip(needed, pool.map(self._store.exists, needed), strict=True) if not there]

    def confirm(self) -> None:
        """Call just before publishing a name."""
        if not self._lease.unbroken():
            raise Error(
                f"lost touch with the store {self._store.url} for minutes, so gc may have acted: run this again"
            )

    def _wait_for_collectors(self) -> None:
        # A gc that starts from now on sees the claim.
        running = running_collectors(self._store, self._lease.store_time())
        if running:
            self._warn(f"waiting for a running gc to end; if it was killed, for up to {EXPIRY / 60:.0f} minutes")
        while running:
            time.sleep(_POLL)
            running &= running_collectors(self._store, self._lease.store_time())


@contextlib.contextmanager
def writing(store: Store, warn: Callable[[str], None] = lambda message: None) -> Iterator[Writer]:
    """Enclose a whole run, from its first look at the store until its name is published."""
    marks = load_marks(store)
    lease = Lease(store, WRITERS)
    with lease.held(WRITER.encode(Claims(marks.passes))):
        yield Writer(store, lease, marks, warn)
