"""The stats document, laid out for a terminal."""

from collections.abc import Iterable, Mapping

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from casfs.cli.output import printable, size
from casfs.observe.report import Stats, Used


def _percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% means all."""
    return f"{part * 1000 // whole / 10:.1f}%" if whole else "-"


def shares(used: Used) -> list[str]:
    """Return the total, and the shares that were already here, prefetched in time and waited for."""
    parts = (used.cached, used.prefetched, used.waited)
    return [size(sum(parts)), *(_percent(part, sum(parts)) for part in parts)]


def _used(stats: Stats) -> Table:
    """An image that is no longer mounted shows its last start."""
    images = {image.digest: (image.name, image.used) for image in stats.images}
    for start in stats.starts:
        images.setdefault(start.digest, (f"{start.image} (ended)", start.used))
    rows = [(name, *shares(used)) for name, used in [("all", stats.used), *images.values()]]
    return _table("CONTAINERS OF,USED,ALREADY HERE,PREFETCHED IN TIME,WAITED FOR", rows)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind.replace('_', ' ')}" for kind, count in counts.items() if count) or "none"


def _table(headers: str, rows: Iterable[Iterable[str]]) -> Table:
    first, *figures = headers.split(",")
    columns = [Column(first, overflow="fold"), *(Column(name, justify="right", no_wrap=True) for name in figures)]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _node(stats: Stats) -> Text:
    prefetch = stats.prefetch
    facts = {
        "reads": f"{stats.fuse_reads:,} through FUSE, {stats.native_opens:,} native opens",
        "waited": f"{stats.waited_seconds:.2f} s for the network, {stats.waiting:,} reads waiting now",
        "requests": f"{stats.store_requests:,} to the store, {stats.retries:,} retries, {stats.hedges:,} hedges",
        "prefetch": f"{size(prefetch.bytes)}: {size(prefetch.used)} used, {size(prefetch.wasted)} wasted",
        "memory": f"{size(stats.memory.used)} of {size(stats.memory.limit)}",
        "disk": f"{size(stats.cache.used)} of {size(stats.cache.limit)}, {stats.evictions:,} evictions",
        "errors": _counts(stats.errors),
    }
    if any(stats.snapshotter.values()):
        facts["layers"] = _counts(stats.snapshotter)
    if any(stats.pods.values()):
        facts["pods"] = _counts(stats.pods)
    return Text("\n".join(f"{name:10}{printable(fact)}" for name, fact in facts.items()))


def render(stats: Stats) -> Group:
    tiers = [
        (name, f"{tier.hits:,}", f"{tier.misses:,}", _percent(tier.hits, tier.hits + tier.misses), size(tier.bytes))
        for name, tier in stats.tiers.items()
    ]
    images = [
        (
            image.name + " (pinned)" * image.pinned,
            str(len(image.mounts)),
            size(image.size),
            f"{size(image.resident)} ({_percent(image.resident, image.size)})",
            size(image.fetched),
            f"{image.waited_seconds:.2f} s",
        )
        for image in stats.images
    ]
    return Group(
        _used(stats),
        "",
        _table("TIER,HITS,MISSES,HIT RATE,BYTES", tiers),
        "",
        _node(stats),
        "",
        _table("IMAGE,MOUNTS,SIZE,ON THIS NODE,DOWNLOADED,WAITED", images) if images else "No image is mounted.",
    )
