"""What the daemon's end-to-end tests share: the files of their image, and checks on mounts and processes."""

import contextlib
import errno
import signal
from pathlib import Path

import psutil
import pytest

from tools.servers import wait_until
from tools.stress.reader import expected

NOBODY = {"user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
MIB = 1 << 20
SIZES = {"big": 40 * MIB, "medium": 3 * MIB, "small": 5000}
"""The files of the image `app` whose bytes follow from their names. A miss in `big` fetches no window."""


def content(name):
    return expected(name, 0, SIZES[name])


def fails_with(number, action):
    with pytest.raises(OSError) as caught:
        action()
    assert errno.errorcode[caught.value.errno] == errno.errorcode[number]


def is_mounted(path):
    return f" {path} " in Path("/proc/self/mountinfo").read_text()


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def kill(*processes):
    """All are stopped first, so that none of them can replace another."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_until(lambda: all(map(is_gone, processes)), "killed processes to go", 20)
