"""One pass of gc: expire tags, delete what an earlier pass marked and nothing reaches, mark what has become
unreachable, and repack what is mostly unused.

The order of the steps makes it safe beside writers (`indexer.gc.marks`), and the time between marking and deleting
makes it safe beside nodes (`indexer.gc.notice`).
"""

import collections
import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from typing import NamedTuple, TypeVar

import msgspec

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unsupported
from cache_tiers.packs import PACK_HEADER, pack_key
from cache_tiers.stores.base import ObjectInfo, Store
from indexer.format import learned
from indexer.format.names import Head, ImageRef
from indexer.format.profiles import PROFILE, without_arguments
from indexer.gc import marks
from indexer.gc.compact import Compaction
from indexer.gc.leases import EXPIRY, Lease, in_force
from indexer.gc.notice import NOTICE
from indexer.gc.reachability import Reachable, image_of_key, named_images, read_history
from indexer.gc.retention import Policy, expire, expired_tags
from indexer.gc.usage import Remains, Usage

T = TypeVar("T")

DAY = 24 * 3600
GRACE = 30 * DAY
_COPYING = 2  # Each of these workers holds an old pack and a new one in memory.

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
    expired: list[str]
    """The tags that the policy removed."""
    repacked: Tally
    """The part of `marked` that was partly in use, and has been copied."""
    written: Tally
    """The part of `kept` that holds those copies."""


def collect(
    store: Store,
    *,
    grace: float = GRACE,
    dry_run: bool = False,
    policy: Policy | None = None,
    warn: Callable[[str], None] = lambda message: None,
) -> Report:
    # Fail here if the store is missing: taking the lease would create a directory whose name was mistyped.
    list(store.list(marks.COLLECTORS))
    # The lease must outlast the pool: a pass that fails still has deletions under way, which writers must wait for.
    with contextlib.nullcontext() if dry_run else _only_collector(store) as lease, ThreadPoolExecutor(8) as pool:
        report = _Pass(store, pool, grace, lease, warn).run(policy)
    if store.keeps_deleted_objects():
        warn(
            f"the bucket of {store.url} keeps old versions, so gc frees no space by itself: "
            "a lifecycle rule must expire noncurrent versions"
        )
    return report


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


class _Survey(NamedTuple):
    objects: dict[str, ObjectInfo]
    garbage: dict[str, ObjectInfo]
    old_events: list[list[str]]
    usage: Usage
    writers: list[marks.Claims]
    unnamed_images: int
    with_arguments: set[str]


class _Pass:
    def __init__(
        self, store: Store, pool: Executor, grace: float, lease: Lease | None, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._store = store
        self._pool = pool
        self._grace = grace
        self._lease = lease
        self._now = lease.store_time() if lease else time.time()
        self._notice = min(grace, NOTICE)
        self._mark_ages: dict[int, float] = {}

    def _cutoff(self, age: float) -> float:
        # With an age of 0 every object is old enough, even if the store has rounded its time stamp up.
        return self._now - age if age else float("inf")

    def run(self, policy: Policy | None) -> Report:
        # Everything is read before the first change, so a document that cannot be read leaves the store as it was.
        try:
            old = marks.load_marks(self._store)
            self._mark_ages = marks.mark_ages(self._store, old, self._now)
            judged = expired_tags(self._store, self._pool, policy, self._warn) if policy else {}
            survey = self._survey(judged)
        except Unsupported as error:
            raise Unsupported(f"gc deleted nothing: {error}") from error
        except Damaged as error:
            raise Damaged(f"gc deleted nothing: {error}; repair or delete that object, then run gc again") from error
        expired: list[str] = []

        def remove(ref: ImageRef) -> None:
            if not self._lease or self._act(expire, self._store, ref, judged[ref]):
                expired.append(str(ref))

        try:
            removals = [self._pool.submit(remove, ref) for ref in judged]
            wait(removals)
            for removal in removals:
                removal.result()
            if len(expired) < len(judged):
                # A writer has set one of these tags meanwhile, and the survey has not followed it.
                survey = self._survey({})
            return self._collect(old, survey, sorted(expired))
        except BaseException:
            if expired and self._lease:
                self._warn(f"gc stopped after it had removed these tags: {', '.join(sorted(expired))}")
            raise

    def _survey(self, expiring: Mapping[ImageRef, Head]) -> _Survey:
        """Find what will be unreachable once the `expiring` tags have been removed. This changes nothing."""
        store = self._store
        # Read writers before names: a writer that has ended by now has already published its name.
        writers = self._writers()
        named = named_images(store, self._pool, expiring)
        recent, old_events = read_history(store, self._pool, self._cutoff(self._grace), () if self._grace else expiring)
        if self._grace:
            recent.update(digest for head in expiring.values() for digest in head.platforms.values())
        objects = {info.key: info for kind, shape in _KINDS.items() for info in self._list(kind, shape)}
        young = [key for key, info in objects.items() if info.modified >= self._cutoff(self._grace)]
        reachable = Reachable(store, self._pool, objects, named)
        reachable.add([*named, *recent], [])
        reachable.add(*_young_roots(young))
        for writer in writers:
            reachable.add(writer.images, writer.keys)
        unnamed = set(map(image_of_key, _starting(objects, "images/"))) & reachable.images - named.keys()
        return _Survey(
            objects,
            self._garbage(objects, reachable),
            old_events,
            reachable.usage,
            writers,
            len(unnamed),
            reachable.with_arguments,
        )

    def _collect(self, old: marks.Marks, survey: _Survey, expired: list[str]) -> Report:
        objects, garbage = survey.objects, survey.garbage
        last_seen = min([old.passes, *(writer.seen for writer in survey.writers)])
        ripe = {number for number, age in self._mark_ages.items() if number <= last_seen and age >= self._notice}
        due = {key: info for key, info in garbage.items() if old.keys.get(key) in ripe}
        waiting = {key: old.keys.get(key, old.passes + 1) for key in garbage.keys() - due.keys()}
        if self._lease:
            self._sweep(due, survey.old_events)
            self._mark(old.passes + 1, waiting)
            self._remove_arguments(survey.with_arguments.difference(*(writer.keys for writer in survey.writers)))
        plan = self._plan(survey.usage, objects, survey.writers)
        repacked, written = self._compact(plan, survey.usage, marks.Marks(old.passes + 1, waiting))
        garbage |= {key: objects[key] for key in repacked}
        return Report(
            dry_run=self._lease is None,
            kept=Tally.of([info for key, info in objects.items() if key not in garbage] + written),
            marked=Tally.of([garbage[key] for key in [*waiting, *repacked]]),
            deleted=Tally.of(list(due.values())),
            unnamed_images=survey.unnamed_images,
            writers=len(survey.writers),
            expired=expired,
            repacked=Tally.of([objects[key] for key in repacked]),
            written=Tally.of(written),
        )

    def _remove_arguments(self, profiles: Iterable[str]) -> None:
        try:
            for key in profiles:
                with contextlib.suppress(NotFound):
                    profile = without_arguments(PROFILE.decode(self._store.get(key), key))
                    self._act(self._store.put, key, PROFILE.encode(profile))
        except Denied as error:
            self._warn(f"some profiles still hold their commands' arguments, as gc may not rewrite them: {error}")

    def _plan(self, usage: Usage, objects: dict[str, ObjectInfo], writers: list[marks.Claims]) -> list[list[Remains]]:
        busy = _claimed(usage, writers)
        infos = {pack: objects.get(pack_key(pack)) for pack in usage.documents.keys() - busy}
        return usage.plan({pack: info.size for pack, info in infos.items() if info and self._settled(info)})

    def _compact(self, plan: list[list[Remains]], usage: Usage, now: marks.Marks) -> tuple[list[str], list[ObjectInfo]]:
        """Return the keys of the old packs, which are now marked, and the new packs."""
        if not (plan and self._lease):
            sizes = (len(PACK_HEADER) + sum(each.size for each in group) for group in plan)
            old = [pack_key(each.pack) for group in plan for each in group]
            return old, [ObjectInfo("packs/", size, 0) for size in sizes]
        compaction = Compaction(self._store, functools.partial(self._act, self._store.put), self._warn)
        old, written = [], []
        try:
            with ThreadPoolExecutor(_COPYING) as copying:
                written = list(filter(None, copying.map(compaction.copy, plan)))
            # A writer that claims one of these documents from now on sees its mark, and waits for this pass to end.
            # One that has claimed it already is seen here. So neither side overwrites what the other has just written.
            documents = {key for pack in compaction.packs for key in usage.documents[pack]}
            self._mark(now.passes, now.keys | dict.fromkeys(documents, now.passes + 1))
            compaction.leave(compaction.packs & _claimed(usage, self._writers()))
            documents = {key for pack in compaction.packs for key in usage.documents[pack]}
            for done in [self._pool.submit(compaction.repoint, key) for key in documents]:
                done.result()
            old = list(map(pack_key, compaction.packs))
        except Denied as error:
            self._warn(f"nothing was repacked, as gc must be allowed to write packs and what points to them: {error}")
        # This counts as another pass, since a writer that has begun meanwhile may be sharing the old packs.
        self._mark(now.passes + 1, now.keys | dict.fromkeys(old, now.passes + 1))
        return old, written

    def _mark(self, passes: int, keys: dict[str, int]) -> None:
        self._act(self._store.put, marks.MARKS_KEY, marks.MARKS.encode(marks.Marks(passes, keys, self._mark_ages)))

    def _list(self, kind: str, shape: str) -> Iterator[ObjectInfo]:
        return (info for info in self._store.list(f"{kind}/") if re.fullmatch(f"{kind}/{shape}", info.key))

    def _writers(self) -> list[marks.Claims]:
        found = []
        for info in self._store.list(marks.WRITERS):
            if in_force(info, self._now):
                with contextlib.suppress(NotFound):
                    found.append(marks.WRITER.decode(self._store.get(info.key), info.key))
        return found

    def _settled(self, pack: ObjectInfo) -> bool:
        """Leave new packs alone. They are most likely a running writer's, and others could not share a marked pack."""
        return pack.modified < self._cutoff(min(self._grace, DAY))

    def _garbage(self, objects: dict[str, ObjectInfo], reachable: Reachable) -> dict[str, ObjectInfo]:
        old = [info for key, info in objects.items() if self._settled(info) or not key.startswith("packs/")]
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

    def _act(self, change: Callable[..., T], *arguments: object) -> T:
        if not (self._lease and self._lease.unbroken()):
            raise Error(f"gc lost touch with the store {self._store.url} for minutes, and stopped: run it again")
        return change(*arguments)


def _young_roots(young: list[str]) -> tuple[list[Digest], list[str]]:
    """Return the new images and layer records. Their age comes from objects that repacking never rewrites."""
    images = [image_of_key(key) for key in _starting(young, "images/") if key.endswith(("/index", "/erofs"))]
    return images, [f"layers/{key.split('/')[1]}" for key in _starting(young, "blobs/")]


def _claimed(usage: Usage, writers: list[marks.Claims]) -> set[Digest]:
    """Return the packs that a writer has claimed, or that a document which it has claimed points into."""
    keys = {key for writer in writers for key in writer.keys}
    return {pack for pack, documents in usage.documents.items() if pack_key(pack) in keys or documents & keys}


def _starting(keys: Iterable[str], prefix: str) -> list[str]:
    return [key for key in keys if key.startswith(prefix)]
