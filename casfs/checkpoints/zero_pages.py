"""Takes long runs of zeros, such as a KV cache that was never filled, out of the memory that criu has saved.

Private anonymous memory reads as zeros wherever a restore puts no page. So the restore neither reads these runs nor
gives them memory, and the kernel does that when the program first writes there.
"""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from casfs.checkpoints.criu_images import PageMap, Pages

_BLOCK = 64 * mmap.PAGESIZE
_ZEROS = bytes(_BLOCK)


def drop_zero_pages(images: Path) -> None:
    for path in images.glob("pagemap-[0-9]*.img"):
        page_map = PageMap(path)
        if page_map.pages_file.stat().st_size:
            with page_map.pages_file.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
                kept = list(_compact(memory, page_map.runs))
            os.truncate(page_map.pages_file, sum(run.size for run in kept if run.saved))
            page_map.write(kept)


def _compact(memory: mmap.mmap, runs: list[Pages]) -> Iterator[Pages]:
    """Move the data that stays to the front of the file, which holds the saved runs one after the other."""
    source = target = 0
    for run in runs:
        if not run.saved:
            yield run
            continue
        for start, end in _data(memory, source, source + run.size) if run.anonymous else [(source, source + run.size)]:
            if target != start:
                memory.move(target, start, end - start)
            target += end - start
            yield run._replace(address=run.address + start - source, size=end - start)
        source += run.size


def _data(memory: mmap.mmap, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the spans between whole blocks of zeros."""
    for block in range(start, end - _BLOCK + 1, _BLOCK):
        if memory[block : block + _BLOCK] == _ZEROS:
            if start < block:
                yield start, block
            start = block + _BLOCK
    if start < end:
        yield start, end
