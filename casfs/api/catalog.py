"""What a store holds, as the records that `casfs images`, `history` and `inspect` print with --json."""

import contextlib
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import Any, TypedDict

from cache_tiers.digest import Digest, format_digest
from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.locations import view_u32
from cache_tiers.stores.base import NoStore, Store
from casfs import settings
from casfs.short_digests import in_full
from indexer.format import chains, checkpoints, keys, names
from indexer.format.index import Index
from indexer.format.metadata import image_key, load_index, load_locations, stored_images
from indexer.format.profiles import Profile, load_profile

Warn = Callable[[str], None]
Resolve = Callable[[Store, names.ImageRef, str | None], Digest]


class Listed(TypedDict):
    image: str
    name: str
    tag: str | None
    """None for an image that has lost its name."""
    platform: str
    size: int | None
    digest: str
    profile: bool
    updated: str


class Change(TypedDict):
    image: str
    time: str | None
    """None if gc has removed the event, and the image is known only from a later event."""
    platform: str | None
    digest: str | None
    state: str
    """current, stored, gone, or removed for the removal of the name."""
    source: str | None


class NameUsage(TypedDict):
    image: str
    stored_bytes: int
    alone_bytes: int


class StoreUsage(TypedDict):
    images: list[NameUsage]
    named_bytes: int
    total_bytes: int


class ProfileFacts(TypedDict):
    commands: list[list[str]]
    files: int
    chunks: int
    stored_bytes: int
    packs: int


class Described(TypedDict):
    image: str
    digest: str
    platform: str
    source: str | None
    """`HOST/PATH@DIGEST` or `hf:ORG/NAME@COMMIT`."""
    repositories: list[str]
    size: int
    entries: int
    stored_bytes: int
    chunks: int
    packs: int
    layers: list[str]
    config: dict[str, Any]
    profile: ProfileFacts | None


def moment(seconds: float) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    except (OverflowError, OSError, ValueError):
        return f"@{seconds}"


def list_images(store: Store, name: str | None, warn: Warn, *, unnamed: bool = False) -> list[Listed]:
    try:
        refs = names.list_names(store)
    except NoStore:
        # A default store that does not exist yet is empty. Any other is probably a typing mistake.
        if store.url != settings.store_url(None) or "://" in store.url:
            raise
        return []
    if name and (digest := names.parse_image(in_full(store, name)).digest):
        return [row for row in list_images(store, None, warn, unnamed=True) if row["digest"] == format_digest(digest)]
    with ThreadPoolExecutor(8) as pool:
        wanted = [ref for ref in refs if name in (None, ref.name, str(ref))]
        rows = [row for found in pool.map(lambda ref: _rows_of(store, ref, warn), wanted) for row in found]
        return rows + _unnamed(store, pool, refs, name, warn) if unnamed else rows


def usage(store: Store, name: str | None, warn: Warn) -> StoreUsage:
    """`name` chooses the rows. The bytes that a name holds alone are still judged against all names in the store."""
    from indexer.gc.shares import measure

    with ThreadPoolExecutor(8) as pool:
        shares = measure(store, pool, warn)
    wanted = {row["image"] for row in list_images(store, name, lambda _: None)} if name else None
    rows = [
        NameUsage(image=str(ref), stored_bytes=stored, alone_bytes=shares.alone[ref])
        for ref, stored in shares.stored.items()
        if wanted is None or str(ref) in wanted
    ]
    return StoreUsage(images=rows, named_bytes=shares.named, total_bytes=shares.total)


def _rows_of(store: Store, ref: names.ImageRef, warn: Warn) -> list[Listed]:
    """Return a row for each platform. A broken image only warns, so that the others are still listed."""
    try:
        head = names.load_name(store, ref)
    except (NotFound, Damaged, Unsupported) as error:
        warn(f"{ref}: {error}")
        return []
    return [
        _row(store, ref, digest, head.updated, warn) | {"platform": platform}
        for platform, digest in sorted(head.platforms.items())
    ]


def _row(store: Store, ref: names.ImageRef, digest: Digest, updated: float, warn: Warn) -> Listed:
    row = Listed(
        image=str(ref),
        name=ref.name,
        tag=None if ref.digest else ref.tag,
        platform="?",
        size=None,
        digest=format_digest(digest),
        profile=False,
        updated=moment(updated),
    )
    try:
        tables = load_index(store, digest).tables
        row["platform"], row["size"] = tables.platform, tables.size
        row["profile"] = store.exists(image_key(digest, "profile"))
    except (NotFound, Damaged, Unsupported) as error:
        warn(f"{ref}: {error}")
    return row


def _unnamed(
    store: Store, pool: ThreadPoolExecutor, refs: list[names.ImageRef], name: str | None, warn: Warn
) -> list[Listed]:
    """Return the images that have lost their name, each as its last name and its digest. The newest comes first."""
    stored = stored_images(store)
    for images in pool.map(lambda ref: names.current_images(store, ref), refs):
        for digest in images.values():
            stored.pop(digest, None)
    for image, checkpoint in checkpoints.record_keys(store):
        with contextlib.suppress(NotFound, Damaged, Unsupported):
            for digest in checkpoints.images_named_by(store, checkpoints.record_key(image, checkpoint)):
                stored.pop(digest, None)
    last = {digest: (names.ImageRef("unnamed"), written) for digest, written in stored.items()}
    for ref, event in sorted(names.load_events(store, pool, "history/", warn), key=lambda each: each[1].time):
        last |= {digest: (ref, event.time) for digest in (*event.previous, event.digest) if digest in stored and digest}
    wanted = [(when, ref, digest) for digest, (ref, when) in last.items() if name in (None, ref.name, str(ref))]
    wanted.sort(reverse=True)
    return list(pool.map(lambda each: _row(store, each[1]._replace(digest=each[2]), each[2], each[0], warn), wanted))


def history(store: Store, name: str, warn: Warn) -> list[Change]:
    """Return what NAME:TAG, or each tag of NAME, has meant, or when it meant a digest. The newest comes first."""
    asked = names.parse_image(in_full(store, name))
    changes = _changes(store, asked.name if asked.digest else name, warn)
    return [each for each in changes if not asked.digest or each["digest"] == format_digest(asked.digest)]


def _changes(store: Store, name: str, warn: Warn) -> list[Change]:
    asked = names.parse_image(name)
    prefix = names.history_prefix(asked)
    if name.strip() == asked.name:
        prefix = prefix.removesuffix(f"{asked.tag}/")
    with ThreadPoolExecutor(8) as pool:
        events = names.load_events(store, pool, prefix, warn)
        if not events:
            raise NotFound(f"the store {store.url} has no history of {name}: `casfs images` lists its names")
        refs = list(dict.fromkeys(ref for ref, _ in events))
        heads = dict(zip(refs, pool.map(lambda ref: names.current_images(store, ref), refs), strict=True))
    stored = stored_images(store)
    told = {(ref, event.digest) for ref, event in events}
    sources = {event.digest: event.source for _, event in events if event.source}
    changes, earlier = [], []

    def change(
        ref: names.ImageRef, time: str | None, platform: str | None, digest: Digest | None, source: str = ""
    ) -> Change:
        state = "removed" if digest is None else "stored" if digest in stored else "gone"
        if platform and digest and heads[ref].get(platform) == digest:
            state = "current"
            del heads[ref][platform]
        text = format_digest(digest) if digest else None
        known = source or sources.get(digest)
        return Change(image=str(ref), time=time, platform=platform, digest=text, state=state, source=known)

    # A signed event records the name's previous image, even if someone without the key had set it.
    tell_previous = keys.trusted_keys() is None
    for ref, event in reversed(events):
        platform = event.platform if event.digest else None
        changes.append(change(ref, moment(event.time), platform, event.digest, event.source))
        if tell_previous:
            earlier += [change(ref, None, None, digest) for digest in event.previous if (ref, digest) not in told]
            told.update((ref, digest) for digest in event.previous)
    # One tag's events are in order by their counter, which no writer's clock may upset.
    return (sorted(changes, key=lambda each: each["time"] or "", reverse=True) if len(refs) > 1 else changes) + earlier


def open_image(store: Store, image: str, platform: str | None, resolve: Resolve = names.resolve) -> Index:
    """Without a platform, take this machine's, or the only one."""
    ref = names.parse_image(in_full(store, image))
    if platform is None and ref.digest is None and len(offered := names.load_name(store, ref).platforms) == 1:
        [platform] = offered
    return load_index(store, resolve(store, ref, platform))


def readable_profile(store: Store, digest: Digest, warn: Warn) -> Profile | None:
    try:
        return load_profile(store, digest)
    except (Damaged, Unsupported) as error:
        warn(str(error))
        return None


def describe(store: Store, image: str, index: Index, warn: Warn) -> Described:
    ref, locations = names.parse_image(in_full(store, image)), load_locations(store, index)
    profile = readable_profile(store, index.digest, warn)
    return {
        "image": str(ref),
        "digest": format_digest(index.digest),
        "platform": index.tables.platform,
        "source": _source(store, ref, index.digest),
        "repositories": [origin.repository for origin in chains.origins_of(store, index.tables.diff_ids)],
        "size": index.tables.size,
        "entries": sum(1 for _ in index.walk()),
        "stored_bytes": sum(locations.length),
        "chunks": len(index.chunks),
        "packs": len(locations.packs),
        "layers": index.tables.diff_ids,
        "config": json.loads(index.tables.config.decode("utf-8-sig", errors="replace") or "{}"),
        "profile": _profile_facts(profile) if profile else None,
    }


def _source(store: Store, ref: names.ImageRef, digest: Digest) -> str | None:
    if ref.digest:
        return next(iter(names.sources_of(store, ref).values()), None)
    head = names.load_name(store, ref)
    return next((source for platform, source in head.sources.items() if head.platforms.get(platform) == digest), None)


def _profile_facts(profile: Profile) -> ProfileFacts:
    return {
        "commands": profile.commands,
        "files": len({read.path for read in profile.reads}),
        "chunks": len(view_u32(profile.chunk_ids)),
        "stored_bytes": sum(view_u32(profile.locations.length)),
        "packs": len(profile.locations.packs),
    }
