"""The pages of mapped files that a process has touched. A checkpoint leaves them out, so a restore will want them."""

import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from indexer.format.profile_reads import Read

_MAPPING = re.compile(rb"^(\w+)-(\w+) r\S+ (\w+) \S+ \d+ +(/.*)$", re.MULTILINE)
_ENTRY = 8
# The last byte of a pagemap entry has the bits "present" (0x80) and "of a file" (0x20).
_FILE_PAGES = re.compile(rb"[\xa0-\xbf]+")


def touched_pages(pid: int) -> Iterator[Read]:
    """Paths are the container's."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table:
        for *numbers, path in _MAPPING.findall(Path(f"/proc/{pid}/maps").read_bytes()):
            start, end, offset = (int(number, 16) // mmap.PAGESIZE for number in numbers)
            entries = os.pread(table.fileno(), (end - start) * _ENTRY, start * _ENTRY)
            for run in _FILE_PAGES.finditer(entries[_ENTRY - 1 :: _ENTRY]):
                yield Read(path, (offset + run.start()) * mmap.PAGESIZE, len(run[0]) * mmap.PAGESIZE)
