"""What the daemon's end-to-end tests act through: nodes that know their processes and their user, and probes."""

import contextlib
import errno
import hashlib
import itertools
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from casfs.control import protocol
from casfs.control.client import Client
from tests.support.node import Node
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


class Probe:
    def __init__(self, path, **options):
        self._name = path.name
        command = [sys.executable, "-S", Path(__file__).with_name("probe.py"), path]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options)
        assert self._line() == "open"

    def _line(self):
        assert select.select([self.process.stdout], [], [], 30)[0], "the reader hangs"
        return self.process.stdout.readline().decode().strip()

    def ask(self, how, offset, length=4096):
        self._right = hashlib.sha256(expected(self._name, offset, length)).hexdigest()
        self.process.stdin.write(f"{how} {offset} {length}\n".encode())

    def answer(self):
        """Return `right`, or else what happened."""
        line = self._line()
        return "right" if line == self._right else line or f"ended with {self.process.wait()}"

    def read(self, *args):
        self.ask(*args)
        return self.answer()

    def is_waiting(self):
        return not select.select([self.process.stdout], [], [], 0)[0]


class DaemonNode(Node):
    """`user` holds the options with which its commands and probes are run."""

    def __init__(self, directory, store, env, user=None):
        super().__init__(directory, store, env)
        self.user = user or {}
        self._probes = []
        self._numbers = itertools.count()
        if user:
            os.chown(directory, user["user"], user["group"])
            self.env["HOME"] = str(directory)

    def __call__(self, *args, **options):
        return super().__call__(*args, **(self.user | options))

    def mount(self, image, *options):
        """casfs makes the directory, which is then its user's."""
        self("mount", image, target := self.directory / f"mnt{next(self._numbers)}", *options)
        return target

    def move_cache(self, path):
        self.cache = path
        self.env["CASFS_CACHE_DIR"] = str(path)

    def call(self, op, **args):
        """Ask the daemon without the cost of a command."""
        return Client(self.cache, start=False, timeout=30).call(op, **args)

    def stats(self):
        return super().stats() if self.user else self.call("stats")

    def settle(self):
        wait_until(lambda: not self.stats()["prefetching"], "the daemon to go idle", 30)

    def await_waiting(self, count=1):
        wait_until(lambda: self.stats()["waiting"] >= count, f"{count} reads to wait for the store", 30)

    def probe(self, path):
        self._probes.append(Probe(path, **self.user))
        return self._probes[-1]

    def run(self, *command, **user):
        return subprocess.run(command, capture_output=True, text=True, timeout=30, **(user or self.user))

    @property
    def holder(self):
        return psutil.Process(self.holder_pid)

    @property
    def server(self):
        return psutil.Process(self.stats()["daemon"]["pid"])

    def workers(self):
        """Return the holder of a mount without root, then its serving process."""
        words = {"casfs.fuse.worker", str(self.cache)}
        found = [each for each in psutil.process_iter(["cmdline"]) if words <= set(each.info["cmdline"] or ())]
        return sorted(found, key=lambda each: each.parent() in found)

    def cached(self, kind):
        return sorted((self.cache / "data" / kind).iterdir())

    def ask_as(self, user, op):
        """Send a request from another user on a connection that was allowed, and return the reply."""
        script = "import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); "
        script += f"s.sendall({protocol.request(op, {})!r}); print(s.recv(4096)[8:].decode())"
        return self.run(sys.executable, "-c", script, self.cache / "control.sock", **user)

    def close(self):
        for probe in self._probes:
            probe.process.kill()
        try:
            super().close()
        finally:
            for worker in self.workers() if self.user else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
