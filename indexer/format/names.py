"""Names: what `NAME:TAG` points to, for each platform.

A name is a *head*, which a node reads with one GET, and a history of immutable *events*. Stores have no conditional
write, so a writer adds an event, writes the head that the history implies, and repeats that until the history has not
changed meanwhile. Writers of one tag therefore agree in the end, and none loses another's platform.

Heads and events are both signed. A signer passes over the events that it does not trust, or it would sign whatever
someone had added to the history.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import NamedTuple

from cache_tiers.digest import Digest, format_digest, parse_digest
from cache_tiers.errors import Damaged, Denied, Error, NotFound, Unsupported
from cache_tiers.formats import Format
from cache_tiers.stores.base import NoStore, Store
from indexer.format.data_images import holds_programs
from indexer.format.keys import PublicKey, signing_key, trusted_keys
from indexer.format.metadata import load_index
from indexer.format.platforms import ANY, choose, normalise, this_platform
from indexer.format.signatures import Signed, check_signature, checked_signer, encode_signed

MAX_NAME = 250
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_IMAGE = re.compile(rf"(?P<name>(?:{_WORD}:[0-9]+/)?{_WORD}(?:/{_WORD})*)(?::(?P<tag>{_WORD}))?(?:@(?P<digest>.*))?")
_EVENT_NAME = re.compile(r"([0-9]{12})-[0-9a-f]+-(.+)")
_REMOVED = "removed"
_MOST_SKEW = 24 * 3600


class ImageRef(NamedTuple):
    name: str
    tag: str = "latest"
    digest: Digest | None = None

    def __str__(self) -> str:
        if self.digest is None:
            return f"{self.name}:{self.tag}"
        return f"{self.name}{'' if self.tag == 'latest' else ':' + self.tag}@{format_digest(self.digest)}"


class Head(Signed, frozen=True):
    platforms: dict[str, Digest]
    updated: float
    serials: dict[str, int] = {}  # noqa: RUF012
    """The number of the event that set each platform. With it a node detects an earlier head that was put back."""
    sources: dict[str, str] = {}  # noqa: RUF012
    """Where each platform's image was indexed from, if that is known."""


class Event(Signed, frozen=True):
    platform: str
    digest: Digest | None
    """None when the name was removed."""
    previous: list[Digest]
    """What the head pointed to just before. gc counts these images' grace from this event."""
    time: float
    source: str = ""


class Resolved(NamedTuple):
    digest: Digest
    signer: PublicKey
    """Empty unless signatures are checked."""
    serial: int
    """The number of the change that made the tag mean this image."""


HEAD = Format("name", 1, Head)
EVENT = Format("name-event", 1, Event)


def parse_image(text: str) -> ImageRef:
    if len(text) > 500 or not (match := _IMAGE.fullmatch(text.strip())):
        raise Error(
            f"{text[:100]!r} is not an image name: expected NAME[:TAG] or NAME@DIGEST, in letters, digits and . _ - /"
        )
    ref = ImageRef(match["name"], match["tag"] or "latest")
    if len(ref.name) > MAX_NAME or len(ref.tag) > 128:
        raise Error(f"the image name {text[:40]!r}... is too long: the limits are {MAX_NAME} characters, 128 for a tag")
    return ref if match["digest"] is None else ref._replace(digest=parse_digest(match["digest"]))


def quote_name(name: str) -> str:
    """Spell a name or a platform as one part of a key, in characters that no URL has to escape."""
    return name.replace(":", "~~").replace("/", "~")


def unquote_name(part: str) -> str:
    return part.replace("~~", ":").replace("~", "/")


def name_key(ref: ImageRef) -> str:
    return f"names/{quote_name(ref.name)}/{ref.tag}"


def history_prefix(ref: ImageRef) -> str:
    return f"history/{quote_name(ref.name)}/{ref.tag}/"


def ref_of_key(key: str) -> ImageRef:
    """Return the name that a head's or an event's key belongs to."""
    parts = key.split("/")
    if len(parts) != (3 if parts[0] == "names" else 4):
        raise Damaged(f"{key} is not an object that casfs wrote: move it out of the store")
    return ImageRef(unquote_name(parts[1]), parts[2])


def load_name(store: Store, ref: ImageRef) -> Head:
    head = load_unchecked_name(store, ref)
    check_signature(HEAD, name_key(ref), head, _described(store, ref))
    return head


def _described(store: Store, ref: ImageRef) -> str:
    return f"the name {ref} in the store {store.url}"


def load_unchecked_name(store: Store, ref: ImageRef) -> Head:
    """Ignore the signature. This is for deciding what to keep or remove, and never for what to run or sign."""
    try:
        return HEAD.decode(store.get(name_key(ref)), _described(store, ref))
    except NoStore:
        raise
    except NotFound:
        raise NotFound(
            f"no image {ref} in the store {store.url}: `casfs images` lists those there, `casfs index` adds one"
        ) from None


def resolve(store: Store, ref: ImageRef, platform: str | None = None) -> Digest:
    return ref.digest or resolve_tag(store, ref, platform).digest


def resolve_tag(store: Store, ref: ImageRef, platform: str | None = None) -> Resolved:
    head = load_name(store, ref)
    offered = head.platforms
    wanted = platform or this_platform()
    if chosen := choose(wanted, offered):
        return Resolved(offered[chosen], checked_signer(head), head.serials.get(chosen, 0))
    if platform is None and len(offered) == 1:
        # A builder labels an image of weights with its own platform, which then means nothing.
        ((labelled, only),) = offered.items()
        with contextlib.suppress(NotFound):
            if not holds_programs(load_index(store, only)):
                return Resolved(only, checked_signer(head), head.serials.get(labelled, 0))
    raise NotFound(f"{ref} is indexed for {', '.join(sorted(offered))}, not for {wanted}: index it with --platform")


def list_names(store: Store) -> list[ImageRef]:
    return sorted(ref_of_key(info.key) for info in store.list("names/"))


def check_nameable(ref: ImageRef) -> None:
    if ref.digest is not None:
        raise Error(f"cannot name an image {ref}: the digest follows from its content, so give NAME[:TAG]")


def publish_name(
    store: Store,
    ref: ImageRef,
    platforms: dict[str, Digest],
    *,
    only: bool = False,
    sources: Mapping[str, str] | None = None,
) -> None:
    """Point these platforms of a name at these images. Unless `only`, its others stay, as matrix builds need.
    With `only`, a signer always adds an event, so that nodes accept a name that was put back on purpose.

    An image for any platform replaces all others, and is replaced by any other. A repeat adds nothing to the history,
    unless it brings a source that was not known. It renews the head's time, by which gc's retention rules order tags.
    """
    check_nameable(ref)
    wanted = {normalise(platform): digest for platform, digest in platforms.items()}
    sources = {normalise(platform): source for platform, source in (sources or {}).items()}
    head = _current_head(store, ref)
    previous = head.platforms
    others = ANY not in previous | wanted and previous.keys() - wanted.keys()
    new_sources = {platform for platform, source in sources.items() if source} - head.sources.keys()
    is_repeat = wanted.items() <= previous.items() and not new_sources
    if only and others:
        _record(store, ref, [{_REMOVED: None}, wanted], head, sources)
    elif is_repeat and not (only and signing_key()) and _history_implies(store, ref, head):
        _record(store, ref, [], head, sources)
    else:
        _record(store, ref, [wanted], head, sources)


def check_removable(store: Store, ref: ImageRef) -> None:
    if ref.digest is not None:
        raise Error(f"cannot remove {ref}: give NAME[:TAG]; gc removes an image once it has lost its last name")
    with contextlib.suppress(Damaged):
        load_unchecked_name(store, ref)


def remove_name(store: Store, ref: ImageRef) -> dict[str, Digest]:
    """Return what the name pointed to. The images stay until gc finds that their grace has passed."""
    check_removable(store, ref)
    head = _current_head(store, ref)
    _record(store, ref, [{_REMOVED: None}], head, {})
    return head.platforms


def events_in_force(keys: Iterable[str]) -> dict[str, str]:
    """Replay one name's history from its keys, and return the deciding event's key for each platform."""
    deciding: dict[str, str] = {}
    for key in sorted(keys):
        platform = _parse_event_key(key)[1]
        if platform in (ANY, _REMOVED) or ANY in deciding:
            deciding.clear()
        if platform != _REMOVED:
            deciding[platform] = key
    return deciding


def load_event(store: Store, key: str) -> Event:
    """The signature is not checked."""
    return EVENT.decode(store.get(key), store.describe(key))


def load_events(store: Store, pool: Executor, prefix: str, warn: Callable[[str], None]) -> list[tuple[ImageRef, Event]]:
    """Return the events under a prefix of `history/`, each tag's oldest first.

    One that cannot be read only warns. So does one that is not trusted, or a user could roll back to a planted image.
    """

    def load(key: str) -> tuple[ImageRef, Event] | None:
        try:
            if (event := load_event(store, key)).digest:
                check_signature(EVENT, key, event, key)
            return ref_of_key(key), event
        except (NotFound, Damaged, Unsupported) as error:
            warn(str(error))
            return None

    return list(filter(None, pool.map(load, sorted(info.key for info in store.list(prefix)))))


def _parse_event_key(key: str) -> tuple[int, str]:
    if not (match := _EVENT_NAME.fullmatch(key.rpartition("/")[2])):
        raise Damaged(f"{key} is not an object that casfs wrote: move it out of the store")
    return int(match[1]), unquote_name(match[2])


def current_images(store: Store, ref: ImageRef) -> dict[str, Digest]:
    try:
        return load_name(store, ref).platforms
    except (NotFound, Damaged):
        return {}


def sources_of(store: Store, ref: ImageRef) -> dict[str, str]:
    """Return where each platform's image was indexed from. For a digest, the history of the name's tags tells."""
    if ref.digest is None:
        return load_name(store, ref).sources
    sources: dict[str, str] = {}
    with contextlib.suppress(Denied, Unsupported), ThreadPoolExecutor(8) as pool:  # Not every reader may list.
        history = sorted(info.key for info in store.list(f"history/{quote_name(ref.name)}/"))
        for found in pool.map(lambda key: _source_in(store, key, ref), history):
            sources |= found
    return sources


def _source_in(store: Store, key: str, ref: ImageRef) -> dict[str, str]:
    with contextlib.suppress(NotFound, Damaged, Unsupported):
        if (event := load_event(store, key)).digest == ref.digest and event.source:
            check_signature(EVENT, key, event, key)
            return {event.platform: event.source}
    return {}


def _current_head(store: Store, ref: ImageRef) -> Head:
    """Return the head even if it is not trusted, since gc gives a grace to whatever the name pointed to."""
    try:
        return load_unchecked_name(store, ref)
    except (NotFound, Damaged):
        return Head({}, 0)


def _history(store: Store, ref: ImageRef) -> list[str]:
    try:
        return sorted(info.key for info in store.list(history_prefix(ref)))
    except NoStore:
        return []


def _trusted_events(store: Store, history: list[str]) -> dict[str, Event]:
    """Return by key the events in force, as if those that no trusted key has signed were not in the history."""
    # A removal needs no signature: gc may have no key, and whoever can write one could as well delete the name.
    keys = {key for key in history if _is_timely(key) or _parse_event_key(key)[1] != _REMOVED}
    loaded = dict[str, Event]()
    while unread := set((deciding := events_in_force(keys)).values()) - loaded.keys():
        for key in unread:
            try:
                check_signature(EVENT, key, event := load_event(store, key), key)
                loaded[key] = event
            except Damaged:
                if trusted_keys() is None:
                    raise
                keys.remove(key)
    return {key: loaded[key] for key in deciding.values()}


def _is_timely(key: str) -> bool:
    """A signer numbers events by the clock, in hundredths of a second. A number far ahead of that was made up."""
    return _parse_event_key(key)[0] < (time.time() + _MOST_SKEW) * 100


def _head_of(events: dict[str, Event], now: float) -> Head:
    return Head(
        {event.platform: event.digest for event in events.values() if event.digest},
        max([now, *(event.time for event in events.values())]),
        {event.platform: _parse_event_key(key)[0] for key, event in events.items()},
        {event.platform: event.source for event in events.values() if event.source},
    )


def _history_implies(store: Store, ref: ImageRef, head: Head) -> bool:
    """A history differs from its head after damage, or if a writer was killed between its event and the head."""
    try:
        implied = _head_of(_trusted_events(store, _history(store, ref)), 0)
    except (NotFound, Damaged):
        return False
    return (implied.platforms, implied.serials) == (head.platforms, head.serials or implied.serials)


def _record(
    store: Store, ref: ImageRef, steps: list[Mapping[str, Digest | None]], old: Head, sources: Mapping[str, str]
) -> None:
    # A counter orders events, because writers' clocks differ.
    history, now = _history(store, ref), time.time()
    least = 1
    if signing_key():
        # Nodes refuse a number lower than one they have seen, so it must not start again once a history is deleted.
        least = int(now * 100)
        if not all(map(_is_timely, history)):
            history = [*filter(_is_timely, history), *_trusted_events(store, history)]
    number = max([least, *(_parse_event_key(key)[0] + 1 for key in history)])
    # The last step is written first, so that a name which is cleared and set again is never without an image.
    for step, changes in reversed(list(enumerate(steps, number))):
        stem = f"{history_prefix(ref)}{step:012}-{os.urandom(8).hex()}-"
        for platform, digest in changes.items():
            key = stem + quote_name(platform)
            event = Event(platform, digest, list(old.platforms.values()), now, sources.get(platform, ""))
            store.put(key, encode_signed(EVENT, key, event))
    _settle(store, ref, now)


def catch_up(store: Store, ref: ImageRef, written: Head) -> None:
    """Call this after writing a head again, in case another writer has changed the name meanwhile."""
    if history := _history(store, ref):
        with contextlib.suppress(NotFound, Damaged):
            if load_event(store, history[-1]).time > written.updated:
                _settle(store, ref, written.updated)


def _settle(store: Store, ref: ImageRef, now: float) -> None:
    """Write the head that the history implies, until the history stays as it is."""
    written = None
    while (history := _history(store, ref)) != written:
        try:
            head = _head_of(_trusted_events(store, history), now)
        except NotFound:
            # Another writer may have replaced the event, and gc removed it.
            if _history(store, ref) == history:
                raise
            continue
        if head.platforms:
            store.put(name_key(ref), encode_signed(HEAD, name_key(ref), head))
        else:
            store.delete(name_key(ref))
        written = history
