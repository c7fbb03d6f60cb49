"""Tells whether the disk keeps up with what is written, from the kernel's count of dirty pages."""

import re
from pathlib import Path

import cachetools.func

_COUNT = re.compile(rb"^nr_(dirty|writeback|dirty_background_threshold) (\d+)$", re.MULTILINE)


@cachetools.func.ttl_cache(maxsize=1, ttl=0.05)
def is_behind() -> bool:
    """At this many dirty pages the kernel begins to write them out, and soon afterwards it makes writers wait."""
    pages = {name: int(count) for name, count in _COUNT.findall(Path("/proc/vmstat").read_bytes())}
    return len(pages) == 3 and pages[b"dirty"] + pages[b"writeback"] > 1.1 * pages[b"dirty_background_threshold"]
