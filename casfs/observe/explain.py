"""Says where a start's time went, and what to do about it."""

import math
import os
import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from cache_tiers.digest import format_digest
from cache_tiers.errors import Damaged
from casfs.containers.process import read_defaults
from casfs.node.image import OpenImage
from casfs.node.start import Start
from casfs.observe.report import FileWait, Part, StartStats, Used
from indexer.format.profile_reads import paths_of

_FILES = 10
# A wait is worth acting on from this many seconds, and this share of the start.
_NOTICEABLE, _NOTICEABLE_SHARE = 0.05, 0.1


@dataclass
class Observed:
    """A start, with its image, its command and the link's counters when it began."""

    image: OpenImage
    start: Start
    command: int | None
    fetched_before: int
    link_seconds_before: float
    learning: str
    """`off`, `on`, `published`, or why publishing failed."""
    cache_dir: Path


def explain(observed: Observed) -> StartStats:
    """This blocks. The start may be under way, so its lists are copied before they are walked."""
    image, start = observed.image, observed.start
    index, timeline, planned = image.index, image.timeline, image.prefetch.planned
    waits = Counter({file_id: watch.seconds for file_id, watch in list(start.waits.items())})
    missed, unused = Counter[int](), Counter[int]()
    if planned:
        for file_id, position in list(start.uses):
            if (
                chunk_id := index.content(file_id).chunk_ids[position]
            ) in start.fetched_chunks and chunk_id not in planned:
                missed[file_id] += index.chunks.sizes[chunk_id]
        in_vain = {
            chunk_id
            for chunk_id in list(planned)
            if not start.has_used(chunk_id) and index.chunks.digest(chunk_id) in timeline.brought
        }
        for file_id in image.prefetch.profiled if in_vain else ():
            if chunk_ids := in_vain.intersection(index.content(file_id).chunk_ids):
                unused[file_id] = sum(index.chunks.sizes[chunk_id] for chunk_id in chunk_ids)
                in_vain -= chunk_ids
    shown = {file_id for each in (waits, missed, unused) for file_id, _ in each.most_common(_FILES)}
    paths = {file_id: os.fsdecode(path) for file_id, path in paths_of(index, shown).items()}

    def part(sizes: Counter[int]) -> Part:
        return Part(sizes.total(), len(sizes), [paths[file_id] for file_id, _ in sizes.most_common(_FILES)])

    fetched = timeline.fetched - observed.fetched_before
    link_seconds = timeline.fetching.seconds - observed.link_seconds_before
    stats = StartStats(
        image=image.name,
        digest=format_digest(index.digest),
        started=timeline.started + start.began - timeline.epoch,
        ended=start.ended.is_set(),
        seconds=max(start.last_use, start.mounted) - start.began,
        mount_seconds=start.mounted - start.began,
        waited_seconds=start.waiting.seconds,
        used=Used.of(start.used),
        plans=sorted(image.prefetch.sources),
        waits=[FileWait(paths[file_id], seconds) for file_id, seconds in waits.most_common(_FILES)],
        files_waited_for=len(waits),
        missed=part(missed),
        unused=part(unused),
        fetched=fetched,
        link_rate=fetched / link_seconds if link_seconds > 0 else 0,
        advice="",
    )
    stats.advice = _advice(observed, stats, sum(waits[file_id] for file_id in missed) > waits.total() / 2)
    return stats


def _advice(observed: Observed, start: StartStats, mostly_missed: bool) -> str:
    """`mostly_missed` says that most of the waiting was for files of which the plan lacked a part."""
    learning, warm = observed.learning, _command("warm", observed)
    read_only = _is_web(observed.image)
    if learning not in ("off", "on", "published"):
        return f"Fix what kept the daemon from publishing this start under learned/ in the store: {learning}"
    if start.waited_seconds < max(_NOTICEABLE, _NOTICEABLE_SHARE * start.seconds):
        if start.mount_seconds > max(1, start.seconds / 2):
            return f"Most of the time went on getting the image's index. Before the start, run {warm}."
        return "There is nothing to do, as the start hardly waited for the network."
    if learning == "published" or ("learned" in start.plans and not mostly_missed):
        if read_only:
            return "Merge what nodes have learned into a hot pack, in the bucket behind this read-only store."
        return f"To put what nodes have learned into a hot pack, run {_command('profile', observed, '--learned')}."
    if start.plans and not mostly_missed:
        return f"The profile was right, and the link set the pace. Before the start, run {warm}."
    why = "The profile lacks what this start waited for." if start.plans else "Nothing was known of this start."
    if read_only:
        return f"{why} Record a profile in the bucket behind this read-only store."
    if learning == "on":
        return f"{why} The node publishes what it has read once the start has settled."
    if not _has_command(observed.image):
        return f"{why} Give the daemon --learn, or record a profile of the command that reads this image."
    record = _command("profile", observed, "--duration", f"{max(math.ceil(2 * start.seconds), 30)}s")
    return f"{why} Give the daemon --learn, or run {record}. To record another command, add it after --."


def _command(verb: str, observed: Observed, *options: str) -> str:
    """Return a command to paste into a shell. It names the image by digest, as the store may lack the pod's name."""
    image = observed.image
    where = "--store", image.store_url, "--cache-dir", str(observed.cache_dir)
    # A web store cannot be searched for a bare digest. Before a whole digest, any name will do.
    spelled = "image@" * _is_web(image) + format_digest(image.index.digest)
    return f"`{shlex.join(['casfs', verb, spelled, *where, *options])}`"


def _is_web(image: OpenImage) -> bool:
    return image.store_url.startswith(("http://", "https://"))


def _has_command(image: OpenImage) -> bool:
    try:
        defaults = read_defaults(image.index.tables.config)
    except Damaged:
        return False
    return any([*(defaults.entrypoint or []), *(defaults.cmd or [])])
