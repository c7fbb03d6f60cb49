"""Which tags have expired. Each name is judged alone, and a tag stays if any rule keeps it."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from fnmatch import fnmatchcase
from typing import NamedTuple

from cache_tiers.errors import NotFound
from cache_tiers.stores.base import Store
from indexer.format import names


class Policy(NamedTuple):
    last: int = 1
    """A name's newest tag always stays."""
    within: float = 0
    """Seconds before the name's newest tag, not before now, so that a pause in builds expires nothing."""
    match: Sequence[str] = ()
    """Patterns for NAME or NAME:TAG. If there are any, other tags are neither counted nor expired."""
    keep_tags: Sequence[str] = ()
    """Patterns for TAG or NAME:TAG. These too are neither counted nor expired."""

    def covered(self, refs: list[names.ImageRef], warn: Callable[[str], None]) -> list[names.ImageRef]:
        """Return the tags that the rules apply to. A pattern that fits none is likely mistyped."""
        matched = [ref for ref in refs if not self.match or any(_matches(ref, each) for each in self.match)]
        for pattern in dict.fromkeys(self.match):
            if not any(_matches(ref, pattern) for ref in matched):
                warn(f"--match {pattern!r} fits no tag in the store: see `casfs images`")
        for pattern in dict.fromkeys(self.keep_tags):
            if not any(_keeps(ref, pattern) for ref in matched):
                warn(f"--keep-tag {pattern!r} fits no tag that the rules apply to: see `casfs images`")
        return [ref for ref in matched if not any(_keeps(ref, each) for each in self.keep_tags)]


def _matches(ref: names.ImageRef, pattern: str) -> bool:
    return fnmatchcase(ref.name, pattern) or fnmatchcase(str(ref), pattern)


def _keeps(ref: names.ImageRef, pattern: str) -> bool:
    return fnmatchcase(str(ref) if ":" in pattern else ref.tag, pattern)


def expired_tags(
    store: Store, pool: Executor, policy: Policy, warn: Callable[[str], None] = lambda message: None
) -> dict[names.ImageRef, names.Head]:
    refs = policy.covered(list(names.list_names(store)), warn)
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
        return names.load_name(store, ref)
    except NotFound:
        return None
