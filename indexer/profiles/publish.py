"""Writes an image's profile and its hot packs: from a recording, from the last build's profile, or after damage."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, Denied, NotFound, Unsupported
from cache_tiers.fetch.spans import Part, Span, gather
from cache_tiers.locations import Locations, pack_u32, view_u32
from cache_tiers.packs import Location, PackBuilder, pack_key
from cache_tiers.stores.base import Store
from indexer.format.index import Index
from indexer.format.metadata import image_key, load_chunks, load_index
from indexer.format.profile_reads import Read, chunk_ids_of, compact, downloaded_whole, file_ids_by_path
from indexer.format.profiles import LINEAGE, PROFILE, Lineage, Profile, lineage_key, load_profile, without_arguments
from indexer.gc.marks import writing
from indexer.profiles.carry_over import carry_over

HOT_PACK_SIZE = 128 << 20
_SMALL_PACK = 1 << 20
_MAX_SMALL_PACKS = 3
_GAP = 1 << 20


def add_reads(
    store: Store,
    index: Index,
    locations: Locations,
    reads: Iterable[Read],
    command: list[str],
    *,
    replace: bool = False,
    until_ready: bool = False,
) -> tuple[Profile, int]:
    """Add a command's reads to the image's profile. Return the profile and the bytes written."""
    old = None
    with contextlib.suppress(Damaged):
        old = None if replace else load_profile(store, index.digest)
    commands = [*(old.commands if old else []), command]
    reads = compact(index, [*(old.reads if old else []), *reads])
    hot = _hot_chunks(index, old) if old and _hot_packs_intact(store, index, old) else {}
    profile, written = build_profile(store, index, locations, commands, reads, hot, until_ready)
    return profile, _write(store, index, profile, written)


def set_lineage(store: Store, name: str, index: Index) -> None:
    """Make this image's profile the one that the next build of `name` inherits."""
    store.put(lineage_key(name, index.tables.platform), LINEAGE.encode(Lineage(index.digest)))


def inherit_profile(store: Store, name: str, index: Index, locations: Locations, warn: Callable[[str], None]) -> int:
    """Give a new build the profile of the name's last one. Return the bytes written."""
    try:
        key, parent = lineage_key(name, index.tables.platform), None
        with contextlib.suppress(NotFound, Denied):
            parent = LINEAGE.decode(store.get(key), key).image
        if parent == index.digest:
            return 0
        written = 0
        if not load_profile(store, index.digest):
            if not parent or not (old := load_profile(store, parent)):
                return 0
            old_index = load_index(store, parent)
            # An image that shares no path with the profile is unrelated, so the lineage stays with the old one.
            if not (reads := carry_over(old_index, old.reads, index)):
                return 0
            hot = _hot_chunks(old_index, old)
            built = build_profile(store, index, locations, old.commands, reads, hot, old.until_ready)
            written = _write(store, index, *built)
        set_lineage(store, name, index)
        return written
    except (NotFound, Damaged, Unsupported) as error:
        warn(f"no profile was inherited, so record one with `casfs profile`: {error}")
        return 0


def inherited_hot_chunks(store: Store, name: str, platform: str) -> dict[Digest, Location]:
    """Return the hot copies that the last build of a name has, if any."""
    key = lineage_key(name, platform)
    with contextlib.suppress(NotFound, Damaged, Unsupported):
        parent = LINEAGE.decode(store.get(key), key).image
        if profile := load_profile(store, parent):
            return _hot_chunks(load_index(store, parent), profile)
    return {}


def copy_profile(
    store: Store,
    index: Index,
    locations: Locations,
    theirs: Profile,
    their_locations: Locations,
    ours: Profile | None,
    hot: Mapping[Digest, Location],
) -> tuple[Profile, int]:
    """Make this store's form of another store's profile, added to `ours`. Returns what `build_profile` does."""
    places = theirs.places()
    if not ours and all(location == their_locations[chunk_id] for chunk_id, location in places.items()):
        ours_in_place = {chunk_id: locations[chunk_id] for chunk_id in places}
        return profile_of(index, theirs.commands, theirs.reads, ours_in_place, theirs.until_ready), 0
    both = [ours, theirs] if ours else [theirs]
    commands = [command for one in both for command in one.commands]
    reads = compact(index, [read for one in both for read in one.reads]) if ours else theirs.reads
    hot = _hot_chunks(index, ours) if ours else hot
    return build_profile(store, index, locations, commands, reads, hot, theirs.until_ready)


def repair_profile(store: Store, index: Index, locations: Locations) -> int:
    """Copy the profile's chunks afresh if a hot pack is damaged, and drop an unreadable profile."""
    try:
        profile = load_profile(store, index.digest)
    except Damaged:
        store.delete(image_key(index.digest, "profile"))
        return 0
    if profile is None:
        return 0
    # The chunk IDs of a profile that was made for another image mean nothing in this one.
    if profile.fits(index) and list(view_u32(profile.chunk_ids)) == list(chunk_ids_of(index, profile.reads)):
        places = profile.places()
        in_place = _chunks_left_in_place(index, places.keys())
        moved = any(places.get(chunk_id, locations[chunk_id]) != locations[chunk_id] for chunk_id in in_place)
        if not moved and _hot_packs_intact(store, index, profile):
            return 0
    built = build_profile(store, index, locations, profile.commands, profile.reads, until_ready=profile.until_ready)
    return _write(store, index, *built)


def _hot_packs_intact(store: Store, index: Index, profile: Profile) -> bool:
    if not profile.fits(index):
        return False
    places = profile.places()
    in_place = _chunks_left_in_place(index, places.keys())
    try:
        for batch in _batches((chunk_id, at) for chunk_id, at in places.items() if chunk_id not in in_place):
            _download(store, index, batch)
    except (NotFound, Damaged):
        return False
    return True


def _chunks_left_in_place(index: Index, chunk_ids: Set[int]) -> set[int]:
    return {chunk_id for number in downloaded_whole(index, chunk_ids) for chunk_id in index.content(number).chunk_ids}


def _hot_chunks(index: Index, profile: Profile) -> dict[Digest, Location]:
    places = profile.places() if profile.fits(index) else {}
    return {index.chunks.digest(chunk_id): location for chunk_id, location in places.items()}


def build_profile(
    store: Store,
    index: Index,
    locations: Locations,
    commands: list[list[str]],
    reads: list[Read],
    hot: Mapping[Digest, Location] = {},
    until_ready: bool = False,
) -> tuple[Profile, int]:
    """Copy chunks into hot packs, or reuse the copies in `hot`. Return the unwritten profile, and the bytes written."""
    chunk_ids = chunk_ids_of(index, reads)
    placed = {chunk_id: locations[chunk_id] for chunk_id in _chunks_left_in_place(index, set(chunk_ids))}
    copied = (chunk_id for chunk_id in chunk_ids if chunk_id not in placed)
    placed |= _worth_keeping(
        store, {chunk_id: hot[d] for chunk_id in copied if (d := index.chunks.digest(chunk_id)) in hot}
    )
    written = 0
    for batch in _batches((chunk_id, locations[chunk_id]) for chunk_id in chunk_ids if chunk_id not in placed):
        stored = _download(store, index, batch)
        builder = PackBuilder()
        for chunk_id in batch:
            builder.add(index.chunks.digest(chunk_id), stored[chunk_id])
        pack, data, where = builder.finish()
        store.put(pack_key(pack), data)
        written += len(data)
        placed |= {chunk_id: where[index.chunks.digest(chunk_id)] for chunk_id in batch}
    in_order = {chunk_id: placed[chunk_id] for chunk_id in chunk_ids}
    return profile_of(index, commands, reads, in_order, until_ready), written


def profile_of(
    index: Index, commands: list[list[str]], reads: list[Read], places: dict[int, Location], until_ready: bool = False
) -> Profile:
    """`places` has the chunks of `reads`, in first-use order."""
    contents = dict.fromkeys(file_ids_by_path(index, (read.path for read in reads)).values())
    tables = Locations.of(list(places.values())).tables
    return without_arguments(Profile(commands, reads, pack_u32(places), tables, pack_u32(contents), until_ready))


def _write(store: Store, index: Index, profile: Profile, written: int) -> int:
    document = PROFILE.encode(profile)
    with writing(store) as writer:
        if lost := writer.claim(index.digest, needed=map(pack_key, profile.locations.packs)):
            raise NotFound(f"gc removed {lost[0]} while the profile was being written: record it again")
        store.put(image_key(index.digest, "profile"), document)
    return written + len(document)


def _batches(places: Iterable[tuple[int, Location]]) -> Iterator[dict[int, Location]]:
    """Cut chunks, in order, into what one hot pack holds."""
    batch, size = {}, 0
    for chunk_id, location in places:
        batch[chunk_id] = location
        if (size := size + location.length) >= HOT_PACK_SIZE:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _worth_keeping(store: Store, placed: dict[int, Location]) -> dict[int, Location]:
    """Reuse old hot copies where a start can still get them in long reads, and of small packs only a few."""
    parts = defaultdict[Digest, list[Part]](list)
    for location in placed.values():
        parts[location.pack].append(Part(b"", location))
    used = {pack: sum(part.location.length for part in its) for pack, its in parts.items()}
    small = sorted((pack for pack in used if used[pack] < _SMALL_PACK), key=used.__getitem__, reverse=True)
    kept = set()
    for pack in used.keys() - small[_MAX_SMALL_PACKS:]:
        spans = gather(parts[pack])
        dense = used[pack] >= 0.7 * sum(span.size for span in spans) and len(spans) <= 1 + used[pack] // _SMALL_PACK
        if dense and store.exists(pack_key(pack)):
            kept.add(pack)
    return {chunk_id: location for chunk_id, location in placed.items() if location.pack in kept}


def _download(store: Store, index: Index, wanted: dict[int, Location]) -> dict[int, bytes]:
    """Return the chunks as they are stored, each one checked."""
    chunk_ids = {index.chunks.digest(chunk_id): chunk_id for chunk_id in wanted}

    def fetch(span: Span) -> dict[int, bytes]:
        try:
            return load_chunks(store, index.chunks, {chunk_ids[digest]: location for digest, location in span.parts})
        except Damaged as error:
            raise Damaged(f"{error} in {pack_key(span.pack)}: run `casfs verify`") from error

    spans = gather([Part(digest, wanted[chunk_id]) for digest, chunk_id in chunk_ids.items()], gap=_GAP)
    with ThreadPoolExecutor(8) as pool:
        return {chunk_id: stored for chunks in pool.map(fetch, spans) for chunk_id, stored in chunks.items()}
