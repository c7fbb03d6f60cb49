"""Which tags have expired. Each name is judged alone, and a tag stays if any rule keeps it."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from fnmatch import fnmatchcase
from typing import NamedTuple

from cache_tiers.errors import Error, NotFound
from cache_tiers.stores.base import Store
from indexer.format import names


class Policy(NamedTuple):
    match: Sequence[str]
    """Patterns for NAME or NAME:TAG. Other tags are neither counted nor expired."""
    last: int = 1
    """A name's newest tag always stays."""
    within: float = 0
    """Seconds before the name's newest tag, not before now, so that a pause in builds expires nothing."""
    keep_tags: Sequence[str] = ()
    """Patterns for TAG or NAME:TAG. These too are neither counted nor expired."""


def _matches(ref: names.ImageRef, pattern: str) -> bool:
    return fnmatchcase(ref.name, pattern) or fnmatchcase(str(ref), pattern)


def _keeps(ref: names.ImageRef, pattern: str) -> bool:
    return fnmatchcase(str(ref) if ":" in pattern else ref.tag, pattern)


def expired_tags(
    store: Store, pool: Executor, policy: Policy, warn: Callable[[str], None] = lambda message: None
) -> dict[names.ImageRef, names.Head]:
    """Return the tags to remove, with their heads. Raise if a mistyped `keep_tags` pattern may be why one is there."""
    refs = names.list_names(store)
    for pattern in dict.fromkeys(policy.match):
        if not any(_matches(ref, pattern) for ref in refs):
            warn(f"--match {pattern!r} fits no tag in the store: see `casfs images`")
    matched = [ref for ref in refs if any(_matches(ref, each) for each in policy.match)]
    expired = _judge(store, pool, policy, [ref for ref in matched if not any(_keeps(ref, p) for p in policy.keep_tags)])
    # `prod` must fit a tag of the names that are judged: another team's `prod` does not show that it is spelt right.
    judged_names = {ref.name for ref in matched}
    for pattern in dict.fromkeys(policy.keep_tags):
        if not any(_keeps(ref, pattern) for ref in refs if ref.name in judged_names):
            problem = f"--keep-tag {pattern!r} fits no tag of the names that --match selects"
            if expired:
                raise Error(f"{problem}, so gc removed nothing: correct it or leave it out (see `casfs images`)")
            warn(f"{problem}: gc will stop here once a tag is due to expire")
    return expired


def _judge(
    store: Store, pool: Executor, policy: Policy, refs: list[names.ImageRef]
) -> dict[names.ImageRef, names.Head]:
    by_name = collections.defaultdict(list)
    for ref, head in zip(refs, pool.map(lambda ref: _head(store, ref), refs), strict=True):
        if head:
            by_name[ref.name].append((ref, head))
    expired: dict[names.ImageRef, names.Head] = {}
    for tags in by_name.values():
        tags.sort(key=lambda tag: tag[1].updated, reverse=True)
        cutoff = tags[0][1].updated - policy.within
        expired |= {ref: head for ref, head in tags[policy.last :] if not policy.within or head.updated < cutoff}
    return expired


def expire(store: Store, ref: names.ImageRef, judged: names.Head) -> bool:
    """Remove the tag, unless it has changed since it was judged."""
    if _head(store, ref) == judged:
        with contextlib.suppress(NotFound):
            names.remove_name(store, ref)
            return True
    return False


def _head(store: Store, ref: names.ImageRef) -> names.Head | None:
    try:
        return names.load_unchecked_name(store, ref)
    except NotFound:
        return None
