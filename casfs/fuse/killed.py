"""Tells whether a process has been killed and is held up in the kernel."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import cachetools.func


@cachetools.func.ttl_cache(maxsize=1024, ttl=10)
def process_of(thread: int) -> int:
    """Return a thread's process. FUSE names the thread, which may end long before its file is closed."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"^Tgid:\s+(\d+)", Path(f"/proc/{thread}/status").read_bytes(), re.MULTILINE):
            return int(found[1])
    return thread


def stuck_dying(openers: set[int], mask: int) -> set[int]:
    """Return the killed processes that cannot exit. `openers` has process IDs cut to `mask`. This blocks."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    suspects = [pid for pid in pids if pid & mask in openers and _dying(pid)]
    # Any process may pass through this state for an instant on its way out.
    time.sleep(0.1 if suspects else 0)
    return {pid & mask for pid in suspects if _dying(pid)}


def _dying(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            status = (task / "status").read_bytes()
            pending = re.findall(rb"^(?:Sig|Shd)Pnd:\s+(\w+)", status, re.MULTILINE)
            if b"\nState:\tD" in status and any(int(mask, 16) >> signal.SIGKILL - 1 & 1 for mask in pending):
                return True
    return False
