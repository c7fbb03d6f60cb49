"""The headers of FUSE's messages, and the memory that keeps requests across a crash.

These are apart from `device`, of which a worker that was started before an upgrade has the earlier release's loaded.
"""

import os
import struct

from casfs import syscalls

IN_HEADER = struct.Struct("<IIQQIIII")
OUT_HEADER = struct.Struct("<IiQ")
JOURNAL_SIZE = 32 << 20
"""Only what is used of it takes memory."""


def create_journal() -> int:
    """Return memory for two connections' requests in hand. Never use it for others, whose numbers are alike."""
    descriptor = syscalls.memory_file("casfs-journal")
    os.ftruncate(descriptor, 2 * JOURNAL_SIZE)
    return descriptor
