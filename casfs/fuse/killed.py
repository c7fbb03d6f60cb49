"""Tells whether a process has been killed and is held up in the kernel. pyfuse3 does not pass FUSE's interrupts on."""

import contextlib
import re
import signal
import time
from pathlib import Path


def is_stuck_dying(pid: int) -> bool:
    """Look twice: any process may pass through this state for an instant on its way out."""
    if not _dying(pid):
        return False
    time.sleep(0.1)
    return _dying(pid)


def _dying(pid: int) -> bool:
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            status = (task / "status").read_bytes()
            pending = re.findall(rb"^(?:Sig|Shd)Pnd:\s+(\w+)", status, re.MULTILINE)
            if b"\nState:\tD" in status and any(int(mask, 16) >> signal.SIGKILL - 1 & 1 for mask in pending):
                return True
    return False
