"""How much of a store each name holds, and how much of that no other name holds."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Executor
from typing import NamedTuple

from cache_tiers.errors import Damaged, NotFound, Unsupported
from cache_tiers.packs import pack_key
from cache_tiers.stores.base import Store
from indexer.format import names
from indexer.gc.reachability import Reachable, image_of_key
from indexer.gc.usage import Run

Holding = dict[str, list[Run]]
"""The bytes that a name needs of each object, in runs that do not overlap."""


class Shares(NamedTuple):
    stored: dict[names.ImageRef, int]
    alone: Mapping[names.ImageRef, int]
    named: int
    """The bytes that any name holds."""
    total: int


def measure(store: Store, pool: Executor, warn: Callable[[str], None]) -> Shares:
    """A name holds all that gc would keep for it: its images, with their layers, profiles and checkpoints."""
    sizes = {info.key: info.size for info in store.list("")}
    documents = collections.defaultdict(list)
    for key in sizes:
        if key.startswith("images/"):
            documents[image_of_key(key)].append(key)
    checkpoints = [key for key in sizes if key.startswith("checkpoints/")]
    holdings: dict[names.ImageRef, Holding] = {}
    for ref in names.list_names(store):
        reachable = Reachable(store, pool, checkpoints, {})
        try:
            reachable.add(names.load_unchecked_name(store, ref).platforms.values(), [])
        except (NotFound, Damaged, Unsupported) as error:
            warn(f"{ref} is not counted in full: {error}")
        whole = reachable.keys.union(*(documents[image] for image in reachable.images))
        holdings[ref] = {key: [(0, sizes[key])] for key in whole if key in sizes}
        holdings[ref] |= {pack_key(pack): runs for pack, runs in reachable.usage.runs() if pack_key(pack) in sizes}
    return _shares(holdings, sum(sizes.values()))


def _shares(holdings: Mapping[names.ImageRef, Holding], total: int) -> Shares:
    runs: dict[str, list[tuple[Run, names.ImageRef]]] = collections.defaultdict(list)
    for ref, holding in holdings.items():
        for key, held in holding.items():
            runs[key] += [(run, ref) for run in held]
    alone, named = collections.Counter[names.ImageRef](), 0
    for length, holders in (stretch for of_object in runs.values() for stretch in _stretches(of_object)):
        named += length
        if len(holders) == 1:
            alone[next(iter(holders))] += length
    stored = {ref: sum(end - start for held in each.values() for start, end in held) for ref, each in holdings.items()}
    return Shares(stored, alone, named, total)


def _stretches(runs: Iterable[tuple[Run, names.ImageRef]]) -> Iterator[tuple[int, set[names.ImageRef]]]:
    """Yield the length of each stretch of an object that the same names hold, with those names."""
    holders, last = set[names.ImageRef](), 0
    for position, ref in sorted((edge, ref) for run, ref in runs for edge in run):
        if holders:
            yield position - last, holders
        holders ^= {ref}
        last = position
