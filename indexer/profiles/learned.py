"""Merges the records that nodes have learned into an image's profile, and so into a hot pack."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

from cache_tiers.digest import Digest
from cache_tiers.errors import Damaged, Denied, NotFound, Unsupported
from cache_tiers.locations import Locations
from cache_tiers.stores.base import Store
from indexer.format.index import Index
from indexer.format.learned import Job, checked, jobs_of, load_records, save_records
from indexer.format.metadata import load_index, load_locations
from indexer.format.names import current_images, quote_name, ref_of_key
from indexer.format.profiles import LINEAGE, Profile, lineage_key, load_profile
from indexer.profiles.publish import add_reads, set_lineage

COMMAND = ["(learned)"]
"""Stands in a profile's commands for the learned starts, whose real commands are not known."""
_TAGS = 3


class Merged(NamedTuple):
    profile: Profile | None
    bytes_added: int
    starts: int
    left_out: int
    """Starts whose records stay as they are, until another start like them is learned."""


def merge_learned(store: Store, index: Index, locations: Locations, *, replace: bool = False) -> Merged:
    records, profile = load_records(store, index.digest), None
    with contextlib.suppress(Damaged):
        profile = load_profile(store, index.digest) if not replace else None
    jobs = usual_jobs(
        jobs_of(records), {read.path for read in profile.reads} if profile else set(), index.content_count
    )
    reads = checked(index, list(dict.fromkeys(read for job in jobs for read in job.reads())))
    if not reads:
        return Merged(profile, 0, 0, len(records))
    profile, added = add_reads(store, index, locations, reads, COMMAND, replace=replace)
    merged = {record.time for job in jobs for record in job.records}
    # Loaded again, as nodes may have added some meanwhile.
    left = [each for each in load_records(store, index.digest) if each.time not in merged]
    # In a directory, the records belong to the daemon's user. Merging them again adds nothing.
    with contextlib.suppress(Denied):
        save_records(store, index.digest, left)
    return Merged(profile, added, len(merged), len(records) - len(merged))


def merge_last_build(store: Store, name: str, platform: str, warn: Callable[[str], None]) -> int:
    """Merge the records of the build whose profile a new one inherits. Return the bytes written."""
    try:
        for image in _last_builds(store, name, platform):
            if load_records(store, image):
                index = load_index(store, image)
                return merge_named(store, name, index, load_locations(store, index), warn)
    except (NotFound, Damaged, Denied, Unsupported) as error:
        warn(f"what was learned of the last build was not merged: {error}")
    return 0


def merge_named(store: Store, name: str, index: Index, locations: Locations, warn: Callable[[str], None]) -> int:
    """Merge an image's records, for the name's next build to inherit. Return the bytes written."""
    try:
        if not load_records(store, index.digest) or not (merged := merge_learned(store, index, locations)).starts:
            return 0
    except (NotFound, Damaged, Denied, Unsupported) as error:
        warn(f"what was learned of the image was not merged: {error}")
        return 0
    set_lineage(store, name, index)
    return merged.bytes_added


def _last_builds(store: Store, name: str, platform: str) -> Iterator[Digest]:
    """Return the name's last builds. It has no lineage before its first profile, so its newest tags stand in."""
    key = lineage_key(name, platform)
    with contextlib.suppress(NotFound, Denied):
        yield LINEAGE.decode(store.get(key), key).image
        return
    for head in heapq.nlargest(_TAGS, store.list(f"names/{quote_name(name)}/"), key=lambda info: info.modified):
        if digest := current_images(store, ref_of_key(head.key)).get(platform):
            yield digest


def usual_jobs(jobs: list[Job], profiled: Set[bytes], file_count: int) -> list[Job]:
    """Leave out a job that ran once, if it is unlike all that the image is known to do, or read most of the image."""
    paths = [{read.path for read in job.reads()} for job in jobs]
    known = set(profiled).union(*(its for job, its in zip(jobs, paths, strict=True) if len(job.records) > 1))

    def is_usual(job: Job, its: set[bytes]) -> bool:
        if job.is_scan(file_count):
            return False
        if known:
            return len(job.records) > 1 or 2 * len(its & known) >= len(its)
        return 4 * len(its) <= 3 * file_count or its == min(paths, key=len)

    return [job for job, its in zip(jobs, paths, strict=True) if is_usual(job, its)]
